"""Presents any container as labelled columns, and matches their labels with those of training."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from operator import methodcaller
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import scipy.sparse
from narwhals.stable.v2.dependencies import get_pyarrow
from sklearn.utils import check_array

from ...._data import ColumnLabels
from ..._types import Array, Label

_SPLIT_KEYS = {"columns", "data", "index", "index_names", "column_names"}
# The orientation of a dict of dicts is judged by this many of its rows and columns.
_SAMPLE = 50


def column_title(labels: list[Label] | None, index: int) -> str:
    """Returns the words that name a column in a message."""
    return f"X's column {index if labels is None else labels[index]!r}"


class Table(NamedTuple):
    """A view of X by columns, whatever its container."""

    labels: list[Label] | None
    column: Callable[[int], Any]  # returns a column in a form that `read_column` takes
    width: int
    rows: int
    first_row: Callable[[], list[Any]] | None = None  # returns the first row's cells
    row_numbers: Any = None  # the rows' numbers in X, if these are only some of its rows
    sparse_width: int | None = None  # the columns of the wide sparse matrix that it stands for
    row_labels: Any = None  # X's index, or the keys of its rows, if it has either

    def title(self, index: int) -> str:
        return column_title(self.labels, index)

    def indices_of(self, setting: str, labels: Sequence[Any]) -> list[int]:
        """Returns the index of each column that a setting names, and refuses any other label."""
        indices = {label: index for index, label in enumerate(self.labels or range(self.width))}
        keys = ColumnLabels(labels)
        for key, label in zip(keys, labels, strict=True):
            if key not in indices:
                raise ValueError(f"{setting} names {label!r}, which is not a column of X.")
        return [indices[key] for key in keys]


def _labelled(
    labels: Sequence[Any],
    column: Callable[[int], Any],
    rows: int,
    first_row: Callable[[], list[Any]] | None = None,
    row_labels: Any = None,
) -> Table:
    labels = list(ColumnLabels(labels).positions())  # This refuses a repeated label.
    if not labels:
        raise ValueError(f"X has shape {(rows, len(labels))}, but needs a row and a column.")
    return Table(labels, column, len(labels), rows, first_row, row_labels=row_labels)


def _from_rows(rows: Sequence[Mapping[Any, Any]]) -> Table:
    if not all(isinstance(row, Mapping) for row in rows):
        raise TypeError("X mixes dicts with other rows. Give every row as a dict.")
    keys = list(dict.fromkeys(key for row in rows for key in row))
    return _labelled(
        keys,
        lambda index: [row.get(keys[index]) for row in rows],
        len(rows),
        lambda: [*rows[0].values()],
    )


def _is_split(X: Mapping[Any, Any]) -> bool:
    """Whether X is what pandas' `to_dict` gives for the orientations "split" and "tight"."""
    if not {"columns", "data"} <= X.keys() <= _SPLIT_KEYS:
        return False
    is_list = pd.api.types.is_list_like
    return is_list(X["columns"]) and is_list(X["data"]) and all(map(is_list, X["data"]))


def _with_tuples(labels: Iterable[Any]) -> list[Any]:
    """Restores the tuples that label rows or columns on several levels, which JSON makes lists."""
    return [tuple(label) if isinstance(label, list) else label for label in labels]


def _from_split(labels: Sequence[Any], rows: Sequence[Sequence[Any]], index: Any) -> Table:
    if lengths := set(map(len, rows)) - {len(labels)}:
        raise ValueError(f"X names {len(labels)} columns, but has a row of {lengths.pop()} cells.")
    has_index = pd.api.types.is_list_like(index) and len(index) == len(rows)
    keys = _with_tuples(index) if has_index else None
    return _labelled(_with_tuples(labels), lambda i: [x[i] for x in rows], len(rows), None, keys)


def _likeness_to_labels(
    keys: list[Any], lines: Iterable[Iterable[Any]], known: list[Label] | None
) -> tuple[float, ...]:
    """Scores one level of keys in a dict of dicts as column labels. `lines` has their cells.

    In order of weight: labels are those of training, labels are names, a column's cells are all
    text or none are, and there are fewer columns than rows.
    """
    shared = len(set(ColumnLabels(keys)).intersection(known or ()))
    are_names = any(isinstance(key, str) and not key.isdecimal() for key in keys)
    are_alike = all(
        len({isinstance(x, str) for x in islice(line, _SAMPLE) if pd.isna(x) is False}) < 2
        for line in islice(lines, _SAMPLE)
    )
    return shared, shared / max(len(keys), 1), are_names, are_alike, -len(keys)


def _from_nested(X: Mapping[Any, Mapping[Any, Any]], known: list[Label] | None) -> Table:
    """Reads {column: {row: cell}}, or {row: {column: cell}} if the inner keys are the labels."""
    outer, lines = list(X), list(X.values())
    inner = list(dict.fromkeys(key for line in lines for key in line))
    across = (map(methodcaller("get", key), lines) for key in inner)
    along = (line.values() for line in lines)
    if _likeness_to_labels(inner, across, known) > _likeness_to_labels(outer, along, known):
        return _from_rows(lines)._replace(row_labels=outer)
    return _labelled(
        outer, lambda index: list(map(lines[index].get, inner)), len(inner), row_labels=inner
    )


def _as_column(values: Any) -> Any:
    """Returns a sequence in a form that `read_column` takes, with its type if it has one."""
    if np.ma.isMaskedArray(values):
        return values.tolist()
    if isinstance(values, np.ndarray | pd.Series | list):
        return values
    if isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(values)
    if (arrow := get_pyarrow()) is not None and isinstance(values, arrow.Array):
        values = arrow.chunked_array([values])
    series = nw.from_native(values, series_only=True, pass_through=True)
    return series if isinstance(series, nw.Series) else list(values)


def _from_dict(X: Mapping[Any, Any], known: list[Label] | None) -> Table:
    """Reads columns if every value is a sequence or a dict, and otherwise one row."""
    if not X or not all(pd.api.types.is_list_like(x) for x in X.values()):
        return _from_rows([X])
    if all(isinstance(x, Mapping) for x in X.values()):
        return _from_nested(X, known)
    if _is_split(X):
        return _from_split(X["columns"], X["data"], X.get("index"))
    if nested := [label for label, x in X.items() if isinstance(x, Mapping)]:
        raise TypeError(
            f"X's column {nested[0]!r} is a dict, but others are not. Give all one way."
        )
    columns = [_as_column(x) for x in X.values()]
    if len(lengths := set(map(len, columns))) > 1:
        raise ValueError(
            f"X's columns have different lengths: {dict(zip(X, map(len, columns), strict=True))}."
        )
    indexes = [x.index for x in columns if isinstance(x, pd.Series)]
    shared = indexes[0] if indexes and all(map(indexes[0].equals, indexes)) else None
    return _labelled(list(X), columns.__getitem__, lengths.pop(), row_labels=shared)


def _is_lone_text(X: Sequence[Any] | Array) -> bool:
    """Whether X is a flat sequence of texts, some of which may be missing."""
    if getattr(X, "ndim", 1) != 1 or not any(isinstance(x, str) for x in X):
        return False
    return all(isinstance(x, str) or x is None or (isinstance(x, float) and x != x) for x in X)


def _from_series(X: Any, series: Any, known: list[Label] | None) -> Table:
    """Reads a Series as one column, unless it may be a row of training's table."""
    is_pandas, names = isinstance(X, pd.Series), [x for x in known or () if isinstance(x, str)]
    if len(known or ()) > 1 or (is_pandas and X.index.isin(names).any()):
        raise ValueError("X is a Series. Pass columns as a frame, or one row as a dict.")
    column, index = (X, X.index) if is_pandas else (series, None)
    if series.name in (None, ""):
        return Table(None, lambda _: column, 1, len(X), row_labels=index)
    return _labelled([series.name], lambda _: column, len(X), row_labels=index)


def read_table(X: Any, known: list[Label] | None = None) -> Table:
    """Returns X as a `Table`. Training's labels, if `known`, help to orient a dict of dicts."""
    if isinstance(X, pd.DataFrame):
        labels = X.columns.tolist()
        is_flat = X.columns.nlevels == 1 and all(type(label) is str for label in labels)
        return _labelled(
            labels,
            lambda i: X[labels[i]] if is_flat else X.iloc[:, i],
            len(X),
            lambda: X.iloc[0].tolist(),
            X.index,
        )
    if isinstance(X, pd.DatetimeIndex | pd.PeriodIndex):
        X = X.to_series()
    if scipy.sparse.issparse(X):
        X = X.toarray()
    if isinstance(X, Mapping):
        return _from_dict(X, known)
    if isinstance(X, list | tuple) and X and isinstance(X[0], Mapping):
        return _from_rows(X)
    if isinstance(X, list | tuple | np.ndarray) and _is_lone_text(X):
        return Table(None, lambda _: list(X), 1, len(X))
    if isinstance(X, np.ndarray) and (names := X.dtype.names) is not None and X.ndim == 1:
        return _labelled(names, lambda index: np.asarray(X[names[index]]), len(X))
    if not isinstance(X, np.ndarray | list | tuple):
        if (arrow := get_pyarrow()) is not None and isinstance(X, arrow.RecordBatch):
            X = arrow.Table.from_batches([X])
        frame = nw.from_native(X, allow_series=True, pass_through=True)
        if isinstance(frame, nw.DataFrame):
            return _labelled(
                frame.columns,
                lambda i: frame.get_column(frame.columns[i]),
                len(frame),
                lambda: [*next(frame.iter_rows())],
            )
        if isinstance(frame, nw.LazyFrame):
            raise TypeError(f"X is a {type(X).__name__}, which has no rows yet. Collect it first.")
        if isinstance(frame, nw.Series):
            return _from_series(X, frame, known)
    if isinstance(X, list | tuple):
        if len(lengths := {len(row) for row in X if pd.api.types.is_list_like(row)}) > 1:
            raise ValueError(f"X's rows have different lengths: {sorted(lengths)}.")
        X = np.array(X, dtype=object)
    elif np.ma.isMaskedArray(X):
        X = np.array(X.tolist(), dtype=object)
    array = check_array(
        X, dtype=None, ensure_all_finite=False, ensure_min_samples=0, input_name="X"
    )
    first_row = array[0].tolist if len(array) and array.dtype.kind in "biufUO" else None
    return Table(None, lambda index: array[:, index], array.shape[1], len(array), first_row)


def find_columns(
    table: Table, known: list[Label] | None, width: int, wanted: Sequence[int], owner: str
) -> dict[int, int] | range:
    """Maps each wanted column of training to its index in the table, by label if possible."""
    if table.labels == known and table.width == width:
        return range(width)
    if table.labels is not None and known is not None:
        found = ColumnLabels(table.labels).match(known, wanted)
        if found is not None:
            return found
    if table.width != width:
        raise ValueError(
            f"X has {table.width} features, but {owner} is expecting {width} features as input."
        )
    return range(width)
