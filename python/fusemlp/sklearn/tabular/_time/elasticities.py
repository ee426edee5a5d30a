"""Carries the effect of a price, or of a like column, beyond the values that a series has had.

Each product has prices of its own, so networks learn each one's response apart, and answer at
random for a price that only other products had. A constant elasticity holds for any price. It is
read from a hidden input with the price's logarithm.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from .... import _checks
from ..._types import Array
from .._reading.features import check_list
from .levels import LevelRegression, Panel, Terms

# A column is a candidate if at most this share of its logarithm's variance lies within the series,
# and at most this share of its values is zero.
_MOST_WITHIN, _MOST_ZEROS = 0.3, 0.2
MOST_PRICES = 8
# Logarithms are multiplied by this, so that the regression's ridge suits elasticities near 1.
_SCALE = 20.0
# An elasticity is kept if it is this many standard errors from zero.
_LEAST_SIGNIFICANCE = 5.0
# The effect goes on for this factor beyond the ratios of training, and is level from there.
REACH = np.log(2.0)
# The part of an effect that lies beyond training's ratios has this relative deviation.
_DOUBT = 0.3
# A price lies between these. Any other value, or none, is read as one of them.
LEAST_PRICE, MOST_PRICE = 1e-30, 1e30
# A value that is further than this factor from its series' usual one counts as missing.
FARTHEST = np.log(10.0)
# As a usual logarithm, or a term of one, this makes every value count as missing.
NO_USUAL = 1e4


def logarithms_of(values: Array | float) -> Array:
    """Returns the hidden input of a price, which is finite for any value."""
    return np.log(np.fmin(np.fmax(values, LEAST_PRICE), MOST_PRICE))


def has_price(logarithms: Array) -> Array:
    """Returns a mask of the hidden inputs that stand for a positive number."""
    return abs(logarithms) < np.log(MOST_PRICE) - FARTHEST


def _plausible(ratios: Array) -> Array:
    """Returns 0 for the logarithms of ratios that are so far out as to be missing or errors."""
    return np.where(abs(ratios) <= FARTHEST, ratios, 0)


def _usual(logarithms: Array, series: Array, is_counted: Array) -> Array:
    """Returns (series, columns) medians of the (rows, columns) `logarithms` that are counted."""
    medians = pd.DataFrame(logarithms).where(is_counted).groupby(series).median()
    return medians.fillna(NO_USUAL).to_numpy(np.float64)


def is_price(values: Array, series: Array) -> bool:
    """Returns whether the numbers are positive and vary, but mostly between the series."""
    logarithms = logarithms_of(values)[:, None]
    is_given = has_price(logarithms)
    if not is_given.any() or np.mean(values <= 0) > _MOST_ZEROS:
        return False
    usual = _usual(logarithms, series, is_given)[series][is_given]
    within = _plausible(logarithms[is_given] - usual).var()
    return bool(1e-8 < within < _MOST_WITHIN * (usual.var() + within))


@dataclass
class Elasticities:
    """Multiplies the targets by powers of some columns' ratios to their series' usual values."""

    places: list[int]  # of the columns' hidden inputs
    usual: Array  # (series, columns): the median logarithms
    ranges: Array  # (2, columns): the least and the greatest logarithm of a ratio in training
    powers: Array  # (columns, targets)
    # (indices of all keys, columns): the terms of the usual logarithms of an unknown series
    key_terms: Array | None = None

    def __post_init__(self) -> None:
        check_list("places", self.places, int)
        _checks.whole("An elasticity's input", min(self.places, default=-1), least=0)
        by_column = [x for x in (self.usual, self.ranges, self.key_terms) if x is not None]
        arrays, count = [*by_column, self.powers], len(self.places)
        if not (
            all(x.dtype == np.float64 and x.ndim == 2 and np.isfinite(x).all() for x in arrays)
            and all(x.shape[1] == count for x in by_column)
            and (len(self.ranges), len(self.powers)) == (2, count)
        ):
            raise ValueError("a trend's elasticities do not fit together")

    def ratios(self, inputs: Array, usual: Array) -> Array:
        """Returns the logarithms of the ratios to the rows' `usual` values."""
        return _plausible(inputs[:, self.places] - usual)

    def exponents(self, ratios: Array) -> Array:
        """Returns the (rows, targets) logarithms of the factors."""
        low, high = self.ranges
        return ratios.clip(low - REACH, high + REACH) @ self.powers

    def doubts(self, ratios: Array) -> Array:
        """Returns the (rows, targets) relative deviations that unfamiliar ratios add."""
        return _DOUBT * abs(ratios - ratios.clip(*self.ranges)) @ abs(self.powers)


def fit_elasticities(
    inputs: Array, places: list[int], panel: Panel, terms: Terms, values: Array
) -> Elasticities | None:
    """Returns the elasticities of those hidden inputs at `places` whose effect is clear.

    `terms` are of the other columns. `values` are the targets, of which none is above 1 in size.
    """
    logarithms = inputs[:, places].astype(np.float64)
    usual = _usual(logarithms, panel.series, has_price(logarithms) & (panel.weights > 0)[:, None])
    ratios = _plausible(logarithms - usual[panel.series])
    terms = terms._replace(of_columns=np.hstack([terms.of_columns, _SCALE * ratios]))
    regression, levels = LevelRegression(panel, terms), LevelRegression(panel)
    # A slow change in a column cannot be told from one in the level.
    ones = np.ones(len(usual))
    quick = np.column_stack([x - levels.adding(x, ones).level for x in ratios.T])
    powers = np.zeros((len(places), values.shape[1]))
    for target, own in enumerate(values.T):
        if own.min() >= 0 < own.max():
            parts = regression.multiplying(own)
            found = _SCALE * parts.effects[-len(places) :]
            errors = (own - parts.fitted) / np.maximum(panel.means(own), 1e-300)[panel.series]
            deviations = np.sqrt((panel.weights * errors) ** 2 @ quick**2)
            evidence = abs(found) * (panel.weights @ quick**2)
            powers[:, target] = found * (evidence > _LEAST_SIGNIFICANCE * deviations)
    if not (kept := powers.any(axis=1)).any():
        return None
    ranges = np.quantile(ratios[:, kept], [0.001, 0.999], axis=0)
    return Elasticities(np.compress(kept, places).tolist(), usual[:, kept], ranges, powers[kept])
