"""Rounds one matrix to integers, within the limits of the engine's integer products."""

from __future__ import annotations

import numpy as np

from .._data import Array
from .._engine import QuantizedWeights, pair_sizes

# Rows whose sizes are within this ratio gain too little from factors to pay for storing them.
_EVEN_ROWS = 4
# With fewer levels than these for a row of inputs, the weights are multiplied as floats.
_LEAST_LEVELS = {8: 254, 16: 1024}


def row_sizes(matrix: Array) -> Array:
    """Returns the mean magnitude of each input's weights."""
    return abs(matrix).mean(axis=1, dtype=np.float64)


def equalising_factors(matrix: Array) -> Array:
    """Returns input factors that leave all rows of one size, or ones if they nearly are.

    Rounding then does not depend on the units of the inputs (Nagel and others, 2019).
    """
    sizes = row_sizes(matrix)
    if sizes.max() <= _EVEN_ROWS * sizes.min():
        return np.ones(len(matrix), np.float32)
    return (sizes / sizes.max()).astype(np.float32)


def is_faster_in_integers(shape: tuple[int, ...], input_bits: int) -> bool:
    """Returns whether a product gains more from integers than rounding its inputs costs.

    The costs are cycles for a row with AVX-512, where floats are fastest. All processors get the
    same answer, so that they get the same model.
    """
    fan_in, units = shape
    vectors = -(-units // 16)
    floats = fan_in * vectors / 2
    integers = floats * input_bits / 32 + 30 + 3 * fan_in / 16 + vectors
    # Skipping the zeros after a ReLU takes floats 0.7 of their time, and a tie goes to them.
    return units > 12 and fan_in >= 32 and integers < 0.65 * floats


def rounded(matrix: Array, factors: Array, weight_bits: int, input_bits: int) -> QuantizedWeights:
    """Rounds a float32 matrix, with a step for each unit.

    The result has `input_bits` of 0 if 32-bit sums would leave too few levels for the inputs.
    """
    scaled = matrix / np.where(factors > 0, factors, 1)[:, None].astype(np.float32)
    sizes = abs(scaled)
    steps = sizes.max(axis=0).astype(np.float64) / (2 ** (weight_bits - 1) - 1)
    if input_bits == 8:
        # Rounding adds at most 1 to the sum of a pair.
        steps = np.maximum(steps, pair_sizes(scaled) / 127.5)
    elif input_bits == 16 and weight_bits == 16:
        # A sum has 31 bits, so this leaves the inputs as many levels as the largest weight has.
        totals = sizes.sum(axis=0, dtype=np.float64)
        steps = np.maximum(steps, np.sqrt(totals * sizes.max(axis=0) / 2**31))
    steps = np.maximum(steps, np.finfo(np.float32).tiny).astype(np.float32)
    scaled /= steps
    integers = np.rint(scaled, out=scaled).astype(f"int{weight_bits}", order="C")
    weights = QuantizedWeights(integers, steps, factors, input_bits)
    if input_bits and weights.levels < _LEAST_LEVELS[input_bits]:
        return rounded(matrix, factors, weight_bits, 0)
    return weights
