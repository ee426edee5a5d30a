"""When a fit without `epochs` slows down, and when it stops."""

from __future__ import annotations

import math

import numpy as np

from ..._data import Array
from ..._engine import Patience
from ...schedules import Schedule, StepPositions

_GAIN = 2e-3  # the share by which a loss must fall
_WARMUP_STEPS = 100
_CUT, _MOST_CUTS = 0.4, 4


class AutoSchedule(Schedule):
    """The learning rate and the stopping rule of one call of `fit` without `epochs`.

    The rate is cut whenever the loss stalls. It also falls in a line over the most epochs, so that
    a loss that never stalls, as that of a smooth function does not, still ends at a low rate.
    """

    @property
    def needs_total_steps(self) -> bool:
        return True

    def __init__(self, peak: float, patience: int, is_relative: bool) -> None:
        """A gain `is_relative` to the loss, unless that may be negative, as a log-density may."""
        self.peak, self.patience, self.is_relative = peak, patience, is_relative
        self._memory, self._cuts, self._first = Patience(), 0, math.nan

    def values(self, positions: StepPositions) -> Array:
        rise = np.minimum((positions.progress / positions.step_share + 1) / _WARMUP_STEPS, 1)
        return self.peak * _CUT**self._cuts * rise * (1 - positions.progress)

    def has_stalled(self, loss: float) -> bool:
        """Takes an epoch's loss. Returns whether training should stop."""
        if math.isnan(self._first):
            self._first = loss
        # A loss that heads for zero never stops improving in relative terms.
        gain = _GAIN * (max(loss, 1e-5 * self._first) if self.is_relative else 1)
        best, waited = self._memory = self._memory.after(loss, gain)
        if waited >= self.patience:
            self._memory, self._cuts = Patience(best, self.patience // 2), self._cuts + 1
        return self._cuts >= _MOST_CUTS

    def __repr__(self) -> str:
        return f"<{self.peak:.2g}, falling to 0, times {_CUT} at each stall>"
