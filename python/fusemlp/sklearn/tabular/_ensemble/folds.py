"""Assigns the rows to the folds of a cross-validation."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..._types import Array
from .._reading.cells import as_cells, read_column

FOLDS = 5


def group_numbers(groups: Any, rows: int) -> Array:
    """Returns a number for each row's group, whose label may be of any kind."""
    if (shape := np.shape(groups)) not in ((rows,), (rows, 1)):
        raise ValueError(
            f"groups must have a label for each of the {rows} rows, not the shape {shape}."
        )
    cells = as_cells("groups", read_column("groups", np.asarray(groups, object).ravel()))
    if None in cells.distinct:
        raise ValueError(
            f"groups has a missing value: {cells.describe(cells.distinct.index(None))}."
        )
    return cells.indices


class Folds(NamedTuple):
    """The fold of each row. Split i holds out fold i modulo the `number` of folds."""

    of_row: Array  # -1 for a row that is never held out
    number: int
    least_length: float = 0.0  # for a fold in time, the least share of the epochs that a refit runs

    @classmethod
    def stratified(
        cls, strata: Array, groups: Array | None, rng: np.random.RandomState, most: int = FOLDS
    ) -> Folds:
        """Assigns rows to folds in turn, sorted by stratum, so that the folds are alike.

        With `groups`, whole groups are assigned, from the largest to the smallest.
        """
        if groups is None:
            places, order = np.arange(len(strata)), rng.permutation(len(strata))
            order = order[np.argsort(strata[order], kind="stable")]
        else:
            _, places, sizes = np.unique(groups, return_inverse=True, return_counts=True)
            order = np.lexsort(
                (rng.permutation(len(sizes)), np.bincount(places, strata) / sizes, -sizes)
            )
        number = min(most, len(order))
        return cls(np.argsort(order)[places] % number, number)

    @classmethod
    def last(cls, count: int, rows: int) -> Folds:
        """Returns a single fold, which holds the last `count` rows."""
        return cls(np.where(np.arange(rows) < rows - count, -1, 0), 1)

    @classmethod
    def latest(cls, is_latest: Array, least_length: float) -> Folds:
        return cls(np.where(is_latest, 0, -1), 1, least_length)

    @property
    def is_in_time(self) -> bool:
        """Whether one fold has the latest rows, which are then trained on too."""
        return self.least_length > 0

    def is_held(self, split: int) -> Array:
        """Returns a mask of the rows that this split holds out."""
        return self.of_row == split % self.number

    @property
    def held_rows(self) -> Array:
        """The rows that some split holds out."""
        return np.flatnonzero(self.of_row >= 0)
