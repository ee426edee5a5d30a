"""The candidates of a race, and their ranking."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .....network import MLP
from ...._types import Array
from ..crossfit import PredictionTrace
from ..recipes.recipe import Recipe
from ..tasks import Task, best_blend
from .scheduler import StartedJob

# The greedy blend takes two rounds for each candidate, within these limits.
_LEAST_ROUNDS, _MOST_ROUNDS = 12, 32


@dataclass(eq=False)
class Candidate:
    """A recipe in the race. All its lists but `refitted` have an item for each split so far.

    Each of its networks has a slot: the number of its split, or from `FOLDS` up for the refits.
    """

    recipe: Recipe
    number: int  # in the order of entry
    seed: int  # A network's seed is this plus its slot.
    nets: list[MLP] = field(default_factory=list)
    predictions: list[Array] = field(default_factory=list)  # reduced, for the fold's scored rows
    epoch_fractions: list[float] = field(default_factory=list)  # best epoch / all epochs
    traces: list[PredictionTrace] = field(default_factory=list)  # held-out predictions by epoch
    refitted: list[MLP] = field(default_factory=list)  # networks that trained on all rows
    started: dict[int, StartedJob] = field(default_factory=dict)  # the jobs so far, by slot
    share: float = 0.0  # its weight in the best blend
    was_shrunk: bool = False  # whether one of its networks was shrunk towards a constant

    def refit_length(self, task: Task) -> float:
        """Returns the share of the epochs that a refit runs, from the best shares on the splits."""
        return min(task.refit_factor * float(np.mean(self.epoch_fractions)), 1.0)

    def has_started(self, slot: int) -> bool:
        """Returns whether the slot has a job that will give, or has given, its whole result."""
        return slot in self.started and not self.started[slot].status.is_cancelled

    def discard_from(self, slot: int) -> None:
        """Cancels and forgets what was trained speculatively for that slot and the later ones."""
        for later in [x for x in self.started if x >= slot]:
            self.started.pop(later).status.is_cancelled = True
        for by_split in (self.nets, self.predictions, self.epoch_fractions, self.traces):
            del by_split[slot:]


class Ranking(NamedTuple):
    order: list[int]  # the indices of the candidates, the best first
    shares: list[float]  # each candidate's weight in the best blend
    cost: float  # the cost of that blend


def ranked(task: Task, reduced: Sequence[Array], rows: Array) -> Ranking:
    """Ranks predictions of those rows by their shares of the best blend, and then by their cost."""
    rounds = min(max(_LEAST_ROUNDS, 2 * len(reduced)), _MOST_ROUNDS)
    shares, cost = best_blend(task, reduced, rows, rounds)
    alone = np.array([task.cost(x, rows) for x in reduced])
    return Ranking(np.lexsort((alone, -shares)).tolist(), shares.tolist(), cost)
