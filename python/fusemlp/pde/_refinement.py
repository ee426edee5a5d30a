"""Chooses the network, its scaling and its number of points, from one round to the next."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..network import MLP
from ._collocation import Collocation
from ._expressions import Array
from ._networks import copy_of, guess_scaling, new_network, rescaled, rms, scaled, widened
from ._problem import DifferentialProblem

# A step's time goes with the sixth power of the width, so the network starts small.
_FIRST_WIDTH, _GROWTH, _MOST_WIDTH = 12, 1.25, 36
_ROUND_STEPS, _LEAST_ROUNDS = 15, 16
_MOST_DENSITY, _MOST_RESTARTS = 5.0, 3


class Refinement:
    """Runs rounds of a collocation, and changes what holds it back."""

    def __init__(
        self, problem: DifferentialProblem, net: MLP | None, rng: np.random.Generator
    ) -> None:
        self._problem, self._given, self._rng = problem, net, rng
        self._restarts, self.has_stalled = 0, False
        # A network that has been trained or scaled goes on from where it is.
        self._keeps_scaling = net is not None and (
            net.steps_trained > 0 or net.state_dict().keys() != net.parameters.keys()
        )
        shift, scale = guess_scaling(problem, rng)
        # An expression such as log(u) needs a start on one side of zero.
        for offset in (0, 3, -3):
            try:
                return self._start(shift + offset * scale, scale)
            except FloatingPointError as error:
                cause = str(error)
        raise ValueError(f"{cause} Check its coefficients, and the first guesses of any constants.")

    def _start(self, shift: Array, scale: Array) -> None:
        problem, self._width = self._problem, _FIRST_WIDTH
        net = self._given or new_network(problem, self._width, self._rng)
        net = copy_of(net, {}) if self._keeps_scaling else scaled(net, problem, shift, scale)
        self.fit = Collocation(problem, net, self._rng)
        self._values = self.fit.values(problem.probes)
        self._least: list[float] = []  # the least residual so far, after each round at this width

    def run_round(self, has_time: Callable[[], bool], may_change: bool) -> None:
        if may_change and self._least:
            self._adapt()
        self.fit.run_round(_ROUND_STEPS, has_time)
        self._least.append(min([*self._least[-1:], self.fit.residual]))

    def _adapt(self) -> None:
        fit, least = self.fit, self._least
        if not self._keeps_scaling and self._rescale():
            return
        if fit.is_overfit:
            fit.density = min(1.15 * fit.density, _MOST_DENSITY)
        if len(least) >= _LEAST_ROUNDS and least[len(least) // 2] < 2 * least[-1]:
            if self._given is None and self._width < _MOST_WIDTH:
                self._width, self._least = round(_GROWTH * self._width), []
                fit.net = widened(fit.net, self._problem, self._width, self._rng)
                fit.resample()
            else:
                self.has_stalled = least[len(least) // 2] < 1.1 * least[-1]

    def _rescale(self) -> bool:
        """Corrects a scaling that has proved to be far off. Returns whether it did."""
        fit, before = self.fit, self._values
        self._values = values = fit.values(self._problem.probes)
        middle, spread = values.mean(axis=0), np.ptp(values, axis=0) / 3
        # A function that is constant has a spread too, but one that changes with each round.
        is_small = (spread < 0.05 * fit.scale) & (rms(values - before) < 0.03 * spread)
        is_large = spread > 10 * fit.scale
        scale = np.where(is_small | is_large, spread, fit.scale)
        if is_small.any() and self._restarts < _MOST_RESTARTS:
            self._restarts += 1
            try:
                self._start(middle, scale)
            except FloatingPointError:
                return False
            return True
        if is_large.any():
            fit.net, self._least = rescaled(fit.net, self._problem, middle, scale), []
        return bool(is_large.any())
