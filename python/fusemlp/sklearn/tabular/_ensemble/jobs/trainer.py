"""Starts the jobs of a race's candidates, and scores their networks on the held-out folds."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .....network import MLP
from ...._types import Array
from ..._encoder import Encoder
from ..crossfit import CrossFit
from ..folds import FOLDS, Folds
from ..recipes.bayesian import BayesianRecipe, train_bayesian
from ..recipes.recipe import Recipe
from ..shrinkage import shrink
from ..tasks import Task, network_predictions, row_blocks
from .candidates import Candidate
from .members import Budget, TrainingJob
from .scheduler import Scheduler

# A fold is scored on at most this many rows, and this many target values.
_SCORED_ROWS, _SCORED_CELLS = 10_000, 2**18


@dataclass
class CandidateTrainer:
    """The data of one race, and the steps that train a candidate on it."""

    encoder: Encoder
    inputs: Array
    task: Task
    folds: Folds
    scheduler: Scheduler
    budget: Budget
    rng: np.random.RandomState
    overrides: Mapping[str, Any]  # the fields that the user has set for every recipe
    cross_fit: CrossFit | None = None
    cross_fit_inputs: Array | None = None  # what the cross-fit predicts from, if not `inputs`

    def __post_init__(self) -> None:
        self._numbers = itertools.count()
        # This counts the rows that may be trained on, which excludes those of X_val.
        self.n_training_rows = len(self.inputs)
        self.can_refit = self.folds.is_in_time or bool((self.folds.of_row >= 0).all())
        if not self.can_refit:
            self.n_training_rows = int(np.count_nonzero(self.folds.of_row < 0))
        most = min(max(_SCORED_CELLS // self.task.targets[0].size, 100), _SCORED_ROWS)
        held = (np.flatnonzero(self.folds.is_held(fold)) for fold in range(self.folds.number))
        self.scored_rows = [
            x if len(x) <= most else np.sort(self.rng.choice(x, most, replace=False)) for x in held
        ]

    def _enter(self, recipe: Recipe) -> Candidate:
        recipe = dataclasses.replace(recipe, **self.overrides)
        return Candidate(recipe, next(self._numbers), int(self.rng.randint(2**31 - 2 * FOLDS)))

    def job(self, candidate: Candidate, slot: int) -> TrainingJob:
        """Returns the job of training the candidate's network for that slot."""
        recipe, task, rows = candidate.recipe, self.task, self.n_training_rows
        if slot < FOLDS:
            is_held, length = self.folds.is_held(slot), 1.0
        else:
            is_held = np.zeros(rows, bool)
            length = max(candidate.refit_length(task), self.folds.least_length)
        output, targets = task.output_and_targets(recipe.uses_log_link)
        build = functools.partial(recipe.network, self.encoder, output, candidate.seed + slot)
        data, work = (self.inputs, targets, task.weights, is_held), recipe.work(self.encoder, rows)
        job = TrainingJob(build, recipe.settings(rows), *data, work * (length or 1), length)
        job = job._replace(bounds=functools.partial(recipe.bounds, self.encoder))
        if isinstance(recipe, BayesianRecipe):
            train = functools.partial(train_bayesian, self.encoder, candidate.seed + slot)
            job = job._replace(train=train)
        if self.cross_fit is None or not is_held.any():
            return job
        inputs = (self.inputs if self.cross_fit_inputs is None else self.cross_fit_inputs)[is_held]
        predict = functools.partial(network_predictions, inputs=inputs, log_link=self.task.log_link)
        return job._replace(predict_held_out=predict)

    def _predict_fold(self, net: MLP, fold: int) -> Array:
        """Returns the network's reduced predictions for the scored rows of a fold."""
        task, rows = self.task, self.scored_rows[fold]
        reduced = [
            task.reduce(network_predictions(net, self.inputs[rows[x]], task.log_link), rows[x])
            for x in row_blocks(len(rows), task.width, least=1)
        ]
        return np.concatenate(reduced, dtype=np.float64)

    def _start(
        self, slots: Sequence[tuple[Candidate, int]], later_networks: int = 0, at_once: int = 0
    ) -> None:
        """Starts the slots that speculation has not, and reserves time for later networks."""
        missing = [(x, slot) for x, slot in slots if not x.has_started(slot)]
        for candidate, slot in set(slots).difference(missing):
            candidate.started[slot].status.is_needed = True
        jobs = [self.job(x, slot) for x, slot in missing]
        later_work = later_networks * sum(job.work for job in jobs) / max(len(jobs), 1)
        started = self.scheduler.start(jobs, self.budget, later_work, at_once)
        for (candidate, slot), job in zip(missing, started, strict=True):
            candidate.started[slot] = job

    def _collect(self, candidate: Candidate, splits: int) -> None:
        """Waits for the candidate's networks of that many splits, and scores the new ones."""
        for split in range(splits):
            net, length, was_cut, trace = self.scheduler.result(candidate.started[split])
            if split < len(candidate.nets):
                continue
            fold = split % self.folds.number
            predict = functools.partial(self._predict_fold, net, fold)
            if was_cut:
                candidate.was_shrunk |= shrink(net, self.task, self.scored_rows[fold], predict)
            candidate.predictions.append(predict())
            candidate.nets.append(net)
            candidate.epoch_fractions.append(length)
            candidate.traces.append(trace)

    def collect_finished(self, candidate: Candidate) -> None:
        """Scores the splits that a candidate has finished, up to the first that it has not."""
        for split in range(len(candidate.nets), FOLDS):
            if not candidate.has_started(split):
                break
            future = candidate.started[split].future
            # The error of a speculative job is raised only if the job turns out to be needed.
            if not future.done() or future.exception() is not None:
                break
            self._collect(candidate, split + 1)

    def out_of_fold(self, among: Sequence[Candidate], splits: int) -> tuple[list[Array], Array]:
        """Returns each candidate's reduced predictions on the first splits, and their rows.

        Splits that hold out the same fold, as all do with X_val, are averaged.
        """
        n_folds = self.folds.number
        folds = range(min(splits, n_folds))
        reduced = [
            np.concatenate([np.mean(x.predictions[fold:splits:n_folds], axis=0) for fold in folds])
            for x in among
        ]
        return reduced, np.concatenate([self.scored_rows[fold] for fold in folds])
