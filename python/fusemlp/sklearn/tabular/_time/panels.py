"""Finds the columns that tell the series of a panel apart, such as a shop and a product."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from ..._types import Array

# A series has rows at this many times on average, and at this share of all times.
_LEAST_TIMES, _LEAST_FILL = 4, 0.1
# If there are only a few times, this share of them is enough.
SHORT_FILL = 0.7
# The keys and the time must identify this share of the rows.
_UNIQUE_SHARE = 0.98
_MOST_KEYS = 4
# Without such keys, a column is one if its groups' own slopes explain this share of the variance,
# and so many times what chance would. A group needs so many rows on average.
_LEAST_GAIN, _MARGIN, _LEAST_ROWS = 0.03, 4, 20
# Pairs of so many columns are tried on so many rows, and one must explain this share more.
_MOST_PAIRED, _MOST_PAIR_ROWS, _LEAST_PAIR_GAIN = 6, 200_000, 0.1
# Numbers are quantities if their rank correlation with the target's means is above this, and this
# many standard errors.
_LEAST_CORRELATION, _ORDER_ERRORS = 0.4, 1.96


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
    least = max(min(_LEAST_TIMES, SHORT_FILL * pairs), _LEAST_FILL * pairs)
    while pairs < _UNIQUE_SHARE * rows:
        # A true key multiplies the pairs by as much as it does the series.
        tried = {x: counts([*keys, x]) for x in columns if x not in keys}
        merits = {
            x: np.log(p / pairs) ** 1.1 / np.log(s / series)
            for x, (s, p) in tried.items()
            if p > pairs and s > series and p >= s * least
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


def is_full(keys: Iterable[Array], times: Array) -> bool:
    """Returns whether the keys' combinations each have a row at most times."""
    series = combined(keys, len(times))
    return bool(len(times) >= SHORT_FILL * (series.max() + 1) * len(np.unique(times)))


def is_quantity(codes: Array, numbers: Array, values: Array) -> bool:
    """Returns whether the mean of the `values` follows the order of the codes' `numbers`.

    As a key, a size or a count would lose that order, and a new one would get the median level.
    """
    means = np.bincount(codes, values) / np.bincount(codes)
    ranks = pd.DataFrame({"numbers": numbers, "means": means}).dropna().rank()
    correlation = abs(ranks.corr().iloc[0, 1])
    return bool(
        correlation > max(_LEAST_CORRELATION, _ORDER_ERRORS / max(len(ranks) - 1, 1) ** 0.5)
    )


def _slope_gain(groups: Array, parents: Array, positions: Array, residuals: Array) -> float:
    """Returns the share of the variance that a slope for each group explains, beyond chance.

    The groups divide the `parents`, which already have a slope each.
    """
    counts = np.bincount(groups)
    if len(counts) * _LEAST_ROWS > len(groups):
        return 0.0
    times, values = (x - (np.bincount(groups, x) / counts)[groups] for x in (positions, residuals))
    spreads = np.bincount(groups, times**2)
    # A group that lasts only a short while, as a month or a batch does, is not a series.
    if spreads.sum() < 0.5 * len(groups) * positions.var():
        return 0.0
    spreads = np.maximum(spreads, 1e-9)
    slopes = np.bincount(parents, times * values) / np.maximum(np.bincount(parents, times**2), 1e-9)
    values -= times * slopes[parents]
    gain = (np.bincount(groups, times * values) ** 2 / spreads).sum()
    chance = (np.bincount(groups, (times * values) ** 2) / spreads).sum()
    return float((gain - _MARGIN * chance) / (values @ values + 1e-300))


def _pair_gain(pair: list[Array], positions: Array, residuals: Array, values: Array) -> float:
    """Returns what the slopes of two columns' combinations add to those of either column.

    The gain must hold for relative slopes too, since a column that merely multiplies the target,
    as a quantity does, multiplies its slope.
    """
    groups = combined(pair, len(values))
    if (groups.max() + 1) * _LEAST_ROWS > len(groups):
        return 0.0
    sizes = np.bincount(groups, abs(values)) / np.bincount(groups)
    relative = values / np.maximum(sizes, 1e-300)[groups]
    return min(_slope_gain(groups, x, positions, y) for x in pair for y in (residuals, relative))


def drifting_keys(
    columns: Mapping[int, Array], positions: Array, residuals: Array, values: Array
) -> list[int]:
    """Returns the one or two columns whose groups drift apart the most, if any clearly do.

    `residuals` are the `values` without the level that all rows share.
    """
    whole = np.zeros(len(values), np.int64)
    gains = {x: _slope_gain(codes, whole, positions, residuals) for x, codes in columns.items()}
    ranked = sorted(gains, key=gains.__getitem__, reverse=True)
    rows = np.random.RandomState(0).permutation(len(values))[:_MOST_PAIR_ROWS]
    sample = positions[rows], residuals[rows], values[rows]
    pairs = {
        pair: _pair_gain([columns[x][rows] for x in pair], *sample)
        for pair in itertools.combinations(sorted(ranked[:_MOST_PAIRED]), 2)
    }
    if pairs and pairs[best := max(pairs, key=pairs.__getitem__)] > _LEAST_PAIR_GAIN:
        return list(best)
    return [x for x in ranked[:1] if gains[x] > _LEAST_GAIN]
