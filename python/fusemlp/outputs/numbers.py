"""Outputs for real targets and counts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from .. import _checks, distributions
from .._data import (
    COUNTS,
    Array,
    Cost,
    Support,
    squeeze,
)
from .._engine import TargetScaler
from .._engine.special import softplus
from .base import Independent, Output, sigmoid, softmax, through_softmax

_AS_GIVEN = TargetScaler()
# A fixed scale is set so that the distribution and the errors agree on this central share.
_COVERAGE = 0.9
_AMOUNTS = Support(0, rule="Tweedie targets cannot be negative")
_SIZES = Support(float(np.finfo(np.float32).tiny), rule="gamma targets must be positive")


def _least_scale(min_scale: float, scale: Any) -> Any:
    """Returns `min_scale` in the user's units. The default follows the targets' scaling."""
    return min_scale * scale if min_scale == Gaussian.min_scale else min_scale


def _learned_scale(output: Output, raw: Array, scaler: TargetScaler) -> Array:
    scale = softplus(raw)
    scale += output.length_setting(scaler.target_scale)
    return scale


def _fixed_scale(z: Array, scaler: TargetScaler) -> Array:
    """Returns each target's scale in the shape of z, as a view that repeats one row."""
    row = np.empty(z.shape[1], z.dtype)
    row[:] = scaler.target_scale if scaler.noise is None else scaler.noise
    return np.ndarray(z.shape, z.dtype, row, strides=(0, row.itemsize))


@dataclass(frozen=True)
class _Scalable(Output):
    """An output whose targets the first fit may scale: by one scale for all, or each by its own."""

    shared_scaling: bool | None = field(
        default=None, kw_only=True, repr=False, metadata={"saved_unless": None}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (shares := self.shared_scaling) is not None:
            _checks.set_fields(self, shared_scaling=_checks.flag("shared_scaling", shares))


@dataclass(frozen=True)
class _Real(_Scalable, Independent):
    """An output whose first linear outputs are the locations of real targets."""

    has_fixed_scale: ClassVar[bool] = True

    @property
    def location_outputs(self) -> slice:
        return slice(0, self.outputs)

    @property
    def link(self) -> tuple[str, int]:
        return "identity", self.outputs

    @functools.cached_property
    def _half_width(self) -> float:
        """Half the width of the central interval that holds `_COVERAGE`, at a scale of 1."""
        noise = self.distribution_of(np.zeros((1, self.width)), _AS_GIVEN)
        return float(np.ravel(noise.quantile((1 + _COVERAGE) / 2))[0])

    def scale_for_errors(self, errors: Callable[[float], Array]) -> Array:
        return errors(_COVERAGE) / self._half_width


@dataclass(frozen=True)
class Gaussian(_Real):
    """Real targets. `predict` gives the mean.

    With a fixed scale, the cost is half the squared error, summed over the outputs. With
    `learn_scale`, the standard deviation is min_scale + softplus of a second linear output, and the
    cost is the whole negative log-density. `min_scale` is in the targets' units, but the default
    shrinks or grows with their scaling.
    """

    learn_scale: bool = False
    min_scale: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.set_fields(
            self,
            learn_scale=_checks.flag("learn_scale", self.learn_scale),
            min_scale=_checks.number("min_scale", self.min_scale, least=1e-12),
        )

    @property
    def width(self) -> int:
        return self.outputs * (2 if self.learn_scale else 1)

    @property
    def scale_outputs(self) -> slice:
        return slice(self.outputs, None)

    @property
    def engine_cost(self) -> Cost:
        name = "scaled_gaussian" if self.learn_scale else "gaussian"
        return Cost(name, self.outputs, (self.min_scale,))

    @property
    def cost_degree(self) -> int:  # type: ignore[override]
        return 0 if self.learn_scale else 2

    @property
    def has_fixed_scale(self) -> bool:  # type: ignore[override]
        return not self.learn_scale

    def length_setting(self, scale: Any) -> Any:
        return _least_scale(self.min_scale, scale) if self.learn_scale else scale

    def distribution_of(self, z: Array, scaler: TargetScaler) -> distributions.Distribution:
        mean, raw = z[:, : self.outputs], z[:, self.outputs :]
        if not self.learn_scale:
            return distributions.GaussianDistribution(mean, _fixed_scale(mean, scaler))
        return distributions.GaussianDistribution(mean, _learned_scale(self, raw, scaler))


@dataclass(frozen=True)
class Laplace(_Real):
    """Real targets, by absolute error. `predict` gives the median."""

    cost_degree: ClassVar[int] = 1

    @property
    def engine_cost(self) -> Cost:
        return Cost("laplace", self.outputs)

    def distribution_of(self, z: Array, scaler: TargetScaler) -> distributions.Distribution:
        return distributions.LaplaceDistribution(z, _fixed_scale(z, scaler))


@dataclass(frozen=True)
class Huber(_Real):
    """Real targets, by a cost that is half the squared error up to `delta` and linear beyond."""

    delta: float = 1.0

    cost_degree: ClassVar[int] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.set_fields(self, delta=_checks.number("delta", self.delta, above=0))

    @property
    def engine_cost(self) -> Cost:
        return Cost("huber", self.outputs, (self.delta,))

    def length_setting(self, scale: Any) -> Any:
        return self.delta

    def distribution_of(self, z: Array, scaler: TargetScaler) -> distributions.Distribution:
        return distributions.HuberDistribution(z, _fixed_scale(z, scaler), self.delta)


@dataclass(frozen=True)
class _Positive(Independent):
    """An output whose linear outputs are the logarithms of the targets' means."""

    has_log_link: ClassVar[bool] = True

    @property
    def link(self) -> tuple[str, int]:
        return "exp", self.outputs

    def point_estimate(self, z: Array) -> Array:
        return squeeze(np.exp(z))

    def point_slopes(self, z: Array, slopes: Array) -> Array:
        return slopes * np.exp(z)


@dataclass(frozen=True)
class Poisson(_Positive):
    """Counts, with rate exp(z), which `predict` gives. Targets may be fractional, as rates are."""

    @property
    def engine_cost(self) -> Cost:
        return Cost("poisson", self.outputs, support=COUNTS)

    def distribution_of(self, z: Array, scaler: TargetScaler) -> distributions.Distribution:
        return distributions.PoissonDistribution(z)


@dataclass(frozen=True)
class Tweedie(_Positive):
    """Amounts whose variance grows as their mean to a `power`. `predict` gives the mean, exp(z).

    Between 1 and 2, it suits costs that are often exactly zero. 2 is the gamma distribution, for
    positive targets. The cost is half the deviance.
    """

    power: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.set_fields(self, power=_checks.number("power", self.power, above=1, most=2))

    @property
    def engine_cost(self) -> Cost:
        return Cost("tweedie", self.outputs, (self.power,), _SIZES if self.power == 2 else _AMOUNTS)

    def distribution_of(self, z: Array, scaler: TargetScaler) -> distributions.Distribution:
        return distributions.TweedieDistribution(np.exp(z))


@dataclass(frozen=True)
class Mixture(_Scalable):
    """A mixture of diagonal Gaussians (Bishop, 1994). `predict` gives its mean.

    Each standard deviation is min_scale + softplus of a linear output, so none can collapse.
    """

    components: int
    outputs: int = 1
    min_scale: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.set_fields(
            self,
            components=_checks.width("components", self.components),
            outputs=_checks.width("outputs", self.outputs),
            min_scale=_checks.number("min_scale", self.min_scale, least=1e-12),
        )

    @property
    def width(self) -> int:
        return self.components * (1 + 2 * self.outputs)

    @property
    def scale_outputs(self) -> slice:
        return slice(self.components * (1 + self.outputs), None)

    @property
    def engine_cost(self) -> Cost:
        return Cost("mixture", self.outputs, (self.min_scale,))

    @property
    def location_outputs(self) -> slice:
        return slice(self.components, self.scale_outputs.start)

    @property
    def link(self) -> None:
        return None

    def length_setting(self, scale: Any) -> Any:
        return _least_scale(self.min_scale, scale)

    def distribution_of(self, z: Array, scaler: TargetScaler) -> distributions.Distribution:
        rest = z[:, self.components :].reshape(len(z), 2, self.components, self.outputs)
        scales = _learned_scale(self, rest[:, 1], scaler)
        return distributions.MixtureDistribution(z[:, : self.components], rest[:, 0], scales)

    def point_estimate(self, z: Array) -> Array:
        return self.distribution_of(z, _AS_GIVEN).mean()

    def point_slopes(self, z: Array, slopes: Array) -> Array:
        logits, shape = z[..., : self.components], (self.components, self.outputs)
        means, moves = (
            x[..., self.location_outputs].reshape(*x.shape[:-1], *shape) for x in (z, slopes)
        )
        shifts = through_softmax(logits, slopes[..., : self.components])
        return (shifts[..., None] * means + softmax(logits)[..., None] * moves).sum(axis=-2)


@dataclass(frozen=True)
class Quantile(_Scalable):
    """Quantiles at ascending `levels`, by the pinball loss summed over them. They never cross.

    `predict` gives them all, as (rows, levels) or (rows, levels, outputs). With one level, that
    axis is left out.
    """

    levels: Sequence[float] | float = (0.05, 0.5, 0.95)
    outputs: int = 1

    cost_degree: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        given = np.atleast_1d(self.levels).tolist()
        levels = tuple(_checks.number("A quantile level", x, above=0, below=1) for x in given)
        if not levels or any(low >= high for low, high in pairwise(levels)):
            raise ValueError(f"levels must be one or more ascending numbers, not {self.levels!r}.")
        _checks.set_fields(self, levels=levels, outputs=_checks.width("outputs", self.outputs))

    @property
    def width(self) -> int:
        return len(self.engine_cost.settings) * self.outputs

    @property
    def engine_cost(self) -> Cost:
        assert isinstance(self.levels, tuple)
        return Cost("quantile", self.outputs, self.levels)

    @property
    def location_outputs(self) -> slice:
        return slice(0, self.outputs)

    @property
    def link(self) -> tuple[str, int] | None:
        return super().link if self.width == self.outputs else None

    def distribution_of(self, z: Array, scaler: TargetScaler) -> distributions.QuantileDistribution:
        steps = z.reshape(len(z), -1, self.outputs).copy()
        steps[:, 1:] = softplus(steps[:, 1:])
        return distributions.QuantileDistribution(self.engine_cost.settings, steps.cumsum(axis=1))

    def point_estimate(self, z: Array) -> Array:
        values = self.distribution_of(z, _AS_GIVEN).values
        return squeeze(values[:, 0] if values.shape[1] == 1 else values)

    def point_slopes(self, z: Array, slopes: Array) -> Array:
        steps = slopes * np.where(np.arange(self.width) < self.outputs, 1, sigmoid(z))
        by_level = steps.reshape(*slopes.shape[:-1], -1, self.outputs)
        return by_level.cumsum(axis=-2).reshape(slopes.shape)
