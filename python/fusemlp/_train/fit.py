"""The training loop."""

from __future__ import annotations

import dataclasses
import math
import time
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._data import Array, Dataset
from .._engine import (
    Model,
    OpenEpoch,
    Optimization,
    Patience,
    Plateau,
    Slots,
    Snapshot,
    TrainerSpec,
    special,
    unaveraged,
)
from ..errors import DivergenceError
from ..history import History
from ..metrics import Metric, badness, by_name
from ..optimizers import QuasiNewton
from ..schedules import Clock
from .chunks import Chunks
from .constant import fall_back_on_a_constant
from .early_stopper import EarlyStopper
from .holdout import probes_of, remembered
from .options import Options
from .progress import Progress
from .scoring import Scores
from .split import Split
from .spread import Spread
from .stepper import CALL_SECONDS, Stepper, batch_bounds

# The most steps whose settings are laid out at a time.
_SPAN_STEPS = 2**14
_SAMPLE_ROWS = 512
_SAFE_RATE = 0.1


class Fit:
    """One call of `MLP.fit`. `net` is only what the callbacks get."""

    def __init__(self, net: Any, model: Model, parts: Split, options: Options) -> None:
        self.net = net
        self.model = model
        self.parts = parts
        self.data: Dataset | Chunks = parts.training
        self.held = held = parts.held
        self.options = options
        self.history = History()
        self.start = options.start
        self.deadline = self.start + (options.time_limit or math.inf)
        self.progress = Progress(options.progress, options.epochs)
        if options.stopping is not None and held is None and options.auto_schedule is None:
            raise ValueError("early_stopping needs validation: (X, y), or a fraction such as 0.1.")
        self.history.settings = options.described(0 if held is None else held.rows)
        self.history.settings["outliers"] = list(parts.outliers)
        self.spread = Spread(model, parts, self._from_all_ranks)
        self.stopper = EarlyStopper(model, options, self.history)
        self._own_loss = math.nan  # of the last epoch, in the units that training lowers
        self.watched = by_name([*options.metrics, *options.monitored], model.layout.output)
        self.asked = by_name(options.metrics, model.layout.output)
        self.shows_noise = bool(options.callbacks) or "log_loss" in self.watched  # after each epoch
        self.frozen = model.layout.frozen(options.freeze)
        if len(self.frozen) == len(model.layout.parameters):
            raise ValueError("freeze leaves no parameter to train.")
        # With an average, that goes to the parameters and this is what trains.
        self.iterate = model.zeros() if options.average else None
        self.epoch_steps = self._count_steps()
        self.updates_sparsely = options.updates_sparsely(model.layout)
        self.steps_done = 0  # in this call
        self.is_late = False
        self._rate = math.nan
        self._latest_part = self.data if isinstance(self.data, Dataset) else None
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

    def run(self, before: Snapshot) -> History:
        self._is_new = before.was_untrained
        try:
            for epoch in range(self.options.epochs):
                try:
                    if epoch == 0:
                        self._begin()
                    if (losses := self._train_epoch()) is None:
                        self.history.stopped_by = "converged"
                        break
                    if self.is_late or epoch == self.options.epochs - 1:
                        self._check_last_step()
                except BaseException as error:
                    self._recover(error, before)
                    raise
                if reason := self._end_epoch(losses):
                    self.history.stopped_by = reason
                    break
            if self._stepper is not None:
                self._stepper.__exit__()
            if self.options.auto_schedule is not None and not self._loss_is_exact:
                self.stopper.best.verify(self._sampled_loss)
        finally:
            self._stepper = None
            if self.model.state.epoch is not None:
                self.model.state = self.model.state.at_rest(self.model.parameters)
            self.stopper.finish()
            self.progress.close()
        if self.is_late and self._is_new and self._latest_part:
            part, join = self._latest_part, self._from_all_ranks
            if fall_back_on_a_constant(self.model, part, self.frozen, self._sampled_loss, join):
                self.history.best_epoch = None
        self._estimate_noise()
        return self.history

    def _recover(self, error: BaseException, before: Snapshot) -> None:
        """Bad data and divergence leave the model as it was. Other exceptions keep the progress."""
        if isinstance(error, DivergenceError):
            self.stopper.best.verify(self._sampled_loss)
            raise self.stopper.diverged(self.net, error, before) from None
        if not self._keeps_progress(error):
            self.stopper.go_back(before)

    @property
    def _loss_is_exact(self) -> bool:
        """Whether an epoch's loss is that of its final weights, as a running mean is not."""
        return self.held is not None or isinstance(self.options.optimizer, QuasiNewton)

    def _sampled_loss(self) -> float:
        """The present weights' loss on some validation rows, or else on recent training rows."""
        assert self._latest_part is not None
        rows = (self.held or self._latest_part).sample(_SAMPLE_ROWS)
        return self._held_loss(rows, as_trained=True)

    def _check_last_step(self) -> None:
        """No later step would notice that it left finite weights whose outputs overflow."""
        is_known = self._loss_is_exact and math.isfinite(self._own_loss)
        # Adam and SOAP move a weight by about their rate, whatever the gradient.
        is_bounded = self.options.rule.beta2 > 0 and self._rate <= _SAFE_RATE
        if is_known or is_bounded or self.model.layout.output.engine_cost.is_external:
            return
        assert self._latest_part is not None
        if not math.isfinite(self._held_loss(self._latest_part.sample(_SAMPLE_ROWS // 8))):
            raise DivergenceError("the last step made the loss NaN or infinite")

    def _keeps_progress(self, error: BaseException) -> bool:
        if isinstance(error, ValueError | TypeError | MemoryError):
            return False
        # Ctrl-C may come between a step that diverges and the error that reports it.
        trained = self.model.parameters, self.iterate, self.model.state.slots
        return all(x is None or np.isfinite(x).all() for x in trained)

    def _estimate_noise(self) -> None:
        trained_rows = self.steps_done * self.options.batch_size
        self.spread.estimate(trained_rows, max(self.history.epochs, 1))

    def _from_all_ranks(self, work: Callable[[], list[Any]]) -> list[Any]:
        """What work() gives in each of the processes that share the fit, joined."""
        return work()

    def _remember_rows(self, first_part: Dataset) -> None:
        """So that later fits do not validate on them. The number of rows in chunks is not known."""
        seed, count = self.model.state.seed, first_part.rows if first_part is self.data else 2**40
        shards = self._from_all_ranks(lambda: [(probes_of(first_part, seed), count)])
        probes, rows = [x for own, _ in shards for x in own], sum(x for _, x in shards)
        self.model.state = remembered(self.model.state, probes, rows, self.parts.floors)

    def _own_seed(self, seed: int) -> int:
        """Processes that share a fit each derive their own."""
        return seed

    def _offer_start(self) -> None:
        """A fit that chooses when to stop never leaves a trained model worse than it found it."""
        if (
            self.options.stopping is None
            and self.options.auto_schedule
            and self.held
            and not self._is_new
        ):
            loss = self._held_loss(self.held, as_trained=True)
            # Weights that were only given may be random, so a near tie goes to a trained epoch.
            self.stopper.best.offer(loss if self.model.state.steps else loss + 0.02 * abs(loss))

    def _begin(self) -> None:
        """Makes the state fit these options."""
        model, options = self.model, self.options
        self._offer_start()
        if options.epochs > 1:
            self.stopper.best.keep_as_fallback()
        state = options.started(model.state_with_slots(Slots.of(options.rule)))
        if options.average is None:
            state = state.without_average()
        monitor = "" if options.plateau is None else options.plateau.monitor
        if monitor != state.plateau.monitor:
            state = state._replace(plateau=Plateau(monitor))
        model.state = state
        if state.is_epoch_complete and state.epoch is not None:
            # It was stopped after its last step, so a plateau has yet to be judged.
            is_same = isinstance(self.data, Dataset) and self._resumes(self._fingerprint(self.data))
            self._close_epoch(self._measure(self._losses()) if is_same and monitor else None)
        self.optimization = self._optimization()

    def _optimization(self) -> Optimization:
        model, options = self.model, self.options
        optimizer = options.engine_optimizer(model)
        return Optimization(
            optimizer._replace(dropout_seed=self._own_seed(optimizer.dropout_seed)),
            gradient=model.zeros() if options.stores_gradient else None,
            average=model.parameters if options.average else None,
            average_decay=options.average or 0.0,
            touched=model.touched_mask() if self.updates_sparsely else None,
        )

    def _fingerprint(self, first_part: Dataset) -> int | Callable[[], int]:
        batches = repr(
            (min(self.options.batch_size, first_part.rows), self.options.shuffle, self.epoch_steps)
        ).encode()

        def work_out() -> int:
            return zlib.crc32(batches, first_part.fingerprint())

        # A chunk must not be held, and its arrays may be filled again.
        return work_out if first_part is self.data else work_out()

    def _resumes(self, fingerprint: int | Callable[[], int]) -> bool:
        epoch = self.model.state.epoch
        return epoch is not None and epoch.identity() == (
            fingerprint() if callable(fingerprint) else fingerprint
        )

    def _open_epoch(self, first_part: Dataset) -> int:
        """Returns the steps that it has taken already, if an earlier call began it."""
        model, state = self.model, self.model.state
        fingerprint = self._fingerprint(first_part)
        if state.epoch is not None and self._resumes(fingerprint):
            epoch = state.epoch._replace(totals=state.epoch.totals.copy())
        else:
            epoch = OpenEpoch(
                fingerprint, state.steps, state.shuffles, self.epoch_steps, np.zeros(2)
            )
        if self.iterate is not None:
            unaveraged(model.parameters, state.iterate, state.lead, self.iterate)
            for number in self.frozen:
                view = model.layout.parameters[number].view
                view(self.iterate)[...] = view(model.parameters)
        model.state = state._replace(
            epoch=epoch, shuffles=epoch.first_shuffle, iterate=self.iterate, lead=None
        )
        self.totals = epoch.totals
        return state.steps - epoch.first_step

    def _train_epoch(self) -> History | None:
        """Returns its losses, or None if no step lowers the cost."""
        to_skip = None
        for part in [self.data] if isinstance(self.data, Dataset) else self.data:
            if to_skip is None:
                if not self.history.epochs:
                    self._remember_rows(part)
                to_skip = self._open_epoch(part)
                self.steps_done += to_skip
            self._latest_part = part
            to_skip = self._train_on(part, self._order(part), to_skip)
            if self.is_late:
                break
        return self._losses()

    def _order(self, data: Dataset) -> Array | None:
        if not self.options.shuffle:
            return data.subset
        state = self.model.state
        order = special.shuffled(data.rows, self._own_seed(state.seed), state.shuffles)
        self.model.state = state._replace(shuffles=state.shuffles + 1)
        return order if data.subset is None else data.subset[order]

    def _stepper_for(self, data: Dataset, rows: int) -> Stepper:
        spec = TrainerSpec(
            data.cost,
            rows,
            data.inputs.is_sparse,
            False,
            self.frozen,
            self.iterate,
            self.updates_sparsely,
        )
        if self._stepper is None or self._stepper.spec[:3] != spec[:3]:
            self._stepper = Stepper(self.model, spec, self.optimization)
        return self._stepper

    def _train_on(self, data: Dataset, order: Array | None, to_skip: int) -> int:
        """One pass, less its first steps. Returns how many are left to skip."""
        batch_rows = min(self.options.batch_size, data.rows)
        stepper = self._stepper_for(data, batch_rows)
        for first in range(to_skip * batch_rows, data.rows, _SPAN_STEPS * batch_rows):
            span = (first, min(first + _SPAN_STEPS * batch_rows, data.rows))
            if self._span is None or self._span[0] != span or self.options.schedules:
                bounds = batch_bounds(*span, batch_rows)
                self._span = span, bounds, self._settings(1 / (bounds[1:] - bounds[:-1]))
            _, bounds, settings = self._span
            done = stepper.run(
                data,
                order,
                bounds,
                settings,
                totals=self.totals,
                goes_on=self._goes_on,
                seconds=self._seconds,
            )
            self._rate = float(settings[done - 1, 0])
            if self.is_late:
                break
        return max(to_skip + data.rows // -batch_rows, 0)

    def _settings(self, gradient_scale: Array) -> Array:
        """A row for each of the next steps."""
        state, ahead = self.model.state, np.arange(len(gradient_scale))
        step_share = 1 / ((self.epoch_steps or 1) * self.options.epochs)
        progress = (self.steps_done + ahead) * step_share
        clock = Clock(
            state.steps + ahead,
            state.epochs,
            progress,
            step_share,
            state.plateau.cuts,
            state.starts or {},
        )
        return self.options.table(clock, gradient_scale)

    def _seconds(self) -> float:
        return min(CALL_SECONDS, self.deadline - time.monotonic())

    def _goes_on(self, steps: int) -> bool:
        self.steps_done += steps
        self._show_progress()
        self.is_late = time.monotonic() >= self.deadline
        return not self.is_late

    def _show_progress(self, **latest: float) -> None:
        done = self.steps_done / self.epoch_steps if self.epoch_steps else self.history.epochs
        self.progress.show(done, **latest)

    def _mean(self, totals: Callable[[], Any]) -> float:
        cost, weight = totals()
        return float(cost / weight) if weight else 0.0

    def _values(self, data: Dataset, metrics: Mapping[str, Metric]) -> dict[str, float]:
        return Scores.of(self.model, data, metrics).values(self.model.layout.output, metrics)

    def _losses(self) -> History:
        """Of the open epoch, as a history of it alone."""
        epoch = self.model.state.epoch
        assert epoch is not None
        return self._with_held_loss(self._mean(lambda: epoch.totals))

    def _with_held_loss(self, training_loss: float) -> History:
        self._own_loss, held = training_loss, self.held
        record = History([self.model.runtime.reported(self._own_loss)])
        if held is not None:
            self._own_loss = self._held_loss(held)
            record.validation_loss = [self.model.runtime.reported(self._own_loss)]
            if self.options.auto_schedule is not None and held.cost.as_trained() != held.cost:
                self._own_loss = self._held_loss(held, as_trained=True)
        return record

    def _held_loss(self, held: Dataset, as_trained: bool = False) -> float:
        """The reported loss heeds little but the largest of several targets, and training all."""
        data = dataclasses.replace(held, cost=held.cost.as_trained()) if as_trained else held
        return self._mean(lambda: (self.model.runtime.total_cost(data), held.total_weight()))

    def _measure(self, record: History) -> History:
        on_training = self.watched if self.held is None else self.asked
        if on_training and isinstance(self.data, Dataset):
            record.metrics = {name: [x] for name, x in self._values(self.data, on_training).items()}
        if self.held is not None and self.watched:
            values = self._values(self.held, self.watched)
            record.validation_metrics = {name: [x] for name, x in values.items()}
        return record

    def _close_epoch(self, record: History | None) -> None:
        state, rule = self.model.state, self.options.plateau
        monitor, patience, cuts = state.plateau
        if rule is not None and record is not None:
            patience = patience.after(badness(monitor, record.latest(monitor)), rule.min_delta)
            if patience.waited >= rule.patience:
                patience, cuts = Patience(patience.best), cuts + 1
        lead = state.lead
        if lead is None and state.iterate is not None:
            lead = state.iterate - self.model.parameters
        self.model.state = state._replace(
            epochs=state.epochs + 1,
            epoch=None,
            iterate=None,
            lead=lead,
            plateau=Plateau(monitor, patience, cuts),
        )

    def _run_callbacks(self) -> bool:
        answers = [callback(self.net, self.history) for callback in self.options.callbacks]
        return any(answer is True or answer is np.True_ for answer in answers)

    def _end_epoch(self, record: History) -> str:
        """Returns why training should stop, if it should."""
        if self.shows_noise:
            self._estimate_noise()
        self._close_epoch(self._measure(record))
        if not (self.parts.is_unseen or self.parts.is_asked_for or self.options.stopping):
            # These rows still tell when to stop, but their loss is no measure of the model.
            record.validation_loss, record.validation_metrics = [], {}
        record.learning_rate, record.seconds = [self._rate], [time.monotonic() - self.start]
        self.history._extend(record)
        curves = {"loss": record.loss, "validation_loss": record.validation_loss}
        self._show_progress(**{name: curve[0] for name, curve in curves.items() if curve})
        stalled = self.stopper.is_stalled(self._own_loss, self._loss_is_exact)
        if self._run_callbacks():
            return "callback"
        return "early_stopping" if stalled else "time_limit" if self.is_late else ""
