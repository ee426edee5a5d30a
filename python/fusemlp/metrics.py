"""Measures of a model's predictions, by name or as a function of (y, predictions)."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ._core import Array
from ._dataset import Dataset
from ._runtime import Runtime
from .outputs import Categorical, CustomCost, Huber, Output, Quantile

Metric: TypeAlias = str | Callable[[Array, Array], float]

HIGHER_IS_BETTER = frozenset({"accuracy", "r2"})
_FOR_CLASSES = ("accuracy", "error")
_FOR_NUMBERS = ("mse", "rmse", "mae", "r2")


def name_of(metric: Metric) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", "metric")


def by_name(metrics: Iterable[Metric], output: Output) -> dict[str, Metric]:
    """Checks that each metric suits the output."""
    known = [*(_FOR_CLASSES if output.is_classifier else _FOR_NUMBERS)]
    if not isinstance(output, Quantile | CustomCost | Huber):
        known.append("log_loss")
    is_lopsided = isinstance(output, CustomCost) and output.targets != output.outputs
    named: dict[str, Metric] = {}
    for metric in metrics:
        if not callable(metric) and metric not in known:
            hint = " To monitor the loss, name it 'loss'." if str(metric).endswith("_loss") else ""
            raise ValueError(
                f"The metric {metric!r} is not one for a {type(output).__name__} output. Choose "
                f"from {', '.join(known)}, or pass a function of (y, predictions).{hint}"
            )
        if not callable(metric) and is_lopsided:
            raise ValueError(f"The metric {metric!r} needs as many outputs as y has columns.")
        name = name_of(metric)
        if name == "loss" or named.setdefault(name, metric) != metric:
            raise ValueError(f"Two metrics are called {name!r}. Give each function its own name.")
    return named


class Scorer:
    """Measures one data set, with one pass through the network for all the metrics."""

    def __init__(self, runtime: Runtime, data: Dataset) -> None:
        self._runtime = runtime
        self._data = data
        self._output = runtime.output
        self._y = data.used(data.given)
        self._weights = None if data.sample_weight is None else data.used(data.sample_weight)

    def measure(self, metric: Metric) -> float:
        if callable(metric):
            return float(metric(self._y, self._predictions))
        return float(getattr(self, f"_{metric}")())

    def _values(self, finish: Callable[[Array], Array]) -> Array:
        return self._runtime.values(self._data.inputs, finish=finish, subset=self._data.subset)

    @cached_property
    def _predictions(self) -> Array:
        return self._values(self._output._point)

    def _mean(self, values: Array) -> Any:
        return np.average(values, axis=0, weights=self._weights)

    @cached_property
    def _table(self) -> Array:
        return self._y.reshape(len(self._y), -1)

    @cached_property
    def _errors(self) -> Array:
        predictions = self._predictions
        if isinstance(self._output, Quantile):
            # The level that is nearest to the median stands for them all.
            levels = np.array(self._output._cost.settings)
            by_level = predictions.reshape(len(predictions), len(levels), -1)
            predictions = by_level[:, abs(levels - 0.5).argmin()]
        if predictions.size != self._table.size:
            raise ValueError("This metric needs as many outputs as y has columns.")
        return predictions.reshape(self._table.shape).astype(np.float64) - self._table

    def _accuracy(self) -> Any:
        """With several labels, a row is right only if all are."""
        y = self._table
        if not isinstance(self._output, Categorical):
            y = y > 0.5
        elif y.shape[1] > 1:
            y = y.argmax(axis=1, keepdims=True)
        return self._mean((self._predictions.reshape(y.shape) == y).all(axis=1))

    def _error(self) -> Any:
        return 1 - self._accuracy()

    def _log_loss(self) -> Any:
        return -self._mean(self._output._distribution(self._values(lambda z: z)).log_prob(self._y))

    def _mse(self) -> Any:
        return self._mean(self._errors**2).mean()

    def _rmse(self) -> Any:
        return np.sqrt(self._mse())

    def _mae(self) -> Any:
        return self._mean(abs(self._errors)).mean()

    def _r2(self) -> Any:
        """The mean over the outputs. A constant one scores 1 if it is met exactly, and else 0."""
        y = self._table.astype(np.float64)
        y -= y[0].copy()  # the mean of a constant is then exact
        missed, spread = self._mean(self._errors**2), self._mean((y - self._mean(y)) ** 2)
        return np.where(
            spread > 0, 1 - missed / np.where(spread > 0, spread, 1), missed == 0
        ).mean()
