"""A model file is safetensors with a JSON document in its metadata. See docs/file-format.md.

The safetensors package is not used, because it ends the process when memory runs out, or when a
file that it has mapped is truncated.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._data import Array
from ..errors import ModelFileError
from .atomic import Path, write_atomically

FORMAT = 3
MAX_HEADER_BYTES = 2**26
_KEY = "fusemlp"
# The wider types come first in a file, so that every tensor is aligned.
_TYPES: dict[str, np.dtype[Any]] = {
    "I64": np.dtype("<i8"),
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "I16": np.dtype("<i2"),
    "I8": np.dtype("i1"),
}
_TRUNCATED = "it is truncated, or is not a safetensors file."

Document: TypeAlias = dict[str, Any]


def _text(document: Document) -> str:
    return json.dumps(document, sort_keys=True, separators=(",", ":"), allow_nan=False)


def _checksum(document: Document, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(_text(document).encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.data)
    return digest.hexdigest()


def _pieces(document: Document, arrays: Mapping[str, Array]) -> list[Any]:
    """Returns the header's length, the header and each tensor's bytes, without a copy."""
    packed = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    document = {**document, "format": FORMAT}
    header: Document = {
        "__metadata__": {_KEY: _text({**document, "checksum": _checksum(document, packed)})}
    }
    codes, end, tensors = {dtype: code for code, dtype in _TYPES.items()}, 0, []
    for name, array in sorted(packed.items(), key=lambda item: (-item[1].itemsize, item[0])):
        offsets = [end, end := end + array.nbytes]
        header[name] = {"dtype": codes[array.dtype], "shape": array.shape, "data_offsets": offsets}
        tensors.append(array.data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little"), text, *tensors]


@contextlib.contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """Turns the errors of reading a malformed document into one that names the file."""
    try:
        yield
    except ModelFileError as error:
        raise ModelFileError(f"Cannot load {os.fspath(path)}: {error}") from None
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise ModelFileError(
            f"Cannot load {os.fspath(path)}: its description is not valid "
            f"({type(error).__name__}: {str(error)[:300]})."
        ) from error


def _read_header(file: io.BufferedIOBase, max_bytes: float) -> tuple[Document, int]:
    """Returns the header, and the number of bytes after it."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if length > max_bytes:
        raise ModelFileError(
            f"it is not a safetensors file, or its header is over {max_bytes:,} bytes."
        )
    if 8 + length <= size:
        with contextlib.suppress(ValueError):
            if isinstance(header := json.loads(file.read(length).decode()), dict):
                return header, size - 8 - length
    raise ModelFileError(_TRUNCATED)


def _read_tensors(file: io.BufferedIOBase, entries: Document, size: int) -> dict[str, Array]:
    """Reads the tensors. They must fill the remaining `size` bytes, which bounds the memory."""
    if any(entry["dtype"] not in _TYPES for entry in entries.values()):
        raise ModelFileError("it holds a tensor of a type that fusemlp does not write.")
    arrays, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape = _TYPES[entry["dtype"]], entry["shape"]
        if len(shape) > 32 or not all(type(length) is int and length >= 0 for length in shape):
            raise ModelFileError(_TRUNCATED)
        offsets = [end, end := end + math.prod(shape) * dtype.itemsize]
        if entry["data_offsets"] != offsets or end > size:
            raise ModelFileError(_TRUNCATED)
        arrays[name] = array = np.empty(shape, dtype)
        if array.size and file.readinto(array.data) != array.nbytes:
            raise ModelFileError(_TRUNCATED)
    if end != size:
        raise ModelFileError(_TRUNCATED)
    return arrays


def _read(file: io.BufferedIOBase, max_header_bytes: float) -> tuple[Document, dict[str, Array]]:
    header, size = _read_header(file, max_header_bytes)
    if (text := (header.pop("__metadata__", None) or {}).get(_KEY)) is None:
        raise ModelFileError("it is a safetensors file, but fusemlp did not write it.")
    document = json.loads(text)
    version = document["format"]
    if type(version) is not int or not 1 <= version <= FORMAT:
        raise ModelFileError(
            f"it has format {version!r}, and this fusemlp reads up to format {FORMAT}. "
            "If a newer fusemlp wrote it, upgrade."
        )
    arrays = _read_tensors(file, header, size)
    if document.pop("checksum") != _checksum(document, arrays):
        raise ModelFileError("its checksum does not match, so it was altered or damaged.")
    return document, arrays


class ModelFile(NamedTuple):
    """The contents of a model file: a JSON document, and tensors by name."""

    document: Document
    arrays: dict[str, Array]

    @classmethod
    def read(cls, path: Path) -> ModelFile:
        with open(path, "rb") as file:
            return cls(*_read(file, MAX_HEADER_BYTES))

    @classmethod
    def from_bytes(cls, contents: bytes) -> ModelFile:
        return cls(*_read(io.BytesIO(contents), math.inf))

    def write(self, path: Path) -> None:
        pieces = _pieces(*self)
        if len(pieces[1]) > MAX_HEADER_BYTES:
            raise ValueError(
                f"The model's description is over the limit of {MAX_HEADER_BYTES:,} bytes."
            )
        write_atomically(path, pieces)

    def to_bytes(self) -> bytes:
        return b"".join(_pieces(*self))
