"""Lets a forecast follow last year's course, where training is too short to learn the seasons.

One year cannot tell a season from a passing change, so the course is followed only in part.
With more years, what stood out in each at the same time is kept from passing for the level.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import nnls

from ..._types import Array
from .extrapolation import Forecast

# Training must span this share of a year, which must have at least so many steps.
_LEAST_SPAN, _LEAST_STEPS = 0.96, 3
# The course is smoothed by a Gaussian kernel, whose deviation is this share of a year.
_SMOOTHING = 0.02
# The forecast takes these shares of the smooth course, and of the spikes around it.
_COURSE_SHARE, _SPIKE_SHARE = 0.6, 0.7
# The course keeps this share of the change since last year, and at most this factor.
_KEPT_CHANGE, _MOST_CHANGE = 0.8, 5.0
# A spike is what a step differs from the course, beyond so many times the median difference.
_LEAST_SPIKE = 2.5
# The latest level is a peak or a trough if it is so many median distances from the year's line.
_LEAST_PEAK = 4.0
# This share of it is taken for a season, if training does not reach back to the year before's.
_PRESUMED_SEASON = 0.8
# The horizons of the year ahead add at most so many levels.
_MOST_CELLS = 2**19
# A step is compared with those of so many years before and after it.
_MOST_YEARS = 4


def _smoothed(values: Array, weights: Array, width: float) -> tuple[Array, Array]:
    """Returns (series, steps) local means, and whether each has values near enough."""
    sums, totals = (
        gaussian_filter1d(x, width, mode="constant") for x in (values * weights, weights)
    )
    return sums / np.maximum(totals, 1e-300), totals > 1e-2 * totals.max(axis=1, keepdims=True)


def _medians(values: Array, is_given: Array) -> Array:
    """Returns a column with each series' median of its given values, or NaN if it has none."""
    has_any = is_given.any(axis=1, keepdims=True)
    found = np.nanmedian(np.where(is_given | ~has_any, values, np.nan), axis=1, keepdims=True)
    return np.where(has_any, found, np.nan)


def _spikes(values: Array, course: Array, is_given: Array, multiplies: bool) -> Array:
    """Returns how far each value stands out from the `course`, relatively if that multiplies."""
    distances = (values - course) * is_given
    if multiplies:
        distances /= np.maximum(course, 0.25 * course.mean(axis=1, keepdims=True) + 1e-300)
    usual = np.nan_to_num(_medians(abs(distances), is_given))
    return distances - distances.clip(-_LEAST_SPIKE * usual, _LEAST_SPIKE * usual)


def _line(course: Array, is_known: Array) -> Array:
    """Returns (series, steps) lines through the medians of each course's two halves."""
    steps = np.arange(course.shape[1])
    first, second = (_medians(course[:, x], is_known[:, x]) for x in np.array_split(steps, 2))
    return first + (second - first) * (2 * (steps + 0.5) / len(steps) - 0.5)


def _latest_peak(course: Array, is_known: Array, then: Array, lag: int) -> tuple[Array, ...]:
    """Returns a final peak's height, its share that is a season, and the level a year before.

    `then` is that level as far as training shows it. A trough is a negative peak.
    """
    line = _line(course, is_known)
    usual = _medians(np.nan_to_num(abs(course - line)), is_known)
    peak = course[:, -1:] - line[:, -1:]
    is_peak = abs(peak) > _LEAST_PEAK * usual
    line_then = line[:, [max(course.shape[1] - 1 - lag, 0)]]
    if course.shape[1] <= lag + _SMOOTHING * lag:
        then = np.where(is_peak, line_then + _PRESUMED_SEASON * peak, then)
    share = np.where(is_peak, then - line_then, 0) / np.where(is_peak, peak, 1)
    return np.where(is_peak, peak, 0), share.clip(0, 1), then


def with_last_year(
    forecast: Forecast, values: Array, weights: Array, year: float, multiplies: bool
) -> Forecast:
    """Blends the forecast's first year with last year's course of the (series, steps) `values`.

    `year` is the number of steps in one. Days are compared 52 weeks apart, to keep their weekdays.
    """
    count, steps = values.shape
    if year < _LEAST_STEPS or steps < _LEAST_SPAN * year:
        return forecast
    lag, width = 364 if round(year) == 365 else round(year), _SMOOTHING * year
    ahead = np.arange(1, lag + 1, math.ceil(count * lag / _MOST_CELLS))
    horizons = np.append(ahead, forecast.horizons[forecast.horizons > lag])
    levels, deviations = (
        np.array([np.interp(horizons, forecast.horizons, x) for x in table])
        for table in forecast[1:]
    )
    course, is_known = _smoothed(values, weights, width)
    end = max(steps - lag, round(2 * width), 1)
    then, was_known = (x[:, -1:] for x in _smoothed(values[:, :end], weights[:, :end], width))
    earlier, now, usual = (steps - 1 + ahead - lag).clip(0), course[:, -1:], levels[:, : len(ahead)]
    peak, share, then = _latest_peak(course, is_known, then, lag)
    # The forecasters took the peak for the level, and its rise for a slope.
    usual = usual + share * was_known * (now - peak - usual)
    deviations[:, : len(ahead)] = np.hypot(deviations[:, : len(ahead)], share * (1 - share) * peak)
    spikes = _spikes(values, course, weights > 0, multiplies)[:, earlier]
    if multiplies:
        change = (now / np.maximum(then, 1e-300)).clip(1 / _MOST_CHANGE, _MOST_CHANGE)
        repeated, spikes = course[:, earlier] * change**_KEPT_CHANGE, spikes * usual
    else:
        repeated = course[:, earlier] + _KEPT_CHANGE * (now - then)
    changes = _COURSE_SHARE * (repeated - usual) + _SPIKE_SHARE * spikes
    is_known = is_known[:, earlier] & is_known[:, -1:] & was_known
    levels[:, : len(ahead)] = usual + changes * is_known
    return Forecast(horizons, levels, deviations)


def without_recurring(
    values: Array, weights: Array, smooth: Array, units: Array, year: float
) -> Array:
    """Removes from (series, steps) `values` what stood out from `smooth` in the other years too.

    The regression's seasons are too smooth for a peak with sharp edges. The networks learn the
    rest of it, so it must not pass for a change of the level as well.
    """
    is_given, steps = weights > 0, values.shape[1]
    residuals = (values - smooth) / units * is_given
    sums, counts = np.zeros(values.shape), np.zeros(values.shape)
    for lag in np.arange(year, min(steps - 1, _MOST_YEARS * year + 1), year).round().astype(int):
        for total, own in ((sums, residuals), (counts, is_given)):
            total[:, lag:] += own[:, :-lag]
            total[:, :-lag] += own[:, lag:]
    shared = sums.sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
    terms = np.stack([sums / np.maximum(counts, 1), shared * np.ones(values.shape)], axis=-1)
    shares = nnls(terms[is_given], residuals[is_given])[0]
    return values - terms @ (shares / max(shares.sum(), 1)) * units
