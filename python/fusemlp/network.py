"""The model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from . import _checks, _io
from ._data import Array
from ._engine import Model, Scaler, Snapshot, checked_standardize
from ._train import Options, Ranks, fit, gradients_of, jacobians_of, parameter_jacobian
from .callbacks import Callback, EarlyStopping
from .history import History
from .initializers import initial_values
from .layers import Layer
from .metrics import Metric
from .optimizers import Optimizer
from .outputs import Output, layout_of
from .parameters import Gradients, LiveArrays, LiveParameters, assign, assign_by_name
from .schedules import Setting
from .serving import Predictor, QuantizedMLP, quantized_model


class MLP(Predictor):
    """A multilayer perceptron: its inputs, its hidden layers and the distribution that it outputs.

    Parameters
    ----------
    inputs : int
        The number of columns of X.
    hidden : list of layers
        A whole number stands for a ReLU layer. An empty list gives a linear model.
    output : Output, or a dict of them
        Categorical, Bernoulli, Gaussian, Mixture, Poisson, Tweedie, Laplace, Huber, Quantile,
        Bounded or CustomCost. A dict makes several heads, whose targets and predictions are dicts
        with the same keys.
    seed : int, optional
        Fixes the initial weights, the shuffling and dropout.
    dtype : "float32" or "float64"
    standardize : "auto" or bool
        Whether the first `fit` scales inputs and real targets to unit size, inside the model.
        "auto" does so if some are far from it. Neither changes a model whose weights were set.
        Unless it is False, every fit also leaves out the few rows with an extreme outlier.
    threads : int, optional
        The most threads to use. Results do not depend on it. The default is the physical cores
        that the process may use, capped by OMP_NUM_THREADS and threadpoolctl.
    """

    __module__ = "fusemlp"  # which is what pickles name
    _KIND = "MLP"

    def __init__(
        self,
        inputs: int,
        hidden: Iterable[Layer | int],
        output: Output | Mapping[str, Output],
        *,
        seed: int | None = None,
        dtype: Any = "float32",
        threads: int | None = None,
        standardize: bool | str = "auto",
    ) -> None:
        layout = layout_of(inputs, hidden, output, dtype)
        self._model = Model(layout, _checks.seed(seed))
        if threads is not None:
            self.threads = threads
        views, rng = self._model.views(), np.random.default_rng(self.seed)
        for name, values in initial_values(layout, rng):
            views[name][...] = values
        for head in layout.heads:
            if isinstance(head.output.init, str) and not head.output.fixed:
                # Random scales are tiny for some rows, whose huge gradients would stall Adam.
                views["output.weight"][:, head.columns][:, head.output.scale_outputs] = 0
        # Weights that were given, and an output's bias, are meant for the data as it is.
        inits = [x.init for x in layout.parameters]
        inits += [x for _, head in self.output.named_heads for x in (head.init, head.bias)]
        is_drawn = not any(map(np.ndim, inits))
        is_drawn = is_drawn and not np.any(views.get("output.bias", 0))
        standardize = checked_standardize(standardize)
        # A scaling of the targets would move the bounds of a fixed output.
        scalable = ("inputs",) if self.output.fixed else ("inputs", "targets")
        pending = scalable if standardize and is_drawn else ()
        self._model.scaler = Scaler(standardize=standardize, pending=pending)

    @property
    def seed(self) -> int:
        """The seed that was given or drawn."""
        return self._model.state.seed

    @property
    def standardize(self) -> bool | str:
        """The constructor's argument."""
        return self._model.scaler.standardize

    @property
    def epochs_trained(self) -> int:
        """The epochs of all fits so far."""
        return self._model.state.epochs_trained

    @property
    def steps_trained(self) -> int:
        """The optimizer's steps so far, in fits and in a `Trainer`."""
        return self._model.state.steps

    @property
    def parameters(self) -> LiveParameters:
        """A live view of every parameter, by a name such as "hidden.0.weight" or "output.bias"."""
        return LiveParameters(self._model.layout.views(self._model.view_for_user()))

    @property
    def weights(self) -> list[Array]:
        """A live (fan_in, units) view for each affine layer, the output's last."""
        return LiveArrays(self._model.layout.weights_in(self._model.view_for_user()))

    @weights.setter
    def weights(self, arrays: Iterable[Any]) -> None:
        assign("weights", self.weights, arrays)

    @property
    def biases(self) -> list[Array]:
        """A live (units,) view for each affine layer. One without a bias has read-only zeros."""
        return LiveArrays(self._model.layout.biases_in(self._model.view_for_user()))

    @biases.setter
    def biases(self, arrays: Iterable[Any]) -> None:
        assign("biases", self.biases, arrays)

    def state_dict(self) -> dict[str, Array]:
        """A packed copy of every parameter, named as in `parameters`, and of any scaling."""
        views = self._model.views()
        return self._model.read_whole(
            lambda scaler: {name: view.copy() for name, view in views.items()} | scaler.arrays()
        )

    def load_state_dict(self, arrays: Mapping[str, Any]) -> None:
        """Sets all that `state_dict` gave. If any array does not fit, none is set."""
        if not isinstance(arrays, Mapping):
            raise TypeError(
                f"The arrays must be a dict like state_dict's, not {type(arrays).__name__}."
            )
        scaler, arrays = self._model.scaler.with_arrays(self._model.layout, arrays)
        assign_by_name(self._model.views(), arrays)
        self._model.note_new_weights(scaler)

    def copy_from(self, other: MLP, share: float = 1.0) -> None:
        """Moves every parameter that share of the way to `other`'s, as for a target network."""
        share = _checks.number("share", share, least=0, most=1)
        if not isinstance(other, MLP):
            raise TypeError(f"copy_from needs an MLP, not {type(other).__name__}.")
        self._model.move_towards(other._model, share)

    def with_output(self, output: Output | Mapping[str, Output]) -> MLP:
        """A new model with copies of the hidden layers, a fresh output and no optimizer state."""
        model = self._model
        net = MLP(
            self.inputs,
            self.hidden,
            output,
            seed=self.seed,
            dtype=self.dtype,
            threads=model.runtime.threads,
            standardize=self.standardize,
        )
        own, scaler, views = net._model.scaler, model.scaler, net._model.views()
        for name, values in model.views().items():
            if name.startswith("hidden."):
                views[name][...] = values
        net._model.note_change()
        pending = tuple(x for x in own.pending if x == "targets" or x in scaler.pending)
        net._model.scaler = own.replace(
            columns=scaler.columns,
            inputs=scaler.inputs,
            pending=pending,
            has_unit_inputs=scaler.has_unit_inputs,
        )
        return net

    def reset_optimizer(self) -> None:
        """Forgets the optimizer's state, as saving with optimizer=False does. The weights stay."""

        def reset() -> None:
            self._model.state = self._model.state.without_optimizer()._replace(trained_rows=())

        self._model.run_exclusively(reset)

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        optimizer: Optimizer | None = None,
        l1: float = 0.0,
        l2: float = 0.0,
        weight_decay: Setting | None = None,
        clip_norm: float | None = None,
        max_norm: float | None = None,
        bounds: Mapping[str, Any] = {},
        freeze: Sequence[str] = (),
        rate_factors: Mapping[str, float] = {},
        dropout_factor: Setting = 1.0,
        average: float | None = None,
        precision: str | None = None,
        shuffle: bool = True,
        sample_weight: Any = None,
        jacobian: Any = None,
        validation: Any = None,
        metrics: Sequence[Metric] | Mapping[str, Any] = (),
        early_stopping: EarlyStopping | bool = False,
        callbacks: Sequence[Callback] = (),
        time_limit: float | None = None,
        progress: bool | None = None,
        comm: Any = None,
        sync_every: int = 1,
    ) -> History:
        """Trains by minibatches, going on from where the last call ended.

        Without `epochs`, it holds out some rows, trains until their loss stops improving, and keeps
        the best weights. Without `optimizer` too, it chooses the rate, the batch and the decay.

        Bad input raises ValueError or TypeError and divergence raises `DivergenceError`. Both
        leave the model as it was.

        Parameters
        ----------
        X : array, SciPy sparse matrix, or chunks
            (rows, inputs). With `y` left out: an iterable of (X, y) or (X, y, sample_weight)
            chunks, or a function that returns one for each epoch.
        y : array, or a dict or DataFrame for several heads
            A row may lack a head's target, as NaN or None.
        epochs, batch_size : int, optional
            A batch has 128 rows, unless it is chosen. A short last one is kept.
        optimizer : SGD, Adam, SOAP, BFGS, LBFGS or LevenbergMarquardt, optional
            With `epochs`, the default is Adam(). Its state carries over from the last call if
            that used the same kind. For the last three, an epoch is one step on all the rows.
        l1, l2 : float
            Add l1 * sum(abs(W)) + l2 * sum(W ** 2), over the weight matrices, to the objective.
        weight_decay : float or schedule
            Each step also takes lr * weight_decay * W from each weight matrix, as AdamW does.
        clip_norm : float, optional
            Scales the cost's gradient, over all parameters, down to this Euclidean norm.
        max_norm : float, optional
            After each step, scales each unit's incoming weights down to this norm.
        bounds : dict
            After each step, clips the layers or parameters that it names to (lower, upper), as in
            {"output.weight": (0, None)}. A bound is a number or an array, and None is no bound.
            `Ascending` in place of the pair keeps a `GridEmbedding` monotone. The fit ends within
            the bounds, and refuses a frozen parameter outside them. They apply to the weights of
            `parameters`, which act on the scaled inputs and targets. For bounds in your own
            units, make the network with standardize=False.
        freeze : list of str
            Layers or parameters that do not change, such as "hidden", "hidden.0" or "output.bias".
        rate_factors : dict
            Multiplies the learning rate of the layers or parameters that it names, as in
            {"hidden": 0.1}. Where several names cover a parameter, the longest counts.
        dropout_factor : float or schedule
            From 0 to 1. It multiplies every dropout rate, so a schedule can fade dropout out.
        average : float, optional
            The model gets an exponential moving average (EMA) of the weights, with this decay at
            each step, such as 0.999.
        precision : "int16" or the network's dtype, optional
            With "int16", products run on 16-bit integers in the layers where that is faster.
            Weights, state and predictions stay float32. A fit that chooses its optimizer uses it.
        shuffle : bool
        sample_weight : array, optional
            Not negative. Only the ratios matter, except in chunks, which are not rescaled.
        jacobian : array, or a dict for several heads, optional
            Known derivatives to fit too, in the shape of `net.jacobian(X)`, whose axis of one
            output may be left out. NaN means unknown. The losses that are reported leave them out.
        validation : (X, y), (X, y, sample_weight), float or array of bool, optional
            A float holds out that share of the rows, with their copies, and none that an earlier
            fit trained on. An array marks the rows of X to hold out.
        metrics : list of str or function
            Measured on the training and the validation rows after each epoch: "accuracy", "error",
            "auc", "average_precision", "log_loss", "mse", "rmse", "mae", "r2", or a function of
            (y, predictions). With heads, "price.rmse" and {"price": ["rmse"]} are for one of them.
        early_stopping : bool or EarlyStopping
        callbacks : list of function
            callback(net, history) runs after each epoch, and stops training by returning True.
        time_limit : float, optional
            Seconds from the call, after which training stops, in the middle of an epoch if need be.
        progress : bool, optional
            By default a bar appears after a second, in a terminal or a notebook only.
        comm : mpi4py communicator, optional
            Trains one model on the shards of all its ranks. `batch_size` is then the global batch.
        sync_every : int
            With `comm`, 1 sums gradients at each step, and k > 1 averages weights every k steps.
        """

        def options() -> Options:
            return Options.of(
                epochs=epochs, batch_size=batch_size, optimizer=optimizer, l1=l1, l2=l2,
                weight_decay=weight_decay, clip_norm=clip_norm, max_norm=max_norm, freeze=freeze,
                dropout_factor=dropout_factor, average=average, shuffle=shuffle, metrics=metrics,
                early_stopping=early_stopping, callbacks=callbacks, time_limit=time_limit,
                progress=progress, precision=precision, rate_factors=rate_factors, bounds=bounds,
            )  # fmt: skip

        ranks = Ranks()
        if comm is not None:
            from ._train.mpi.ranks import MpiRanks

            ranks = MpiRanks(comm, sync_every)
        elif sync_every != 1:
            raise ValueError("sync_every is for training under MPI. Pass comm too.")
        model, arrays = self._model, (X, y, sample_weight, jacobian)
        return model.run_exclusively(fit, self, model, arrays, validation, options, ranks)

    def gradients(
        self, X: Any, y: Any, sample_weight: Any = None, *, l1: float = 0.0, l2: float = 0.0
    ) -> Gradients:
        """The gradient of `loss`, plus the penalties, with respect to every parameter."""
        l1, l2 = _checks.number("l1", l1, least=0), _checks.number("l2", l2, least=0)
        return gradients_of(self._model, self._model.runtime.dataset(X, y, sample_weight), l1, l2)

    def input_gradients(
        self, X: Any, y: Any = None, *, output: int | str | tuple[str, int] | None = None
    ) -> Array:
        """(rows, inputs): the gradient, with respect to each row of X, of that row's cost.

        Without `y`, it is that of the linear output numbered `output`, such as a class's logit.
        With heads, `output` may be a head's name and a number, or the name of one with one output.
        """
        runtime, layout = self._model.runtime, self._model.layout
        if y is not None and output is None:
            return runtime.input_gradients(runtime.dataset(X, y))
        if y is None and isinstance(output, str | tuple):
            name, *place = (output,) if isinstance(output, str) else output
            head = layout.head_named("output", name)
            if len(place) > 1 or (not place and head.output.width > 1):
                raise ValueError(
                    f"output must pick one of that head's outputs, as {(name, 0)} does."
                )
            last = head.output.width - 1
            output = head.columns.start + _checks.whole("output", [*place, 0][0], 0, last)
        if y is not None or (output is None and layout.width > 1):
            raise ValueError("Pass either y, for the cost's gradient, or the number of an output.")
        chosen = np.zeros(layout.width, layout.dtype)
        chosen[_checks.whole("output", output or 0, least=0, most=layout.width - 1)] = 1
        inputs = runtime.matrix(X)
        return runtime.backpropagate(inputs, np.broadcast_to(chosen, (inputs.rows, layout.width)))

    def jacobian(self, X: Any) -> Any:
        """(rows, outputs, inputs): the derivatives of `predict`, or of `predict_proba`.

        They are in the units of X and y. Several quantiles count as outputs, level after level.
        With heads, it gives a dict of such arrays.
        """
        return self._by_head(jacobians_of(self._model, X))

    def derivatives(self, X: Any, derivatives: Sequence[Sequence[int | str]]) -> Any:
        """(rows, derivatives, outputs): any derivatives of `predict`, or of `predict_proba`.

        They are in the units of X and y. With heads, it gives a dict of such arrays.

        Parameters
        ----------
        derivatives : list of tuples
            Each lists up to four inputs to differentiate by, as numbers or as labels of `columns`.
            () is the value, (0,) a first derivative, (0, 0) a second and (0, 1) a mixed one.
        """
        runtime = self._model.runtime
        wanted = runtime.derivatives(derivatives)
        return wanted.shaped(wanted.in_user_units(wanted(runtime.matrix(X))))

    def parameter_jacobian(self, X: Any, *, freeze: Sequence[str] = ()) -> Any:
        """(rows, outputs, parameters): the derivatives of each prediction by the parameters.

        The last axis has the arrays of `parameters`, each flattened, without those that are frozen
        or never train. It is in float64. With heads, it gives a dict of such arrays.
        """
        frozen = self._model.layout.frozen(_checks.as_list("freeze", freeze))
        return parameter_jacobian(self._model, X, frozen)

    # The estimators of fusemlp.sklearn use the next three methods.

    def _snapshot(self) -> Snapshot:
        """Returns a copy of all that training changes, which its `restore` puts back."""
        return Snapshot(self._model)

    def _reseed(self, seed: int) -> None:
        """Changes the seed of the shuffling and of dropout. The weights stay."""
        self._model.state = self._model.state._replace(seed=seed)

    def _resume_from(self, other: MLP) -> None:
        """Takes `other`'s threads, and its weights and training state if the shapes are equal."""
        ours, theirs = self._model, other._model
        ours.runtime.set_threads(theirs.runtime.threads)
        if [*ours.layout.shapes.values()] == [*theirs.layout.shapes.values()]:
            ours.copy_from(theirs)

    def _is_untrained(self) -> bool:
        """Returns whether the weights are still those that the seed drew."""
        if self.steps_trained:
            return False
        if "inputs" in self._model.scaler.pending:
            return True
        fresh = MLP(self.inputs, self.hidden, self.output, seed=self.seed, dtype=self.dtype)._model
        ours, drawn = self._model.views(), fresh.views()
        return bool(fresh.scaler.pending) and all(
            np.array_equal(ours[x.name], drawn[x.name]) for x, _ in fresh.layout.affines
        )

    def quantize(self, bits: int = 8, *, X: Any = None, y: Any = None) -> QuantizedMLP:
        """A frozen copy for serving, whose weights are integers of 8 or 16 `bits`.

        A layer gets more bits if fewer could move the outputs too far. Later changes to this
        network do not reach the copy.

        Parameters
        ----------
        X : array, frame or sparse matrix, optional
            Typical rows, on which the errors are measured. Without them, a network whose inputs
            may be of any size, such as an imported one, keeps 16 bits in most layers.
        y : array, optional
            Their targets, which show how much error a regression can bear.
        """
        model = _io.folded(self._model)
        return QuantizedMLP._of(quantized_model(model, bits, X, y, self._is_untrained()))

    def save(self, path: _io.Path, *, optimizer: bool = True) -> None:
        """Writes a safetensors file, atomically, for `fusemlp.load`.

        With the `optimizer`'s state, training resumes to the bit. Without, the file is smaller.
        """
        self._to_file(optimizer).write(path)

    def to_onnx(self, path: _io.Path, *, dtype: Any = "float32") -> None:
        """Writes an ONNX model with the input `X`, of any number of rows, in that `dtype`.

        Its output `prediction` matches `predict`. A classifier's first is `probabilities`. With
        heads, each prediction has its head's name, and other results are named as "size.scale" is.
        """
        _io.export_onnx(_io.folded(self._model), path, dtype)

    def to_c(
        self, path: _io.Path, name: str = "model", *, jacobian: bool = False, dtype: Any = None
    ) -> None:
        """Writes a C99 source file to `path`, and a header beside it that ends in `.h`.

        They have `void model_predict(const float *row, float *result)`, which gives what `predict`
        does, or a classifier's probabilities.

        Parameters
        ----------
        name : str
            The start of every name in the files.
        jacobian : bool
            Adds `model_jacobian`, which gives the derivatives as well.
        dtype : "float32" or "float64", optional
            Makes everything float or double. By default the layers have the model's type, and rows
            and results are doubles if a float cannot hold a column or a target, such as a time.
        """
        from ._io.c import export_c

        export_c(_io.folded(self._model), path, name, jacobian, dtype)

    def __repr__(self) -> str:
        parameters = self._model.layout.parameters
        return self._summary({x.name: x.shape for x in parameters if not x.tensor.is_statistic})
