"""Cholesky's factorisation by SciPy's LAPACK, in place and without the GIL."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from ..._data import Array
from ..._engine import aligned_zeros

_LINE_BYTES = 64
# The upper triangle of a C array is the lower one to Fortran.
_LOWER, _NOT_UNIT = b"L", b"N"


def padded_zeros(rows: int, columns: int, dtype: Any = np.float64) -> Array:
    """Returns a matrix whose rows are followed by at least a cache line that may be overwritten."""
    dtype = np.dtype(dtype)
    line = _LINE_BYTES // dtype.itemsize
    stride = (-(-columns // line) + 1 | 1) * line
    return aligned_zeros(rows * stride, dtype).reshape(rows, stride)[:, :columns]


@functools.cache
def _routine(name: str) -> Any:
    """Returns a routine whose arguments are all pointers. SciPy's wrappers would hold the GIL."""
    from scipy import LowLevelCallable
    from scipy.linalg import cython_blas, cython_lapack

    exported = LowLevelCallable.from_cython(cython_blas if name == "dtrsv" else cython_lapack, name)
    types = ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    address_of = ctypes.PYFUNCTYPE(*types)(("PyCapsule_GetPointer", ctypes.pythonapi))
    pointers = [ctypes.c_void_p] * exported.signature.count("*")
    address = address_of(exported.function, exported.signature.encode())
    return ctypes.CFUNCTYPE(None, *pointers)(address)


class Cholesky:
    """Holds a symmetric `matrix`, and the factor U of U'U = matrix + a diagonal.

    Only the upper triangle of the matrix is read.
    """

    def __init__(self, size: int) -> None:
        self.matrix, self._factor = padded_zeros(size, size), padded_zeros(size, size)
        self._diagonal = np.einsum("ii->i", self._factor)
        self._vector, self._status = np.zeros(size), ctypes.c_int()
        sizes = size, self.matrix.strides[0] // 8, 1
        n, stride, one = (ctypes.pointer(ctypes.c_int(x)) for x in sizes)
        source, own, vector = (x.ctypes.data for x in (self.matrix, self._factor, self._vector))
        status = ctypes.pointer(self._status)

        def call(name: str, *arguments: Any) -> Any:
            return functools.partial(_routine(name), _LOWER, *arguments)

        self._copy = call("dlacpy", n, n, source, stride, own, stride)
        self._factorize = call("dpotrf", n, own, stride, status)
        # For one vector, these two take a third of the time of dpotrs.
        self._solves = [
            call("dtrsv", x, _NOT_UNIT, n, own, stride, vector, one) for x in (b"N", b"T")
        ]
        self._invert = call("dtrtri", _NOT_UNIT, n, own, stride, status)

    def factorize(self, added: Array | float) -> bool:
        """Returns whether the matrix plus that diagonal is positive definite, to rounding."""
        self._copy()
        self._diagonal += added
        self._factorize()
        return not self._status.value and bool(np.isfinite(self._diagonal[-1]))

    def solve(self, right: Array) -> Array:
        self._vector[:] = right
        for solve in self._solves:
            solve()
        return self._vector.copy()

    def log_determinant(self) -> float:
        return 2 * float(np.log(self._diagonal).sum())

    def inverse_factor(self) -> Array:
        """Replaces U by its inverse V, and returns that. The inverse of the whole is V V'."""
        self._invert()
        return self._factor
