"""The rows to learn from, and the conversion of the engine's cost to scikit-learn's loss."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln, xlogy

from .._data import relative
from .._train import Problem
from ..network import MLP
from ..outputs import Poisson
from ._types import Array


class Examples(NamedTuple):
    X: Any
    y: Any  # Scorers take the targets in this form.
    targets: Array  # The engine takes them in this form.
    sample_weight: Array | None
    weights: Array | None  # These are the sample weights times the class weights.

    def take(self, rows: Array) -> Examples:
        return Examples._make(None if part is None else part[rows] for part in self)


class EstimatorLoss(Problem):
    """A row's loss is `scale` times its cost, plus its entry in `offsets`.

    The engine's weights are the user's divided by `max_weight`, so that float32 can hold any.
    They are not scaled to a mean of 1, as in `MLP.fit`, since scikit-learn's penalty depends on
    their sum.
    """

    def __init__(
        self, net: MLP, examples: Examples, subset: Array | None = None, name: str = ""
    ) -> None:
        super().__init__(net, examples.X, examples.targets, name)
        self.net, self.max_weight, data = net, 1.0, self.data
        data.subset = subset
        if examples.sample_weight is not None:
            data.sample_weight = relative(examples.sample_weight)
        if examples.weights is not None:
            self.max_weight = float(data.used(examples.weights).max())
            if self.max_weight == 0:
                raise ValueError(
                    "Sample weights must contain at least one non-zero number, but with any "
                    f"class_weight applied, every {name or 'training '}row has a weight of zero."
                )
            data.weights = np.minimum(examples.weights / self.max_weight, 1).astype(net.dtype)
        is_summed = net.output.is_classifier or isinstance(net.output, Poisson)
        self.scale = 1.0 if is_summed else 1 / net.output.width
        self.offsets: Array | None = None
        if isinstance(net.output, Poisson):
            # These turn the negative log-likelihood into half the deviance.
            y = data.targets.array.astype(np.float64)
            self.offsets = (xlogy(y, y) - y - gammaln(y + 1)).sum(axis=1)
            if data.weights is not None:
                self.offsets *= data.weights

    def loss(self, mean_cost: float) -> float:
        """Returns the mean loss of the rows in use, without the penalty."""
        if self.offsets is None:
            return self.scale * mean_cost
        return mean_cost + float(self.data.used(self.offsets).sum()) / self.data.total_weight()

    def epoch_offset(self, order: Array | None, bounds: Array, shares: Array) -> float:
        """Returns what the offsets add to an epoch's loss, given the share of each batch."""
        if self.offsets is None:
            return 0.0
        offsets = self.offsets if order is None else self.offsets[order]
        return float((np.add.reduceat(offsets, bounds[:-1]) * shares).sum())
