"""The products that round their operands to integers. Their sums are exact, as the engine's are.

Unlike the rest of the reference, these round each float32 operation, and so give the engine's bits.
"""

from __future__ import annotations

import numpy as np

from .._data import Array
from .._engine import QuantizedWeights

_TINY = np.finfo(np.float32).tiny


def _exact_product(a: Array, b: Array) -> Array:
    """Multiplies matrices of whole numbers, and checks that each sum fits 32 bits."""
    sums = a.astype(np.float64) @ b.astype(np.float64)
    if (abs(sums) >= 2**31).any():
        raise OverflowError("A sum does not fit 32 bits.")
    return sums.astype(np.float32)


def _rounded_by_length(rows: Array) -> tuple[Array, Array]:
    """Returns each row as whole numbers below 2**14, of a length below 2**15, and its step."""
    exact, count = rows.astype(np.float64), rows.shape[1]
    largest = abs(exact).max(axis=1, keepdims=True)
    length = np.sqrt((exact**2).sum(axis=1, keepdims=True) + count * float(_TINY))
    length = np.minimum(length, np.maximum(largest, 2.0**-100) * np.sqrt(count))
    fraction, exponent = np.frexp(32760 / np.maximum(length, 2 * largest))
    factor = np.ldexp(np.floor(fraction * 32) / 32, exponent).astype(np.float32)
    return np.rint(rows * factor), 1 / factor


def product_in_16_bits(a: Array, b: Array) -> Array:
    """Returns a @ b for float32 matrices, as training with precision="int16" computes it."""
    (left, row_steps), (right, column_steps) = _rounded_by_length(a), _rounded_by_length(b.T)
    return _exact_product(left, right.T) * row_steps * column_steps.T


def quantized_product(x: Array, weights: QuantizedWeights) -> Array:
    """Returns x @ weights for float32 rows, as a quantized layer computes it."""
    x, share = x * weights.input_factors, 1 / np.float32(weights.levels)
    least, most = x.min(axis=1, keepdims=True, initial=0), x.max(axis=1, keepdims=True, initial=0)
    span = most * share - least * share
    step = np.maximum(span if weights.input_bits == 8 else np.maximum(most, -least) * share, _TINY)
    return _exact_product(np.rint(x * (1 / step)), weights.integers) * step * weights.steps
