"""A fit by BFGS or L-BFGS, in which an epoch is one step on all the rows."""

from __future__ import annotations

import dataclasses
import math
import time

import numpy as np

from .._data import Dataset
from .._engine import STEPS, Curvature, Model
from ..history import History
from ..optimizers import LBFGS
from .fit import Fit
from .options import Options
from .quasi_newton import InverseHessian, LimitedMemory, Objective, QuasiNewtonSolver, SelfScaled

# BFGS's matrix then takes 512 MiB.
_MOST_DENSE = 8192


def check_full_batch(model: Model, options: Options, has_arrays: bool) -> None:
    """Refuses what would keep the cost from being one smooth function, before anything is read."""
    layout, name = model.layout, type(options.optimizer).__name__
    if not has_arrays:
        raise ValueError(f"{name} needs all the rows at once. Pass X and y, and not chunks.")
    for setting in ("l1", "weight_decay", "clip_norm", "max_norm", "average"):
        if getattr(options, setting):
            raise ValueError(f"{name} cannot take {setting}. To keep the weights small, use l2.")
    if options.dropout_factor != 0 and any(
        x.kind == "dropout" and x.settings[0] for x in layout.stages
    ):
        raise ValueError(
            f"{name} cannot train with dropout. Pass dropout_factor=0 to switch it off."
        )
    frozen = layout.frozen(options.freeze)
    count = layout.count - sum(math.prod(layout.parameters[number].shape) for number in frozen)
    if not isinstance(options.optimizer, LBFGS) and count > _MOST_DENSE:
        raise ValueError(
            f"BFGS takes at most {_MOST_DENSE:,} parameters, and this network has {count:,} to "
            f"train, whose matrix would need {8 * count**2 / 2**30:,.1f} GiB. Use LBFGS or SOAP."
        )


class FullBatchFit(Fit):
    """The line search tries its places on a twin, so the model only ever has accepted weights."""

    data: Dataset

    def _count_steps(self) -> int:
        return 1

    def _begin(self) -> None:
        self._offer_start()
        self._remember_rows(self.data)
        self.history.settings["batch_size"] = self.data.rows
        self._twin = Model(self.model.layout, 0)
        data = dataclasses.replace(self.data, cost=self.data.cost.as_trained())
        self._objective = Objective(self._twin, data, self.options.l2, self.frozen)
        self._start_here()

    def _start_here(self) -> None:
        """With the last fit's estimate, if it was of the same kind and the same parameters."""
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
        self._solver, self._left = (
            QuasiNewtonSolver(self._objective, estimate, own),
            model.parameters.copy(),
        )

    def _train_epoch(self) -> History | None:
        model = self.model
        if not np.array_equal(model.parameters, self._left):  # a callback has changed them
            self._start_here()
        if not (solver := self._solver).step():
            return None
        state = model.state
        if state.curvature is None:
            state = state.without_optimizer()
        self._left[self._objective.places] = solver.point.place
        counters = state.counters.copy()
        counters[STEPS] += 1
        state = state._replace(
            curvature=solver.curvature, counters=counters, epochs=state.epochs + 1
        )
        model.parameters[:], model.state = self._left, state
        model.note_change()
        self.steps_done, self._rate = self.steps_done + 1, solver.length
        self.is_late = time.monotonic() >= self.deadline
        if self.data.cost.as_trained() == self.data.cost:
            return self._with_held_loss(solver.point.cost)
        record = self._with_held_loss(self._held_loss(self.data))
        self._own_loss = solver.point.cost if self.held is None else self._own_loss
        return record

    def _close_epoch(self, record: History | None) -> None:
        """Its step has counted it."""
