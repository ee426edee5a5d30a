"""Checks the setting `bounds`, lays it out as the engine takes it, and enforces it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _checks
from .._data import Array
from .._engine import Layout, Model, aligned_zeros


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
# The start, the stop and the step, in the flat array, of one column's points in a grid.
Run = tuple[int, int, int]


def _bound_array(given: Any, unbounded: float) -> Array:
    """Returns a bound as an array of floats, with `unbounded` for each None."""
    array = np.asarray(given)
    if array.dtype == object:
        items = [unbounded if x is None else x for x in array.flat]
        array = np.reshape(items, array.shape)
    return array.astype(float)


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
            low, high = np.broadcast_arrays(_bound_array(low, -np.inf), _bound_array(high, np.inf))
        except (TypeError, ValueError):
            raise TypeError(
                f"bounds[{name!r}] must be a lower and an upper bound: numbers, arrays or None."
            ) from None
        if np.isnan(low).any() or np.isnan(high).any():
            raise ValueError(f"bounds[{name!r}] has a NaN. For no bound, use None or an infinity.")
        if not ((low <= high) & (low < np.inf) & (high > -np.inf)).all():
            raise ValueError(f"bounds[{name!r}] leaves some parameter no finite value.")
        checked[name] = low, high
    return checked


def _nearest(low: Array, high: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Rounds bounds to a dtype. An infinite one stays so, or clipping would hide a divergence."""
    largest = np.finfo(dtype).max
    return (
        np.where(low < -largest, -np.inf, low.clip(max=largest)).astype(dtype),
        np.where(high > largest, np.inf, high.clip(min=-largest)).astype(dtype),
    )


def _inward(low: Array, high: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Rounds bounds towards each other, wherever the dtype has a value between them."""
    near_low, near_high = _nearest(low, high, dtype)
    with np.errstate(over="ignore"):
        up, down = np.nextafter(near_low, np.inf), np.nextafter(near_high, -np.inf)
    inner_low = np.where(np.isfinite(near_low) & np.isfinite(up) & (near_low < low), up, near_low)
    inner_high = np.where(
        np.isfinite(near_high) & np.isfinite(down) & (near_high > high), down, near_high
    )
    has_room = inner_low <= inner_high
    return np.where(has_room, inner_low, near_low), np.where(has_room, inner_high, near_high)


def _ranges(bounds: Bounds, layout: Layout) -> dict[int, tuple[str, Array, Array]]:
    """Maps each bounded parameter's number to its name in `bounds`, and its two bounds."""
    ranges = {}
    for name in sorted(bounds, key=len):  # so that the closest name comes last
        if isinstance(pair := bounds[name], Ascending):
            continue
        for number in layout.numbers_of("bounds", name):
            parameter = layout.parameters[number]
            if parameter.tensor.is_statistic:
                if name == parameter.name:
                    raise ValueError(f"bounds names {name!r}, a statistic that cannot be bounded.")
                continue
            try:
                np.broadcast_to(pair[0], parameter.shape)
            except ValueError:
                raise ValueError(
                    f"bounds[{name!r}] has the shape {np.shape(pair[0])}, but {parameter.name} has "
                    f"{parameter.shape}."
                ) from None
            ranges[number] = name, *pair
    return ranges


def _ascending_runs(bounds: Bounds, layout: Layout) -> dict[Run, tuple[str, int]]:
    """Maps each run that must ascend to its name in `bounds`, and the number of its grid."""
    sizes: dict[int, int] = {}  # the number of functions of each column, by the grid's offset
    widths = [layout.inputs, *(x.width for x in layout.stages)]
    for before, stage in zip(widths, layout.stages, strict=False):
        if stage.kind == "grid_embedding":
            sizes |= {x.offset: (stage.width - before) // x.rows for x in stage.tensors}
    runs = {}
    for name, own in bounds.items():
        if not isinstance(own, Ascending):
            continue
        for number in layout.numbers_of("bounds", name):
            grid = layout.parameters[number]
            if grid.tensor.offset not in sizes or max(own.columns, default=0) >= grid.shape[1]:
                raise ValueError(
                    f"bounds[{name!r}] is {own}, which needs a GridEmbedding of those columns."
                )
            for column in own.columns:
                start = grid.tensor.offset + column * grid.tensor.stride
                runs[start, start + grid.shape[0], sizes[grid.tensor.offset]] = name, number
    return runs


def _points(flat: Array, run: Run) -> Array:
    """Returns a run as a (points, functions) view of a flat array."""
    start, stop, step = run
    return flat[start:stop].reshape(-1, step)


def _frozen_outside(name: str, parameter: str) -> ValueError:
    return ValueError(
        f"{parameter} is outside bounds[{name!r}], and cannot move because it is frozen or fixed. "
        "Let it train, set it within its bounds, or leave it out of bounds."
    )


class ParameterBounds:
    """The bounds of a model's trained parameters. A frozen one must be within its own already."""

    def __init__(self, bounds: Bounds, model: Model, frozen: Collection[int]) -> None:
        self._model, layout = model, model.layout
        # The lower bounds in the layout of the parameters, followed by the upper ones.
        self.flat = aligned_zeros(2 * layout.size, layout.dtype)
        self._low, self._high = self.flat.reshape(2, -1)
        self._low[:], self._high[:] = -np.inf, np.inf
        for number, (name, low, high) in _ranges(bounds, layout).items():
            parameter = layout.parameters[number]
            view = parameter.view
            if number not in frozen:
                view(self._low)[...], view(self._high)[...] = _inward(low, high, layout.dtype)
                continue
            (low, high), values = _nearest(low, high, layout.dtype), view(model.parameters)
            if ((values < low) | (values > high)).any():
                raise _frozen_outside(name, parameter.name)
        runs = _ascending_runs(bounds, layout)
        for run, (name, number) in runs.items():
            if number not in frozen:
                self._tighten(run, name)
            elif not self._ascends(run):
                raise _frozen_outside(name, layout.parameters[number].name)
        self.runs = tuple(sorted(x for x, (_, number) in runs.items() if number not in frozen))

    def _tighten(self, run: Run, name: str) -> None:
        """Makes a run's bounds ascend too, so that ordering its points keeps them within those."""
        low, high = _points(self._low, run), _points(self._high, run)[::-1]
        low[...], high[...] = np.maximum.accumulate(low), np.minimum.accumulate(high)
        if (low > high[::-1]).any():
            raise ValueError(f"bounds[{name!r}] cannot ascend within that grid's other bounds.")

    def _ascends(self, run: Run) -> bool:
        points = _points(self._model.parameters, run)
        return not (points[1:] < points[:-1]).any()

    def are_met(self) -> bool:
        """Returns whether the model's parameters are within the bounds."""
        values = self._model.parameters
        is_outside = (values < self._low) | (values > self._high)
        return not is_outside.any() and all(map(self._ascends, self.runs))

    def enforce(self) -> None:
        """Moves the model's parameters that are outside the bounds onto them."""
        if self.are_met():
            return
        values = self._model.parameters
        values.clip(self._low, self._high, out=values)
        for points in (_points(values, run) for run in self.runs):
            points[...] = np.maximum.accumulate(points)
        self._model.note_change()
