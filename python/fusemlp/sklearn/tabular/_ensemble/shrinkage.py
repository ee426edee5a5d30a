"""Shrinks a model towards the best constant, unless it is clearly better on held-out rows."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ....network import MLP
from ..._types import Array
from .tasks import Task

# A model is clearly better if its mean cost is lower by this many standard errors.
_MARGIN = 2.0
# With more columns than rows, a pattern that holds in all the folds may still be chance. Such a
# model needs this margin, or it loses this part of the share that is best on the held-out rows.
_WIDE_MARGIN, _WIDE_SHRINKAGE = 3.0, 0.4


def _is_clearly_better(task: Task, reduced: Array, rows: Array, margin: float) -> bool:
    gains = task.row_costs(task.reduced_constant(rows), rows) - task.row_costs(reduced, rows)
    return bool(gains.mean() > margin * gains.std() / math.sqrt(len(rows)))


def scale_outputs(net: MLP, task: Task, share: float) -> None:
    """Keeps that share of the distance between the network's linear outputs and the constant's."""
    weight, bias = (net.parameters[f"output.{part}"] for part in ("weight", "bias"))
    weight *= share
    bias += (1 - share) * (task.constant[1] - bias)


def shrink(net: MLP, task: Task, rows: Array, predict: Callable[[], Array]) -> bool:
    """Shrinks a network whose training was cut short, and returns whether that was necessary.

    `predict()` gives the network's current reduced predictions for the held-out `rows`.
    """
    for tried, share in enumerate((0.5, 0.5, 0.0)):
        if _is_clearly_better(task, predict(), rows, _MARGIN):
            return tried > 0
        scale_outputs(net, task, share)
    return True


def constant_share(task: Task, reduced: Array, rows: Array, columns: int) -> float:
    """Returns the share for the constant in a blend with those held-out predictions."""
    is_wide = columns > len(rows)
    margin = _WIDE_MARGIN if is_wide else _MARGIN
    if not len(rows) or _is_clearly_better(task, reduced, rows, margin):
        return 0.0
    constant, shares = task.reduced_constant(rows), np.linspace(0, 1, 11)
    costs = [task.cost(reduced + share * (constant - reduced), rows) for share in shares]
    best = float(shares[np.argmin(costs)])
    return best + is_wide * _WIDE_SHRINKAGE * (1 - best)
