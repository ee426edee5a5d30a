"""Feeds batches to the engine's trainer. Every way to train goes through this."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from .._data import Array, Dataset, Matrix
from .._engine import UPDATES, Model, Optimization, OptimizerSpec, Outcome, Rule, State, TrainerSpec
from ..errors import DivergenceError

# The engine returns this often, for Ctrl-C and the progress bar.
CALL_SECONDS = 0.1
# Dropout and shuffling draw from different streams of the model's seed.
DROPOUT_STREAM = 0x5DEECE66D


class RiskyStepError(Exception):
    """The engine has not taken a guarded step, since it cannot rule out divergence."""


def batch_count(rows: int, batch_rows: int, joins_lone_row: bool = False) -> int:
    """With `joins_lone_row`, a last batch of one row becomes part of the one before."""
    return -(-(rows - (joins_lone_row and rows > 1)) // batch_rows)


def batch_bounds(first: int, last: int, batch_rows: int, joins_lone_row: bool = False) -> Array:
    """Returns the first row of each of the batches that `batch_count` counts, and then `last`."""
    count = batch_count(last - first, batch_rows, joins_lone_row)
    bounds = np.arange(first, first + count * batch_rows + 1, batch_rows, dtype=np.int64)
    bounds[-1] = last
    return bounds


def optimizer_for(
    state: State, rule: Rule, clip_norm: float | None = None, max_norm: float | None = None
) -> OptimizerSpec:
    """Returns the engine's optimizer for a state that already has the rule's slots."""
    assert state.slots is not None
    seed = state.seed ^ DROPOUT_STREAM
    return OptimizerSpec(
        rule, state.slots, state.counters, state.missed, seed, clip_norm or 0.0, max_norm or 0.0
    )


def stateless_optimizer(model: Model) -> OptimizerSpec:
    """Returns an optimizer for training passes that update nothing, and need only its dropout."""
    return optimizer_for(model.state._replace(slots=model.parameters[:0]), Rule("sgd"))


def call_custom_cost(
    output: Any, z: Array, y: Array, weights: Array, scale: float, gradient: Array, costs: Array
) -> None:
    """Fills a batch's `gradient` and `costs`. The engine reports an overflow as divergence."""
    if len(z):
        values, slopes = output.evaluate_cost(z, y)
        with np.errstate(all="ignore"):
            costs[:] = np.where(weights > 0, values, 0) * weights
            gradient[:] = np.where(weights > 0, slopes, 0) * (weights * scale)


def check_outcome(outcome: int, inputs: Matrix) -> None:
    if outcome == Outcome.BAD_INPUT:
        inputs.refuse()
    if outcome == Outcome.DIVERGED:
        inputs.check_finite()
        raise DivergenceError("the loss or a weight became NaN or infinite")
    if outcome == Outcome.RISKY:
        raise RiskyStepError


class Stepper:
    """Runs steps on a `native.Trainer`. A `with` block that succeeds keeps it for the next fit."""

    def __init__(
        self, model: Model, spec: TrainerSpec, optimization: Optimization, calls_cost: bool = True
    ) -> None:
        """If `calls_cost` is false, the targets of an external cost are taken as its gradient."""
        self.spec = spec
        self._runtime = model.runtime
        self._cost = None
        if spec.cost.is_external and calls_cost:
            self._cost = functools.partial(call_custom_cost, model.layout.output)
        self.native_trainer = model.runtime.take_native_trainer(spec)
        self.configure(optimization)

    def configure(self, optimization: Optimization) -> None:
        self.native_trainer.configure(
            optimization._replace(cost=self._cost) if self._cost else optimization
        )
        own = optimization.optimizer
        self._with_bases = own if own is not None and own.bases is not None else None

    def prepare(self) -> int:
        """Refreshes SOAP's bases if they are due. Returns the number of steps until they are."""
        if (optimizer := self._with_bases) is None:
            return sys.maxsize
        return optimizer.bases.prepare(int(optimizer.counters[UPDATES]))

    @property
    def try_step(self) -> Callable[[Any, Any, Array], float | None]:
        """A function that takes one step on plain arrays, or returns None if it cannot."""

        def prepared(X: Any, y: Any, settings: Array) -> float | None:
            self.prepare()
            return self.native_trainer.try_step(X, y, settings)

        return self.native_trainer.try_step if self._with_bases is None else prepared

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object = None, *_: object) -> None:
        if failure is None:
            self._runtime.keep_native_trainer(self.spec, self.native_trainer)

    def run(
        self,
        data: Dataset,
        order: Array | None,
        bounds: Array,
        settings: Array,
        *,
        totals: Array | None = None,
        reports: Array | None = None,
        goes_on: Callable[[int], bool] | None = None,
        seconds: Callable[[], float] = lambda: CALL_SECONDS,
        is_guarded: bool = False,
    ) -> int:
        """Runs step i on the rows order[bounds[i]:bounds[i + 1]], with row i of the settings.

        The steps add their costs and weights to `totals`. Each writes its cost, and the sum of the
        squared weights, to its row of `reports`. After each call of the engine, which takes about
        seconds(), goes_on(steps just done) may end the run. Returns the number of steps done.
        """
        steps = len(bounds) - 1
        in_place = data.inputs.whole is not None and data.targets.whole is not None
        done = end = first_row = 0
        while done < steps:
            if done == end and in_place:
                end = steps
                arrays = data.inputs.whole, data.targets.whole, data.weights, order
            elif done == end:
                block_rows = min(data.inputs.block_rows, data.targets.block_rows)
                end = min(steps, done + max(1, block_rows // self.spec.rows))
                first_row = bounds[done]
                span = slice(first_row, bounds[end])
                rows = span if order is None else order[span]
                weights = None if data.weights is None else data.weights[rows]
                arrays = data.inputs.take(rows), data.targets.take(rows), weights, None
            own_bounds = bounds[done : min(end, done + self.prepare()) + 1]
            count, outcome = self.native_trainer.run(
                *arrays,
                own_bounds - first_row if first_row else own_bounds,
                settings[done:],
                None if reports is None else reports[done:],
                totals,
                seconds(),
                is_guarded,
            )
            if outcome:
                check_outcome(outcome, data.inputs)
            done += count
            if goes_on is not None and not goes_on(count):
                break
        return done
