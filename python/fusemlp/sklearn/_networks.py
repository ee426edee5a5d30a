"""Makes an estimator's network, from random draws or from given weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ..activations import ActivationLike
from ..layers import Dense, Dropout, Layer
from ..network import MLP
from ..outputs import Output
from ..parameters import assign
from ._types import Array


def hidden_layers(
    widths: Sequence[int], activation: ActivationLike, dropout: float
) -> tuple[Layer, ...]:
    activation = "sigmoid" if activation == "logistic" else activation
    after = [Dropout(float(dropout))] if dropout else []
    return tuple(x for units in widths for x in [Dense(int(units), activation, init=0.0), *after])


def widths_of(hidden: Sequence[Layer]) -> list[int]:
    return [layer.units for layer in hidden if isinstance(layer, Dense)]


def random_network(
    inputs: int, hidden: Sequence[Layer], output: Output, dtype: Any, rng: np.random.RandomState
) -> MLP:
    """Returns a network whose weights are drawn in scikit-learn's order: W0, b0, W1, b1, ..."""
    is_logistic = any(isinstance(x, Dense) and x.activation == "sigmoid" for x in hidden)
    net = MLP(inputs, hidden, output, seed=0, dtype=dtype, standardize=False)
    for weight, bias in zip(net.weights, net.biases, strict=True):
        limit = math.sqrt((2 if is_logistic else 6) / sum(weight.shape))
        weight[...] = rng.uniform(-limit, limit, weight.shape)
        bias[...] = last = rng.uniform(-limit, limit, bias.shape)
    # The bits of the last draw seed dropout, since an extra draw would change all later ones.
    net._reseed(int(np.asarray(last).view(np.uint64)[-1]))
    return net


def sizes_of(coefs: Sequence[Any]) -> list[int]:
    """Returns the number of inputs, and then the width of each layer."""
    shapes = [np.shape(matrix) for matrix in coefs]
    are_matrices = shapes and all(len(shape) == 2 for shape in shapes)
    if not are_matrices or any(below[1] != above[0] for below, above in pairwise(shapes)):
        raise ValueError(
            "coefs_ must be matrices, each with a row for each column of the one before, but "
            f"their shapes are {shapes}."
        )
    return [shapes[0][0], *(shape[1] for shape in shapes)]


def network_with_weights(
    old: MLP | None,
    inputs: int,
    hidden: Sequence[Layer],
    output: Output,
    dtype: Any,
    coefs: Sequence[Array],
    intercepts: Sequence[Array],
) -> MLP:
    """Returns a network with these weights, and with `old`'s training state if shapes match."""
    net = MLP(
        inputs, hidden, output, seed=0 if old is None else old.seed, dtype=dtype, standardize=False
    )
    if old is not None:
        net._resume_from(old)
    assign("coefs_", net.weights, coefs)
    assign("intercepts_", net.biases, intercepts)
    return net
