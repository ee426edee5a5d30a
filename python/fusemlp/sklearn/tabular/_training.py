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

from ... import _checks
from ..._data import BLOCK_BYTES, Array, as_sample_weight, relative
from ..._engine import one_blas_thread
from ..._train import Progress
from ._effects import find_effects
from ._encoder import Encoder
from ._explain import background_of, importances_of
from ._folds import FOLDS, Folds, group_numbers
from ._lean import lean
from ._members import Budget, count_jobs
from ._race import SEATS, Race, field_sizes
from ._screening import columns_to_keep
from ._signals import Signals
from ._survey import Survey
from ._table import read_table
from ._tasks import Task

_USUAL_MEMBERS, _MOST_SEARCHED_MEMBERS = 6, 60
# The columns, the most telling first, that may get effects.
_MOST_KEYS = 64
# The share of a time limit that is kept for what follows the race.
_RESERVE = 0.08


def _overrides(owner: Any) -> dict[str, Any]:
    """The parameters that the user has set, as fields of every recipe."""

    def sizes(name: str, given: Any) -> tuple[int, ...]:
        if np.ndim(given) > 1 or np.size(given) == 0:
            raise ValueError(f"{name} must list the units of each layer, not be {given!r}.")
        return tuple(_checks.width(name, x) for x in np.atleast_1d(given).tolist())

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
    """Its rows are those of X and then those of X_val, until `prepare` drops any without weight."""

    race: Race

    def __init__(self, owner: Any, X: Any, X_val: Any, groups: Any) -> None:
        self._owner, self._overrides, start = owner, _overrides(owner), time.time()
        self._members, limit = owner.n_members, owner.time_limit
        if self._members is not None:
            self._members = _checks.whole("n_members", self._members, least=2, most=1000)
        self._seats = self._members or _USUAL_MEMBERS
        self._finalists = -(-self._seats // SEATS)
        wanted = None if owner.progress is None else _checks.flag("progress", owner.progress)
        refits = self._seats * (X_val is None)
        self.deadline = None
        progress = Progress(wanted, sum(field_sizes(self._finalists)) + refits, "member")
        if limit is not None:
            limit = _checks.number("time_limit", limit, above=0)
            self.deadline, progress = start + limit, Progress(wanted, limit, "second")
        race_ends = limit and start + (1 - _RESERVE) * limit
        self._budget = Budget(count_jobs(owner.n_jobs), race_ends, progress, start)
        self.rng = check_random_state(owner.random_state)
        self._table, self._X_val = read_table(X), X_val
        self.rows, self.own_rows = self._table.rows, 0 if X_val is None else read_table(X_val).rows
        self.groups = None if groups is None else group_numbers(groups, self.rows)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        assert self._budget.progress is not None
        with (
            contextlib.closing(self._budget.progress),
            one_blas_thread(),
        ):
            yield

    def weights_of(self, sample_weight: Any, sample_weight_val: Any) -> Array | None:
        if sample_weight_val is not None and not self.own_rows:
            raise ValueError("sample_weight_val needs X_val and y_val.")
        if sample_weight is None and sample_weight_val is None:
            return None
        parts = [(sample_weight, self.rows, "sample_weight")]
        parts += [(sample_weight_val, self.own_rows, "sample_weight_val")] * (self.own_rows > 0)
        weights = [
            np.ones(n) if x is None else relative(as_sample_weight(x, n, name))
            for x, n, name in parts
        ]
        return np.concatenate(weights)

    def prepare(self, y: Array, classes: int | None, weights: Array | None) -> Array | slice:
        """Learns to read the table. Returns the rows that have weight: others could fill a fold."""
        has_weight = np.ones(len(y), bool) if weights is None else weights > 0
        first = has_weight[: self.rows]
        if not first.any():
            raise ValueError("sample_weight or class_weight is zero for every row.")
        if self.own_rows and not has_weight[self.rows :].any():
            raise ValueError("sample_weight_val or class_weight is zero for every row of X_val.")
        if has_weight.sum() < 2:
            raise ValueError("Training needs at least 2 rows, but there is only 1 sample.")
        own_weights = None if weights is None else weights[: self.rows]
        signals = Signals.of(y[: self.rows], classes, own_weights, self.groups)
        self._is_real = classes is None and y.dtype.kind == "f"
        self._encoder, self._inputs = Encoder.fit_transform(
            self._table, self._owner.column_types, signals
        )
        if self.own_rows:
            self._inputs = np.vstack([self._inputs, self._read_validation()])
        self._signals, self.has_weight = signals.at(first), has_weight
        self._idle = self._inputs[~has_weight]
        if self.groups is not None:
            self.groups = self.groups[first]
            if not self.own_rows and self.groups.min() == self.groups.max():
                raise ValueError("groups has only one group, so none can be held out.")
        if has_weight.all():
            return slice(None)
        self._inputs = self._inputs[has_weight]
        return has_weight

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

    def _add_effects(self, survey: Survey) -> None:
        """A number's mean comes from what the survey left, since its own effect may be small."""
        encoder, signals, rows = self._encoder, self._signals, len(survey.residuals)
        columns = list(dict.fromkeys([*survey.telling, *encoder.used]))[:_MOST_KEYS]
        keys = [
            x
            for index in columns
            for x in (*encoder.spans[index].scaled, *encoder.spans[index].codes)
        ]
        if self._is_real:
            signals = signals._replace(values=survey.residuals)
        if found := find_effects(self._inputs[:rows], keys, survey.residuals, signals):
            self._encoder = encoder.with_effects([effect for effect, _ in found])
            room = self._encoder.effect_inputs
            self._inputs, self._idle = (
                self._encoder.fill_effects(
                    np.insert(x, [room.start] * (room.stop - room.start), 0, axis=1).copy()
                )
                for x in (self._inputs, self._idle)
            )
            self._inputs[:rows, room] = np.hstack([own for _, own in found])

    def train(self, task: Task) -> None:
        """The task has the rows that `prepare` kept."""
        rows = len(self._signals.values)
        if self.own_rows:
            folds = Folds.last(len(self._inputs) - rows, len(self._inputs))
        else:
            folds = Folds.dealt(task.strata, self.groups, self.rng)
        survey = Survey.of(
            self._encoder, self._inputs[:rows], self._signals.values, np.arange(rows)
        )
        later = sum(field_sizes(self._finalists))
        if kept := columns_to_keep(
            self._race_on(task, folds), self._signals.values, survey.telling, later
        ):
            self._encoder, places = self._encoder.narrowed(set(kept))
            self._inputs, self._idle = self._inputs.take(places, 1), self._idle.take(places, 1)
        self._add_effects(survey)
        self.race = self._race_on(task, folds)
        self._budget.done = 0
        self.race.run(self._finalists, self._seats)
        if self.deadline is not None:
            self.race.search()

    @property
    def epochs(self) -> int | None:
        """The user's."""
        return self._overrides.get("epochs")

    def last_budget(self) -> Budget:
        """For what is trained after the race."""
        return dataclasses.replace(self._budget, deadline=self.deadline, progress=None)

    def held_out_blocks(self) -> Iterator[tuple[Array, Array]]:
        """Rows of X, or of X_val, and their answers from networks that did not train on them."""
        race, size = (
            self.race,
            max(64, BLOCK_BYTES // 8 // max(self.race.task.width, self.race.encoder.width)),
        )
        first_row, held = self.rows if self.own_rows else 0, race.folds.held_rows
        given = np.flatnonzero(self.has_weight)[held] - first_row
        for first in range(0, len(held), size):
            yield given[first : first + size], race.held_out(held[first : first + size])
        idle = np.flatnonzero(~self.has_weight) - first_row
        for first in range(np.count_nonzero(idle < 0), len(idle), size):
            yield idle[first : first + size], race.answer(self._idle[first : first + size])

    def fitted(self) -> dict[str, Any]:
        """The attributes that both estimators have. Effects that no member uses are dropped."""
        race, count = self.race, self._members
        if count is None:
            leaders = sum(x.share > 0 for x in race.leaders)
            count = (
                _USUAL_MEMBERS
                if self.deadline is None
                else min(max(FOLDS * leaders, _USUAL_MEMBERS), _MOST_SEARCHED_MEMBERS)
            )
        nets, recipes, weights = zip(*race.ensemble(count), strict=True)
        encoder, unused = race.encoder, slice(0, 0)
        if not any(x.uses_effects for x in recipes):
            encoder, unused = encoder.with_effects([]), encoder.effect_inputs
        self.final_encoder, self.final_inputs = encoder, race.inputs
        if unused.stop > unused.start:
            self.final_inputs = np.delete(race.inputs, unused, 1)
        return {
            "_encoder": encoder,
            "members_": [lean(net, unused) for net in nets],
            "member_weights_": np.array(weights),
            "feature_importances_": importances_of(race, self.rng),
            "_background": background_of(encoder, self.final_inputs, self.rng),
        }
