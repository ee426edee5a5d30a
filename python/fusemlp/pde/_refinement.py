"""Chooses the network, its scaling and its number of points, from round to round."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from ..network import MLP
from ._collocation import Collocation
from ._expressions import Array
from ._networks import (
    biot_numbers,
    copy_of,
    grown,
    guess_scaling,
    new_network,
    rescaled,
    rms,
    scaled,
)
from ._problem import DifferentialProblem

# A step's time goes with the cube of the parameters, so the network starts small.
_SIZES = (12, 0), (12, 2), (15, 2), (19, 2), (24, 2)
# The first rounds are short, since the solution then soon outgrows its points and its weights.
_ROUND_STEPS, _SHORT_STEPS, _SHORT_ROUNDS = 15, 8, 6
# It grows after at least this many rounds, if their later half has lowered the residual by less
# than that factor.
_LEAST_ROUNDS, _LEAST_GAIN = 16, 2
_MOST_RESTARTS = 3
# Below this Biot number, a function's level is found first, in so many rounds. The scale of that
# fit grows by no more than the inverse of the least.
_SMALL_BIOT, _LEVEL_ROUNDS, _LEAST_BIOT = 1e-2, 3, 1e-5


class Refinement:
    """Runs rounds of a collocation, and changes what holds it back."""

    def __init__(
        self, problem: DifferentialProblem, net: MLP | None, rng: np.random.Generator
    ) -> None:
        self._given, self._rng, self._rounds = net, rng, 0
        self._restarts, self.has_stalled = _MOST_RESTARTS, False
        # A network that has been trained or scaled goes on from where it is.
        self.keeps_scaling = net is not None and (
            net.steps_trained > 0 or len(net.state_dict()) > len(net.parameters)
        )
        shift, scale = guess_scaling(problem, rng)
        if not self.keeps_scaling:
            with contextlib.suppress(ValueError):  # An expression may overflow at a large scale.
                shift = self._levels(problem, shift, scale)
        self._start_near(problem, shift, scale)

    def _start_near(self, problem: DifferentialProblem, shift: Array, scale: Array) -> None:
        # An expression such as log(u) needs a start on one side of zero.
        for offset in (0, 3, -3):
            try:
                self._start(problem, shift + offset * scale, scale)
                return
            except FloatingPointError as error:
                cause = str(error)
        raise ValueError(f"{cause} Check its coefficients, and the first guesses of any constants.")

    def _levels(self, problem: DifferentialProblem, shift: Array, scale: Array) -> Array:
        """Returns the shifts, with those that only a weak Robin condition fixes found by a fit.

        Such a level is about the spread over the Biot number, so that fit has a scale as large.
        """
        biot = biot_numbers(problem, shift, scale, np.random.default_rng(0))
        if not (is_weak := (biot > 0) & (biot < _SMALL_BIOT)).any():
            return shift
        self._start_near(problem, shift, scale / np.where(is_weak, biot.clip(_LEAST_BIOT), 1))
        for _ in range(_LEVEL_ROUNDS):
            self.fit.run_round(_SHORT_STEPS, lambda: True)
        return np.where(is_weak, self.fit.values(problem.probes).mean(axis=0), shift)

    def _start(self, problem: DifferentialProblem, shift: Array, scale: Array) -> None:
        net = self._given or new_network(problem, _SIZES[0], self._rng)
        net = copy_of(net, {}) if self.keeps_scaling else scaled(net, problem, shift, scale)
        self.fit = Collocation(problem, net, self._rng)
        self._values = self.fit.values(problem.probes)
        self._least: list[float] = []  # the least residual so far, in each round since a change

    def extend(self, fit: Collocation, problem: DifferentialProblem) -> None:
        """Goes on from a copy of a fit, on a larger domain."""
        self.fit, self._restarts = fit.copy(), 0
        self._rescale(most=2)
        self.fit.move_to(problem)
        self._values, self._least = self.fit.values(problem.probes), []

    def run_round(self, has_time: Callable[[], bool], may_change: bool) -> None:
        if may_change and self._least:
            # A new network may start where an expression is undefined. The old one then stays.
            with contextlib.suppress(FloatingPointError):
                if self.keeps_scaling or not self._rescale(most=10):
                    self._grow()
        self._rounds += 1
        self.fit.run_round(_ROUND_STEPS if self._rounds > _SHORT_ROUNDS else _SHORT_STEPS, has_time)
        self._least.append(min([*self._least[-1:], self.fit.residual]))

    def _rescale(self, most: float) -> bool:
        """Corrects scales that are far too large, or over `most` times too small, if any are."""
        fit, before = self.fit, self._values
        self._values = values = fit.values(fit.problem.probes)
        middle, spread = values.mean(axis=0), np.ptp(values, axis=0) / 3
        # A function that is constant has a spread too, but one that changes with each round.
        is_small = (spread < 0.05 * fit.scale) & (rms(values - before) < 0.03 * spread)
        is_large = spread > most * fit.scale
        scale = np.where(is_small | is_large, spread, fit.scale)
        if is_small.any() and self._restarts:
            self._restarts -= 1
            self._start(fit.problem, middle, scale)
            return True
        if is_large.any():
            fit.net, self._least = rescaled(fit.net, middle, np.maximum(scale, fit.scale)), []
        return bool(is_large.any())

    def _grow(self) -> None:
        fit, least = self.fit, self._least
        fit.add_points()
        if len(least) >= _LEAST_ROUNDS and least[len(least) // 2] < _LEAST_GAIN * least[-1]:
            size = len(fit.net.biases[0]), len(fit.net.biases) - 4
            if self._given is None and (larger := [x for x in _SIZES if x > size]):
                fit.net, self._least = grown(fit.net, fit.problem, larger[0], self._rng), []
                fit.resample()
            else:
                self.has_stalled = least[len(least) // 2] < 1.1 * least[-1]
