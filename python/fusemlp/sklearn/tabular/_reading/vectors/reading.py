"""Reduces a column of vectors, such as embeddings, to components and a regression of the target."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from ...._types import Array
from ..cells import Cells, Numbers, RawColumn, Vectors, is_missing
from ..features import EncodedColumn, Reading, check_table
from ..target_columns import TargetColumns
from ..text import RIDGE_FOLDS, ridge_weights, scale_in_place, scaling_of

_COMPONENTS = 32
# The components are learned from at most this many rows.
_MOST_ROWS = 20_000
# An item is an outlier if it lies this many times the usual range beyond it. That range is of a
# sample of so many rows, without this share at each end.
_OUTLIER_GAP, _RANGE_ROWS, _TAIL_SHARE = 20, 2000, 0.02
# Texts such as "[1, 2]" are categories unless there are more than so many, each of so many items.
_MOST_CATEGORIES, _LEAST_WRITTEN_ITEMS = 20, 4


def written_vectors(cells: Cells) -> Vectors | None:
    """Reads texts such as "[0.1, 0.2]" or "[0.1 0.2]", which a CSV file makes of vectors.

    Returns None unless every cell is missing or is such a text, with the same number of items.
    """
    found: dict[int, Array] = {}
    for index, cell in enumerate(cells.distinct):
        if is_missing(cell) or cell == "[]":
            continue
        if not (isinstance(cell, str) and cell.startswith("[") and cell.endswith("]")):
            return None
        try:
            found[index] = np.array(cell[1:-1].replace(",", " ").split(), np.float64)
        except ValueError:
            return None
    lengths = set(map(len, found.values()))
    if len(lengths) != 1:
        return None
    matrix = np.full((len(cells.distinct), *lengths), np.nan)
    matrix[list(found)] = list(found.values())
    return None if np.isinf(matrix).any() else Vectors(matrix[cells.indices])


def as_vectors(raw: RawColumn) -> RawColumn:
    """Returns a column of training as vectors if it has many that are written as text."""
    if isinstance(raw, Cells) and not raw.is_declared and len(raw.distinct) > _MOST_CATEGORIES:
        vectors = written_vectors(raw)
        if vectors is not None and vectors.matrix.shape[1] >= _LEAST_WRITTEN_ITEMS:
            return vectors
    return raw


def _without_outliers(matrix: Any) -> Any:
    """Makes far items missing, since each would shrink the others' share of its deviation."""
    if sparse.issparse(matrix):
        return matrix
    sample = np.sort(matrix[:: math.ceil(len(matrix) / _RANGE_ROWS)], axis=0) / 2
    counts = np.count_nonzero(~np.isnan(sample), axis=0)
    tails = np.minimum(np.maximum(_TAIL_SHARE * counts, 3), counts // 10).astype(int)
    low, high = np.take_along_axis(sample, np.array([tails, counts - 1 - tails]), 0)
    with np.errstate(over="ignore"):
        reach = np.where(high > low, _OUTLIER_GAP * (high - low), np.inf)
        is_far = (matrix < 2 * (low - reach)) | (matrix > 2 * (high + reach))
    return np.where(is_far, np.nan, matrix) if is_far.any() else matrix


def _item_scaling(matrix: Any) -> Array:
    """Returns each item's centre and factor, which give the rows a length of about 1.

    A sparse matrix is not centred, and its items are divided by their largest sizes.
    """
    if sparse.issparse(matrix):
        centres, sizes = np.zeros(matrix.shape[1]), abs(matrix).max(axis=0).toarray().ravel()
        factors = (sizes > 0) / np.maximum(sizes, 1e-300)
        squares = ((matrix.data * factors[matrix.indices]) ** 2).sum() / matrix.shape[0]
    else:
        masked = np.ma.masked_invalid(matrix)
        centres, sizes = masked.mean(axis=0).filled(0), masked.std(axis=0).filled(0)
        factors = (sizes > 1e-12 * abs(centres)) / np.maximum(sizes, 1e-300)
        squares = np.count_nonzero(factors)
    return np.array([centres, factors / math.sqrt(squares or 1)])


@dataclass(kw_only=True)
class VectorReading(Reading):
    """The reading of a column of vectors. Its last input is a flag for a missing one."""

    kind: ClassVar[str] = "vector"
    items: Array  # The two rows have each item's centre and factor.
    table: Array  # Each item has a row with its weight in each input.
    scaling: Array  # The two rows have each input's mean and factor.
    missing: float = math.nan

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.items.ndim != 2 or len(self.items) != 2 or not np.isfinite(self.items).all():
            raise ValueError("each item of a vector needs a centre and a factor")
        check_table("table", self.table, self.items.shape[1])
        check_table("scaling", self.scaling, 2)
        if self.scaling.shape[1] != self.table.shape[1]:
            raise ValueError("a vector needs a scaling for each input")

    @property
    def layout(self) -> str:
        return f"{len(self.table):,} numbers"

    @property
    def plain_width(self) -> int:
        return self.table.shape[1] + 1

    @classmethod
    def fit(cls, raw: Vectors, targets: TargetColumns) -> tuple[VectorReading, EncodedColumn]:
        raw = Vectors(_without_outliers(raw.matrix))
        items, rng = _item_scaling(raw.matrix), np.random.RandomState(0)
        # Items that do not vary get no weights, and most of a hashed matrix's are such.
        seen, rows = np.flatnonzero(items[1]), raw.matrix.shape[0]
        X = _standardised(raw.matrix, items)[:, seen if len(seen) else [0]]
        sample = X[rng.permutation(rows)[:_MOST_ROWS]]
        count, width = min(_COMPONENTS, *sample.shape), targets.values.shape[1]
        components = randomized_svd(sample, count, n_iter=3, random_state=rng)[2].T
        ridge = ridge_weights(X, targets)
        table = np.zeros((items.shape[1], count + width), np.float32)
        table[seen] = np.hstack([components, ridge[:, -width:]])[: len(seen)]
        # A row gets its scores from the other folds, or they would hold its target.
        by_fold = (X @ ridge[:, :-width]).reshape(rows, -1, width)
        numbers = np.hstack([X @ components, by_fold[range(rows), targets.order % RIDGE_FOLDS]])
        scaling = scaling_of(numbers, count, width)
        reading = cls(items=items, table=table, scaling=scaling, missing=raw.is_missing.mean())
        return reading, reading._inputs(numbers, raw.is_missing)

    def encode(self, title: str, raw: RawColumn) -> EncodedColumn:
        size = len(self.table)
        if isinstance(raw, Cells) and all(is_missing(x) or x == "[]" for x in raw.distinct):
            raw = Vectors(np.full((len(raw.indices), size), np.nan))
        elif isinstance(raw, Cells):
            raw = written_vectors(raw) or raw
        elif isinstance(raw, Numbers) and np.isnan(raw.values).all():
            raw = Vectors(np.full((len(raw.values), size), np.nan))
        if not isinstance(raw, Vectors) or raw.matrix.shape[1] != size:
            found = f"{raw.matrix.shape[1]:,}" if isinstance(raw, Vectors) else "single values"
            raise ValueError(f"{title} held vectors of {size:,} numbers in training, not {found}.")
        return self._inputs(_standardised(raw.matrix, self.items) @ self.table, raw.is_missing)

    def _inputs(self, numbers: Array, is_absent: Array) -> EncodedColumn:
        scaled = scale_in_place(numbers, self.scaling)
        return EncodedColumn(plain=np.column_stack([scaled, is_absent]))


def _standardised(matrix: Any, items: Array) -> Any:
    """Returns the scaled items, with zero for a missing one. A sparse matrix stays sparse."""
    if sparse.issparse(matrix):
        values = matrix.data * items[1, matrix.indices]
        return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)
    return np.nan_to_num((matrix - items[0]) * items[1], copy=False)
