"""Keeps the best weights that a fit has reached."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

from .._data import Array
from .._engine import Model, Region


class _WeightsCopy(NamedTuple):
    parameters: list[Array]
    lead: Array | None
    epoch: int | None  # It is None for the weights that the fit began with.


class BestWeights:
    """Keeps a copy of the parameters that gave the lowest value."""

    def __init__(self, model: Model, value: float = math.inf, region: Region | None = None) -> None:
        self._model = model
        self.value = value
        self.region = region or Region(model.layout)  # Training can change only this region.
        self._kept: _WeightsCopy | None = None
        self._fallback: _WeightsCopy | None = None

    @property
    def epoch(self) -> int | None:
        """The epoch of the best weights."""
        return self._kept.epoch if self._kept else None

    def keep_as_fallback(self) -> None:
        """Copies the current weights, for `verify` to compare the best with."""
        self._fallback = self._copy(None, None)

    def offer(self, value: float, epoch: int | None = None, is_exact: bool = True) -> None:
        """Copies the current weights if their value is the lowest so far. Call it between epochs.

        A training loss is not exact, since it was measured before the last steps. Then the weights
        that were the best until now become the fallback.
        """
        if value < self.value:
            if self._kept and not is_exact:
                self._kept, self._fallback = self._fallback, self._kept
            self.value, self._kept = value, self._copy(self._kept, epoch)

    def verify(self, loss: Callable[[], float]) -> None:
        """Makes the fallback the best if its loss() is lower. The model is left with either."""
        if self._kept and self._fallback:
            losses = []
            for kept in (self._fallback, self._kept):
                self._put(kept, self._model)
                losses.append(loss())
            if not losses[1] <= min(losses[0], sys.float_info.max):
                self._kept, self._fallback = self._fallback, None

    def restore(self, model: Model | None = None) -> bool:
        """Writes the best weights into the model, or into a copy. Returns whether there are any."""
        if self._kept is not None:
            self._put(self._kept, model or self._model)
        return self._kept is not None

    def _copy(self, buffer: _WeightsCopy | None, epoch: int | None) -> _WeightsCopy:
        parameters = self.region.take(self._model.parameters, buffer.parameters if buffer else None)
        return _WeightsCopy(parameters, self._model.state.lead, epoch)

    def _put(self, kept: _WeightsCopy, model: Model) -> None:
        self.region.put(model.parameters, kept.parameters)
        model.state = model.state.without_epoch()._replace(iterate=None, lead=kept.lead)
        model.note_change()
