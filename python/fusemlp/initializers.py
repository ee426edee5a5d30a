"""Initial values of weights and biases."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from threadpoolctl import threadpool_limits

from . import _checks
from ._data import Array
from ._engine import Layout

if TYPE_CHECKING:
    from numpy.random import Generator

Shape: TypeAlias = tuple[int, ...]
# An initializer is a name, a constant, an array, or a function of a random generator and a shape.
Initializer: TypeAlias = "str | float | Array | list[Any] | Callable[[Generator, Shape], Any]"


@dataclass(frozen=True)
class Uniform:
    """Draws initial values uniformly between -limit and limit."""

    limit: float

    def __post_init__(self) -> None:
        _checks.number("limit", self.limit, least=0)

    def __call__(self, rng: Generator, shape: Shape) -> Array:
        return rng.uniform(-self.limit, self.limit, shape)


@dataclass(frozen=True)
class Normal:
    """Draws initial values from a normal distribution with mean 0 and standard deviation `std`."""

    std: float

    def __post_init__(self) -> None:
        _checks.number("std", self.std, least=0)

    def __call__(self, rng: Generator, shape: Shape) -> Array:
        return rng.normal(0, self.std, shape)


@dataclass(frozen=True)
class Orthogonal:
    """Draws a random matrix with orthonormal rows or columns, times `gain` (Saxe and others, 2014).

    Whichever of its rows and its columns are fewer are the orthonormal ones.
    """

    gain: float = 1.0

    def __post_init__(self) -> None:
        _checks.number("gain", self.gain, least=0)

    def __call__(self, rng: Generator, shape: Shape) -> Array:
        if len(shape) != 2:
            raise ValueError(f"Orthogonal initialises a matrix, and not an array of shape {shape}.")
        with threadpool_limits(1):  # so that the bits do not depend on the number of threads
            q, r = np.linalg.qr(rng.normal(size=(max(shape), min(shape))))
        # These signs make every such matrix equally likely.
        q *= np.copysign(self.gain, r.diagonal())
        return q if q.shape == shape else q.T


_SHRINKING_LAYERS = 10
# Each function makes an initializer from a layer's fan_in and fan_out.
_NAMED: dict[str, Callable[[int, int], Initializer]] = {
    "fan_in": lambda fan_in, _: Uniform(1 / math.sqrt(fan_in)),
    "glorot": lambda fan_in, fan_out: Uniform(math.sqrt(6 / (fan_in + fan_out))),
    "glorot_sigmoid": lambda fan_in, fan_out: Uniform(4 * math.sqrt(6 / (fan_in + fan_out))),
    "he": lambda fan_in, _: Normal(math.sqrt(2 / fan_in)),
    "lecun": lambda fan_in, _: Normal(math.sqrt(1 / fan_in)),
    "zeros": lambda _, __: 0.0,
}


# The `bias` of a layer or an output holds initial values, or False for no biases. This metadata
# makes a file store the field only when it is False.
BIAS_METADATA = {"saved_as": False}


def set_has_bias(part: Any) -> None:
    """Sets a layer's or an output's `has_bias`, which `==` compares in place of `bias`."""
    if isinstance(part.bias, np.bool_):
        _checks.set_fields(part, bias=bool(part.bias))
    _checks.set_fields(part, has_bias=part.bias is not False)


def default_initializer(activation: str, is_shallow: bool) -> str:
    """Returns the name of the default initializer for a layer with this activation.

    With tanh, Glorot's weights fit smooth functions sooner, but overfit sooner in a deep network.
    """
    if activation in ("identity", "softmax", "sin") or (activation == "tanh" and is_shallow):
        return "glorot"
    if activation == "selu":
        return "lecun"
    return "glorot_sigmoid" if activation == "sigmoid" else "fan_in"


def _depth_gain(layout: Layout) -> float:
    """Returns the factor that multiplies "fan_in" weights between a deep network's hidden layers.

    A ReLU layer with such weights keeps a sixth of its input's variance, and one with He's keeps it
    all. Small weights train better unless the signal vanishes, so the factor limits the total loss
    of variance to that of `_SHRINKING_LAYERS` layers. Layers within a skip do not count.
    """
    nesting = depth = 0
    for stage in layout.stages[:-1]:
        nesting += {"fork": 1, "join": -1, "concatenation": -1}.get(stage.kind, 0)
        if stage.kind == "affine" and nesting == 0:
            depth += 1
    return math.sqrt(6) ** max(1 - _SHRINKING_LAYERS / max(depth - 1, 1), 0)


def initial_values(layout: Layout, rng: Generator) -> Iterator[tuple[str, Array]]:
    """Yields each parameter's name and its initial values."""
    gain, inner = _depth_gain(layout), {weight.name for weight, _ in layout.affines[1:-1]}
    for name, shape, init, _ in layout.parameters:
        values = draw_values(name, init, shape, rng, layout.dtype)
        is_widened = gain > 1 and name in inner and isinstance(init, str) and init == "fan_in"
        yield name, values * gain if is_widened else values


def draw_values(name: str, init: Initializer, shape: Shape, rng: Generator, dtype: Any) -> Array:
    """Returns an array of that shape, or one number for all its items."""
    if isinstance(init, str):
        if init not in _NAMED:
            raise ValueError(f"Unknown init {init!r} for {name}. Choose from {', '.join(_NAMED)}.")
        init = _NAMED[init](shape[0], shape[-1])
    with np.errstate(over="ignore"):
        values = np.asarray(init(rng, shape) if callable(init) else init, dtype=dtype)
    if values.ndim and values.shape != shape:
        raise ValueError(f"The init of {name} has shape {values.shape}, but needs {shape}.")
    if not np.isfinite(values).all():
        raise ValueError(f"The init of {name} has a NaN or an infinite value.")
    return values
