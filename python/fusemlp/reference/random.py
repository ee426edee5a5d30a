"""The engine's counter-based random numbers."""

from __future__ import annotations

import numpy as np

from .._data import Array


def draw(seed: int, counter: int) -> int:
    """Returns item `counter` of the SplitMix64 sequence that starts at `seed`."""
    bits = (seed + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def permutation(size: int, seed: int, counter: int) -> Array:
    key = draw(seed, counter)
    order = list(range(size))
    for i in range(size):
        other = draw(key, i) * (i + 1) >> 64
        order[i], order[other] = order[other], order[i]
    return np.array(order)


def dropout_keeps(key: int, shape: tuple[int, ...], rate: float) -> Array:
    """Returns the mask of the entries that dropout keeps, given the key of one step and stage."""
    row_keys = np.array([[draw(key, row)] for row in range(shape[0])], np.uint64)
    low, high = row_keys.astype(np.uint32), (row_keys >> 32).astype(np.uint32)
    bits = np.arange(shape[1], dtype=np.uint32) + low
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B) + high
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits >= int(rate * 2**32)
