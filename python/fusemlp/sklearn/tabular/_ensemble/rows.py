"""Merges each set of copied rows into one row, which has the weight of them all."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..._types import Array
from .._encoder import declared_kinds
from .._reading.cells import RawColumn, read_column
from .._reading.table import Table

# A merged row counts at most this many times its class's median, or it could dominate a fold.
_MOST_COPIES = 8


def stacked_columns(
    table: Table, validation: Table | None, column_types: Any
) -> Iterator[list[RawColumn]]:
    """Yields each column that is not ignored, as its parts in X and in X_val.

    A column that X_val lacks is skipped. The encoder refuses X_val later if it needs that column.
    """
    kinds = declared_kinds(table, column_types)
    places = _places_in(validation, table)
    for index in range(table.width):
        if index in places and kinds.get(index) != "ignore":
            title = table.title(index)
            parts = [read_column(title, table.column(index))]
            if validation is not None:
                parts.append(read_column(f"In X_val: {title}", validation.column(places[index])))
            yield parts


def _places_in(other: Table | None, table: Table) -> dict[int, int]:
    """Maps the index of each column of `table` to its index in `other`, if it is there."""
    if other is not None and other.labels is not None and table.labels is not None:
        places = {label: place for place, label in enumerate(other.labels)}
        if found := {i: places[x] for i, x in enumerate(table.labels) if x in places}:
            return found
    return {x: x for x in range(table.width) if other is None or other.width == table.width}


def rows_of(table: Table, rows: Array) -> Table:
    """Returns the table with only those rows."""

    def column(index: int) -> Any:
        whole = table.column(index)
        if isinstance(whole, list):
            return [whole[row] for row in rows.tolist()]
        return whole.iloc[rows] if isinstance(whole, pd.Series) else whole[rows]

    return table._replace(column=column, rows=len(rows), first_row=None, row_numbers=rows)


def _can_hold_out(copies: Array, sets: Array, is_val: Array, is_trainable: Array) -> bool:
    """Returns whether X_val can be held out. Copies and replicates share a number in `sets`.

    It cannot if that would cost X most of its rows. Nor can it if it is mostly replicates of X's
    rows, as after a random split, since each would take its whole set out of training.
    """
    if not is_val.any():
        return False
    is_lost = np.isin(np.unique(sets[is_trainable]), sets[is_val])
    is_in_x, is_copy = (np.isin(x[is_val], x[is_trainable]) for x in (sets, copies))
    return bool(is_lost.mean() <= 0.5 and np.mean(is_in_x & ~is_copy) <= 0.5)


class MergedRows(NamedTuple):
    """The rows that remain of the given rows, which are those of X and then those of X_val."""

    used: Array  # the given row that stands for each set of copies, in ascending order
    place_of: Array  # maps each given row to the place in `used` of the row that stands for it
    counts: Array  # how many times each used row counts
    weights: Array | None  # each used row's weight, which includes its count
    holds_out_val: bool  # whether X_val is held out, rather than folds of X

    @classmethod
    def of(
        cls,
        copies: Array,
        replicates: Array | None,
        x_rows: int,
        weights: Array | None,
        classes: Array | None,
        is_val_constant: bool = False,
    ) -> MergedRows:
        """Merges the rows that have the same number in `copies`. The first `x_rows` are from X.

        Copies and replicates that are in both tables count in only one. That is X_val if it is held
        out. Otherwise it is X, and the rest of X_val gets no weight. An X_val whose targets are
        all the same is not held out, since it would choose the model that is nearest that constant.
        """
        given = np.arange(len(copies))
        is_val = given >= x_rows
        own = np.ones(len(given)) if weights is None else weights
        sets = copies if replicates is None else replicates
        is_trainable = ~is_val & (own > 0)
        are_distinct = sets.max() + 1 == len(sets)
        if (are_distinct and not is_val_constant) or np.ptp(sets[is_trainable]) == 0:
            return cls(given, given, np.ones(len(given)), weights, bool(is_val.any()))
        holds_out_val = not is_val_constant and _can_hold_out(copies, sets, is_val, is_trainable)
        is_preferred = is_val == holds_out_val
        is_counted = is_preferred | ~np.isin(sets, sets[is_preferred])
        # A row that does not count is represented by a copy that does, or else by a replicate.
        of_set = np.zeros_like(copies)
        of_set[sets[is_counted]] = copies[is_counted]
        copies = np.where(np.isin(copies, copies[is_counted]), copies, of_set[sets])
        copies = np.unique(copies, return_inverse=True)[1]
        first = given[is_counted][np.unique(copies[is_counted], return_index=True)[1]]
        used = np.sort(first)
        place_of = used.searchsorted(first)[copies]
        counts = np.bincount(place_of, is_counted)
        means = np.bincount(place_of, own * is_counted) / counts
        if not holds_out_val:
            means[used >= x_rows] = 0
        strata = [is_val[used]] if classes is None else [is_val[used], classes[used]]
        usual = pd.Series(counts).groupby(strata).transform("median").to_numpy()
        counts = np.minimum(counts, _MOST_COPIES * usual)
        totals = means * counts
        is_even = weights is None and totals.min() == totals.max()
        return cls(used, place_of, counts, None if is_even else totals, holds_out_val)
