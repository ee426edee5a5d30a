"""The lbfgs solver: `fusemlp.LBFGS`, with the memory and the stopping rules of SciPy's L-BFGS-B."""

from __future__ import annotations

from typing import Any

from .._engine import Curvature
from .._train import LimitedMemory, Objective, QuasiNewtonSolver
from ._objective import EstimatorLoss

_MEMORY = 10
# A step that lowers the loss by less than this share ends the search.
_LEAST_GAIN = 2.220446049250313e-09


def _descend(model: Any, function: Objective, solver: QuasiNewtonSolver) -> tuple[int, str | None]:
    """Returns the number of steps, and the limit that ended them, if one did."""
    steps = 0
    while abs(solver.point.gradient).max() > model.tol:
        before = solver.point.value
        if not solver.step():
            break
        steps, after = steps + 1, solver.point.value
        if steps >= model.max_iter or function.evaluations > model.max_fun:
            return steps, "max_iter" if steps >= model.max_iter else "max_fun"
        if before - after <= _LEAST_GAIN * max(abs(before), abs(after), 1):
            break
    return steps, None


def minimize(model: Any, objective: EstimatorLoss) -> str | None:
    """Sets the estimator's `n_iter_` and `loss_`. Returns what to warn of, if anything."""
    network, data = objective.model, objective.data
    function = Objective(
        network, data, float(model.alpha) / objective.unit / data.total_weight() / 2
    )
    solver = QuasiNewtonSolver(function, LimitedMemory(_MEMORY), Curvature(()))
    try:
        model.n_iter_, limit = _descend(model, function, solver)
    finally:
        # Not at a trial point of the line search, even after Ctrl-C.
        network.parameters[function.places] = solver.point.place
        network.note_change()
    model.loss_ = objective.loss(solver.point.cost) + solver.point.value - solver.point.cost
    return limit and (
        f"lbfgs failed to converge after {model.n_iter_} iteration(s), when it reached {limit} "
        f"({getattr(model, limit)}). Scale the data, or raise that limit."
    )
