"""Export to ONNX, in float32."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import outputs
from .._data import Array, Scaling
from .._engine import Model, Stage
from .atomic import Path
from .graph import Graph, Result


def _gelu(g: Graph, x: str, _: float) -> str:
    return g.Mul(x, g.Mul(g.Add(g.Erf(g.Div(x, math.sqrt(2))), 1.0), 0.5))


_ACTIVATIONS: dict[str, Callable[[Graph, str, float], str]] = {
    "identity": lambda g, x, _: x,
    "relu": lambda g, x, _: g.Relu(x),
    "leaky_relu": lambda g, x, slope: g.LeakyRelu(x, alpha=slope),
    "abs": lambda g, x, _: g.Abs(x),
    "tanh": lambda g, x, _: g.Tanh(x),
    "hard_tanh": lambda g, x, _: g.Clip(x, -1.0, 1.0),
    "sigmoid": lambda g, x, _: g.Sigmoid(x),
    "softplus": lambda g, x, _: g.Softplus(x),
    "elu": lambda g, x, alpha: g.Elu(x, alpha=alpha),
    "selu": lambda g, x, _: g.Selu(x),
    "gelu": _gelu,
    "silu": lambda g, x, _: g.Mul(x, g.Sigmoid(x)),
    "mish": lambda g, x, _: g.Mish(x),
    "sin": lambda g, x, _: g.Sin(x),
}


def _look_up(g: Graph, codes: str, table: Array) -> str:
    """Any value but a code takes an added row of zeros."""
    is_code = g.Equal(codes, g.Clip(g.Floor(codes), 0.0, len(table) - 1.0))
    rows = g.Cast(g.Where(is_code, codes, float(len(table))), to=g.code(np.int64))
    return g.Flatten(g.Gather(np.vstack([table, np.zeros_like(table[:1])]), rows))


def _on_grid(g: Graph, numbers: str, points: Array) -> str:
    """(rows, columns, size), from `points` of the shape (columns, pieces + 1, size)."""
    columns, count, size = points.shape
    way = g.Mul(g.Add(g.Clip(numbers, -1.0, 1.0), 1.0), (count - 1) / 2)
    piece = g.Min(g.Floor(way), count - 2.0)
    # The second bound is for a NaN, which goes on in the share.
    below = g.Clip(g.Cast(piece, to=g.code(np.int64)), 0, count - 2)
    places, table = g.Add(below, np.arange(columns) * count), points.reshape(-1, size)
    rises = g.Gather(np.diff(table, axis=0), places)
    return g.Add(g.Gather(table, places), g.Mul(g.Unsqueeze(g.Sub(way, piece), [2]), rises))


def _stage(g: Graph, stage: Stage, x: str, width: int, tensors: list[Array]) -> str:
    match stage.kind:
        case "affine":
            return _ACTIVATIONS[stage.activation](g, g.Gemm(x, *tensors), stage.settings[0])
        case "activation":
            return _ACTIVATIONS[stage.activation](g, x, stage.settings[0])
        case "prelu":
            return g.PRelu(x, *tensors)
        case "softmax":
            return g.Softmax(x, axis=1)
        case "maxout":
            pieces = g.Reshape(x, [-1, width // stage.width, stage.width])
            return g.ReduceMax(pieces, [1], keepdims=0)
        case "layer_norm":
            return g.LayerNormalization(x, *tensors, epsilon=stage.settings[0])
        case "scale":
            return g.Mul(x, *tensors)
        case "category_embedding":
            kept = width - len(tensors)
            parts = [_look_up(g, g.columns(x, i, i + 1), t) for i, t in enumerate(tensors, kept)]
            return g.Concat(*([g.columns(x, 0, kept)] if kept else []), *parts, axis=1)
        case "number_embedding":
            rate, offset, maps = tensors
            columns = g.Unsqueeze(g.columns(x, 0, len(rate)), [2])
            features = _ACTIVATIONS[stage.activation](g, g.Add(g.Mul(columns, rate), offset), 0)
            # On an empty batch, Einsum and batched MatMul crash older versions of ONNX Runtime.
            appended = g.Conv(features, maps[:, None], group=len(rate))
            return g.Concat(x, g.Flatten(appended), axis=1)
        case "grid_embedding":
            count = tensors[0].shape[1]
            numbers, size = g.columns(x, 0, count), (stage.width - width) // count
            parts = [_on_grid(g, numbers, points.T.reshape(count, -1, size)) for points in tensors]
            return g.Concat(x, g.Flatten(g.Sum(*parts)), axis=1)
        case "dropout":
            dropped, rescales = stage.settings
            return x if rescales else g.Mul(x, 1 - dropped)
    raise NotImplementedError(f"The stage {stage.kind!r} has no ONNX form.")


def linear_outputs(g: Graph, model: Model, x: str) -> str:
    """Appends the network's layers."""
    values = (cast_to_float32(name, view) for name, view in model.views().items())
    forks = []
    width = model.layout.inputs
    for stage in model.layout.stages:
        if stage.kind == "fork":
            forks.append(x)
        elif stage.kind == "join":
            x = g.Add(x, forks.pop())
        else:
            x = _stage(g, stage, x, width, [next(values) for _ in stage.tensors])
        width = stage.width
    return x


def cast_to_float32(name: str, values: Array) -> Array:
    if not abs(values).max() <= np.finfo(np.float32).max:
        raise ValueError(f"{name} has a value that is not finite in float32.")
    return values.astype(np.float32)


class _Real:
    """Takes real values from the network's units to the user's, in float64."""

    def __init__(self, g: Graph, output: outputs.Output, scaling: Scaling | None) -> None:
        self.g, self.output, self.scaling = g, output, scaling
        self.dtype = _exact_type(scaling)

    def _stretched(self, x: str, shift: Any, shape: tuple[int, ...]) -> Result:
        g = self.g
        if self.scaling is not None:
            x = g.Cast(g.Reshape(x, [-1, *shape]), to=g.code(np.float64))
            x = g.Cast(g.Add(g.Mul(x, self.scaling.scale), shift), to=g.code(self.dtype))
        return g.shaped(x, *shape, dtype=self.dtype)

    def location(self, x: str, *shape: int) -> Result:
        return self._stretched(x, self.scaling and self.scaling.shift, shape)

    def scale(self, raw: str, *shape: int) -> Result:
        unit = self.scaling.scale if self.scaling else np.ones(1)
        least = (self.output._length(unit) / unit).astype(np.float32)
        x = self.g.Add(self.g.Softplus(self.g.Reshape(raw, [-1, *shape])), least)
        return self._stretched(x, np.zeros(1), shape)


def _exact_type(scaling: Scaling | None) -> type:
    """float32, unless that would round a column by a thousandth of its spread, as with a time."""
    is_fine = scaling is None or (abs(scaling.shift) < 2**14 * scaling.scale).all()
    return np.float32 if is_fine else np.float64


def _mixture(g: Graph, z: str, output: outputs.Mixture, real: _Real) -> dict[str, Result]:
    count, shape = output.components, (output.components, output.outputs)
    size = math.prod(shape)
    weights = g.Softmax(g.columns(z, 0, count), axis=1)
    means = g.Reshape(g.columns(z, count, count + size), [-1, *shape])
    mean = g.ReduceSum(g.Mul(g.Unsqueeze(weights, [2]), means), [1], keepdims=0)
    return {
        "prediction": real.location(mean, output.outputs),
        "weights": (weights, np.float32, (count,)),
        "location": real.location(means, *shape),
        "scale": real.scale(g.columns(z, count + size, count + 2 * size), *shape),
    }


def _quantiles(g: Graph, z: str, output: outputs.Quantile, real: _Real) -> Result:
    count, levels = output.outputs, output.width // output.outputs
    if levels == 1:
        return real.location(z, count)
    steps = g.Concat(g.columns(z, 0, count), g.Softplus(g.columns(z, count, output.width)), axis=1)
    return real.location(g.CumSum(g.Reshape(steps, [-1, levels, count]), 1), levels, count)


def results_of(
    g: Graph, output: outputs.Output, z: str, scaling: Scaling | None = None
) -> dict[str, Result]:
    """`prediction` is what `predict` gives, and `probabilities` what `predict_proba` does."""
    real = _Real(g, output, scaling)
    match output:
        case outputs.Categorical():
            classes = np.arange(output.width) if output._labels is None else output._labels
            return class_results(g, g.Softmax(z, axis=1), z, classes)
        case outputs.Bernoulli():
            labels = g.Cast(g.Greater(z, 0.0), to=g.code(np.int64))
            return {
                "probabilities": g.shaped(g.Sigmoid(z), output.outputs),
                "prediction": g.shaped(labels, output.outputs, dtype=np.int64),
            }
        case outputs.Gaussian(learn_scale=True, outputs=count):
            return {
                "prediction": real.location(g.columns(z, 0, count), count),
                "scale": real.scale(g.columns(z, count, 2 * count), count),
            }
        case outputs.Mixture():
            return _mixture(g, z, output, real)
        case outputs.Quantile():
            return {"prediction": _quantiles(g, z, output, real)}
        case outputs.Poisson() | outputs.Tweedie():
            z = g.Exp(z)
    return {"prediction": real.location(z, output.width)}


def label_array(classes: Array) -> Array:
    """Labels in a type that ONNX has: numbers as they are, and dates and all else as text."""
    if classes.dtype.kind in "biuf":
        return classes
    return np.array([x.decode() if isinstance(x, bytes) else str(x) for x in classes], object)


def class_results(g: Graph, probabilities: str, scores: str, classes: Array) -> dict[str, Result]:
    """For a classifier that predicts the label with the highest score."""
    labels = label_array(classes)
    return {
        "probabilities": (probabilities, np.float32, (len(classes),)),
        "prediction": (g.Gather(labels, g.ArgMax(scores, axis=1, keepdims=0)), labels.dtype, ()),
    }


def export(model: Model, path: Path) -> None:
    g, units = Graph(), model.units
    x = g.input("X", _exact_type(units.inputs), [model.layout.inputs])
    if units.inputs:
        shift, scale = units.inputs
        x = g.Mul(g.Sub(g.Cast(x, to=g.code(np.float64)), shift), 1 / scale)
        x = g.Cast(x, to=g.code(np.float32))
    results = results_of(g, model.layout.output, linear_outputs(g, model, x), units.targets)
    g.save(path, results, {"feature_names": json.dumps(units.columns)} if units.columns else {})
