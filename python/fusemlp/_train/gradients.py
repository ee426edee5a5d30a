"""Derivatives over a whole data set: of the loss, and of the predictions."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import numpy as np

from .._data import Array, Cost, Dataset, DenseMatrix, cast, row_blocks
from .._engine import Model, Optimization, TrainerSpec, settings_table
from .._engine.runtime import weighted_sum
from ..errors import DivergenceError
from ..parameters import Gradients
from .stepper import Stepper, batch_bounds

# Enough rows that adding to the stored gradient costs little beside the products.
_BATCH_ROWS = 512

# Derivatives are converted in pieces of this size. Larger temporary arrays would go back to the
# system after each call, and their page faults would take longer than the derivatives do.
_JACOBIAN_PIECE_BYTES = 2**17


def _with_gradient_as_targets(model: Model, data: Dataset) -> tuple[Dataset, float]:
    """Calls the user's cost on all rows. Returns its gradient as the targets, and its sum."""
    costs, slopes = model.runtime.custom_cost(data)
    weights = np.ones((data.rows, 1)) if data.weights is None else data.weights[:, None]
    with np.errstate(all="ignore"):
        slopes = cast(
            np.where(weights > 0, slopes, 0) * (weights / data.total_weight()), model.layout.dtype
        )
    total = weighted_sum(costs, data.weights)
    if not (np.isfinite(total) and np.isfinite(slopes).all()):
        raise DivergenceError("the cost or its gradient is NaN or infinite")
    targets = DenseMatrix("The gradient", slopes, model.layout.dtype)
    return dataclasses.replace(data, targets=targets, cost=Cost.external(model.layout.width)), total


class FullGradient:
    """A call returns the mean cost at the model's weights, and leaves its `gradient` here."""

    def __init__(
        self, model: Model, data: Dataset, frozen: tuple[int, ...] = (), rounds: bool = False
    ) -> None:
        self._model, self._data = model, data if data.subset is None else data.compact()
        self.gradient, self._weight = model.zeros(), data.total_weight()
        cost = Cost.external(model.layout.width) if data.cost.is_external else data.cost
        spec = TrainerSpec(
            cost,
            min(data.rows, _BATCH_ROWS),
            data.inputs.is_sparse,
            False,
            frozen,
            updates_sparsely=model.layout.is_large,
            rounds=rounds,
        )
        self._bounds = batch_bounds(0, data.rows, spec.rows)
        self._settings = settings_table(len(self._bounds) - 1, gradient_scale=1 / self._weight)
        self.stepper = Stepper(model, spec, Optimization(gradient=self.gradient), calls_cost=False)

    def __call__(self) -> float:
        data, totals = self._data, np.zeros(2)
        if data.cost.is_external:
            data, totals[0] = _with_gradient_as_targets(self._model, data)
        self.gradient[:] = 0
        self.stepper.run(data, None, self._bounds, self._settings, totals=totals)
        return float(totals[0]) / self._weight


def gradients_of(model: Model, data: Dataset, l1: float, l2: float) -> Gradients:
    layout, cost = model.layout, data.cost.as_reported()
    full = FullGradient(model, data if cost is data.cost else dataclasses.replace(data, cost=cost))
    try:
        with full.stepper:
            objective, flat = cost.reported(full()), full.gradient
    except DivergenceError:
        raise FloatingPointError("The loss is NaN or infinite, so has no gradient.") from None
    if cost.factor != 1:
        with np.errstate(all="ignore"):
            flat *= np.float64(cost.factor)
    for parameter in layout.parameters if l1 or l2 else ():
        if parameter.tensor.is_weight:
            gradient, weight = parameter.view(flat), parameter.view(model.parameters)
            gradient += l1 * np.sign(weight) + 2 * l2 * weight
            size = abs(weight).astype(np.float64)
            objective += float(((l1 + l2 * size) * size).sum())
    views = layout.views(flat)  # made once, since each costs a small call about 1% of its time
    weights = [views[weight.name] for weight, _ in layout.affines]
    has_biases = all(bias for _, bias in layout.affines)
    biases = (
        [views[x.name] for _, x in layout.affines if x] if has_biases else layout.biases_in(flat)
    )
    return Gradients(weights, biases, views, objective)


def jacobians_of(model: Model, X: Any) -> list[Array]:
    """Returns each head's (rows, outputs, inputs) derivatives, in the user's units."""
    runtime, heads, inputs = model.runtime, model.layout.heads, model.runtime.matrix(X)
    results: dict[int | None, tuple[Array, Array | None]] = {}  # each with its factors
    dtype = np.float64 if runtime.conversion.scales_targets else model.layout.dtype
    for place, z, slopes in runtime.jacobian_blocks(inputs):
        pieces = row_blocks(len(z), max(1, _JACOBIAN_PIECE_BYTES * len(z) // slopes.nbytes))
        for rows, head in itertools.product(pieces, heads):
            own = head.columns
            piece = head.output.point_slopes(z[rows, None, own], slopes[rows, :, own])
            if head.number not in results:
                shape = (inputs.rows, *piece.shape[1:])
                # The engine's own array becomes the result if it can. Any other has the same order
                # in memory, so that no piece is transposed.
                is_whole = slopes.shape == shape and slopes.dtype == dtype
                results[head.number] = (
                    slopes if is_whole else np.empty_like(piece, dtype, shape=shape),
                    runtime.conversion.jacobian_factor(head, piece.shape[2]),
                )
            result, factor = results[head.number]
            if factor is None:
                result[place][rows] = piece
            else:
                np.multiply(piece, factor, out=result[place][rows], casting="same_kind")
    return [result.swapaxes(1, 2) for result, _ in results.values()]
