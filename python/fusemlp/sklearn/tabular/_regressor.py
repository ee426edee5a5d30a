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
from ._base import TabularEstimator, Training
from ._columns import NumberColumn
from ._encoder import Encoder
from ._export import export_regressor
from ._reading import read_column

# Intervals come from this many quantiles of the held-out errors, at most.
_KEPT_SCORES = 2000


def _numbers(y: Array) -> Array:
    try:
        values = NumberColumn(is_time=False).values("y", read_column(y))
    except ValueError as error:
        if "infinite" in str(error):
            raise ValueError("y has an infinite value (infinity). Drop or replace it.") from None
        raise ValueError("y must hold numbers. For labels, use TabularClassifier.") from error
    if (missing := np.isnan(values)).any():
        raise ValueError(f"y has a missing value (NaN) at row {missing.argmax()}. Drop that row.")
    return values


def _mean_prediction(networks: list[MLP], inputs: Array) -> Array:
    total = np.zeros(len(inputs))
    for net in networks:
        total += net.predict(inputs)
    return total / len(networks)


def _fit_intervals(run: Training, held: Array, errors: Array) -> dict[str, Any]:
    """Small networks learn the size of the held-out errors, and the ratios of the two set widths.

    This is conformal prediction with normalised scores (Papadopoulos and others, 2002).
    """
    run.inputs, errors = run.inputs[held], abs(errors)
    run.weights = None if run.weights is None else run.weights[held]
    sizes = errors / (errors.mean() or 1)
    # Poisson's cost fits the mean of any positive number. The cap keeps outliers from ruling it.
    networks, _, log_sizes = run.train(
        np.clip(sizes, 0.01, 10), Poisson(init="zeros"), is_minor=True
    )
    scores = errors / np.exp(log_sizes[:, 0])
    count = min(len(scores), _KEPT_SCORES)
    levels = np.arange(1, count + 1) / count
    scores = np.quantile(scores, levels, method="inverted_cdf", weights=run.weights)
    return {"_error_members": networks, "_error_scores": scores}


class TabularRegressor(RegressorMixin, TabularEstimator):  # type: ignore[misc]
    """An ensemble of networks that predicts a number from the rows of a raw table, with no tuning.

    It takes the same tables and parameters as `TabularClassifier`, but for `class_weight`.

    Attributes
    ----------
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
    }
    _network_attributes = ("members_", "_error_members")

    def __init__(
        self,
        n_members: int = 6,
        *,
        epochs: int | None = None,
        time_limit: float | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_members = n_members
        self.epochs = epochs
        self.time_limit = time_limit
        self.n_jobs = n_jobs
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        run = self._begin(X, y, sample_weight)
        values = run.drop_weightless(_numbers(run.y))
        # A power of two scales without rounding, and keeps the squares from overflowing.
        unit = 2.0 ** (math.frexp(abs(values).max())[1] - 1)
        values = values / unit
        mean = float(np.average(values, weights=run.weights))
        scale = math.sqrt(np.average((values - mean) ** 2, weights=run.weights))
        targets = (values - mean) / (scale or 1)
        members, held, outputs = run.train(targets, Gaussian(), time_share=0.92)
        return self._adopt(
            run.encoder,
            members_=members,
            target_mean_=mean * unit,
            target_scale_=scale * unit,
            **_fit_intervals(run, held, outputs[:, 0] - targets[held]),
        )

    def _is_consistent(self) -> bool:
        outputs = [{net.output for net in getattr(self, name)} for name in self._network_attributes]
        numbers = [self.target_mean_, self.target_scale_, *self._error_scores.tolist()]
        are_finite = all(type(x) is float and math.isfinite(x) for x in numbers)
        return outputs == [{Gaussian()}, {Poisson()}] and len(numbers) > 2 and are_finite

    def _predict(self, inputs: Array) -> Array:
        return self.target_mean_ + self.target_scale_ * _mean_prediction(self.members_, inputs)

    def predict(self, X: Any) -> Array:
        return self._predict(self._inputs(X))

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Array:
        """(rows, 2): bounds that hold about that share of new targets, wider for harder rows."""
        coverage = _checks.number("coverage", coverage, above=0, below=1)
        inputs, scores = self._inputs(X), self._error_scores
        score = scores[min(math.ceil(coverage * (len(scores) + 1)), len(scores)) - 1]
        reach = score * self.target_scale_ * _mean_prediction(self._error_members, inputs)
        return self._predict(inputs)[:, None] + reach[:, None] * [-1, 1]

    def to_onnx(self, path: Path) -> None:
        """Writes the preprocessing and all members as one graph, with an input for each column."""
        check_is_fitted(self)
        export_regressor(self._encoder, self.members_, self.target_mean_, self.target_scale_, path)
