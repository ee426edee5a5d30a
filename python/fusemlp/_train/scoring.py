"""Measures a data set, with one pass through the network for all the metrics."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from .._data import Array, Dataset
from .._engine import Model
from ..metrics import (
    RANKING_METRICS,
    Metric,
    MetricSums,
    arguments_of,
    decoded_targets,
    ranking_score,
    takes_scores,
)
from ..outputs import Categorical, Output, output_of


class Scores(NamedTuple):
    """What metrics need of some rows: sums for most built-in ones, and each row for the others."""

    sums: MetricSums
    rows: dict[str, list[Array]]  # the blocks of "y", "weights", "predictions" and "scores"

    @classmethod
    def of(cls, model: Model, data: Dataset, metrics: Mapping[str, Metric]) -> Scores:
        output, sums, kept = output_of(model.layout), MetricSums(), defaultdict(list)
        names = [x for x in metrics.values() if isinstance(x, str) and x not in RANKING_METRICS]
        needs = {_wants_scores(output, x) for x in metrics.values() if x not in names}
        for _, rows, z in model.runtime.output_blocks(data.inputs, data.subset):
            y = data.given[rows]
            weights = np.ones(len(z)) if data.sample_weight is None else data.sample_weight[rows]
            if names:
                sums = sums.plus(MetricSums.of(output, model.scaler, names, z, y, weights))
            if needs:
                kept["y"].append(y)
                kept["weights"].append(weights)
            if False in needs:
                kept["predictions"].append(output.point_estimate(z))
            if True in needs:
                # In float64, so that confident rows keep their order.
                law = output.distribution_of(z.astype(np.float64), model.scaler)
                kept["scores"].append(law.parameters["probabilities"])
        return cls(sums, dict(kept))

    def plus(self, other: Scores) -> Scores:
        rows = {x: self.rows.get(x, []) + other.rows.get(x, []) for x in self.rows | other.rows}
        return Scores(self.sums.plus(other.sums), rows)

    def values(self, output: Output, metrics: Mapping[str, Metric]) -> dict[str, float]:
        rows = {name: np.concatenate(blocks) for name, blocks in self.rows.items()}
        return {name: self._value(output, metric, rows) for name, metric in metrics.items()}

    def _value(self, output: Output, metric: Metric, rows: Mapping[str, Array]) -> float:
        if not _wants_scores(output, metric):
            if isinstance(metric, str):
                return self.sums.value(metric)
            return _call(
                metric, decoded_targets(output, rows["y"]), rows["predictions"], rows["weights"]
            )
        # A function gets the classes' numbers, since those are the order of the columns.
        y, scores = rows["y"], rows["scores"]
        is_binary = isinstance(output, Categorical) and output.width == 2 and y.size == len(y)
        if not isinstance(metric, str):
            return _call(metric, y, scores[:, 1] if is_binary else scores, rows["weights"])
        hits = y.reshape(len(y), -1)
        if isinstance(output, Categorical) and y.size == len(y):
            hits = hits == np.arange(output.width)
        first = int(isinstance(output, Categorical) and output.width == 2)
        return ranking_score(
            metric, hits[:, first:], scores.reshape(hits.shape)[:, first:], rows["weights"]
        )


def _call(function: Callable[..., float], y: Array, answers: Array, weights: Array) -> float:
    if weights.min() < weights.max() and "sample_weight" in arguments_of(function):
        return float(function(y, answers, sample_weight=weights))
    return float(function(y, answers))


def _wants_scores(output: Output, metric: Metric) -> bool:
    return output.is_classifier and takes_scores(metric)


def measure(model: Model, data: Dataset, metric: str) -> float:
    return Scores.of(model, data, {metric: metric}).sums.value(metric)
