"""Distributions of real targets."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._data import (
    Array,
    squeeze,
)
from .._engine import loader
from .._engine.special import (
    choose,
    log_softmax,
    normal_cdf,
    normal_quantile,
)
from .base import Density, Distribution

if TYPE_CHECKING:
    from numpy.random import Generator

_ROOT_TWO_PI = math.sqrt(2 * math.pi)


class _LocationScale(Distribution):
    """The distribution of location + scale * noise, where a subclass defines a symmetric noise."""

    _noise_std: float

    def __init__(self, location: Array, scale: Array) -> None:
        """`scale` has the shape of `location`, and may be a view that repeats one row."""
        self._location = location
        self._scale = scale
        self._shape = location.shape

    @property
    def parameters(self) -> dict[str, Array]:
        return {"location": squeeze(self._location), "scale": squeeze(self._scale_times(1.0))}

    def _noise_quantile(self, level: Any) -> Array:
        raise NotImplementedError

    def _mean(self) -> Array:
        return self._location

    def _std(self) -> Array:
        return self._scale_times(self._noise_std)

    def _scale_times(self, factor: float) -> Array:
        if self._scale.strides[0]:
            return self._scale * factor
        return (self._scale[:1] * factor).repeat(self._shape[0], axis=0)

    def _quantile(self, level: float) -> Array:
        return loader.native.shifted(
            self._location, self._scale, float(self._noise_quantile(level)), self._threads
        )

    def _log_prob(self, y: Array) -> Array:
        return self._log_density(y, self._location, self._scale)

    def _sample(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        return self._sample_from(rng, shape, self._location, self._scale)


class GaussianDistribution(_LocationScale):
    """A normal distribution with a `location` and a `scale`, learned or fitted to the residuals."""

    _noise_std = 1.0
    _density = Density("gaussian", log_normalizer=math.log(_ROOT_TWO_PI))

    def _noise_quantile(self, level: Any) -> Array:
        return normal_quantile(level)


class LaplaceDistribution(_LocationScale):
    """A Laplace distribution with a `location` and a `scale` that is fitted to the residuals."""

    _noise_std = math.sqrt(2)
    _density = Density("laplace", log_normalizer=math.log(2))

    def _noise_quantile(self, level: Any) -> Array:
        return np.sign(0.5 - level) * np.log(2 * min(level, 1 - level))


class HuberDistribution(_LocationScale):
    """The density proportional to exp(-Huber's cost): a normal middle and exponential tails.

    It has a `location` and a `scale` that is fitted to the residuals.
    """

    def __init__(self, location: Array, scale: Array, delta: float) -> None:
        super().__init__(location, scale)
        self._delta = delta
        edge = math.exp(-(delta**2) / 2)
        middle = _ROOT_TWO_PI * math.erf(delta / math.sqrt(2))
        self._tail = edge / delta  # the area under one tail, before normalising
        self._total = middle + 2 * self._tail
        self._noise_std = math.sqrt((middle + 4 * self._tail * (1 + delta**-2)) / self._total)
        self._density = Density("huber", delta, math.log(self._total))

    def _noise_quantile(self, level: Any) -> Array:
        area = np.minimum(level, 1 - level) * self._total
        in_tail = (np.log(area * self._delta) - self._delta**2 / 2) / self._delta
        in_middle = normal_quantile((area - self._tail) / _ROOT_TWO_PI + normal_cdf(-self._delta))
        return np.sign(0.5 - level) * np.where(area < self._tail, in_tail, in_middle)

    def _sample(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        """Draws by rejection from a Laplace distribution, which keeps at least 76% of its draws."""
        rate, count = min(self._delta, 1), math.prod(shape)
        noise = np.empty(0)
        while len(noise) < count:
            tried = rng.laplace(0, 1 / rate, (count - len(noise)) * 4 // 3 + 16)
            slope = np.minimum(size := abs(tried), self._delta)
            excess = slope * (size - slope / 2) - rate * (size - rate / 2)
            noise = np.append(noise, tried[rng.standard_exponential(len(tried)) >= excess])
        return self._location + self._scale * noise[:count].reshape(shape)


class TweedieDistribution(Distribution):
    """A Tweedie distribution. Only the `mean` is known, because the dispersion is not learned."""

    def __init__(self, mean: Array) -> None:
        self._means = mean
        self._shape = mean.shape

    @property
    def parameters(self) -> dict[str, Array]:
        return {"mean": self.mean()}

    def _mean(self) -> Array:
        return self._means


class MixtureDistribution(Distribution):
    """A Gaussian mixture, with (rows, components) `weights` and each one's `location`, `scale`."""

    _density = GaussianDistribution._density

    def __init__(self, logits: Array, locations: Array, scales: Array) -> None:
        self._logits = logits
        self._locations, self._scales = locations, scales  # (rows, components, outputs)
        self._shape = (len(logits), locations.shape[2])

    @functools.cached_property
    def _weights(self) -> Array:
        return np.exp(log_softmax(self._logits, self._threads))

    @property
    def parameters(self) -> dict[str, Array]:
        location, scale = squeeze(self._locations), squeeze(self._scales)
        return {"weights": self._weights.copy(), "location": location, "scale": scale}

    def _weighted_mean(self, values: Array) -> Array:
        return np.einsum("ik,ikj->ij", self._weights, values)

    def _mean(self) -> Array:
        return self._weighted_mean(self._locations)

    def _std(self) -> Array:
        offsets = self._locations - self._mean()[:, None]
        return np.sqrt(self._weighted_mean(offsets**2 + self._scales**2))

    def _quantile(self, level: float) -> Array:
        weights = np.exp(log_softmax(self._logits.astype(np.float64), self._threads))
        score = float(normal_quantile(level))
        return loader.native.mixture_quantile(weights, *self._flat(), level, score, self._threads)

    def _flat(self) -> tuple[Array, Array]:
        """Returns the locations and the scales as matrices, with one component after another."""
        rows, components, outputs = self._locations.shape
        shape = rows, components * outputs
        return self._locations.reshape(shape), self._scales.reshape(shape)

    def _log_prob(self, y: Array) -> Array:
        return self._log_density(y, *self._flat(), self._logits)

    def _sample(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        components = choose(np.ascontiguousarray(self._logits), rng.random(shape[:2]))
        chosen, flat = (np.arange(shape[1]), components), (-1, shape[2])
        locations, scales = self._locations[chosen], self._scales[chosen]
        return self._sample_from(rng, shape, locations.reshape(flat), scales.reshape(flat))


class QuantileDistribution(Distribution):
    """The quantiles `values` at the trained `levels`, interpolated linearly between them."""

    def __init__(self, levels: Sequence[float], values: Array) -> None:
        self.levels = levels
        self.values = values  # (rows, levels, outputs)
        self._shape = (len(values), values.shape[2])
        self._checked_levels = (levels[0], min(max(0.5, levels[0]), levels[-1]), levels[-1])

    @property
    def parameters(self) -> dict[str, Array]:
        return {"levels": np.array(self.levels), "values": squeeze(self.values)}

    def _quantile(self, level: float) -> Array:
        if not self.levels[0] <= level <= self.levels[-1]:
            raise ValueError(f"Level {level} lies outside the trained levels, {self.levels}.")
        position = float(np.interp(level, self.levels, range(len(self.levels))))
        low, high = self.values[:, math.floor(position)], self.values[:, math.ceil(position)]
        return low + position % 1 * (high - low)
