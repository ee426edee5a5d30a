"""Output distributions p(y | x). Each owns the last affine layer, and its cost is -log p."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from . import _checks
from . import distributions as law
from ._core import Array, Cost
from ._custom_cost import CustomCost
from ._matrix import DenseMatrix
from ._output import Encoded, Output
from ._targets import as_labels, as_table, check_support, squeeze

__all__ = [
    "Bernoulli",
    "Categorical",
    "CustomCost",
    "Gaussian",
    "Huber",
    "Laplace",
    "Mixture",
    "Output",
    "Poisson",
    "Quantile",
]


def _without_nan(logits: Array) -> Array:
    """A NaN among the logits would otherwise pass for a label."""
    if math.isnan(logits.max()):
        raise FloatingPointError(
            "The network's outputs are NaN: a weight is NaN or infinite, or X is far too large."
        )
    return logits


@dataclass(frozen=True)
class Categorical(Output):
    """One of several classes, by a softmax. `predict` gives the likeliest.

    Targets are integer labels, or rows of class probabilities.

    Parameters
    ----------
    classes : int
    label_smoothing : float
        The share of each target that is spread evenly over all classes.
    class_weight : sequence or mapping, optional
        A weight for each class. In a mapping, a class that is left out has weight 1.
    """

    classes: int
    label_smoothing: float = 0.0
    class_weight: Sequence[float] | Mapping[int, float] | None = None

    is_classifier: ClassVar[bool] = True

    def __post_init__(self) -> None:
        classes = _checks.width("classes", self.classes)
        smoothing = _checks.number("label_smoothing", self.label_smoothing, least=0, below=1)
        weights = self.class_weight
        if isinstance(weights, Mapping):
            for label in weights:
                _checks.whole("A label in class_weight", label, least=0, most=classes - 1)
            weights = [weights.get(label, 1.0) for label in range(classes)]
        if weights is not None:
            if np.shape(weights) != (classes,):
                raise ValueError(f"class_weight must have a number for each of {classes} classes.")
            weights = tuple(_checks.number("class_weight", x, least=0) for x in weights)
            if not any(weights):
                raise ValueError("class_weight is zero for every class.")
        _checks.settle(self, classes=classes, label_smoothing=smoothing, class_weight=weights)

    @property
    def width(self) -> int:
        return self.classes

    @property
    def _cost(self) -> Cost:
        return Cost("categorical", 1, (self.label_smoothing,))

    def _encode(self, name: str, y: Array, dtype: np.dtype[Any]) -> Encoded:
        by_class = None if self.class_weight is None else np.array(self.class_weight)
        if y.ndim != 2 or y.shape[1] == 1:
            labels = as_labels(name, y, self.classes)
            targets = DenseMatrix(name, labels.astype(dtype)[:, None], dtype)
            return Encoded(targets, self._cost, None if by_class is None else by_class[labels])
        soft = as_table(name, y, self.classes, dtype).array
        check_support(name, soft, lambda block: block >= 0, "probabilities cannot be negative")
        sums = soft.sum(axis=1, dtype=np.float64, keepdims=True)
        check_support(f"The sum of {name}", sums, lambda s: abs(s - 1) < 1e-3, "it must be 1")
        weights = None
        if by_class is not None:
            soft = soft * by_class
            sums = soft.sum(axis=1, keepdims=True)
            weights = sums[:, 0]
        if by_class is not None or (abs(sums - 1) > 8 * np.finfo(dtype).eps).any():
            soft = soft / np.where(sums > 0, sums, 1)
        cost = Cost("soft_categorical", self.classes, (self.label_smoothing,))
        return Encoded(DenseMatrix(name, soft, dtype), cost, weights)

    def _distribution(self, z: Array) -> law.Distribution:
        return law.Categorical(z)

    def _point(self, z: Array) -> Array:
        return _without_nan(z).argmax(axis=1)


@dataclass(frozen=True)
class _Independent(Output):
    """One or more targets, each with a distribution of its own."""

    outputs: int = 1

    def __post_init__(self) -> None:
        _checks.settle(self, outputs=_checks.width("outputs", self.outputs))

    @property
    def _cost(self) -> Cost:
        return Cost(type(self).__name__.lower(), self.outputs)


@dataclass(frozen=True)
class Bernoulli(_Independent):
    """Yes-or-no labels, by sigmoids. Targets are 0, 1 or a probability; `predict` gives 0 or 1."""

    is_classifier: ClassVar[bool] = True

    def _check_support(self, name: str, y: Array) -> None:
        check_support(name, y, lambda y: (y >= 0) & (y <= 1), "Bernoulli targets lie in [0, 1]")

    def _distribution(self, z: Array) -> law.Distribution:
        return law.Bernoulli(z)

    def _point(self, z: Array) -> Array:
        return squeeze(_without_nan(z) > 0).astype(np.int64)


@dataclass(frozen=True)
class Gaussian(_Independent):
    """Real targets. `predict` gives the mean.

    With a fixed scale, the cost is half the squared error, summed over the outputs. With
    `learn_scale`, the standard deviation is min_scale + softplus of a second linear output, and the
    cost is the whole negative log-density.
    """

    learn_scale: bool = False
    min_scale: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.settle(
            self,
            learn_scale=_checks.flag("learn_scale", self.learn_scale),
            min_scale=_checks.number("min_scale", self.min_scale, least=1e-12),
        )

    @property
    def width(self) -> int:
        return self.outputs * (2 if self.learn_scale else 1)

    @property
    def _scales(self) -> slice:
        return slice(self.outputs, None)

    @property
    def _cost(self) -> Cost:
        name = "scaled_gaussian" if self.learn_scale else "gaussian"
        return Cost(name, self.outputs, (self.min_scale,))

    def _distribution(self, z: Array) -> law.Distribution:
        mean, raw = z[:, : self.outputs], z[:, self.outputs :]
        scale = self.min_scale + np.logaddexp(0, raw) if self.learn_scale else np.ones_like(mean)
        return law.Gaussian(mean, scale)


@dataclass(frozen=True)
class Laplace(_Independent):
    """Real targets, by absolute error. `predict` gives the median."""

    def _distribution(self, z: Array) -> law.Distribution:
        return law.Laplace(z)


@dataclass(frozen=True)
class Huber(_Independent):
    """Real targets, by a cost that is half the squared error up to `delta` and linear beyond."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.settle(self, delta=_checks.number("delta", self.delta, above=0))

    @property
    def _cost(self) -> Cost:
        return Cost("huber", self.outputs, (self.delta,))

    def _distribution(self, z: Array) -> law.Distribution:
        return law.Huber(z, self.delta)


@dataclass(frozen=True)
class Poisson(_Independent):
    """Counts, with rate exp(z), which `predict` gives. Targets may be fractional, as rates are."""

    def _check_support(self, name: str, y: Array) -> None:
        check_support(name, y, lambda y: y >= 0, "Poisson targets cannot be negative")

    def _distribution(self, z: Array) -> law.Distribution:
        return law.Poisson(z)

    def _point(self, z: Array) -> Array:
        return squeeze(np.exp(z))


@dataclass(frozen=True)
class Mixture(Output):
    """A mixture of diagonal Gaussians (Bishop, 1994). `predict` gives its mean.

    Each standard deviation is min_scale + softplus of a linear output, so none can collapse.
    """

    components: int
    outputs: int = 1
    min_scale: float = 1e-3

    def __post_init__(self) -> None:
        _checks.settle(
            self,
            components=_checks.width("components", self.components),
            outputs=_checks.width("outputs", self.outputs),
            min_scale=_checks.number("min_scale", self.min_scale, least=1e-12),
        )

    @property
    def width(self) -> int:
        return self.components * (1 + 2 * self.outputs)

    @property
    def _scales(self) -> slice:
        return slice(self.components * (1 + self.outputs), None)

    @property
    def _cost(self) -> Cost:
        return Cost("mixture", self.outputs, (self.min_scale,))

    def _distribution(self, z: Array) -> law.Distribution:
        rest = z[:, self.components :].reshape(len(z), 2, self.components, self.outputs)
        scales = self.min_scale + np.logaddexp(0, rest[:, 1])
        return law.Mixture(z[:, : self.components], rest[:, 0], scales)

    def _point(self, z: Array) -> Array:
        return self._distribution(z).mean()


@dataclass(frozen=True)
class Quantile(Output):
    """Quantiles at ascending `levels`, by the pinball loss summed over them. They never cross.

    `predict` gives them all, as (rows, levels) or (rows, levels, outputs). With one level, that
    axis is left out.
    """

    levels: Sequence[float] | float = (0.05, 0.5, 0.95)
    outputs: int = 1

    def __post_init__(self) -> None:
        given = np.atleast_1d(self.levels).tolist()
        levels = tuple(_checks.number("A quantile level", x, above=0, below=1) for x in given)
        if not levels or any(low >= high for low, high in pairwise(levels)):
            raise ValueError(f"levels must be one or more ascending numbers, not {self.levels!r}.")
        _checks.settle(self, levels=levels, outputs=_checks.width("outputs", self.outputs))

    @property
    def width(self) -> int:
        return len(self._cost.settings) * self.outputs

    @property
    def _cost(self) -> Cost:
        assert isinstance(self.levels, tuple)
        return Cost("quantile", self.outputs, self.levels)

    def _distribution(self, z: Array) -> law.Quantiles:
        steps = z.reshape(len(z), -1, self.outputs).copy()
        steps[:, 1:] = np.logaddexp(0, steps[:, 1:])
        return law.Quantiles(self._cost.settings, steps.cumsum(axis=1))

    def _point(self, z: Array) -> Array:
        values = self._distribution(z).values
        return squeeze(values[:, 0] if values.shape[1] == 1 else values)
