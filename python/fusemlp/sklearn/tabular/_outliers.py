"""Tells an outlying target, such as a sentinel, a typing error or a total, from a heavy tail.

`fusemlp._data.outliers` does a similar job for `MLP.fit`. It scans every column of inputs and
targets cheaply, for a gap of a roughly fixed size. This module looks only at a regressor's targets,
so it can afford to estimate their tail, and it also knows sentinels and totals.
"""

from __future__ import annotations

import math
import re
import warnings

import numpy as np

from .._types import Array

# The tail index is estimated from at most and at least this many distances from the median.
_MOST_TAIL, _LEAST_TAIL = 30, 5
# In a Pareto tail of index g, the largest value is exp(g * t) times the next with chance exp(-t).
# An outlier needs a t of at least this.
_LOG_RARITY = 5.0
# An outlier is at least this many times as far from the median as the next value.
_LEAST_RATIO = 3.0
# Several far values may be real, as large claims are. So several need a larger ratio.
_MOST_OUTLIERS, _RATIO_OF_SEVERAL = 3, 100.0
# A far value does no harm unless its square is this share of the sum of all the others' squares.
_HARMFUL_SHARE = 0.03
# A value that is spelt with nines alone is a sentinel in up to this share of the rows.
_SENTINEL, _SENTINEL_SHARE = re.compile(r"-?9{3,}(\.9+)?"), 0.05


def _tail_index(distances: Array) -> float:
    """Returns Hill's (1975) estimate of the tail index, from distances in descending order."""
    count = min(_MOST_TAIL, len(distances) // 3)
    if count < _LEAST_TAIL:
        return 1.0
    return float(np.log(distances[:count] / distances[count]).mean())


def _beyond_tail(values: Array, distances: Array) -> Array:
    """Returns the places of the few values that a gap sets apart from all the others."""
    order = np.argsort(-distances)[: np.count_nonzero(distances)]
    ranked = distances[order]
    farthest = values[distances.argmax()]
    repeats = np.count_nonzero(values == farthest)
    is_sentinel = bool(_SENTINEL.fullmatch(f"{farthest:.15g}")) and (
        repeats <= max(_SENTINEL_SHARE * len(values), 1)
    )
    alone = repeats if is_sentinel else 1
    most = max(min(alone + _MOST_OUTLIERS - 1, len(ranked) - _LEAST_TAIL), alone)
    for count in range(min(most, len(ranked) - 1), alone - 1, -1):
        rest, last = ranked[count:], ranked[count - 1]
        least = math.log(_LEAST_RATIO if count == alone else _RATIO_OF_SEVERAL)
        if not (is_sentinel and count == alone):
            least = max(least, _LOG_RARITY * _tail_index(rest))
        is_harmful = np.sum((rest / last) ** 2) * _HARMFUL_SHARE < count
        if is_harmful and math.log(last) - math.log(rest[0]) > least:
            return order[:count]
    return order[:0]


def _is_total(values: Array, place: int) -> bool:
    """Returns whether that value is the sum of the others, to within their rounding."""
    others = np.delete(values, place) / abs(values[place])
    return bool(abs(others).max() < 0.9 and abs(others.sum() - np.sign(values[place])) < 1e-3)


def outlier_rows(targets: Array, rows: Array) -> Array:
    """Returns those of `rows` in which any column of `targets` has an outlier."""
    if len(rows) <= _LEAST_TAIL:
        return rows[:0]
    found = []
    for values in targets[rows].T:
        distances = abs(values / 2 - np.median(values / 2))
        found.append(rows[_beyond_tail(values, distances)])
        farthest, has_enough = int(distances.argmax()), np.count_nonzero(values) > 2 * _LEAST_TAIL
        if has_enough and values[farthest] and _is_total(values, farthest):
            found.append(rows[[farthest]])
    return np.unique(np.concatenate(found))


def warn_of_outliers(targets: Array, rows: Array, y_rows: int) -> None:
    """Warns that `rows` are left out. `targets` has the `y_rows` of y, and then those of y_val."""
    row = int(rows[0])
    name, own = ("y", row) if row < y_rows else ("y_val", row - y_rows)
    values = ", ".join(f"{x:.10g}" for x in targets[row])
    others = f" So it is with {len(rows) - 1:,} more." if len(rows) > 1 else ""
    warnings.warn(
        f"{name} has {values} at row {own}, which is far beyond all the other rows. That row is "
        f"left out of the fit.{others}",
        stacklevel=3,
    )
