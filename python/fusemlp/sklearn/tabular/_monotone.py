"""Makes networks monotone in some columns, by the signs of their weights.

These are min-max networks (Sill, 1997), made of `Maxout` layers. Each unit rises with the
prediction, falls with it, or is free. The weight from a constrained input or unit to another has
the product of their signs, and that to a free unit is zero. Free inputs and units reach all units,
with any sign. A constrained column's grids ascend. So every path from that column to the output
keeps its direction.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._train.bounds import Ascending
from ...embeddings import GridEmbedding, Scale
from ...layers import Maxout
from ...network import MLP
from ...outputs import Categorical
from .._types import Array
from ._encoder import Encoder
from ._reading.table import Table

# The initial weights that have a sign shrink, once a unit has more than the square of this many.
_GAIN = 2.0


def directions_of(table: Table, given: Any) -> dict[int, int]:
    """Checks `monotonic_cst`, and returns 1 or -1 by the index of each constrained column."""
    if given is None:
        return {}
    if table.sparse_width:
        raise ValueError(
            "A wide sparse matrix cannot have monotonic_cst, because its columns are read together "
            "as one vector. Pass fewer columns, or a dense array."
        )
    if not hasattr(given, "items"):
        if np.shape(given) != (table.width,):
            raise ValueError(
                f"monotonic_cst must be a dict by label, or list all {table.width} columns, not be "
                f"{given!r}."
            )
        given = dict(zip(table.labels or range(table.width), given, strict=True))
    directions, indices = {}, table.indices_of("monotonic_cst", list(given.keys()))
    for index, (label, direction) in zip(indices, given.items(), strict=True):
        if np.ndim(direction) or direction not in (-1, 0, 1):
            raise ValueError(f"monotonic_cst must give {label!r} 1, -1 or 0, not {direction!r}.")
        if direction:
            directions[index] = int(direction)
    return directions


def _limits(signs: Array) -> tuple[Array, Array]:
    """Returns the bounds for signs of 1, -1 and 0, and for NaN, which is any sign."""
    return np.where(signs >= 0, 0, -np.inf), np.where(signs <= 0, 0, np.inf)


def bounds_of(encoder: Encoder, net: MLP) -> dict[str, Any]:
    """Returns the `bounds` under which a recipe's network is monotone."""
    bounds: dict[str, Any] = {}
    signs = np.full(len(net.weights[0]), np.nan)
    for index, direction in encoder.directions.items():
        signs[[*encoder.spans[index].ranks, *encoder.spans[index].scaled]] = direction
    for place, layer in enumerate(net.hidden):
        name = f"hidden.{place}"
        if isinstance(layer, GridEmbedding):
            bounds[name] = Ascending(np.flatnonzero(~np.isnan(signs[: layer.columns])).tolist())
            signs[-layer.columns * layer.size :] = signs[: layer.columns].repeat(layer.size)
        elif isinstance(layer, Scale):
            bounds[f"{name}.scale"] = np.where(np.isnan(signs), -np.inf, 0), None
        elif isinstance(layer, Maxout):
            # The negative of a falling maximum is a rising minimum, which gives concave shapes.
            has_free = len(encoder.directions) < len(encoder.used)
            own = np.resize([1, -1, 0, 0] if has_free else [1, -1], layer.units)
            bounds[f"{name}.weight"] = _limits(np.outer(signs, np.tile(own, layer.pieces)))
            signs = np.where(own, own, np.nan)
    outputs = [-1, 1] if isinstance(net.output, Categorical) else np.ones(net.output.width)
    bounds["output.weight"] = _limits(np.outer(signs, outputs))
    return bounds


def _sort_grids(net: MLP, place: int, columns: list[int]) -> None:
    layer = net.hidden[place]
    assert isinstance(layer, GridEmbedding)
    for level in range(len(layer.pieces)):
        grid = net.parameters[f"hidden.{place}.grid{level}.weight"]
        points = grid[:, columns].reshape(len(grid) // layer.size, layer.size, len(columns))
        grid[:, columns] = np.sort(points, axis=0).reshape(len(grid), len(columns))


def start_within(net: MLP, bounds: Mapping[str, Any]) -> None:
    """Moves a new network's parameters within its bounds."""
    for name, limits in bounds.items():
        kind = name.rsplit(".", 1)[1]
        if isinstance(limits, Ascending):
            _sort_grids(net, int(kind), list(limits.columns))
        elif kind == "weight":
            values, is_low, is_high = net.parameters[name], limits[0] == 0, limits[1] == 0
            signs = is_low.astype(int) - is_high
            # Terms of one sign add up, where those of random signs would partly cancel.
            sizes = np.minimum(_GAIN / np.maximum(abs(signs).sum(axis=0), 1) ** 0.5, 1)
            values[...] = np.where(is_low | is_high, signs * sizes * abs(values), values)
