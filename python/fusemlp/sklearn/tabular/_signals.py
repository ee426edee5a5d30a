"""The target as a few columns, from which categories and text learn what they say of it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._data import Array

_MOST_COLUMNS = 8


class Signals(NamedTuple):
    """A training row learns of these from other rows, or it would give its target away."""

    values: Array  # (rows, columns), each with mean 0 and variance 1
    weights: Array  # with a mean of 1
    turns: Array  # each row's place in a random order

    @classmethod
    def of(cls, y: Array, classes: int | None, weights: Array | None) -> Signals:
        """From real numbers of a moderate size, or from labels. Many classes get random codes."""
        rng = np.random.RandomState(0)
        if classes is None:
            values = y[:, None].astype(np.float64)
        elif classes <= _MOST_COLUMNS:
            values = np.eye(classes)[:, int(classes == 2) :][y]
        else:
            values = rng.normal(size=(classes, _MOST_COLUMNS))[y]
        weights = np.ones(len(y)) if weights is None else weights / (weights.mean() or 1)
        values = values - weights @ values / len(y)
        spread = np.sqrt(weights @ values**2 / len(y))
        values = (values / np.where(spread > 0, spread, 1)).astype(np.float32)
        return cls(values, weights, rng.permutation(len(y)))
