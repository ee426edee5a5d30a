"""Solves a hard initial value problem on a growing part of its span of time.

On a long span, a network can lower the residual by fading to a trivial solution. On a stiff
problem, marching is the slower way. So the part and the whole take turns, until one is solved.
The part gets two rounds in three.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from ..network import MLP
from ._collocation import Collocation
from ._expressions import Array
from ._networks import rms
from ._problem import DifferentialProblem
from ._refinement import Refinement

# A span that is not solved after this many rounds is cut to that share, but not below the least.
_TRIAL_ROUNDS, _SHORTER, _LEAST_SHARE = 6, 1 / 6, 1e-3
# A trial fails above this residual, in one variable and in several. There, a steep front in space
# also leaves a residual, which a shorter span would not cure.
_TRIAL_RESIDUALS = 1e-4, 2e-3
# Below these residuals, a part is lengthened, and the whole needs no more marching.
_PART_SOLVED, _WHOLE_SOLVED = 5e-4, 1e-5
_MOST_GROWTH = 0.3  # of a part, as a share of itself
_PERIODS = 24  # in which the solution's size is measured


class Marching:
    """Runs the rounds on the whole domain, and on a first part of it if those make no headway."""

    def __init__(
        self, problem: DifferentialProblem, net: MLP | None, rng: np.random.Generator
    ) -> None:
        self._problem, self._net, self._rng = problem, net, rng
        self.whole, self._rounds = Refinement(problem, net, rng), 0
        self._part: Refinement | None = None
        self._solved: Collocation | None = None  # the longest part that is solved
        self._share, self.solved_share, self._growth = 1.0, 0.0, _MOST_GROWTH
        self._next_trial, self._time = _TRIAL_ROUNDS, problem.time or (0, 0.0)

    @property
    def has_stalled(self) -> bool:
        return self.whole.has_stalled and self._part is None

    def run_round(self, has_time: Callable[[], bool], may_change: bool) -> None:
        self._rounds += 1
        if (part := self._part) and (self._rounds % 3 or self.whole.has_stalled):
            part.run_round(has_time, may_change)
            self._advance(part)
            return
        self.whole.run_round(has_time, may_change)
        if self.whole.fit.residual < _WHOLE_SOLVED:
            self._part = None
        elif self._rounds == _TRIAL_ROUNDS and self._problem.time and not self.whole.keeps_scaling:
            self._shorten(self.whole)

    def _shorten(self, tried: Refinement) -> None:
        """Starts on a shorter span, if the trial of this one has just failed."""
        limit = _TRIAL_RESIDUALS[len(self._problem.domain.variables) > 1]
        is_due = self._rounds >= self._next_trial and self._share > _LEAST_SHARE
        if is_due and tried.fit.residual > limit:
            self._share *= _SHORTER
            with contextlib.suppress(ValueError):  # from a start where an expression is undefined
                self._part = Refinement(self._problem.first_part(self._share), self._net, self._rng)
            self._next_trial = self._rounds + 3 * _TRIAL_ROUNDS // 2

    def _advance(self, part: Refinement) -> None:
        if part.has_stalled:
            self._part = None
            return
        if self._solved and _has_lost(part.fit, self._solved) and self._growth > 0.01:
            self._growth /= 2  # It goes back, and tries a smaller extension.
        elif part.fit.residual < _PART_SOLVED:
            self._solved, self.solved_share = part.fit, self._share
            self._growth = min(1.3 * self._growth, _MOST_GROWTH)
        else:
            if not self._solved:
                self._shorten(part)
            return
        if self.solved_share == 1:
            self.whole, self._part = part, None
        else:
            self._share = min((1 + self._growth) * self.solved_share, 1)
            part.extend(self._solved, self._problem.first_part(self._share))
            part.fit.emphasis = _emphasis(self._solved, *self._time)


def _emphasis(solved: Collocation, variable: int, start: float) -> Callable[[Array], Array]:
    """Returns a function that weights points by how much the solution grows after their time.

    An early error grows with the solution, so it costs more than a late one.
    """
    X, shares = solved.problem.probes, np.ones(_PERIODS)
    ages = abs(X[:, variable] - start)
    edges = np.linspace(0, ages.max(), _PERIODS + 1)[1:]
    for term in solved.problem.equations:
        unknowns = term.unknowns(solved.net, X)
        sizes = abs(term.expression.slopes(X, unknowns, solved.constants)[0] * unknowns).sum(axis=1)
        peaks = np.array([sizes[ages <= x].max(initial=0) for x in edges])
        shares = np.minimum(shares, peaks / peaks[-1]) if peaks[-1] else shares
    weights = np.maximum(shares, 1e-6) ** -0.5
    return lambda points: np.interp(abs(points[:, variable] - start), edges, weights)


def _has_lost(fit: Collocation, solved: Collocation) -> bool:
    """Tells whether a fit has moved far from the solution on the shorter span."""
    found, known = (x.values(solved.problem.probes) for x in (fit, solved))
    return bool((rms(found - known) > 0.3 * np.maximum(known.std(axis=0), solved.scale)).any())
