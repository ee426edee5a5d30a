"""The lbfgs solver: SciPy's L-BFGS-B on the engine's gradient."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import scipy.optimize
from threadpoolctl import ThreadpoolController

from .._data import Array
from .._train import sum_gradients
from ..errors import DivergenceError
from ._objective import Objective


@functools.cache
def _thread_pools() -> Any:
    return ThreadpoolController()


class _Function:
    """The mean cost plus the penalty, which is what sgd and adam descend, of a packed vector."""

    def __init__(self, objective: Objective, alpha: float) -> None:
        self._objective = objective
        model, layout = objective.model, objective.model.layout
        self._flat, self._gradient = model.parameters, model.zeros()
        # The flat array is padded. The vector has the weights first, and then the rest.
        ordered = sorted(layout.parameters, key=lambda x: not x.tensor.is_weight)
        numbers = np.arange(layout.size)
        self._places = np.concatenate([x.view(numbers).ravel("K") for x in ordered])
        self._penalised = sum(math.prod(x.shape) for x in ordered if x.tensor.is_weight)
        self._decay = alpha / objective.unit / objective.data.total_weight()
        self.lowest = math.inf
        self.best: Array = self._flat[self._places].astype(np.float64)

    def move_to(self, point: Array) -> None:
        self._flat[self._places] = point
        self._objective.model.note_change()

    def penalty(self, point: Array) -> float:
        weights = point[: self._penalised]
        return 0.5 * self._decay * float(weights @ weights)

    def __call__(self, point: Array) -> tuple[float, Array]:
        self.move_to(point)
        try:
            cost = sum_gradients(self._objective.model, self._objective.data, self._gradient)
        except DivergenceError:
            cost = math.inf
        value = cost + self.penalty(point)
        slopes = self._gradient[self._places].astype(np.float64, copy=False)
        if not math.isfinite(value + slopes.sum()):
            if self.lowest == math.inf:
                raise DivergenceError("the first loss is NaN or infinite")
            # The line search cannot interpolate infinity, but steps back from a high value.
            return self.lowest + 10 * (abs(self.lowest) + 1), np.zeros_like(point)
        slopes[: self._penalised] += self._decay * point[: self._penalised]
        if value < self.lowest:
            self.lowest, self.best = value, point.copy()
        return value, slopes


def minimize(model: Any, objective: Objective) -> str | None:
    """Sets the estimator's `n_iter_` and `loss_`. Returns what to warn of, if anything."""
    function = _Function(objective, float(model.alpha))
    options = {"maxiter": model.max_iter, "maxfun": model.max_fun, "gtol": model.tol}
    # The threads of SciPy's BLAS would spin, between its calls, on the cores that the engine needs.
    # An OpenMP build of OpenBLAS limits them through OpenMP, so the engine's count is fixed first.
    with (
        objective.model.runtime.using_threads(objective.net.threads),
        _thread_pools().limit(limits=1, user_api="blas"),
        np.errstate(all="ignore"),
    ):
        try:
            result = scipy.optimize.minimize(
                function, function.best, method="L-BFGS-B", jac=True, options=options
            )
        finally:
            # Not at a trial point of the line search, even after Ctrl-C.
            function.move_to(function.best)
        penalty = function.penalty(function.best)
    model.n_iter_ = min(result.nit, model.max_iter)
    model.loss_ = objective.loss(function.lowest - penalty) + penalty
    if result.status == 0:
        return None
    return (
        f"lbfgs failed to converge after {model.n_iter_} iteration(s) (status={result.status}): "
        f"{result.message}. Scale the data, or raise max_iter ({model.max_iter}) or max_fun "
        f"({model.max_fun}) if it was reached."
    )
