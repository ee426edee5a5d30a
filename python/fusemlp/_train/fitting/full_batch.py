"""A fit by BFGS, L-BFGS or Levenberg-Marquardt, in which an epoch is one step on all the rows."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable

import numpy as np

from ..._data import Array, Dataset
from ..._engine import Curvature, HeadSlice, Model
from ...optimizers import BFGS, LBFGS, LevenbergMarquardt
from ..marquardt import (
    MarquardtSolver,
    check_has_curvature,
    fresh_parameters,
    terms_of,
    trained_numbers,
)
from ..quasi_newton import InverseHessian, LimitedMemory, Objective, QuasiNewtonSolver, SelfScaled
from .epochs import Epochs
from .options import Options

# BFGS's matrix then takes 512 MiB.
_MOST_DENSE = 8192
# Training errors tell nothing once the rows' mean leverage is over this, without and with a prior.
_MOST_LEVERAGE, _MOST_BAYESIAN_LEVERAGE = 0.4, 0.85
# A target's leverages add up to less than this only by rounding, beside another that is exact.
_LEAST_LEVERAGES = 0.01
# A row's leverage leaves out that it helped to shape the hidden units. For that, its error grows by
# this power of one minus the mean leverage, which was fitted to the tuning set of bench/designs.py.
_SHAPING_POWER = -0.4
# A cross-validation has this many folds, and ends once it has predicted that many rows.
_FOLDS, _ENOUGH_ROWS = 5, 40
# Each fold takes as many steps as the fit did, up to the second number. A fit of under the first
# has none, since it may be one of many short calls.
_LEAST_FOLD_STEPS, _MOST_FOLD_STEPS = 30, 150


def check_full_batch(model: Model, options: Options, has_arrays: bool) -> None:
    """Refuses what would keep the cost from being one smooth function, before anything is read."""
    layout, name = model.layout, type(options.optimizer).__name__
    if not has_arrays:
        raise ValueError(f"{name} needs all the rows at once. Pass X and y, and not chunks.")
    if options.bounds:
        raise ValueError(f"{name} cannot take bounds. Use Adam, SGD or SOAP, which can.")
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
            self._terms = terms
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

    def optimism(self, head: HeadSlice) -> Array | float | None:
        """Levenberg-Marquardt knows about what each row's error would be if it were left out."""
        solver, is_current = self._solver, np.array_equal(self.model.parameters, self._accepted)
        if not (isinstance(solver, MarquardtSolver) and is_current):
            return None
        columns = range(self.model.layout.width)[head.columns]
        own = [i for i, x in enumerate(self._terms) if x.evaluator.spec.columns[0] in columns]
        if not own:
            return None
        is_bayesian = self.options.is_bayesian
        if sum(x.rows for x in self._terms) < len(solver.indices) and not is_bayesian:
            return math.inf
        leverages, errors = solver.leverages(), abs(solver.point.parts[own[0]].residuals)
        values, factors = self._terms[own[0]], []
        # A row's targets and derivatives can stand in for each other, so their leverages add up.
        mean = sum(leverages[x].sum() for x in own) * len(columns) / values.rows
        if mean > (_MOST_BAYESIAN_LEVERAGE if is_bayesian else _MOST_LEVERAGE):
            return math.inf
        for is_own in np.arange(values.groups)[:, None] == values.group_of:
            shares, sizes = leverages[own[0]][is_own], errors[is_own]
            if shares.sum() < _LEAST_LEVERAGES:
                return math.inf
            seen, left_out = np.quantile([sizes, sizes / (1 - shares)], 0.9, axis=1)
            factors.append((left_out / seen if seen else 1) * (1 - mean) ** _SHAPING_POWER)
        return np.array(factors) if len(factors) == len(columns) else float(max(factors))

    def cross_validation(self) -> list[tuple[Model, Dataset]]:
        """A Bayesian fit is repeated from new weights, if there is time."""
        if not self.options.is_bayesian or self.steps_done < _LEAST_FOLD_STEPS:
            return []
        fold_of, folds = np.random.default_rng(0).permutation(self.data.inputs.rows) % _FOLDS, []
        layout, own = self.model.layout, Curvature(self.frozen)
        numbers, indices = trained_numbers(layout, self.frozen), self._solver.indices
        for fold in range(min(math.ceil(_ENOUGH_ROWS * _FOLDS / self.data.rows), _FOLDS)):
            twin, (kept, held) = self.model.twin(), self.data.split(fold_of == fold)
            if not kept.total_weight():
                return []
            twin.parameters[indices] = fresh_parameters(layout, numbers, self._accepted[indices], 1)
            twin.note_change()
            solver = MarquardtSolver(twin, terms_of(twin, kept), own, 0.0, True, np.zeros(0))
            if not solver.run(min(self.steps_done, _MOST_FOLD_STEPS), self.options.deadline):
                return []
            folds.append((twin, held))
        return folds
