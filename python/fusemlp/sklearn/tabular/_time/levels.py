"""Separates the slowly moving level of each series from its seasons and other columns' effects.

This is a penalised regression. A level is linear between knots, or its logarithm is. It may also
jump at breaks.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import splu

from ..._types import Array

# These penalties are in units of one row's weight. They are on the first and second differences of
# a level, on a series' own seasons, and on the effects that all series share.
_STEP_PENALTY, _BEND_PENALTY, _SEASON_PENALTY, _SHARED_PENALTY = 0.02, 0.3, 0.5, 0.1
# Those penalties allow for noise of this variance, over a series' squared mean.
_USUAL_NOISE = 0.05
_MOST_NOISE = 1e4  # More would make the equations singular.
# More noise adds to them, as for normal priors with these variances. They are of the change
# in a level's logarithm between knots, of a series' own season, and of a shared effect.
_STEP_VARIANCE, _SEASON_VARIANCE, _SHARED_VARIANCE = 0.12, 0.007, 0.015
# The seasons have this many harmonics of the year, at most.
_HARMONICS = 6
_MOST_KNOTS, _USUAL_KNOTS, _LEAST_SPACING = 40, 12, 12
_NEWTON_STEPS = 4
# A series has seasons of its own if it spans so many years. In fewer, they would take its slope.
_LEAST_OWN_YEARS = 1.4
# A level that multiplies is at least this share of its series' mean.
LEAST_LEVEL = 0.02
# Negative targets are taken for returns if their sum is at most this share of the others'.
_MOST_RETURNS = 0.01
# Values drift if lines explain this share of their variance. A single step has at most 0.75.
_DRIFTING_SHARE = 0.77


class Panel(NamedTuple):
    """The series and the time of each row."""

    series: Array  # numbered from 0
    positions: Array  # in steps of time, and 0 at the latest row
    weights: Array  # with a mean of 1
    year: float  # the steps in a year, or 0 if the times are not dates
    has_years: bool  # whether the times show the seasons of more than one year
    gap: float  # the usual distance between two times, which is under 1 if a step has several

    @property
    def lacks_years(self) -> bool:
        """Whether the times are dates, but too few to show their seasons."""
        return bool(self.year) and not self.has_years

    @property
    def steps(self) -> Array:
        """The step of each row, from 0. The last step ends with the latest row."""
        before_last = np.floor(self.gap / 2 - self.positions).astype(np.int64)
        return before_last.max() - before_last

    @property
    def spans(self) -> Array:
        """The distance from each series' first row with a weight to its last, or NaN."""
        by_series = pd.Series(self.positions).where(self.weights > 0).groupby(self.series)
        return (by_series.max() - by_series.min()).to_numpy()

    @property
    def step_centre(self) -> float:
        """The mean position of the last step's times."""
        return (self.gap - 1) / 2

    @property
    def knots(self) -> Array:
        """The positions between which a level is linear: too far apart to follow the seasons."""
        span = max(-self.positions.min(), 1)
        spacing = max(span / _USUAL_KNOTS, _LEAST_SPACING)
        if self.has_years:
            spacing = self.year * math.ceil(span / self.year / _MOST_KNOTS)
        return np.append(-span, spacing * np.arange(1 - max(round(span / spacing), 1), 1))

    @property
    def step_weights(self) -> Array:
        """The (series, steps) sums of the weights."""
        return self.step_sums(1.0)

    def step_sums(self, values: Array | float) -> Array:
        """Returns the (series, steps) weighted sums."""
        steps = self.steps
        shape = int(self.series.max()) + 1, int(steps.max()) + 1
        cells = self.series * shape[1] + steps
        return np.bincount(cells, self.weights * values, math.prod(shape)).reshape(shape)

    def among(self, rows: Array) -> Panel:
        """Returns the panel with no weight outside that mask of rows."""
        return self._replace(weights=self.weights * rows)

    def sums(self, values: Array) -> Array:
        """Returns each series' weighted sum."""
        return np.bincount(self.series, self.weights * values)

    def means(self, values: Array) -> Array:
        """Returns each series' weighted mean."""
        totals = np.bincount(self.series, self.weights)
        return self.sums(values) / np.maximum(totals, 1e-300)

    def without_lines(self, values: Array) -> Array:
        """Returns what a straight line in time for each series leaves of the values."""
        times, values = (x - self.means(x)[self.series] for x in (self.positions, values))
        slopes = self.means(times * values) / np.maximum(self.means(times**2), 1e-9)
        return values - times * slopes[self.series]

    def drifts(self, values: Array) -> bool:
        """Returns whether the values mostly follow a straight line in time, in each series."""
        centred = values - self.means(values)[self.series]
        rest = self.weights @ self.without_lines(values) ** 2
        return bool(rest < (1 - _DRIFTING_SHARE) * (self.weights @ centred**2))

    def variances(self, residuals: Array) -> Array:
        """Returns each series' variance of `residuals`, without what neighbouring steps share."""
        weights, sums = self.step_weights, self.step_sums(residuals)
        pairs = (weights[:, 1:] * weights[:, :-1]).sum(axis=1)
        shared = (sums[:, 1:] * sums[:, :-1]).sum(axis=1) / np.maximum(pairs, 1e-300)
        return self.means(residuals**2) - np.maximum(shared, 0)


class Terms(NamedTuple):
    """The regressors that all series share, each in the shape (rows, terms)."""

    of_time: Array  # the weekday, the time of day and the calendar
    of_columns: Array

    def with_columns(self, added: Array) -> Terms:
        return Terms(self.of_time, np.hstack([self.of_columns, added]))


class Decomposition(NamedTuple):
    """A target as level * rest, or as level + rest."""

    multiplies: bool
    levels: Array  # (series, knots): as they would have been, had all breaks come before
    breaks: Array  # (series, breaks): the first step after each
    jumps: Array  # what is added to the level, or to its logarithm, before each break
    floors: Array  # each series' least level
    # (2, series): the range of `levels_at`. A knot may lie outside it, and far from a series' rows.
    limits: Array
    noises: Array  # each series' relative variance beyond `_USUAL_NOISE`, or 0 if unknown
    effects: Array  # of the shared waves and terms
    level: Array  # at each row
    rest: Array  # what the seasons and the columns explain of each row, which is 1 or 0 on average

    @property
    def fitted(self) -> Array:
        return self.level * self.rest if self.multiplies else self.level + self.rest

    def levels_at(self, positions: Array, knots: Array) -> Array:
        """Returns the (series, positions) levels between the knots, without the breaks."""
        levels = np.log(self.levels) if self.multiplies else self.levels
        found = np.array([np.interp(positions, knots, x) for x in levels])
        return np.exp(found).clip(*self.limits[:, :, None]) if self.multiplies else found

    def offsets(self, steps: Array) -> Array:
        """Returns (series, steps): the sum of the jumps of the breaks that come later.

        `steps` may have a row for each series.
        """
        return np.einsum("sb,sbt->st", self.jumps, steps[..., None, :] < self.breaks[:, :, None])

    def with_breaks(self, levels: Array, steps: Array) -> Array:
        """Returns (series, steps) `levels` as they were before the breaks that come later."""
        offsets = self.offsets(steps)
        return levels * np.exp(offsets) if self.multiplies else levels + offsets


def without_returns(values: Array) -> Array:
    """Returns 0 for the negative values if they hardly count, so that a level can multiply."""
    positive = np.maximum(values, 0)
    return positive if (positive - values).sum() <= _MOST_RETURNS * positive.sum() else values


def floors_at(floors: Array, offsets: Array) -> Array:
    """Returns the least levels that multiply, which are lower before a series rises at a break."""
    return floors * np.exp(np.minimum(offsets, 0))


def _waves(panel: Panel) -> Array:
    has_year = np.ptp(panel.positions[panel.weights > 0]) >= panel.year
    count = min(_HARMONICS, int(panel.year / 2 + 0.1)) * (panel.has_years and has_year)
    angles = np.outer(panel.positions, np.arange(1, count + 1) * math.tau / (panel.year or 1))
    return np.hstack([np.cos(angles), np.sin(angles)])


class LevelRegression:
    """Fits a level and seasons for each series, together with `terms` that all series share."""

    def __init__(
        self, panel: Panel, terms: Terms | None = None, breaks: Array | None = None
    ) -> None:
        """Without `terms` there are no seasons either. `breaks` are as in `Decomposition`."""
        self._panel, knots, rows = panel, panel.knots, len(panel.series)
        waves = np.zeros((rows, 0)) if terms is None else _waves(panel)
        shared = waves if terms is None else np.hstack([waves, *terms])
        self._timed = 0 if terms is None else waves.shape[1] + terms.of_time.shape[1]
        self._shared = shared - shared.mean(axis=0)
        self._count, self._knots = int(panel.series.max()) + 1, len(knots)
        is_long = panel.spans >= _LEAST_OWN_YEARS * panel.year
        waves = waves * is_long[panel.series, None] if self._count > 1 else waves[:, :0]
        place = np.interp(panel.positions, knots, np.arange(len(knots)))
        self._below = np.minimum(place.astype(int), len(knots) - 2)
        self._share = place - self._below
        self._breaks = np.zeros((self._count, 0), np.int64) if breaks is None else breaks
        self._is_before = panel.steps[:, None] < self._breaks[panel.series]
        self._level_width = len(knots) + self._breaks.shape[1]
        others = np.hstack([self._is_before, waves])
        own = np.broadcast_to(len(knots) + np.arange(others.shape[1]), others.shape)
        width = len(knots) + others.shape[1]
        columns = (
            np.column_stack([self._below, self._below + 1, own]) + width * panel.series[:, None]
        )
        cells = np.column_stack([1 - self._share, self._share, others])
        starts = np.arange(rows + 1) * cells.shape[1]
        self._own = sparse.csr_array(
            (cells.ravel(), columns.ravel(), starts), (rows, self._count * width)
        )
        steps, bends = (np.diff(np.eye(len(knots), width), x, axis=0) for x in (1, 2))
        ridge = np.where(np.arange(width) < self._level_width, 1e-8, _SEASON_PENALTY)
        block = _STEP_PENALTY * steps.T @ steps + _BEND_PENALTY * bends.T @ bends + np.diag(ridge)
        self._penalty = sparse.kron(sparse.identity(self._count), block)
        self._prior = steps.T @ steps / _STEP_VARIANCE
        self._prior += np.diag(np.arange(width) >= self._level_width) / _SEASON_VARIANCE

    def _solve(self, targets: Array, weights: Array, noises: Array) -> tuple[Array, ...]:
        """Returns the levels at the knots, the jumps, each row's fit, and the shared effects.

        Each series' penalties grow with its variance among the `noises`.
        """
        own, shared = self._own, self._shared
        penalty = self._penalty + sparse.kron(sparse.diags_array(noises), self._prior)
        weighted = own.multiply(weights[:, None]).T.tocsr()
        both = np.column_stack([shared, targets])
        crossed = weighted @ both
        solved = splu((weighted @ own + penalty).tocsc(), "NATURAL").solve(crossed)
        # This is the Schur complement, which leaves equations for the shared effects alone.
        gram = (both.T * weights) @ both - crossed.T @ solved
        ridge = _SHARED_PENALTY + np.median(noises) / _SHARED_VARIANCE
        effects = np.linalg.solve(gram[:-1, :-1] + ridge * np.eye(shared.shape[1]), gram[:-1, -1])
        coefficients = solved[:, -1] - solved[:, :-1] @ effects
        each = coefficients.reshape(self._count, -1)
        levels, jumps, _ = np.split(each, [self._knots, self._level_width], axis=1)
        return levels, jumps, own @ coefficients + shared @ effects, effects

    def _seasons(self, effects: Array) -> Array:
        """Returns the part of each row's fit that all series share at its time."""
        return self._shared[:, : self._timed] @ effects[: self._timed]

    def _at_rows(self, levels: Array) -> Array:
        low, high = (levels[self._panel.series, self._below + x] for x in (0, 1))
        return low + self._share * (high - low)

    def _offsets(self, jumps: Array) -> Array:
        return (self._is_before * jumps[self._panel.series]).sum(axis=1)

    def adding(self, values: Array, scales: Array, noises: Array | None = None) -> Decomposition:
        """Fits level + rest. The shared effects are in proportion to each series' scale.

        With the `noises` of a fit that multiplies, it has the same penalties as that fit.
        """
        panel, means = self._panel, self._panel.means(values)
        centre, scale = means[panel.series], scales[panel.series]
        noises = np.zeros(len(means)) if noises is None else noises
        targets = (values - centre) / scale
        levels, jumps, fitted, effects = self._solve(targets, panel.weights, noises)
        rest = fitted - self._at_rows(levels) - self._offsets(jumps)
        levels = levels + panel.means(rest - self._seasons(effects))[:, None]
        levels, jumps = means[:, None] + scales[:, None] * levels, scales[:, None] * jumps
        level, floors = self._at_rows(levels) + self._offsets(jumps), np.full(len(means), -np.inf)
        rest, limits = centre + scale * fitted - level, np.array([floors, -floors])
        return Decomposition(
            False, levels, self._breaks, jumps, floors, limits, noises, effects, level, rest
        )

    def multiplying(self, values: Array) -> Decomposition:
        """Fits level * rest to values that are not negative, as a Poisson regression."""
        panel, means = self._panel, self._panel.means(values)
        means = np.where(means > 0, means, LEAST_LEVEL * means[means > 0].min())
        ratios = values / means[panel.series]
        fitted = np.log((ratios + 1) / 2)
        for _ in range(_NEWTON_STEPS):
            rates = np.exp(fitted)
            noises = panel.variances(ratios - rates) / panel.means(rates**2).clip(1)
            noises = np.clip(noises - _USUAL_NOISE, 0, _MOST_NOISE)
            targets = fitted + ratios / rates - 1
            levels, jumps, fitted, effects = self._solve(targets, panel.weights * rates, noises)
            fitted = np.clip(fitted, math.log(LEAST_LEVEL**2), math.log(ratios.max() + 1))
        offsets = self._offsets(jumps := jumps.clip(-20, 20))
        rest = np.exp(np.clip(fitted - self._at_rows(levels) - offsets, -10, 10))
        # The level of a series that began in December must not hold December's season.
        seasons = np.exp(self._seasons(effects).clip(-10, 10))
        seasons = panel.means(seasons / np.average(seasons, weights=panel.weights))
        usual = np.maximum(panel.means(rest) / np.maximum(seasons, 1e-10), 1e-10)
        levels = np.exp(levels.clip(-40, 40)) * (usual * means)[:, None]
        # A jump may raise a level that is under the floor, so the floor comes after it.
        floors = LEAST_LEVEL * means
        limits = np.array([floors / np.exp(jumps.clip(0).sum(axis=1)), means * (ratios.max() + 1)])
        level = np.exp(self._at_rows(np.log(levels))).clip(*limits[:, panel.series]) * np.exp(
            offsets
        )
        level = np.maximum(level, floors_at(floors[panel.series], offsets))
        rest /= usual[panel.series]
        return Decomposition(
            True, levels, self._breaks, jumps, floors, limits, noises, effects, level, rest
        )
