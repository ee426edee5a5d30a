"""Finds out which layer some steps amount to, by running them.

Exporters spell GELU, LayerNorm and the like in many ways, and each version in new ones. So nothing
here matches a pattern of operators. A few rows give the parameters that a layer would need, and it
is taken if it then agrees with the steps on many more, from tiny to huge.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._data import Array
from ..._engine import Model, loader
from ...activations import ELU, ActivationLike, LeakyReLU, PReLU
from ...layers import Activation
from ...outputs import Gaussian, layout_of
from ...outputs.base import softmax
from .chain import Chain, Map
from .trace import Span

# Above the rounding of a constant to float32, and far below the gap between GELU's two forms.
_TOLERANCE = 2e-6
_HUGE = 2.0**100
_MODERATE_ROWS = 9
_SIZES = np.geomspace(1e-5, 1e12, 12)
# Adds the layer to a chain.
Action = Callable[[Chain], Any]


def _curve(activation: ActivationLike, x: Array) -> Array:
    runtime = Model(layout_of(x.shape[1], [Activation(activation)], Gaussian(), x.dtype), 0).runtime
    return runtime.nodes(runtime.matrix(x), [1])[0]


def _tidy(number: float) -> float:
    """0.1, for 0.1 or for the float32 nearest to it."""
    short = float(f"{number:.6g}")
    return short if np.float32(short) == np.float32(number) else float(number)


class Probe:
    """Each method gives None unless the steps are that kind of layer."""

    def __init__(self, span: Span) -> None:
        self.span, self.width = span, span.inputs
        sizes = np.concatenate([np.full(_MODERATE_ROWS, 3.0), _SIZES, -_SIZES])[:, None]
        self.X = np.random.default_rng(0).normal(size=(len(sizes), self.width))
        self.X[_MODERATE_ROWS:] = np.tile(self.X[-len(_SIZES) :], (2, 1))
        self.X *= sizes
        levels = np.array([[0], [1], [-1], [_HUGE], [-_HUGE]]).repeat(self.width, axis=1)
        found = span(np.vstack([levels, _HUGE * (1.0 + np.arange(self.width)), self.X]))
        self.zero, self.one, self.minus_one, self.top, self.bottom, self.ramp = found[:6]
        self.Y = found[6:]

    def agrees(self, found: Array, size: Array | float = 0.0) -> bool:
        """The steps may overflow on large rows, where a layer does not."""
        if found.shape != self.Y.shape or not np.isfinite(self.Y[:_MODERATE_ROWS]).all():
            return False
        room = _TOLERANCE * (abs(self.Y) + abs(self.zero) + size)
        return bool(((abs(found - self.Y) <= room) | ~np.isfinite(self.Y)).all())

    def as_map(self) -> Map | None:
        scale = (self.top - self.zero) / _HUGE
        places = np.where(scale != 0, (self.ramp - self.zero) / (_HUGE * scale) - 1, 0)
        if not ((places > -0.5) & (places < self.width - 0.5)).all():
            return None
        if len(scale) == self.width:
            places = np.where(scale != 0, places, np.arange(self.width))
        found = Map(self.width, places.round().astype(int), scale, self.zero)
        return found if np.isfinite(scale).all() and self.agrees(found(self.X)) else None

    def as_matrix(self, weight: Array) -> Array | None:
        """Its bias."""
        if weight.shape != (self.width, len(self.zero)):
            return None
        sizes = np.linalg.norm(self.X, axis=1)[:, None] * np.linalg.norm(weight, axis=0)
        return self.zero if self.agrees(self.X @ weight + self.zero, sizes) else None

    def is_additive(self) -> bool:
        """Whether the steps may be linear. It takes far less than finding their matrix."""
        both, parts = self.span(self.X[:1] + self.X[1:2]) + self.zero, self.Y[:2]
        return bool((abs(both - parts.sum(axis=0)) <= _TOLERANCE * abs(parts).max()).all())

    def weight(self, identity: Array) -> Array:
        """The matrix of linear steps. Beside huge rows, their bias costs no digits."""
        return (self.span(identity * _HUGE) - self.zero) / _HUGE

    def as_clip(self) -> Action | None:
        low, high = (np.where(abs(x) < 1e20, x, x * np.inf) for x in (self.bottom, self.top))
        is_even = all(np.ptp(1 * np.isinf(x)) == 0 for x in (low, high))
        if len(low) != self.width or not is_even or (np.isinf(low) & np.isinf(high)).any():
            return None
        return (
            (lambda chain: chain.clip(low, high)) if self.agrees(self.X.clip(low, high)) else None
        )

    def _scaled(
        self, activation: ActivationLike, curve: Callable[[Array], Array], factor: float = 1.0
    ) -> Callable[..., None] | None:
        """As size * activation(factor * x) + shift."""
        values = curve(factor * np.vstack([np.zeros(self.width), np.ones(self.width), self.X]))
        size = (self.one - self.zero) / (values[1] - values[0])
        power = np.sign(size) * 2 ** np.round(np.log2(abs(size)))
        size = np.where(abs(size - power) < abs(size) * _TOLERANCE / 4, power, size)
        shift = self.zero - size * values[0]
        shift[abs(shift) < abs(size) * _TOLERANCE / 4] = 0
        if not self.agrees(size * values[2:] + shift, abs(size)):
            return None

        def add(chain: Chain, slope: Array | None = None) -> None:
            chain.map(Map.of(self.width, factor))
            chain.activation(activation, slope)
            chain.map(Map.of(self.width, size, shift))

        return add

    def as_rectifier(self) -> Action | None:
        rise = self.one - self.zero
        slopes = np.where(rise != 0, (self.zero - self.minus_one) / rise, np.nan)
        if np.isnan(slopes).all() or np.isinf(slopes).any():
            return None
        slopes = np.nan_to_num(slopes, nan=np.nanmax(slopes))
        slope, is_learned = _tidy(slopes[0]), any(x.kind == "prelu" for x in self.span.steps)
        is_learned = is_learned or np.ptp(slopes) > 1e-9
        named: dict[float, ActivationLike] = {0: "relu", -1: "abs"}
        activation = PReLU() if is_learned else named.get(slope, LeakyReLU(slope))
        add = self._scaled(activation, lambda x: np.where(x > 0, x, x * slopes))
        return add and functools.partial(add, slope=slopes if is_learned else None)

    def as_curve(self) -> Action | None:
        """Any setting of the steps may be a factor on the way in, as the beta of a softplus is."""
        numbers = {x for step in self.span.steps for x in step.numbers if 1e-6 < abs(x) < 1e6}
        alphas = (self.zero - self.bottom) / (self.one - self.zero)
        alphas = alphas[np.isfinite(alphas) & (abs(alphas) < 1e6)]
        curves: list[ActivationLike] = [*loader.native.activations]
        curves += [ELU(_tidy(x)) for x in alphas[:1]]
        for factor in [1.0, *(y for x in sorted(numbers)[:8] for y in (x, 1 / x))]:
            for activation in curves:
                if add := self._scaled(activation, functools.partial(_curve, activation), factor):
                    return add
        return None

    def as_layer_norm(self) -> Action | None:
        """A huge row gives the gain, and a small one the share of it that epsilon takes."""
        if self.width < 2:
            return None
        unit = np.resize([1.0, -1.0], self.width)
        unit, small = (unit - unit.mean()) / unit.std(), 2.0**-10
        gain, less = (self.span(np.stack([unit * 2.0**40, unit * small])) - self.zero) / unit
        epsilon = small**2 * ((gain / less)[abs(gain).argmax()] ** 2 - 1)
        if not np.isfinite(epsilon):
            return None
        epsilon = _tidy(epsilon) if epsilon > 1e-20 else 1e-30
        centred = self.X - self.X.mean(axis=1, keepdims=True)
        normal = centred / np.sqrt(centred.var(axis=1, keepdims=True) + epsilon)
        shift = np.nan_to_num(self.zero)
        if not self.agrees(normal * gain + shift, abs(gain)):
            return None
        return lambda chain: chain.layer_norm(epsilon, gain, shift)

    def as_softmax(self) -> Action | None:
        is_softmax = self.agrees(softmax(self.X))
        return (lambda chain: chain.activation("softmax")) if is_softmax else None

    def as_maxout(self) -> Action | None:
        pieces, rest = divmod(self.width, len(self.zero))
        if rest or pieces < 2:
            return None

        def is_order(order: Array) -> bool:
            return self.agrees(self.X[:, order].reshape(len(self.X), pieces, -1).max(axis=1))

        def add(chain: Chain) -> None:
            chain.map(Map.picking(self.width, orders[0]))
            chain.maxout(pieces)

        places = np.arange(self.width)
        orders = [*filter(is_order, (places, places.reshape(-1, pieces).T.ravel()))]
        return add if orders else None

    def as_layer(self) -> Action | None:
        if (found := self.as_map()) is not None:
            return lambda chain: chain.map(found)
        if len(self.zero) != self.width:
            return self.as_maxout()
        return self.as_rectifier() or self.as_softmax() or self.as_layer_norm() or self.as_curve()
