"""Decides whether a fit has converged, and says why."""

from __future__ import annotations

import math

import numpy as np

from ._collocation import Collocation
from ._estimate import ErrorEstimate
from ._expressions import Array
from ._networks import copy_of
from ._problem import DifferentialProblem
from ._solution import Solution

# A function or constant is undetermined if residuals are amplified by more than this (in one
# variable, and in several), or if noise gives it a relative standard error over that.
_MOST_AMPLIFICATIONS, _MOST_DEVIATION = (1e7, 3e5), 0.3


def undetermined(problem: DifferentialProblem, estimate: ErrorEstimate) -> list[str]:
    """Returns the names of the functions and constants that could be very different."""
    is_free = estimate.amplifications > _MOST_AMPLIFICATIONS[len(problem.domain.variables) > 1]
    is_free |= estimate.deviations > _MOST_DEVIATION
    return [str([*problem.functions, *problem.constants][i]) for i in np.flatnonzero(is_free)]


def judged(fit: Collocation, estimate: ErrorEstimate, tolerance: float, share: float) -> Solution:
    """Returns the final solution. Marching has solved `share` of the span of time."""
    problem, error = fit.problem, float(estimate.errors.max())
    message = f"The estimated error is {error:.1e}, and the tolerance is {tolerance:.1e}."
    free, is_converged = undetermined(problem, estimate), False
    if problem.is_homogeneous:
        message = "Zero solves the problem. Add a condition that rules it out, or fixes the size."
    elif free and (fit.residual < 1e-4 or error <= tolerance):
        message = (
            f"The conditions and data do not determine {', '.join(free)}: very different values "
            "fit about as well. A condition may be missing, or the problem may be too sensitive."
        )
    elif not error <= tolerance:
        worst = fit.terms[np.argmax(fit.misfits / fit.units * ~fit.is_noisy)].expression.name
        message += (
            f" The largest residual is that of {worst}. It may need more time, or the problem may "
            "have no smooth solution."
        )
        if 0 < share < 1 and error > 0.01:
            message += f" It could solve the first {100 * share:.2g}% of the span alone."
    else:
        is_converged = True
    deviations = estimate.deviations[len(problem.functions) :] * fit.constant_sizes
    return _solution(fit, is_converged, message, error, deviations)


def unfinished(fit: Collocation) -> Solution:
    return _solution(fit, False, "It is not finished.", math.nan, fit.constants * math.nan)


def _solution(
    fit: Collocation, converged: bool, message: str, error: float, spread: Array
) -> Solution:
    constants, deviations = (
        dict(zip(fit.problem.constants, x.tolist(), strict=True)) for x in (fit.constants, spread)
    )
    net = copy_of(fit.net, {})
    return Solution(
        net, converged, message, error, fit.residual, constants, deviations, fit.problem
    )
