"""Reads PyTorch modules: `reader` calls one, and `tracer` records its operators."""

from .reader import read_torch

__all__ = ["read_torch"]
