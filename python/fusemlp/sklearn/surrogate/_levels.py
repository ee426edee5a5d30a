"""The uncertainty between the levels of an input, which no row that is left out can show.

On a grid, other rows have a row's level of each input, so it is easy to predict however the
function bends between the levels. The same holds across a direction in which the rows hardly vary,
as when two inputs always moved together.

So each such axis has a Gaussian process that is known to be zero at its levels. With the kernel
sech(a - b), its deviation at x is the product of |tanh(x - level)| over the levels. That is zero at
each level, and negligible between many levels.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .._types import Array
from ._design import Design

# These are in standard deviations of an input: the kernel's length, the width within which values
# count as one level, and the spread under which the rows hardly vary in a direction.
_LENGTH, _LEVEL_WIDTH, _THIN = 1.25, 0.05, 0.1
# With fewer rows than this for each input, any design has such directions.
_ROWS_AN_INPUT = 2


def _thin_directions(X: Array) -> Array:
    """Returns columns of orthonormal combinations of the varying inputs that hardly vary."""
    varies = np.ptp(X, axis=0) > 0
    if len(X) < _ROWS_AN_INPUT * varies.sum():
        return np.zeros((X.shape[1], 0))
    centred = (X - X.mean(axis=0))[:, varies]
    spreads, directions = np.linalg.eigh(centred.T @ centred / len(X))
    return np.eye(X.shape[1])[:, varies] @ directions[:, spreads < _THIN**2]


def _deviations(x: Array, values: Array) -> Array:
    """Returns the process's deviation at each x, given the rows' values on its axis."""
    values = np.unique(values)
    bins = np.floor((values - values[0]) / _LEVEL_WIDTH)
    levels = values[np.unique(bins, return_index=True)[1]]
    distances = abs(x[:, None] - levels)
    # Any value of a level stands for it, so that the deviation is zero at every row.
    after = np.searchsorted(values, x).clip(max=len(values) - 1)
    nearest = np.minimum(abs(x - values[after]), abs(x - values[after - 1]))
    distances[np.arange(len(x)), distances.argmin(axis=1)] = nearest
    return np.tanh(distances / _LENGTH).prod(axis=1)


@dataclass
class Levels:
    """The processes along the inputs, and along the directions in which the rows hardly vary."""

    thin: Array  # (inputs, directions)
    powers: Array  # for each input, and then each direction: 2 if its derivatives are known, or 1
    variance: Array  # of each target along one axis, far from all the levels

    @classmethod
    def of(cls, design: Design) -> Levels:
        thin, has_slopes = _thin_directions(design.X), np.zeros(design.X.shape[1], bool)
        if design.jacobian is not None:
            has_slopes = np.isnan(design.jacobian).mean(axis=(0, 1)) < 0.5
        has_slopes = np.append(has_slopes, ~has_slopes @ thin**2 < _THIN**2)
        variance = np.average(design.y**2, 0, design.weights) / design.varying_inputs
        return cls(thin, 1.0 + has_slopes, variance)

    def _axes(self, places: Array, rows: Array) -> Iterator[tuple[Array, Array]]:
        """Yields the places' coordinates on each axis, and their deviations."""
        new, old = (np.hstack([x, x @ self.thin]).T for x in (places, rows))
        for x, values, power in zip(new, old, self.powers, strict=True):
            yield x, _deviations(x, values) ** power

    def variances(self, places: Array, rows: Array) -> Array:
        """Returns (places, targets), given the rows of training."""
        return np.outer(sum(size**2 for _, size in self._axes(places, rows)), self.variance)

    def covariances(self, places: Array, rows: Array) -> Array:
        """Returns (places, places, targets)."""
        total = np.zeros((len(places), len(places)))
        for x, size in self._axes(places, rows):
            decay = np.exp(-abs(x[:, None] - x) / _LENGTH)
            total += np.outer(size, size) * 2 * decay / (1 + decay**2)
        return total[..., None] * self.variance
