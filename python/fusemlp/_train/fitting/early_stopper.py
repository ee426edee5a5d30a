"""Decides after each epoch whether a fit has stalled, and keeps its best weights."""

from __future__ import annotations

import copy
from typing import Any

from ..._engine import Model, Patience, Region, Snapshot
from ...errors import DivergenceError
from ...history import History
from ...metrics import as_loss, name_of
from ..best import BestWeights
from .options import Options


class EarlyStopper:
    """Applies `EarlyStopping`, or the stopping rule of a fit without `epochs`."""

    def __init__(self, model: Model, options: Options, history: History, region: Region) -> None:
        self._model, self._options, self._history = model, options, history
        self.best, self._patience = BestWeights(model, region=region), Patience()
        # Otherwise the best weights are only for the error that a divergence would raise.
        self._ends_with_best = options.stopping is not None or options.auto_schedule is not None

    def is_stalled(self, own_loss: float, is_exact: bool) -> bool:
        """Judges the history's last epoch, whose loss is `own_loss` in the units of training.

        That loss `is_exact` if it was measured after the epoch's last step.
        """
        options, history, value = self._options, self._history, as_loss("loss", own_loss)
        has_stalled = options.auto_schedule is not None and options.auto_schedule.has_stalled(value)
        if (rule := options.stopping) is not None:
            latest = history.latest(name_of(rule.monitor))
            value = as_loss(rule.monitor, latest, rule.higher_is_better)
            self._patience = self._patience.after(value, rule.min_delta)
            has_stalled = self._patience.waited >= rule.patience
        is_needed = self._ends_with_best or history.epochs < options.epochs
        if is_needed:
            self.best.offer(value, history.epochs - 1, is_exact)
        if self._ends_with_best:
            history.best_epoch = self.best.epoch
        return has_stalled

    def go_back(self, before: Snapshot) -> None:
        """Restores the snapshot. Early stopping that was asked for still keeps its best weights."""
        scaler = self._model.scaler
        before.restore()
        self._ends_with_best = bool(self._options.early_stopping) and self.best.epoch is not None
        if self._ends_with_best:
            self._model.scaler = scaler  # which those weights need

    def diverged(self, net: Any, cause: DivergenceError, before: Snapshot) -> DivergenceError:
        """Goes back, and returns the error for the user."""
        twin = None
        if self.best.epoch is not None:
            twin = copy.copy(net)
            self.best.restore(twin._model)
            twin.reset_optimizer()
        self.go_back(before)
        self._history.stopped_by = "divergence"
        outcome = "has its best epoch's weights."
        if not self._ends_with_best:
            outcome = "is as it was before this call."
            outcome += "" if twin is None else " This error's `model` is the best so far."
        return DivergenceError(
            f"Training diverged in epoch {self._history.epochs + 1}: {cause}. Lower the learning "
            f"rate, or set clip_norm. The model {outcome}",
            self._history,
            twin,
        )

    def finish(self) -> None:
        """Gives the model its best weights, if the fit is one that ends with them."""
        if self._ends_with_best:
            self.best.restore()
            self._history.best_epoch = self.best.epoch
