"""Graph nodes that cast values, and look them up in lists."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...._io import Graph
from ..._types import Array


def cast(g: Graph, x: str, dtype: type) -> str:
    return g.Cast(x, to=g.code(dtype))


def padded(lists: Sequence[Any], size: int, fill: float) -> Array:
    """Pads each list to that size with `fill`, and joins them into one array."""
    return np.concatenate([np.append(x, [fill] * (size - len(x))) for x in lists])


def search(g: Graph, x: str, lists: Sequence[Any]) -> tuple[str, int]:
    """Searches each column's sorted list by bisection. Returns the result and the padded size.

    For a value in column i, the result is i times that size, plus the number of items that are at
    most the value.
    """
    size = 2 ** max(map(len, lists)).bit_length()
    items = g.Identity(padded(lists, size, np.inf))
    indices = g.Expand(np.arange(len(lists)) * size, g.Shape(x))
    for step in (size >> np.arange(1, size.bit_length())).tolist():
        is_past = g.LessOrEqual(g.Gather(items, g.Add(indices, step - 1)), x)
        indices = g.Where(is_past, g.Add(indices, step), indices)
    return indices, size


def look_up(g: Graph, x: str, numbers: Mapping[str, int], default: int) -> str:
    keys, values = list(numbers), list(numbers.values())
    return g.LabelEncoder(
        x, domain="ai.onnx.ml", keys_strings=keys, values_int64s=values, default_int64=default
    )
