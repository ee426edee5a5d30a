"""Finds the runs that seem to have failed, such as one whose result is a code like -999."""

from __future__ import annotations

import numpy as np
from scipy.spatial import KDTree

from .._types import Array
from ._design import Design, scaled

# At most one in this many rows is a suspect.
_ROWS_A_SUSPECT = 10
# A suspect is this many times as far from the median as any ordinary value.
_GAP = 20
# A peak or a pole has a tail: an ordinary value is over this many times as far as is usual.
_TAIL = 10


def _is_far(values: Array) -> Array:
    """Returns whether each value is far beyond the ordinary ones, if those have no tail."""
    distances = abs(values / 2 - np.median(values / 2))
    ranked = np.sort(distances)[::-1][: len(values) // _ROWS_A_SUSPECT + 1]
    has_gap = ranked[:-1] / _GAP > ranked[1:]
    ordinary = ranked[1:][has_gap & (ranked[1:] / _TAIL < np.median(distances))]
    return distances > ordinary.min(initial=np.inf)


def suspect_rows(raw: Design) -> Array:
    """Returns the rows that are far out in at least half the targets.

    Neighbours with differing values are a steep part of the function, and not suspects.
    """
    is_far = np.mean([_is_far(x) for x in raw.y.T], axis=0) >= 0.5
    rows = np.flatnonzero(is_far)
    if len(np.unique(raw.y[rows], axis=0)) > 1:
        X = scaled(raw)[0].X
        if is_far[KDTree(X).query(X[rows], 2)[1]].all(axis=1).mean() >= 0.5:
            return rows[:0]
    return rows
