"""Prediction intervals: normalised conformal prediction (Papadopoulos and others, 2002).

A skewed target of one sign gets conformalised quantile regression (Romano and others, 2019) of its
logarithm instead.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ...._data import squeeze
from ....network import MLP
from ....outputs import Output, Poisson, Quantile
from ..._types import Array
from .._encoder import Encoder
from .background import marginals_of
from .blend import Blend
from .folds import Folds
from .imputation import unlearned_columns
from .jobs.members import TrainingJob
from .recipes.portfolios import ERROR_RECIPE
from .simplify import simplified
from .targets import TargetTransform
from .tasks import constant_quantiles, network_predictions
from .training import Training

# Intervals come from this many quantiles of the held-out errors, at most.
_KEPT_SCORES = 20_000
# The size of the errors is learned from at most this many rows.
_MOST_ROWS = 50_000
# A slope is taken at this many rows, over this share of the range to each side.
_SLOPE_ROWS, _SLOPE_STEP = 64, 0.05
# This many features get slopes of their own whatever the time. Later ones may get the mean.
_LEAST_SLOPES = 32
# These quantiles of a skewed target's errors are learned.
_LEVELS = 0.05, 0.5, 0.95
# Two of those quantiles are at least this many mean errors apart.
_LEAST_SIDE = 0.05
# A target is skewed if its 95th percentile is this many times as far from the median as its 5th.
_SKEW = 2
# A target is near zero if its 5th percentile is under this many times the errors' 90th.
_NEAR_ZERO = 2
# Fewer rows than this do not show the shape of the errors.
_LEAST_ROWS = 20
# This many scores are enough for a coverage of 99%.
_ENOUGH_SCORES = 100
# No end lies further from zero than the exponential of this, in standard deviations.
_MOST_LOGARITHM = 20.0


def median_prediction(blend: Array, targets: int) -> Array:
    """Returns (rows, targets) predictions: the middle one, if there are several quantiles."""
    by_level = blend.reshape(len(blend), -1, targets)
    return by_level[:, 0] if by_level.shape[1] == 1 else np.median(by_level, axis=1)


def _range_effects(run: Training, net: MLP) -> Array:
    """Returns how far each target would move over each feature's range, at the mean slope."""
    inputs, task, count = run.final_inputs, run.race.task, run.final_encoder.feature_count
    rows = inputs[:: math.ceil(len(inputs) / _SLOPE_ROWS)]
    steps = _SLOPE_STEP * np.ptp(inputs[:, : 2 * count], axis=0)
    effects = np.empty((count, task.targets.shape[1]))
    budget = run.last_budget()
    for number in range(count):
        if number >= _LEAST_SLOPES and budget.seconds_left <= 0:
            effects[number:] = effects[:number].mean(axis=0)
            break
        moved, places = np.vstack([rows, rows]), [number, count + number]
        moved[:, places] += np.repeat([-1, 1], len(rows))[:, None] * steps[places]
        low, high = np.split(
            median_prediction(network_predictions(net, moved, task.log_link), effects.shape[1]), 2
        )
        effects[number] = abs(high - low).mean(axis=0) / (2 * _SLOPE_STEP)
    return effects


def _quantiles(scores: Array, weights: Array | None) -> Array:
    """Returns evenly spaced quantiles of the scores, as many as their effective sample size."""
    # Unequal weights lower the effective sample size (Kish, 1965).
    size = len(scores) if weights is None else round(weights.sum() ** 2 / (weights**2).sum())
    levels = np.arange(1, min(size, _KEPT_SCORES) + 1) / min(size, _KEPT_SCORES)
    if weights is None:
        return np.sort(scores, axis=0)[np.ceil(levels * len(scores) - 1e-9).astype(int) - 1]
    return np.quantile(scores, levels, axis=0, method="inverted_cdf", weights=weights)


class LogScales(NamedTuple):
    """The logarithmic transform under which the errors of skewed targets are learned.

    Each field has a number for each target. Values are in units of the target's standard deviation.
    """

    sign: Array  # the target's sign, or 0 if the target is not transformed
    offset: Array  # added before the logarithm, so that zero is within reach
    floor: Array  # the least size that a prediction is taken to have
    centre: Array  # the mean of the transformed predictions
    spread: Array  # the standard deviation of the transformed predictions
    error: Array  # the mean size of the transformed errors

    @classmethod
    def of(cls, values: Array, predictions: Array) -> LogScales | None:
        """Fits the scales to held-out rows, or returns None if no target needs a logarithm.

        One does if it has one sign, is skewed, and has values as small as the usual errors. An
        interval that is symmetric about the prediction would then often reach zero.
        """
        sign = (values >= 0).all(axis=0) * 1.0 - (values <= 0).all(axis=0)
        sizes = abs(values)
        floor, low, small, median, high = np.quantile(sizes, [0.01, 0.05, 0.1, 0.5, 0.95], axis=0)
        error = np.quantile(abs(values - predictions), 0.9, axis=0)
        is_skewed = high - median > _SKEW * (median - low)
        sign *= is_skewed & (small > 0) & (low < _NEAR_ZERO * error) & (len(values) >= _LEAST_ROWS)
        if not sign.any():
            return None
        least, ones = sizes.min(axis=0), np.ones(len(sign))
        offset = np.where(least > 0, floor / 2, small)
        scales = cls(sign, offset, floor, 0 * ones, ones, ones)
        origins = scales.origins(predictions)
        return scales._replace(
            centre=origins.mean(axis=0),
            spread=np.maximum(origins.std(axis=0), 0.01),
            error=np.maximum(abs(scales.forward(values) - origins).mean(axis=0), 1e-30),
        )

    def forward(self, values: Array, floor: Array | float = 0.0) -> Array:
        sizes = np.maximum(self.sign * values, floor) + self.offset
        return np.where(self.sign != 0, self.sign * np.log(np.maximum(sizes, 1e-300)), values)

    def origins(self, predictions: Array) -> Array:
        """Returns the transformed predictions, from which the errors are measured."""
        return self.forward(predictions, self.floor)

    def is_above_floor(self, predictions: Array) -> Array:
        return (self.sign == 0) | (self.sign * predictions >= self.floor)

    def backward(self, values: Array) -> Array:
        sizes = np.exp(np.minimum(self.sign * values, _MOST_LOGARITHM)) - self.offset
        return np.where(self.sign != 0, self.sign * sizes, values)

    def extended_inputs(self, encoder: Encoder, inputs: Array, origins: Array) -> Array:
        """Returns the inputs of the networks that learn the errors, which include the `origins`."""
        extra = np.clip((origins - self.centre) / self.spread, -6, 6)
        place = encoder.target_encoding_inputs.stop
        return np.hstack([inputs[:, :place], extra, inputs[:, place:]], dtype=np.float32)


def _unit_of(transform: TargetTransform) -> Array:
    """Returns each target's standard deviation, or 1 for a constant target."""
    return np.where(transform.scale > 0, transform.scale, 1)


def _middle_and_sides(quantiles: Array) -> tuple[Array, Array, Array]:
    """Splits quantiles at `_LEVELS` into the median and its distances to the other two."""
    low, middle, high = np.split(quantiles, len(_LEVELS), axis=1)
    return middle, np.maximum(middle - low, _LEAST_SIDE), np.maximum(high - middle, _LEAST_SIDE)


class ErrorScaling(NamedTuple):
    """What a forecast knows of the errors of the race's rows before they are learned."""

    spreads: Array  # (rows, targets): each error is learned as a multiple of this
    weights: Array  # the user's own, since the task's favour large series


class ErrorModel(NamedTuple):
    """Networks that predict the size of the errors, or with `log_scales` their quantiles."""

    networks: Blend
    log_scales: Array | None  # the fields of `LogScales` as rows
    encoder: Encoder
    transform: TargetTransform

    def ends(
        self, inputs: Array, blend: Array, score: Any, excess: Array, drift: Array, spreads: Any = 1
    ) -> Array:
        """Returns (2, rows, targets) intervals around the ensemble's `blend`, in the user's units.

        The networks level off beyond the range of training, where the truth may keep its slope. So
        an interval grows by the share `excess`, and by `drift` standard deviations. `spreads` are
        as in `ErrorScaling`.
        """
        transform = self.transform
        centre = transform.inverse(median_prediction(blend, np.size(transform.mean)))
        if self.log_scales is None:
            below = above = score * self.networks.predict(inputs) * spreads
        else:
            scales = LogScales(*self.log_scales)
            predictions = centre / _unit_of(transform)
            origins = scales.origins(predictions)
            extended = scales.extended_inputs(self.encoder, inputs, origins)
            found = self.networks.predict(extended)
            middle, lower, upper = _middle_and_sides(found)
            errors = middle - score * lower, middle, middle + score * upper
            low, middle, high = (
                scales.backward(origins + scales.error * spreads * x) for x in errors
            )
            point = np.where(scales.is_above_floor(predictions), predictions, middle)
            with np.errstate(over="ignore"):
                centre = np.where(point == predictions, centre, middle * transform.scale)
            below, above = np.maximum(point - low, 0), np.maximum(high - point, 0)
        with np.errstate(over="ignore"):
            below, above = (transform.scale * (x * (1 + excess) + drift) for x in (below, above))
            return np.stack([centre - below, centre + above])

    def is_consistent(self) -> bool:
        """Returns whether the fields, which may come from a file, fit together."""
        count, scales = np.size(self.transform.mean), self.log_scales
        outputs = {net.output for net in self.networks.nets}
        if scales is None:
            return outputs == {Poisson(count)}
        return (
            outputs == {Quantile(_LEVELS, count)}
            and scales.shape == (len(LogScales._fields), count)
            and scales.dtype.kind == "f"
            and bool(np.isfinite(scales).all() and (LogScales(*scales).spread > 0).all())
        )


def _train_pair(
    run: Training, rows: Array, inputs: Array, output: Output, targets: Array, weights: Array | None
) -> tuple[list[MLP], Array]:
    """Trains a small network on each half of the rows, and predicts each half with the other's."""
    groups = None if run.groups is None else run.groups[rows]
    if groups is not None and groups.min() == groups.max():
        groups = None
    folds = Folds.stratified(targets[:, 0], groups, run.rng, 2)
    recipe = dataclasses.replace(ERROR_RECIPE, epochs=run.epochs and math.ceil(run.epochs / 2))
    encoder, extra = run.final_encoder, inputs.shape[1] - run.final_encoder.width
    halves, settings = [folds.is_held(0), folds.is_held(1)], recipe.settings(len(rows))
    build = functools.partial(recipe.network, encoder, output, extra=extra)
    builds = [functools.partial(build, int(run.rng.randint(2**31))) for _ in halves]
    jobs = [TrainingJob(builds[x], settings, inputs, targets, weights, halves[x]) for x in range(2)]
    started = run.scheduler.start(jobs, run.last_budget())
    run.measure_importances()  # This thread would otherwise only wait.
    nets = [simplified(run.scheduler.result(x).net) for x in started]
    predictions = np.empty((len(rows), output.width))
    for net, is_held in zip(nets, halves, strict=True):
        predictions[is_held] = network_predictions(net, inputs[is_held])
    return nets, predictions


def fit_intervals(
    run: Training,
    transform: TargetTransform,
    values: Array,
    blend: Array,
    scaling: ErrorScaling | None,
) -> dict[str, Any]:
    """Returns the regressor's fitted attributes for intervals.

    Small networks learn the held-out errors, and each error over its expected size is a conformal
    score. `values` has the targets of the race's rows, and `blend` their held-out predictions.
    """
    task, rows, encoder = run.race.task, run.race.folds.held_rows, run.final_encoder
    if len(rows) > _MOST_ROWS:
        rows = run.rng.choice(rows, _MOST_ROWS, replace=False)
    if len(rows) == 1:  # Each of the two networks needs a row.
        rows = rows.repeat(2)
    # A row is one observation of the errors, however many copies it has.
    weights = None if task.weights is None else task.weights[rows] / run.counts[rows]
    spreads, weights = (1, weights) if scaling is None else (x[rows] for x in scaling)
    inputs, count = run.final_inputs[rows], task.targets.shape[1]
    blend = median_prediction(blend[rows], count)
    unit = _unit_of(transform)
    values, predictions = values[rows] / unit, transform.inverse(blend) / unit
    output: Output
    if (scales := LogScales.of(values, predictions)) is None:
        errors = abs(blend - task.targets[rows]) / spreads
        # Poisson's cost fits the mean of any positive number. The cap limits outliers' influence.
        sizes = np.clip(errors / np.maximum(errors.mean(axis=0), 1e-30), 0.01, 10)
        output = Poisson(count, init="zeros", bias=0.0)
        nets, sizes = _train_pair(run, rows, inputs, output, sizes, weights)
        scores = errors / sizes
    else:
        origins = scales.origins(predictions)
        errors = (scales.forward(values) - origins) / scales.error / spreads
        bias = constant_quantiles(errors, _LEVELS, weights)[1]
        output = Quantile(_LEVELS, count, init="zeros", bias=bias)
        extended = scales.extended_inputs(encoder, inputs, origins)
        nets, found = _train_pair(run, rows, extended, output, errors, weights)
        middle, lower, upper = _middle_and_sides(found)
        scores = np.maximum((middle - errors) / lower, (errors - middle) / upper)
        # An interval always reaches from the median to a prediction that is not under the floor.
        scores[(errors * (errors - middle) <= 0) & scales.is_above_floor(predictions)] = 0
    unlearned, is_missing = unlearned_columns(encoder, inputs, scores)
    if np.count_nonzero(~is_missing) >= max(len(rows) / 2, _ENOUGH_SCORES):
        # Rows that lack such a value get wider intervals anyway, and need not widen the others'.
        scores, weights = scores[~is_missing], None if weights is None else weights[~is_missing]
    return ({} if scales is None else {"_log_scales": np.array(scales)}) | {
        "_error_members": nets,
        "_error_scores": squeeze(_quantiles(scores, weights)),
        "_range_effects": squeeze(_range_effects(run, run.ensemble[0][0])),
        "_marginals": marginals_of(encoder, run.final_inputs, run.rng),
        "_new_gaps": unlearned,
    }


def score_for(scores: Array, coverage: float, may_refuse: bool) -> Any:
    """Returns the conformal score that a new row stays under with the probability `coverage`.

    A new row's score is equally likely to have any rank among the sorted `scores`.
    """
    rank = math.ceil(coverage * (len(scores) + 1) - 1e-9 * may_refuse)
    if rank > len(scores) and may_refuse:
        needed = math.ceil(coverage / (1 - coverage) - 1e-6)
        raise ValueError(
            f"coverage={coverage} needs the errors of {needed:,} held-out rows, and this model has "
            f"{len(scores):,}. Ask for at most "
            f"{math.floor(1e5 * len(scores) / (len(scores) + 1)) / 1e5}, or fit on more rows. "
            "Rows with very uneven weights count as fewer."
        )
    return scores[min(max(rank, 1), len(scores)) - 1]
