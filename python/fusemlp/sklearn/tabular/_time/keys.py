"""Numbers a series by its keys, and gives a new combination of known keys a level and a price."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._types import Array
from .prices.elasticities import NO_USUAL

# The keys' effects are fitted in so many passes, with this ridge penalty in units of one series.
_BACKFITS, _LEVEL_PENALTY, _PRICE_PENALTY = 10, 0.1, 1e-6
# The keys give a usual price if the deviation of its logarithm's error is under this.
_MOST_PRICE_ERROR = 0.1


def key_strides(counts: list[int]) -> Array:
    """Returns the factors that combine the keys' indices into one number."""
    return np.cumprod([1.0, *counts])[:-1]


def key_starts(counts: list[int]) -> Array:
    """Returns where each key's indices begin, in a list of those of all keys."""
    return np.cumsum([0, *counts])[:-1]


def _backfit(
    indices: Array, counts: list[int], values: Array, penalty: float
) -> tuple[list[Array], Array]:
    """Returns each key's effects on the (series, columns) `values`, and the residuals."""
    effects, residuals = [np.zeros((x, values.shape[1])) for x in counts], values.copy()
    for _ in range(_BACKFITS):
        for effect, own in zip(effects, indices.T, strict=True):
            residuals += effect[own]
            sums = np.column_stack([np.bincount(own, x, len(effect)) for x in residuals.T])
            effect[:] = sums / (np.bincount(own, None, len(effect))[:, None] + penalty)
            residuals -= effect[own]
    return effects, residuals


class SeriesKeys(NamedTuple):
    """Where a row of inputs has its time and its series. These are the first fields of `Trend`."""

    time_input: int
    key_inputs: list[int]
    key_counts: list[int]

    def numbers(self, inputs: Array) -> tuple[Array, Array]:
        """Returns the number of each series, and each row's place among those."""
        numbers = inputs[:, self.key_inputs] @ key_strides(self.key_counts)
        return np.unique(numbers, return_inverse=True)

    def indices(self, numbers: Array) -> Array:
        """Returns the (series, keys) indices of the categories of those series."""
        return (numbers[:, None] // key_strides(self.key_counts) % self.key_counts).astype(int)

    def level_effects(self, numbers: Array, levels: Array) -> Array | None:
        """Fits an effect of each key's categories to the logarithms of (series, targets) `levels`.

        The last level is that of an unknown series. A new pair of a shop and a product, say, then
        gets both their effects.
        """
        if len(self.key_counts) < 2:
            return None
        logarithms = np.log(np.where((levels > 0).all(axis=0), levels, 1))
        relative = logarithms[:-1] - logarithms[-1]
        effects, _ = _backfit(self.indices(numbers), self.key_counts, relative, _LEVEL_PENALTY)
        return np.vstack(effects)

    def price_terms(self, numbers: Array, usual: Array) -> Array | None:
        """Fits a term for each key's categories to the (series, columns) usual logarithms.

        A new product has no usual price, but a new shop has each product's, if shops hardly differ.
        """
        if len(self.key_counts) < 2:
            return None
        indices = self.indices(numbers)
        return np.column_stack(
            [self._terms(indices[x < NO_USUAL], x[x < NO_USUAL]) for x in usual.T]
        )

    def _terms(self, indices: Array, usual: Array) -> Array:
        counts, mean = self.key_counts, usual.sum() / max(len(usual), 1)
        effects, residuals = _backfit(indices, counts, usual[:, None] - mean, _PRICE_PENALTY)
        if len(usual) < 2 or residuals.std() > _MOST_PRICE_ERROR:
            return np.full(sum(counts), NO_USUAL)
        for effect, own in zip(effects, indices.T, strict=True):
            is_new = np.bincount(own, None, len(effect)) == 0
            is_small = effect[own].std() < _MOST_PRICE_ERROR
            effect[is_new] = effect[own].mean() if is_small else NO_USUAL
        effects[0] += mean
        return np.concatenate(effects)[:, 0]
