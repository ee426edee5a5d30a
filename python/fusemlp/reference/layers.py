"""Each layer maps a batch to its values and to a function that backpropagates a gradient.

A name such as `d_input` is the gradient of the cost with respect to the input.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import singledispatch

import numpy as np

from .._data import Array
from ..activations import name_and_setting
from ..embeddings import (
    CategoryEmbedding,
    GridEmbedding,
    PeriodicEmbedding,
    Scale,
    _NumberEmbedding,
)
from ..layers import (
    Activation,
    BatchNorm,
    Clip,
    Concat,
    Dense,
    Dropout,
    Gated,
    Layer,
    LayerNorm,
    Maxout,
    Residual,
    RMSNorm,
    as_layers,
)
from .activations import ACTIVATIONS, log_softmax, rectifier
from .random import draw, dropout_keeps

LayerResult = tuple[Array, Callable[[Array], Array]]


@dataclass
class PassState:
    """The state of one batch's forward and backward pass through a network."""

    parameters: dict[str, Array]
    dropout_key: int | None = None  # None in prediction
    gradients: dict[str, Array] = field(default_factory=dict)
    machine_epsilon: float = 2.0**-52  # of the model's dtype
    # These masks mark the rows of each parameter that the batch touches, for lazy Adam to update.
    touched: dict[str, Array] = field(default_factory=dict)
    is_sparse: bool = False  # a sparse batch stays so until the first product or normalisation
    stages: int = 0  # the number of stages begun, on which the engine's dropout masks depend
    # These are the names of the means that follow the batch. Each other BatchNorm uses its own.
    live_means: Collection[str] = ()
    # If this is set, such a layer takes the batch's mean and variance whole, whatever its momentum.
    measures: bool = False
    statistics: dict[str, Array] = field(default_factory=dict)  # their values after the step


def affine(x: Array, name: str, run: PassState) -> LayerResult:
    weight = run.parameters[f"{name}.weight"]
    if run.is_sparse:
        run.touched[f"{name}.weight"], run.is_sparse = np.count_nonzero(x, axis=0) > 0, False

    def backward(gradient: Array) -> Array:
        run.gradients[f"{name}.weight"] = x.T @ gradient
        if f"{name}.bias" in run.parameters:
            run.gradients[f"{name}.bias"] = gradient.sum(axis=0)
        return gradient @ weight.T

    return x @ weight + run.parameters.get(f"{name}.bias", 0), backward


def chain(layers: Iterable[Layer | int], x: Array, name: str, run: PassState) -> LayerResult:
    backwards = []
    for index, layer in enumerate(as_layers(layers)):
        run.stages += 1
        x, layer_backward = apply(layer, x, f"{name}.{index}", run)
        backwards.append(layer_backward)

    def backward(gradient: Array) -> Array:
        for layer_backward in reversed(backwards):
            gradient = layer_backward(gradient)
        return gradient

    return x, backward


@singledispatch
def apply(layer: Layer, x: Array, name: str, run: PassState) -> LayerResult:
    raise NotImplementedError(f"{type(layer).__name__} has no reference.")


@apply.register
def dense(layer: Dense, x: Array, name: str, run: PassState) -> LayerResult:
    z, affine_backward = affine(x, name, run)
    if name_and_setting(layer.activation)[0] not in ACTIVATIONS:
        run.stages += 1  # the engine cannot fuse this activation with the product
    value, backward = activation(Activation(layer.activation), z, name, run)
    return value, lambda gradient: affine_backward(backward(gradient))


@apply.register
def activation(layer: Activation, z: Array, name: str, run: PassState) -> LayerResult:
    kind, setting = name_and_setting(layer.activation)
    if kind in ACTIVATIONS:
        value, slope = ACTIVATIONS[kind](z, setting)
        return value, lambda gradient: gradient * slope
    if kind == "softmax":
        p = np.exp(log_softmax(z))
        return p, lambda g: p * (g - (p * g).sum(axis=1, keepdims=True))
    value, slope = rectifier(z, run.parameters[f"{name}.slope"])

    def backward(gradient: Array) -> Array:
        run.gradients[f"{name}.slope"] = (gradient * np.minimum(z, 0)).sum(axis=0)
        return gradient * slope

    return value, backward


@apply.register
def clip(layer: Clip, x: Array, name: str, run: PassState) -> LayerResult:
    value = x.clip(layer.low, layer.high)
    return value, lambda gradient: gradient * (value == x)


@apply.register
def maxout(layer: Maxout, x: Array, name: str, run: PassState) -> LayerResult:
    z, affine_backward = affine(x, name, run)
    run.stages += 1  # the maximum is a second stage
    pieces = z.reshape(len(z), layer.pieces, layer.units)
    is_largest = pieces.argmax(axis=1, keepdims=True) == np.arange(layer.pieces)[:, None]
    return pieces.max(axis=1), lambda g: affine_backward((is_largest * g[:, None]).reshape(z.shape))


@apply.register
def gated(layer: Gated, x: Array, name: str, run: PassState) -> LayerResult:
    z, affine_backward = affine(x, name, run)
    run.stages += 1  # the product is a second stage
    a, b = np.split(z, 2, axis=1)
    gate, gate_backward = activation(Activation(layer.activation), a, name, run)
    return gate * b, lambda g: affine_backward(np.hstack([gate_backward(g * b), g * gate]))


@apply.register
def dropout(layer: Dropout, x: Array, name: str, run: PassState) -> LayerResult:
    factor: Array | float = 1 if layer.rescale else 1 - layer.rate
    if run.dropout_key is not None:
        keeps = dropout_keeps(draw(run.dropout_key, run.stages - 1), x.shape, layer.rate)
        factor = keeps / (1 - layer.rate if layer.rescale else 1)
    return x * factor, lambda gradient: gradient * factor


@apply.register
def layer_norm(layer: LayerNorm, x: Array, name: str, run: PassState) -> LayerResult:
    run.is_sparse = False
    gain = run.parameters[f"{name}.gain"]
    deviation = np.sqrt(x.var(axis=1, keepdims=True) + layer.epsilon)
    standard = (x - x.mean(axis=1, keepdims=True)) / deviation

    def backward(gradient: Array) -> Array:
        run.gradients[f"{name}.gain"] = (gradient * standard).sum(axis=0)
        run.gradients[f"{name}.shift"] = gradient.sum(axis=0)
        scaled = gradient * gain
        projection = (scaled * standard).mean(axis=1, keepdims=True)
        return (scaled - scaled.mean(axis=1, keepdims=True) - standard * projection) / deviation

    return gain * standard + run.parameters[f"{name}.shift"], backward


@apply.register
def rms_norm(layer: RMSNorm, x: Array, name: str, run: PassState) -> LayerResult:
    run.is_sparse = False
    gain = run.parameters[f"{name}.gain"]
    size = np.sqrt((x**2).mean(axis=1, keepdims=True) + (layer.epsilon or run.machine_epsilon))
    unit = x / size

    def backward(gradient: Array) -> Array:
        run.gradients[f"{name}.gain"] = (gradient * unit).sum(axis=0)
        scaled = gradient * gain
        return (scaled - unit * (scaled * unit).mean(axis=1, keepdims=True)) / size

    return gain * unit, backward


@apply.register
def batch_norm(layer: BatchNorm, x: Array, name: str, run: PassState) -> LayerResult:
    run.is_sparse = False
    names = f"{name}.mean", f"{name}.variance"
    mean, variance = (run.parameters[key] for key in names)
    if is_live := names[0] in run.live_means and len(x) > 1:
        share = 1 if run.measures else layer.momentum
        for key, found in zip(names, (x.mean(axis=0), x.var(axis=0, ddof=1)), strict=True):
            run.statistics[key] = (1 - share) * run.parameters[key] + share * found
        mean, variance = x.mean(axis=0), x.var(axis=0)
    gain, deviation = run.parameters[f"{name}.gain"], np.sqrt(variance + layer.epsilon)
    standard = (x - mean) / deviation

    def backward(gradient: Array) -> Array:
        run.gradients[f"{name}.gain"] = (gradient * standard).sum(axis=0)
        run.gradients[f"{name}.shift"] = gradient.sum(axis=0)
        run.gradients |= dict.fromkeys(names, np.zeros_like(mean))
        if is_live:
            projection = (gradient * standard).mean(axis=0)
            gradient = gradient - gradient.mean(axis=0) - standard * projection
        return gradient * gain / deviation

    return gain * standard + run.parameters[f"{name}.shift"], backward


@apply.register
def residual(layer: Residual, x: Array, name: str, run: PassState) -> LayerResult:
    value, backward = chain(layer.layers, x, name, run)
    shortcut = layer._shortcut_layers(value.shape[1])
    run.stages += bool(shortcut)  # going back to x is a stage
    skipped, skipped_backward = chain(shortcut, x, f"{name}.shortcut", run)
    run.stages += 1  # the sum is another
    return skipped + value, lambda gradient: skipped_backward(gradient) + backward(gradient)


@apply.register
def concat(layer: Concat, x: Array, name: str, run: PassState) -> LayerResult:
    value, backward = chain(layer.layers, x, name, run)
    run.stages += 1  # joining the two is a second stage
    width = x.shape[1]
    return np.hstack([x, value]), lambda g: g[:, :width] + backward(g[:, width:])


@apply.register
def scale(layer: Scale, x: Array, name: str, run: PassState) -> LayerResult:
    scales = run.parameters[f"{name}.scale"]

    def backward(gradient: Array) -> Array:
        run.gradients[f"{name}.scale"] = (gradient * x).sum(axis=0)
        return gradient * scales

    return x * scales, backward


@apply.register
def category_vectors(layer: CategoryEmbedding, x: Array, name: str, run: PassState) -> LayerResult:
    kept = x.shape[1] - len(layer.counts)
    one_hots = [x[:, [kept + i]] == np.arange(count) for i, count in enumerate(layer.counts)]
    parts = [one_hot @ run.parameters[f"{name}.table{i}"] for i, one_hot in enumerate(one_hots)]
    run.touched |= {f"{name}.table{i}": one_hot.any(axis=0) for i, one_hot in enumerate(one_hots)}

    def backward(gradient: Array) -> Array:
        ends = np.cumsum([kept, *(part.shape[1] for part in parts[:-1])])
        d_kept, *d_parts = np.split(gradient, ends, axis=1)
        for i, (one_hot, d_part) in enumerate(zip(one_hots, d_parts, strict=True)):
            run.gradients[f"{name}.table{i}"] = one_hot.T @ d_part
        return np.hstack([d_kept, np.zeros((len(x), len(parts)))])

    return np.hstack([x[:, :kept], *parts]), backward


@apply.register
def number_embedding(layer: _NumberEmbedding, x: Array, name: str, run: PassState) -> LayerResult:
    rate, offset = run.parameters[f"{name}.rate"], run.parameters[f"{name}.offset"]
    maps = run.parameters[f"{name}.map"].reshape(layer.columns, layer.size, layer.features)
    numbers = x[:, : layer.columns, None]
    f = ACTIVATIONS["sin" if isinstance(layer, PeriodicEmbedding) else "hard_tanh"]
    features, slope = f(rate * numbers + offset, 0)

    def backward(gradient: Array) -> Array:
        d_input, d_appended = np.split(gradient.copy(), [x.shape[1]], axis=1)
        d_appended = d_appended.reshape(len(x), layer.columns, layer.size)
        d_angle = np.einsum("rcs,csk->rck", d_appended, maps) * slope
        d_map = np.einsum("rcs,rck->csk", d_appended, features)
        run.gradients[f"{name}.map"] = d_map.reshape(-1, layer.features)
        run.gradients[f"{name}.rate"] = (d_angle * numbers).sum(axis=0)
        run.gradients[f"{name}.offset"] = d_angle.sum(axis=0)
        d_input[:, : layer.columns] += (d_angle * rate).sum(axis=2)
        return d_input

    return np.hstack([x, np.einsum("rck,csk->rcs", features, maps).reshape(len(x), -1)]), backward


@apply.register
def grid_embedding(layer: GridEmbedding, x: Array, name: str, run: PassState) -> LayerResult:
    numbers = x[:, : layer.columns, None]
    hats, values, slopes = [], [], []
    for index, pieces in enumerate(layer.pieces):
        weight = run.parameters[f"{name}.grid{index}.weight"]
        points = weight.T.reshape(layer.columns, -1, layer.size)
        position = (np.clip(numbers, -1, 1) + 1) * pieces / 2
        hats.append(np.maximum(1 - abs(position - np.arange(pieces + 1)), 0))
        values.append(np.einsum("rck,cks->rcs", hats[-1], points))
        is_inside = (np.floor(position) == np.arange(pieces)) & (abs(numbers) < 1)
        slopes.append(np.einsum("rck,cks->rcs", is_inside, np.diff(points, axis=1) * pieces / 2))

    def backward(gradient: Array) -> Array:
        d_input, d_appended = np.split(gradient.copy(), [x.shape[1]], axis=1)
        d_appended = d_appended.reshape(len(x), layer.columns, layer.size)
        for index, hat in enumerate(hats):
            d_points = np.einsum("rck,rcs->cks", hat, d_appended)
            run.gradients[f"{name}.grid{index}.weight"] = d_points.reshape(layer.columns, -1).T
        d_input[:, : layer.columns] += (d_appended * np.sum(slopes, axis=0)).sum(axis=2)
        return d_input

    return np.hstack([x, np.sum(values, axis=0).reshape(len(x), -1)]), backward
