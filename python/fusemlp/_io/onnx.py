"""Builds and saves an ONNX graph."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import _checks
from .._data import Array, Scaling
from .._engine import EnsembleModel, Model, QuantizedWeights
from ..config import __version__
from ..outputs import Output
from .atomic import Path, write_atomically
from .description import (
    Builder,
    NamedConstant,
    Result,
    class_results,
    column_labels,
    input_dtype,
    is_too_coarse,
    label_array,
    linear_outputs,
    means_by_head,
    members_of,
    outputs_by_member,
    results_by_head,
    results_of,
    weighted_mean,
)
from .pruning import pruned
from .records import describe
from .spelled_out import SPELLED_OUT

OPSET = 18
IR_VERSION = 8
# The metadata from which `from_onnx` makes the very same model again.
MODEL_NOTE = "fusemlp"


class Graph(Builder):
    """Builds an ONNX graph, whose values are names. An integer operand becomes an int64."""

    def __init__(self, dtype: Any = np.float32) -> None:
        super().__init__(_checks.float_type("dtype", dtype))
        self.onnx = _checks.optional_module("onnx", "onnx")
        self.spelled_out = set(SPELLED_OUT if self.dtype == np.float64 else ())
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._inputs: list[Any] = []
        self._labels: dict[str, str] = {}
        self._taken: set[str] = set()

    def _name(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def boundary_dtype(self, scaling: Scaling | None) -> np.dtype[Any]:
        return np.dtype(np.float64) if scaling and is_too_coarse(scaling).any() else self.dtype

    def code(self, dtype: Any) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def _info(self, name: str, dtype: Any, shape: Sequence[int]) -> Any:
        return self.onnx.helper.make_tensor_value_info(name, self.code(dtype), ["rows", *shape])

    def input(self, name: str, dtype: Any, shape: Sequence[int], is_optional: bool = False) -> str:
        """Declares an input. All must come before any operator, so that no names clash.

        An optional one stands for a single row of zeros or empty text when it is not given.
        """
        self._taken.add(name)
        self._inputs.append(self._info(name, dtype, shape))
        if is_optional:
            self._inputs[-1].type.tensor_type.shape.dim[0].Clear()
            default = np.full([1, *shape], "" if dtype is object else 0, dtype)
            self.constants.append(self.onnx.numpy_helper.from_array(default, name))
        return name

    def _operand(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        name = f"constant_{len(self._taken)}"
        if isinstance(value, NamedConstant):
            name, value = self.prefix + value.name, value.array
        array = np.asarray(value, self.dtype if type(value) is float else None, order="C")
        self.constants.append(self.onnx.numpy_helper.from_array(array, self._name(name)))
        return self.constants[-1].name

    def __getattr__(self, operator: str) -> Callable[..., str]:
        if operator in self.spelled_out:
            return functools.partial(SPELLED_OUT[operator], self)

        def add(*operands: Any, **attributes: Any) -> str:
            names = [self._operand(x) for x in operands]
            name = self._name(f"{operator}_{len(self._taken)}")
            self.nodes.append(self.onnx.helper.make_node(operator, names, [name], **attributes))
            return name

        return add

    def sorted(self, x: str, axis: int, size: int) -> str:
        """Sorts along an axis that has `size` items, in ascending order."""
        names = [self._name(f"TopK_{len(self._taken)}") for _ in ("values", "indices")]
        operands = [x, self._operand([size])]
        self.nodes.append(self.onnx.helper.make_node("TopK", operands, names, axis=axis, largest=0))
        return names[0]

    def quantized_product(self, x: str, name: str, weights: QuantizedWeights) -> str:
        """Rounds each row by its own extremes, with the float32 operations of the engine."""
        if weights.has_factors:
            x = self.Mul(x, NamedConstant(f"{name}.input_factors", weights.input_factors))
        integers = self._operand(NamedConstant(name, weights.integers))
        steps = NamedConstant(f"{name}.steps", weights.steps)
        as_float, as_int = self.code(np.float32), self.code(np.int32)
        if not weights.input_bits:
            return self.Gemm(x, self.Mul(self.Cast(integers, to=as_float), steps))
        share, tiny = 1 / np.float32(weights.levels), np.finfo(np.float32).tiny
        if weights.input_bits == 16:
            step = self.Max(self.Mul(self.ReduceMax(self.Abs(x), [1]), share), tiny)
            rounded = self.Round(self.Mul(x, self.Reciprocal(step)))
            sums = self.Gemm(rounded, self.Cast(integers, to=as_float))
            return self.Mul(self.Mul(sums, step), steps)
        above = self.Relu(self.ReduceMax(x, [1]))
        below = self.Relu(self.Neg(self.ReduceMin(x, [1])))
        step = self.Max(self.Add(self.Mul(above, share), self.Mul(below, share)), tiny)
        inverse = self.Reciprocal(step)
        zero_point = self.Round(self.Mul(below, inverse))
        raised = self.Add(self.Round(self.Mul(x, inverse)), zero_point)
        sums = self.MatMulInteger(self.Cast(raised, to=self.code(np.uint8)), integers)
        # ONNX Runtime's MatMulInteger takes no zero point for each row, so it is subtracted here.
        column_sums = self.ReduceSum(self.Cast(integers, to=as_int), [0])
        sums = self.Sub(sums, self.Mul(self.Cast(zero_point, to=as_int), column_sums))
        return self.Mul(self.Mul(self.Cast(sums, to=as_float), step), steps)

    def add_network(self, model: Model, x: str) -> str:
        """Adds a network's layers on the input `x`, and returns its linear outputs."""
        return linear_outputs(self, model, x)

    def add_ensemble(
        self, model: EnsembleModel, x: str, link: Callable[[str], str] | None = None
    ) -> str:
        """Adds an ensemble, and returns its mean probabilities or predictions in float64.

        With `link`, it is the mean of what that makes, in float64, of each member's linear outputs.
        """
        if link is None:
            return means_by_head(self, model, x, np.float64)[0][0]
        each = [(link(z), np.float64, ()) for _, z in outputs_by_member(self, model, x)]
        return weighted_mean(self, each, model, np.float64)[0]

    def add_results(self, output: Output, z: str) -> dict[str, Result]:
        """Adds the results that `output` computes from the unscaled linear outputs `z`."""
        return results_of(self, output, z)

    def add_class_results(
        self, probabilities: str, scores: str, classes: Array
    ) -> dict[str, Result]:
        """Adds the results of a classifier that predicts the class with the highest score."""
        return class_results(self, probabilities, scores, classes)

    def list_labels(self, key: str, labels: Array) -> None:
        """Lists the labels of classes or columns, as JSON, in the metadata under `key`."""
        self._labels[key] = json.dumps(label_array(labels).tolist())

    def _drop_unused(self, outputs: Iterable[str]) -> None:
        """Removes what no output depends on, such as the labels of an ensemble's members."""
        self.nodes = pruned(self.nodes, outputs, writes=lambda x: x.output, reads=lambda x: x.input)
        used = {x.name for x in self._inputs}.union(*(x.input for x in self.nodes))
        self.constants = [x for x in self.constants if x.name in used]

    def finish(self, results: Mapping[str, Result], notes: Mapping[str, str] = {}) -> Any:
        """Returns the `onnx.ModelProto` that has these outputs and this metadata."""
        helper = self.onnx.helper
        if sum(len(constant.raw_data) for constant in self.constants) >= 2**31 - 2**24:
            raise ValueError("The model is over the 2 GB that an ONNX file can hold.")
        for name, (value, _, _) in results.items():
            self.nodes.append(helper.make_node("Identity", [value], [name]))
        self._drop_unused(results)
        declared = [self._info(name, *result[1:]) for name, result in results.items()]
        opsets = [helper.make_opsetid("", OPSET)]
        if any(x.domain for x in self.nodes):
            opsets.append(helper.make_opsetid("ai.onnx.ml", 2))
        model = helper.make_model(
            helper.make_graph(self.nodes, "fusemlp", self._inputs, declared, self.constants),
            opset_imports=opsets,
            ir_version=IR_VERSION,
            producer_name="fusemlp",
            producer_version=__version__,
        )
        helper.set_model_props(model, {**self._labels, **notes})
        return model

    def save(
        self, path: Path, results: Mapping[str, Result], notes: Mapping[str, str] = {}
    ) -> None:
        write_atomically(path, [self.finish(results, notes).SerializeToString()])


def add_model(g: Graph, model: Model | EnsembleModel) -> dict[str, Result]:
    """Adds a model with its input to an empty graph, and returns its results."""
    x = g.input("X", input_dtype(g, model), [model.layout.inputs])
    found, results = results_by_head(g, model, x), {}
    if not model.layout.has_heads:
        return found[0]
    for head, own in zip(model.layout.heads, found, strict=True):
        for key in sorted(own, key=lambda x: x != "prediction"):
            name = head.name if key == "prediction" else f"{head.name}.{key}"
            if g._name(name) != name:
                raise ValueError(
                    f"The head {head.name!r} needs the name {name!r} in ONNX, which another value "
                    "of the graph has. Give the head another name."
                )
            results[name] = own[key]
    return results


def _note(model: Model, dtype: np.dtype[Any]) -> str:
    network = describe(model, model.state.without_optimizer(), optimizer=False)
    arrays = {name: array.tolist() for name, array in model.scaler.arrays().items()}
    return json.dumps({"network": network | {"dtype": dtype.name}, "arrays": arrays})


def export_onnx(model: Model | EnsembleModel, path: Path, dtype: Any) -> None:
    g, columns = Graph(dtype), column_labels(model)
    if g.dtype != np.float32 and any(x.layout.quantized for x in members_of(model)):
        raise ValueError("A quantized network computes in float32, so dtype must be that.")
    results = add_model(g, model)
    notes = {"feature_names": json.dumps(columns)} if columns else {}
    if isinstance(model, Model):
        notes[MODEL_NOTE] = _note(model, g.dtype)
    g.save(path, results, notes)
