"""The target as a few standardised columns, and the target encoding of categories from them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._types import Array

_MOST_COLUMNS = 8


def standardised(values: Array, weights: Array | None = None) -> Array:
    """Returns the columns in float32, each with mean 0 and, unless it is constant, variance 1."""
    values = values - np.average(values, 0, weights)
    spread = np.sqrt(np.average(values**2, 0, weights))
    return (values / np.where(spread > 0, spread, 1)).astype(np.float32)


class TargetColumns(NamedTuple):
    """The target in the form that target encoding and the regression on text learn from."""

    values: Array  # (rows, columns), each with mean 0 and variance 1
    weights: Array  # the rows' weights, with a mean of 1
    order: Array  # each row's position in time or in a random order, which a group's rows share
    groups: Array  # each row's group, which is its own if the rows have none

    @classmethod
    def of(
        cls,
        y: Array,
        classes: int | None,
        weights: Array | None,
        groups: Array | None = None,
        order: Array | None = None,
    ) -> TargetColumns:
        """Takes numbers of a moderate size, or class codes. A wide target is randomly projected."""
        rng = np.random.RandomState(0)
        if classes is None:
            values = y.reshape(len(y), -1).astype(np.float64)
            if values.shape[1] > _MOST_COLUMNS:
                values = values @ rng.normal(size=(values.shape[1], _MOST_COLUMNS))
        elif classes <= _MOST_COLUMNS:
            values = (np.eye(2)[:, 1:] if classes == 2 else np.eye(classes))[y]
        else:
            values = rng.normal(size=(classes, _MOST_COLUMNS))[y]
        weights = np.ones(len(y)) if weights is None else weights / (weights.mean() or 1)
        groups = np.arange(len(y)) if groups is None else groups
        order = rng.permutation(groups.max() + 1)[groups] if order is None else order
        return cls(standardised(values, weights), weights, order, groups)

    def at(self, rows: Array) -> TargetColumns:
        return TargetColumns(*(part[rows] for part in self))


def target_encode(indices: Array, size: int, targets: TargetColumns) -> tuple[Array, Array]:
    """Returns each category's mean target, and each row's mean from earlier rows of its category.

    These are ordered target statistics (Prokhorenkova and others, 2018). A mean of all other rows
    would fall as a row's own target rises, and so leak it to a network that knows the category.
    Means are shrunk towards zero by the ratio of the variance within categories to that between
    them. The index `size` stands for no category.
    """
    values, weights, order, _ = targets
    by_category = np.argsort(indices * (order.max() + 1) + order, kind="stable")
    indices, order = indices[by_category], order[by_category]
    weights = np.where(indices < size, weights[by_category], 0)
    is_new_category = np.append(True, indices[1:] != indices[:-1])
    is_new_group = is_new_category | np.append(True, order[1:] != order[:-1])
    category_starts = np.maximum.accumulate(np.where(is_new_category, np.arange(len(order)), 0))
    group_starts = np.maximum.accumulate(np.where(is_new_group, np.arange(len(order)), 0))

    def sums(terms: Array) -> tuple[Array, Array, float]:
        """Returns the sums by category, over each row's earlier rows, and of pairs' products."""
        running = np.append(0, terms.cumsum())
        earlier = running[group_starts] - running[category_starts]
        return np.bincount(indices, terms, size + 1), earlier, float((terms * earlier).sum())

    total, earlier, pairs = sums(weights)
    table = np.zeros((size + 1, values.shape[1]), np.float32)
    per_row = np.zeros(values.shape, np.float32)
    for column, target in enumerate(values.T):
        # Two rows of one category covary by the variance between categories.
        target_total, target_earlier, products = sums(weights * target[by_category])
        prior = np.clip(1 / max(products / max(pairs, 1e-12), 1e-3) - 1, 0.05, None)
        table[:, column] = target_total / (total + prior)
        per_row[by_category, column] = target_earlier / (earlier + prior)
    return table, per_row
