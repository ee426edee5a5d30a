"""The best weights so far."""

from __future__ import annotations

import math

from .._data import Array
from .._engine import Model


class BestWeights:
    """Keeps a copy of the parameters that gave the lowest value."""

    def __init__(self, model: Model, value: float = math.inf) -> None:
        self._model = model
        self.value = value
        self._kept: tuple[Array, Array | None] | None = None

    def offer(self, value: float) -> bool:
        """Between epochs. Returns whether the present weights are the best."""
        if is_best := value < self.value:
            self.value, self._kept = value, (self._model.parameters.copy(), self._model.state.lead)
        return is_best

    def restore(self) -> bool:
        """Returns whether there were any to go back to."""
        if self._kept is not None:
            model, (parameters, lead) = self._model, self._kept
            model.parameters[:] = parameters
            model.state = model.state.without_epoch()._replace(iterate=None, lead=lead)
            model.note_change()
        return self._kept is not None
