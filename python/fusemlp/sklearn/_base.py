"""The base class of MLPClassifier and MLPRegressor, which fits, predicts and saves."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from operator import is_
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from ..errors import DivergenceError, ModelFileError
from ..network import MLP
from . import _export, _inputs, _lbfgs, _networks
from ._constraints import Constraint, check_parameters
from ._descent import StochasticSolver
from ._objective import EstimatorLoss, Examples
from ._types import Array, Path
from ._validation import Validation, split
from ._weights import NetworkHolder

_OUT_ACTIVATIONS = {"categorical": "softmax", "bernoulli": "logistic", "poisson": "exp"}
_CURVES = ("loss_curve_", "validation_scores_", "validation_loss_curve_")
# This holds X, y and sample_weight as the user gave them.
Given = tuple[Any, Any, Any]
_OPTIONAL_NUMBER = (Real, type(None))
_OPTIONAL_LIST = (list, type(None))


class _Rollback:
    """A copy of all that a fit can change, which is restored if the fit fails."""

    def __init__(self, estimator: BaseMLP, net: MLP | None) -> None:
        self._estimator = estimator
        self._attributes = fitted = dict(vars(estimator))
        self._lengths = [(fitted[x], len(fitted[x])) for x in _CURVES if fitted.get(x) is not None]
        self._snapshot = None if net is None else net._snapshot()

    def restore(self) -> None:
        self._estimator.__dict__.clear()
        self._estimator.__dict__.update(self._attributes)
        for curve, length in self._lengths:
            del curve[length:]
        if self._snapshot is not None:
            self._snapshot.restore()


class BaseMLP(NetworkHolder):
    _constraints: ClassVar[Mapping[str, Constraint]]
    _has_numeric_targets: ClassVar[bool]
    _saved: ClassVar[Mapping[str, Any]] = {
        "classes_": np.ndarray,
        "feature_names_in_": np.ndarray,
        "n_iter_": Real,
        "t_": Real,
        "loss_": Real,
        "best_loss_": _OPTIONAL_NUMBER,
        "best_validation_score_": _OPTIONAL_NUMBER,
        "loss_curve_": list,
        "validation_scores_": _OPTIONAL_LIST,
        "validation_loss_curve_": _OPTIONAL_LIST,
        "_label_form": str,
        "_stalls": Real,
        "_rates": tuple,
    }

    _checked: list[Any] | None = None  # These are the parameters' values at the last check.
    _generator: np.random.RandomState | None = None
    _rates: tuple[float, float] | None = None
    _stalls = 0

    def _set_parameters(self, arguments: Mapping[str, Any]) -> None:
        for name in self._constraints:
            setattr(self, name, arguments[name])

    def _learn_targets(self, y: Any, classes: Any, is_first: bool, is_partial: bool) -> None:
        """Records what kind of targets these are, or checks that they are of the known kind."""

    def _examples(self, X: Any, y: Any, weights: Array | None, name: str) -> Examples:
        raise NotImplementedError

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Trains from new weights, or with `warm_start` from the current ones.

        An error leaves the model as it was. Ctrl-C raises, and keeps what was learned so far.

        Parameters
        ----------
        X : array, DataFrame or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array of shape (n_samples,), optional
            The weights must not be negative.
        X_val, y_val, sample_weight_val : optional
            These rows are scored after each epoch. `early_stopping` then holds out none of X.
        """
        held = X_val, y_val, sample_weight_val
        if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
            raise ValueError("A validation set needs both X_val and y_val.")
        return self._fit((X, y, sample_weight), None if X_val is None else held, is_partial=False)

    def _fit(self, given: Given, held: Given | None, is_partial: bool, classes: Any = None) -> Self:
        resumes = (is_partial or self.warm_start) and self.__sklearn_is_fitted__()
        net = self.network_ if resumes else None
        rollback = _Rollback(self, net)
        try:
            X, solve = self._prepare(net, given, held, is_partial, classes)
        except BaseException:
            rollback.restore()
            raise
        try:
            warning = solve()
        except Exception as error:
            rollback.restore()
            if isinstance(error, ValueError):
                _inputs.check_finite(self, X)
            if isinstance(error, DivergenceError):
                raise ValueError(
                    "Solver produced non-finite parameter weights. The input data may contain "
                    "large values and need to be preprocessed. A lower learning_rate_init may "
                    "also help."
                ) from None
            raise
        if warning is not None:
            warnings.warn(warning, ConvergenceWarning, stacklevel=3)
        return self

    def _prepare(
        self, net: MLP | None, given: Given, held: Given | None, is_partial: bool, classes: Any
    ) -> tuple[Any, Callable[[], str | None]]:
        """Checks the parameters and data, and sets up the network. Returns X and the solver."""
        values = [getattr(self, name) for name in self._constraints]
        is_changed = self._checked is None or not all(map(is_, values, self._checked))
        if is_changed or net is None:
            check_parameters(self, self._constraints)
        self._check_combination(held is not None, is_partial)
        if net is None:
            for name in (*self._saved, *self._network_attributes, "n_features_in_", "_views"):
                self.__dict__.pop(name, None)
        X, y = _inputs.check_examples(self, given[0], given[1], reset=net is None)
        self._learn_targets(y, classes, net is None, is_partial)
        weights = _inputs.check_weights(given[2], X.shape[0], "sample_weight")
        examples = self._examples(X, y, weights, "y")
        rng = self._random_state()
        if net is None:
            net = self._new_network(examples, rng)
            self._set_shape_attributes(net)
        elif is_changed:
            net = self._apply_parameters(net)
            self._set_shape_attributes(net)
        self._checked = values
        if not is_partial and isinstance(X, np.ndarray) and X.strides[1] != X.itemsize:
            # A fit reads each row many times, so column-major data is copied once.
            examples = examples._replace(X=np.ascontiguousarray(X))
        return X, self._solver(net, examples, held, rng, is_partial)

    def _check_combination(self, has_validation: bool, is_partial: bool) -> None:
        if self.solver == "lbfgs":
            if self.dropout or has_validation:
                extra = "dropout" if self.dropout else "X_val"
                raise ValueError(f"{extra} needs solver='adam' or 'sgd', not 'lbfgs'.")
        elif is_partial and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True. Use fit for that.")

    def _random_state(self) -> np.random.RandomState:
        """Returns the generator to draw from. An integer seed restarts it in every call."""
        if self.random_state is None or isinstance(self.random_state, np.random.RandomState):
            return check_random_state(self.random_state)
        # Seeding a generator is far quicker than making one.
        self._generator = self._generator or np.random.RandomState(0)
        self._generator.seed(int(self.random_state))
        return self._generator

    def _new_network(self, examples: Examples, rng: np.random.RandomState) -> MLP:
        sizes, X, targets = self.hidden_layer_sizes, examples.X, examples.targets
        widths = list(sizes) if hasattr(sizes, "__len__") else [sizes]
        hidden = _networks.hidden_layers(widths, self.activation, self.dropout)
        output = self._output(1 if targets.ndim == 1 else targets.shape[1])
        return self._bind(
            _networks.random_network(X.shape[1], hidden, output, self._dtype_for(X.dtype), rng)
        )

    def _set_shape_attributes(self, net: MLP) -> None:
        self.n_layers_ = len(self.coefs_) + 1
        self.n_outputs_ = net.output.width
        self.out_activation_ = _OUT_ACTIVATIONS.get(net.output.engine_cost.name, "identity")
        self.__dict__.setdefault("n_iter_", 0)
        self.__dict__.setdefault("t_", 0)

    def _solver(
        self,
        net: MLP,
        examples: Examples,
        held: Given | None,
        rng: np.random.RandomState,
        is_partial: bool,
    ) -> Callable[[], str | None]:
        if self.solver == "lbfgs":
            objective = EstimatorLoss(net, examples)
            return lambda: _lbfgs.minimize(self, objective)
        if examples.weights is not None or self.early_stopping:
            # The engine's own check covers only the rows that it trains on.
            _inputs.check_finite(self, examples.X)
        kept = held_out = None
        if held is not None:
            X, y = _inputs.check_examples(self, held[0], held[1], reset=False)
            weights = _inputs.check_weights(held[2], X.shape[0], "sample_weight_val")
            held_out = self._examples(X, y, weights, "y_val")
        elif self.early_stopping:
            kept, held_out = split(net, examples, self.validation_fraction, rng)
        objective = EstimatorLoss(net, examples, kept)
        validation = None if held_out is None else Validation(self, net, held_out)
        return StochasticSolver(self, objective, validation, rng, is_partial).run

    def _predict_with(self, X: Any, method: Callable[[MLP, Any], Array]) -> Array:
        """Returns method(network, X), with scikit-learn's checks and errors.

        For speed, a float array is checked only if the network refuses it.
        """
        net = self._network
        is_plain = type(X) is np.ndarray and "feature_names_in_" not in self.__dict__
        if net is not None and is_plain and X.dtype.kind == "f" and self._is_bound():
            try:
                return method(net, X)
            except ValueError:
                pass
        net = self.network_
        X = _inputs.check_rows(self, X)
        try:
            return method(net, X)
        except ValueError:
            _inputs.check_finite(self, X)
            raise

    def _linear_outputs(self, net: MLP, X: Any) -> Array:
        """Returns the linear outputs, in float64 if scikit-learn would compute in that type."""
        outputs = net.linear_outputs(X)
        return outputs.astype(np.float64) if self._is_promoted(net, X) else outputs

    def _is_promoted(self, net: MLP, X: Any) -> bool:
        if X.dtype == net.dtype or net.dtype.itemsize == 8 or self.dtype is not None:
            return False
        return not np.can_cast(X.dtype, np.float32)

    def save(self, path: Path, *, optimizer: bool = True) -> None:
        """Writes a safetensors file, without pickle, for `fusemlp.load`.

        With the `optimizer`'s state the file is larger, but `partial_fit` resumes exactly.
        """
        check_parameters(self, self._constraints)
        self._save(path, optimizer)

    def _check_loaded(self) -> None:
        check_parameters(self, self._constraints)
        net = self.network_
        self.n_features_in_ = net.inputs
        self._set_shape_attributes(net)
        output = self._output(net.output.width)
        # A regressor's loss may have been changed since it was fitted.
        if output != net.output and (output.is_classifier or net.output.is_classifier):
            raise ModelFileError(f"its network ends in {net.output}, where it needs {output}.")
        if output.is_classifier and self.classes_.ndim != 1:
            raise ModelFileError("its classes are not a list.")
        names = getattr(self, "feature_names_in_", None)
        if names is not None and names.shape != (net.inputs,):
            raise ModelFileError(
                f"it does not have a feature name for each of {net.inputs} inputs."
            )

    def to_onnx(self, path: Path, *, dtype: Any = "float32") -> None:
        """Writes an ONNX model with the input `X`, of any number of rows, in that `dtype`.

        The output `prediction` matches `predict`. A classifier has `probabilities` before it.
        """
        _export.export(self, path, dtype)
