"""Training for callers that have their own loop and stopping rule, as the estimators do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._data import Array
from .._engine import Curvature, Model, Optimization, Rule, Slots, TrainerSpec, settings_table
from .best import BestWeights
from .quasi_newton import LimitedMemory, Objective, QuasiNewtonSolver
from .scoring import measure
from .stepper import Stepper, batch_bounds, optimizer_for


class HasModel(Protocol):
    """An `MLP`, which this package lies below and cannot import."""

    _model: Model


class Problem:
    """A network's model, with the rows on which it is trained or measured."""

    def __init__(self, net: HasModel, X: Any, y: Any, prefix: str = "") -> None:
        self.model = net._model
        self.data = self.model.runtime.read(X, y, prefix=prefix)

    def mean_cost(self) -> float:
        return self.model.runtime.total_cost(self.data) / self.data.total_weight()

    def metric(self, name: str) -> float:
        return measure(self.model, self.data, name)

    @contextlib.contextmanager
    def lbfgs(self, memory: int, l2: float) -> Iterator[QuasiNewtonSolver]:
        """Yields a solver. Even after Ctrl-C, the model is left at the last accepted point."""
        objective = Objective(self.model, self.data, l2)
        solver = QuasiNewtonSolver(objective, LimitedMemory(memory), Curvature(()))
        try:
            yield solver
        finally:
            self.model.parameters[objective.indices] = solver.point.parameters
            self.model.note_change()


class BatchPlan(NamedTuple):
    """The steps of one epoch. Step i takes the rows order[bounds[i]:bounds[i + 1]]."""

    order: Array | None
    bounds: Array
    settings: Array
    shares: Array  # Each batch's share of the rows, divided by its total weight.


class BatchTrainer(Stepper):
    """Runs one epoch at a time of "sgd", "momentum", "nesterov" or "adam" on a problem."""

    def __init__(
        self,
        problem: Problem,
        batch_rows: int,
        optimizer: str,
        *,
        beta2: float,
        epsilon: float,
        resumes: bool,
        reports_squares: bool,
        max_cost: float | None,
        best_value: float,
    ) -> None:
        """The optimizer starts afresh unless it `resumes`. Only Adam uses `beta2` and `epsilon`.

        `max_cost` caps the cost that is reported for a row's label. `self.best` keeps the weights
        that are offered to it with the lowest value, if that is below `best_value`.
        """
        self._model, self._data = model, data = problem.model, problem.data
        rule = Rule(optimizer, beta2, epsilon, corrects_epsilon=False)
        if not resumes:
            model.state = model.state.without_optimizer()
        model.state = model.state_with_slots(Slots.of(rule)).without_epoch().without_average()
        cost = data.cost
        if max_cost is not None:
            cost = cost._replace(settings=(*cost.settings, max_cost))
        spec = TrainerSpec(cost, batch_rows, data.inputs.is_sparse)
        update = optimizer_for(model.state, rule)
        super().__init__(model, spec, Optimization(update, reports_squares=reports_squares))
        self.best = BestWeights(model, best_value)

    def keep_start(self) -> None:
        """Copies the current weights, which `recover` needs."""
        self._start = BestWeights(self._model)
        self._start.offer(0)

    def plan(self, order: Array | None, momentum: float, l2: float) -> BatchPlan:
        """Each step descends its batch's cost plus the penalty, over the batch's total weight."""
        rows, weights = self._data.rows, self._data.weights
        bounds = batch_bounds(0, rows, self.spec.rows)
        totals = sizes = bounds[1:] - bounds[:-1]
        if weights is not None:
            order = np.arange(rows) if order is None else order
            totals = np.add.reduceat(weights[order], bounds[:-1], dtype=np.float64)
            # A batch without weight takes no step.
            if not (is_kept := totals >= np.finfo(weights.dtype).tiny).all():
                order, sizes, totals = order[is_kept.repeat(sizes)], sizes[is_kept], totals[is_kept]
                bounds = np.concatenate([[0], sizes.cumsum()])
        scales = 1 / totals
        table = settings_table(len(sizes), momentum=momentum, l2=l2 * scales, gradient_scale=scales)
        return BatchPlan(order, bounds, table, sizes * scales / bounds[-1])

    def run_epoch(self, plan: BatchPlan, rate: float) -> Array:
        """Returns a row for each step, with its total cost and the sum of the squared weights."""
        plan.settings[:, 0] = rate
        reports = np.empty((len(plan.settings), 2))
        self.run(self._data, plan.order, plan.bounds, plan.settings, reports=reports)
        return reports

    def count_epoch(self) -> None:
        self._model.state = self._model.state._replace(epochs=self._model.state.epochs + 1)

    def recover(self) -> bool:
        """Resets the optimizer. Returns whether it restored `best`, or only the starting point."""
        self._model.state = self._model.state.without_optimizer()
        self._start.restore()
        return self.best.restore()
