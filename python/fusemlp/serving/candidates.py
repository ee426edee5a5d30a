"""The ways to round one matrix, from the cheapest to the most exact, and the error of each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._data import Array
from .._engine import QuantizedWeights
from .rounding import equalising_factors, is_faster_in_integers, rounded

# Below this many units, a factor for each input adds over a quarter to the size of the weights.
_FEW_UNITS = 16


class Rounding(NamedTuple):
    """A rounded matrix, and its error as a share of how much its layer's values vary."""

    weights: QuantizedWeights
    error: float


class Candidates:
    """A matrix's candidates, each of which is made only once the one before has been rejected."""

    def __init__(self, candidates: Iterable[Rounding]) -> None:
        self._rest = iter(candidates)
        self.current = next(self._rest)

    def tighten(self, most_error: float) -> bool:
        """Moves to the first candidate within that error, or the last. Returns whether it moved."""
        before = self.current
        while self.current.error > most_error and (following := next(self._rest, None)):
            self.current = following
        return self.current is not before


def _squares(matrix: Array) -> Array:
    """Returns the sum of the squares in each row."""
    return np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64)


def _error_variance(matrix: Array, weights: QuantizedWeights, inputs: Array) -> float:
    """Returns the mean squared error over the rows, summed over the units.

    It takes the errors of different weights and inputs to be independent.
    """
    variance = _squares(inputs.T) @ _squares(weights.as_floats() - matrix) / len(inputs)
    if weights.input_bits:
        x = inputs * weights.input_factors
        above, below = x.max(axis=1, initial=0), -x.min(axis=1, initial=0)
        spans = above + below if weights.input_bits == 8 else np.maximum(above, below)
        steps = spans.astype(np.float64) / weights.levels
        # Zeros are not changed by rounding.
        gain = (x != 0).mean(axis=0) @ _squares(weights.integers * weights.steps)
        variance += (steps**2).mean() / 12 * gain
    return float(variance)


def _roundings(matrix: Array, bits: int, rounds_inputs: bool) -> Iterator[QuantizedWeights]:
    """More bits go to the inputs before the weights, since that adds nothing to a file."""
    factors, ones = equalising_factors(matrix), np.ones(len(matrix), np.float32)
    wide_inputs = 16 if rounds_inputs and is_faster_in_integers(matrix.shape, 16) else 0
    settings = [(factors, 8, wide_inputs), (factors, 16, wide_inputs)]
    if wide_inputs:
        settings.append((factors, 16, 0))
    if rounds_inputs and is_faster_in_integers(matrix.shape, 8):
        settings.insert(0, (factors, 8, 8))
    elif (units := matrix.shape[1]) < _FEW_UNITS and (factors != 1).any():
        settings += [(ones, 8, 0), (ones, 16, 0)]
        settings.sort(key=lambda x: units * x[1] + (32 if x[0] is factors else 0))
    return (rounded(matrix, *setting) for setting in settings if setting[1] >= bits)


def product_candidates(
    matrix: Array, inputs: Array, bits: int, rounds_inputs: bool
) -> Iterator[Rounding]:
    """Yields the roundings of an affine layer's matrix, judged on those rows of its inputs."""
    signal = _squares((inputs - inputs.mean(axis=0)) @ matrix).mean()
    for weights in _roundings(matrix, bits, rounds_inputs):
        variance = _error_variance(matrix, weights, inputs)
        yield Rounding(weights, float(np.sqrt(variance / signal)) if variance else 0.0)


def table_candidates(table: Array, bits: int) -> Iterator[Rounding]:
    """Yields the roundings of an embedding's table, with a step for each column."""
    for weight_bits in range(bits, 17, 8):
        weights = rounded(table, np.ones(len(table), np.float32), weight_bits, 0)
        variance = _squares(weights.as_floats() - table).sum()
        yield Rounding(weights, (variance / _squares(table).sum()) ** 0.5 if variance else 0.0)


def exact_candidate(matrix: Array) -> Rounding:
    """Returns a matrix of zeros and ones as it is, so that values pass through it unchanged."""
    factors, steps = (np.ones(size, np.float32) for size in matrix.shape)
    return Rounding(QuantizedWeights(matrix.astype(np.int8), steps, factors, 0), 0.0)
