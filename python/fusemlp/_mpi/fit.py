"""The training loop of one rank."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _checks, _core
from .._core import Array, Method
from .._dataset import Dataset
from .._fit import Fit
from .._options import Options
from .._state import Snapshot
from .._stepper import CALL_SECONDS, Stepper, batch_bounds
from ..callbacks import Checkpoint
from ..history import History
from ..metrics import Metric, Scorer
from . import abort_job_on_uncaught_exception, setup
from .group import Group, own_bounds

if TYPE_CHECKING:
    from ..network import MLP


class _GatheredScorer(Scorer):
    """Measures the rows of all ranks together, from their linear outputs."""

    def __init__(self, group: Group, net: MLP, data: Dataset) -> None:
        super().__init__(net._runtime, data)

        def own() -> tuple[Array, ...] | None:
            if data.rows == 0:
                return None
            weights = np.ones(data.rows) if self._weights is None else self._weights
            return self._y, weights, net._runtime.values(data.inputs, subset=data.subset)

        parts = [part for part in group.gather(own) if part is not None]
        self._y, self._weights, self._outputs = map(np.concatenate, zip(*parts, strict=True))

    def _values(self, finish: Callable[[Array], Array]) -> Array:
        return finish(self._outputs)


class SharedFit(Fit):
    """Every rank makes the same calls of MPI in the same order, whatever goes wrong on one."""

    def __init__(
        self,
        group: Group,
        net: MLP,
        data: Dataset,
        held: Dataset,
        options: Options,
        sync_every: int,
    ) -> None:
        self.group = group
        self.sync_every = sync_every
        self.shard_rows = setup.balance_weights(group, data, "training")
        self.rows = sum(self.shard_rows)
        if self.rows == 0:
            raise ValueError("X has no rows on any rank.")
        has_validation = any(setup.balance_weights(group, held, "validation"))
        if group.rank > 0:
            options.progress = False
            options.callbacks = [x for x in options.callbacks if not isinstance(x, Checkpoint)]
        super().__init__(net, data, held if has_validation else None, options)
        self.global_bounds = batch_bounds(0, self.rows, min(options.batch_size, self.rows))
        self.bounds = own_bounds(self.global_bounds, self.shard_rows, group.rank)
        self.most_own_rows = max(1, int(np.diff(self.bounds).max()))  # in one step
        self.span_steps = sync_every  # between two checks that all ranks are well
        self.exchanges_due = 0
        # What the ranks add up: a gradient at each step, or the weights now and then.
        self.exchanged = self.state.zeros() if sync_every == 1 else self.state.parameters

    def _count_steps(self) -> int:
        return -(-self.rows // self.options.batch_size)

    def _own_seed(self, seed: int) -> int:
        return (seed + self.group.rank * 0xD1342543DE82EF95) % 2**64

    def _make_method(self) -> Method:
        method = super()._make_method()
        if self.sync_every > 1:
            return method
        return method._replace(gradient=self.exchanged, share_gradient=self._exchange)

    def _exchange(self) -> None:
        self.exchanges_due -= 1
        self.group.sum(self.exchanged)

    def _weigh(self, array: Array) -> Array:
        array *= self.shard_rows[self.group.rank] / self.rows
        return array

    def _run_span(self, data: Dataset, order: Array | None, first: int, last: int) -> Any:
        """Returns the cost and weight of its rows, its seconds, and whether time is up."""
        start = time.monotonic()
        self.exchanges_due = -((first - last) // self.sync_every)
        try:
            stepper = self._stepper_for(data, self.most_own_rows)
            cost = self._run_steps(stepper, data, order, first, last)
        finally:
            # The others cannot know yet that this rank has failed.
            while self.exchanges_due > 0:
                self._exchange()
        met = slice(self.bounds[first], self.bounds[last])
        weight = met.stop - met.start
        if data.weights is not None:
            weight = data.weights[met if order is None else order[met]].sum(dtype=np.float64)
        return cost, float(weight), time.monotonic() - start, time.monotonic() >= self.deadline

    def _run_steps(
        self, stepper: Stepper, data: Dataset, order: Array | None, first: int, last: int
    ) -> float:
        bounds = self.bounds[first : last + 1]
        batches = self.global_bounds[first : last + 1] if self.sync_every == 1 else bounds
        settings = self._settings(1 / np.maximum(np.diff(batches), 1))
        self._rate = float(settings[-1, _core.RATE])
        if self.sync_every == 1:
            return float(stepper.run(data, order, bounds, settings)[:, 0].sum())
        cost = 0.0
        for at in range(0, last - first, self.sync_every):
            own = bounds[at : at + self.sync_every + 1]
            cost += float(stepper.run(data, order, own, settings[at:])[:, 0].sum())
            self._weigh(self.exchanged)
            self._exchange()
        return cost

    def _train_on(self, data: Dataset) -> tuple[float, float]:
        order = self._order(data)
        cost = weight = 0.0
        first, steps = 0, len(self.bounds) - 1
        while first < steps and not self.is_late:
            last = min(first + self.span_steps, steps)
            spans = self.group.gather(lambda: self._run_span(data, order, first, last))  # noqa: B023
            costs, weights, seconds, late = zip(*spans, strict=True)
            cost, weight, self.is_late = cost + sum(costs), weight + sum(weights), any(late)
            if max(seconds) < CALL_SECONDS / 2 and self.span_steps < steps:
                self.span_steps *= 2
            self.steps_done += last - first
            self._show_progress()
            first = last
        self._reconcile()
        return cost, weight

    def _reconcile(self) -> None:
        """Ends an epoch with the same bits everywhere, even if the ranks' processors differ."""
        for array in (self.state.parameters, self.state.slots, self.method.average):
            if array is not None and array.size:
                if self.sync_every > 1 and array is not self.state.parameters:
                    self.group.sum(self._weigh(array))
                self.group.copy_from_first(array)

    def _recover(self, error: BaseException, before: Snapshot) -> None:
        """The steps after one rank's failure are worthless on all."""
        before.restore()
        super()._recover(error, before)

    def _mean_cost(self, data: Dataset) -> float:
        def own() -> tuple[float, float]:
            return self.net._runtime.total_cost(data), data.total_weight()

        costs, weights = zip(*self.group.gather(own), strict=True)
        return float(sum(costs) / sum(weights))

    def _measure(self, data: Dataset, metrics: dict[str, Metric]) -> dict[str, float]:
        scorer = _GatheredScorer(self.group, self.net, data)
        return self.group.gather(lambda: {x: scorer.measure(metrics[x]) for x in metrics})[0]

    def _run_callbacks(self) -> bool:
        return any(self.group.gather(super()._run_callbacks))


def fit_shared(
    comm: Any,
    sync_every: int,
    net: MLP,
    arrays: tuple[Any, ...],
    validation: Any,
    make_options: Callable[[], Options],
) -> History:
    group = Group(comm)
    abort_job_on_uncaught_exception()
    local: dict[str, Any] = {}

    def describe() -> dict[str, Any]:
        local["options"] = make_options()
        settings = setup.shared_settings(net, local["options"], validation)
        return {**settings, "sync_every": _checks.whole("sync_every", sync_every)}

    def read() -> None:
        local["data"], local["held"] = setup.read_shard(net, arrays, validation)

    setup.require_same(group, describe)
    before, threads, share = Snapshot(net._state), net._threads, group.threads_each()
    try:
        setup.take_first_ranks_state(group, net)
        group.gather(read)
        fit = SharedFit(group, net, **local, sync_every=sync_every)
    except BaseException:
        before.restore()
        raise
    del before
    try:
        net.threads = threads or share
        return fit.run()
    finally:
        net.threads = threads
