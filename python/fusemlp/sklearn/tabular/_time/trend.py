"""The saved trend of a forecast: a level for each series, at every time.

Networks learn what is left of the target once the level is removed. A trend reads the time and the
series from hidden inputs, so whatever varies a row's inputs by column varies its level too.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from .... import _checks
from ..._types import Array
from .._reading.features import check_list
from .keys import key_starts, key_strides
from .prices.elasticities import FAR, NO_USUAL, REACH, Elasticities, has_price


class _Rows(NamedTuple):
    """What a trend gives for some rows. The last three have a column for each target."""

    series: Array
    ratios: Array | None  # as `Elasticities.ratios` returns them
    multipliers: Array | float  # from the elasticities and the keys' effects
    offsets: Array
    factors: Array


@dataclass
class Trend:
    """Each target is level + scale * remainder, or level * remainder where its scales are zero.

    That is multiplied by the effects of prices, and for an unknown series by those of its keys.
    The arrays have a row for each series, and a last row for any series that training lacked.
    """

    time_input: int  # the input with the position in time
    key_inputs: list[int]  # those with the index of each key's category
    key_counts: list[int]  # the number of indices that each of those can have
    numbers: Array  # each series' indices as one number, in ascending order
    knots: Array  # the positions between which levels are linear; they are constant beyond
    levels: Array  # (series, knots, targets)
    deviations: Array  # the standard deviation of each level's error, in the same shape
    scales: Array  # (series, targets)
    spreads: Array  # (series, targets): the relative size of each series' errors in the remainder
    bounds: Array  # (2, targets): zero on one side, if training's targets had one sign
    elasticities: Elasticities | None = None
    # (indices of all keys, targets): what each adds to the logarithm of an unknown series' level
    key_effects: Array | None = None
    # The next two are for quantiles: their levels as standard normal values, and the (series,
    # targets) standard deviations of the remainders' errors.
    normal_values: Array | None = None
    errors: Array | None = None

    def __post_init__(self) -> None:
        check_list("key_counts", self.key_counts, int)
        for x in (self.time_input, *self.key_inputs):
            _checks.whole("A trend's input", x, least=0)
        series, targets = self.scales.shape
        arrays = [self.numbers, self.knots, self.levels, self.deviations, self.scales, self.spreads]
        optional = self.key_effects, self.normal_values, self.errors
        arrays += [x for x in optional if x is not None]
        own, indices = self.elasticities, sum(self.key_counts)
        if not (
            len(self.key_inputs) == len(self.key_counts)
            and self.numbers.shape == (series - 1,) != (0,)
            and self.knots.ndim == 1 < len(self.knots)
            and self.levels.shape == self.deviations.shape == (series, len(self.knots), targets)
            and self.spreads.shape == self.scales.shape
            and (own is None or own.powers.shape[::2] == (series, targets))
            and (own is None or own.key_terms is None or len(own.key_terms) == indices)
            and (self.key_effects is None or self.key_effects.shape == (indices, targets))
            and (self.errors is None) == (self.normal_values is None)
            and (self.errors is None or self.errors.shape == self.scales.shape)
            and self.bounds.shape == (2, targets)
            and all(x.dtype == np.float64 and np.isfinite(x).all() for x in arrays)
            and (np.diff(self.knots) > 0).all()
            and (self.bounds[0] <= self.bounds[1]).all()
        ):
            raise ValueError("a trend's arrays do not fit together")

    def fits(self, inputs: int, targets: int, quantiles: int) -> bool:
        """Returns whether the trend suits a model with so many inputs, targets and quantiles."""
        places = [] if self.elasticities is None else self.elasticities.places
        return (
            max([self.time_input, *self.key_inputs, *places]) < inputs
            and self.scales.shape[1] == targets
            and (self.normal_values is None or self.normal_values.shape == (quantiles,))
        )

    @property
    def magnitude(self) -> Array:
        """A number near each target's size."""
        return np.maximum(abs(self.levels).max(axis=(0, 1)), self.scales.max(axis=0))

    @cached_property
    def strides(self) -> Array:
        return key_strides(self.key_counts)

    @cached_property
    def _places(self) -> Array:
        return np.arange(len(self.knots), dtype=float)

    @cached_property
    def widenings(self) -> Array:
        """What the level's error adds to a target's standard deviation, at each of `levels`."""
        assert self.errors is not None
        scales = self.scales[:, None]
        errors = self.errors[:, None] * np.where(scales, scales, self.levels)
        return np.hypot(errors, self.deviations) - errors

    def _series_of(self, inputs: Array) -> Array:
        if not self.key_inputs:
            return np.zeros(len(inputs), int)
        numbers = inputs[:, self.key_inputs] @ self.strides
        series = self.numbers[:-1].searchsorted(numbers)
        return np.where(self.numbers[series] == numbers, series, len(self.numbers))

    def _interpolated(self, table: Array, inputs: Array, series: Array) -> Array:
        place = np.interp(inputs[:, self.time_input], self.knots, self._places)
        below = np.minimum(place.astype(int), len(self.knots) - 2)
        low = table[series, below]
        return low + (place - below)[:, None] * (table[series, below + 1] - low)

    def _key_sums(self, table: Array, inputs: Array) -> Array:
        """Adds up the rows of `table` that belong to each row's keys."""
        indices = inputs[:, self.key_inputs].astype(int) + key_starts(self.key_counts)
        return table[indices].sum(axis=1)

    def _ratios(self, own: Elasticities, inputs: Array, series: Array) -> Array:
        usual = own.usual[series]
        if own.key_terms is not None and (is_unknown := series == len(self.numbers)).any():
            usual[is_unknown] = self._key_sums(own.key_terms, inputs[is_unknown])
        return own.ratios(inputs, usual)

    def _at(self, inputs: Array) -> _Rows:
        series, ratios = self._series_of(inputs), None
        exponents: Array | float = 0.0
        if self.elasticities is not None:
            ratios = self._ratios(self.elasticities, inputs, series)
            exponents = self.elasticities.exponents(ratios, series)
        if self.key_effects is not None and (is_unknown := series == len(self.numbers)).any():
            exponents = exponents + self._key_sums(self.key_effects, inputs) * is_unknown[:, None]
        levels, scales = self._interpolated(self.levels, inputs, series), self.scales[series]
        multipliers = np.exp(exponents)
        offsets, factors = np.where(scales, levels, 0), np.where(scales, scales, levels)
        return _Rows(series, ratios, multipliers, multipliers * offsets, multipliers * factors)

    def offsets_and_factors(self, inputs: Array) -> tuple[Array, Array]:
        """Returns two (rows, targets) arrays. A target is its offset + factor * remainder."""
        rows = self._at(inputs)
        return rows.offsets, rows.factors

    def misread_prices(self, inputs: Array) -> list[int]:
        """Returns the hidden inputs in which most rows' prices lie far beyond training's."""
        if (own := self.elasticities) is None:
            return []
        logarithms, usual = inputs[:, own.places], own.usual[self._series_of(inputs)]
        is_given = has_price(logarithms) & (usual < NO_USUAL)
        is_far = is_given & (
            abs(logarithms - usual) > np.maximum(abs(own.ranges).max(axis=0) + REACH, FAR)
        )
        return np.compress(2 * is_far.sum(axis=0) > is_given.sum(axis=0), own.places).tolist()

    def spreads_of(self, inputs: Array) -> Array:
        """Returns the (rows, targets) factors by which the rows' series scale their errors."""
        return self.spreads[self._series_of(inputs)]

    def restored(self, remainders: Array, inputs: Array) -> Array:
        """Returns the targets for (rows, targets) or (rows, levels, targets) remainders."""
        series, _, multipliers, offsets, factors = self._at(inputs)
        if remainders.ndim == 3:
            offsets, factors = offsets[:, None], factors[:, None]
        found = offsets + factors * remainders
        if self.normal_values is not None:
            widenings = multipliers * self._interpolated(self.widenings, inputs, series)
            found += (widenings[:, None] * self.normal_values[:, None]).reshape(found.shape)
        return np.minimum(np.maximum(found, self.bounds[0]), self.bounds[1])

    def restored_ends(self, ends: Array, middle: Array, inputs: Array, coverage: float) -> Array:
        """Returns intervals of the targets, from (2, rows, targets) intervals of the remainders.

        The error of the level is taken to be normal, and independent of the remainder's.
        """
        series, ratios, multipliers, offsets, factors = self._at(inputs)
        of_level = self._interpolated(self.deviations, inputs, series)
        of_level *= multipliers * np.where(self.scales[series], 1, abs(middle))
        if self.elasticities is not None and ratios is not None:
            doubts = self.elasticities.doubts(ratios, series)
            of_level = np.hypot(of_level, doubts * (offsets + factors * middle))
        of_level *= ndtri(0.5 + coverage / 2)
        sides = np.hypot(factors * (ends - middle), of_level) * [[[-1]], [[1]]]
        return np.clip(np.clip(offsets + factors * middle, *self.bounds) + sides, *self.bounds)
