"""Measures of a model's predictions, by name or as a function of (y, predictions)."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from ._data import Array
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


def badness(metric: Metric, value: float, higher_is_better: bool | None = None) -> float:
    """The value, signed so that lower is better."""
    if higher_is_better is None:
        higher_is_better = isinstance(metric, str) and metric in HIGHER_IS_BETTER
    return math.inf if math.isnan(value) else -value if higher_is_better else value


class _Squares(NamedTuple):
    """Each column's weighted sum of squares, as total * 4 ** exponent, which cannot overflow."""

    total: Array
    exponent: Array

    @classmethod
    def of(cls, values: Array, weights: Array) -> _Squares:
        exponent = np.frexp(np.maximum(abs(values).max(axis=0), 1e-307))[1]
        return cls((np.ldexp(values, -exponent) ** 2 * weights).sum(axis=0), exponent)

    def in_units_of(self, exponent: Array) -> Array:
        return np.ldexp(self.total, 2 * (self.exponent - exponent))

    def plus(self, other: _Squares) -> _Squares:
        exponent = np.maximum(self.exponent, other.exponent)
        return _Squares(self.in_units_of(exponent) + other.in_units_of(exponent), exponent)


_NO_SQUARES = _Squares(np.zeros(()), np.array(-2000))


class Tally(NamedTuple):
    """The sums over some rows from which the built-in metrics follow. Two tallies can be added."""

    weight: float = 0.0
    hits: float = 0.0
    log_loss: float = 0.0
    mean_error: float = 0.0
    errors: _Squares = _NO_SQUARES
    mean: Array = np.zeros(())  # of the targets
    spread: _Squares = _NO_SQUARES  # of the targets about their mean

    @classmethod
    def of(
        cls, output: Output, names: Collection[str], z: Array, y: Array, weights: Array
    ) -> Tally:
        """From linear outputs, targets, and weights of at most 1. It sums what `names` need."""
        if not (counts := weights > 0).all():
            z, y, weights = z[counts], y[counts], weights[counts]
        tally = cls(float(weights.sum()))
        if not tally.weight:
            return tally
        table = y.reshape(len(y), -1)
        if "log_loss" in names:
            log_loss = -(output._distribution(z).log_prob(y) * weights).sum()
            tally = tally._replace(log_loss=float(log_loss))
        if any(name in _FOR_CLASSES for name in names):
            tally = tally._replace(hits=float(weights[_hits(output, z, table)].sum()))
        if any(name in _FOR_NUMBERS for name in names):
            table, weights = table.astype(np.float64), weights[:, None]
            errors, shares = _point_table(output, z, table.shape) - table, weights / tally.weight
            # Measured from the first row, the mean of a constant is exact.
            mean = table[0] + ((table - table[0]) * shares).sum(axis=0)
            tally = tally._replace(
                mean_error=float((abs(errors) * shares).sum(axis=0).mean()),
                errors=_Squares.of(errors, weights),
                mean=mean,
                spread=_Squares.of(table - mean, weights),
            )
        return tally

    def plus(self, other: Tally) -> Tally:
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight = self.weight + other.weight
        share, gap = other.weight / weight, other.mean - self.mean
        # Chan, Golub and LeVeque (1979).
        between = _Squares.of(gap[None], np.array(self.weight * share))
        return Tally(
            weight,
            self.hits + other.hits,
            self.log_loss + other.log_loss,
            self.mean_error * (1 - share) + other.mean_error * share,
            self.errors.plus(other.errors),
            self.mean + gap * share,
            self.spread.plus(other.spread).plus(between),
        )

    @np.errstate(over="ignore")
    def value(self, name: str) -> float:
        top = self.errors.exponent.max()
        mean_square = self.errors.in_units_of(top).mean() / self.weight
        match name:
            case "accuracy":
                return self.hits / self.weight
            case "error":
                return 1 - self.hits / self.weight
            case "log_loss":
                return self.log_loss / self.weight
            case "mae":
                return self.mean_error
            case "mse":
                return float(np.ldexp(mean_square, 2 * top))
            case "rmse":
                return float(np.ldexp(np.sqrt(mean_square), top))
        # R squared, averaged over the outputs. A constant one scores 1 if it is met, and else 0.
        varies = self.spread.total > 0
        missed = self.errors.in_units_of(self.spread.exponent) / np.where(
            varies, self.spread.total, 1
        )
        return float(np.where(varies, 1 - missed, self.errors.total == 0).mean())


def _hits(output: Output, z: Array, y: Array) -> Array:
    """With several labels, a row is right only if all are."""
    if not isinstance(output, Categorical):
        y = y > 0.5
    elif y.shape[1] > 1:
        y = y.argmax(axis=1, keepdims=True)
    return (output._point(z).reshape(y.shape) == y).all(axis=1)


def _point_table(output: Output, z: Array, shape: tuple[int, ...]) -> Array:
    predictions = output._point(z)
    if isinstance(output, Quantile):
        # The level that is nearest to the median stands for them all.
        levels = np.array(output._cost.settings)
        predictions = predictions.reshape(len(z), len(levels), -1)[:, abs(levels - 0.5).argmin()]
    if predictions.size != math.prod(shape):
        raise ValueError("This metric needs as many outputs as y has columns.")
    return predictions.reshape(shape)
