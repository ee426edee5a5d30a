"""Metrics of a model's predictions. A metric is a name, or a function of (y, predictions)."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ._data import Array
from ._engine import HeadSlice, Layout, TargetScaler
from .outputs import Bounded, Categorical, CustomCost, Huber, Output, Quantile, Tweedie

Metric: TypeAlias = str | Callable[[Array, Array], float]

HIGHER_IS_BETTER = frozenset({"accuracy", "r2", "auc", "average_precision"})
RANKING_METRICS = ("auc", "average_precision")
# scikit-learn gives these names to the second argument of a metric that needs probabilities.
_SCORE_ARGUMENTS = ("y_score", "y_proba", "y_prob", "probas_pred")
_LABEL_METRICS = ("accuracy", "error")
_REGRESSION_METRICS = ("mse", "rmse", "mae", "r2")


def name_of(metric: Metric) -> str:
    if isinstance(metric, str):
        return metric
    wrapped = getattr(metric, "func", None)  # a functools.partial has no name of its own
    return getattr(metric, "__name__", None) or getattr(wrapped, "__name__", "metric")


def arguments_of(function: Callable[..., float]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return []


def takes_scores(metric: Metric) -> bool:
    """Returns whether the metric needs a classifier's probabilities in place of its labels."""
    if isinstance(metric, str):
        return metric in RANKING_METRICS
    is_named = any(name in _SCORE_ARGUMENTS for name in arguments_of(metric)[1:2])
    return is_named or "log_loss" in name_of(metric)


def ranking_score(name: str, labels: Array, scores: Array, weights: Array) -> float:
    """Returns the mean "auc" or "average_precision" of the columns with both labels, or NaN."""
    values = []
    for label, score in zip(labels.T, scores.T, strict=True):
        # Each distinct score is a threshold, and the highest comes first.
        thresholds = np.unique_inverse(-score).inverse_indices
        positives, negatives = (np.bincount(thresholds, weights * x) for x in (label, 1.0 - label))
        true_positives, false_positives = positives.cumsum(), negatives.cumsum()
        if true_positives[-1] > 0 and false_positives[-1] > 0:
            if name == "auc":
                terms = 1 - (false_positives - negatives / 2) / false_positives[-1]
            else:
                terms = true_positives / np.maximum(true_positives + false_positives, 1e-300)
            values.append((positives * terms).sum() / true_positives[-1])
    return float(np.mean(values)) if values else math.nan


def _known_metrics(output: Output) -> list[str]:
    known = [*(_LABEL_METRICS + RANKING_METRICS if output.is_classifier else _REGRESSION_METRICS)]
    if not isinstance(output, Quantile | CustomCost | Huber | Tweedie | Bounded):
        known.append("log_loss")
    return known


def _checked_metrics(metrics: Iterable[Metric], head: HeadSlice) -> dict[str, Metric]:
    """Returns the metrics by name, after checking that each suits the output."""
    output, is_head = head.output, head.number is not None
    known = _known_metrics(output) + ["loss"] * is_head
    widths_differ = isinstance(output, CustomCost) and output.targets != output.outputs
    named: dict[str, Metric] = {}
    for metric in metrics:
        if not callable(metric) and metric not in known:
            hint = " To monitor the loss, name it 'loss'." if str(metric).endswith("_loss") else ""
            raise ValueError(
                f"The metric {metric!r} is not one for a {type(output).__name__} output. Choose "
                f"from {', '.join(known)}, or pass a function of (y, predictions).{hint}"
            )
        if not callable(metric) and widths_differ:
            raise ValueError(f"The metric {metric!r} needs as many outputs as y has columns.")
        name = name_of(metric)
        if (name == "loss" and (callable(metric) or not is_head)) or named.setdefault(
            name, metric
        ) != metric:
            raise ValueError(f"Two metrics are called {name!r}. Give each function its own name.")
    return named


def _heads_of(metric: Any, layout: Layout) -> tuple[Sequence[HeadSlice], Metric]:
    """Returns the heads that a metric is for, and the metric without a head's name."""
    if layout.has_heads and isinstance(metric, str) and "." in metric:
        metric = tuple(metric.rsplit(".", 1))
    if isinstance(metric, tuple):
        return [layout.head_named("A metric", metric[0])], metric[1]
    heads = [x for x in layout.heads if metric in ("loss", *_known_metrics(x.output))]
    if callable(metric) and takes_scores(metric):
        heads = [x for x in layout.heads if x.output.is_classifier]
    return heads or layout.heads, metric


def checked_metrics(metrics: Iterable[Any], layout: Layout) -> list[dict[str, Metric]]:
    """Returns each head's metrics by name. One that names no head is for all that it suits."""
    found = [_heads_of(metric, layout) for metric in metrics]
    return [
        _checked_metrics([x for heads, x in found if head in heads], head) for head in layout.heads
    ]


def full_name(head: HeadSlice, name: str) -> str:
    """Returns the name of a head's metric in a `History`."""
    return name if head.number is None else f"{head.name}.{name}"


def as_loss(metric: Metric, value: float, higher_is_better: bool | None = None) -> float:
    """Returns a metric's value, negated if necessary so that lower is better. NaN is the worst."""
    if higher_is_better is None:
        higher_is_better = isinstance(metric, str) and metric.rpartition(".")[2] in HIGHER_IS_BETTER
    return math.inf if math.isnan(value) else -value if higher_is_better else value


class _SumOfSquares(NamedTuple):
    """Each column's weighted sum of squares, as total * 4 ** exponent, which cannot overflow."""

    total: Array
    exponent: Array

    @classmethod
    def of(cls, values: Array, weights: Array) -> _SumOfSquares:
        with np.errstate(all="ignore"):
            total = np.einsum("i,ij,ij->j", weights, values, values)
        if ((total > 1e-100) & (total < 1e100)).all():
            return cls(total, np.zeros(len(total), int))
        exponent = np.frexp(np.maximum(abs(values).max(axis=0), 1e-307))[1]
        values = np.ldexp(values, -exponent)
        return cls(np.einsum("i,ij,ij->j", weights, values, values), exponent)

    def in_units_of(self, exponent: Array) -> Array:
        return np.ldexp(self.total, 2 * (self.exponent - exponent))

    def plus(self, other: _SumOfSquares) -> _SumOfSquares:
        exponent = np.maximum(self.exponent, other.exponent)
        return _SumOfSquares(self.in_units_of(exponent) + other.in_units_of(exponent), exponent)


_NO_SQUARES = _SumOfSquares(np.zeros(()), np.array(-2000))


class MetricSums(NamedTuple):
    """The sums over some rows that the built-in metrics need. `plus` merges two sets of rows."""

    weight: float = 0.0
    correct: float = 0.0
    log_loss: float = 0.0
    mean_absolute_error: float = 0.0
    errors: _SumOfSquares = _NO_SQUARES
    target_mean: Array = np.zeros(())
    deviations: _SumOfSquares = _NO_SQUARES  # the targets' squared distances from their mean

    @classmethod
    def of(
        cls,
        output: Output,
        scaler: TargetScaler,
        names: Collection[str],
        z: Array,
        y: Array,
        weights: Array,
    ) -> MetricSums:
        """Sums what the named metrics need, from linear outputs z and weights of at most 1."""
        if not (has_weight := weights > 0).all():
            z, y, weights = z[has_weight], y[has_weight], weights[has_weight]
        sums = cls(float(weights.sum()))
        if not sums.weight:
            return sums
        table = y.reshape(len(y), -1)
        if "log_loss" in names:
            log_probs = output.distribution_of(z, scaler).log_prob(decoded_targets(output, y))
            sums = sums._replace(log_loss=float(-(log_probs * weights).sum()))
        if any(name in _LABEL_METRICS for name in names):
            sums = sums._replace(correct=float(weights[_is_correct(output, z, table)].sum()))
        if any(name in _REGRESSION_METRICS for name in names):
            predictions = _point_predictions(output, z, table.shape)
            errors = np.subtract(predictions, table, dtype=np.float64)
            sums = sums._replace(errors=_SumOfSquares.of(errors, weights))
            shares = weights / sums.weight
            if "mae" in names:
                sizes = np.einsum("i,ij->j", shares, np.abs(errors, out=errors))
                sums = sums._replace(mean_absolute_error=float(sizes.mean()))
            if "r2" in names:
                # Subtracting the first row makes the mean of a constant column exact.
                offsets = np.subtract(table, table[0], out=errors, dtype=np.float64)
                offsets -= (middle := np.einsum("i,ij->j", shares, offsets))
                deviations = _SumOfSquares.of(offsets, weights)
                sums = sums._replace(target_mean=table[0] + middle, deviations=deviations)
        return sums

    def plus(self, other: MetricSums) -> MetricSums:
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight = self.weight + other.weight
        share, gap = other.weight / weight, other.target_mean - self.target_mean
        # Sums of squared deviations merge by the formula of Chan, Golub and LeVeque (1979).
        between = _SumOfSquares.of(gap.reshape(1, -1), np.array([self.weight * share]))
        return MetricSums(
            weight,
            self.correct + other.correct,
            self.log_loss + other.log_loss,
            self.mean_absolute_error * (1 - share) + other.mean_absolute_error * share,
            self.errors.plus(other.errors),
            self.target_mean + gap * share,
            self.deviations.plus(other.deviations).plus(between),
        )

    @np.errstate(over="ignore")
    def value(self, name: str) -> float:
        top = self.errors.exponent.max()
        mean_square = self.errors.in_units_of(top).mean() / self.weight
        match name:
            case "accuracy":
                return self.correct / self.weight
            case "error":
                return 1 - self.correct / self.weight
            case "log_loss":
                return self.log_loss / self.weight
            case "mae":
                return self.mean_absolute_error
            case "mse":
                return float(np.ldexp(mean_square, 2 * top))
            case "rmse":
                return float(np.ldexp(np.sqrt(mean_square), top))
        # R squared is averaged over targets. A constant one scores 1 without errors, and else 0.
        total, exponent = self.deviations
        unexplained = self.errors.in_units_of(exponent) / np.where(total > 0, total, 1)
        return float(np.where(total > 0, 1 - unexplained, self.errors.total == 0).mean())


def decoded_targets(output: Output, y: Array) -> Array:
    """Returns y with labels in place of class codes. Rows of probabilities stay as they are."""
    return output.with_labels(y) if y.size == len(y) else y


def _is_correct(output: Output, z: Array, y: Array) -> Array:
    """Returns whether each row is predicted correctly. With several labels, all must be right."""
    if not isinstance(output, Categorical):
        y = y > 0.5
    else:
        y = decoded_targets(output, y.argmax(axis=1, keepdims=True) if y.shape[1] > 1 else y)
    return (output.point_estimate(z).reshape(y.shape) == y).all(axis=1)


def _point_predictions(output: Output, z: Array, shape: tuple[int, ...]) -> Array:
    predictions = output.point_estimate(z)
    if isinstance(output, Quantile):
        # The metrics use the quantile whose level is nearest to the median.
        levels = np.array(output.engine_cost.settings)
        predictions = predictions.reshape(len(z), len(levels), -1)[:, abs(levels - 0.5).argmin()]
    if predictions.size != math.prod(shape):
        raise ValueError("This metric needs as many outputs as y has columns.")
    return predictions.reshape(shape)
