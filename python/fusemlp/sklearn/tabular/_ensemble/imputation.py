"""Widens the intervals of rows that lack a value, where training seldom did.

The networks have not learned what a rare missing value costs. So it is filled with each of the
column's usual values in turn, and the interval is that of the mixture (multiple imputation). A
category that training never showed counts here as a missing value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np
from scipy.special import ndtr, ndtri

from ..._types import Array
from .._encoder import Encoder
from .._reading.categories import CategoryReading
from .._reading.cells import Cells
from .tasks import row_blocks

# A column's missing values have been learned if this many held-out rows have one, and if the
# interval that holds 90% of all held-out rows holds this share of those.
_LEAST_MISSING, _LEAST_COVERAGE = 30, 0.85
# No column has this among its categories.
_UNSEEN = "\N{REPLACEMENT CHARACTER} unseen \N{REPLACEMENT CHARACTER}"
# Predictions vary less over a column's values than the truth does, by about this factor.
_ALLOWANCE = 1.1
_BISECTIONS = 20


def missing_rows(encoder: Encoder, index: int, inputs: Array) -> Array:
    """Returns a mask of the rows whose inputs show a missing value in that column."""
    column, span = encoder.columns[index], encoder.spans[index]
    found = np.zeros(len(inputs), bool)
    if span.ranks:  # Numbers with no flag were never missing in training.
        return inputs[:, span.plain.start] > 0 if getattr(column, "has_flag", False) else found
    if isinstance(column, CategoryReading) and column.is_key:  # A series needs no embedding.
        return inputs[:, encoder.hidden_inputs[index]] == len(column.categories)
    for cell in (None, _UNSEEN) if column.kind == "category" else (None,):
        _, plain, codes = column.encode(encoder.title(index), Cells([cell], np.zeros(1, int)))
        if span.codes:
            found |= inputs[:, span.codes.start] == codes
        elif plain is not None:
            found |= np.isclose(inputs[:, span.plain], plain, atol=1e-5).all(axis=1)
    return found


def unlearned_columns(encoder: Encoder, inputs: Array, scores: Array) -> tuple[Array, Array]:
    """Finds the columns whose missing values the held-out `scores` do not show to be covered.

    Returns 1 or 0 for each column, and a mask of the held-out rows that lack a value in those.
    """
    is_covered = scores <= np.quantile(scores, 0.9, axis=0)
    found, rows = np.zeros(len(encoder.columns)), np.zeros(len(inputs), bool)
    for index in encoder.used:
        own = is_covered[is_missing := missing_rows(encoder, index, inputs)]
        if len(own) < _LEAST_MISSING or own.mean(axis=0).min() < _LEAST_COVERAGE:
            found[index], rows = 1, rows | is_missing
    return found, rows


def find_missing(
    encoder: Encoder, inputs: Array, columns: Iterable[int], are_missing: Mapping[int, Array]
) -> dict[int, Array]:
    """Maps each of the `columns` that has missing values to a mask of their rows.

    `are_missing` maps the number of each numeric feature to a mask of its missing values.
    """
    missing = {
        index: are_missing[span.ranks[0]] if span.ranks else missing_rows(encoder, index, inputs)
        for index in columns
        if (span := encoder.spans.get(index)) is not None
    }
    return {index: rows for index, rows in missing.items() if rows.any()}


def coupled(encoder: Encoder, marginals: Array, background: Array) -> Array:
    """Returns the `marginals` in the order of the `background`, which gives them correlations."""
    donors = marginals.copy()
    for span in encoder.spans.values():
        own, wanted = (np.argsort(x[:, span.inputs[0]]) for x in (marginals, background))
        donors[wanted[:, None], span.inputs] = marginals[own[:, None], span.inputs]
    return donors


def _mixture_ends(ends: Array, coverage: float) -> Array:
    """Returns the interval of an even mixture of normal distributions, found by bisection.

    `ends` has the interval of each distribution, in the shape (2, rows, donors, targets).
    """
    tail, donors = (1 - coverage) / 2, ends.shape[2]
    middles, halves = ends[0] / 2 + ends[1] / 2, ends[1] / 2 - ends[0] / 2
    # The donors have no value beyond their outermost quantile, so their spread is stretched.
    stretch = _ALLOWANCE * max(ndtri(tail) / ndtri(0.5 / donors), 1)
    middles += (stretch - 1) * (middles - middles.mean(axis=1, keepdims=True))
    scales = np.maximum(halves / -ndtri(tail), np.finfo(float).tiny)
    own = np.stack([middles - halves, middles + halves])
    low, high = own.min(axis=2, keepdims=True), own.max(axis=2, keepdims=True)
    levels = np.array([tail, 1 - tail])[:, None, None, None]
    for _ in range(_BISECTIONS):
        trial = low / 2 + high / 2
        is_low = ndtr((trial - middles) / scales).mean(axis=2, keepdims=True) < levels
        low, high = np.where(is_low, trial, low), np.where(is_low, high, trial)
    return np.stack([low[0, :, 0], high[1, :, 0]])


def widen_for_missing(
    ends: Array,
    encoder: Encoder,
    inputs: Array,
    missing: Mapping[int, Array],
    donors: Array,
    coverage: float,
    ends_of: Callable[[Array, Array], Array],
) -> None:
    """Widens `ends`, which is (2, rows, targets), in place.

    `ends_of(filled, rows)` gives the intervals of filled inputs, which stand for those rows.
    """
    rows = np.flatnonzero(np.any(list(missing.values()), axis=0))
    width = len(donors) * max(encoder.width, 16 * ends.shape[2])
    for block in (rows[x] for x in row_blocks(len(rows), width, least=1)):
        is_filled = np.zeros((len(block), 1, encoder.width), bool)
        for index, is_missing in missing.items():
            is_filled[:, 0, encoder.spans[index].inputs] = is_missing[block, None]
        filled = np.where(is_filled, donors, inputs[block, None]).reshape(-1, encoder.width)
        found = ends_of(encoder.fill_target_encodings(filled), block.repeat(len(donors)))
        with np.errstate(over="ignore", invalid="ignore"):
            low, high = _mixture_ends(found.reshape(2, len(block), len(donors), -1), coverage)
        ends[0, block], ends[1, block] = np.fmin(ends[0, block], low), np.fmax(ends[1, block], high)
