"""Tells an outlying target, such as a sentinel, a typing error or a total, from a heavy tail.

`fusemlp._data.outliers` does a similar job for `MLP.fit`. It scans every column of inputs and
targets cheaply, for a gap of a roughly fixed size. This module looks only at a regressor's targets,
so it can afford to estimate their tail, and it also knows sentinels and totals. It keeps the far
targets that an input column explains. The core's test for that takes only a numeric matrix, and
keeps all of the far targets or none. This one reads raw cells, and decides for each target.
"""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd
from scipy.stats import hypergeom

from .._types import Array
from ._reading.cells import Cells, RawColumn, Times, is_missing

# The tail index is estimated from at most and at least this many distances from the median.
_MOST_TAIL, _LEAST_TAIL = 30, 5
# In a Pareto tail of index g, the largest value is exp(g * t) times the next with chance exp(-t).
# An outlier needs a t of at least this.
_LOG_RARITY = 5.0
# An outlier is at least this many times as far from the median as the next value.
_LEAST_RATIO = 3.0
# Several far values may be real, as large claims are. So several need a larger ratio.
_RATIO_OF_SEVERAL = 100.0
# There may be this many outliers, or this share of the rows that are not at the median.
_MOST_OUTLIERS, _OUTLIER_SHARE = 3, 0.02
# A far value does no harm unless its square is this share of the sum of all the others' squares.
_HARMFUL_SHARE = 0.03
# A sentinel may be in up to this share of the rows. One that is spelt with nines alone needs only
# the least ratio.
_SENTINEL, _SENTINEL_SHARE = re.compile(r"-?9{3,}(\.9+)?"), 0.05
# A column explains far targets if chance would bring them together in it at most this often.
_CHANCE = 1e-3
# A series of a panel needs this many rows, and its outlier is this many times as far as the rest.
_LEAST_SERIES_ROWS, _RATIO_IN_SERIES = 20, 10.0

# Returns the input columns. Each comes in parts, whose rows together are those of the targets.
Columns = Callable[[], Iterable[Sequence[RawColumn]]]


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
    copies = repeats if repeats <= _SENTINEL_SHARE * len(ranked) else alone
    most = max(copies + _MOST_OUTLIERS - 1, int(_OUTLIER_SHARE * len(ranked)))
    most = min(max(min(most, len(ranked) - _LEAST_TAIL), alone), len(ranked) - 1)
    counts = np.arange(alone, most + 1)
    for count in counts[ranked[counts - 1] / _LEAST_RATIO > ranked[counts]][::-1]:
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


def _cells_and_numbers(raw: RawColumn) -> tuple[Array, Array]:
    """Returns each row's cell, which is null if missing, and its number, or NaN if it has none."""
    if not isinstance(raw, Cells):
        return raw.values, raw.values * (np.nan if isinstance(raw, Times) else 1)
    cells = np.fromiter((None if is_missing(x) else x for x in raw.distinct), object)
    return cells[raw.indices], pd.to_numeric(cells, errors="coerce").astype(float)[raw.indices]


def _are_gathered(far: Array, sizes: Array, is_far: Array, tries: float) -> Array:
    """Returns which groups of rows have mostly far targets, and more than chance explains.

    The groups have `sizes` rows, of which `far` have far targets. They were picked among `tries`.
    """
    found = (far > 1) & (2 * far >= sizes)
    chance = hypergeom.sf(far[found] - 1, len(is_far), is_far.sum(), sizes[found])
    found[found] = chance * tries < _CHANCE
    return found


def _explained_by_value(cells: Array, is_far: Array) -> Array:
    """Returns whether each row has a cell that goes with far targets."""
    codes = pd.factorize(cells)[0] + 1
    sizes, far = np.bincount(codes), np.bincount(codes, is_far)
    return (codes > 0) & _are_gathered(far, sizes, is_far, int(np.sum(sizes > 1)))[codes]


def _explained_by_range(numbers: Array, is_far: Array) -> Array:
    """Returns whether each row is in the range of numbers that goes with far targets, if any does.

    Row numbers explain nothing, since sentinels often fill neighbouring rows.
    """
    is_given = np.isfinite(numbers)
    values, codes, sizes = np.unique(numbers[is_given], return_inverse=True, return_counts=True)
    if len(values) < 2 or (sizes.max() == 1 and np.median(np.diff(values / 2)) == 0.5):
        return np.zeros_like(is_far)
    far = np.bincount(codes, is_far[is_given])
    # The range is that in which far targets outnumber the others by the most.
    lead = np.append(0, np.cumsum(2 * far - sizes))
    stop = int((lead - np.minimum.accumulate(lead))[1:].argmax()) + 1
    start = int(lead[:stop].argmin())
    tries = 2 if start == 0 or stop == len(values) else len(values)
    far, sizes = (x[start:stop].sum(keepdims=True) for x in (far, sizes))
    is_gathered = _are_gathered(far, sizes, is_far, tries)
    return is_gathered & (values[start] <= numbers) & (numbers <= values[stop - 1])


def _are_real(values: Array, far: Array, rows: Array, columns: Columns) -> Array:
    """Returns a mask of `values`, without the places `far` that no column explains at `rows`."""
    is_far = np.isin(np.arange(len(values)), far)
    is_real = ~is_far
    for parts in columns():
        read = zip(*map(_cells_and_numbers, parts), strict=True)
        cells, numbers = (np.concatenate(x)[rows] for x in read)
        # A negative sentinel that fills a row's inputs as well as its target explains nothing.
        is_sentinel = is_far & (numbers == values) & (values < 0)
        cells[is_sentinel] = numbers[is_sentinel] = np.nan
        is_real |= is_far & _explained_by_value(cells, is_far)
        is_real |= is_far & _explained_by_range(numbers, is_far)
    return is_real


def _unexplained(values: Array, far: Array, rows: Array, columns: Columns) -> Array:
    """Returns those of the places `far` that lie beyond all the ordinary and explained values."""
    real = values[_are_real(values, far, rows, columns)]
    return far[(values[far] < real.min()) | (values[far] > real.max())]


def outlier_rows(targets: Array, rows: Array, columns: Columns = tuple) -> Array:
    """Returns those of `rows` with an outlier in `targets` that none of the `columns` explains."""
    if len(rows) <= _LEAST_TAIL:
        return rows[:0]
    found = []
    for values in targets[rows].T:
        distances = abs(values / 2 - np.median(values / 2))
        far = _beyond_tail(values, distances)
        found.append(rows[_unexplained(values, far, rows, columns) if len(far) > 1 else far])
        farthest, has_enough = int(distances.argmax()), np.count_nonzero(values) > 2 * _LEAST_TAIL
        if has_enough and values[farthest] and _is_total(values, farthest):
            found.append(rows[[farthest]])
    return np.unique(np.concatenate(found))


def outliers_by_series(targets: Array, rows: Array, series: Array, columns: Columns) -> Array:
    """Returns those of `rows` that are outliers in their own series of a panel.

    Some of many series have a far value by chance, and the large orders of an intermittent one are
    real. So a series is examined only if it is mostly nonzero and has a wide gap. A column, such as
    a promotion or the date, may explain the far values of several series together.
    """
    found, codes = [rows[:0]], series[rows]
    for values in targets[rows].T:
        medians = pd.Series(values / 2).groupby(codes).transform("median")
        distances = abs(values / 2 - medians)
        ranks = distances.groupby(codes).rank(method="first", ascending=False)
        usual = distances.where(ranks > _MOST_OUTLIERS).groupby(codes).transform("max")
        is_far = np.array((distances / _RATIO_IN_SERIES > usual) & (usual > 0) & (medians != 0))
        is_far &= np.bincount(codes)[codes] >= _LEAST_SERIES_ROWS
        if is_far.sum() > 1:
            is_far &= ~_are_real(values, np.flatnonzero(is_far), rows, columns)
        for code in np.unique(codes[is_far]):
            own = np.flatnonzero(codes == code)
            far = own[_beyond_tail(values[own], distances.to_numpy()[own])]
            found.append(rows[far[is_far[far]]])
    return np.concatenate(found)


def warn_of_outliers(targets: Array, rows: Array, y_rows: int, is_panel: bool) -> None:
    """Warns that `rows` are left out. `targets` has the `y_rows` of y, and then those of y_val."""
    row = int(rows[0])
    name, own = ("y", row) if row < y_rows else ("y_val", row - y_rows)
    values = ", ".join(f"{x:.10g}" for x in targets[row])
    others = f" The same holds for {len(rows) - 1:,} more." if len(rows) > 1 else ""
    among = " of its series" if is_panel else ""
    warnings.warn(
        f"{name} has {values} at row {own}, which is far beyond all the other rows{among}. That "
        f"row is left out of the fit.{others}",
        stacklevel=3,
    )
