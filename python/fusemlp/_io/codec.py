"""Converts objects to and from JSON, so that no file needs pickle.

A codec takes None, booleans, numbers (NaN and infinity too), strings, bytes, lists, tuples, ranges,
dicts with any such keys, NumPy scalars, arrays and dtypes, a RandomState, and the dataclasses that
it is given. Nothing else is ever constructed from a file. On malformed input, `decode` raises
ValueError, TypeError or LookupError, which `fusemlp.load` turns into a ModelFileError.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import activations, embeddings, layers, outputs
from .._data import Array
from .._engine import MAX_NESTING
from ..errors import ModelFileError

# These are the classes of every layer, activation and output.
PARTS: tuple[type, ...] = tuple(
    kind
    for module in (activations, embeddings, layers, outputs)
    for name, kind in vars(module).items()
    if dataclasses.is_dataclass(kind) and isinstance(kind, type)
    if kind not in (outputs.Output, outputs.Heads)
    if kind.__module__ == module.__name__ and not name.startswith("_")
)


def _decode_dtype(name: str) -> np.dtype[Any]:
    dtype = np.dtype(name)
    if dtype.kind not in "biufOMm" and name not in ("U", "S"):
        raise ValueError(f"{name!r} is not a dtype that fusemlp writes")
    return dtype


def _random_state(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState(0)
    # NumPy follows this index without a check.
    if not 0 <= state["state"]["pos"] <= len(generator.get_state(False)["state"]["key"]):
        raise ValueError("a random state's position is out of range")
    generator.set_state(state)
    return generator


def _name_in_files(kind: type) -> str:
    return vars(kind).get("name_in_files", kind.__name__)


class Codec:
    """Encodes a dataclass, or a subclass of it, as {"type": its name, field: value, ...}.

    The class must check its fields. A field with compare=False is left out. A field whose metadata
    has `saved_as` is written only when it has that value, and one with `saved_unless` only when it
    has another. One with `loaded_as` is never written, and is loaded as that value. A field that a
    file lacks has its default, so a class may gain fields. Any other type that JSON lacks becomes
    an object whose one key names the type.
    """

    def __init__(self, *kinds: type, tensors: dict[str, Array] | None = None) -> None:
        """With `tensors`, arrays of floats are kept there, and the JSON names them."""
        self._kinds = {_name_in_files(kind): kind for kind in kinds}
        self._tensors = tensors

    def encode(self, value: Any) -> Any:
        match value:
            case np.ndarray() if self._tensors is not None and value.dtype in (
                np.float32,
                np.float64,
            ):
                self._tensors[name := f"attributes/{len(self._tensors)}"] = value
                return {"tensor": name}
            case np.ndarray():
                return {"array": self._encode_array(value)}
            case np.generic():
                return {"scalar": self._encode_array(np.asarray(value))}
            case None | bool() | int() | str():
                return value
            case float():
                return value if math.isfinite(value) else {"float": repr(value)}
            case bytes():
                return {"bytes": value.hex()}
            case list() if all(type(item) is str for item in value):
                return list(value)
            case list():
                return [self.encode(item) for item in value]
            case tuple() | range():
                return {"tuple": self.encode(list(value))}
            case Mapping():
                return {"dict": self.encode([list(pair) for pair in value.items()])}
            case np.dtype():
                return {"dtype": value.name}
            case type() if issubclass(value, np.number | float):
                return {"dtype": np.dtype(value).name}
            case np.random.RandomState() if value.get_state(False)["bit_generator"] == "MT19937":
                return {"random_state": self.encode(value.get_state(False))}
        for kind in type(value).__mro__:
            if self._kinds.get(_name_in_files(kind)) is kind:
                return self._encode_fields(kind, value)
        raise TypeError(f"A {type(value).__name__} cannot be saved without pickle.")

    def _encode_array(self, array: Array) -> dict[str, Any]:
        kind = array.dtype.kind
        if kind not in "biufUSOMm":
            raise TypeError(f"An array of {array.dtype} cannot be saved without pickle.")
        items = array.astype(np.int64) if kind in "Mm" else array
        return {
            # The width of text is left out, so that a file cannot ask for more room than it fills.
            "dtype": kind if kind in "US" else array.dtype.name,
            "shape": list(array.shape),
            "items": self.encode(items.ravel().tolist()),
        }

    def _encode_fields(self, kind: Any, value: Any) -> dict[str, Any]:
        plain = {"type": _name_in_files(kind)}
        for field in dataclasses.fields(kind):
            item, key = getattr(value, field.name), field.metadata.get("name_in_files", field.name)
            if "saved_unless" in field.metadata and item == field.metadata["saved_unless"]:
                continue
            if "saved_as" in field.metadata:
                if item is field.metadata["saved_as"]:
                    plain[key] = item
            elif field.init and field.compare and "loaded_as" not in field.metadata:
                plain[key] = self.encode(list(item) if isinstance(item, tuple) else item)
        return plain

    def decode(self, plain: Any, depth: int = 0) -> Any:
        if depth > 2 * MAX_NESTING + 5:
            raise ModelFileError(f"its description is nested more than {MAX_NESTING} deep.")
        if isinstance(plain, list):
            return [self.decode(item, depth + 1) for item in plain]
        if not isinstance(plain, dict):
            return plain
        if "type" in plain:
            return self._decode_fields(self._kinds[plain["type"]], plain, depth)
        ((tag, contents),) = plain.items()
        match tag:
            case "tensor" if self._tensors is not None:
                return self._tensors[contents]
            case "array":
                return self._decode_array(contents, depth)
            case "scalar":
                return self._decode_array(contents, depth)[()]
            case "float":
                return float(contents)
            case "bytes":
                return bytes.fromhex(contents)
            case "tuple":
                return tuple(self.decode(contents, depth + 1))
            case "dict":
                return dict(self.decode(contents, depth + 1))
            case "dtype":
                return _decode_dtype(contents)
            case "random_state":
                return _random_state(self.decode(contents, depth + 1))
        raise ValueError(f"{tag!r} is not a type that fusemlp writes")

    def _decode_array(self, plain: Mapping[str, Any], depth: int) -> Array:
        dtype, items = _decode_dtype(plain["dtype"]), self.decode(plain["items"], depth + 1)
        array = np.fromiter(items, object) if dtype.kind == "O" else np.array(items, dtype)
        return array.reshape(plain["shape"])

    def _decode_fields(self, kind: Any, plain: Mapping[str, Any], depth: int) -> Any:
        given = {name: self.decode(x, depth + 1) for name, x in plain.items() if name != "type"}
        for field in dataclasses.fields(kind):
            if (key := field.metadata.get("name_in_files")) in given:
                given[field.name] = given.pop(key)
            if "loaded_as" in field.metadata:
                given[field.name] = field.metadata["loaded_as"]
        return kind(**given)
