"""The best weights so far."""

from __future__ import annotations

import math

from .._data import Array
from .._engine import Model, Reach


class BestWeights:
    """Keeps a copy of the parameters that gave the lowest value."""

    def __init__(self, model: Model, value: float = math.inf) -> None:
        self._model = model
        self.value = value
        self.reach = Reach(model.layout)  # which must hold from the first offer on
        self._kept: tuple[list[Array], Array | None] | None = None

    @property
    def has_weights(self) -> bool:
        return self._kept is not None

    def offer(self, value: float) -> bool:
        """Between epochs. Returns whether the present weights are the best."""
        if is_best := value < self.value:
            room = self.reach.take(self._model.parameters, self._kept and self._kept[0])
            self.value, self._kept = value, (room, self._model.state.lead)
        return is_best

    def restore(self, model: Model | None = None) -> bool:
        """To its own model, or to a copy of that. Returns whether there were any to go back to."""
        if self._kept is not None:
            model, (parameters, lead) = model or self._model, self._kept
            self.reach.put(model.parameters, parameters)
            model.state = model.state.without_epoch()._replace(iterate=None, lead=lead)
            model.note_change()
        return self._kept is not None
