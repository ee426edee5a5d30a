"""Functions that NumPy lacks: for the predicted distributions, for shuffling, and for tables."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._data import Array
from . import loader

# Shuffling this many rows takes a few hundredths of a second.
_SHUFFLE_ROWS = 2**20
# This is one thread, in the form of `Runtime.native_threads`.
ONE_THREAD = (1, False, False)


def shuffled(rows: int, seed: int, counter: int) -> Array:
    """Returns a permutation. A long one is drawn in pieces, so that Ctrl-C can interrupt it."""
    order = np.empty(rows, np.int64)
    for first in range(0, rows, _SHUFFLE_ROWS):
        loader.native.permute(order, seed, counter, first, min(first + _SHUFFLE_ROWS, rows))
    return order


class InputEncoder(NamedTuple):
    """Computes the inputs of a tabular network from its numeric features, in compiled code."""

    curves: tuple[Array, ...]  # Each feature's curve maps a value to its rank.
    tables: tuple[Any, ...]  # Each has its first input, its rows, its keys and their bin edges.

    def encode(self, values: tuple[Array, ...] | Array, inputs: Array, threads: int) -> None:
        """Fills the first inputs with the features' ranks, and the next with scaled values."""
        loader.native.place_columns(self.curves, values, inputs, threads)

    def look_up(self, inputs: Array, threads: int) -> None:
        """Fills each table's inputs with the table's row for the values of its keys."""
        loader.native.look_up_tables(self.tables, inputs, threads)


def log_gamma(x: Any) -> Array:
    loader.native.lgamma_in_place(values := np.array(x, np.float64, order="C"))
    return values


def normal_cdf(x: Any) -> Array:
    loader.native.erfc_in_place(values := np.array(-x / math.sqrt(2), np.float64, order="C"))
    return values / 2


def bisect(cdf: Callable[[Array], Array], level: Any, low: Array, high: Array) -> Array:
    """Returns where an increasing function reaches `level`, to the precision of float64."""
    for _ in range(64):
        middle = (low + high) / 2
        under = cdf(middle) < level
        low, high = np.where(under, middle, low), np.where(under, high, middle)
    return high


def normal_quantile(level: Any) -> Array:
    from statistics import NormalDist  # It takes 10 ms to import.

    if isinstance(level, float) and 0 < level < 1:
        return np.array(NormalDist().inv_cdf(level))
    # Another library may have made the process read subnormal numbers as zero.
    inside = np.clip(level, np.finfo(np.float64).tiny, 1 - 2**-53)
    return np.asarray(np.frompyfunc(NormalDist().inv_cdf, 1, 1)(inside), np.float64)


def softplus(x: Array) -> Array:
    """Returns log(1 + exp(x))."""
    loader.native.softplus_in_place(values := np.array(x, order="C"))
    return values


def log_softmax(logits: Array, threads: tuple[int, bool, bool] = ONE_THREAD) -> Array:
    return loader.native.log_softmax(np.ascontiguousarray(logits), threads)


def refuse_nan_outputs() -> NoReturn:
    raise FloatingPointError(
        "The network's outputs are NaN: a weight is NaN or infinite, or X is far too large."
    )


def choose(logits: Array, uniforms: Array) -> Array:
    """Draws a class for each uniform number, of shape (draws, rows), from contiguous logits."""
    if (classes := loader.native.choose_classes(logits, uniforms)) is None:
        refuse_nan_outputs()
    return classes
