"""What stands between the user's data and the network."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _checks
from .._data import BLOCK_BYTES, Array, Cost, Dataset, DenseMatrix, Label, Scaling, cast, real_array
from .layout import Layout
from .special import softplus

PREFIX = "scaling."


def checked_standardize(given: Any) -> bool | str:
    if not isinstance(given, str):
        return _checks.flag("standardize", given)
    if given != "auto":
        raise ValueError(f"standardize must be 'auto', True or False, not {given!r}.")
    return given


@dataclass(frozen=True, eq=False)
class Scaler:
    """It is replaced whole, and nothing writes into its arrays."""

    columns: tuple[Label, ...] | None = None  # of the first frame that the model was fitted on
    inputs: Scaling | None = None
    targets: Scaling | None = None
    noise: Array | None = None  # each target's scale, where the output does not learn one
    is_unvalidated: bool = False  # the spread comes from rows that training may have memorised
    standardize: bool | str = False
    pending: tuple[str, ...] = ()  # which of "inputs" and "targets" the first fit may scale

    def replace(self, **changes: Any) -> Scaler:
        return dataclasses.replace(self, **changes)

    def arrays(self) -> dict[str, Array]:
        """Those that it has, by their names in a file and in `state_dict`."""
        arrays = {} if self.noise is None else {"noise": self.noise}
        if self.is_unvalidated:
            arrays["unvalidated"] = np.ones(1)
        for name, scaling in (("input", self.inputs), ("target", self.targets)):
            if scaling is not None:
                arrays |= {f"{name}_shift": scaling.shift, f"{name}_scale": scaling.scale}
        return {PREFIX + name: array.copy() for name, array in arrays.items()}

    def with_arrays(
        self, layout: Layout, given: Mapping[str, Any]
    ) -> tuple[Scaler, dict[str, Any]]:
        """The reverse. It also returns the arrays that are not its own."""
        rest, output = dict(given), layout.output

        def take(name: str, size: int, is_size: bool = True) -> Array:
            if (name := PREFIX + name) not in rest:
                raise ValueError(f"The arrays lack {name!r}.")
            array = real_array(name, rest.pop(name)).astype(np.float64)
            least = 1e-308 if is_size else -np.inf
            if array.shape != (size,) or not ((array > least) & (array < np.inf)).all():
                raise ValueError(f"{name} must be {size} finite{' positive' * is_size} numbers.")
            return array

        def scaling(name: str, size: int) -> Scaling | None:
            if f"{PREFIX}{name}_scale" not in rest or not size:
                return None
            return Scaling(take(f"{name}_shift", size, False), take(f"{name}_scale", size))

        width = output.engine_cost.target_width * (output.location_outputs is not None)
        has_noise = PREFIX + "noise" in rest and output.has_fixed_scale
        noise = take("noise", width) if has_noise else None
        inputs, targets = scaling("input", layout.inputs), scaling("target", width)
        is_unvalidated = PREFIX + "unvalidated" in rest and take("unvalidated", 1).any()
        scaler = self.replace(inputs=inputs, targets=targets, noise=noise)
        return scaler.replace(is_unvalidated=bool(is_unvalidated)), rest

    def scales_as(self, other: Scaler) -> bool:
        return all(
            a is b or (a is not None and b is not None and all(map(np.array_equal, a, b)))
            for a, b in ((self.inputs, other.inputs), (self.targets, other.targets))
        )


class TargetScaling:
    """Scaled targets, their cost, and the way back for the linear outputs.

    Those that are locations are stretched and shifted. One that goes through a softplus, to give a
    scale or a step between quantiles, becomes the number whose softplus is in the user's units.
    """

    def __init__(self, layout: Layout, scaling: Scaling) -> None:
        self.scaling, self._dtype = scaling, layout.dtype
        locations, width, count = layout.output.location_outputs, layout.width, len(scaling.scale)
        self.shift, self.factor = np.zeros(width), np.ones(width)
        repeats = (locations.stop - locations.start) // count
        self.shift[locations], self.factor[locations] = (np.tile(x, repeats) for x in scaling)
        self.soft = slice(locations.stop, None)
        self.soft_scale = np.tile(scaling.scale, (width - locations.stop) // count)
        self.cost = self._cost(layout.output)
        # The gradient of the reported cost over that of the trained one, for the largest target.
        slope = self.cost.by_target[2 * count + int(scaling.scale.argmax())]
        self.gradient_unit = float(np.clip(self.cost.factor / slope, 1e-300, 1e300))

    @np.errstate(all="ignore")
    def _cost(self, output: Any) -> Cost:
        scale, degree = self.scaling.scale, output.cost_degree
        lengths = np.clip(output.length_setting(scale) / scale, 1e-12, 1e30)
        # Huber's slope is at most its length, which must not be lost beside Adam's epsilon.
        slopes = 1 / np.minimum(lengths, 1) if degree == 2 else np.ones(len(scale))
        table = np.concatenate([lengths, (scale / scale.max()) ** degree, slopes])
        return output.engine_cost._replace(
            by_target=tuple(table.tolist()),
            factor=float(scale.max() ** degree),
            offset=0.0 if degree else float(np.log(scale).sum()),
        )

    def targets(self, y: Array) -> Array:
        """From (rows, targets) in the user's units."""
        result, rows = np.empty(y.shape, self._dtype), max(1, BLOCK_BYTES // 8 // y.shape[1])
        with np.errstate(over="ignore"):
            for first in range(0, len(y), rows):
                block = y[first : first + rows]
                result[first : first + rows] = (block - self.scaling.shift) / self.scaling.scale
        return result

    def data(self, data: Dataset) -> Dataset:
        targets = DenseMatrix(data.targets.name, self.targets(data.targets.array), self._dtype)
        if not np.isfinite(targets.array).all():
            raise ValueError(f"{targets.name} is out of all proportion to the targets of training.")
        return dataclasses.replace(data, targets=targets, cost=self.cost)

    def finish(self, z: Array) -> Array:
        """In place, for linear outputs whose locations are in the user's units already."""
        if len(self.soft_scale):
            size = np.maximum(softplus(z[:, self.soft]) * self.soft_scale, 1e-300)
            z[:, self.soft] = size + np.log(-np.expm1(-size))
        return z

    def slopes(self, z: Array, by_outputs: Array, unit: float = 1.0) -> Array:
        """A gradient by the user's linear outputs z, as one by the network's, over `unit`."""
        result = by_outputs * (self.factor / unit)
        size = np.maximum(softplus(z[:, self.soft]), 1e-300)
        result[:, self.soft] *= (
            self.soft_scale * np.expm1(-size / self.soft_scale) / np.expm1(-size)
        )
        return cast(result, self._dtype)
