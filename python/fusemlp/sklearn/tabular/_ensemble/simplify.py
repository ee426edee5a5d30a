"""A trained member, less all that only its training needed."""

from __future__ import annotations

import numpy as np

from ....embeddings import GridEmbedding, Scale
from ....layers import Dropout, Layer
from ....network import MLP
from ..._types import Array


def _one_grid(layer: GridEmbedding, grids: list[Array]) -> Array:
    """The sum of the grids, at the points of the last, which has those of all the others."""
    finest, total = layer.pieces[-1], np.zeros(grids[-1].shape)
    for pieces, points in zip(layer.pieces, grids, strict=True):
        way = np.arange(finest + 1) * pieces / finest
        below = np.minimum(way.astype(int), pieces - 1)
        by_point, share = points.reshape(pieces + 1, -1), (way - below)[:, None]
        total += (by_point[below] * (1 - share) + by_point[below + 1] * share).reshape(total.shape)
    return total


def simplified(net: MLP, unused: slice) -> MLP:
    """It predicts the same from the inputs that are not `unused`, with no dropout or `Scale`."""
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
    twin = MLP(inputs, layers, net.output, seed=net.seed, standardize=False)
    twin.load_state_dict(arrays)
    return twin
