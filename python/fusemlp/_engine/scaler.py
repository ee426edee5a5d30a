"""What a model has learned of its data, beside its weights. `conversion` applies the scaling."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _checks
from .._data import Array, Label, Scaling, real_array
from .layout import Layout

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
        if self.is_unvalidated:
            arrays["unvalidated"] = np.ones(1)
        for name, scaling in (("input", self.inputs), ("target", self.targets)):
            if scaling is not None:
                arrays |= {f"{name}_shift": scaling.shift, f"{name}_scale": scaling.scale}
        return {PREFIX + name: array.copy() for name, array in arrays.items()}

    def with_arrays(
        self, layout: Layout, given: Mapping[str, Any]
    ) -> tuple[Scaler, dict[str, Any]]:
        """Returns a scaler with the given scaling and noise, and the arrays that are not those."""
        rest, output = dict(given), layout.output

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

        width = 0 if output.location_outputs is None else output.engine_cost.target_width
        has_noise = PREFIX + "noise" in rest and output.has_fixed_scale
        noise = take("noise", width) if has_noise else None
        stretch = take("stretch", width) if PREFIX + "stretch" in rest and width else None
        inputs, targets = scaling("input", layout.inputs), scaling("target", width)
        is_unvalidated = PREFIX + "unvalidated" in rest and take("unvalidated", 1).any()
        scaler = self.replace(inputs=inputs, targets=targets, noise=noise, stretch=stretch)
        is_unit = self.has_unit_inputs and scaler.scales_as(self)
        return scaler.replace(is_unvalidated=bool(is_unvalidated), has_unit_inputs=is_unit), rest

    def scales_as(self, other: Scaler) -> bool:
        """Returns whether the two have equal shifts and scales."""
        return all(
            a is b or (a is not None and b is not None and all(map(np.array_equal, a, b)))
            for a, b in ((self.inputs, other.inputs), (self.targets, other.targets))
        )
