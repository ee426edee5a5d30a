"""The tabular regressor."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import d2_pinball_score, r2_score
from sklearn.utils.validation import check_is_fitted

from ... import _checks
from ..._data import Array, squeeze
from ..._io import Path
from ...outputs import Gaussian, Laplace, Poisson, Quantile, Tweedie
from ._amounts import Units, checked_loss, read_amounts
from ._base import SAVED, TabularEstimator
from ._export import export_regressor
from ._features import Feature
from ._intervals import fit_intervals, middle_of, score_for
from ._tasks import Sizes, blended


def _score(y: Any, found: Array, levels: tuple[float, ...], weights: Any) -> float:
    if len(levels) < 2:
        return float(r2_score(y, found, sample_weight=weights))
    scores = [
        d2_pinball_score(y, found[:, place], sample_weight=weights, alpha=level)
        for place, level in enumerate(levels)
    ]
    return float(np.mean(scores))


class TabularRegressor(RegressorMixin, TabularEstimator):  # type: ignore[misc]
    """An ensemble of networks that predicts numbers from the rows of a raw table, with no tuning.

    It takes the same tables and parameters as `TabularClassifier`, but for `class_weight`.

    Parameters
    ----------
    loss : str
        "squared_error"; "absolute_error"; "poisson" for counts; "gamma" for positive amounts;
        "tweedie" for amounts that are often zero; or "quantile".
    quantile : float or list of float, optional
        The level, or ascending levels, for the loss "quantile". The default is the median.
    power : float
        For the loss "tweedie": from 1, which is "poisson", to 2, which is "gamma".

    Attributes
    ----------
    columns_, feature_importances_, held_out_score_, members_, member_weights_
    held_out_predictions_ : array
        `predict` for each row of X, or of X_val, by networks that did not train on it.
    target_mean_, target_scale_ : float, or an array for several targets
    n_features_in_, feature_names_in_
    """

    __module__ = "fusemlp.sklearn"  # which is what pickles name
    _saved: ClassVar[Mapping[str, Any]] = SAVED | {
        "target_mean_": float | np.ndarray,
        "target_scale_": float | np.ndarray,
        "_most_logarithm": np.ndarray,
        "_error_scores": np.ndarray,
        "_range_effects": np.ndarray,
        "_bounds": tuple,
    }
    target_mean_: Any
    target_scale_: Any
    # A model of format 1 has none of these.
    loss, quantile, power = "squared_error", None, 1.5
    _range_effects: Array | None = None
    _most_logarithm: Array | None = None
    _bounds: tuple[Any, Any] = (-math.inf, math.inf)
    _network_attributes = ("members_", "_error_members")

    def __init__(
        self,
        n_members: int | None = None,
        *,
        loss: str = "squared_error",
        quantile: Any = None,
        power: float = 1.5,
        epochs: int | None = None,
        hidden_layer_sizes: Any = None,
        learning_rate: float | None = None,
        dropout: float | None = None,
        weight_decay: float | None = None,
        column_types: Mapping[Any, str] | None = None,
        time_limit: float | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_members = n_members
        self.loss = loss
        self.quantile = quantile
        self.power = power
        self.epochs = epochs
        self.hidden_layer_sizes = hidden_layer_sizes
        self.learning_rate = learning_rate
        self.dropout = dropout
        self.weight_decay = weight_decay
        self.column_types = column_types
        self.time_limit = time_limit
        self.n_jobs = n_jobs
        self.progress = progress
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss in ("poisson", "gamma", "tweedie")
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        groups: Any = None,
    ) -> Self:
        """As `TabularClassifier.fit`. `y` has a number for each row, or a row of several."""
        loss = checked_loss(self.loss, self.quantile, self.power)
        run, targets = self._begin(X, y, X_val, y_val, groups)
        weights = run.weights_of(sample_weight, sample_weight_val)
        values = np.vstack([read_amounts(name, given, loss) for name, given in targets.items()])
        if weights is not None and weights.any():
            values = np.where(weights[:, None] > 0, values, values[weights.argmax()])
        with run.running():
            units, task = Units.of(values, weights, loss)
            kept = run.prepare(task.targets, None, weights)
            run.train(task := task.at(kept))
            count = run.own_rows or run.rows
            held = np.empty((count, task.width))
            for rows, answers in run.held_out_blocks():
                held[rows] = answers
            fitted = run.fitted()
            fitted |= fit_intervals(run, held[run.has_weight[-count:]], fitted["members_"][0])
        found = units.restore(held)
        scaled = (squeeze(values[-count:] / units.size), squeeze(found / units.size))
        with warnings.catch_warnings(action="ignore"):  # of too few rows
            score = _score(*scaled, loss.levels, None if weights is None else weights[-count:])
        return self._adopt(
            **fitted,
            **units.attributes(),
            held_out_predictions_=squeeze(found),
            held_out_score_=score,
        )

    @property
    def _units(self) -> Units:
        return Units(self.target_mean_, self.target_scale_, self._bounds, self._most_logarithm)

    @property
    def _sizes(self) -> Sizes | None:  # type: ignore[override]
        return self._units.sizes

    @property
    def _levels(self) -> tuple[float, ...]:
        return tuple(getattr(self.members_[0].output, "levels", ()))

    def _is_consistent(self) -> bool:
        count, scores, effects = np.size(self.target_mean_), self._error_scores, self._range_effects
        width = count * max(len(self._levels), 1)
        kinds = (Gaussian, Laplace, Quantile) + (Poisson, Tweedie) * (
            self._most_logarithm is not None
        )
        tail = () if count == 1 else (count,)
        return (
            self._units.is_sound()
            and all(type(x.output) in kinds and x.output.width == width for x in self.members_)
            and {net.output for net in self._error_members} == {Poisson(count)}
            and scores.dtype.kind == "f"
            and scores.shape == (max(len(scores), 1), *tail)
            and bool(np.isfinite(scores).all())
            and (effects is None or effects.shape == (self._encoder.features, *tail))
        )

    def _explained(self, inputs: Array) -> Array:
        return squeeze(self._units.restore(self._answer(inputs)))

    def predict(self, X: Any) -> Array:
        """(rows,), with an axis for several quantiles and then one for several targets.

        It keeps a target's sign, if training showed only one.
        """
        return self._explained(self._inputs(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R squared; or for several quantiles, the mean share of the pinball loss that is saved."""
        return _score(y, self.predict(X), self._levels, sample_weight)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Array:
        """(rows, 2), or (rows, targets, 2): bounds that hold about that share of new targets.

        They are wider for harder rows, and for rows beyond the range of training.
        """
        check_is_fitted(self)
        coverage = _checks.number("coverage", coverage, above=0, below=1)
        effects = self._range_effects
        score = score_for(self._error_scores, coverage, may_refuse=effects is not None)
        excess, drift = np.zeros((1, 1)), np.zeros((1, 1))

        def see(number: int, feature: Feature, values: Array) -> None:
            nonlocal excess, drift
            if effects is not None:
                own = feature.excess(values)[:, None]
                excess, drift = np.maximum(excess, own), drift + own * effects[number]

        inputs, nets = self._inputs(X, see), self._error_members
        # The networks level off beyond the range, where the truth may keep its slope.
        reach = score * blended(nets, [1 / len(nets)] * len(nets), inputs) * (1 + excess) + drift
        centre = middle_of(self._answer(inputs), reach.shape[1])
        centre = self._units.restore(centre)
        with np.errstate(over="ignore"):
            ends = [
                np.clip(centre + sign * self.target_scale_ * reach, *self._bounds)
                for sign in (-1, 1)
            ]
        return np.stack([squeeze(x) for x in ends], axis=-1)

    def to_onnx(self, path: Path) -> None:
        """Writes the preprocessing and all members as one graph, with an input for each column."""
        check_is_fitted(self)
        export_regressor(self._encoder, self.members_, self._weights(), self._units, path)
