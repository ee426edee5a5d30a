"""The rows that are held out, and their loss and score after an epoch."""

from __future__ import annotations

import copy
import math
import warnings
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer
from sklearn.model_selection import train_test_split

from .._train import measure
from ..network import MLP
from ..outputs import Bernoulli, Huber, Laplace, Quantile
from ._objective import EstimatorLoss, Examples
from ._types import Array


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
        self._objective = EstimatorLoss(net, examples, name="validation ")
        self._objective.data.inputs.check_finite()
        self._scoring = estimator.scoring
        self._passes_weights = examples.sample_weight is not None
        # R squared rewards the mean, which these losses do not aim at.
        if self._scoring is None and isinstance(net.output, Laplace | Huber | Quantile):
            self._scoring = "loss"
        self._scorer = None if self._scoring in (None, "loss") else get_scorer(self._scoring)

    def measure(self) -> tuple[float, float]:
        """The loss and the score, which are both NaN if the outputs have overflowed."""
        data, runtime = self._objective.data, self._objective.model.runtime
        with np.errstate(all="ignore"):
            loss = self._objective.loss(runtime.total_cost(data) / data.total_weight())
            if not math.isfinite(loss):
                return math.nan, math.nan
            if self._scoring is None:
                return loss, self._default_score()
        return loss, -loss if self._scorer is None else self._call(self._scorer)

    def _default_score(self) -> float:
        objective = self._objective
        if not objective.net.output.is_classifier:
            return measure(objective.model, objective.data, "r2")
        is_certain = len(self._estimator.classes_) == 1
        return 1.0 if is_certain else measure(objective.model, objective.data, "accuracy")

    def _call(self, scorer: Any) -> float:
        X, y, _, weights, _ = self._examples
        # X has been checked and has lost its names, which `predict` would warn of.
        estimator = copy.copy(self._estimator)
        vars(estimator).pop("feature_names_in_", None)
        if self._passes_weights:
            try:
                return float(scorer(estimator, X, y, sample_weight=weights))
            except TypeError as error:
                if "sample_weight" not in str(error):
                    raise
            self._passes_weights = False
            warnings.warn(
                f"The scorer {scorer!r} takes no sample_weight, so validation rows count equally.",
                stacklevel=2,
            )
        return float(scorer(estimator, X, y))
