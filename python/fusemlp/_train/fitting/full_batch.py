"""A fit by BFGS, L-BFGS or Levenberg-Marquardt, in which an epoch is one step on all the rows."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable

import numpy as np

from ..._data import Array, Dataset
from ..._engine import Curvature, Model
from ...optimizers import BFGS, LBFGS, LevenbergMarquardt
from ..marquardt import MarquardtSolver, check_has_curvature, terms_of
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
    for setting in (
        "l1",
        "weight_decay",
        "clip_norm",
        "max_norm",
        "bounds",
        "average",
        "rate_factors",
    ):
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
    if isinstance(options.optimizer, LevenbergMarquardt):
        check_has_curvature(layout)
        if options.optimizer.bayesian and options.l2:
            raise ValueError("With bayesian=True, the evidence sets the penalties. Leave l2 out.")
        if options.precision == "int16":
            raise ValueError(f"{name} cannot take precision='int16'. Leave precision out.")
    if isinstance(options.optimizer, BFGS) and count > _MOST_DENSE:
        raise ValueError(
            f"BFGS takes at most {_MOST_DENSE:,} parameters, and this network has {count:,} to "
            f"train, whose matrix would need {8 * count**2 / 2**30:,.1f} GiB. Use LBFGS or SOAP."
        )


class FullBatchEpochs(Epochs):
    """Epochs of one step each. The solver tries its points on a copy of the model."""

    data: Dataset
    has_exact_loss = True

    def begin_fit(self) -> None:
        self._rounds = self.options.rounds(self.model.layout)
        self._start_here()

    def _start_here(self) -> None:
        """Starts from the model's weights, with its curvature if that is of the same kind."""
        model, optimizer, l2 = self.model, self.options.optimizer, self.options.l2
        twin, own = model.twin(), model.state.curvature
        own = own if own and own.frozen == self.frozen else Curvature(self.frozen)
        self._solver: MarquardtSolver | QuasiNewtonSolver
        if isinstance(optimizer, LevenbergMarquardt):
            terms, constants = terms_of(twin, self.data), np.zeros(0)
            self._solver = MarquardtSolver(twin, terms, own, l2, optimizer.bayesian, constants)
            self._solver.deadline = self.options.deadline
        else:
            estimate: InverseHessian = SelfScaled(model)
            if isinstance(optimizer, LBFGS):
                estimate, own = LimitedMemory(optimizer.memory), Curvature(own.frozen, own.pairs)
            else:
                own = Curvature(own.frozen, (), own.matrix, own.change)
            data = self.data.as_fitted()
            data = dataclasses.replace(data, cost=data.cost.as_trained())
            objective = Objective(twin, data, l2, self.frozen, self._rounds)
            self._solver = QuasiNewtonSolver(objective, estimate, own)
        self._accepted = model.parameters.copy()

    def _step(self) -> bool:
        if self._rounds and isinstance(self._solver, QuasiNewtonSolver):
            if self._solver.step(may_restart=False):
                return True
            self._rounds = False  # A step now gains less than rounding changes the cost.
            self._start_here()
        return self._solver.step()

    def run(self, before_first_step: Callable[[Dataset], None]) -> Array | None:
        before_first_step(self.data)
        if not np.array_equal(self.model.parameters, self._accepted):  # a callback changed them
            self._start_here()
        if not self._step():
            return None
        solver = self._solver
        self._accepted[solver.indices] = solver.point.parameters
        self.model.take_full_step(self._accepted, solver.curvature, epochs=1)
        self.steps_done, self.rate = self.steps_done + 1, solver.length
        self.is_out_of_time = time.monotonic() >= self.options.deadline
        return np.array([solver.cost, 1])
