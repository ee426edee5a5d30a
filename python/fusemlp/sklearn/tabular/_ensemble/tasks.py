"""The prediction tasks: which output a network has, and what its predictions cost.

A prediction is a row of probabilities or of standardised targets. A blend is a weighted mean of the
predictions of several networks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.special import expit, softmax

from ....network import MLP
from ....outputs import (
    Bernoulli,
    Categorical,
    Gaussian,
    Heads,
    Laplace,
    Output,
    Poisson,
    Quantile,
    Tweedie,
)
from ..._types import Array

# Rows are processed in blocks whose temporary arrays have about this many cells.
BLOCK_CELLS = 2**19

_TINY = 1e-30
# The recipes were tuned with these initial weights in the output layer.
_INIT = "glorot"


def row_blocks(rows: int, width: int, least: int = 64) -> Iterator[slice]:
    """Splits rows of `width` cells into blocks that bound the memory of temporary arrays."""
    size = max(least, BLOCK_CELLS // width)
    return (slice(first, first + size) for first in range(0, rows, size))


def network_predictions(net: MLP, inputs: Array, log_link: LogLink | None = None) -> Array:
    """Returns a matrix of the network's probabilities, or of its standardised targets."""
    if net.output.is_classifier:
        return net.predict_proba(inputs).reshape(len(inputs), -1)
    if isinstance(net.output, Heads):
        return np.column_stack([*net.predict(inputs).values()])
    if log_link is None or not has_log_link(net.output):
        return net.predict(inputs).reshape(len(inputs), -1)
    return log_link.standardised(net.linear_outputs(inputs))


def has_log_link(output: Output) -> bool:
    return isinstance(output, Poisson | Tweedie)


def quantile_levels(output: Output) -> tuple[float, ...]:
    """Returns the levels of a `Quantile`, or of heads that are such, and otherwise none."""
    parts = output.values() if isinstance(output, Heads) else [output]
    return tuple(level for part in parts for level in getattr(part, "levels", ()))


def sorted_by_level(predictions: Array, levels: int) -> Array:
    """Sorts each target's quantiles, which lie level after level in a row, so that none cross.

    Sorting functions that all rise with a column gives functions that rise with it too.
    """
    by_level = predictions.reshape(len(predictions), levels, predictions.shape[1] // levels)
    return np.sort(by_level, axis=1).reshape(predictions.shape)


class LogLink(NamedTuple):
    """Converts the outputs of networks that predict log(target / mean) to standardised targets."""

    mean: Array  # each target's mean over its standard deviation
    most_logarithm: Array  # a cap, which keeps the prediction for an unusual row finite

    def standardised(self, linear_outputs: Array) -> Array:
        return np.expm1(np.minimum(linear_outputs, self.most_logarithm)) * self.mean


@dataclass
class Task:
    """The targets and weights of a table's rows, and the cost of predictions for them."""

    targets: Array
    weights: Array | None
    log_link: LogLink | None = None
    # A mean of networks overfits later than one does, so refits train this many times as long as
    # was best for one. Probabilities gain little, since they grow too confident.
    refit_factor: ClassVar[float] = 1.15

    def at(self, rows: Array) -> Self:
        """Returns the same task with only those rows."""
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, targets=self.targets[rows], weights=weights)

    def weights_at(self, rows: Array | slice) -> Array | None:
        """Returns the weights of those rows scaled to a mean of 1, for a weighted mean of them."""
        return None if self.weights is None else self.weights[rows] / self.weights[rows].mean()

    @cached_property
    def width(self) -> int:
        """The number of columns in a prediction."""
        return self.output_and_targets()[0].width

    @property
    def strata(self) -> Array:
        """The value of each row by which folds are stratified."""
        return self.targets if self.targets.ndim == 1 else self.targets[:, 0]

    def output_and_targets(self, uses_log_link: bool = False) -> tuple[Output, Array]:
        """Returns the output layer for a new network, and the targets to train it on."""
        raise NotImplementedError

    @property
    def constant(self) -> tuple[Array, Array]:
        """The best prediction that ignores the inputs, and the linear outputs that give it."""
        raise NotImplementedError

    def reduce(self, predictions: Array, rows: Array) -> Array:
        """Keeps only what the cost depends on, such as the probability of each row's own class.

        That saves memory where there are many classes. A reduction commutes with weighted means, so
        reduced predictions can be blended.
        """
        return predictions

    def reduced_constant(self, rows: Array) -> Array:
        return self.reduce(np.broadcast_to(self.constant[0], (len(rows), self.width)), rows)

    def _costs(self, reduced: Array, rows: Array) -> Array:
        """Returns the unweighted costs, in an array whose first axis is the rows."""
        raise NotImplementedError

    def row_costs(self, reduced: Array, rows: Array) -> Array:
        """Returns the weighted cost of each row."""
        costs, weights = self._costs(reduced, rows).reshape(len(rows), -1), self.weights_at(rows)
        costs = costs[:, 0] if costs.shape[1] == 1 else costs.mean(axis=1)
        return costs if weights is None else costs * weights

    def cost(self, reduced: Array, rows: Array) -> float:
        """Returns the weighted mean cost, which is infinite if a network has diverged."""
        total = float(self.row_costs(reduced, rows).sum()) / len(rows)
        return total if math.isfinite(total) else math.inf

    def prediction_cost(self, predictions: Array, rows: Array) -> float:
        """Returns the `cost` of predictions that have not been reduced."""
        return self.cost(self.reduce(predictions, rows), rows)

    def _log_prior(self, labels: Array, classes: int) -> Array:
        """Returns the logits of a model that knows only how common each class is."""
        logits = np.log(np.bincount(labels, self.weights_at(slice(None)), classes) + 0.5)
        return logits - logits.mean()


def best_blend(
    task: Task, reduced: Sequence[Array], rows: Array, steps: int
) -> tuple[Array, float]:
    """Returns each model's share of the best blend, and the cost of that blend.

    This is greedy ensemble selection with replacement (Caruana and others, 2004).
    """
    picks, total = np.zeros(len(reduced)), np.zeros_like(reduced[0])
    for count in range(1, 1 + steps):
        costs = [task.cost((total + x) / count, rows) for x in reduced]
        picks[best := int(np.argmin(costs))] += 1
        total += reduced[best]
    return picks / picks.sum(), min(costs)


def constant_quantiles(
    values: Array, levels: Sequence[float], weights: Array | None
) -> tuple[Array, Array]:
    """Returns each column's quantiles, and the linear outputs for which `Quantile` gives them."""
    found = np.quantile(values, levels, axis=0, method="inverted_cdf", weights=weights)
    steps = np.maximum(np.diff(found, axis=0), 1e-6)
    return found.ravel(), np.append(found[0], steps + np.log(-np.expm1(-steps)))


@dataclass(kw_only=True)
class Multiclass(Task):
    """Each row's target is the number of one class."""

    classes: int

    def output_and_targets(self, uses_log_link: bool = False) -> tuple[Output, Array]:
        return Categorical(self.classes, init=_INIT, bias=self.constant[1]), self.targets

    @cached_property
    def constant(self) -> tuple[Array, Array]:
        logits = self._log_prior(self.targets, self.classes)
        return softmax(logits), logits

    def reduce(self, predictions: Array, rows: Array) -> Array:
        return predictions[np.arange(len(rows)), self.targets[rows]]

    def _costs(self, reduced: Array, rows: Array) -> Array:
        return -np.log(reduced + _TINY)


class Multilabel(Task):
    """Each row's target is a 0 or a 1 for each label."""

    def output_and_targets(self, uses_log_link: bool = False) -> tuple[Output, Array]:
        return Bernoulli(self.targets.shape[1], init=_INIT, bias=self.constant[1]), self.targets

    @cached_property
    def constant(self) -> tuple[Array, Array]:
        logits = np.array([np.diff(self._log_prior(x, 2))[0] for x in self.targets.T])
        return expit(logits), logits

    def reduce(self, predictions: Array, rows: Array) -> Array:
        return np.where(self.targets[rows], predictions, 1 - predictions)

    def _costs(self, reduced: Array, rows: Array) -> Array:
        return -np.log(reduced + 1e-7)


class RegressionLoss(NamedTuple):
    """The pinball loss if there are quantile `levels`, and otherwise a Tweedie deviance."""

    power: float = 0.0  # 0 is the squared error, 1 is Poisson's deviance, and 2 is gamma's.
    levels: tuple[float, ...] = ()


@dataclass(kw_only=True)
class Regression(Task):
    """Each row's targets are standardised numbers. With a `log_link`, none was negative."""

    loss: RegressionLoss
    ratios: Array | None  # each target over its mean, which networks with a log link learn
    # Whether each quantile level is a head of its own. One `Quantile` learns the gaps between its
    # levels, and in a monotone network those could only widen as the prediction rises.
    has_level_heads: bool = False
    refit_factor: ClassVar[float] = 1.5

    def at(self, rows: Array) -> Self:
        return replace(super().at(rows), ratios=None if self.ratios is None else self.ratios[rows])

    def output_and_targets(self, uses_log_link: bool = False) -> tuple[Output, Array]:
        (power, levels), count = self.loss, self.targets.shape[1]
        start: dict[str, Any] = {"init": _INIT, "bias": 0.0}
        if levels == (0.5,):
            return Laplace(count, **start), self.targets
        if self.has_level_heads:
            heads = Heads(tuple((str(x), Quantile(x, count, **start)) for x in levels))
            # Unlike a dict, a structured array can be indexed by rows.
            fields = np.dtype([(name, self.targets.dtype, (count,)) for name in heads])
            return heads, np.hstack([self.targets] * len(heads)).ravel().view(fields)
        if levels:
            return Quantile(levels, count, **start), self.targets
        if self.ratios is None or not (power or uses_log_link):
            return Gaussian(count, **start), self.targets
        if power > 1:
            return Tweedie(count, power, **start), self.ratios
        return Poisson(count, **start), self.ratios

    @cached_property
    def constant(self) -> tuple[Array, Array]:
        if self.loss.levels:
            found, linear = constant_quantiles(self.targets, self.loss.levels, self.weights)
            return found, found if self.has_level_heads else linear
        return np.zeros(self.width), np.zeros(self.width)

    def _costs(self, reduced: Array, rows: Array) -> Array:
        (power, levels), targets = self.loss, self.targets[rows]
        if levels:
            errors = targets[:, None] - reduced.reshape(len(rows), len(levels), -1)
            return errors * (np.array(levels)[:, None] - (errors < 0))
        if not power or self.log_link is None or self.ratios is None:
            return (reduced - targets) ** 2
        logarithm = np.log(np.maximum(1 + reduced / self.log_link.mean, _TINY))

        def integral(exponent: float) -> Array:
            return np.expm1(exponent * logarithm) / exponent if exponent else logarithm

        return integral(2 - power) - self.ratios[rows] * integral(1 - power)
