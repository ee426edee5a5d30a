"""BFGS and L-BFGS, one step at a time. No sum goes through BLAS, whose threads could change it."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

import numpy as np

from .._data import Array, Dataset
from .._engine import Curvature, Model, loader
from ..errors import DivergenceError
from .gradients import FullGradient
from .line_search import Trial, search

_EPSILON = float(np.finfo(np.float64).eps)
# If the line search fails along the gradient, this many ever shorter steps are tried.
_LAST_TRIES = 30


def _dot(left: Array, right: Array) -> float:
    return float(np.einsum("i,i->", left, right))


class Point(NamedTuple):
    """The trainable parameters, packed in float64, with the objective and its gradient there."""

    parameters: Array
    value: float
    gradient: Array
    cost: float  # This is the value without the penalty.


class Objective:
    """The mean cost plus l2 times the squared weights. Evaluating it sets the model's weights."""

    def __init__(
        self,
        model: Model,
        data: Dataset,
        l2: float,
        frozen: tuple[int, ...] = (),
        rounds: bool = False,
    ) -> None:
        self.model, self._l2, self.evaluations = model, l2, 0
        self._full = FullGradient(model, data, frozen, rounds)
        trained = [x for number, x in enumerate(model.layout.parameters) if number not in frozen]
        # The flat array is padded. A point has the weights first, and then the other parameters.
        trained.sort(key=lambda x: not x.tensor.is_weight)
        numbers = np.arange(model.layout.size)
        self.indices = np.concatenate([x.view(numbers).ravel() for x in trained])
        self._weights = slice(sum(math.prod(x.shape) for x in trained if x.tensor.is_weight))

    def at(self, parameters: Array) -> Point:
        """Evaluates the nearest point in the model's dtype. An overflow gives the value inf."""
        self.evaluations += 1
        with np.errstate(all="ignore"):
            rounded = parameters.astype(self.model.layout.dtype)
            self.model.parameters[self.indices] = rounded
            self.model.note_change()
            parameters = rounded.astype(np.float64, copy=False)
            try:
                value = cost = self._full()
            except DivergenceError:
                value = cost = math.inf
            gradient = self._full.gradient[self.indices].astype(np.float64, copy=False)
            if self._l2:
                weights = parameters[self._weights]
                value += self._l2 * _dot(weights, weights)
                gradient[self._weights] += 2 * self._l2 * weights
            is_finite = math.isfinite(value + _dot(gradient, gradient))
        return Point(parameters, value if is_finite else math.inf, gradient, cost)

    def start(self) -> Point:
        point = self.at(self.model.parameters[self.indices])
        if point.value == math.inf:
            raise DivergenceError("the first loss or its gradient is NaN or infinite")
        return point


class InverseHessian(Protocol):
    """A way to estimate the inverse Hessian. An empty `Curvature` stands for the identity."""

    def times(self, curvature: Curvature, gradient: Array) -> Array: ...

    def after(
        self, curvature: Curvature, old: Point, new: Point, direction: Array, length: float
    ) -> tuple[Curvature, Array]:
        """Returns the estimate after a step, and its product with the new gradient."""


class LimitedMemory(NamedTuple):
    """The L-BFGS estimate, from the last `memory` steps and their changes of gradient."""

    memory: int

    def times(self, curvature: Curvature, gradient: Array) -> Array:
        loader.native.multiply_pairs(curvature.pairs[-self.memory :], result := gradient.copy())
        return result

    def after(
        self, curvature: Curvature, old: Point, new: Point, direction: Array, length: float
    ) -> tuple[Curvature, Array]:
        s, y = pair = np.array([new.parameters - old.parameters, new.gradient - old.gradient])
        if _dot(s, y) > _EPSILON * abs(_dot(s, old.gradient)):
            curvature = curvature._replace(pairs=(*curvature.pairs, pair)[-self.memory :])
        return curvature, self.times(curvature, new.gradient)


class SelfScaled(NamedTuple):
    """Self-scaled BFGS. Each update waits for the next product, so a step reads the matrix once."""

    model: Model  # The products run on this model's threads.

    def _old_product(self, curvature: Curvature, gradient: Array) -> Array:
        """Applies the pending update to the matrix, and returns its product with the gradient."""
        if curvature.matrix is None or curvature.change is None:
            return gradient
        return loader.native.multiply_inverse(
            self.model.runtime.native_model, curvature.matrix, curvature.change, gradient
        )

    @staticmethod
    def _changed(product: Array, change: Array, gradient: Array) -> Array:
        left, right = change[2:].reshape(2, -1)
        return change[1] * product + _dot(right, gradient) * left + _dot(left, gradient) * right

    def times(self, curvature: Curvature, gradient: Array) -> Array:
        """Uses the same sums as `after`, so that a resumed fit gives the same bits."""
        matrix, change = curvature.matrix, curvature.change
        if matrix is None or change is None or matrix[-1] == change[0]:
            return self._old_product(curvature, gradient)
        unchanged = curvature._replace(change=np.append(matrix[-1], change[1:]))
        return self._changed(self._old_product(unchanged, gradient), change, gradient)

    def after(
        self, curvature: Curvature, old: Point, new: Point, direction: Array, length: float
    ) -> tuple[Curvature, Array]:
        product, size = self._old_product(curvature, new.gradient), len(direction)
        s, y = new.parameters - old.parameters, new.gradient - old.gradient
        # s is the step, y the change of the gradient, and h_y the old estimate times y.
        s_y, decrease = _dot(s, y), -_dot(s, old.gradient)
        if not 0 < _EPSILON * decrease < s_y:
            return curvature, product
        # The estimate grows if the step met less curvature than it expected, and never shrinks.
        scale, h_y = max(length * decrease / s_y, 1), product + direction
        right = (1 + scale * _dot(y, h_y) / s_y) / (2 * s_y) * s - scale / s_y * h_y
        if (matrix := curvature.matrix) is None:
            matrix = np.zeros(size**2 + 1)
            matrix[: -1 : size + 1] = 1
        change = np.concatenate([[matrix[-1] + 1, scale], s, right])
        if not np.isfinite(change).all():
            return curvature, product
        return curvature._replace(matrix=matrix, change=change), self._changed(
            product, change, new.gradient
        )


class QuasiNewtonSolver:
    """Minimizes an objective, starting from its model's current parameters."""

    def __init__(
        self, objective: Objective, estimate: InverseHessian, curvature: Curvature
    ) -> None:
        self.objective, self._estimate, self.curvature = objective, estimate, curvature
        self.point, self.length = objective.start(), 0.0
        self._direction = -estimate.times(curvature, self.point.gradient)

    @property
    def indices(self) -> Array:
        """The places of a point's parameters in the model's flat array."""
        return self.objective.indices

    @property
    def cost(self) -> float:
        return self.point.cost

    def _search_along(self, direction: Array, is_steepest: bool) -> tuple[Point, float] | None:
        """Returns the lowest point along a direction with its step length, or None if no gain."""
        start, slope = self.point, _dot(direction, self.point.gradient)
        best = start, 0.0

        def evaluate(length: float) -> Trial:
            nonlocal best
            point = self.objective.at(start.parameters + length * direction)
            if point.value < best[0].value:
                best = point, length
            return Trial(length, point.value, _dot(direction, point.gradient))

        if not -math.inf < slope < 0:
            return None
        length = min(1 / math.sqrt(-slope), 1e10) if is_steepest else 1.0
        search(evaluate, Trial(0.0, start.value, slope), length)
        for _ in range(_LAST_TRIES if is_steepest else 0):
            if best[0] is start:
                evaluate(length := length / 4)
        return None if best[0] is start else best

    @np.errstate(all="ignore")
    def step(self, may_restart: bool = True) -> bool:
        """Takes a step. Returns False, with nothing changed, if it finds no lower point.

        If it `may_restart`, it first forgets the curvature and tries steepest descent.
        """
        curvature, direction = self.curvature, self._direction
        is_steepest = not curvature.pairs and curvature.matrix is None
        found = self._search_along(direction, is_steepest)
        if found is None and may_restart and not is_steepest:
            curvature, direction = Curvature(curvature.frozen), -self.point.gradient
            found = self._search_along(direction, is_steepest=True)
        if found is None:
            return False
        new, length = found
        curvature, product = self._estimate.after(curvature, self.point, new, direction, length)
        self.curvature, self.point, self.length, self._direction = curvature, new, length, -product
        return True
