"""Models as files, as bytes, as ONNX graphs and as C.

`c` and `importers` are imported on first use, which keeps the start of a program short.
"""

from .atomic import Path, destination
from .codec import PARTS, Codec
from .container import Document, blaming, from_bytes, read, to_bytes, write
from .description import class_results, label_array, linear_outputs, results_of
from .onnx import Graph, export_onnx
from .records import from_record, to_record, unrecorded_parts

__all__ = [
    "PARTS",
    "Codec",
    "Document",
    "Graph",
    "Path",
    "blaming",
    "class_results",
    "destination",
    "export_onnx",
    "from_bytes",
    "from_record",
    "label_array",
    "linear_outputs",
    "read",
    "results_of",
    "to_bytes",
    "to_record",
    "unrecorded_parts",
    "write",
]
