"""The sgd and adam solvers: scikit-learn's batches, schedules and stopping rule, on the engine."""

from __future__ import annotations

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from .._engine import Optimization, Patience, Rule, Slots, TrainerSpec, settings_table
from .._train import BestWeights, Stepper, batch_bounds, optimizer_for
from ..errors import DivergenceError
from ._objective import EstimatorLoss
from ._types import Array
from ._validation import Validation

_AUTO_BATCH_ROWS = 200
# The adaptive schedule divides the rate by the first, until it is no more than the second.
_RATE_CUT, _LEAST_RATE = 5.0, 1e-6


class Epoch(NamedTuple):
    """The steps of one pass. Its loss is the sum of the reports times `shares`, plus `offset`."""

    order: Array | None
    bounds: Array
    settings: Array
    shares: Array
    offset: float


class StochasticSolver:
    """One call of `fit` or `partial_fit`. It keeps the estimator's attributes up to date.

    Between calls the estimator also holds `_stalls`, the epochs since the last gain, and `_rates`,
    the learning_rate_init of the last call and the rate that its schedule had reached.
    """

    def __init__(
        self,
        model: Any,
        objective: EstimatorLoss,
        validation: Validation | None,
        rng: np.random.RandomState,
        is_partial: bool,
    ) -> None:
        self.model = model
        self.objective = objective
        self.validation = validation
        self.rng = rng
        self.is_partial = is_partial
        self.data = objective.data
        self.network = objective.model
        self.schedule = model.learning_rate if model.solver == "sgd" else "constant"
        self.batch_rows = self._batch_rows()
        self._open_records()
        self.best = BestWeights(
            self.network, -model.best_validation_score_ if model.early_stopping else math.inf
        )
        self.rate = self._first_rate()

    def _batch_rows(self) -> int:
        wanted, rows = self.model.batch_size, self.data.rows
        if wanted == "auto":
            return min(_AUTO_BATCH_ROWS, rows)
        if wanted > rows:
            warnings.warn(
                f"Got `batch_size` less than 1 or larger than sample size: {wanted} is clipped to "
                f"the {rows} training rows.",
                stacklevel=6,
            )
        return min(int(wanted), rows)

    def _open_records(self) -> None:
        """A warm start adds to the curves. If it watches something new, it forgets the best."""
        model, known = self.model, vars(self.model)
        model.n_iter_ = 0
        known.setdefault("loss_curve_", [])
        for name in ("validation_scores_", "validation_loss_curve_"):
            if known.get(name) is None:
                known[name] = None if self.validation is None else []
        if model.early_stopping and known.get("best_validation_score_") is None:
            model.best_validation_score_, model.best_loss_, model._stalls = -math.inf, None, 0
        elif not model.early_stopping and known.get("best_loss_") is None:
            model.best_validation_score_, model.best_loss_, model._stalls = None, math.inf, 0

    def _scaled_rate(self) -> float:
        return float(self.model.learning_rate_init) / (self.model.t_ + 1) ** self.model.power_t

    def _first_rate(self) -> float:
        model = self.model
        if self.is_partial and model._rates is not None:
            if self.schedule == "invscaling":
                return self._scaled_rate()
            if self.schedule == "adaptive" and model._rates[0] == model.learning_rate_init:
                return model._rates[1]
        return float(model.learning_rate_init)

    def _optimization(self) -> Optimization:
        model, network = self.model, self.network
        if model.solver == "adam":
            rule = Rule("adam", model.beta_2, model.epsilon, corrects_epsilon=False)
        elif model.momentum == 0:
            rule = Rule("sgd")
        else:
            rule = Rule("nesterov" if model.nesterovs_momentum else "momentum")
        if not self.is_partial:
            network.state = network.state.without_optimizer()
        network.state = network.state_with_slots(Slots.of(rule)).without_epoch().without_average()
        return Optimization(
            optimizer_for(network.state, rule), reports_squares=bool(model.alpha > 0)
        )

    def _plan(self, order: Array | None) -> Epoch:
        """A batch's loss is its weighted mean, and counts in the epoch's by its number of rows."""
        model, objective, weights = self.model, self.objective, self.data.weights
        bounds = batch_bounds(0, self.data.rows, self.batch_rows)
        totals = sizes = bounds[1:] - bounds[:-1]
        if weights is not None:
            order = np.arange(self.data.rows) if order is None else order
            totals = np.add.reduceat(weights[order], bounds[:-1], dtype=np.float64)
            # A batch without weight has nothing to teach, and takes no step.
            if not (counts := totals >= np.finfo(weights.dtype).tiny).all():
                order, sizes, totals = order[counts.repeat(sizes)], sizes[counts], totals[counts]
                bounds = np.concatenate([[0], sizes.cumsum()])
        scales = 1 / totals
        l2 = 0.5 * model.alpha / objective.unit
        momentum = model.beta_1 if model.solver == "adam" else model.momentum
        settings = settings_table(
            len(sizes), momentum=momentum, l2=l2 * scales, gradient_scale=scales
        )
        shares = sizes * scales / bounds[-1]
        offset = 0.0
        if objective.offsets is not None:
            offsets = objective.offsets if order is None else objective.offsets[order]
            offset = float((np.add.reduceat(offsets, bounds[:-1]) * shares).sum())
        return Epoch(order, bounds, settings, shares[:, None] * (objective.scale, l2), offset)

    def run(self) -> str | None:
        """Returns what to warn of, if it did not converge."""
        model, network = self.model, self.network
        start = BestWeights(network)
        if model.early_stopping:
            start.offer(0)
        try:
            try:
                complaint = self._descend()
            except DivergenceError:
                if not model.early_stopping:
                    raise
                self._record(math.nan)
                self._record_validation(math.nan, math.nan)
            if not (model.early_stopping and math.isnan(model.validation_loss_curve_[-1])):
                return complaint
            network.state = network.state.without_optimizer()
            start.restore()
            kept = "its best weights" if self.best.restore() else "the weights that it began with"
            return (
                f"Training diverged by iteration {model.n_iter_}. The model keeps {kept}. Lower "
                "learning_rate_init, or scale the inputs and targets."
            )
        finally:
            self.best.restore()
            model._rates = float(model.learning_rate_init), self.rate

    def _descend(self) -> str | None:
        model, data = self.model, self.data
        order = data.subset
        if model.shuffle:
            order = np.arange(data.rows) if order is None else order.copy()
        epoch = None
        cost = data.cost
        if self.objective.net.output.is_classifier:
            # scikit-learn reports no probability as less than the dtype's epsilon.
            cost = cost._replace(
                settings=(*cost.settings, -np.log(np.finfo(data.inputs.dtype).eps))
            )
        spec = TrainerSpec(cost, self.batch_rows, data.inputs.is_sparse)
        with Stepper(self.network, spec, self._optimization()) as stepper:
            for _ in range(1 if self.is_partial else model.max_iter):
                if model.shuffle and order is not None:
                    self.rng.shuffle(order)
                # Without weights, a plan holds for any order, and sees it change in place.
                if epoch is None or data.weights is not None:
                    epoch = self._plan(order)
                epoch.settings[:, 0] = self.rate
                reports = np.empty((len(epoch.settings), 2))
                stepper.run(data, epoch.order, epoch.bounds, epoch.settings, reports=reports)
                if not self._goes_on(float((reports * epoch.shares).sum()) + epoch.offset):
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
        model.t_ += self.data.rows
        model.loss_ = loss
        model.loss_curve_.append(loss)
        self.network.state = self.network.state._replace(epochs=self.network.state.epochs + 1)
        if model.verbose:
            print(f"Iteration {model.n_iter_}, loss = {loss:.8f}")

    def _record_validation(self, loss: float, score: float) -> None:
        self.model.validation_loss_curve_.append(loss)
        self.model.validation_scores_.append(score)
        if self.model.verbose:
            print(f"Validation score: {score:f}")

    def _goes_on(self, loss: float) -> bool:
        """Ends an epoch."""
        model = self.model
        self._record(loss)
        if self.validation is not None:
            self._record_validation(*self.validation.measure())
        if model.early_stopping:
            badness = -model.validation_scores_[-1]
            patience = Patience(self.best.value, model._stalls).after(
                badness, model.tol, creeps=True
            )
            self.best.offer(badness)
            model.best_validation_score_, model._stalls = -patience.best, patience.waited
        else:
            patience = Patience(model.best_loss_, model._stalls)
            model.best_loss_, model._stalls = patience.after(loss, model.tol, creeps=True)
        if self.schedule == "invscaling":
            self.rate = self._scaled_rate()
        return model._stalls <= model.n_iter_no_change or self._cuts_rate()

    def _cuts_rate(self) -> bool:
        """After too many epochs without a gain, either the rate falls or training stops."""
        model = self.model
        cuts = self.schedule == "adaptive" and self.rate > _LEAST_RATE
        if cuts:
            self.rate /= _RATE_CUT
            model._stalls = 0
        if model.verbose:
            watched = "Validation score" if model.early_stopping else "Training loss"
            reason = "Learning rate too small. " if self.schedule == "adaptive" else ""
            print(
                f"{watched} did not improve more than tol={model.tol:f} for "
                f"{int(model.n_iter_no_change)} consecutive epochs.",
                f"Setting learning rate to {self.rate:f}" if cuts else f"{reason}Stopping.",
            )
        return cuts
