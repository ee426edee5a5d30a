"""Finds the rows that are copies of others, as after a join, oversampling or a bootstrap.

A copy of a held-out row would give its target away. Rows also coincide by chance when the columns
have few values. New rows then do so too, so those are separate observations, and not copies.

`fusemlp._data.repeats` decides a similar question for `MLP.fit`, from hashes of numeric rows, and
only keeps copies on one side of the validation split. This module reads raw cells, allows copies to
differ in an ID column, and finds rows that are then merged.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..._types import Array
from .._reading.cells import Cells, RawColumn, Times, as_cells
from .._reading.deadlines import seconds_left
from .._reading.text import is_prose

# A column may be an ID if this share of its values are distinct.
_ID_SHARE = 0.95
# Inputs coincide by chance if independent columns would give a row this many equal rows.
_CHANCE_EQUALS = 0.3
# They also do if, for each row that repeats, this many inputs come with several targets.
_CHANCE_CONFLICTS = 0.15
# Rows that differ in a number or a date are copies only below this share of both those limits.
_STRICT_SHARE = 0.2
# A target's value is common if this share of the distinct rows have it.
_COMMON_SHARE = 0.02
# With this many rows for each distinct one, a label that is unique to a distinct row is taken for
# the key of a lookup table, and is no evidence of copying.
_LOOKUP_REPEATS = 5
# A class is oversampled if it repeats this many times as much as the class with the most rows.
_OVERSAMPLED = 1.5
# X_val was taken from X if the share of its rows with an equal in X exceeds X's own by this much.
_EXCESS_SHARED = 0.2


class _CodedColumn(NamedTuple):
    """A column in which equal cells have equal codes."""

    codes: Array  # -1 for a missing value
    is_label: bool  # whether the cells are short texts with letters
    may_be_id: bool  # whether the cells are neither fractions nor prose

    @classmethod
    def of(cls, parts: Sequence[RawColumn]) -> _CodedColumn:
        """Codes a column from its part in each table."""
        arrays = [x.values for x in parts if not isinstance(x, Cells)]
        if len(arrays) == len(parts):
            codes, values = pd.factorize(np.concatenate(arrays))
            is_time = isinstance(parts[0], Times)
            return cls(codes.astype(np.int32), False, is_time or (values == values.round()).all())
        cells = [as_cells("X", x) for x in parts]
        numbers, distinct = pd.factorize(
            np.fromiter((cell for x in cells for cell in x.distinct), object)
        )
        starts = np.cumsum([0, *(len(x.distinct) for x in cells)])
        codes = np.concatenate([numbers[starts[i] + x.indices] for i, x in enumerate(cells)])
        sample = distinct[:: len(distinct) // 100 + 1].tolist()
        if is_prose(sample) or any(isinstance(x, float) and x % 1 for x in sample):
            return cls(codes.astype(np.int32), False, False)
        is_label = all(isinstance(x, str) and any(map(str.isalpha, x)) for x in sample)
        return cls(codes.astype(np.int32), is_label, True)

    def at(self, rows: Array) -> _CodedColumn:
        return self._replace(codes=self.codes[rows])

    def is_id(self, groups: Array | None) -> bool:
        """Returns whether the column identifies single rows, or rows within one of the groups."""
        present = self.codes[self.codes >= 0]
        distinct = np.count_nonzero(np.bincount(present))
        if self.may_be_id and distinct >= max(_ID_SHARE * len(present), len(self.codes) / 2):
            return True
        if not self.is_label or groups is None:
            return False
        return bool(_row_codes([self.codes, groups]).max() < distinct)


def _row_codes(columns: Iterable[Array]) -> Array:
    """Numbers the distinct rows of these columns of codes, in the order of their first rows."""
    first, *others = columns
    numbers = pd.factorize(first)[0]
    for codes in others:
        numbers = pd.factorize(numbers * (int(codes.max()) + 2) + codes)[0]
    return numbers


def _first_rows(numbers: Array) -> Array:
    """Returns the first row that has each number."""
    return np.unique(numbers, return_index=True)[1]


def _occurrence(numbers: Array) -> Array:
    """Returns, for each row, how many earlier rows have its number."""
    return pd.Series(numbers).groupby(numbers).cumcount().to_numpy()


def _equal_rows(codes: Array) -> Array:
    """Returns, for each row, how many other rows have its code."""
    return np.bincount(codes + 1)[codes + 1] - 1


class _Repeats:
    """The distinct rows of a table with its target, and the evidence on why they repeat."""

    def __init__(self, coded: Sequence[_CodedColumn], targets: Array) -> None:
        inputs = _row_codes([np.zeros_like(targets), *(x.codes for x in coded)])
        self.of_row = _row_codes([inputs, targets])
        self._columns, self._first = coded, _first_rows(self.of_row)
        self.counts = np.bincount(self.of_row)
        self._inputs, self._targets = inputs[self._first], targets[self._first]
        self.has_conflict = _equal_rows(self._inputs) > 0  # The inputs also have another target.
        self._is_common = _equal_rows(self._targets) >= _COMMON_SHARE * len(self.counts)

    def _typical(self, values: Array) -> float:
        """Returns the median of a value of each distinct row, weighted by its number of repeats."""
        return float(np.median(np.repeat(values, self.counts - 1)))

    def chance_equals(self) -> float:
        """Returns how many distinct rows would share a row's inputs, given independent columns."""
        size = len(self.counts)
        is_lookup = len(self.of_row) >= _LOOKUP_REPEATS * size
        expected = np.full(size, size - 1.0)
        for column in self._columns:
            equals = _equal_rows(column.codes[self._first])
            expected *= np.where(
                is_lookup & column.is_label & (equals == 0), 1, equals / (size - 1)
            )
        return self._typical(expected)

    def conflicts(self) -> float:
        """Returns how many inputs have several targets, for each distinct row that repeats.

        Only targets that could have been equal by chance count: common ones, and repeated ones that
        are next to each other in rank.
        """
        places = self._inputs * (int(self._targets.max()) + 2) + self._targets
        is_near = np.isin(places + 1, places) | np.isin(places - 1, places)
        may_tie = self._is_common | (is_near & (_equal_rows(self._targets) > 0))
        return float(np.sum(self.has_conflict & may_tie) / 2 / np.sum(self.counts > 1))

    @property
    def has_few_distinct(self) -> bool:
        return len(self.counts) <= 2 * math.sqrt(len(self.of_row))

    def are_by_chance(self) -> bool:
        """Returns whether chance explains the repeats."""
        if self.conflicts() >= _CHANCE_CONFLICTS:
            return True
        if self.has_conflict.any():
            return self._typical(self._is_common) > 0 and self.chance_equals() >= _CHANCE_EQUALS
        # Noise would have shown in a few expected coincidences, so the inputs decide the target.
        return self.chance_equals() >= np.clip(4 / len(self.counts), 0.01, _CHANCE_EQUALS)

    def oversampled(self) -> Array:
        """Returns a mask of the distinct rows whose class repeats far more than the largest."""
        sizes = np.bincount(self._targets)
        repeats = np.bincount(self._targets, self.counts) / np.maximum(sizes, 1)
        usual = repeats[sizes.argmax()]
        return (repeats[self._targets] >= _OVERSAMPLED * usual) & (usual < 2)


def _number_observations(
    coded: Sequence[_CodedColumn], targets: Array, are_classes: bool, ids: list[_CodedColumn]
) -> Array:
    """Gives each row a number that only its copies share. `ids` are columns that are ignored."""
    repeats, separate = _Repeats(coded, targets), np.arange(len(targets))
    if len(repeats.counts) == len(targets) or repeats.has_few_distinct:
        return separate
    if not all(x.is_label for x in ids):
        # A number or a date may be a real input, so the other columns must leave no chance.
        chance = max(
            repeats.conflicts() / _CHANCE_CONFLICTS, repeats.chance_equals() / _CHANCE_EQUALS
        )
        return separate if chance > _STRICT_SHARE or repeats.are_by_chance() else repeats.of_row
    if not repeats.are_by_chance():
        return repeats.of_row
    # Chance does not make every count a multiple of one number, nor favour a rare class.
    size = np.gcd.reduce(repeats.counts) if repeats.has_conflict.any() else 1
    occurrence = _occurrence(repeats.of_row) // size
    if are_classes:
        occurrence[repeats.oversampled()[repeats.of_row]] = 0
    return _row_codes([repeats.of_row, occurrence])


def _join_validation(numbers: Array, equal: Array, x_rows: int) -> None:
    """Makes rows of X_val copies of equal rows of X, if far more have one than X's own rows do."""
    is_in_x = np.isin(equal[x_rows:], equal[:x_rows])
    if is_in_x.any() and is_in_x.mean() > np.mean(_equal_rows(equal[:x_rows]) > 0) + _EXCESS_SHARED:
        occurrence = np.concatenate([_occurrence(x) for x in np.split(equal, [x_rows])])
        pairs = _row_codes([equal, occurrence])
        partners = _first_rows(pairs)[pairs[x_rows:]]
        numbers[x_rows:] = numbers[partners]


def find_copies(
    columns: Iterable[Sequence[RawColumn]],
    y: Array,
    counted: Array,
    x_rows: int,
    groups: Array | None,
    deadline: float | None,
) -> Array:
    """Returns a number for each row, which it shares with its copies and with no other row.

    Each of `columns` has a part from X, which has `x_rows` rows, and may have one from X_val. `y`
    holds classes if it is not of floats. Rows that are not `counted` are copies of nothing, and so
    are all rows if the deadline comes first.
    """
    rows, separate = np.flatnonzero(counted), np.arange(len(y))
    ranks = [np.unique(x, return_inverse=True)[1] for x in y[rows].reshape(len(rows), -1).T]
    targets = ranks[0] if len(ranks) == 1 else _row_codes(ranks)
    groups = None if groups is None else groups[rows]
    coded: list[_CodedColumn] = []
    equal_so_far, unread = targets, iter(columns)
    while equal_so_far.max() + 1 < len(rows) and seconds_left(deadline) > 0:
        if (parts := next(unread, None)) is None:
            break
        coded.append(_CodedColumn.of(parts).at(rows))
        if not coded[-1].is_id(groups):
            equal_so_far = _row_codes([equal_so_far, coded[-1].codes])
    else:
        return separate
    are_classes = y.dtype.kind != "f"
    numbers = _number_observations(coded, targets, are_classes, [])
    if x_rows < len(y):
        equal = _row_codes([targets, *(x.codes for x in coded)])
        _join_validation(numbers, equal, int(rows.searchsorted(x_rows)))
        numbers = _row_codes([numbers])
    first = _first_rows(numbers)
    coded = [x.at(first) for x in coded]
    are_ids = [x.is_id(None if groups is None else groups[first]) for x in coded]
    if any(are_ids):
        ids = [x for x, is_id in zip(coded, are_ids, strict=True) if is_id]
        others = [x for x, is_id in zip(coded, are_ids, strict=True) if not is_id]
        numbers = _number_observations(others, targets[first], are_classes, ids)[numbers]
    separate[rows] = len(y) + numbers
    return _row_codes([separate])
