"""What each stage and each output computes, in ONNX's operators.

An ONNX graph and a C program are both made by running these functions on a `Builder`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import outputs
from .._data import Array, Scaling
from .._engine import EnsembleModel, Model, QuantizedWeights, Stage

# A builder's handle for a tensor whose first axis is the rows.
Value: TypeAlias = Any
# An output's value, its type, and its shape after the rows.
Result: TypeAlias = tuple[Value, Any, tuple[int, ...]]
# The rounded matrices of a model, by name.
Quantized: TypeAlias = Mapping[str, QuantizedWeights]
# The factor of x³ in the tanh approximation of GELU.
GELU_CUBIC = 0.044715


class NamedConstant(NamedTuple):
    """A constant that starts with the items of the parameter of that name."""

    name: str
    array: Array

    def with_array(self, array: Array) -> NamedConstant:
        return NamedConstant(self.name, array)


class Builder:
    """builder.Add(x, 1.0) appends an operator and returns its value.

    An operand that is not a value becomes a constant: of the builder's `dtype` if it is a Python
    float, and otherwise of its own type.
    """

    def __init__(self, dtype: Any) -> None:
        self.dtype = np.dtype(dtype)
        self.prefix = ""  # of the names of constants, which tells an ensemble's members apart

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        raise NotImplementedError

    def code(self, dtype: Any) -> Any:
        """Returns a dtype in the form that `Cast` takes."""
        return np.dtype(dtype)

    def boundary_dtype(self, scaling: Scaling | None) -> np.dtype[Any]:
        """The type of the inputs or the targets, in the user's units."""
        return self.dtype

    def columns(self, x: Value, first: int, last: int) -> Value:
        return self.Slice(x, [first], [last], [1])

    def begin_network(self, model: Model, prefix: str) -> None:
        """Says that the next operators are those of another network."""
        self.prefix = prefix

    def reordered(self, x: Value, order: Sequence[int] | None) -> Value:
        """Returns those columns of x. None stands for all, as they are."""
        return x if order is None else self.Gather(x, np.array(order), axis=1)

    def gelu_tanh(self, x: Value) -> Value:
        inner = self.Mul(x, self.Add(self.Mul(self.Mul(x, x), GELU_CUBIC), 1.0))
        return _gelu(self, x, self.Tanh(self.Mul(inner, math.sqrt(2 / math.pi))))

    def unit_rms(self, x: Value, width: int, epsilon: float) -> Value:
        """Divides each row of that width by sqrt(its mean square + epsilon)."""
        mean_square = self.Mul(self.ReduceSum(self.Mul(x, x), [1]), 1 / width)
        return self.Mul(x, self.Div(1.0, self.Sqrt(self.Add(mean_square, epsilon))))

    def column_factors(self, gain: NamedConstant, variance: NamedConstant, epsilon: float) -> Value:
        """Returns gain / sqrt(variance + epsilon), which is a constant."""
        return self.Div(gain, self.Sqrt(self.Add(self.Abs(variance), epsilon)))

    def quantized_product(self, x: Value, name: str, weights: QuantizedWeights) -> Value:
        """Multiplies x by the rounded matrix of that name. This default does so in floats."""
        return self.Gemm(x, NamedConstant(name, weights.as_floats().astype(self.dtype)))

    def shaped(self, x: Value, *shape: int, dtype: Any = None) -> Result:
        """Reshapes each row to `shape`, less any last axis of size 1, and describes the result."""
        shape = shape[:-1] if shape[-1:] == (1,) else shape
        return self.Reshape(x, [-1, *shape]), dtype or self.dtype, shape


def _gelu(g: Builder, x: Value, erf: Value) -> Value:
    return g.Mul(x, g.Mul(g.Add(erf, 1.0), 0.5))


_ACTIVATIONS: dict[str, Callable[[Builder, Value, float], Value]] = {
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
    "gelu": lambda g, x, _: _gelu(g, x, g.Erf(g.Div(x, math.sqrt(2)))),
    "gelu_tanh": lambda g, x, _: g.gelu_tanh(x),
    "silu": lambda g, x, _: g.Mul(x, g.Sigmoid(x)),
    "mish": lambda g, x, _: g.Mish(x),
    "sin": lambda g, x, _: g.Sin(x),
}


def _stored(table: NamedConstant, quantized: Quantized) -> tuple[NamedConstant, Array | None]:
    """Returns a table as it is stored, and the step of each column if that is as integers."""
    if weights := quantized.get(table.name):
        return table.with_array(weights.integers), weights.steps
    return table, None


def _gather(g: Builder, table: Value, places: Value, steps: Array | None) -> Value:
    found = g.Gather(table, places)
    return found if steps is None else g.Mul(g.Cast(found, to=g.code(g.dtype)), steps)


def _look_up(g: Builder, codes: Value, table: NamedConstant, steps: Array | None) -> Value:
    """Looks up each code's row of the table. A value that is no code gets zeros."""
    count = len(table.array)
    is_code = g.Equal(codes, g.Clip(g.Floor(codes), 0.0, count - 1.0))
    rows = g.Cast(g.Where(is_code, codes, float(count)), to=g.code(np.int64))
    return g.Flatten(
        _gather(g, table.with_array(np.pad(table.array, [(0, 1), (0, 0)])), rows, steps)
    )


def _on_grid(
    g: Builder, numbers: Value, size: int, grid: NamedConstant, steps: Array | None
) -> Value:
    """Interpolates each number on its column's grid, giving (rows, columns, size)."""
    count, columns = len(grid.array) // size, grid.array.shape[1]
    position = g.Mul(g.Add(g.Clip(numbers, -1.0, 1.0), 1.0), (count - 1) / 2)
    piece = g.Min(g.Floor(position), count - 2.0)
    # The clip keeps the index of a NaN in range. The NaN itself passes on through the fraction.
    below = g.Clip(g.Cast(piece, to=g.code(np.int64)), 0, count - 2)
    places = g.Add(below, np.arange(columns) * count)
    table = g.Identity(grid.with_array(grid.array.T.reshape(-1, size)))
    steps = None if steps is None else steps[:, None]
    start, end = _gather(g, table, places, steps), _gather(g, table, g.Add(places, 1), steps)
    return g.Add(start, g.Mul(g.Unsqueeze(g.Sub(position, piece), [2]), g.Sub(end, start)))


def _quantized_affine(
    g: Builder, stage: Stage, x: Value, tensors: list[NamedConstant], quantized: Quantized
) -> Value:
    if stage.quantized:
        name, biases = next(k for k, v in quantized.items() if v is stage.quantized), tensors
    else:
        name, biases = tensors[0].name, tensors[1:]
    x = g.quantized_product(x, name, quantized[name])
    return _ACTIVATIONS[stage.activation](g, g.Add(x, *biases) if biases else x, stage.settings[0])


def _stage(
    g: Builder,
    stage: Stage,
    x: Value,
    width: int,
    tensors: list[NamedConstant],
    quantized: Quantized,
) -> Value:
    match stage.kind:
        case "quantized_affine" | "affine" if stage.quantized or tensors[0].name in quantized:
            return _quantized_affine(g, stage, x, tensors, quantized)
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
        case "rms_norm":
            return g.Mul(g.unit_rms(x, width, stage.settings[0]), *tensors)
        case "batch_norm":
            gain, shift, mean, variance = tensors
            factor = g.column_factors(gain, variance, stage.settings[1])
            return g.Add(g.Mul(g.Sub(x, mean), factor), shift)
        case "gate":
            a, b = g.columns(x, 0, stage.width), g.columns(x, stage.width, width)
            return g.Mul(_ACTIVATIONS[stage.activation](g, a, stage.settings[0]), b)
        case "clip":
            largest = np.finfo(g.dtype).max
            bounds = np.reshape(stage.settings, (2, -1)).clip(-largest, largest).astype(g.dtype)
            low, high = (x if len(x) > 1 else x.item() for x in bounds)
            return g.Min(g.Max(x, low), high)
        case "scale":
            return g.Mul(x, *tensors)
        case "category_embedding":
            kept = width - len(tensors)
            parts = [
                _look_up(g, g.columns(x, i, i + 1), *_stored(t, quantized))
                for i, t in enumerate(tensors, kept)
            ]
            return g.Concat(*([g.columns(x, 0, kept)] if kept else []), *parts, axis=1)
        case "number_embedding":
            rate, offset, maps = tensors
            columns = g.Unsqueeze(g.columns(x, 0, count := len(rate.array)), [2])
            features = _ACTIVATIONS[stage.activation](g, g.Add(g.Mul(columns, rate), offset), 0)
            # On an empty batch, Einsum and batched MatMul crash older versions of ONNX Runtime.
            appended = g.Conv(features, maps.with_array(maps.array[:, None]), group=count)
            return g.Concat(x, g.Flatten(appended), axis=1)
        case "grid_embedding":
            numbers = g.columns(x, 0, count := tensors[0].array.shape[1])
            size = (stage.width - width) // count
            parts = [_on_grid(g, numbers, size, *_stored(grid, quantized)) for grid in tensors]
            return g.Concat(x, g.Flatten(g.Sum(*parts)), axis=1)
        case "dropout":
            dropped, rescales = stage.settings
            return x if rescales else g.Mul(x, 1 - dropped)
    raise NotImplementedError(f"The stage {stage.kind!r} cannot be exported.")


@np.errstate(over="ignore")
def _finite(name: str, values: Array, dtype: np.dtype[Any]) -> Array:
    if not np.isfinite(values := values.astype(dtype)).all():
        cure = " Export it with dtype='float64', unless that is NaN." if dtype == np.float32 else ""
        raise ValueError(f"{name} has a value that is not finite in {dtype}.{cure}")
    return values


def _scaled_inputs(g: Builder, x: Value, scaling: Scaling) -> Value:
    """Applies the input scaling. A second subtraction corrects the rounding of the shift."""
    dtype = g.boundary_dtype(scaling)
    shift, factor = (
        _finite("The scaling of X", x, dtype) for x in (scaling.shift, 1 / scaling.scale)
    )
    x = g.Mul(g.Sub(x, shift) if shift.any() else x, factor)
    if abs(rest := (scaling.shift - shift) / scaling.scale).max() > np.finfo(dtype).eps:
        x = g.Sub(x, rest.astype(dtype))
    return x


def linear_outputs(g: Builder, model: Model, x: Value) -> Value:
    """Appends the network's layers, after any scaling of its inputs."""
    if scaling := model.scaler.inputs:
        x = _scaled_inputs(g, x, scaling)
    if g.boundary_dtype(scaling) != g.dtype:
        x = g.Cast(x, to=g.code(g.dtype))
    values = (
        NamedConstant(name, _finite(name, view, g.dtype)) for name, view in model.views().items()
    )
    skipped = []
    width = model.layout.inputs
    for stage in model.layout.stages:
        if stage.kind == "fork":
            skipped.append(x)
        elif stage.kind == "branch":
            x, skipped[-1] = skipped[-1], x
        elif stage.kind == "join":
            x = g.Add(x, skipped.pop())
        elif stage.kind == "concatenation":
            x = g.Concat(skipped.pop(), x, axis=1)
        else:
            tensors = [next(values) for _ in stage.tensors]
            x = _stage(g, stage, x, width, tensors, model.layout.quantized)
        width = stage.width
    return x


class _TargetUnits:
    """Takes real values from the network's units to the user's."""

    def __init__(self, g: Builder, output: outputs.Output, scaling: Scaling | None) -> None:
        self.g, self.output, self.scaling = g, output, scaling
        self.dtype = g.boundary_dtype(scaling)

    def _unscaled(self, x: Value, shape: tuple[int, ...], is_shifted: bool) -> Result:
        g, dtype = self.g, self.dtype
        if self.scaling is not None:
            shift, scale = (_finite("The scaling of y", x, dtype) for x in self.scaling)
            x = g.Reshape(x, [-1, *shape])
            x = g.Mul(x if dtype == g.dtype else g.Cast(x, to=g.code(dtype)), scale)
            x = g.Add(x, shift) if is_shifted else x
        return g.shaped(x, *shape, dtype=dtype)

    def location(self, x: Value, *shape: int) -> Result:
        return self._unscaled(x, shape, is_shifted=True)

    def scale(self, raw: Value, *shape: int) -> Result:
        unit = self.scaling.scale if self.scaling else np.ones(1)
        least = (self.output.length_setting(unit) / unit).astype(self.g.dtype)
        x = self.g.Add(self.g.Softplus(self.g.Reshape(raw, [-1, *shape])), least)
        return self._unscaled(x, shape, is_shifted=False)


def _mixture(
    g: Builder, z: Value, output: outputs.Mixture, units: _TargetUnits
) -> dict[str, Result]:
    count, shape = output.components, (output.components, output.outputs)
    size = math.prod(shape)
    weights = g.Softmax(g.columns(z, 0, count), axis=1)
    means = g.Reshape(g.columns(z, count, count + size), [-1, *shape])
    mean = g.ReduceSum(g.Mul(g.Unsqueeze(weights, [2]), means), [1], keepdims=0)
    return {
        "prediction": units.location(mean, output.outputs),
        "weights": (weights, g.dtype, (count,)),
        "location": units.location(means, *shape),
        "scale": units.scale(g.columns(z, count + size, count + 2 * size), *shape),
    }


def _quantiles(g: Builder, z: Value, output: outputs.Quantile, units: _TargetUnits) -> Result:
    count, levels = output.outputs, output.width // output.outputs
    if levels == 1:
        return units.location(z, count)
    steps = g.Concat(g.columns(z, 0, count), g.Softplus(g.columns(z, count, output.width)), axis=1)
    return units.location(g.CumSum(g.Reshape(steps, [-1, levels, count]), 1), levels, count)


def _classes(output: outputs.Categorical) -> Array:
    return np.arange(output.width) if output.class_labels is None else output.class_labels


def results_of(
    g: Builder, output: outputs.Output, z: Value, scaling: Scaling | None = None
) -> dict[str, Result]:
    """Appends the output: `prediction` for `predict`, `probabilities` for `predict_proba`."""
    units = _TargetUnits(g, output, scaling)
    match output:
        case outputs.Categorical():
            return class_results(g, g.Softmax(z, axis=1), z, _classes(output))
        case outputs.Bernoulli():
            labels = g.Cast(g.Greater(z, 0.0), to=g.code(np.int64))
            return {
                "probabilities": g.shaped(g.Sigmoid(z), output.outputs),
                "prediction": g.shaped(labels, output.outputs, dtype=np.int64),
            }
        case outputs.Gaussian(learn_scale=True, outputs=count):
            return {
                "prediction": units.location(g.columns(z, 0, count), count),
                "scale": units.scale(g.columns(z, count, 2 * count), count),
            }
        case outputs.Mixture():
            return _mixture(g, z, output, units)
        case outputs.Quantile():
            return {"prediction": _quantiles(g, z, output, units)}
        case outputs.Bounded():
            z, (gain, offset) = _ACTIVATIONS[output.activation](g, z, 0), output.stretch
            if np.ndim(gain):
                gain, offset = gain.astype(g.dtype), offset.astype(g.dtype)
            z = z if output.takes_plain_targets else g.Add(g.Mul(z, gain), offset)
        case outputs.Poisson() | outputs.Tweedie():
            z = g.Exp(z)
    return {"prediction": units.location(z, output.width)}


def members_of(model: Model | EnsembleModel) -> Sequence[Model]:
    return model.models if isinstance(model, EnsembleModel) else [model]


def column_labels(model: Model | EnsembleModel) -> tuple[Any, ...] | None:
    return model.columns if isinstance(model, EnsembleModel) else model.scaler.columns


def input_dtype(g: Builder, model: Model | EnsembleModel) -> np.dtype[Any]:
    """Returns the type of the rows, which is the widest that any member needs."""
    return np.result_type(*(g.boundary_dtype(x.scaler.inputs) for x in members_of(model)))


def _converted(g: Builder, x: Value, dtype: Any, wanted: Any) -> Value:
    return x if dtype == wanted else g.Cast(x, to=g.code(wanted))


def outputs_by_member(g: Builder, model: EnsembleModel, x: Value) -> Iterator[tuple[int, Value]]:
    """Appends each member whose weight is not zero, and yields its number and linear outputs."""
    dtype = input_dtype(g, model)
    for number in np.flatnonzero(model.weights).tolist():
        member, (by_input, by_output) = model.models[number], model.alignments[number]
        g.begin_network(member, f"member{number}.")
        row = _converted(g, g.reordered(x, by_input), dtype, g.boundary_dtype(member.scaler.inputs))
        yield number, g.reordered(linear_outputs(g, member, row), by_output)


def weighted_mean(
    g: Builder, results: Sequence[Result], model: EnsembleModel, least: Any
) -> Result:
    """Averages the results of those members, in the widest of their types and `least`."""
    weights = model.weights[model.weights > 0]
    dtype, shape = np.result_type(least, *(x[1] for x in results)), results[0][2]
    terms = [
        g.Mul(_converted(g, value, own, dtype), np.array([weight], dtype))
        for (value, own, _), weight in zip(results, weights, strict=True)
    ]
    return g.Sum(*terms), dtype, shape


def means_by_head(
    g: Builder, model: EnsembleModel, x: Value, least: Any = np.float32
) -> list[Result]:
    """Appends all the members, and returns each head's mean probabilities or predictions."""
    heads = model.layout.heads
    found: list[list[Result]] = [[] for _ in heads]
    for number, z in outputs_by_member(g, model, x):
        member = model.models[number]
        for head, results in zip(heads, found, strict=True):
            own, place = model.heads_like(head)[number], head.columns
            columns = g.columns(z, place.start, place.stop) if model.layout.has_heads else z
            named = results_of(g, own.output, columns, member.scaler.of_head(own).targets)
            results.append(named["probabilities" if own.output.is_classifier else "prediction"])
    return [weighted_mean(g, x, model, least) for x in found]


def results_of_mean(g: Builder, output: outputs.Output, mean: Result) -> dict[str, Result]:
    """Appends what an ensemble gives for the mean of its probabilities or predictions."""
    if isinstance(output, outputs.Categorical):
        return class_results(g, mean[0], mean[0], _classes(output))
    if isinstance(output, outputs.Bernoulli):
        labels = g.Cast(g.Greater(mean[0], 0.5), to=g.code(np.int64))
        return {"probabilities": mean, "prediction": (labels, np.int64, mean[2])}
    return {"prediction": mean}


def results_by_head(g: Builder, model: Model | EnsembleModel, x: Value) -> list[dict[str, Result]]:
    """Appends the whole model, and returns the results of each head or of the only output."""
    if isinstance(model, EnsembleModel):
        means = zip(model.layout.heads, means_by_head(g, model, x), strict=True)
        return [results_of_mean(g, head.output, mean) for head, mean in means]
    g.begin_network(model, "")
    z, layout, found = linear_outputs(g, model, x), model.layout, []
    for head in layout.heads:
        own = g.columns(z, head.columns.start, head.columns.stop) if layout.has_heads else z
        found.append(results_of(g, head.output, own, model.scaler.of_head(head).targets))
    return found


def label_array(classes: Array) -> Array:
    """Labels in a type that ONNX has: numbers as they are, and dates and all else as text."""
    if classes.dtype.kind in "biuf":
        return classes
    return np.array([x.decode() if isinstance(x, bytes) else str(x) for x in classes], object)


def class_results(
    g: Builder, probabilities: Value, scores: Value, classes: Array
) -> dict[str, Result]:
    """Appends the results of a classifier that predicts the label with the highest score."""
    labels = label_array(classes)
    return {
        "probabilities": (probabilities, g.dtype, (len(classes),)),
        "prediction": (g.Gather(labels, g.ArgMax(scores, axis=1, keepdims=0)), labels.dtype, ()),
    }


def is_out_of_range(scaling: Scaling) -> Array:
    """Marks the columns whose spread is near or past the least or the greatest float32."""
    return abs(np.log2(scaling.scale)) > 100


def is_too_coarse(scaling: Scaling) -> Array:
    """Marks the columns, such as times, that float32 rounds by a thousandth of their spread."""
    return (abs(scaling.shift) >= 2**14 * scaling.scale) | is_out_of_range(scaling)
