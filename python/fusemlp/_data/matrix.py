"""The user's arrays, checked and handed to the engine in place or block by block."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from typing import Any, Final, NamedTuple, NoReturn, Self, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

# An input that the engine cannot read in place is converted in pieces of this size.
BLOCK_BYTES = 2**22
# An input that is divided by this has no effect.
MUTING_SCALE = 1e30
_PACKED: Final = ("C", "A")
_READABLE = (np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.uint8))


class Scaling(NamedTuple):
    """The network sees (x - shift) / scale of each column, worked out in float64."""

    shift: Array
    scale: Array


def index_of(given: Any) -> Any:
    """Returns the labels of the rows of a pandas frame or series, or None for other data."""
    return given.index if hasattr(given, "iloc") else None


def refuse_lazy(name: str, given: Any) -> None:
    if hasattr(given, "collect_schema") and hasattr(given, "collect"):
        raise TypeError(f"{name} is a LazyFrame. Call its collect() first.")


def real_array(name: str, given: Any) -> Array:
    """Returns an array of booleans, integers or floats, without a copy if it can."""
    if type(given) is np.ndarray and given.dtype.kind == "f":
        return given
    if isinstance(given, np.ndarray) and hasattr(given, "_mask") and np.any(given._mask):
        raise ValueError(f"{name} has masked values. Fill them first.")
    refuse_lazy(name, given)
    try:
        array = np.asarray(given)
        if array.dtype == object and array.ndim:
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of real numbers with none missing: {error}"
        ) from error
    if array.dtype.kind not in "biuf":
        found = type(given).__name__ if array.ndim == 0 else f"values of type {array.dtype}"
        raise TypeError(f"{name} must hold real numbers, not {found}.")
    return array


def cast(array: Array, dtype: np.dtype[Any]) -> Array:
    """Returns a contiguous array of that dtype. A value that overflows becomes infinite."""
    if array.dtype.itemsize <= dtype.itemsize:
        return np.require(array, dtype, _PACKED)
    with np.errstate(over="ignore", under="ignore"):
        return np.require(array, dtype, _PACKED)


def refuse_value(name: str, value: Any, place: str, dtype: np.dtype[Any]) -> NoReturn:
    if np.isnan(value):
        raise ValueError(f"{name} has a NaN at {place}. Fill or drop missing values first.")
    if np.isinf(value):
        raise ValueError(f"{name} has an infinite value at {place}. Replace it first.")
    raise ValueError(f"{name} has {value:g} at {place}, too large for {dtype}. Rescale it first.")


def is_sparse(given: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(given)


def as_dense(block: Any) -> Array:
    return block.toarray() if is_sparse(block) else block


def rows_per_block(columns: int) -> int:
    """Returns how many rows of that many float64 values to work on at a time."""
    return max(1, BLOCK_BYTES // 8 // columns)


def row_blocks(rows: int, size: int) -> Iterator[slice]:
    """Divides that many rows into slices of at most `size`."""
    return (slice(first, min(first + size, rows)) for first in range(0, rows, size))


class _Checked:
    """What dense and sparse matrices share. `whole` is all the rows, as the engine reads them."""

    name: str
    whole: Any
    is_scaled = False

    def take(self, rows: slice | Array) -> Any:
        raise NotImplementedError

    def all_rows(self) -> Any:
        return self.take(slice(None)) if self.whole is None else self.whole

    def check_finite(self) -> None:
        raise NotImplementedError

    def refuse(self) -> NoReturn:
        """Raises the error for a value that the engine has found not to be finite."""
        self.check_finite()
        cause = ", or is out of all proportion to the data of training" if self.is_scaled else ""
        raise ValueError(f"{self.name} changed while it was being read{cause}.")


class DenseMatrix(_Checked):
    """Rows of real numbers. The engine finds NaN and infinity as it reads them."""

    index: Any = None  # of the pandas frame that the rows came from
    is_sparse = False

    def __init__(self, name: str, array: Array, dtype: np.dtype[Any]) -> None:
        self.name = name
        self.array = array
        self.dtype = dtype
        self.rows, self.columns = array.shape
        self.block_rows = BLOCK_BYTES // (self.columns * dtype.itemsize) or 1
        # All of it, in a form that the engine reads, or None if it is too large to convert.
        self.whole = array if array.dtype in _READABLE and array.flags.aligned else None
        is_small = self.rows <= self.block_rows
        # One column, such as labels, takes no more room than an epoch's order of the rows does.
        if (is_small and not array.flags.c_contiguous) or (
            self.whole is None and (is_small or array.shape[1] == 1)
        ):
            self.whole = cast(array, dtype)

    def take(self, rows: slice | Array) -> Any:
        return cast(self.array[rows], self.dtype) if self.whole is None else self.whole[rows]

    def scaled(self, scaling: Scaling) -> DenseMatrix:
        """Returns the rows unrounded, since the engine scales dense rows as it reads them."""
        matrix = self
        if self.whole is not self.array:
            matrix = DenseMatrix(self.name, self.array, np.dtype(np.float64))
        matrix.is_scaled = True
        return matrix

    def given(self, rows: slice | Array) -> Any:
        """Returns those rows in the user's dtype and units."""
        return self.array[rows]

    def exact(self, rows: slice | Array, first_column: int = 0) -> Array:
        """Returns those rows in float64, in the user's units."""
        return cast(self.array[rows, first_column:], np.dtype(np.float64))

    def copy_of(self, rows: Array) -> DenseMatrix:
        return DenseMatrix(self.name, self.array[rows], self.dtype)

    def nonzeros(self, row: int) -> bytes:
        values = cast(self.array[row], self.dtype)
        return values[values != 0].tobytes()

    def check_finite(self) -> None:
        for first in range(0, self.rows if self.array.dtype.kind == "f" else 0, self.block_rows):
            finite = np.isfinite(cast(self.array[first : first + self.block_rows], self.dtype))
            if not finite.all():
                row, column = np.argwhere(~finite)[0] + (first, 0)
                place = f"row {row}, column {column}"
                refuse_value(self.name, self.array[row, column], place, self.dtype)


class SparseMatrix(_Checked):
    """Compressed sparse rows with sorted, distinct columns and finite values.

    The engine follows the indices without a check, and SciPy edits a matrix in place. So this is a
    copy, which nothing else can change.
    """

    is_sparse = True

    def __init__(self, name: str, given: Any, dtype: np.dtype[Any]) -> None:
        if given.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, not values of type {given.dtype}.")
        self.name = name
        self.dtype = dtype
        self.columns = given.shape[1]
        self._hold(_canonical(name, given))

    def _hold(self, csr: Any) -> Self:
        self.csr = csr
        self.rows = csr.shape[0]
        self.block_rows = max(1, BLOCK_BYTES // 8 * self.rows // max(csr.nnz, self.rows, 1))
        self._longest_row = int((csr.indptr[1:] - csr.indptr[:-1]).max(initial=0))
        self.whole = self._parts(csr)
        self.check_finite()
        return self

    def scaled(self, scaling: Scaling) -> SparseMatrix:
        """Returns scaled rows. Only a column that was nearly full in training gains entries."""
        csr = self.csr.astype(np.float64)
        if len(shifted := np.flatnonzero(scaling.shift)):
            entries = (np.tile(x, self.rows) for x in (scaling.shift[shifted], shifted))
            csr = csr - type(csr)((*entries, np.arange(self.rows + 1) * len(shifted)), csr.shape)
        with np.errstate(over="ignore"):
            csr.data *= 1 / scaling.scale[csr.indices]
        return copy.copy(self)._hold(csr)

    def given(self, rows: slice | Array) -> Any:
        is_all = isinstance(rows, slice) and rows.indices(self.rows) == (0, self.rows, 1)
        return self.csr if is_all else self.csr[rows]

    def exact(self, rows: slice | Array, first_column: int = 0) -> Any:
        return self.csr[rows][:, first_column:].astype(np.float64)

    def copy_of(self, rows: Array) -> SparseMatrix:
        return copy.copy(self)._hold(self.csr[rows])

    def _parts(self, csr: Any) -> tuple[Array, Array, Array, int]:
        return (
            cast(csr.data[: csr.nnz], self.dtype),
            np.require(csr.indices, np.int32, _PACKED),
            np.require(csr.indptr, np.int64, _PACKED),
            self._longest_row,
        )

    def take(self, rows: slice | Array) -> Any:
        if not isinstance(rows, slice):
            return self._parts(self.csr[rows])
        first, last, _ = rows.indices(self.rows)
        return (*self.whole[:2], self.whole[2][first : last + 1], self._longest_row)

    def nonzeros(self, row: int) -> bytes:
        values = self.whole[0][slice(*self.whole[2][row : row + 2])]
        return values[values != 0].tobytes()

    def check_finite(self) -> None:
        values, columns, starts, _ = self.whole
        finite = np.isfinite(values)
        if not finite.all():
            entry = int(np.argmin(finite))
            place = f"row {np.searchsorted(starts, entry, 'right') - 1}, column {columns[entry]}"
            refuse_value(self.name, self.csr.data[entry], place, self.dtype)


def _copy_if_canonical(given: Any) -> Any:
    """Copies a CSR matrix if it is valid and sorted, in a quarter of SciPy's time for that."""
    csr = copy.copy(given)
    parts = np.array(given.data), np.array(given.indices), np.array(given.indptr)
    csr.data, csr.indices, csr.indptr = values, columns, starts = parts
    if not (values.size and columns.dtype == starts.dtype and columns.dtype.kind == "i"):
        return None
    if [x.shape for x in parts] != [(values.size,), (values.size,), (csr.shape[0] + 1,)]:
        return None
    if starts[0] or starts[-1] != values.size or (starts[1:] < starts[:-1]).any():
        return None
    rises = np.empty(values.size + 1, bool)
    np.greater(columns[1:], columns[:-1], out=rises[1:-1])
    rises[starts] = True
    return csr if rises.all() and 0 <= columns.min() <= columns.max() < csr.shape[1] else None


def _canonical(name: str, given: Any) -> Any:
    """Returns a sorted CSR copy, whose indices are checked before SciPy's code follows them."""
    if given.format == "csr" and (csr := _copy_if_canonical(given)) is not None:
        return csr
    try:
        if given.format == "lil":
            if list(map(len, given.rows)) != list(map(len, given.data)):
                raise ValueError("rows and data must have the same lengths")
            given = given.tocsr()
        if given.format in ("csr", "csc", "bsr"):
            given = type(given)(
                (given.data, given.indices, given.indptr), shape=given.shape, copy=True
            )
            given.check_format(full_check=True)
            if (np.diff(given.indptr) < 0).any():
                raise ValueError("indptr must not decrease")
        elif given.format == "coo":
            given = type(given)((given.data, (given.row, given.col)), shape=given.shape, copy=True)
    except ValueError as error:
        raise ValueError(f"{name} is not a valid sparse matrix: {error}") from error
    csr = given.tocsr()
    csr.sum_duplicates()
    return csr


Matrix = DenseMatrix | SparseMatrix


def as_inputs(
    given: Any, columns: int, dtype: np.dtype[Any], name: str = "X", may_be_empty: bool = False
) -> Matrix:
    sparse = type(given) is not np.ndarray and is_sparse(given)
    array = given if sparse else real_array(name, given)
    shape = array.shape
    if len(shape) != 2:
        hint = f" For one row, pass {name}.reshape(1, -1)." if shape == (columns,) else ""
        raise ValueError(f"{name} must have shape (rows, {columns}), not {shape}.{hint}")
    if shape[1] != columns:
        raise ValueError(f"{name} has {shape[1]} columns, but the network takes {columns} inputs.")
    if shape[0] == 0 and not may_be_empty:
        raise ValueError(f"{name} has no rows.")
    if sparse:
        return SparseMatrix(name, array, dtype)
    matrix = DenseMatrix(name, array, dtype)
    if array is not given:
        matrix.index = index_of(given)
    return matrix
