"""Output distributions p(y | x). Each owns the last affine layer, and its cost is -log p."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from . import _checks
from . import distributions as law
from ._data import (
    COUNTS,
    PROBABILITIES,
    Array,
    Cost,
    DenseMatrix,
    Encoded,
    Support,
    array_of_labels,
    as_class,
    as_classes,
    as_codes,
    as_labels,
    as_table,
    check_support,
    real_array,
    squeeze,
    weights_by_class,
)
from ._engine import Layout, Units, special
from .initializers import Initializer, bias_field, settle_bias
from .layers import as_layers

_SHARES = Support(0, rule="probabilities cannot be negative")
_MIN_SCALE = 1e-3
_AS_GIVEN = Units()
_WHOLE = Support(0.999, 1.001, rule="it must be 1")


@dataclass(frozen=True)
class Output:
    """The base of all outputs. `init` and `bias` are those of the last layer, as for `Dense`."""

    _: KW_ONLY
    init: Initializer = field(default="glorot", repr=False, compare=False)
    bias: Initializer = bias_field()
    has_bias: bool = field(default=True, init=False, repr=False)

    is_classifier: ClassVar[bool] = False
    # The power of a real target's scale that its cost grows by. A log-density has 0.
    _degree: ClassVar[int] = 0
    _has_fixed_scale: ClassVar[bool] = False

    def __post_init__(self) -> None:
        settle_bias(self)

    def _build(self, layout: Layout, name: str) -> None:
        layout.add_affine(
            name, _checks.width("The output's width", self.width), self.init, self.bias
        )

    @property
    def width(self) -> int:
        """The number of linear outputs."""
        return self._cost.target_width

    @property
    def _cost(self) -> Cost:
        raise NotImplementedError

    @property
    def _scales(self) -> slice:
        """The linear outputs that set learned scales."""
        return slice(0)

    @property
    def _locations(self) -> slice | None:
        """The linear outputs in the units of real targets. Any later ones go through a softplus."""
        return None

    def _length(self, scale: Any) -> Any:
        """Its setting that is in the targets' units, for targets that are divided by `scale`."""
        return scale

    def _numbers(self, name: str, y: Any) -> Array:
        return real_array(name, y)

    def _named(self, values: Array) -> Array:
        """Targets or predictions as the user writes them."""
        return values

    def _encode(self, name: str, y: Array, dtype: np.dtype[Any]) -> Encoded:
        cost = self._cost
        targets = as_table(name, y, cost.target_width, dtype)
        check_support(name, targets.array, cost.support)
        return Encoded(targets, cost)

    def _distribution(self, z: Array, units: Units) -> law.Distribution:
        raise NotImplementedError

    def _point(self, z: Array) -> Array:
        """The point estimate, from the linear outputs."""
        return squeeze(z[:, : self._cost.target_width])


def layout_of(inputs: int, hidden: Any, output: Output, dtype: Any) -> Layout:
    """Checks an architecture and lays it out, without allocating."""
    layers = as_layers(hidden)
    if not isinstance(output, Output):
        raise TypeError(f"output must be a distribution such as Categorical(10): {output!r}.")
    return Layout(inputs, layers, output, dtype)


def _least_scale(min_scale: float, scale: Any) -> Any:
    """The default suits targets of unit size, so it follows their scaling."""
    return min_scale * scale if min_scale == _MIN_SCALE else min_scale


def _target_scale(units: Units) -> Any:
    return units.targets.scale if units.targets else 1.0


def _fixed_scale(z: Array, units: Units) -> Array:
    return np.full_like(z, _target_scale(units) if units.noise is None else units.noise)


def _without_nan(logits: Array) -> Array:
    """A NaN among the logits would otherwise pass for a label."""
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
        _checks.settle(self, classes=classes, label_smoothing=smoothing, class_weight=weights)

    @property
    def width(self) -> int:
        return self.classes if isinstance(self.classes, int) else len(self.classes)

    @functools.cached_property
    def _labels(self) -> Array | None:
        return array_of_labels(self.classes) if isinstance(self.classes, tuple) else None

    def _numbers(self, name: str, y: Any) -> Array:
        return as_codes(name, y, self._labels)

    def _named(self, values: Array) -> Array:
        return values if self._labels is None else self._labels[values]

    @property
    def _cost(self) -> Cost:
        return Cost("categorical", 1, (self.label_smoothing,), Support(0, self.width - 1, True))

    def _encode(self, name: str, y: Array, dtype: np.dtype[Any]) -> Encoded:
        by_class = None if self.class_weight is None else np.array(self.class_weight)
        if y.ndim != 2 or y.shape[1] == 1:
            labels = as_labels(name, y, self.width)
            targets = DenseMatrix(name, labels.astype(dtype)[:, None], dtype)
            return Encoded(targets, self._cost, None if by_class is None else by_class[labels])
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
        return Encoded(DenseMatrix(name, soft, dtype), cost, weights)

    def _distribution(self, z: Array, units: Units) -> law.Distribution:
        return law.Categorical(z, self._labels)

    def _point(self, z: Array) -> Array:
        return self._named(_without_nan(z).argmax(axis=1))


@dataclass(frozen=True)
class _Independent(Output):
    """One or more targets, each with a distribution of its own."""

    outputs: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.settle(self, outputs=_checks.width("outputs", self.outputs))


@dataclass(frozen=True)
class Bernoulli(_Independent):
    """Yes-or-no labels, by sigmoids. Targets are 0, 1 or a probability; `predict` gives 0 or 1."""

    is_classifier: ClassVar[bool] = True

    @property
    def _cost(self) -> Cost:
        return Cost("bernoulli", self.outputs, support=PROBABILITIES)

    def _distribution(self, z: Array, units: Units) -> law.Distribution:
        return law.Bernoulli(z)

    def _point(self, z: Array) -> Array:
        return squeeze(_without_nan(z) > 0).astype(np.int64)


@dataclass(frozen=True)
class _Real(_Independent):
    """Its first linear outputs are the targets' locations."""

    _has_fixed_scale: ClassVar[bool] = True

    @property
    def _locations(self) -> slice:
        return slice(0, self.outputs)

    @functools.cached_property
    def _half_width(self) -> float:
        """Of the central 90%, at a fixed scale of 1."""
        return float(self._distribution(np.zeros((1, self.width)), _AS_GIVEN)._quantile(0.95)[0, 0])


@dataclass(frozen=True)
class Gaussian(_Real):
    """Real targets. `predict` gives the mean.

    With a fixed scale, the cost is half the squared error, summed over the outputs. With
    `learn_scale`, the standard deviation is min_scale + softplus of a second linear output, and the
    cost is the whole negative log-density. `min_scale` is in the targets' units, but the default
    shrinks or grows with their scaling.
    """

    learn_scale: bool = False
    min_scale: float = _MIN_SCALE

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

    @property
    def _degree(self) -> int:  # type: ignore[override]
        return 0 if self.learn_scale else 2

    @property
    def _has_fixed_scale(self) -> bool:  # type: ignore[override]
        return not self.learn_scale

    def _length(self, scale: Any) -> Any:
        return _least_scale(self.min_scale, scale) if self.learn_scale else scale

    def _distribution(self, z: Array, units: Units) -> law.Distribution:
        mean, raw = z[:, : self.outputs], z[:, self.outputs :]
        if not self.learn_scale:
            return law.Gaussian(mean, _fixed_scale(mean, units))
        return law.Gaussian(mean, self._length(_target_scale(units)) + np.logaddexp(0, raw))


@dataclass(frozen=True)
class Laplace(_Real):
    """Real targets, by absolute error. `predict` gives the median."""

    _degree: ClassVar[int] = 1

    @property
    def _cost(self) -> Cost:
        return Cost("laplace", self.outputs)

    def _distribution(self, z: Array, units: Units) -> law.Distribution:
        return law.Laplace(z, _fixed_scale(z, units))


@dataclass(frozen=True)
class Huber(_Real):
    """Real targets, by a cost that is half the squared error up to `delta` and linear beyond."""

    delta: float = 1.0

    _degree: ClassVar[int] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.settle(self, delta=_checks.number("delta", self.delta, above=0))

    @property
    def _cost(self) -> Cost:
        return Cost("huber", self.outputs, (self.delta,))

    def _length(self, scale: Any) -> Any:
        return self.delta

    def _distribution(self, z: Array, units: Units) -> law.Distribution:
        return law.Huber(z, _fixed_scale(z, units), self.delta)


@dataclass(frozen=True)
class Poisson(_Independent):
    """Counts, with rate exp(z), which `predict` gives. Targets may be fractional, as rates are."""

    @property
    def _cost(self) -> Cost:
        return Cost("poisson", self.outputs, support=COUNTS)

    def _distribution(self, z: Array, units: Units) -> law.Distribution:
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
    min_scale: float = _MIN_SCALE

    def __post_init__(self) -> None:
        super().__post_init__()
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

    @property
    def _locations(self) -> slice:
        return slice(self.components, self._scales.start)

    def _length(self, scale: Any) -> Any:
        return _least_scale(self.min_scale, scale)

    def _distribution(self, z: Array, units: Units) -> law.Distribution:
        rest = z[:, self.components :].reshape(len(z), 2, self.components, self.outputs)
        scales = self._length(_target_scale(units)) + np.logaddexp(0, rest[:, 1])
        return law.Mixture(z[:, : self.components], rest[:, 0], scales)

    def _point(self, z: Array) -> Array:
        return self._distribution(z, _AS_GIVEN).mean()


@dataclass(frozen=True)
class Quantile(Output):
    """Quantiles at ascending `levels`, by the pinball loss summed over them. They never cross.

    `predict` gives them all, as (rows, levels) or (rows, levels, outputs). With one level, that
    axis is left out.
    """

    levels: Sequence[float] | float = (0.05, 0.5, 0.95)
    outputs: int = 1

    _degree: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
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

    @property
    def _locations(self) -> slice:
        return slice(0, self.outputs)

    def _distribution(self, z: Array, units: Units) -> law.Quantiles:
        steps = z.reshape(len(z), -1, self.outputs).copy()
        steps[:, 1:] = np.logaddexp(0, steps[:, 1:])
        return law.Quantiles(self._cost.settings, steps.cumsum(axis=1))

    def _point(self, z: Array) -> Array:
        values = self._distribution(z, _AS_GIVEN).values
        return squeeze(values[:, 0] if values.shape[1] == 1 else values)


@dataclass(frozen=True)
class CustomCost(Output):
    """Linear outputs, which `predict` gives, trained by a NumPy function.

    Parameters
    ----------
    function : callable or None
        function(z, y) takes a batch's outputs (rows, outputs) and targets (rows, targets). It
        returns each row's cost, (rows,), and that cost's gradient with respect to z,
        (rows, outputs). A model that was loaded from a file has None here.
    outputs : int
    targets : int, optional
        The number of columns of y. The default is `outputs`.
    """

    function: Callable[[Array, Array], tuple[Any, Any]] | None = field(metadata={"loaded_as": None})
    outputs: int = 1
    targets: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.function is not None and not callable(self.function):
            raise TypeError(f"CustomCost needs a function, not {self.function!r}.")
        outputs = _checks.width("outputs", self.outputs)
        targets = outputs if self.targets is None else _checks.width("targets", self.targets)
        _checks.settle(self, outputs=outputs, targets=targets)

    @property
    def width(self) -> int:
        return self.outputs

    @property
    def _cost(self) -> Cost:
        return Cost("", self.targets or self.outputs)

    def _encode(self, name: str, y: Array, dtype: np.dtype[Any]) -> Encoded:
        if self.function is None:
            raise ValueError(
                "This model's cost is a Python function, which a file cannot hold. To train or "
                "score it, load it with fusemlp.load(path, cost=your_function)."
            )
        return super()._encode(name, y, dtype)

    def _evaluate(self, z: Array, y: Array) -> tuple[Array, Array]:
        """Each row's cost, as a column, and the gradient."""
        assert self.function is not None
        answer: object = self.function(np.array(z), np.array(y, z.dtype))
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise TypeError(
                "The cost function must return a pair: each row's cost, and its gradient."
            )
        costs, gradient = (real_array("What the cost function returns", x) for x in answer)
        if costs.shape not in ((len(z),), (len(z), 1)) or squeeze(z).shape != (
            squeeze(gradient).shape if gradient.ndim == 2 else gradient.shape
        ):
            raise ValueError(
                f"The cost function must return each row's cost, of shape ({len(z)},), and a "
                f"gradient of shape {z.shape}, not {costs.shape} and {gradient.shape}."
            )
        return costs.reshape(-1, 1), gradient.reshape(z.shape)

    def _distribution(self, z: Array, units: Units) -> law.Distribution:
        raise TypeError("A CustomCost output has no distribution. Use predict for its values.")

    def _point(self, z: Array) -> Array:
        return squeeze(z)
