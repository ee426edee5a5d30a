"""The domain, and points drawn from it and from its faces."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import sympy as sp
from scipy import ndimage
from sympy.core.function import AppliedUndef
from sympy.logic.boolalg import Boolean

from ._expressions import Array, Compiled, check_symbols

# A region that none of this many points falls in counts as empty.
_MOST_DRAWS = 2**20
# Holes are looked for on a grid of about this many cells, which is too coarse for more axes.
_CELLS, _MOST_AXES = 2**18, 3


def real_numbers(name: str, given: Any) -> Array:
    """Converts a number or an array, of SymPy's or of any other kind."""
    try:
        if np.ma.is_masked(given) or np.asarray(given).dtype.kind not in "biufO":
            raise TypeError
        array = np.array(given, float)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be given in real numbers, not as {given!r}.") from None
    if not np.isfinite(array).all():
        raise ValueError(f"{name} has a NaN or an infinity.")
    return array


def by_symbol(name: str, given: Any) -> dict[Any, Array]:
    if not isinstance(given, Mapping) or not all(isinstance(x, sp.Symbol) for x in given):
        raise TypeError(f"{name} must be a dict whose keys are SymPy symbols, not {given!r}.")
    return {x: real_numbers(f"{name}[{x}]", value) for x, value in given.items()}


def _even_points(count: int, dimensions: int, rng: np.random.Generator) -> Array:
    """Returns a Kronecker sequence on the generalized golden ratio, shifted at random."""
    ratio = 2.0
    for _ in range(50):
        ratio = (1 + ratio) ** (1 / (dimensions + 1))
    steps = ratio ** -np.arange(1.0, dimensions + 1)
    return (rng.random(dimensions) + np.arange(count)[:, None] * steps) % 1


class Domain:
    """A box, or the part of it where `inside` holds."""

    def __init__(self, box: Any, inside: Any) -> None:
        ranges = by_symbol("domain", box)
        if not ranges:
            raise ValueError("The domain is empty. Give each variable a range, as in {x: (0, 1)}.")
        for symbol, ends in ranges.items():
            if ends.shape != (2,):
                raise ValueError(f"domain[{symbol}] must be a pair (low, high), not {box[symbol]}.")
            if ends[0] >= ends[1]:
                raise ValueError(f"The domain is empty: {symbol} runs from {ends[0]} to {ends[1]}.")
            if (symbol.is_nonnegative and ends[0] < 0) or (symbol.is_nonpositive and ends[1] > 0):
                raise ValueError(
                    f"{symbol} runs from {ends[0]} to {ends[1]}, but SymPy has simplified with an "
                    "assumption about its sign. Make the symbol with real=True alone."
                )
        self.variables = list(ranges)
        self.low, self.high = np.transpose(list(ranges.values()))
        self.curved: set[int] = set()  # the variables that `inside` reads
        self._inside = None
        if inside is not None:
            if not isinstance(inside, Boolean) or inside.is_Symbol or inside.has(AppliedUndef):
                raise TypeError(f"inside must be an inequality in the variables, not {inside!r}.")
            check_symbols(inside, self.variables)
            self.curved = {i for i, x in enumerate(self.variables) if inside.has(x)}
            self._inside = Compiled("inside", self.variables, [inside])
            if not len(self.draw(1, np.random.default_rng(0), {})):
                raise ValueError(f"The domain is empty: {inside} holds nowhere in the box.")

    @property
    def centre(self) -> Array:
        return (self.low + self.high) / 2

    @property
    def radius(self) -> Array:
        return (self.high - self.low) / 2

    def shrunk(self, variable: int, end: float, share: float) -> Domain:
        """Returns the part that has a share of a variable's range, next to one of its ends."""
        part = copy.copy(self)
        part.low, part.high = self.low.copy(), self.high.copy()
        for bound in (part.low, part.high):
            bound[variable] = end + share * (bound[variable] - end)
        return part

    def contains(self, X: Array) -> Array:
        """Tells which points of the box are in the domain. Its faces count as just within it."""
        if self._inside is None:
            return np.ones(len(X), bool)
        margin = 1e-9 * self.radius
        return self._inside(*np.clip(X, self.low + margin, self.high - margin).T)[:, 0] > 0

    def hole_without(self, X: Array, axes: list[int]) -> Array | None:
        """Returns a place in a hole that is not the nearest edge of any point, if there is one.

        It looks at the section along `axes` through the middle of the box.
        """
        if len(axes) > _MOST_AXES:
            return None
        count = int(_CELLS ** (1 / len(axes)))
        widths, shape = 2 * self.radius[axes] / count, (count,) * len(axes)
        grid = np.tile(self.centre, (*shape, 1))
        grid[..., axes] = self.low[axes] + widths * (np.moveaxis(np.indices(shape), 0, -1) + 0.5)
        is_inside = self.contains(grid.reshape(-1, len(self.variables))).reshape(shape)
        is_outside = np.pad(~is_inside, 1, constant_values=True)
        labels = ndimage.label(is_outside, np.ones((3,) * len(axes)))[0]
        nearest = labels[tuple(ndimage.distance_transform_edt(~is_outside, return_indices=True)[1])]
        cells = ((X - self.low)[:, axes] / widths + 1).astype(int)
        is_bare = ~np.isin(labels, [labels.flat[0], *nearest[tuple(cells.T)]])
        # The grid breaks the tip of a thin notch into specks, which erosion removes.
        found = np.argwhere(ndimage.binary_erosion(is_outside) & is_bare)
        return grid[tuple(found[len(found) // 2] - 1)] if len(found) else None

    def draw(self, count: int, rng: np.random.Generator, fixed: Mapping[int, float]) -> Array:
        """Returns up to `count` points with some fixed coordinates, denser near the box's faces."""
        free = [i for i in range(len(self.variables)) if i not in fixed]
        draws = count
        while True:
            even = 2 * _even_points(draws, len(free), rng) - 1
            X = np.empty((draws, len(self.variables)))
            X[:, free] = self.centre[free] + self.radius[free] * (
                0.25 * even + 0.75 * np.sin(math.pi / 2 * even)
            )
            X[:, list(fixed)] = list(fixed.values())
            # A point on a curved edge may round to either side of it.
            X = X[self.contains(X)] if self.curved.intersection(free) or not fixed else X
            if len(X) >= count or draws >= _MOST_DRAWS:
                return X[:count]
            draws = min(int(1.2 * draws * (count + 1) / (len(X) + 0.5)), _MOST_DRAWS)
