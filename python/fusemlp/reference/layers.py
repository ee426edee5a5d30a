"""Each layer maps a batch to its values and a function that takes a gradient back through it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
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
from ..layers import Activation, Clip, Dense, Dropout, Layer, LayerNorm, Maxout, Residual, as_layers
from .activations import ACTIVATIONS, log_softmax, rectifier
from .random import draw, dropout_keeps

Result = tuple[Array, Callable[[Array], Array]]


@dataclass
class Pass:
    """One batch's way through a network."""

    parameters: dict[str, Array]
    dropout_key: int | None = None  # None in prediction
    gradients: dict[str, Array] = field(default_factory=dict)
    # For the parameters that a lazy rule updates by rows: whether the batch touches each row.
    touched: dict[str, Array] = field(default_factory=dict)
    is_sparse: bool = False  # until the first product or LayerNorm
    stages: int = 0  # so far; the engine's dropout masks depend on the stage's number


def affine(x: Array, name: str, run: Pass) -> Result:
    run.stages += 1
    weight = run.parameters[f"{name}.weight"]
    if run.is_sparse:
        run.touched[f"{name}.weight"], run.is_sparse = np.count_nonzero(x, axis=0) > 0, False

    def back(gradient: Array) -> Array:
        run.gradients[f"{name}.weight"] = x.T @ gradient
        if f"{name}.bias" in run.parameters:
            run.gradients[f"{name}.bias"] = gradient.sum(axis=0)
        return gradient @ weight.T

    return x @ weight + run.parameters.get(f"{name}.bias", 0), back


def chain(layers: Iterable[Layer | int], x: Array, name: str, run: Pass) -> Result:
    backs = []
    for index, layer in enumerate(as_layers(layers)):
        x, layer_back = apply(layer, x, f"{name}.{index}", run)
        backs.append(layer_back)

    def back(gradient: Array) -> Array:
        for layer_back in reversed(backs):
            gradient = layer_back(gradient)
        return gradient

    return x, back


@singledispatch
def apply(layer: Layer, x: Array, name: str, run: Pass) -> Result:
    raise NotImplementedError(f"{type(layer).__name__} has no reference.")


@apply.register
def dense(layer: Dense, x: Array, name: str, run: Pass) -> Result:
    z, affine_back = affine(x, name, run)
    # The engine fuses these activations with the product.
    run.stages -= name_and_setting(layer.activation)[0] in ACTIVATIONS
    value, back = activation(Activation(layer.activation), z, name, run)
    return value, lambda gradient: affine_back(back(gradient))


@apply.register
def activation(layer: Activation, z: Array, name: str, run: Pass) -> Result:
    run.stages += 1
    kind, setting = name_and_setting(layer.activation)
    if kind in ACTIVATIONS:
        value, slope = ACTIVATIONS[kind](z, setting)
        return value, lambda gradient: gradient * slope
    if kind == "softmax":
        p = np.exp(log_softmax(z))
        return p, lambda g: p * (g - (p * g).sum(axis=1, keepdims=True))
    value, slope = rectifier(z, run.parameters[f"{name}.slope"])

    def back(gradient: Array) -> Array:
        run.gradients[f"{name}.slope"] = (gradient * np.minimum(z, 0)).sum(axis=0)
        return gradient * slope

    return value, back


@apply.register
def clip(layer: Clip, x: Array, name: str, run: Pass) -> Result:
    run.stages += 1
    value = x.clip(layer.low, layer.high)
    return value, lambda gradient: gradient * (value == x)


@apply.register
def maxout(layer: Maxout, x: Array, name: str, run: Pass) -> Result:
    z, affine_back = affine(x, name, run)
    run.stages += 1
    pieces = z.reshape(len(z), layer.pieces, layer.units)
    won = pieces.argmax(axis=1, keepdims=True) == np.arange(layer.pieces)[:, None]
    return pieces.max(axis=1), lambda g: affine_back((won * g[:, None]).reshape(z.shape))


@apply.register
def dropout(layer: Dropout, x: Array, name: str, run: Pass) -> Result:
    factor: Array | float = 1 if layer.rescale else 1 - layer.rate
    if run.dropout_key is not None:
        keeps = dropout_keeps(draw(run.dropout_key, run.stages), x.shape, layer.rate)
        factor = keeps / (1 - layer.rate if layer.rescale else 1)
    run.stages += 1
    return x * factor, lambda gradient: gradient * factor


@apply.register
def layer_norm(layer: LayerNorm, x: Array, name: str, run: Pass) -> Result:
    run.stages += 1
    run.is_sparse = False
    gain = run.parameters[f"{name}.gain"]
    deviation = np.sqrt(x.var(axis=1, keepdims=True) + layer.epsilon)
    standard = (x - x.mean(axis=1, keepdims=True)) / deviation

    def back(gradient: Array) -> Array:
        run.gradients[f"{name}.gain"] = (gradient * standard).sum(axis=0)
        run.gradients[f"{name}.shift"] = gradient.sum(axis=0)
        scaled = gradient * gain
        tilt = (scaled * standard).mean(axis=1, keepdims=True)
        return (scaled - scaled.mean(axis=1, keepdims=True) - standard * tilt) / deviation

    return gain * standard + run.parameters[f"{name}.shift"], back


@apply.register
def residual(layer: Residual, x: Array, name: str, run: Pass) -> Result:
    run.stages += 1
    value, back = chain(layer.layers, x, name, run)
    run.stages += 1
    return x + value, lambda gradient: gradient + back(gradient)


@apply.register
def scale(layer: Scale, x: Array, name: str, run: Pass) -> Result:
    run.stages += 1
    scales = run.parameters[f"{name}.scale"]

    def back(gradient: Array) -> Array:
        run.gradients[f"{name}.scale"] = (gradient * x).sum(axis=0)
        return gradient * scales

    return x * scales, back


@apply.register
def category_embedding(layer: CategoryEmbedding, x: Array, name: str, run: Pass) -> Result:
    run.stages += 1
    kept = x.shape[1] - len(layer.counts)
    one_hots = [x[:, [kept + i]] == np.arange(count) for i, count in enumerate(layer.counts)]
    parts = [one_hot @ run.parameters[f"{name}.table{i}"] for i, one_hot in enumerate(one_hots)]
    run.touched |= {f"{name}.table{i}": one_hot.any(axis=0) for i, one_hot in enumerate(one_hots)}

    def back(gradient: Array) -> Array:
        ends = np.cumsum([kept, *(part.shape[1] for part in parts[:-1])])
        by_kept, *by_parts = np.split(gradient, ends, axis=1)
        for i, (one_hot, by_part) in enumerate(zip(one_hots, by_parts, strict=True)):
            run.gradients[f"{name}.table{i}"] = one_hot.T @ by_part
        return np.hstack([by_kept, np.zeros((len(x), len(parts)))])

    return np.hstack([x[:, :kept], *parts]), back


@apply.register
def number_embedding(layer: _NumberEmbedding, x: Array, name: str, run: Pass) -> Result:
    run.stages += 1
    rate, offset = run.parameters[f"{name}.rate"], run.parameters[f"{name}.offset"]
    maps = run.parameters[f"{name}.map"].reshape(layer.columns, layer.size, layer.features)
    numbers = x[:, : layer.columns, None]
    f = ACTIVATIONS["sin" if isinstance(layer, PeriodicEmbedding) else "hard_tanh"]
    features, slope = f(rate * numbers + offset, 0)

    def back(gradient: Array) -> Array:
        by_input, by_appended = np.split(gradient.copy(), [x.shape[1]], axis=1)
        by_appended = by_appended.reshape(len(x), layer.columns, layer.size)
        by_angle = np.einsum("rcs,csk->rck", by_appended, maps) * slope
        by_map = np.einsum("rcs,rck->csk", by_appended, features)
        run.gradients[f"{name}.map"] = by_map.reshape(-1, layer.features)
        run.gradients[f"{name}.rate"] = (by_angle * numbers).sum(axis=0)
        run.gradients[f"{name}.offset"] = by_angle.sum(axis=0)
        by_input[:, : layer.columns] += (by_angle * rate).sum(axis=2)
        return by_input

    return np.hstack([x, np.einsum("rck,csk->rcs", features, maps).reshape(len(x), -1)]), back


@apply.register
def grid_embedding(layer: GridEmbedding, x: Array, name: str, run: Pass) -> Result:
    run.stages += 1
    numbers = x[:, : layer.columns, None]
    hats, values, slopes = [], [], []
    for index, pieces in enumerate(layer.pieces):
        points = run.parameters[f"{name}.grid{index}.weight"].T.reshape(
            layer.columns, -1, layer.size
        )
        way = (np.clip(numbers, -1, 1) + 1) * pieces / 2
        hats.append(np.maximum(1 - abs(way - np.arange(pieces + 1)), 0))
        values.append(np.einsum("rck,cks->rcs", hats[-1], points))
        is_inside = (np.floor(way) == np.arange(pieces)) & (abs(numbers) < 1)
        slopes.append(np.einsum("rck,cks->rcs", is_inside, np.diff(points, axis=1) * pieces / 2))

    def back(gradient: Array) -> Array:
        by_input, by_appended = np.split(gradient.copy(), [x.shape[1]], axis=1)
        by_appended = by_appended.reshape(len(x), layer.columns, layer.size)
        for index, hat in enumerate(hats):
            by_points = np.einsum("rck,rcs->cks", hat, by_appended)
            run.gradients[f"{name}.grid{index}.weight"] = by_points.reshape(layer.columns, -1).T
        by_input[:, : layer.columns] += (by_appended * np.sum(slopes, axis=0)).sum(axis=2)
        return by_input

    return np.hstack([x, np.sum(values, axis=0).reshape(len(x), -1)]), back
