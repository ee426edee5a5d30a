"""One fit, from the checked table to the ensemble."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn.utils import check_random_state
from threadpoolctl import ThreadpoolController

from .... import _checks
from ...._data import as_sample_weight, relative
from ...._train import Progress
from ..._types import Array
from .._encoder import Encoder
from .._reading.table import read_table
from .._reading.target_columns import TargetColumns
from .._reading.target_encoding import find_target_encodings
from .additive import AdditiveFit
from .background import background_of
from .copies import find_copies
from .crossfit import CrossFit, needs_cross_fit
from .explain import importances_of, inputs_of
from .folds import FOLDS, Folds, group_numbers
from .members import Budget, count_jobs
from .race import MEMBERS_PER_FINALIST, Race, candidates_per_split
from .rows import MergedRows, rows_of, stacked_columns
from .screening import screen
from .simplify import simplified
from .tasks import BLOCK_BYTES, Task, blended_predictions

_USUAL_MEMBERS, _MOST_SEARCHED_MEMBERS = 6, 60
# The columns, the most relevant first, that may get effects.
_MOST_KEYS = 64
# The share of a time limit that is kept for what follows the race.
_RESERVE = 0.08
# The most that each of these steps may take of the time that is left when it begins.
_COPIES_SHARE, _READING_SHARE, _ADDITIVE_SHARE = 0.5, 0.5, 0.3


def _overrides(owner: Any) -> dict[str, Any]:
    """The parameters that the user has set, as fields of every recipe."""

    def sizes(name: str, given: Any) -> tuple[int, ...]:
        if np.ndim(given) > 1 or np.size(given) == 0:
            raise ValueError(f"{name} must list the units of each layer, not be {given!r}.")
        return tuple(_checks.whole(name, x, most=2**24) for x in np.atleast_1d(given).tolist())

    rules: dict[str, tuple[str, Callable[[str, Any], Any]]] = {
        "epochs": ("epochs", _checks.whole),
        "hidden_layer_sizes": ("units", sizes),
        "learning_rate": ("rate", functools.partial(_checks.number, above=0)),
        "dropout": ("dropout", functools.partial(_checks.number, least=0, below=1)),
        "weight_decay": ("decay", functools.partial(_checks.number, least=0)),
    }
    given = {name: getattr(owner, name) for name in rules}
    return {
        x: check(name, given[name]) for name, (x, check) in rules.items() if given[name] is not None
    }


class Training:
    """The given rows are those of X and then those of X_val.

    `merge_copies` chooses the used rows among them, and the race has those that have weight.
    """

    rows: MergedRows
    race: Race

    def __init__(self, owner: Any, X: Any, X_val: Any, groups: Any) -> None:
        self._owner, self._overrides, start = owner, _overrides(owner), time.time()
        self._members, limit = owner.n_members, owner.time_limit
        if self._members is not None:
            self._members = _checks.whole("n_members", self._members, least=2, most=1000)
        self._seats = self._members or _USUAL_MEMBERS
        self._n_finalists = -(-self._seats // MEMBERS_PER_FINALIST)
        wanted = None if owner.progress is None else _checks.flag("progress", owner.progress)
        refits = self._seats * (X_val is None)
        self.deadline = None
        progress = Progress(wanted, sum(candidates_per_split(self._n_finalists)) + refits, "member")
        if limit is not None:
            limit = _checks.number("time_limit", limit, above=0)
            self.deadline, progress = start + limit, Progress(wanted, limit, "second")
        race_ends = limit and start + (1 - _RESERVE) * limit
        self._budget = Budget(count_jobs(owner.n_jobs), race_ends, progress, start)
        self.rng = check_random_state(owner.random_state)
        self._table, self._X_val = read_table(X), X_val
        self._validation = None if X_val is None else read_table(X_val, self._table.labels)
        self.x_rows, self.val_rows = (
            self._table.rows,
            self._validation.rows if self._validation else 0,
        )
        self.groups = None if groups is None else group_numbers(groups, self.x_rows)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        assert self._budget.progress is not None
        with (
            contextlib.closing(self._budget.progress),
            # BLAS threads would compete with the members, and their number can change a sum.
            ThreadpoolController().select(user_api="blas").limit(limits=1),
        ):
            yield

    def weights_of(self, sample_weight: Any, sample_weight_val: Any) -> Array | None:
        if sample_weight_val is not None and not self.val_rows:
            raise ValueError("sample_weight_val needs X_val and y_val.")
        if sample_weight is None and sample_weight_val is None:
            return None
        parts = [(sample_weight, self.x_rows, "sample_weight")]
        parts += [(sample_weight_val, self.val_rows, "sample_weight_val")] * (self.val_rows > 0)
        weights = [
            np.ones(n) if x is None else relative(as_sample_weight(x, n, name))
            for x, n, name in parts
        ]
        return np.concatenate(weights)

    def merge_copies(self, y: Array, weights: Array | None) -> MergedRows:
        """Chooses the rows that the fit uses. `y` holds classes if it is not of floats."""
        has_weight = np.ones(len(y), bool) if weights is None else weights > 0
        if not has_weight[: self.x_rows].any():
            raise ValueError("sample_weight or class_weight is zero for every row.")
        if self.val_rows and not has_weight[self.x_rows :].any():
            raise ValueError("sample_weight_val or class_weight is zero for every row of X_val.")
        if has_weight.sum() < 2:
            raise ValueError("Training needs at least 2 rows, but there is only 1 sample.")
        columns = stacked_columns(self._table, self._validation, self._owner.column_types)
        groups = None if self.val_rows else self.groups
        copies = find_copies(
            columns, y, has_weight, self.x_rows, groups, self._deadline_for(_COPIES_SHARE)
        )
        classes = y if y.ndim == 1 and y.dtype.kind != "f" else None
        self.rows = MergedRows.of(copies, self.x_rows, weights, classes)
        return self.rows

    def _deadline_for(self, share: float) -> float | None:
        """Returns the `time.monotonic()` by which that share of the remaining time is spent."""
        if self.deadline is None:
            return None
        return time.monotonic() + share * (self.deadline - time.time())

    def prepare(self, y: Array, classes: int | None, weights: Array | None) -> Array | slice:
        """Learns to read the used rows. Returns those with weight: others could fill a fold."""
        self.has_weight = np.ones(len(y), bool) if weights is None else weights > 0
        of_x, of_val = np.split(self.rows.used, [self.rows.used.searchsorted(self.x_rows)])
        first, groups = self.has_weight[: len(of_x)], self.groups
        if groups is not None:
            groups = np.unique(groups[of_x], return_inverse=True)[1]
            self.groups = groups[first]
            if not self.rows.is_validated and self.groups.min() == self.groups.max():
                raise ValueError("groups has only one group, so none can be held out.")
        own_weights = None if weights is None else weights[: len(of_x)]
        signals = TargetColumns.of(y[: len(of_x)], classes, own_weights, groups)
        self._is_real = classes is None and y.dtype.kind == "f"
        kinds = self._owner.column_types
        deadline = self._deadline_for(_READING_SHARE * len(of_x) / (len(of_x) + self.val_rows))
        table = self._table if len(of_x) == self.x_rows else rows_of(self._table, of_x)
        self._encoder, self._inputs = Encoder.fit_transform(table, kinds, signals, deadline)
        if self.val_rows:
            self._inputs = np.vstack([self._inputs, self._read_validation()[of_val - self.x_rows]])
        self._signals, self._unweighted = signals.at(first), self._inputs[~self.has_weight]
        self.counts = self.rows.counts[self.has_weight]
        if self.has_weight.all():
            return slice(None)
        self._inputs = self._inputs[self.has_weight]
        return self.has_weight

    def _read_validation(self) -> Array:
        try:
            return self._encoder.transform(self._X_val, type(self._owner).__name__)
        except (ValueError, TypeError) as error:
            error.args = (f"In X_val: {error}",)
            raise

    def _race_on(self, task: Task, folds: Folds) -> Race:
        return Race(
            self._encoder, self._inputs, task, folds, self._budget, self.rng, self._overrides
        )

    def _add_effects(self, additive: AdditiveFit) -> None:
        """A number's mean comes from what the additive left, since its own effect may be small."""
        encoder, signals, rows = self._encoder, self._signals, len(additive.residuals)
        columns = list(dict.fromkeys([*additive.relevant, *encoder.used]))[:_MOST_KEYS]
        keys = [
            x
            for index in columns
            for x in (*encoder.spans[index].scaled, *encoder.spans[index].codes)
        ]
        if self._is_real:
            signals = signals._replace(values=additive.residuals)
        if found := find_target_encodings(self._inputs[:rows], keys, additive.residuals, signals):
            self._encoder = encoder.with_target_encodings([effect for effect, _ in found])
            room = self._encoder.target_encoding_inputs
            self._inputs, self._unweighted = (
                self._encoder.fill_target_encodings(
                    np.insert(x, [room.start] * (room.stop - room.start), 0, axis=1).copy()
                )
                for x in (self._inputs, self._unweighted)
            )
            self._inputs[:rows, room] = np.hstack([own for _, own in found])

    def _without_columns(self, folds: Folds, leaked: list[list[int]]) -> Array:
        """The inputs, with the listed columns of each fold's rows taken from other rows."""
        inputs = self._inputs.copy()
        others = self._inputs[np.random.RandomState(0).permutation(len(inputs))]
        for fold, columns in enumerate(leaked):
            places = [x for index in columns for x in inputs_of(self._encoder, index)]
            cells = np.ix_(folds.is_held(fold), np.array(places, int))
            inputs[cells] = others[cells]
        return inputs

    def train(self, task: Task) -> None:
        """The task has the rows that `prepare` kept."""
        signals, groups = self._signals.values, None if self.rows.is_validated else self.groups
        rows = len(signals)
        if self.rows.is_validated:
            folds = Folds.last(len(self._inputs) - rows, len(self._inputs))
        else:
            folds = Folds.stratified(task.strata, groups, self.rng)
        deadline = self._deadline_for(_ADDITIVE_SHARE)
        additive = AdditiveFit.of(
            self._encoder, self._inputs[:rows], signals, np.arange(rows), deadline
        )
        later = sum(candidates_per_split(self._n_finalists))
        screening = screen(
            self._race_on(task, folds), signals, additive, later, self._deadline_for(1)
        )
        if screening is not None:
            self._encoder, places = self._encoder.select_columns(set(screening.kept))
            self._inputs, self._unweighted = (
                self._inputs.take(places, 1),
                self._unweighted.take(places, 1),
            )
        if self._budget.seconds_left > 0:
            self._add_effects(additive)
        self.race, self._relevant = self._race_on(task, folds), additive.relevant
        if needs_cross_fit(task, folds):
            self.race.cross_fit = CrossFit(task, folds, groups)
            if screening is not None and any(screening.leaked):
                self.race.held_inputs = self._without_columns(folds, screening.leaked)
        self._budget.done = 0
        self.race.run(self._n_finalists, self._seats)
        if self.deadline is not None:
            self.race.search()
        # X_val may differ from X on purpose, so it does not decide against a model that had time.
        if self.deadline is not None or (self.race.cross_fit is not None and folds.number > 1):
            self.race.weigh_constant()
        self.race.check_cross_fit()

    @property
    def epochs(self) -> int | None:
        """The number of epochs that the user set, if any."""
        return self._overrides.get("epochs")

    def last_budget(self) -> Budget:
        """The budget for the networks that are trained after the race."""
        return dataclasses.replace(self._budget, deadline=self.deadline, progress=None)

    @property
    def reported(self) -> slice:
        """The given rows that get held-out predictions: those of X_val, or else those of X."""
        return slice(self.x_rows if self.val_rows else 0, None)

    def held_out_blocks(self) -> Iterator[tuple[Array, Array, int | None]]:
        """Yields used rows, and their predictions from networks that did not train on them.

        The third item is the rows' part of the cross-fit, if they have one.
        """
        race, cross_fit = self.race, self.race.cross_fit
        size = max(64, BLOCK_BYTES // 8 // max(race.task.width, race.encoder.width))
        held = race.folds.held_rows
        used = np.flatnonzero(self.has_weight)[held]
        if cross_fit is None:
            for block in (slice(x, x + size) for x in range(0, len(held), size)):
                yield used[block], race.held_out(held[block]), None
        else:
            parts = cross_fit.part_of[held]
            for part in np.unique(parts).tolist():
                yield used[parts == part], cross_fit.predictions[parts == part], part
        unweighted = np.flatnonzero(~self.has_weight)
        for block in (slice(x, x + size) for x in range(0, len(unweighted), size)):
            yield unweighted[block], race.predict(self._unweighted[block]), None

    def fitted(self, finish: Callable[[Array], Array]) -> dict[str, Any]:
        """The attributes that both estimators have. Effects that no member uses are dropped.

        `finish` turns the blended predictions into what `explain` accounts for.
        """
        race, count = self.race, self._members
        if count is None:
            leaders = sum(x.share > 0 for x in race.finalists)
            count = (
                _USUAL_MEMBERS
                if self.deadline is None
                else min(max(FOLDS * leaders, _USUAL_MEMBERS), _MOST_SEARCHED_MEMBERS)
            )
        nets, recipes, weights = zip(*race.ensemble(count), strict=True)
        encoder, unused = race.encoder, slice(0, 0)
        if not any(x.uses_effects for x in recipes):
            encoder, unused = encoder.with_target_encodings([]), encoder.target_encoding_inputs
        self.final_encoder, self.final_inputs = encoder, race.inputs
        if unused.stop > unused.start:
            self.final_inputs = np.delete(race.inputs, unused, 1)
        members = [simplified(net, unused) for net in nets]

        def predict(inputs: Array) -> Array:
            return finish(blended_predictions(members, weights, inputs, race.task.log_link))

        importances = importances_of(race, self._relevant, self.rng, self._deadline_for(0.5))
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
