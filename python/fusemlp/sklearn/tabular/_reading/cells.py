"""Converts a column of any library to `Numbers`, `Times`, `Vectors` or `Cells`."""

from __future__ import annotations

import datetime as dt
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy.sparse import issparse

from ..._types import Array
from .zones import typed_name, zone_named

# These texts stand for a missing value.
MISSING_MARKERS = frozenset(
    ("", "?", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "na", "n/a", "n.a.", "#n/a", "<na>",
     "nan", "nat", "null", "\\n", "none", "missing", "unknown", "0000-00-00", "0000-00-00 00:00:00")
)  # fmt: skip
_LAST_DIGITS = frozenset("123456789")
_FEW_ROWS = 500
# The version of the rules by which cells are read. A model keeps the one that it was fitted with.
RULES = 2
# This matches marks that refer to a footnote, after a number or a date.
_FOOTNOTES = re.compile(r"(?:\s?(?:[*†‡§]|\[[\w .]{1,20}\]))+$")
_CONTAINERS = (list, tuple, set, frozenset, dict, np.ndarray, complex)


@dataclass
class Numbers:
    """A column with a numeric dtype, or of durations in seconds. NaN is missing."""

    values: Array  # float64
    given: Any  # the original column, since float64 may round its integers
    are_seconds: bool = False  # whether the column has a duration dtype


@dataclass
class Times:
    """A column with a time dtype, in seconds since 1970 (UTC if it has a zone). NaN is missing."""

    values: Array
    zone: str | None = None


@dataclass
class Cells:
    """Any other column, factorised so that each distinct cell is parsed only once."""

    distinct: list[Any]  # None stands for a missing value
    indices: Array  # each row's index into `distinct`
    is_declared: bool = False  # whether the column has a categorical dtype
    row_numbers: Array | None = None  # the rows' numbers in X, if these are only some of its rows

    @cached_property
    def counts(self) -> Array:
        return np.bincount(self.indices, minlength=len(self.distinct))

    @property
    def common_indices(self) -> list[int]:
        """The indices of the distinct cells, without the rarest, which together have few rows."""
        order = np.argsort(self.counts, kind="stable")
        is_common = self.counts[order].cumsum() > _most_odd_rows(len(self.indices))
        return np.sort(order[is_common]).tolist()

    def describe(self, index: int) -> str:
        """Returns a distinct cell and the first row that has it, as text for a message."""
        row = np.argmax(self.indices == index)
        number = row if self.row_numbers is None else self.row_numbers[row]
        return f"{repr(self.distinct[index])[:80]} at row {number}"


@dataclass
class Vectors:
    """A column whose cells are vectors of one length."""

    matrix: Any  # float64, and dense or CSR. A missing vector is a row of NaN.

    @cached_property
    def is_missing(self) -> Array:
        matrix = self.matrix
        return np.zeros(matrix.shape[0], bool) if issparse(matrix) else np.isnan(matrix).all(axis=1)

    @cached_property
    def values(self) -> Array:
        """A number for each row, which equal vectors share."""
        matrix, factors = self.matrix, np.random.RandomState(0).rand(self.matrix.shape[1])
        return matrix @ factors if issparse(matrix) else np.nansum(matrix * factors, axis=1)


RawColumn = Numbers | Times | Vectors | Cells


def folded(text: str) -> str:
    """Normalises the Unicode form, the spaces and the letter case of a text."""
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold()


def is_missing(cell: Any) -> bool:
    """Whether a cell is None, or a text such as "N/A" that stands for a missing value."""
    if not isinstance(cell, str):
        return cell is None
    # No marker ends in one of these digits, which spares most numbers, dates and IDs the folding.
    return len(cell) < 40 and cell[-1:] not in _LAST_DIGITS and folded(cell) in MISSING_MARKERS


def _most_odd_rows(rows: float) -> float:
    return max(0.03 * rows, min(5, 0.1 * rows))


def are_few(odd: float, rows: float) -> bool:
    """Whether so many odd rows are too few to say how a column of that many rows is written."""
    return bool(odd <= _most_odd_rows(rows))


def without_footnotes(text: str) -> str:
    return _FOOTNOTES.sub("", text) if text.endswith(("*", "†", "‡", "§", "]")) else text


def cells_of(title: str, values: Sequence[Any] | Array, is_declared: bool = False) -> Cells:
    """Factorises the values, and refuses cells such as lists. `title` names them in an error."""
    items = values.astype(object) if isinstance(values, np.ndarray) else np.fromiter(values, object)
    try:
        indices, uniques = pd.factorize(items)
        distinct = uniques.tolist()
    except TypeError:
        distinct = items.tolist()
        indices = None
    kinds = set(map(type, distinct))
    if indices is None or any(issubclass(kind, _CONTAINERS) for kind in kinds):
        rows = (i for i, x in enumerate(items) if isinstance(x, _CONTAINERS) or x.__hash__ is None)
        row = next(rows, 0)
        raise TypeError(
            f"{title} has a {type(items[row]).__name__} at row {row}, but a cell must be a number, "
            "a text or a date, or every cell a vector of numbers. Spread it over columns of its "
            "own, or leave the column out."
        )
    if any(issubclass(kind, bytes) for kind in kinds):
        distinct = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in distinct]
    if indices.min(initial=0) < 0:
        indices[indices < 0] = len(distinct)
        distinct.append(None)
    return Cells(distinct, indices, is_declared)


def _finite_vectors(title: str, matrix: Array) -> Vectors:
    if (is_infinite := np.isinf(matrix).any(axis=1)).any():
        raise ValueError(f"{title} has a vector with an infinity at row {is_infinite.argmax()}.")
    return Vectors(matrix)


def _from_objects(
    title: str, values: Sequence[Any] | Array, is_declared: bool = False
) -> RawColumn:
    """Reads vectors if the first cell that is not missing is a sequence of numbers."""
    first = next((x for x in values if not _is_absent(x)), None)
    if first is None and any(isinstance(x, list | tuple | np.ndarray) for x in values):
        values = [None] * len(values)
    if not isinstance(first, list | tuple | np.ndarray) or not _is_vector(first):
        return cells_of(title, values, is_declared)
    matrix = np.full((len(values), len(first)), np.nan)
    for row, cell in enumerate(values):
        if _is_absent(cell):
            continue
        try:
            matrix[row] = np.asarray(cell, np.float64).reshape(len(first))
        except (TypeError, ValueError):
            raise ValueError(
                f"{title} holds vectors of {len(first):,} numbers, but has {repr(cell)[:60]} at "
                f"row {row}."
            ) from None
    return _finite_vectors(title, matrix)


def _is_absent(cell: Any) -> bool:
    """Whether a cell among vectors is missing or empty."""
    if isinstance(cell, list | tuple | np.ndarray):
        return not (cell.size if isinstance(cell, np.ndarray) else cell)
    return pd.api.types.is_scalar(cell) and (pd.isna(cell) or is_missing(cell))


def _is_vector(cell: Any) -> bool:
    items = list(cell) if np.iterable(cell) else []
    return bool(items) and all(x is None or isinstance(x, Real) for x in items)


def as_cells(title: str, raw: RawColumn) -> Cells:
    if isinstance(raw, Vectors):
        raise TypeError(f"{title} has lists, where each cell must be a number, a text or a date.")
    if isinstance(raw, Cells):
        return raw
    if isinstance(raw, Numbers):
        return cells_of(title, raw.given.tolist())
    zone = None if raw.zone is None else zone_named(raw.zone)
    moments = pd.DatetimeIndex(np.round(raw.values * 1e6).astype("datetime64[us]"))
    indices, distinct = pd.factorize(moments, use_na_sentinel=False)
    times = distinct if zone is None else distinct.tz_localize(dt.UTC).tz_convert(zone)
    return Cells([None if x is pd.NaT else x for x in times], indices)


def seconds_of(values: Array) -> Array:
    """Returns the length of durations, or the time since 1970 of moments, with NaN for NaT."""
    return (values - np.zeros((), values.dtype)) / np.timedelta64(1, "s")


def _from_array(title: str, values: Array) -> RawColumn:
    if values.ndim == 2 and values.dtype.kind in "biuf":
        return _finite_vectors(title, values.astype(np.float64, copy=False))
    match values.dtype.kind:
        case "M":
            is_coarse = np.datetime_data(values.dtype)[0] in "YM"
            return Times(seconds_of(values.astype("datetime64[D]") if is_coarse else values))
        case "m":
            return Numbers(seconds_of(values), seconds_of(values), are_seconds=True)
        case "b" | "i" | "u" | "f":
            return Numbers(values.astype(np.float64, copy=False), values)
        case "c":
            raise ValueError(f"Complex data not supported, and {title} is complex.")
    return _from_objects(title, values)


def _from_pandas(title: str, column: Any, rules: int) -> RawColumn:
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        return _from_array(title, column.to_numpy())
    if dtype.kind in "biuf":
        return Numbers(column.to_numpy(np.float64, na_value=np.nan), column)
    if isinstance(dtype, pd.DatetimeTZDtype):
        zone = typed_name(str(dtype.tz)) if rules > 1 else str(dtype.tz)
        if zone_named(zone) is not None:
            return Times(seconds_of(column.to_numpy(f"datetime64[{dtype.unit}]")), zone)
    if rules > 1 and isinstance(getattr(dtype, "categories", None), pd.IntervalIndex):
        # With a missing value, pandas would turn the whole ends of these bins into floats.
        bins = np.append(dtype.categories.to_numpy(object), np.array(None))
        return cells_of(title, bins[column.cat.codes.to_numpy()], True)
    if isinstance(dtype, pd.StringDtype | pd.CategoricalDtype) and len(column) > _FEW_ROWS:
        # These dtypes find their distinct values without making an object for each row.
        indices, distinct = column.factorize(use_na_sentinel=False)
        cells = cells_of(title, distinct.to_numpy(object), isinstance(dtype, pd.CategoricalDtype))
        return Cells(cells.distinct, cells.indices[indices], cells.is_declared)
    if isinstance(dtype, pd.ArrowDtype):
        return _from_narwhals(title, nw.from_native(column, series_only=True), rules)
    return cells_of(title, column.to_numpy(object), isinstance(dtype, pd.CategoricalDtype))


def _pandas_objects(array: Any) -> Array:
    """Returns the Periods or Intervals that an Arrow array stores as numbers. A null is None."""
    if hasattr(array, "dictionary"):
        return np.append(_pandas_objects(array.dictionary), np.array(None))[
            array.indices.fill_null(-1)
        ]
    cells = np.full(len(array), None)
    cells[np.asarray(array.is_valid())] = array.drop_null().to_pandas().to_numpy(object)
    return cells


def _from_narwhals(title: str, column: Any, rules: int) -> RawColumn:
    dtype = column.dtype
    if rules > 1 and dtype in (nw.Unknown, nw.Categorical):
        native = column.to_native()
        name = str(native.dtype if hasattr(native, "dtype") else native.type)
        if "pandas.period" in name or "pandas.interval" in name:
            is_declared = dtype == nw.Categorical or "pandas.interval" in name
            return cells_of(title, _pandas_objects(column.to_arrow()), is_declared)
    if dtype == nw.Datetime:
        # Dropping the zone would need a table of zones, which Arrow may lack on Windows.
        unit, zone = "ns" if dtype.time_unit == "ns" else "us", dtype.time_zone
        ticks = column.cast(nw.Datetime(unit, zone)).dt.timestamp(unit)  # type: ignore[arg-type]
        moments = ticks.fill_null(np.iinfo(np.int64).min).to_numpy().view(f"datetime64[{unit}]")
        if rules == 1:
            return Times(seconds_of(moments.astype("datetime64[us]")), zone)
        return Times(seconds_of(moments), zone and typed_name(zone))
    if (dtype.is_integer() or dtype.is_float()) and not column.null_count():
        return _from_array(title, column.to_numpy())
    if dtype in (nw.List, nw.Array) and not column.null_count():
        return _from_array(title, column.to_numpy())
    if dtype.is_float():
        return _from_array(title, np.asarray(column.fill_null(np.nan).to_numpy()))
    return _from_objects(title, column.to_list(), dtype in (nw.Categorical, nw.Enum))


def is_numeric(column: Any) -> bool:
    """Whether a column's type holds numbers or times, which need no parsing."""
    if isinstance(column, np.ndarray | pd.Series) or issparse(column):
        return column.dtype.kind in "biufmM"
    return not isinstance(column, list) and (
        column.dtype.is_numeric() or column.dtype == nw.Datetime
    )


def read_column(title: str, column: Any, rules: int = RULES) -> RawColumn:
    """Converts a list, an array or a Series. `title` names the column in an error."""
    if isinstance(column, np.ndarray):
        return _from_array(title, column)
    if isinstance(column, pd.Series):
        return _from_pandas(title, column, rules)
    if isinstance(column, list):
        return _from_objects(title, column)
    if issparse(column):
        return Vectors(column)
    return _from_narwhals(title, column, rules)
