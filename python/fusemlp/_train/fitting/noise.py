"""The spread of a real output after a fit: its scale, and whether intervals can be trusted."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..._data import Array, Dataset, row_hashes
from ..._engine import Model
from ...outputs import output_of
from .chunks import NOISE_ROWS
from .epochs import Epochs
from .holdout import Keys, without_copies
from .ranks import Ranks
from .split import Split

# The errors come from at most this many cells.
_CELLS = 2**19
# The central 90% of the errors cannot be found from fewer.
_LEAST_HELD_ROWS = 9
# Training errors stand in for those of new rows if a model has trained for at most this many
# epochs, or has at least this many rows for each parameter.
_FEW_EPOCHS, _ROWS_A_PARAMETER = 3, 3
# This many rows show whether copies are common, and this many check a learned spread.
_COPY_ROWS, _STRETCH_ROWS = 256, 2048
# A learned spread that is too narrow by less than this factor is left as it is.
_LEAST_STRETCH = 1.15


def _may_memorise(model: Model, rows: int, copies: float = 1) -> bool:
    """Whether the errors of that many training rows may be far smaller than those of new rows.

    Each row occurs `copies` times in an epoch, on average.
    """
    is_small = _ROWS_A_PARAMETER * model.layout.count <= rows
    return model.state.epochs_trained * copies > _FEW_EPOCHS and not is_small


def _optimism(model: Model, rows: int) -> float:
    """The factor by which new rows' errors are larger, for a model that has not memorised.

    By Akaike's final prediction error, it is the root of (rows + p) / (rows - p) if all of p
    parameters have been fitted, and 1 if none has. This is the geometric mean of those.
    """
    share = model.layout.count / max(rows, 1)
    return ((1 + share) / (1 - share)) ** 0.25 if share * _ROWS_A_PARAMETER <= 1 else 1.0


def _has_many_copies(data: Dataset) -> bool:
    hashes = row_hashes(data.inputs, 0, data.sample(_COPY_ROWS).subset)
    return len(set(hashes.tolist())) < 0.9 * len(hashes)


def _conformal_quantile(scores: Array, weights: Array, share: float) -> Array:
    """The value in each column that a new row's score stays under with the chance `share`."""
    # A new score is equally likely to fall in any gap between the sorted ones.
    level = min(share * (1 + 1 / len(scores)), 1)
    if weights.min() < weights.max():
        return np.quantile(scores, level, 0, method="inverted_cdf", weights=weights)
    place = min(int(level * len(scores)), len(scores) - 1)
    return np.partition(scores, place, axis=0)[place]


def _residuals_of(
    model: Model, parts: Iterable[Dataset], trained_rows: int
) -> list[tuple[Array, Array]]:
    """Returns the absolute errors of a sample of each part, and their weights.

    After a short fit the sample is small, so that it adds little to the time.
    """
    found = []
    count = min(max(trained_rows // 16, NOISE_ROWS // 8), NOISE_ROWS)
    for data in parts:
        sample = data.sample(min(max(_CELLS // model.layout.width, 100), count))
        for _, rows, z in model.runtime.output_blocks(data.inputs, sample.subset):
            weights = np.ones(len(z)) if data.weights is None else data.weights[rows]
            errors = abs(np.subtract(z, data.given[rows].reshape(z.shape), dtype=np.float64))
            found.append((errors, weights * np.float64(data.rows / sample.rows)))
    return found


def _noise_of(model: Model, found: list[tuple[Array, Array]], factor: float) -> Array | None:
    """Returns the output's fixed scale for these errors, times `factor`."""
    scaler = model.scaler
    if not found:
        return scaler.noise
    errors, weights = (np.concatenate(x) for x in zip(*found, strict=True))
    noise = output_of(model.layout).scale_for_errors(
        lambda share: factor * _conformal_quantile(errors, weights, share)
    )
    least = np.finfo(model.layout.dtype).eps * scaler.target_scale
    return np.maximum(noise, least) if np.isfinite(noise).all() else scaler.noise


@np.errstate(all="ignore")
def _needed_stretches(model: Model, held: Dataset) -> list[tuple[Array, Array, float]]:
    """For a sample of rows, the factor by which the predicted interval must grow to hold each.

    Each block of rows comes with their weights, and with the share that the interval should hold.
    """
    found = []
    sample = held.sample(min(max(_CELLS // model.layout.width, 100), _STRETCH_ROWS))
    for _, rows, z in model.runtime.output_blocks(held.inputs, sample.subset):
        distribution = output_of(model.layout).distribution_of(z, model.scaler)
        levels = distribution._checked_levels
        low, centre, high = (distribution._quantile(level) for level in levels)
        errors = held.given[rows].reshape(centre.shape) - centre
        # An interval with no trained level on one side of the centre is open on that side.
        has_low, has_high = levels[0] < levels[1], levels[1] < levels[2]
        below, above = centre - low if has_low else np.inf, high - centre if has_high else np.inf
        stretches = abs(errors) / np.where(errors < 0, below, above)
        share = (levels[2] if has_high else 1) - (levels[0] if has_low else 0)
        weights = np.ones(len(z)) if held.weights is None else held.weights[rows]
        found.append((stretches, weights * (held.rows / sample.rows), share))
    return found


def _stretch_of(found: list[tuple[Array, Array, float]]) -> Array | None:
    """The factor for each target's quantiles, or None if they are all wide enough."""
    if not found:
        return None
    stretches, weights, shares = zip(*found, strict=True)
    stretch = _conformal_quantile(np.concatenate(stretches), np.concatenate(weights), shares[0])
    is_needed = (stretch > _LEAST_STRETCH) & np.isfinite(stretch)
    return np.where(is_needed, stretch, 1).astype(np.float64) if is_needed.any() else None


class NoiseEstimator:
    """Sets a fixed scale, widens a learned one, or notes that no unseen rows have checked it."""

    def __init__(self, epochs: Epochs, parts: Split, ranks: Ranks) -> None:
        self._epochs, self._model, self._parts, self._ranks = epochs, epochs.model, parts, ranks
        self._held = parts.held if parts.is_unseen else None
        self._distinct: int | None = None
        self._may_have_copies = not parts.is_chosen and isinstance(parts.training, Dataset)

    def estimate(self, epochs_ended: int, is_final: bool = False) -> None:
        """Updates the model, after that many epochs of this call."""
        epochs = max(epochs_ended, 1)
        trained_rows = self._epochs.steps_done * self._epochs.options.batch_size
        model, training, output = self._model, self._parts.training, self._model.layout.output
        if output.location_outputs is None:
            return
        is_whole = isinstance(training, Dataset)
        rows = self._total(training.rows) if is_whole else trained_rows // epochs
        copies = 1.0
        if is_whole and not _may_memorise(model, rows):
            distinct = self._total(self._distinct_rows(is_long=epochs > _FEW_EPOCHS))
            rows, copies = distinct, rows / max(distinct, 1)
        may_memorise = _may_memorise(model, rows, copies)
        if self._held and self._may_have_copies and may_memorise:
            self._held = without_copies(self._held.sample(NOISE_ROWS), training)
            self._may_have_copies = False
        has_held = self._total(self._held.rows if self._held else 0) >= _LEAST_HELD_ROWS
        noise, stretch, held = model.scaler.noise, None, self._held
        if output.has_fixed_scale:
            sources: Any = [held] if has_held else [training] if is_whole else training.recent
            shards = self._ranks.gather(lambda: _residuals_of(model, sources, trained_rows))
            found = [block for shard in shards for block in shard]
            noise = _noise_of(model, found, 1.0 if has_held else _optimism(model, rows))
        elif is_final and has_held and may_memorise:
            parts = self._ranks.gather(lambda: _needed_stretches(model, held) if held else [])
            stretch = _stretch_of([block for part in parts for block in part])
        model.scaler = model.scaler.replace(
            noise=noise, stretch=stretch, is_unvalidated=may_memorise and not has_held
        )

    def _distinct_rows(self, is_long: bool) -> int:
        """The number of training rows less copies, if that could matter.

        After a short fit, they are counted only if a sample shows many copies.
        """
        data, model = self._parts.training, self._model
        is_ample = data.rows > 20 * _ROWS_A_PARAMETER * model.layout.count
        may_count = self._distinct is None and not (is_ample or self._held)
        if may_count and (is_long or _has_many_copies(data)):
            self._distinct = Keys(data, model.state).distinct
        return self._distinct or data.rows

    def _total(self, rows: int) -> int:
        return sum(self._ranks.gather(lambda: rows))
