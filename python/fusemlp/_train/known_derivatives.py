"""Adds the derivatives that `fit` was given to a data set, as the targets of one more head."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._data import (
    MUTING_SCALE,
    Array,
    ColumnLabels,
    Cost,
    Dataset,
    DenseMatrix,
    DerivativeSpec,
    EncodedTargets,
    Gather,
    Scaling,
    check_row_order,
    in_order,
    real_array,
)
from .._engine import Derivatives, HeadSlice, Model, check_fixed_statistics

# Targets hardly vary if their derivatives, by scaled inputs, are this many times their deviation.
_FLAT = 1e3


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
    if isinstance(given, np.ma.MaskedArray):
        given = np.ma.filled(given.astype(np.float64), np.nan)
    elif hasattr(given, "iloc"):
        given = given.to_numpy(np.float64, na_value=np.nan)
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


def _check_target_order(name: str, model: Model, head: HeadSlice, y: Any) -> None:
    labels, known = ColumnLabels.of(y), model.scaler.of_head(head).columns
    if labels and known and labels != known and {*labels} == {*known}:
        raise ValueError(
            f"y has its columns in another order than the network's, {list(known)}, so the order "
            f"of {name} is ambiguous. Put both in the network's order."
        )


def read_jacobian(model: Model, X: Any, y: Any, given: Any, data: Dataset) -> Array:
    """Returns the user's derivatives, checked, with a column for each input and output."""
    layout, rows = model.layout, data.inputs.rows
    if unfit := [x.output for x in layout.heads if x.output.link is None]:
        raise ValueError(f"jacobian cannot be fitted with {unfit[0]!r}. Use another output.")
    derivatives = _first_derivatives(model)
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
            _check_target_order(name, model, head, head.part_of(y))
            check_row_order("", data.inputs, {name: part})
            shape = rows, own.stop - own.start, layout.inputs
            table[..., own] = _read_head(name, part, X, model.scaler.columns, shape).swapaxes(1, 2)
    return table.reshape(rows, derivatives.width)


def _row_weights(data: Dataset) -> Array:
    return data.used(np.ones(data.inputs.rows) if data.weights is None else data.weights)


@np.errstate(all="ignore")
def _moments(data: Dataset, table: Array, gather: Gather) -> tuple[Array, Array]:
    """Returns each column's mean and mean square where it is not NaN, or NaN if it is nowhere."""
    weights = _row_weights(data).astype(np.float64)
    values, weights = data.used(table)[weights > 0].astype(np.float64), weights[weights > 0, None]
    terms = ~np.isnan(values), values, values**2
    sums = np.array([np.nansum(weights * x, axis=0) for x in terms])
    total, first, second = np.sum(gather(sums.copy), axis=0)
    return first / total, second / total


def _target_moments(data: Dataset, head: HeadSlice, gather: Gather) -> tuple[Array, Array]:
    """Returns the mean and the variance of each of a head's targets. Without any, both are 0."""
    part = data.of_head(head.number)
    mean, square = np.nan_to_num(_moments(part, part.targets.array, gather))
    variance = square - mean**2
    return mean, np.where(variance > 1e-14 * square, variance, 0)


def scale_by_jacobian(
    model: Model, heads: Sequence[HeadSlice], data: Dataset, jacobian: Array, gather: Gather
) -> None:
    """Scales the targets of those heads by their derivatives, where they hardly vary themselves."""
    derivatives, inputs = _first_derivatives(model), model.scaler.inputs
    squares = np.nan_to_num(_moments(data, jacobian, gather)[1], posinf=0).reshape(
        derivatives.shape
    )
    # An input that never varies may have a huge scale, which mutes it.
    units = np.where(inputs.scale < MUTING_SCALE, inputs.scale, 0)[:, None] if inputs else 1
    sizes = np.sqrt((squares * units**2).sum(axis=0))
    for head in heads:
        if head.output.location_outputs is None:
            continue
        own, (mean, variance) = (
            sizes[derivatives.heads[head.name]],
            _target_moments(data, head, gather),
        )
        if (is_flat := own > _FLAT * variance**0.5).any():
            shift, scale = model.scaler.of_head(head).targets or (0.0, 1.0)
            has_bias = model.layout.affines[-1][1] is not None
            scaling = Scaling(
                np.where(is_flat, mean * has_bias, shift), np.where(is_flat, own, scale)
            )
            model.scaler = model.scaler.with_head(head, targets=scaling, awaits_targets=False)


def _output_weights(model: Model, data: Dataset, energies: Array, gather: Gather) -> Array:
    """Returns the weight of each output's derivatives, given the sum of their mean squares.

    An error in them costs what one in the values does, or less if they are the larger.
    """
    weights = np.empty(len(energies))
    for head, own in zip(model.layout.heads, _first_derivatives(model).heads.values(), strict=True):
        output, (mean, variance) = head.output, _target_moments(data, head, gather)
        curvature, spread = np.ones(1), np.where(variance > 0, variance, np.inf)
        if output.is_classifier:
            curvature, spread = np.full(1, 4.0), np.full(1, 0.25)
        elif output.has_log_link:
            curvature = np.where(mean > 0, mean, 1) ** -getattr(output, "power", 1.0)
        curvature = curvature / model.scaler.of_head(head).cost_unit
        weights[own] = curvature / np.maximum(energies[own] / spread, 1)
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
    squares = _moments(data, scaled, gather)[1]
    if np.isinf(squares).any():
        raise ValueError("jacobian is out of all proportion to X and y.")
    if not len(known := np.flatnonzero(~np.isnan(squares))):
        return data
    energies = np.nansum(squares.reshape(derivatives.shape), axis=0)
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
