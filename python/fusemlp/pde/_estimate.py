"""Estimates the error of a solution, by solving the linearized problem.

Let r be the residuals, J = QR their derivatives by the parameters, and F those of the solution.
An undamped Gauss-Newton step would move the solution by F R^-1 Q'r, which is the error as far as
the network can express it. The norm of F R^-1 is the most that the solution can move for each unit
of residual, which bounds the effect of the rest of r. That amplification is huge if the solution
is not unique, or if the data do not determine a constant.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre
from scipy import linalg

from ._collocation import Collocation
from ._expressions import Array

# This is added to J as a diagonal. It is a little above the rounding of J, whose norm is about 1.
_RIDGE = 1e-13
# Higher degrees could pass between the points of a curved edge. More polynomials take long.
_MOST_DEGREE, _MOST_POLYNOMIALS = 20, 700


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


def _norm(matrix: Array) -> float:
    return float(linalg.eigvalsh(matrix.T @ matrix)[-1]) ** 0.5


def _polynomial_amplifications(fit: Collocation) -> Array:
    """Returns each function's amplification, for changes that are polynomials.

    A network that has learned a simple solution may be unable to express any other solutions.
    """
    domain, outputs = fit.problem.domain, len(fit.problem.functions)
    inputs, degree = len(domain.variables), _MOST_DEGREE * (5 if len(domain.variables) == 1 else 1)
    while degree > 1 and outputs * math.comb(degree + inputs, inputs) > _MOST_POLYNOMIALS:
        degree -= 1
    products = itertools.combinations_with_replacement(range(inputs + 1), degree)
    powers = np.array([np.bincount(x, minlength=inputs + 1)[1:] for x in products])

    def basis(X: Array, derivative: tuple[int, ...]) -> Array:
        result = np.ones((len(X), len(powers)))
        for i, column in enumerate(((X - domain.centre) / domain.radius).T):
            series = legendre.legder(np.eye(degree + 1), derivative.count(i), 1 / domain.radius[i])
            result *= (legendre.legvander(column, len(series) - 1) @ series)[:, powers[:, i]]
        return result

    blocks = []
    for term, points, unit in zip(fit.terms, fit.points, fit.units, strict=True):
        if term.dimensions:
            count = max(2 * len(powers), 600) // (1 if term.dimensions == inputs else 4)
            points = term.draw(max(count, term.rows), np.random.default_rng(0))
        slopes = term.expression.slopes(points, term.unknowns(fit.net, points), fit.constants)[0]
        block, X = np.zeros((len(points), outputs, len(powers))), term.inputs(points)
        for (point, derivative, output), slope in zip(
            term.expression.unknowns, slopes.T, strict=True
        ):
            block[:, output] += fit.scale[output] * slope[:, None] * basis(X[:, point], derivative)
        blocks.append(block.reshape(len(points), -1) / (unit * len(points) ** 0.5))
    factor, values = _triangle(np.vstack(blocks)), basis(fit.problem.probes[:256], ()) / 16
    moves = (np.kron(x, values) for x in np.eye(outputs))
    return np.array([_norm(linalg.solve_triangular(factor, x.T, trans="T")) for x in moves])


def estimate_error(fit: Collocation) -> ErrorEstimate:
    counts, constants = np.array([len(x) for x in fit.points]), len(fit.constants)
    jacobian, term_of = (
        fit.solver(np.ones(len(counts))).jacobian(),
        np.arange(len(counts)).repeat(counts),
    )
    pairs = zip(fit.terms, fit.points, strict=True)
    residuals = np.concatenate([x.residuals(fit.net, at, fit.constants) for x, at in pairs])
    residuals *= np.concatenate(fit.factors()) / counts[term_of] ** 0.5

    # These are the F of each function and constant.
    stride = -(-counts[0] // 256)
    X = fit.points[0][::stride]
    volumes = fit.factors()[0][::stride] / fit.emphasis(X)
    moves = fit.net.parameter_jacobian(X) / fit.scale[:, None]
    moves *= (volumes / np.linalg.norm(volumes))[:, None, None]
    blocks = [*np.pad(moves, [(0, 0), (0, 0), (0, constants)]).transpose(1, 0, 2)]
    blocks += [np.eye(1, jacobian.shape[1], moves.shape[2] + i) for i in range(constants)]

    factor = _triangle(np.column_stack([jacobian, residuals * ~fit.is_noisy[term_of]]))
    responses = [linalg.solve_triangular(factor[:-1, :-1], x.T, trans="T") for x in blocks]
    amplifications = np.array([_norm(x) for x in responses])
    steps = np.array([np.linalg.norm(factor[:-1, -1] @ x) for x in responses])
    # The step is usually within a third of the true error. The rest of r is rough, and moves the
    # solution by far less than its bound.
    errors = 1.5 * steps + 0.03 * amplifications * abs(factor[-1, -1])
    # Conditions that contradict each other leave a residual that no step lowers.
    errors = np.maximum(errors, 3 * fit.residual)
    others = np.append(_polynomial_amplifications(fit), np.zeros(constants))
    amplifications = np.maximum(amplifications, others)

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
