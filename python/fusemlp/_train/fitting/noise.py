"""The spread of a real output after a fit: its scale, and whether intervals can be trusted."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..._data import Array, Dataset, row_hashes
from ..._engine import Model
from ...outputs import output_of
from .chunks import NOISE_ROWS
from .epochs import Epochs
from .holdout import Keys
from .ranks import Ranks
from .split import Split

# The errors come from at most this many cells.
_CELLS = 2**19
# The central 90% of the errors cannot be found from fewer.
_LEAST_HELD_ROWS = 9
# Training errors stand in for those of new rows if a model has trained for at most this many
# epochs, or has at least this many rows for each parameter.
_FEW_EPOCHS, _ROWS_A_PARAMETER = 3, 3


def _may_memorise(model: Model, rows: int) -> bool:
    """Whether the errors of that many training rows may be far smaller than those of new rows."""
    is_small = _ROWS_A_PARAMETER * model.layout.count <= rows
    return model.state.epochs_trained > _FEW_EPOCHS and not is_small


def _optimism(model: Model, rows: int) -> float:
    """The factor by which new rows' errors are larger, for a model that has not memorised.

    By Akaike's final prediction error, it is the root of (rows + p) / (rows - p) if all of p
    parameters have been fitted, and 1 if none has. This is the geometric mean of those.
    """
    share = model.layout.count / max(rows, 1)
    return ((1 + share) / (1 - share)) ** 0.25 if share * _ROWS_A_PARAMETER <= 1 else 1.0


def _without_copies(held: Dataset, training: Dataset) -> Dataset:
    """Returns a sample of the validation rows, less any that are among the training rows."""
    sample = held.sample(NOISE_ROWS)
    ours, theirs = (
        row_hashes(x.inputs, 0, x.subset) + row_hashes(x.targets, 1, x.subset)
        for x in (sample, training)
    )
    assert sample.subset is not None
    return sample.without(sample.subset[np.isin(ours, theirs)])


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

    def quantiles(share: float) -> Array:
        # A new error is equally likely to fall in any gap between the sorted ones.
        level = min(share * (1 + 1 / len(errors)), 1)
        if weights.min() < weights.max():
            return factor * np.quantile(errors, level, 0, method="inverted_cdf", weights=weights)
        place = min(int(level * len(errors)), len(errors) - 1)
        return factor * np.partition(errors, place, axis=0)[place]

    noise = output_of(model.layout).scale_for_errors(quantiles)
    least = np.finfo(model.layout.dtype).eps * scaler.target_scale
    return np.maximum(noise, least) if np.isfinite(noise).all() else scaler.noise


class NoiseEstimator:
    """Sets a scale that is not learned, and notes if no unseen rows have checked the spread."""

    def __init__(self, epochs: Epochs, parts: Split, ranks: Ranks) -> None:
        self._epochs, self._model, self._parts, self._ranks = epochs, epochs.model, parts, ranks
        self._held = parts.held if parts.is_unseen else None
        self._may_have_copies = not parts.is_chosen and isinstance(parts.training, Dataset)

    def estimate(self, epochs_ended: int) -> None:
        """Updates the model, after that many epochs of this call."""
        epochs = max(epochs_ended, 1)
        trained_rows = self._epochs.steps_done * self._epochs.options.batch_size
        model, training, output = self._model, self._parts.training, self._model.layout.output
        if output.location_outputs is None:
            return
        is_whole = isinstance(training, Dataset)
        rows = self._total(training.rows) if is_whole else trained_rows // epochs
        if is_whole and epochs > _FEW_EPOCHS and not _may_memorise(model, rows):
            rows = self._total(self._distinct_rows)
        may_memorise = _may_memorise(model, rows)
        if self._held and self._may_have_copies and may_memorise:
            self._held, self._may_have_copies = _without_copies(self._held, training), False
        has_held = self._total(self._held.rows if self._held else 0) >= _LEAST_HELD_ROWS
        noise = model.scaler.noise
        if output.has_fixed_scale:
            sources: Any = [self._held] if has_held else [training] if is_whole else training.recent
            shards = self._ranks.gather(lambda: _residuals_of(model, sources, trained_rows))
            found = [block for shard in shards for block in shard]
            noise = _noise_of(model, found, 1.0 if has_held else _optimism(model, rows))
        model.scaler = model.scaler.replace(
            noise=noise, is_unvalidated=may_memorise and not has_held
        )

    @functools.cached_property
    def _distinct_rows(self) -> int:
        """The number of training rows less copies, unless there are far more than enough."""
        data, model = self._parts.training, self._model
        is_ample = data.rows > 20 * _ROWS_A_PARAMETER * model.layout.count
        return data.rows if is_ample or self._held else Keys(data, model.state).distinct

    def _total(self, rows: int) -> int:
        return sum(self._ranks.gather(lambda: rows))
