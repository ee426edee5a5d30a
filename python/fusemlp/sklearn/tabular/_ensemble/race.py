"""Races recipes on held-out rows, by successive halving, and makes an ensemble of the best.

A candidate is a recipe in the race. It trains one network on each split of a cross-validation that
it reaches. All candidates run the first split, the best run the second, and the finalists run the
other three. Candidates are ranked by their shares of the best blend. The finalists then train again
on all rows, for a number of epochs that follows from the best on the splits.
Predictions are kept in the smaller form that `Task.reduce` gives, which is called reduced.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ....errors import DivergenceError
from ....network import MLP
from ..._types import Array
from .blend import BlendCache
from .folds import FOLDS
from .jobs.candidates import Candidate, ranked
from .jobs.speculation import speculate
from .jobs.trainer import CandidateTrainer
from .recipes.bayesian import BayesianRecipe, suits
from .recipes.portfolios import Portfolio, portfolio_for
from .recipes.recipe import Recipe
from .shrinkage import constant_share, scale_outputs

# An ensemble has about this many networks for each finalist.
MEMBERS_PER_FINALIST = 3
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
# In each race of a search, this many variants start, and this many may run all the splits.
_VARIANTS, _FINAL_VARIANTS = 4, 2
# Each built-in recipe has this weight as a parent of variants, where a finalist has its share.
_RECIPE_WEIGHT = 0.03


@dataclass
class Race(CandidateTrainer):
    """The data and the state of one race. `search_variants` may follow `find_finalists`."""

    finalists: list[Candidate] = field(default_factory=list)  # sorted by share, the largest first
    constant_share: float = 0.0  # the constant's weight; the finalists divide the rest
    _refitting: list[Candidate] = field(default_factory=list)  # whose refits are uncollected
    _blends: BlendCache = field(default_factory=BlendCache)  # by the splits that they cover

    @property
    def portfolio(self) -> Portfolio:
        return portfolio_for(self.n_training_rows)

    def _train_on_splits(
        self, candidates: Sequence[Candidate], splits: range, sizes: Sequence[int] = ()
    ) -> None:
        """Trains each candidate on each split. `sizes` is the plan for the later splits, if any.

        Without a deadline, idle workers start on those. With one, time is reserved for them.
        """
        at_once = self.scheduler.speculating_workers if self.budget.deadline is None else 0
        slots = [(x, split) for split in splits for x in candidates]
        self._start(slots, sum(sizes[splits.stop :]), at_once)
        if at_once:
            speculate(self, candidates, splits, sizes)
        for candidate in candidates:
            self._collect(candidate, splits.stop)

    def _record_traces(self, candidates: Sequence[Candidate]) -> None:
        """Gives the cross-fit the traces of candidates that have run their last split."""
        if self.cross_fit is not None:
            for candidate in candidates:
                self.cross_fit.record(candidate.number, candidate.traces)

    def _rank(self, candidates: Sequence[Candidate], splits: int) -> tuple[list[Candidate], float]:
        """Sets the shares of the best blend. Returns the ranked candidates and the blend's cost."""
        order, shares, cost = ranked(self.task, *self.out_of_fold(candidates, splits))
        for candidate, share in zip(candidates, shares, strict=True):
            candidate.share = share
        return [candidates[index] for index in order], cost

    def start_trial(self, recipe: Recipe, later_networks: int, at_once: int = 0) -> Candidate:
        """Starts to train the recipe on the first split, as one of `at_once` jobs."""
        self._start([(candidate := self._enter(recipe), 0)], later_networks, at_once)
        return candidate

    def trial_cost(self, candidate: Candidate) -> float:
        """Waits for a trial, and returns its held-out cost."""
        self._collect(candidate, 1)
        return self.task.cost(candidate.predictions[0], self.scored_rows[0])

    def _affordable_networks(self) -> float:
        """Estimates how many networks can train in the time that is left, by timing one epoch."""
        if self.budget.seconds_left <= 0:
            return 0
        # SOAP's first steps are slower than its others, so the time is that of a recipe with Adam.
        recipe, rows = dataclasses.replace(Recipe(), **self.overrides), slice(_TIMED_ROWS)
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
        works = [
            dataclasses.replace(x, **self.overrides).work(self.encoder, self.n_training_rows)
            for x in self.portfolio.recipes
        ]
        seconds *= float(np.mean(works)) / recipe.work(self.encoder, self.n_training_rows)
        return self.budget.seconds_left * self.scheduler.workers / max(seconds, 1e-9)

    def _plan(self, n_finalists: int) -> tuple[tuple[int, ...], float]:
        """Returns how many candidates run each split, and the share of their epochs that fits."""
        networks = math.inf if self.budget.deadline is None else self._affordable_networks()
        plans = map(self.portfolio.candidates_per_split, (n_finalists, min(n_finalists, 2), 1))
        sizes = next((x for x in plans if networks >= _LEAST_EPOCH_SHARE * sum(x)), (1,) * FOLDS)
        return sizes, min(networks / sum(sizes), 1)

    def find_finalists(self, n_finalists: int, members: int) -> None:
        """Finds the finalists, and starts to refit them for an ensemble of that many members."""
        sizes, epoch_share = self._plan(n_finalists)
        recipes = self.portfolio.recipes
        more = (recipes[x % len(recipes)].varied(self.rng) for x in range(len(recipes), sizes[0]))
        candidates = [self._enter(recipe) for recipe in (*recipes[: sizes[0]], *more)]
        is_plain = not (self.overrides or self.folds.is_in_time)
        if epoch_share < 1:
            for candidate in candidates:
                epochs = round(epoch_share * candidate.recipe.epochs_for(self.n_training_rows))
                candidate.recipe = dataclasses.replace(candidate.recipe, epochs=max(epochs, 1))
        elif is_plain and suits(self.encoder, self.task, self.n_training_rows):
            candidates.append(self._enter(BayesianRecipe()))
            sizes = len(candidates), *sizes[1:]
            self.budget.done -= 1  # The progress bar's total does not have this network.
        entered = candidates
        for splits in _STAGES:
            for loser in candidates[sizes[splits.start] :]:
                loser.discard_from(splits.start)
            candidates = candidates[: sizes[splits.start]]
            self._train_on_splits(candidates, splits, sizes)
            candidates, _ = self._rank(candidates, splits.stop)
        self.finalists = candidates
        self._start_refits(self._member_counts(members))
        self._record_traces(entered)

    def _start_refits(self, counts: Mapping[Candidate, int]) -> None:
        """Starts that many networks of each finalist on all rows, unless X_val is held out."""
        for candidate, count in counts.items():
            candidate.discard_from(FOLDS + count)
        if self.can_refit and self.budget.seconds_left > 0:
            self._start([(x, FOLDS + i) for x, count in counts.items() for i in range(count)])
            self._refitting += counts

    def _collect_refits(self) -> None:
        """Waits for the refits.

        No rows are left to score such a network. It is kept if it finished in time, and fits the
        first fold at least as well as the network that held that fold out.
        """
        rows = self.scored_rows[0]
        for owner in self._refitting:
            least_length = owner.refit_length(self.task) - 1e-9
            most_cost = self.task.cost(owner.predictions[0], rows)
            for slot in range(FOLDS, len(owner.started)):
                net, length, *_ = self.scheduler.result(owner.started[slot])
                cost = self.task.cost(self._predict_fold(net, 0), rows)
                if length >= least_length and cost <= most_cost:
                    owner.refitted.append(net)
        self._refitting = []

    def share_idle_cores(self) -> None:
        """Lets the finalists predict on the cores that no refit is using."""
        threads = max(self.scheduler.cores - len(self.scheduler.unfinished()), 1)
        for net in (net for x in self.finalists for net in x.nets):
            net.threads = threads

    def search_variants(self) -> None:
        """Races variants of the finalists against them, until the deadline or until none gains."""
        self._collect_refits()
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
                self._start_refits(dict.fromkeys(newcomers, MEMBERS_PER_FINALIST))
                self._collect_refits()
            without_gain += 1
            if cost < best - 1e-4 * abs(best):
                best, without_gain = cost, 0

    def _race_variants(self, effort: float) -> list[Candidate]:
        """Returns the new variants that ran all splits in time, and always had a share."""
        recipes = self.portfolio.recipes
        shares = np.array([x.share for x in self.finalists] + [_RECIPE_WEIGHT] * len(recipes))
        parents = [*(x.recipe for x in self.finalists), *recipes]
        drawn = self.rng.choice(len(parents), _VARIANTS, p=shares / shares.sum())
        candidates = [self._enter(parents[index].varied(self.rng, effort)) for index in drawn]
        entered = candidates
        for splits in _STAGES:
            self._train_on_splits(candidates, splits)
            if self.budget.seconds_left <= 0 and splits.stop < FOLDS:
                candidates = []
                break
            order, _ = self._rank([*self.finalists, *candidates], splits.stop)
            candidates = [x for x in order if x in candidates and x.share > 0][:_FINAL_VARIANTS]
            if not candidates:
                break
        self._record_traces(entered)
        return candidates

    def weigh_constant(self) -> None:
        """Gives a constant a share of the blend, if the finalists are not clearly better."""
        if any(x.was_shrunk for x in self.finalists):
            self.cross_fit = None  # Its predictions were made before the shrinking.
        if self.cross_fit is not None:
            rows = self.folds.held_rows
            reduced = self.task.reduce(self.cross_fit.blends, rows)
        else:
            each, rows = self.out_of_fold(self.finalists, FOLDS)
            reduced = np.tensordot([x.share for x in self.finalists], each, 1)
        self.constant_share = constant_share(self.task, reduced, rows, len(self.encoder.used))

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

    def members_by_finalist(self, count: int) -> dict[Candidate, int]:
        """Returns the finalists in an ensemble of that size, and how many networks each gives."""
        counts = self._member_counts(count - 1 if self.constant_share else count)
        return {x: own for x, own in counts.items() if own}

    def _final_shares(self, finalists: Sequence[Candidate]) -> dict[Candidate, float]:
        """Returns the shares with their offsets, as parts of 1.

        A Bayesian network may be so exact that even the offset of another would spoil it.
        """
        offsets = np.full(len(finalists), _SHARE_OFFSET)
        if any(isinstance(x.recipe, BayesianRecipe) for x in finalists):
            each, rows = self.out_of_fold(finalists, FOLDS)
            costs = np.clip([self.task.cost(x, rows) for x in each], 1e-30, 1e30)
            offsets *= costs.min() / costs
        shares = offsets + [x.share for x in finalists]
        return dict(zip(finalists, (shares / shares.sum()).tolist(), strict=True))

    def ensemble(self, count: int) -> tuple[list[MLP], list[float]]:
        """Returns that many networks and their weights, once the refits have finished.

        A finalist gives its refitted networks first, and then those of each split in turn. If the
        constant has a share, the last network predicts it.
        """
        self._collect_refits()
        counts, splits = self.members_by_finalist(count), itertools.cycle(range(FOLDS))
        shares = self._final_shares(list(counts))
        nets: list[MLP] = []
        weights: list[float] = []
        for finalist in counts:
            refitted, own = finalist.refitted[: counts[finalist]], counts[finalist]
            nets += refitted + [finalist.nets[next(splits)] for _ in range(own - len(refitted))]
            weight = (1 - self.constant_share) * shares[finalist]
            weights += [weight / own] * own
        if self.constant_share:
            output = self.task.output_and_targets()[0]
            nets.append(self.finalists[0].recipe.network(self.encoder, output, 0))
            weights.append(self.constant_share)
            scale_outputs(nets[-1], self.task, 0.0)
        return nets, weights

    def predict(self, inputs: Array, splits: slice = slice(None)) -> Array:
        """Returns the blended predictions of the finalists' networks of those splits."""
        chosen = [(x.nets[splits], x.share) for x in self.finalists if x.share]
        nets = [net for own, _ in chosen for net in own]
        weights = [share / len(own) for own, share in chosen for _ in own]
        blend = self._blends.get((splits.start, splits.step), nets, weights)
        found = blend.predict(inputs, self.task.log_link)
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
