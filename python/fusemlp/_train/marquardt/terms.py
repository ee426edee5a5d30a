"""The parts of a least-squares objective. Each gives residuals, and their slopes by its outputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._data import Array, Matrix, real_array
from ..._engine import DerivativeEvaluator, Derivatives


class Measured(NamedTuple):
    """A term at some parameters."""

    values: Array  # what the network gives, with a row for each row of the inputs
    residuals: Array
    costs: Array  # of each noise group


class Slopes(NamedTuple):
    """The slopes of a term's residuals. Each kind of term has its own form of `by_values`."""

    by_values: Any
    by_constants: Array | None = None


class Term:
    """Residuals that depend on what `evaluator` gives for the `inputs`.

    Each residual belongs to a noise group, whose residuals share a variance in a Bayesian fit. In
    any other fit, the objective has the term's cost times `weight`.
    """

    points = 1  # the rows of the inputs that one residual reads
    has_noise = True  # whether its variances are unknown

    def __init__(
        self, evaluator: DerivativeEvaluator, inputs: Matrix, group_of: Array, weight: float
    ) -> None:
        self.evaluator, self.inputs, self.group_of, self.weight = (
            evaluator,
            inputs,
            group_of,
            weight,
        )
        self.rows, self.groups = len(group_of), int(group_of.max()) + 1

    def measure(self, constants: Array) -> Measured:
        """Evaluates the term at the model's present weights."""
        raise NotImplementedError

    def slopes(self, at: Measured, constants: Array) -> Slopes:
        raise NotImplementedError

    def seeds(self, slopes: Slopes, rows: slice, scales: Array) -> tuple[Any, Array]:
        """Returns the inputs of some residuals, and their scaled gradients by the values."""
        raise NotImplementedError

    def residuals_near(self, at: Measured, slopes: Slopes, constants: Array) -> Array:
        """Returns the residuals at the model's present weights, which are near those of `at`."""
        return self.measure(constants).residuals

    def typical_square(self, at: Measured) -> float:
        """Returns the mean square of the residuals of a model that has learned nothing."""
        return float(np.mean(at.residuals**2))

    def _of_squares(self, values: Array, residuals: Array) -> Measured:
        if self.groups == 1:
            return Measured(values, residuals, np.array([residuals @ residuals / 2]))
        return Measured(values, residuals, np.bincount(self.group_of, residuals**2) / 2)


class FunctionTerm(Term):
    """The residuals that the user's functions compute from derivatives, as `Residuals` describes.

    `shape` is that of the user's inputs, without their last axis.
    """

    evaluator: Derivatives

    def __init__(
        self,
        derivatives: Derivatives,
        inputs: Matrix,
        shape: tuple[int, ...],
        functions: tuple[Callable[..., Any], Callable[..., Any]],
        weight: float,
    ) -> None:
        super().__init__(derivatives, inputs, np.zeros(shape[0], np.intp), 1 / shape[0])
        self.points, self._shape = inputs.rows // shape[0], (*shape, *derivatives.shape)
        (self._function, self._slopes), self._root = functions, weight**0.5

    @staticmethod
    def _checked(name: str, given: Any, shape: tuple[int, ...]) -> Array:
        array = real_array(name, given)
        if array.shape != shape:
            raise ValueError(f"{name} must have the shape {shape}, not {array.shape}.")
        return array.astype(np.float64, copy=False)

    def measure(self, constants: Array) -> Measured:
        found = self.evaluator(self.inputs).astype(np.float64, copy=False)
        values = self.evaluator.in_user_units(found).reshape(self._shape)
        values.flags.writeable = False
        given = self._function(values, constants)
        residuals = self._checked("What the function of Residuals returns", given, (self.rows,))
        return self._of_squares(values, residuals * self._root)

    def slopes(self, at: Measured, constants: Array) -> Slopes:
        given, by_constants = self._slopes(at.values, constants), None
        if isinstance(given, tuple) and len(given) == 2:
            shape = self.rows, len(constants)
            by_constants = (
                self._checked("The slopes by the constants", given[1], shape) * self._root
            )
            given = given[0]
        by_values = self._checked("The slopes by the values", given, self._shape)
        factors = self.evaluator.factor * self._root
        return Slopes(by_values.reshape(self.rows, self.points, -1) * factors, by_constants)

    def seeds(self, slopes: Slopes, rows: slice, scales: Array) -> tuple[Any, Array]:
        inputs = self.inputs.take(slice(rows.start * self.points, rows.stop * self.points))
        seeds = slopes.by_values[rows] * scales[:, None, None]
        return inputs, seeds.reshape(-1, self.evaluator.width)
