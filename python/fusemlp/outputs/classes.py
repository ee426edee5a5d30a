"""Outputs for labels."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from .. import _checks, distributions
from .._data import (
    PROBABILITIES,
    Array,
    Cost,
    DenseMatrix,
    EncodedTargets,
    Support,
    array_of_labels,
    as_class,
    as_classes,
    as_codes,
    as_labels,
    as_table,
    check_support,
    in_class_order,
    squeeze,
    weights_by_class,
)
from .._engine import TargetScaler, special
from .base import Independent, Output, sigmoid, through_softmax

_SHARES = Support(0, rule="probabilities cannot be negative")
_WHOLE = Support(0.999, 1.001, rule="it must be 1")


def _without_nan(logits: Array) -> Array:
    """Refuses a NaN among the logits, which would otherwise pass for a label."""
    if math.isnan(logits.max()):
        special.refuse_nan_outputs()
    return logits


@dataclass(frozen=True)
class Categorical(Output):
    """One of several classes, by a softmax. `predict` gives the likeliest.

    Targets are labels, or rows of class probabilities.

    Parameters
    ----------
    classes : int or list
        Their number, for the labels 0, 1, ...; or the labels: text, numbers, booleans or dates.
    label_smoothing : float
        The share of each target that is spread evenly over all classes.
    class_weight : sequence or mapping, optional
        A weight for each class. In a mapping, a class that is left out has weight 1.
    """

    classes: int | Sequence[Any]
    label_smoothing: float = 0.0
    class_weight: Sequence[float] | Mapping[Any, float] | None = None

    is_classifier: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        classes = as_classes(self.classes)
        smoothing = _checks.number("label_smoothing", self.label_smoothing, least=0, below=1)
        weights = self.class_weight
        if weights is not None:
            labels = classes if isinstance(classes, tuple) else range(classes)
            if isinstance(weights, Mapping):
                weights = {as_class(label): x for label, x in weights.items()}
            weights = tuple(weights_by_class(weights, labels).tolist())
            if not any(weights):
                raise ValueError("class_weight is zero for every class.")
        _checks.set_fields(self, classes=classes, label_smoothing=smoothing, class_weight=weights)

    @property
    def width(self) -> int:
        return self.classes if isinstance(self.classes, int) else len(self.classes)

    @functools.cached_property
    def class_labels(self) -> Array | None:
        return array_of_labels(self.classes) if isinstance(self.classes, tuple) else None

    @property
    def takes_plain_targets(self) -> bool:
        return self.class_weight is None and self.class_labels is None

    def ordered_targets(self, name: str, y: Any) -> Any:
        return in_class_order(name, y, self.class_labels)

    def read_targets(self, name: str, y: Any) -> Array:
        return as_codes(name, y, self.class_labels)

    def with_labels(self, values: Array) -> Array:
        return values if self.class_labels is None else self.class_labels[values]

    @property
    def engine_cost(self) -> Cost:
        return Cost("categorical", 1, (self.label_smoothing,), Support(0, self.width - 1, True))

    @property
    def link(self) -> tuple[str, int]:
        return "softmax", self.width

    def encode_targets(self, name: str, y: Array, dtype: np.dtype[Any]) -> EncodedTargets:
        by_class = None if self.class_weight is None else np.array(self.class_weight)
        if y.ndim != 2 or y.shape[1] == 1:
            labels = as_labels(name, y, self.width)
            targets = DenseMatrix(name, labels.astype(dtype)[:, None], dtype)
            return EncodedTargets(
                targets, self.engine_cost, None if by_class is None else by_class[labels]
            )
        soft = as_table(name, y, self.width, dtype).array
        check_support(name, soft, _SHARES)
        sums = soft.sum(axis=1, dtype=np.float64, keepdims=True)
        check_support(f"The sum of {name}", sums, _WHOLE)
        weights = None
        if by_class is not None:
            soft = soft * by_class
            sums = soft.sum(axis=1, keepdims=True)
            weights = sums[:, 0]
        if by_class is not None or (abs(sums - 1) > 8 * np.finfo(dtype).eps).any():
            soft = soft / np.where(sums > 0, sums, 1)
        cost = Cost("soft_categorical", self.width, (self.label_smoothing,))
        return EncodedTargets(DenseMatrix(name, soft, dtype), cost, weights)

    def distribution_of(self, z: Array, scaler: TargetScaler) -> distributions.Distribution:
        return distributions.CategoricalDistribution(z, self.class_labels)

    def point_estimate(self, z: Array) -> Array:
        return self.with_labels(_without_nan(z).argmax(axis=1))

    def point_slopes(self, z: Array, slopes: Array) -> Array:
        return through_softmax(z, slopes)


@dataclass(frozen=True)
class Bernoulli(Independent):
    """Yes-or-no labels, by sigmoids. Targets are 0, 1 or a probability; `predict` gives 0 or 1."""

    is_classifier: ClassVar[bool] = True

    @property
    def engine_cost(self) -> Cost:
        return Cost("bernoulli", self.outputs, support=PROBABILITIES)

    @property
    def link(self) -> tuple[str, int]:
        return "sigmoid", self.outputs

    def distribution_of(self, z: Array, scaler: TargetScaler) -> distributions.Distribution:
        return distributions.BernoulliDistribution(z)

    def point_estimate(self, z: Array) -> Array:
        return squeeze(_without_nan(z) > 0).astype(np.int64)

    def point_slopes(self, z: Array, slopes: Array) -> Array:
        return slopes * (sigmoid(z) * sigmoid(-z))
