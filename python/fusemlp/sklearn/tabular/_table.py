"""Any container as labelled columns, and the match of their labels with training's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.utils import check_array

from ..._data import Label, as_label, match_labels, places_of


class Table(NamedTuple):
    labels: list[Label] | None
    column: Callable[[int], Any]  # for `read_column`
    width: int
    rows: int
    first_row: Callable[[], list[Any]] | None = None  # its cells


def _labelled(
    labels: Sequence[Any],
    column: Callable[[int], Any],
    rows: int,
    first_row: Callable[[], list[Any]] | None = None,
) -> Table:
    labels = [as_label(label) for label in labels]
    places_of(labels)  # which refuses a repeated one
    if not (rows and labels):
        raise ValueError(f"X has shape {(rows, len(labels))}, but needs a row and a column.")
    return Table(labels, column, len(labels), rows, first_row)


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


def _from_dict(X: Mapping[Any, Any]) -> Table:
    """Of columns if every value is a sequence, and otherwise of one row."""
    if not X or not all(pd.api.types.is_list_like(x) for x in X.values()):
        return _from_rows([X])
    columns = [x if isinstance(x, np.ndarray | pd.Series) else list(x) for x in X.values()]
    if len(lengths := set(map(len, columns))) > 1:
        raise ValueError(
            f"X's columns have different lengths: {dict(zip(X, map(len, columns), strict=True))}."
        )
    return _labelled(list(X), columns.__getitem__, lengths.pop())


def read_table(X: Any) -> Table:
    if isinstance(X, pd.DataFrame):
        labels = X.columns.tolist()
        is_flat = X.columns.nlevels == 1 and all(type(label) is str for label in labels)
        return _labelled(
            labels,
            lambda i: X[labels[i]] if is_flat else X.iloc[:, i],
            len(X),
            lambda: X.iloc[0].tolist(),
        )
    if scipy.sparse.issparse(X):
        raise TypeError("X is sparse, but a table must be dense. MLP takes sparse input as it is.")
    if isinstance(X, Mapping):
        return _from_dict(X)
    if isinstance(X, list | tuple) and X and isinstance(X[0], Mapping):
        return _from_rows(X)
    if isinstance(X, np.ndarray) and (names := X.dtype.names) is not None and X.ndim == 1:
        return _labelled(names, lambda index: np.asarray(X[names[index]]), len(X))
    if not isinstance(X, np.ndarray | list | tuple):
        frame = nw.from_native(X, allow_series=True, pass_through=True)
        if isinstance(frame, nw.DataFrame):
            return _labelled(
                frame.columns,
                lambda i: frame.get_column(frame.columns[i]),
                len(frame),
                lambda: [*frame.row(0)],
            )
        if isinstance(frame, nw.LazyFrame):
            raise TypeError(f"X is a {type(X).__name__}, which has no rows yet. Collect it first.")
        if isinstance(frame, nw.Series):
            raise ValueError("X is a Series. Pass one column as a frame, or one row as a dict.")
    if isinstance(X, list | tuple):
        if len(lengths := {len(row) for row in X if pd.api.types.is_list_like(row)}) > 1:
            raise ValueError(f"X's rows have different lengths: {sorted(lengths)}.")
        X = np.array(X, dtype=object)
    elif np.ma.isMaskedArray(X):
        X = np.array(X.tolist(), dtype=object)
    array = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
    first_row = array[0].tolist if array.dtype.kind in "biufUO" else None
    return Table(None, lambda index: array[:, index], array.shape[1], len(array), first_row)


def find_columns(
    table: Table, known: list[Label] | None, width: int, wanted: Sequence[int], owner: str
) -> dict[int, int] | range:
    """The table's column for each wanted one of training's: by label, if both sides have them."""
    if table.labels == known and table.width == width:
        return range(width)
    has_labels = table.labels is not None and known is not None
    if has_labels and (found := match_labels(table.labels or (), known or (), wanted)) is not None:
        return found
    if table.width != width:
        raise ValueError(
            f"X has {table.width} features, but {owner} is expecting {width} features as input."
        )
    return range(width)
