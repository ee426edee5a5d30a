"""Finds out which layer some steps amount to, by running them.

Exporters spell GELU, LayerNorm and the like in many ways, and each version in new ones. So nothing
here matches a pattern of operators. A few rows give the parameters that a layer would need, and it
is taken if it then agrees with the steps on many more, which reach every bound among the steps.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..._data import Array
from ..._engine import Model, loader
from ...activations import ELU, ActivationLike, LeakyReLU, PReLU, name_and_setting
from ...layers import Activation, BatchNorm, Gated, LayerNorm, Maxout, RMSNorm
from ...outputs import Gaussian, layout_of
from ...outputs.base import softmax
from .bounds import rows_that_reach_bounds, takes_both_branches
from .chain import Chain
from .column_map import ColumnMap
from .trace import Kind, StepSpan

# Above the rounding of a constant to float32, and far below the gap between GELU's two forms.
_TOLERANCE = 2e-6
_HUGE = 2.0**100
_LEAST_EPSILON = 1e-30  # that a normalisation may have
# A clamp is at its bounds here. ONNX writes float32's largest number where there is none.
_FARTHEST, _NO_BOUND = 2.0**1000, float(np.finfo(np.float32).max)
# These look the same at every scale, so they are held to a relative error even near zero.
_HOMOGENEOUS = ("identity", "relu", "leaky_relu", "abs")
_BATCH_ITEMS = 2**18  # this many items are compared at once
_MODERATE_ROWS = 9
_SIZES = np.geomspace(1e-5, 1e12, 12)
Function = Callable[[Array], Array]
# A function that appends a recognised layer to a chain.
Action = Callable[[Chain], Any]


def _engine_activation(activation: ActivationLike, width: int) -> Function:
    """The engine's own activation, in float64."""
    runtime = Model(layout_of(width, [Activation(activation)], Gaussian(), "float64"), 0).runtime
    return lambda X: runtime.nodes(runtime.matrix(X), [1])[0]


def _shortest_decimal(number: float) -> float:
    """Rounds to six digits if float32 cannot tell the difference: 0.10000000149 gives 0.1."""
    short = float(f"{number:.6g}")
    return short if np.float32(short) == np.float32(number) else float(number)


def _near_power_of_two(size: Array) -> Array:
    """Rounds to a power of two, such as 1, wherever only a constant's rounding tells them apart."""
    power = np.sign(size) * 2 ** np.round(np.log2(abs(size)))
    return np.where(abs(size - power) < abs(size) * _TOLERANCE / 4, power, size)


def is_plain(span: StepSpan, *others: Kind) -> bool:
    """Whether running the steps shows all that they do, apart from any of the `others` kinds."""
    kinds = ("plain", "sum", "prelu", *others)
    is_whole = span.last.is_real and span.last.has_rows(span.rows)
    return is_whole and all(x.kind in kinds for x in span.steps)


class Probe:
    """Runs some steps on test rows. Each `as_` method gives None unless they are that layer."""

    def __init__(self, span: StepSpan) -> None:
        self.span, self.width = span, span.inputs
        sizes = np.concatenate([np.full(_MODERATE_ROWS, 3.0), _SIZES, -_SIZES])[:, None]
        self.X = np.random.default_rng(0).normal(size=(len(sizes), self.width))
        self.X[_MODERATE_ROWS:] = np.tile(self.X[-len(_SIZES) :], (2, 1))
        self.X *= sizes
        levels = np.array([0, 1, -1, _HUGE, -_HUGE, _FARTHEST, -_FARTHEST])[:, None].repeat(
            self.width, 1
        )
        found = span(np.vstack([levels, _HUGE * (1.0 + np.arange(self.width)), self.X]))
        self.zero, self.one, self.minus_one, self.top, self.bottom = found[:5]
        self.highest, self.lowest, self.ramp = found[5:8]
        self.Y = found[8:]

    @functools.cached_property
    def _at_bounds(self) -> list[tuple[Array, Array]] | None:
        """Batches of rows that reach the steps' bounds, with results, or None if one is missed."""
        if all(x.bounds == "none" for x in self.span.steps):
            return []
        if not takes_both_branches(self.span, X := rows_that_reach_bounds(self.span)):
            return None
        size = max(self.span.rows, _BATCH_ITEMS // self.width)
        return [(rows, self.span(rows)) for rows in np.split(X, range(size, len(X), size))]

    @functools.cached_property
    def _rounding(self) -> float:
        """The absolute error that the steps' constants cause in float64, as in (x + 1) - 1."""
        reals = {x for x in self.span.steps if x.is_real}
        values = next(self.span.batches(np.zeros((1, self.width)), reals))
        sizes = (abs(values[x][np.isfinite(values[x])]).max(initial=0) for x in reals)
        return 1e-14 * min(max(sizes, default=0.0), 1e3)

    def agrees(
        self, layer: Function, size: Function | Array | float = 0.0, least: float = -np.inf
    ) -> bool:
        """Whether the layer gives what the steps do, first on a few rows and then at every bound.

        Errors are relative to the results plus `size`, which may be a function of the rows. Results
        below `least` are not compared. Nor are overflows, which a layer need not share.
        """
        if not np.isfinite(self.Y[:_MODERATE_ROWS]).all():
            return False
        holds_on = functools.partial(self._holds_on, layer, size, least=least)
        if not holds_on(self.X, self.Y):
            return False
        return self._at_bounds is not None and all(holds_on(*x) for x in self._at_bounds)

    def _holds_on(
        self, layer: Function, size: Function | Array | float, X: Array, Y: Array, least: float
    ) -> bool:
        if (found := layer(X)).shape != Y.shape:
            return False
        sizes = abs(Y) + abs(self.zero) + (size(X) if callable(size) else size)
        is_close = abs(found - Y) <= _TOLERANCE * sizes + self._rounding
        return bool((is_close | ~np.isfinite(Y) | (least > Y)).all())

    def as_map(self) -> ColumnMap | None:
        scale = (self.top - self.zero) / _HUGE
        places = np.where(scale != 0, (self.ramp - self.zero) / (_HUGE * scale) - 1, 0)
        if not ((places > -0.5) & (places < self.width - 0.5)).all():
            return None
        if len(scale) == self.width:
            places = np.where(scale != 0, places, np.arange(self.width))
        found = ColumnMap(self.width, places.round().astype(int), scale, self.zero)
        return found if np.isfinite(scale).all() and self.agrees(found.__call__) else None

    def as_matrix(self, weight: Array) -> Array | None:
        """Returns the bias for which the steps are x @ weight + bias."""
        if weight.shape != (self.width, len(self.zero)):
            return None

        def sizes(X: Array) -> Array:
            return np.linalg.norm(X, axis=1)[:, None] * np.linalg.norm(weight, axis=0)

        return self.zero if self.agrees(lambda X: X @ weight + self.zero, sizes) else None

    def is_additive(self) -> bool:
        """A quick test of whether the steps may be linear."""
        both, parts = self.span(self.X[:1] + self.X[1:2]) + self.zero, self.Y[:2]
        return bool((abs(both - parts.sum(axis=0)) <= _TOLERANCE * abs(parts).max()).all())

    def weight(self, identity: Array) -> Array:
        """Returns the matrix of linear steps, from rows so large that the bias costs no digits."""
        return (self.span(identity * _HUGE) - self.zero) / _HUGE

    def as_clip(self) -> Action | None:
        low, high = (
            np.where(np.isin(abs(x), (_FARTHEST, _NO_BOUND)), x * np.inf, x)
            for x in (self.lowest, self.highest)
        )
        if not ((low <= high) & (low < np.inf) & (high > -np.inf)).all():
            return None
        is_clip = self.agrees(lambda X: X.clip(low, high))
        return (lambda chain: chain.clip(low, high)) if is_clip else None

    def _scaled(
        self, activation: ActivationLike, curve: Function, factor: float = 1.0, unit: float = 1.0
    ) -> Callable[..., None] | None:
        """Matches size * activation(factor * x) + shift, with errors relative to `unit` * size."""
        values = curve(factor * np.vstack([np.zeros(self.width), np.ones(self.width)]))
        size = _near_power_of_two((self.one - self.zero) / (values[1] - values[0]))
        shift = self.zero - size * values[0]
        shift[abs(shift) < abs(size) * _TOLERANCE / 4] = 0
        if not self.agrees(lambda X: size * curve(factor * X) + shift, unit * abs(size)):
            return None

        def add(chain: Chain, slope: Array | None = None) -> None:
            chain.map(ColumnMap.of(self.width, factor))
            chain.activation(activation, slope)
            chain.map(ColumnMap.of(self.width, size, shift))

        return add

    def as_rectifier(self) -> Action | None:
        rise = self.one - self.zero
        slopes = np.where(rise != 0, (self.zero - self.minus_one) / rise, np.nan)
        if np.isnan(slopes).all() or np.isinf(slopes).any():
            return None
        slopes = np.nan_to_num(slopes, nan=np.nanmax(slopes))
        slope = _shortest_decimal(slopes[0])
        is_learned = any(x.kind == "prelu" for x in self.span.steps) or np.ptp(slopes) > 1e-9
        named: dict[float, ActivationLike] = {0: "relu", -1: "abs"}
        activation = PReLU() if is_learned else named.get(slope, LeakyReLU(slope))
        add = self._scaled(activation, lambda x: np.where(x > 0, x, x * slopes), unit=0.0)
        return add and functools.partial(add, slope=slopes if is_learned else None)

    def _smooth_curves(
        self, alphas: Array, width: int
    ) -> Iterator[tuple[ActivationLike, Function, float]]:
        """Yields each smooth activation, with each constant of the steps as a factor on its input.

        The first usable one of the `alphas` is tried for ELU.
        """
        numbers = {x for step in self.span.steps for x in step.numbers if 1e-6 < abs(x) < 1e6}
        alphas = alphas[(abs(alphas) > 0) & (abs(alphas) < 1e6)]
        activations: list[ActivationLike] = [
            x for x in loader.native.activations if x not in _HOMOGENEOUS
        ]
        activations += [ELU(_shortest_decimal(x)) for x in alphas[:1]]
        curves = {x: _engine_activation(x, width) for x in activations}
        for factor in [1.0, *(y for x in sorted(numbers)[:8] for y in (x, 1 / x))]:
            yield from ((activation, curve, factor) for activation, curve in curves.items())

    def as_smooth_activation(self) -> Action | None:
        curves = self._smooth_curves((self.zero - self.bottom) / (self.one - self.zero), self.width)
        return next(filter(None, (self._scaled(*x) for x in curves)), None)

    def as_row_norm(self, is_centred: bool) -> Action | None:
        """Matches a LayerNorm or an RMSNorm. A huge row gives its gain, and a small one epsilon."""
        if self.width < 2:
            return None

        def normalised(X: Array, epsilon: float) -> Array:
            X = X - X.mean(axis=-1, keepdims=True) if is_centred else X
            return X / np.sqrt((X * X).mean(axis=-1, keepdims=True) + epsilon)

        unit, small = normalised(np.resize([1.0, -1.0], self.width), 0), 2.0**-10
        gain, less = (self.span(np.stack([unit * 2.0**40, unit * small])) - self.zero) / unit
        epsilon = small**2 * ((gain / less)[abs(gain).argmax()] ** 2 - 1)
        if not np.isfinite(epsilon):
            return None
        epsilon = _shortest_decimal(epsilon) if epsilon > 1e-20 else _LEAST_EPSILON
        shift = np.nan_to_num(self.zero) * is_centred
        if not self.agrees(lambda X: normalised(X, epsilon) * gain + shift, abs(gain)):
            return None
        if is_centred:
            return lambda chain: chain.row_norm(LayerNorm(epsilon), gain=gain, shift=shift)
        return lambda chain: chain.row_norm(RMSNorm(epsilon), gain=gain)

    def as_batch_norm(self) -> Action | None:
        """Tests a single "batch_norm" step against the formula, with the constants that it has."""
        gain, shift, mean, variance = self.span.last.arrays
        momentum, epsilon = self.span.last.numbers
        epsilon = max(_shortest_decimal(epsilon), _LEAST_EPSILON)
        scale = gain / np.sqrt(variance + epsilon)
        if not self.agrees(lambda X: (X - mean) * scale + shift, abs(shift)):
            return None
        layer = BatchNorm(momentum, epsilon)
        return lambda chain: chain.batch_norm(layer, gain, shift, mean, variance)

    def as_softmax(self) -> Action | None:
        """Matches a softmax. A column that is masked with -inf gets a hugely negative logit."""
        is_kept = self.zero != 0
        if not self.agrees(lambda X: softmax(np.where(is_kept, X, -np.inf))):
            return None

        def add(chain: Chain) -> None:
            chain.map(ColumnMap.of(self.width, 1.0 * is_kept, np.where(is_kept, 0, -_NO_BOUND / 2)))
            chain.activation("softmax")

        return add

    def as_maxout(self) -> Action | None:
        pieces, rest = divmod(self.width, len(self.zero))
        if rest or pieces < 2:
            return None

        def is_order(order: Array) -> bool:
            return self.agrees(lambda X: X[:, order].reshape(len(X), pieces, -1).max(axis=1))

        def add(chain: Chain) -> None:
            chain.map(ColumnMap.picking(self.width, orders[0]))
            chain.pool(Maxout(len(self.zero), pieces))

        places = np.arange(self.width)
        orders = [*filter(is_order, (places, places.reshape(-1, pieces).T.ravel()))]
        return add if orders else None

    def as_gate(self) -> Action | None:
        """Matches activation(gates) * values, which are either halves or alternate columns."""
        if self.width != 2 * len(self.zero):
            return None
        places = np.arange(self.width)
        for gates, values in (
            x[::y] for x in (places.reshape(2, -1), places.reshape(-1, 2).T) for y in (1, -1)
        ):
            X = np.ones((3, self.width))
            X[0, values], X[1, gates], X[2, gates] = 2, -1, -_HUGE
            doubled, below, bottom = self.span(X) / self.one
            if not np.allclose(doubled, 2) or not np.isfinite(below[0]):
                continue
            named: dict[float, ActivationLike] = {0: "relu", -1: "abs", 1: "identity"}
            slope, units = _shortest_decimal(-below[0]), len(gates)
            rectifier = named.get(slope, LeakyReLU(slope))
            for curve in itertools.chain(
                [(rectifier, _engine_activation(rectifier, units), 1.0)],
                self._smooth_curves(-bottom, units),
            ):
                if add := self._gate(gates, values, *curve):
                    return add
        return None

    def _gate(
        self,
        gates: Array,
        values: Array,
        activation: ActivationLike,
        curve: Function,
        factor: float,
    ) -> Action | None:
        """Matches size * activation(factor * x[gates]) * x[values]."""
        units = len(gates)
        size = _near_power_of_two(self.one / curve(np.full((1, units), factor))[0])
        is_smooth = name_and_setting(activation)[0] not in _HOMOGENEOUS

        def gate(X: Array) -> Array:
            return size * curve(factor * X[:, gates]) * X[:, values]

        def unit(X: Array) -> Array:
            return is_smooth * abs(size * X[:, values])

        if not self.agrees(gate, unit):
            return None
        # A factor near zero would hide the other's bounds, so each is also set to 1 in turn.
        for (X, _), ones in itertools.product(self._at_bounds or (), (gates, values)):
            (X := X.copy())[:, ones] = 1
            if not self._holds_on(gate, unit, X, self.span(X), -np.inf):
                return None

        def add(chain: Chain) -> None:
            scale = np.concatenate([np.full(units, factor), np.ones(units)])
            chain.map(ColumnMap(self.width, np.concatenate([gates, values]), scale, 0 * scale))
            chain.pool(Gated(units, activation))
            chain.map(ColumnMap.of(units, size))

        return add

    def as_layer(self) -> Action | None:
        if (found := self.as_map()) is not None:
            return lambda chain: chain.map(found)
        if len(self.zero) != self.width:
            return self.as_maxout() or self.as_gate()
        kinds = (
            self.as_clip,
            self.as_rectifier,
            self.as_softmax,
            functools.partial(self.as_row_norm, is_centred=True),
            functools.partial(self.as_row_norm, is_centred=False),
            self.as_smooth_activation,
        )
        return next(filter(None, (kind() for kind in kinds)), None)
