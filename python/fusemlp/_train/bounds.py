"""Checks the setting `bounds`, and lays it out as the engine takes it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _checks
from .._data import Array
from .._engine import Layout, aligned_zeros


@dataclass(frozen=True)
class Ascending:
    """In `bounds`, keeps a `GridEmbedding`'s functions of these columns from falling."""

    columns: Sequence[int]

    def __post_init__(self) -> None:
        given = _checks.as_list("columns", self.columns)
        _checks.set_fields(
            self, columns=tuple(sorted({_checks.whole("A column", x, least=0) for x in given}))
        )


# Each name of a layer or a parameter has a lower and an upper bound.
Bounds = Mapping[str, tuple[Any, Any] | Ascending]


def checked_bounds(bounds: Any) -> Bounds:
    """Returns the bounds as arrays, with an infinity for None."""
    if not isinstance(bounds, Mapping) or not all(isinstance(x, str) for x in bounds):
        raise TypeError(f"bounds must be a dict such as {{'output': (0, None)}}, not {bounds!r}.")
    checked = dict(bounds)
    for name, pair in bounds.items():
        if isinstance(pair, Ascending):
            continue
        try:
            low, high = pair
            low, high = np.broadcast_arrays(
                np.array(-np.inf if low is None else low, float),
                np.array(np.inf if high is None else high, float),
            )
        except (TypeError, ValueError):
            raise TypeError(
                f"bounds[{name!r}] must be a lower and an upper bound: numbers, arrays or None."
            ) from None
        if not ((low <= high) & (low < np.inf) & (high > -np.inf)).all():
            raise ValueError(f"bounds[{name!r}] leaves some parameter no finite value.")
        checked[name] = low, high
    return checked


def flat_bounds(bounds: Bounds, layout: Layout) -> Array:
    """Returns the lower bounds in the layout of the parameters, followed by the upper ones."""
    flat = aligned_zeros(2 * layout.size, layout.dtype)
    flat[: layout.size], flat[layout.size :] = -np.inf, np.inf
    largest = np.finfo(layout.dtype).max
    for name in sorted(bounds, key=len):  # so that the closest name comes last
        if isinstance(pair := bounds[name], Ascending):
            continue
        for number in layout.numbers_of("bounds", name):
            parameter, (low, high) = layout.parameters[number], pair
            if parameter.tensor.is_statistic:
                continue
            try:
                # An infinite bound stays so, or clipping would hide a divergence.
                parameter.view(flat[: layout.size])[...] = np.where(
                    low < -largest, -np.inf, low.clip(max=largest)
                )
                parameter.view(flat[layout.size :])[...] = np.where(
                    high > largest, np.inf, high.clip(min=-largest)
                )
            except ValueError:
                raise ValueError(
                    f"bounds[{name!r}] has the shape {np.shape(low)}, but {parameter.name} has "
                    f"{parameter.shape}."
                ) from None
    return flat


def ascending_runs(
    bounds: Bounds, layout: Layout, frozen: Collection[int]
) -> tuple[tuple[int, int, int], ...]:
    """Returns the start, the stop and the step in the flat array of each grid that must ascend."""
    sizes: dict[int, int] = {}  # the number of functions of each column, by the grid's offset
    widths = [layout.inputs, *(x.width for x in layout.stages)]
    for before, stage in zip(widths, layout.stages, strict=False):
        if stage.kind == "grid_embedding":
            sizes |= {x.offset: (stage.width - before) // x.rows for x in stage.tensors}
    runs = set()
    for name, own in bounds.items():
        if not isinstance(own, Ascending):
            continue
        for number in layout.numbers_of("bounds", name):
            grid = layout.parameters[number]
            if grid.tensor.offset not in sizes or max(own.columns, default=0) >= grid.shape[1]:
                raise ValueError(
                    f"bounds[{name!r}] is {own}, which needs a GridEmbedding of those columns."
                )
            starts = (grid.tensor.offset + x * grid.tensor.stride for x in own.columns)
            runs |= {
                (x, x + grid.shape[0], sizes[grid.tensor.offset])
                for x in starts
                if number not in frozen
            }
    return tuple(sorted(runs))
