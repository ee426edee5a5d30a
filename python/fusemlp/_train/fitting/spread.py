"""Measures a real output's errors: for its fixed scale, or to widen a spread that it learned."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from ..._data import Array, Dataset
from ..._engine import HeadSlice, Model
from .ranks import Ranks

# The errors come from at most this many cells, and a learned spread is checked on this many rows.
_CELLS, _STRETCH_ROWS = 2**19, 2048
# A learned spread that is too narrow by less than this factor is left as it is.
_LEAST_STRETCH = 1.15


def _sampled_blocks(
    model: Model, head: HeadSlice, parts: Iterable[Dataset], most_rows: int
) -> Iterator[tuple[Array, Array, Array]]:
    """Yields the linear outputs, the targets and the weights of a sample of each part."""
    for data in parts:
        sample = data.sample_rows(min(max(_CELLS // model.layout.width, 100), most_rows))
        for _, rows, z in model.runtime.output_blocks(data.inputs, sample):
            weights = np.ones(len(z)) if data.weights is None else data.weights[rows]
            yield (
                z[:, head.columns],
                data.given[rows],
                weights * np.float64(data.rows / len(sample)),
            )


def _conformal_quantile(scores: Array, weights: Array, share: float) -> Array:
    """The value in each column that a new row's score stays under with the chance `share`."""
    # A new score is equally likely to fall in any gap between the sorted ones.
    level = min(share * (1 + 1 / len(scores)), 1)
    if weights.min() < weights.max():
        return np.quantile(scores, level, 0, method="inverted_cdf", weights=weights)
    place = min(int(level * len(scores)), len(scores) - 1)
    return np.partition(scores, place, axis=0)[place]


def fixed_scale(
    model: Model,
    head: HeadSlice,
    parts: Iterable[tuple[Model, Dataset]],
    most_rows: int,
    factor: Array | float,
    ranks: Ranks,
) -> Array | None:
    """Returns the output's scale for the errors on all the ranks' parts, times `factor`.

    Each part is given with the model that predicts it.
    """

    def measure() -> list[tuple[Array, Array]]:
        return [
            (abs(np.subtract(z, y.reshape(z.shape), dtype=np.float64)), weights)
            for own, part in parts
            for z, y, weights in _sampled_blocks(own, head, [part], most_rows)
        ]

    scaler = model.scaler.of_head(head)
    if not (blocks := [block for shard in ranks.gather(measure) for block in shard]):
        return scaler.noise
    errors, weights = (np.concatenate(x) for x in zip(*blocks, strict=True))
    noise = head.output.scale_for_errors(
        lambda share: factor * _conformal_quantile(errors, weights, share)
    )
    least = np.finfo(model.layout.dtype).eps * scaler.target_scale
    return np.maximum(noise, least) if np.isfinite(noise).all() else scaler.noise


def _row_stretches(model: Model, head: HeadSlice, z: Array, y: Array) -> tuple[Array, float]:
    """The factor by which each row's interval must grow to hold it, and the share that should."""
    distribution = head.output.distribution_of(z, model.scaler.of_head(head))
    levels = distribution._checked_levels
    low, centre, high = (distribution._quantile(level) for level in levels)
    errors = y.reshape(centre.shape) - centre
    # An interval with no trained level on one side of the centre is open on that side.
    has_low, has_high = levels[0] < levels[1], levels[1] < levels[2]
    below, above = centre - low if has_low else np.inf, high - centre if has_high else np.inf
    share = (levels[2] if has_high else 1) - (levels[0] if has_low else 0)
    return abs(errors) / np.where(errors < 0, below, above), share


def needed_stretch(
    model: Model, head: HeadSlice, parts: Iterable[Dataset], ranks: Ranks
) -> Array | None:
    """Returns the factor for each target's quantiles, or None if they are all wide enough."""

    @np.errstate(all="ignore")
    def measure() -> list[tuple[Array, float, Array]]:
        sampled = _sampled_blocks(model, head, parts, _STRETCH_ROWS)
        return [(*_row_stretches(model, head, z, y), weights) for z, y, weights in sampled]

    if not (blocks := [block for shard in ranks.gather(measure) for block in shard]):
        return None
    stretches, shares, weights = zip(*blocks, strict=True)
    stretch = _conformal_quantile(np.concatenate(stretches), np.concatenate(weights), shares[0])
    is_needed = (stretch > _LEAST_STRETCH) & np.isfinite(stretch)
    return np.where(is_needed, stretch, 1).astype(np.float64) if is_needed.any() else None
