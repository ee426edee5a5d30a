"""Layers that work on each column of a table by itself. They usually come first.

Each has a `rate_factor`, which multiplies the learning rate of its parameters.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from . import _checks
from ._engine import Layout, Stage
from .initializers import Initializer, Normal, Uniform
from .layers import Layer

_MAX_GRIDS = 16


def _rate_factor(value: float) -> float:
    return _checks.number("rate_factor", value, least=0)


def _require_columns(name: str, count: int, layout: Layout) -> None:
    if count > layout.width:
        raise ValueError(f"{name} embeds {count} columns, but it is given only {layout.width}.")


@dataclass(frozen=True)
class Scale(Layer):
    """Multiplies each column by a learned number, which starts at 1, for soft feature selection."""

    rate_factor: float = 1.0

    def __post_init__(self) -> None:
        _checks.set_fields(self, rate_factor=_rate_factor(self.rate_factor))

    def _build(self, layout: Layout, name: str) -> None:
        shape = (layout.width,)
        scale = layout.add_parameter(f"{name}.scale", shape, 1.0, rate_factor=self.rate_factor)
        layout.add_stage(Stage("scale", layout.width, (scale,)))


@dataclass(frozen=True)
class CategoryEmbedding(Layer):
    """Replaces the last len(counts) columns, which hold category codes, by learned vectors.

    Column i has the codes 0 to counts[i] - 1, and becomes min(size, counts[i]) values. The code -1
    stands for an unknown category and becomes zeros. A value that is not a code also becomes zeros,
    but training refuses such values if this is the first layer.
    """

    counts: Sequence[int]
    size: int = 8
    _: KW_ONLY
    rate_factor: float = 1.0

    def __post_init__(self) -> None:
        if np.ndim(self.counts) != 1 or len(self.counts) == 0:
            raise ValueError(f"counts must list each column's categories, not {self.counts!r}.")
        _checks.set_fields(
            self,
            counts=tuple(_checks.width("A count of categories", x) for x in self.counts),
            size=_checks.width("size", self.size),
            rate_factor=_rate_factor(self.rate_factor),
        )

    def _build(self, layout: Layout, name: str) -> None:
        _require_columns(name, len(self.counts), layout)
        if not layout.has_product and layout.width == layout.inputs and not layout.code_counts:
            layout.code_counts = tuple(self.counts)
        tables = tuple(
            layout.add_parameter(
                f"{name}.table{index}",
                (count, min(self.size, count)),
                Normal(0.3),
                rate_factor=self.rate_factor,
            )
            for index, count in enumerate(self.counts)
        )
        width = layout.width + sum(table.columns - 1 for table in tables)
        layout.add_stage(Stage("category_embedding", width, tables))


@dataclass(frozen=True)
class _NumberEmbedding(Layer):
    """Appends the `size` values map @ f(rate * x + offset) for each of the first `columns` x."""

    columns: int
    size: int = 3
    features: int = 16
    _: KW_ONLY
    rate_factor: float = 1.0

    def __post_init__(self) -> None:
        sizes = {x: _checks.width(x, getattr(self, x)) for x in ("columns", "size", "features")}
        _checks.set_fields(self, **sizes, rate_factor=_rate_factor(self.rate_factor))

    def _add_stage(
        self, layout: Layout, name: str, f: str, rate: Initializer, offset: Initializer
    ) -> None:
        _require_columns(name, self.columns, layout)
        appended = self.columns * self.size
        # The rates and offsets of waves are learned, but those of linear pieces are fixed.
        inner = self.rate_factor if f == "sin" else 0.0
        tensors = tuple(
            layout.add_parameter(f"{name}.{part}", (rows, self.features), init, rate_factor=factor)
            for part, rows, init, factor in (
                ("rate", self.columns, rate, inner),
                ("offset", self.columns, offset, inner),
                ("map", appended, Uniform(1 / math.sqrt(self.features)), self.rate_factor),
            )
        )
        layout.add_stage(Stage("number_embedding", layout.width + appended, tensors, f))


@dataclass(frozen=True)
class PeriodicEmbedding(_NumberEmbedding):
    """Appends `size` learned mixtures of `features` waves for each of the first `columns` columns.

    A wave is sin(rate * x + offset), with a learned rate and offset. The initial rates are normal,
    with standard deviation 2 pi `frequency` (Gorishniy, Rubachev and Babenko, 2022).
    """

    _: KW_ONLY
    frequency: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.set_fields(self, frequency=_checks.number("frequency", self.frequency, above=0))

    def _build(self, layout: Layout, name: str) -> None:
        self._add_stage(layout, name, "sin", Normal(math.tau * self.frequency), Uniform(math.pi))


@dataclass(frozen=True)
class PiecewiseEmbedding(_NumberEmbedding):
    """Appends `size` learned piecewise-linear functions of each of the first `columns` columns.

    They have `features` equal pieces between -1 and 1, and are flat outside. Map each column's
    quantiles evenly to that range first (Gorishniy, Rubachev and Babenko, 2022).
    """

    def _build(self, layout: Layout, name: str) -> None:
        # With these offsets, feature k rises from -1 to 1 over piece k.
        def offsets(_: object, shape: tuple[int, ...]) -> object:
            return np.broadcast_to(self.features - 1 - 2 * np.arange(self.features), shape)

        self._add_stage(layout, name, "hard_tanh", self.features, offsets)


@dataclass(frozen=True)
class GridEmbedding(Layer):
    """Appends `size` learned piecewise-linear functions of each of the first `columns` columns.

    Each function is a sum over evenly spaced grids from -1 to 1, and is flat outside that range.
    `pieces` lists each grid's number of pieces: coarse grids learn trends, and fine ones details.
    A row reads two points of each grid, however fine the grid is. `std` is the standard deviation
    of the initial values. It and `rate_factor` may list a number for each grid. The points count as
    weights, so penalties and weight decay flatten the functions.
    """

    columns: int
    size: int = 4
    pieces: Sequence[int] = (4, 16)
    _: KW_ONLY
    std: float | Sequence[float] = 0.5
    rate_factor: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        if np.ndim(self.pieces) != 1 or not 0 < len(self.pieces) <= _MAX_GRIDS:
            raise ValueError(f"pieces must list 1 to {_MAX_GRIDS} grids, not be {self.pieces!r}.")
        _checks.set_fields(
            self,
            columns=_checks.width("columns", self.columns),
            size=_checks.width("size", self.size),
            pieces=tuple(_checks.width("A number of pieces", x) for x in self.pieces),
            std=self._for_each_grid("std"),
            rate_factor=self._for_each_grid("rate_factor"),
        )
        _checks.width("size times the points of a grid", self.size * (max(self.pieces) + 1))

    def _for_each_grid(self, name: str) -> tuple[float, ...]:
        given = getattr(self, name)
        if np.shape(given) not in ((), (len(self.pieces),)):
            raise ValueError(f"{name} must be a number, or one for each grid, not {given!r}.")
        values = given if np.ndim(given) else [given] * len(self.pieces)
        return tuple(_checks.number(name, x, least=0) for x in values)

    def _build(self, layout: Layout, name: str) -> None:
        _require_columns(name, self.columns, layout)
        settings = zip(self.pieces, *map(self._for_each_grid, ("std", "rate_factor")), strict=True)
        grids = tuple(
            layout.add_parameter(
                f"{name}.grid{index}.weight",
                ((pieces + 1) * self.size, self.columns),
                Normal(std),
                is_weight=True,
                transposed=True,
                rate_factor=factor,
            )
            for index, (pieces, std, factor) in enumerate(settings)
        )
        layout.add_stage(Stage("grid_embedding", layout.width + self.columns * self.size, grids))
