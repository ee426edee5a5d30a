"""Each rule maps a gradient to the change of a parameter, and updates its state in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._data import Array
from .._engine import Rule

State = dict[str, Any]


class Step(NamedTuple):
    rule: Rule
    rate: float
    momentum: float
    number: int  # from 1


def momentum(gradient: Array, state: State, step: Step) -> Array:
    state["velocity"] = step.momentum * state.get("velocity", 0) - step.rate * gradient
    return state["velocity"]


def nesterov(gradient: Array, state: State, step: Step) -> Array:
    return step.momentum * momentum(gradient, state, step) - step.rate * gradient


def adam(gradient: Array, state: State, step: Step) -> Array:
    beta1, beta2 = step.momentum, step.rule.beta2
    state["mean"] = beta1 * state.get("mean", 0) + (1 - beta1) * gradient
    state["square"] = beta2 * state.get("square", 0) + (1 - beta2) * gradient**2
    mean = state["mean"] / (1 - beta1**step.number)
    square = state["square"] / (1 - beta2**step.number)
    return -step.rate * mean / (np.sqrt(square) + step.rule.epsilon)


RULES: dict[str, Callable[[Array, State, Step], Array]] = {
    "sgd": lambda gradient, _, step: -step.rate * gradient,
    "momentum": momentum,
    "nesterov": nesterov,
    "adam": adam,
}
