"""Makes a classifier's probabilities match how often its classes occur."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from ..._data import Array
from ...network import MLP


def log_prior(labels: Array, classes: int, weights: Array | None) -> Array:
    """The logits of a model that knows only how common each class is."""
    totals = np.bincount(labels, None if weights is None else weights / weights.mean(), classes)
    logits = np.log(totals + 0.5)
    return logits - logits.mean()


def calibrate(
    nets: Sequence[MLP], prior: Array, logits: Array, labels: Array, weights: Array | None
) -> None:
    """Gives held-out rows the least log loss, by scaling the evidence and shifting each class.

    The evidence is the logits less the prior's. This is temperature scaling (Guo and others, 2017)
    with biases. A weak pull to no change keeps the answer finite when every row is right.
    """
    evidence, rows = logits - prior, np.arange(len(labels))
    shares = np.ones(len(labels)) if weights is None else weights / weights.mean()

    def cost(point: Array) -> tuple[float, Array]:
        factor = np.exp(point[0])
        slopes = log_softmax(factor * evidence + prior + point[1:], axis=1)
        value = point @ point - slopes[rows, labels] @ shares
        np.exp(slopes, out=slopes)
        slopes[rows, labels] -= 1
        slopes *= shares[:, None]
        gradient = np.append(factor * np.einsum("rc,rc->", slopes, evidence), slopes.sum(axis=0))
        return value / len(rows), (gradient + 2 * point) / len(rows)

    start = np.zeros(len(prior) + 1)
    bounds = [(-3, 3)] * len(start)
    point = minimize(cost, start, jac=True, bounds=bounds, options={"maxiter": 30, "gtol": 1e-7}).x
    factor = np.exp(point[0])
    for net in nets:
        net.weights[-1] *= factor
        net.biases[-1] = factor * (net.biases[-1] - prior) + prior + point[1:]
