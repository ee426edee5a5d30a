"""Prediction intervals: normalised conformal prediction (Papadopoulos and others, 2002)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..._data import Array
from ...network import MLP
from ...outputs import Poisson
from ._base import Training

# Intervals come from this many quantiles of the held-out errors, at most.
_KEPT_SCORES = 20_000
_SLOPE_ROWS = 256


def _range_effects(run: Training, net: MLP) -> Array:
    """For each feature, how far the prediction moves over its range at the usual slope."""
    rows = run.inputs[:: -(-len(run.inputs) // _SLOPE_ROWS)]
    count = run.encoder.features
    spans = np.ptp(run.inputs[:, : 2 * count], axis=0)
    moves = net.input_gradients(rows)[:, : 2 * count] * spans
    return abs(moves[:, :count] + moves[:, count:]).mean(axis=0, dtype=np.float64)


def fit_intervals(run: Training, net: MLP, held: Array, errors: Array) -> dict[str, Any]:
    """Small networks learn the size of the held-out errors, and error over size sets widths."""
    effects = _range_effects(run, net)
    run.inputs, errors = run.inputs[held], abs(errors)
    run.weights = weights = None if run.weights is None else run.weights[held]
    sizes = errors / (errors.mean() or 1)
    # Poisson's cost fits the mean of any positive number. The cap keeps outliers from ruling it.
    networks, _, log_sizes = run.train(
        np.clip(sizes, 0.01, 10), Poisson(init="zeros"), is_minor=True
    )
    scores = errors / np.exp(log_sizes[:, 0])
    # Unequal weights leave fewer rows' worth (Kish, 1965).
    worth = len(scores) if weights is None else round(weights.sum() ** 2 / (weights**2).sum())
    levels = np.arange(1, min(worth, _KEPT_SCORES) + 1) / min(worth, _KEPT_SCORES)
    if weights is None:
        scores = np.sort(scores)[np.ceil(levels * len(scores) - 1e-9).astype(int) - 1]
    else:
        scores = np.quantile(scores, levels, method="inverted_cdf", weights=weights)
    return {"_error_members": networks, "_error_scores": scores, "_range_effects": effects}


def score_for(scores: Array, coverage: float, may_refuse: bool) -> float:
    """A new row's score is equally likely to fall in any gap between the sorted `scores`."""
    rank = math.ceil(coverage * (len(scores) + 1) - 1e-9 * may_refuse)
    if rank > len(scores) and may_refuse:
        needed = math.ceil(coverage / (1 - coverage) - 1e-6)
        raise ValueError(
            f"coverage={coverage} needs the errors of {needed:,} held-out rows, and this model has "
            f"{len(scores):,}. Ask for at most "
            f"{math.floor(1e5 * len(scores) / (len(scores) + 1)) / 1e5}, or fit on more rows."
        )
    return float(scores[min(max(rank, 1), len(scores)) - 1])
