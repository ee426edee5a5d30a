"""Measures the statistics of BatchNorm layers anew, for the weights that the model has now."""

from __future__ import annotations

import functools

import numpy as np

from .._data import Array, Dataset
from .._data.dataset import Gather
from .._engine import Model

# The sample has this many values at a layer, within these numbers of rows.
_VALUES, _LEAST_ROWS, _MOST_ROWS = 2**22, 256, 4096


def _moments(model: Model, data: Dataset, place: int) -> tuple[int, Array, Array]:
    """Returns the rows in use, and the mean and the variance of a stage's inputs on a sample."""
    width = model.layout.stages[place].width
    rows = data.sample_rows(min(max(_VALUES // width, _LEAST_ROWS), _MOST_ROWS))
    if not len(rows):
        return 0, np.zeros(width), np.zeros(width)
    (values,) = model.runtime.nodes(data.inputs, [place], rows)
    with np.errstate(all="ignore"):
        mean = values.mean(axis=0, dtype=np.float64)
        values -= mean.astype(values.dtype)
        return data.rows, mean, np.einsum("ij,ij->j", values, values, dtype=np.float64) / len(rows)


@np.errstate(all="ignore")
def measure_statistics(model: Model, data: Dataset, places: list[int], gather: Gather) -> None:
    """Sets the mean and the variance of each of those stages in turn, from all the ranks' rows."""
    for place in places:
        shards = gather(functools.partial(_moments, model, data, place))
        rows, means, variances = map(np.array, zip(*shards, strict=True))
        if (total := rows.sum()) < 2:
            return
        mean = np.average(means, axis=0, weights=rows)
        variance = np.average(variances + (means - mean) ** 2, axis=0, weights=rows)
        found = np.array([mean, variance * total / (total - 1)], model.layout.dtype)
        if np.isfinite(found).all():
            for tensor, values in zip(model.layout.stages[place].tensors[2:], found, strict=True):
                model.parameters[tensor.offset : tensor.offset + tensor.columns] = values
