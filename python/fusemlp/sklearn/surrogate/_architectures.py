"""The shapes of the networks that race. They were chosen on the tuning set of bench/designs.py.

No shape is best on most functions, but the evidence finds the one that suits each.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from ...embeddings import PeriodicEmbedding, PiecewiseEmbedding
from ...layers import Dense, Gated, Layer
from ._design import Design


class LayerShape(NamedTuple):
    kind: type[Dense] | type[Gated]
    activation: str
    share: float = 1.0  # of the first layer's units


class Waves(NamedTuple):
    """A first layer that learns `size` curves of each input alone, as sums of waves."""

    frequency: float
    size: int = 1


class Pieces(NamedTuple):
    """The same with straight pieces, which have no rates to find, so no quick change is missed."""

    size: int = 1


Architecture = tuple[LayerShape | Waves | Pieces, ...]

# Softplus is like an exponential below zero, so a narrow end of it suits effects that multiply.
_TAPER = LayerShape(Dense, "softplus", 0.5), LayerShape(Dense, "softplus", 0)
# A gate without an activation multiplies two sums of the inputs.
_PRODUCTS = LayerShape(Gated, "identity")
# A short race takes the first few.
ARCHITECTURES: tuple[Architecture, ...] = (
    (Waves(0.2, 2), LayerShape(Gated, "softplus")),
    (Waves(0.15), _PRODUCTS, _TAPER[1]),
    (Waves(0.1), LayerShape(Gated, "silu")),
    (LayerShape(Gated, "tanh"), *_TAPER),
    (Waves(0.1), LayerShape(Dense, "gelu"), _TAPER[1]),
    (LayerShape(Dense, "sin"), LayerShape(Gated, "softplus", 0.5)),
    (LayerShape(Dense, "abs"), LayerShape(Gated, "silu")),  # for kinks
    (Pieces(), LayerShape(Dense, "softplus")),
    (_PRODUCTS, LayerShape(Dense, "gelu")),
    (Pieces(), _PRODUCTS),
    (Waves(0.1), LayerShape(Dense, "sin")),
    (Waves(0.15), LayerShape(Dense, "softplus")),
    (LayerShape(Gated, "tanh"),),
    (Waves(0.4), LayerShape(Gated, "tanh")),
    (Waves(1.2), LayerShape(Dense, "softplus")),
    (_PRODUCTS, LayerShape(Dense, "sin")),
)
_LEAST_UNITS = 3
# The time of a step grows with the square of the parameters.
_MOST_PARAMETERS = 500
# Slow waves take about this share of the parameters, and each input has from 3 to 10 of them.
_WAVE_SHARE, _WAVES = 0.5, (3, 10)
# Waves from this frequency up, and pieces, are for fine detail. An input has a piece for every few
# residuals, within these limits, and the inputs together have at most the last number.
_QUICK, _RESIDUALS_A_PIECE, _PIECES, _MOST_PIECES = 1, 2, (4, 100), 500
_PIECES_A_WAVE = 6
# A grid with at most this many levels cannot show fine detail.
_COARSE_LEVELS = 12


def architectures_for(design: Design) -> tuple[Architecture, ...]:
    """On a coarse grid, shapes without curves of each input replace those for fine detail.

    Those would pass through every level exactly, and so win, whatever they did between the levels.
    """
    if not 0 < design.grid_levels <= _COARSE_LEVELS:
        return ARCHITECTURES
    plain = (x for x in ARCHITECTURES if isinstance(x[0], LayerShape))
    return tuple(next(plain) if _is_fine(x[0]) else x for x in ARCHITECTURES)


def _is_fine(first: LayerShape | Waves | Pieces) -> bool:
    return isinstance(first, Pieces) or (isinstance(first, Waves) and first.frequency >= _QUICK)


def _embedding(first: Waves | Pieces, design: Design, parameters: int) -> tuple[Layer, int]:
    """Returns the layer, and how many of its parameters count."""
    columns, inputs = design.X.shape[1], design.varying_inputs
    pieces = min(design.residuals // _RESIDUALS_A_PIECE, _MOST_PIECES // inputs)
    pieces = min(max(pieces, _PIECES[0]), _PIECES[1])
    if isinstance(first, Pieces):
        return PiecewiseEmbedding(columns, first.size, pieces), inputs * pieces
    each = inputs * (2 + first.size)
    waves = min(max(int(_WAVE_SHARE * parameters / each), _WAVES[0]), _WAVES[1])
    if first.frequency >= _QUICK:
        waves = max(pieces // _PIECES_A_WAVE, waves)
    return PeriodicEmbedding(columns, first.size, waves, frequency=first.frequency), each * waves


def hidden_layers(architecture: Architecture, design: Design) -> list[Layer]:
    """Returns layers with enough parameters for the design."""
    inputs, first = design.varying_inputs, architecture[0]
    parameters = min(100 + 10 * inputs + design.residuals // 6, _MOST_PARAMETERS)
    shapes, layers = [x for x in architecture if isinstance(x, LayerShape)], []
    if not isinstance(first, LayerShape):
        embedding, used = _embedding(first, design, parameters)
        layers, parameters, inputs = [embedding], parameters - used, inputs * (1 + first.size)

    def widths(first: int) -> list[int]:
        return [max(int(x.share * first), _LEAST_UNITS) for x in shapes]

    def count(units: list[int]) -> int:
        layers = zip(shapes, [inputs, *units], units, strict=False)
        return units[-1] + sum((1 + (x.kind is Gated)) * (m + 1) * n for x, m, n in layers)

    units = next(x for x in map(widths, itertools.count(1)) if count(x) >= parameters)
    return layers + [x.kind(n, x.activation) for x, n in zip(shapes, units, strict=True)]
