"""Makes a classifier's probabilities match how often its classes occur."""

from __future__ import annotations

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from ..._types import Array

# No number of rows rules a surprise out. This many rows' worth is spread by the classes' shares.
_SMOOTHING_ROWS = 0.5


def log_prior(labels: Array, classes: int, weights: Array | None) -> Array:
    """The logits of a model that knows only how common each class is."""
    totals = np.bincount(labels, None if weights is None else weights / weights.mean(), classes)
    logits = np.log(totals + 0.5)
    return logits - logits.mean()


def calibrated(probabilities: Array, calibration: Array) -> Array:
    """The calibration has three rows: each class's power, its factor, and its least probability."""
    powers, factors, floors = calibration
    odds = probabilities**powers * factors
    return odds * ((1 - floors.sum()) / np.einsum("rc->r", odds))[:, None] + floors


def fit_calibration(
    prior: Array, probabilities: Array, labels: Array, weights: Array | None, rows_seen: int
) -> Array:
    """Gives held-out rows the least log loss, by scaling the evidence and shifting each class.

    The evidence is the logits less the prior's. This is temperature scaling (Guo and others, 2017)
    with biases. A weak pull to no change keeps the answer finite when every row is right.
    """
    evidence, rows = np.log(probabilities + 1e-30) - prior, np.arange(len(labels))
    shares = np.ones(len(labels)) if weights is None else weights / weights.mean()
    pulls = np.append(10, np.ones(len(prior)))

    def cost(point: Array) -> tuple[float, Array]:
        factor = np.exp(point[0])
        slopes = log_softmax(factor * evidence + prior + point[1:], axis=1)
        value = pulls @ point**2 - slopes[rows, labels] @ shares
        np.exp(slopes, out=slopes)
        slopes[rows, labels] -= 1
        slopes *= shares[:, None]
        gradient = np.append(factor * np.einsum("rc,rc->", slopes, evidence), slopes.sum(axis=0))
        return value / len(rows), (gradient + 2 * pulls * point) / len(rows)

    start = np.zeros(len(prior) + 1)
    bounds = [(-3, 1.5)] + [(-3, 3)] * len(prior)
    point = minimize(cost, start, jac=True, bounds=bounds, options={"maxiter": 30, "gtol": 1e-7}).x
    factor = np.exp(point[0])
    shifts = (1 - factor) * prior + point[1:]
    floors = softmax(prior) * _SMOOTHING_ROWS / (rows_seen + 1)
    return np.stack([np.full(len(prior), factor), np.exp(shifts - shifts.max()), floors])
