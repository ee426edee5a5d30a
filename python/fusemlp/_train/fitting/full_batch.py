"""A fit by BFGS or L-BFGS, in which an epoch is one step on all the rows."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable

import numpy as np

from ..._data import Array, Dataset
from ..._engine import STEPS, Curvature, Model
from ...optimizers import LBFGS
from ..quasi_newton import InverseHessian, LimitedMemory, Objective, QuasiNewtonSolver, SelfScaled
from .epochs import Epochs
from .options import Options

# BFGS's matrix then takes 512 MiB.
_MOST_DENSE = 8192


def check_full_batch(model: Model, options: Options, has_arrays: bool) -> None:
    """Refuses what would keep the cost from being one smooth function, before anything is read."""
    layout, name = model.layout, type(options.optimizer).__name__
    if not has_arrays:
        raise ValueError(f"{name} needs all the rows at once. Pass X and y, and not chunks.")
    for setting in ("l1", "weight_decay", "clip_norm", "max_norm", "average", "rate_factors"):
        if getattr(options, setting):
            raise ValueError(f"{name} cannot take {setting}. To keep the weights small, use l2.")
    if options.dropout_factor != 0 and any(
        x.kind == "dropout" and x.settings[0] for x in layout.stages
    ):
        raise ValueError(
            f"{name} cannot train with dropout. Pass dropout_factor=0 to switch it off."
        )
    frozen = layout.frozen(options.freeze)
    if layout.live_batch_norms(frozen):
        raise ValueError(
            f"{name} cannot train a BatchNorm's statistics. Use SOAP or Adam, or freeze the layer."
        )
    count = layout.count - sum(math.prod(layout.parameters[number].shape) for number in frozen)
    if not isinstance(options.optimizer, LBFGS) and count > _MOST_DENSE:
        raise ValueError(
            f"BFGS takes at most {_MOST_DENSE:,} parameters, and this network has {count:,} to "
            f"train, whose matrix would need {8 * count**2 / 2**30:,.1f} GiB. Use LBFGS or SOAP."
        )


class FullBatchEpochs(Epochs):
    """Epochs of one quasi-Newton step each. The line search runs on a copy of the model."""

    data: Dataset
    has_exact_loss = True

    def begin_fit(self) -> None:
        self._twin = Model(self.model.layout, 0)
        self._start_with(self.options.rounds(self.model.layout))

    def _start_with(self, rounds: bool) -> None:
        data = dataclasses.replace(self.data, cost=self.data.cost.as_trained())
        self._objective = Objective(self._twin, data, self.options.l2, self.frozen, rounds)
        self._rounds = rounds
        self._start_here()

    def _start_here(self) -> None:
        """Starts from the model's weights, with its curvature if that is of the same kind."""
        model, optimizer = self.model, self.options.optimizer
        self._twin.parameters[:], self._twin.scaler = model.parameters, model.scaler
        self._twin.runtime.set_threads(model.runtime.threads)
        estimate: InverseHessian = SelfScaled(model)
        own = model.state.curvature or Curvature(self.frozen)
        if isinstance(optimizer, LBFGS):
            estimate, own = LimitedMemory(optimizer.memory), Curvature(own.frozen, own.pairs)
        else:
            own = own._replace(pairs=())
        own = own if own.frozen == self.frozen else Curvature(self.frozen)
        self._solver, self._accepted = (
            QuasiNewtonSolver(self._objective, estimate, own),
            model.parameters.copy(),
        )

    def run(self, before_first_step: Callable[[Dataset], None]) -> Array | None:
        model = self.model
        before_first_step(self.data)
        if not np.array_equal(model.parameters, self._accepted):  # a callback has changed them
            self._start_here()
        has_moved = self._solver.step(may_restart=not self._rounds)
        if self._rounds and not has_moved:  # A step now gains less than rounding changes the cost.
            self._start_with(rounds=False)
            has_moved = self._solver.step()
        if not has_moved:
            return None
        solver = self._solver
        state = model.state
        if state.curvature is None:
            state = state.without_optimizer()
        self._accepted[self._objective.indices] = solver.point.parameters
        counters = state.counters.copy()
        counters[STEPS] += 1
        state = state._replace(
            curvature=solver.curvature, counters=counters, epochs=state.epochs + 1
        )
        model.parameters[:], model.state = self._accepted, state
        model.note_change()
        self.steps_done, self.rate = self.steps_done + 1, solver.length
        self.is_out_of_time = time.monotonic() >= self.options.deadline
        return np.array([solver.point.cost, 1])
