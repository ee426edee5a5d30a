"""The epochs of one rank of many, which exchange gradients at each step or weights now and then."""

from __future__ import annotations

import functools
import time
import zlib

import numpy as np

from ..._data import Array, Dataset
from ..._engine import Model, Optimization
from ..batch_norms import merge_moments
from ..fitting.epochs import MinibatchEpochs
from ..fitting.options import Options
from ..stepper import CALL_SECONDS, batch_bounds
from .communicator import Communicator

# The product of two row counts must fit in 64 bits.
_MOST_ROWS = 3 * 10**9


def own_bounds(global_bounds: Array, shard_rows: list[int], rank: int) -> Array:
    """Returns how many of this rank's rows come before each bound of the global batches.

    Each rank in turn takes its proportion, rounded down, of what the ranks before it left. So every
    batch has exactly its size, and every row is in exactly one.
    """
    left, rows_left = global_bounds, sum(shard_rows)
    for rows in shard_rows[: rank + 1]:
        taken = left * rows // rows_left if rows else np.zeros_like(left)
        left, rows_left = left - taken, rows_left - rows
    return taken


class SharedEpochs(MinibatchEpochs):
    """Every rank makes the same calls of MPI in the same order, whatever goes wrong on one."""

    def __init__(
        self, model: Model, data: Dataset, options: Options, ranks: Communicator, sync_every: int
    ) -> None:
        super().__init__(model, data, options)
        self._ranks, self._sync_every = ranks, sync_every
        shard_rows = ranks.gather(lambda: data.rows)
        if (rows := sum(shard_rows)) > _MOST_ROWS:
            raise ValueError(f"The ranks have more than {_MOST_ROWS:,} training rows in all.")
        self.steps_per_epoch = self.steps_for(rows)
        self.updates_sparsely = options.rule.is_lazy  # all the weights are exchanged anyway
        self._share = data.rows / rows
        self._global_bounds = batch_bounds(
            0, rows, min(options.batch_size, rows), bool(self.batch_norms)
        )
        self._bounds = own_bounds(self._global_bounds, shard_rows, ranks.rank)
        self._batch_rows = max(1, int(np.diff(self._bounds).max()))
        self._span_steps = sync_every  # between two checks that no rank has failed
        # Each BatchNorm exchanges moments in both passes, before the step exchanges its gradient.
        widths = [model.layout.stages[x].width for x in self.batch_norms if sync_every == 1]
        self._moments = np.zeros(1 + 3 * max(widths, default=0))
        self._exchanges_in_step = 1 + 2 * len(widths)
        self._exchanges_due = 0
        self._trained = model.parameters if self.raw_weights is None else self.raw_weights
        self._exchanged = model.zeros() if sync_every == 1 else self._trained
        frozen = [model.layout.parameters[number] for number in self.frozen if sync_every > 1]
        self._frozen_values = [(x, x.view(model.parameters).copy()) for x in frozen]
        shards = ranks.gather(data.fingerprint)
        self._fingerprint = zlib.crc32(repr((shards, options.batch_size, options.shuffle)).encode())

    def rank_seed(self) -> int:
        return self._for_this_rank(self.model.state.seed)

    def _for_this_rank(self, seed: int) -> int:
        return (seed + self._ranks.rank * 0xD1342543DE82EF95) % 2**64

    def fingerprint(self, first_chunk: Dataset) -> int:
        return self._fingerprint

    def make_optimization(self) -> Optimization:
        optimization = super().make_optimization()
        assert optimization.optimizer is not None
        seed = self._for_this_rank(optimization.optimizer.dropout_seed)
        optimization = optimization._replace(
            optimizer=optimization.optimizer._replace(dropout_seed=seed)
        )
        if self._sync_every > 1:
            return optimization
        return optimization._replace(
            gradient=self._exchanged,
            share_gradient=self._exchange,
            share_moments=self._share_moments,
        )

    @property
    def averages_weights(self) -> bool:
        return super().averages_weights or self._sync_every > 1

    def is_sound(self) -> bool:
        """The steps after one rank's failure are worthless on all."""
        return False

    def train_on(self, data: Dataset, order: Array | None, to_skip: int) -> int:
        first, steps = to_skip, len(self._bounds) - 1
        while first < steps and not self.is_out_of_time:
            last = min(first + self._span_steps, steps)
            spans = self._ranks.gather(functools.partial(self._run_span, data, order, first, last))
            seconds, late = zip(*spans, strict=True)
            self.is_out_of_time = any(late)
            if max(seconds) < CALL_SECONDS / 2 and self._span_steps < steps:
                self._span_steps *= 2
            self.steps_done += last - first
            self.after_steps()
            first = last
        self._reconcile()
        return 0

    def _exchange(self) -> None:
        """Sums the next array that is due over all the ranks."""
        self._exchanges_due -= 1
        is_moments = self._exchanges_due % self._exchanges_in_step
        self._ranks.sum(self._moments if is_moments else self._exchanged)

    def _add_up_moments(self, own: Array) -> Array:
        """Sums a vector over the ranks, through the buffer that has one size for all the layers."""
        self._moments[: len(own)], self._moments[len(own) :] = own, 0
        self._exchange()
        return self._moments[: len(own)]

    def _share_moments(self, moments: Array, rows: int, has_variance: bool) -> int:
        """Replaces two rows of means by those of the global batch, and returns its rows."""
        return int(merge_moments(moments, rows, has_variance, self._add_up_moments))

    def _restore_frozen(self, flat: Array) -> None:
        """Undoes the rounding that averaging gave the frozen parameters."""
        for parameter, values in self._frozen_values:
            parameter.view(flat)[...] = values

    def _run_span(
        self, data: Dataset, order: Array | None, first: int, last: int
    ) -> tuple[float, bool]:
        """Takes those steps. Returns their seconds, and whether the time limit has passed."""
        start = time.monotonic()
        self._exchanges_due = -((first - last) // self._sync_every) * self._exchanges_in_step
        try:
            self._run_steps(data, order, first, last)
        finally:
            # The others cannot know yet that this rank has failed.
            while self._exchanges_due > 0:
                self._exchange()
        return time.monotonic() - start, time.monotonic() >= self.options.deadline

    def _run_steps(self, data: Dataset, order: Array | None, first: int, last: int) -> None:
        stepper, bounds = self.stepper_for(data, self._batch_rows), self._bounds[first : last + 1]
        batches = self._global_bounds[first : last + 1] if self._sync_every == 1 else bounds
        settings = self.next_settings(1 / np.maximum(np.diff(batches), 1))
        self.rate, *_, self.dropout_factor = settings[-1].tolist()
        if self._sync_every == 1:
            stepper.run(data, order, bounds, settings, totals=self.totals)
            return
        for at in range(0, last - first, self._sync_every):
            own = bounds[at : at + self._sync_every + 1]
            stepper.run(data, order, own, settings[at:], totals=self.totals)
            self._exchanged *= self._share
            self._exchange()
            self._restore_frozen(self._exchanged)

    def _reconcile(self) -> None:
        """Ends an epoch with the same bits everywhere, even if the ranks' processors differ."""
        model = self.model
        for array in (self._trained, model.state.slots, self.optimization.average):
            if array is not None:
                # SOAP's moments are in each rank's own bases, so they have no mean.
                is_rotated = array is model.state.slots and self.options.rule.longest_side
                if self._sync_every > 1 and array is not self._trained and not is_rotated:
                    array *= self._share
                    self._ranks.sum(array)
                    if array is model.parameters:
                        self._restore_frozen(array)
                self._ranks.copy_from_first(array)
        model.note_change()
