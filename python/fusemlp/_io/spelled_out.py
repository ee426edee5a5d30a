"""ONNX operators in terms of simpler ones.

ONNX Runtime lacks these in float64, and their settings would be rounded to float32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .description import Builder, NamedConstant, Value

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@functools.cache
def erf_series(dtype: np.dtype[Any]) -> tuple[float, float, list[float]]:
    """For x >= 0, 1 - erf(x) is exp(-x^2) times a polynomial in a / (2 + x) - b.

    This gives a, b and the terms, constant first. They interpolate up to where erf rounds to 1.
    """
    end, degree = (4, 7) if dtype == np.float32 else (6, 18)
    a, b = 4 * (2 + end) / end, (4 + end) / end

    def wanted(points: Any) -> list[float]:
        return [math.erfc(x) * math.exp(x * x) for x in a / (points + b) - 2]

    chebyshev: Any = np.polynomial.chebyshev
    return a, b, chebyshev.cheb2poly(chebyshev.chebinterpolate(wanted, degree)).tolist()


def _erf(g: Builder, x: Value) -> Value:
    a, b, terms = erf_series(g.dtype)
    t, series = g.Sub(g.Div(a, g.Add(g.Abs(x), 2.0)), b), terms[-1]
    for term in terms[-2::-1]:
        series = g.Add(g.Mul(t, series), term)
    return g.Mul(g.Sign(x), g.Sub(1.0, g.Mul(g.Exp(g.Neg(g.Mul(x, x))), series)))


def _rectifier(g: Builder, x: Value, alpha: Any) -> Value:
    return g.Where(g.Greater(x, 0.0), x, g.Mul(x, alpha))


def _elu(g: Builder, x: Value, alpha: float) -> Value:
    return g.Where(g.Greater(x, 0.0), x, g.Mul(g.Sub(g.Exp(x), 1.0), alpha))


def _softplus(g: Builder, x: Value) -> Value:
    return g.Add(g.Relu(x), g.Log(g.Add(g.Exp(g.Neg(g.Abs(x))), 1.0)))


def _layer_norm(
    g: Builder, x: Value, gain: NamedConstant, shift: NamedConstant, epsilon: float
) -> Value:
    width = len(gain.array)
    x = g.Sub(x, g.Mul(g.ReduceSum(x, [1]), 1 / width))
    return g.Add(g.Mul(g.unit_rms(x, width, epsilon), gain), shift)


def _conv(g: Builder, x: Value, kernels: NamedConstant, group: int) -> Value:
    """A convolution with a group for each channel, and kernels as long as the channels."""
    by_group = kernels.with_array(kernels.array.reshape(group, -1, kernels.array.shape[-1]))
    return g.ReduceSum(g.Mul(g.Unsqueeze(x, [2]), by_group), [3], keepdims=0)


SPELLED_OUT: dict[str, Callable[..., Value]] = {
    "Conv": _conv,
    "Elu": _elu,
    "Erf": _erf,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": _rectifier,
    "Mish": lambda g, x: g.Mul(x, g.Tanh(g.Softplus(x))),
    "PRelu": _rectifier,
    "Selu": lambda g, x: g.Mul(g.Elu(x, alpha=SELU_ALPHA), SELU_SCALE),
    "Softplus": _softplus,
}
