"""Draws a model towards the best constant, unless held-out rows show it to be clearly better."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ....network import MLP
from ..._types import Array
from .tasks import Task

# A model is clearly better if it gains this many standard errors.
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
    """Scales the outputs of a network that had too little time, and returns whether it had to.

    `predict()` gives its present predictions on the held-out `rows`.
    """
    for tried, share in enumerate((0.5, 0.5, 0.0)):
        if _is_clearly_better(task, predict(), rows):
            return tried > 0
        scale_outputs(net, task, share)
    return True


def constant_share(task: Task, reduced: Array, rows: Array) -> float:
    """The weight that the constant should have in a blend with those held-out predictions."""
    if not len(rows) or _is_clearly_better(task, reduced, rows):
        return 0.0
    constant, shares = task.reduced_constant(rows), np.linspace(0, 1, 11)
    costs = [task.cost(reduced + share * (constant - reduced), rows) for share in shares]
    return float(shares[np.argmin(costs)])
