"""Tells rows that are copies, as after a join or oversampling, from rows that repeat by chance.

A copy of a training row says nothing of new rows, so copies are held out together. But in a table
with few distinct rows, new rows repeat the old ones too. Holding all of one kind out would keep the
model from ever learning it, so there each row is held out on its own.
"""

from __future__ import annotations

import numpy as np

from .dataset import Dataset
from .hashing import GOLDEN_STEP, mixed, row_hashes
from .matrix import Array, Matrix, as_dense

# Rows repeat by chance if they occur the first number of times on average, and a row whose columns
# are drawn independently equals one of them with at least the second probability.
_REPEATS_AND_CHANCES = ((1, 0.5), (2, 0.25), (4, 1e-3))
# They also do if equal inputs often have different targets, and occur this many times on average.
# The smaller number holds if the distinct rows are too few to hold some out. But rows of several
# columns that all occur equally often are planned replicates, which new rows will not equal.
_NOISY_SHARE, _NOISY_REPEATS, _NOISY_REPEATS_OF_FEW, _FEW_ROWS = 0.05, 20, 4, 50
_SAMPLE_ROWS, _MOST_COLUMNS = 512, 4096


def _without_one_hot(sample: Array) -> Array:
    """Replaces each run of columns of which at most one is set in a row by one column of codes."""
    is_set = sample != 0
    is_flag = (~is_set | (sample == sample.max(axis=0))).all(axis=0)
    columns, codes, count = [sample[:, ~is_flag]], np.zeros(len(sample)), 0
    for flag in is_set.T[is_flag]:
        if codes[flag].any():
            columns.append(codes)
            codes, count = np.zeros(len(sample)), 0
        codes[flag] = count = count + 1
    return np.column_stack([*columns, codes])


def _chance_of_a_match(inputs: Matrix, distinct: Array) -> float:
    """The probability that a new row equals a given one, if the columns were independent."""
    if inputs.columns > _MOST_COLUMNS:
        return 0.0
    sample = np.sort(_without_one_hot(as_dense(inputs.exact(distinct[:_SAMPLE_ROWS]))), axis=0)
    places = np.arange(len(sample))[:, None]
    is_first = np.diff(sample, axis=0, prepend=np.nan) != 0
    earlier_equals = places - np.maximum.accumulate(np.where(is_first, places, 0), axis=0)
    chances = earlier_equals.sum(axis=0) / max(places.sum(), 1)
    # A column of codes can take only the whole numbers of its range.
    is_whole = (sample == sample.round()).all(axis=0)
    return float(np.maximum(chances, is_whole / (sample[-1] - sample[0] + 1)).prod())


def _places_among_equals(groups: Array, counts: Array) -> Array:
    places = np.empty(len(groups), np.int64)
    starts = counts.cumsum() - counts
    places[np.argsort(groups, kind="stable")] = np.arange(len(groups)) - starts.repeat(counts)
    return places


def holdout_keys(data: Dataset, hashes: Array) -> tuple[Array, bool]:
    """A random uint64 for each row in use, which copies share, and whether rows repeat by chance.

    `hashes` are those of the rows' inputs.
    """
    in_order = np.sort(hashes)
    if not (in_order[1:] == in_order[:-1]).any():
        return hashes, False
    _, firsts, groups, counts = np.unique(hashes, True, True, True)
    pairs = mixed(hashes + row_hashes(data.targets, 0, data.subset))
    _, pair_firsts, pair_groups, pair_counts = np.unique(pairs, True, True, True)
    # If the whole table was repeated, its rows come in sets of this many.
    unit, conflicts = int(np.gcd.reduce(pair_counts)), len(pair_counts) - len(counts)
    unit = unit if conflicts else 1
    repeats = len(hashes) / len(counts) / unit
    is_noisy = conflicts >= _NOISY_SHARE * np.count_nonzero(counts > 1)
    needed = _NOISY_REPEATS_OF_FEW if len(counts) < _FEW_ROWS else _NOISY_REPEATS
    is_planned = counts.min() == counts.max() and data.inputs.columns > 2
    is_by_chance = bool(is_noisy and repeats >= needed and not is_planned)
    if not is_by_chance and (
        chances := [x for least, x in _REPEATS_AND_CHANCES if repeats >= least]
    ):
        distinct = data.row_numbers(firsts)
        is_by_chance = len(counts) * _chance_of_a_match(data.inputs, distinct) >= min(chances)
    sets = (_places_among_equals(pair_groups, pair_counts) // unit).astype(np.uint64)
    own_keys = pairs + sets * GOLDEN_STEP
    if is_by_chance:
        return own_keys, True
    # A row that is far commoner than the others, such as one of all zeros, has to be trained on.
    # If its targets differ, each occurrence is a row of its own. Otherwise it gets the highest key.
    is_common = counts >= max(len(hashes) / 100, 10 * np.median(counts))
    has_conflicts = np.bincount(groups[pair_firsts]) > 1
    common_keys = np.where(has_conflicts[groups], own_keys, ~np.uint64(0))
    return np.where(is_common[groups], common_keys, hashes), False
