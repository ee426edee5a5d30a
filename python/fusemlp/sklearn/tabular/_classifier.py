"""The tabular classifier."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from ..._data import as_codes, relative
from ...outputs import Bernoulli, Categorical
from .._labels import row_weights
from .._types import Array, Path
from ._base import SAVED, TabularEstimator, as_targets
from ._ensemble.calibration import calibrated, fit_calibration, log_prior
from ._ensemble.tasks import BLOCK_BYTES, Multiclass, Multilabel
from ._ensemble.training import Training
from ._export import export_classifier
from ._reading.cells import cells_of

# The held-out rows that calibration sees, at least, however many classes there are.
_LEAST_SAMPLE = 500
# More held-out probabilities than this would dwarf the model, and are not kept.
_MOST_HELD_OUT = 2**24


def _checked_labels(name: str, y: Array) -> Array:
    if y.dtype == object:
        cells = cells_of(name, y)
        missing = np.array([cell is None for cell in cells.distinct])[cells.indices]
        if not missing.any() and not any(isinstance(cell, str) for cell in cells.distinct):
            y = np.array(cells.distinct)[cells.indices] if np.isscalar(cells.distinct[0]) else y
    else:
        missing = y != y
    if missing.any():
        raise ValueError(
            f"{name} has a missing value (NaN) at row {missing.argmax()}. Drop that row."
        )
    if y.dtype.kind == "f" and np.isinf(y).any():
        raise ValueError(f"{name} has an infinite value (infinity) at row {np.isinf(y).argmax()}.")
    return y


def _classes_and_labels(targets: Mapping[str, Array]) -> tuple[Array, Array]:
    check_classification_targets(y := _checked_labels("y", targets["y"]))
    classes = np.unique(y)
    parts = [as_codes("y", y, classes)]
    if "y_val" in targets:
        parts.append(as_codes("y_val", _checked_labels("y_val", targets["y_val"]), classes))
    return classes, np.concatenate(parts, dtype=np.int64)


def _indicators(name: str, y: Array) -> Array:
    indicators = np.column_stack([_checked_labels(name, column) for column in y.T])
    if not (is_indicator := (indicators == 0) | (indicators == 1)).all():
        row, column = np.argwhere(~is_indicator)[0]
        raise ValueError(
            f"{name} has several columns, so each must hold 0 or 1 for one label, but it has "
            f"{y[row].tolist()[column]!r} at row {row}, column {column}. For several targets of "
            "other classes, use scikit-learn's MultiOutputClassifier."
        )
    return indicators


def _decided(probabilities: Array, is_multilabel: bool) -> Array:
    return (probabilities > 0.5).astype(np.int64) if is_multilabel else probabilities.argmax(axis=1)


def _calibration_of(run: Training, prior: Array) -> Array:
    race, rows = run.race, run.race.folds.held_rows
    if len(rows) > (most := max(_LEAST_SAMPLE, min(BLOCK_BYTES // 8 // len(prior), 50_000))):
        rows = run.rng.choice(rows, most, replace=False)
    weights = None if race.task.weights is None else race.task.weights[rows]
    return fit_calibration(
        prior, race.held_out(rows), race.task.targets[rows], weights, len(race.inputs)
    )


def _calibration_without(run: Training, part: int) -> Array:
    """The calibration for one part of the cross-fit, from its other parts."""
    task, cross_fit, held = run.race.task, run.race.cross_fit, run.race.folds.held_rows
    assert cross_fit is not None
    prior, others = task.constant[1], cross_fit.part_of[held] != part
    rows = held[others]
    if not len(rows):
        return np.outer([1, 1, 0], np.ones(len(prior)))
    weights = None if task.weights is None else task.weights[rows]
    return fit_calibration(
        prior, cross_fit.predictions[others], task.targets[rows], weights, len(task.targets)
    )


def _held_out(
    run: Training, labels: Array, weights: Array | None, calibration: Array | None
) -> dict[str, Any]:
    """The held-out attributes, from the labels and the weights of the given rows."""
    places, width = run.rows.place_of[run.reported], run.race.task.width
    labels, is_right = labels[run.rows.used], np.empty(len(run.rows.used), bool)
    is_reported = np.bincount(places, minlength=len(labels)) > 0
    slots = is_reported.cumsum() - 1
    kept = np.empty((slots[-1] + 1, width)) if len(places) * width <= _MOST_HELD_OUT else None
    for rows, found, part in run.held_out_blocks():
        if calibration is not None:
            found = calibrated(
                found, calibration if part is None else _calibration_without(run, part)
            )
        matches = _decided(found, labels.ndim == 2) == labels[rows]
        is_right[rows] = matches.reshape(len(rows), -1).all(axis=1)
        if kept is not None:
            kept[slots[rows[is_reported[rows]]]] = found[is_reported[rows]]
    score = np.average(is_right[places], weights=None if weights is None else weights[run.reported])
    predictions = {} if kept is None else {"held_out_predictions_": kept[slots[places]]}
    return {"held_out_score_": float(score)} | predictions


class TabularClassifier(ClassifierMixin, TabularEstimator):  # type: ignore[misc]
    """An ensemble of networks that classifies the rows of a raw table, with no tuning.

    X is a pandas, Polars or Arrow table, an array, a list of dicts or a dict, of numbers, dates,
    categories and text, with missing values anywhere. Probabilities are calibrated.

    Parameters
    ----------
    n_members : int, optional
        The number of networks that are kept. The default is 6, or more with a `time_limit`.
    epochs : int, optional
        The most for each network. The default depends on the table's size.
    hidden_layer_sizes, learning_rate, dropout, weight_decay : optional
        By default each recipe in the race has its own. One that is given holds for all.
    class_weight : dict or "balanced", optional
    column_types : dict, optional
        Overrides how columns are read, by label: "number", "date", "category", "text" or "ignore";
        "1,234.5" or "1.234,5" for numbers; or a layout of dates, such as "%d/%m/%Y".
    time_limit : float, optional
        Seconds for the whole fit. Any that the usual fit leaves go to a search for better recipes.
    n_jobs : int, optional
        Networks that train at once. The default is every core. Results do not depend on it.
    progress : bool, optional
        By default a bar appears after a second, in a terminal or a notebook only.
    random_state : int or RandomState, optional

    Attributes
    ----------
    classes_ : array
    columns_ : dict
        For each column: its kind, its layout, its missing share, and why it was left out if it was.
    feature_importances_ : array
        Each column's share of the rise in the held-out loss when columns are shuffled.
    held_out_predictions_ : array
        `predict_proba` for each row of X, or of X_val, by networks that did not train on it.
    held_out_score_ : float
        The `score` of those.
    members_ : list of MLP
    member_weights_ : array
    n_features_in_, feature_names_in_
    """

    __module__ = "fusemlp.sklearn"  # which is what pickles name
    _saved: ClassVar[Mapping[str, Any]] = SAVED | {
        "classes_": np.ndarray,
        "_calibration": np.ndarray,
    }
    classes_: Array
    _calibration: Array | None = None

    def __init__(
        self,
        n_members: int | None = None,
        *,
        epochs: int | None = None,
        hidden_layer_sizes: Any = None,
        learning_rate: float | None = None,
        dropout: float | None = None,
        weight_decay: float | None = None,
        class_weight: Any = None,
        column_types: Mapping[Any, str] | None = None,
        time_limit: float | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_members = n_members
        self.epochs = epochs
        self.hidden_layer_sizes = hidden_layer_sizes
        self.learning_rate = learning_rate
        self.dropout = dropout
        self.weight_decay = weight_decay
        self.class_weight = class_weight
        self.column_types = column_types
        self.time_limit = time_limit
        self.n_jobs = n_jobs
        self.progress = progress
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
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
        groups: Any = None,
    ) -> Self:
        """Races recipes on held-out rows, and keeps networks of the best.

        Parameters
        ----------
        X : table
        y : array
            A label for each row, or a matrix of 0 and 1 with a column for each of several labels.
        sample_weight : array, optional
        X_val, y_val, sample_weight_val : optional
            Rows to hold out in place of folds, such as the latest ones. Nothing trains on them.
        groups : array, optional
            A label for each row, such as a person's ID. A group is held out as a whole.
        """
        run, targets = self._begin(X, y, X_val, y_val, groups)
        weights = run.weights_of(sample_weight, sample_weight_val)
        if is_multilabel := targets["y"].ndim == 2:
            indicators = [_indicators(name, given) for name, given in targets.items()]
            labels = np.vstack(indicators).astype(np.uint8)
            classes = np.arange(labels.shape[1])
        else:
            classes, labels = _classes_and_labels(targets)
        if self.class_weight is not None:
            weights = relative(row_weights(self.class_weight, classes, labels, weights))
        with run.running():
            rows = run.merge_copies(labels, weights)
            used = labels[rows.used]
            kept = run.prepare(used, None if is_multilabel else len(classes), rows.weights)
            own = None if rows.weights is None else rows.weights[kept]
            fitted: dict[str, Any] = {"classes_": classes}
            if is_multilabel:
                run.train(Multilabel(used[kept], own))
            else:
                prior = log_prior(used[kept], len(classes), own)
                run.train(Multiclass(used[kept], own, prior=prior))
                fitted["_calibration"] = _calibration_of(run, prior)
            calibration = fitted.get("_calibration")
            fitted |= _held_out(run, labels, weights, calibration)
            fitted |= run.fitted(lambda x: x if calibration is None else calibrated(x, calibration))
            return self._adopt(**fitted)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy. With several labels, a row is right only if all of them are."""
        found = self.predict(X)
        y = as_targets("y", y, len(found))
        labels = _indicators("y", y) if y.ndim == 2 else _checked_labels("y", y)
        return float(accuracy_score(labels, found, sample_weight=sample_weight))

    @property
    def _is_multilabel(self) -> bool:
        return isinstance(self.members_[0].output, Bernoulli)

    def _is_consistent(self) -> bool:
        outputs = {(type(net.output), net.output.width) for net in self.members_}
        calibration, count = self._calibration, len(self.classes_)
        if calibration is not None and not (
            calibration.shape == (3, count)
            and (np.isfinite(calibration) & (calibration >= 0)).all()
        ):
            return False
        return self.classes_.ndim == 1 and outputs in ({(Categorical, count)}, {(Bernoulli, count)})

    def predict_proba(self, X: Any) -> Array:
        """A column for each of `classes_`."""
        inputs = self._inputs(X)
        result = np.empty((len(inputs), len(self.classes_)))
        for rows in self._blocks(inputs):
            result[rows] = self._probabilities(inputs[rows])
        return result

    def predict(self, X: Any) -> Array:
        """The likeliest class; or with several labels, 0 or 1 for each."""
        inputs = self._inputs(X)
        found = np.concatenate(
            [
                _decided(self._probabilities(inputs[x]), self._is_multilabel)
                for x in self._blocks(inputs)
            ]
        )
        return found if self._is_multilabel else self.classes_[found]

    def _blocks(self, inputs: Array) -> Iterator[slice]:
        """There may be thousands of classes."""
        size = max(64, BLOCK_BYTES // 8 // len(self.classes_))
        return (slice(first, first + size) for first in range(0, len(inputs), size))

    def _probabilities(self, inputs: Array) -> Array:
        answer = self._blend(inputs)
        if self._calibration is not None:
            return calibrated(answer, self._calibration)
        return (
            answer.clip(0, 1) if self._is_multilabel else answer / answer.sum(axis=1, keepdims=True)
        )

    def _explained(self, inputs: Array) -> Array:
        found = self._probabilities(inputs)
        return found[:, 1] if found.shape[1] == 2 and not self._is_multilabel else found

    def to_onnx(self, path: Path) -> None:
        """Writes the preprocessing and all members as one graph, with an input for each column."""
        check_is_fitted(self)
        export_classifier(
            self._encoder, self.members_, self._weights(), self._calibration, self.classes_, path
        )
