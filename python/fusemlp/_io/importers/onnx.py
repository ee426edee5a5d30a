"""Reads an ONNX file: its tensors, its inputs, and which outputs are values and which labels."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ... import _checks
from ..._engine import Model
from ...errors import ModelFileError
from ...outputs import Heads, Output
from ..pruning import pruned
from .assembly import Imported, assemble
from .chain import Chain
from .decisions import decision_in, is_policy, labels_of, scores_of
from .heads import ImportedHeads, needs_heads
from .onnx_nodes import OnnxTracer, in_float64
from .onnx_own import fixed_weight, is_quantized, own_model
from .recognition import recognise
from .trace import MAX_STEPS, OTHER_ROWS, ROWS, Step, StepSpan, column_ranges, joined, refuse

# ONNX's numbers for types
_FLOAT64, _TEXT, _INTEGERS = 11, 8, (2, 3, 4, 5, 6, 7, 12, 13)
_MALFORMED = (TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError)
# These limit the layers that a conversion adds, so that a small file cannot ask for large ones.
_BASE_WEIGHTS, _WEIGHTS_PER_BYTE = 2**22, 128


def _tensors(model: Any) -> list[Any]:
    return [*model.graph.initializer, *(x.t for node in model.graph.node for x in node.attribute)]


def _read(onnx: Any, path: str) -> tuple[Any, int]:
    """The model with all its tensors, and the bytes of its files."""
    folder, size = os.path.dirname(os.path.abspath(path)), os.path.getsize(path)
    if not os.path.isfile(path) or size >= 2**31:
        raise ModelFileError(f"Cannot read {path}: it is not a file of under 2 GB.")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.output or not model.opset_import:
            raise ValueError("it has no graph")
        tensors = _tensors(model)
        external = [
            onnx.external_data_helper.ExternalDataInfo(x) for x in tensors if x.external_data
        ]
        sizes = {os.path.normpath(x.location): 0 for x in external}
        sizes = {x: os.path.getsize(os.path.join(folder, x)) for x in sizes}
        claimed = sum(x.length or sizes[os.path.normpath(x.location)] for x in external)
        size += sum(sizes.values())
        if claimed > size or sum(math.prod(x.dims) for x in tensors if x.dims) > 2 * size:
            raise ValueError("its tensors claim more than its files hold")
        onnx.load_external_data_for_model(model, folder)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:
        raise ModelFileError(f"Cannot read {path} as ONNX: {error}") from error
    return model, size


def _needed(graph: Any, results: Sequence[str]) -> list[Any]:
    return pruned(graph.node, results, lambda x: x.output, lambda x: filter(None, x.input))


def _results(graph: Any, output: Output | None) -> list[str]:
    """The names of the outputs, but of a policy only its actions', unless `output` is a dict."""
    names = [x.name for x in graph.output]
    if len(names) != 3 or isinstance(output, Heads):
        return names
    products = [
        [node.output[0] for node in _needed(graph, [x]) if node.op_type in ("Gemm", "MatMul")]
        for x in names
    ]
    ranks = [len(x.type.tensor_type.shape.dim) for x in graph.output]
    return names[:1] if is_policy(ranks, products) else names


def _batch_shapes(inputs: Sequence[Any], free_rows: int) -> tuple[int, list[tuple[int, ...]]]:
    """The rows of a batch, and each input's shape. One fixed axis alone is a single row."""
    shapes = [[size.dim_value for size in x.type.tensor_type.shape.dim] for x in inputs]
    for given, shape in zip(inputs, shapes, strict=True):
        if not shape or min(shape[1:], default=1) < 1:
            refuse(f"the input {given.name!r}", "every axis but the first must have a fixed size")
        if given.type.tensor_type.elem_type == _TEXT:
            refuse(f"the input {given.name!r}", "it is text")
        if max(shape[0], 0) != max(shapes[0][0], 0):
            refuse(
                f"the input {given.name!r}",
                "it does not have the rows of the first, so it may be a constant that the file "
                "lacks. Keras leaves out those of Normalization, but keeps those of Rescaling",
            )
    if len(shapes) == len(shapes[0]) == 1 and shapes[0][0] > 0:
        return 1, [tuple(shapes[0])]
    rows = shapes[0][0] if shapes[0][0] > 0 else free_rows
    return rows, [(rows, *shape[1:]) for shape in shapes]


class _File:
    def __init__(
        self, onnx: Any, model: Any, size: int, output: Output | None, free_rows: int = ROWS
    ) -> None:
        """Traces the graph, on `free_rows` rows unless it fixes their number."""
        graph, self.notes = model.graph, {x.key: x.value for x in model.metadata_props}
        if model.functions:
            refuse("a graph with functions", "apply onnx.inliner.inline_local_functions first")
        constants = {x.name: x for x in graph.initializer}
        if not (inputs := [x for x in graph.input if x.name not in constants]):
            refuse("the graph", "it has no input")
        rows, shapes = _batch_shapes(inputs, free_rows)
        opset = max(
            (x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), default=1
        )
        self.tracer = tracer = OnnxTracer(
            onnx, min(opset, onnx.defs.onnx_opset_version()), size // 4, rows
        )
        for name, tensor in constants.items():
            try:
                tracer.values[name] = in_float64(onnx.numpy_helper.to_array(tensor))
            except Exception as error:
                raise ModelFileError(f"Cannot read the tensor {name!r}: {error}") from error
        self.entry = self._add_inputs(inputs, shapes)
        nodes, fixed = _needed(graph, results := _results(graph, output)), fixed_weight(model)
        with np.errstate(all="ignore"):
            for node in nodes:
                tracer.add(node)
                if fixed in node.input and node.output[0] in tracer.traced:
                    tracer.traced[node.output[0]].kind = "plain"  # so it is folded, and stays fixed
        self.may_count_rows = rows == free_rows and any(
            x.op_type in ("Shape", "Size") for x in nodes
        )
        self.outputs = {
            x: tracer.span(self.entry, tracer.traced[x]) for x in results if x in tracer.traced
        }
        if not self.outputs:
            refuse("the graph", "no output depends on its input")
        types = [x.data_type for x in constants.values() if len(x.dims) == 2]
        is_double = _FLOAT64 in (types or [inputs[0].type.tensor_type.elem_type])
        self.dtype = "float64" if is_double else "float32"
        self.takes_float64, self.gives_float64 = (
            any(x.type.tensor_type.elem_type == _FLOAT64 for x in ends)
            for ends in (inputs, graph.output)
        )
        is_by_column = len(inputs) == self.entry.shape[1] > 1
        self.columns = [x.name for x in inputs] if is_by_column else None

    def _add_inputs(self, inputs: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> Step:
        """Returns a step for the whole row, in which the graph's inputs lie side by side."""
        tracer = self.tracer
        entry = Step(
            "the input", "input", (tracer.rows, sum(map(math.prod, shapes)) // tracer.rows)
        )
        parts = [(f"the input {x.name!r}", y) for x, y in zip(inputs, shapes, strict=True)]
        for given, step in zip(inputs, column_ranges(entry, parts), strict=True):
            tracer.reserve(step.name, step.shape, is_traced=True)
            tracer.record(given.name, step, np.zeros(step.shape))
            if given.type.tensor_type.elem_type in _INTEGERS:
                tracer.integer_values.add(given.name)
        return entry

    def names(self) -> Sequence[Any] | None:
        """Returns the names of the columns, if the file has them."""
        with contextlib.suppress(KeyError, ValueError, TypeError):
            if len(set(names := json.loads(self.notes["feature_names"]))) == self.entry.shape[1]:
                return names
        return self.columns

    def split_outputs(self) -> tuple[StepSpan, Mapping[str, StepSpan]] | None:
        """The steps to the network's values, and to each decision that is made from them.

        It returns None if the graph has several results, of which no one leads through the others.
        """
        spans = {f"the output {name!r}": x for name, x in self.outputs.items()}
        decisions = {name: x for name, x in spans.items() if not x.last.is_real or decision_in(x)}
        values = {name: span for name, span in spans.items() if name not in decisions}
        if not values:
            name, span = next(iter(decisions.items()))
            return scores_of(span, name), decisions
        main = max(values.values(), key=lambda span: len(span.steps))
        for span in values.values():
            while span.last not in main.steps and span.last.name.startswith("Identity"):
                span = span.up_to(span.last.sources[0])
            if span.last not in main.steps:
                return None
        return main, decisions

    def settings(self, chain: Chain) -> dict[str, Any]:
        """The fields of `Imported` that the file gives."""
        return {
            "dtype": "float64" if chain.has_unknown_origin and self.takes_float64 else self.dtype,
            "result_dtype": "float64" if self.gives_float64 else "float32",
            "columns": self.names(),
        }


def _any_model(onnx: Any, model: Any, size: int, output: Output | None) -> Imported:
    file, most_weights = _File(onnx, model, size, output), _BASE_WEIGHTS + _WEIGHTS_PER_BYTE * size
    other = _File(onnx, model, size, output, OTHER_ROWS) if file.may_count_rows else file
    if needs_heads(output) or (single := file.split_outputs()) is None:
        heads = ImportedHeads(file.outputs, output)
        chain, link = recognise(heads.span, most_weights)
        source, exact = (joined([*x.outputs.values()]) for x in (other, file))
        return heads.assemble(chain, link, source, exact, **file.settings(chain))
    span, decisions = single
    chain, link = recognise(span, most_weights)
    found = [labels_of(decision, span, name) for name, decision in decisions.items()]
    labels = next((x for x in found if x is not None), None)
    source, decides = (other.split_outputs() or single)[0], len(decisions) == len(file.outputs)
    return assemble(chain, link, output, labels, source, decides, span, **file.settings(chain))


def read_onnx(given: Any, output: Output | None, dtype: Any, seed: int) -> Model:
    """Reads a file from the note that `to_onnx` left, if that still holds, or else by tracing."""
    onnx = _checks.optional_module("onnx", "onnx")
    if isinstance(given, onnx.ModelProto):
        path, model, size = "the model", given, given.ByteSize()
        if any(x.external_data for x in _tensors(model)):
            raise ValueError("The model's tensors are in other files. Pass its path.")
    else:
        model, size = _read(onnx, path := os.fsdecode(given))
    if len(model.graph.node) > MAX_STEPS:
        refuse("the graph", f"it has over {MAX_STEPS:,} nodes")
    if is_quantized(model):
        refuse(
            "a quantized network",
            "it cannot be trained. Write it with save and open it with fusemlp.load, or import the "
            "MLP that it was made from",
        )
    with contextlib.suppress(ValueError, *_MALFORMED):
        return own_model(onnx, model, output).model(dtype, seed)
    try:
        return _any_model(onnx, model, size, output).model(dtype, seed)
    except _MALFORMED as error:
        raise ModelFileError(f"Cannot read {path}: its graph is not valid ({error}).") from error
