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
    typical_square = 1.0  # of the residuals of a model that has learned nothing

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

    def residuals_near(self, at: Measured, slopes: Slopes, near: Measured) -> Array:
        """Returns the residuals at a point `near` another, under the curvature `at` that other."""
        return near.residuals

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
        self.typical_square = weight

    @staticmethod
    def _checked(name: str, given: Any, shape: tuple[int, ...]) -> Array:
        array = real_array(name, given)
        if array.shape != shape:
            raise ValueError(f"{name} must have the shape {shape}, not {array.shape}.")
        return array.astype(np.float64, copy=False)

    def _residuals(self, values: Array, constants: Array) -> Array:
        given = self._function(values, constants)
        name = "What the function of Residuals returns"
        return self._checked(name, given, (self.rows,)) * self._root

    @np.errstate(all="ignore")
    def check_slopes(self, constants: Array) -> None:
        """Refuses slopes that disagree with the function's differences in most of the rows."""
        at, rng = self.measure(constants), np.random.default_rng(0)
        (by_values, by_constants), step = self.slopes(at, constants), 1e-5
        moves, shifts = (
            step * rng.normal(size=by_values.shape),
            step * rng.normal(size=len(constants)),
        )
        changes = (moves * self.evaluator.factor).reshape(self._shape)
        sizes = abs(by_values * at.values.reshape(moves.shape) / self.evaluator.factor)
        rounding = 1e-13 * (abs(at.residuals) + sizes.sum(axis=(1, 2)))
        for name, change, shift, predicted in (
            ("values", changes, 0 * shifts, (by_values * moves).sum(axis=(1, 2))),
            (
                "constants",
                0 * changes,
                shifts,
                0 if by_constants is None else by_constants @ shifts,
            ),
        ):
            above, below = (
                self._residuals(at.values + x * change, constants + x * shift) for x in (1, -1)
            )
            found = (above - below) / 2
            allowed = 0.02 * (abs(found) + abs(predicted)) + 0.1 * abs(
                above + below - 2 * at.residuals
            )
            if np.mean(abs(found - predicted) > allowed + rounding + step**2.5) > 0.5:
                raise ValueError(
                    f"The slopes of Residuals by the {name} are not those of its function. It must "
                    "give them by the values or, if there are constants, as a pair of both."
                )

    def measure(self, constants: Array) -> Measured:
        found = self.evaluator(self.inputs).astype(np.float64, copy=False)
        values = self.evaluator.in_user_units(found).reshape(self._shape)
        values.flags.writeable = False
        return self._of_squares(values, self._residuals(values, constants))

    def slopes(self, at: Measured, constants: Array) -> Slopes:
        given, by_constants = self._slopes(at.values, constants), None
        if (
            isinstance(given, tuple | list)
            and len(given) == 2
            and np.ndim(given[0]) == len(self._shape)
        ):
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
