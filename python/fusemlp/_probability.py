"""The numerical functions that the predicted distributions share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ._core import Array, engine

if TYPE_CHECKING:
    from numpy.random import Generator


def normal_cdf(x: Any) -> Array:
    return engine.erfc(-x / math.sqrt(2)) / 2


def bisect(cdf: Callable[[Array], Array], level: Any, low: Array, high: Array) -> Array:
    """Where an increasing function reaches `level`. 64 halvings exhaust a double."""
    for _ in range(64):
        middle = (low + high) / 2
        under = cdf(middle) < level
        low, high = np.where(under, middle, low), np.where(under, high, middle)
    return high


def normal_quantile(level: Any) -> Array:
    return bisect(normal_cdf, level, np.array(-40.0), np.array(40.0))


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def choose(log_probabilities: Array, rng: Generator, count: int) -> Array:
    """(count, rows) draws of a column."""
    edges = np.exp(log_probabilities.astype(np.float64)).cumsum(axis=1)[:, :-1]
    return np.array([(rng.random((len(edges), 1)) >= edges).sum(axis=1) for _ in range(count)])
