"""Finds out whether a wide table is predicted better without its useless columns."""

from __future__ import annotations

import copy
import math
from typing import NamedTuple

import numpy as np

from ..._types import Array
from .._reading.deadlines import partial_deadline
from .._reading.target_columns import standardised
from .additive import AdditiveFit
from .crossfit import needs_cross_fit
from .race import Race
from .recipes.recipe import Recipe
from .tasks import network_predictions

# Screening is tried if this many columns seem useless, and they are at least half of all.
_MANY_USELESS = 16
# The second selection reads at most this many rows and outputs of a network, and looks for
# interactions with this many columns.
_ROWS, _OUTPUTS, _PARTNERS = 10_000, 32, 3


def _narrowed(race: Race, columns: list[int]) -> Race:
    """Returns a copy of the race that has only those columns."""
    narrow = copy.copy(race)
    narrow.encoder, places = race.encoder.select_columns(set(columns))
    narrow.inputs = race.inputs.take(places, 1)
    return narrow


def _residual_targets(predictions: Array, targets: Array, partners: Array) -> Array:
    """Returns the targets' residuals after the predictions, and their products with `partners`."""
    terms = np.column_stack([predictions[:, :_OUTPUTS], np.ones(len(predictions))])
    residuals = targets - terms @ np.linalg.lstsq(terms, targets, rcond=None)[0]
    factors = standardised(np.column_stack([predictions[:, 0], partners]))
    return standardised(np.hstack([residuals, residuals[:, :1] * factors]))


class Screening(NamedTuple):
    """The columns that screening keeps."""

    kept: list[int]
    # Each fold's list has the kept columns that would not have been selected without its rows.
    leaked: list[list[int]]


def screen(
    race: Race, targets: Array, additive: AdditiveFit, later_networks: int, deadline: float | None
) -> Screening | None:
    """Chooses the columns to keep, or returns None to keep all.

    A network with the selected columns must beat one with all columns on the first fold. `additive`
    has seen that fold, so the columns for this comparison are selected again without it.
    """
    encoder, relevant = race.encoder, additive.relevant
    useless = len(encoder.used) - len(relevant)
    if not additive.is_complete or useless < max(_MANY_USELESS, len(relevant)):
        return None
    rows = np.flatnonzero(~race.folds.is_held(0))
    rows = rows[:: math.ceil(len(rows) / _ROWS)]
    training = race.inputs[: len(targets)]  # without the rows of X_val
    first = AdditiveFit.of(encoder, training, targets, rows, partial_deadline(deadline, 0.3))
    if not (columns := first.relevant):
        return None
    recipe, narrow = Recipe(input_dropout=0), _narrowed(race, columns)
    trial = narrow.start_trial(recipe, later_networks, at_once=2)
    with_all = race.start_trial(Recipe(), later_networks, at_once=2)
    cost, net = narrow.trial_cost(trial), trial.nets[0]
    # A network leaves less noise than the additive model does, so weaker columns now stand out.
    predictions = np.nan_to_num(network_predictions(net, narrow.inputs[rows], race.task.log_link))
    partners = race.inputs[rows[:, None], [encoder.spans[x].inputs[0] for x in columns[:_PARTNERS]]]
    inputs, residuals = race.inputs[rows], _residual_targets(predictions, targets[rows], partners)
    deadline = partial_deadline(deadline, 0.3)
    second = AdditiveFit.of(encoder, inputs, residuals, np.arange(len(rows)), deadline)
    if more := [x for x in second.relevant if x not in columns]:
        columns += more
        wider = _narrowed(race, columns)
        cost = min(cost, wider.trial_cost(wider.start_trial(recipe, later_networks)))
    if cost >= race.trial_cost(with_all):
        return None
    kept = sorted({*columns, *relevant})

    def leaked_by(is_held: Array) -> list[int]:
        others = np.flatnonzero(~is_held)
        found = AdditiveFit.of(encoder, training, targets, others, None, kept).relevant
        rest = [x for x in kept if x not in found]
        others = np.flatnonzero(~is_held[rows])
        found = AdditiveFit.of(encoder, inputs, residuals, others, None, rest).relevant
        return [x for x in rest if x not in found]

    folds = race.folds
    is_needed = folds.number > 1 and needs_cross_fit(race.task, folds)
    leaked = [leaked_by(folds.is_held(x)) for x in range(folds.number)] if is_needed else []
    return Screening(kept, leaked)
