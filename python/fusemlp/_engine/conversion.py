"""Converts data, outputs, costs and gradients between the user's units and the network's.

This is the only Python code that applies a model's scaling. The engine applies the shifts and
factors that it is given here as it reads dense rows, and as it writes linear outputs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._data import (
    Array,
    Cost,
    Dataset,
    DenseMatrix,
    Matrix,
    Scaling,
    cast,
    row_blocks,
    rows_per_block,
)
from . import loader
from .layout import HeadSlice, Layout
from .scaler import Scaler, TargetScaler
from .special import softplus


@np.errstate(all="ignore")
def _scaled_cost(head: HeadSlice, cost: Cost, scaler: TargetScaler) -> Cost:
    """Returns a head's cost for its scaled targets, which it reports in the user's units."""
    if scaler.targets is None:
        return cost
    degree, scale = head.output.cost_degree, scaler.targets.scale
    lengths = np.clip(head.output.length_setting(scale) / scale, 1e-12, 1e30)
    # Huber's slope is at most its length, which must not be lost beside Adam's epsilon.
    slopes = 1 / np.minimum(lengths, 1) if degree == 2 else np.ones(len(scale))
    table = np.concatenate([lengths, (scale / scale.max()) ** degree, slopes])
    return cost._replace(
        by_target=tuple(table.tolist()),
        factor=float(scale.max() ** degree),
        offset=0.0 if degree else float(np.log(scale).sum()),
    )


def _cost_alone(cost: Cost, unit: float) -> Cost:
    """Returns the cost of an only output, whose unit divides its gradient but not its value."""
    ones = (1.0,) * cost.target_width
    return cost if unit == 1 else cost._replace(by_target=2 * ones + (1 / unit,) * len(ones))


def _cost_in_sum(cost: Cost, unit: float) -> Cost:
    """Returns the cost of one of several heads, which is in the network's units over its own."""
    return cost.as_trained()._replace(factor=1.0, offset=0.0, weight=cost.weight / unit)


class _ScaledTargets(NamedTuple):
    """The scaling of each column of a cost's targets, and the cost of the scaled ones."""

    scaling: Scaling
    cost: Cost


class Conversion:
    """The conversions for one scaling. Where there is no scaling, each returns its argument.

    A linear output that is a location is stretched and shifted. One that goes through a softplus,
    to give a scale or a step between quantiles, becomes the number whose softplus is stretched.
    The cost of several heads stays in the network's units, since the user's cannot be added up.
    """

    def __init__(self, layout: Layout, scaler: Scaler, native_model: loader.native.Model) -> None:
        """Also gives the scaling to `native_model`."""
        self._inputs = inputs = scaler.inputs
        self._dtype, self._native_model, self._scaler = layout.dtype, native_model, scaler
        self._heads, self.scales_targets = layout.heads, bool(scaler.target_scalings)
        self._scaled: dict[Cost, _ScaledTargets] = {}  # by the cost of the user's targets
        self._targets, self._cost = self._scaled_targets(layout.output.engine_cost)
        shift, self._factor, soft_scale = np.zeros((3, layout.width))
        self._factor += 1
        for head in layout.heads:
            if (targets := scaler.of_head(head).targets) and (own := head.output.location_outputs):
                columns = np.arange(layout.width)[head.columns]
                locations, soft = columns[own], columns[own.stop :]
                shift[locations] = np.resize(targets.shift, len(locations))
                self._factor[locations] = np.resize(targets.scale, len(locations))
                soft_scale[soft] = np.resize(targets.scale, len(soft))
        soft = np.flatnonzero(soft_scale)
        last = layout.width - len(soft)
        self._soft = slice(last, None) if (soft >= last).all() else soft  # a slice is faster
        self._soft_scale, self.has_soft_outputs = soft_scale[soft], bool(len(soft))
        by_output = (shift, self._factor) if self.scales_targets else (None, None)
        by_input = (inputs.shift, 1 / inputs.scale) if inputs else (None, None)
        native_model.set_scaling(*by_input, *by_output)

    def _scaled_targets(self, cost: Cost) -> _ScaledTargets:
        """A model has several costs if its classes can be given as labels or as probabilities."""
        if cost not in self._scaled:
            shift, scale = np.zeros(cost.target_width), np.ones(cost.target_width)
            parts, end = [], 0
            for head, own in zip(self._heads, cost.parts, strict=True):
                scaler = self._scaler.of_head(head)
                columns = slice(end, end := end + own.target_width)
                shift[columns], scale[columns] = scaler.targets or (0, 1)
                parts.append((_scaled_cost(head, own, scaler), scaler.cost_unit))
            if cost.heads:
                total = Cost.sum_of([_cost_in_sum(*part) for part in parts])
            else:
                total = _cost_alone(*parts[0])
            self._scaled[cost] = _ScaledTargets(Scaling(shift, scale), total)
        return self._scaled[cost]

    def inputs(self, inputs: Matrix) -> Matrix:
        """Returns the rows in the form that the engine takes."""
        return inputs.scaled(self._inputs) if self._inputs else inputs

    def dataset(self, data: Dataset) -> Dataset:
        """Returns the data with scaled inputs and targets, and with the cost of those."""
        (shift, scale), cost = self._scaled_targets(data.cost)
        if self._inputs or cost != data.cost:
            data = dataclasses.replace(data, inputs=self.inputs(data.inputs), cost=cost)
        if not self.scales_targets:
            return data
        y, name = data.targets.array, data.targets.name
        scaled = np.empty(y.shape, self._dtype)
        with np.errstate(over="ignore"):
            for rows in row_blocks(len(y), rows_per_block(y.shape[1])):
                scaled[rows] = (y[rows] - shift) / scale
        if not np.isfinite(scaled).all():
            raise ValueError(f"{name} is out of all proportion to the targets of training.")
        return dataclasses.replace(data, targets=DenseMatrix(name, scaled, self._dtype))

    def cost_of_head(self, cost: Cost, head: HeadSlice) -> Cost:
        """Returns the cost of only one of several heads, which it reports in the user's units."""
        assert head.number is not None
        heads = list(cost.only_head(head.number).heads)
        own = _scaled_cost(head, head.output.engine_cost, self._scaler.of_head(head))
        heads[head.number] = heads[head.number]._replace(by_target=own.by_target)
        return Cost.sum_of(heads)._replace(factor=own.factor, offset=own.offset)

    def datasets(self, data: Dataset, held: Dataset | None) -> tuple[Dataset, Dataset | None]:
        """Converts training and validation rows. Two parts of one array go on sharing it."""
        scaled = self.dataset(data)
        if held is not None and held.inputs is data.inputs:
            return scaled, dataclasses.replace(scaled, subset=held.subset)
        return scaled, held and self.dataset(held)

    def unchecked_step(self, step: Callable[..., float | None]) -> Callable[..., float | None]:
        """Wraps the engine's quick step(X, y, settings), which returns a cost or None."""
        if not self.scales_targets:
            return step
        (shift, scale), reported = self._targets, self._cost.reported
        shapes = [(1,), ()] if len(scale) == 1 else [scale.shape]

        def scaled_step(X: Any, y: Any, settings: Array) -> float | None:
            if type(y) is not np.ndarray or y.dtype.kind not in "iuf" or y.shape[1:] not in shapes:
                return None
            cost = step(X, (y - shift) / scale, settings)
            return None if cost is None else reported(cost)

        return scaled_step

    def cost(self, cost: float) -> float:
        """Returns a mean of the engine's costs in the user's units."""
        return self._cost.reported(cost)

    def outputs(self, z: Array) -> Array:
        """Returns the network's linear outputs in the user's units."""
        return self.soft_outputs(self._native_model.unscale(z)) if self.scales_targets else z

    def soft_outputs(self, z: Array) -> Array:
        """Converts the rest, in place, of linear outputs whose locations have been converted."""
        if self.has_soft_outputs:
            size = np.maximum(softplus(z[:, self._soft]) * self._soft_scale, 1e-300)
            z[:, self._soft] = size + np.log(-np.expm1(-size))
        return z

    @property
    def gradient_unit(self) -> float:
        """The reported cost's gradient over the trained cost's, for the largest target."""
        slopes = self._cost.by_target[2 * self._cost.target_width :]
        if not (self.scales_targets and slopes):
            return 1.0
        return min(max(self._cost.factor / slopes[self._targets.scale.argmax()], 1e-300), 1e300)

    def output_gradient(self, z: Array, gradient: Array, unit: float = 1.0) -> Array:
        """Turns a gradient by the user's outputs z into one by the network's, over `unit`."""
        result, scale = gradient * (self._factor / unit), self._soft_scale
        size = np.maximum(softplus(z[:, self._soft]), 1e-300)
        result[:, self._soft] *= scale * np.expm1(-size / scale) / np.expm1(-size)
        return cast(result, self._dtype)

    def input_gradient(self, gradient: Array, unit: float = 1.0) -> Array:
        """Turns a gradient by the network's inputs into the user's, times `unit`, in place."""
        if self._inputs or unit != 1:
            with np.errstate(over="ignore"):
                gradient *= unit / (self._inputs.scale if self._inputs else np.ones(1))
        return gradient

    def jacobian_factor(self, head: HeadSlice, outputs: int) -> Array | None:
        """Returns the factors, if any, from the network's Jacobian to the user's."""
        factor = 1 / self._inputs.scale[:, None] if self._inputs else None
        if not (targets := self._scaler.of_head(head).targets):
            return factor
        scale = np.resize(targets.scale, outputs)
        return scale if factor is None else factor * scale
