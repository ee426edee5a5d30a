"""The mean target for each value of a column that repeats, or for each pair of two such values.

A number may be an ID in disguise, or a setting that a whole batch of rows shares. No smooth
function of it can follow that.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .... import _checks
from ..._types import Array
from .features import check_list, check_table
from .target_columns import TargetColumns, shrunk_means

# A key matches within this, so that it survives being rounded to float32.
_TOLERANCE = 1e-4
_MOST_CELLS = 2**15
_MOST_SINGLES, _MOST_PAIRS, _MOST_PAIRED = 8, 4, 16
# A network learns fewer values than these well enough by itself.
_LEAST_SINGLE, _LEAST_PAIR = 12, 30
# The standard errors by which rows of one value must agree.
_SINGLE_BAR, _PAIR_BAR = 3, 4
_TESTED_ROWS = 20_000


@dataclass
class TargetEncoding:
    name_in_files = "Effect"
    keys: list[int]  # inputs of the network
    edges: list[Array]  # for each key: value i lies between the edges 2i and 2i + 1
    table: Array  # a row for each combination of their values

    def __post_init__(self) -> None:
        check_list("edges", self.edges, np.ndarray)
        self.keys = [_checks.whole("A key", key, least=0) for key in self.keys]
        are_even = all(
            x.dtype == np.float64 and x.ndim == 1 and len(x) % 2 == 0 for x in self.edges
        )
        if not (are_even and 0 < len(self.keys) == len(self.edges)):
            raise ValueError("an effect needs two edges for each value of each key")
        check_table("An effect", self.table, math.prod(len(x) // 2 for x in self.edges))


class _Candidate(NamedTuple):
    input: int
    values: Array  # the distinct ones, ascending
    indices: Array

    @property
    def edges(self) -> Array:
        values = self.values.astype(np.float64)
        reach = min(_TOLERANCE, np.diff(values).min(initial=1) / 4)
        return (values[:, None] + [-reach, reach]).ravel()


def _places(keys: Sequence[_Candidate], rows: slice = slice(None)) -> tuple[Array, int]:
    """Each row's combination of values, and the number of those."""
    indices, size = keys[0].indices[rows], len(keys[0].values)
    for key in keys[1:]:
        indices, size = indices * len(key.values) + key.indices[rows], size * len(key.values)
    return indices, size


def _agreement(keys: Sequence[_Candidate], powers: Array, rows: slice, least_values: int) -> float:
    """In standard errors: how much the residuals of rows with the same values agree."""
    indices, size = _places(keys, rows)
    counts = np.bincount(indices, minlength=size)
    shared = np.flatnonzero(counts > 1)
    if np.count_nonzero(counts) < least_values or counts @ (counts - 1) < 50:
        return 0.0
    counts, best = counts[shared], 0.0
    for signal in powers:
        sums, squares, fourths = (np.bincount(indices, x, size)[shared] for x in signal)
        variance = 2 * ((squares**2 - fourths) / counts**2).sum()
        best = max(best, ((sums**2 - squares) / counts).sum() / math.sqrt(max(variance, 1e-9)))
    return best


def find_target_encodings(
    inputs: Array, candidates: Sequence[int], residuals: Array, signals: TargetColumns
) -> list[tuple[TargetEncoding, Array]]:
    """Those of the candidate inputs whose residuals call for one, with each row's own input."""
    most = _MOST_CELLS // signals.values.shape[1]
    keys = [_Candidate(x, *np.unique(inputs[:, x], return_inverse=True)) for x in candidates]
    keys = [key for key in keys if len(key.values) <= min(most, 0.9 * len(inputs))]
    rows = slice(None, None, -(-len(inputs) // _TESTED_ROWS))
    tested = residuals[rows].T.astype(np.float64)
    powers = np.stack([tested, tested**2, (tested**2) ** 2], axis=1)
    paired = [key for key in keys if len(key.values) < len(inputs) / 8][:_MOST_PAIRED]
    pairs = [
        x for x in itertools.combinations(paired, 2) if len(x[0].values) * len(x[1].values) <= most
    ]
    chosen: list[Sequence[_Candidate]] = []
    for sets, least_values, bar, count in (
        ([(key,) for key in keys], _LEAST_SINGLE, _SINGLE_BAR, _MOST_SINGLES),
        (pairs, _LEAST_PAIR, _PAIR_BAR, _MOST_PAIRS),
    ):
        scores = np.array([_agreement(x, powers, rows, least_values) for x in sets])
        chosen += [sets[x] for x in np.argsort(-scores, kind="stable")[:count] if scores[x] > bar]
    found = []
    for each in chosen:
        table, own = shrunk_means(*_places(each), signals)
        effect = TargetEncoding(
            [key.input for key in each], [key.edges for key in each], table[:-1]
        )
        found.append((effect, own))
    return found
