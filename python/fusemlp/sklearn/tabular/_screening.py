"""Finds out whether a wide table is predicted better without its useless columns."""

from __future__ import annotations

import copy
import dataclasses

import numpy as np

from ..._data import Array
from ._race import Race
from ._recipe import RECIPES
from ._signals import Signals
from ._survey import Survey
from ._tasks import answer_of

# It is tried if there are this many that seem useless, and they are half of all.
_MANY_USELESS = 16
# A second look reads this many rows, answers, and columns that others may act together with.
_ROWS, _ANSWERS, _PARTNERS = 10_000, 32, 3


def _narrowed(race: Race, columns: list[int]) -> Race:
    narrow = copy.copy(race)
    narrow.encoder, places = race.encoder.narrowed(set(columns))
    narrow.inputs = race.inputs.take(places, 1)
    return narrow


def _leftovers(answers: Array, signals: Array, partners: Array) -> Array:
    """What a network's answers leave of the signals, and that times each partner."""
    terms = np.column_stack([answers[:, :_ANSWERS], np.ones(len(answers))])
    residuals = signals - terms @ np.linalg.lstsq(terms, signals, rcond=None)[0]
    factors = Signals.standardised(np.column_stack([answers[:, 0], partners]), None)
    return Signals.standardised(np.hstack([residuals, residuals[:, :1] * factors]), None)


def columns_to_keep(
    race: Race, signals: Array, telling: list[int], later_members: int
) -> list[int] | None:
    """None stands for all. `telling` is from all rows, so the trial must find its own."""
    encoder, useless = race.encoder, len(race.encoder.used) - len(telling)
    if useless < max(_MANY_USELESS, len(telling)):
        return None
    rows = np.flatnonzero(~race.folds.is_held(0))
    rows = rows[:: -(-len(rows) // _ROWS)]
    if not (columns := Survey.of(encoder, race.inputs, signals, rows).telling):
        return None
    recipe, narrow = dataclasses.replace(RECIPES[0], input_dropout=0), _narrowed(race, columns)
    net, cost = narrow.trial(recipe, later_members)
    # A network leaves less noise than the survey did, so weaker columns now stand out.
    answers = np.nan_to_num(answer_of(net, narrow.inputs[rows], race.task.sizes))
    partners = race.inputs[rows[:, None], [encoder.spans[x].inputs[0] for x in columns[:_PARTNERS]]]
    leftovers = _leftovers(answers, signals[rows], partners)
    second = Survey.of(encoder, race.inputs[rows], leftovers, np.arange(len(rows)))
    if more := [x for x in second.telling if x not in columns]:
        columns += more
        cost = min(cost, _narrowed(race, columns).trial(recipe, later_members)[1])
    is_better = cost < race.trial(RECIPES[0], later_members)[1]
    return sorted({*columns, *telling}) if is_better else None
