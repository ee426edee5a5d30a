"""What is predicted: the members' output and targets, and how their predictions are scored_rows.

An answer is a matrix with a row for each row. An ensemble's is a weighted mean of its members'.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, softmax

from ....network import MLP
from ....outputs import (
    Bernoulli,
    Categorical,
    Gaussian,
    Laplace,
    Output,
    Poisson,
    Quantile,
    Tweedie,
)
from ..._types import Array
from .calibration import log_prior

# Rows are processed in blocks whose temporary arrays take about this many bytes.
BLOCK_BYTES = 2**22

_TINY = 1e-30
# The recipes were tuned with these initial weights in the output layer.
_INIT = "glorot"


def network_predictions(net: MLP, inputs: Array, log_link: LogLink | None = None) -> Array:
    """Probabilities, or targets that have been standardised."""
    if net.output.is_classifier:
        return net.predict_proba(inputs).reshape(len(inputs), -1)
    if log_link is None or not isinstance(net.output, Poisson | Tweedie):
        return net.predict(inputs).reshape(len(inputs), -1)
    return np.expm1(np.minimum(net.linear_outputs(inputs), log_link.most_logarithm)) * log_link.mean


def blended_predictions(
    nets: Sequence[MLP], weights: Sequence[float], inputs: Array, log_link: LogLink | None = None
) -> Array:
    total = np.multiply(
        network_predictions(nets[0], inputs, log_link), weights[0], dtype=np.float64
    )
    for net, weight in zip(nets[1:], weights[1:], strict=True):
        total += np.multiply(network_predictions(net, inputs, log_link), weight, dtype=np.float64)
    return total


class LogLink(NamedTuple):
    """For members that give the logarithm of each target over its mean."""

    mean: Array  # in standard deviations
    most_logarithm: Array  # since an exponential must not run away on a strange row


@dataclass
class Task:
    targets: Array  # a row for each row
    weights: Array | None
    log_link: LogLink | None = None

    @cached_property
    def width(self) -> int:
        return self.output_and_targets(False)[0].width

    @property
    def strata(self) -> Array:
        """Folds get rows of all of these."""
        return self.targets if self.targets.ndim == 1 else self.targets[:, 0]

    def output_and_targets(self, uses_log_link: bool) -> tuple[Output, Array]:
        """A member's output, and its targets."""
        raise NotImplementedError

    @property
    def constant(self) -> tuple[Array, Array]:
        """The best answer that ignores the inputs, and the linear outputs that give it."""
        raise NotImplementedError

    def reduced_constant(self, rows: Array) -> Array:
        return self.reduce(np.broadcast_to(self.constant[0], (len(rows), self.width)), rows)

    def reduce(self, predictions: Array, rows: Array) -> Array:
        """What the costs need of the predictions. It must be linear in them."""
        return predictions

    def costs(self, reduced: Array, rows: Array) -> Array:
        """Any shape that begins with the rows."""
        raise NotImplementedError

    def row_costs(self, reduced: Array, rows: Array) -> Array:
        """One for each row, times its weight over the mean weight."""
        costs = self.costs(reduced, rows).reshape(len(rows), -1)
        costs = costs[:, 0] if costs.shape[1] == 1 else costs.mean(axis=1)
        if self.weights is None:
            return costs
        return costs * (self.weights[rows] / self.weights[rows].mean())

    def cost(self, reduced: Array, rows: Array) -> float:
        """The mean. It is infinite if a member has diverged."""
        total = float(self.row_costs(reduced, rows).sum()) / len(rows)
        return total if math.isfinite(total) else math.inf


def best_blend(
    task: Task, reduced: Sequence[Array], rows: Array, steps: int
) -> tuple[Array, float]:
    """Each one's share by greedy selection (Caruana and others, 2004), and the blend's cost."""
    picks, total = np.zeros(len(reduced)), np.zeros_like(reduced[0])
    for count in range(1, 1 + steps):
        costs = [task.cost((total + x) / count, rows) for x in reduced]
        picks[best := int(np.argmin(costs))] += 1
        total += reduced[best]
    return picks / picks.sum(), min(costs)


def constant_quantiles(
    values: Array, levels: Sequence[float], weights: Array | None
) -> tuple[Array, Array]:
    """The quantiles of (rows, targets), and the linear outputs for which `Quantile` gives them."""
    found = np.quantile(values, levels, axis=0, method="inverted_cdf", weights=weights)
    steps = np.maximum(np.diff(found, axis=0), 1e-6)
    return found.ravel(), np.append(found[0], steps + np.log(-np.expm1(-steps)))


@dataclass(kw_only=True)
class Multiclass(Task):
    prior: Array  # the logits of the classes' shares

    def output_and_targets(self, uses_log_link: bool) -> tuple[Output, Array]:
        return Categorical(len(self.prior), init=_INIT, bias=self.prior), self.targets

    @property
    def constant(self) -> tuple[Array, Array]:
        return softmax(self.prior), self.prior

    def reduce(self, predictions: Array, rows: Array) -> Array:
        return predictions[np.arange(len(rows)), self.targets[rows]]

    def costs(self, reduced: Array, rows: Array) -> Array:
        return -np.log(reduced + _TINY)


class Multilabel(Task):
    def output_and_targets(self, uses_log_link: bool) -> tuple[Output, Array]:
        return Bernoulli(self.targets.shape[1], init=_INIT, bias=self.constant[1]), self.targets

    @cached_property
    def constant(self) -> tuple[Array, Array]:
        logits = np.array([np.diff(log_prior(x, 2, self.weights))[0] for x in self.targets.T])
        return expit(logits), logits

    def reduce(self, predictions: Array, rows: Array) -> Array:
        return np.where(self.targets[rows], predictions, 1 - predictions)

    def costs(self, reduced: Array, rows: Array) -> Array:
        return -np.log(reduced + 1e-7)


class RegressionLoss(NamedTuple):
    """A Tweedie deviance, of which a power of 0 is the squared error; or else the pinball loss."""

    power: float = 0.0
    levels: tuple[float, ...] = ()


@dataclass(kw_only=True)
class Regression(Task):
    """Its targets are standardised. They have `log_link` if none is ever negative."""

    loss: RegressionLoss
    ratios: Array | None  # of those targets to their means

    def at(self, rows: Array | slice) -> Regression:
        weights, ratios = (None if x is None else x[rows] for x in (self.weights, self.ratios))
        return Regression(self.targets[rows], weights, self.log_link, loss=self.loss, ratios=ratios)

    def output_and_targets(self, uses_log_link: bool) -> tuple[Output, Array]:
        (power, levels), count = self.loss, self.targets.shape[1]
        start: dict[str, Any] = {"init": _INIT, "bias": 0.0}
        if levels == (0.5,):
            return Laplace(count, **start), self.targets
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
            return constant_quantiles(self.targets, self.loss.levels, self.weights)
        return np.zeros(self.width), np.zeros(self.width)

    def costs(self, reduced: Array, rows: Array) -> Array:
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
