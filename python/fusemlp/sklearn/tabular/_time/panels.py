"""Finds the columns that tell the series of a panel apart, such as a shop and a product."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from ..._types import Array

# A series has rows at this many times on average, and at this share of all times.
_LEAST_TIMES, _LEAST_FILL = 4, 0.1
# The keys and the time must identify this share of the rows.
_UNIQUE_SHARE = 0.98
_MOST_KEYS = 4
# Without such keys, a column is one if its groups' own slopes explain this share of the variance,
# and so many times what chance would. A group needs so many rows on average.
_LEAST_GAIN, _MARGIN, _LEAST_ROWS = 0.03, 4, 20


def combined(codes: Iterable[Array], rows: int) -> Array:
    """Numbers the combinations of several columns of codes, from 0."""
    numbers = np.zeros(rows, np.int64)
    for column in codes:
        numbers = pd.factorize(numbers * (column.max() + 1) + column)[0]
    return numbers


def identifying_keys(columns: Mapping[int, Array], times: Array) -> list[int]:
    """Returns columns whose combinations each have one row at a time, or none if there are none.

    `columns` and `times` hold codes. Among equally good columns, the first is taken.
    """
    rows = len(times)

    def counts(keys: Iterable[int]) -> tuple[int, int]:
        """Returns the number of series, and that of the pairs of a series and a time."""
        series = combined((columns[x] for x in keys), rows)
        return int(series.max()) + 1, int(combined([series, times], rows).max()) + 1

    keys: list[int] = []
    series, pairs = counts(keys)
    moments = pairs
    while pairs < _UNIQUE_SHARE * rows:
        # A true key multiplies the pairs by as much as it does the series.
        tried = {x: counts([*keys, x]) for x in columns if x not in keys}
        merits = {
            x: np.log(p / pairs) ** 1.1 / np.log(s / series)
            for x, (s, p) in tried.items()
            if p > pairs and s > series and p >= s * max(_LEAST_TIMES, _LEAST_FILL * moments)
        }
        if not merits or len(keys) == 2 * _MOST_KEYS:
            return []
        keys.append(max(merits, key=merits.__getitem__))
        series, pairs = tried[keys[-1]]
        for key in keys[-2::-1]:
            if (without := counts(x for x in keys if x != key))[1] == pairs:
                keys.remove(key)
                series = without[0]
    return sorted(keys) if len(keys) <= _MOST_KEYS else []


def _slope_gain(groups: Array, positions: Array, residuals: Array) -> float:
    """Returns the share of the variance that a slope for each group explains, beyond chance."""
    counts = np.bincount(groups)
    times, values = (x - (np.bincount(groups, x) / counts)[groups] for x in (positions, residuals))
    spreads = np.bincount(groups, times**2)
    # A group that lasts only a short while, as a month or a batch does, is not a series.
    if (
        len(counts) * _LEAST_ROWS > len(groups)
        or spreads.sum() < 0.5 * len(groups) * positions.var()
    ):
        return 0.0
    spreads = np.maximum(spreads, 1e-9)
    values -= times * (times @ values / spreads.sum())
    gain = (np.bincount(groups, times * values) ** 2 / spreads).sum()
    chance = (np.bincount(groups, (times * values) ** 2) / spreads).sum()
    return float((gain - _MARGIN * chance) / (values @ values + 1e-300))


def drifting_keys(columns: Mapping[int, Array], positions: Array, residuals: Array) -> list[int]:
    """Returns the column whose groups drift apart the most over time, if any clearly do."""
    gains = {x: _slope_gain(codes, positions, residuals) for x, codes in columns.items()}
    best = max(gains, key=gains.__getitem__, default=None)
    return [best] if best is not None and gains[best] > _LEAST_GAIN else []
