"""The output for real targets that lie between two bounds."""

from __future__ import annotations

import functools
from collections.abc import Sequence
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
from .._engine import TargetScaler
from .base import Independent, sigmoid

_RANGES = {"tanh": (-1.0, 1.0), "sigmoid": (0.0, 1.0)}
# A target may pass a bound by this share of the bounds' size, as a rounded prediction may.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)

# A first bias stays this far inside the activation's range, where there is still a slope.
_MARGIN = 1e-6


def _checked_bound(name: str, given: Any, outputs: int) -> float | tuple[float, ...]:
    """Returns one number if the outputs all have the same bound, and else one for each."""
    is_one = np.ndim(given) == 0
    if not is_one and np.shape(given) != (outputs,):
        raise ValueError(f"{name} must be a number, or {outputs} of them, not {given!r}.")
    values = [
        _checks.number(name, x, least=-1e30, most=1e30) for x in ([given] if is_one else given)
    ]
    return values[0] if len(set(values)) == 1 else tuple(values)


@dataclass(frozen=True)
class Bounded(Independent):
    """Real targets between two bounds, by half the squared error of tanh(z) or sigmoid(z).

    `predict` gives that value, stretched to the bounds. A target beyond them is refused.

    Parameters
    ----------
    outputs : int
    activation : "tanh" or "sigmoid"
    low, high : float or sequence of float, optional
        The bounds, for all the outputs or for each. Give both, or neither for the activation's
        own: -1 and 1, or 0 and 1.
    """

    activation: str = "tanh"
    low: float | Sequence[float] | None = None
    high: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.activation, str) or self.activation not in _RANGES:
            raise ValueError(f"activation must be 'tanh' or 'sigmoid', not {self.activation!r}.")
        if (self.low is None) != (self.high is None):
            raise ValueError(
                "Give both low and high, or neither. For targets with only a lower bound of 0, "
                "use Poisson or Tweedie."
            )
        given = _RANGES[self.activation] if self.low is None else (self.low, self.high)
        low = _checked_bound("low", given[0], self.outputs)
        high = _checked_bound("high", given[1], self.outputs)
        if not np.less(low, high).all():
            raise ValueError(f"high must be above low, but they are {high} and {low}.")
        _checks.set_fields(self, low=low, high=high)

    @property
    def _bounds(self) -> tuple[Array, Array]:
        return np.asarray(self.low), np.asarray(self.high)

    @functools.cached_property
    def stretch(self) -> tuple[Any, Any]:
        """The gain and the offset from the activation's range to the bounds: floats or arrays."""
        (low, high), (least, most) = self._bounds, _RANGES[self.activation]
        gain = (high - low) / (most - least)
        offset = low - gain * least
        return (gain, offset) if gain.ndim else (float(gain), float(offset))

    @property
    def takes_plain_targets(self) -> bool:
        return (self.low, self.high) == _RANGES[self.activation]

    @property
    def link(self) -> tuple[str, int]:
        return self.activation, self.outputs

    @property
    def has_sized_targets(self) -> bool:
        return True

    @functools.cached_property
    def engine_cost(self) -> Cost:
        """The cost in the activation's own units, to which `encode_targets` converts."""
        support, squares = Support(*_RANGES[self.activation]), np.square(self.stretch[0])
        factor, ones = float(squares.max()), (1.0,) * self.outputs
        table = (*ones, *(squares / factor).tolist(), *ones) if squares.ndim else ()
        return Cost(f"bounded_{self.activation}", self.outputs, (), support, table, factor)

    def encode_targets(self, name: str, y: Array, dtype: np.dtype[Any]) -> EncodedTargets:
        table, (gain, offset) = as_table(name, y, self.outputs, dtype), self.stretch
        low, high = self._bounds
        slack = _ROUNDING * np.maximum(abs(low), abs(high))
        ends = ", ".join(
            str(x) if isinstance(x, tuple) else f"{x:g}" for x in (self.low, self.high)
        )
        rule = f"this output's targets lie in [{ends}]. Clip them, or widen it"
        check_support(name, table.array, Support(low - slack, high + slack, rule=rule))
        if not self.takes_plain_targets:
            table = DenseMatrix(name, np.subtract(table.array, offset, dtype=float) / gain, dtype)
        return EncodedTargets(table, self.engine_cost)

    def inverse(self, values: Array) -> Array:
        """Returns the finite z whose activation is about those values."""
        least, most = _RANGES[self.activation]
        shares = np.clip((values - least) / (most - least), _MARGIN, 1 - _MARGIN)
        return np.log(shares / (1 - shares)) / (most - least)

    def activated(self, z: Array) -> Array:
        """Returns tanh(z) or sigmoid(z)."""
        return np.tanh(z) if self.activation == "tanh" else sigmoid(z)

    def distribution_of(self, z: Array, scaler: TargetScaler) -> distributions.Distribution:
        raise TypeError("A Bounded output has no distribution. Use predict for its values.")

    def point_estimate(self, z: Array) -> Array:
        if self.takes_plain_targets:
            return squeeze(self.activated(z))
        gain, offset = self.stretch
        values = self.activated(z).astype(np.float64) * gain + offset
        return squeeze(np.clip(values, *self._bounds))

    def slope(self, z: Array) -> Array:
        """Returns the activation's derivative."""
        steepness = 2 if self.activation == "tanh" else 1  # tanh(z) is 2 sigmoid(2 z) - 1
        return sigmoid(steepness * z) * sigmoid(-steepness * z) * steepness**2

    def point_slopes(self, z: Array, slopes: Array) -> Array:
        return slopes * (self.slope(z) * self.stretch[0])
