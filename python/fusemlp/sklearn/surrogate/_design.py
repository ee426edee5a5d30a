"""The rows of a fit, without copies and scaled to unit size."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .._types import Array

# A constant column is divided by this, as in `MLP.fit`, so that it has no effect.
_MUTED = 1e30
# A column whose range is under this share of its size varies only by rounding.
_ROUNDING = 1e-15
# On a grid, each value of an input is shared by at least this many rows on average, and
# the rows are at least this share of all the combinations. Sparser rows suggest whole numbers or
# codes, which have nothing between their levels.
_ROWS_A_LEVEL, _FILLED = 2, 0.5


class Design(NamedTuple):
    """Rows whose inputs and targets are of about unit size."""

    X: Array
    y: Array  # (rows, targets)
    weights: Array  # positive, with a mean of 1
    jacobian: Array | None = None  # (rows, targets, inputs), with NaN for unknown

    @property
    def residuals(self) -> int:
        """The most values and derivatives that are known of one target."""
        if self.jacobian is None:
            return len(self.X)
        return len(self.X) + int((~np.isnan(self.jacobian)).sum(axis=(0, 2)).max())

    @property
    def varying_inputs(self) -> int:
        return max(int((np.ptp(self.X, axis=0) > 1e-9).sum()), 1)

    @property
    def grid_levels(self) -> int:
        """The most values of any input, if the rows are on a grid that can show a curve, or 0."""
        rows, levels = len(self.X), [len(np.unique(x)) for x in self.X.T]
        is_grid = 2 < max(levels) <= rows / _ROWS_A_LEVEL and math.prod(levels) <= rows / _FILLED
        return max(levels) if is_grid else 0

    def between_levels(self, count: int) -> Array:
        """Returns points whose inputs are halfway between two levels, where they have over two."""
        rng, levels = np.random.default_rng(0), map(np.unique, self.X.T)
        choices = [(x[1:] + x[:-1]) / 2 if len(x) > 2 else x for x in levels]
        return np.column_stack([rng.choice(x, count) for x in choices])

    def along(self, direction: Array) -> Design:
        """Returns the design whose one target is that combination of the targets."""
        used, jacobian = np.flatnonzero(direction), self.jacobian
        if jacobian is not None:
            jacobian = (direction[used] @ jacobian[:, used])[:, None]
        return self._replace(y=(self.y @ direction)[:, None], jacobian=jacobian)


class Units(NamedTuple):
    """What is subtracted from each column, and what it is then divided by."""

    input_shift: Array
    input_scale: Array
    target_shift: Array
    target_scale: Array
    distance_scale: Array  # as `input_scale`, but a constant input has its own size


def moments(columns: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Returns each column's mean, its deviation or else its size, and whether it varies."""
    size = abs(columns).max(axis=0)
    size = np.where(size > 1e-290, size, 1.0)
    shares = columns / size  # Their squares cannot overflow.
    mean = shares[0] + np.average(shares - shares[0], 0, weights)
    deviation = np.sqrt(np.average((shares - mean) ** 2, 0, weights))
    varies = (np.ptp(shares, axis=0) > _ROUNDING) & (deviation * size > 1e-300)
    return mean * size, np.where(varies, deviation, 1) * size, varies


def without_copies(X: Array, y: Array, weights: Array | None, jacobian: Array | None) -> Design:
    """Sorts the rows that have a weight, and merges equal ones.

    A copy says nothing about the noise, and would make its row look easy to predict.
    """
    weights = np.ones(len(X)) if weights is None else weights / weights.max()
    rows, parts = np.flatnonzero(weights), [X, y]
    if jacobian is not None:
        parts.append(np.nan_to_num(jacobian.reshape(len(X), -1), nan=np.inf))
    _, firsts, places = np.unique(np.hstack(parts)[rows], True, True, axis=0)
    totals, rows = np.bincount(places.ravel(), weights[rows]), rows[firsts]
    is_known = jacobian is not None and not np.isnan(jacobian[rows]).all()
    # The rounding makes weights give the same bits as repeated rows do.
    totals = (totals / totals.mean()).astype(np.float32).astype(np.float64).clip(1e-30)
    return Design(X[rows], y[rows], totals, jacobian[rows] if is_known else None)  # type: ignore[index]


def scaled(raw: Design) -> tuple[Design, Units]:
    shift, size, varies = moments(raw.X, raw.weights)
    mean, deviation, _ = moments(raw.y, raw.weights)
    scale, jacobian = np.where(varies, size, _MUTED), raw.jacobian
    if jacobian is not None:
        # An input that never varies still has an effect if its derivative says so.
        slopes = np.nan_to_num(abs(jacobian / deviation[:, None])).max(axis=(0, 1))
        is_revived = ~varies & (slopes > 1 / _MUTED)
        scale[is_revived] = 1 / slopes[is_revived]
        jacobian = np.where(varies | is_revived, jacobian / deviation[:, None] * scale, np.nan)
    X, y = raw.X / scale - shift / scale, raw.y / deviation - mean / deviation
    X[:, ~varies] = 0
    return Design(X, y, raw.weights, jacobian), Units(shift, scale, mean, deviation, size)
