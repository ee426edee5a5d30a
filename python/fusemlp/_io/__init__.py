"""Writes and reads models as files, bytes, ONNX graphs and C source.

`c` and `importers` are imported on first use, which keeps the start of a program short.
"""

from .atomic import Path, destination
from .codec import PARTS, Codec
from .container import Document, ModelFile, errors_naming
from .folding import folded
from .onnx import Graph, export_onnx
from .records import from_record, to_record, unrecorded_parts

__all__ = [
    "PARTS",
    "Codec",
    "Document",
    "Graph",
    "ModelFile",
    "Path",
    "destination",
    "errors_naming",
    "export_onnx",
    "folded",
    "from_record",
    "to_record",
    "unrecorded_parts",
]
