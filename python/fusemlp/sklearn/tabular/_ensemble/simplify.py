"""Removes from a trained network what only its training needed."""

from __future__ import annotations

import numpy as np

from ....embeddings import GridEmbedding, Scale
from ....layers import Dropout, Layer
from ....network import MLP
from ..._types import Array


def _one_grid(layer: GridEmbedding, grids: list[Array]) -> Array:
    """Returns the sum of the grids at the points of the finest, which include all the others'."""
    finest, total = layer.pieces[-1], np.zeros(grids[-1].shape)
    for pieces, points in zip(layer.pieces, grids, strict=True):
        position = np.arange(finest + 1) * pieces / finest
        below = np.minimum(position.astype(int), pieces - 1)
        by_point, share = points.reshape(pieces + 1, -1), (position - below)[:, None]
        total += (by_point[below] * (1 - share) + by_point[below + 1] * share).reshape(total.shape)
    return total


def simplified(net: MLP, unused: slice = slice(0, 0)) -> MLP:
    """Returns a network that predicts the same, without the `unused` inputs.

    Dropout is removed, a `Scale` is folded into the next weights, and a `GridEmbedding` gets one
    grid.
    """
    given = net.state_dict()
    layers: list[Layer] = []
    arrays = {name: x for name, x in given.items() if name.startswith("output.")}
    scale = None
    for index, layer in enumerate(net.hidden):
        prefix = f"hidden.{index}."
        own = {x.removeprefix(prefix): given[x] for x in given if x.startswith(prefix)}
        kept = layer
        if isinstance(layer, Dropout | Scale):
            scale = own.get("scale", scale)
            continue
        if isinstance(layer, GridEmbedding):
            own = {"grid0.weight": _one_grid(layer, list(own.values()))}
            kept = GridEmbedding(layer.columns, layer.size, layer.pieces[-1:])
        elif scale is not None:
            own["weight"], scale = np.delete(scale[:, None] * own["weight"], unused, 0), None
        arrays |= {f"hidden.{len(layers)}.{name}": x for name, x in own.items()}
        layers.append(kept)
    inputs = net.inputs - (unused.stop - unused.start)
    result = MLP(inputs, layers, net.output, seed=net.seed, standardize=False)
    result.load_state_dict(arrays)
    return result
