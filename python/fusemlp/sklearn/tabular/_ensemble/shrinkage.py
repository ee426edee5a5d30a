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


def _is_clearly_better(task: Task, reduced: Array, rows: Array) -> bool:
    gains = task.row_costs(task.reduced_constant(rows), rows) - task.row_costs(reduced, rows)
    return bool(gains.mean() > _MARGIN * gains.std() / math.sqrt(len(rows)))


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
        if _is_clearly_better(task, predict(), rows):
            return tried > 0
        scale_outputs(net, task, share)
    return True


def constant_share(task: Task, reduced: Array, rows: Array) -> float:
    """Returns the best share for the constant in a blend with those held-out predictions."""
    if not len(rows) or _is_clearly_better(task, reduced, rows):
        return 0.0
    constant, shares = task.reduced_constant(rows), np.linspace(0, 1, 11)
    costs = [task.cost(reduced + share * (constant - reduced), rows) for share in shares]
    return float(shares[np.argmin(costs)])
