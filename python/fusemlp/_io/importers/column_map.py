"""Picks, scales and shifts columns."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._data import Array

# The relative error that a few operations in float64 leave.
_ROUNDING = 8 * np.finfo(np.float64).eps


class ColumnMap(NamedTuple):
    """x[:, columns] * scale + shift, for an x with `inputs` columns."""

    inputs: int
    columns: Array
    scale: Array
    shift: Array

    @classmethod
    def of(cls, width: int, scale: Array | float = 1.0, shift: Array | float = 0.0) -> ColumnMap:
        return cls(width, np.arange(width), np.full(width, scale), np.full(width, shift))

    @classmethod
    def picking(cls, inputs: int, columns: Array) -> ColumnMap:
        """Returns the map that picks those columns, with zeros for a column of -1."""
        return cls(inputs, np.maximum(columns, 0), 1.0 * (columns >= 0), np.zeros(len(columns)))

    def __call__(self, x: Array) -> Array:
        return x[..., self.columns] * self.scale + self.shift

    def then(self, other: ColumnMap) -> ColumnMap:
        """Composes two maps. A scaling and its inverse give exactly the identity."""
        scale, shift = self.scale[other.columns] * other.scale, other(self.shift)
        scale = np.where(abs(abs(scale) - 1) < _ROUNDING, np.sign(scale), scale)
        shift = np.where(abs(shift) < _ROUNDING * abs(other.shift), 0.0, shift)
        return ColumnMap(self.inputs, self.columns[other.columns], scale, shift)

    def beside(self, other: ColumnMap) -> ColumnMap:
        """The map that applies this one to the first columns, and the other to the rest."""
        moved = other._replace(columns=other.columns + self.inputs)
        arrays = map(np.concatenate, zip(self[1:], moved[1:], strict=True))
        return ColumnMap(self.inputs + other.inputs, *arrays)

    def placed(self, values: Array, default: float) -> Array:
        """Moves a value for each result to the input that it is picked from."""
        result = np.full(self.inputs, default)
        result[self.columns] = values
        return result

    def then_matrix(self, weight: Array) -> tuple[Array, Array]:
        """Returns the weight and the bias of x -> self(x) @ weight."""
        result = np.zeros((self.inputs, weight.shape[1]))
        np.add.at(result, self.columns, weight * self.scale[:, None])
        return result, self.shift @ weight

    def split(self, scale: Array, shift: Array | float = 0.0) -> tuple[ColumnMap, ColumnMap]:
        """Factors the map into two, of which the second has that scale and shift."""
        first = self._replace(scale=self.scale / scale, shift=(self.shift - shift) / scale)
        return first, ColumnMap.of(len(scale), scale, shift)

    @property
    def sizes(self) -> Array:
        """The magnitude of each column's factor, or 1 for a constant column."""
        return np.where(self.scale != 0, abs(self.scale), 1.0)

    @property
    def gains(self) -> Array:
        """The magnitude of the largest factor on each input, which is 0 for an unused one."""
        gains = np.zeros(self.inputs)
        np.maximum.at(gains, self.columns, abs(self.scale))
        return gains

    @property
    def repeats_columns(self) -> bool:
        return len(set(self.columns)) < len(self.columns)

    @property
    def is_diagonal(self) -> bool:
        return np.array_equal(self.columns, np.arange(self.inputs))

    @property
    def is_identity(self) -> bool:
        return self.is_diagonal and bool((self.scale == 1).all()) and not self.shift.any()
