"""Finds the rows that lack a head's target."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .matrix import Array


def _is_missing(value: Any) -> bool:
    if value is None or value is np.ma.masked:
        return True
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return True
    return isinstance(value, float | np.generic) and bool(value != value)


def _as_array(y: Any) -> Array:
    if not isinstance(y, list | tuple):
        return np.asarray(y)
    # NumPy would turn a NaN among text into "nan". One None may stand for a whole row.
    width = next((len(x) for x in y if isinstance(x, list | tuple) or getattr(x, "shape", None)), 0)
    return np.array([[None] * width if width and _is_missing(x) else x for x in y], object)


def find_missing(name: str, y: Any) -> tuple[Array, Array | None]:
    """Returns y as an array, and marks its rows of NaN, None, NA, NaT or masked values, if any."""
    values = y if type(y) is np.ndarray else _as_array(y)
    gaps: Any = None
    if values.dtype.kind in "fMm":
        gaps = values != values
    elif values.dtype.kind in "OT":
        gaps = np.fromiter(map(_is_missing, values.flat), bool, values.size).reshape(values.shape)
    if values is not y and isinstance(y, np.ma.MaskedArray):
        gaps = np.ma.getmaskarray(y) | (False if gaps is None else gaps)
    if gaps is None or not values.ndim or not gaps.any():
        return values, None
    gaps = gaps.reshape(len(values), -1)
    if (is_partial := gaps.any(axis=1) != gaps.all(axis=1)).any():
        raise ValueError(
            f"{name} lacks only some of its columns at row {is_partial.argmax()}. Give all of them "
            "or none, or make a head for each column."
        )
    return values, gaps[:, 0]
