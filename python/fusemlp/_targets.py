"""Checks of targets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ._core import Array
from ._matrix import BLOCK_BYTES, DenseMatrix, refuse_value


def squeeze(values: Array) -> Array:
    """Leaves out the last axis, that of the outputs, if there is only one."""
    return values[..., 0] if values.shape[-1] == 1 else values


def as_table(name: str, y: Array, columns: int, dtype: np.dtype[Any]) -> DenseMatrix:
    if y.shape[1:] != (columns,) and (y.ndim != 1 or columns != 1):
        wanted = "(rows,) or (rows, 1)" if columns == 1 else f"(rows, {columns})"
        raise ValueError(f"{name} must have shape {wanted} for this output, not {y.shape}.")
    table = DenseMatrix(name, y[:, None] if y.ndim == 1 else y, dtype)
    table.check_finite()
    return table


def check_support(name: str, y: Array, allowed: Callable[[Array], Array], rule: str) -> None:
    rows = max(1, BLOCK_BYTES // 8 // y.shape[1])
    for first in range(0, len(y), rows):
        inside = allowed(y[first : first + rows])
        if not inside.all():
            row, column = np.argwhere(~inside)[0] + (first, 0)
            place = f"row {row}" + (f", column {column}" if y.shape[1] > 1 else "")
            raise ValueError(f"{name} is {y[row, column]:g} at {place}, but {rule}.")


def as_labels(name: str, y: Array, classes: int) -> Array:
    """Integer labels of shape (rows,)."""
    if y.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must hold one label a row, not have shape {y.shape}.")
    y = y.reshape(len(y))
    is_integer = y.dtype.kind in "iu"
    if not is_integer or (len(y) and not 0 <= y.min() <= y.max() < classes):
        with np.errstate(invalid="ignore"):
            real = y.astype(np.float64)
        valid = (real >= 0) & (real < classes) & (real == np.floor(real))
        if not valid.all():
            row = int(np.argmin(valid))
            if not np.isfinite(real[row]):
                refuse_value(name, real[row], f"row {row}", real.dtype)
            raise ValueError(
                f"{name} has the label {real[row]:g} at row {row}, but the labels of {classes} "
                f"classes are the whole numbers from 0 to {classes - 1}."
            )
    return y if is_integer else y.astype(np.int64)
