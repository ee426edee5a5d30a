"""The best weights so far."""

from __future__ import annotations

import math

import numpy as np

from .._data import Array
from .._engine import Model


class BestWeights:
    """Keeps a copy of the parameters that gave the lowest value."""

    def __init__(self, model: Model, value: float = math.inf) -> None:
        self._model = model
        self.value = value
        self._kept: tuple[Array, Array | None] | None = None

    @property
    def has_weights(self) -> bool:
        return self._kept is not None

    def offer(self, value: float) -> bool:
        """Between epochs. Returns whether the present weights are the best."""
        if is_best := value < self.value:
            parameters = self._model.parameters
            room = np.empty_like(parameters) if self._kept is None else self._kept[0]
            room[:] = parameters
            self.value, self._kept = value, (room, self._model.state.lead)
        return is_best

    def restore(self, model: Model | None = None) -> bool:
        """To its own model, or to a copy of that. Returns whether there were any to go back to."""
        if self._kept is not None:
            model, (parameters, lead) = model or self._model, self._kept
            model.parameters[:] = parameters
            model.state = model.state.without_epoch()._replace(iterate=None, lead=lead)
            model.note_change()
        return self._kept is not None
