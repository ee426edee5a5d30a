"""Layers with their parameters, into which the scalings and selections between them are folded."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._data import Array, Scaling
from ...activations import ActivationLike
from ...embeddings import Scale
from ...layers import Activation, Clip, Dense, Dropout, Layer, LayerNorm, Maxout, Residual
from .trace import refuse

# The most weights of all the layers that a conversion adds, such as one for a lone BatchNorm.
MAX_ADDED_WEIGHTS = 2**26
_NAMED_CLIPS = {Clip(low=0): "relu", Clip(-1, 1): "hard_tanh"}


class Map(NamedTuple):
    """x[:, columns] * scale + shift, for an x of that many `inputs`."""

    inputs: int
    columns: Array
    scale: Array
    shift: Array

    @classmethod
    def of(cls, width: int, scale: Array | float = 1.0, shift: Array | float = 0.0) -> Map:
        return cls(width, np.arange(width), np.full(width, scale), np.full(width, shift))

    @classmethod
    def picking(cls, inputs: int, columns: Array) -> Map:
        """A column of -1 becomes zeros."""
        return cls(inputs, np.maximum(columns, 0), 1.0 * (columns >= 0), np.zeros(len(columns)))

    def __call__(self, x: Array) -> Array:
        return x[..., self.columns] * self.scale + self.shift

    def then(self, other: Map) -> Map:
        scale = self.scale[other.columns] * other.scale
        return Map(self.inputs, self.columns[other.columns], scale, other(self.shift))

    @property
    def is_diagonal(self) -> bool:
        return np.array_equal(self.columns, np.arange(self.inputs))

    @property
    def is_identity(self) -> bool:
        return self.is_diagonal and bool((self.scale == 1).all()) and not self.shift.any()


@dataclass
class Part:
    layer: Layer
    arrays: dict[str, Array] = dataclasses.field(default_factory=dict)
    inner: list[Part] = dataclasses.field(default_factory=list)
    is_added: bool = False  # it is a matrix for which the source has no layer

    def named_arrays(self, name: str) -> Iterator[tuple[str, Array]]:
        yield from ((f"{name}.{key}", array) for key, array in self.arrays.items())
        for index, part in enumerate(self.inner):
            yield from part.named_arrays(f"{name}.{index}")


def _dense(weight: Array, bias: Array | None, is_added: bool) -> Part:
    layer = Dense(weight.shape[1], "identity", bias=False if bias is None else 0.0)
    return Part(layer, {"weight": weight} | ({} if bias is None else {"bias": bias}), [], is_added)


def _clip(low: Array, high: Array) -> Clip:
    """A bound that all the columns share becomes one number."""
    return Clip(*(x[0] if (x == x[0]).all() else x.tolist() for x in (low, high)))


def _plus(bias: Array | None, shift: Array) -> Array | None:
    if bias is None:
        return shift if shift.any() else None
    return bias + shift


class Chain:
    """The model so far is its `parts`, and then the map that is `pending`.

    That goes into the scaling of the inputs if it comes first, or else into the layer before it,
    or else into the layer after it. Only if none will do does it become a layer of its own.
    """

    def __init__(
        self, inputs: int, scales_inputs: bool = True, room: int = MAX_ADDED_WEIGHTS
    ) -> None:
        self.inputs, self.pending = inputs, Map.of(inputs)
        self.parts: list[Part] = []
        self.scaling: Scaling | None = None
        # A clip of the raw inputs waits here, so that a scaling after it can go before it.
        self._input_bounds: tuple[Array, Array] | None = None
        self._is_at_input, self._added_weights = scales_inputs, 0
        self._room = min(room, MAX_ADDED_WEIGHTS)

    @property
    def width(self) -> int:
        return len(self.pending.columns)

    @property
    def last(self) -> Layer | None:
        return self.parts[-1].layer if self.parts else None

    @property
    def is_open(self) -> bool:
        """Whether the last part is a matrix, with no activation yet."""
        return isinstance(self.last, Dense) and self.last.activation == "identity"

    def map(self, step: Map) -> None:
        lacks_bias = self.is_open and "bias" not in self.parts[-1].arrays
        is_bias = lacks_bias and self.pending.is_identity and (step.scale == 1).all()
        self.pending = self.pending.then(step)
        if is_bias:
            self._fold_backwards()

    def _fold_backwards(self) -> None:
        _, columns, scale, shift = pending = self.pending
        if self._is_at_input:
            self._is_at_input = False
            self._scale_inputs()
            if self._input_bounds is not None:
                centre, unit = self.scaling or (0.0, 1.0)
                self._append_clip(*((x - centre) / unit for x in self._input_bounds))
            return
        arrays = self.parts[-1].arrays if self.parts else {}
        if self.is_open and not pending.is_identity:
            self._spend(len(arrays["weight"]) * max(0, self.width - pending.inputs))
            bias = arrays["bias"][columns] * scale if "bias" in arrays else None
            weight = arrays["weight"][:, columns] * scale
            self.parts[-1] = _dense(weight, _plus(bias, shift), self.parts[-1].is_added)
        elif isinstance(self.last, LayerNorm) and pending.is_diagonal:
            arrays.update(gain=arrays["gain"] * scale, shift=pending(arrays["shift"]))
        else:
            return
        self.pending = Map.of(self.width)

    def _scale_inputs(self) -> None:
        """Signs, constant columns and second uses of a column stay pending."""
        _, columns, scale, shift = self.pending
        is_first = np.isin(np.arange(self.width), np.unique(columns, return_index=True)[1])
        moved = is_first & (scale != 0)
        unit, centre = np.ones(self.inputs), np.zeros(self.inputs)
        unit[columns[moved]] = 1 / abs(scale[moved])
        centre[columns[moved]] = -shift[moved] / scale[moved]
        if centre.any() or (unit != 1).any():
            self.scaling = Scaling(centre, unit)
            rest = Map.of(self.inputs, unit, centre).then(self.pending)
            self.pending = rest._replace(
                scale=np.where(moved, np.sign(scale), rest.scale), shift=rest.shift * ~moved
            )

    def _spend(self, weights: int) -> None:
        self._added_weights += weights
        if self._added_weights > self._room:
            why = f"it would need layers of its own, with over {self._room:,} weights"
            refuse("a scaling, a shortcut or a sum that has no matrix beside it", why)

    def identity(self, units: int = 0) -> Array:
        """From which to make the weights of an added layer, which may have more `units`."""
        self._spend(max(self.width, units) * max(self.width, self.pending.inputs))
        return np.eye(self.width)

    def open(self) -> None:
        """Afterwards the last part is a matrix, and nothing is pending."""
        self._fold_backwards()
        if not self.is_open:
            self.matrix(self.identity(), is_added=True)

    def _settle(self) -> None:
        self._fold_backwards()
        if self.pending.is_identity:
            return
        if self.pending.is_diagonal and not self.pending.shift.any():
            self.parts.append(Part(Scale(rate_factor=0), {"scale": self.pending.scale}))
            self.pending = Map.of(self.width)
        else:
            self.open()

    def matrix(self, weight: Array, bias: Array | None = None, is_added: bool = False) -> None:
        self._fold_backwards()
        if not (pending := self.pending).is_identity:
            self._spend(max(0, pending.inputs - self.width) * weight.shape[1])
            bias, rows = _plus(bias, pending.shift @ weight), weight * pending.scale[:, None]
            weight = np.zeros((pending.inputs, weight.shape[1]))
            np.add.at(weight, pending.columns, rows)
        self.parts.append(_dense(weight, bias, is_added))
        self.pending = Map.of(weight.shape[1])

    def activation(self, activation: ActivationLike, slope: Array | None = None) -> None:
        """`slope` is a PReLU's."""
        if activation == "identity":
            return
        self._settle()
        self._append_activation(activation)
        self.parts[-1].arrays |= {} if slope is None else {"slope": slope}

    def _append_activation(self, activation: ActivationLike) -> None:
        if isinstance(self.last, Dense) and self.is_open:
            self.parts[-1].layer = dataclasses.replace(self.last, activation=activation)
        else:
            self.parts.append(Part(Activation(activation)))

    def undo_activation(self) -> None:
        if isinstance(self.last, Dense):
            self.parts[-1].layer = dataclasses.replace(self.last, activation="identity")
        else:
            self.parts.pop()

    def clip(self, low: Array, high: Array) -> None:
        """Clips each column to its own bounds, which may be infinite. No digit is lost."""
        if self._is_at_input and self.pending.is_identity:
            before = self._input_bounds or (-np.inf, np.inf)
            self._input_bounds = np.clip(before[0], low, high), np.clip(before[1], low, high)
            return
        self._fold_backwards()
        # A positive factor can stay pending. After a shift, rounding could carry a value past 0.
        _, _, scale, shift = self.pending
        if not self.pending.is_diagonal or (scale <= 0).any() or shift.any():
            self._settle()
        self._append_clip(low / self.pending.scale, high / self.pending.scale)

    def _append_clip(self, low: Array, high: Array) -> None:
        """Two clips in a row, such as a maximum and a minimum, become one."""
        if isinstance(before := self.last, Clip):
            self.parts.pop()
            low, high = np.clip(before.low, low, high), np.clip(before.high, low, high)
        if (layer := _clip(low, high)) in _NAMED_CLIPS:
            self._append_activation(_NAMED_CLIPS[layer])
        else:
            self.parts.append(Part(layer))

    def dropout(self, rate: float) -> None:
        if rate:
            self._fold_backwards()
            self.parts.append(Part(Dropout(rate)))

    def layer_norm(self, epsilon: float, gain: Array, shift: Array) -> None:
        self._settle()
        self.parts.append(Part(LayerNorm(epsilon), {"gain": gain, "shift": shift}))

    def maxout(self, pieces: int) -> None:
        self.open()
        units, part = self.width // pieces, self.parts[-1]
        part.layer = Maxout(units, pieces, bias=0.0 if "bias" in part.arrays else False)
        self.pending = Map.of(units)

    def residual(self, shortcut: Map, branch: Callable[[], None]) -> None:
        """shortcut(x) + branch(x), where `branch` goes on building this chain."""
        if not shortcut.is_diagonal or not shortcut.scale.all():
            self.projection(shortcut(self.identity()) - shortcut.shift, shortcut.shift, branch)
            return
        self._fold_backwards()
        # With x = a u + b, the sum is a (u + branch(x) / a) + b, which suits a moderate a.
        sizes = abs(self.pending.scale)
        if not (self.pending.is_diagonal and ((sizes > 0.05) & (sizes < 20)).all()):
            self._settle()
        after, outer, self.parts = self.pending.then(shortcut), self.parts, []
        branch()
        self.map(Map.of(self.width, 1 / after.scale))
        self._fold_backwards()
        after = after._replace(shift=after(self.pending.shift))
        self.pending = self.pending._replace(shift=np.zeros(self.width))
        self._settle()
        inner, self.parts, self.pending = self.parts, outer, after
        self.parts.append(Part(Residual([x.layer for x in inner]), inner=inner))

    def projection(self, weight: Array, bias: Array | None, branch: Callable[[], None]) -> None:
        """x W + b + branch(x), as a residual sum on x and x W + b side by side."""
        first, both = self.width, self.width + weight.shape[1]
        padded = None if bias is None or not bias.any() else np.pad(bias, (first, 0))
        self.matrix(np.hstack([self.identity(), weight]), padded)

        def on_both() -> None:
            self.map(Map.picking(both, np.arange(first)))
            branch()
            self.map(Map.picking(both - first, np.arange(-first, both - first)))

        self.residual(Map.of(both), on_both)
        self.map(Map.picking(both, np.arange(first, both)))
