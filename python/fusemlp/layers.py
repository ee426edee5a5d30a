"""Hidden layers. Each is an immutable description; the network owns the parameters."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from . import _checks
from ._data import real_array
from ._engine import MAX_NESTING, Layout, Stage
from .activations import ActivationLike, name_and_setting
from .initializers import BIAS_METADATA, Initializer, Uniform, default_initializer, set_has_bias

# These activations need a stage of their own, as they are not fixed functions of one number.
_OWN_STAGES = ("prelu", "softmax")


class Layer:
    """The base of all hidden layers.

    A field with compare=False only sets initial values, so files do not store it.
    """

    def _build(self, layout: Layout, name: str) -> None:
        raise NotImplementedError

    def _inner(self) -> dict[str, tuple[Layer, ...]]:
        """Returns each field that holds layers, by its name."""
        return {}


def _initial_bias(bias: Initializer, init: Initializer, fan_in: int) -> Initializer:
    is_random = bias is True and isinstance(init, str) and init == "fan_in"
    return Uniform(fan_in**-0.5) if is_random else bias


@dataclass(frozen=True)
class Dense(Layer):
    """A fully connected layer, which computes activation(x W + b).

    Parameters
    ----------
    units : int
    activation : str or LeakyReLU or PReLU or ELU
    init : str, number, array or function, optional
        The initial weights: "fan_in", "glorot", "glorot_sigmoid", "he", "lecun", "zeros",
        `Uniform`, `Normal`, a constant, an array of shape (fan_in, units), or a function of a NumPy
        generator and that shape. The default suits the activation.
    bias : number, array, function or bool
        The initial biases, or False for a layer that has none. By default they are 0, unless the
        weights are "fan_in", in which case they are drawn in the same way.
    """

    units: int
    activation: ActivationLike = "relu"
    _: KW_ONLY
    init: Initializer | None = field(default=None, repr=False, compare=False)
    bias: Initializer = field(default=True, repr=False, compare=False, metadata=BIAS_METADATA)
    has_bias: bool = field(default=True, init=False, repr=False)

    def __post_init__(self) -> None:
        _checks.set_fields(self, units=_checks.width("units", self.units))
        name_and_setting(self.activation)
        set_has_bias(self)

    def _build(self, layout: Layout, name: str) -> None:
        kind, setting = name_and_setting(self.activation)
        with_weights = (x for x in layout.hidden if isinstance(x, Dense | Maxout | Gated | _Skip))
        is_shallow = len(list(itertools.islice(with_weights, 3))) <= 2
        init = default_initializer(kind, is_shallow) if self.init is None else self.init
        bias = _initial_bias(self.bias, init, layout.width)
        if kind in _OWN_STAGES:
            layout.add_affine(name, self.units, init, bias)
            Activation(self.activation)._build(layout, name)
        else:
            layout.add_affine(name, self.units, init, bias, (kind, setting))


@dataclass(frozen=True)
class Activation(Layer):
    """Applies an activation as a layer of its own, for example after a `LayerNorm`."""

    activation: ActivationLike

    def __post_init__(self) -> None:
        name_and_setting(self.activation)

    def _build(self, layout: Layout, name: str) -> None:
        kind, setting = name_and_setting(self.activation)
        if kind == "prelu":
            slope = layout.add_parameter(f"{name}.slope", (layout.width,), setting)
            layout.add_stage(Stage(kind, layout.width, (slope,)))
        elif kind == "softmax":
            layout.add_stage(Stage(kind, layout.width))
        else:
            layout.add_stage(Stage("activation", layout.width, (), kind, (setting,)))


@dataclass(frozen=True)
class Maxout(Layer):
    """Each unit gives the largest of `pieces` affine functions (Goodfellow and others, 2013).

    The weights are (fan_in, pieces * units): piece p of unit u is column p * units + u.
    `init` and `bias` are as for `Dense`.
    """

    units: int
    pieces: int = 2
    _: KW_ONLY
    init: Initializer = field(default="glorot", repr=False, compare=False)
    bias: Initializer = field(default=0.0, repr=False, compare=False, metadata=BIAS_METADATA)
    has_bias: bool = field(default=True, init=False, repr=False)

    def __post_init__(self) -> None:
        units, pieces = _checks.width("units", self.units), _checks.width("pieces", self.pieces)
        _checks.width("units * pieces", units * pieces)
        _checks.set_fields(self, units=units, pieces=pieces)
        set_has_bias(self)

    def _build(self, layout: Layout, name: str) -> None:
        layout.add_affine(name, self.units * self.pieces, self.init, self.bias)
        layout.add_stage(Stage("maxout", self.units))


@dataclass(frozen=True)
class Gated(Layer):
    """activation(x W + b) * (x V + c), a gated linear unit (Shazeer, 2020).

    "silu" gives SwiGLU, "gelu" GEGLU and "sigmoid" GLU. The weights are (fan_in, 2 * units), with
    the columns of W first. `init` and `bias` are as for `Dense`.
    """

    units: int
    activation: ActivationLike = "silu"
    _: KW_ONLY
    init: Initializer = field(default="fan_in", repr=False, compare=False)
    bias: Initializer = field(default=True, repr=False, compare=False, metadata=BIAS_METADATA)
    has_bias: bool = field(default=True, init=False, repr=False)

    def __post_init__(self) -> None:
        _checks.set_fields(self, units=_checks.width("units", self.units))
        _checks.width("2 * units", 2 * self.units)
        if (kind := name_and_setting(self.activation)[0]) in _OWN_STAGES:
            raise ValueError(f"Gated needs a fixed function of one number, and {kind} is not one.")
        set_has_bias(self)

    def _build(self, layout: Layout, name: str) -> None:
        kind, setting = name_and_setting(self.activation)
        bias = _initial_bias(self.bias, self.init, layout.width)
        layout.add_affine(name, 2 * self.units, self.init, bias)
        layout.add_stage(Stage("gate", self.units, (), kind, (setting,)))


@dataclass(frozen=True)
class Dropout(Layer):
    """Sets each value to zero with probability `rate` in training (Srivastava and others, 2014).

    With `rescale`, training divides the values that it keeps by 1 - rate. Without it, training
    leaves them alone, and prediction multiplies all values by 1 - rate.
    """

    rate: float
    rescale: bool = True

    def __post_init__(self) -> None:
        rate = _checks.number("The dropout rate", self.rate, least=0, below=1)
        _checks.set_fields(self, rate=rate, rescale=_checks.flag("rescale", self.rescale))

    def _build(self, layout: Layout, name: str) -> None:
        layout.add_stage(Stage("dropout", layout.width, settings=(self.rate, self.rescale)))


@dataclass(frozen=True)
class LayerNorm(Layer):
    """gain * (x - mean) / sqrt(variance + epsilon) + shift, over each row (Ba and others, 2016)."""

    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        _checks.set_fields(self, epsilon=_checks.number("epsilon", self.epsilon, least=1e-30))

    def _build(self, layout: Layout, name: str) -> None:
        gain = layout.add_parameter(f"{name}.gain", (layout.width,), 1.0)
        shift = layout.add_parameter(f"{name}.shift", (layout.width,), 0.0)
        layout.add_stage(Stage("layer_norm", layout.width, (gain, shift), "", (self.epsilon,)))


@dataclass(frozen=True)
class RMSNorm(Layer):
    """gain * x / sqrt(mean(x ** 2) + epsilon), over each row (Zhang and Sennrich, 2019).

    As in PyTorch, `epsilon` is by default the machine epsilon of the network's dtype.
    """

    epsilon: float | None = None

    def __post_init__(self) -> None:
        if self.epsilon is not None:
            _checks.set_fields(self, epsilon=_checks.number("epsilon", self.epsilon, least=1e-30))

    def _build(self, layout: Layout, name: str) -> None:
        gain = layout.add_parameter(f"{name}.gain", (layout.width,), 1.0)
        epsilon = self.epsilon or float(np.finfo(layout.dtype).eps)
        layout.add_stage(Stage("rms_norm", layout.width, (gain,), "", (epsilon,)))


@dataclass(frozen=True)
class BatchNorm(Layer):
    """gain * (x - mean) / sqrt(variance + epsilon) + shift, by column (Ioffe and Szegedy, 2015).

    Training takes the mean and the variance from each batch, and moves the layer's own `mean` and
    `variance` the share `momentum` of the way to them, as PyTorch does. All else uses the layer's.
    """

    momentum: float = 0.1
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        _checks.set_fields(
            self,
            momentum=_checks.number("momentum", self.momentum, least=0, most=1),
            epsilon=_checks.number("epsilon", self.epsilon, least=1e-30),
        )

    def _build(self, layout: Layout, name: str) -> None:
        parts = {"gain": 1.0, "shift": 0.0, "mean": 0.0, "variance": 1.0}
        tensors = tuple(
            layout.add_parameter(
                f"{name}.{part}", (layout.width,), init, is_statistic=part in ("mean", "variance")
            )
            for part, init in parts.items()
        )
        settings = self.momentum, self.epsilon
        layout.add_stage(Stage("batch_norm", layout.width, tensors, "", settings))


def _bounds(name: str, given: Any) -> float | tuple[float, ...]:
    """Returns a bound as one number, or as a tuple if it is given for each column."""
    values = real_array(name, given).astype(np.float64)
    if values.ndim > 1 or not values.size or np.isnan(values).any():
        raise ValueError(f"{name} must be a number, or a list with a number for each column.")
    return tuple(values.tolist()) if values.ndim else float(values)


@dataclass(frozen=True)
class Clip(Layer):
    """min(max(x, low), high), with fixed bounds. Values between them pass unchanged.

    Each bound is a number, or a list with a number for each column. It may be infinite.
    """

    low: float | Sequence[float] = -math.inf
    high: float | Sequence[float] = math.inf

    def __post_init__(self) -> None:
        _checks.set_fields(self, low=_bounds("low", self.low), high=_bounds("high", self.high))
        low, high = np.array(self.low), np.array(self.high)
        if low.ndim and high.ndim and low.size != high.size:
            raise ValueError(f"low has {low.size} numbers, but high has {high.size}.")
        if ((low > high) | (low == math.inf) | (high == -math.inf)).any():
            raise ValueError("low must be at most high, with a finite number between them.")

    def _build(self, layout: Layout, name: str) -> None:
        bounds = np.array(np.broadcast_arrays(self.low, self.high))
        if bounds.shape[1:] not in ((), (layout.width,)):
            raise ValueError(
                f"The Clip at {name} has bounds for {bounds.shape[1]} columns, but it is given "
                f"{layout.width}."
            )
        layout.add_stage(Stage("clip", layout.width, settings=tuple(bounds.ravel().tolist())))


@dataclass(frozen=True)
class _Skip(Layer):
    """Layers with a skip connection round them."""

    layers: Sequence[Layer | int]

    def __post_init__(self) -> None:
        _checks.set_fields(self, layers=as_layers(self.layers))
        if not self.layers:
            raise ValueError(f"{type(self).__name__} needs at least one layer.")
        if self._nesting() > MAX_NESTING:
            raise ValueError(f"Residual or Concat layers are nested more than {MAX_NESTING} deep.")

    def _inner(self) -> dict[str, tuple[Layer, ...]]:
        return {"layers": as_layers(self.layers)}

    def _nesting(self) -> int:
        inner = itertools.chain(*self._inner().values())
        return 1 + max((x._nesting() for x in inner if isinstance(x, _Skip)), default=0)

    def _build(self, layout: Layout, name: str) -> None:
        layout.add_stage(Stage("fork", layout.width))
        for index, layer in enumerate(as_layers(self.layers)):
            layout.add_part(layer, f"{name}.{index}")


@dataclass(frozen=True)
class Residual(_Skip):
    """x + f(x), where f is the given layers (He and others, 2016).

    Parameters
    ----------
    layers : list of layers
        Without a `shortcut`, they must end at the width of x.
    shortcut : "linear" or list of layers, optional
        Makes the result g(x) + f(x), so that f may change the width. "linear" is a projection: a
        `Dense` layer of f's width, with no activation.
    """

    shortcut: Sequence[Layer | int] | str | None = field(
        default=None, kw_only=True, metadata={"saved_unless": None}
    )

    def __post_init__(self) -> None:
        if isinstance(given := self.shortcut, str) and given != "linear":
            raise ValueError(f"shortcut must be 'linear' or a list of layers, not {given!r}.")
        if not isinstance(given, str | None):
            layers = as_layers([given] if isinstance(given, Layer) else given)
            _checks.set_fields(self, shortcut=layers or None)
        super().__post_init__()

    def __repr__(self) -> str:
        shortcut = "" if self.shortcut is None else f", shortcut={self.shortcut!r}"
        return f"{type(self).__name__}(layers={self.layers!r}{shortcut})"

    def _inner(self) -> dict[str, tuple[Layer, ...]]:
        listed = {"shortcut": self.shortcut} if isinstance(self.shortcut, tuple) else {}
        return super()._inner() | listed

    def _shortcut_layers(self, width: int) -> tuple[Layer, ...]:
        """Returns the layers of g, given the width of f."""
        if isinstance(self.shortcut, str):
            return (Dense(width, "identity", init="fan_in"),)
        return as_layers(self.shortcut or ())

    def _build(self, layout: Layout, name: str) -> None:
        given = layout.width
        super()._build(layout, name)
        width, skipped = layout.width, given
        if shortcut := self._shortcut_layers(width):
            layout.add_stage(Stage("branch", given))
            layout.add_name(f"{name}.shortcut")
            for index, layer in enumerate(shortcut):
                layout.add_part(layer, f"{name}.shortcut.{index}")
            skipped = layout.width
        if skipped != width and shortcut:
            raise ValueError(
                f"The layers of the Residual at {name} give {width} values, but its shortcut gives "
                f"{skipped}."
            )
        if skipped != width:
            raise ValueError(
                f"The Residual at {name} takes {given} values but its layers give {width}. "
                f"End it with a layer of {given} units, or pass shortcut='linear'."
            )
        layout.add_stage(Stage("join", width))


@dataclass(frozen=True)
class Concat(_Skip):
    """The columns of x, followed by those of f(x), where f is the given layers."""

    def _build(self, layout: Layout, name: str) -> None:
        given = layout.width
        super()._build(layout, name)
        width = _checks.width(f"The width of the Concat at {name}", given + layout.width)
        layout.add_stage(Stage("concatenation", width))


def as_layers(layers: Iterable[Layer | int]) -> tuple[Layer, ...]:
    """Checks a list of layers, in which a whole number stands for a ReLU layer."""
    if isinstance(layers, str) or not isinstance(layers, Iterable):
        raise TypeError(f"The layers must be a list, such as [100] or [], not {layers!r}.")
    checked = []
    for layer in layers:
        if not isinstance(layer, Layer | Integral):
            raise TypeError(f"A hidden layer must be a layer or a number of units, not {layer!r}.")
        checked.append(layer if isinstance(layer, Layer) else Dense(layer))
    return tuple(checked)
