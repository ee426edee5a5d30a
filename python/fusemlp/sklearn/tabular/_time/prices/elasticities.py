"""Carries the effect of a price, or of a like column, beyond the values that a series has had.

Each product has prices of its own, so networks learn each one's response apart, and answer at
random for a price that only other products had. A constant elasticity holds for any price. It is
read from a hidden input with the price's logarithm.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..... import _checks
from ...._types import Array
from ..._reading.features import check_list

# The effect goes on for this factor beyond the ratios of training, and is level from there.
REACH = np.log(2.0)
# The part of an effect that lies beyond training's ratios has this relative deviation.
_DOUBT = 0.3
# A price lies between these, and any other value is read as one of them.
LEAST_PRICE, MOST_PRICE = 1e-30, 1e30
NO_LOGARITHM = -1000.0  # for a missing value
# A value that is further than this factor from its series' usual one is often an error.
FAR = np.log(10.0)
# As a usual logarithm, or a term of one, this makes every value count as missing.
NO_USUAL = 1e4


def logarithms_of(values: Array | float) -> Array:
    """Returns the hidden input of a price, which is finite for any value."""
    found = np.log(np.minimum(np.maximum(values, LEAST_PRICE), MOST_PRICE))
    return np.where(np.isnan(found), NO_LOGARITHM, found)


def has_price(logarithms: Array) -> Array:
    """Returns a mask of the hidden inputs that stand for a positive number."""
    return abs(logarithms) < np.log(MOST_PRICE) - FAR


@dataclass
class Elasticities:
    """Multiplies the targets by powers of some columns' ratios to their series' usual values.

    `usual` and `powers` have a row for each series, and a last row for any that training lacked.
    """

    places: list[int]  # of the columns' hidden inputs
    usual: Array  # (series, columns): the median logarithms
    farthest: Array  # (columns,): a ratio's logarithm counts as 0 if it is larger in size
    ranges: Array  # (2, columns): the least and the greatest logarithm of a ratio in training
    powers: Array  # (series, columns, targets)
    # (indices of all keys, columns): the terms of the usual logarithms of an unknown series
    key_terms: Array | None = None

    def __post_init__(self) -> None:
        check_list("places", self.places, int)
        _checks.whole("An elasticity's input", min(self.places, default=-1), least=0)
        by_column = [x for x in (self.usual, self.ranges, self.key_terms) if x is not None]
        arrays, count = [*by_column, self.farthest, self.powers], len(self.places)
        if not (
            all(x.dtype == np.float64 and np.isfinite(x).all() for x in arrays)
            and all(x.shape[1:] == (count,) for x in by_column)
            and self.powers.shape[:-1] == self.usual.shape
            and (len(self.ranges), *self.farthest.shape) == (2, count)
        ):
            raise ValueError("a trend's elasticities do not fit together")

    def ratios(self, inputs: Array, usual: Array) -> Array:
        """Returns the logarithms of the ratios to the rows' `usual` values."""
        ratios = inputs[:, self.places] - usual
        return np.where(abs(ratios) <= self.farthest, ratios, 0)

    def exponents(self, ratios: Array, series: Array) -> Array:
        """Returns the (rows, targets) logarithms of the factors."""
        low, high = self.ranges
        return np.einsum("rc,rct->rt", ratios.clip(low - REACH, high + REACH), self.powers[series])

    def doubts(self, ratios: Array, series: Array) -> Array:
        """Returns the (rows, targets) relative deviations that unfamiliar ratios add."""
        excess = np.minimum(abs(ratios - ratios.clip(*self.ranges)), FAR)
        return _DOUBT * np.einsum("rc,rct->rt", excess, abs(self.powers[series]))
