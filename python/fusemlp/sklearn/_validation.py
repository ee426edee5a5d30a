"""Holds out validation rows, and measures their loss and score after each epoch."""

from __future__ import annotations

import copy
import math
import warnings
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer
from sklearn.model_selection import train_test_split

from ..network import MLP
from ..outputs import Bernoulli, Huber, Laplace, Quantile
from ._objective import EstimatorLoss, Examples
from ._types import Array


def split(
    net: MLP, examples: Examples, fraction: float, rng: np.random.RandomState
) -> tuple[Array, Examples]:
    """Returns the training indices and the validation rows. Only binary targets are stratified."""
    strata = None
    if isinstance(net.output, Bernoulli) and net.output.width == 1:
        # scikit-learn's error for a class with too few rows shows these names.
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
        # R squared favours the mean, which these losses do not estimate.
        if self._scoring is None and isinstance(net.output, Laplace | Huber | Quantile):
            self._scoring = "loss"
        self._scorer = None if self._scoring in (None, "loss") else get_scorer(self._scoring)

    def measure(self) -> tuple[float, float]:
        """Returns the loss and the score, which are both NaN if the outputs have overflowed."""
        with np.errstate(all="ignore"):
            loss = self._objective.loss(self._objective.mean_cost())
            if not math.isfinite(loss):
                return math.nan, math.nan
            if self._scoring is None:
                return loss, self._default_score()
        return loss, -loss if self._scorer is None else self._call(self._scorer)

    def _default_score(self) -> float:
        if not self._objective.net.output.is_classifier:
            return self._objective.metric("r2")
        return 1.0 if len(self._estimator.classes_) == 1 else self._objective.metric("accuracy")

    def _call(self, scorer: Any) -> float:
        X, y, _, weights, _ = self._examples
        # X has been checked and has lost its names, which `predict` would warn about.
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
