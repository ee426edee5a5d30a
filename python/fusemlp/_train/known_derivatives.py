"""Adds the derivatives that `fit` was given to a data set, as the targets of one more head."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._data import (
    Array,
    ColumnLabels,
    Cost,
    Dataset,
    DenseMatrix,
    DerivativeSpec,
    EncodedTargets,
    Gather,
    in_order,
    real_array,
)
from .._engine import Derivatives, Model, check_fixed_statistics


def _first_derivatives(model: Model) -> Derivatives:
    return model.runtime.derivatives([(x,) for x in range(model.layout.inputs)])


def _read_head(name: str, given: Any, X: Any, labels: Any, shape: tuple[int, int, int]) -> Array:
    """Returns one head's derivatives in the shape (rows, outputs, inputs)."""
    if ColumnLabels.of(given) is not None:
        given = in_order(name, given, labels)
    elif in_order("X", X, labels) is not X:
        raise ValueError(
            f"X has its columns in another order than the network's, {list(labels)}, so the order "
            f"of {name} is ambiguous. Put both in the network's order."
        )
    array = real_array(name, given)
    # Axes of one item may be left out.
    allowed = {
        shape,
        shape[::2] if shape[1] == 1 else shape,
        (shape[0], *(x for x in shape[1:] if x > 1)),
    }
    if array.shape not in allowed:
        raise ValueError(
            f"{name} must have the shape of net.jacobian(X), {shape}, which is (rows, outputs, "
            f"inputs), not {array.shape}."
        )
    array = array.reshape(shape)
    if len(places := np.argwhere(np.isinf(array))):
        raise ValueError(
            f"{name} has an infinite value at {tuple(places[0].tolist())}. NaN means unknown."
        )
    return array


def read_jacobian(model: Model, X: Any, given: Any, rows: int) -> Array:
    """Returns the user's derivatives, checked, with a column for each input and output."""
    layout, derivatives = model.layout, _first_derivatives(model)
    if layout.output.engine_cost.is_external:
        raise ValueError("jacobian cannot join a CustomCost. Use Trainer.forward(derivatives=).")
    names = list(derivatives.heads)
    is_by_head = given is None or (isinstance(given, Mapping) and given.keys() <= {*names})
    if layout.has_heads and not is_by_head:
        raise TypeError(f"jacobian must be a dict whose keys are some of the heads {names}.")
    table = np.full((rows, *derivatives.shape), np.nan)
    for head, own in zip(layout.heads, derivatives.heads.values(), strict=True):
        if (part := head.part_of(given)) is not None:
            name = f"jacobian[{head.name!r}]" if head.name else "jacobian"
            shape = rows, own.stop - own.start, layout.inputs
            table[..., own] = _read_head(name, part, X, model.scaler.columns, shape).swapaxes(1, 2)
    return table.reshape(rows, derivatives.width)


def _output_weights(model: Model, data: Dataset, energies: Array, gather: Gather) -> Array:
    """Returns the weight of each output's derivatives, given the sum of their mean squares.

    With it, a model that is constant has about the same cost on them as on the values.
    """
    weights = np.empty(len(energies))
    for head, own in zip(model.layout.heads, _first_derivatives(model).heads.values(), strict=True):
        part, output = data.of_head(head.number), head.output
        y = part.used(part.targets.array).astype(np.float64)
        moments = np.array([(y**power).sum(axis=0) for power in range(3)])
        count, total, squares = np.sum(gather(moments.copy), axis=0)
        variance = (squares - total**2 / np.maximum(count, 1)) / np.maximum(count, 1)
        variance = 0.25 if output.is_classifier else np.where(variance > 1e-12, variance, 1)
        is_likelihood = output.is_classifier or output.has_log_link
        weights[own] = (1 if is_likelihood else variance) / np.maximum(energies[own], variance)
        weights[own] *= 1 if head.number is None else output.weight
    return weights


def with_jacobian(
    model: Model, data: Dataset, jacobian: Array, frozen: Sequence[int], gather: Gather
) -> Dataset:
    """Returns scaled data whose `as_fitted` also has the result of `read_jacobian`."""
    layout, derivatives = model.layout, _first_derivatives(model)
    check_fixed_statistics(layout, frozen)
    with np.errstate(all="ignore"):
        scaled = (jacobian / derivatives.factor).astype(layout.dtype)
        used = scaled[data.sample_rows(data.rows)].astype(np.float64)
        sums = np.array([(~np.isnan(used)).sum(axis=0), np.nansum(used**2, axis=0)])
    counts, squares = np.sum(gather(sums.copy), axis=0)
    if not np.isfinite(squares).all():
        raise ValueError("jacobian is out of all proportion to X and y.")
    if not len(known := np.flatnonzero(counts)):
        return data
    energies = (squares / np.maximum(counts, 1)).reshape(derivatives.shape).sum(axis=0)
    weights = np.resize(_output_weights(model, data, energies, gather), derivatives.width)[known]
    # Their cost moves the weights, but is no part of the loss that a fit reports.
    by_target = (1.0,) * len(known) + (0.0,) * len(known) + tuple(weights.tolist())
    added = Cost("partial_gaussian", len(known), by_target=by_target, outputs=len(known))
    own, y = data.cost, data.targets.array
    heads, split = own.heads or (own._replace(outputs=layout.width),), y.shape[1] - len(own.heads)
    ones = np.ones((len(y), 1 if own.heads else 2))
    table = np.hstack([y[:, :split], scaled[:, known], y[:, split:], ones], dtype=layout.dtype)
    values, spec = DerivativeSpec.of_outputs(layout.width), derivatives.spec
    inputs = (*values.inputs, *(spec.inputs[i] for i in known))
    spec = DerivativeSpec(spec.links, inputs, (*values.columns, *(spec.columns[i] for i in known)))
    cost = Cost.sum_of([*heads, added])._replace(derivatives=spec)
    fitted = EncodedTargets(DenseMatrix("jacobian", table, layout.dtype), cost)
    return dataclasses.replace(data, with_derivatives=fitted)
