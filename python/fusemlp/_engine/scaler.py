"""What a model has learned of its data, beside its weights. `conversion` applies the scaling."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True, eq=False)
class Scaler:
    """A model's column labels, scaling and noise. It is replaced whole, and never written to."""

    columns: tuple[Label, ...] | None = None  # of the first frame that the model was fitted on
    inputs: Scaling | None = None
    targets: Scaling | None = None
    noise: Array | None = None  # each target's scale, where the output does not learn one
    stretch: Array | None = None  # widens each target's quantiles, where the output learns a spread
    is_unvalidated: bool = False  # the spread comes from rows that training may have memorised
    standardize: bool | str = False
    pending: tuple[str, ...] = ()  # which of "inputs" and "targets" the first fit may scale
    has_unit_inputs: bool = False  # the scaled columns are known to be of about unit size
    # With several heads, each has a scaler by its number, for all that concerns its targets.
    heads: Mapping[int, Scaler] = dataclasses.field(default_factory=dict)
    cost_unit: float = 1.0  # what a head's cost is divided by, if its targets cannot be scaled
    awaits_targets: bool = False  # no fit has had enough of this head's targets to fix their scale

    def of_head(self, head: HeadSlice) -> Scaler:
        return self if head.number is None else self.heads.get(head.number, _BLANK)

    def with_head(self, head: HeadSlice, **changes: Any) -> Scaler:
        own = self.of_head(head).replace(**changes)
        return own if head.number is None else self.replace(heads={**self.heads, head.number: own})

    @property
    def target_scalings(self) -> list[Scaling]:
        """The scalings of the output's targets, or of all the heads' that have one."""
        return [x.targets for x in (self, *self.heads.values()) if x.targets]

    def replace(self, **changes: Any) -> Scaler:
        return dataclasses.replace(self, **changes)

    @property
    def target_scale(self) -> Array | float:
        """What each real target is divided by."""
        return self.targets.scale if self.targets else 1.0

    def arrays(self) -> dict[str, Array]:
        """Returns copies of its arrays, by their names in a file and in `state_dict`."""
        spreads = {"noise": self.noise, "stretch": self.stretch}
        arrays = {name: array for name, array in spreads.items() if array is not None}
        flags = {"unvalidated": self.is_unvalidated, "awaits_targets": self.awaits_targets}
        arrays |= {name: np.ones(1) for name, is_set in flags.items() if is_set}
        if self.cost_unit != 1:
            arrays["cost_unit"] = np.array([self.cost_unit])
        for number, head in sorted(self.heads.items()):
            own = head.arrays().items()
            arrays |= {f"heads.{number}.{name.removeprefix(PREFIX)}": x for name, x in own}
        for name, scaling in (("input", self.inputs), ("target", self.targets)):
            if scaling is not None:
                arrays |= {f"{name}_shift": scaling.shift, f"{name}_scale": scaling.scale}
        return {PREFIX + name: array.copy() for name, array in arrays.items()}

    def with_arrays(
        self, layout: Layout, given: Mapping[str, Any]
    ) -> tuple[Scaler, dict[str, Any]]:
        """Returns a scaler with the given scaling and noise, and the arrays that are not those."""
        rest = dict(given)

        def take(name: str, size: int, is_size: bool = True) -> Array:
            if (name := PREFIX + name) not in rest:
                raise ValueError(f"The arrays lack {name!r}.")
            array = real_array(name, rest.pop(name)).astype(np.float64)
            least = 1e-308 if is_size else -np.inf
            if array.shape != (size,) or not ((array > least) & (array < np.inf)).all():
                kind = "finite positive" if is_size else "finite"
                raise ValueError(f"{name} must be {size} {kind} numbers.")
            return array

        def scaling(name: str, size: int) -> Scaling | None:
            if f"{PREFIX}{name}_scale" not in rest or not size:
                return None
            return Scaling(take(f"{name}_shift", size, False), take(f"{name}_scale", size))

        def flag(name: str) -> bool:
            return PREFIX + name in rest and bool(take(name, 1).any())

        def of_targets(output: Head, at: str) -> dict[str, Any]:
            width = 0 if output.location_outputs is None else output.engine_cost.target_width
            has_noise = f"{PREFIX}{at}noise" in rest and output.has_fixed_scale and width
            has_stretch = f"{PREFIX}{at}stretch" in rest and width
            has_unit = f"{PREFIX}{at}cost_unit" in rest and output.has_sized_targets and not width
            return {
                "noise": take(f"{at}noise", width) if has_noise else None,
                "stretch": take(f"{at}stretch", width) if has_stretch else None,
                "targets": scaling(f"{at}target", width),
                "is_unvalidated": flag(f"{at}unvalidated"),
                "cost_unit": float(take(f"{at}cost_unit", 1)[0]) if has_unit else 1.0,
                "awaits_targets": bool(at) and flag(f"{at}awaits_targets"),
            }

        scaler = self.replace(inputs=scaling("input", layout.inputs))
        for head in layout.heads:
            at = "" if head.number is None else f"heads.{head.number}."
            scaler = scaler.with_head(head, **of_targets(head.output, at))
        return scaler.replace(has_unit_inputs=self.has_unit_inputs and scaler.scales_as(self)), rest

    def scales_as(self, other: Scaler) -> bool:
        """Returns whether the two have equal shifts and scales."""
        return (
            self.cost_unit == other.cost_unit
            and all(
                a is b or (a is not None and b is not None and all(map(np.array_equal, a, b)))
                for a, b in ((self.inputs, other.inputs), (self.targets, other.targets))
            )
            and all(
                self.heads.get(x, _BLANK).scales_as(other.heads.get(x, _BLANK))
                for x in {*self.heads, *other.heads}
            )
        )


_BLANK = Scaler()
