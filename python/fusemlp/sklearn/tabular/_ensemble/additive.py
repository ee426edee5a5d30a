"""Finds the columns that are related to the target, with a quick additive model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from ..._types import Array
from .._encoder import Encoder
from .._reading.deadlines import seconds_left
from .._reading.target_columns import standardised

# A number gets polynomials up to this degree, and a category this many indicators.
_DEGREE, _MOST_CODES = 6, 32
# The model is fitted to at most this many rows, with about this many terms at most.
_ROWS, _TERMS = 10_000, 400
_PASSES, _RIDGE = 4, 3.0
# This many useless columns are expected to pass each test by chance.
_FALSE_POSITIVES = 0.1


def terms_of(encoder: Encoder, inputs: Array, index: int) -> Array:
    """Returns a column's regressors: polynomials of its ranks, its plain inputs, and indicators."""
    span, column = encoder.spans[index], encoder.columns[index]
    count = column.code_count
    parts = [np.polynomial.legendre.legvander(inputs[:, x], _DEGREE)[:, 1:] for x in span.ranks]
    parts.append(inputs[:, span.plain[: len(span.plain) - column.hidden_width]])
    parts += [inputs[:, x, None] == np.arange(min(count, _MOST_CODES)) for x in span.codes]
    return np.hstack(parts, dtype=np.float32)


def _significance(terms: Array, residuals: Array, thresholds: Array) -> float:
    """Returns the largest ratio of a score test's statistic to its threshold.

    The first term, the best term and the sum of all terms are each tested against each residual.
    `thresholds[0]` applies to the best term, and `thresholds[n]` to a sum of n terms.
    """
    if not terms.shape[1]:  # A key whose categories are all rare has only a hidden input.
        return 0.0
    squares = (terms.T @ residuals) ** 2 / ((terms**2).T @ residuals**2 + 1e-3)
    together = squares.sum(axis=0).max() / thresholds[min(len(squares), len(thresholds) - 1)]
    return float(max(squares[0].max() / thresholds[1], squares.max() / thresholds[0], together))


class AdditiveFit(NamedTuple):
    """The result of a ridge regression to which columns are added by forward selection."""

    relevant: list[int]  # the selected columns, in the order of their selection
    residuals: Array  # what the model leaves of each row's targets, standardised
    is_complete: bool  # whether the first pass tested every column before the deadline

    @classmethod
    def of(
        cls,
        encoder: Encoder,
        inputs: Array,
        targets: Array,
        rows: Array,
        deadline: float | None = None,
        columns: Sequence[int] | None = None,
    ) -> AdditiveFit:
        """Fits the model to `rows`. Each pass tests the remaining columns against the residuals.

        If only some `columns` are tested, the thresholds are still those for all columns.
        """
        columns = encoder.used if columns is None else columns
        rows = rows[:: math.ceil(len(rows) / _ROWS)]
        sample, wanted = np.asfortranarray(inputs[rows]), targets[rows] - targets[rows].mean(axis=0)

        def centred(index: int) -> Array:
            terms = terms_of(encoder, sample, index)
            return terms - terms.mean(axis=0)

        chance = _FALSE_POSITIVES / max(len(encoder.used), 1) / (2 * targets.shape[1])
        thresholds = np.append(chdtri(1, chance / _DEGREE), chdtri(np.arange(1, 65), chance))
        relevant: list[int] = []
        fitted: dict[int, Array] = {}
        is_complete = True
        residuals, weights = wanted, np.zeros((0, targets.shape[1]), np.float32)
        for _ in range(_PASSES):
            # A column that acts only together with others shows in the residuals' sizes.
            both = np.hstack([residuals, abs(residuals) - abs(residuals).mean(axis=0)])
            untested = [x for x in columns if x not in relevant]
            found = {
                x: _significance(centred(x), both, thresholds)
                for x in untested
                if seconds_left(deadline) > 0
            }
            is_complete &= bool(relevant) or len(found) == len(untested)
            new = sorted((x for x in found if found[x] > 1), key=lambda x: -found[x])
            if not new:
                break
            relevant += new
            for index in new:
                if sum(x.shape[1] for x in fitted.values()) < min(_TERMS, len(rows) / 4):
                    fitted[index] = centred(index)
            terms = np.hstack(list(fitted.values()))
            gram = terms.T @ terms + _RIDGE * np.eye(terms.shape[1])
            weights = np.linalg.solve(gram, terms.T @ wanted).astype(np.float32)
            residuals = wanted - terms @ weights
        residuals, first = targets.copy(), 0
        for index, own in fitted.items():
            terms = terms_of(encoder, inputs, index)
            residuals -= terms @ weights[first : (first := first + own.shape[1])]
        return cls(relevant, standardised(residuals), is_complete)
