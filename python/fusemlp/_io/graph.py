"""Builds and saves an ONNX graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import _checks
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
