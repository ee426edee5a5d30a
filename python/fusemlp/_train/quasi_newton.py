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
# If all else fails, so many ever shorter steps straight downhill are tried.
_LAST_TRIES = 30


def _dot(left: Array, right: Array) -> float:
    return float(np.einsum("i,i->", left, right))


class Point(NamedTuple):
    """The parameters that train, packed in float64, with the objective there."""

    place: Array
    value: float
    gradient: Array
    cost: float  # the value without the penalty


class Objective:
    """The mean cost plus l2 times the squared weights. It tries each place on the given model."""

    def __init__(
        self, model: Model, data: Dataset, l2: float, frozen: tuple[int, ...] = ()
    ) -> None:
        self.model, self._l2, self.evaluations = model, l2, 0
        self._full = FullGradient(model, data, frozen)
        trained = [x for number, x in enumerate(model.layout.parameters) if number not in frozen]
        # The flat array is padded. A place has the weights first, and then the rest.
        trained.sort(key=lambda x: not x.tensor.is_weight)
        numbers = np.arange(model.layout.size)
        self.places = np.concatenate([x.view(numbers).ravel() for x in trained])
        self._weights = slice(sum(math.prod(x.shape) for x in trained if x.tensor.is_weight))

    def at(self, place: Array) -> Point:
        """At the nearest place that the model's dtype has. An overflow gives the value inf."""
        self.evaluations += 1
        with np.errstate(all="ignore"):
            self.model.parameters[self.places] = place = place.astype(self.model.layout.dtype)
            self.model.note_change()
            place = place.astype(np.float64, copy=False)
            try:
                value = cost = self._full()
            except DivergenceError:
                value = cost = math.inf
            gradient = self._full.gradient[self.places].astype(np.float64, copy=False)
            if self._l2:
                weights = place[self._weights]
                value += self._l2 * _dot(weights, weights)
                gradient[self._weights] += 2 * self._l2 * weights
            is_finite = math.isfinite(value + _dot(gradient, gradient))
        return Point(place, value if is_finite else math.inf, gradient, cost)

    def start(self) -> Point:
        point = self.at(self.model.parameters[self.places])
        if point.value == math.inf:
            raise DivergenceError("the first loss or its gradient is NaN or infinite")
        return point


class InverseHessian(Protocol):
    """A way to estimate the inverse Hessian. An empty `Curvature` stands for the identity."""

    def times(self, curvature: Curvature, gradient: Array) -> Array: ...

    def after(
        self, curvature: Curvature, old: Point, new: Point, direction: Array, length: float
    ) -> tuple[Curvature, Array]:
        """The estimate after a step, and its product with the new gradient."""


class LimitedMemory(NamedTuple):
    memory: int

    def times(self, curvature: Curvature, gradient: Array) -> Array:
        loader.native.multiply_pairs(curvature.pairs[-self.memory :], result := gradient.copy())
        return result

    def after(
        self, curvature: Curvature, old: Point, new: Point, direction: Array, length: float
    ) -> tuple[Curvature, Array]:
        step, rise = pair = np.array([new.place - old.place, new.gradient - old.gradient])
        if _dot(step, rise) > _EPSILON * abs(_dot(step, old.gradient)):
            curvature = curvature._replace(pairs=(*curvature.pairs, pair)[-self.memory :])
        return curvature, self.times(curvature, new.gradient)


class SelfScaled(NamedTuple):
    """Each step's change of the matrix waits for the next product, so a step reads it only once."""

    model: Model  # whose threads it uses

    def _old_product(self, curvature: Curvature, gradient: Array) -> Array:
        """With the waiting change made."""
        if curvature.matrix is None or curvature.change is None:
            return gradient
        engine = self.model.runtime.model
        return loader.native.multiply_inverse(engine, curvature.matrix, curvature.change, gradient)

    @staticmethod
    def _changed(product: Array, change: Array, gradient: Array) -> Array:
        left, right = change[2:].reshape(2, -1)
        return change[1] * product + _dot(right, gradient) * left + _dot(left, gradient) * right

    def times(self, curvature: Curvature, gradient: Array) -> Array:
        """By the same sums as `after`, so that a fit goes on to the bit."""
        matrix, change = curvature.matrix, curvature.change
        if matrix is None or change is None or matrix[-1] == change[0]:
            return self._old_product(curvature, gradient)
        unchanged = curvature._replace(change=np.append(matrix[-1], change[1:]))
        return self._changed(self._old_product(unchanged, gradient), change, gradient)

    def after(
        self, curvature: Curvature, old: Point, new: Point, direction: Array, length: float
    ) -> tuple[Curvature, Array]:
        product, size = self._old_product(curvature, new.gradient), len(direction)
        step, rise = new.place - old.place, new.gradient - old.gradient
        bend, fall = _dot(step, rise), -_dot(step, old.gradient)
        if not 0 < _EPSILON * fall < bend:
            return curvature, product
        # The estimate grows if the step met less curvature than it expected, and never shrinks.
        scale, image = max(length * fall / bend, 1), product + direction
        right = (1 + scale * _dot(rise, image) / bend) / (2 * bend) * step - scale / bend * image
        if (matrix := curvature.matrix) is None:
            matrix = np.zeros(size**2 + 1)
            matrix[: -1 : size + 1] = 1
        change = np.concatenate([[matrix[-1] + 1, scale], step, right])
        if not np.isfinite(change).all():
            return curvature, product
        return curvature._replace(matrix=matrix, change=change), self._changed(
            product, change, new.gradient
        )


class QuasiNewtonSolver:
    """Goes down a landscape from where its model stands."""

    def __init__(
        self, objective: Objective, estimate: InverseHessian, curvature: Curvature
    ) -> None:
        self._objective, self._estimate, self.curvature = objective, estimate, curvature
        self.point, self.length = objective.start(), 0.0
        self._direction = -estimate.times(curvature, self.point.gradient)

    def _along(self, direction: Array, is_plain: bool) -> tuple[Point, float] | None:
        """The lowest point that a line search meets, and its length, if that is lower than this."""
        start, slope = self.point, _dot(direction, self.point.gradient)
        best = start, 0.0

        def evaluate(length: float) -> Trial:
            nonlocal best
            point = self._objective.at(start.place + length * direction)
            if point.value < best[0].value:
                best = point, length
            return Trial(length, point.value, _dot(direction, point.gradient))

        if not -math.inf < slope < 0:
            return None
        length = min(1 / math.sqrt(-slope), 1e10) if is_plain else 1.0
        search(evaluate, Trial(0.0, start.value, slope), length)
        for _ in range(_LAST_TRIES * is_plain):
            if best[0] is start:
                evaluate(length := length / 4)
        return None if best[0] is start else best

    @np.errstate(all="ignore")
    def step(self) -> bool:
        """Returns False, with nothing changed, if not even a step straight downhill goes lower."""
        curvature, direction = self.curvature, self._direction
        is_plain = not curvature.pairs and curvature.matrix is None
        if (found := self._along(direction, is_plain)) is None and not is_plain:
            curvature, direction = Curvature(curvature.frozen), -self.point.gradient
            found = self._along(direction, is_plain=True)
        if found is None:
            return False
        new, length = found
        curvature, product = self._estimate.after(curvature, self.point, new, direction, length)
        self.curvature, self.point, self.length, self._direction = curvature, new, length, -product
        return True
