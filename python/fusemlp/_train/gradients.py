"""The gradient of the loss over a whole data set."""

from __future__ import annotations

import dataclasses

import numpy as np

from .._data import Array, Cost, Dataset, DenseMatrix, cast
from .._engine import Model, Optimization, TrainerSpec, settings_table
from .._engine.runtime import weighted_sum
from ..errors import DivergenceError
from ..parameters import Gradients
from .stepper import Stepper, batch_bounds

# Enough rows that adding to the stored gradient costs little beside the products.
_BATCH_ROWS = 512


def _with_gradient_as_targets(model: Model, data: Dataset) -> tuple[Dataset, float]:
    """The user's cost sees all the rows at once, since it may couple them. Also gives its sum."""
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
    return dataclasses.replace(data, targets=targets, cost=Cost("", model.layout.width)), total


def sum_gradients(model: Model, data: Dataset, gradient: Array) -> float:
    """Sets `gradient` to that of the mean cost, which it returns."""
    totals = np.zeros(2)
    if data.cost.is_external:
        data, totals[0] = _with_gradient_as_targets(model, data)
    cost = data.cost.as_reported()
    spec = TrainerSpec(cost, min(data.rows, _BATCH_ROWS), data.inputs.is_sparse)
    bounds, total_weight = batch_bounds(0, data.rows, spec.rows), data.total_weight()
    settings = settings_table(len(bounds) - 1, gradient_scale=1 / total_weight)
    gradient[:] = 0
    with Stepper(model, spec, Optimization(gradient=gradient), calls_cost=False) as stepper:
        stepper.run(data, data.subset, bounds, settings, totals=totals)
    if cost.factor != 1:
        with np.errstate(all="ignore"):
            gradient *= np.float64(cost.factor)
    return cost.reported(float(totals[0]) / total_weight)


def gradients_of(model: Model, data: Dataset, l1: float, l2: float) -> Gradients:
    layout, flat = model.layout, model.zeros()
    try:
        objective = sum_gradients(model, data, flat)
    except DivergenceError:
        raise FloatingPointError("The loss is NaN or infinite, so has no gradient.") from None
    by_weights = layout.weights_in(flat)
    if l1 or l2:
        for gradient, weight in zip(by_weights, layout.weights_in(model.parameters), strict=True):
            gradient += l1 * np.sign(weight) + 2 * l2 * weight
            size = abs(weight).astype(np.float64)
            objective += float(((l1 + l2 * size) * size).sum())
    return Gradients(by_weights, layout.biases_in(flat), layout.views(flat), objective)
