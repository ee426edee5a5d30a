"""Reads any table into columns, and reads each cell as a number, a time or a category."""

from __future__ import annotations

import contextlib
import datetime as dt
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils import check_array

from ... import _checks
from ..._data import Array

_TRUTHS = {"true": 1.0, "false": 0.0}
_MICROSECOND = np.timedelta64(1, "us")


@dataclass
class Numbers:
    """A column of a numeric or time type, in float64. NaN is missing, and times are in seconds."""

    values: Array
    is_time: bool = False
    whole: Array | None = None  # the integers as given, which float64 may have rounded


@dataclass
class Cells:
    """Any other column: its distinct values, with None for missing, and each row's place."""

    distinct: list[Any]
    places: Array
    is_categorical: bool = False


Raw = Numbers | Cells


def number_in(cell: Any) -> float | None:
    """The number that a cell holds or spells, if any."""
    if isinstance(cell, str):
        with contextlib.suppress(ValueError):
            return None if "_" in cell else float(cell)
        return _TRUTHS.get(cell.strip().lower())
    if isinstance(cell, dt.timedelta):
        return cell.total_seconds()
    if isinstance(cell, np.timedelta64):
        return float(cell / _MICROSECOND) / 1e6
    if isinstance(cell, dt.time):
        return cell.hour * 3600 + cell.minute * 60 + cell.second + cell.microsecond / 1e6
    return float(cell) if isinstance(cell, Real | Decimal | np.bool_) else None


def time_in(cell: Any) -> float | None:
    """The seconds since 1970 of a date or its ISO 8601 text. Without a zone, it counts as UTC."""
    if isinstance(cell, np.datetime64):
        cell = cell.astype("datetime64[us]").item()
    if isinstance(cell, str) and "-" in cell:
        with contextlib.suppress(ValueError):
            cell = dt.datetime.fromisoformat(cell.strip())
    if not isinstance(cell, dt.date):
        return None
    moment = cell if isinstance(cell, dt.datetime) else dt.datetime.combine(cell, dt.time())
    return (moment if moment.tzinfo else moment.replace(tzinfo=dt.UTC)).timestamp()


def meaning_of(text: str) -> object:
    """Equal for all the ways in which readers spell one value: 7, 7.0 and "007"."""
    with contextlib.suppress(ValueError):
        return text if "_" in text else int(text)
    number = number_in(text)
    return text if number is None or not math.isfinite(number) else number


def _is_missing(cell: Any) -> bool:
    # pandas' NA refuses to be compared.
    return cell is None or type(cell).__name__ == "NAType" or bool(np.any(cell != cell))


def cells_of(values: Sequence[Any], is_categorical: bool = False) -> Cells:
    places: dict[Any, int] = {}
    try:
        rows = np.fromiter(
            (places.setdefault(x, len(places)) for x in values), np.intp, len(values)
        )
    except TypeError as error:
        raise TypeError(f"Each cell must be a number, a text or a date: {error}.") from None
    return Cells([None if _is_missing(x) else x for x in places], rows, is_categorical)


def _from_array(values: Array) -> Raw:
    if values.dtype.kind in "mM":
        zero = np.zeros((), values.dtype)
        return Numbers((values - zero) / np.timedelta64(1, "s"), values.dtype.kind == "M")
    if values.dtype.kind in "biuf":
        return Numbers(
            values.astype(np.float64), whole=values if values.dtype.kind in "iu" else None
        )
    if values.dtype.kind == "c":
        raise ValueError("Complex data not supported.")
    return cells_of((values.astype(str) if values.dtype.kind == "S" else values).tolist())


def _from_series(series: Any, narwhals: Any) -> Raw:
    dtype = series.dtype
    if dtype == narwhals.Datetime and dtype.time_zone is not None:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    if dtype in (narwhals.Categorical, narwhals.Enum):
        return cells_of(series.to_list(), is_categorical=True)
    if dtype == narwhals.String:
        return cells_of(series.to_list())
    return _from_array(series.to_numpy())


def read_table(X: Any) -> tuple[list[str] | None, Sequence[Any], int]:
    """The column names, if they are text; the columns, for `read_column`; the number of rows."""
    if not isinstance(X, np.ndarray):
        if repeated := [x for x, n in Counter(getattr(X, "columns", ())).items() if n > 1]:
            raise ValueError(f"X has more than one column called {repeated[0]!r}.")
        narwhals = _checks.optional_module("narwhals", "tabular")
        frame = narwhals.from_native(X, eager_only=True, pass_through=True)
        if isinstance(frame, narwhals.DataFrame):
            if 0 in frame.shape:
                raise ValueError(f"X has shape {frame.shape}, but needs a row and a column.")
            columns = list(frame.iter_columns())
            named = any(isinstance(name, str) for name in frame.columns)
            return [str(name) for name in frame.columns] if named else None, columns, len(frame)
        if isinstance(X, list | tuple):
            X = np.array(X, dtype=object)
    if np.ma.isMaskedArray(X):
        X = np.array(X.tolist(), dtype=object)
    array = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
    return None, list(array.T), len(array)


def read_column(column: Any) -> Raw:
    if isinstance(column, np.ndarray):
        return _from_array(column)
    return _from_series(column, _checks.optional_module("narwhals", "tabular"))
