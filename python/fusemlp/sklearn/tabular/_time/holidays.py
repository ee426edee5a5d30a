"""Finds the recurring days on which the target is unusual, by forward selection among all rules."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.sparse import csc_array

from ..._types import Array
from .._reading.target_columns import TargetColumns
from .calendars import Calendar, cells_of_days, known_days
from .recurrences import recurrences

_LEAST_DAYS, _MOST_RULES = 60, 100
# A day is compared with the median of so many days around it, and then of so many equal weekdays.
_LEVEL_DAYS, _LEAST_LEVEL_DAYS, _WEEKS = 29, 9, 27
# A rule within this many days of a chosen one needs only this threshold.
_NEAR_DAYS, _NEAR_THRESHOLD = 2, 8.0
# The rules must gain this many times as much as they do in any of so many shuffles of the days.
_MARGIN, _SHUFFLES = 1.5, 4
# Days are shuffled in runs of this length, which keeps the correlation between neighbours.
_RUN = 13
# An effect is shrunk as if it had also been zero on this many days.
_RIDGE = 0.3


def _running_median(values: Array, window: int) -> Array:
    return pd.DataFrame(values).rolling(window, min_periods=1, center=True).median().to_numpy()


def _baseline(days: Array, means: Array) -> Array:
    """Returns what the level, the season and the weekday explain of each day's mean."""
    window = max(round(_LEVEL_DAYS / np.diff(days).clip(max=7).mean()), _LEAST_LEVEL_DAYS) | 1
    weekly = np.zeros_like(means)
    for _ in range(2):
        level = _running_median(means - weekly, window)
        for weekday in np.unique(days % 7):
            is_own = days % 7 == weekday
            weekly[is_own] = _running_median((means - level)[is_own], _WEEKS)
    return level + weekly


def _deviations(residuals: Array, counts: Array) -> Array:
    """Returns each residual's standard deviation, which is larger on days with fewer rows."""
    # The clipping keeps the holidays themselves from raising the estimate.
    squares = np.minimum(residuals**2, np.quantile(residuals**2, 0.97, axis=0))
    squares = np.where(squares.any(axis=0), squares, residuals**2)
    spread = 1 / counts - np.mean(1 / counts)
    per_row = np.maximum(spread @ squares, 0) / (spread @ spread + 1e-12)
    shared = np.maximum(squares.mean(axis=0) - per_row * np.mean(1 / counts), 0)
    return np.sqrt(1.15 * (shared + per_row / counts[:, None])) + 1e-6


def _select(is_member: csc_array, scores: Array) -> tuple[list[int], float]:
    """Returns the rules whose days' standardised residuals agree, and the sum of their statistics.

    The statistic adds the products of pairs of a rule's days, so one odd day counts for nothing.
    It is divided by the variance among those days, where that is larger than usual.
    """
    thresholds, scores = recurrences().thresholds + 2 * np.log(scores.shape[1]), scores.copy()
    by_rule, counts = is_member.T, is_member.sum(axis=0)[:, None]
    chosen: list[int] = []
    total = 0.0
    while len(chosen) < _MOST_RULES:
        sums, squares = by_rule @ scores, by_rule @ scores**2
        gains = (sums**2 - squares) / np.maximum(counts - 1, 1)
        variances = (squares - sums**2 / np.maximum(counts, 1) + 2) / (counts + 1)
        statistics = (gains / np.maximum(variances, 1)).max(axis=1)
        if not (is_clear := statistics > thresholds).any():
            break
        rule = int(np.where(is_clear, gains.max(axis=1) - thresholds, -np.inf).argmax())
        days = is_member.indices[is_member.indptr[rule] : is_member.indptr[rule + 1]]
        scores[days] -= sums[rule] / counts[rule]
        near = thresholds[max(rule - _NEAR_DAYS, 0) : rule + _NEAR_DAYS + 1]
        near[np.isfinite(near)] = _NEAR_THRESHOLD
        thresholds[rule] = np.inf
        chosen.append(rule)
        total += statistics[rule]
    return chosen, total


def _could_be_chance(is_member: csc_array, scores: Array, total: float) -> bool:
    """Returns whether rules gain nearly as much when the days are shuffled."""
    rng, runs = np.random.RandomState(0), np.arange(len(scores)) // _RUN
    orders = (
        np.argsort(rng.permutation(runs[-1] + 1)[runs], kind="stable") for _ in range(_SHUFFLES)
    )
    return any(total < _MARGIN * _select(is_member, scores[x])[1] for x in orders)


def _incidence(members: Array) -> csc_array:
    """Returns a matrix of 0 and 1, with the rows of `members` and a column for each rule."""
    count = len(recurrences().thresholds)
    rows, places = np.nonzero(members < count - 1)
    return csc_array((np.ones(len(rows)), (rows, members[rows, places])), (len(members), count))


def find_calendar(seconds: Array, targets: TargetColumns) -> Calendar | None:
    """Returns the calendar of the rows' times, or None if no recurring day stands out."""
    is_used, days = known_days(np.where(targets.weights > 0, seconds, np.nan))
    days, places = np.unique(days, return_inverse=True)
    if len(days) < _LEAST_DAYS or np.median(np.diff(days)) > 7:
        return None
    weights = targets.weights[is_used]
    totals = np.bincount(places, weights)
    sums = np.column_stack([np.bincount(places, weights * x) for x in targets.values[is_used].T])
    means, counts = sums / totals[:, None], totals**2 / np.bincount(places, weights**2)
    rules = recurrences()
    is_member = _incidence(rules.members[cells_of_days(days)].reshape(len(days), -1))
    explained = np.zeros_like(means)
    for is_first in (True, False):  # The second baseline is free of the days that the first finds.
        residuals = means - _baseline(days, means - explained)
        deviations = _deviations(residuals, counts)
        chosen, total = _select(is_member, scores := residuals / deviations)
        if not chosen or (is_first and _could_be_chance(is_member, scores, total)):
            return None
        terms, precisions = is_member[:, chosen].toarray(), (deviations**-2).mean(axis=1)
        weighted = terms.T * (precisions / precisions.mean())
        effects = np.linalg.solve(
            weighted @ terms + _RIDGE * np.eye(len(chosen)), weighted @ residuals
        )
        explained = terms @ effects
    table = _incidence(rules.members)[:, chosen] @ effects
    # The fourth powers put the strongest days near 2, however many weak ones there are.
    size = np.sqrt((explained**4).sum(axis=0) / ((explained**2).sum(axis=0) + 1e-30)) + 1e-30
    cells = np.flatnonzero(table.any(axis=1))
    return Calendar(
        [rules.name(x) for x in chosen], cells, (2 * table[cells] / size).astype(np.float32)
    )
