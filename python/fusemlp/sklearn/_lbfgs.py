"""The lbfgs solver: `fusemlp.LBFGS`, with the memory and the stopping rules of SciPy's L-BFGS-B."""

from __future__ import annotations

from typing import Any

from .._engine import Curvature
from .._train import Descent, Landscape, LimitedMemory
from ._objective import Objective

_MEMORY = 10
# A step that lowers the loss by less than this share ends the search.
_LEAST_GAIN = 2.220446049250313e-09


def _descend(model: Any, landscape: Landscape, descent: Descent) -> tuple[int, str | None]:
    """Returns the number of steps, and the limit that ended them, if one did."""
    steps = 0
    while abs(descent.point.gradient).max() > model.tol:
        before = descent.point.value
        if not descent.step():
            break
        steps, after = steps + 1, descent.point.value
        if steps >= model.max_iter or landscape.evaluations > model.max_fun:
            return steps, "max_iter" if steps >= model.max_iter else "max_fun"
        if before - after <= _LEAST_GAIN * max(abs(before), abs(after), 1):
            break
    return steps, None


def minimize(model: Any, objective: Objective) -> str | None:
    """Sets the estimator's `n_iter_` and `loss_`. Returns what to warn of, if anything."""
    network, data = objective.model, objective.data
    landscape = Landscape(
        network, data, float(model.alpha) / objective.unit / data.total_weight() / 2
    )
    descent = Descent(landscape, LimitedMemory(_MEMORY), Curvature(()))
    try:
        model.n_iter_, limit = _descend(model, landscape, descent)
    finally:
        # Not at a trial point of the line search, even after Ctrl-C.
        network.parameters[landscape.places] = descent.point.place
        network.note_change()
    model.loss_ = objective.loss(descent.point.cost) + descent.point.value - descent.point.cost
    return limit and (
        f"lbfgs failed to converge after {model.n_iter_} iteration(s), when it reached {limit} "
        f"({getattr(model, limit)}). Scale the data, or raise that limit."
    )
