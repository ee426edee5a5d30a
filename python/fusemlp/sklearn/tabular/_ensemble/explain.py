"""Measures which columns matter: over all rows, and for each row."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..._types import Array
from .._encoder import Encoder
from .._reading.deadlines import seconds_left
from .race import Race
from .tasks import BLOCK_CELLS, row_blocks

# Importance comes from about this many predictions, within these numbers of rows.
_PREDICTIONS, _LEAST_ROWS, _MOST_ROWS = 20_000, 100, 2000
# This many columns are shuffled whatever the time.
_LEAST_COLUMNS = 16
# A few background rows are repeated to give at least this many orders of the columns.
_LEAST_STARTS = 32
# Such a function takes predictions, the inputs that gave them, and the rows' own inputs. It returns
# the predictions relative to the trend of the rows' own inputs, as the targets are.
Rebasing = Callable[[Array, Array, Array], Array]


def inputs_of(encoder: Encoder, index: int) -> list[int]:
    """Returns the inputs that depend on that column, its target encodings included."""
    places = encoder.spans[index].inputs
    for first, table, keys, _ in encoder.tables:
        if set(keys) & set(places):
            places += range(first, first + table.shape[1])
    return places


def input_owners(encoder: Encoder) -> Array:
    """Returns, for each input, the place of its column among the used columns."""
    owners = np.zeros(encoder.width, int)
    for place, span in enumerate(encoder.spans.values()):
        owners[span.inputs] = place
    return owners


def importances_of(
    race: Race,
    relevant: list[int],
    rng: np.random.RandomState,
    deadline: float | None,
    rebased: Rebasing | None = None,
) -> Array:
    """Returns each column's share of the rise in the held-out cost when it is shuffled.

    This is permutation importance (Breiman, 2001). The `relevant` columns are shuffled first, and
    any that the deadline leaves untried get zero.
    """
    encoder, task, held = race.encoder, race.task, race.folds.held_rows
    count = min(max(_PREDICTIONS // max(len(encoder.used), 1), _LEAST_ROWS), _MOST_ROWS)
    rows = rng.permutation(held)[: min(count, max(BLOCK_CELLS // task.width, _LEAST_ROWS))]
    inputs = race.inputs[rows]
    others = np.roll(inputs, 1, axis=0)

    def cost() -> float:
        found = race.held_out(rows, inputs)
        if rebased is not None:
            found = rebased(found, inputs, race.inputs[rows])
        return task.prediction_cost(found, rows)

    rises, usual = np.zeros(len(encoder.columns)), cost()
    for tried, index in enumerate(dict.fromkeys([*relevant, *encoder.used])):
        if tried >= _LEAST_COLUMNS and seconds_left(deadline) <= 0:
            break
        places = inputs_of(encoder, index)
        inputs[:, places], own = others[:, places], inputs[:, places]
        rises[index] = cost() - usual
        inputs[:, places] = own
    rises = np.nan_to_num(rises.clip(0))
    return rises / (rises.sum() or 1)


def contributions(
    encoder: Encoder, inputs: Array, background: Array, predict: Callable[[Array], Array]
) -> Array:
    """Returns (rows, columns, ...) Shapley values, by sampling (Štrumbelj and Kononenko, 2014).

    Each background row turns into the row one column at a time, in a random order and in the
    reverse. A column is credited with the change that it makes, so the credits add up exactly.
    """
    used, shape = encoder.used, predict(background[:1]).shape[1:]
    result = np.zeros((len(inputs), len(encoder.columns), *shape))
    owners, rng, steps = input_owners(encoder), np.random.RandomState(0), np.arange(len(used) + 1)
    # A path is a background row, and the step at which each column changes.
    starts = np.tile(background, (-(-_LEAST_STARTS // len(background)), 1))
    paths = [(start, rng.permutation(len(used))) for start in starts if used]
    paths += [(start, len(used) - 1 - order) for start, order in paths]
    width = len(steps) * max(encoder.width, int(np.prod(shape)))
    for rows in row_blocks(len(inputs), width, least=1):
        for start, order in paths:
            mixed = np.where(order[owners] < steps[:, None], inputs[rows, None], start)
            values = predict(encoder.fill_target_encodings(mixed.reshape(-1, encoder.width)))
            changes = np.diff(values.reshape(*mixed.shape[:2], *shape), axis=1)
            result[rows, used] += changes[:, order] / len(paths)
    return result
