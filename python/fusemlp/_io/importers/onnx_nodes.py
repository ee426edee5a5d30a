"""Runs the nodes of an ONNX graph, once it is known that their results are not too large."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._data import Array
from .onnx_operators import ELEMENTWISE, OWN_KERNELS, current_settings
from .trace import ROWS, Kind, Step, StepSpan, refuse

# ONNX's reference implementation runs these, and its rules give their shapes beforehand.
_STANDARD = """
    Abs Add And ArgMax Celu Clip Concat Constant ConstantOfShape Cos CumSum Div Elu Equal Exp Expand
    Flatten Floor Gather Gelu Gemm GlobalAveragePool Greater GreaterOrEqual HardSigmoid HardSwish
    Identity InstanceNormalization IsNaN LeakyRelu Less LessOrEqual Log MatMul Max Min Mod Mul Neg
    Not Or Pad Pow Range Reciprocal ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Relu Reshape Round ScatterND Selu Shape Sign Sin Size Slice
    Split Sqrt Squeeze Sub Sum Swish Tanh ThresholdedRelu Transpose Unsqueeze Where
""".split()  # noqa: SIM905
_KINDS: dict[str, Kind] = {
    "ArgMax": "argmax",
    "Binarizer": "threshold",
    "Equal": "unsupported",
    "IsNaN": "unsupported",
    "PRelu": "prelu",
    "Round": "threshold",
}
_LINEAR = """
    Add Concat Flatten Identity Neg ReduceMean ReduceSum Reshape Scaler Slice Split Squeeze Sub Sum
    Unsqueeze
""".split()  # noqa: SIM905
# On whole numbers these round their results, and the rows are traced as real numbers.
_ROUNDING = ("Div", "Pow", "ReduceL2", "ReduceLogSumExp", "ReduceMean")
# All that a graph makes may hold this many items, and so many more for each in its file.
_BASE_ITEMS, _ITEMS_PER_STORED = 2**20, 16
_BASE_WIDTH = 2**15  # a wider row needs as many items in the file
_MOST_RESULTS = 256  # that one node may have
_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_MOST_DATA = 64  # shape inference is given the values of constants up to this size


def in_float64(array: Any) -> Array:
    array = np.asarray(array)
    return array.astype(np.float64) if array.dtype.kind in "fV" else array


class OnnxTracer:
    """Runs a graph on zeros, and records a step for each value that depends on the rows."""

    def __init__(self, onnx: Any, opset: int, stored_items: int, rows: int) -> None:
        self.onnx, self.opset, self.rows = onnx, opset, rows
        self.values: dict[str, Array] = {}
        self.traced: dict[str, Step] = {}
        self.steps: list[Step] = []
        # These are the inputs of whole numbers, and their results before any Cast.
        self.integer_values: set[str] = set()
        self._items_left = _BASE_ITEMS + _ITEMS_PER_STORED * stored_items
        self._most_traced = rows * max(_BASE_WIDTH, stored_items)

    def reserve(self, name: str, shape: Sequence[int], is_traced: bool) -> None:
        """Counts a tensor against the limit on memory.

        An empty axis counts as one, since an operator may allocate the others before it.
        """
        items = math.prod(max(size, 1) for size in shape)
        self._items_left -= items // (min(self.rows, ROWS) if is_traced else 1)
        is_wide = is_traced and items > self._most_traced
        if self._items_left < 0 or is_wide or min(shape, default=0) < 0:
            refuse(name, f"its shape {tuple(shape)} is out of all proportion to the file's size")

    def record(self, key: str, step: Step, value: Array) -> None:
        self.values[key], self.traced[key] = value, step
        self.steps.append(step)

    def span(self, entry: Step, last: Step) -> StepSpan:
        return StepSpan(entry, self.steps, self.rows).up_to(last)

    def _shapes(self, node: Any, given: Mapping[str, Array]) -> list[list[int]]:
        """Infers the shapes of a node's results, in float32, which every operator takes.

        Range alone has a size that depends on real numbers, which must not be rounded.
        """
        onnx, types, data = self.onnx, {}, {}
        if node.op_type == "Range" and self.traced.keys().isdisjoint(node.input):
            start, limit, delta = (given[x].item() for x in node.input)
            return [[max(math.ceil((limit - start) / delta), 0)]]
        if node.op_type in ("GreaterOrEqual", "LessOrEqual"):  # they have no rules before opset 16
            return [[*np.broadcast_shapes(*(x.shape for x in given.values()))]]
        for key, x in given.items():
            dtype = np.dtype(np.float32) if x.dtype == np.float64 else x.dtype
            code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
            types[key] = onnx.helper.make_tensor_type_proto(code, x.shape)
            if key not in self.traced and x.size <= _MOST_DATA:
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
        if node.op_type in OWN_KERNELS:
            return lambda given: [
                OWN_KERNELS[node.op_type](*map(given.get, node.input), **settings)
            ]
        if node.op_type in ELEMENTWISE:
            function, names = ELEMENTWISE[node.op_type], [*node.input]
            return lambda given: [np.asarray(function(*map(given.get, names)))]
        if node.op_type == "Unsqueeze" and "axes" in settings:  # the reference mistakes their order
            return lambda given: [np.expand_dims(given[node.input[0]], settings["axes"])]
        from onnx.reference import ReferenceEvaluator

        # Given a node alone, it would follow the newest opset.
        names, helper = [x for x in node.output if x], self.onnx.helper
        ends = ([*map(helper.make_empty_tensor_value_info, x)] for x in (node.input, names))
        graph = helper.make_graph([node], "node", *ends)
        evaluator = ReferenceEvaluator(graph, opsets={"": self.opset, "ai.onnx": self.opset})
        return lambda given: [in_float64(x) for x in evaluator.run(names, given)]

    def add(self, node: Any) -> None:
        name = f"{node.op_type} {node.name!r}" if node.name else node.op_type
        if node.op_type == "ArrayFeatureExtractor":
            node = self.onnx.helper.make_node("Gather", node.input, node.output, axis=-1)
        if node.op_type.startswith(("Random", "Multinomial", "Bernoulli")):
            refuse(name, "it is random. Export a policy with deterministic=True")
        if node.op_type not in (*_STANDARD, *OWN_KERNELS) or node.domain not in _DOMAINS:
            refuse(name)
        settings = {x.name: self.onnx.helper.get_attribute_value(x) for x in node.attribute}
        if max(len(node.output), settings.get("num_outputs", 0)) > _MOST_RESULTS:
            refuse(name, f"it has over {_MOST_RESULTS} results")
        if "sparse_value" in settings:
            refuse(name)
        if settings.get("select_last_index"):
            refuse(name, "it takes the last of equal scores")
        if not self.integer_values.isdisjoint(node.input) and node.op_type not in (
            "Cast",
            "Shape",
            "Size",
        ):
            if node.op_type in _ROUNDING:
                refuse(name, "it rounds its results to whole numbers")
            self.integer_values.update(node.output)
        keys = [x for x in dict.fromkeys(node.input) if x in self.traced]
        if node.op_type in ("Shape", "Size", "CastLike"):
            keys = [x for x in keys if node.op_type == "CastLike" and x == node.input[0]]
        try:
            given = {x: self.values[x] for x in node.input if x}
            is_own = node.op_type in OWN_KERNELS
            shapes = [given[node.input[0]].shape] if is_own else self._shapes(node, given)
            if node.op_type == "Pad":  # it may add far more on one side than it cuts on the other
                pads = settings["pads"] if "pads" in settings else given[node.input[1]].tolist()
                if min(pads, default=0) < 0 < max(pads):
                    shapes.append([size + 2 * max(pads) for size in given[node.input[0]].shape])
        except Exception as error:
            refuse(name, f"it is not well formed ({error})")
        for shape in shapes:
            self.reserve(name, shape, bool(keys))
        try:
            runner = self._runner(node, current_settings(node, settings, self.opset))
            results = runner(given)
        except Exception as error:
            refuse(name, str(error).partition("\n")[0].rstrip("."))
        fixed = {key: x for key, x in given.items() if key not in keys}

        def run(which: int, *values: Array) -> Array:
            return runner(fixed | dict(zip(keys, values, strict=True)))[which]

        for which, (key, value) in enumerate(zip(filter(None, node.output), results, strict=False)):
            self.values[key] = value
            if keys:
                step = Step(name, "plain", value.shape, [self.traced[x] for x in keys])
                step.run, step.value_kind = functools.partial(run, which), value.dtype.kind
                _describe(step, node, settings, [*map(fixed.get, node.input)], self.rows)
                self.record(key, step, value)


def _describe(
    step: Step, node: Any, settings: Mapping[str, Any], fixed: Sequence[Any], rows: int
) -> None:
    """Fills in a step's kind and constants. `fixed` has the operands that are not traced."""
    constants = [*fixed, *(np.array(x) for x in settings.values() if type(x) in (float, list))]
    reals = [x for x in constants if x is not None and x.dtype.kind == "f"]
    step.numbers = [x.item() for x in reals if x.size == 1]
    traced = [i for i, x in enumerate(fixed) if x is None and node.input[i]]
    if node.op_type in (*_LINEAR, "Gemm", "MatMul", "Mul"):
        step.bounds = "none" if node.op_type in _LINEAR or len(traced) == 1 else "zero"
    elif node.op_type in ("Div", "Gather") and traced == [0]:
        step.bounds = "none"
    if node.op_type in ("Gemm", "MatMul") and traced == [0]:
        matrix = fixed[1].T if settings.get("transB") else fixed[1]
        matrix = matrix.reshape(-1, matrix.shape[-1] if matrix.ndim > 1 else 1)
        step.kind, step.weight = "matrix", matrix * settings.get("alpha", 1.0)
        step.has_bias = len(fixed) > 2 and fixed[2] is not None
    elif node.op_type == "BatchNormalization" and traced == [0]:
        momentum, epsilon = 1 - settings.get("momentum", 0.9), settings.get("epsilon", 1e-5)
        step.mark_batch_norm(rows, fixed[1:], round(momentum, 6), epsilon)
    elif node.op_type == "Dropout":
        step.kind, step.numbers = "dropout", [float(f"{[*step.numbers, 0.5][0]:.6g}")]
    elif (
        node.op_type in ("Add", "Sub", "Sum")
        and len(traced) == len(fixed) == len(step.sources) == 2
    ):
        step.kind = "sum"
    else:
        step.kind, step.arrays = _KINDS.get(node.op_type, "plain"), [x for x in reals if x.size > 1]
