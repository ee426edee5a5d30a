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
from ...outputs import Output, layout_of
from ..codec import PARTS, Codec
from ..onnx import MODEL_NOTE
from ..pruning import pruned
from .assembly import LINKS, Imported, assemble, link_of, made_up_rows
from .onnx_nodes import Tracer, widened
from .recognition import recognise
from .trace import MAX_STEPS, ROWS, Span, Step, refuse

_FLOAT64 = 11  # ONNX's number for the type
_MALFORMED = (TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError)
# Of the layers that a conversion adds, so that a small file cannot ask for large ones.
_FREE_WEIGHTS, _WEIGHTS_PER_BYTE = 2**22, 128
_DECISIONS = ("ArgMax", "Binarizer")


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
        apart = [onnx.external_data_helper.ExternalDataInfo(x) for x in tensors if x.external_data]
        sizes = {os.path.normpath(x.location): 0 for x in apart}
        sizes = {x: os.path.getsize(os.path.join(folder, x)) for x in sizes}
        claimed = sum(x.length or sizes[os.path.normpath(x.location)] for x in apart)
        size += sum(sizes.values())
        if claimed > size or sum(math.prod(x.dims) for x in tensors if x.dims) > 2 * size:
            raise ValueError("its tensors claim more than its files hold")
        onnx.load_external_data_for_model(model, folder)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:
        raise ModelFileError(f"Cannot read {path} as ONNX: {error}") from error
    return model, size


def _needed(graph: Any) -> list[Any]:
    if len(graph.node) > MAX_STEPS:
        refuse("the graph", f"it has over {MAX_STEPS:,} nodes")
    results = (x.name for x in graph.output)
    return pruned(graph.node, results, lambda x: x.output, lambda x: filter(None, x.input))


def _batch_shapes(inputs: Sequence[Any]) -> tuple[int, list[tuple[int, ...]]]:
    """The rows of a batch, and each input's shape. One fixed axis alone is a single row."""
    shapes = [[size.dim_value for size in x.type.tensor_type.shape.dim] for x in inputs]
    for given, shape in zip(inputs, shapes, strict=True):
        if not shape or min(shape[1:], default=1) < 1:
            refuse(f"the input {given.name!r}", "every axis but the first must have a fixed size")
        if given.type.tensor_type.elem_type == 8:
            refuse(f"the input {given.name!r}", "it is text")
        if max(shape[0], 0) != max(shapes[0][0], 0):
            refuse(
                f"the input {given.name!r}",
                "it does not have the rows of the first, so it may be a constant that the file "
                "lacks. Keras leaves out those of Normalization, but keeps those of Rescaling",
            )
    if len(shapes) == len(shapes[0]) == 1 and shapes[0][0] > 0:
        return 1, [tuple(shapes[0])]
    rows = shapes[0][0] if shapes[0][0] > 0 else ROWS
    return rows, [(rows, *shape[1:]) for shape in shapes]


class _File:
    def __init__(self, onnx: Any, model: Any, size: int) -> None:
        graph, self.notes = model.graph, {x.key: x.value for x in model.metadata_props}
        self._room = _FREE_WEIGHTS + _WEIGHTS_PER_BYTE * size
        if model.functions:
            refuse("a graph with functions", "apply onnx.inliner.inline_local_functions first")
        constants = {x.name: x for x in graph.initializer}
        if not (inputs := [x for x in graph.input if x.name not in constants]):
            refuse("the graph", "it has no input")
        rows, shapes = _batch_shapes(inputs)
        opset = max(
            (x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), default=1
        )
        self.tracer = tracer = Tracer(
            onnx, min(opset, onnx.defs.onnx_opset_version()), size // 4, rows
        )
        for name, tensor in constants.items():
            try:
                tracer.values[name] = widened(onnx.numpy_helper.to_array(tensor))
            except Exception as error:
                raise ModelFileError(f"Cannot read the tensor {name!r}: {error}") from error
        self.entry = self._add_inputs(inputs, shapes)
        with np.errstate(all="ignore"):
            for node in _needed(graph):
                tracer.add(node)
        self.outputs = {x.name: tracer.live[x.name] for x in graph.output if x.name in tracer.live}
        if not self.outputs:
            refuse("the graph", "no output depends on its input")
        types = [x.data_type for x in constants.values() if len(x.dims) == 2]
        is_double = _FLOAT64 in (types or [inputs[0].type.tensor_type.elem_type])
        self.dtype = "float64" if is_double else "float32"
        is_by_column = len(inputs) == self.entry.shape[1] > 1
        self.columns = [x.name for x in inputs] if is_by_column else None

    def _add_inputs(self, inputs: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> Step:
        """Several inputs lie side by side in a row."""
        tracer, end = self.tracer, 0
        widths = [math.prod(shape) // tracer.rows for shape in shapes]
        entry = Step("the input", "input", (tracer.rows, sum(widths)))
        for given, shape, width in zip(inputs, shapes, widths, strict=True):
            tracer.spend(name := f"the input {given.name!r}", shape, is_live=True)
            step, part = Step(name, "plain", shape, [entry]), slice(end, end := end + width)
            step.run = lambda X, part=part, shape=shape: X[:, part].reshape(shape)
            tracer.note(given.name, step, np.zeros(shape))
        return entry

    def span(self, last: Step) -> Span:
        return self.tracer.span(self.entry, last)

    def names(self) -> Sequence[Any] | None:
        """Of the columns."""
        with contextlib.suppress(KeyError, ValueError, TypeError):
            if len(set(names := json.loads(self.notes["feature_names"]))) == self.entry.shape[1]:
                return names
        return self.columns

    def own_model(self, output: Output | None) -> Imported:
        """From the note that `to_onnx` leaves. An `output` may stand for one of its kind."""
        record, codec = json.loads(self.notes[MODEL_NOTE]), Codec(*PARTS)
        network, arrays = record["network"], {x: np.array(y) for x, y in record["arrays"].items()}
        hidden, own = codec.decode([network["hidden"], network["output"]])
        if output is not None and (type(output), output.width) != (type(own), own.width):
            raise ValueError("The output is of another kind.")
        layout = layout_of(self.entry.shape[1], hidden, output := output or own, network["dtype"])
        for name, shape in layout.shapes.items():
            items = self.tracer.values[name].ravel()[: math.prod(shape)]
            arrays[name] = items.reshape(shape, order="F" if ".grid" in name else "C")
        link = LINKS[link_of(output)] if output.is_classifier else output._point
        source = self.span(next(iter(self.outputs.values())))
        columns = codec.decode(network["columns"])
        return Imported(layout.inputs, hidden, output, arrays, link, source, layout.dtype, columns)

    def _split_outputs(self) -> tuple[Step, Mapping[str, Span]]:
        """The one that has the values, and those that are decisions made from them."""
        spans = {name: self.span(step) for name, step in self.outputs.items()}
        decisions = {
            name: span
            for name, span in spans.items()
            if self.tracer.values[name].dtype.kind != "f" or _decision_in(span)
        }
        values = {name: span for name, span in spans.items() if name not in decisions}
        if not values:
            name, span = next(iter(decisions.items()))
            return (_decision_in(span) or refuse(f"the output {name!r}")).sources[0], decisions
        main = max(values.values(), key=lambda span: len(span.steps))
        for name, span in values.items():
            while span.last not in main.steps and span.last.name.startswith("Identity"):
                span = span.up_to(span.last.sources[0])
            if span.last not in main.steps:
                cure = "Cut out the one that you want with onnx.utils.extract_model"
                refuse(f"the output {name!r}", f"a network has only one. {cure}")
        return main.last, decisions

    def any_model(self, output: Output | None) -> Imported:
        last, decisions = self._split_outputs()
        chain, link = recognise(source := self.span(last), self._room)
        X, labels = made_up_rows(chain.inputs, chain.scaling), None
        for name, span in decisions.items():
            values, choice = source(X), _decision_in(span)
            wanted = values > 0.5
            if choice is not None and choice.name.startswith("ArgMax"):
                with contextlib.suppress(ValueError, IndexError, KeyError):
                    labels = span.after(choice)(np.arange(values.shape[1])[:, None]).ravel()
                    wanted = labels[values.argmax(axis=1), None]
            if not np.array_equal(span(X), wanted):
                refuse(f"the output {name!r}", "it is not the likeliest label")
        rest = {"source": source, "dtype": self.dtype, "columns": self.names()}
        return assemble(chain, link, output, labels, **rest)


def _decision_in(span: Span) -> Step | None:
    return next((x for x in span.steps if x.name.startswith(_DECISIONS)), None)


def read_onnx(given: Any, output: Output | None, dtype: Any, seed: int) -> Model:
    """A graph that has been edited since `to_onnx` wrote it is read as any other."""
    onnx = _checks.optional_module("onnx", "onnx")
    if isinstance(given, onnx.ModelProto):
        path, model, size = "the model", given, given.ByteSize()
        if any(x.external_data for x in _tensors(model)):
            raise ValueError("The model's tensors are in other files. Pass its path.")
    else:
        model, size = _read(onnx, path := os.fsdecode(given))
    try:
        file = _File(onnx, model, size)
        with contextlib.suppress(ValueError, *_MALFORMED):
            return file.own_model(output).model(dtype, seed)
        return file.any_model(output).model(dtype, seed)
    except _MALFORMED as error:
        raise ModelFileError(f"Cannot read {path}: its graph is not valid ({error}).") from error
