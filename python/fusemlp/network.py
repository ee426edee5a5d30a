"""The model."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from . import _checks, _container
from ._core import Answer, Array
from ._dataset import as_dataset
from ._feed import as_feed
from ._fit import Fit
from ._inspection import gradients_of, summary_of
from ._layout import Layout, aligned_zeros
from ._matrix import Matrix, as_inputs
from ._options import Options
from ._parameters import Gradients, LiveArrays, LiveParameters, assign
from ._records import from_record, to_record
from ._runtime import Runtime
from ._state import STEPS, State
from ._targets import squeeze
from ._threads import MAX_THREADS, default_threads, thread_code
from .callbacks import Callback, EarlyStopping
from .distributions import Distribution
from .history import History
from .initializers import initial_values
from .layers import Layer, as_layers
from .metrics import Metric, Scorer
from .optimizers import Adam, Optimizer
from .outputs import Bernoulli, Output
from .schedules import Setting


def _as_dtype(given: Any) -> np.dtype[Any]:
    with contextlib.suppress(TypeError):
        if given is not None and (dtype := np.dtype(given)) in (np.float32, np.float64):
            return dtype
    raise ValueError(f"dtype must be 'float32' or 'float64', not {given!r}.")


class MLP:
    """A multilayer perceptron: its inputs, its hidden layers and the distribution that it outputs.

    Parameters
    ----------
    inputs : int
        The number of columns of X.
    hidden : list of layers
        A whole number stands for a ReLU layer. An empty list gives a linear model.
    output : Output
        Categorical, Bernoulli, Gaussian, Mixture, Poisson, Laplace, Huber, Quantile or CustomCost.
    seed : int, optional
        Fixes the initial weights, the shuffling and dropout.
    dtype : "float32" or "float64"
    threads : int, optional
        The most threads to use. Results do not depend on it. The default is the cores that the
        process may use, capped by OMP_NUM_THREADS and threadpoolctl.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Iterable[Layer | int],
        output: Output,
        *,
        seed: int | None = None,
        dtype: Any = "float32",
        threads: int | None = None,
    ) -> None:
        if seed is None:
            seed = int.from_bytes(os.urandom(8))
        self._describe(inputs, hidden, output, dtype)
        self._allocate(_checks.whole("seed", seed, least=0, most=2**64 - 1))
        self.threads = threads
        rng = np.random.default_rng(self.seed)
        for name, shape, init, _ in self._layout.parameters:
            self._views[name][...] = initial_values(name, init, shape, rng, self.dtype)
        if isinstance(output.init, str):
            # Random scales are tiny for some rows, whose huge gradients would stall Adam.
            self._views["output.weight"][:, output._scales] = 0

    def _describe(self, inputs: int, hidden: Any, output: Output, dtype: Any) -> None:
        """Checks the architecture and lays it out, without allocating."""
        self._inputs = _checks.whole("inputs", inputs, most=2**31 - 1)
        self._hidden = as_layers(hidden)
        if not isinstance(output, Output):
            raise TypeError(f"output must be a distribution such as Categorical(10): {output!r}.")
        self._output = output
        self._layout = layout = Layout(self._inputs, _as_dtype(dtype))
        self._nodes = []  # of each hidden layer's values
        for index, layer in enumerate(self._hidden):
            layer._build(layout, f"hidden.{index}")
            self._nodes.append(len(layout.stages))
        width = _checks.width("The output's width", output.width)
        layout.add_affine("output", width, output.init, output.bias)

    def _allocate(self, seed: int) -> None:
        layout = self._layout
        self._state = State(aligned_zeros(layout.size, layout.dtype), seed)
        self._views = layout.views(self._state.parameters)
        self._runtime = Runtime(self._inputs, layout, self._output, self._state.parameters)
        self._threads: int | None = None
        self._fits: dict[int, object] = {}  # by process, since a fork leaves a running fit behind
        # The short ways for serving, which skip Python's checks when the engine's own pass.
        self._try_outputs = self._runtime.evaluator(Answer.NODE).try_run
        answer = Answer.PROBABILITIES if self._output.is_classifier else None
        self._try_probabilities = answer and self._runtime.evaluator(answer).try_run
        self._quick_rows = min(self._runtime.call_rows, 2**19 // self._output.width)
        self._one_probability = isinstance(self._output, Bernoulli) and self._output.outputs == 1

    @property
    def inputs(self) -> int:
        return self._inputs

    @property
    def hidden(self) -> tuple[Layer, ...]:
        return self._hidden

    @property
    def output(self) -> Output:
        return self._output

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout.dtype

    @property
    def seed(self) -> int:
        return self._state.seed

    @property
    def epochs_trained(self) -> int:
        return self._state.epochs

    @property
    def steps_trained(self) -> int:
        return int(self._state.counters[STEPS])

    @property
    def threads(self) -> int:
        """The most threads to use. Set it to None for the default. It is not saved."""
        return self._threads or default_threads()

    @threads.setter
    def threads(self, count: int | None) -> None:
        self._threads = None if count is None else _checks.whole("threads", count, most=MAX_THREADS)
        self._runtime.threads = thread_code(self._threads)

    @property
    def parameters(self) -> LiveParameters:
        """A live view of every parameter, by a name such as "hidden.0.weight" or "output.bias"."""
        return LiveParameters(self._views)

    @property
    def weights(self) -> list[Array]:
        """A live (fan_in, units) view for each affine layer, the output's last."""
        return LiveArrays(self._views[weight.name] for weight, _ in self._layout.affines)

    @weights.setter
    def weights(self, arrays: Iterable[Any]) -> None:
        assign("weights", self.weights, arrays)

    @property
    def biases(self) -> list[Array]:
        """A live (units,) view for each affine layer, the output's last."""
        return LiveArrays(self._views[bias.name] for _, bias in self._layout.affines)

    @biases.setter
    def biases(self, arrays: Iterable[Any]) -> None:
        assign("biases", self.biases, arrays)

    @contextlib.contextmanager
    def _sole_trainer(self) -> Iterator[None]:
        process, claim = os.getpid(), object()
        if self._fits.setdefault(process, claim) is not claim:
            raise RuntimeError("This model is already being fitted. Fit a copy, or wait.")
        try:
            yield
        finally:
            del self._fits[process]

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        epochs: int = 10,
        batch_size: int = 128,
        optimizer: Optimizer = Adam(),  # noqa: B008 (it is immutable)
        l1: float = 0.0,
        l2: float = 0.0,
        weight_decay: Setting = 0.0,
        clip_norm: float | None = None,
        max_norm: float | None = None,
        average: float | None = None,
        shuffle: bool = True,
        sample_weight: Any = None,
        validation: Any = None,
        metrics: Sequence[Metric] = (),
        early_stopping: EarlyStopping | bool = False,
        callbacks: Sequence[Callback] = (),
        time_limit: float | None = None,
        progress: bool | None = None,
        comm: Any = None,
        sync_every: int = 1,
    ) -> History:
        """Trains by minibatches, going on from where the last call ended.

        Bad input raises ValueError or TypeError and divergence raises `DivergenceError`. Both
        leave the model as it was.

        Parameters
        ----------
        X : array, SciPy sparse matrix, or chunks
            (rows, inputs). With `y` left out: an iterable of (X, y) or (X, y, sample_weight)
            chunks, or a function that returns one for each epoch.
        y : array
        epochs, batch_size : int
            A short last batch is kept.
        optimizer : SGD or Adam
            Its state carries over from the last call if that used the same kind.
        l1, l2 : float
            Add l1 * sum(abs(W)) + l2 * sum(W ** 2), over the weight matrices, to the objective.
        weight_decay : float or schedule
            Each step also takes lr * weight_decay * W from each weight matrix.
        clip_norm : float, optional
            Scales the cost's gradient, over all parameters, down to this Euclidean norm.
        max_norm : float, optional
            After each step, scales each unit's incoming weights down to this norm.
        average : float, optional
            The model gets a moving average of the weights, with this decay a step, such as 0.999.
        shuffle : bool
        sample_weight : array, optional
            Not negative. Only the ratios matter, except in chunks, which are not rescaled.
        validation : (X, y), (X, y, sample_weight) or float, optional
            A float holds out that share of the rows, the same ones in each call.
        metrics : list of str or function
            Measured on the training and the validation rows after each epoch: "accuracy", "error",
            "log_loss", "mse", "rmse", "mae", "r2", or a function of (y, predictions).
        early_stopping : bool or EarlyStopping
        callbacks : list of function
            callback(net, history) runs after each epoch, and stops training by returning True.
        time_limit : float, optional
            Seconds, after which training stops, in the middle of an epoch if need be.
        progress : bool, optional
            By default a bar appears after a second, in a terminal or a notebook only.
        comm : mpi4py communicator, optional
            Trains one model on the shards of all its ranks. `batch_size` is then the global batch.
        sync_every : int
            With `comm`, 1 sums gradients at each step, and k > 1 averages weights every k steps.
        """
        settings = (
            epochs, batch_size, optimizer, l1, l2, weight_decay, clip_norm, max_norm, average,
            shuffle, metrics, early_stopping, callbacks, time_limit, progress,
        )  # fmt: skip
        with self._sole_trainer():
            if comm is not None:
                from ._mpi.fit import fit_shared

                arrays = (X, y, sample_weight)
                return fit_shared(
                    comm, sync_every, self, arrays, validation, lambda: Options(*settings)
                )
            if sync_every != 1:
                raise ValueError("sync_every is for training under MPI. Pass comm too.")
            options = Options(*settings)
            return Fit(self, *as_feed(self, X, y, sample_weight, validation), options).run()

    def _matrix(self, X: Any) -> Matrix:
        return as_inputs(X, self._inputs, self.dtype)

    def predict(self, X: Any) -> Array:
        """The output's point estimate for each row: a label, a mean, a median and so on."""
        if type(X) is np.ndarray:
            outputs = self._try_outputs(X, self._quick_rows, self._runtime.threads)
            if outputs is not None:
                return self._output._point(outputs)
        return self._runtime.values(self._matrix(X), finish=self._output._point)

    def predict_proba(self, X: Any) -> Array:
        """Each class's probability for a Categorical output, and each label's for a Bernoulli."""
        if not self._try_probabilities:
            raise TypeError(
                f"predict_proba is for Categorical and Bernoulli outputs, not "
                f"{type(self._output).__name__}. Use predict or predict_distribution."
            )
        result = None
        if type(X) is np.ndarray:
            result = self._try_probabilities(X, self._quick_rows, self._runtime.threads)
        if result is None:
            result = self._runtime.values(self._matrix(X), Answer.PROBABILITIES)
        return squeeze(result) if self._one_probability else result

    def predict_distribution(self, X: Any) -> Distribution:
        """p(y | x) for each row: its parameters, mean, std, quantile, log_prob and sample."""
        return self._output._distribution(self.linear_outputs(X))

    def linear_outputs(self, X: Any) -> Array:
        """The last affine layer's values, (rows, output.width): a classifier's logits."""
        return self._runtime.values(self._matrix(X))

    def activations(self, X: Any) -> list[Array]:
        """The values that each of the `hidden` layers gives, as in prediction."""
        inputs = self._matrix(X)
        return [self._runtime.values(inputs, node=node) for node in self._nodes]

    def loss(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The mean cost, which is the negative log-likelihood, without penalties or dropout."""
        data = as_dataset(self, X, y, sample_weight)
        return self._runtime.total_cost(data) / data.total_weight()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of a classifier, and R squared otherwise."""
        scorer = Scorer(self._runtime, as_dataset(self, X, y, sample_weight))
        return scorer.measure("accuracy" if self._output.is_classifier else "r2")

    def gradients(
        self, X: Any, y: Any, sample_weight: Any = None, *, l1: float = 0.0, l2: float = 0.0
    ) -> Gradients:
        """The gradient of `loss`, plus the penalties, with respect to every parameter."""
        l1, l2 = _checks.number("l1", l1, least=0), _checks.number("l2", l2, least=0)
        return gradients_of(self, as_dataset(self, X, y, sample_weight), l1, l2)

    def input_gradients(self, X: Any, y: Any = None, *, output: int | None = None) -> Array:
        """(rows, inputs): the gradient, with respect to each row of X, of that row's cost.

        Without `y`, it is that of the linear output numbered `output`, such as a class's logit.
        """
        if y is not None and output is None:
            data = as_dataset(self, X, y)
            return self._runtime.input_gradients(data.inputs, self._inputs, data)
        if y is not None or (output is None and self._output.width > 1):
            raise ValueError("Pass either y, for the cost's gradient, or the number of an output.")
        output = _checks.whole("output", output or 0, least=0, most=self._output.width - 1)
        return self._runtime.input_gradients(self._matrix(X), self._inputs, output)

    def save(self, path: _container.Path, *, optimizer: bool = True) -> None:
        """Writes a safetensors file, atomically, for `fusemlp.load`.

        With the `optimizer`'s state, training resumes to the bit. Without, the file is smaller.
        """
        document, arrays = to_record(self, _checks.flag("optimizer", optimizer))
        _container.write(path, {"model": "MLP", "network": document}, arrays)

    def to_onnx(self, path: _container.Path) -> None:
        """Writes a float32 ONNX model with the input `X`, of any number of rows.

        Its output `prediction` matches `predict`. A classifier's first is `probabilities`.
        """
        from ._onnx import export

        export(self, path)

    def __getstate__(self) -> tuple[Any, ...]:
        return *to_record(self), getattr(self._output, "function", None)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        from_record(self, *state)

    def __deepcopy__(self, memo: dict[int, Any]) -> MLP:
        twin = copy.copy(self)
        twin.threads = self._threads
        return twin

    def __repr__(self) -> str:
        return summary_of(self)
