"""The training loop."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from . import _core
from ._core import Array, Method
from ._dataset import Dataset, shuffled
from ._feed import Chunks
from ._options import Options
from ._progress import Progress
from ._state import BLENDS, STEPS, Plateau, Snapshot
from ._stepper import CALL_SECONDS, DivergenceError, Stepper, batch_bounds
from .callbacks import BestWeights, badness
from .history import History
from .metrics import Metric, Scorer, by_name
from .optimizers import SLOTS
from .schedules import Clock, values_of

if TYPE_CHECKING:
    from .network import MLP

# The most steps whose settings are laid out at a time.
_SPAN_STEPS = 2**14
# Dropout and shuffling draw from different streams of the model's seed.
DROPOUT_STREAM = 0x5DEECE66D


class Fit:
    """One call of `MLP.fit`."""

    def __init__(
        self, net: MLP, data: Dataset | Chunks, held: Dataset | None, options: Options
    ) -> None:
        self.net = net
        self.state = net._state
        self.data = data
        self.held = held
        self.options = options
        self.history = History()
        self.start = time.monotonic()
        self.deadline = self.start + (options.time_limit or math.inf)
        self.progress = Progress(options.progress, options.epochs)
        self.best = None if options.stopping is None else BestWeights(options.stopping, net)
        if self.best is not None and held is None:
            raise ValueError("early_stopping needs validation: (X, y), or a fraction such as 0.1.")
        self.watched = by_name([*options.metrics, *options.monitored], net.output)
        self.asked = by_name(options.metrics, net.output)
        self.epoch_steps = self._count_steps()
        self.steps_done = 0  # in this call
        self.is_late = False
        self._rate = math.nan
        self._stepper: Stepper | None = None
        self._span: tuple[tuple[int, int], Array, Array] | None = None

    def _count_steps(self) -> int | None:
        """Of an epoch. Chunks are counted only for a schedule that needs it."""
        options = self.options
        if isinstance(self.data, Dataset):
            return -(-self.data.rows // options.batch_size)
        if self.data.is_one_shot and (options.epochs > 1 or options.is_sized):
            raise ValueError(
                "An iterator of chunks can be read only once, which allows epochs=1 and no Cosine "
                "schedule. Pass a list, or a function that returns a new iterator."
            )
        if self.held is None and self.watched:
            raise ValueError("With chunks, metrics need validation=(X, y).")
        return (
            sum(-(-x.rows // options.batch_size) for x in self.data) if options.is_sized else None
        )

    def run(self) -> History:
        before = Snapshot(self.state)
        try:
            for epoch in range(self.options.epochs):
                try:
                    if epoch == 0:
                        self.method = self._make_method()
                    with self._averaging():
                        loss = self._train_epoch()
                except BaseException as error:
                    self._recover(error, before)
                    raise
                if reason := self._end_epoch(loss):
                    self.history.stopped_by = reason
                    break
        finally:
            if self.best is not None:
                self.best.restore()
            if self._stepper is not None:
                self._stepper.__exit__()
            self.progress.close()
        return self.history

    def _recover(self, error: BaseException, before: Snapshot) -> None:
        """Bad data and divergence leave the model as it was. Other exceptions keep the progress."""
        is_refusal = isinstance(error, ValueError | TypeError | DivergenceError | MemoryError)
        # Ctrl-C may come between a step that diverges and the error that reports it.
        if is_refusal or not np.isfinite(self.state.parameters).all():
            before.restore()
        if isinstance(error, DivergenceError):
            kept = self.history.best_epoch is not None
            raise DivergenceError(
                f"Training diverged in epoch {self.history.epochs + 1}: {error}. Lower the "
                "learning rate, scale the inputs and targets, or set clip_norm. The model "
                + ("has its best epoch's weights." if kept else "is as it was before this call.")
            ) from None

    def _own_seed(self, seed: int) -> int:
        """Processes that share a fit each derive their own."""
        return seed

    def _make_method(self) -> Method:
        options, state = self.options, self.state
        rule = options.optimizer._rule
        if options.average is None:
            state.lead = None
            state.counters[BLENDS] = 0
        monitor = "" if options.plateau is None else options.plateau.monitor
        if monitor != state.plateau.monitor:
            state.plateau = Plateau(monitor)
        return Method(
            rule,
            state.slots_for(SLOTS[rule.name]),
            state.counters,
            self._own_seed(state.seed ^ DROPOUT_STREAM),
            gradient=state.zeros() if options.clip_norm else None,
            clip_norm=options.clip_norm or 0.0,
            max_norm=options.max_norm or 0.0,
            average=state.zeros() if options.average else None,
            average_decay=options.average or 0.0,
        )

    @contextlib.contextmanager
    def _averaging(self) -> Iterator[None]:
        """Between epochs the parameters are the average. Within one, they are what trains."""
        average, state = self.method.average, self.state
        if average is None:
            yield
            return
        average[:] = state.parameters
        try:
            if state.lead is not None:
                state.parameters += state.lead
            yield
        finally:
            with np.errstate(invalid="ignore"):
                state.lead = state.parameters - average
            state.parameters[:] = average

    def _train_epoch(self) -> float:
        cost = weight = 0.0
        for data in [self.data] if isinstance(self.data, Dataset) else self.data:
            part_cost, part_weight = self._train_on(data)
            cost, weight = cost + part_cost, weight + part_weight
            if self.is_late:
                break
        self.state.epochs += 1
        return cost / weight if weight else 0.0

    def _order(self, data: Dataset) -> Array | None:
        if not self.options.shuffle:
            return data.subset
        order = shuffled(data.rows, self._own_seed(self.state.seed), self.state.shuffles)
        self.state.shuffles += 1
        return order if data.subset is None else data.subset[order]

    def _stepper_for(self, data: Dataset, rows: int) -> Stepper:
        key = (data.cost, rows, data.inputs.is_sparse)
        if self._stepper is None or self._stepper.key != key:
            self._stepper = Stepper(self.net._runtime, *key, self.method)
        return self._stepper

    def _train_on(self, data: Dataset) -> tuple[float, float]:
        """One pass. Returns the sums of the costs and of the weights of the rows that it met."""
        batch_rows = min(self.options.batch_size, data.rows)
        stepper = self._stepper_for(data, batch_rows)
        order = self._order(data)
        costs = []
        met = 0
        while met < data.rows and not self.is_late:
            span = (met, min(met + _SPAN_STEPS * batch_rows, data.rows))
            if self._span is None or self._span[0] != span or not self.options.is_constant:
                bounds = batch_bounds(*span, batch_rows)
                self._span = span, bounds, self._settings(1 / (bounds[1:] - bounds[:-1]))
            _, bounds, settings = self._span
            reports = stepper.run(data, order, bounds, settings, self._goes_on, self._seconds)
            costs.append(float(reports[:, 0].sum()))
            met = int(bounds[len(reports)])
            self._rate = float(settings[len(reports) - 1, _core.RATE])
        if data.weights is None:
            return sum(costs), met
        weights = data.weights[slice(met) if order is None else order[:met]]
        return sum(costs), float(weights.sum(dtype=np.float64))

    def _settings(self, gradient_scale: Array) -> Array:
        """A row for each of the next steps."""
        options, optimizer = self.options, self.options.optimizer
        ahead = np.arange(len(gradient_scale))
        step_share = 1 / ((self.epoch_steps or 1) * options.epochs)
        clock = Clock(
            step=self.state.counters[STEPS] + ahead,
            epoch=self.state.epochs,
            progress=(self.steps_done + ahead) * step_share,
            step_share=step_share,
            plateaus=self.state.plateau.cuts,
        )
        table = np.empty((len(ahead), _core.SETTINGS))
        table[:, _core.RATE] = values_of("lr", optimizer.lr, clock)
        table[:, _core.MOMENTUM] = values_of("momentum", optimizer._momentum, clock, below=1)
        table[:, _core.L1] = options.l1
        table[:, _core.L2] = options.l2
        table[:, _core.DECAY] = values_of("weight_decay", options.weight_decay, clock)
        table[:, _core.GRADIENT_SCALE] = gradient_scale
        table[:, _core.DROPOUT_FACTOR] = values_of("dropout", options.dropout_factor, clock)
        return table

    def _seconds(self) -> float:
        return min(CALL_SECONDS, self.deadline - time.monotonic())

    def _goes_on(self, steps: int) -> bool:
        self.steps_done += steps
        self._show_progress()
        self.is_late = time.monotonic() >= self.deadline
        return not self.is_late

    def _mean_cost(self, data: Dataset) -> float:
        return self.net._runtime.total_cost(data) / data.total_weight()

    def _measure(self, data: Dataset, metrics: dict[str, Metric]) -> dict[str, float]:
        scorer = Scorer(self.net._runtime, data)
        return {name: scorer.measure(metric) for name, metric in metrics.items()}

    def _record(self, loss: float) -> None:
        history = self.history
        latest = {"loss": loss}
        on_training = self.watched if self.held is None else self.asked
        if on_training and isinstance(self.data, Dataset):
            for name, value in self._measure(self.data, on_training).items():
                history.metrics.setdefault(name, []).append(value)
        if self.held is not None:
            latest["validation_loss"] = self._mean_cost(self.held)
            history.validation_loss.append(latest["validation_loss"])
        if self.held is not None and self.watched:
            for name, value in self._measure(self.held, self.watched).items():
                history.validation_metrics.setdefault(name, []).append(value)
        history.loss.append(loss)
        history.learning_rate.append(self._rate)
        history.seconds.append(time.monotonic() - self.start)
        self._show_progress(**latest)

    def _show_progress(self, **latest: float) -> None:
        done = self.steps_done / self.epoch_steps if self.epoch_steps else self.history.epochs
        self.progress.show(done, **latest)

    def _watch_plateau(self) -> None:
        rule, memory = self.options.plateau, self.state.plateau
        if rule is None:
            return
        value = badness(self.history, rule.monitor)
        memory.waited += 1
        if value < (math.inf if memory.best is None else memory.best - rule.min_delta):
            memory.best, memory.waited = value, 0
        elif memory.waited >= rule.patience:
            memory.cuts, memory.waited = memory.cuts + 1, 0

    def _run_callbacks(self) -> bool:
        answers = [callback(self.net, self.history) for callback in self.options.callbacks]
        return any(answer is True or answer is np.True_ for answer in answers)

    def _end_epoch(self, loss: float) -> str:
        """Returns why training should stop, if it should."""
        self._record(loss)
        self._watch_plateau()
        stalled = self.best is not None and self.best.is_stalled(self.history)
        if self._run_callbacks():
            return "callback"
        return "early_stopping" if stalled else "time_limit" if self.is_late else ""
