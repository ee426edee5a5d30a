"""Finds the few rows with a value far beyond all the others of its column, such as 99999999.

The test is a gap and not a distance, so that the tail of a skewed column is kept.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .matrix import Array, Matrix, Scaling, as_dense, row_blocks, rows_per_block

# One pass finds each column's range in this many interleaved groups of rows. Most of the groups
# have no outlier, since there are at most `_MOST_OUTLIERS`.
_GROUPS, _MOST_OUTLIERS = 64, 30
_LEAST_ROWS = 10
# An outlier is this many times as far from the median as the furthest ordinary value. The factor
# grows with the weight of the column's tail, and is larger where few values tell of that tail.
_LEAST_GAP, _HEAVY_GAP, _MOSTLY_EQUAL_GAP, _FEW_VALUES_GAP = 5, 20, 50, 1000
_FEW_VALUES = 20
# A value within this many times a column's scale is ordinary.
_ORDINARY_SCALES = 3
# Only the most suspect columns are read whole.
_MOST_SUSPECTS = 32
# Up to this size, finding each column's range is quicker without the groups.
_FEW_CELLS = 2**14


def _group_ranges(matrix: Matrix) -> tuple[Array, Array]:
    """The least and the greatest value of each column in each group of rows."""
    size = matrix.rows
    if matrix.is_sparse:
        size = max(rows_per_block(matrix.columns) // _GROUPS, 1) * _GROUPS
    shape = min(matrix.rows, _GROUPS), matrix.columns
    low, high = np.full(shape, np.inf), np.full(shape, -np.inf)
    for place in row_blocks(matrix.rows, size):
        block = as_dense(matrix.given(place))
        whole = len(block) // _GROUPS * _GROUPS
        rounds, rest = block[:whole].reshape(-1, _GROUPS, matrix.columns), block[whole:]
        for ends, extreme in ((low, np.minimum), (high, np.maximum)):
            extreme(ends[: len(rest)], rest, out=ends[: len(rest)])
            if whole:
                extreme(ends, extreme.reduce(rounds), out=ends)
    return low, high


def _dense_suspicion(matrix: Matrix, unit: Any) -> Array:
    """For each column, the widest group's reach from the centre over that of a usual group."""
    low, high = _group_ranges(matrix)
    centre = np.sort(low / 2 + high / 2, axis=0)[len(low) // 2]
    reach = np.sort(np.maximum(high - centre, centre - low), axis=0)
    varying = np.count_nonzero(reach, axis=0)
    usual = reach[len(reach) - 1 - varying // 2, np.arange(matrix.columns)]
    ratio = reach[-1] / np.where(varying > 1, usual, unit)
    return ratio * np.where(varying < len(reach) // 4, _LEAST_GAP / _FEW_VALUES_GAP, 1)


def _sparse_suspicion(csr: Any, unit: Any) -> Array:
    """For each column, its largest value over its smallest that is not zero."""
    sizes, width = abs(csr.data.astype(np.float64)), csr.shape[1]
    columns, sizes = csr.indices[sizes > 0], sizes[sizes > 0]
    if not len(sizes) or sizes.max() < _MOSTLY_EQUAL_GAP * min(sizes.min(), np.min(unit)):
        return np.zeros(0)
    least, most = np.full(width, np.inf), np.zeros(width)
    np.minimum.at(least, columns, sizes)
    np.maximum.at(most, columns, sizes)
    return most / np.where(least < most, least, unit) * (_LEAST_GAP / _MOSTLY_EQUAL_GAP)


def _outliers_of(values: Array, unit: float, most: int) -> dict[int, float]:
    """The rows beyond the lowest gap among the `most` furthest values, and the gap's factor."""
    distances = abs(values - np.median(values))
    furthest = np.argpartition(-distances, most)[: most + 1]
    furthest = furthest[np.argsort(-distances[furthest], kind="stable")]
    varying = distances[distances > 0]
    for count in range(min(most, len(varying)), 0, -1):
        ordinary = distances[furthest[count]]
        if 2 * len(varying) >= len(values) and ordinary:
            least = _LEAST_GAP * (1 if len(values) >= 100 else 2)
            needed = float(np.clip(ordinary / np.median(varying), least, _HEAVY_GAP))
        else:
            needed = _MOSTLY_EQUAL_GAP if len(varying) >= _FEW_VALUES else _FEW_VALUES_GAP
        if unit < np.inf or not ordinary:
            ordinary = max(ordinary, unit)
        if (gap := distances[furthest[count - 1]] / ordinary) >= needed:
            return dict.fromkeys(furthest[:count].tolist(), gap)
    return {}


def _is_near_its_scale(matrix: Matrix, scaling: Scaling) -> bool:
    """The usual case, which takes one quick pass to see."""
    values = matrix.given(slice(None))
    if matrix.is_sparse or (scaling.scale.size > 1 and values.size > _FEW_CELLS):
        return False
    axis = 0 if scaling.scale.size > 1 else None
    span = np.subtract(values.max(axis), values.min(axis), dtype=np.float64)
    return bool((span < _LEAST_GAP * _ORDINARY_SCALES * scaling.scale).all())


def are_set_apart(inputs: Matrix, rows: Array) -> bool:
    """Whether some column has a range of values that holds these rows and few others."""
    values: Any = inputs.exact(rows)
    columns: Any = np.unique(values.indices) if inputs.is_sparse else slice(None)
    values = as_dense(values[:, columns])
    low, high = values.min(axis=0), values.max(axis=0)
    if len(rows) < 3 or (low == high).all():
        return False
    within = np.zeros(len(low))
    for place in row_blocks(inputs.rows, rows_per_block(len(low))):
        block = as_dense(inputs.exact(place)[:, columns])
        within += ((low <= block) & (block <= high)).sum(axis=0)
    chance = inputs.columns * len(rows) * (within.min() / inputs.rows) ** (len(rows) - 1)
    return bool(within.min() <= 4 * len(rows) and chance < 0.01)


@np.errstate(all="ignore")
def outlying_rows(matrix: Matrix, columns: int, scaling: Scaling | None, share: float) -> Array:
    """The numbers of the rows with an outlier in one of the first `columns` columns.

    If the data's `scaling` is known, an outlier must be far beyond that too. Its parts may be
    single numbers, for all the columns. Of many rows, at most that `share` are outliers.
    """
    if matrix.rows < _LEAST_ROWS or (scaling and _is_near_its_scale(matrix, scaling)):
        return np.zeros(0, np.int64)
    unit = _ORDINARY_SCALES * scaling.scale if scaling else np.inf
    csr = getattr(matrix, "csr", None)
    if csr is not None and 20 * csr.nnz < matrix.rows * matrix.columns:
        suspicion = _sparse_suspicion(csr, unit)
    else:
        suspicion = _dense_suspicion(matrix, unit)
    suspects = np.flatnonzero(suspicion[:columns] >= _LEAST_GAP)
    suspects = suspects[np.argsort(-suspicion[suspects], kind="stable")[:_MOST_SUSPECTS]]
    most = min(max(3, int(share * matrix.rows)), matrix.rows // _LEAST_ROWS, _MOST_OUTLIERS)
    gaps: dict[int, float] = {}
    for column in suspects.tolist():
        values = as_dense(matrix.given(slice(None))[:, [column]]).ravel().astype(np.float64)
        if not np.isfinite(values.astype(matrix.dtype)).all():
            return np.zeros(0, np.int64)  # for training to refuse
        gaps |= _outliers_of(values, np.broadcast_to(unit, matrix.columns)[column], most)
    return np.sort(np.array(sorted(gaps, key=gaps.__getitem__)[-most:], np.int64))
