"""Models as files, as bytes and as ONNX graphs."""

from . import onnx
from .atomic import Path, destination
from .codec import PARTS, Codec
from .container import Document, blaming, from_bytes, read, to_bytes, write
from .records import foreign_parts, from_record, to_record

__all__ = [
    "PARTS",
    "Codec",
    "Document",
    "Path",
    "blaming",
    "destination",
    "foreign_parts",
    "from_bytes",
    "from_record",
    "onnx",
    "read",
    "to_bytes",
    "to_record",
    "write",
]
