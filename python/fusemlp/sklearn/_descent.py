"""The sgd and adam solvers, with scikit-learn's batches, schedules and stopping rule."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np

from .._train import BatchTrainer
from ..errors import DivergenceError
from ._objective import EstimatorLoss
from ._validation import Validation

_AUTO_BATCH_ROWS = 200
# The adaptive schedule divides the learning rate by 5 until it is at most 1e-6.
_RATE_DIVISOR, _MIN_RATE = 5.0, 1e-6
# scikit-learn's loss counts no probability as less than the dtype's epsilon.
_MAX_LOG_LOSS = {np.dtype(x): float(-np.log(np.finfo(x).eps)) for x in ("float32", "float64")}


def _batch_rows(batch_size: Any, rows: int) -> int:
    if batch_size == "auto":
        return min(_AUTO_BATCH_ROWS, rows)
    if batch_size > rows:
        warnings.warn(
            f"Got `batch_size` less than 1 or larger than sample size: {batch_size} is clipped to "
            f"the {rows} training rows.",
            stacklevel=6,
        )
    return min(int(batch_size), rows)


def _optimizer(model: Any) -> str:
    if model.solver == "adam" or model.momentum == 0:
        return model.solver
    return "nesterov" if model.nesterovs_momentum else "momentum"


class StochasticSolver:
    """Runs one call of `fit` or `partial_fit`, and keeps the estimator's attributes up to date.

    Between calls, the estimator holds `_stalls`, the epochs since the last improvement, and
    `_rates`, the last call's `learning_rate_init` and the rate that its schedule had reached.
    """

    def __init__(
        self,
        model: Any,
        objective: EstimatorLoss,
        validation: Validation | None,
        rng: np.random.RandomState,
        is_partial: bool,
    ) -> None:
        self.model, self.objective, self.validation = model, objective, validation
        self.rng, self.is_partial = rng, is_partial
        self.schedule = model.learning_rate if model.solver == "sgd" else "constant"
        self._start_curves()
        self.rate = self._first_rate()
        net = objective.net
        self.trainer = BatchTrainer(
            objective,
            _batch_rows(model.batch_size, objective.data.rows),
            _optimizer(model),
            beta2=model.beta_2,
            epsilon=model.epsilon,
            resumes=is_partial,
            reports_squares=bool(model.alpha > 0),
            max_cost=_MAX_LOG_LOSS[net.dtype] if net.output.is_classifier else None,
            best_value=-model.best_validation_score_ if model.early_stopping else math.inf,
        )

    def _start_curves(self) -> None:
        """A warm start extends the curves, and forgets the best value if the monitor changed."""
        model, fitted = self.model, vars(self.model)
        model.n_iter_ = 0
        fitted.setdefault("loss_curve_", [])
        for name in ("validation_scores_", "validation_loss_curve_"):
            if fitted.get(name) is None:
                fitted[name] = None if self.validation is None else []
        if model.early_stopping and fitted.get("best_validation_score_") is None:
            model.best_validation_score_, model.best_loss_, model._stalls = -math.inf, None, 0
        elif not model.early_stopping and fitted.get("best_loss_") is None:
            model.best_validation_score_, model.best_loss_, model._stalls = None, math.inf, 0

    def _invscaling_rate(self) -> float:
        return float(self.model.learning_rate_init) / (self.model.t_ + 1) ** self.model.power_t

    def _first_rate(self) -> float:
        model = self.model
        if self.is_partial and model._rates is not None:
            if self.schedule == "invscaling":
                return self._invscaling_rate()
            if self.schedule == "adaptive" and model._rates[0] == model.learning_rate_init:
                return model._rates[1]
        return float(model.learning_rate_init)

    def run(self) -> str | None:
        """Trains, and returns the text of a warning if training did not converge."""
        model, trainer = self.model, self.trainer
        if model.early_stopping:
            trainer.keep_start()
        try:
            try:
                with trainer:
                    warning = self._run_epochs()
            except DivergenceError:
                if not model.early_stopping:
                    raise
                self._record(math.nan)
                self._record_validation(math.nan, math.nan)
            if not (model.early_stopping and math.isnan(model.validation_loss_curve_[-1])):
                return warning
            kept = "its best weights" if trainer.recover() else "the weights that it began with"
            return (
                f"Training diverged by iteration {model.n_iter_}. The model keeps {kept}. Lower "
                "learning_rate_init, or scale the inputs and targets."
            )
        finally:
            trainer.best.restore()
            model._rates = float(model.learning_rate_init), self.rate

    def _run_epochs(self) -> str | None:
        model, objective, data = self.model, self.objective, self.objective.data
        l2 = 0.5 * model.alpha / objective.max_weight
        momentum = model.beta_1 if model.solver == "adam" else model.momentum
        order, plan = data.subset, None
        if model.shuffle:
            order = np.arange(data.rows) if order is None else order.copy()
        for _ in range(1 if self.is_partial else model.max_iter):
            if model.shuffle and order is not None:
                self.rng.shuffle(order)
            # Without weights, one plan suits every epoch, since `order` is shuffled in place.
            if plan is None or data.weights is not None:
                plan = self.trainer.plan(order, momentum, l2)
                factors = plan.shares[:, None] * (objective.scale, l2)
                offset = objective.epoch_offset(plan.order, plan.bounds, plan.shares)
            reports = self.trainer.run_epoch(plan, self.rate)
            if not self._end_epoch(float((reports * factors).sum()) + offset):
                return None
        if self.is_partial:
            return None
        return (
            f"Stochastic Optimizer: Maximum iterations ({model.max_iter}) reached and the "
            "optimization hasn't converged yet."
        )

    def _record(self, loss: float) -> None:
        model = self.model
        model.n_iter_ += 1
        model.t_ += self.objective.data.rows
        model.loss_ = loss
        model.loss_curve_.append(loss)
        self.trainer.count_epoch()
        if model.verbose:
            print(f"Iteration {model.n_iter_}, loss = {loss:.8f}")

    def _record_validation(self, loss: float, score: float) -> None:
        self.model.validation_loss_curve_.append(loss)
        self.model.validation_scores_.append(score)
        if self.model.verbose:
            print(f"Validation score: {score:f}")

    def _end_epoch(self, loss: float) -> bool:
        """Records an epoch, and returns whether training should continue."""
        model, best = self.model, self.trainer.best
        self._record(loss)
        if self.validation is not None:
            self._record_validation(*self.validation.measure())
        if model.early_stopping:
            value, lowest = -model.validation_scores_[-1], best.value
            best.offer(value)
            model.best_validation_score_ = -best.value
        else:
            value, lowest = loss, model.best_loss_
            model.best_loss_ = min(lowest, value)
        model._stalls = 0 if value <= lowest - model.tol else model._stalls + 1
        if self.schedule == "invscaling":
            self.rate = self._invscaling_rate()
        return model._stalls <= model.n_iter_no_change or self._reduce_rate()

    def _reduce_rate(self) -> bool:
        """Lowers the adaptive learning rate. Returns False if training must stop instead."""
        model, is_adaptive = self.model, self.schedule == "adaptive"
        action = "Learning rate too small. Stopping." if is_adaptive else "Stopping."
        if is_reduced := is_adaptive and self.rate > _MIN_RATE:
            self.rate /= _RATE_DIVISOR
            model._stalls = 0
            action = f"Setting learning rate to {self.rate:f}"
        if model.verbose:
            monitor = "Validation score" if model.early_stopping else "Training loss"
            print(
                f"{monitor} did not improve more than tol={model.tol:f} for "
                f"{int(model.n_iter_no_change)} consecutive epochs. {action}"
            )
        return is_reduced
