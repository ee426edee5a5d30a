"""The loop of `MLP.fit`: trains, measures and judges one epoch after another."""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np

from ..._data import Dataset
from ..._engine import Patience, Plateau, Region, Snapshot
from ...errors import DivergenceError
from ...history import History
from ...metrics import as_loss
from ..batch_norms import StatisticsMeasurer
from ..progress import Progress
from .constant import fall_back_on_a_constant
from .early_stopper import EarlyStopper
from .epochs import Epochs
from .evaluation import Evaluation
from .holdout import remember_rows
from .noise import NoiseEstimator
from .ranks import Ranks
from .split import Split

# At up to this rate, one step of Adam or SOAP cannot make the outputs overflow.
_SAFE_RATE = 0.1
_CHECKED_ROWS = 64


class Fit:
    """One call of `MLP.fit`. Callbacks get `net`, and steps change only `region`."""

    def __init__(
        self, net: Any, parts: Split, epochs: Epochs, ranks: Ranks, region: Region
    ) -> None:
        self._net, self._parts, self._epochs, self._ranks = net, parts, epochs, ranks
        self._model, self._options = model, options = epochs.model, epochs.options
        if options.stopping is not None and parts.held is None and options.auto_schedule is None:
            raise ValueError("early_stopping needs validation: (X, y), or a fraction such as 0.1.")
        self._bounds = options.bounds_for(model)
        needs_noise = any(getattr(x, "needs_noise", True) for x in options.callbacks)
        shards = ranks.gather(lambda: (parts.held.rows if parts.held else 0, needs_noise))
        held_rows, need_noise = zip(*shards, strict=True)
        self._history = History(settings=options.described(sum(held_rows), parts.outliers))
        if epochs.has_exact_loss:
            self._history.settings["batch_size"] = parts.training.rows
        self._evaluation = Evaluation(epochs, parts.held, ranks)
        self._stopper = EarlyStopper(model, options, self._history, region)
        real = [x for x in model.layout.heads if x.output.location_outputs is not None]
        self._noises = [NoiseEstimator(head, epochs, parts, ranks) for head in real]
        has_log_loss = any("log_loss" in x for x in self._evaluation.metrics)
        self._needs_noise_each_epoch = any(need_noise) or has_log_loss
        # BatchNorm's running statistics suit neither averaged weights nor a fit of a few steps.
        measures = epochs.batch_norms and (epochs.averages_weights or options.auto_schedule)
        self._measurer = None
        if measures and isinstance(epochs.data, Dataset):
            self._measurer = StatisticsMeasurer(model, epochs.data, epochs.frozen, ranks.gather)
        self._progress = Progress(options.progress, options.epochs)
        epochs.after_steps = self._show_progress

    def run(self, before: Snapshot) -> History:
        """Trains. On bad data or divergence, it puts the model back as it was `before`."""
        model, epochs, history = self._model, self._epochs, self._history
        try:
            history.stopped_by = self._run_epochs(before)
            epochs.release()
            if self._options.auto_schedule is not None and not self._evaluation.is_exact:
                self._stopper.best.verify(self._evaluation.sampled_loss)
        finally:
            epochs.after_steps = lambda: None  # so that no cycle of references holds the data
            if model.state.epoch is not None:
                model.state = model.state.at_rest(model.parameters)
            self._stopper.finish()
            self._progress.close()
        if self._bounds:  # A mean of weights can round past a bound, and a callback can edit them.
            self._bounds.enforce()
        loss = self._evaluation.sampled_loss
        is_unfinished = epochs.is_out_of_time and before.was_untrained
        if is_unfinished and fall_back_on_a_constant(epochs, loss, self._ranks, self._bounds):
            history.best_epoch = None
        for noise in self._noises:
            noise.estimate(history.epochs, is_final=True)
        return history

    def _run_epochs(self, before: Snapshot) -> str:
        """Returns why training ended."""
        for epoch in range(self._options.epochs):
            try:
                if epoch == 0:
                    self._begin(before.was_untrained)
                if (totals := self._epochs.run(self._remember_rows)) is None:
                    return "converged"
                if self._measurer:
                    self._measurer.measure(self._epochs.dropout_factor)
                record, loss = self._evaluation.losses(totals)
                if self._epochs.is_out_of_time or epoch == self._options.epochs - 1:
                    self._check_last_step(loss)
            except BaseException as error:
                self._recover(error, before)
                raise
            if reason := self._end_epoch(record, loss):
                return reason
        return "epochs"

    def _begin(self, is_untrained: bool) -> None:
        options, evaluation, best = self._options, self._evaluation, self._stopper.best
        # Weights outside the bounds must not be returned to, nor be part of a moving average.
        is_within_bounds = self._bounds is None or self._bounds.are_met()
        if not is_within_bounds:
            self._model.state = self._model.state.without_average()
        # A fit that chooses when to stop never leaves a trained model worse than it found it.
        may_keep = is_within_bounds and not (options.stopping or is_untrained)
        if options.auto_schedule and may_keep and evaluation.held:
            loss = evaluation.judged_loss()
            # Weights that were only given may be random, so a near tie goes to a trained epoch.
            best.offer(loss if self._model.state.steps else loss + 0.02 * abs(loss))
        if is_within_bounds and options.epochs > 1 and not self._epochs.has_exact_loss:
            best.keep_as_fallback()
        self._epochs.begin_fit()
        if self._model.state.is_epoch_complete and not self._epochs.has_exact_loss:
            # An earlier call was stopped after the epoch's last step, but before it was judged.
            totals = self._epochs.totals_of_unclosed_epoch() if options.plateau else None
            record = None if totals is None else evaluation.losses(totals)[0]
            self._epochs.end_epoch(self._plateau_after(record and evaluation.add_metrics(record)))

    def _remember_rows(self, first_chunk: Dataset) -> None:
        if not self._history.epochs:
            is_whole = first_chunk is self._epochs.data
            remember_rows(
                self._model, first_chunk, is_whole, self._parts.floors, self._ranks.gather
            )

    def _check_last_step(self, loss: float) -> None:
        """Raises if the last step left finite weights whose outputs overflow."""
        is_known = self._evaluation.is_exact and math.isfinite(loss)
        rate = self._epochs.rate * max((1, *self._options.rate_factors.values()))
        is_bounded = self._options.rule.beta2 > 0 and rate <= _SAFE_RATE
        if is_known or is_bounded or self._model.layout.output.engine_cost.is_external:
            return
        if not math.isfinite(self._evaluation.sampled_loss(_CHECKED_ROWS, on_training=True)):
            raise DivergenceError("the last step made the loss NaN or infinite")

    def _recover(self, error: BaseException, before: Snapshot) -> None:
        """Bad data and divergence leave the model as it was. Other exceptions keep the progress."""
        if isinstance(error, DivergenceError):
            self._stopper.best.verify(self._evaluation.sampled_loss)
            raise self._stopper.diverged(self._net, error, before) from None
        if isinstance(error, ValueError | TypeError | MemoryError) or not self._epochs.is_sound():
            self._stopper.go_back(before)

    def _plateau_after(self, record: History | None) -> Plateau:
        """Returns the memory of an `OnPlateau` schedule after an epoch with that record."""
        rule, (monitor, patience, cuts) = self._options.plateau, self._model.state.plateau
        if rule is not None and record is not None:
            patience = patience.after(as_loss(monitor, record.latest(monitor)), rule.min_delta)
            if patience.waited >= rule.patience:
                patience, cuts = Patience(patience.best), cuts + 1
        return Plateau(monitor, patience, cuts)

    def _end_epoch(self, record: History, loss: float) -> str:
        """Records and judges an epoch. Returns why training should stop, if it should."""
        options, history = self._options, self._history
        for noise in self._noises if self._needs_noise_each_epoch else ():
            noise.estimate(history.epochs)
        self._epochs.end_epoch(self._plateau_after(self._evaluation.add_metrics(record)))
        if not (self._parts.is_unseen or self._parts.is_asked_for or options.stopping):
            # These rows still tell when to stop, but their loss is no measure of the model.
            record.validation_loss, record.validation_metrics = [], {}
        record.learning_rate = [self._epochs.rate]
        record.seconds = [time.monotonic() - options.start]
        history._extend(record)
        curves = {"loss": record.loss, "validation_loss": record.validation_loss}
        self._show_progress(**{name: curve[0] for name, curve in curves.items() if curve})
        is_stalled = self._stopper.is_stalled(loss, self._evaluation.is_exact)
        if any(self._ranks.gather(self._run_callbacks)):
            return "callback"
        return (
            "early_stopping" if is_stalled else "time_limit" if self._epochs.is_out_of_time else ""
        )

    def _run_callbacks(self) -> bool:
        """Returns whether one of them asks to stop."""
        answers = [callback(self._net, self._history) for callback in self._options.callbacks]
        return any(answer is True or answer is np.True_ for answer in answers)

    def _show_progress(self, **latest: float) -> None:
        steps, per_epoch = self._epochs.steps_done, self._epochs.steps_per_epoch
        self._progress.show(steps / per_epoch if per_epoch else self._history.epochs, **latest)
