"""Feeds batches to the engine's trainer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

import numpy as np

from ._core import GRADIENT_SCALE, SETTINGS, Array, Cost, Method, Outcome
from ._dataset import Dataset
from ._runtime import Runtime
from .outputs import CustomCost

# The engine returns this often, for Ctrl-C and the progress bar.
CALL_SECONDS = 0.1


class DivergenceError(FloatingPointError):
    """Training made the loss or a weight NaN or infinite."""


def batch_bounds(first: int, last: int, batch_rows: int) -> Array:
    bounds = np.arange(first, last + batch_rows, batch_rows, dtype=np.int64)
    bounds[-1] = last
    return bounds


class Stepper:
    """Holds a trainer for batches of at most `rows`, and hands it back on exit."""

    def __init__(
        self, runtime: Runtime, cost: Cost, rows: int, sparse: bool, method: Method
    ) -> None:
        self.key = (cost, rows, sparse)
        self._runtime = runtime
        if isinstance(runtime.output, CustomCost):
            method = method._replace(own_cost=runtime.output._fill)
        self._trainer = runtime.trainer(*self.key)
        self._method = self._trainer.method(method)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._runtime.keep(*self.key, self._trainer)

    def run(
        self,
        data: Dataset,
        order: Array | None,
        bounds: Array,
        settings: Array,
        goes_on: Callable[[int], bool] | None = None,
        seconds: Callable[[], float] = lambda: CALL_SECONDS,
    ) -> Array:
        """Runs step i on the rows order[bounds[i]:bounds[i + 1]], with row i of the settings.

        After each call of the engine, which takes about seconds(), goes_on(steps just done) may
        end the run. Returns a row for each step done: its cost, and the sum of squared weights.
        """
        steps = len(bounds) - 1
        reports = np.empty((steps, 2))
        in_place = data.inputs.whole is not None and data.targets.whole is not None
        done = end = first_row = 0
        while done < steps:
            if done == end and in_place:
                end = steps
                arrays = data.inputs.whole, data.targets.whole, data.weights, order
            elif done == end:
                block_rows = min(data.inputs.block_rows, data.targets.block_rows)
                end = min(steps, done + max(1, block_rows // self.key[1]))
                first_row = bounds[done]
                span = slice(first_row, bounds[end])
                rows = span if order is None else order[span]
                weights = None if data.weights is None else data.weights[rows]
                arrays = data.inputs.take(rows), data.targets.take(rows), weights, None
            count, outcome = self._trainer.run(
                self._method,
                *arrays,
                bounds[done : end + 1] - first_row if first_row else bounds[done : end + 1],
                settings[done:],
                reports[done:],
                self._runtime.threads,
                seconds(),
            )
            if outcome != Outcome.FINE:
                data.inputs.check_finite()
                raise DivergenceError("the loss or a weight became NaN or infinite")
            done += count
            if goes_on is not None and not goes_on(count):
                break
        return reports[:done]


def sum_gradients(runtime: Runtime, data: Dataset, gradient: Array) -> float:
    """Sets `gradient` to that of the mean cost, which it returns."""
    # Enough rows that adding to the stored gradient costs little beside the products.
    rows = min(data.rows, 512)
    bounds = batch_bounds(0, data.rows, rows)
    total_weight = data.total_weight()
    settings = np.zeros((len(bounds) - 1, SETTINGS))
    settings[:, GRADIENT_SCALE] = 1 / total_weight
    gradient[:] = 0
    method = Method(gradient=gradient)
    with Stepper(runtime, data.cost, rows, data.inputs.is_sparse, method) as stepper:
        return float(stepper.run(data, data.subset, bounds, settings)[:, 0].sum()) / total_weight
