"""Measures of a model's predictions, by name or as a function of (y, predictions)."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from ._data import Array
from ._engine import Scaler
from .outputs import Categorical, CustomCost, Huber, Output, Quantile

Metric: TypeAlias = str | Callable[[Array, Array], float]

HIGHER_IS_BETTER = frozenset({"accuracy", "r2", "auc", "average_precision"})
RANKING_METRICS = ("auc", "average_precision")
# What scikit-learn calls the second argument of a metric that needs more than labels.
_SCORE_ARGUMENTS = ("y_score", "y_proba", "y_prob", "probas_pred")
_FOR_CLASSES = ("accuracy", "error")
_FOR_NUMBERS = ("mse", "rmse", "mae", "r2")


def name_of(metric: Metric) -> str:
    if isinstance(metric, str):
        return metric
    return getattr(metric, "__name__", None) or getattr(
        getattr(metric, "func", 0), "__name__", "metric"
    )


def arguments_of(function: Callable[..., float]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return []


def takes_scores(metric: Metric) -> bool:
    """Whether a classifier must give it probabilities."""
    if isinstance(metric, str):
        return metric in RANKING_METRICS
    is_named = any(name in _SCORE_ARGUMENTS for name in arguments_of(metric)[1:2])
    return is_named or "log_loss" in name_of(metric)


def ranking_score(name: str, hits: Array, scores: Array, weights: Array) -> float:
    """The mean over the columns that have both hits and misses, or NaN if none has."""
    values = []
    for hit, score in zip(hits.T, scores.T, strict=True):
        # The weight of the hits and of the misses at each distinct score, from the highest.
        levels = np.unique_inverse(-score).inverse_indices
        yes, no = (np.bincount(levels, weights * x) for x in (hit, 1.0 - hit))
        found, wrong = yes.cumsum(), no.cumsum()
        if found[-1] > 0 and wrong[-1] > 0:
            by_level = (
                1 - (wrong - no / 2) / wrong[-1]
                if name == "auc"
                else found / np.maximum(found + wrong, 1e-300)
            )
            values.append((yes * by_level).sum() / found[-1])
    return float(np.mean(values)) if values else math.nan


def checked_metrics(metrics: Iterable[Metric], output: Output) -> dict[str, Metric]:
    """Checks that each metric suits the output."""
    known = [*(_FOR_CLASSES + RANKING_METRICS if output.is_classifier else _FOR_NUMBERS)]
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


def as_loss(metric: Metric, value: float, higher_is_better: bool | None = None) -> float:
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
        with np.errstate(all="ignore"):
            total = np.einsum("i,ij,ij->j", weights, values, values)
        if ((total > 1e-100) & (total < 1e100)).all():
            return cls(total, np.zeros(len(total), int))
        exponent = np.frexp(np.maximum(abs(values).max(axis=0), 1e-307))[1]
        values = np.ldexp(values, -exponent)
        return cls(np.einsum("i,ij,ij->j", weights, values, values), exponent)

    def in_units_of(self, exponent: Array) -> Array:
        return np.ldexp(self.total, 2 * (self.exponent - exponent))

    def plus(self, other: _Squares) -> _Squares:
        exponent = np.maximum(self.exponent, other.exponent)
        return _Squares(self.in_units_of(exponent) + other.in_units_of(exponent), exponent)


_NO_SQUARES = _Squares(np.zeros(()), np.array(-2000))


class MetricSums(NamedTuple):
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
        cls,
        output: Output,
        scaler: Scaler,
        names: Collection[str],
        z: Array,
        y: Array,
        weights: Array,
    ) -> MetricSums:
        """From linear outputs, targets, and weights of at most 1. It sums what `names` need."""
        if not (counts := weights > 0).all():
            z, y, weights = z[counts], y[counts], weights[counts]
        sums = cls(float(weights.sum()))
        if not sums.weight:
            return sums
        table = y.reshape(len(y), -1)
        if "log_loss" in names:
            log_loss = -(
                output.distribution_of(z, scaler).log_prob(decoded_targets(output, y)) * weights
            ).sum()
            sums = sums._replace(log_loss=float(log_loss))
        if any(name in _FOR_CLASSES for name in names):
            sums = sums._replace(hits=float(weights[_hits(output, z, table)].sum()))
        if any(name in _FOR_NUMBERS for name in names):
            errors = np.subtract(_point_table(output, z, table.shape), table, dtype=np.float64)
            sums = sums._replace(errors=_Squares.of(errors, weights))
            shares = weights / sums.weight
            if "mae" in names:
                sizes = np.einsum("i,ij->j", shares, np.abs(errors, out=errors))
                sums = sums._replace(mean_error=float(sizes.mean()))
            if "r2" in names:
                # Measured from the first row, the mean of a constant is exact.
                offsets = np.subtract(table, table[0], out=errors, dtype=np.float64)
                offsets -= (middle := np.einsum("i,ij->j", shares, offsets))
                sums = sums._replace(mean=table[0] + middle, spread=_Squares.of(offsets, weights))
        return sums

    def plus(self, other: MetricSums) -> MetricSums:
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight = self.weight + other.weight
        share, gap = other.weight / weight, other.mean - self.mean
        # Chan, Golub and LeVeque (1979).
        between = _Squares.of(gap.reshape(1, -1), np.array([self.weight * share]))
        return MetricSums(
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


def decoded_targets(output: Output, y: Array) -> Array:
    """With labels in the place of their codes. Rows of probabilities stay as they are."""
    return output.with_labels(y) if y.size == len(y) else y


def _hits(output: Output, z: Array, y: Array) -> Array:
    """With several labels, a row is right only if all are."""
    if not isinstance(output, Categorical):
        y = y > 0.5
    else:
        y = decoded_targets(output, y.argmax(axis=1, keepdims=True) if y.shape[1] > 1 else y)
    return (output.point_estimate(z).reshape(y.shape) == y).all(axis=1)


def _point_table(output: Output, z: Array, shape: tuple[int, ...]) -> Array:
    predictions = output.point_estimate(z)
    if isinstance(output, Quantile):
        # The level that is nearest to the median stands for them all.
        levels = np.array(output.engine_cost.settings)
        predictions = predictions.reshape(len(z), len(levels), -1)[:, abs(levels - 0.5).argmin()]
    if predictions.size != math.prod(shape):
        raise ValueError("This metric needs as many outputs as y has columns.")
    return predictions.reshape(shape)
