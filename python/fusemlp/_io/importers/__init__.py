"""Reads the models of other libraries.

A front end records what its model does as a `trace` of steps. `recognition` finds out, by running
them on rows that reach all their `bounds`, which layers those steps are. `assembly` makes a network
of them, and `check` compares the whole with its source.
"""

from .assembly import Imported
from .onnx import read_onnx
from .sklearn import read_sklearn
from .torch import read_torch

__all__ = ["Imported", "read_onnx", "read_sklearn", "read_torch"]
