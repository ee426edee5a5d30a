"""Runs rounds until the estimated error is small or the time is up."""

from __future__ import annotations

import contextlib
import math
import numbers
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from ..network import MLP
from ..outputs import Gaussian
from ._collocation import Collocation
from ._estimate import ErrorEstimate, estimate_error
from ._marching import Marching
from ._problem import DifferentialProblem
from ._solution import ConvergenceWarning, Solution
from ._verdict import judged, undetermined, unfinished

# Without a tolerance, it works towards the first of these errors, and accepts the second.
_AIM, _ACCEPTED = 1e-9, 1e-4
# Below this residual, a solution that is undetermined will stay so.
_TINY_RESIDUAL = 1e-7
# A larger network or another scaling is tried only if there is time for this many steps.
_STEPS_AFTER_A_CHANGE = 100
# The last measurement and the estimate of the error take as long as about this many steps.
_CLOSING_STEPS = 20


class _Clock:
    """Counts how many more steps fit in the time limit."""

    def __init__(self, limit: float) -> None:
        self.start, self._limit, self._step = time.monotonic(), limit, 0.0
        self._last: float | None = None

    def allows(self, steps: int) -> bool:
        return time.monotonic() - self.start + (steps + _CLOSING_STEPS) * self._step < self._limit

    def start_round(self) -> None:
        self._last = None

    def tick(self) -> bool:
        """Is called before each step, and returns whether there is time for it."""
        now = time.monotonic()
        if self._last is not None:
            self._step += (now - self._last - self._step) * (0.3 if self._step else 1)
        self._last = now
        return self.allows(1)


def _positive(name: str, given: Any, default: float) -> float:
    if given is not None and (isinstance(given, bool) or not isinstance(given, numbers.Real)):
        raise TypeError(f"{name} must be a number or None, not {given!r}.")
    if given is not None and not float(given) > 0:
        raise ValueError(f"{name} must be above 0, not {given}.")
    return default if given is None else float(given)


def _check_network(net: Any, problem: DifferentialProblem) -> None:
    inputs, outputs = len(problem.domain.variables), len(problem.functions)
    if not isinstance(net, MLP):
        raise TypeError(f"net must be an MLP, not {type(net).__name__}.")
    if net.inputs != inputs or net.output != Gaussian(outputs):
        raise ValueError(
            f"net needs {inputs} inputs and the output Gaussian({outputs}), but it has "
            f"{net.inputs} and {net.output!r}."
        )


@contextlib.contextmanager
def _progress_line(wanted: Any, clock: _Clock) -> Iterator[Callable[[float], None]]:
    """Yields a function that shows the residual."""
    from tqdm.auto import tqdm

    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    is_hidden = None if wanted is None and not is_notebook else wanted not in (None, True)
    form = "solving: {n:.1f} s{postfix}"
    with tqdm(disable=is_hidden, delay=float(wanted is None), bar_format=form, miniters=0) as line:

        def show(residual: float) -> None:
            line.set_postfix_str(f"residual {residual:.1e}", refresh=False)
            line.update(time.monotonic() - clock.start - line.n)

        yield show


def _best_fit(
    marching: Marching, clock: _Clock, aim: float, should_stop: Callable[[Collocation], bool]
) -> tuple[Collocation, ErrorEstimate]:
    """Runs rounds, and returns the fit with the least residual on fresh points."""
    best, estimate = marching.whole.fit.copy(), None
    worthwhile = max(aim, _TINY_RESIDUAL)  # the residual that is worth an estimate
    while clock.allows(1) and not (marching.has_stalled or best.problem.is_homogeneous):
        clock.start_round()
        marching.run_round(clock.tick, may_change=clock.allows(_STEPS_AFTER_A_CHANGE))
        if not best.is_better_than(fit := marching.whole.fit):
            best, estimate = fit.copy(), None
        if should_stop(best):
            break
        if estimate or best.residual > worthwhile:
            continue
        if not best.verify():
            fit.sample_densely()
            continue
        estimate = estimate_error(best)
        is_hopeless = best.residual < _TINY_RESIDUAL and undetermined(best.problem, estimate)
        if (error := estimate.errors.max()) <= aim or is_hopeless:
            break
        worthwhile = best.residual * min(max(aim / error, 0.1), 0.7)
    if estimate is None:
        best.verify()
    return best, estimate or estimate_error(best)


def solve(
    equations: Any,
    domain: Mapping[Any, Any],
    conditions: Any = (),
    *,
    inside: Any = None,
    constants: Mapping[Any, float] | None = None,
    net: MLP | None = None,
    tolerance: float | None = None,
    time_limit: float | None = 10.0,
    seed: int | None = None,
    progress: bool | Callable[[Solution], Any] | None = None,
) -> Solution:
    """Trains a network to satisfy differential equations and their conditions.

    If the result has not converged, it also warns with `ConvergenceWarning`.

    Parameters
    ----------
    equations : SymPy expression or Eq, or a list of them
        Each expression should be zero. The unknowns are functions such as sp.Function("u")(x, t),
        with derivatives up to the fourth order.
    domain : dict
        The range (low, high) of each variable. A parameter with a range becomes an input too.
    conditions : list of Condition and Periodic
    inside : SymPy inequality, optional
        Keeps the part of the domain where it holds. Join several with & and |.
    constants : dict, optional
        A first guess for each symbol whose value is to be found.
    net : MLP, optional
        The network to start from, with smooth activations and a Gaussian output. A copy of it is
        trained, in float64, and does not grow.
    tolerance : float, optional
        It stops when the estimated relative error is this small, and only then has it converged.
        By default it works towards 1e-9, and has converged if it gets to 1e-4.
    time_limit : float or None
        Seconds from the call.
    seed : int, optional
        Fixes the network and the points. A solve that ends well within its time is then repeatable.
    progress : bool or function, optional
        By default a line appears after a second, in a terminal or a notebook only. A function gets
        the solution so far after each round of steps, and stops the solve by returning True.
    """
    clock = _Clock(_positive("time_limit", time_limit, math.inf))
    aim, accepted = (_positive("tolerance", tolerance, x) for x in (_AIM, _ACCEPTED))
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise TypeError(f"progress must be True, False, None or a function, not {progress!r}.")
    guesses = {} if constants is None else constants
    problem = DifferentialProblem(equations, domain, inside, conditions, guesses)
    if net is not None:
        _check_network(net, problem)
    # More threads of BLAS would compete with the engine's, and would change the order of sums.
    with _progress_line(progress, clock) as show, threadpool_limits(1, "blas"):

        def should_stop(fit: Collocation) -> bool:
            show(fit.residual)
            answer = callable(progress) and progress(unfinished(fit))
            return isinstance(answer, bool | np.bool_) and bool(answer)

        marching = Marching(problem, net, np.random.default_rng(seed))
        best, estimate = _best_fit(marching, clock, aim, should_stop)
    solution = judged(best, estimate, accepted, marching.solved_share)
    if not solution.converged:
        warnings.warn(f"The solve has not converged. {solution.message}", ConvergenceWarning, 2)
    return solution
