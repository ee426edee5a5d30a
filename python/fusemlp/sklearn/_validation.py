"""The rows that are held out, and their loss and score after an epoch."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer
from sklearn.model_selection import train_test_split

from .._core import Array
from ..metrics import Scorer
from ..network import MLP
from ..outputs import Bernoulli, Huber, Laplace, Quantile
from ._objective import Examples, Objective


def split(
    net: MLP, examples: Examples, fraction: float, rng: np.random.RandomState
) -> tuple[Array, Examples]:
    """The numbers of the training rows, and the rest. Only two classes are stratified."""
    strata = None
    if isinstance(net.output, Bernoulli) and net.output.width == 1:
        # The names that scikit-learn gives them when a class has too few rows.
        strata = np.where(examples.targets, "True", "False")
    kept, held = train_test_split(
        np.arange(len(examples.targets)), test_size=fraction, stratify=strata, random_state=rng
    )
    if len(held) < 2:
        raise ValueError(
            "The validation set is too small: it has one row, and needs two. Raise "
            "validation_fraction, or pass X_val and y_val."
        )
    return kept, examples.take(held)


class Validation:
    def __init__(self, estimator: Any, net: MLP, examples: Examples) -> None:
        self._estimator = estimator
        self._examples = examples
        self._objective = Objective(net, examples, name="validation ")
        self._objective.data.inputs.check_finite()
        self._scoring = estimator.scoring
        # R squared rewards the mean, which these losses do not aim at.
        if self._scoring is None and isinstance(net.output, Laplace | Huber | Quantile):
            self._scoring = "loss"
        self._scorer = None if self._scoring in (None, "loss") else get_scorer(self._scoring)

    def measure(self) -> tuple[float, float]:
        """The loss and the score, which are both NaN if the outputs have overflowed."""
        data, runtime = self._objective.data, self._objective.net._runtime
        with np.errstate(all="ignore"):
            loss = self._objective.loss(runtime.total_cost(data) / data.total_weight())
            if not math.isfinite(loss):
                return math.nan, math.nan
            if self._scoring is None:
                return loss, self._default_score(Scorer(runtime, data))
        return loss, -loss if self._scorer is None else self._call(self._scorer)

    def _default_score(self, scorer: Scorer) -> float:
        if not self._objective.net.output.is_classifier:
            return scorer.measure("r2")
        return 1.0 if len(self._estimator.classes_) == 1 else scorer.measure("accuracy")

    def _call(self, scorer: Any) -> float:
        X, y, _, weights, _ = self._examples
        extra = {} if weights is None else {"sample_weight": weights}
        # X has been checked and has lost its names, which `predict` would warn of.
        names = vars(self._estimator).pop("feature_names_in_", None)
        try:
            return float(scorer(self._estimator, X, y, **extra))
        finally:
            if names is not None:
                self._estimator.feature_names_in_ = names
