"""The tabular classifier."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import logit
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from ... import _checks
from ..._data import as_codes
from ...outputs import Bernoulli, Categorical
from .._types import Array, Path
from ._base import SAVED, TabularEstimator, as_targets
from ._ensemble.blend import Blend
from ._ensemble.calibration import calibrated, fit_calibration, warn_of_other_shares
from ._ensemble.tasks import BLOCK_CELLS, Multiclass, Multilabel, row_blocks
from ._ensemble.training import Training
from ._explanation import Explanation
from ._export import export_classifier
from ._reading.cells import cells_of

# Calibration samples at least this many held-out rows, however many classes there are.
_LEAST_SAMPLE = 500
# More held-out probabilities than this would dwarf the model, and are not kept.
_MOST_HELD_OUT = 2**24
# Log-odds are cut off where float32 networks cannot tell a probability from 0 or 1.
_LEAST_PROBABILITY = 1e-7


def _checked_labels(name: str, y: Array) -> Array:
    """Returns one column of labels, and refuses missing or infinite ones."""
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


def _indicators(name: str, y: Array) -> Array:
    """Returns a multilabel target, and refuses any value but 0 and 1."""
    indicators = np.column_stack([_checked_labels(name, column) for column in y.T])
    if not (is_indicator := (indicators == 0) | (indicators == 1)).all():
        row, column = np.argwhere(~is_indicator)[0]
        raise ValueError(
            f"{name} has several columns, so each must hold 0 or 1 for one label, but it has "
            f"{y[row].tolist()[column]!r} at row {row}, column {column}. For several targets of "
            "other classes, use scikit-learn's MultiOutputClassifier."
        )
    return indicators


def _encode_labels(targets: Mapping[str, Array]) -> tuple[Array, Array]:
    """Returns the classes, and a class number or a row of 0 and 1 for each row of y and y_val."""
    if targets["y"].ndim == 2:
        labels = np.vstack([_indicators(name, y) for name, y in targets.items()])
        return np.arange(labels.shape[1]), labels.astype(np.uint8)
    checked = {name: _checked_labels(name, y) for name, y in targets.items()}
    check_classification_targets(checked["y"])
    classes = np.unique(checked["y"])
    codes = [as_codes(name, y, classes) for name, y in checked.items()]
    return classes, np.concatenate(codes, dtype=np.int64)


def _decided(probabilities: Array, is_multilabel: bool) -> Array:
    """Returns each row's likeliest class number, or a 0 or 1 for each of its labels."""
    return (probabilities > 0.5).astype(np.int64) if is_multilabel else probabilities.argmax(axis=1)


def _calibrations_of(run: Training) -> tuple[Array, Array]:
    """Fits the calibrations of the race's networks and of the members to held-out rows.

    Under a `time_column`, the race's biases make up for a drift that the members go on to learn.
    """
    race, rows = run.race, run.race.folds.held_rows
    if len(rows) > (most := max(_LEAST_SAMPLE, min(BLOCK_CELLS // race.task.width, 50_000))):
        rows = run.rng.choice(rows, most, replace=False)
    calibration = fit_calibration(race.task, race.held_out(rows), rows)
    if run.timeline is None:
        return calibration, calibration
    found = Blend(*run.ensemble).predict(run.final_inputs[rows])
    return calibration, fit_calibration(race.task, found, rows, power=calibration[0, 0])


def _calibration_without(run: Training, part: int) -> Array:
    """Fits the calibration for one part of the cross-fit to its other parts."""
    cross_fit, held = run.race.cross_fit, run.race.folds.held_rows
    assert cross_fit is not None
    others = cross_fit.part_of[held] != part
    return fit_calibration(run.race.task, cross_fit.predictions[others], held[others])


def _held_out(
    run: Training, labels: Array, weights: Array | None, calibration: Array | None
) -> dict[str, Any]:
    """Returns the held-out attributes. `labels` and `weights` are those of the given rows."""
    places, width = run.rows.place_of[run.reported], run.race.task.width
    decided = np.empty_like(labels[run.rows.used])
    is_reported = np.bincount(places, minlength=len(decided)) > 0
    slots = is_reported.cumsum() - 1
    kept = np.empty((slots[-1] + 1, width)) if len(places) * width <= _MOST_HELD_OUT else None
    for rows, found, part in run.held_out_blocks():
        if calibration is not None:
            own = calibration if part is None else _calibration_without(run, part)
            found = calibrated(found, own)
        decided[rows] = _decided(found, labels.ndim == 2)
        if kept is not None:
            kept[slots[rows[is_reported[rows]]]] = found[is_reported[rows]]
    is_right = (decided[places] == labels[run.reported]).reshape(len(places), -1).all(axis=1)
    score = np.average(is_right, weights=None if weights is None else weights[run.reported])
    predictions = (
        {} if kept is None else {"held_out_predictions_": run.for_every_row(kept[slots[places]])}
    )
    return {"held_out_score_": float(score)} | predictions


class TabularClassifier(ClassifierMixin, TabularEstimator):  # type: ignore[misc]
    """An ensemble of networks that classifies the rows of a raw table, with no tuning.

    X is a pandas, Polars or Arrow table, an array, a list of dicts or a dict, of numbers, dates,
    categories and text, with missing values anywhere. Probabilities are calibrated.

    Parameters
    ----------
    n_members : int, optional
        The number of networks that are kept. The default is 9, or 4 from 10,000 rows, or more with
        a `time_limit`.
    epochs : int, optional
        The most epochs for each network. The default depends on the table's size.
    hidden_layer_sizes, learning_rate, dropout, weight_decay : optional
        By default each recipe in the race has its own. One that is given holds for all.
    class_weight : dict or "balanced", optional
    column_types : dict, optional
        Overrides how columns are read, by label: "number", "date", "category", "text" or "ignore";
        "1,234.5" or "1.234,5" for numbers; or a layout of dates, such as "%d/%m/%Y".
    time_column : label, optional
        The column of dates or numbers that orders the rows, if later rows will be predicted. The
        latest rows then choose the recipes and calibrate, and the model trains on all rows.
    monotonic_cst : dict or list, optional
        1 for a column of numbers with which the prediction never falls, and -1 for one with which
        it never rises. For a classifier, that is the probability of the second of two classes.
    time_limit : float, optional
        Seconds for the whole fit. Any that the usual fit leaves go to a search for better recipes.
    n_jobs : int, optional
        How many networks train at once, by default one a core. Results do not depend on it.
    progress : bool, optional
        By default a bar appears after a second, in a terminal or a notebook only.
    random_state : int or RandomState, optional

    Attributes
    ----------
    classes_ : array
    columns_ : dict
        Each column's kind, layout and missing share, and why it was left out if it was.
    feature_importances_ : array
        Each column's share of the rise in the held-out loss when columns are shuffled.
    held_out_predictions_ : array
        `predict_proba` for each row of X, or of X_val, by networks that did not train on it.
    held_out_score_ : float
        The `score` of the held-out predictions.
    members_ : list of MLP
    member_weights_ : array
    n_features_in_, feature_names_in_
    """

    __module__ = "fusemlp.sklearn"  # Pickles name the class by this public module.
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
        time_column: Any = None,
        monotonic_cst: Any = None,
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
        self.time_column = time_column
        self.monotonic_cst = monotonic_cst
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
        classes, labels = _encode_labels(targets)
        weights = run.read_weights(sample_weight, sample_weight_val, (classes, labels))
        if run.directions and labels.ndim == 1 and len(classes) > 2:
            raise ValueError(f"monotonic_cst is for two classes, and y has {len(classes)}.")
        with run.running():
            rows = run.merge_copies(labels, weights)
            fitted, of_race, final = {"classes_": classes}, None, None
            data = labels[rows.used], rows.weights
            task = (
                Multilabel(*data) if labels.ndim == 2 else Multiclass(*data, classes=len(classes))
            )
            run.encode(task)
            run.train(task)
            if labels.ndim == 1:
                if rows.holds_out_val:
                    warn_of_other_shares(run.race.task, run.race.folds.is_held(0), classes)
                of_race, final = _calibrations_of(run)
                fitted["_calibration"] = final
            fitted |= _held_out(run, labels, weights, of_race)
            fitted |= run.fitted(lambda x, _: x if final is None else calibrated(x, final))
            return self._adopt(y, **fitted)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Returns the accuracy. With several labels, a row is right only if all of them are."""
        found = self.predict(X)
        y = as_targets("y", y, len(found), self._target_labels)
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
        """Returns each row's probabilities, with a column for each of `classes_`."""
        inputs = self._inputs(X)
        result = np.empty((len(inputs), len(self.classes_)))
        for rows in row_blocks(*result.shape):
            result[rows] = self._probabilities(inputs[rows])
        return result

    def predict(self, X: Any) -> Array:
        """Returns each row's likeliest class, or with several labels a 0 or 1 for each."""
        inputs, is_multilabel = self._inputs(X), self._is_multilabel
        blocks = [inputs[x] for x in row_blocks(len(inputs), len(self.classes_))]
        found = np.concatenate(
            [_decided(self._probabilities(x), is_multilabel) for x in blocks or [inputs]]
        )
        return found if is_multilabel else self.classes_[found]

    def _probabilities(self, inputs: Array) -> Array:
        blend = self._blend(inputs)
        if self._calibration is not None:
            return calibrated(blend, self._calibration)
        return blend.clip(0, 1) if self._is_multilabel else blend / blend.sum(axis=1, keepdims=True)

    def _explained(self, inputs: Array) -> Array:
        found = self._probabilities(inputs)
        return found[:, 1] if found.shape[1] == 2 and not self._is_multilabel else found

    def explain(self, X: Any, *, background: Any = None, log_odds: bool = False) -> Explanation:
        """Returns (rows, columns): each column's contribution to each row's probability.

        With two classes that is the second's. More classes or labels add an axis at the end. The
        contributions add up to the probability, or to its `log_odds`, less the mean of that for the
        `background` rows. By default those resemble the rows of training.
        """
        check_is_fitted(self)

        def logits(inputs: Array) -> Array:
            return logit(self._explained(inputs).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))

        predict = logits if _checks.flag("log_odds", log_odds) else self._explained
        return self._explanation(
            X, background, predict, self._target_labels or self.classes_.tolist()
        )

    def to_onnx(self, path: Path) -> None:
        """Writes the preprocessing and all members as one graph, with an input for each column."""
        check_is_fitted(self)
        export_classifier(self._encoder, self._member_blend, self._calibration, self.classes_, path)
