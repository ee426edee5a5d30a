"""Fits the trend of a regressor that has a `time_column`."""

from __future__ import annotations

import numpy as np

from ..._types import Array
from .keys import SeriesKeys
from .levels import Panel, Terms, floors_at
from .target_level import TargetLevel
from .trend import Trend

# The knots at breaks, which only predictions of the past need, add at most so many levels.
_MOST_BREAK_CELLS = 2**19
# A level that multiplies is curved between two knots, and is saved as so many straight pieces.
_PIECES = 4


def sizes_of(values: Array) -> Array:
    """Returns divisors that leave each target at most 1 in size, so that no square overflows."""
    return np.maximum(abs(values).max(axis=0), 1e-300)


def _with_unknown(levels: Array, deviations: Array, is_known: Array) -> tuple[Array, Array]:
    """Keeps the series that are known, and adds a typical one, whose error spans them all."""
    typical = np.median(levels, axis=0, keepdims=True)
    spread = np.sqrt(((levels - typical) ** 2 + deviations**2).mean(axis=0, keepdims=True))
    return np.vstack([levels[is_known], typical]), np.vstack([deviations[is_known], spread])


class Detrending:
    """The levels of training's rows, from which a `Trend` can start at any time."""

    def __init__(self, panel: Panel, terms: Terms, values: Array, must_multiply: bool) -> None:
        self._panel, self._sizes = panel, sizes_of(values)
        self._targets = [
            TargetLevel.of(panel, terms, x, must_multiply) for x in (values / self._sizes).T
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
        is_known = (keys.indices(numbers) < np.array(keys.key_counts) - 1).all(axis=1)
        is_known &= np.bincount(panel.series, panel.weights) > 0
        tables, has_begun = [], panel.step_weights[:, :known].any(axis=1)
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
            key_effects=keys.level_effects(numbers[is_known], levels[:, len(past)]),
        )
