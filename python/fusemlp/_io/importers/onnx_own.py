"""Reads a file that `to_onnx` wrote, from its metadata.

The metadata is used only if the model that it describes would be written as the very same graph.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._data import Array
from ...outputs import Heads, Output, as_output, layout_of, output_of
from ..codec import PARTS, Codec
from ..onnx import MODEL_NOTE, Graph, add_model
from .assembly import Imported


def _note(model: Any) -> Any:
    return json.loads({x.key: x.value for x in model.metadata_props}[MODEL_NOTE])


def is_quantized(model: Any) -> bool:
    """Whether the note says that a `QuantizedMLP` wrote the file."""
    with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
        return "quantized" in _note(model)["network"]
    return False


def fixed_weight(model: Any) -> str | None:
    """The name of the output's weights, if the note says that they are never trained."""
    with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
        if _note(model)["network"]["output"]["fixed"]:
            return "output.weight"
    return None


class _Values:
    """Looks up the node or the constant behind each value of a graph."""

    def __init__(self, onnx: Any, graph: Any) -> None:
        self.constants = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
        (self.input,) = (x for x in graph.input if x.name not in self.constants)
        self.nodes, self._copied = {}, dict[str, str]()
        for node in graph.node:
            (name,) = node.output
            if node.op_type == "Identity" and not node.domain:
                self._copied[name] = self.original(node.input[0])
            else:
                self.nodes[name] = node

    def original(self, name: str) -> str:
        """Follows Identity nodes back to the value that they copy."""
        return self._copied.get(name, name)


def _are_same_constants(a: Array, b: Array) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    # The terms of the series for erf are computed, and their last digits differ among machines.
    return bool(abs(a - b) < 1e-9) if a.dtype == np.float64 and not a.ndim else np.array_equal(a, b)


def _operation(node: Any) -> tuple[Any, ...]:
    return node.op_type, node.domain, len(node.input), sorted(node.attribute, key=lambda x: x.name)


def _are_same(given: _Values, own: _Values, names: tuple[str, str]) -> bool:
    """Whether a value of each graph is computed by the same nodes from the same constants."""
    pending, seen = [names], set()
    while pending:
        first, second = pending.pop()
        if (pair := (first := given.original(first), second := own.original(second))) in seen:
            continue
        seen.add(pair)
        if first in given.nodes and second in own.nodes:
            a, b = given.nodes[first], own.nodes[second]
            if _operation(a) != _operation(b):
                return False
            pending += zip(a.input, b.input, strict=True)
        elif first in given.constants and second in own.constants:
            if not _are_same_constants(given.constants[first], own.constants[second]):
                return False
        elif pair != (given.input.name, own.input.name):
            return False
    return True


def _described(note: Mapping[str, Any], values: _Values) -> Imported:
    """The model that the note describes, with the weights that the graph holds."""
    network, codec = note["network"], Codec(*PARTS)
    hidden, output, columns = codec.decode([network[x] for x in ("hidden", "output", "columns")])
    _, width = values.input.type.tensor_type.shape.dim
    layout = layout_of(width.dim_value, hidden, output, network["dtype"])
    output = output_of(layout)
    arrays = {name: np.array(x) for name, x in note["arrays"].items()}
    for name, shape in layout.shapes.items():
        items = values.constants[name].ravel()[: math.prod(shape)]
        arrays[name] = items.reshape(shape, order="F" if ".grid" in name else "C")
    imported = Imported(
        layout.inputs, hidden, output, arrays, np.asarray, None, layout.dtype, columns
    )
    imported.target_columns = codec.decode(network.get("target_columns", []))
    return imported


def _outline(output: Output) -> list[tuple[str, type, int]]:
    return [(name, type(x), x.width) for name, x in output.named_heads or [("", output)]]


def own_model(onnx: Any, model: Any, output: Output | None) -> Imported:
    """Raises unless the graph is as `to_onnx` wrote it, but for its names and its weights.

    An `output` may stand for one of its kind and width.
    """
    note, given = _note(model), _Values(onnx, model.graph)
    imported = _described(note, given)
    g = Graph(imported.dtype)
    results = add_model(g, imported.model(None, 0))
    own = _Values(onnx, g.finish(results).graph)
    matches = [
        {name for name in results if _are_same(given, own, (x.name, name))}
        for x in model.graph.output
    ]
    main = (
        imported.output if isinstance(imported.output, Heads) else ("prediction", "probabilities")
    )
    if not all(matches) or set.union(*matches).isdisjoint(main):
        raise ValueError("The graph has been edited.")
    if output is None:
        return imported
    if _outline(output := as_output(output)) != _outline(imported.output):
        raise ValueError("The output is of another kind.")
    bias = 0.0 if imported.output.has_bias else False
    output = output.with_settings(bias=bias, fixed=output.fixed or imported.output.fixed)
    return dataclasses.replace(imported, output=output)
