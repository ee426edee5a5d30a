"""Finds out whether a wide table is predicted better without its useless columns."""

from __future__ import annotations

import copy
import dataclasses
from typing import NamedTuple

import numpy as np

from ..._types import Array
from .._reading.deadlines import share_of
from .._reading.signals import Signals
from .crossfit import needs_cross_fit
from .race import Race
from .recipe import RECIPES
from .survey import Survey
from .tasks import answer_of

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


class Screening(NamedTuple):
    kept: list[int]
    # For each fold, the kept columns that would not have been found without its rows.
    owed: list[list[int]]


def screen(
    race: Race, signals: Array, survey: Survey, later_members: int, deadline: float | None
) -> Screening | None:
    """Chooses the columns to keep, or returns None to keep all.

    The `survey` is of all rows, so the trial on the first fold must make its own.
    """
    encoder, telling = race.encoder, survey.telling
    if not survey.is_whole or len(encoder.used) - len(telling) < max(_MANY_USELESS, len(telling)):
        return None
    rows = np.flatnonzero(~race.folds.is_held(0))
    rows = rows[:: -(-len(rows) // _ROWS)]
    training = race.inputs[: len(signals)]  # without the rows of X_val
    columns = Survey.of(encoder, training, signals, rows, share_of(deadline, 0.3)).telling
    if not columns:
        return None
    recipe, narrow = dataclasses.replace(RECIPES[0], input_dropout=0), _narrowed(race, columns)
    net, cost = narrow.trial(recipe, later_members)
    # A network leaves less noise than the survey did, so weaker columns now stand out.
    answers = np.nan_to_num(answer_of(net, narrow.inputs[rows], race.task.sizes))
    partners = race.inputs[rows[:, None], [encoder.spans[x].inputs[0] for x in columns[:_PARTNERS]]]
    inputs, leftovers = race.inputs[rows], _leftovers(answers, signals[rows], partners)
    second = Survey.of(encoder, inputs, leftovers, np.arange(len(rows)), share_of(deadline, 0.3))
    if more := [x for x in second.telling if x not in columns]:
        columns += more
        cost = min(cost, _narrowed(race, columns).trial(recipe, later_members)[1])
    if cost >= race.trial(RECIPES[0], later_members)[1]:
        return None
    kept = sorted({*columns, *telling})

    def owed_to(is_held: Array) -> list[int]:
        others = np.flatnonzero(~is_held)
        found = Survey.of(encoder, training, signals, others, None, kept).telling
        rest = [x for x in kept if x not in found]
        found = Survey.of(
            encoder, inputs, leftovers, np.flatnonzero(~is_held[rows]), None, rest
        ).telling
        return [x for x in rest if x not in found]

    folds = race.folds
    is_needed = folds.number > 1 and needs_cross_fit(race.task, folds)
    return Screening(kept, [owed_to(folds.is_held(x)) for x in range(folds.number) if is_needed])
