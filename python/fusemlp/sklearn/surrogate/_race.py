"""Races small networks on one target by their evidence, with successive halving.

Each trains by Bayesian Levenberg-Marquardt on all the rows, so none need be held out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...least_squares import LeastSquares, Observations
from ...network import MLP
from ...outputs import Gaussian
from .._types import Array
from .._workers import Map
from ._architectures import ARCHITECTURES, PILOTS, Architecture, hidden_layers
from ._design import Design


class Round(NamedTuple):
    networks: int  # how many take part
    steps: int  # how many more each takes


# With more residuals than this, steps are slower and the evidence is sooner clear.
_MANY_RESIDUALS = 800
# A member's weight falls by a factor of e for this much log evidence in each row. Evidence itself
# would give nearly all the weight to one member, and a mean of several predicts better.
_TEMPERATURE = 0.15
_LEAST_WEIGHT = 0.02
# With this many inputs, a network can fit the rows through the wrong ones before the evidence has
# found the right ones. So pilot networks first measure how much each input matters.
_MANY_INPUTS, _PILOT_STEPS, _LEAST_EMPHASIS = 5, 26, 0.05


def rounds_for(design: Design, is_brief: bool = False) -> tuple[Round, ...]:
    if is_brief:
        return Round(4, 30), Round(2, 100)
    if design.residuals > _MANY_RESIDUALS:
        return Round(8, 30), Round(4, 40), Round(2, 180)
    return Round(14, 30), Round(8, 40), Round(4, 130)


class Entrant:
    """A network in the race, with its solver."""

    def __init__(
        self, design: Design, architecture: Architecture, seed: int, emphasis: Array
    ) -> None:
        """`emphasis` multiplies each input inside the network."""
        inputs = design.X.shape[1]
        hidden = hidden_layers(architecture, design.varying_inputs, design.residuals)
        self.architecture = architecture
        self.net = MLP(
            inputs, hidden, Gaussian(), seed=seed, dtype="float64", threads=1, standardize=False
        )
        scaling = {"scaling.input_shift": np.zeros(inputs), "scaling.input_scale": 1 / emphasis}
        self.net.load_state_dict(self.net.state_dict() | scaling)
        known = Observations(
            design.X, design.y, sample_weight=design.weights, jacobian=design.jacobian
        )
        self._solver = LeastSquares(self.net, [known], bayesian=True)

    def advance(self, steps: int, should_stop: Callable[[], bool]) -> None:
        for _ in range(steps):
            if should_stop() or not self._solver.step():
                break
        self.posterior = self._solver.posterior()


def _emphasis(pilots: Sequence[Entrant], design: Design) -> Array:
    """Returns a factor for each input, which is larger the more the target depends on it."""
    weights = weights_of(pilots, design)
    slopes = sum(w * x.net.jacobian(design.X)[:, 0] for w, x in zip(weights, pilots, strict=False))
    sizes = np.mean(slopes**2, axis=0)
    return np.sqrt(sizes / (sizes.mean() or 1) + _LEAST_EMPHASIS**2)


def race(
    design: Design,
    seed: int,
    rounds: Sequence[Round],
    architectures: Sequence[Architecture] = ARCHITECTURES,
    map_: Map = map,
    should_stop: Callable[[], bool] = bool,
) -> list[Entrant]:
    """Returns all the entrants, by the round that they reached and then by their evidence."""
    rng, emphasis = np.random.default_rng(seed), np.ones(design.X.shape[1])

    def entered(shapes: Sequence[Architecture]) -> list[Entrant]:
        return [Entrant(design, x, int(rng.integers(2**31)), emphasis) for x in shapes]

    def ranked(running: list[Entrant], steps: int) -> list[Entrant]:
        list(map_(lambda x: x.advance(steps, should_stop), running))
        return sorted(running, key=lambda x: -x.posterior.log_evidence)

    if design.varying_inputs >= _MANY_INPUTS:
        pilots = entered(PILOTS[: max(rounds[0].networks // 3, 2)])
        emphasis = _emphasis(ranked(pilots, _PILOT_STEPS), design)
    entrants = entered(architectures[: rounds[0].networks])
    for networks, steps in rounds:
        entrants[:networks] = ranked(entrants[:networks], steps)
    return entrants


def weights_of(finalists: Sequence[Entrant], design: Design) -> Array:
    """Returns the weights of the first few finalists. The others would have too little."""
    evidence = np.array([x.posterior.log_evidence for x in finalists])
    weights = np.exp((evidence - evidence[0]) / (_TEMPERATURE * design.residuals))
    weights = weights[weights >= _LEAST_WEIGHT]
    return weights / weights.sum()
