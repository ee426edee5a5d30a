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
from ._architectures import ARCHITECTURES, Architecture, hidden_layers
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


def rounds_for(design: Design, is_brief: bool = False) -> tuple[Round, ...]:
    if is_brief:
        return Round(4, 30), Round(2, 100)
    if design.residuals > _MANY_RESIDUALS:
        return Round(8, 30), Round(4, 40), Round(2, 180)
    return Round(14, 30), Round(8, 40), Round(4, 130)


class Entrant:
    """A network in the race, with its solver."""

    def __init__(self, design: Design, architecture: Architecture, seed: int) -> None:
        inputs = design.X.shape[1]
        hidden = hidden_layers(architecture, design.varying_inputs, design.residuals)
        self.architecture = architecture
        self.net = MLP(
            inputs, hidden, Gaussian(), seed=seed, dtype="float64", threads=1, standardize=False
        )
        known = Observations(
            design.X, design.y, sample_weight=design.weights, jacobian=design.jacobian
        )
        self._solver = LeastSquares(self.net, [known], bayesian=True)

    def advance(self, steps: int, should_stop: Callable[[], bool]) -> None:
        for _ in range(steps):
            if should_stop() or not self._solver.step():
                break
        self.posterior = self._solver.posterior()


def race(
    design: Design,
    seed: int,
    rounds: Sequence[Round],
    architectures: Sequence[Architecture] = ARCHITECTURES,
    map_: Map = map,
    should_stop: Callable[[], bool] = bool,
) -> list[Entrant]:
    """Returns all the entrants, by the round that they reached and then by their evidence."""
    rng, count = np.random.default_rng(seed), len(architectures)
    seeds = rng.integers(2**31, size=rounds[0].networks).tolist()
    entrants = [Entrant(design, architectures[i % count], x) for i, x in enumerate(seeds)]
    for networks, steps in rounds:
        running = entrants[:networks]
        list(map_(lambda x, steps=steps: x.advance(steps, should_stop), running))  # type: ignore[misc]
        entrants[:networks] = sorted(running, key=lambda x: -x.posterior.log_evidence)
    return entrants


def weights_of(finalists: Sequence[Entrant], design: Design) -> Array:
    """Returns the weights of the first few finalists. The others would have too little."""
    evidence = np.array([x.posterior.log_evidence for x in finalists])
    weights = np.exp((evidence - evidence[0]) / (_TEMPERATURE * design.residuals))
    weights = weights[weights >= _LEAST_WEIGHT]
    return weights / weights.sum()
