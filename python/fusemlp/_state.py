"""All that training changes."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field

import numpy as np

from ._core import Array
from ._layout import aligned_zeros

# The places in `State.counters`, which the engine advances.
STEPS, UPDATES, BLENDS = range(3)


@dataclass
class Plateau:
    """The memory of an OnPlateau schedule."""

    monitor: str = ""
    best: float | None = None  # lower is better
    waited: int = 0
    cuts: int = 0


@dataclass
class State:
    """Arrays are flat, and laid out like the parameters."""

    parameters: Array  # never replaced: the engine and the user's views point into it
    seed: int
    epochs: int = 0
    shuffles: int = 0
    counters: Array = field(default_factory=lambda: np.zeros(3, np.int64))
    slot_names: tuple[str, ...] = ()
    slots: Array | None = None  # the optimizer's, one after another
    # Under weight averaging the parameters are the average, and training goes on from this far off.
    lead: Array | None = None
    plateau: Plateau = field(default_factory=Plateau)

    def zeros(self, copies: int = 1) -> Array:
        return aligned_zeros(copies * self.parameters.size, self.parameters.dtype)

    def slots_for(self, names: tuple[str, ...]) -> Array:
        """The optimizer's state, which starts afresh if the last optimizer was of another kind."""
        if self.slots is None or names != self.slot_names:
            self.slots, self.slot_names = self.zeros(len(names)), names
            self.counters[UPDATES] = 0
        return self.slots


class Snapshot:
    """A copy of a state, to go back to."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._fields = {**vars(state), "plateau": copy.copy(state.plateau)}
        self._contents = [(x, x.copy()) for x in self._fields.values() if isinstance(x, np.ndarray)]

    def restore(self) -> None:
        vars(self._state).update(self._fields)
        for array, contents in self._contents:
            array[:] = contents
