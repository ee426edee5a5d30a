"""Export to ONNX, in float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import _checks, outputs
from .._data import Array
from .._engine import Model, Stage
from ..config import __version__
from .atomic import Path, write_atomically

OPSET = 18
IR_VERSION = 8

# An output's value, its type, and its shape after the rows.
Result = tuple[str, Any, tuple[int, ...]]


class Graph:
    """graph.Add(x, 1.0) appends a node and returns the name of its value.

    An operand that is not a name becomes a constant: int64 if it is whole, float32 if it is a
    Python float, and otherwise of its own type.
    """

    def __init__(self) -> None:
        self.onnx = _checks.optional_module("onnx", "onnx")
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._taken: set[str] = set()

    def _name(self, stem: str) -> str:
        name = f"{stem}_{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def code(self, dtype: Any) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def _info(self, name: str, dtype: Any, shape: Sequence[int]) -> Any:
        return self.onnx.helper.make_tensor_value_info(name, self.code(dtype), ["rows", *shape])

    def input(self, name: str, dtype: Any, shape: Sequence[int], is_optional: bool = False) -> str:
        """Declare all inputs first, so that no made-up name can clash with theirs.

        An optional one stands for a single row of zeros or empty text when it is not given.
        """
        self._taken.add(name)
        self._inputs.append(self._info(name, dtype, shape))
        if is_optional:
            self._inputs[-1].type.tensor_type.shape.dim[0].Clear()
            default = np.full([1, *shape], "" if dtype is object else 0, dtype)
            self._constants.append(self.onnx.numpy_helper.from_array(default, name))
        return name

    def _operand(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if type(value) is float else None, order="C")
        self._constants.append(self.onnx.numpy_helper.from_array(array, self._name("constant")))
        return self._constants[-1].name

    def __getattr__(self, operator: str) -> Callable[..., str]:
        def add(*operands: Any, **attributes: Any) -> str:
            names, name = [self._operand(x) for x in operands], self._name(operator)
            self._nodes.append(self.onnx.helper.make_node(operator, names, [name], **attributes))
            return name

        return add

    def columns(self, x: str, first: int, last: int) -> str:
        return self.Slice(x, [first], [last], [1])

    def shaped(self, x: str, *shape: int, dtype: Any = np.float32) -> Result:
        """Rows of that shape, less a last axis of one output."""
        shape = shape[:-1] if shape[-1:] == (1,) else shape
        return self.Reshape(x, [-1, *shape]), dtype, shape

    def save(
        self, path: Path, results: Mapping[str, Result], notes: Mapping[str, str] = {}
    ) -> None:
        helper = self.onnx.helper
        if sum(len(constant.raw_data) for constant in self._constants) >= 2**31 - 2**24:
            raise ValueError("The model is over the 2 GB that an ONNX file can hold.")
        for name, (value, _, _) in results.items():
            self._nodes.append(helper.make_node("Identity", [value], [name]))
        declared = [self._info(name, *result[1:]) for name, result in results.items()]
        model = helper.make_model(
            helper.make_graph(self._nodes, "fusemlp", self._inputs, declared, self._constants),
            opset_imports=[helper.make_opsetid("", OPSET)]
            + [helper.make_opsetid("ai.onnx.ml", 2)] * any(x.domain for x in self._nodes),
            ir_version=IR_VERSION,
            producer_name="fusemlp",
            producer_version=__version__,
        )
        helper.set_model_props(model, dict(notes))
        write_atomically(path, [model.SerializeToString()])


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
            maps = maps.reshape(len(rate), -1, maps.shape[1]).swapaxes(1, 2)
            # As one Einsum, this would crash on an empty batch in ONNX Runtime 1.19 to 1.24.
            by_column = g.MatMul(g.Transpose(features, perm=[1, 0, 2]), maps)
            appended = g.Transpose(by_column, perm=[1, 0, 2])
            return g.Concat(x, g.Flatten(appended), axis=1)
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


def _mixture(g: Graph, z: str, output: outputs.Mixture) -> dict[str, Result]:
    count, shape = output.components, (output.components, output.outputs)
    size = math.prod(shape)
    weights = g.Softmax(g.columns(z, 0, count), axis=1)
    means = g.Reshape(g.columns(z, count, count + size), [-1, *shape])
    scales = g.Add(g.Softplus(g.columns(z, count + size, count + 2 * size)), output.min_scale)
    mean = g.ReduceSum(g.Mul(g.Unsqueeze(weights, [2]), means), [1], keepdims=0)
    return {
        "prediction": g.shaped(mean, output.outputs),
        "weights": (weights, np.float32, (count,)),
        "location": g.shaped(means, *shape),
        "scale": g.shaped(scales, *shape),
    }


def _quantiles(g: Graph, z: str, output: outputs.Quantile) -> Result:
    count, levels = output.outputs, output.width // output.outputs
    if levels == 1:
        return g.shaped(z, count)
    steps = g.Concat(g.columns(z, 0, count), g.Softplus(g.columns(z, count, output.width)), axis=1)
    return g.shaped(g.CumSum(g.Reshape(steps, [-1, levels, count]), 1), levels, count)


def results_of(g: Graph, output: outputs.Output, z: str) -> dict[str, Result]:
    """`prediction` is what `predict` gives, and `probabilities` what `predict_proba` does."""
    match output:
        case outputs.Categorical():
            return {
                "probabilities": (g.Softmax(z, axis=1), np.float32, (output.classes,)),
                "prediction": (g.ArgMax(z, axis=1, keepdims=0), np.int64, ()),
            }
        case outputs.Bernoulli():
            labels = g.Cast(g.Greater(z, 0.0), to=g.code(np.int64))
            return {
                "probabilities": g.shaped(g.Sigmoid(z), output.outputs),
                "prediction": g.shaped(labels, output.outputs, dtype=np.int64),
            }
        case outputs.Gaussian(learn_scale=True, outputs=count):
            scale = g.Add(g.Softplus(g.columns(z, count, 2 * count)), output.min_scale)
            return {
                "prediction": g.shaped(g.columns(z, 0, count), count),
                "scale": g.shaped(scale, count),
            }
        case outputs.Mixture():
            return _mixture(g, z, output)
        case outputs.Quantile():
            return {"prediction": _quantiles(g, z, output)}
        case outputs.Poisson():
            z = g.Exp(z)
    return {"prediction": g.shaped(z, output.width)}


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
    g = Graph()
    z = linear_outputs(g, model, g.input("X", np.float32, [model.layout.inputs]))
    g.save(path, results_of(g, model.layout.output, z))
