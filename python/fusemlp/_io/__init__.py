"""Models as files, as bytes and as ONNX graphs."""

from .atomic import Path, destination
from .codec import PARTS, Codec
from .container import Document, blaming, from_bytes, read, to_bytes, write
from .graph import Graph
from .onnx import class_results, export, label_array, linear_outputs, results_of
from .records import foreign_parts, from_record, to_record

__all__ = [
    "PARTS",
    "Codec",
    "Document",
    "Graph",
    "Path",
    "blaming",
    "class_results",
    "destination",
    "export",
    "foreign_parts",
    "from_bytes",
    "from_record",
    "label_array",
    "linear_outputs",
    "read",
    "results_of",
    "to_bytes",
    "to_record",
    "write",
]
