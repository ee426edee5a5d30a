"""The tabular classifier."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from ..._data import BLOCK_BYTES, Array, relative
from ..._io import Path
from ...outputs import Categorical
from .._labels import row_weights
from ._base import TabularEstimator
from ._calibration import calibrate, log_prior
from ._cells import cells_of
from ._encoder import Encoder
from ._export import export_classifier


def _classes_and_labels(y: Array) -> tuple[Array, Array]:
    if y.dtype == object:
        cells = cells_of("y", y)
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


class TabularClassifier(ClassifierMixin, TabularEstimator):  # type: ignore[misc]
    """An ensemble of networks that classifies the rows of a raw table, with no tuning.

    X is a pandas, Polars or Arrow table, an array, a list of dicts or a dict, of numbers, dates,
    categories and text, with missing values anywhere. Probabilities are calibrated.

    Parameters
    ----------
    n_members : int
        The number of networks. Each holds out another fold of the rows, to pick its best epoch.
    epochs : int, optional
        The default depends on the table's size.
    class_weight : dict or "balanced", optional
    column_types : dict, optional
        Overrides how columns are read, by label: "number", "date", "category", "text" or "ignore";
        "1,234.5" or "1.234,5" for numbers; or a layout of dates, such as "%d/%m/%Y".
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
    columns_ : dict
        For each column: its kind, its layout, its missing share, and why it was left out if it was.
    members_ : list of MLP
    n_features_in_, feature_names_in_
    """

    __module__ = "fusemlp.sklearn"  # which is what pickles name
    _saved: ClassVar[Mapping[str, Any]] = {"_encoder": Encoder, "classes_": np.ndarray}

    def __init__(
        self,
        n_members: int = 6,
        *,
        epochs: int | None = None,
        class_weight: Any = None,
        column_types: Mapping[Any, str] | None = None,
        time_limit: float | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_members = n_members
        self.epochs = epochs
        self.class_weight = class_weight
        self.column_types = column_types
        self.time_limit = time_limit
        self.n_jobs = n_jobs
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        run = self._begin(X, y, sample_weight)
        classes, labels = _classes_and_labels(run.y)
        if self.class_weight is not None:
            run.weights = relative(row_weights(self.class_weight, classes, labels, run.weights))
        labels = run.encode(labels, len(classes))
        prior = log_prior(labels, len(classes), run.weights)
        members, held, logits = run.train(labels, Categorical(len(classes), bias=prior))
        calibrate(
            members, prior, logits, labels[held], None if run.weights is None else run.weights[held]
        )
        return self._adopt(run.encoder, classes_=classes, members_=members)

    def _is_consistent(self) -> bool:
        outputs = {(type(net.output), net.output.width) for net in self.members_}
        return self.classes_.ndim == 1 and outputs == {(Categorical, len(self.classes_))}

    def predict_proba(self, X: Any) -> Array:
        """The mean of the members' probabilities, with a column for each of `classes_`."""
        inputs = self._inputs(X)
        result = np.empty((len(inputs), len(self.classes_)))
        for rows, probabilities in self._probabilities(inputs):
            result[rows] = probabilities
        return result

    def predict(self, X: Any) -> Array:
        blocks = self._probabilities(self._inputs(X))
        likeliest = np.concatenate([probabilities.argmax(axis=1) for _, probabilities in blocks])
        return self.classes_[likeliest]

    def _probabilities(self, inputs: Array) -> Iterator[tuple[slice, Array]]:
        """Block by block, since there may be thousands of classes."""
        size = max(64, BLOCK_BYTES // 8 // len(self.classes_))
        for first in range(0, len(inputs), size):
            block = inputs[first : first + size]
            total = np.zeros((len(block), len(self.classes_)))
            for net in self.members_:
                total += net.predict_proba(block)
            yield slice(first, first + size), total / total.sum(axis=1, keepdims=True)

    def to_onnx(self, path: Path) -> None:
        """Writes the preprocessing and all members as one graph, with an input for each column."""
        check_is_fitted(self)
        export_classifier(self._encoder, self.members_, self.classes_, path)
