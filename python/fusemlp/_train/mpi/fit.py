"""The training loop of one rank."""

from __future__ import annotations

import functools
import time
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ... import _checks
from ..._data import Array, Dataset
from ..._engine import Model, Optimization, Snapshot, cores
from ...callbacks import Checkpoint
from ...history import History
from ...metrics import Metric
from ...optimizers import QuasiNewton
from ..fit import Fit
from ..options import Options
from ..scoring import Scores
from ..split import Split
from ..stepper import CALL_SECONDS, Stepper, batch_bounds
from . import abort_job_on_uncaught_exception, setup
from .ranks import Ranks, own_bounds


class SharedFit(Fit):
    """Every rank makes the same calls of MPI in the same order, whatever goes wrong on one."""

    def __init__(
        self,
        ranks: Ranks,
        net: Any,
        model: Model,
        parts: Split,
        options: Options,
        sync_every: int,
    ) -> None:
        data, held = parts.training, parts.held
        assert held is not None
        self.ranks = ranks
        self.sync_every = sync_every
        self.shard_rows = setup.balance_weights(ranks, data, "training")
        self.rows = sum(self.shard_rows)
        if self.rows == 0:
            raise ValueError("X has no rows on any rank.")
        has_validation = any(setup.balance_weights(ranks, held, "validation"))
        has_callbacks = any(ranks.gather(lambda: bool(options.callbacks)))
        if ranks.rank > 0:
            options.progress = False
            options.callbacks = [x for x in options.callbacks if not isinstance(x, Checkpoint)]
        super().__init__(net, model, parts._replace(held=held if has_validation else None), options)
        self.updates_sparsely = options.rule.is_lazy  # the exchange costs by all the weights anyway
        self.shows_noise = has_callbacks or "log_loss" in self.watched
        self.history.settings["validation_rows"] = sum(ranks.gather(lambda: held.rows))
        self.global_bounds = batch_bounds(0, self.rows, min(options.batch_size, self.rows))
        self.bounds = own_bounds(self.global_bounds, self.shard_rows, ranks.rank)
        self.most_own_rows = max(1, int(np.diff(self.bounds).max()))  # in one step
        self.span_steps = sync_every  # between two checks that all ranks are well
        self.exchanges_due = 0
        # What the ranks add up: a gradient at each step, or the weights now and then.
        self.trained = model.parameters if self.iterate is None else self.iterate
        self.exchanged = model.zeros() if sync_every == 1 else self.trained
        frozen = [model.layout.parameters[number] for number in self.frozen if sync_every > 1]
        self.frozen_values = [(x, x.view(model.parameters).copy()) for x in frozen]
        shards = ranks.gather(data.fingerprint)
        self.fingerprint = zlib.crc32(repr((shards, options.batch_size, options.shuffle)).encode())

    def _count_steps(self) -> int:
        return -(-self.rows // self.options.batch_size)

    def _own_seed(self, seed: int) -> int:
        return (seed + self.ranks.rank * 0xD1342543DE82EF95) % 2**64

    def _fingerprint(self, first_part: Dataset) -> int:
        return self.fingerprint

    def _optimization(self) -> Optimization:
        optimization = super()._optimization()
        if self.sync_every > 1:
            return optimization
        return optimization._replace(gradient=self.exchanged, share_gradient=self._exchange)

    def _exchange(self) -> None:
        self.exchanges_due -= 1
        self.ranks.sum(self.exchanged)

    def _weigh(self, array: Array) -> Array:
        array *= self.shard_rows[self.ranks.rank] / self.rows
        return array

    def _restore_frozen(self, flat: Array) -> None:
        """The mean of equal numbers can round to another."""
        for parameter, values in self.frozen_values:
            parameter.view(flat)[...] = values

    def _run_span(self, data: Dataset, order: Array | None, first: int, last: int) -> Any:
        """Returns its seconds, and whether time is up."""
        start = time.monotonic()
        self.exchanges_due = -((first - last) // self.sync_every)
        try:
            self._run_steps(self._stepper_for(data, self.most_own_rows), data, order, first, last)
        finally:
            # The others cannot know yet that this rank has failed.
            while self.exchanges_due > 0:
                self._exchange()
        return time.monotonic() - start, time.monotonic() >= self.deadline

    def _run_steps(
        self, stepper: Stepper, data: Dataset, order: Array | None, first: int, last: int
    ) -> None:
        bounds = self.bounds[first : last + 1]
        batches = self.global_bounds[first : last + 1] if self.sync_every == 1 else bounds
        settings = self._settings(1 / np.maximum(np.diff(batches), 1))
        self._rate = float(settings[-1, 0])
        if self.sync_every == 1:
            stepper.run(data, order, bounds, settings, totals=self.totals)
            return
        for at in range(0, last - first, self.sync_every):
            own = bounds[at : at + self.sync_every + 1]
            stepper.run(data, order, own, settings[at:], totals=self.totals)
            self._weigh(self.exchanged)
            self._exchange()
            self._restore_frozen(self.exchanged)

    def _train_on(self, data: Dataset, order: Array | None, to_skip: int) -> int:
        first, steps = to_skip, len(self.bounds) - 1
        while first < steps and not self.is_late:
            last = min(first + self.span_steps, steps)
            spans = self.ranks.gather(functools.partial(self._run_span, data, order, first, last))
            seconds, late = zip(*spans, strict=True)
            self.is_late = any(late)
            if max(seconds) < CALL_SECONDS / 2 and self.span_steps < steps:
                self.span_steps *= 2
            self.steps_done += last - first
            self._show_progress()
            first = last
        self._reconcile()
        return 0

    def _reconcile(self) -> None:
        """Ends an epoch with the same bits everywhere, even if the ranks' processors differ."""
        for array in (self.trained, self.model.state.slots, self.optimization.average):
            if array is not None:
                # Moments in different bases have no mean.
                is_turned = array is self.model.state.slots and self.options.rule.longest_side
                if self.sync_every > 1 and array is not self.trained and not is_turned:
                    self.ranks.sum(self._weigh(array))
                    if array is self.model.parameters:
                        self._restore_frozen(array)
                self.ranks.copy_from_first(array)
        self.model.note_change()

    def _keeps_progress(self, error: BaseException) -> bool:
        """The steps after one rank's failure are worthless on all."""
        return False

    def _mean(self, totals: Callable[[], Any]) -> float:
        return super()._mean(lambda: np.sum(self.ranks.gather(totals), axis=0))

    def _values(self, data: Dataset, metrics: Mapping[str, Metric]) -> dict[str, float]:
        parts = self.ranks.gather_on_first(lambda: Scores.of(self.model, data, metrics))
        return self.ranks.gather(
            lambda: (
                functools.reduce(Scores.plus, parts).values(self.model.layout.output, metrics)
                if parts
                else {}
            )
        )[0]

    def _from_all_ranks(self, work: Callable[[], list[Any]]) -> list[Any]:
        return [x for own in self.ranks.gather(work) for x in own]

    def _run_callbacks(self) -> bool:
        return any(self.ranks.gather(super()._run_callbacks))


def fit_shared(
    comm: Any,
    sync_every: int,
    net: Any,
    model: Model,
    arrays: tuple[Any, ...],
    validation: Any,
    make_options: Callable[[], Options],
) -> History:
    ranks = Ranks(comm)
    abort_job_on_uncaught_exception()
    local: dict[str, Any] = {}

    def describe() -> dict[str, Any]:
        local["options"] = make_options()
        if isinstance(optimizer := local["options"].optimizer, QuasiNewton):
            raise ValueError(
                f"{type(optimizer).__name__} runs in one process. With comm, use SOAP."
            )
        settings = setup.shared_settings(model.layout, local["options"], validation)
        return {**settings, "sync_every": _checks.whole("sync_every", sync_every)}

    setup.require_same(ranks, describe)
    before, share = Snapshot(model), ranks.threads_each()
    try:
        setup.take_first_ranks_state(ranks, model)
        shard = setup.read_shard(ranks, model, arrays, validation, local["options"])
        fit = SharedFit(ranks, net, model, *shard, sync_every)
    except BaseException:
        before.restore()
        raise
    # Each rank's OpenMP runtime would pin its threads to the same first cores.
    with cores.unpinned(), model.runtime.using_threads(share, unbound=cores.is_pinning()):
        return fit.run(before)
