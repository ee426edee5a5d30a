"""The ONNX operators that the importer runs itself, and what older opsets mean by a node."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..._data import Array
from ..._engine.special import softplus
from ...outputs.base import sigmoid


def _like(x: Array, values: Any) -> Array:
    return np.broadcast_to(np.asarray(values, np.float64), x.shape)


def _by_channel(x: Array, values: Array) -> Array:
    """Broadcasts values whose axes start at the second axis of x."""
    return _like(x, values.reshape(*values.shape, *[1] * (x.ndim - 1 - values.ndim)))


def _batch_norm(x: Array, *given: Array, epsilon: float = 1e-5, **settings: Any) -> Array:
    if settings.get("training_mode"):
        raise ValueError("it is in training mode")
    gain, shift, mean, variance = (_by_channel(x, y) for y in given)
    return (x - mean) / np.sqrt(variance + epsilon) * gain + shift


def _layer_norm(
    x: Array, gain: Array, shift: Any = None, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Array:
    axes = tuple(range(axis % x.ndim, x.ndim))
    x = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)
    return x * _like(x, gain) + _like(x, 0 if shift is None else shift)


def _rms_norm(x: Array, gain: Array, axis: int = -1, epsilon: float = 1e-5, **_: Any) -> Array:
    axes = tuple(range(axis % x.ndim, x.ndim))
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon) * _like(x, gain)


def _log_softmax(x: Array, axis: int = -1, flattens: bool = False) -> Array:
    """The log-softmax along `axis`, or with `flattens` along all the axes from there on."""
    axes = tuple(range(range(x.ndim)[axis], x.ndim)) if flattens else axis
    x = x - x.max(axes, keepdims=True)
    return x - np.log(np.exp(x).sum(axes, keepdims=True))


def _prelu(x: Array, slope: Array, by_channel: bool = False, **_: Any) -> Array:
    return np.where(x > 0, x, x * (_by_channel if by_channel else _like)(x, slope))


def _dropout(x: Array, rate: Any = None, is_training: Any = False, **settings: Any) -> Array:
    if is_training or settings.get("training_mode"):
        raise ValueError("it is in training mode")
    return x


def _cast(x: Array, to: int, **_: Any) -> Array:
    """Casts to the ONNX type numbered `to`, but keeps real numbers in float64."""
    types = {1: np.float64, 11: np.float64, 6: np.int32, 7: np.int64, 9: bool, 8: object}
    if to not in types or (types[to] is object) != (x.dtype == object):
        raise ValueError("it is to a type that loses digits, or between text and numbers")
    return x.astype(types[to])


# These are in no standard, or ONNX's reference implementation rounds them, overflows, or follows
# only the newest opset. Each keeps the shape of its first operand.
OWN_KERNELS: dict[str, Callable[..., Array]] = {
    "BatchNormalization": _batch_norm,
    "Binarizer": lambda x, threshold=0.0: 1.0 * (x > threshold),
    "Cast": _cast,
    "CastLike": lambda x, like, **_: x.astype(like.dtype),
    "Dropout": _dropout,
    "Erf": np.vectorize(math.erf, otypes=[float]),
    "Erfc": np.vectorize(math.erfc, otypes=[float]),
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _log_softmax,
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "PRelu": _prelu,
    "RMSNormalization": _rms_norm,
    "Scaler": lambda x, offset=0.0, scale=1.0: (x - _like(x, offset)) * _like(x, scale),
    "Sigmoid": lambda x, **_: sigmoid(x),
    "Softmax": lambda x, **settings: np.exp(_log_softmax(x, **settings)),
    "Softplus": softplus,
    "ZipMap": lambda x, **_: x,
}
# The reference gives the same for these, but takes ten times as long to call.
ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Exp": np.exp,
    "Greater": np.greater,
    "Identity": np.asarray,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Relu": lambda x: np.maximum(x, 0),
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "Where": np.where,
}


def current_settings(node: Any, settings: Mapping[str, Any], opset: int) -> Mapping[str, Any]:
    """A node's attributes, with what its opset implies spelled out for the functions above."""
    match node.op_type:
        case "Softmax" | "LogSoftmax" if opset < 13:
            return {"axis": 1, **settings, "flattens": True}
        case "BatchNormalization" | "Dropout" if opset < 7 and not settings.get("is_test"):
            return {**settings, "training_mode": 1}
        case "BatchNormalization" if opset < 14 and any(node.output[1:]):
            return {**settings, "training_mode": 1}
        case "PRelu" if opset < 7:
            return {**settings, "by_channel": True}
        case "Selu" if opset < 6 and not {"alpha", "gamma"} <= settings.keys():
            raise ValueError("its constants before opset 6 are not those of SELU")
    if settings.get("broadcast") and "axis" in settings:
        raise ValueError("it broadcasts along an axis, as only opsets before 7 do")
    return settings
