"""The variance of a prediction's error, in scaled units.

It has the noise, each network's linearised posterior and the networks' disagreement. Networks can
all be wrong in the same way where there are no rows, so a last part grows with the distance from
the nearest row.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from .._types import Array
from ._components import Fitted
from ._design import Design

# Distances are measured to at most this many rows.
_MOST_ROWS = 2000
# A few rows cannot show how rough a function is. The variance that is assumed for that, at a unit
# of distance, falls by a factor of e with this many rows.
_PRIOR_ROWS = 3
_BLOCK_ROWS = 1024


@dataclass
class Remainder:
    """The variance that the components do not account for."""

    rows: Array  # of training, in units of distance
    spacing: float  # Nearly all of them are within this distance of another.
    error: Array  # each target's mean squared error on rows that were left out
    unfitted: Array  # each target's variance outside the components

    @classmethod
    def of(cls, design: Design, parts: Sequence[Fitted], seed: int) -> Remainder:
        rows, rest, error = np.unique(design.X, axis=0), design.y, np.zeros(design.y.shape[1])
        rows = np.random.default_rng(seed).permutation(rows)[:_MOST_ROWS]
        for component, _ in parts:
            basis = component.basis
            rest = rest - rest @ basis.T / (basis**2).sum(axis=1) @ basis
            error += component.error @ basis**2
        spacing = np.quantile(KDTree(rows).query(rows, [2])[0], 0.95) if len(rows) > 1 else 1.0
        unfitted = np.average(rest**2, 0, design.weights)
        return cls(rows, max(float(spacing), 1e-9), error + unfitted, unfitted)

    @functools.cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.rows)

    def variances(self, places: Array) -> Array:
        """Returns (rows, targets) for rows in units of distance."""
        distance = self._tree.query(places.clip(-1e100, 1e100))[0][:, None]
        beyond = np.maximum(distance / self.spacing - 1, 0)
        prior = np.exp(-len(self.rows) / _PRIOR_ROWS) / self.rows.shape[1]
        return self.unfitted + self.error * beyond**2 + prior * distance**2


def _factors(part: Fitted, X: Array) -> Iterator[Array]:
    """Yields arrays F of (outputs, rows, any), where the sum of F F' is an output's covariance."""
    component, nets = part
    each = np.array([net.predict(X).reshape(len(X), -1) for net in nets], np.float64)
    roots = np.sqrt(component.optimism * component.weights)
    yield (each - np.tensordot(component.weights, each, 1)).T * roots * component.disagreement**0.5
    for net, root, share in zip(nets, component.roots, roots, strict=False):
        yield share * (net.parameter_jacobian(X)[:, 0] @ root)[None]


def variances(parts: Sequence[Fitted], X: Array, targets: int) -> Array:
    """Returns the components' variances, as (rows, targets)."""
    total = np.zeros((len(X), targets))
    for first in range(0, len(X), _BLOCK_ROWS):
        rows = slice(first, first + _BLOCK_ROWS)
        for part in parts:
            own = part.component
            squares = sum(np.einsum("orp,orp->ro", x, x) for x in _factors(part, X[rows]))
            total[rows] += (own.factor * (own.noise + squares)) @ own.basis**2
    return total


def covariances(parts: Sequence[Fitted], X: Array, targets: int) -> Array:
    """Returns the components' covariances among the rows, as (rows, rows, targets)."""
    total = np.zeros((len(X), len(X), targets))
    for part in parts:
        own = part.component
        products = sum(x @ x.swapaxes(1, 2) for x in _factors(part, X))
        products = np.transpose(products) + np.eye(len(X))[..., None] * own.noise
        total += (own.factor * products) @ own.basis**2
    return total
