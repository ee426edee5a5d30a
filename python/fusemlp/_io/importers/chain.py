"""Layers with their parameters, into which the scalings and selections between them are folded."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._data import Array, Scaling
from ...activations import ActivationLike
from ...embeddings import Scale
from ...layers import (
    Activation,
    BatchNorm,
    Clip,
    Concat,
    Dense,
    Dropout,
    Gated,
    Layer,
    LayerNorm,
    Maxout,
    Residual,
    RMSNorm,
)
from .column_map import ColumnMap
from .trace import refuse

# The most weights of all the layers that a conversion adds, such as one for a lone shift.
MAX_ADDED_WEIGHTS = 2**26
# A shift of this many times the scale would cost a float32 bias ten bits.
LARGE_SHIFT = 2.0**10
# Folding a factor k into weights makes each step of Adam act 1 / k times as strongly as in the
# source. So a smaller factor than this stays apart, in a layer that is never trained.
_LEAST_FOLDED = 0.2
# Dividing by a smaller factor than this could overflow in float32.
_LEAST_DIVISOR = 2.0**-30
_NAMED_CLIPS = {Clip(low=0): "relu", Clip(-1, 1): "hard_tanh"}


@dataclass
class ImportedLayer:
    layer: Layer
    arrays: dict[str, Array] = dataclasses.field(default_factory=dict)
    inner: list[ImportedLayer] = dataclasses.field(default_factory=list)
    is_added: bool = False  # it is a matrix for which the source has no layer
    shortcut: list[ImportedLayer] = dataclasses.field(default_factory=list)

    def named_arrays(self, name: str) -> Iterator[tuple[str, Array]]:
        yield from ((f"{name}.{key}", array) for key, array in self.arrays.items())
        for prefix, parts in ((name, self.inner), (f"{name}.shortcut", self.shortcut)):
            for index, part in enumerate(parts):
                yield from part.named_arrays(f"{prefix}.{index}")


@dataclass
class Linear:
    """x @ weight + bias, of which the source's parameters may make up a part."""

    weight: Array
    bias: Array
    scale: Array | None = None  # the factor after the source's matrices, if it has any
    has_bias: bool = False  # the source has one, even if it is zero

    @property
    def is_added(self) -> bool:
        return self.scale is None


def _dense(weight: Array, bias: Array | None, is_added: bool) -> ImportedLayer:
    layer = Dense(weight.shape[1], "identity", bias=False if bias is None else 0.0)
    return ImportedLayer(
        layer, {"weight": weight} | ({} if bias is None else {"bias": bias}), [], is_added
    )


def _clip(low: Array, high: Array) -> Clip:
    """Makes a Clip, with a single number for a bound that all the columns share."""
    return Clip(*(x[0] if (x == x[0]).all() else x.tolist() for x in (low, high)))


def _plus(bias: Array | None, shift: Array) -> Array | None:
    if bias is None:
        return shift if shift.any() else None
    return bias + shift


def _is_shrinking(factors: Array) -> bool:
    """Whether the typical factor is too small to fold. A gain often has a few small ones."""
    return bool(factors.any() and np.median(abs(factors[factors != 0])) < _LEAST_FOLDED)


def _fixed_scale(factors: Array) -> ImportedLayer:
    return ImportedLayer(Scale(rate_factor=0), {"scale": factors})


def _extreme_parts(scale: Array, shift: Array) -> tuple[Array, Array]:
    """The factors and the shifts that should stay out of weights, with 1 and 0 for the others."""
    is_moderate = (scale > _LEAST_FOLDED) & (scale < 1 / _LEAST_FOLDED)
    scale = np.where(is_moderate | (scale < _LEAST_DIVISOR), 1.0, scale)
    return scale, np.where(abs(shift) > scale / _LEAST_FOLDED, shift, 0.0)


def _columns_read(branch: list[ImportedLayer], width: int) -> Array:
    return (branch[0].arrays if branch else {}).get("scale", np.ones(width)) != 0


def _exact_scale(pending: ColumnMap, low: Array, high: Array) -> Array:
    """A scale near the map's own, under which each column's bound nearest zero is a power of two.

    That bound then survives rounding to float32, so that a clip at zero gives exactly zero.
    """
    bounds = np.stack([low, high])
    nearest = np.where(bounds == pending.shift, np.inf, abs(bounds)).argmin(axis=0)
    distance = abs(np.choose(nearest, bounds) - pending.shift)
    with np.errstate(all="ignore"):
        scale = distance / 2 ** np.round(np.log2(distance / pending.sizes))
    return np.where(np.isfinite(scale) & (scale > 0), scale, pending.sizes)


class Chain:
    """A model under construction: its input `scaling`, its `parts`, and then the `pending` map.

    That map is folded into the layer before it, or else into the layer after it. If neither will
    do, it becomes a layer of its own.
    """

    def __init__(
        self,
        inputs: int,
        scaling: Scaling | None = None,
        max_added_weights: int = MAX_ADDED_WEIGHTS,
    ) -> None:
        self.inputs, self.scaling = inputs, scaling
        self.pending = (
            ColumnMap.of(inputs, scaling.scale, scaling.shift) if scaling else ColumnMap.of(inputs)
        )
        self.parts: list[ImportedLayer] = []
        self.is_past_matrices = False  # the source has no further matrix
        self._is_before_matrices = True  # none of the source's matrices has been appended
        # Some inputs may be large beside their spread, with no scaling that shows their origin.
        self.has_unknown_origin = False
        self._added_weights, self._max_added_weights = 0, min(max_added_weights, MAX_ADDED_WEIGHTS)

    @property
    def width(self) -> int:
        return len(self.pending.columns)

    @property
    def last(self) -> Layer | None:
        return self.parts[-1].layer if self.parts else None

    @property
    def ends_in_matrix(self) -> bool:
        """Whether the last part is a matrix, with no activation yet."""
        return isinstance(self.last, Dense) and self.last.activation == "identity"

    @property
    def is_hidden(self) -> bool:
        """Whether the source has matrices both before and after this place."""
        return not (self._is_before_matrices or self.is_past_matrices)

    def learned_scale(self, factors: Array) -> None:
        """Appends factors that the source trains. Those of its inputs or outputs are a scaling."""
        if self.is_hidden:
            self._fold_backwards()
        pending, arrays = self.pending, self.parts[-1].arrays if self.parts else {}
        if not self.is_hidden or pending.repeats_columns or pending.shift.any():
            self.map(ColumnMap.of(self.width, factors))
        elif np.all(arrays.get("gain", 0) == 1) and not np.any(arrays.get("shift", 0)):
            arrays["gain"] = pending.placed(factors, 1.0)  # a normalisation's, as a step of its own
        else:
            self.parts.append(ImportedLayer(Scale(), {"scale": pending.placed(factors, 1.0)}))

    def map(self, step: ColumnMap) -> None:
        lacks_bias = self.ends_in_matrix and "bias" not in self.parts[-1].arrays
        is_bias = lacks_bias and self.pending.is_identity and (step.scale == 1).all()
        self.pending = self.pending.then(step)
        if is_bias and abs(step.shift).max() < LARGE_SHIFT:
            self._fold_backwards()

    def _fold_backwards(self, keeps_scale: bool | None = None) -> None:
        """Folds the pending map into the last layer, if that can take it.

        With `keeps_scale`, the factors stay pending. By default they do if they are small.
        """
        pending, rest = self.pending, ColumnMap.of(self.width)
        if _is_shrinking(pending.scale) if keeps_scale is None else keeps_scale:
            pending, rest = pending.split(np.maximum(pending.sizes, _LEAST_DIVISOR))
        _, columns, scale, shift = pending
        arrays = self.parts[-1].arrays if self.parts else {}
        if self.ends_in_matrix and not pending.is_identity:
            self._reserve(len(arrays["weight"]) * max(0, self.width - pending.inputs))
            bias = arrays["bias"][columns] * scale if "bias" in arrays else None
            weight = arrays["weight"][:, columns] * scale
            self.parts[-1] = _dense(weight, _plus(bias, shift), self.parts[-1].is_added)
        elif "gain" in arrays and not pending.repeats_columns:
            arrays["gain"] = arrays["gain"] * pending.placed(scale, 1.0)
            if "shift" in arrays:
                arrays["shift"], shift = pending.placed(pending(arrays["shift"]), 0.0), 0 * shift
            rest = pending._replace(scale=np.ones(self.width), shift=shift).then(rest)
        else:
            return
        self.pending = rest

    def _reserve(self, weights: int) -> None:
        self._added_weights += weights
        if self._added_weights > self._max_added_weights:
            why = f"it would need layers of its own, with over {self._max_added_weights:,} weights"
            refuse("a scaling, a shortcut or a sum that has no matrix beside it", why)

    def identity(self, units: int = 0) -> Array:
        """Returns an identity matrix, after reserving the weights of an added layer of `units`."""
        self._reserve(max(self.width, units) * max(self.width, self.pending.inputs))
        return np.eye(self.width)

    def _end_in_matrix(self) -> None:
        """Makes the last part a matrix without an activation, and leaves nothing pending."""
        self._fold_backwards()
        if not (self.ends_in_matrix and self.pending.is_identity):
            self.matrix(self.identity(), is_added=True)

    def add_output_matrix(self) -> None:
        """Ends the chain with the output's matrix. One that must be added is never trained."""
        self._fold_backwards()
        if self.parts and not (self.ends_in_matrix and self.pending.is_identity):
            self._append_matrix(self.identity(), None, is_added=True)
        self._end_in_matrix()

    def _apply_pending(self, keeps_scale: bool | None = None) -> None:
        """Leaves nothing pending, by adding a layer if need be."""
        self._fold_backwards(keeps_scale)
        if self.pending.is_identity:
            return
        if self.pending.is_diagonal and not self.pending.shift.any():
            self.parts.append(_fixed_scale(self.pending.scale))
            self.pending = ColumnMap.of(self.width)
        else:
            self._end_in_matrix()

    def _append_by_column(self, part: ImportedLayer, mixes_columns: bool = False) -> None:
        """Appends a layer whose parameters are each for a column. Their order may stay pending.

        So may a choice of columns, unless the layer `mixes_columns`.
        """
        self._fold_backwards()
        pending, order = self.pending, ColumnMap.of(self.width)
        is_kept = self.width == pending.inputs or not mixes_columns
        if is_kept and not (pending.repeats_columns or pending.shift.any()):
            order = ColumnMap.picking(pending.inputs, pending.columns)
            self.pending = ColumnMap.of(pending.inputs, pending.placed(pending.scale, 1.0))
        self._apply_pending()
        part.arrays = {name: order.placed(x, 1.0) for name, x in part.arrays.items()}
        self.parts.append(part)
        self.pending = order

    def matrix(self, weight: Array, bias: Array | None = None, is_added: bool = False) -> None:
        """Appends x @ weight + bias.

        A fixed layer before it takes any small factors, and zeroes the columns that the source
        drops, so that training cannot give them an effect.
        """
        self._fold_backwards()
        gains = self.pending.gains
        factors = gains if _is_shrinking(gains) else np.sign(gains)
        if (factors != 1).any():
            self.parts.append(_fixed_scale(factors))
            inverse = 1 / np.where(factors > 0, factors, np.inf)
            self.pending = ColumnMap.of(len(factors), inverse).then(self.pending)
        self._append_matrix(weight, bias, is_added)

    def _append_matrix(self, weight: Array, bias: Array | None, is_added: bool) -> None:
        if not self.pending.is_identity:
            self._reserve(max(0, self.pending.inputs - self.width) * weight.shape[1])
            weight, shift = self.pending.then_matrix(weight)
            bias = _plus(bias, shift)
        self.parts.append(_dense(weight, bias, is_added))
        self._is_before_matrices &= is_added
        self.pending = ColumnMap.of(weight.shape[1])

    def linear(self, function: Linear) -> None:
        """Appends a linear function, and leaves the scaling of its results pending."""
        if not function.is_added:
            self._fold_backwards()
        weight, bias = self.pending.then_matrix(function.weight)
        bias = bias + function.bias
        scale, shift = _extreme_parts(
            abs(weight).max(axis=0) if function.scale is None else function.scale, bias
        )
        bias, is_read = (bias - shift) / scale, weight.any(axis=1)
        self.pending = ColumnMap.of(len(weight), 1.0 * (is_read | ~is_read.any()))
        has_bias = function.has_bias or bias.any()
        self.matrix(weight / scale, bias if has_bias else None, function.is_added)
        self.pending = ColumnMap.of(len(scale), scale, shift)

    def activation(self, activation: ActivationLike, slope: Array | None = None) -> None:
        """Appends an activation. `slope` holds the slopes of a PReLU."""
        if activation == "identity":
            return
        if activation in ("softmax", "sigmoid"):  # an output may take their place
            self._apply_pending()
        part = ImportedLayer(Activation(activation), {} if slope is None else {"slope": slope})
        self._append_by_column(part)
        self._merge_activation()

    def _merge_activation(self) -> None:
        """Moves the last part, an activation, into any matrix just before it."""
        part = self.parts.pop()
        if isinstance(self.last, Dense) and self.ends_in_matrix:
            assert isinstance(part.layer, Activation)
            self.parts[-1].layer = dataclasses.replace(self.last, activation=part.layer.activation)
            self.parts[-1].arrays |= part.arrays
        else:
            self.parts.append(part)

    def undo_activation(self) -> None:
        if isinstance(self.last, Dense):
            self.parts[-1].layer = dataclasses.replace(self.last, activation="identity")
        else:
            self.parts.pop()

    def clip(self, low: Array, high: Array) -> None:
        """Clips each column to its own bounds, which may be infinite.

        A scaling of the inputs or of the outputs passes through, to stay out of the weights.
        """
        is_input_scaling = self.scaling is not None and self._is_before_matrices
        if not self.pending.is_identity and (is_input_scaling or self.is_past_matrices):
            scale = (
                self.pending.sizes if is_input_scaling else _exact_scale(self.pending, low, high)
            )
            self.pending, after = self.pending.split(scale, self.pending.shift)
            self._apply_pending()
        else:
            self._fold_backwards()
            # A positive factor can stay pending. After a shift, rounding could move a bound of 0.
            _, _, scale, shift = self.pending
            if self.pending.repeats_columns or (scale <= 0).any() or shift.any():
                self._apply_pending()
            after = self.pending
        bounds = [(x - after.shift) / after.scale for x in (low, high)]
        self._append_clip(*(after.placed(x, x[0]) for x in bounds))
        self.pending = after

    def _append_clip(self, low: Array, high: Array) -> None:
        """Appends a clip, and merges it with any clip just before it."""
        if isinstance(before := self.last, Clip):
            self.parts.pop()
            low, high = np.clip(before.low, low, high), np.clip(before.high, low, high)
        if (layer := _clip(low, high)) in _NAMED_CLIPS:
            self.parts.append(ImportedLayer(Activation(_NAMED_CLIPS[layer])))
            self._merge_activation()
        else:
            self.parts.append(ImportedLayer(layer))

    def dropout(self, rate: float) -> None:
        if rate:
            if not self.is_past_matrices:
                self._fold_backwards()
            self.parts.append(ImportedLayer(Dropout(rate)))

    def row_norm(self, layer: LayerNorm | RMSNorm, **arrays: Array) -> None:
        self._append_by_column(ImportedLayer(layer, arrays), mixes_columns=True)

    def batch_norm(
        self, layer: BatchNorm, gain: Array, shift: Array, mean: Array, variance: Array
    ) -> None:
        """Appends a BatchNorm, whose mean takes any shift that is still pending."""
        self._fold_backwards()
        arrays = {"gain": gain, "shift": shift, "mean": mean - self.pending.shift}
        self.pending = self.pending._replace(shift=np.zeros(self.width))
        self._append_by_column(ImportedLayer(layer, arrays | {"variance": variance}))

    def pool(self, layer: Maxout | Gated) -> None:
        """Turns the last matrix into a layer that makes each of its units from several columns."""
        self._end_in_matrix()
        part = self.parts[-1]
        part.layer = dataclasses.replace(layer, bias=0.0 if "bias" in part.arrays else False)
        self.pending = ColumnMap.of(layer.units)

    @contextlib.contextmanager
    def _branch(self, start: ColumnMap) -> Iterator[list[ImportedLayer]]:
        """Collects the layers that are appended meanwhile in a list of their own."""
        outer, self.parts, self.pending = self.parts, [], start
        yield self.parts
        self.parts = outer

    def concat(self, branch: Callable[[], Any]) -> None:
        """Appends x beside branch(x), where `branch` goes on building this chain."""
        self._fold_backwards()
        with self._branch(before := self.pending) as inner:
            branch()
            if not (_extreme_parts(self.pending.sizes, self.pending.shift)[1]).any():
                self._fold_backwards()
        self.pending = before.beside(self.pending)
        if inner:
            self.parts.append(ImportedLayer(Concat([x.layer for x in inner]), inner=inner))
        else:  # the branch only picks and scales columns
            twice = np.tile(np.arange(before.inputs), 2)
            self.pending = ColumnMap.picking(before.inputs, twice).then(self.pending)

    def residual(self, shortcut: ColumnMap, branch: Callable[[], None]) -> None:
        """Appends shortcut(x) + branch(x), where `branch` goes on building this chain."""
        if shortcut.repeats_columns or not shortcut.scale.all():
            weight = shortcut._replace(shift=0 * shortcut.shift)(self.identity(len(shortcut.scale)))
            self.projection(lambda: self.linear(Linear(weight, shortcut.shift)), branch)
            return
        self._fold_backwards()
        after = self.pending.then(shortcut)
        if after.repeats_columns or (abs(after.scale) < _LEAST_DIVISOR).any():
            self._apply_pending()
        self._append_sum([], self.pending.then(shortcut), branch)

    def projection(self, shortcut: Callable[[], None], branch: Callable[[], None]) -> None:
        """Appends shortcut(x) + branch(x), where both functions go on building this chain."""
        self._fold_backwards()
        before, is_at_input = self.pending, self._is_before_matrices
        with self._branch(before) as layers:
            shortcut()
            extremes = _extreme_parts(self.pending.sizes, self.pending.shift)
            self.pending, after = self.pending.split(*extremes)
            self._apply_pending()
        self.pending, self._is_before_matrices = before, is_at_input
        self._append_sum(layers, after, branch)

    def _append_sum(
        self, shortcut: list[ImportedLayer], after: ColumnMap, branch: Callable[[], None]
    ) -> None:
        """Appends after(u) + branch(x), where u is the result of the shortcut's layers.

        With after(u) = a u + b, that is a (u + branch(x) / a) + b, so a and b stay pending.
        """
        inputs, is_at_input = self.pending.inputs, self._is_before_matrices
        with self._branch(self.pending) as inner:
            branch()
            self.map(ColumnMap.of(self.width, 1 / after.scale))
            # The shift leaves the branch if it is large, or if the branch has no bias to take it.
            has_bias = self.ends_in_matrix or isinstance(self.last, LayerNorm | BatchNorm)
            shift = self.pending.shift * ((abs(self.pending.shift) >= LARGE_SHIFT) | (not has_bias))
            after = after._replace(shift=after.shift + after.scale * shift)
            self.pending = self.pending._replace(shift=self.pending.shift - shift)
            places = after.placed(np.arange(self.width), -1)
            self.pending = self.pending.then(ColumnMap.picking(self.width, places))
            self._apply_pending(keeps_scale=bool((self.pending.sizes < _LEAST_FOLDED).any()))
        layer = Residual([x.layer for x in inner], shortcut=[x.layer for x in shortcut])
        self.parts.append(ImportedLayer(layer, inner=inner, shortcut=shortcut))
        self.pending = after
        skipped = _columns_read(shortcut, inputs) if shortcut else after.columns
        self.has_unknown_origin |= is_at_input and not _columns_read(inner, inputs)[skipped].all()
