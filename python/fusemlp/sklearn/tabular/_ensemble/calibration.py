"""Makes a classifier's probabilities match how often its classes occur."""

from __future__ import annotations

import warnings

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, logit, softmax

from ..._types import Array
from .tasks import Task

# No class gets a probability of zero: this many extra rows are divided by the classes' shares.
_SMOOTHING_ROWS = 0.5
# A class's share of X_val is unlike that of X if its odds differ by this factor, and by so many
# standard errors.
_ODDS_FACTOR, _STANDARD_ERRORS = 2, 4


def calibrated(probabilities: Array, calibration: Array) -> Array:
    """Applies a calibration, whose rows are each class's power, factor and least probability."""
    powers, factors, floors = calibration
    odds = probabilities**powers * factors
    return odds * ((1 - floors.sum()) / np.einsum("rc->r", odds))[:, None] + floors


def fit_calibration(
    task: Task, probabilities: Array, held_rows: Array, power: float | None = None
) -> Array:
    """Returns the calibration that gives the held-out rows' probabilities the least log loss.

    This is temperature scaling (Guo and others, 2017) of the logits less the prior's, with a bias
    for each class. A weak L2 penalty keeps the solution finite when every row is right. A given
    `power` is kept, and only the biases are fitted.
    """
    prior, labels, rows = task.constant[1], task.targets[held_rows], np.arange(len(held_rows))
    if not len(rows):
        return np.outer([1, 1, 0], np.ones(len(prior)))
    evidence = np.log(probabilities + 1e-30) - prior
    if (weights := task.weights_at(held_rows)) is None:
        weights = np.ones(len(rows))
    penalties = np.append(10, np.ones(len(prior)))

    def cost(point: Array) -> tuple[float, Array]:
        """Returns the cost and its gradient. A point is the factor's logarithm, then the biases."""
        factor = np.exp(point[0])
        slopes = log_softmax(factor * evidence + prior + point[1:], axis=1)
        value = penalties @ point**2 - slopes[rows, labels] @ weights
        np.exp(slopes, out=slopes)
        slopes[rows, labels] -= 1
        slopes *= weights[:, None]
        gradient = np.append(factor * np.einsum("rc,rc->", slopes, evidence), slopes.sum(axis=0))
        return value / len(rows), (gradient + 2 * penalties * point) / len(rows)

    start = np.append(np.log(power or 1), np.zeros(len(prior)))
    bounds = [(-3, 1.5) if power is None else (start[0], start[0])] + [(-3, 3)] * len(prior)
    point = minimize(cost, start, jac=True, bounds=bounds, options={"maxiter": 30, "gtol": 1e-7}).x
    factor = np.exp(point[0])
    shifts = (1 - factor) * prior + point[1:]
    floors = softmax(prior) * _SMOOTHING_ROWS / (len(task.targets) + 1)
    return np.stack([np.full(len(prior), factor), np.exp(shifts - shifts.max()), floors])


def warn_of_other_shares(task: Task, is_val: Array, classes: Array) -> None:
    """Warns if X_val has a class far more often than X, since the calibration will follow it."""
    weights = np.ones(len(is_val)) if task.weights is None else task.weights
    shares, variances = [], []
    for rows in (~is_val, is_val):
        sums, squares = (
            np.bincount(task.targets[rows], x[rows], len(classes)) for x in (weights, weights**2)
        )
        shares.append(sums / sums.sum())
        with np.errstate(divide="ignore", invalid="ignore"):
            variances.append(
                squares / sums**2 + (squares.sum() - squares) / (sums.sum() - sums) ** 2
            )
    with np.errstate(invalid="ignore"):
        rises = logit(shares[1]) - logit(shares[0])
        is_unlike = rises > np.maximum(
            np.log(_ODDS_FACTOR), _STANDARD_ERRORS * sum(variances) ** 0.5
        )
    if is_unlike.any():
        worst = np.where(is_unlike, rises, 0).argmax()
        warnings.warn(
            f"The class {classes.tolist()[worst]!r} is {shares[1][worst]:.1%} of y_val but "
            f"{shares[0][worst]:.1%} of y, and probabilities are calibrated to y_val. If X_val was "
            "resampled, undo that with sample_weight_val.",
            stacklevel=3,
        )
