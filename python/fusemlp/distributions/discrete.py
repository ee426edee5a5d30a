"""Distributions of classes, of yes-or-no outcomes and of counts."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from .._data import (
    COUNTS,
    PROBABILITIES,
    Array,
    as_codes,
    as_labels,
    as_table,
    squeeze,
)
from .._engine import loader
from .._engine.special import (
    choose,
    log_gamma,
    log_softmax,
    normal_quantile,
)
from .base import Density, Distribution, engine_seed

if TYPE_CHECKING:
    from numpy.random import Generator

# Fewer Poisson counts than this are drawn sooner by NumPy alone.
_LEAST_ENGINE_COUNTS = 1024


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

    _density = Density("bernoulli", least=PROBABILITIES.least, most=PROBABILITIES.most)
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


class PoissonDistribution(Distribution):
    """A Poisson distribution, with the parameter `rate`."""

    _density = Density("poisson", least=COUNTS.least)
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
        """The engine leaves -1 at a rate that is NaN or huge, for NumPy to draw or refuse."""
        if math.prod(shape) < _LEAST_ENGINE_COUNTS:
            return rng.poisson(self._mean(), shape)
        seed, rows = engine_seed(rng), shape[0] * shape[1]
        counts = loader.native.sample_counts(seed, rows, self._log_rate, self._threads).reshape(
            shape
        )
        if (is_left := counts < 0).any():
            counts[is_left] = rng.poisson(np.broadcast_to(self._mean(), shape)[is_left])
        return counts
