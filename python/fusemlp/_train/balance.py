"""How much each head counts in a fit that chooses its own settings.

With fixed weights, a noisy head's gradients drown those of a head that is already accurate, and
the fit stops long before that one has converged. So a head whose cost has no scale is counted as
its likelihood would be at the scale of its present errors.
"""

from __future__ import annotations

import numpy as np

from .._data import Array
from .._engine import HeadSlice, Model

# A scaled target's errors count as at least this large, so that an easy head cannot take over.
# With a lower floor, the fit goes on for that head alone while a noisy one overfits.
_LEAST_ERROR = 0.02
# A head that few rows have is raised by their share to this power, which counts as at least this.
_SHARE_POWER, _LEAST_SHARE = 0.75, 0.02
# The loss of a head with fewer validation rows than this is noisy, and counts less.
_ENOUGH_ROWS = 20
_ENTROPY_OF_NORMAL = 1.42


def _loss_and_emphasis(head: HeadSlice, cost: float, unit: float) -> tuple[float, float]:
    """Returns a head's part of the loss, in nats, and the factor for its gradient."""
    output = head.output
    # Poisson's cost has a part that no fit removes, which hides the errors of small rates.
    if output.is_classifier or (output.engine_cost.name == "poisson" and unit <= 1):
        return cost, 1.0
    if output.location_outputs is not None and not output.cost_degree:
        # A learned spread already raises the gradient as it narrows, and does so unevenly.
        columns = output.engine_cost.target_width
        spread = np.exp(cost / columns - _ENTROPY_OF_NORMAL)
        return cost / columns, min(spread, 1) ** 0.5 / columns
    degree = output.cost_degree or 2
    size = degree * cost + output.width * _LEAST_ERROR**degree
    return np.log(size) / degree, 1 / size


@np.errstate(all="ignore")
def balanced(model: Model, costs: Array, rows: Array) -> tuple[float, tuple[float, ...]]:
    """Returns the loss that judges an epoch, and a factor for each head's gradient.

    It takes each head's total cost, on scaled targets, and the weight of the rows that have it.
    """
    heads, scaler = model.layout.heads, model.scaler
    losses, factors = np.zeros(len(heads)), np.ones(len(heads))
    for place in np.flatnonzero(rows):
        unit = scaler.of_head(heads[place]).cost_unit
        mean = costs[place] / rows[place] / unit
        losses[place], factors[place] = _loss_and_emphasis(heads[place], mean, unit)
    factors /= np.maximum(rows / (rows.max() or 1), _LEAST_SHARE) ** _SHARE_POWER
    weights = np.array([x.output.weight for x in heads])
    factors /= np.exp(np.average(np.log(factors), weights=weights))
    weights *= np.minimum(rows / _ENOUGH_ROWS, 1)
    loss = losses[weights > 0] @ weights[weights > 0] / (weights.max() or 1)
    return float(loss), tuple(factors.tolist()) if np.isfinite(factors).all() else ()
