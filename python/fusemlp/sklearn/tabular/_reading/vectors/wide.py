"""Presents a wide sparse matrix as its fullest columns, and one column of vectors for the whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from ..table import Table, read_table

# A sparse matrix with at most this many columns is read as its dense form is.
_MOST_AS_DENSE = 1000
# Of a wider one, at most this many columns with this share of nonzeros are also read alone.
_MOST_ALONE, _LEAST_SHARE = 200, 0.05
# This is the label of the column of vectors.
WHOLE = "all columns"


def is_wide(X: Any) -> bool:
    return sparse.issparse(X) and X.ndim == 2 and X.shape[1] > _MOST_AS_DENSE


def wide_table(X: Any, labels: Sequence[Any] | None = None, width: int | None = None) -> Table:
    """Returns the table of a matrix. After training, pass that table's labels and sparse width."""
    checks = {"ensure_all_finite": False, "ensure_min_samples": int(labels is None)}
    matrix = check_array(X, "csr", dtype=np.float64, copy=True, input_name="X", **checks)
    matrix = sparse.csr_array(matrix)
    matrix.sum_duplicates()
    rows, found = matrix.shape
    if width not in (None, found):
        raise ValueError(f"X has {found:,} columns, but training's sparse matrix had {width:,}.")
    if (is_infinite := np.isinf(matrix.data)).any():
        first = int(is_infinite.argmax())
        row = matrix.indptr.searchsorted(first, "right") - 1
        raise ValueError(
            f"X has an infinity at row {row}, column {matrix.indices[first]}. A wide sparse matrix "
            "is read as vectors, which must be finite. Replace it with a number, or with NaN."
        )
    if labels is None:
        counts = np.bincount(matrix.indices[matrix.data != 0], minlength=found)
        fullest = np.argsort(-counts, kind="stable")[:_MOST_ALONE]
        labels = [*np.sort(fullest[counts[fullest] >= _LEAST_SHARE * rows]).tolist(), WHOLE]
    alone = matrix[:, np.array(labels[:-1], int)].toarray()
    np.nan_to_num(matrix.data, copy=False)
    columns = [*alone.T, matrix]
    return Table(list(labels), columns.__getitem__, len(labels), rows, sparse_width=found)


def later_table(X: Any, labels: list[Any] | None, sparse_width: int | None) -> Table:
    """Returns X in the form of training's table, which had those labels and that sparse width."""
    return read_table(X, labels) if sparse_width is None else wide_table(X, labels, sparse_width)
