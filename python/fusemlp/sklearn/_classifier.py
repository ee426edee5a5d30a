"""The replacement for scikit-learn's MLPClassifier."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import scipy.sparse
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import unique_labels

from sklearn import get_config

from ..activations import ActivationLike
from ..network import MLP
from ..outputs import Bernoulli, Categorical, Output
from . import _constraints, _labels
from ._base import BaseMLP
from ._objective import Examples
from ._types import Array

# A binary logit times these signs gives a logit for each class. The keys are item sizes.
_SIGNS = {4: np.array([[-1, 1]], np.float32), 8: np.array([[-1, 1]], np.float64)}
# Below this, near the end of float32's range, a probability's logarithm comes from the logits.
_TINY = 1e-30


def _logits_by_class(logits: Array) -> Array:
    return logits * _SIGNS[logits.itemsize] if logits.shape[1] == 1 else logits


def _has_partial_fit(model: MLPClassifier) -> bool:
    if model.solver == "lbfgs":
        raise AttributeError("partial_fit needs solver='adam' or 'sgd', not 'lbfgs'.")
    return True


class MLPClassifier(ClassifierMixin, BaseMLP):  # type: ignore[misc]
    """A multilayer perceptron that minimises the log-loss.

    It has the parameters, methods and attributes of `sklearn.neural_network.MLPClassifier`, with
    the same meanings and defaults. Only what it adds is listed here.

    Parameters
    ----------
    activation : str or LeakyReLU or PReLU or ELU
        Any of fusemlp's activations, or "logistic".
    dropout : float
        The share of each hidden layer's values that a training step sets to zero.
    scoring : str or callable, optional
        The validation score, where higher is better: "loss" for minus the loss, a scorer's name, or
        scorer(estimator, X, y). The default is accuracy.
    dtype : "float32" or "float64", optional
        The type to compute in. The default is float32 for float32 X, and otherwise float64.
    class_weight : dict or "balanced", optional
        Multiplies each row's weight. "balanced" gives every class the same total.

    Attributes
    ----------
    network_ : fusemlp.MLP
    validation_loss_curve_ : list of float or None
        The loss on the validation rows after each epoch, without the penalty.
    """

    __module__ = "fusemlp.sklearn"  # Pickles name this public module.
    loss = "log_loss"
    _constraints = _constraints.CLASSIFIER
    _has_numeric_targets = False
    _label_form = "single"  # It is "dense" or "sparse" if y is a multilabel matrix.

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: ActivationLike = "relu",
        *,
        solver: str = "adam",
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 0.001,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: int | np.random.RandomState | None = None,
        tol: float = 1e-4,
        verbose: bool | int = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        dropout: float = 0.0,
        scoring: str | Callable[..., float] | None = None,
        dtype: Any = None,
        class_weight: Mapping[Any, float] | str | None = None,
    ) -> None:
        self._set_parameters(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _output(self, width: int) -> Output:
        count = len(self.classes_)
        if self._label_form != "single":
            return Bernoulli(count, init=0.0)
        return Categorical(count, init=0.0) if count > 2 else Bernoulli(init=0.0)

    def _learn_targets(self, y: Any, classes: Any, is_first: bool, is_partial: bool) -> None:
        if is_partial and self.class_weight == "balanced":
            raise ValueError(
                "partial_fit sees only part of y, so cannot balance the classes. Pass a dict as "
                "class_weight, such as one from sklearn.utils.compute_class_weight."
            )
        if is_first:
            if is_partial and classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
            self.classes_: Array = unique_labels(classes) if is_partial else _labels.classes_in(y)
            if y.ndim == 2:
                self._label_form = "sparse" if scipy.sparse.issparse(y) else "dense"
        elif not is_partial:
            if not np.array_equal(found := _labels.classes_in(y), self.classes_):
                raise ValueError(
                    "warm_start can only be used where `y` has the same classes as in the previous "
                    f"call to fit. Previously got {self.classes_}, `y` has {found}"
                )
        elif not (
            classes is None
            or np.array_equal(classes, self.classes_)
            or np.array_equal(unique_labels(classes), self.classes_)
        ):
            raise ValueError(
                f"`classes={classes!r}` is not the same as on last call to partial_fit, which had "
                f"{self.classes_!r}."
            )

    def _examples(self, X: Any, y: Any, weights: Array | None, name: str) -> Examples:
        targets = _labels.encode(self.classes_, self._label_form != "single", y, name)
        if self.class_weight is None:
            return Examples(X, y, targets, weights, weights)
        combined = _labels.row_weights(self.class_weight, self.classes_, targets, weights)
        return Examples(X, y, targets, weights, combined)

    @available_if(_has_partial_fit)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Trains for one pass over these rows. The first call needs all the `classes`."""
        return self._fit((X, y, sample_weight), None, is_partial=True, classes=classes)

    def predict(self, X: Any) -> Any:
        """Returns each row's likeliest class, or a row of 0 and 1 for multilabel targets."""
        codes = self._predict_with(X, MLP.predict)
        if self._label_form == "single":
            # With one class, the binary output may still predict class 1.
            return self.classes_.take(codes, mode="clip")
        if self._label_form == "dense":
            return codes
        as_array = get_config().get("sparse_interface") == "sparray"
        return (scipy.sparse.csr_array if as_array else scipy.sparse.csr_matrix)(codes)

    def predict_proba(self, X: Any) -> Array:
        """Returns the probabilities, with a column for each of `classes_`."""
        return self._predict_with(X, self._probabilities)

    def predict_log_proba(self, X: Any) -> Array:
        """Returns the logarithm of `predict_proba`, which stays finite where that underflows."""
        return self._predict_with(X, self._log_probabilities)

    def _probabilities(self, net: MLP, X: Any) -> Array:
        count = len(self.classes_)
        has_columns = count > 2 or (count == 2 and self._label_form != "single")
        if has_columns and not self._is_promoted(net, X):
            return net.predict_proba(X)
        logits = self._linear_outputs(net, X)
        if count > 2 and self._label_form == "single":
            return softmax(logits, axis=1)
        if count == 1:
            return np.ones_like(logits)
        return expit(_logits_by_class(logits))

    def _log_probabilities(self, net: MLP, X: Any) -> Array:
        probabilities = self._probabilities(net, X)
        logarithms = np.log(np.maximum(probabilities, _TINY))
        if (is_tiny := probabilities < _TINY).any():
            logits = self._linear_outputs(net, X)
            if isinstance(net.output, Categorical):
                exact = log_softmax(logits, axis=1)
            else:
                exact = log_expit(_logits_by_class(logits))
            logarithms[is_tiny] = exact[is_tiny]
        return logarithms
