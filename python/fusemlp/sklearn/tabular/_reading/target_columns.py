"""The target as a few columns, from which categories and text learn what they say of it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._types import Array

_MOST_COLUMNS = 8


class TargetColumns(NamedTuple):
    """A training row learns of these from other rows, or it would give its target away."""

    values: Array  # (rows, columns), each with mean 0 and variance 1
    weights: Array  # with a mean of 1
    turns: Array  # each row's place in a random order; the rows of a group share theirs

    @classmethod
    def of(
        cls, y: Array, classes: int | None, weights: Array | None, groups: Array | None = None
    ) -> TargetColumns:
        """From real numbers of a moderate size, or from labels. Many are mixed at random."""
        rng = np.random.RandomState(0)
        if classes is None:
            values = y.reshape(len(y), -1).astype(np.float64)
            if values.shape[1] > _MOST_COLUMNS:
                values = values @ rng.normal(size=(values.shape[1], _MOST_COLUMNS))
        elif classes <= _MOST_COLUMNS:
            values = np.eye(classes)[:, int(classes == 2) :][y]
        else:
            values = rng.normal(size=(classes, _MOST_COLUMNS))[y]
        weights = np.ones(len(y)) if weights is None else weights / (weights.mean() or 1)
        turns = (
            rng.permutation(len(y)) if groups is None else rng.permutation(groups.max() + 1)[groups]
        )
        return cls(cls.standardised(values, weights), weights, turns)

    @staticmethod
    def standardised(values: Array, weights: Array | None) -> Array:
        values = values - np.average(values, 0, weights)
        spread = np.sqrt(np.average(values**2, 0, weights))
        return (values / np.where(spread > 0, spread, 1)).astype(np.float32)

    def at(self, rows: Array) -> TargetColumns:
        return TargetColumns(*(part[rows] for part in self))


def shrunk_means(indices: Array, size: int, signals: TargetColumns) -> tuple[Array, Array]:
    """Each category's mean signal, and for each row the same from the turns before its own.

    The order is random (Prokhorenkova and others, 2018). From all other rows, the mean would fall
    as a row's own target rises, which a network that knows the category could read. A mean is drawn
    to zero by the ratio of the variance within categories to that between them. The place `size`
    stands for no category.
    """
    values, weights, turns = signals
    order = np.argsort(indices * (turns.max() + 1) + turns, kind="stable")
    indices, turns = indices[order], turns[order]
    weights = np.where(indices < size, weights[order], 0)
    is_new = np.append(True, indices[1:] != indices[:-1])
    is_next = is_new | np.append(True, turns[1:] != turns[:-1])
    firsts, nexts = (np.maximum.accumulate(x * np.arange(len(x))) for x in (is_new, is_next))

    def sums(terms: Array) -> tuple[Array, Array, float]:
        """For each category; for each row; and of the products of two rows in different turns."""
        running = np.append(0, terms.cumsum())
        earlier = running[nexts] - running[firsts]
        return np.bincount(indices, terms, size + 1), earlier, float((terms * earlier).sum())

    total, earlier, pairs = sums(weights)
    table, own = (
        np.zeros((rows, values.shape[1]), np.float32) for rows in (size + 1, len(indices))
    )
    for column, signal in enumerate(values.T):
        # Two rows of one category covary by the variance between categories.
        signal_total, signal_earlier, products = sums(weights * signal[order])
        prior = np.clip(1 / max(products / max(pairs, 1e-12), 1e-3) - 1, 0.05, None)
        table[:, column] = signal_total / (total + prior)
        own[order, column] = signal_earlier / (earlier + prior)
    return table, own
