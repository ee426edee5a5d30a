"""Which columns matter: over all rows, and for each one."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..._types import Array
from .._encoder import Encoder
from .._reading.deadlines import seconds_left
from .race import Race
from .tasks import BLOCK_BYTES

# Importance comes from about this many predictions, within these numbers of rows.
_PREDICTIONS, _LEAST_ROWS, _MOST_ROWS = 20_000, 100, 2000
# This many columns are shuffled whatever the time.
_LEAST_COLUMNS = 16


def inputs_of(encoder: Encoder, index: int) -> list[int]:
    """The inputs that depend on that column, with those of its effects."""
    places = encoder.spans[index].inputs
    for first, table, keys, _ in encoder.tables:
        places += range(first, first + table.shape[1]) if set(keys) & set(places) else ()
    return places


def importances_of(
    race: Race, relevant: list[int], rng: np.random.RandomState, deadline: float | None
) -> Array:
    """Each column's share of the rise in the held-out cost when it is shuffled (Breiman, 2001).

    The `relevant` columns come first, and any that the deadline leaves untried get zero.
    """
    encoder, task, held = race.encoder, race.task, race.folds.held_rows
    count = min(max(_PREDICTIONS // max(len(encoder.used), 1), _LEAST_ROWS), _MOST_ROWS)
    rows = rng.permutation(held)[: min(count, max(BLOCK_BYTES // 8 // task.width, _LEAST_ROWS))]
    inputs = race.inputs[rows]
    others = np.roll(inputs, 1, axis=0)

    def cost() -> float:
        return task.cost(task.reduce(race.held_out(rows, inputs), rows), rows)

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
    """(rows, columns, ...): Shapley values, by sampling (Štrumbelj and Kononenko, 2014).

    Each background row turns into the row one column at a time, in a random order and in the
    reverse. A column is credited with the change that it makes, so the credits add up exactly.
    """
    used, shape = encoder.used, predict(background[:1]).shape[1:]
    result = np.zeros((len(inputs), len(encoder.columns), *shape))
    owner = np.zeros(encoder.width, int)  # each input's place among the used columns
    for place, span in enumerate(encoder.spans.values()):
        owner[span.inputs] = place
    rng, steps = np.random.RandomState(0), np.arange(len(used) + 1)
    walks = [(start, rng.permutation(len(used))) for start in background if used]
    walks += [(start, len(used) - 1 - turns) for start, turns in walks]
    size = max(1, BLOCK_BYTES // 8 // len(steps) // max(encoder.width, int(np.prod(shape))))
    for first in range(0, len(inputs), size):
        block = inputs[first : first + size, None]
        for start, turns in walks:
            mixed = np.where(turns[owner] < steps[:, None], block, start).reshape(-1, encoder.width)
            values = predict(encoder.fill_target_encodings(mixed)).reshape(
                len(block), len(steps), *shape
            )
            result[first : first + size, used] += np.diff(values, axis=1)[:, turns] / len(walks)
    return result
