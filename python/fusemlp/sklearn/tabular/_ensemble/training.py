"""Runs the steps of a tabular fit, from the user's table to the ensemble."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn.utils import check_random_state
from threadpoolctl import ThreadpoolController

from .... import _checks
from ...._train import Progress
from ....network import MLP
from ..._types import Array
from ..._workers import count_jobs
from .._arguments import GivenRows, overrides_of
from .._encoder import Encoder
from .._reading.target_columns import TargetColumns
from .._reading.target_encoding import find_target_encodings
from .additive import AdditiveFit
from .background import background_of
from .blend import Blend
from .copies import find_repeats
from .crossfit import CrossFit, needs_cross_fit
from .explain import Rebasing, importances_of, inputs_of
from .folds import FOLDS, Folds
from .jobs.members import Budget
from .jobs.scheduler import Scheduler
from .race import MEMBERS_PER_FINALIST, Race
from .recipes.portfolios import Portfolio
from .rows import MergedRows, rows_of
from .screening import screen
from .simplify import simplified
from .tasks import Multiclass, Regression, Task, row_blocks

_MOST_SEARCHED_MEMBERS = 60
# This many columns, the most relevant first, may get target encodings.
_MOST_KEYS = 64
# This share of a time limit is kept for the steps after the race.
_RESERVE = 0.08
# Each of these steps may take this share of the time that is left when it begins.
_COPIES_SHARE, _READING_SHARE, _ADDITIVE_SHARE = 0.5, 0.5, 0.3
# If the latest rows differ from the rest, their best epoch is early, but a refit must learn them.
# So with a `time_column`, it runs at least this share of the epochs.
LEAST_LENGTH = 0.6


class Training(GivenRows):
    """One fit of a tabular estimator.

    The estimator calls `read_weights`, `merge_copies`, `encode`, `train` and `fitted`, in that
    order. The steps work on three sets of rows. The given rows are those of X and then those of
    X_val. The used rows are what remains when copies are merged. The race has the used rows whose
    weight is not zero.
    """

    rows: MergedRows
    race: Race
    _importances: Array | None = None

    def __init__(self, estimator: Any, X: Any, X_val: Any, groups: Any) -> None:
        self._overrides, start = overrides_of(estimator), time.time()
        members, limit, shows_bar = estimator.n_members, estimator.time_limit, estimator.progress
        if members is not None:
            members = _checks.whole("n_members", members, least=2, most=1000)
        self._given_members: int | None = members
        shows_bar = None if shows_bar is None else _checks.flag("progress", shows_bar)
        if limit is None:
            self.deadline = race_ends = None
            self._progress = Progress(shows_bar, 1, "member")
        else:
            limit = _checks.number("time_limit", limit, above=0)
            self.deadline, race_ends = start + limit, start + (1 - _RESERVE) * limit
            self._progress = Progress(shows_bar, limit, "second")
        self.scheduler = Scheduler(count_jobs(estimator.n_jobs))
        self._budget = Budget(race_ends, self._progress, start)
        self.epochs: int | None = self._overrides.get("epochs")
        self.rng = check_random_state(estimator.random_state)
        super().__init__(estimator, X, X_val, groups)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Limits BLAS to one thread, since more would change its sums. Ends all jobs after."""
        blas = ThreadpoolController().select(user_api="blas")
        with (
            contextlib.closing(self._progress),
            contextlib.closing(self.scheduler),
            blas.limit(limits=1),
        ):
            yield

    def merge_copies(self, y: Array, weights: Array | None) -> MergedRows:
        """Chooses the rows that the fit uses. `y` holds classes if it is not of floats.

        Replicates become the groups, unless the user has said which rows to hold out together.
        """
        has_weight = np.ones(len(y), bool) if weights is None else weights > 0
        if not has_weight[: self.x_rows].any():
            raise ValueError("sample_weight or class_weight is zero for every row.")
        if self.val_rows and not has_weight[self.x_rows :].any():
            raise ValueError("sample_weight_val or class_weight is zero for every row of X_val.")
        if has_weight.sum() < 2:
            raise ValueError("Training needs at least 2 rows, but there is only 1 sample.")
        if self.timeline is not None:  # Copies share a time, so none can give another away.
            self.rows = MergedRows.of(np.arange(len(y)), None, self.x_rows, weights, None)
            return self.rows
        columns, groups = self.columns(), None if self.val_rows else self.groups
        deadline = self._deadline_for(_COPIES_SHARE)
        copies, replicates = find_repeats(columns, y, has_weight, self.x_rows, groups, deadline)
        classes = y if y.ndim == 1 and y.dtype.kind != "f" else None
        of_val = y[self.x_rows :][has_weight[self.x_rows :]]
        is_constant = bool(self.val_rows and (of_val == of_val[0]).all())
        self.rows = MergedRows.of(copies, replicates, self.x_rows, weights, classes, is_constant)
        if self.groups is None and replicates is not None and not self.rows.holds_out_val:
            self.groups = replicates[: self.x_rows]
        return self.rows

    def _deadline_for(self, share: float) -> float | None:
        """Returns the `time.monotonic()` by which that share of the remaining time is spent."""
        if self.deadline is None:
            return None
        return time.monotonic() + share * (self.deadline - time.time())

    def _target_columns(self, task: Task, rows: int) -> TargetColumns:
        """Returns the targets of the first used rows, which are those of X."""
        classes = task.classes if isinstance(task, Multiclass) else None
        weights = None if task.weights is None else task.weights[:rows]
        order = None if self.timeline is None else self.timeline.order
        return TargetColumns.of(task.targets[:rows], classes, weights, self._used_groups, order)

    def encode(self, task: Task) -> tuple[Encoder, Array]:
        """Fits the encoder, and returns it with the inputs of the used rows.

        Rows of zero weight are kept out of the race, since they could fill a whole fold.
        """
        y, weights = task.targets, task.weights
        self.has_weight = np.ones(len(y), bool) if weights is None else weights > 0
        self.counts = self.rows.counts[self.has_weight]
        of_x, of_val = np.split(self.rows.used, [self.rows.used.searchsorted(self.x_rows)])
        is_raced, groups = self.has_weight[: len(of_x)], self.groups
        if groups is not None:
            groups = np.unique(groups[of_x], return_inverse=True)[1]
            # From here on, the groups are those by which the race's folds are made.
            self.groups = None if self.rows.holds_out_val else groups[is_raced]
            if self.groups is not None and self.groups.min() == self.groups.max():
                raise ValueError("groups has only one group, so none can be held out.")
        self._used_groups, self._is_raced = groups, is_raced
        kinds, targets = self._estimator.column_types, self._target_columns(task, len(of_x))
        deadline = self._deadline_for(_READING_SHARE * len(of_x) / (len(of_x) + self.val_rows))
        table = self._table if len(of_x) == self.x_rows else rows_of(self._table, of_x)
        self._encoder, inputs = Encoder.fit_transform(
            table, kinds, targets, deadline, self.timeline, self.directions
        )
        if self.val_rows:
            inputs = np.vstack([inputs, self._read_validation()[of_val - self.x_rows]])
        self._inputs = inputs if self.has_weight.all() else inputs[self.has_weight]
        self._weightless = inputs[~self.has_weight]
        return self._encoder, inputs

    def _read_validation(self) -> Array:
        try:
            return self._encoder.transform(self._X_val, type(self._estimator).__name__)
        except (ValueError, TypeError) as error:
            error.args = (f"In X_val: {error}",)
            raise

    def _race_on(self, task: Task, folds: Folds) -> Race:
        data = self._encoder, self._inputs, task, folds
        return Race(*data, self.scheduler, self._budget, self.rng, self._overrides)

    def _add_target_encodings(
        self, additive: AdditiveFit, targets: TargetColumns, task: Task
    ) -> None:
        """Adds target encodings of the values, and pairs of values, that explain the residuals."""
        encoder, rows = self._encoder, len(additive.residuals)
        columns = list(dict.fromkeys([*additive.relevant, *encoder.used]))[:_MOST_KEYS]
        spans = [encoder.spans[index] for index in columns if index not in self.directions]
        keys = [x for span in spans for x in (*span.scaled, *span.codes)]
        if isinstance(task, Regression):
            # A value's own effect may be small, so it is measured on the residuals.
            targets = targets._replace(values=additive.residuals)
        if found := find_target_encodings(self._inputs[:rows], keys, additive.residuals, targets):
            self._encoder = encoder.with_target_encodings([encoding for encoding, _ in found])
            room = self._encoder.target_encoding_inputs
            self._inputs, self._weightless = (
                self._encoder.fill_target_encodings(
                    np.insert(x, [room.start] * (room.stop - room.start), 0, axis=1).copy()
                )
                for x in (self._inputs, self._weightless)
            )
            self._inputs[:rows, room] = np.hstack([own for _, own in found])

    def _without_columns(self, folds: Folds, leaked: list[list[int]]) -> Array:
        """Returns the inputs, with each fold's `leaked` columns taken from random other rows."""
        inputs = self._inputs.copy()
        others = self._inputs[np.random.RandomState(0).permutation(len(inputs))]
        for fold, columns in enumerate(leaked):
            places = [x for index in columns for x in inputs_of(self._encoder, index)]
            cells = np.ix_(folds.is_held(fold), np.array(places, int))
            inputs[cells] = others[cells]
        return inputs

    def _plan_race(self, portfolio: Portfolio) -> tuple[int, int]:
        """Sets the number of members. Returns those of the finalists and of the race's networks."""
        self._members = self._given_members or portfolio.members
        n_finalists = math.ceil(self._members / MEMBERS_PER_FINALIST)
        networks = sum(portfolio.candidates_per_split(n_finalists))
        if self.deadline is None:
            self._progress.total = networks + (0 if self.rows.holds_out_val else self._members)
        return n_finalists, networks

    def train(self, task: Task, least_length: float = LEAST_LENGTH) -> None:
        """Chooses the inputs, and runs the race. The task has the used rows.

        The refits may still be training when this returns. Only `ensemble` waits for them.
        """
        targets = self._target_columns(task, len(self._is_raced)).at(self._is_raced)
        task, values, rows = task.at(self.has_weight), targets.values, len(targets.values)
        if self.timeline is not None:
            self.reported = is_latest = self.timeline.is_latest(self.has_weight)
            folds = Folds.latest(is_latest[self.has_weight], least_length)
        elif self.rows.holds_out_val:
            folds = Folds.last(len(self._inputs) - rows, len(self._inputs))
        else:
            folds = Folds.stratified(task.strata, self.groups, self.rng)
        trials = self._race_on(task, folds)
        n_finalists, networks = self._plan_race(trials.portfolio)
        every_row, deadline = np.arange(rows), self._deadline_for(_ADDITIVE_SHARE)
        additive = AdditiveFit.of(self._encoder, self._inputs[:rows], values, every_row, deadline)
        deadline = self._deadline_for(1)
        screening = screen(trials, values, additive, networks, deadline)
        if screening is not None:
            self._encoder, places = self._encoder.select_columns(screening.kept)
            self._inputs = self._inputs.take(places, 1)
            self._weightless = self._weightless.take(places, 1)
        if self._budget.seconds_left > 0:
            self._add_target_encodings(additive, targets, task)
        self.race, self._relevant = self._race_on(task, folds), additive.relevant
        if needs_cross_fit(task, folds):
            self.race.cross_fit = CrossFit(task, folds, self.groups, len(self._encoder.used))
            if screening is not None and any(screening.leaked):
                self.race.cross_fit_inputs = self._without_columns(folds, screening.leaked)
        self._budget.done = 0
        self.race.find_finalists(n_finalists, self._members)
        if self.deadline is not None:
            self.race.search_variants()
        self.race.share_idle_cores()
        # X_val and the latest rows may differ from the rest, and favour a constant for that alone.
        if self.deadline is not None or (self.race.cross_fit is not None and folds.number > 1):
            self.race.weigh_constant()
        self.race.drop_lucky_cross_fit()
        self._plan_ensemble()

    def _plan_ensemble(self) -> None:
        """Sets the number of members, and drops the target encodings if no member uses them."""
        race = self.race
        if self._given_members is None and self.deadline is not None:
            blended = sum(x.share > 0 for x in race.finalists)
            self._members = min(max(FOLDS * blended, self._members), _MOST_SEARCHED_MEMBERS)
        encoder, unused = race.encoder, slice(0, 0)
        if not any(x.recipe.uses_encodings for x in race.members_by_finalist(self._members)):
            encoder, unused = encoder.with_target_encodings([]), encoder.target_encoding_inputs
        self.final_encoder, self.final_inputs, self._unused = encoder, race.inputs, unused
        if unused.stop > unused.start:
            self.final_inputs = np.delete(race.inputs, unused, 1)

    def measure_importances(self, rebased: Rebasing | None = None) -> Array:
        """Returns each column's importance, which is computed once and needs no refit."""
        if self._importances is None:
            deadline = self._deadline_for(0.5)
            self._importances = importances_of(
                self.race, self._relevant, self.rng, deadline, rebased
            )
        return self._importances

    @functools.cached_property
    def ensemble(self) -> tuple[list[MLP], list[float]]:
        """The members and their weights."""
        nets, weights = self.race.ensemble(self._members)
        return [simplified(net, self._unused) for net in nets], weights

    def for_every_row(self, reported: Array) -> Array:
        """Returns the held-out predictions, with NaN for the rows before the latest ones."""
        if self.timeline is None:
            return reported
        padded = np.full((self.x_rows, *reported.shape[1:]), np.nan)
        padded[self.reported] = reported
        return padded

    def last_budget(self) -> Budget:
        """Returns the budget for the networks that are trained after the race."""
        return dataclasses.replace(self._budget, deadline=self.deadline, progress=None)

    def held_out_blocks(self) -> Iterator[tuple[Array, Array, int | None]]:
        """Yields used rows, and their predictions from networks that did not train on them.

        The third item is the rows' part of the cross-fit, if they have one.
        """
        race, cross_fit = self.race, self.race.cross_fit
        width = max(race.task.width, race.encoder.width)
        held = race.folds.held_rows
        used = np.flatnonzero(self.has_weight)[held]
        if cross_fit is None:
            for block in row_blocks(len(held), width):
                yield used[block], race.held_out(held[block]), None
        else:
            parts = cross_fit.part_of[held]
            for part in np.unique(parts).tolist():
                yield used[parts == part], cross_fit.predictions[parts == part], part
        weightless = np.flatnonzero(~self.has_weight)
        for block in row_blocks(len(weightless), width):
            yield weightless[block], race.predict(self._weightless[block]), None

    def fitted(self, finish: Callable[[Array, Array], Array]) -> dict[str, Any]:
        """Returns the fitted attributes that both estimators have.

        `finish` turns the blended predictions and their inputs into what `explain` accounts for.
        """
        race, encoder, importances = self.race, self.final_encoder, self.measure_importances()
        members, weights = self.ensemble
        blend = Blend(members, weights)

        def predict(inputs: Array) -> Array:
            return finish(blend.predict(inputs, race.task.log_link), inputs)

        background = background_of(
            encoder, self.final_inputs, self.counts, importances, predict, self.rng
        )
        return {
            "_encoder": encoder,
            "members_": members,
            "member_weights_": np.array(weights),
            "feature_importances_": importances,
            "_background": background,
        }
