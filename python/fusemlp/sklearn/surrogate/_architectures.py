"""The shapes of the networks that race. They were chosen on the tuning set of bench/designs.py.

No shape is best on most functions, but the evidence finds the one that suits each.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from ...layers import Dense, Gated, Layer


class LayerShape(NamedTuple):
    kind: type[Dense] | type[Gated]
    activation: str
    share: float = 1.0  # of the first layer's units


Architecture = tuple[LayerShape, ...]

# Softplus is like an exponential below zero, so a narrow end of it suits effects that multiply.
_TAPER = LayerShape(Dense, "softplus", 0.5), LayerShape(Dense, "softplus", 0)
# A gate without an activation multiplies two sums of the inputs.
_PRODUCTS = LayerShape(Gated, "identity")
# A short race takes the first few.
ARCHITECTURES: tuple[Architecture, ...] = (
    (LayerShape(Gated, "tanh"), *_TAPER),
    (LayerShape(Dense, "sin"), LayerShape(Gated, "softplus", 0.5)),
    (LayerShape(Dense, "gelu"), *_TAPER),
    (LayerShape(Gated, "tanh"),),
    (_PRODUCTS, LayerShape(Dense, "gelu")),
    (LayerShape(Gated, "sin"), *_TAPER),
    (LayerShape(Dense, "gelu"), LayerShape(Gated, "softplus", 0.5)),
    (LayerShape(Dense, "abs"), LayerShape(Gated, "silu")),  # for kinks
    (LayerShape(Dense, "silu"),),
    (LayerShape(Dense, "sin"), LayerShape(Dense, "softplus")),
    (LayerShape(Gated, "silu"), LayerShape(Gated, "silu")),
    (LayerShape(Dense, "gelu"), LayerShape(Dense, "gelu", 0.5), LayerShape(Dense, "gelu", 0.5)),
    (_PRODUCTS, LayerShape(Dense, "sin")),
    (LayerShape(Dense, "softplus"), LayerShape(Dense, "softplus")),
)
PILOTS = ARCHITECTURES[3], ARCHITECTURES[2], ARCHITECTURES[8], ARCHITECTURES[6]
_LEAST_UNITS = 3
# The time of a step grows with the square of the parameters.
_MOST_PARAMETERS = 500


def hidden_layers(architecture: Architecture, inputs: int, residuals: int) -> list[Layer]:
    """Returns layers with enough parameters for a design of that size."""
    parameters = min(100 + 10 * inputs + residuals // 6, _MOST_PARAMETERS)

    def widths(first: int) -> list[int]:
        return [max(int(x.share * first), _LEAST_UNITS) for x in architecture]

    def count(units: list[int]) -> int:
        layers = zip(architecture, [inputs, *units], units, strict=False)
        return units[-1] + sum((1 + (x.kind is Gated)) * (m + 1) * n for x, m, n in layers)

    units = next(x for x in map(widths, itertools.count(1)) if count(x) >= parameters)
    return [x.kind(n, x.activation) for x, n in zip(architecture, units, strict=True)]
