"""The tabular regressor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted

from ... import _checks
from ..._data import Array
from ..._io import Path
from ...network import MLP
from ...outputs import Gaussian, Poisson
from ._base import TabularEstimator
from ._cells import read_column
from ._encoder import Encoder
from ._export import export_regressor
from ._features import Feature
from ._intervals import fit_intervals, score_for
from ._numbers import target_numbers


def _numbers(y: Array) -> Array:
    values = target_numbers(read_column("y", y))
    if (infinite := np.isinf(values)).any():
        raise ValueError(
            f"y has an infinite value (infinity) at row {infinite.argmax()}. Drop or replace it."
        )
    if (missing := np.isnan(values)).any():
        raise ValueError(f"y has a missing value (NaN) at row {missing.argmax()}. Drop that row.")
    return values


def _mean_prediction(networks: list[MLP], inputs: Array) -> Array:
    total = np.zeros(len(inputs))
    for net in networks:
        total += net.predict(inputs)
    return total / len(networks)


class TabularRegressor(RegressorMixin, TabularEstimator):  # type: ignore[misc]
    """An ensemble of networks that predicts a number from the rows of a raw table, with no tuning.

    It takes the same tables and parameters as `TabularClassifier`, but for `class_weight`.

    Attributes
    ----------
    columns_ : dict
    members_ : list of MLP
        They predict (y - target_mean_) / target_scale_.
    target_mean_, target_scale_ : float
    n_features_in_, feature_names_in_
    """

    __module__ = "fusemlp.sklearn"  # which is what pickles name
    _saved: ClassVar[Mapping[str, Any]] = {
        "_encoder": Encoder,
        "target_mean_": float,
        "target_scale_": float,
        "_error_scores": np.ndarray,
        "_range_effects": np.ndarray,
        "_bounds": tuple,
    }
    # A model of format 1 has neither of these.
    _range_effects: Array | None = None
    _bounds = (-math.inf, math.inf)
    _network_attributes = ("members_", "_error_members")

    def __init__(
        self,
        n_members: int = 6,
        *,
        epochs: int | None = None,
        column_types: Mapping[Any, str] | None = None,
        time_limit: float | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_members = n_members
        self.epochs = epochs
        self.column_types = column_types
        self.time_limit = time_limit
        self.n_jobs = n_jobs
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        run = self._begin(X, y, sample_weight)
        values = _numbers(run.y)
        if run.weights is not None and run.weights.any():
            values = np.where(run.weights > 0, values, values[run.weights.argmax()])
        bounds = 0.0 if values.min() >= 0 else -math.inf, 0.0 if values.max() <= 0 else math.inf
        # A power of two scales without rounding, and keeps the squares from overflowing.
        unit = 2.0 ** (math.frexp(abs(values).max())[1] - 1)
        values = run.encode(values / unit)
        mean = float(np.average(values, weights=run.weights))
        scale = math.sqrt(np.average((values - mean) ** 2, weights=run.weights))
        targets = (values - mean) / (scale or 1)
        members, held, outputs = run.train(targets, Gaussian(), time_share=0.92)
        return self._adopt(
            run.encoder,
            members_=members,
            target_mean_=mean * unit,
            target_scale_=scale * unit,
            _bounds=bounds,
            **fit_intervals(run, members[0], held, outputs[:, 0] - targets[held]),
        )

    def _is_consistent(self) -> bool:
        outputs = [{net.output for net in getattr(self, name)} for name in self._network_attributes]
        numbers = [self.target_mean_, self.target_scale_, *self._error_scores.tolist()]
        are_finite = all(type(x) is float and math.isfinite(x) for x in numbers)
        effects, (low, high) = self._range_effects, map(float, self._bounds)
        if effects is not None and (effects.shape != (self._encoder.features,) or not low <= high):
            return False
        return outputs == [{Gaussian()}, {Poisson()}] and len(numbers) > 2 and are_finite

    def _predict(self, inputs: Array) -> Array:
        mean = self.target_mean_ + self.target_scale_ * _mean_prediction(self.members_, inputs)
        return np.clip(mean, *self._bounds)

    def predict(self, X: Any) -> Array:
        """It keeps the target's sign, if training showed only one."""
        return self._predict(self._inputs(X))

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Array:
        """(rows, 2): bounds that hold about that share of new targets.

        They are wider for harder rows, and for rows beyond the range of training.
        """
        check_is_fitted(self)
        coverage = _checks.number("coverage", coverage, above=0, below=1)
        effects = self._range_effects
        score = score_for(self._error_scores, coverage, may_refuse=effects is not None)
        excess, drift = np.zeros(1), np.zeros(1)

        def see(number: int, feature: Feature, values: Array) -> None:
            nonlocal excess, drift
            if effects is not None:
                own = feature.excess(values)
                excess, drift = np.maximum(excess, own), drift + own * effects[number]

        inputs = self._inputs(X, see)
        # The networks level off beyond the range, where the truth may keep its slope.
        reach = score * _mean_prediction(self._error_members, inputs) * (1 + excess) + drift
        with np.errstate(over="ignore"):
            ends = self._predict(inputs)[:, None] + self.target_scale_ * reach[:, None] * [-1, 1]
        return np.clip(ends, *self._bounds)

    def to_onnx(self, path: Path) -> None:
        """Writes the preprocessing and all members as one graph, with an input for each column."""
        check_is_fitted(self)
        export_regressor(
            self._encoder, self.members_, self.target_mean_, self.target_scale_, self._bounds, path
        )
