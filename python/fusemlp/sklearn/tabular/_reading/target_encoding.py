"""Target encoding of inputs whose values repeat, alone or in pairs.

A number may really be an ID, or a setting that a whole batch of rows shares. The target is then no
smooth function of it, and the mean target of each value says more.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from .... import _checks
from ..._types import Array
from .features import check_list, check_table
from .target_columns import TargetColumns, target_encode

# A value matches within this distance, so that it survives being rounded to float32.
_TOLERANCE = 1e-4
_MOST_CELLS = 2**15
_MOST_SINGLES, _MOST_PAIRS, _MOST_PAIRED = 8, 4, 16
# With fewer distinct values than these, a network learns their means well enough by itself.
_LEAST_SINGLE, _LEAST_PAIR = 12, 30
# The residuals of rows with the same value must agree by this many standard errors.
_SINGLE_THRESHOLD, _PAIR_THRESHOLD = 3, 4
_TESTED_ROWS = 20_000


@dataclass
class TargetEncoding:
    """A lookup table from the values of one or two inputs to their mean targets."""

    name_in_files = "Effect"
    keys: list[int]  # the positions of the one or two network inputs that are looked up
    edges: list[Array]  # a key's value i lies between its edges 2i and 2i + 1
    table: Array  # the mean targets, with a row for each combination of the keys' values

    def __post_init__(self) -> None:
        check_list("edges", self.edges, np.ndarray)
        self.keys = [_checks.whole("A key", key, least=0) for key in self.keys]
        are_even = all(
            x.dtype == np.float64 and x.ndim == 1 and len(x) % 2 == 0 for x in self.edges
        )
        if not (are_even and 0 < len(self.keys) == len(self.edges)):
            raise ValueError("a target encoding needs two edges for each value of each key")
        check_table("An effect", self.table, math.prod(len(x) // 2 for x in self.edges))


class _Candidate(NamedTuple):
    """An input that may become a key of a target encoding."""

    input: int
    values: Array  # the input's distinct values, in ascending order
    indices: Array  # each row's index into `values`

    @property
    def edges(self) -> Array:
        values = self.values.astype(np.float64)
        tolerance = min(_TOLERANCE, np.diff(values).min(initial=1) / 4)
        return (values[:, None] + [-tolerance, tolerance]).ravel()


def _combined_indices(keys: Sequence[_Candidate], rows: slice = slice(None)) -> tuple[Array, int]:
    """Returns the index of each row's combination of values, and the number of combinations."""
    indices, size = keys[0].indices[rows], len(keys[0].values)
    for key in keys[1:]:
        indices, size = indices * len(key.values) + key.indices[rows], size * len(key.values)
    return indices, size


def _agreement(keys: Sequence[_Candidate], powers: Array, rows: slice, least_values: int) -> float:
    """Returns by how many standard errors the residuals of rows with equal values are correlated.

    `powers` has the first, second and fourth powers of each column of residuals.
    """
    indices, size = _combined_indices(keys, rows)
    counts = np.bincount(indices, minlength=size)
    shared = np.flatnonzero(counts > 1)
    if np.count_nonzero(counts) < least_values or counts @ (counts - 1) < 50:
        return 0.0
    counts, best = counts[shared], 0.0
    for target in powers:
        sums, squares, fourths = (np.bincount(indices, x, size)[shared] for x in target)
        variance = 2 * ((squares**2 - fourths) / counts**2).sum()
        best = max(best, ((sums**2 - squares) / counts).sum() / math.sqrt(max(variance, 1e-9)))
    return best


def find_target_encodings(
    inputs: Array, candidates: Sequence[int], residuals: Array, targets: TargetColumns
) -> list[tuple[TargetEncoding, Array]]:
    """Fits target encodings to the candidate inputs whose values explain the residuals.

    Each comes with its values for the training rows, which do not depend on a row's own target.
    """
    most = _MOST_CELLS // targets.values.shape[1]
    keys = [_Candidate(x, *np.unique(inputs[:, x], return_inverse=True)) for x in candidates]
    keys = [key for key in keys if len(key.values) <= min(most, 0.9 * len(inputs))]
    rows = slice(None, None, math.ceil(len(inputs) / _TESTED_ROWS))
    tested = residuals[rows].T.astype(np.float64)
    powers = np.stack([tested, tested**2, (tested**2) ** 2], axis=1)
    paired = [key for key in keys if len(key.values) < len(inputs) / 8][:_MOST_PAIRED]
    pairs = [(a, b) for a, b in combinations(paired, 2) if len(a.values) * len(b.values) <= most]
    chosen: list[Sequence[_Candidate]] = []
    for sets, least_values, threshold, count in (
        ([(key,) for key in keys], _LEAST_SINGLE, _SINGLE_THRESHOLD, _MOST_SINGLES),
        (pairs, _LEAST_PAIR, _PAIR_THRESHOLD, _MOST_PAIRS),
    ):
        scores = np.array([_agreement(x, powers, rows, least_values) for x in sets])
        chosen += [
            sets[x] for x in np.argsort(-scores, kind="stable")[:count] if scores[x] > threshold
        ]
    found = []
    for each in chosen:
        table, per_row = target_encode(*_combined_indices(each), targets)
        edges = [key.edges for key in each]
        found.append((TargetEncoding([key.input for key in each], edges, table[:-1]), per_row))
    return found
