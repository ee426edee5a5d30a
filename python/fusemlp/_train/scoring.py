"""Measures a data set, with one pass through the network for all the metrics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .._data import Array, Dataset
from .._engine import Model
from ..metrics import Metric, Tally


class Scores(NamedTuple):
    """Built-in metrics need only the tally. A function needs every target and prediction."""

    tally: Tally
    y: list[Array]
    predictions: list[Array]

    @classmethod
    def of(cls, model: Model, data: Dataset, metrics: Mapping[str, Metric]) -> Scores:
        output, tally, predictions = model.layout.output, Tally(), []
        names = [metric for metric in metrics.values() if isinstance(metric, str)]
        has_function = len(names) < len(metrics)
        for _, rows, z in model.runtime.output_blocks(data.inputs, data.subset):
            if names:
                weights = (
                    np.ones(len(z)) if data.sample_weight is None else data.sample_weight[rows]
                )
                tally = tally.plus(Tally.of(output, names, z, data.given[rows], weights))
            if has_function:
                predictions.append(output._point(z))
        return cls(tally, [data.used(data.given)] if predictions else [], predictions)

    def plus(self, other: Scores) -> Scores:
        return Scores(
            self.tally.plus(other.tally), self.y + other.y, self.predictions + other.predictions
        )

    def values(self, metrics: Mapping[str, Metric]) -> dict[str, float]:
        rows = [x[0] if len(x) == 1 else np.concatenate(x) for x in (self.y, self.predictions) if x]
        return {
            name: self.tally.value(metric) if isinstance(metric, str) else float(metric(*rows))
            for name, metric in metrics.items()
        }


def measure(model: Model, data: Dataset, metric: str) -> float:
    return Scores.of(model, data, {metric: metric}).tally.value(metric)
