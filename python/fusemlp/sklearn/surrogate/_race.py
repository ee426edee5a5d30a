"""Races small networks on one target by their evidence, with successive halving.

Each trains by Bayesian Levenberg-Marquardt on all the rows, so none need be held out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, softmax

from ...least_squares import LeastSquares, Observations
from ...network import MLP
from ...outputs import Gaussian
from .._types import Array
from .._workers import Map
from ._architectures import ARCHITECTURES, Architecture, Pieces, hidden_layers
from ._design import Design


class Round(NamedTuple):
    networks: int  # how many take part
    steps: int  # how many more each takes
    # In a first round, this many of the best shapes then start again, once for each number.
    repeats: tuple[int, ...] = ()


# With few residuals, steps are quick and luck matters. With many, the evidence is sooner clear.
_FEW_RESIDUALS, _MANY_RESIDUALS = 150, 800
# A member's weight falls by a factor of e for this much of its score. The evidence itself would
# give nearly all the weight to one member, and a mean of several predicts better.
_TEMPERATURE = 0.3
_LEAST_WEIGHT = 0.02
# This many networks are compared at that many points between the rows.
_COMPARED, _PROBES = 7, 1000
# On a grid, a network's own uncertainty is measured at this many points between the levels.
_GRID_PROBES = 64
# With this many inputs, a network can fit the rows through the wrong ones before the evidence has
# found the right ones. So the first round has batches of this many networks, and each starts from
# what the earlier ones found.
_MANY_INPUTS, _BATCH = 5, 4
# The square of an input's emphasis is at least the first number, plus the second times the share
# of the target's variance that is not yet predicted.
_LEAST_SHARE, _DOUBT = 0.0025, 6


def rounds_for(design: Design, is_brief: bool = False) -> tuple[Round, ...]:
    if is_brief:
        return Round(4, 30), Round(2, 100)
    if design.residuals > _MANY_RESIDUALS:
        return Round(8, 30, (2,)), Round(4, 40), Round(2, 180)
    if design.residuals > _FEW_RESIDUALS:
        return Round(16, 26, (4,)), Round(6, 32), Round(4, 92)
    return Round(16, 30, (4, 4)), Round(10, 40), Round(6, 130)


class Entrant:
    """A network in the race, with its solver."""

    def __init__(
        self, design: Design, architecture: Architecture, seed: int, emphasis: Array
    ) -> None:
        """`emphasis` multiplies each input inside the network."""
        inputs = design.X.shape[1]
        hidden = hidden_layers(architecture, design)
        self._probes = design.between_levels(_GRID_PROBES) if design.grid_levels else None
        self.architecture, self._design = architecture, design
        self.net = MLP(
            inputs, hidden, Gaussian(), seed=seed, dtype="float64", threads=1, standardize=False
        )
        if isinstance(architecture[0], Pieces):  # They reach from -1 to 1.
            emphasis = 1 / np.maximum(abs(design.X).max(axis=0), 1)
        scaling = {"scaling.input_shift": np.zeros(inputs), "scaling.input_scale": 1 / emphasis}
        self.net.load_state_dict(self.net.state_dict() | scaling)
        known = Observations(
            design.X, design.y, sample_weight=design.weights, jacobian=design.jacobian
        )
        self._solver = LeastSquares(self.net, [known], bayesian=True)

    def advance(self, steps: int, should_stop: Callable[[], bool]) -> None:
        """Takes steps, and sets `score`, which is about the log evidence for each residual."""
        for _ in range(steps):
            if should_stop() or not self._solver.step():
                break
        self.posterior, design = self._solver.posterior(), self._design
        # The evidence forgives large errors in a few places, if the network is uncertain there.
        expected = np.exp(-2 * self.posterior.log_evidence / design.residuals) / (
            2 * np.pi * np.exp(1)
        )
        error = np.mean(design.weights * self.left_out_errors() ** 2)
        if self._probes is not None:
            # Any curve through an input's levels predicts a row of a grid that is left out.
            slopes = self.net.parameter_jacobian(self._probes)[:, 0]
            error += np.sum((slopes @ self.posterior.covariance_root) ** 2) / len(slopes)
        excess = error / expected
        self.score = self.posterior.log_evidence / design.residuals - np.log1p(excess) / 2

    @property
    def unexplained(self) -> Array:
        """One minus the leverage of each row's value."""
        return np.maximum(1 - self.posterior.leverages[: len(self._design.X)], 1e-9)

    def left_out_errors(self) -> Array:
        """Returns about what each row's error would be, had the network not trained on it."""
        return (self._design.y[:, 0] - self.net.predict(self._design.X)) / self.unexplained


def typical_square(errors: Array) -> float:
    """Returns the variance of a normal distribution with the same 90% quantile of sizes.

    A few leave-one-out errors can be far too large, since they come from a linearisation.
    """
    return float(np.quantile(errors**2, 0.9) / ndtri(0.95) ** 2)


def _emphasis(ranked: Sequence[Entrant], design: Design) -> Array:
    """Returns a factor for each input, which is larger the more the target depends on it.

    What the networks cannot predict may depend on any input, so it adds to all the factors.
    """
    members, weights = members_of(ranked, design, _BATCH)
    slopes = np.tensordot(weights, [x.net.jacobian(design.X)[:, 0] for x in members], 1)
    sizes = np.mean(slopes**2, axis=0)
    unexplained = typical_square(weights @ [x.left_out_errors() for x in members])
    share = min(_DOUBT * unexplained + _LEAST_SHARE, 1)
    return np.sqrt((1 - share) * sizes / (sizes.mean() or 1) + share)


def race(
    design: Design,
    seed: int,
    rounds: Sequence[Round],
    architectures: Sequence[Architecture] = ARCHITECTURES,
    map_: Map = map,
    should_stop: Callable[[], bool] = bool,
) -> list[Entrant]:
    """Returns all the entrants, by the round that they reached and then by their score."""
    rng, first = np.random.default_rng(seed), rounds[0]

    def advance(running: list[Entrant], steps: int) -> list[Entrant]:
        list(map_(lambda x: x.advance(steps, should_stop), running))
        return running

    def ranked(running: list[Entrant]) -> list[Entrant]:
        return sorted(running, key=lambda x: -x.score)

    entrants: list[Entrant] = []
    weighs_inputs = design.varying_inputs >= _MANY_INPUTS

    def enter(shapes: Sequence[Architecture]) -> None:
        emphasis = np.ones(design.X.shape[1])
        if entrants and weighs_inputs:
            emphasis = _emphasis(entrants, design)
        new = [Entrant(design, x, int(rng.integers(2**31)), emphasis) for x in shapes]
        entrants[:] = ranked(entrants + advance(new, first.steps))

    shapes, size = architectures[: first.networks], _BATCH if weighs_inputs else first.networks
    for start in range(0, len(shapes), size):
        enter(shapes[start : start + size])
    for count in first.repeats:
        enter(list(dict.fromkeys(x.architecture for x in entrants))[:count])
    for networks, steps, _ in rounds[1:]:
        entrants[:networks] = ranked(advance(entrants[:networks], steps))
    return entrants


def members_of(ranked: Sequence[Entrant], design: Design, most: int) -> tuple[list[Entrant], Array]:
    """Returns those of the first `most` entrants that are worth averaging, and their weights.

    The evidence cannot see a network that swings wildly between the rows. So each is compared with
    the median of the leading ones, at points whose inputs come from two rows.
    """
    rng = np.random.default_rng(0)
    pairs = design.X[rng.integers(len(design.X), size=(2, _PROBES))]
    probes = np.where(rng.random(pairs[0].shape) < 0.5, pairs[0], pairs[1])
    if design.grid_levels:  # Those points would be rows.
        probes = design.between_levels(_PROBES)
    each = np.array([x.net.predict(probes) for x in ranked[:_COMPARED]])
    squares = np.mean((each - np.median(each, axis=0)) ** 2, axis=1)
    # The closest network may be the median itself, so the next shows what distance is usual.
    squares += np.sort(squares)[:2].max() + 1e-100
    evidence = np.array([x.score for x in ranked[:most]])
    weights = softmax(evidence / _TEMPERATURE - np.log(squares[:most]))
    kept = np.flatnonzero(weights >= _LEAST_WEIGHT * weights.max())
    return [ranked[x] for x in kept.tolist()], weights[kept] / weights[kept].sum()
