"""Derivatives by the inputs, with hyper-dual numbers (Fike and Alonso, 2011).

For a derivative of order k, each value is a polynomial in k symbols whose squares are zero. Its
first axis has a coefficient for each subset of the symbols, which is numbered by its bits. Each of
the k inputs gets one symbol added, and the last coefficient of the result is then the derivative.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from .. import embeddings, layers
from .._data import Array
from ..activations import ActivationLike, name_and_setting
from .activations import ACTIVATIONS, rectifier
from .layers import PassState, apply

Parameters = Mapping[str, Array]


def times(a: Array, b: Array) -> Array:
    subsets = range(len(a))
    return np.array([sum(a[i] * b[k - i] for i in subsets if i & k == i) for k in subsets])


def plus(x: Array, constant: Array | float) -> Array:
    return np.concatenate([x[:1] + constant, x[1:]])


def _composed(x: Array, derivative: Callable[[Array, int], Array]) -> Array:
    """Returns f(x) by Taylor's series, where derivative(value, n) is the nth of f."""
    small, result = plus(x, -x[0]), np.zeros_like(x)
    for n in reversed(range(len(x).bit_length())):
        result = plus(times(result, small), derivative(x[0], n) / math.factorial(n))
    return result


def exp(x: Array) -> Array:
    return _composed(x, lambda value, _: np.exp(value))


def power(x: Array, p: float) -> Array:
    return _composed(x, lambda value, n: math.prod(p - i for i in range(n)) * value ** (p - n))


def sin(x: Array) -> Array:
    return _composed(x, lambda value, n: np.sin(value + n * math.pi / 2))


def softplus(x: Array) -> Array:
    def log(value: Array, n: int) -> Array:
        return -math.factorial(n - 1) * (-value) ** -n if n else np.log(value)

    return x * (x[0] > 0) + _composed(plus(exp(np.where(x[0] > 0, -x, x)), 1), log)


def sigmoid(x: Array) -> Array:
    return exp(-softplus(-x))


def tanh(x: Array) -> Array:
    return plus(2 * sigmoid(2 * x), -1)


def softmax(x: Array) -> Array:
    powers = exp(plus(x, -x[0].max(axis=1, keepdims=True)))
    return times(powers, power(powers.sum(axis=2, keepdims=True), -1))


def _normal_cdf(value: Array, n: int) -> Array:
    if not n:
        return np.vectorize(math.erfc)(-value / math.sqrt(2)) / 2
    hermite = np.polynomial.hermite_e.hermeval(-value, [0] * (n - 1) + [1])
    return hermite * np.exp(-(value**2) / 2) / math.sqrt(2 * math.pi)


def _gelu_tanh(x: Array) -> Array:
    return times(x, sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * times(x, times(x, x)))))


SMOOTH: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "softplus": softplus,
    "gelu": lambda x: times(x, _composed(x, _normal_cdf)),
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: times(x, sigmoid(x)),
    "mish": lambda x: times(x, tanh(softplus(x))),
    "sin": sin,
    "softmax": softmax,
    "exp": exp,
}


def _activated(x: Array, activation: ActivationLike, name: str, own: Parameters) -> Array:
    kind, setting = name_and_setting(activation)
    if kind in SMOOTH:
        return SMOOTH[kind](x)
    if kind == "elu":
        return np.where(x[0] > 0, x, setting * plus(exp(x * (x[0] <= 0)), -1))
    value, slope = (
        rectifier(x[0], own[f"{name}.slope"])
        if kind == "prelu"
        else ACTIVATIONS[kind](x[0], setting)
    )
    return np.concatenate([[value], x[1:] * slope])


def affine(x: Array, name: str, own: Parameters) -> Array:
    return plus(x @ own[f"{name}.weight"], own.get(f"{name}.bias", 0))


def _normalized(x: Array, epsilon: float) -> Array:
    return times(x, power(plus(times(x, x).mean(axis=2, keepdims=True), epsilon), -0.5))


def _through(layer: layers.Layer, x: Array, name: str, run: PassState) -> Array:
    own, inner = run.parameters, functools.partial(chain, x=x, run=run)
    match layer:
        case layers.Dense():
            return _activated(affine(x, name, own), layer.activation, name, own)
        case layers.Activation():
            return _activated(x, layer.activation, name, own)
        case layers.Gated():
            gate, value = np.split(affine(x, name, own), 2, axis=2)
            return times(_activated(gate, layer.activation, name, own), value)
        case layers.LayerNorm():
            standard = _normalized(x - x.mean(axis=2, keepdims=True), layer.epsilon)
            return plus(standard * own[f"{name}.gain"], own[f"{name}.shift"])
        case layers.RMSNorm():
            return _normalized(x, layer.epsilon or run.machine_epsilon) * own[f"{name}.gain"]
        case layers.Residual():
            value = inner(layer.layers, name=name)
            return value + inner(layer._shortcut_layers(value.shape[2]), name=f"{name}.shortcut")
        case layers.Concat():
            return np.concatenate([x, inner(layer.layers, name=name)], axis=2)
        case embeddings.PeriodicEmbedding():
            angles = plus(
                x[..., : layer.columns, None] * own[f"{name}.rate"], own[f"{name}.offset"]
            )
            maps = own[f"{name}.map"].reshape(layer.columns, layer.size, layer.features)
            mixed = np.einsum("trck,csk->trcs", sin(angles), maps).reshape(*x.shape[:2], -1)
            return np.concatenate([x, mixed], axis=2)
    # Any other layer is linear in pieces, so its own backward pass gives its matrix at each row.
    value, backward = apply(layer, x[0], name, run)
    matrix = [backward(np.broadcast_to(unit, value.shape)) for unit in np.eye(value.shape[1])]
    return np.concatenate([[value], np.einsum("tri,ori->tro", x[1:], matrix)])


def chain(given: Iterable[layers.Layer | int], x: Array, name: str, run: PassState) -> Array:
    for index, layer in enumerate(layers.as_layers(given)):
        x = _through(layer, x, f"{name}.{index}", run)
    return x


def seeded(X: Array, inputs: Sequence[int]) -> Array:
    """Returns the rows with a symbol added to each of those inputs."""
    x = np.zeros((2 ** len(inputs), *X.shape))
    x[0] = X
    for symbol, column in enumerate(inputs):
        x[1 << symbol, :, column] = 1
    return x
