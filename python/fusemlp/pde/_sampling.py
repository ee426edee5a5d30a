"""Measures a term at points, and finds the points that a fit needs."""

from __future__ import annotations

import numpy as np
from scipy.spatial import KDTree

from ..network import MLP
from ._expressions import Array
from ._networks import rms
from ._problem import ResidualTerm

_NEIGHBOURS = 6  # with the point itself


def volumes(term: ResidualTerm, points: Array) -> Array:
    """Returns the volume around each of an equation's points, over their mean."""
    X = points / term.domain.radius
    return _shares((KDTree(X).query(X, _NEIGHBOURS)[0] ** X.shape[1]).mean(axis=1))


def measure(
    term: ResidualTerm, net: MLP, points: Array, constants: Array
) -> tuple[Array, Array, float]:
    """Returns the points where a term is finite, how much each is needed, and the term's size."""
    unknowns = term.unknowns(net, points)
    residuals = term.expression.residuals(points, unknowns, constants)
    # An expression such as sqrt(u) may be undefined in a sliver where u is nearly zero.
    if (is_finite := np.isfinite(residuals)).mean() < 0.99:
        return points[is_finite], np.ones(is_finite.sum()), np.inf
    points, unknowns, residuals = points[is_finite], unknowns[is_finite], residuals[is_finite]
    slopes = term.expression.slopes(points, unknowns, constants)[0]
    activity = abs(slopes * (unknowns - unknowns.mean(axis=0))).sum(axis=1)
    return points, 1 + _shares(abs(residuals)) + _shares(activity) / 2, float(rms(residuals))


def places_between(
    term: ResidualTerm, net: MLP, points: Array, constants: Array, rng: np.random.Generator
) -> Array:
    """Returns places between neighbouring points. The first add most to an equation's cost."""
    X = points / term.domain.radius
    distances, neighbours = KDTree(X).query(X, _NEIGHBOURS)
    others = points[neighbours[np.arange(len(X)), rng.integers(1, _NEIGHBOURS, len(X))]]
    places = points + rng.random((len(X), 1)) * (others - points)
    costs = term.residuals(net, places, constants) ** 2 * distances[:, -1] ** X.shape[1]
    places = places[np.argsort(-costs)]
    return places[term.domain.contains(places)]


def is_noise(term: ResidualTerm, net: MLP, points: Array, constants: Array) -> bool:
    """Tells whether residuals are small beside the signal, and unlike their neighbours'."""
    if (rows := len(points)) < len(constants) + 4:
        return False
    unknowns = term.unknowns(net, points)
    found = term.expression.residuals(points, unknowns, constants)
    signal = (term.expression.slopes(points, unknowns, constants)[0] * unknowns).sum(axis=1)
    X = term.inputs(points)[:, 0] / term.domain.radius
    pairs = KDTree(X).query(X, 2)[1]
    nearest = np.where(pairs[:, 0] == np.arange(rows), pairs[:, 1], pairs[:, 0])
    is_white = found @ found[nearest] <= min(0.05 + 4 / rows**0.5, 0.7) * (found @ found)
    return bool(is_white and rms(found) < min(rows**0.5 / 10, 1) * signal.std())


def _shares(values: Array) -> Array:
    return values / (values.mean() or 1)
