"""Reads the models of other libraries.

A reader records what its model does as a `trace` of steps. `input_scaling` finds the source's
normalisation. `recognition` identifies the layers, with `probes` that run the steps on rows that
reach all their `bounds`, and appends them to a `chain`. `assembly` makes a network of that,
with `heads` for several results, and `check` compares the network with its source.
"""

from .assembly import Imported
from .onnx import read_onnx
from .pytorch import read_torch
from .sklearn import read_sklearn

__all__ = ["Imported", "read_onnx", "read_sklearn", "read_torch"]
