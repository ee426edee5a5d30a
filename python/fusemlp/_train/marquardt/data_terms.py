"""Turns a data set's cost into terms: squared errors, or a likelihood in its Gauss-Newton form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._data import Array, Cost, Dataset, DerivativeSpec, Matrix
from ..._engine import DerivativeEvaluator, Layout, Model, loader
from ..._engine.special import softplus
from ...outputs.base import sigmoid, softmax
from .terms import Measured, Slopes, Term

# A curvature counts as at least this, so that a gradient can be divided by its root.
_LEAST_CURVATURE = 1e-12
_SQUARES = ("gaussian", "partial_gaussian")
_SOFTMAXES = ("categorical", "soft_categorical")
# Each other cost is a log-likelihood only up to a factor, which a Bayesian fit estimates.
_WITHOUT_NOISE = (*_SOFTMAXES, "bernoulli", "scaled_gaussian")


def _logistic_slope(z: Array) -> Array:
    return sigmoid(z) * sigmoid(-z)


def _of_learned_scale(z: Array, y: Array, least: Array) -> Array:
    raw = z[:, y.shape[1] :]
    return np.hstack([np.ones_like(raw), 2 * sigmoid(raw) ** 2]) / np.tile(
        (least + softplus(raw)) ** 2, 2
    )


# Each gives the second derivative of a cost by each linear output z, averaged over the targets that
# the model predicts (Fisher's information). Huber's is that of reweighted least squares. They take
# z, the targets and the cost's setting. A softmax has diag(p) - p p', and gives the p.
_CURVATURES: dict[str, Callable[[Array, Array, Array], Array]] = {
    "huber": lambda z, y, delta: delta / np.maximum(abs(z - y), delta),
    "bernoulli": lambda z, *_: _logistic_slope(z),
    "poisson": lambda z, *_: np.exp(z),
    "tweedie": lambda z, _, power: np.exp((2 - power) * z),
    "bounded_sigmoid": lambda z, *_: _logistic_slope(z) ** 2,
    "bounded_tanh": lambda z, *_: (4 * _logistic_slope(2 * z)) ** 2,
    "scaled_gaussian": _of_learned_scale,
    **dict.fromkeys(_SOFTMAXES, lambda z, *_: softmax(z)),
}


def has_curvature(output: Any) -> bool:
    """Returns whether one head's cost has a Gauss-Newton form."""
    return output.engine_cost.name in (*_SQUARES, *_CURVATURES)


def check_has_curvature(layout: Layout) -> None:
    for head in layout.heads:
        if not has_curvature(head.output):
            raise ValueError(
                f"The cost of {type(head.output).__name__} has no Gauss-Newton form, which "
                "Levenberg-Marquardt needs. Use BFGS, or an output such as Gaussian or Huber."
            )


class _CellTerm(Term):
    """A term with a residual for each cell of its values that `is_used` marks."""

    def __init__(
        self,
        evaluator: DerivativeEvaluator,
        inputs: Matrix,
        is_used: Array,
        groups: Array,
        weight: float,
    ) -> None:
        """`groups` has the noise group of each column."""
        self._row_of, self._column_of = np.nonzero(is_used)
        self._cells = slice(None) if is_used.all() else np.flatnonzero(is_used)
        self._is_plain = is_used.shape[1] == 1 and is_used.all()
        group_of = np.unique(groups[self._column_of], return_inverse=True)[1]
        super().__init__(evaluator, inputs, group_of, weight)

    def _values(self) -> Array:
        return self.evaluator(self.inputs).astype(np.float64, copy=False)

    def _used(self, table: Array) -> Array:
        return table.reshape(-1)[self._cells]

    def seeds(self, slopes: Slopes, rows: slice, scales: Array) -> tuple[Any, Array]:
        """Takes slopes that are each residual's root, and the rows' probabilities or None."""
        roots, shares = slopes.by_values
        roots = (roots[rows] * scales)[:, None]
        if self._is_plain:
            return self.inputs.take(rows), roots
        row_of = self._row_of[rows]
        seeds = self._column_of[rows, None] == np.arange(self.evaluator.width)
        return self.inputs.take(row_of), roots * (
            seeds if shares is None else seeds - shares[row_of]
        )


class SquaresTerm(_CellTerm):
    """Half the weighted squared errors. A target of NaN is unknown."""

    def __init__(
        self,
        evaluator: DerivativeEvaluator,
        inputs: Matrix,
        y: Array,
        weights: Array,
        weight: float,
    ) -> None:
        """`weights` has the shape of y. An output's derivatives share a noise group."""
        is_used = (weights > 0) & ~np.isnan(y)
        super().__init__(evaluator, inputs, is_used, np.array(evaluator.spec.columns), weight)
        self._targets, self._roots = self._used(y), np.sqrt(self._used(weights))
        centre = 0 if evaluator.spec.inputs[0] else np.mean(self._targets)
        self.typical_square = float(np.mean(((self._targets - centre) * self._roots) ** 2))

    def measure(self, constants: Array) -> Measured:
        values = self._values()
        return self._of_squares(values, (self._used(values) - self._targets) * self._roots)

    def slopes(self, at: Measured, constants: Array) -> Slopes:
        return Slopes((self._roots, None))


class LikelihoodTerm(_CellTerm):
    """Another cost, whose gradient g and curvature R'R by the outputs give residuals g / R."""

    def __init__(
        self,
        evaluator: DerivativeEvaluator,
        inputs: Matrix,
        y: Array,
        weights: Array,
        weight: float,
        cost: Cost,
    ) -> None:
        """`weights` is a column."""
        width = evaluator.width
        is_used = np.broadcast_to(weights > 0, (len(y), width))
        super().__init__(evaluator, inputs, is_used, np.zeros(width), weight)
        self._y, self._weights, self._cost = y, weights, cost
        table = np.reshape(cost.by_target or (*(*cost.settings, 1)[:1], 1, 1), (3, -1))
        self._setting = np.array(cost.settings) if cost.name == "tweedie" else table[0]
        self._factors = weights * np.resize(table[2], width)
        self.has_noise = cost.name not in _WITHOUT_NOISE
        if self.has_noise:  # The variance of the targets grows as their mean to this power.
            power = {"poisson": 1, "tweedie": self._setting}.get(cost.name, 0)
            used = y[weights[:, 0] > 0]
            squares = used.var(axis=0) / np.maximum(abs(used.mean(axis=0)), 1e-100) ** power
            if cost.name == "huber":
                squares = np.minimum(squares, squares**0.5 * self._setting)
            self.typical_square = float(np.mean(squares * table[2]))

    def _curvature(self, z: Array) -> tuple[Array, Array | None]:
        found = _CURVATURES[self._cost.name](z, self._y, self._setting)
        roots = np.sqrt(self._used(np.maximum(found, _LEAST_CURVATURE) * self._factors))
        return roots, found if self._cost.name in _SOFTMAXES else None

    def measure(self, constants: Array) -> Measured:
        z = self._values()
        costs, gradient = loader.native.evaluate_cost(self._cost, z, self._y)
        total = np.where(self._weights > 0, costs, 0)[:, 0] @ self._weights[:, 0]
        residuals = self._used(gradient * self._weights) / self._curvature(z)[0]
        return Measured(z, residuals, np.array([total]))

    def slopes(self, at: Measured, constants: Array) -> Slopes:
        return Slopes(self._curvature(at.values))

    def residuals_near(self, at: Measured, slopes: Slopes, near: Measured) -> Array:
        (roots, shares), change = slopes.by_values, near.values - at.values
        if shares is not None:
            change -= (shares * change).sum(axis=1, keepdims=True)
        return at.residuals + roots * self._used(change)


def terms_of(model: Model, given: Dataset) -> list[Term]:
    """Returns a term for each head that has targets, and one for any known derivatives."""
    data, layout = given.as_fitted().compact(), model.layout
    data.inputs.check_finite()
    whole, table = data.cost.as_trained(), data.targets.array.astype(np.float64)
    spec = whole.derivatives or DerivativeSpec.of_outputs(layout.width)
    weight, terms, end = 1 / data.total_weight(), list[Term](), 0
    for number, cost in enumerate(whole.parts):
        y, weights = table, np.ones(data.rows) * (1 if data.weights is None else data.weights)
        if whole.heads:
            columns, factors = whole.columns_of(number)
            y, weights = np.ascontiguousarray(y[:, columns]), weights * y[:, factors] * cost.weight
        own = spec.part(slice(end, end := end + (cost.outputs or layout.width)))
        evaluator = DerivativeEvaluator(layout, model.runtime.native_model, own)
        if not (weights[:, None] * ~np.isnan(y)).any():
            continue
        if cost.name in _SQUARES:
            by_column = np.array(cost.by_target[2 * y.shape[1] :] or np.ones(y.shape[1]))
            terms.append(
                SquaresTerm(evaluator, data.inputs, y, np.outer(weights, by_column), weight)
            )
        else:
            terms.append(LikelihoodTerm(evaluator, data.inputs, y, weights[:, None], weight, cost))
    return terms
