"""What a model has learned of its data, beside its weights. `conversion` applies the scaling."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import _checks
from .._data import Array, Label, Scaling, real_array
from .layout import Head, HeadSlice, Layout

PREFIX = "scaling."


def checked_standardize(given: Any) -> bool | str:
    if not isinstance(given, str):
        return _checks.flag("standardize", given)
    if given != "auto":
        raise ValueError(f"standardize must be 'auto', True or False, not {given!r}.")
    return given


def _are_equal(a: Scaling | None, b: Scaling | None) -> bool:
    return a is b or (a is not None and b is not None and all(map(np.array_equal, a, b)))


def _prefix_of(number: int | None) -> str:
    """Returns how the names of a head's arrays begin."""
    return PREFIX if number is None else f"{PREFIX}heads.{number}."


def _scaling_arrays(name: str, scaling: Scaling | None) -> dict[str, Array]:
    return {f"{name}_shift": scaling.shift, f"{name}_scale": scaling.scale} if scaling else {}


class _ArrayReader(NamedTuple):
    """Checks the arrays whose names begin with `prefix`, and removes them from `arrays`."""

    arrays: dict[str, Any]
    prefix: str

    def take(self, name: str, size: int, is_positive: bool = True) -> Array:
        if (name := self.prefix + name) not in self.arrays:
            raise ValueError(f"The arrays lack {name!r}.")
        array = real_array(name, self.arrays.pop(name)).astype(np.float64)
        least = 1e-308 if is_positive else -np.inf
        if array.shape != (size,) or not ((array > least) & (array < np.inf)).all():
            kind = "finite positive" if is_positive else "finite"
            raise ValueError(f"{name} must be {size} {kind} numbers.")
        return array

    def optional(self, name: str, size: int) -> Array | None:
        """Takes an array if it is there. A size of 0 leaves it, as one that has no place."""
        return self.take(name, size) if size and self.prefix + name in self.arrays else None

    def scaling(self, name: str, size: int) -> Scaling | None:
        scale = self.optional(f"{name}_scale", size)
        return None if scale is None else Scaling(self.take(f"{name}_shift", size, False), scale)

    def flag(self, name: str) -> bool:
        return self.optional(name, 1) is not None


@dataclass(frozen=True, eq=False)
class TargetScaler:
    """The column labels, scaling and noise of the targets of one head, or of the only output."""

    columns: tuple[Label, ...] | None = None  # of the first frame of several that it was fitted on
    targets: Scaling | None = None
    noise: Array | None = None  # each target's scale, where the output does not learn one
    stretch: Array | None = None  # widens each target's quantiles, where the output learns a spread
    is_unvalidated: bool = False  # the spread comes from rows that training may have memorised
    cost_unit: float = 1.0  # what the cost is divided by, if the targets cannot be scaled
    awaits_targets: bool = False  # the model has trained, but this head's scaling is not settled

    @property
    def target_scale(self) -> Array | float:
        """What each real target is divided by."""
        return self.targets.scale if self.targets else 1.0

    def arrays(self) -> dict[str, Array]:
        """Returns the fields that are not at their defaults, apart from the labels."""
        spreads = {"noise": self.noise, "stretch": self.stretch}
        arrays = {name: array for name, array in spreads.items() if array is not None}
        flags = {"unvalidated": self.is_unvalidated, "awaits_targets": self.awaits_targets}
        arrays |= {name: np.ones(1) for name, is_set in flags.items() if is_set}
        if self.cost_unit != 1:
            arrays["cost_unit"] = np.array([self.cost_unit])
        return arrays | _scaling_arrays("target", self.targets)

    def with_arrays(self, output: Head, reader: _ArrayReader) -> TargetScaler:
        """Reads back what `arrays` gave for that output."""
        width = 0 if output.location_outputs is None else output.engine_cost.target_width
        unit = reader.optional("cost_unit", int(output.has_sized_targets and not width))
        return TargetScaler(
            self.columns,
            targets=reader.scaling("target", width),
            noise=reader.optional("noise", width if output.has_fixed_scale else 0),
            stretch=reader.optional("stretch", width),
            is_unvalidated=reader.flag("unvalidated"),
            cost_unit=1.0 if unit is None else float(unit[0]),
            awaits_targets=reader.flag("awaits_targets"),
        )

    def scales_as(self, other: TargetScaler) -> bool:
        return self.cost_unit == other.cost_unit and _are_equal(self.targets, other.targets)


_BLANK = TargetScaler()


@dataclass(frozen=True, eq=False)
class Scaler:
    """A model's column labels, scaling and noise. It is replaced whole, and never written to."""

    columns: tuple[Label, ...] | None = None  # of the first frame that the model was fitted on
    inputs: Scaling | None = None
    standardize: bool | str = False
    pending: tuple[str, ...] = ()  # which of "inputs" and "targets" the first fit may scale
    has_unit_inputs: bool = False  # the scaled columns are known to be of about unit size
    heads: Mapping[int | None, TargetScaler] = dataclasses.field(default_factory=dict)  # by number

    def replace(self, **changes: Any) -> Scaler:
        return dataclasses.replace(self, **changes)

    def of_head(self, head: HeadSlice) -> TargetScaler:
        return self.heads.get(head.number, _BLANK)

    def with_head(self, head: HeadSlice, **changes: Any) -> Scaler:
        own = dataclasses.replace(self.of_head(head), **changes)
        return self.replace(heads={**self.heads, head.number: own})

    @property
    def target_scalings(self) -> list[Scaling]:
        """The scalings of the targets of all the heads that have one."""
        return [x.targets for x in self.heads.values() if x.targets]

    @property
    def awaits_targets(self) -> bool:
        """Whether the model has trained, but some head's scaling is not settled."""
        return any(x.awaits_targets for x in self.heads.values())

    def arrays(self) -> dict[str, Array]:
        """Returns copies of its arrays, by their names in a file and in `state_dict`."""
        arrays = _scaling_arrays(PREFIX + "input", self.inputs)
        for number, head in sorted(self.heads.items()):
            arrays |= {_prefix_of(number) + name: x for name, x in head.arrays().items()}
        return {name: array.copy() for name, array in arrays.items()}

    def with_arrays(
        self, layout: Layout, given: Mapping[str, Any]
    ) -> tuple[Scaler, dict[str, Any]]:
        """Returns a scaler with the given scaling and noise, and the arrays that are not those."""
        rest = dict(given)
        inputs = _ArrayReader(rest, PREFIX).scaling("input", layout.inputs)
        heads = {
            x.number: self.of_head(x).with_arrays(
                x.output, _ArrayReader(rest, _prefix_of(x.number))
            )
            for x in layout.heads
        }
        scaler = self.replace(inputs=inputs, heads=heads)
        return scaler.replace(has_unit_inputs=self.has_unit_inputs and scaler.scales_as(self)), rest

    def with_labels_of(self, other: Scaler, layout: Layout) -> Scaler:
        """Takes the other's column labels wherever this scaler has none."""
        scaler = self.replace(columns=self.columns or other.columns)
        for head in layout.heads:
            if (columns := other.of_head(head).columns) and not self.of_head(head).columns:
                scaler = scaler.with_head(head, columns=columns)
        return scaler

    def scales_as(self, other: Scaler) -> bool:
        """Returns whether the two have equal shifts, scales and units of cost."""
        return self is other or (
            _are_equal(self.inputs, other.inputs)
            and all(
                self.heads.get(x, _BLANK).scales_as(other.heads.get(x, _BLANK))
                for x in {*self.heads, *other.heads}
            )
        )
