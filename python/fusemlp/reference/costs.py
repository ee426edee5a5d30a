"""Each cost maps (z, y, settings) to each row's cost and its gradient with respect to z.

z is (rows, linear outputs) and y is (rows, targets).
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from .._data import Array
from .activations import ValueAndSlope, log_softmax, sigmoid, softplus

Settings = tuple[float, ...]


def soft_categorical(z: Array, y: Array, settings: Settings) -> ValueAndSlope:
    (smoothing,) = settings
    wanted = (1 - smoothing) * y + smoothing / z.shape[1]
    return -(wanted * log_softmax(z)).sum(axis=1), np.exp(log_softmax(z)) - wanted


def categorical(z: Array, y: Array, settings: Settings) -> ValueAndSlope:
    return soft_categorical(z, y == np.arange(z.shape[1]), settings)


def bernoulli(z: Array, y: Array, _: Settings) -> ValueAndSlope:
    return (y * softplus(-z) + (1 - y) * softplus(z)).sum(axis=1), sigmoid(z) - y


def huber(z: Array, y: Array, settings: Settings) -> ValueAndSlope:
    (delta,) = settings
    size = abs(z - y)
    costs = np.where(size <= delta, size**2 / 2, delta * (size - delta / 2))
    return costs.sum(axis=1), np.clip(z - y, -delta, delta)


def bounded_tanh(z: Array, y: Array, _: Settings) -> ValueAndSlope:
    errors = np.tanh(z) - y
    return (errors**2).sum(axis=1) / 2, errors * (1 - np.tanh(z) ** 2)


def bounded_sigmoid(z: Array, y: Array, _: Settings) -> ValueAndSlope:
    errors = sigmoid(z) - y
    return (errors**2).sum(axis=1) / 2, errors * sigmoid(z) * sigmoid(-z)


def poisson(z: Array, y: Array, _: Settings) -> ValueAndSlope:
    log_factorial = np.vectorize(math.lgamma)(y + 1)
    return (np.exp(z) - y * z + log_factorial).sum(axis=1), np.exp(z) - y


def tweedie(z: Array, y: Array, settings: Settings) -> ValueAndSlope:
    (power,), mean = settings, np.exp(z)
    low, high = 1 - power, 2 - power
    if power == 2:
        costs = y / mean - np.log(y / mean) - 1
    else:
        costs = y**high / (low * high) - y * mean**low / low + mean**high / high
    return costs.sum(axis=1), (mean - y) * mean**low


def _normal(mean: Array, raw: Array, y: Array, min_scale: float) -> tuple[Array, Array, Array]:
    """Returns the negative log-density, and its derivatives with respect to `mean` and `raw`."""
    scale = min_scale + softplus(raw)
    cost = (y - mean) ** 2 / (2 * scale**2) + np.log(scale) + math.log(2 * math.pi) / 2
    return cost, (mean - y) / scale**2, (1 / scale - (y - mean) ** 2 / scale**3) * sigmoid(raw)


def scaled_gaussian(z: Array, y: Array, settings: Settings) -> ValueAndSlope:
    mean, raw = np.split(z, 2, axis=1)
    cost, d_mean, d_raw = _normal(mean, raw, y, settings[0])
    return cost.sum(axis=1), np.hstack([d_mean, d_raw])


def mixture(z: Array, y: Array, settings: Settings) -> ValueAndSlope:
    rows, outputs = y.shape
    components = z.shape[1] // (1 + 2 * outputs)
    log_prior = log_softmax(z[:, :components])
    mean, raw = (x.reshape(rows, components, outputs) for x in np.split(z[:, components:], 2, 1))
    cost, d_mean, d_raw = _normal(mean, raw, y[:, None], settings[0])
    log_joint = log_prior - cost.sum(axis=2)
    posterior = np.exp(log_softmax(log_joint))
    slopes = [(posterior[..., None] * x).reshape(rows, -1) for x in (d_mean, d_raw)]
    gradient = np.hstack([np.exp(log_prior) - posterior, *slopes])
    return -np.logaddexp.reduce(log_joint, axis=1), gradient


def quantile(z: Array, y: Array, settings: Settings) -> ValueAndSlope:
    levels = np.array(settings)[:, None]
    raw = z.reshape(len(z), len(levels), -1)
    is_first = np.arange(len(levels))[:, None] == 0
    error = np.where(is_first, raw, softplus(raw)).cumsum(axis=1) - y[:, None]
    slope = (error > 0) - levels
    from_above = slope[:, ::-1].cumsum(axis=1)[:, ::-1]
    gradient = from_above * np.where(is_first, 1, sigmoid(raw))
    return (error * slope).sum(axis=(1, 2)), gradient.reshape(z.shape)


COSTS: dict[str, Callable[[Array, Array, Settings], ValueAndSlope]] = {
    "categorical": categorical,
    "soft_categorical": soft_categorical,
    "bernoulli": bernoulli,
    "gaussian": lambda z, y, _: (((z - y) ** 2).sum(axis=1) / 2, z - y),
    "partial_gaussian": lambda z, y, _: COSTS["gaussian"](z, np.where(np.isnan(y), z, y), ()),
    "laplace": lambda z, y, _: (abs(z - y).sum(axis=1), np.sign(z - y)),
    "huber": huber,
    "bounded_tanh": bounded_tanh,
    "bounded_sigmoid": bounded_sigmoid,
    "poisson": poisson,
    "tweedie": tweedie,
    "scaled_gaussian": scaled_gaussian,
    "mixture": mixture,
    "quantile": quantile,
}
