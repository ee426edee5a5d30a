"""Races recipes on held-out rows, and makes an ensemble of the finalists.

All candidates run the first split, in which each trains one network. The better half go on to the
All run the first split, in which each trains one network. The better half go on to the
The n_finalists then train again on all rows, for as long as served them best in the splits.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ....errors import DivergenceError
from ....network import MLP
from ..._types import Array
from .._encoder import Encoder
from .crossfit import CrossFit, PredictionTrace
from .folds import FOLDS, Folds
from .members import Budget, TrainingJob, train_networks
from .recipe import RECIPES, Recipe
from .shrinkage import constant_share, scale_outputs, shrink
from .tasks import BLOCK_BYTES, Task, best_blend, blended_predictions, network_predictions

# An ensemble has about this many networks for each finalist.
MEMBERS_PER_FINALIST = 3
# A fold is scored_rows on at most this many rows, and so many cells.
_SCORED_ROWS, _SCORED_CELLS = 10_000, 2**18
# With time to spare, the search ends after this many races in a row that gain nothing.
_PATIENCE, _MOST_RACES = 8, 100
# The splits that are run between two rankings.
_STAGES = range(1), range(1, 2), range(2, FOLDS)
# Short of time, the field shrinks before the recipes are left less than this share of their epochs.
_LEAST_EPOCH_SHARE = 0.7
_TIMED_ROWS = 2048
# This is added to each share, since a finalist is never worthless.
_LEAST_SHARE = 0.02


@dataclass(eq=False)
class Candidate:
    recipe: Recipe
    number: int  # in the order of entry
    nets: list[MLP] = field(default_factory=list)  # one for each split that it has run
    predictions: list[Array] = field(
        default_factory=list
    )  # of each one's predictions on its scored_rows rows
    lengths: list[float] = field(default_factory=list)  # the share of its schedule that each kept
    refitted: list[MLP] = field(default_factory=list)  # on all rows
    traces: list[PredictionTrace] = field(default_factory=list)  # one for each split
    share: float = 0.0
    was_shrunk: bool = False  # some network of it, towards a constant


def candidates_per_split(n_finalists: int) -> tuple[int, ...]:
    """How many run each split."""
    return -(-7 * n_finalists // 2), 2 * n_finalists, *[n_finalists] * (FOLDS - 2)


@dataclass
class Race:
    encoder: Encoder
    inputs: Array
    task: Task
    folds: Folds
    budget: Budget
    rng: np.random.RandomState
    overrides: Mapping[str, Any]  # the user's, for every recipe
    cross_fit: CrossFit | None = None
    held_inputs: Array | None = None  # for the cross-fit, in place of `inputs`
    finalists: list[Candidate] = field(default_factory=list)  # the largest share first
    constant_share: float = 0.0  # the finalists divide the rest

    def __post_init__(self) -> None:
        self._entered = 0
        self.rows = int(np.count_nonzero(self.folds.of_row < 0) or len(self.inputs))
        most = min(max(_SCORED_CELLS // self.task.targets[0].size, 100), _SCORED_ROWS)
        held = (np.flatnonzero(self.folds.is_held(fold)) for fold in range(self.folds.number))
        self.scored_rows = [
            x if len(x) <= most else np.sort(self.rng.choice(x, most, replace=False)) for x in held
        ]

    def enter(self, recipe: Recipe) -> Candidate:
        self._entered += 1
        return Candidate(dataclasses.replace(recipe, **self.overrides), self._entered)

    def member(self, recipe: Recipe, split: int) -> TrainingJob:
        output, targets = self.task.output_and_targets(recipe.uses_log_link)
        net = recipe.network(self.encoder, output, int(self.rng.randint(2**31)))
        data = targets, self.task.weights, self.folds.is_held(split)
        return TrainingJob(
            net, recipe.settings(self.rows), *data, recipe.work(self.encoder, self.rows)
        )

    def _watched(self, member: TrainingJob) -> TrainingJob:
        if self.cross_fit is None:
            return member
        inputs = (self.inputs if self.held_inputs is None else self.held_inputs)[member.is_held]
        watch = functools.partial(network_predictions, inputs=inputs, log_link=self.task.log_link)
        return member._replace(watch=watch)

    def _validation_predictions(self, net: MLP, split: int) -> Array:
        rows = self.scored_rows[split % self.folds.number]
        blocks = np.array_split(rows, math.ceil(len(rows) * net.output.width * 8 / BLOCK_BYTES))
        reduced = [
            self.task.reduce(network_predictions(net, self.inputs[x], self.task.log_link), x)
            for x in blocks
            if len(x)
        ]
        return np.concatenate(reduced, dtype=np.float64)

    def _run(self, candidates: Sequence[Candidate], splits: range, later_networks: int) -> None:
        runs = [(candidate, split) for split in splits for candidate in candidates]
        members = [self._watched(self.member(candidate.recipe, split)) for candidate, split in runs]
        later = later_networks * sum(member.work for member in members) / len(members)
        nets = train_networks(members, self.inputs, self.budget, later)
        for (candidate, split), (net, length, was_cut, trace) in zip(runs, nets, strict=True):
            predict = functools.partial(self._validation_predictions, net, split)
            if was_cut:
                rows = self.scored_rows[split % self.folds.number]
                candidate.was_shrunk |= shrink(net, self.task, rows, predict)
            candidate.predictions.append(predict())
            candidate.nets.append(net)
            candidate.lengths.append(length)
            candidate.traces.append(trace)
        if self.cross_fit is not None:
            for candidate in candidates:
                self.cross_fit.record(candidate.number, candidate.traces)

    def out_of_fold(
        self, candidates: Sequence[Candidate], splits: int
    ) -> tuple[list[Array], Array]:
        """Returns the reduced predictions of each candidate on the first splits, and their rows."""
        step = self.folds.number
        folds = range(min(splits, step))
        reduced = [
            np.concatenate([np.mean(x.predictions[fold:splits:step], axis=0) for fold in folds])
            for x in candidates
        ]
        return reduced, np.concatenate([self.scored_rows[fold] for fold in folds])

    def _rank(self, candidates: Sequence[Candidate], splits: int) -> tuple[list[Candidate], float]:
        """Sets their shares of the best blend, and returns them by rank, with its cost."""
        reduced, rows = self.out_of_fold(candidates, splits)
        shares, cost = best_blend(self.task, reduced, rows, min(max(12, 2 * len(candidates)), 32))
        for candidate, share in zip(candidates, shares.tolist(), strict=True):
            candidate.share = share
        alone = np.array([self.task.cost(x, rows) for x in reduced])
        return [candidates[index] for index in np.lexsort((alone, -shares))], cost

    def trial(self, recipe: Recipe, later_networks: int) -> tuple[MLP, float]:
        """The recipe's network in the first split, and its cost."""
        self._run([candidate := self.enter(recipe)], range(1), later_networks)
        return candidate.nets[0], self.task.cost(candidate.predictions[0], self.scored_rows[0])

    def _affordable_networks(self) -> float:
        """About how many can train in the time that is left, by the time of a few rows."""
        if self.budget.seconds_left <= 0:
            return 0
        recipe, rows = self.enter(RECIPES[0]).recipe, slice(_TIMED_ROWS)
        (output, targets), inputs = self.task.output_and_targets(False), self.inputs[rows]
        net = recipe.network(self.encoder, output, 0)
        settings: dict[str, Any] = recipe.settings(self.rows) | {"epochs": 2, "progress": False}
        net.threads = 1
        try:
            first, second = net.fit(inputs, targets[rows], **settings).seconds
        except DivergenceError:
            return math.inf
        seconds = (second - first) * recipe.epochs_for(self.rows) * self.rows / len(inputs)
        return self.budget.seconds_left * self.budget.jobs / max(seconds, 1e-9)

    def _plan(self, n_finalists: int) -> tuple[tuple[int, ...], float]:
        """The field's sizes, and the share of their epochs that a time limit leaves the recipes."""
        networks = math.inf if self.budget.deadline is None else self._affordable_networks()
        plans = (
            candidates_per_split(n_finalists),
            candidates_per_split(min(n_finalists, 2)),
            candidates_per_split(1),
        )
        sizes = next((x for x in plans if networks >= _LEAST_EPOCH_SHARE * sum(x)), (1,) * FOLDS)
        return sizes, min(networks / sum(sizes), 1)

    def run(self, n_finalists: int, members: int) -> None:
        sizes, epoch_share = self._plan(n_finalists)
        more = (RECIPES[x % len(RECIPES)].varied(self.rng) for x in range(len(RECIPES), sizes[0]))
        candidates = [self.enter(recipe) for recipe in (*RECIPES[: sizes[0]], *more)]
        for candidate in candidates if epoch_share < 1 else ():
            epochs = max(round(epoch_share * candidate.recipe.epochs_for(self.rows)), 1)
            candidate.recipe = dataclasses.replace(candidate.recipe, epochs=epochs)
        for splits in _STAGES:
            candidates = candidates[: sizes[splits.start]]
            self._run(candidates, splits, sum(sizes[splits.stop :]))
            candidates, _ = self._rank(candidates, splits.stop)
        self.finalists = candidates
        self._refit(self._seats(members))

    def _refit(self, counts: Mapping[Candidate, int]) -> None:
        """Trains that many networks on all rows, unless some rows are only for validation.

        Nothing is held out to judge them by. One is kept if it ran its length in time, and fits
        the first fold as well as the network that never saw it.
        """
        if self.rows < len(self.inputs) or self.budget.seconds_left <= 0:
            return
        owners = [x for x, count in counts.items() for _ in range(count)]
        members = [
            self.member(x.recipe, 0)._replace(
                is_held=np.zeros(self.rows, bool), length=float(np.mean(x.lengths))
            )
            for x in owners
        ]
        nets = train_networks(members, self.inputs, self.budget)
        for owner, member, (net, length, *_) in zip(owners, members, nets, strict=True):
            costs = [
                self.task.cost(x, self.scored_rows[0])
                for x in (self._validation_predictions(net, 0), owner.predictions[0])
            ]
            if length >= member.length - 1e-9 and costs[0] <= costs[1]:
                owner.refitted.append(net)

    def search(self) -> None:
        """Until the deadline, relatives of the finalists challenge them."""
        self.finalists, best = self._rank(self.finalists, FOLDS)
        waited = 0
        for race in range(_MOST_RACES):
            if waited == _PATIENCE or self.budget.seconds_left <= 0:
                break
            winners = self._challenge(effort=min(2.0 + race, 4))
            finalists, cost = self._rank([*self.finalists, *winners], FOLDS)
            self.finalists = [
                x for place, x in enumerate(finalists) if x.share > 0 or place < len(self.finalists)
            ]
            if newcomers := [x for x in winners if x.share > 0]:
                self._refit(dict.fromkeys(newcomers, MEMBERS_PER_FINALIST))
            best, waited = (cost, 0) if cost < best - 1e-4 * abs(best) else (best, waited + 1)

    def _challenge(self, effort: float) -> list[Candidate]:
        """The challengers that earned a share after each split, and ran all the splits in time."""
        sizes = candidates_per_split(2)
        shares = np.array([x.share for x in self.finalists] + [0.03] * len(RECIPES))
        parents = [*(x.recipe for x in self.finalists), *RECIPES]
        drawn = self.rng.choice(len(parents), sizes[1], p=shares / shares.sum())
        candidates = [self.enter(parents[index].varied(self.rng, effort)) for index in drawn]
        for splits in _STAGES:
            self._run(candidates, splits, 0)
            if self.budget.seconds_left <= 0 and splits.stop < FOLDS:
                return []
            ranked, _ = self._rank([*self.finalists, *candidates], splits.stop)
            candidates = [x for x in ranked if x in candidates and x.share > 0][: sizes[-1]]
            if not candidates:
                break
        return candidates

    def weigh_constant(self) -> None:
        """Gives a constant a share of the blend, if the finalists are not clearly better."""
        if any(x.was_shrunk for x in self.finalists):
            self.cross_fit = None  # whose predictions are from before that
        if self.cross_fit is not None:
            rows = self.folds.held_rows
            reduced = self.task.reduce(self.cross_fit.blends, rows)
        else:
            each, rows = self.out_of_fold(self.finalists, FOLDS)
            reduced = np.tensordot([x.share for x in self.finalists], each, 1)
        self.constant_share = constant_share(self.task, reduced, rows)

    def check_cross_fit(self) -> None:
        """Drops a cross-fit that scores better than the finalists, since it must not flatter."""
        if self.cross_fit is not None:
            task, rows = self.task, self.folds.held_rows
            crossed, own = (
                task.cost(task.reduce(x, rows), rows)
                for x in (self.cross_fit.predictions, self.held_out(rows))
            )
            if crossed < own:
                self.cross_fit = None

    def _seats(self, count: int) -> dict[Candidate, int]:
        """Divides that many members among the finalists by their shares (Sainte-Laguë)."""
        seats = dict.fromkeys(self.finalists, 0)
        for _ in range(min(count, FOLDS * len(seats))):
            open_ = (x for x in seats if seats[x] < FOLDS)
            seats[max(open_, key=lambda x: (x.share + _LEAST_SHARE) / (2 * seats[x] + 1))] += 1
        return seats

    def ensemble(self, count: int) -> list[tuple[MLP, Recipe, float]]:
        """That many of the finalists' networks, with their weights.

        Those that saw all rows come first, and then those of each split in turn. If the constant
        has a share, the last network gives it.
        """
        if not self.constant_share:
            return self._trained_members(count, 1.0)
        recipe = self.finalists[0].recipe
        net = recipe.network(self.encoder, self.task.output_and_targets(False)[0], 0)
        scale_outputs(net, self.task, 0.0)
        trained = self._trained_members(count - 1, 1 - self.constant_share)
        return [
            *trained,
            (net, dataclasses.replace(recipe, uses_effects=False), self.constant_share),
        ]

    def _trained_members(self, count: int, weight: float) -> list[tuple[MLP, Recipe, float]]:
        seats, splits = self._seats(count), itertools.cycle(range(FOLDS))
        total = sum(x.share + _LEAST_SHARE for x in seats if seats[x])
        return [
            (net, x.recipe, weight * (x.share + _LEAST_SHARE) / total / own)
            for x, own in seats.items()
            for net in itertools.islice(
                itertools.chain(x.refitted, (x.nets[i] for i in splits)), own
            )
        ]

    def predict(self, inputs: Array, splits: slice = slice(None)) -> Array:
        """The blend of the finalists' networks of those splits."""
        pairs = [
            (net, x.share / len(x.nets[splits]))
            for x in self.finalists
            for net in x.nets[splits]
            if x.share
        ]
        nets, weights = zip(*pairs, strict=True)
        found = blended_predictions(nets, weights, inputs, self.task.log_link)
        if self.constant_share:
            found += self.constant_share * (self.task.constant[0] - found)
        return found

    def held_out(self, rows: Array, inputs: Array | None = None) -> Array:
        """Predicts each row with the networks that did not train on it.

        `inputs` may stand in for those of the rows.
        """
        inputs = self.inputs[rows] if inputs is None else inputs
        total, step = np.zeros((len(rows), self.task.width)), self.folds.number
        for fold in range(step):
            if len(places := np.flatnonzero(self.folds.of_row[rows] == fold)):
                total[places] = self.predict(inputs[places], slice(fold, None, step))
        return total
