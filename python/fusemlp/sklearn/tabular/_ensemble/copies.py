"""Finds the rows that are copies of others, as after a join, oversampling or a bootstrap.

A copy of a held-out row would give its target away. Rows also coincide by chance when the columns
have few values. New rows then do so too, so those are separate observations, and not copies.

Replicates are separate measurements at equal inputs that new rows are unlikely to have. They are
all used, but share a fold.

`fusemlp._data.repeats` decides a similar question for `MLP.fit`, from hashes of numeric rows, and
only keeps copies on one side of the validation split. This module reads raw cells, allows copies to
differ in an ID column, and finds rows that are then merged.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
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
# A target's value, or a set of inputs, is common if this share of the rows have it.
_COMMON_SHARE = 0.02
# With this many rows for each distinct one, a label that is unique to a distinct row is taken for
# the key of a lookup table, and is no evidence of copying.
_LOOKUP_REPEATS = 5
# A class is oversampled if it repeats this many times as much as the class with the most rows.
_OVERSAMPLED = 1.5
# X_val was taken from X if the share of its rows with an equal in X exceeds X's own by this much.
_EXCESS_SHARED = 0.2
# New rows are likely to equal old ones if those fill this share of the possible combinations.
_FILLED_SHARE = 0.2
# Numbers are measurements if they have more levels than this, and fill less than this share of
# the evenly spaced values in their range.
_FEW_LEVELS, _GRID_SHARE = 9, 0.25
# Two columns of whole numbers with more levels than this each are quantities, and not codes.
_MOST_CODES = 20
# A designed experiment may fill few combinations. It has at most this many runs and levels.
_DESIGN_RUNS, _DESIGN_LEVELS = 54, 5
# Replicates share folds if at least this share of the rows have one.
_REPLICATED_SHARE = 0.05
# Inputs repeat by nature if they have this many times the median number of rows, and are common.
_COMMON_INPUTS = 10
# A key with more rows than this is a category, such as a shop, and does not name a specimen.
_MOST_REPLICATES = 20


def _are_measurements(distinct: Array) -> bool:
    """Returns whether these numbers or times are too many and too uneven to be set levels."""
    values = distinct.astype(float)
    values = np.unique(values[np.isfinite(values)]) / 2  # Halving keeps the range finite.
    if len(values) <= _FEW_LEVELS:
        return False
    return bool(np.diff(values).min() < _GRID_SHARE * ((values[-1] - values[0]) / len(values)))


class _CodedColumn(NamedTuple):
    """A column in which equal cells have equal codes."""

    codes: Array  # -1 for a missing value
    is_label: bool  # whether the cells are short texts with letters
    may_be_id: bool  # whether the cells are neither fractions nor prose
    is_measured: bool  # whether the cells are numbers or times with many, unevenly spaced values

    @classmethod
    def of(cls, parts: Sequence[RawColumn]) -> _CodedColumn:
        """Codes a column from its part in each table."""
        arrays = [x.values for x in parts if not isinstance(x, Cells)]
        if len(arrays) == len(parts):
            codes, values = pd.factorize(np.concatenate(arrays))
            is_time = isinstance(parts[0], Times)
            may_be_id = is_time or (values == values.round()).all()
            return cls(codes.astype(np.int32), False, may_be_id, _are_measurements(values))
        cells = [as_cells("X", x) for x in parts]
        numbers, distinct = pd.factorize(
            np.fromiter((cell for x in cells for cell in x.distinct), object)
        )
        starts = np.cumsum([0, *(len(x.distinct) for x in cells)])
        codes = np.concatenate([numbers[starts[i] + x.indices] for i, x in enumerate(cells)])
        sample = distinct[:: len(distinct) // 100 + 1].tolist()
        texts = [str(x) for x in distinct[:1000]]
        is_measured = _are_measurements(pd.to_numeric(texts, errors="coerce"))
        if is_prose(sample) or any(isinstance(x, float) and x % 1 for x in sample):
            return cls(codes.astype(np.int32), False, False, is_measured)
        is_label = all(isinstance(x, str) and any(map(str.isalpha, x)) for x in sample)
        return cls(codes.astype(np.int32), is_label, True, is_measured)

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


def _levels(*columns: Array) -> int:
    """Returns how many distinct rows these columns of codes have."""
    return int(_row_codes(columns).max()) + 1


def _fill_combinations(columns: Sequence[Array], rows: int) -> bool:
    """Returns whether distinct rows fill much of what their columns' levels could combine to.

    The columns come in descending order of levels. One that follows from another adds no
    combinations, and indicators that exclude each other count as one column.
    """
    factors: list[Array] = []
    one_hots: list[Array] = []  # Each numbers the rows by their indicator, or has 0 for none.
    for codes in columns:
        if _levels(codes) == 2:
            is_set = codes != codes[0]
            is_set = ~is_set if 2 * is_set.sum() > rows else is_set
            if (known := next((x for x in one_hots if not x[is_set].any()), None)) is not None:
                known[is_set] = known.max() + 1
                continue
        if any(_levels(x, codes) == _levels(x) <= rows / 2 for x in factors):
            continue
        if _levels(codes) == 2:
            one_hots.append(codes := is_set.astype(int))
        factors.append(codes)
        if _FILLED_SHARE * math.prod(map(_levels, factors)) > rows:
            return False
    return True


def _inputs_recur(coded: Sequence[_CodedColumn], inputs: Array, is_noisy: bool) -> bool:
    """Returns whether new rows are likely to equal old ones. `inputs` numbers the distinct ones."""
    first = _first_rows(inputs)
    columns = [x.at(first) for x in coded if np.ptp(x.codes[first])]
    columns.sort(key=lambda x: -_levels(x.codes))
    codes, rows = [x.codes for x in columns], len(first)
    if not columns:
        return True
    most_runs = _DESIGN_RUNS if is_noisy else _DESIGN_LEVELS
    if _levels(codes[0]) <= _DESIGN_LEVELS and rows <= most_runs:
        return True
    if any(x.is_measured and _levels(x.codes) > rows / 2 for x in columns):
        # A single column of whole numbers may hold codes, such as those of products.
        return len(columns) == 1 and bool(columns[0].may_be_id)
    if all(x.may_be_id for x in columns):
        are_nested = all(_levels(a, b) == _levels(a) for a, b in pairwise(codes))
        has_codes = any(x.is_label or _levels(x.codes) <= _MOST_CODES for x in columns)
        if are_nested or (len(columns) == 2 and has_codes):
            return True
    return _fill_combinations(codes, rows)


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

    def are_by_nature(self) -> bool:
        """Returns whether there are few distinct rows, and new rows are likely to be among them."""
        if len(self.counts) > 2 * math.sqrt(len(self.of_row)):
            return False
        is_noisy = bool(self.has_conflict.any())
        return _inputs_recur(self._columns, self._inputs[self.of_row], is_noisy)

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
    if len(repeats.counts) == len(targets) or repeats.are_by_nature():
        return separate
    if not all(x.is_label for x in ids):
        # A number or a date may be a real input, so the others must rule out a coincidence.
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


def _val_is_from_x(equal: Array, x_rows: int) -> bool:
    """Returns whether X_val's rows have an equal in X far more often than X's own rows do."""
    is_in_x = np.isin(equal[x_rows:], equal[:x_rows])
    usual = np.mean(_equal_rows(equal[:x_rows]) > 0)
    return bool(is_in_x.any() and is_in_x.mean() > usual + _EXCESS_SHARED)


def _join_validation(numbers: Array, equal: Array, x_rows: int) -> None:
    """Makes rows of X_val copies of equal rows of X, if X_val was taken from X."""
    if _val_is_from_x(equal, x_rows):
        occurrence = np.concatenate([_occurrence(x) for x in np.split(equal, [x_rows])])
        pairs = _row_codes([equal, occurrence])
        partners = _first_rows(pairs)[pairs[x_rows:]]
        numbers[x_rows:] = numbers[partners]


def _number_replicates(
    coded: Sequence[_CodedColumn], rows: int, ids: list[_CodedColumn]
) -> Array | None:
    """Gives each row a number that only its replicates share, or returns None if few have any.

    The rows include no copies. `ids` are columns that are ignored.
    """
    repeats = _Repeats(coded, np.zeros(rows, int))
    inputs, counts = repeats.of_row, repeats.counts
    usual = np.median(counts)
    is_replicated = (counts > 1) & (counts < max(_COMMON_INPUTS * usual, _COMMON_SHARE * rows))
    if is_replicated[inputs].mean() < _REPLICATED_SHARE:
        return None
    # Related categories often coincide, but then leave many rows without an equal.
    if usual == 1 and not any(x.is_measured for x in coded):
        return None
    has_key = any(x.is_label and _levels(x.codes) == len(counts) for x in coded)
    if usual > _MOST_REPLICATES and (has_key or not all(x.is_label for x in ids)):
        return None
    if _inputs_recur(coded, inputs, is_noisy=True) or repeats.chance_equals() >= _CHANCE_EQUALS:
        return None
    return np.where(is_replicated[inputs], inputs, len(counts) + np.arange(rows))


def _number_joined_rows(
    coded: Sequence[_CodedColumn], targets: Array, ids: list[_CodedColumn]
) -> Array | None:
    """Numbers rows as replicates if they differ only in codes, such as an order's line numbers.

    That needs several measured columns, which decide the target wherever they repeat.
    """
    measured = [x for x in coded if x.is_measured]
    if len(measured) < 2:
        return None
    repeats = _Repeats(measured, targets)
    if repeats.has_conflict.sum() > _STRICT_SHARE * _CHANCE_CONFLICTS * np.sum(repeats.counts > 1):
        return None
    return _number_replicates(measured, len(targets), ids)


def find_repeats(
    columns: Iterable[Sequence[RawColumn]],
    y: Array,
    counted: Array,
    x_rows: int,
    groups: Array | None,
    deadline: float | None,
) -> tuple[Array, Array | None]:
    """Returns a number for each row that only its copies share, and one that replicates share too.

    The second array is None if there are too few replicates to matter.

    Each of `columns` has a part from X, which has `x_rows` rows, and may have one from X_val. `y`
    holds classes if it is not of floats. Rows that are not `counted` are copies of nothing, and so
    are all rows if the deadline comes first.
    """
    rows, separate = np.flatnonzero(counted), np.arange(len(y))
    ranks = [np.unique(x, return_inverse=True)[1] for x in y[rows].reshape(len(rows), -1).T]
    targets = ranks[0] if len(ranks) == 1 else _row_codes(ranks)
    groups = None if groups is None else groups[rows]
    coded: list[_CodedColumn] = []
    # Reading stops once the inputs so far differ, and nearly all measurements and targets do.
    inputs, measures, unread = np.zeros_like(targets), targets, iter(columns)
    while seconds_left(deadline) > 0 and (
        inputs.max() + 1 < len(rows) or np.mean(_equal_rows(measures) > 0) >= _REPLICATED_SHARE
    ):
        if (parts := next(unread, None)) is None:
            break
        coded.append(_CodedColumn.of(parts).at(rows))
        if not coded[-1].is_id(groups):
            inputs = _row_codes([inputs, coded[-1].codes])
            if coded[-1].is_measured:
                measures = _row_codes([measures, coded[-1].codes])
    else:
        return separate, None
    are_classes, counted_x_rows = y.dtype.kind != "f", int(rows.searchsorted(x_rows))
    numbers = _number_observations(coded, targets, are_classes, [])
    if x_rows < len(y):
        equal = _row_codes([targets, *(x.codes for x in coded)])
        _join_validation(numbers, equal, counted_x_rows)
        numbers = _row_codes([numbers])
    first = _first_rows(numbers)
    coded = [x.at(first) for x in coded]
    are_ids = [x.is_id(None if groups is None else groups[first]) for x in coded]
    ids = [x for x, is_id in zip(coded, are_ids, strict=True) if is_id]
    coded = [x for x, is_id in zip(coded, are_ids, strict=True) if not is_id]
    if ids:
        merged = _number_observations(coded, targets[first], are_classes, ids)
        numbers, kept = merged[numbers], _first_rows(merged)
        coded, first = [x.at(kept) for x in coded], first[kept]
    if (replicates := _number_replicates(coded, len(first), ids)) is None:
        replicates = _number_joined_rows(coded, targets[first], ids)
    if replicates is None and coded and x_rows < len(y):
        # Replicates that are too few to matter in the whole table may still fill X_val.
        inputs = _row_codes(x.codes for x in coded)
        is_from_x = _val_is_from_x(inputs, int(first.searchsorted(counted_x_rows)))
        if is_from_x and not _inputs_recur(coded, inputs, is_noisy=True):
            replicates = inputs

    def of_all_rows(of_counted: Array) -> Array:
        separate[rows] = len(y) + of_counted
        return _row_codes([separate])

    return of_all_rows(numbers), None if replicates is None else of_all_rows(replicates[numbers])
