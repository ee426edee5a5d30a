"""A second start for a Bayesian fit that has shrunk to a linear model or a constant.

A fit that is slow to find a pattern takes it for noise, and its penalties then keep it from ever
being found. The second start fits closely first, and the evidence decides between the two.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..._data import Array
from ..._engine import Layout, MarquardtState

# The check is made from this step on, and when a fit converges.
FIRST_CHECK = 30
# The second start takes these steps under weak penalties, and then these that move them.
CLOSE_STEPS, BAYESIAN_STEPS = 80, 80
_WEAK = 1e-3
# It is kept if its log evidence is higher by this much.
LEAST_GAIN = 5.0
# There is nothing to find if under this share of the targets' variance is unexplained.
_LEAST_UNEXPLAINED = 0.02


def has_collapsed(
    layout: Layout, rows: int, effective_parameters: float, unexplained: float
) -> bool:
    """Returns whether a fit is about as simple as a linear one, though its data allow more."""
    linear = layout.inputs + 3 * layout.width + 3
    is_simple = effective_parameters < linear < min(rows, layout.count) / 2
    return is_simple and unexplained > _LEAST_UNEXPLAINED and len(layout.affines) > 1


def fresh_parameters(
    layout: Layout, numbers: Sequence[int], present: Array, steepness: float = 2
) -> Array:
    """Draws the dense layers anew. A steep first layer can follow a quick change."""
    rng, parts, end = np.random.default_rng(0), [], 0
    sizes = {x.name: 0.5 for _, x in layout.affines if x}
    sizes |= {x.name: x.shape[0] ** -0.5 for x, _ in layout.affines}
    for place, factor in ((0, steepness), (-1, 0.1)):
        sizes |= {x.name: factor * sizes[x.name] for x in layout.affines[place] if x}
    for parameter in (layout.parameters[x] for x in numbers):
        own = present[end : (end := end + int(np.prod(parameter.shape)))]
        size = sizes.get(parameter.name)
        parts.append(own if size is None else rng.normal(0, size, len(own)))
    return np.concatenate(parts)


def weakened(first: MarquardtState) -> MarquardtState:
    """Returns a first state with weak penalties."""
    return first._replace(precisions=tuple(_WEAK * x for x in first.precisions))
