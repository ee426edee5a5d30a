"""Finds rounding errors, outliers and repeating cycles among a column's distinct values.

Each function takes values that are finite, distinct and ascending.
"""

from __future__ import annotations

import numpy as np

from ..._types import Array

# Rounding errors are looked for among at most _MOST_VALUES values, and may give one number at most
# _MOST_FORMS forms. Both limits keep measurements with a large offset from being merged.
_MOST_VALUES, _MOST_FORMS = 1000, 64
# Two values are tested for rounding if their relative gap is under _NEAR, which is 16 steps of
# float32. Values under _TINY, about float32's error on a number of 100, are tested for being zero.
_NEAR, _TINY = 2e-6, 2e-5
# An outlier lies further from the other values than this many times their range.
_OUTLIER_GAP = 8
# A cycle is cut into _PARTS, and each part into slots. It repeats if _LEAST_REPEATED of the slots
# with times in them can be matched with slots of the same part in other cycles. For times without
# gaps, that takes a cycle and a half.
_PARTS, _SLOTS_PER_PART, _LEAST_REPEATED = 24, 4, 2 / 3


def _is_one_number(values: Array) -> bool:
    """Whether close values of one sign differ only by rounding, in float64 or in float32."""
    size, span = abs(values).max(), values[-1] - values[0]
    is_whole = (values % 1 == 0).all()
    if is_whole and size < 2**24:
        return False
    if span <= 16 * np.spacing(size) and not (is_whole and size < 2**53):
        return True
    # Subtracting larger numbers leaves an error of their last digits.
    if span <= min(1e-10 * size, 1e-7):
        return True
    if not 1e-37 < size < 1e38:
        return False
    singles = values.astype(np.float32)
    # A text file holds a float32 by its shortest spelling.
    is_single = (singles == values).all() or (
        not is_whole and (singles.astype(str).astype(np.float64) == values).all()
    )
    step = np.spacing(np.float32(size))
    return bool(is_single and span <= 16 * step and np.diff(singles).min() <= 2 * step)


def _is_zero(values: Array, column_size: float) -> bool:
    """Whether tiny values are what subtraction leaves of zero, rather than small measurements.

    Such remainders have only a few binary digits, and fall on both sides of zero or far below the
    column's other values.
    """
    size = abs(values).max()
    has_few_digits = (np.ldexp(values, 12 - np.frexp(size)[1]) % 1 == 0).all()
    is_negligible = size < 1e-12 * min(column_size, 1)
    return bool(has_few_digits and size > 1e-24 and (values[0] < 0 < values[-1] or is_negligible))


def without_rounding(values: Array, rows: int) -> Array | None:
    """Returns the values with those that differ only by rounding made equal, or None if none do."""
    if not 1 < len(values) <= min(max(_MOST_FORMS, rows / 3), _MOST_VALUES):
        return None
    halves = values / 2
    gaps = halves[1:] - halves[:-1]
    size = max(-values.item(0), values.item(-1))
    if gaps.min() > max(_NEAR * size, _TINY):
        return None
    merged, tiny = values.copy(), abs(values) < _TINY
    if 1 < tiny.sum() <= _MOST_FORMS and _is_zero(values[tiny], size):
        merged[tiny] = 0
    is_near = gaps < _NEAR * abs(halves[1:])
    edges = np.flatnonzero(np.diff(is_near, prepend=False, append=False)).reshape(-1, 2)
    for first, last in edges.tolist():
        if last - first < _MOST_FORMS and _is_one_number(values[first : last + 1]):
            merged[first : last + 1] = values[(first + last) // 2]
    return merged


def _count_outliers(halves: Array, bottom: int, most: int) -> int:
    """Returns how many of the greatest values are outliers to the values from `bottom` up."""
    top = halves[-most - 1 :]
    ranges = top[:-1] - halves[bottom]
    is_gap = ((top[1:] - top[:-1]) / _OUTLIER_GAP > ranges) & (ranges > 0)
    return most - int(is_gap.argmax()) if is_gap.any() else 0


def inliers_of(values: Array) -> slice:
    """Returns the slice without outliers. Each end loses at most a tenth, or up to three values."""
    if len(values) < 3:
        return slice(0, len(values))
    most = max(1, len(values) // 10, min(3, (len(values) - 2) // 2))
    least, low, high, greatest = (values.item(x) / 2 for x in (0, most, -1 - most, -1))
    tails = low - least, greatest - high
    if max(tails) / _OUTLIER_GAP <= (min(tails) if len(values) == 3 else high - low):
        return slice(0, len(values))
    halves = values / 2
    # An outlier at one end must not hide one at the other, so the ends are first set aside.
    below = above = most if len(values) > 3 else 0
    for _ in range(2):
        above = _count_outliers(halves, below, most)
        below = _count_outliers(-halves[::-1], above, most)
    return slice(below, len(values) - above)


def repeats(times: Array, period: float) -> bool:
    """Whether most of the times fall in parts of the cycle that other cycles have times in too."""
    slots = np.floor((times - times[0]) * (_PARTS * _SLOTS_PER_PART / period) + 1e-6)
    slots = slots[np.append(True, slots[1:] > slots[:-1])]
    if len(slots) < 4:  # it takes two phases, each seen twice
        return False
    # Count the slots with times in them, for each part of each cycle.
    visits, counts = np.unique(slots // _SLOTS_PER_PART, return_counts=True)
    parts, most = (visits % _PARTS).astype(np.intp), np.zeros(_PARTS)
    np.maximum.at(most, parts, counts)
    total = np.bincount(parts, counts, _PARTS)
    return bool(np.minimum(total, 2 * (total - most)).sum() >= _LEAST_REPEATED * len(slots))
