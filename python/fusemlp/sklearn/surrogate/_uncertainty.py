"""The variance of a prediction's error, in scaled units.

It has the noise, each network's linearised posterior and the networks' disagreement. Networks can
all be wrong in the same way where there are no rows, so other parts grow with the distance from
the nearest row, and from the levels of each input.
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
from ._levels import Levels

# Distances are measured to at most this many rows.
_MOST_ROWS = 2000
# A few rows cannot show how rough a function is. The variance that is assumed for that, at a unit
# of distance, falls by a factor of e with this many rows.
_PRIOR_ROWS = 3
# A row counts for less if another is within this share of the spacing of an even design.
_CROWDED = 0.2
_BLOCK_ROWS = 1024


def _separate_rows(rows: Array, nearest: Array) -> float:
    """Returns what the rows are worth, given each one's distance from the nearest other.

    A search crowds its runs around the best, and those say little about the rest of the range.
    """
    ranges = np.ptp(rows, axis=0)
    even = np.linalg.norm(ranges) / len(rows) ** (1 / max(int(np.count_nonzero(ranges)), 1))
    return float(np.minimum(nearest / max(_CROWDED * even, 1e-9), 1).sum())


@dataclass
class Remainder:
    """The variance that the components do not account for."""

    rows: Array  # of training, in units of distance
    spacing: float  # Nearly all of them are within this distance of another.
    error: Array  # each target's mean squared error on rows that were left out
    unfitted: Array  # each target's variance outside the components
    prior: float  # the variance at a unit of distance that so few rows cannot rule out
    levels: Levels

    @classmethod
    def of(cls, design: Design, parts: Sequence[Fitted], seed: int) -> Remainder:
        rows, rest, error = np.unique(design.X, axis=0), design.y, np.zeros(design.y.shape[1])
        rows = np.random.default_rng(seed).permutation(rows)[:_MOST_ROWS]
        for component, _ in parts:
            basis = component.basis
            rest = rest - rest @ basis.T / (basis**2).sum(axis=1) @ basis
            error += component.error @ basis**2
        nearest = KDTree(rows).query(rows, [2])[0] if len(rows) > 1 else np.ones(1)
        spacing = max(float(np.quantile(nearest, 0.95)), 1e-9)
        prior = float(np.exp(-_separate_rows(rows, nearest) / _PRIOR_ROWS)) / rows.shape[1]
        unfitted = np.average(rest**2, 0, design.weights)
        return cls(rows, spacing, error + unfitted, unfitted, prior, Levels.of(design))

    @functools.cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.rows)

    def _independent(self, places: Array) -> Array:
        distance = self._tree.query(places)[0][:, None]
        beyond = np.maximum(distance / self.spacing - 1, 0)
        return self.unfitted + self.error * beyond**2 + self.prior * distance**2

    def variances(self, places: Array) -> Array:
        """Returns (rows, targets) for rows in units of distance."""
        blocks = np.split(places, range(_BLOCK_ROWS, len(places), _BLOCK_ROWS))
        between = np.vstack([self.levels.variances(x, self.rows) for x in blocks])
        return self._independent(places) + between

    def covariances(self, places: Array) -> Array:
        """Returns (rows, rows, targets)."""
        total = self.levels.covariances(places, self.rows)
        total[np.diag_indices(len(places))] += self._independent(places)
        return total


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
