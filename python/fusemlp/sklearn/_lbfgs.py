"""The lbfgs solver: `fusemlp.LBFGS`, with the memory and the stopping rules of SciPy's L-BFGS-B."""

from __future__ import annotations

from typing import Any

from ._objective import EstimatorLoss

_MEMORY = 10
# The search ends at a step that lowers the loss by less than this fraction, SciPy's `ftol`.
_FTOL = 2.220446049250313e-09


def minimize(model: Any, objective: EstimatorLoss) -> str | None:
    """Trains, and returns the text of a warning if training did not converge."""
    l2 = float(model.alpha) / objective.max_weight / objective.data.total_weight() / 2
    steps, limit = 0, None
    with objective.lbfgs(_MEMORY, l2) as solver:
        while limit is None and abs(solver.point.gradient).max() > model.tol:
            before = solver.point.value
            if not solver.step():
                break
            steps, after = steps + 1, solver.point.value
            if steps >= model.max_iter:
                limit = "max_iter"
            elif solver.objective.evaluations > model.max_fun:
                limit = "max_fun"
            elif before - after <= _FTOL * max(abs(before), abs(after), 1):
                break
    model.n_iter_ = steps
    model.loss_ = objective.loss(solver.point.cost) + solver.point.value - solver.point.cost
    if limit is None:
        return None
    return (
        f"lbfgs failed to converge after {steps} iteration(s), when it reached {limit} "
        f"({getattr(model, limit)}). Scale the data, or raise that limit."
    )
