"""Each rule maps a gradient to the change of a parameter, and updates its state in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._data import Array
from .._engine import EXACT_UPDATES, Rule

RuleState = dict[str, Any]


class UpdateStep(NamedTuple):
    rule: Rule
    rate: float
    momentum: float
    number: int  # counts this parameter's updates, from 1
    overall: int = 0  # counts the optimizer's updates, even those while this parameter was frozen
    axes: tuple[int, ...] = ()  # the axes of the gradient that SOAP rotates


def momentum(gradient: Array, state: RuleState, step: UpdateStep) -> Array:
    state["velocity"] = step.momentum * state.get("velocity", 0) - step.rate * gradient
    return state["velocity"]


def nesterov(gradient: Array, state: RuleState, step: UpdateStep) -> Array:
    return step.momentum * momentum(gradient, state, step) - step.rate * gradient


def adam(gradient: Array, state: RuleState, step: UpdateStep) -> Array:
    beta1, beta2 = step.momentum, step.rule.beta2
    state["mean"] = beta1 * state.get("mean", 0) + (1 - beta1) * gradient
    state["square"] = beta2 * state.get("square", 0) + (1 - beta2) * gradient**2
    mean = state["mean"] / (1 - beta1**step.number)
    square = state["square"] / (1 - beta2**step.number)
    return -step.rate * mean / (np.sqrt(square) + step.rule.epsilon)


def _next_basis(statistics: Array, basis: Array, number: int) -> Array:
    """Returns the eigenvectors of `statistics` as columns, exactly or by one power iteration."""
    if not statistics.any():
        return basis
    if number in EXACT_UPDATES:
        return np.linalg.eigh(statistics)[1]
    images = statistics @ basis / np.trace(statistics) + np.float32(1e-6) * basis
    order = np.argsort(-np.diag(basis.T @ statistics @ basis), kind="stable")
    return np.linalg.qr(images[:, order])[0]


def soap(gradient: Array, state: RuleState, step: UpdateStep) -> Array:
    """Runs Adam in the eigenbases of the gradient's statistics (Vyas and others, 2024)."""
    if not step.axes:
        return adam(gradient, state, step)

    def along(axis: int, matrix: Array, values: Array) -> Array:
        return values @ matrix.T if axis else matrix @ values

    period = min(1 << max(step.overall // 8, 1).bit_length() - 1, 32)
    rotated = gradient
    for axis in step.axes:
        size = gradient.shape[axis]
        statistics, basis = state.get(f"side{axis}", (np.zeros((size, size)), np.eye(size)))
        if step.overall % period == 0 and "mean" in state:
            basis, old = _next_basis(statistics, basis, step.overall), basis
            state["mean"] = along(axis, basis.T @ old, state["mean"])
            state["square"] = along(axis, (basis.T @ old) ** 2, state["square"])
        if period == 1 or step.overall % 2:
            statistics = 0.8 * statistics + (
                gradient.T @ gradient if axis else gradient @ gradient.T
            )
        state[f"side{axis}"], rotated = (statistics, basis), along(axis, basis.T, rotated)
    change = np.clip(adam(rotated, state, step), -step.rate, step.rate)
    for axis in step.axes:
        change = along(axis, state[f"side{axis}"][1], change)
    return change


RULES: dict[str, Callable[[Array, RuleState, UpdateStep], Array]] = {
    "sgd": lambda gradient, _, step: -step.rate * gradient,
    "momentum": momentum,
    "nesterov": nesterov,
    "adam": adam,
    "soap": soap,
}
