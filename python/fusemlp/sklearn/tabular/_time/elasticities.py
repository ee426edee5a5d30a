"""Carries the effect of a price, or of a like column, beyond the values that a series has had.

Each product has prices of its own, so networks learn each one's response apart, and answer at
random for a price that only other products had. A constant elasticity holds for any price.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from .... import _checks
from ..._types import Array
from .._encoder import Encoder
from .._reading.features import check_list
from .levels import LevelRegression, Panel, Terms

# A column is a candidate if at most this share of its logarithm's variance lies within the series.
_MOST_WITHIN = 0.3
_MOST_COLUMNS = 8
# Logarithms are multiplied by this, so that the regression's ridge suits elasticities near 1.
_SCALE = 20.0
# An elasticity is kept if it is this many standard errors from zero.
_LEAST_SIGNIFICANCE = 5.0
# The effect goes on for this factor beyond the ratios of training, and is level from there.
REACH = np.log(2.0)
# The part of an effect that lies beyond training's ratios has this relative deviation.
_DOUBT = 0.3
# Under this share of its spread, a value cannot be told from zero once it is scaled to float32.
LEAST_VALUE = 1e-4
# A value that is further than this factor from its series' usual one counts as missing.
FARTHEST = np.log(10.0)


def _logarithms(inputs: Array, places: list[int], curves: Array) -> Array:
    """Undoes the scaling of the features whose scaled inputs are at `places`.

    Returns (rows, features) logarithms, which are NaN where a value is missing or not positive.
    """
    scaled = inputs[:, places].astype(np.float64)
    values = curves[0] + curves[1] * scaled / np.sqrt(np.maximum(1 - scaled**2 / 9, 1e-12))
    return np.log(np.where((values > LEAST_VALUE * curves[1]) & (scaled != 0), values, np.nan))


def _plausible(ratios: Array) -> Array:
    """Returns 0 for the logarithms of ratios that are missing, or so far out as to be errors."""
    return np.where(abs(ratios) <= FARTHEST, ratios, 0)


def _places(encoder: Encoder, columns: Sequence[int]) -> list[int]:
    return [encoder.spans[x].scaled[0] for x in columns]


@dataclass
class Elasticities:
    """Multiplies the targets by powers of some columns' ratios to their series' usual values."""

    places: list[int]  # of the columns' scaled inputs
    curves: Array  # (2, columns): the centre and the spread of each column's `Feature`
    usual: Array  # (series, columns): the median logarithms
    ranges: Array  # (2, columns): the least and the greatest logarithm of a ratio in training
    powers: Array  # (columns, targets)

    def __post_init__(self) -> None:
        check_list("places", self.places, int)
        _checks.whole("An elasticity's input", min(self.places, default=-1), least=0)
        arrays, count = (self.curves, self.usual, self.ranges, self.powers), len(self.powers)
        if not (
            all(x.dtype == np.float64 and x.ndim == 2 and np.isfinite(x).all() for x in arrays)
            and self.curves.shape == self.ranges.shape == (2, count)
            and len(self.places) == count == self.usual.shape[1]
        ):
            raise ValueError("a trend's elasticities do not fit together")

    def _ratios(self, inputs: Array, series: Array) -> Array:
        """Returns the logarithms of the ratios. They are 0 for a series beyond those of `usual`."""
        usual = self.usual.take(series, axis=0, mode="clip")
        ratios = _plausible(_logarithms(inputs, self.places, self.curves) - usual)
        return ratios * (series < len(self.usual))[:, None]

    def exponents(self, inputs: Array, series: Array) -> Array:
        """Returns the (rows, targets) logarithms of the factors."""
        low, high = self.ranges
        return self._ratios(inputs, series).clip(low - REACH, high + REACH) @ self.powers

    def doubts(self, inputs: Array, series: Array) -> Array:
        """Returns the (rows, targets) relative deviations that unfamiliar ratios add."""
        ratios = self._ratios(inputs, series)
        excess = abs(ratios - ratios.clip(*self.ranges))
        return _DOUBT * excess @ abs(self.powers)

    def by_column(self, encoder: Encoder) -> dict[int, list[float]]:
        """Returns the elasticity of each target, by the index of the column."""
        columns = {x: index for index, span in encoder.spans.items() for x in span.scaled}
        return {columns[x]: own for x, own in zip(self.places, self.powers.tolist(), strict=True)}

    def moved(self, encoder: Encoder, columns: Sequence[int], is_kept: Array) -> Self:
        """Returns a copy for another encoder of the same columns, and for some of the series."""
        return replace(self, places=_places(encoder, columns), usual=self.usual[is_kept])


def _curves(encoder: Encoder, columns: Sequence[int]) -> Array:
    features = [encoder.columns[x].features[0] for x in columns]
    return np.array([[x.centre for x in features], [x.spread for x in features]])


def _ratios_to_usual(
    encoder: Encoder, inputs: Array, panel: Panel, column: int
) -> tuple[Array, ...]:
    """Returns each series' median of a column's logarithms, and what that leaves of each."""
    found = _logarithms(inputs, _places(encoder, [column]), _curves(encoder, [column]))[:, 0]
    medians = pd.Series(found).where(panel.weights > 0).groupby(panel.series).median()
    usual = medians.fillna(medians.mean()).fillna(0).to_numpy()
    return usual, _plausible(found - usual[panel.series])


def price_columns(encoder: Encoder, inputs: Array, panel: Panel) -> list[int]:
    """Returns the columns of positive numbers that vary, but mostly between the series."""

    def is_price(index: int) -> bool:
        column = encoder.columns[index]
        if column.kind != "number" or len(column.features) != 1 or index in encoder.directions:
            return False
        if not column.features[0].low > 0:
            return False
        usual, ratios = _ratios_to_usual(encoder, inputs, panel, index)
        between = usual[panel.series].var()
        return bool(1e-8 < ratios.var() < _MOST_WITHIN * (between + ratios.var()))

    return [x for x in encoder.used if x not in encoder.hidden_inputs and is_price(x)][
        :_MOST_COLUMNS
    ]


def fit_elasticities(
    encoder: Encoder,
    inputs: Array,
    panel: Panel,
    columns: Sequence[int],
    terms: Terms,
    values: Array,
) -> tuple[list[int], Elasticities | None]:
    """Returns those of the `columns` whose effect is clear, and their elasticities.

    `terms` are of the other columns. `values` are the targets, of which none is above 1 in size.
    """
    usual, ratios = map(
        np.column_stack,
        zip(*(_ratios_to_usual(encoder, inputs, panel, x) for x in columns), strict=True),
    )
    terms = terms._replace(of_columns=np.hstack([terms.of_columns, _SCALE * ratios]))
    regression, levels = LevelRegression(panel, terms), LevelRegression(panel)
    # A slow change in a column cannot be told from one in the level.
    ones = np.ones(len(usual))
    quick = np.column_stack([x - levels.adding(x, ones).level for x in ratios.T])
    powers = np.zeros((len(columns), values.shape[1]))
    for target, own in enumerate(values.T):
        if own.min() >= 0 < own.max():
            parts = regression.multiplying(own)
            found = _SCALE * parts.effects[-len(columns) :]
            errors = (own - parts.fitted) / np.maximum(panel.means(own), 1e-300)[panel.series]
            deviations = np.sqrt((panel.weights * errors) ** 2 @ quick**2)
            evidence = abs(found) * (panel.weights @ quick**2)
            powers[:, target] = found * (evidence > _LEAST_SIGNIFICANCE * deviations)
    if not (kept := powers.any(axis=1)).any():
        return [], None
    columns = np.compress(kept, columns).tolist()
    ranges = np.quantile(ratios[:, kept], [0.001, 0.999], axis=0)
    fields = _places(encoder, columns), _curves(encoder, columns), usual[:, kept], ranges
    return columns, Elasticities(*fields, powers[kept])
