"""Makes synthetic rows that resemble those of training, so that a model stores no real row."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..._types import Array
from .._encoder import Encoder
from .._reading.target_columns import standardised
from .explain import input_owners

_ROWS = 32
# The rows are chosen among this many candidates, to match a sample of at most this many real rows.
_CANDIDATES, _MOST_SAMPLE = 256, 4096
# A sample of wide rows or predictions is cut to about this many cells.
_SAMPLE_CELLS = 2**20
# A candidate takes each column from one of its nearest neighbours in a pool of donor rows.
_NEIGHBOURS, _MOST_DONORS = 6, 1024
# Distances are measured in at most this many of the most important columns.
_MOST_COLUMNS = 64
# The correlations among this many of the most important columns are matched.
_MOST_PAIRED = 8
# The mean prediction counts this many times as much as the means of all the columns together.
_PREDICTION_WEIGHT = 3.0
# Each row is swapped for the best candidate this many times.
_PASSES = 3


def _coordinates(encoder: Encoder, inputs: Array, importances: Array) -> Array:
    """Returns each row as a point, with columns scaled by importance and codes placed at random."""
    rng, parts = np.random.RandomState(0), [np.zeros((len(inputs), 1))]
    columns = sorted(encoder.used, key=lambda x: -importances[x])[:_MOST_COLUMNS]
    for index in columns:
        span = encoder.spans[index]
        part = inputs[:, [*span.ranks, *span.scaled, *span.plain]]
        for place in span.codes:
            points = rng.normal(size=(encoder.columns[index].code_count + 1, 4))
            part = np.hstack([part, points[inputs[:, place].astype(int)]])
        size = np.sqrt(part.var(axis=0).sum()) or 1
        parts.append(part * (np.sqrt(importances[index] + 0.2 / len(columns)) / size))
    return np.hstack(parts, dtype=np.float32)


def _products(encoder: Encoder, inputs: Array, importances: Array) -> Array:
    """Returns products of pairs of the most important columns, whose means are correlations."""
    columns = sorted(encoder.used, key=lambda x: -importances[x])[:_MOST_PAIRED]
    if len(columns) < 2:
        return inputs[:, :0]
    firsts = inputs[:, [encoder.spans[x].inputs[0] for x in columns]]
    firsts = standardised(firsts) * importances[columns] ** 0.25
    left, right = np.triu_indices(len(columns), 1)
    return firsts[:, left] * firsts[:, right]


def _mixed_rows(
    encoder: Encoder, sample: Array, points: Array, seeds: Array, rng: np.random.RandomState
) -> Array:
    """Returns a row for each of the `seeds`, whose columns come from different rows near it.

    Taking them from neighbours keeps the columns' correlations.
    """
    donors = np.union1d(seeds, np.arange(min(len(sample), _MOST_DONORS)))
    distances = (points[donors] ** 2).sum(axis=1) - 2 * points[seeds] @ points[donors].T
    count = min(_NEIGHBOURS, len(donors))
    nearest = donors[np.argpartition(distances, count - 1, axis=1)[:, :count]]
    nearest = np.take_along_axis(nearest, rng.random_sample(nearest.shape).argsort(axis=1), axis=1)
    sources = nearest[:, input_owners(encoder) % count]
    return encoder.fill_target_encodings(
        np.ascontiguousarray(sample[sources, np.arange(encoder.width)])
    )


def _matching(points: Array, is_allowed: Array) -> Array:
    """Returns the places of `_ROWS` allowed points whose mean is near zero, by greedy swaps."""
    allowed = np.flatnonzero(is_allowed)
    points, chosen = points[allowed], np.arange(_ROWS)
    squares, total = (points**2).sum(axis=1), points[chosen].sum(axis=0)
    for place in np.tile(np.arange(_ROWS), _PASSES):
        total -= points[chosen[place]]
        costs = squares + 2 * (points @ total)
        costs[np.delete(chosen, place)] = np.inf
        chosen[place] = costs.argmin()
        total += points[chosen[place]]
    return allowed[chosen]


def background_of(
    encoder: Encoder,
    inputs: Array,
    counts: Array,
    importances: Array,
    predict: Callable[[Array], Array],
    rng: np.random.RandomState,
) -> Array:
    """Returns rows for `explain` to compare with, whose mean prediction is near the real rows'.

    Each of the `inputs` stands for `counts` rows.
    """
    width = max(encoder.width, predict(inputs[:1]).size)
    size = np.clip(_SAMPLE_CELLS // width, _CANDIDATES, _MOST_SAMPLE)
    rows = rng.permutation(len(inputs))[:size]
    sample, shares = inputs[rows], counts[rows] / counts[rows].sum()
    found = predict(sample).reshape(len(rows), -1)
    mean = shares @ found
    spread = np.sqrt(shares @ ((found - mean) ** 2).sum(axis=1)) or 1
    # Rows with unusual predictions are rare, and the mean cannot be matched without some.
    distances = np.linalg.norm(found - mean, axis=1) / spread
    chances = shares * (1 + distances)
    seeds = rng.choice(len(rows), _CANDIDATES, p=chances / chances.sum())
    synthetic = _mixed_rows(encoder, sample, _coordinates(encoder, sample, importances), seeds, rng)
    both = np.vstack([sample, synthetic])
    points = np.hstack([x(encoder, both, importances) for x in (_coordinates, _products)])
    errors = (predict(synthetic).reshape(len(synthetic), -1) - mean) / spread
    # The synthetic rows' predictions should also vary as much as the real rows' do.
    scatter = np.linalg.norm(errors, axis=1) - shares @ distances
    offsets = points[len(rows) :] - shares @ points[: len(rows)]
    points = np.column_stack([offsets, _PREDICTION_WEIGHT * np.c_[errors, scatter / 2]])
    return synthetic[_matching(points, _are_new(encoder, synthetic, inputs))]


def _are_new(encoder: Encoder, synthetic: Array, inputs: Array) -> Array:
    """Returns a mask of the synthetic rows that equal no real row, or of all if too few do."""
    factors = np.random.RandomState(0).randint(2**32, size=encoder.width, dtype=np.uint32) | 1
    factors[encoder.target_encoding_inputs] = 0
    own, real = (np.einsum("ri,i->r", x.view(np.uint32), factors) for x in (synthetic, inputs))
    is_new = ~np.isin(own, real)
    return is_new if np.count_nonzero(is_new) >= 2 * _ROWS else np.ones(len(synthetic), bool)


def marginals_of(encoder: Encoder, inputs: Array, rng: np.random.RandomState) -> Array:
    """Returns rows that hold evenly spaced quantiles of each column, each in a random order."""
    marginals = np.zeros((_ROWS, encoder.width), np.float32)
    sample = inputs[rng.randint(len(inputs), size=_ROWS * 32)]
    for span in encoder.spans.values():
        rows = np.argsort(sample[:, span.inputs[0]], kind="stable")[16::32]
        marginals[:, span.inputs] = sample[rng.permutation(rows)[:, None], span.inputs]
    return marginals
