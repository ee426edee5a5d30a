"""Fits the level of one target in each series, with its launch and its breaks, and forecasts it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._types import Array
from .breaks import find_breaks, find_launches, repeats_last_year
from .extrapolation import extrapolate, without_spikes
from .last_year import with_last_year, without_recurring
from .levels import LEAST_LEVEL, Decomposition, LevelRegression, Panel, Terms, without_returns

# A level multiplies unless one that adds leaves this share of the squared error.
_ADDING_ERROR = 0.95
# A step with less than this share of its series' usual weight shows no level, and no break.
_LEAST_WEIGHT = 0.05
# Far ahead, the chance that a break is undone adds a deviation of this share of its size. The
# second is for a history too short to tell a break from a season.
_REVERSAL, _SEASONAL_REVERSAL = 0.5, 1.5
# The chance of a turn adds a deviation of this share of the change that is forecast.
_TURN = 0.5
# One holiday can fill a day or a week. These are the limits of `without_spikes`, by the least
# number of steps in a year.
_SPIKE_LIMITS = {40: 4.0, 200: 1.5}
# The forecasters follow the noise of a slow item. If a series' mean has this relative variance,
# its forecast is halfway between theirs and the regression's latest level.
_NOISY_MEAN = 1e-3
# Before its launch, the logarithm of a level is lower by this.
_LAUNCH_JUMP = -12.0


def _scales(panel: Panel, values: Array) -> Array:
    """Returns each series' standard deviation around its level, which is never zero."""
    ones = np.ones(panel.series.max() + 1)
    level = LevelRegression(panel).adding(values, ones).level
    scales, counts = np.sqrt(panel.means((values - level) ** 2)), np.bincount(panel.series)
    sizes = np.sqrt(panel.means(values**2))
    is_known = (counts > 5) & (scales > 1e-11 * sizes)
    if not is_known.any():
        return np.where(sizes > 0, sizes, 1) * 1e-3
    guesses = np.where(sizes > 0, sizes, sizes[is_known].min())
    return np.where(is_known, scales, guesses * np.median(scales[is_known] / sizes[is_known]))


def rough_remainders(panel: Panel, values: Array) -> Array:
    """Returns (rows, targets) values without their levels, before other columns are read."""

    def remainder(own: Array) -> Array:
        scales = _scales(panel, own)
        return (own - LevelRegression(panel).adding(own, scales).level) / scales[panel.series]

    return np.column_stack([remainder(x) for x in values.T])


def _shares(weights: Array) -> Array:
    """Returns (series, steps) weights over the mean of each series' positive ones."""
    totals = np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
    return weights / totals * np.count_nonzero(weights, axis=1, keepdims=True)


class TargetLevel(NamedTuple):
    """One target's decomposition, summed over each series' steps of time."""

    parts: Decomposition
    scales: Array
    values: Array  # (series, steps): the target without seasons, breaks and the columns' effects
    weights: Array
    smooth: Array  # the level at each step

    @classmethod
    def of(cls, panel: Panel, terms: Terms, values: Array, must_multiply: bool) -> TargetLevel:
        """Fits the rows from each series' launch, since earlier zeros would pass for a rise."""
        values, weights = without_returns(values), panel.step_weights
        raw = panel.step_sums(values) / np.maximum(weights, 1e-300)
        launches = find_launches(raw, _shares(weights) > _LEAST_WEIGHT)
        if values.min() < 0 or not launches.any():
            return cls._with_breaks(panel, terms, values, raw, must_multiply)
        is_launched = panel.steps >= launches[panel.series]
        panel = panel.among(is_launched)
        found = cls._with_breaks(panel, terms, values, raw, must_multiply=True)
        parts = found.parts._replace(
            breaks=np.column_stack([launches, found.parts.breaks]),
            jumps=np.column_stack([_LAUNCH_JUMP * (launches > 0), found.parts.jumps]),
            level=np.where(is_launched, 1, np.exp(_LAUNCH_JUMP)) * found.parts.level,
        )
        return found._replace(parts=parts)

    @classmethod
    def _with_breaks(
        cls, panel: Panel, terms: Terms, values: Array, raw: Array, must_multiply: bool
    ) -> TargetLevel:
        """`raw` has the (series, steps) means of the values."""
        scales = _scales(panel, values)
        whole = cls._fit(panel, LevelRegression(panel, terms), values, scales, must_multiply)
        both = whole.values, raw
        if whole.parts.multiplies:  # The root of a count has the same noise at any level.
            both = np.sqrt(whole.values), np.sqrt(raw)
        # Zeros that a column explains, as a flag for no stock does, have little weight in `whole`.
        shares = np.minimum(_shares(panel.step_weights), _shares(whole.weights))
        is_given = shares > _LEAST_WEIGHT
        breaks = find_breaks(*both, is_given, panel.year * panel.has_years)
        if panel.lacks_years:
            breaks[repeats_last_year(breaks, both[1], is_given, panel.year)] = 0
        if not breaks.any():
            return whole
        return cls._fit(panel, LevelRegression(panel, terms, breaks), values, scales, must_multiply)

    @classmethod
    def _fit(
        cls,
        panel: Panel,
        regression: LevelRegression,
        values: Array,
        scales: Array,
        must_multiply: bool,
    ) -> TargetLevel:
        options = [regression.multiplying(values)] if values.min() >= 0 < values.max() else []
        if not (must_multiply and options):
            options.insert(0, regression.adding(values, scales, *(x.noises for x in options)))
        weights = panel.weights / scales[panel.series] ** 2
        if options[-1].multiplies:  # Seasons that add are far too large where the level is low.
            weights *= panel.means(options[-1].level)[panel.series] / options[-1].level
        errors = [weights @ (values - x.fitted) ** 2 for x in options]
        parts = options[0 if errors[0] < _ADDING_ERROR * errors[-1] else -1]
        weights = panel.step_sums(parts.rest) if parts.multiplies else panel.step_weights
        sums = panel.step_sums(values if parts.multiplies else values - parts.rest)
        steps = np.arange(weights.shape[1])
        means, offsets = sums / np.maximum(weights, 1e-300), parts.offsets(steps)
        weights *= _shares(weights) > _LEAST_WEIGHT
        if parts.multiplies:  # The steps before a rise show the new level less well.
            means, weights = means / np.exp(offsets), weights * np.exp(np.minimum(offsets, 0))
        else:
            means -= offsets
        positions = steps - steps[-1] + panel.step_centre
        smooth = parts.levels_at(positions, panel.knots)
        return cls(parts, 0 * scales if parts.multiplies else scales, means, weights, smooth)

    def forecast(self, panel: Panel, steps: int) -> tuple[Array, Array, Array]:
        """Returns the horizons after the first `steps`, and the levels and deviations there."""
        values, weights, smooth = (x[:, :steps] for x in (self.values, self.weights, self.smooth))
        units = self.scales[:, None] + 0 * smooth
        if self.parts.multiplies:
            units = np.maximum(smooth, 0.25 * smooth.mean(axis=1, keepdims=True))
        multiplies = self.parts.multiplies
        if panel.has_years:
            values = without_recurring(values, weights, smooth, units, panel.year)
        limits = [x for least, x in _SPIKE_LIMITS.items() if panel.year > least]
        usual = without_spikes(values, weights, units, min(limits)) if limits else values
        forecast = extrapolate(usual, weights, smooth, units, multiplies)
        variances = (self.parts.noises / np.bincount(panel.series))[:, None]
        share = variances / (variances + _NOISY_MEAN)
        shift = share * (smooth[:, -1:] - forecast.levels)
        forecast = forecast._replace(levels=forecast.levels + shift)
        if not panel.has_years:
            forecast = with_last_year(forecast, values, weights, panel.year, multiplies)
        horizons, levels, deviations = forecast
        if panel.has_years:  # Seasons that are fitted to few years hide errors from the backtests.
            years = max(self.values.shape[1] / panel.year, 1.5)
            deviations = deviations * np.sqrt((years + 1) / (years - 1))
        deviations = np.hypot(deviations, _TURN * (levels - levels[:, :1]))
        last = np.array([steps - 1])  # A later break is not known yet.
        if multiplies:
            levels = np.maximum(levels, LEAST_LEVEL * smooth.min(axis=1, keepdims=True))
            deviations = self.parts.with_breaks(deviations, last)
        ahead = self.parts.with_breaks(levels, last)
        # The younger a break is, the sooner it may prove to have been a passing one.
        reversal = _SEASONAL_REVERSAL if panel.lacks_years else _REVERSAL
        for starts in self.parts.breaks.T[:, :, None]:
            size = self.parts.with_breaks(levels, starts - 1) - ahead
            share = horizons / (horizons + np.maximum(steps - starts, 0))
            is_known = (starts > 0) & (starts < steps)
            deviations = np.hypot(deviations, np.minimum(reversal * share, 1) * size * is_known)
        return horizons, ahead, deviations
