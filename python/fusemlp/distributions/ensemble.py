"""The mixture of the distributions that the members of an ensemble predict."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .._data import Array
from .._engine.special import bisect, log_softmax, normal_cdf
from .base import Distribution
from .continuous import (
    GaussianDistribution,
    HuberDistribution,
    LaplaceDistribution,
    MixtureDistribution,
    QuantileDistribution,
)
from .discrete import BernoulliDistribution, CategoricalDistribution, PoissonDistribution

if TYPE_CHECKING:
    from numpy.random import Generator

# Up to this rate, Poisson probabilities are summed. Beyond it, an expansion is good to 3e-7.
_MOST_SUMMED_RATE = 200


@functools.singledispatch
def _cdf(law: Distribution, y: Array) -> Array:
    """Returns the probability that each of the (rows, outputs) targets is at most y."""
    law._raise_undefined("distribution function")


@_cdf.register
def _(law: GaussianDistribution, y: Array) -> Array:
    return normal_cdf((y - law._location) / law._scale)


@_cdf.register
def _(law: LaplaceDistribution, y: Array) -> Array:
    noise = (y - law._location) / law._scale
    tail = np.exp(-abs(noise)) / 2
    return np.where(noise < 0, tail, 1 - tail)


@_cdf.register
def _(law: HuberDistribution, y: Array) -> Array:
    noise, delta = (y - law._location) / law._scale, law._delta
    inside, beyond = np.minimum(abs(noise), delta), np.maximum(abs(noise) - delta, 0)
    middle = math.sqrt(2 * math.pi) * (normal_cdf(-inside) - normal_cdf(-delta))
    tail = (middle + law._tail * np.exp(-delta * beyond)) / law._total
    return np.where(noise < 0, tail, 1 - tail)


@_cdf.register
def _(law: MixtureDistribution, y: Array) -> Array:
    return law._weighted_mean(normal_cdf((y[:, None] - law._locations) / law._scales))


@_cdf.register
def _(law: BernoulliDistribution, y: Array) -> Array:
    return np.where(y < 1, 1 - law._mean(), 1)


@_cdf.register
def _(law: PoissonDistribution, y: Array) -> Array:
    rate = np.maximum(law._mean(), np.finfo(float).tiny)
    is_large = rate > _MOST_SUMMED_RATE
    small = np.where(is_large, 0, rate)
    last = np.minimum(y, small + 10 * np.sqrt(small) + 20)
    total = term = np.exp(-small)
    for count in range(1, int(np.nan_to_num(last).max()) + 1):
        term = term * small / count
        total = total + term * (count <= last)
    return np.where(is_large, _upper_gamma(y + 1, rate), total) if is_large.any() else total


@np.errstate(all="ignore")
def _upper_gamma(a: Array, x: Array) -> Array:
    """Returns the regularised Q(a, x) for a large x, by one term of Temme's expansion."""
    excess = x / a - 1
    eta = np.sign(excess) * np.sqrt(2 * np.maximum(excess - np.log1p(excess), 0))
    term = np.where(abs(excess) < 1e-3, eta / 12 - 1 / 3, 1 / excess - 1 / eta)
    return normal_cdf(-eta * np.sqrt(a)) + np.exp(-a * eta**2 / 2) / np.sqrt(2 * np.pi * a) * term


def _stretched_cdf(law: Distribution) -> Callable[[Array], Array]:
    """Returns the function of y whose inverse is `law.quantile`, which may have been widened."""
    if (stretch := law._stretch) is None:
        return functools.partial(_cdf, law)
    centre = law._quantile(law._checked_levels[1])
    return lambda y: _cdf(law, centre + (y - centre) / stretch)


def _weighted_sum(weights: Array, terms: Iterable[Array]) -> Array:
    return functools.reduce(np.add, (w * x for w, x in zip(weights, terms, strict=True)))


def _log_of_weighted_sum(weights: Array, logarithms: Array) -> Array:
    """Returns log(sum of weight * exp(logarithm)) along the first axis."""
    with np.errstate(invalid="ignore"):
        return np.logaddexp.reduce((logarithms.T + np.log(weights)).T)


def _quantiles_of(members: Sequence[Distribution], level: float) -> Array:
    """Returns each member's quantiles, as (members, rows, outputs)."""
    return np.stack([x.quantile(level).reshape(x._shape) for x in members])


class EnsembleDistribution(Distribution):
    """A mixture of distributions of one family. Each row's targets all come from one member.

    Its parameters are the `member_weights`, and the members' own with their axis after the rows.
    """

    def __init__(self, members: Sequence[Distribution], weights: Array) -> None:
        self._all, self._all_weights = members, weights
        # A member of weight zero counts for nothing, even if its parameters are NaN.
        self._members = [x for x, weight in zip(members, weights, strict=True) if weight]
        self._weights, self._shape = weights[weights > 0], members[0]._shape
        self._refused = tuple({method for x in self._members for method in x._refused})

    @property
    def parameters(self) -> dict[str, Array]:
        each = [x.parameters for x in self._all]
        stacked = {name: np.stack([x[name] for x in each], axis=1) for name in each[0]}
        return {"member_weights": self._all_weights} | stacked

    def __repr__(self) -> str:
        family, rows = self._members[0]._family, self._shape[0]
        return f"<Mixture of {len(self._all)} {family} distributions for {rows:,} rows>"

    def _raise_undefined(self, what: str) -> NoReturn:
        self._members[0]._raise_undefined(what)

    def _mean(self) -> Array:
        return _weighted_sum(self._weights, (x._mean() for x in self._members))

    def _std(self) -> Array:
        mean, roots = self._mean(), np.sqrt(self._weights)
        parts = (np.hypot(x._std(), x._mean() - mean) for x in self._members)
        return functools.reduce(np.hypot, (w * x for w, x in zip(roots, parts, strict=True)))

    def _quantile(self, level: float) -> Array:
        """Searches between the least and the greatest of the members' own quantiles."""
        each = _quantiles_of(self._members, level)
        functions = [_stretched_cdf(x) for x in self._members]

        def cdf(y: Array) -> Array:
            return _weighted_sum(self._weights, (function(y) for function in functions))

        low, high = each.min(axis=0), each.max(axis=0)
        if not isinstance(self._members[0], BernoulliDistribution | PoissonDistribution):
            return bisect(cdf, level, low, high)
        # Each step halves the range of whole numbers, which float64 holds up to 2 ** 53.
        for _ in range(int(np.clip(np.nan_to_num(high - low).max(), 0, 2**62)).bit_length()):
            middle = (low + high) // 2
            is_under = (cdf(middle) < level) & (low < high)
            low, high = np.where(is_under, middle + 1, low), np.where(is_under, high, middle)
        return high

    def _log_prob(self, y: Array) -> Array:
        each = np.stack([x._log_prob(y) for x in self._members])
        return _log_of_weighted_sum(self._weights, each)

    def _sample(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        chosen = rng.choice(len(self._members), shape[:2], p=self._weights)
        values = self._members[0]._sample(rng, shape)
        for number, member in enumerate(self._members[1:], 1):
            np.copyto(values, member._sample(rng, shape), where=(chosen == number)[..., None])
        return values


class _MeanQuantileDistribution(QuantileDistribution):
    """The weighted means of the members' quantiles, which are too few to define a mixture."""

    def __init__(self, members: Sequence[QuantileDistribution], weights: Array) -> None:
        self._members = [x for x, weight in zip(members, weights, strict=True) if weight]
        self._weights = weights[weights > 0]
        values = _weighted_sum(self._weights, (x.values for x in self._members))
        super().__init__(members[0].levels, values)

    @property
    def _family(self) -> str:
        return self._members[0]._family

    def _quantile(self, level: float) -> Array:
        return _weighted_sum(self._weights, _quantiles_of(self._members, level))


def mixture_of(members: Sequence[Any], weights: Array) -> Distribution:
    """Returns the distribution of an ensemble, given its members' and weights whose sum is 1."""
    if isinstance(members[0], QuantileDistribution):
        return _MeanQuantileDistribution(members, weights)
    return EnsembleDistribution(members, weights)


def mixture_of_classes(logits: Array, weights: Array, labels: Array | None) -> Distribution:
    """Returns the mixture for (members, rows, classes) logits, which is itself categorical."""
    logits = logits[weights > 0]
    each = log_softmax(logits.reshape(-1, logits.shape[2])).reshape(logits.shape)
    mean = _log_of_weighted_sum(weights[weights > 0], each)
    return CategoricalDistribution(np.ascontiguousarray(mean), labels)
