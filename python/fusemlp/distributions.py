"""The distributions p(y | x), one for each row, that `MLP.predict_distribution` returns.

Results have shape (rows, outputs), or (rows,) with one output.
"""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from . import _checks
from ._data import (
    COUNTS,
    PROBABILITIES,
    Array,
    Support,
    as_codes,
    as_labels,
    as_table,
    check_support,
    real_array,
    squeeze,
)
from ._engine import loader
from ._engine.special import (
    ONE_THREAD,
    bisect,
    choose,
    log_gamma,
    log_softmax,
    normal_cdf,
    normal_quantile,
)

if TYPE_CHECKING:
    from numpy.random import Generator

_ROOT_TWO_PI = math.sqrt(2 * math.pi)
# Fewer Poisson counts than this are drawn sooner by NumPy alone.
_LEAST_ENGINE_COUNTS = 1024


@functools.cache
def _process_generator(process_id: int) -> Generator:
    """Returns an unseeded generator, cached since making one is slow. A fork gets a new one."""
    return np.random.default_rng()


def _generator(seed: Any) -> Generator:
    if seed is None:
        return _process_generator(os.getpid())
    return seed if type(seed) is np.random.Generator else np.random.default_rng(seed)


def _engine_seed(rng: Generator) -> int:
    """Draws a seed of 53 bits, more quickly than `rng.integers` would."""
    return int(rng.random() * 2**53)


class _Density(NamedTuple):
    """The density exp(-cost - log_normalizer), for one of the engine's costs."""

    cost: str
    setting: float = 0.0
    log_normalizer: float = 0.0
    least: float = -sys.float_info.max  # These bound the targets.
    most: float = sys.float_info.max


class Distribution:
    """The base of all predicted distributions. A method that does not apply raises TypeError."""

    _shape: tuple[int, ...]  # (rows, outputs)
    # These methods raise, because a model that was not validated would understate its errors.
    _refused: tuple[str, ...] = ()
    # For each output, the factor by which quantiles are moved away from the central one.
    _stretch: Array | None = None
    # The levels of a lower, a central and an upper quantile, which validation rows check.
    _checked_levels = (0.05, 0.5, 0.95)
    # The threads that the engine may use, as `Runtime.native_threads` gives them.
    _threads = ONE_THREAD
    _density: _Density
    _support = Support()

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
        return self._log_prob(y)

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

    def _log_density(
        self, y: Array, locations: Array, scales: Array | None = None, logits: Array | None = None
    ) -> Array:
        """Returns each row's log-density in float64. The engine checks y as it reads it."""
        table = y if y.dtype.kind == "f" else y.astype(np.float64)
        rest = locations, scales, logits, self._threads
        found = loader.native.log_density(
            self._density, table[:, None] if y.ndim == 1 else table, *rest
        )
        if found is None:
            table = as_table("y", y, self._shape[1], np.dtype(np.float64)).array.astype(np.float64)
            check_support("y", table, self._support)
            found = loader.native.log_density(self._density, table, *rest)
            assert found is not None
        return found[:, 0]

    def _sample_from(
        self, rng: Generator, shape: tuple[int, ...], locations: Array, scales: Array
    ) -> Array:
        """Draws location + scale * noise in the engine, from a seed that `rng` gives."""
        seed, rows = _engine_seed(rng), shape[0] * shape[1]
        noise = self._density.cost
        return loader.native.sample(noise, seed, rows, locations, scales, self._threads).reshape(
            shape
        )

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
        return log_softmax(self._logits, self._threads)

    @property
    def parameters(self) -> dict[str, Array]:
        return {"logits": self._logits, "probabilities": np.exp(self._log)}

    def _as_numbers(self, y: Any) -> Array:
        return as_codes("y", y, self._labels)

    def _log_prob(self, y: Array) -> Array:
        rows, classes = self._logits.shape
        if y.shape[1:] == (classes,) and classes > 1:
            shares = as_table("y", y, classes, np.dtype(np.float64)).array
            return np.einsum("ij,ij->i", shares, self._log)
        return self._log[np.arange(rows), as_labels("y", y, classes)]

    def _draw(self, rng: Generator, draws: int) -> Array:
        codes = choose(self._logits, rng.random((draws, self._shape[0])))
        return codes if self._labels is None else self._labels[codes]


class BernoulliDistribution(Distribution):
    """Independent outcomes of 0 or 1, with the parameters `logits` and `probabilities`."""

    _density = _Density("bernoulli", least=PROBABILITIES.least, most=PROBABILITIES.most)
    _support = PROBABILITIES

    def __init__(self, logits: Array) -> None:
        self._logits = logits
        self._shape = logits.shape

    @property
    def parameters(self) -> dict[str, Array]:
        return {"logits": squeeze(self._logits), "probabilities": self.mean()}

    def _mean(self) -> Array:
        return loader.native.bernoulli_moment(self._logits, False, self._threads)

    def _std(self) -> Array:
        return loader.native.bernoulli_moment(self._logits, True, self._threads)

    def _quantile(self, level: float) -> Array:
        return (self._logits > math.log1p(-level) - math.log(level)).astype(np.int64)

    def _log_prob(self, y: Array) -> Array:
        return self._log_density(y, self._logits)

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

    def _noise_quantile(self, level: Any) -> Array:
        raise NotImplementedError

    def _mean(self) -> Array:
        return self._location

    def _std(self) -> Array:
        return self._scale * self._noise_std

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
    _density = _Density("gaussian", log_normalizer=math.log(_ROOT_TWO_PI))

    def _noise_quantile(self, level: Any) -> Array:
        return normal_quantile(level)


class LaplaceDistribution(_LocationScale):
    """A Laplace distribution with a `location` and a `scale` that is fitted to the residuals."""

    _noise_std = math.sqrt(2)
    _density = _Density("laplace", log_normalizer=math.log(2))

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
        self._density = _Density("huber", delta, math.log(self._total))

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


class PoissonDistribution(Distribution):
    """A Poisson distribution, with the parameter `rate`."""

    _density = _Density("poisson", least=COUNTS.least)
    _support = COUNTS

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
        return self._log_density(y, self._log_rate)

    def _sample(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        """The engine draws at small rates, and leaves -1 at the others for NumPy to fill."""
        if math.prod(shape) < _LEAST_ENGINE_COUNTS:
            return rng.poisson(self._mean(), shape)
        seed, rows = _engine_seed(rng), shape[0] * shape[1]
        counts = loader.native.sample_counts(seed, rows, self._log_rate, self._threads).reshape(
            shape
        )
        if (is_left := counts < 0).any():
            counts[is_left] = rng.poisson(np.broadcast_to(self._mean(), shape)[is_left])
        return counts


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
        def cdf(y: Array) -> Array:
            return self._weighted_mean(normal_cdf((y[:, None] - self._locations) / self._scales))

        each = (self._locations + self._scales * float(normal_quantile(level))).astype(np.float64)
        return bisect(cdf, level, each.min(axis=1), each.max(axis=1))

    def _log_prob(self, y: Array) -> Array:
        rows, components, outputs = self._locations.shape
        flat = rows, components * outputs
        return self._log_density(
            y, self._locations.reshape(flat), self._scales.reshape(flat), self._logits
        )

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
