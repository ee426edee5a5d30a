"""The file: safetensors, with one JSON document in its metadata. docs/file-format.md defines it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from ._core import Array

FORMAT = 1
MAX_HEADER_BYTES = 2**26
_KEY = "fusemlp"

Path: TypeAlias = str | os.PathLike[str]
Document: TypeAlias = dict[str, Any]


class ModelFileError(ValueError):
    """A file is not a whole, unaltered model that this version can open."""


def _text(document: Document) -> str:
    return json.dumps(document, sort_keys=True, separators=(",", ":"), allow_nan=False)


def _checksum(document: Document, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(_text(document).encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def destination(path: Path) -> str:
    """The file that saving to `path` would make or replace."""
    path = os.path.realpath(os.fsdecode(path))
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"Cannot save to {path}: the folder {folder} does not exist.")
    if os.path.isdir(path):
        raise IsADirectoryError(f"Cannot save to {path}: it is a folder. Add a file name.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"Cannot save to {path}: saving would replace a device or a pipe.")
    return path


def write_atomically(path: Path, contents: bytes) -> None:
    """Whatever happens, `path` holds either its old contents or all of the new."""
    path = destination(path)
    # The umask applies to this, and a file that was private stays so.
    mode = os.stat(path).st_mode & 0o666 if os.path.exists(path) else 0o666
    draft = os.path.join(os.path.dirname(path), f".fusemlp-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def write(path: Path, document: Document, arrays: Mapping[str, Array]) -> None:
    from safetensors.numpy import save

    # safetensors reads each array's memory as if it were packed.
    packed = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    document = {**document, "format": FORMAT}
    text = _text({**document, "checksum": _checksum(document, packed)})
    contents = save(packed, {_KEY: text})
    if int.from_bytes(contents[:8], "little") > MAX_HEADER_BYTES:
        raise ValueError(
            f"The model's description is over the limit of {MAX_HEADER_BYTES:,} bytes."
        )
    write_atomically(path, contents)


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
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


def read(path: Path) -> tuple[Document, dict[str, Array]]:
    """Allocates no more than the file's size."""
    from safetensors import SafetensorError, safe_open

    with open(path, "rb") as raw:
        if int.from_bytes(raw.read(8), "little") > MAX_HEADER_BYTES:
            raise ModelFileError(
                f"it is not a safetensors file, or its header is over {MAX_HEADER_BYTES:,} bytes."
            )
    try:
        with safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise ModelFileError("it is a safetensors file, but fusemlp did not write it.")
            document = json.loads(text)
            version = document["format"]
            if type(version) is not int or not 1 <= version <= FORMAT:
                raise ModelFileError(
                    f"it has format {version!r}, and this fusemlp reads up to format {FORMAT}. "
                    "If a newer fusemlp wrote it, upgrade."
                )
            names = file.keys()
            if any(file.get_slice(x).get_dtype() not in ("F32", "F64", "I64") for x in names):
                raise ModelFileError("it holds a tensor of a type that fusemlp does not write.")
            arrays = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ModelFileError(f"it is truncated, or is not a safetensors file ({error}).") from None
    if document.pop("checksum") != _checksum(document, arrays):
        raise ModelFileError("its checksum does not match, so it was altered or damaged.")
    return document, arrays
