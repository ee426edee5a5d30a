"""Each activation maps (z, setting) to its value and its derivative."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from .._data import Array

ValueAndSlope = tuple[Array, Array]


def softplus(z: Array) -> Array:
    return np.logaddexp(0, z)


def sigmoid(z: Array) -> Array:
    return np.exp(-softplus(-z))


def log_softmax(z: Array) -> Array:
    shifted = z - z.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def rectifier(z: Array, slope: float | Array) -> ValueAndSlope:
    return np.maximum(z, 0) + slope * np.minimum(z, 0), np.where(z > 0, 1.0, slope)


def elu(z: Array, alpha: float) -> ValueAndSlope:
    below = np.minimum(z, 0)
    return np.where(z > 0, z, alpha * np.expm1(below)), np.where(z > 0, 1, alpha * np.exp(below))


def selu(z: Array, _: float) -> ValueAndSlope:
    value, slope = elu(z, 1.6732632423543772)
    return 1.0507009873554805 * value, 1.0507009873554805 * slope


def gated(z: Array, gate: Array, gate_slope: Array) -> ValueAndSlope:
    return z * gate, gate + z * gate_slope


def gelu(z: Array, _: float) -> ValueAndSlope:
    cdf = np.vectorize(math.erfc)(-z / math.sqrt(2)) / 2
    return gated(z, cdf, np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))


def gelu_tanh(z: Array, _: float) -> ValueAndSlope:
    factor, cubic = math.sqrt(2 / math.pi), 0.044715
    curve = np.tanh(factor * (z + cubic * z**3))
    return gated(z, (1 + curve) / 2, (1 - curve**2) / 2 * factor * (1 + 3 * cubic * z**2))


def mish(z: Array, _: float) -> ValueAndSlope:
    gate = np.tanh(softplus(z))
    return gated(z, gate, (1 - gate**2) * sigmoid(z))


ACTIVATIONS: dict[str, Callable[[Array, float], ValueAndSlope]] = {
    "identity": lambda z, _: (z, np.ones_like(z)),
    "relu": lambda z, _: rectifier(z, 0.0),
    "leaky_relu": rectifier,
    "abs": lambda z, _: rectifier(z, -1.0),
    "tanh": lambda z, _: (np.tanh(z), 1 - np.tanh(z) ** 2),
    "hard_tanh": lambda z, _: (np.clip(z, -1, 1), 1.0 * (abs(z) < 1)),
    "sigmoid": lambda z, _: (sigmoid(z), sigmoid(z) * sigmoid(-z)),
    "softplus": lambda z, _: (softplus(z), sigmoid(z)),
    "elu": elu,
    "selu": selu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "silu": lambda z, _: gated(z, sigmoid(z), sigmoid(z) * sigmoid(-z)),
    "mish": mish,
    "sin": lambda z, _: (np.sin(z), np.cos(z)),
}
