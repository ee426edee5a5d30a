"""Finds structural breaks: steps of time at which a series jumps to another level, and stays.

A level that is linear between distant knots cannot follow a jump, which would pass for a season
and come back every year in the forecast.
"""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import maximum_filter1d

from ..._types import Array

_MOST_BREAKS = 4
# The windows before and after a break have this share of the steps, within these limits.
_WINDOW_SHARE, _LEAST_WINDOW, _MOST_WINDOW = 0.03, 3, 10
# The windows' means differ by this many standard deviations within them. A line gives 3.3 at most.
_LEAST_CONTRAST = 4.0
# They also differ by this many times the series' median difference between two windows.
_LEAST_RARITY = 6.0
# Windows this many widths further out must still differ by half as much.
_LASTING = 3
# A jump is a season if the series jumped by this share of it a year before or after.
_RECURRING_SHARE = 0.4
# The zeros before a launch last this many times as long as any later gap between two sales, and so
# many steps with sales have followed.
_LAUNCH_GAPS, _LEAST_SALES = 3, 3
# Fewer steps do, if they have no gap, and if at least this share of the series sell at every step.
_STEADY_SHARE = 0.5


def _medians(series: Array, values: Array) -> Array:
    """Returns the median of its own series for each value. `series` is ascending."""
    counts = np.bincount(series)
    return values[np.lexsort((values, series))][(counts.cumsum() - (counts + 1) // 2)[series]]


def _recur(jumps: Array, series: Array, steps: Array, year: float, reach: int) -> Array:
    """Returns which of the (series, steps) `jumps` at those places have their like a year away."""
    own, recurs = jumps[series, steps], np.zeros(len(series), bool)
    for shift in (-round(year), round(year)):
        near = steps[:, None] + shift + np.arange(-reach, reach + 1)
        others = jumps[series[:, None], near.clip(0, jumps.shape[1] - 1)] / own[:, None]
        is_inside = (near >= 0) & (near < jumps.shape[1])
        recurs |= ((others > _RECURRING_SHARE) & is_inside).any(axis=1)
    return recurs


def find_launches(values: Array, is_given: Array) -> Array:
    """Returns the step at which each series ends a long first run of zeros, or 0."""
    is_sold, places = (values != 0) & is_given, is_given.cumsum(axis=1)
    latest = np.maximum.accumulate(places * is_sold, axis=1)
    gaps = ((places - latest) * (latest > 0)).max(axis=1) + 1
    zeros = np.count_nonzero(is_given & (latest == 0), axis=1)
    has_lasted = is_sold.sum(axis=1) >= _LEAST_SALES
    are_steady = np.sum(has_lasted & (gaps == 1)) >= max(_STEADY_SHARE * has_lasted.sum(), 1)
    is_known = has_lasted | (are_steady & (gaps == 1))
    return is_sold.argmax(axis=1) * (is_known & (zeros > _LAUNCH_GAPS * gaps))


def find_breaks(values: Array, raw: Array, is_given: Array, year: float) -> Array:
    """Returns (series, breaks): the first step after each break, and 0 where a series has fewer.

    The arguments are (series, steps). `values` are free of seasons, which `raw` still has, and
    `year` is the number of steps in one, or 0.
    """
    width = int(np.clip(_WINDOW_SHARE * values.shape[1], _LEAST_WINDOW, _MOST_WINDOW))
    series, steps = np.nonzero(is_given)
    # Steps without rows are skipped. A place is the first of the later window.
    places = np.arange(width, len(series) - width + 1)
    places = places[series[places - width] == series[places + width - 1]]
    if not len(places):
        return np.zeros((len(values), 0), np.int64)
    windows = sliding_window_view(values[is_given], width)
    means, variances, own = windows.mean(axis=1), windows.var(axis=1, ddof=1), series[places]
    jumps = means[places] - means[places - width]
    noise = (variances[places] + variances[places - width]) / 2
    rounding = 1e-9 * abs(values).max(axis=1)[own] + 1e-150
    contrasts = abs(jumps) / (np.sqrt(np.maximum(noise, _medians(own, noise))) + rounding)
    first, last = (series.searchsorted(own, x) for x in ("left", "right"))
    later = means[np.minimum(places + _LASTING * width, last - width)] - means[places - width]
    earlier = means[places] - means[np.maximum(places - (_LASTING + 1) * width, first)]
    dense = np.zeros(values.shape)
    dense[own, steps[places]] = contrasts
    found = np.flatnonzero(
        (contrasts > _LEAST_CONTRAST)
        & (contrasts == maximum_filter1d(dense, 2 * width - 1)[own, steps[places]])
        & (abs(jumps) > _LEAST_RARITY * _medians(own, abs(jumps)))
        & (np.minimum(later * jumps, earlier * jumps) > jumps**2 / 2)
    )
    if year:
        means = sliding_window_view(raw[is_given], width).mean(axis=1)
        dense[own, steps[places]] = means[places] - means[places - width]
        at = own[found], steps[places[found]]
        dense[at] = jumps[found]
        found = found[~_recur(dense, *at, year, round(year / 50))]
    found = found[np.lexsort((-abs(jumps[found]), own[found]))]
    ranks = np.arange(len(found)) - own[found].searchsorted(own[found])
    breaks = np.zeros((len(values), ranks.max(initial=-1) + 1), np.int64)
    breaks[own[found], ranks] = steps[places[found]]
    return breaks[:, :_MOST_BREAKS]


def repeats_last_year(breaks: Array, raw: Array, is_given: Array, year: float) -> Array:
    """Returns the series whose level since their latest break is the one of a year before.

    A history may begin too late to show the jump of a season twice, and still show its level twice.
    """
    latest, steps = breaks.max(axis=1, initial=0)[:, None], np.arange(raw.shape[1])

    def mean(start: Array, stop: Array | int) -> Array:
        counted = is_given & (start <= steps) & (steps < stop)
        return np.ma.masked_array(raw, ~counted).mean(axis=1).filled(np.nan)

    after, before = mean(latest, len(steps)), mean(latest - _MOST_WINDOW, latest)
    last_year = mean(latest - round(year), len(steps) - round(year))
    return abs(last_year - after) < _RECURRING_SHARE * abs(before - after)
