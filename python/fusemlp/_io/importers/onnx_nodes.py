"""Runs the nodes of an ONNX graph, once it is known that their results are not too large."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._data import Array
from .trace import ROWS, Kind, Span, Step, refuse

# ONNX's reference implementation runs these, and its rules give their shapes beforehand.
_STANDARD = """
    Abs Add And ArgMax Celu Clip Concat Constant ConstantOfShape Cos CumSum Div Elu Equal Exp Expand
    Flatten Floor Gather Gelu Gemm GlobalAveragePool Greater GreaterOrEqual HardSigmoid HardSwish
    Identity InstanceNormalization IsNaN LeakyRelu Less LessOrEqual Log LogSoftmax MatMul Max Min
    Mish Mod Mul Neg Not Or PRelu Pad Pow Range Reciprocal ReduceL2 ReduceMax ReduceMean ReduceProd
    ReduceSum ReduceSumSquare Relu Reshape Selu Shape Sigmoid Sign Sin Size Slice Softmax Softplus
    Split Sqrt Squeeze Sub Sum Swish Tanh ThresholdedRelu Transpose Unsqueeze Where
""".split()  # noqa: SIM905
_KINDS: dict[str, Kind] = {
    "Equal": "foreign",
    "IsNaN": "foreign",
    "Conv": "foreign",
    "PRelu": "prelu",
}
# All that a graph makes may hold this many items, and so many more for each in its file.
_FREE_ITEMS, _ITEMS_PER_STORED = 2**20, 16
_FREE_WIDTH = 2**15  # a wider row needs as many items in the file
_MOST_RESULTS = 256  # of one node
_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_MOST_DATA = 64  # items of a constant that may decide a shape


def _like(x: Array, values: Any) -> Array:
    return np.broadcast_to(np.asarray(values, np.float64), x.shape)


def _batch_norm(x: Array, *given: Array, epsilon: float = 1e-5, **settings: Any) -> Array:
    if settings.get("training_mode"):
        raise ValueError("it is in training mode")
    gain, shift, mean, variance = (_like(x, y.reshape(-1, *[1] * (x.ndim - 2))) for y in given)
    return (x - mean) / np.sqrt(variance + epsilon) * gain + shift


def _layer_norm(
    x: Array, gain: Array, shift: Any = None, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Array:
    axes = tuple(range(axis % x.ndim, x.ndim))
    x = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)
    return x * _like(x, gain) + _like(x, 0 if shift is None else shift)


def _dropout(x: Array, rate: Any = None, is_training: Any = False, **_: Any) -> Array:
    if is_training:
        raise ValueError("it is in training mode")
    return x


def _cast(x: Array, to: int, **_: Any) -> Array:
    """Real numbers stay in float64. The keys are ONNX's numbers for types."""
    types = {1: np.float64, 11: np.float64, 6: np.int32, 7: np.int64, 9: bool, 8: object}
    if to not in types or (types[to] is object) != (x.dtype == object):
        raise ValueError("it is to a type that loses digits, or between text and numbers")
    return x.astype(types[to])


def _conv(x: Array, kernels: Array, group: int) -> Array:
    """Only the form that `to_onnx` writes."""
    found = np.einsum("rgk,gsk->rgs", x, kernels.reshape(group, -1, x.shape[2]))
    return found.reshape(len(x), -1, 1)


# These are no standard's, or the reference rounds or mistakes them. But for Conv, they keep shapes.
_OWN: dict[str, Callable[..., Array]] = {
    "BatchNormalization": _batch_norm,
    "Binarizer": lambda x, threshold=0.0: 1.0 * (x > threshold),
    "Cast": _cast,
    "CastLike": lambda x, like, **_: x.astype(like.dtype),
    "Conv": _conv,
    "Dropout": _dropout,
    "Erf": np.vectorize(math.erf, otypes=[float]),
    "Erfc": np.vectorize(math.erfc, otypes=[float]),
    "LayerNormalization": _layer_norm,
    "Scaler": lambda x, offset=0.0, scale=1.0: (x - _like(x, offset)) * _like(x, scale),
    "ZipMap": lambda x, **_: x,
}


def widened(array: Any) -> Array:
    array = np.asarray(array)
    return array.astype(np.float64) if array.dtype.kind in "fV" else array


class Tracer:
    """It runs a graph on zeros, and notes a step for each value that depends on the rows."""

    def __init__(self, onnx: Any, opset: int, stored_items: int, rows: int) -> None:
        self.onnx, self.opset, self.rows = onnx, opset, rows
        self.values: dict[str, Array] = {}
        self.live: dict[str, Step] = {}
        self.steps: list[Step] = []
        self._room = _FREE_ITEMS + _ITEMS_PER_STORED * stored_items
        self._most_live = rows * max(_FREE_WIDTH, stored_items)

    def spend(self, name: str, shape: Sequence[int], is_live: bool) -> None:
        self._room -= math.prod(shape) // (min(self.rows, ROWS) if is_live else 1)
        is_wide = is_live and math.prod(shape) > self._most_live
        if self._room < 0 or is_wide or min(shape, default=0) < 0:
            refuse(name, f"its shape {tuple(shape)} is out of all proportion to the file's size")

    def note(self, key: str, step: Step, value: Array) -> None:
        self.values[key], self.live[key] = value, step
        self.steps.append(step)

    def span(self, entry: Step, last: Step) -> Span:
        return Span(entry, self.steps, self.rows).up_to(last)

    def _shapes(self, node: Any, given: Mapping[str, Array]) -> list[list[int]]:
        """By the operator's own rules, in float32, which every operator takes."""
        onnx, types, data = self.onnx, {}, {}
        for key, x in given.items():
            dtype = np.dtype(np.float32) if x.dtype == np.float64 else x.dtype
            code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
            types[key] = onnx.helper.make_tensor_type_proto(code, x.shape)
            if key not in self.live and x.size <= _MOST_DATA:
                data[key] = onnx.numpy_helper.from_array(x.astype(dtype))
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        opsets = [onnx.helper.make_opsetid("", self.opset)]
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, opsets)
        tensors = [found[x].tensor_type for x in node.output if x]
        if not all(
            x.HasField("shape") and all(y.HasField("dim_value") for y in x.shape.dim)
            for x in tensors
        ):
            raise ValueError("the size of its result cannot be known beforehand")
        return [[size.dim_value for size in x.shape.dim] for x in tensors]

    def _runner(self, node: Any, settings: Mapping[str, Any]) -> Callable[..., list[Array]]:
        if node.op_type in _OWN:
            return lambda given: [_OWN[node.op_type](*map(given.get, node.input), **settings)]
        from onnx.reference import ReferenceEvaluator

        # Given a node alone, it would follow the newest opset.
        names, helper = [x for x in node.output if x], self.onnx.helper
        ends = ([*map(helper.make_empty_tensor_value_info, x)] for x in (node.input, names))
        graph = helper.make_graph([node], "node", *ends)
        evaluator = ReferenceEvaluator(graph, opsets={"": self.opset, "ai.onnx": self.opset})
        return lambda given: [widened(x) for x in evaluator.run(names, given)]

    def add(self, node: Any) -> None:
        name = node.op_type + f" {node.name!r}" * bool(node.name)
        if node.op_type == "ArrayFeatureExtractor":
            node = self.onnx.helper.make_node("Gather", node.input, node.output, axis=-1)
        if node.op_type not in (*_STANDARD, *_OWN) or node.domain not in _DOMAINS:
            refuse(name)
        if len(node.output) > _MOST_RESULTS:
            refuse(name, f"it has over {_MOST_RESULTS} results")
        settings = {x.name: self.onnx.helper.get_attribute_value(x) for x in node.attribute}
        if "sparse_value" in settings or (node.op_type == "Conv" and settings.keys() != {"group"}):
            refuse(name)
        keys = [x for x in dict.fromkeys(node.input) if x in self.live]
        if node.op_type in ("Shape", "Size", "CastLike"):
            keys = [x for x in keys if node.op_type == "CastLike" and x == node.input[0]]
        try:
            given = {x: self.values[x] for x in node.input if x}
            keeps_shape = node.op_type in _OWN and node.op_type != "Conv"
            shapes = [given[node.input[0]].shape] if keeps_shape else self._shapes(node, given)
        except Exception as error:
            refuse(name, f"it is not well formed ({error})")
        for shape in shapes:
            self.spend(name, shape, bool(keys))
        try:
            results = (runner := self._runner(node, settings))(given)
        except Exception as error:
            refuse(name, str(error).partition("\n")[0].rstrip("."))
        fixed = {key: x for key, x in given.items() if key not in keys}

        def run(which: int, *values: Array) -> Array:
            return runner(fixed | dict(zip(keys, values, strict=True)))[which]

        for which, (key, value) in enumerate(zip(filter(None, node.output), results, strict=False)):
            self.values[key] = value
            if keys:
                step = Step(name, "plain", value.shape, [self.live[x] for x in keys])
                step.run = functools.partial(run, which)
                _describe(step, node, settings, [*map(fixed.get, node.input)])
                self.note(key, step, value)


def _describe(step: Step, node: Any, settings: Mapping[str, Any], fixed: Sequence[Any]) -> None:
    """`fixed` has each of the node's operands that does not depend on the rows."""
    reals = [x for x in fixed if x is not None and x.dtype.kind == "f" and x.size == 1]
    step.numbers = [*(x.item() for x in reals), *(x for x in settings.values() if type(x) is float)]
    live = [i for i, x in enumerate(fixed) if x is None and node.input[i]]
    if node.op_type in ("Gemm", "MatMul") and live == [0]:
        matrix = fixed[1].T if settings.get("transB") else fixed[1]
        matrix = matrix.reshape(-1, matrix.shape[-1] if matrix.ndim > 1 else 1)
        step.kind, step.weight = "matrix", matrix * settings.get("alpha", 1.0)
        step.has_bias = len(fixed) > 2 and fixed[2] is not None
    elif node.op_type == "Dropout":
        step.kind, step.numbers = "dropout", [float(f"{[*step.numbers, 0.5][0]:.6g}")]
    elif (
        node.op_type in ("Add", "Sub", "Sum") and len(live) == len(fixed) == len(step.sources) == 2
    ):
        step.kind = "sum"
    else:
        step.kind = _KINDS.get(node.op_type, "plain")
