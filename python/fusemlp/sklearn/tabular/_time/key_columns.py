"""Reads the columns of a table that may be the keys of its series."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..._types import Array
from .._reading.cells import Cells, Numbers, read_column
from .._reading.table import Table
from .panels import SHORT_FILL, combined, identifying_keys, is_full

# A column can be a key if each of its values has this many rows on average, or most times.
_LEAST_ROWS = 4
# Rows that were loaded twice do not hide a full panel's keys, if they are under this share of all.
_MOST_REPEATS = 0.3


class KeyColumn(NamedTuple):
    codes: Array
    numbers: Array | None  # what each code stands for, if the column could be one of quantities


def _numbers_of(raw: Cells | Numbers, distinct: Array) -> Array | None:
    """Returns the numbers of the `distinct` values or indices of cells, if most are numbers."""
    if isinstance(raw, Cells):
        distinct = pd.to_numeric([str(raw.distinct[x]) for x in distinct], errors="coerce")
    return distinct if np.isnan(distinct).mean() < 0.5 else None


def _possible_keys(
    table: Table, time: int, kinds: Mapping[int, str], order: Array
) -> tuple[dict[int, KeyColumn], dict[int, KeyColumn], Array]:
    """Returns the columns whose values repeat, with those of text first.

    The second dict has the columns with fractions, which are more likely to be measurements.
    Last comes a mask of the rows that repeat an earlier one. `order` numbers the rows' times.
    """
    found, least, rows = [], min(_LEAST_ROWS, SHORT_FILL * (order.max() + 1)), order
    for index in range(table.width):
        if index != time and kinds.get(index, "category") == "category":
            raw = read_column(table.title(index), table.column(index))
            if isinstance(raw, Cells | Numbers):
                values = raw.indices if isinstance(raw, Cells) else raw.values
                codes, distinct = pd.factorize(values, use_na_sentinel=False)
                if rows.max() + 1 < table.rows:  # Otherwise all rows already differ.
                    rows = combined([rows, codes], table.rows)
                if 1 < len(distinct) <= table.rows / least:
                    is_measured = (
                        distinct.dtype.kind == "f" and (np.floor(distinct) < distinct).any()
                    )
                    key = KeyColumn(codes, None if index in kinds else _numbers_of(raw, distinct))
                    found.append((isinstance(raw, Numbers), bool(is_measured), index, key))
    found.sort(key=lambda x: x[:3])
    columns, measured = ({x[2]: x[3] for x in found if x[1] == kind} for kind in (False, True))
    return columns, measured, pd.Index(rows).duplicated()


def find_keys(
    table: Table, time: int, kinds: Mapping[int, str], order: Array
) -> tuple[dict[int, KeyColumn], list[int]]:
    """Returns the columns that may be keys, and those that identify the rows."""
    columns, measured, is_repeat = _possible_keys(table, time, kinds, order)
    possible, kept = columns | measured, ~is_repeat

    def among(rows: Array | slice) -> list[int]:
        # A price may tell the series apart so far, but would make a new one when it changes.
        for tried in (columns, possible)[: 1 + bool(measured)]:
            if keys := identifying_keys({x: tried[x].codes[rows] for x in tried}, order[rows]):
                break
        return keys

    if 0 < is_repeat.mean() < _MOST_REPEATS:
        keys = among(kept)
        if keys and is_full((possible[x].codes[kept] for x in keys), order[kept]):
            return possible, keys
    return possible, among(slice(None))
