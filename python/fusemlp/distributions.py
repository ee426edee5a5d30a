"""The distributions p(y | x), one for each row, that `MLP.predict_distribution` returns.

Results have shape (rows, outputs), or (rows,) with one output.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from . import _checks
from ._data import (
    COUNTS,
    PROBABILITIES,
    Array,
    as_codes,
    as_labels,
    as_table,
    check_support,
    real_array,
    squeeze,
)
from ._engine.special import (
    bisect,
    choose,
    log_gamma,
    log_softmax,
    normal_cdf,
    normal_quantile,
    softplus,
)

if TYPE_CHECKING:
    from numpy.random import Generator

_ROOT_TWO_PI = math.sqrt(2 * math.pi)


@functools.cache
def _process_generator(process_id: int) -> Generator:
    """Returns an unseeded generator, cached since making one is slow. A fork gets a new one."""
    return np.random.default_rng()


def _generator(seed: Any) -> Generator:
    if seed is None:
        return _process_generator(os.getpid())
    return seed if type(seed) is np.random.Generator else np.random.default_rng(seed)


def _row_sums(terms: Array) -> Array:
    """Sums along the last axis, several times faster than `sum` does if that axis is short."""
    return np.einsum("...i->...", terms)


class Distribution:
    """The base of all predicted distributions. A method that does not apply raises TypeError."""

    _shape: tuple[int, ...]  # (rows, outputs)
    # These methods raise, because a model that was not validated would understate its errors.
    _refused: tuple[str, ...] = ()
    # For each output, the factor by which quantiles are moved away from the central one.
    _stretch: Array | None = None
    # The levels of a lower, a central and an upper quantile, which validation rows check.
    _checked_levels = (0.05, 0.5, 0.95)

    @property
    def parameters(self) -> dict[str, Array]:
        """The distribution's parameters, by name."""
        raise NotImplementedError

    def mean(self) -> Array:
        """Returns the expected value of each row's targets."""
        return squeeze(self._mean())

    def std(self) -> Array:
        """Returns the standard deviation of each row's targets."""
        self._check_not_refused("std")
        return squeeze(self._std())

    def quantile(self, levels: float | Sequence[float]) -> Array:
        """Returns the quantile of each output. A list of levels adds an axis after the rows."""
        self._check_not_refused("quantile")
        if np.size(levels) == 0:
            raise ValueError("levels is empty. Pass a level between 0 and 1, or a list of them.")
        values = [
            self._quantile(_checks.number("A quantile level", level, above=0, below=1))
            for level in np.atleast_1d(levels).tolist()
        ]
        if self._stretch is not None:
            centre = self._quantile(self._checked_levels[1])
            values = [centre + self._stretch.astype(x.dtype) * (x - centre) for x in values]
        return squeeze(np.stack(values, axis=1) if np.ndim(levels) else values[0])

    def log_prob(self, y: Any) -> Array:
        """Returns the joint log-probability or log-density of each row's targets, as (rows,)."""
        y = self._as_numbers(y)
        if y.shape[:1] != self._shape[:1]:
            raise ValueError(f"The distribution has {self._shape[0]} rows; y has shape {y.shape}.")
        return _row_sums(self._log_prob(self._checked_targets(y)))

    def sample(self, count: int | None = None, seed: Any = None) -> Array:
        """Returns one draw for each row, or `count` draws along a new first axis.

        `seed` is a number or a NumPy generator. In a loop, a generator is much faster.
        """
        self._check_not_refused("sample")
        draws = 1 if count is None else _checks.whole("count", count)
        values = self._draw(_generator(seed), draws)
        return values[0] if count is None else values

    def _draw(self, rng: Generator, draws: int) -> Array:
        return squeeze(self._sample(rng, (draws, *self._shape)))

    @property
    def _family(self) -> str:
        return type(self).__name__.removesuffix("Distribution")

    def __repr__(self) -> str:
        return f"<{self._family} distribution for {self._shape[0]:,} rows>"

    def _check_not_refused(self, method: str) -> None:
        if method in self._refused:
            raise ValueError(
                f"{method} needs the size of the errors on new rows, but this model was fitted "
                "without validation on rows that it had not seen, and is large enough to have "
                "memorised its training rows. Fit a new model with validation=0.2, or fit this one "
                "for another epoch with validation=(X, y) of new rows."
            )

    def _raise_undefined(self, what: str) -> NoReturn:
        raise TypeError(f"A {self._family} distribution has no {what}.")

    def _as_numbers(self, y: Any) -> Array:
        return real_array("y", y)

    def _checked_targets(self, y: Array) -> Array:
        table = as_table("y", y, self._shape[1], np.dtype(np.float64)).array
        return table.astype(np.float64, copy=False)

    def _mean(self) -> Array:
        self._raise_undefined("mean")

    def _std(self) -> Array:
        self._raise_undefined("standard deviation")

    def _quantile(self, level: float) -> Array:
        self._raise_undefined("quantiles")

    def _log_prob(self, y: Array) -> Array:
        self._raise_undefined("density")

    def _sample(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        self._raise_undefined("samples")


class CategoricalDistribution(Distribution):
    """A distribution over classes, with `logits` and `probabilities`. It has no mean."""

    def __init__(self, logits: Array, labels: Array | None = None) -> None:
        self._logits, self._labels = logits, labels
        self._shape = (len(logits), 1)

    @functools.cached_property
    def _log(self) -> Array:
        return log_softmax(self._logits)

    @property
    def parameters(self) -> dict[str, Array]:
        return {"logits": self._logits, "probabilities": np.exp(self._log)}

    def _as_numbers(self, y: Any) -> Array:
        return as_codes("y", y, self._labels)

    def _checked_targets(self, y: Array) -> Array:
        classes = self._logits.shape[1]
        if y.shape[1:] == (classes,) and classes > 1:
            return as_table("y", y, classes, np.dtype(np.float64)).array
        return as_labels("y", y, classes)

    def _log_prob(self, y: Array) -> Array:
        return y * self._log if y.ndim == 2 else np.take_along_axis(self._log, y[:, None], 1)

    def _draw(self, rng: Generator, draws: int) -> Array:
        codes = choose(self._logits, rng.random((draws, self._shape[0])))
        return codes if self._labels is None else self._labels[codes]


class BernoulliDistribution(Distribution):
    """Independent outcomes of 0 or 1, with the parameters `logits` and `probabilities`."""

    def __init__(self, logits: Array) -> None:
        self._logits = logits
        self._log_yes, self._log_no = -softplus(-logits), -softplus(logits)
        self._shape = logits.shape

    @property
    def parameters(self) -> dict[str, Array]:
        return {"logits": squeeze(self._logits), "probabilities": self.mean()}

    def _mean(self) -> Array:
        return np.exp(self._log_yes)

    def _std(self) -> Array:
        return np.exp((self._log_yes + self._log_no) / 2)

    def _quantile(self, level: float) -> Array:
        return (np.exp(self._log_no) < level).astype(np.int64)

    def _log_prob(self, y: Array) -> Array:
        check_support("y", y, PROBABILITIES)
        return y * self._log_yes + (1 - y) * self._log_no

    def _sample(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        return (rng.random(shape) < self._mean()).astype(np.int64)


class _LocationScale(Distribution):
    """The distribution of location + scale * noise, where a subclass defines a symmetric noise."""

    _noise_std: float

    def __init__(self, location: Array, scale: Array) -> None:
        self._location = location
        self._scale = scale
        self._shape = location.shape

    @property
    def parameters(self) -> dict[str, Array]:
        return {"location": squeeze(self._location), "scale": squeeze(self._scale)}

    def _noise_cost(self, noise: Array) -> Array:
        """Returns the noise's negative log-density, summed over the last axis."""
        raise NotImplementedError

    def _noise_quantile(self, level: Any) -> Array:
        raise NotImplementedError

    def _noise(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        raise NotImplementedError

    def _mean(self) -> Array:
        return self._location

    def _std(self) -> Array:
        return self._scale * self._noise_std

    def _quantile(self, level: float) -> Array:
        return self._location + self._scale * float(self._noise_quantile(level))

    def _log_prob(self, y: Array) -> Array:
        noise = y - self._location
        noise /= self._scale
        return -(self._noise_cost(noise) + _row_sums(np.log(self._scale)))[..., None]

    def _sample(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        values = self._noise(rng, shape)
        values *= self._scale
        values += self._location
        return values


class GaussianDistribution(_LocationScale):
    """A normal distribution with a `location` and a `scale`, learned or fitted to the residuals."""

    _noise_std = 1.0

    def _noise_cost(self, noise: Array) -> Array:
        squares = np.einsum("...i,...i->...", noise, noise)
        return squares / 2 + noise.shape[-1] * math.log(_ROOT_TWO_PI)

    def _noise_quantile(self, level: Any) -> Array:
        return normal_quantile(level)

    def _noise(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        return rng.standard_normal(shape)


class LaplaceDistribution(_LocationScale):
    """A Laplace distribution with a `location` and a `scale` that is fitted to the residuals."""

    _noise_std = math.sqrt(2)

    def _noise_cost(self, noise: Array) -> Array:
        return _row_sums(abs(noise) + math.log(2))

    def _noise_quantile(self, level: Any) -> Array:
        return np.sign(0.5 - level) * np.log(2 * min(level, 1 - level))

    def _noise(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        return rng.laplace(size=shape)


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

    def _noise_cost(self, noise: Array) -> Array:
        slope = np.clip(noise, -self._delta, self._delta)
        return _row_sums(slope * (noise - slope / 2) + math.log(self._total))

    def _noise_quantile(self, level: Any) -> Array:
        area = np.minimum(level, 1 - level) * self._total
        in_tail = (np.log(area * self._delta) - self._delta**2 / 2) / self._delta
        in_middle = normal_quantile((area - self._tail) / _ROOT_TWO_PI + normal_cdf(-self._delta))
        return np.sign(0.5 - level) * np.where(area < self._tail, in_tail, in_middle)

    def _noise(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        return self._noise_quantile(rng.uniform(np.finfo(float).tiny, 1, shape))


class PoissonDistribution(Distribution):
    """A Poisson distribution, with the parameter `rate`."""

    def __init__(self, log_rate: Array) -> None:
        self._log_rate = log_rate
        self._shape = log_rate.shape

    @property
    def parameters(self) -> dict[str, Array]:
        return {"rate": self.mean()}

    def _mean(self) -> Array:
        return np.exp(self._log_rate)

    def _std(self) -> Array:
        return np.exp(self._log_rate / 2)

    def _quantile(self, level: float) -> Array:
        """Sums the probabilities up to `level`, starting 9 standard deviations under the mean.

        Above a rate of 100,000 it takes the Cornish-Fisher expansion, which is within a count.
        """
        rate = np.exp(self._log_rate.astype(np.float64))
        score = float(normal_quantile(level))
        expansion = np.ceil(rate + score * np.sqrt(rate) + (score**2 - 1) / 6 - 0.5)
        large = rate > 1e5
        rate = np.where(large, 1, np.maximum(rate, np.finfo(float).tiny))
        count = np.floor(np.maximum(rate - 9 * np.sqrt(rate), 0))
        term = np.exp(count * np.log(rate) - rate - log_gamma(count + 1))
        total = term.copy()
        while (is_below := (total < level) & (total + term > total)).any():
            count += is_below
            term = np.where(is_below, term * rate / np.maximum(count, 1), 0)
            total += term
        return np.where(large, expansion, count)

    def _log_prob(self, y: Array) -> Array:
        check_support("y", y, COUNTS)
        log_rate = self._log_rate.astype(np.float64)
        return y * log_rate - np.exp(log_rate) - log_gamma(y + 1)

    def _sample(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        return rng.poisson(self._mean(), shape)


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

    def __init__(self, logits: Array, locations: Array, scales: Array) -> None:
        self._log_weights = log_softmax(logits)
        self._parts = GaussianDistribution(locations, scales)  # (rows, components, outputs)
        self._shape = (len(logits), locations.shape[2])

    @property
    def parameters(self) -> dict[str, Array]:
        return {"weights": np.exp(self._log_weights), **self._parts.parameters}

    def _weighted_mean(self, values: Array) -> Array:
        return (np.exp(self._log_weights)[..., None] * values).sum(axis=1)

    def _mean(self) -> Array:
        return self._weighted_mean(self._parts._mean())

    def _std(self) -> Array:
        offsets = self._parts._mean() - self._mean()[:, None]
        return np.sqrt(self._weighted_mean(offsets**2 + self._parts._std() ** 2))

    def _quantile(self, level: float) -> Array:
        def cdf(y: Array) -> Array:
            return self._weighted_mean(
                normal_cdf((y[:, None] - self._parts._mean()) / self._parts._std())
            )

        each = self._parts._quantile(level).astype(np.float64)
        return bisect(cdf, level, each.min(axis=1), each.max(axis=1))

    def _log_prob(self, y: Array) -> Array:
        joint = self._log_weights + self._parts._log_prob(y[:, None])[..., 0]
        return np.logaddexp.reduce(np.asfortranarray(joint), axis=1, keepdims=True)

    def _sample(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        components = choose(np.ascontiguousarray(self._log_weights), rng.random(shape[:2]))
        chosen = np.arange(shape[1]), components
        location, scale = self._parts._location[chosen], self._parts._scale[chosen]
        return GaussianDistribution(location, scale)._sample(rng, shape)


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
