"""Checks a regressor's loss and targets, and transforms the targets for its networks."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from .... import _checks
from ....outputs import Quantile
from ..._types import Array
from .._reading.cells import read_column
from .._reading.numbers import target_numbers
from .tasks import LogLink, Regression, RegressionLoss

# A network with a log link predicts at most this many times the largest target of training.
_HEADROOM = 2


def checked_loss(name: Any, quantile: Any, power: Any) -> RegressionLoss:
    """Returns the loss that the regressor's parameters describe, or raises ValueError."""
    if quantile is not None and name != "quantile":
        raise ValueError(f"quantile is for loss='quantile', but the loss is {name!r}.")
    match name:
        case "squared_error" | "poisson" | "gamma":
            return RegressionLoss({"squared_error": 0.0, "poisson": 1.0, "gamma": 2.0}[name])
        case "tweedie":
            return RegressionLoss(_checks.number("power", power, least=1, most=2))
        case "absolute_error" | "quantile":
            return RegressionLoss(
                levels=Quantile(0.5 if quantile is None else quantile).engine_cost.settings
            )
    raise ValueError(
        "loss must be 'squared_error', 'absolute_error', 'poisson', 'gamma', 'tweedie' or "
        f"'quantile', not {name!r}."
    )


def read_targets(name: str, y: Array, loss: RegressionLoss) -> Array:
    """Returns the targets as a (rows, targets) matrix, and refuses any that the loss forbids."""
    columns = y.reshape(len(y), -1).T
    values = np.column_stack([target_numbers(name, read_column(name, x)) for x in columns])
    for is_bad, what in (
        (np.isinf(values), "an infinite value (infinity) at row {}. Drop or replace it."),
        (np.isnan(values), "a missing value (NaN) at row {}. Drop that row."),
        ((values < 0) & (loss.power > 0), "a negative value at row {}, which this loss forbids."),
        ((values == 0) & (loss.power == 2), "a zero at row {}. The loss 'tweedie' allows zeros."),
    ):
        if is_bad.any():
            raise ValueError(f"{name} has " + what.format(is_bad.any(axis=1).argmax()))
    return values


class TargetTransform(NamedTuple):
    """Maps between the user's targets and the standardised ones in which networks are blended.

    An `MLP`'s own scaler cannot do this, so the networks here turn it off. It is fitted to each
    network's rows, and networks of different folds, with and without a log link, must share units
    to be blended. It also leaves targets near unit size as they are, and does not centre those
    with many zeros, whereas the race takes the mean to be exactly 0 and the deviation 1.

    The transform also keeps predictions to the targets' sign. A field is a number, or an array if
    there are several targets.
    """

    mean: Any
    scale: Any
    bounds: tuple[Any, Any]  # of predictions: zero on one side, if the targets have one sign
    most_logarithm: Array | None  # the cap of the `LogLink`, or None if no network may use one

    @classmethod
    def of(
        cls, values: Array, weights: Array | None, loss: RegressionLoss, training_rows: int
    ) -> tuple[TargetTransform, Regression]:
        """Fits the transform to the targets, and returns it with the task of predicting them.

        Networks start at the mean, so it is that of the first `training_rows`, without X_val.
        """
        low, high = values.min(axis=0), values.max(axis=0)
        own_weights = None if weights is None else weights[:training_rows]
        magnitude = _power_of_two(np.maximum(-low, high))
        values = values / magnitude
        mean = np.average(values[:training_rows], 0, own_weights)
        if loss.power and not mean.all():
            raise ValueError("y is zero in every row, so this loss has no best prediction.")
        bounds = np.where(low >= 0, 0, -math.inf), np.where(high <= 0, 0, math.inf)
        scale = np.where(low < high, np.sqrt(np.average((values - mean) ** 2, 0, weights)), 0)
        mean = np.where(low < high, mean, values[0])
        ratios, most = None, None
        if loss.power or (not loss.levels and (low >= 0).all() and scale.all() and mean.all()):
            scale = np.where(scale > 0, scale, mean)
            ratios = values / mean if loss.power < 2 else np.maximum(values / mean, 1e-30)
            most = np.log(_HEADROOM * ratios.max(axis=0))
        fields = mean * magnitude, scale * magnitude, *bounds
        centre, spread, least, greatest = (x.item() if len(x) == 1 else x for x in fields)
        transform = cls(centre, spread, (least, greatest), most)
        targets = (values - mean) / np.where(scale > 0, scale, 1)
        return transform, Regression(targets, weights, transform.log_link, loss=loss, ratios=ratios)

    @property
    def magnitude(self) -> Array:
        """A power of two near the targets' size, by which they can be divided before squaring."""
        return _power_of_two(np.maximum(abs(self.mean), self.scale))

    @property
    def log_link(self) -> LogLink | None:
        if self.most_logarithm is None:
            return None
        return LogLink(np.divide(self.mean, self.scale), self.most_logarithm)

    def inverse(self, predictions: Array) -> Array:
        """Returns (rows, targets) or (rows, levels, targets) predictions in the user's units."""
        if predictions.shape[1] > (count := np.size(self.mean)):
            predictions = predictions.reshape(
                len(predictions), predictions.shape[1] // count, count
            )
        low, high = self.bounds
        return np.minimum(np.maximum(self.mean + self.scale * predictions, low), high)

    def attributes(self) -> dict[str, Any]:
        """Returns the transform as the regressor's fitted attributes."""
        more = {} if self.most_logarithm is None else {"_most_logarithm": self.most_logarithm}
        return dict(target_mean_=self.mean, target_scale_=self.scale, _bounds=self.bounds, **more)

    def is_consistent(self) -> bool:
        """Returns whether the fields, which may come from a file, fit together."""
        shape, most = np.shape(self.mean), self.most_logarithm
        parts = [np.asarray(x) for x in (self.mean, self.scale, *self.bounds)]
        are_alike = all(x.shape == shape and x.dtype.kind == "f" for x in parts)
        if not are_alike or shape in ((0,), (1,)) or len(shape) > 1:
            return False
        mean, scale, low, high = parts
        if most is not None and not (most.shape == (mean.size,) and (scale > 0).all()):
            return False
        return bool((np.isfinite(mean) & np.isfinite(scale) & (low <= high)).all())


def _power_of_two(largest: Array) -> Array:
    """Returns a divisor near `largest` that causes no rounding."""
    return np.ldexp(1.0, np.frexp(largest)[1] - 1)
