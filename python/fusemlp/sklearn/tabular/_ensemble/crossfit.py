"""Cross-fits the held-out predictions, which removes their selection bias.

The race picks epochs and recipes by their cost on held-out rows, which then look better than new
rows will. That matters when there are few. So each fold is divided into parts, and each part is
predicted with the epochs and the blend that would have been picked without it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..._types import Array
from .folds import Folds
from .shrinkage import constant_share
from .tasks import Task, best_blend

PARTS = 4
# With more rows than this in a fold, the bias is too small to be worth the time.
_MOST_ROWS = 400
# A trace keeps the predictions of at most this many epochs, with at most this many cells in each.
_MOST_EPOCHS, _MOST_CELLS = 64, 2**14
# A search may try hundreds of recipes. A blend is picked from the best few, in a few steps.
_MOST_BLENDED, _BLEND_STEPS = 8, 6


@dataclass
class PredictionTrace:
    """A network's predictions on its held-out rows, at evenly spaced epochs."""

    lengths: list[float] = field(default_factory=list)  # the share of the epochs at each entry
    predictions: list[Array] = field(default_factory=list)
    step: int = 1  # the epochs between two entries

    def add(self, length: float, predictions: Array) -> None:
        """Adds an entry. When the trace is full, every other entry is dropped."""
        self.lengths.append(length)
        self.predictions.append(predictions)
        if len(self.lengths) == _MOST_EPOCHS:
            self.lengths, self.predictions = self.lengths[1::2], self.predictions[1::2]
            self.step *= 2


def needs_cross_fit(task: Task, folds: Folds) -> bool:
    rows = len(folds.held_rows) / folds.number
    return rows <= _MOST_ROWS and rows * task.width <= _MOST_CELLS


class CrossFit:
    """Collects the candidates' traces during a race, and makes unbiased predictions from them."""

    def __init__(self, task: Task, folds: Folds, groups: Array | None, columns: int) -> None:
        self._task, self._columns = task, columns
        self.rows = [np.flatnonzero(folds.is_held(fold)) for fold in range(folds.number)]
        self.part_of = np.full(len(folds.of_row), -1)
        rng = np.random.RandomState(0)
        for rows in self.rows:
            own = None if groups is None else groups[rows]
            self.part_of[rows] = Folds.stratified(task.strata[rows], own, rng, PARTS).of_row
        # This maps each candidate's number to its predictions on each fold that it has run.
        self._predictions: dict[int, list[Array]] = {}

    def _best_lengths(self, trace: PredictionTrace, fold: int) -> Array:
        """Returns the best training length without each part, and last the best with all parts.

        A length is a share of the epochs. It is NaN if no row is left to choose it.
        """
        task, rows = self._task, self.rows[fold]
        counted = self.part_of[rows, None] != np.arange(PARTS + 1)
        stacked = np.tile(rows, len(trace.lengths))
        costs = task.row_costs(task.reduce(np.concatenate(trace.predictions), stacked), stacked)
        totals = np.nan_to_num(costs, nan=1e30, posinf=1e30).reshape(-1, len(rows)) @ counted
        return np.where(counted.any(axis=0), np.take(trace.lengths, totals.argmin(axis=0)), np.nan)

    def record(self, candidate: int, traces: Sequence[PredictionTrace]) -> None:
        """Stores a candidate's cross-fitted predictions, given a trace for each split so far."""
        folds = np.arange(len(traces)) % len(self.rows)
        best = np.array(
            [self._best_lengths(x, int(folds[split])) for split, x in enumerate(traces)]
        )
        self._predictions[candidate] = []
        for fold, (rows, trace) in enumerate(zip(self.rows, traces, strict=False)):
            lengths = np.where((folds == fold)[:, None], best, best[:, -1:])
            wanted = np.ma.masked_invalid(lengths).mean(axis=0).filled(0.5)
            epochs = abs(np.array(trace.lengths)[:, None] - wanted).argmin(axis=0)
            chosen = np.array(trace.predictions)[epochs[self.part_of[rows]], np.arange(len(rows))]
            self._predictions[candidate].append(chosen.astype(np.float64))

    def _shares(self, reduced: list[Array], rows: Array) -> Array:
        """Returns the candidates' shares of the blend that is best on those rows."""
        if not len(rows):
            return np.full(len(reduced), 1 / len(reduced))
        best = np.argsort([self._task.cost(x, rows) for x in reduced])[:_MOST_BLENDED]
        shares = np.zeros(len(reduced))
        shares[best] = best_blend(self._task, [reduced[x] for x in best], rows, _BLEND_STEPS)[0]
        return shares

    @cached_property
    def blends(self) -> Array:
        """Each held-out row's prediction, as a blend of all candidates that ran its fold.

        Those candidates were chosen on earlier folds, so their choice owes nothing to the row.
        """
        task, found = self._task, np.zeros((len(self.part_of), self._task.width))
        for fold, own in enumerate(self.rows):
            candidates = [x for x in self._predictions.values() if len(x) > fold]
            shared = min(map(len, candidates))
            rows = np.concatenate(self.rows[:shared])
            reduced = [task.reduce(np.concatenate(x[:shared]), rows) for x in candidates]
            # If these candidates ran all folds, the other folds can choose the blend for this one.
            ran_all_folds = shared == len(self.rows) > 1
            parts = np.zeros(len(own), int) if ran_all_folds else self.part_of[own]
            for part in np.unique(parts):
                is_own = parts == part
                others = ~np.isin(rows, own[is_own])
                shares = self._shares([x[others] for x in reduced], rows[others])
                found[own[is_own]] = sum(
                    shares[x] * candidates[x][fold][is_own] for x in np.flatnonzero(shares)
                )
        return found[self.part_of >= 0]

    @cached_property
    def predictions(self) -> Array:
        """The `blends`, shrunk towards the constant by as much as the other parts call for."""
        if len(self.rows) == 1:
            return self.blends
        task, held = self._task, np.flatnonzero(self.part_of >= 0)
        reduced, found = task.reduce(self.blends, held), self.blends.copy()
        for part in range(PARTS):
            is_own = self.part_of[held] == part
            share = constant_share(task, reduced[~is_own], held[~is_own], self._columns)
            found[is_own] += share * (task.constant[0] - found[is_own])
        return found
