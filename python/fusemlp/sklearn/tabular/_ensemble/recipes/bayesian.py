"""The recipe for small tables of smooth functions, which races the networks of a surrogate."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .....embeddings import CategoryEmbedding, Scale
from .....layers import Dense, Gated, Layer
from .....network import MLP
from .....outputs import Gaussian
from ...._types import Array
from ....surrogate._design import scaled, without_copies
from ....surrogate._race import Round, race
from ..._encoder import Encoder
from ..tasks import Regression, RegressionLoss, Task
from .recipe import Recipe

_LEAST_ROWS, _MOST_ROWS, _MOST_INPUTS = 20, 2000, 24
# The race runs once for each split and each refit, so it is shorter than a surrogate's.
_ROUNDS = Round(4, 25, (2,)), Round(2, 35), Round(1, 90)
_MANY_ROWS, _ROUNDS_OF_MANY = 600, (Round(4, 20), Round(1, 80))
# A row and a step take as long as this much of another recipe's `work`.
_WORK = 5000
# Cosines of these rates undo the encoder's squashing, up to this many interquartile ranges.
_RATES, _EXACT_RANGE = (0.0, 0.4, 0.8, 1.2), 1.3


def _read_inputs(encoder: Encoder) -> Array:
    """Returns the places of the scaled values, the plain inputs and the one-hot categories.

    Ranks have kinks, and target encodings are noisy, so they are left out.
    """
    encodings = encoder.target_encoding_inputs
    one_hot = encodings.stop + np.arange(sum(encoder.code_counts))
    return np.append(np.arange(encoder.feature_count, encodings.start), one_hot)


def suits(encoder: Encoder, task: Task, rows: int) -> bool:
    """Returns whether the recipe should race. Its networks cannot be kept monotone."""
    if encoder.directions:
        return False
    is_squared_error = isinstance(task, Regression) and task.loss == RegressionLoss()
    is_small = _LEAST_ROWS <= rows <= _MOST_ROWS and len(_read_inputs(encoder)) <= _MOST_INPUTS
    return is_squared_error and task.width == 1 and is_small and encoder.feature_count > 0


@dataclass(frozen=True)
class BayesianRecipe(Recipe):
    """Trains by Bayesian Levenberg-Marquardt, and uses none of the fields."""

    def work(self, encoder: Encoder, rows: int) -> float:
        return _WORK * sum(x.networks * x.steps for x in _ROUNDS)

    def varied(self, rng: np.random.RandomState, effort: float = 1.0) -> Recipe:
        """Returns the same recipe, which another seed will vary."""
        return self


def _front_layer(encoder: Encoder) -> tuple[Array, Array, Array]:
    """Returns R, S and M, for which (cos(x R) * x S) M has the inputs that are read.

    The encoder squashes each scaled value z to s = z / sqrt(1 + z^2 / 9), which would make even a
    straight line a curve to be learned. So s is multiplied by a sum of cosines that undoes that for
    ordinary values. It still limits outliers.
    """
    z = np.linspace(0, _EXACT_RANGE, 32)
    ratios = np.sqrt(1 + z * z / 9)
    mixture = np.linalg.lstsq(np.cos(np.outer(z / ratios, _RATES)), ratios, rcond=None)[0]
    places, count = _read_inputs(encoder), encoder.feature_count
    others = len(places) - count
    source = np.append(np.repeat(np.arange(count), len(_RATES)), count + np.arange(others))
    width = encoder.target_encoding_inputs.stop + sum(encoder.code_counts)
    selection = (np.arange(width)[:, None] == places[source]).astype(np.float64)
    rates = np.append(np.tile(_RATES, count), np.zeros(others))
    factors = np.append(np.tile(mixture, count), np.ones(others))
    return selection * rates, selection, factors[:, None] * np.eye(len(places))[source]


def train_bayesian(
    encoder: Encoder,
    seed: int,
    examples: tuple[Array, Array, Array | None],
    should_stop: Callable[[], bool],
) -> MLP:
    """Returns the network with the most evidence, as one that takes all the encoder's inputs."""
    (inputs, targets, weights), counts = examples, encoder.code_counts
    first, (rates, selection, mixture) = encoder.width - len(counts), _front_layer(encoder)
    one_hot = [x[:, None] == range(n) for x, n in zip(inputs[:, first:].T, counts, strict=True)]
    X = np.hstack([inputs[:, :first], *one_hot], dtype=np.float64)
    X, y = np.cos(X @ rates) * (X @ selection) @ mixture, targets.astype(np.float64).reshape(-1, 1)
    design, units = scaled(without_copies(X, y, weights, None))
    rounds = _ROUNDS if len(X) <= _MANY_ROWS else _ROUNDS_OF_MANY
    best = race(design, seed, rounds, should_stop=should_stop)[0].net

    given = best.state_dict()
    scale = units.input_scale * given["scaling.input_scale"]
    given["output.weight"] *= units.target_scale
    given["output.bias"] = given["output.bias"] * units.target_scale + units.target_shift

    # `simplified` removes the unused inputs from the layer that follows a `Scale`.
    embedding: list[Layer] = [CategoryEmbedding(counts, max(counts))] if counts else []
    front = Scale(), Gated(len(mixture), "sin"), Dense(len(scale), "identity")
    arrays = [*map(np.eye, counts), np.ones(len(rates)), np.hstack([rates, selection])]
    arrays += [np.repeat([np.pi / 2, 0], len(mixture)), mixture / scale, -units.input_shift / scale]
    arrays += [given[x] for x in best.parameters]
    hidden = [*embedding, *front, *best.hidden]
    net = MLP(encoder.width, hidden, Gaussian(), seed=seed, standardize=False)
    net.load_state_dict(dict(zip(net.parameters, arrays, strict=True)))
    return net
