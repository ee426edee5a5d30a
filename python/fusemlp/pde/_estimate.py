"""Estimates the error of a solution, by solving the linearized problem on fresh points.

Let r be the residuals, J = QR their derivatives by the parameters, and F those of the solution.
An undamped Gauss-Newton step would move the solution by F R^-1 Q'r, which is the error as far as
the network can express it. The norm of F R^-1 is the most that the solution can move for each unit
of residual, which bounds the effect of the rest of r. That amplification is huge if the solution
is not unique, or if the data do not determine a constant.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import linalg

from ._collocation import Collocation
from ._expressions import Array

# This is added to J as a diagonal. It is a little above the rounding of J, whose norm is about 1.
_RIDGE = 1e-13


class ErrorEstimate(NamedTuple):
    """Each array has an item for each function and then for each constant, relative to its size."""

    amplifications: Array
    errors: Array  # without the effect of noise
    deviations: Array  # the standard errors that noise causes


def _triangle(matrix: Array) -> Array:
    """Returns the R of a QR factorization."""
    size = matrix.shape[1]
    stacked = np.vstack([matrix, _RIDGE * np.eye(size)])
    return linalg.qr(stacked, mode="raw", overwrite_a=True, check_finite=False)[1]


def estimate_error(fit: Collocation) -> ErrorEstimate:
    counts, constants = np.array([len(x) for x in fit.points]), len(fit.constants)
    jacobian, term_of = (
        fit.solver(np.ones(len(counts))).jacobian(),
        np.arange(len(counts)).repeat(counts),
    )
    pairs = zip(fit.terms, fit.points, strict=True)
    residuals = np.concatenate([x.residuals(fit.net, at, fit.constants) for x, at in pairs])
    residuals /= (fit.units * counts**0.5)[term_of]

    # These are the F of each function and constant.
    X = fit.points[0][:: -(-counts[0] // 256)]
    moves = fit.net.parameter_jacobian(X) / (len(X) ** 0.5 * fit.scale[:, None])
    blocks = [*np.pad(moves, [(0, 0), (0, 0), (0, constants)]).transpose(1, 0, 2)]
    blocks += [np.eye(1, jacobian.shape[1], moves.shape[2] + i) for i in range(constants)]

    factor = _triangle(np.column_stack([jacobian, residuals * ~fit.is_noisy[term_of]]))
    responses = [linalg.solve_triangular(factor[:-1, :-1], x.T, trans="T") for x in blocks]
    amplifications = np.array([linalg.eigvalsh(x.T @ x)[-1] ** 0.5 for x in responses])
    steps = np.array([np.linalg.norm(factor[:-1, -1] @ x) for x in responses])
    # The step is usually within a third of the true error. The rest of r is rough, and moves the
    # solution by far less than its bound.
    errors = 1.5 * steps + 0.03 * amplifications * abs(factor[-1, -1])

    variances = np.zeros(len(blocks))
    if fit.is_noisy.any():
        jacobian *= np.sqrt(fit.weights)[term_of, None]
        weighted = _triangle(jacobian)
        responses = [linalg.solve_triangular(weighted, x.T, trans="T") for x in blocks]
        for i in np.flatnonzero(fit.is_noisy):
            rows = linalg.solve_triangular(weighted, jacobian[term_of == i].T, trans="T")
            freedom = max(counts[i] - np.sum(rows**2), 0.1)
            noise = fit.weights[i] * np.sum(residuals[term_of == i] ** 2) / freedom
            variances += [noise * np.sum((rows.T @ x) ** 2) for x in responses]

    # A function's error is relative to its spread, unless all of that spread may be error.
    spreads = np.append(fit.values(fit.problem.probes).std(axis=0) / fit.scale, np.ones(constants))
    sizes = np.where(errors < spreads / 2, spreads, np.maximum(spreads, 0.1))
    return ErrorEstimate(
        amplifications, errors / sizes, np.sqrt(variances) / np.maximum(sizes, 0.1)
    )
