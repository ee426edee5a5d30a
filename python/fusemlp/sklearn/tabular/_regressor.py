"""The tabular regressor."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import d2_pinball_score, r2_score
from sklearn.utils.validation import check_is_fitted

from ... import _checks
from ..._data import squeeze
from ...outputs import Gaussian, Heads, Laplace, Poisson, Quantile, Tweedie
from .._types import Array, Path
from ._base import SAVED, TabularEstimator, as_targets
from ._ensemble.imputation import coupled, find_missing, widen_for_missing
from ._ensemble.intervals import ErrorModel, fit_intervals, median_prediction, score_for
from ._ensemble.targets import TargetTransform, checked_loss, read_targets
from ._ensemble.tasks import LogLink, RegressionLoss, quantile_levels, sorted_by_level
from ._ensemble.training import Training
from ._explanation import Explanation
from ._export import export_regressor
from ._outliers import outlier_rows, outliers_by_series, warn_of_outliers
from ._reading.features import Feature
from ._time.forecasting import Forecasting
from ._time.trend import Trend

# From this many rows, `predict` checks that prices have the unit of training.
_LEAST_CHECKED_ROWS = 8


def _score(y: Any, found: Array, levels: tuple[float, ...], weights: Any) -> float:
    """Returns R squared, or for several quantile `levels` the mean pinball D squared."""
    if len(levels) < 2:
        return float(r2_score(y, found, sample_weight=weights))
    scores = [
        d2_pinball_score(y, found[:, place], sample_weight=weights, alpha=level)
        for place, level in enumerate(levels)
    ]
    return float(np.mean(scores))


def _is_panel(run: Training) -> bool:
    return run.timeline is not None and bool(run.timeline.keys)


def _droppable_outliers(run: Training, values: Array, counted: Array) -> Array:
    """Returns the used rows with an outlying target, unless X or X_val would have no row left.

    `values` has the targets of the given rows, and `counted` lists the used rows with a weight.
    """
    used = run.rows.used
    outliers = used.searchsorted(outlier_rows(values, used[counted], run.columns))
    if run.timeline is not None and _is_panel(run):
        series = run.timeline.series
        outliers = np.union1d(outliers, outliers_by_series(values, counted, series, run.columns))
    is_in_x = used < run.x_rows
    others = np.setdiff1d(counted, outliers)
    return outliers if set(is_in_x[others]) == set(is_in_x[counted]) else outliers[:0]


def _restored(
    transform: TargetTransform, trend: Trend | None, blend: Array, inputs: Array
) -> Array:
    """Returns the blended predictions for those inputs in the user's units."""
    found = transform.inverse(blend)
    return found if trend is None else trend.restored(found, inputs)


def _magnitude(transform: TargetTransform, trend: Trend | None) -> Array:
    """Returns a number near each target's size, by which it can be divided before squaring."""
    return transform.magnitude if trend is None else trend.magnitude


class TabularRegressor(RegressorMixin, TabularEstimator):  # type: ignore[misc]
    """An ensemble of networks that predicts numbers from the rows of a raw table, with no tuning.

    It takes the same tables and parameters as `TabularClassifier`, but for `class_weight`.

    Parameters
    ----------
    loss : str
        "squared_error"; "absolute_error"; "poisson" for counts; "gamma" for positive amounts;
        "tweedie" for amounts that are often zero; or "quantile".
    quantile : float or list of float, optional
        The level, or ascending levels, for the loss "quantile". The default is the median.
    power : float
        For the loss "tweedie": from 1, which is "poisson", to 2, which is "gamma".

    Attributes
    ----------
    columns_, feature_importances_, held_out_score_, members_, member_weights_
    held_out_predictions_ : array
        `predict` for each row of X, or of X_val, by networks that did not train on it.
    target_mean_, target_scale_ : float, or an array for several targets
    n_features_in_, feature_names_in_
    """

    __module__ = "fusemlp.sklearn"  # Pickles name the class by this public module.
    _saved: ClassVar[Mapping[str, Any]] = SAVED | {
        "target_mean_": float | np.ndarray,
        "target_scale_": float | np.ndarray,
        "_most_logarithm": np.ndarray,
        "_error_scores": np.ndarray,
        "_range_effects": np.ndarray,
        "_bounds": tuple,
        "_log_scales": np.ndarray,
        "_marginals": np.ndarray,
        "_new_gaps": np.ndarray,
        "_trend": Trend,
    }
    target_mean_: Any
    target_scale_: Any
    # These defaults hold where a saved model lacks the attribute.
    _range_effects: Array | None = None
    _most_logarithm: Array | None = None
    _bounds: tuple[Any, Any] = (-math.inf, math.inf)
    # A model from version 0.2 has none of these, and only a skewed target gives the first.
    _log_scales: Array | None = None
    _marginals: Array | None = None
    _new_gaps: Array | None = None  # 1 for each column whose missing values widen an interval
    _trend: Trend | None = None  # With one, the transform and the networks are of its remainders.
    _network_attributes = ("members_", "_error_members")

    def __init__(
        self,
        n_members: int | None = None,
        *,
        loss: str = "squared_error",
        quantile: Any = None,
        power: float = 1.5,
        epochs: int | None = None,
        hidden_layer_sizes: Any = None,
        learning_rate: float | None = None,
        dropout: float | None = None,
        weight_decay: float | None = None,
        column_types: Mapping[Any, str] | None = None,
        time_column: Any = None,
        monotonic_cst: Any = None,
        time_limit: float | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_members = n_members
        self.loss = loss
        self.quantile = quantile
        self.power = power
        self.epochs = epochs
        self.hidden_layer_sizes = hidden_layer_sizes
        self.learning_rate = learning_rate
        self.dropout = dropout
        self.weight_decay = weight_decay
        self.column_types = column_types
        self.time_column = time_column
        self.monotonic_cst = monotonic_cst
        self.time_limit = time_limit
        self.n_jobs = n_jobs
        self.progress = progress
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss in ("poisson", "gamma", "tweedie")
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
        """Fits as `TabularClassifier.fit` does. `y` has a number for each row, or several."""
        loss = checked_loss(self.loss, self.quantile, self.power)
        run, targets = self._begin(X, y, X_val, y_val, groups)
        weights = run.read_weights(sample_weight, sample_weight_val)
        values = np.vstack([read_targets(name, given, loss) for name, given in targets.items()])
        with run.running():
            rows = run.merge_copies(values, weights)
            used, own = values[rows.used], rows.weights
            counted = np.arange(len(used)) if own is None else np.flatnonzero(own)
            if len(outliers := _droppable_outliers(run, values, counted)):
                warn_of_outliers(values, rows.used[outliers], run.x_rows, _is_panel(run))
                is_kept = ~np.isin(np.arange(len(used)), outliers)
                own = np.where(is_kept, 1.0 if own is None else own, 0)
                weights = np.where(is_kept[rows.place_of], 1.0 if weights is None else weights, 0)
            if own is not None:  # Targets of zero weight must not affect the transform.
                used = np.where(own[:, None] > 0, used, used[own.argmax()])
            forecasting = None if run.timeline is None else Forecasting(run, used, own)
            if forecasting is not None:
                used, own = forecasting.remainders(*run.encode(forecasting.rough_task), loss)
            training_rows = int((rows.used < run.x_rows).sum()) if rows.holds_out_val else len(used)
            transform, task = TargetTransform.of(used, own, loss, training_rows)
            if run.directions and len(loss.levels) > 1:
                task = dataclasses.replace(task, has_level_heads=True)
            if forecasting is None:
                run.encode(task)
                run.train(task)
            else:
                run.train(task, forecasting.least_length)
            blend, kept = np.zeros((len(used), task.width)), run.has_weight
            for block, found, _ in run.held_out_blocks():
                blend[block] = found
            if task.has_level_heads:
                blend = sorted_by_level(blend, len(loss.levels))
            trend, scaling = forecasting.finish(transform, blend) if forecasting else (None, None)
            fitted = fit_intervals(run, transform, used[kept], blend[kept], scaling)
            size = _magnitude(transform, trend)
            fitted |= run.fitted(lambda x, inputs: _restored(transform, trend, x, inputs) / size)
        found, wanted = transform.inverse(blend[rows.place_of[run.reported]]), values[run.reported]
        if forecasting is not None:
            found, fitted["_trend"] = forecasting.held_out(found), trend
        if weights is not None:
            weights = weights[run.reported]
            stand_ins = found if found.ndim == 2 else found[:, 0]
            wanted = np.where(weights[:, None] > 0, wanted, stand_ins)  # An outlier could overflow.
        scaled = [squeeze(x / size) for x in (wanted, found)]
        with warnings.catch_warnings(action="ignore"):  # R squared warns if there is one row.
            fitted["held_out_score_"] = _score(scaled[0], scaled[1], loss.levels, weights)
        fitted |= transform.attributes()
        return self._adopt(y, **fitted, held_out_predictions_=run.for_every_row(squeeze(found)))

    @property
    def _transform(self) -> TargetTransform:
        fields = self.target_mean_, self.target_scale_, self._bounds, self._most_logarithm
        return TargetTransform(*fields)

    @property
    def _error_model(self) -> ErrorModel:
        count = len(self._error_members)
        networks = self._blends.get("errors", self._error_members, [1 / count] * count)
        return ErrorModel(networks, self._log_scales, self._encoder, self._transform)

    @property
    def _log_link(self) -> LogLink | None:  # type: ignore[override]
        return self._transform.log_link

    @property
    def _levels(self) -> tuple[float, ...]:
        return quantile_levels(self.members_[0].output)

    def _input_count(self, networks: str) -> int:
        takes_predictions = networks == "_error_members" and self._log_scales is not None
        return self._encoder.width + (np.size(self.target_mean_) if takes_predictions else 0)

    def _has_level_heads(self, targets: int) -> bool:
        """Returns whether all the members have the same heads, each for one quantile level."""
        first = self.members_[0].output
        return (
            isinstance(first, Heads)
            and all(type(x) is Quantile and x.width == x.outputs == targets for x in first.values())
            and all(x.output == first for x in self.members_)
        )

    def _is_consistent(self) -> bool:
        count, scores, effects = np.size(self.target_mean_), self._error_scores, self._range_effects
        width = count * max(len(self._levels), 1)
        kinds: list[type] = [Gaussian, Laplace, Quantile]
        if self._most_logarithm is not None:
            kinds += [Poisson, Tweedie]
        if self._has_level_heads(count):
            kinds = [Heads]
        encoder, marginals, unlearned = self._encoder, self._marginals, self._new_gaps
        if marginals is not None and not (
            marginals.shape == np.shape(vars(self).get("_background", ()))
            and marginals.dtype == np.float32
            and np.isfinite(marginals).all()
        ):
            return False
        tail = () if count == 1 else (count,)
        return (
            self._transform.is_consistent()
            and all(type(x.output) in kinds and x.output.width == width for x in self.members_)
            and self._error_model.is_consistent()
            and (self._trend is None or self._trend.fits(encoder.width, count, len(self._levels)))
            and (marginals is None) == (unlearned is None)
            and (unlearned is None or unlearned.shape == (len(encoder.columns),))
            and scores.dtype.kind == "f"
            and scores.shape == (max(len(scores), 1), *tail)
            and bool(np.isfinite(scores).all())
            and (effects is None or effects.shape == (self._encoder.feature_count, *tail))
        )

    def _explained(self, inputs: Array) -> Array:
        return squeeze(_restored(self._transform, self._trend, self._blend(inputs), inputs))

    def predict(self, X: Any) -> Array:
        """Returns (rows,) predictions, with an axis for several quantiles and one for targets.

        If the targets of training had one sign, the predictions have it too.
        """
        inputs = self._inputs(X)
        if self._trend is not None and len(inputs) >= _LEAST_CHECKED_ROWS:
            places = self._trend.misread_prices(inputs)
            for index in (x for x, own in self._encoder.hidden_inputs.items() if own in places):
                warnings.warn(
                    f"{self._encoder.title(index)} is mostly over ten times or under a tenth of "
                    "its series' usual value. Check that its unit is that of training.",
                    stacklevel=2,
                )
        return self._explained(inputs)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Returns R squared, or for several quantiles the mean share of the pinball loss saved."""
        found, size = self.predict(X), _magnitude(self._transform, self._trend)
        y = as_targets("y", y, len(found), self._target_labels)
        values = read_targets("y", y, RegressionLoss())
        if values.shape[1] != np.size(size):
            raise ValueError(f"y has {values.shape[1]} targets, but the model has {np.size(size)}.")
        return _score(squeeze(values / size), found / size, self._levels, sample_weight)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Array:
        """Returns (rows, 2) or (rows, targets, 2) bounds that hold that share of new targets.

        They are wider for harder rows, for rows beyond the range of training, and for rows with a
        missing value or a new category where training had few or none.
        """
        check_is_fitted(self)
        coverage = _checks.number("coverage", coverage, above=0, below=1)
        effects, encoder = self._range_effects, self._encoder
        score = score_for(self._error_scores, coverage, may_refuse=effects is not None)
        excess, drift = np.zeros((1, 1)), np.zeros((1, 1))
        are_missing: dict[int, Array] = {}

        def note_feature(number: int, feature: Feature, values: Array) -> None:
            """Records which values of a feature are missing, or unlike those of training."""
            nonlocal excess, drift
            are_missing[number] = np.isnan(values)
            if effects is not None:
                own = feature.excess(values)[:, None]
                moved = own + feature.distance_from_levels(values)[:, None]
                excess, drift = np.maximum(excess, own), drift + moved * effects[number]

        inputs = self._inputs(X, note_feature)
        if not len(inputs):
            return np.zeros((0, *np.shape(self.target_mean_), 2))
        excess, drift = (np.broadcast_to(x, (len(inputs), x.shape[1])) for x in (excess, drift))
        errors, trend = self._error_model, self._trend

        def ends_of(inputs: Array, rows: Array | slice) -> Array:
            blend, spreads = self._blend(inputs), 1 if trend is None else trend.spreads_of(inputs)
            ends = errors.ends(inputs, blend, score, excess[rows], drift[rows], spreads)
            if trend is None:
                return ends
            middle = self._transform.inverse(median_prediction(blend, ends.shape[2]))
            return trend.restored_ends(np.clip(ends, *self._bounds), middle, inputs, coverage)

        ends = ends_of(inputs, slice(None))
        if self._marginals is not None and self._new_gaps is not None:
            unlearned = np.flatnonzero(self._new_gaps)
            if missing := find_missing(encoder, inputs, unlearned, are_missing):
                donors = coupled(encoder, self._marginals, self._reference_rows())
                widen_for_missing(ends, encoder, inputs, missing, donors, coverage, ends_of)
        bounds = self._bounds if trend is None else trend.bounds
        return np.stack([squeeze(np.clip(x, *bounds)) for x in ends], axis=-1)

    def explain(self, X: Any, *, background: Any = None) -> Explanation:
        """Returns (rows, columns): each column's contribution to each row's prediction.

        Several quantiles or targets add their axes at the end. The contributions add up to the
        prediction less the mean one for the `background` rows, which by default resemble those of
        training.
        """
        check_is_fitted(self)
        targets = self._target_labels or range(np.size(self.target_mean_))
        levels = self._levels
        outputs: Any = targets
        if len(levels) > 1:
            outputs = (
                [f"{x} at {level:g}" for level in levels for x in targets]
                if len(targets) > 1
                else levels
            )
        return self._explanation(X, background, self._explained, outputs)

    def to_onnx(self, path: Path) -> None:
        """Writes the preprocessing and all members as one graph, with an input for each column."""
        check_is_fitted(self)
        export_regressor(self._encoder, self._member_blend, self._transform, self._trend, path)
