"""Carries the level of each series on in time.

A forecaster is a level, which is an exponentially weighted mean, plus a damped slope, which is from
an exponentially weighted regression. Forecasters with many half-lives are tried from many earlier
origins. Each horizon then gets a weighted mean of those that were best at that horizon.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter
from scipy.signal import lfilter
from scipy.special import softmax

from ..._types import Array

_ORIGINS = 32
# Backtests start after this share of the steps.
_FIRST_ORIGIN = 0.3
# The half-lives of levels rise from the first by the second as a factor.
_SHORTEST_HALF_LIFE, _HALF_LIFE_FACTOR = 0.4, 2.5
# Those of slopes are these shares of all steps, but at least so many steps.
_SLOPE_HALF_LIVES, _LEAST_SLOPE_STEPS = (0.5, 0.125, 0.03), 4
# A slope is halved if the standard deviation of its times is only this share of all steps.
_YOUNG_SHARE = 0.01
# A slope has faded to 1 / e after this many of its half-lives.
_DAMPING = 10.0
# Growth that compounds changes a slope by at most this factor.
_MOST_COMPOUNDING = 3
# The forecast stays level beyond this many times the steps of training.
_FURTHEST = 8
# The errors at a horizon count as this many independent ones.
_TESTS = 11
# The latest backtest weighs this many times as much as one from the first step would.
_RECENCY = 50.0
# The errors of all other series together count as much as those of so many.
_MOST_POOLED = 3
# The best forecasters' errors in the backtests are smaller than new errors, by about this factor.
_OPTIMISM = 1.3
# An error is measured against the larger of the level at its origin and the later level over this.
_MOST_GROWTH = 1.5
# The variance that a series takes from the others is at most its own times this over its backtests.
_MOST_BORROWED = 128
# A spike is measured from the median of so many steps around it.
_SPIKE_WINDOW = 5


class Forecast(NamedTuple):
    horizons: Array  # in steps after the last
    levels: Array  # (series, horizons)
    deviations: Array  # (series, horizons): the standard deviation of each level's error


class _Forecasters:
    """The levels and slopes of every series, as they were known at each origin."""

    def __init__(
        self, values: Array, weights: Array, scales: Array, origins: Array, multiplies: bool
    ) -> None:
        steps = values.shape[1]
        times = np.arange(steps, dtype=float)
        self._origins = origins
        self._latest = np.maximum.accumulate(np.where(weights > 0, np.arange(steps), 0), axis=1)
        self._latest = self._latest[:, origins]

        def means(half_life: float, *terms: Array) -> list[Array]:
            feedback = [1, -(0.5 ** (1 / half_life))]
            total, *sums = (
                np.take_along_axis(lfilter([1], feedback, weights * x), self._latest, 1)
                for x in (1, *terms)
            )
            return [x / np.maximum(total, 1e-300) for x in sums]

        count = np.log(2 * steps / _SHORTEST_HALF_LIFE) / np.log(_HALF_LIFE_FACTOR)
        half_lives = _SHORTEST_HALF_LIFE * _HALF_LIFE_FACTOR ** np.arange(count)
        self._levels, centres = np.stack([means(x, values, times) for x in half_lives], axis=1)
        self._lags = self._latest - centres
        self._slopes = [(np.zeros(self._latest.shape), 1.0)]
        for half_life in np.maximum(steps * np.array(_SLOPE_HALF_LIVES), _LEAST_SLOPE_STEPS):
            time, square, value, product = means(half_life, times, times**2, values, times * values)
            variance = np.maximum(square - time**2, 0)
            # The slope of a series that has only just begun is mostly noise, and is shrunk.
            trust = variance**2 / (variance**2 + (_YOUNG_SHARE * steps) ** 4)
            slope = trust * (product - time * value) / (variance + 0.01)
            own = [slope, slope / 2]
            if multiplies:  # A constant rate of growth gives a slope in proportion to the level.
                growth = 1 + slope * (self._latest - time) / np.maximum(value, 1e-300)
                own.append(slope * growth.clip(1 / _MOST_COMPOUNDING, _MOST_COMPOUNDING))
            if len(values) > 1:
                relative = (variance * slope / scales).sum(axis=0) / (variance.sum(axis=0) + 1e-9)
                own.append(scales * relative)
            self._slopes += [(x, _DAMPING * half_life) for x in own]

    def ahead(self, horizon: float, origins: Array | slice) -> Array:
        """Returns (forecasters, series, origins) forecasts for so many steps after origins."""
        steps = self._origins[origins] + horizon - self._latest[:, origins]
        levels, lags = self._levels[:, :, origins], self._lags[:, :, origins]
        return np.concatenate(
            [
                levels + slope[:, origins] * (lags - fading * np.expm1(-steps / fading))
                for slope, fading in self._slopes
            ]
        )


def _scores(errors: Array, is_tested: Array) -> Array:
    """Returns minus the logarithms of weights, from (forecasters, series) mean squared errors."""
    logarithms = np.log(errors + 1e-24)
    logarithms = np.where(is_tested, logarithms - logarithms.min(axis=0), 0)
    pooled = logarithms.sum(axis=1, keepdims=True) / max(is_tested.sum(), 1)
    others = min(len(is_tested) - 1, _MOST_POOLED)
    return _TESTS / 2 * (logarithms + others * pooled) / np.sqrt(1 + others)


def _pooled_variances(own: Array, tests: Array) -> Array:
    """Mixes each series' mean squared error in so many `tests` with that of a typical series.

    One series that is erratic, as an intermittent one is, must not widen the others' intervals.
    """
    if not (is_tested := tests > 0).any():
        return own
    pooled = np.minimum(own, np.quantile(own[is_tested], 0.9, method="lower"))[is_tested].mean()
    borrowed = np.minimum(pooled, own * _MOST_BORROWED / np.maximum(tests, 1))
    return np.where(is_tested, (3 * own + borrowed) / 4, 2 * pooled)


def without_spikes(values: Array, weights: Array, scales: Array, limit: float) -> Array:
    """Moves (series, steps) values to within `limit` mean distances of their neighbours' median.

    A holiday that has occurred only once would otherwise pass for a change of the level. What is
    removed is spread over all the steps, since the sales of a slow item consist of nothing else.
    """
    values = values.copy()
    for own, is_given, units in zip(values, weights > 0, scales, strict=True):
        if is_given.sum() > _SPIKE_WINDOW:
            medians = median_filter(own[is_given], _SPIKE_WINDOW, mode="mirror")
            distances = own[is_given] - medians
            limits = limit * np.mean(abs(distances) / units[is_given]) * units[is_given]
            kept = distances.clip(-limits, limits)
            # The more zeros a series has, the noisier its scales, and the more even the spreading.
            shares = units[is_given] / units[is_given].mean()
            shares += np.mean(own[is_given] == 0) * (1 - shares)
            own[is_given] = medians + kept + (distances - kept).mean() * shares
    return values


def extrapolate(
    values: Array, weights: Array, smooth: Array, scales: Array, multiplies: bool
) -> Forecast:
    """Forecasts (series, steps) values that are free of seasons. A missing one has no weight.

    `smooth` has the level at each step as it is known afterwards, and `scales` the unit of errors.
    """
    count, steps = values.shape
    first = int(_FIRST_ORIGIN * steps)
    origins = np.unique(np.linspace(first, steps - 1, _ORIGINS + 1).round().astype(int))
    units, scales = scales, scales[:, origins]
    forecasters = _Forecasters(values, weights, scales, origins, multiplies)
    totals, sums, smooth_sums = (
        np.pad((weights * x).cumsum(axis=1), [(0, 0), (1, 0)]) for x in (1, values, smooth)
    )
    has_begun = np.cumsum(weights > 0, axis=1)[:, origins] > min(first, 2)
    ends = 2 ** np.arange(int(_FURTHEST * steps).bit_length())
    horizons = (ends // 2 + 1 + ends) / 2
    levels, variances = np.empty((count, len(ends))), np.zeros((count, len(ends)))
    shares, scores = np.zeros(0), np.zeros(1)
    for place, (end, horizon) in enumerate(zip(ends.tolist(), horizons.tolist(), strict=True)):
        # A backtest forecasts the mean of the steps after half of `end`, up to `end`.
        used = np.flatnonzero(origins + end < steps)
        if place == 0 or len(used) > _ORIGINS / 5:
            low, high = origins[used] + end // 2 + 1, origins[used] + end + 1
            total, actual, later = (x[:, high] - x[:, low] for x in (totals, sums, smooth_sums))
            counted = np.where(has_begun[:, used] & (total > 1e-9), total, 0)
            counted *= _RECENCY ** (origins[used] / steps)
            tested = counted.sum(axis=1)
            counted = counted / np.maximum(tested, 1e-300)[:, None] / scales[:, used] ** 2
            found, total = forecasters.ahead(horizon, used), np.maximum(total, 1e-9)
            errors = np.einsum("fso,so->fs", (found - actual / total) ** 2, counted)
            # Long horizons have few backtests, so each also counts those of the shorter ones.
            scores = (scores + _scores(errors, tested > 0)) / 2
            shares = softmax(-scores, axis=0)
            blend = np.einsum("fs,fso->so", shares, found)
            # A series that leapt from near zero will not leap by the same factor again.
            growth = np.maximum(units[:, high - 1] / scales[:, used] / _MOST_GROWTH, 1)
            own = (((blend - later / total) / growth) ** 2 * counted).sum(axis=1)
            variances[:, place] = _pooled_variances(own, np.count_nonzero(counted, axis=1))
        else:  # Errors go on growing faster than a random walk's, and slower than a wrong slope's.
            variances[:, place] = variances[:, place - 1] * (horizon / horizons[place - 1]) ** 1.5
        levels[:, place] = (shares * forecasters.ahead(horizon, slice(-1, None))[..., 0]).sum(
            axis=0
        )
    deviations = _OPTIMISM * scales[:, -1:] * np.sqrt(np.maximum.accumulate(variances, axis=1))
    return Forecast(horizons, levels, deviations)
