"""Estimates how noisy each series of a panel is, so that each gets intervals of its own width.

The relative errors of a product that sells once a week are a hundred times those of a best seller,
which is more than the small networks that size the intervals can learn for each series.
"""

from __future__ import annotations

import numpy as np

from ..._types import Array

# What series of the same size suggest counts as much as this many of a series' own errors.
_PRIOR_ROWS = 3
# A series' mean error is taken to be at least this share of the mean of all errors.
_LEAST_SHARE = 1e-3
# This ridge penalty holds back the effect of size where there are few series, or all are alike.
_SIZE_PENALTY = 1.0


def error_spreads(series: Array, errors: Array, sizes: Array) -> tuple[Array, Array]:
    """Returns the relative size of the errors for each series, and for each row without its own.

    `errors` has the absolute errors of held-out rows, `series` their series, and `sizes` a positive
    size for every series, with or without such rows.
    """
    counts, sums = (np.bincount(series, x, len(sizes)) for x in (None, errors))
    if np.count_nonzero(counts) < 2 or not errors.any():
        return np.ones(len(sizes)), np.ones(len(series))

    def logarithms(sums: Array, counts: Array) -> Array:
        return np.log(np.maximum(sums / np.maximum(counts, 1) / errors.mean(), _LEAST_SHARE))

    trust, own = counts / (counts + _PRIOR_ROWS), logarithms(sums, counts)
    scale = np.log(sizes) - np.average(np.log(sizes), weights=trust)
    slope = (trust * scale) @ own / ((trust * scale) @ scale + _SIZE_PENALTY)
    prior = np.average(own, weights=trust) + slope * scale
    others = counts[series] - 1
    without = logarithms(sums[series] - errors, others) - prior[series]
    of_rows = prior[series] + others / (others + _PRIOR_ROWS) * without
    return np.exp(prior + trust * (own - prior)), np.exp(of_rows)
