"""The tabular classifier."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from ..._container import Path
from ..._core import Array
from ..._dataset import as_sample_weight
from ...outputs import Categorical
from ._base import TabularEstimator
from ._export import export_classifier
from ._reading import cells_of

# It lowers the error. Sharpening the logits afterwards undoes its harm to the probabilities.
_LABEL_SMOOTHING = 0.1


def _classes_and_labels(y: Array) -> tuple[Array, Array]:
    if y.dtype == object:
        cells = cells_of(y.tolist())
        missing = np.array([cell is None for cell in cells.distinct])[cells.places]
        if not missing.any() and not any(isinstance(cell, str) for cell in cells.distinct):
            y = np.array(cells.distinct)[cells.places] if np.isscalar(cells.distinct[0]) else y
    else:
        missing = y != y
    if missing.any():
        raise ValueError(f"y has a missing value (NaN) at row {missing.argmax()}. Drop that row.")
    if y.dtype.kind == "f" and np.isinf(y).any():
        raise ValueError(f"y has an infinite value (infinity) at row {np.isinf(y).argmax()}.")
    check_classification_targets(y)
    return np.unique(y, return_inverse=True)


def _best_sharpness(logits: Array, labels: Array, weights: Array | None) -> float:
    """The factor on the logits that gives held-out rows the least log loss (Guo and others, 2017).

    A weak prior at 1 keeps it finite when every row is right.
    """
    held = ~np.isnan(logits[:, 0])
    logits, labels = logits[held], labels[held, None]
    weights = None if weights is None else weights[held]

    def cost(log_factor: float) -> float:
        hits = np.take_along_axis(log_softmax(logits * np.exp(log_factor), axis=1), labels, 1)
        return float(log_factor**2 / len(labels) - np.average(hits[:, 0], weights=weights))

    return float(np.exp(minimize_scalar(cost, bounds=(-3, 3), options={"xatol": 1e-3}).x))


class TabularClassifier(ClassifierMixin, TabularEstimator):  # type: ignore[misc]
    """An ensemble of networks that classifies the rows of a raw table, with no tuning.

    X is a pandas or Polars DataFrame, or an array, of numbers, text, categories, booleans and
    dates, with missing values anywhere. Probabilities are calibrated on held-out rows.

    Parameters
    ----------
    n_members : int
        The number of networks. Each holds out another fold of the rows, to pick its best epoch.
    epochs : int, optional
        The default depends on the table's size.
    class_weight : dict or "balanced", optional
    time_limit : float, optional
        Seconds for the whole fit, which the members share.
    n_jobs : int, optional
        Members that train at once. The default is every core. Results do not depend on it.
    progress : bool, optional
        By default a bar appears after a second, in a terminal or a notebook only.
    random_state : int or RandomState, optional

    Attributes
    ----------
    classes_ : array
    members_ : list of MLP
    n_features_in_, feature_names_in_
    """

    _saved = ("classes_",)

    def __init__(
        self,
        n_members: int = 6,
        *,
        epochs: int | None = None,
        class_weight: Any = None,
        time_limit: float | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_members = n_members
        self.epochs = epochs
        self.class_weight = class_weight
        self.time_limit = time_limit
        self.n_jobs = n_jobs
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        run = self._begin(X, y, sample_weight)
        classes, labels = _classes_and_labels(run.y)
        if self.class_weight is not None:
            by_class = compute_class_weight(
                self.class_weight, classes=classes, y=classes[labels], sample_weight=run.weights
            )
            # A class whose rows all weigh nothing is "balanced" by an infinite weight.
            by_row = np.where(np.isinf(by_class), 0, by_class)[labels]
            by_row = as_sample_weight(by_row, len(labels), "class_weight")
            run.weights = by_row if run.weights is None else by_row * run.weights
        labels = run.drop_weightless(labels)
        members, logits = run.train(labels, Categorical(len(classes), _LABEL_SMOOTHING))
        sharpness = _best_sharpness(logits, labels, run.weights)
        for net in members:
            net.weights[-1] *= sharpness
            net.biases[-1] *= sharpness
        return self._adopt(run.encoder, classes_=classes, members_=members)

    def _is_consistent(self) -> bool:
        outputs = {(type(net.output), net.output.width) for net in self.members_}
        return self.classes_.ndim == 1 and outputs == {(Categorical, len(self.classes_))}

    def predict_proba(self, X: Any) -> Array:
        """The mean of the members' probabilities, with a column for each of `classes_`."""
        inputs = self._inputs(X)
        total = np.zeros((len(inputs), len(self.classes_)))
        for net in self.members_:
            total += net.predict_proba(inputs)
        return total / total.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> Array:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def to_onnx(self, path: Path) -> None:
        """Writes the preprocessing and all members as one graph, with an input for each column."""
        check_is_fitted(self)
        export_classifier(self._encoder, self.members_, self.classes_, path)
