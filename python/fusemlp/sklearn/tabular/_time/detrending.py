"""Fits the trend of a regressor that has a `time_column`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._types import Array
from .breaks import find_breaks, find_launches, repeats_last_year
from .extrapolation import extrapolate, without_spikes
from .last_year import with_last_year, without_recurring
from .levels import LEAST_LEVEL, Decomposition, LevelRegression, Panel, Terms, floors_at
from .trend import Trend, key_strides

# A level multiplies unless one that adds leaves this share of the squared error.
_ADDING_ERROR = 0.95
# The knots at breaks, which only predictions of the past need, add at most so many levels.
_MOST_BREAK_CELLS = 2**19
# A level that multiplies is curved between two knots, and is saved as so many straight pieces.
_PIECES = 4
# A step with less than these shares of its series' usual weight shows no level, and no break.
_LEAST_LEVEL_WEIGHT, _LEAST_BREAK_WEIGHT = 1e-3, 0.05
# Far ahead, the chance that a break is undone adds a deviation of this share of its size. The
# second is for a history too short to tell a break from a season.
_REVERSAL, _SEASONAL_REVERSAL = 0.5, 1.5
# The chance of a turn adds a deviation of this share of the change that is forecast.
_TURN = 0.5
# A year with more steps than this has steps that one holiday can fill.
_LEAST_DAILY_STEPS = 200
# The forecasters follow the noise of a slow item. If a series' mean has this relative variance,
# its forecast is halfway between theirs and the regression's latest level.
_NOISY_MEAN = 1e-3
# Before its launch, the logarithm of a level is lower by this.
_LAUNCH_JUMP = -12.0
# The keys' effects are fitted in so many passes, with this ridge penalty in units of one series.
_BACKFITS, _KEY_PENALTY = 10, 0.1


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


class _Target(NamedTuple):
    """One target's decomposition, summed over each series' steps of time."""

    parts: Decomposition
    scales: Array
    values: Array  # (series, steps): the target without seasons, breaks and the columns' effects
    weights: Array
    smooth: Array  # the level at each step

    @classmethod
    def of(cls, panel: Panel, terms: Terms, values: Array, must_multiply: bool) -> _Target:
        """Fits the rows from each series' launch, since earlier zeros would pass for a rise."""
        weights = panel.step_sums(np.ones(len(values)))
        raw = panel.step_sums(values) / np.maximum(weights, 1e-300)
        launches = find_launches(raw, _shares(weights) > _LEAST_BREAK_WEIGHT)
        if values.min() < 0 or not launches.any():
            return cls._with_breaks(panel, terms, values, raw, must_multiply)
        is_launched = panel.steps >= launches[panel.series]
        panel = panel._replace(weights=panel.weights * is_launched)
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
    ) -> _Target:
        """`raw` has the (series, steps) means of the values."""
        scales = _scales(panel, values)
        whole = cls._fit(panel, LevelRegression(panel, terms), values, scales, must_multiply)
        both = whole.values, raw
        if whole.parts.multiplies:  # The root of a count has the same noise at any level.
            both = np.sqrt(whole.values), np.sqrt(raw)
        # Zeros that a column explains, as a flag for no stock does, have little weight in `whole`.
        weights = panel.step_sums(np.ones(len(values)))
        is_given = np.minimum(_shares(weights), _shares(whole.weights)) > _LEAST_BREAK_WEIGHT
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
    ) -> _Target:
        options = [regression.multiplying(values)] if values.min() >= 0 < values.max() else []
        if not (must_multiply and options):
            options.insert(0, regression.adding(values, scales, *(x.noises for x in options)))
        weights = panel.weights / scales[panel.series] ** 2
        if options[-1].multiplies:  # Seasons that add are far too large where the level is low.
            weights *= panel.means(options[-1].level)[panel.series] / options[-1].level
        errors = [weights @ (values - x.fitted) ** 2 for x in options]
        parts = options[0 if errors[0] < _ADDING_ERROR * errors[-1] else -1]
        weights = panel.step_sums(parts.rest if parts.multiplies else np.ones(len(values)))
        sums = panel.step_sums(values if parts.multiplies else values - parts.rest)
        steps = np.arange(weights.shape[1])
        means, offsets = sums / np.maximum(weights, 1e-300), parts.offsets(steps)
        weights *= _shares(weights) > _LEAST_LEVEL_WEIGHT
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
        is_daily = panel.year > _LEAST_DAILY_STEPS
        usual = without_spikes(values, weights, units) if is_daily else values
        forecast = extrapolate(usual, weights, smooth, units, multiplies)
        variances = (self.parts.noises / np.bincount(panel.series))[:, None]
        share = variances / (variances + _NOISY_MEAN)
        forecast.levels[...] += share * (smooth[:, -1:] - forecast.levels)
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


def _with_unknown(levels: Array, deviations: Array, is_known: Array) -> tuple[Array, Array]:
    """Keeps the series that are known, and adds a typical one, whose error spans them all."""
    typical = np.median(levels, axis=0, keepdims=True)
    spread = np.sqrt(((levels - typical) ** 2 + deviations**2).mean(axis=0, keepdims=True))
    return np.vstack([levels[is_known], typical]), np.vstack([deviations[is_known], spread])


def _key_effects(indices: Array, counts: list[int], levels: Array) -> Array | None:
    """Fits an effect of each key's categories to the logarithms of (series, targets) `levels`.

    The last level is that of an unknown series. A new pair of a shop and a product, say, then gets
    both their effects.
    """
    if len(counts) < 2:
        return None
    is_positive = (levels > 0).all(axis=0)
    logarithms = np.log(np.where(is_positive, levels, 1))
    residuals = logarithms[:-1] - logarithms[-1]
    effects = [np.zeros((x, levels.shape[1])) for x in counts]
    for _ in range(_BACKFITS):
        for effect, own in zip(effects, indices.T, strict=True):
            residuals += effect[own]
            sums = np.column_stack([np.bincount(own, x, len(effect)) for x in residuals.T])
            effect[:] = sums / (np.bincount(own, None, len(effect))[:, None] + _KEY_PENALTY)
            residuals -= effect[own]
    return np.vstack(effects)


class SeriesKeys(NamedTuple):
    """Where a row of inputs has its time and its series. These are the first fields of `Trend`."""

    time_input: int
    key_inputs: list[int]
    key_counts: list[int]

    def numbers(self, inputs: Array) -> tuple[Array, Array]:
        """Returns the number of each series, and each row's place among those."""
        numbers = inputs[:, self.key_inputs] @ key_strides(self.key_counts)
        return np.unique(numbers, return_inverse=True)


class Detrending:
    """The levels of training's rows, from which a `Trend` can start at any time."""

    def __init__(self, panel: Panel, terms: Terms, values: Array, must_multiply: bool) -> None:
        self._panel, self._sizes = panel, np.maximum(abs(values).max(axis=0), 1e-300)
        self._targets = [
            _Target.of(panel, terms, x, must_multiply) for x in (values / self._sizes).T
        ]
        low, high = values.min(axis=0), values.max(axis=0)
        self._bounds = np.array([np.where(low >= 0, 0, -np.inf), np.where(high <= 0, 0, np.inf)])

    def remainders(self, values: Array) -> tuple[Array, Array]:
        """Returns what the networks learn of training's targets, and a weight for each row.

        An error in a remainder is multiplied by the row's level or scale. The weight is that factor
        and not its square, which would leave the small series of a panel unlearned.
        """
        remainders, weights = [], []
        for own, (parts, scales, *_) in zip((values / self._sizes).T, self._targets, strict=True):
            factors = parts.level if parts.multiplies else scales[self._panel.series]
            remainder = (own if parts.multiplies else own - parts.level) / factors
            # The zeros before a launch are all in the level, and must teach the networks nothing.
            is_idle = parts.level < parts.floors[self._panel.series]
            remainders.append(np.where(is_idle, parts.rest, remainder))
            weights.append(np.sqrt(factors / factors.mean()))
        return np.column_stack(remainders), np.mean(weights, axis=0)

    @property
    def noise(self) -> float:
        """The variance of a typical series' noise over its squared mean, in the clearest target."""
        return min(float(np.median(x.parts.noises)) for x in self._targets)

    @property
    def sizes(self) -> Array:
        """The (series, targets) factors by which the latest remainders are multiplied."""
        return np.column_stack(
            [
                np.maximum(x.smooth[:, -1], x.parts.floors) if x.parts.multiplies else x.scales
                for x in self._targets
            ]
        )

    def _break_knots(self, steps: int) -> Array:
        """Returns the positions just before and after the breaks that the most series have."""
        each = np.hstack([x.parts.breaks for x in self._targets])
        breaks, counts = np.unique(each[each > 0], return_counts=True)
        kept = breaks[np.argsort(-counts, kind="stable")[: _MOST_BREAK_CELLS // 2 // len(each)]]
        gap = self._panel.gap
        return np.add.outer(kept - steps + gap / 2, [-gap / 4, gap / 4]).ravel()

    def trend(
        self, keys: SeriesKeys, numbers: Array, spreads: Array, is_later: Array | None = None
    ) -> Trend:
        """Returns the trend, or the one that was known before the rows that are `is_later`."""
        panel = self._panel
        steps = int(panel.steps.max()) + 1
        known = steps if is_later is None else max(int(panel.steps[is_later].min()), 1)
        pieces = np.linspace(panel.knots[:-1], panel.knots[1:], _PIECES + 1)
        knots = np.union1d(pieces, self._break_knots(steps))
        past = np.append(knots[knots < known - steps], known - steps)
        # A category that was too rare to keep has the index of unknown ones, which is the last.
        indices = numbers[:, None] // key_strides(keys.key_counts) % keys.key_counts
        is_known = (indices < np.array(keys.key_counts) - 1).all(axis=1)
        is_known &= np.bincount(panel.series, panel.weights) > 0
        tables, has_begun = [], panel.step_sums(np.ones(len(panel.series)))[:, :known].any(axis=1)
        for target in self._targets:
            horizons, ahead, deviations = target.forecast(panel, known)
            parts, at = target.parts, steps - 1 - np.floor(panel.gap / 2 - past)
            levels = parts.with_breaks(parts.levels_at(past, panel.knots), at)
            if parts.multiplies:
                levels = np.maximum(levels, floors_at(parts.floors[:, None], parts.offsets(at)))
            # A series that had no rows yet is forecast as an unknown one is.
            ahead[~has_begun] = np.median(ahead[has_begun], axis=0)
            both = np.hstack([levels, ahead]), np.hstack([0 * levels, deviations])
            tables.append(_with_unknown(*both, is_known))
        scales = np.array(
            [np.append(x.scales[is_known], np.median(x.scales)) for x in self._targets]
        )
        knots = np.append(past, past[-1] + horizons + panel.step_centre)
        levels, deviations = np.stack(tables, axis=-1) * self._sizes
        return Trend(
            *keys,
            numbers[is_known],
            knots,
            levels,
            deviations,
            scales.T * self._sizes,
            np.vstack([spreads[is_known], np.median(spreads, axis=0)]),
            self._bounds,
            key_effects=_key_effects(
                indices[is_known].astype(int), keys.key_counts, levels[:, len(past)]
            ),
        )
