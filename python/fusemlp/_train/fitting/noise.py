"""Decides which rows can show the size of a real output's errors. `spread` measures them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..._data import Array, Dataset, row_hashes
from ..._engine import HeadSlice, Model
from .chunks import NOISE_ROWS
from .epochs import Epochs
from .holdout import Keys, without_copies
from .ranks import Ranks
from .split import Split
from .spread import fixed_scale, needed_stretch

# The central 90% of the errors cannot be found from fewer.
_LEAST_HELD_ROWS = 9
# Training errors stand in for those of new rows if a model has trained for at most this many
# epochs, or has at least this many rows for each parameter.
_FEW_EPOCHS, _ROWS_A_PARAMETER = 3, 3
# With this many rows for each parameter, training errors are about those of new rows.
_AMPLE_ROWS_A_PARAMETER = 60
# This many rows show whether copies are common.
_COPY_ROWS = 256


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
    hashes = row_hashes(data.inputs, 0, data.sample_rows(_COPY_ROWS))
    return len(set(hashes.tolist())) < 0.9 * len(hashes)


class NoiseEstimator:
    """Sets a fixed scale, widens a learned one, or notes that no unseen rows have checked it."""

    def __init__(self, head: HeadSlice, epochs: Epochs, parts: Split, ranks: Ranks) -> None:
        self._epochs, self._model, self._parts, self._ranks = epochs, epochs.model, parts, ranks
        self._head, self._training = head, parts.training
        if isinstance(parts.training, Dataset):
            self._training = parts.training.of_head(head.number)
        self._held = parts.held.of_head(head.number) if parts.held and parts.is_unseen else None
        self._distinct: int | None = None
        self._may_have_copies = parts.may_have_copies

    def estimate(self, epochs_ended: int, is_final: bool = False) -> None:
        """Updates the model, after that many epochs of this call."""
        epochs = max(epochs_ended, 1)
        trained_rows = self._epochs.steps_done * self._epochs.options.batch_size
        model, training, head = self._model, self._training, self._head
        is_whole = isinstance(training, Dataset)
        rows = self._total(training.rows) if is_whole else trained_rows // epochs
        copies = 1.0
        if is_whole and not _may_memorise(model, rows):
            distinct = self._total(self._distinct_rows(is_long=epochs > _FEW_EPOCHS))
            rows, copies = distinct, rows / max(distinct, 1)
        may_memorise = _may_memorise(model, rows, copies)
        if self._held and may_memorise and is_whole and not self._parts.is_chosen:
            self._held = self._held.sample(NOISE_ROWS)
            if self._may_have_copies:
                self._held, self._may_have_copies = without_copies(self._held, training), False
        held = [self._held] if self._held else []
        has_held = self._total(sum(x.rows for x in held)) >= _LEAST_HELD_ROWS
        noise, stretch = model.scaler.of_head(head).noise, None
        if head.output.has_fixed_scale:
            recent = [training] if is_whole else (x.of_head(head.number) for x in training.recent)
            parts: Iterable[tuple[Model, Dataset]] = (
                (model, x) for x in (held if has_held else recent)
            )
            factor: Array | float = 1.0 if has_held else _optimism(model, rows)
            if is_final and not has_held and (found := self._measured_optimism(rows)) is not None:
                if np.isfinite(found).all():
                    factor, may_memorise = found, False
                elif folds := self._epochs.cross_validation():
                    parts = [(own, x.of_head(head.number)) for own, x in folds]
                    factor, may_memorise = 1.0, False
                else:
                    may_memorise = True
            # After a short fit the sample is small, so that it adds little to the time.
            most_rows = min(max(trained_rows // 16, NOISE_ROWS // 8), NOISE_ROWS)
            noise = fixed_scale(model, head, parts, most_rows, factor, self._ranks)
        elif is_final and has_held and may_memorise:
            stretch = needed_stretch(model, head, held, self._ranks)
        model.scaler = model.scaler.with_head(
            head, noise=noise, stretch=stretch, is_unvalidated=may_memorise and not has_held
        )

    def _measured_optimism(self, rows: int) -> Array | float | None:
        """Asks the optimizer, if the answer could matter and can be trusted."""
        is_ample = rows > _AMPLE_ROWS_A_PARAMETER * self._model.layout.count
        if is_ample or not self._epochs.has_exact_loss or rows < _LEAST_HELD_ROWS:
            return None
        # A row with a copy is not left out while the copy stays.
        return None if _has_many_copies(self._training) else self._epochs.optimism(self._head)

    def _distinct_rows(self, is_long: bool) -> int:
        """The number of training rows less copies, if that could matter.

        After a short fit, they are counted only if a sample shows many copies.
        """
        data, model = self._training, self._model
        is_ample = data.rows > _AMPLE_ROWS_A_PARAMETER * model.layout.count
        may_count = self._distinct is None and not (is_ample or self._held)
        if may_count and data.rows and (is_long or _has_many_copies(data)):
            self._distinct = Keys(data, model.state).distinct
        return self._distinct or data.rows

    def _total(self, rows: int) -> int:
        return sum(self._ranks.gather(lambda: rows))
