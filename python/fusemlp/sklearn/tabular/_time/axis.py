"""The inputs that `time_column` gives in place of the time itself."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .... import _checks
from ..._types import Array

# Positions are cut off here, which is beyond every trend's last knot.
FURTHEST_POSITION = 1e9


@dataclass
class TimeAxis:
    """Measures times in steps from the latest of training.

    It gives two inputs. The first rises from -1 to 1 over the `span` that ends with training, and
    is constant outside, so that networks can let effects change but not extrapolate them. The
    second is the position, which is hidden from the networks.
    """

    last: float
    step: float
    span: float  # in steps

    def __post_init__(self) -> None:
        self.last = _checks.number("last", self.last)
        self.step = _checks.number("step", self.step, above=0)
        self.span = _checks.number("span", self.span, above=0)

    def positions(self, times: Array) -> Array:
        return (times - self.last) / self.step

    def inputs(self, times: Array) -> Array:
        positions = self.positions(times).clip(-FURTHEST_POSITION, FURTHEST_POSITION)
        return np.column_stack([(1 + 2 * positions / self.span).clip(-1, 1), positions])

    def inputs_of_one(self, time: float) -> list[float]:
        position = min(max((time - self.last) / self.step, -FURTHEST_POSITION), FURTHEST_POSITION)
        return [min(max(1 + 2 * position / self.span, -1), 1), position]
