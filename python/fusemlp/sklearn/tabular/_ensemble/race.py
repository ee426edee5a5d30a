"""Races recipes on held-out rows, by successive halving, and makes an ensemble of the best.

A candidate is a recipe in the race. It trains one network on each split of a cross-validation that
it reaches. For n finalists, 3.5n candidates run the first split, the best 2n run the second, and
the best n run the other three. Candidates are ranked by their shares of the best blend. The
finalists then train again on all rows, for the number of epochs that was best on the splits.
Predictions are kept in the smaller form that `Task.reduce` gives, which is called reduced.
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
from .tasks import Task, best_blend, blended_predictions, network_predictions, row_blocks

# An ensemble has about this many networks for each finalist.
MEMBERS_PER_FINALIST = 3
# A fold is scored on at most this many rows, and this many target values.
_SCORED_ROWS, _SCORED_CELLS = 10_000, 2**18
# With time to spare, the search ends after `_PATIENCE` races in a row gain nothing.
_PATIENCE, _MOST_RACES = 8, 100
# The candidates are ranked after each of these ranges of splits.
_STAGES = range(1), range(1, 2), range(2, FOLDS)
# A time limit that would leave less than this share of the epochs cuts the candidates instead.
_LEAST_EPOCH_SHARE = 0.7
# The speed of training is measured on this many rows.
_TIMED_ROWS = 2048
# This is added to each finalist's share of the ensemble, so that none has a share of zero.
_SHARE_OFFSET = 0.02
# The greedy blend takes two rounds for each candidate, within these limits.
_LEAST_ROUNDS, _MOST_ROUNDS = 12, 32
# Each built-in recipe has this weight as a parent of variants, where a finalist has its share.
_RECIPE_WEIGHT = 0.03


@dataclass(eq=False)
class Candidate:
    """A recipe in the race. All its lists but `refitted` have an item for each split so far."""

    recipe: Recipe
    number: int  # in the order of entry
    nets: list[MLP] = field(default_factory=list)
    predictions: list[Array] = field(default_factory=list)  # reduced, for the fold's scored rows
    epoch_fractions: list[float] = field(default_factory=list)  # best epoch / all epochs
    traces: list[PredictionTrace] = field(default_factory=list)  # held-out predictions by epoch
    refitted: list[MLP] = field(default_factory=list)  # networks that trained on all rows
    share: float = 0.0  # its weight in the best blend
    was_shrunk: bool = False  # whether one of its networks was shrunk towards a constant


def candidates_per_split(n_finalists: int) -> tuple[int, ...]:
    """Returns how many candidates run each split."""
    return math.ceil(3.5 * n_finalists), 2 * n_finalists, *[n_finalists] * (FOLDS - 2)


@dataclass
class Race:
    """The data and the state of one race. `search_variants` may follow `find_finalists`."""

    encoder: Encoder
    inputs: Array
    task: Task
    folds: Folds
    budget: Budget
    rng: np.random.RandomState
    overrides: Mapping[str, Any]  # the fields that the user has set for every recipe
    cross_fit: CrossFit | None = None
    cross_fit_inputs: Array | None = None  # what the cross-fit predicts from, if not `inputs`
    finalists: list[Candidate] = field(default_factory=list)  # sorted by share, the largest first
    constant_share: float = 0.0  # the constant's weight; the finalists divide the rest

    def __post_init__(self) -> None:
        self._numbers = itertools.count()
        # This counts the rows that may be trained on, which excludes those of X_val.
        self.n_training_rows = int(np.count_nonzero(self.folds.of_row < 0) or len(self.inputs))
        most = min(max(_SCORED_CELLS // self.task.targets[0].size, 100), _SCORED_ROWS)
        held = (np.flatnonzero(self.folds.is_held(fold)) for fold in range(self.folds.number))
        self.scored_rows = [
            x if len(x) <= most else np.sort(self.rng.choice(x, most, replace=False)) for x in held
        ]

    def _enter(self, recipe: Recipe) -> Candidate:
        return Candidate(dataclasses.replace(recipe, **self.overrides), next(self._numbers))

    def _job(self, recipe: Recipe, is_held: Array, length: float = 1.0) -> TrainingJob:
        """Returns the job of training a new network on the rows that are not held out."""
        output, targets = self.task.output_and_targets(recipe.uses_log_link)
        net = recipe.network(self.encoder, output, int(self.rng.randint(2**31)))
        settings = recipe.settings(self.n_training_rows)
        work = recipe.work(self.encoder, self.n_training_rows)
        job = TrainingJob(net, settings, targets, self.task.weights, is_held, work, length)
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

    def _train_on_splits(
        self, candidates: Sequence[Candidate], splits: range, later_networks: int
    ) -> None:
        """Trains each candidate on each split, and reserves time for that many later networks."""
        runs = [(x, split % self.folds.number) for split in splits for x in candidates]
        jobs = [self._job(x.recipe, self.folds.is_held(fold)) for x, fold in runs]
        later_work = later_networks * sum(job.work for job in jobs) / len(jobs)
        trained = train_networks(jobs, self.inputs, self.budget, later_work)
        for (candidate, fold), (net, length, was_cut, trace) in zip(runs, trained, strict=True):
            predict = functools.partial(self._predict_fold, net, fold)
            if was_cut:
                candidate.was_shrunk |= shrink(net, self.task, self.scored_rows[fold], predict)
            candidate.predictions.append(predict())
            candidate.nets.append(net)
            candidate.epoch_fractions.append(length)
            candidate.traces.append(trace)
        if self.cross_fit is not None:
            for candidate in candidates:
                self.cross_fit.record(candidate.number, candidate.traces)

    def _out_of_fold(self, among: Sequence[Candidate], splits: int) -> tuple[list[Array], Array]:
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

    def _rank(self, candidates: Sequence[Candidate], splits: int) -> tuple[list[Candidate], float]:
        """Sets the shares of the best blend. Returns the ranked candidates and the blend's cost."""
        reduced, rows = self._out_of_fold(candidates, splits)
        rounds = min(max(_LEAST_ROUNDS, 2 * len(candidates)), _MOST_ROUNDS)
        shares, cost = best_blend(self.task, reduced, rows, rounds)
        for candidate, share in zip(candidates, shares.tolist(), strict=True):
            candidate.share = share
        alone = np.array([self.task.cost(x, rows) for x in reduced])
        return [candidates[index] for index in np.lexsort((alone, -shares))], cost

    def trial(self, recipe: Recipe, later_networks: int) -> tuple[MLP, float]:
        """Trains the recipe on the first split, and returns the network and its held-out cost."""
        self._train_on_splits([candidate := self._enter(recipe)], range(1), later_networks)
        return candidate.nets[0], self.task.cost(candidate.predictions[0], self.scored_rows[0])

    def _affordable_networks(self) -> float:
        """Estimates how many networks can train in the time that is left, by timing one epoch."""
        if self.budget.seconds_left <= 0:
            return 0
        recipe, rows = self._enter(RECIPES[0]).recipe, slice(_TIMED_ROWS)
        (output, targets), inputs = self.task.output_and_targets(), self.inputs[rows]
        net = recipe.network(self.encoder, output, 0)
        settings = recipe.settings(self.n_training_rows)
        all_rows = settings.pop("epochs") * self.n_training_rows
        net.threads = 1
        try:
            history = net.fit(inputs, targets[rows], epochs=2, progress=False, **settings)
        except DivergenceError:
            return math.inf
        seconds = (history.seconds[1] - history.seconds[0]) * all_rows / len(inputs)
        return self.budget.seconds_left * self.budget.workers / max(seconds, 1e-9)

    def _plan(self, n_finalists: int) -> tuple[tuple[int, ...], float]:
        """Returns how many candidates run each split, and the share of their epochs that fits."""
        networks = math.inf if self.budget.deadline is None else self._affordable_networks()
        plans = map(candidates_per_split, (n_finalists, min(n_finalists, 2), 1))
        sizes = next((x for x in plans if networks >= _LEAST_EPOCH_SHARE * sum(x)), (1,) * FOLDS)
        return sizes, min(networks / sum(sizes), 1)

    def find_finalists(self, n_finalists: int, members: int) -> None:
        """Finds the finalists, and refits them to give an ensemble of that many members."""
        sizes, epoch_share = self._plan(n_finalists)
        more = (RECIPES[x % len(RECIPES)].varied(self.rng) for x in range(len(RECIPES), sizes[0]))
        candidates = [self._enter(recipe) for recipe in (*RECIPES[: sizes[0]], *more)]
        if epoch_share < 1:
            for candidate in candidates:
                epochs = round(epoch_share * candidate.recipe.epochs_for(self.n_training_rows))
                candidate.recipe = dataclasses.replace(candidate.recipe, epochs=max(epochs, 1))
        for splits in _STAGES:
            candidates = candidates[: sizes[splits.start]]
            self._train_on_splits(candidates, splits, sum(sizes[splits.stop :]))
            candidates, _ = self._rank(candidates, splits.stop)
        self.finalists = candidates
        self._refit(self._member_counts(members))

    def _refit(self, counts: Mapping[Candidate, int]) -> None:
        """Trains that many networks of each finalist on all rows, unless X_val is held out.

        No rows are left to score such a network. It is kept if it finished in time, and fits the
        first fold at least as well as the network that held that fold out.
        """
        if self.n_training_rows < len(self.inputs) or self.budget.seconds_left <= 0:
            return
        owners = [x for x, count in counts.items() for _ in range(count)]
        nothing, rows = np.zeros(self.n_training_rows, bool), self.scored_rows[0]
        jobs = [self._job(x.recipe, nothing, float(np.mean(x.epoch_fractions))) for x in owners]
        trained = train_networks(jobs, self.inputs, self.budget)
        for owner, job, (net, length, *_) in zip(owners, jobs, trained, strict=True):
            cost = self.task.cost(self._predict_fold(net, 0), rows)
            if length >= job.length - 1e-9 and cost <= self.task.cost(owner.predictions[0], rows):
                owner.refitted.append(net)

    def search_variants(self) -> None:
        """Races variants of the finalists against them, until the deadline or until none gains."""
        self.finalists, best = self._rank(self.finalists, FOLDS)
        without_gain = 0
        for race in range(_MOST_RACES):
            if without_gain == _PATIENCE or self.budget.seconds_left <= 0:
                break
            winners = self._race_variants(effort=min(2.0 + race, 4))
            finalists, cost = self._rank([*self.finalists, *winners], FOLDS)
            self.finalists = [
                x for place, x in enumerate(finalists) if x.share > 0 or place < len(self.finalists)
            ]
            if newcomers := [x for x in winners if x.share > 0]:
                self._refit(dict.fromkeys(newcomers, MEMBERS_PER_FINALIST))
            without_gain += 1
            if cost < best - 1e-4 * abs(best):
                best, without_gain = cost, 0

    def _race_variants(self, effort: float) -> list[Candidate]:
        """Returns the new variants that ran all splits in time, and always had a share."""
        sizes = candidates_per_split(2)
        shares = np.array([x.share for x in self.finalists] + [_RECIPE_WEIGHT] * len(RECIPES))
        parents = [*(x.recipe for x in self.finalists), *RECIPES]
        drawn = self.rng.choice(len(parents), sizes[1], p=shares / shares.sum())
        candidates = [self._enter(parents[index].varied(self.rng, effort)) for index in drawn]
        for splits in _STAGES:
            self._train_on_splits(candidates, splits, 0)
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
            self.cross_fit = None  # Its predictions were made before the shrinking.
        if self.cross_fit is not None:
            rows = self.folds.held_rows
            reduced = self.task.reduce(self.cross_fit.blends, rows)
        else:
            each, rows = self._out_of_fold(self.finalists, FOLDS)
            reduced = np.tensordot([x.share for x in self.finalists], each, 1)
        self.constant_share = constant_share(self.task, reduced, rows)

    def drop_lucky_cross_fit(self) -> None:
        """Drops a cross-fit that scores better than the finalists.

        It is meant to correct an optimistic score, so a better score is noise.
        """
        if self.cross_fit is not None:
            rows, cost = self.folds.held_rows, self.task.prediction_cost
            if cost(self.cross_fit.predictions, rows) < cost(self.held_out(rows), rows):
                self.cross_fit = None

    def _member_counts(self, count: int) -> dict[Candidate, int]:
        """Divides that many members among the finalists by their shares (Sainte-Laguë's method)."""
        counts = dict.fromkeys(self.finalists, 0)
        for _ in range(min(count, FOLDS * len(counts))):
            eligible = (x for x in counts if counts[x] < FOLDS)
            chosen = max(eligible, key=lambda x: (x.share + _SHARE_OFFSET) / (2 * counts[x] + 1))
            counts[chosen] += 1
        return counts

    def ensemble(self, count: int) -> tuple[list[MLP], list[float], bool]:
        """Returns that many networks, their weights, and whether any uses target encodings.

        A finalist gives its refitted networks first, and then those of each split in turn. If the
        constant has a share, the last network predicts it.
        """
        counts = self._member_counts(count - 1 if self.constant_share else count)
        chosen, splits = [x for x in counts if counts[x]], itertools.cycle(range(FOLDS))
        total = sum(x.share + _SHARE_OFFSET for x in chosen)
        nets: list[MLP] = []
        weights: list[float] = []
        for finalist in chosen:
            refitted, own = finalist.refitted[: counts[finalist]], counts[finalist]
            nets += refitted + [finalist.nets[next(splits)] for _ in range(own - len(refitted))]
            weight = (1 - self.constant_share) * (finalist.share + _SHARE_OFFSET) / total
            weights += [weight / own] * own
        if self.constant_share:
            output = self.task.output_and_targets()[0]
            nets.append(self.finalists[0].recipe.network(self.encoder, output, 0))
            weights.append(self.constant_share)
            scale_outputs(nets[-1], self.task, 0.0)
        return nets, weights, any(x.recipe.uses_encodings for x in chosen)

    def predict(self, inputs: Array, splits: slice = slice(None)) -> Array:
        """Returns the blended predictions of the finalists' networks of those splits."""
        chosen = [(x.nets[splits], x.share) for x in self.finalists if x.share]
        nets = [net for own, _ in chosen for net in own]
        weights = [share / len(own) for own, share in chosen for _ in own]
        found = blended_predictions(nets, weights, inputs, self.task.log_link)
        if self.constant_share:
            found += self.constant_share * (self.task.constant[0] - found)
        return found

    def held_out(self, rows: Array, inputs: Array | None = None) -> Array:
        """Predicts each row with the finalists' networks that did not train on it.

        `inputs`, if given, replace the rows' own.
        """
        inputs = self.inputs[rows] if inputs is None else inputs
        total, n_folds = np.zeros((len(rows), self.task.width)), self.folds.number
        for fold in range(n_folds):
            if len(places := np.flatnonzero(self.folds.of_row[rows] == fold)):
                total[places] = self.predict(inputs[places], slice(fold, None, n_folds))
        return total
