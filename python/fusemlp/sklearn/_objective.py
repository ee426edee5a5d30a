"""Rows to learn from, and how the engine's cost on them becomes scikit-learn's loss."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln, xlogy

from .._data import as_dataset, relative
from ..network import MLP
from ..outputs import Poisson
from ._types import Array


class Examples(NamedTuple):
    X: Any
    y: Any  # as scorers take it
    targets: Array  # as the engine does
    sample_weight: Array | None
    weights: Array | None  # times the class weights

    def take(self, rows: Array) -> Examples:
        return Examples._make(None if part is None else part[rows] for part in self)


class EstimatorLoss:
    """A row's loss is `scale` times its cost, plus its entry in `offsets`.

    The engine's weights are the user's divided by `unit`, so that float32 can hold any.
    """

    def __init__(
        self, net: MLP, examples: Examples, subset: Array | None = None, name: str = ""
    ) -> None:
        self.net, self.model = net, net._model
        self.data = data = as_dataset(net._model.layout, examples.X, examples.targets, prefix=name)
        self.unit = 1.0
        data.subset = subset
        if examples.sample_weight is not None:
            data.sample_weight = relative(examples.sample_weight)
        if examples.weights is not None:
            self.unit = float(data.used(examples.weights).max())
            if self.unit == 0:
                raise ValueError(
                    "Sample weights must contain at least one non-zero number, but with any "
                    f"class_weight applied, every {name or 'training '}row has a weight of zero."
                )
            data.weights = np.minimum(examples.weights / self.unit, 1).astype(net.dtype)
        is_summed = net.output.is_classifier or isinstance(net.output, Poisson)
        self.scale = 1.0 if is_summed else 1 / net.output.width
        self.offsets: Array | None = None
        if isinstance(net.output, Poisson):
            # From the negative log-likelihood to half the deviance.
            y = data.targets.array.astype(np.float64)
            self.offsets = (xlogy(y, y) - y - gammaln(y + 1)).sum(axis=1)
            if data.weights is not None:
                self.offsets *= data.weights

    def loss(self, mean_cost: float) -> float:
        """Over all the rows in use, without the penalty."""
        if self.offsets is None:
            return self.scale * mean_cost
        return mean_cost + float(self.data.used(self.offsets).sum()) / self.data.total_weight()
