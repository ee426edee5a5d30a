"""Races recipes on held-out rows, and makes an ensemble of the leaders.

All entrants run the first lap, in which each trains one network. The better half go on to the
second, and half of those run the other three. A recipe is judged by its share of the best blend.
The finalists then train again on all rows, for as long as served them best in the laps.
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
from .crossfit import CrossFit, Trace
from .folds import FOLDS, Folds
from .members import Budget, Member, train_members
from .recipe import RECIPES, Recipe
from .shrinkage import constant_share, scale_outputs, shrink
from .tasks import BLOCK_BYTES, Task, answer_of, best_blend, blended

# An ensemble has about this many networks for each finalist.
SEATS = 3
# A fold is judged on at most this many rows, and so many cells.
_JUDGED_ROWS, _JUDGED_CELLS = 10_000, 2**18
# With time to spare, the search ends after this many races in a row that gain nothing.
_PATIENCE, _MOST_RACES = 8, 100
# The laps that are run between two rankings.
_STAGES = range(1), range(1, 2), range(2, FOLDS)
# Short of time, the field shrinks before the recipes are left less than this share of their epochs.
_LEAST_HASTE = 0.7
_TIMED_ROWS = 2048
# This is added to each share, since a finalist is never worthless.
_LEAST_SHARE = 0.02


@dataclass(eq=False)
class Entrant:
    recipe: Recipe
    number: int  # in the order of entry
    nets: list[MLP] = field(default_factory=list)  # one for each lap that it has run
    gists: list[Array] = field(default_factory=list)  # of each one's answers on its judged rows
    lengths: list[float] = field(default_factory=list)  # the share of its schedule that each kept
    refitted: list[MLP] = field(default_factory=list)  # on all rows
    traces: list[Trace] = field(default_factory=list)  # one for each lap
    share: float = 0.0
    was_shrunk: bool = False  # some network of it, towards a constant


def field_sizes(finalists: int) -> tuple[int, ...]:
    """How many run each lap."""
    return -(-7 * finalists // 2), 2 * finalists, *[finalists] * (FOLDS - 2)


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
    leaders: list[Entrant] = field(default_factory=list)  # the largest share first
    constant_share: float = 0.0  # the leaders divide the rest

    def __post_init__(self) -> None:
        self._entered = 0
        self.rows = int(np.count_nonzero(self.folds.of_row < 0) or len(self.inputs))
        most = min(max(_JUDGED_CELLS // self.task.targets[0].size, 100), _JUDGED_ROWS)
        held = (np.flatnonzero(self.folds.is_held(fold)) for fold in range(self.folds.number))
        self.judged = [
            x if len(x) <= most else np.sort(self.rng.choice(x, most, replace=False)) for x in held
        ]

    def enter(self, recipe: Recipe) -> Entrant:
        self._entered += 1
        return Entrant(dataclasses.replace(recipe, **self.overrides), self._entered)

    def member(self, recipe: Recipe, lap: int) -> Member:
        output, targets = self.task.goal(recipe.multiplies)
        net = recipe.network(self.encoder, output, int(self.rng.randint(2**31)))
        data = targets, self.task.weights, self.folds.is_held(lap)
        return Member(net, recipe.settings(self.rows), *data, recipe.work(self.encoder, self.rows))

    def _watched(self, member: Member) -> Member:
        if self.cross_fit is None:
            return member
        inputs = (self.inputs if self.held_inputs is None else self.held_inputs)[member.is_held]
        watch = functools.partial(answer_of, inputs=inputs, sizes=self.task.sizes)
        return member._replace(watch=watch)

    def _gist(self, net: MLP, lap: int) -> Array:
        rows = self.judged[lap % self.folds.number]
        blocks = np.array_split(rows, math.ceil(len(rows) * net.output.width * 8 / BLOCK_BYTES))
        gists = [
            self.task.gist(answer_of(net, self.inputs[x], self.task.sizes), x)
            for x in blocks
            if len(x)
        ]
        return np.concatenate(gists, dtype=np.float64)

    def _run(self, entrants: Sequence[Entrant], laps: range, later_members: int) -> None:
        runs = [(entrant, lap) for lap in laps for entrant in entrants]
        members = [self._watched(self.member(entrant.recipe, lap)) for entrant, lap in runs]
        later = later_members * sum(member.work for member in members) / len(members)
        nets = train_members(members, self.inputs, self.budget, later)
        for (entrant, lap), (net, length, was_cut, trace) in zip(runs, nets, strict=True):
            gist_of = functools.partial(self._gist, net, lap)
            if was_cut:
                rows = self.judged[lap % self.folds.number]
                entrant.was_shrunk |= shrink(net, self.task, rows, gist_of)
            entrant.gists.append(gist_of())
            entrant.nets.append(net)
            entrant.lengths.append(length)
            entrant.traces.append(trace)
        if self.cross_fit is not None:
            for entrant in entrants:
                self.cross_fit.record(entrant.number, entrant.traces)

    def gists(self, entrants: Sequence[Entrant], laps: int) -> tuple[list[Array], Array]:
        """Returns each entrant's gists of the first laps, averaged by fold, and their rows."""
        step = self.folds.number
        folds = range(min(laps, step))
        gists = [
            np.concatenate([np.mean(x.gists[fold:laps:step], axis=0) for fold in folds])
            for x in entrants
        ]
        return gists, np.concatenate([self.judged[fold] for fold in folds])

    def _rank(self, entrants: Sequence[Entrant], laps: int) -> tuple[list[Entrant], float]:
        """Sets their shares of the best blend, and returns them by rank, with its cost."""
        gists, rows = self.gists(entrants, laps)
        shares, cost = best_blend(self.task, gists, rows, min(max(12, 2 * len(entrants)), 32))
        for entrant, share in zip(entrants, shares.tolist(), strict=True):
            entrant.share = share
        alone = np.array([self.task.cost(gist, rows) for gist in gists])
        return [entrants[index] for index in np.lexsort((alone, -shares))], cost

    def trial(self, recipe: Recipe, later_members: int) -> tuple[MLP, float]:
        """The recipe's network in the first lap, and its cost."""
        self._run([entrant := self.enter(recipe)], range(1), later_members)
        return entrant.nets[0], self.task.cost(entrant.gists[0], self.judged[0])

    def _affordable_networks(self) -> float:
        """About how many can train in the time that is left, by the time of a few rows."""
        if self.budget.seconds_left <= 0:
            return 0
        recipe, rows = self.enter(RECIPES[0]).recipe, slice(_TIMED_ROWS)
        (output, targets), inputs = self.task.goal(False), self.inputs[rows]
        net = recipe.network(self.encoder, output, 0)
        settings: dict[str, Any] = recipe.settings(self.rows) | {"epochs": 2, "progress": False}
        net.threads = 1
        try:
            first, second = net.fit(inputs, targets[rows], **settings).seconds
        except DivergenceError:
            return math.inf
        seconds = (second - first) * recipe.epochs_for(self.rows) * self.rows / len(inputs)
        return self.budget.seconds_left * self.budget.jobs / max(seconds, 1e-9)

    def _plan(self, finalists: int) -> tuple[tuple[int, ...], float]:
        """The field's sizes, and the share of their epochs that a time limit leaves the recipes."""
        networks = math.inf if self.budget.deadline is None else self._affordable_networks()
        plans = field_sizes(finalists), field_sizes(min(finalists, 2)), field_sizes(1)
        sizes = next((x for x in plans if networks >= _LEAST_HASTE * sum(x)), (1,) * FOLDS)
        return sizes, min(networks / sum(sizes), 1)

    def run(self, finalists: int, members: int) -> None:
        sizes, haste = self._plan(finalists)
        more = (RECIPES[x % len(RECIPES)].varied(self.rng) for x in range(len(RECIPES), sizes[0]))
        entrants = [self.enter(recipe) for recipe in (*RECIPES[: sizes[0]], *more)]
        for entrant in entrants if haste < 1 else ():
            epochs = max(round(haste * entrant.recipe.epochs_for(self.rows)), 1)
            entrant.recipe = dataclasses.replace(entrant.recipe, epochs=epochs)
        for laps in _STAGES:
            entrants = entrants[: sizes[laps.start]]
            self._run(entrants, laps, sum(sizes[laps.stop :]))
            entrants, _ = self._rank(entrants, laps.stop)
        self.leaders = entrants
        self._refit(self._seats(members))

    def _refit(self, counts: Mapping[Entrant, int]) -> None:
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
        nets = train_members(members, self.inputs, self.budget)
        for owner, member, (net, length, *_) in zip(owners, members, nets, strict=True):
            costs = [
                self.task.cost(x, self.judged[0]) for x in (self._gist(net, 0), owner.gists[0])
            ]
            if length >= member.length - 1e-9 and costs[0] <= costs[1]:
                owner.refitted.append(net)

    def search(self) -> None:
        """Until the deadline, relatives of the leaders challenge them."""
        self.leaders, best = self._rank(self.leaders, FOLDS)
        waited = 0
        for race in range(_MOST_RACES):
            if waited == _PATIENCE or self.budget.seconds_left <= 0:
                break
            winners = self._challenge(effort=min(2.0 + race, 4))
            leaders, cost = self._rank([*self.leaders, *winners], FOLDS)
            self.leaders = [
                x for place, x in enumerate(leaders) if x.share > 0 or place < len(self.leaders)
            ]
            if newcomers := [x for x in winners if x.share > 0]:
                self._refit(dict.fromkeys(newcomers, SEATS))
            best, waited = (cost, 0) if cost < best - 1e-4 * abs(best) else (best, waited + 1)

    def _challenge(self, effort: float) -> list[Entrant]:
        """The challengers that earned a share after each lap, and ran all the laps in time."""
        sizes = field_sizes(2)
        shares = np.array([x.share for x in self.leaders] + [0.03] * len(RECIPES))
        parents = [*(x.recipe for x in self.leaders), *RECIPES]
        drawn = self.rng.choice(len(parents), sizes[1], p=shares / shares.sum())
        entrants = [self.enter(parents[index].varied(self.rng, effort)) for index in drawn]
        for laps in _STAGES:
            self._run(entrants, laps, 0)
            if self.budget.seconds_left <= 0 and laps.stop < FOLDS:
                return []
            ranked, _ = self._rank([*self.leaders, *entrants], laps.stop)
            entrants = [x for x in ranked if x in entrants and x.share > 0][: sizes[-1]]
            if not entrants:
                break
        return entrants

    def weigh_constant(self) -> None:
        """Gives a constant a share of the blend, if the leaders are not clearly better."""
        if any(x.was_shrunk for x in self.leaders):
            self.cross_fit = None  # whose answers are from before that
        if self.cross_fit is not None:
            rows = self.folds.held_rows
            gist = self.task.gist(self.cross_fit.blends, rows)
        else:
            gists, rows = self.gists(self.leaders, FOLDS)
            gist = np.tensordot([x.share for x in self.leaders], gists, 1)
        self.constant_share = constant_share(self.task, gist, rows)

    def check_cross_fit(self) -> None:
        """Drops a cross-fit whose answers beat the leaders' own, which it should never flatter."""
        if self.cross_fit is not None:
            task, rows = self.task, self.folds.held_rows
            crossed, own = (
                task.cost(task.gist(x, rows), rows)
                for x in (self.cross_fit.answers, self.held_out(rows))
            )
            if crossed < own:
                self.cross_fit = None

    def _seats(self, count: int) -> dict[Entrant, int]:
        """Divides that many members among the leaders by their shares (Sainte-Laguë)."""
        seats = dict.fromkeys(self.leaders, 0)
        for _ in range(min(count, FOLDS * len(seats))):
            open_ = (x for x in seats if seats[x] < FOLDS)
            seats[max(open_, key=lambda x: (x.share + _LEAST_SHARE) / (2 * seats[x] + 1))] += 1
        return seats

    def ensemble(self, count: int) -> list[tuple[MLP, Recipe, float]]:
        """That many of the leaders' networks, with their weights.

        Those that saw all rows come first, and then those of each lap in turn. If the constant
        has a share, the last network gives it.
        """
        if not self.constant_share:
            return self._trained_members(count, 1.0)
        recipe = self.leaders[0].recipe
        net = recipe.network(self.encoder, self.task.goal(False)[0], 0)
        scale_outputs(net, self.task, 0.0)
        trained = self._trained_members(count - 1, 1 - self.constant_share)
        return [
            *trained,
            (net, dataclasses.replace(recipe, uses_effects=False), self.constant_share),
        ]

    def _trained_members(self, count: int, weight: float) -> list[tuple[MLP, Recipe, float]]:
        seats, laps = self._seats(count), itertools.cycle(range(FOLDS))
        total = sum(x.share + _LEAST_SHARE for x in seats if seats[x])
        return [
            (net, x.recipe, weight * (x.share + _LEAST_SHARE) / total / own)
            for x, own in seats.items()
            for net in itertools.islice(itertools.chain(x.refitted, (x.nets[i] for i in laps)), own)
        ]

    def answer(self, inputs: Array, laps: slice = slice(None)) -> Array:
        """The blend of the leaders' networks of those laps."""
        pairs = [
            (net, x.share / len(x.nets[laps]))
            for x in self.leaders
            for net in x.nets[laps]
            if x.share
        ]
        nets, weights = zip(*pairs, strict=True)
        found = blended(nets, weights, inputs, self.task.sizes)
        if self.constant_share:
            found += self.constant_share * (self.task.constant[0] - found)
        return found

    def held_out(self, rows: Array, inputs: Array | None = None) -> Array:
        """The leaders' blended answer for each row, from their networks that did not train on it.

        `inputs` may stand in for those of the rows.
        """
        inputs = self.inputs[rows] if inputs is None else inputs
        total, step = np.zeros((len(rows), self.task.width)), self.folds.number
        for fold in range(step):
            if len(places := np.flatnonzero(self.folds.of_row[rows] == fold)):
                total[places] = self.answer(inputs[places], slice(fold, None, step))
        return total
