"""Hashes of rows, which are the same for equal rows in any container, dtype or order."""

from __future__ import annotations

import functools

import numpy as np

from .matrix import Array, Matrix, cast, row_blocks, rows_per_block

# 2^64 over the golden ratio. Its multiples spread evenly over the range of a hash.
GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)


def mixed(numbers: Array) -> Array:
    """The finaliser of SplitMix64, in which each bit of a uint64 changes half of the result's."""
    numbers = (numbers ^ numbers >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ numbers >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ numbers >> np.uint64(31)


def _bits(values: Array) -> Array:
    """The bits of each value as a float32. Both signs of zero give 0, as a sparse row's gaps do."""
    return (cast(values, np.dtype(np.float32)) + np.float32(0)).view(np.uint32)


def _factors(columns: Array) -> Array:
    return mixed((columns.astype(np.uint64) + np.uint64(1)) * GOLDEN_STEP) | np.uint64(1)


@functools.lru_cache(maxsize=4)
def _first_factors(count: int) -> Array:
    return _factors(np.arange(count))


def row_hashes(matrix: Matrix, seed: int, rows: Array | None = None) -> Array:
    """A uint64 for each of the rows, or for all: a mix of the sum of each value times a factor."""
    count = matrix.rows if rows is None else len(rows)
    sums = np.empty(count, np.uint64)
    size = matrix.block_rows if matrix.is_sparse else rows_per_block(matrix.columns)
    for place in row_blocks(count, size):
        block = matrix.given(place if rows is None else rows[place])
        if isinstance(block, np.ndarray):
            sums[place] = np.einsum("rc,c->r", _bits(block), _first_factors(matrix.columns))
        else:
            terms = _bits(block.data) * _factors(block.indices)
            running = np.concatenate([np.zeros(1, np.uint64), terms.cumsum()])
            sums[place] = np.diff(running[block.indptr])
    return mixed(sums + np.uint64((seed + 1) * int(GOLDEN_STEP) % 2**64))
