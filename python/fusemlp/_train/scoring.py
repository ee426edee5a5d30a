"""Measures a data set, with one pass through the network for all the metrics."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from .._data import Array, Dataset
from .._engine import HeadSlice, Model
from ..metrics import (
    RANKING_METRICS,
    Metric,
    MetricSums,
    arguments_of,
    decoded_targets,
    ranking_score,
    takes_scores,
)
from ..outputs import Categorical, Output


class Scores(NamedTuple):
    """What metrics need of some rows: sums for most built-in ones, and each row for the others."""

    sums: MetricSums
    rows: dict[str, list[Array]]  # the blocks of "y", "weights", "predictions" and "scores"
    cost: Array = np.zeros(2)  # one head's total cost, and the weight of its rows

    @classmethod
    def of(
        cls, model: Model, head: HeadSlice, data: Dataset, metrics: Mapping[str, Metric]
    ) -> Scores:
        output, sums, kept = head.output, MetricSums(), defaultdict(list)
        cost = np.array(model.runtime.head_totals(data, head)) if "loss" in metrics else np.zeros(2)
        if not (wanted := [x for x in metrics.values() if x != "loss"]):
            return cls(sums, {}, cost)
        names = [x for x in wanted if isinstance(x, str) and x not in RANKING_METRICS]
        needs = {_wants_scores(output, x) for x in wanted if x not in names}
        data, scaler = data.of_head(head.number), model.scaler.of_head(head)
        for _, rows, outputs in model.runtime.output_blocks(data.inputs, data.subset):
            z = np.ascontiguousarray(outputs[:, head.columns])
            y = data.given[rows]
            weights = np.ones(len(z)) if data.sample_weight is None else data.sample_weight[rows]
            if names:
                sums = sums.plus(MetricSums.of(output, scaler, names, z, y, weights))
            if needs:
                kept["y"].append(y)
                kept["weights"].append(weights)
            if False in needs:
                kept["predictions"].append(output.point_estimate(z))
            if True in needs:
                # In float64, so that confident rows keep their order.
                law = output.distribution_of(z.astype(np.float64), scaler)
                kept["scores"].append(law.parameters["probabilities"])
        return cls(sums, dict(kept), cost)

    def plus(self, other: Scores) -> Scores:
        rows = {x: self.rows.get(x, []) + other.rows.get(x, []) for x in self.rows | other.rows}
        return Scores(self.sums.plus(other.sums), rows, self.cost + other.cost)

    def values(self, output: Output, metrics: Mapping[str, Metric]) -> dict[str, float]:
        rows = {name: np.concatenate(blocks) for name, blocks in self.rows.items()}
        return {name: self._value(output, metric, rows) for name, metric in metrics.items()}

    def _value(self, output: Output, metric: Metric, rows: Mapping[str, Array]) -> float:
        if metric == "loss":
            return float(self.cost[0] / self.cost[1]) if self.cost[1] else math.nan
        if not (self.sums.weight if isinstance(metric, str) and not takes_scores(metric) else rows):
            return math.nan  # no row has this head's target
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


def measure(model: Model, data: Dataset, metric: str, head: HeadSlice | None = None) -> float:
    head, metrics = head or model.layout.heads[0], {metric: metric}
    return Scores.of(model, head, data, metrics).values(head.output, metrics)[metric]
