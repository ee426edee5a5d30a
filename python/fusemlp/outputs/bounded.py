"""The output for real targets that lie between two bounds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _checks, distributions
from .._data import (
    Array,
    Cost,
    DenseMatrix,
    EncodedTargets,
    Support,
    as_table,
    check_support,
    squeeze,
)
from .._engine import Scaler
from .base import Independent, sigmoid

_RANGES = {"tanh": (-1.0, 1.0), "sigmoid": (0.0, 1.0)}
# A target may pass a bound by this share of the bounds' size, as a rounded prediction may.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Bounded(Independent):
    """Real targets between two bounds, by half the squared error of tanh(z) or sigmoid(z).

    `predict` gives that value, stretched to the bounds. A target beyond them is refused.

    Parameters
    ----------
    outputs : int
    activation : "tanh" or "sigmoid"
    low, high : float, optional
        The bounds. They default to the activation's own: -1 and 1, or 0 and 1.
    """

    activation: str = "tanh"
    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.activation, str) or self.activation not in _RANGES:
            raise ValueError(f"activation must be 'tanh' or 'sigmoid', not {self.activation!r}.")
        low, high = _RANGES[self.activation]
        low = _checks.number("low", low if self.low is None else self.low, least=-1e30)
        high = _checks.number(
            "high", high if self.high is None else self.high, above=low, most=1e30
        )
        _checks.set_fields(self, low=low, high=high)

    @property
    def stretch(self) -> tuple[float, float]:
        """The gain and the offset that take the activation's range to the bounds."""
        assert self.low is not None
        assert self.high is not None
        least, most = _RANGES[self.activation]
        gain = (self.high - self.low) / (most - least)
        return gain, self.low - gain * least

    @property
    def takes_plain_targets(self) -> bool:
        return self.stretch == (1, 0)

    @property
    def engine_cost(self) -> Cost:
        """The cost in the activation's own units, to which `encode_targets` converts."""
        support, factor = Support(*_RANGES[self.activation]), self.stretch[0] ** 2
        return Cost(f"bounded_{self.activation}", self.outputs, support=support, factor=factor)

    def encode_targets(self, name: str, y: Array, dtype: np.dtype[Any]) -> EncodedTargets:
        assert self.low is not None
        assert self.high is not None
        table, (gain, offset) = as_table(name, y, self.outputs, dtype), self.stretch
        slack = _ROUNDING * max(abs(self.low), abs(self.high))
        rule = f"this output's targets lie in [{self.low:g}, {self.high:g}]. Clip them, or widen it"
        check_support(name, table.array, Support(self.low - slack, self.high + slack, rule=rule))
        if not self.takes_plain_targets:
            table = DenseMatrix(name, np.subtract(table.array, offset, dtype=float) / gain, dtype)
        return EncodedTargets(table, self.engine_cost)

    def activated(self, z: Array) -> Array:
        """Returns tanh(z) or sigmoid(z)."""
        return np.tanh(z) if self.activation == "tanh" else sigmoid(z)

    def distribution_of(self, z: Array, scaler: Scaler) -> distributions.Distribution:
        raise TypeError("A Bounded output has no distribution. Use predict for its values.")

    def point_estimate(self, z: Array) -> Array:
        if self.takes_plain_targets:
            return squeeze(self.activated(z))
        gain, offset = self.stretch
        values = self.activated(z).astype(np.float64) * gain + offset
        return squeeze(np.clip(values, self.low, self.high))

    def point_slopes(self, z: Array, slopes: Array) -> Array:
        steepness = 2 if self.activation == "tanh" else 1  # tanh(z) is 2 sigmoid(2 z) - 1
        slope = sigmoid(steepness * z) * sigmoid(-steepness * z)
        return slopes * (slope * (steepness**2 * self.stretch[0]))
