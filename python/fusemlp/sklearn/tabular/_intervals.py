"""Prediction intervals: normalised conformal prediction (Papadopoulos and others, 2002)."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from ..._data import Array, squeeze
from ...network import MLP
from ...outputs import Poisson
from ._folds import Folds
from ._lean import lean
from ._members import Member, train_members
from ._recipe import MINOR
from ._tasks import answer_of
from ._training import Training

# Intervals come from this many quantiles of the held-out errors, at most.
_KEPT_SCORES = 20_000
# The size of the errors is learned from at most this many.
_MOST_ROWS = 50_000
# A slope is taken at this many rows, over this share of the range to each side.
_SLOPE_ROWS, _SLOPE_STEP = 64, 0.05


def middle_of(answers: Array, targets: int) -> Array:
    """(rows, targets): of several quantiles, the middle one."""
    by_level = answers.reshape(len(answers), -1, targets)
    return by_level[:, 0] if by_level.shape[1] == 1 else np.median(by_level, axis=1)


def _range_effects(run: Training, net: MLP) -> Array:
    """(features, targets): how far the prediction moves over the range at the usual slope."""
    inputs, task, count = run.final_inputs, run.race.task, run.final_encoder.features
    rows = inputs[:: -(-len(inputs) // _SLOPE_ROWS)]
    steps = _SLOPE_STEP * np.ptp(inputs[:, : 2 * count], axis=0)
    effects = np.empty((count, task.targets.shape[1]))
    for number in range(count):
        moved, places = np.vstack([rows, rows]), [number, count + number]
        moved[:, places] += np.repeat([-1, 1], len(rows))[:, None] * steps[places]
        low, high = np.split(middle_of(answer_of(net, moved, task.sizes), effects.shape[1]), 2)
        effects[number] = abs(high - low).mean(axis=0) / (2 * _SLOPE_STEP)
    return effects


def _quantiles(scores: Array, weights: Array | None) -> Array:
    # Unequal weights leave fewer rows' worth (Kish, 1965).
    worth = len(scores) if weights is None else round(weights.sum() ** 2 / (weights**2).sum())
    levels = np.arange(1, min(worth, _KEPT_SCORES) + 1) / min(worth, _KEPT_SCORES)
    if weights is None:
        return np.sort(scores, axis=0)[np.ceil(levels * len(scores) - 1e-9).astype(int) - 1]
    return np.quantile(scores, levels, axis=0, method="inverted_cdf", weights=weights)


def fit_intervals(run: Training, answers: Array, net: MLP) -> dict[str, Any]:
    """Small networks learn the size of the held-out errors, and error over size sets widths."""
    task, rows = run.race.task, run.race.folds.held_rows
    errors = abs(middle_of(answers, task.targets.shape[1]) - task.targets[rows])
    if len(rows) > _MOST_ROWS:
        sample = run.rng.choice(len(rows), _MOST_ROWS, replace=False)
        rows, errors = rows[sample], errors[sample]
    if len(rows) == 1:  # one to train on, and one to hold out
        rows, errors = rows.repeat(2), errors.repeat(2, axis=0)
    inputs, weights = run.final_inputs[rows], None if task.weights is None else task.weights[rows]
    # Poisson's cost fits the mean of any positive number. The cap keeps outliers from ruling it.
    sizes = np.clip(errors / np.maximum(errors.mean(axis=0), 1e-30), 0.01, 10)
    groups = None if run.groups is None or run.own_rows else run.groups[rows]
    folds = Folds.dealt(
        sizes[:, 0], groups if groups is None or np.ptp(groups) else None, run.rng, 2
    )
    recipe, output = (
        dataclasses.replace(MINOR, epochs=run.epochs and -(-run.epochs // 2)),
        Poisson(sizes.shape[1], init="zeros", bias=0.0),
    )
    members = [
        Member(
            recipe.network(run.final_encoder, output, int(run.rng.randint(2**31))),
            recipe.settings(len(rows)),
            sizes,
            weights,
            folds.is_held(fold),
        )
        for fold in range(2)
    ]
    nets = [lean(x.net, slice(0, 0)) for x in train_members(members, inputs, run.last_budget())]
    for fold, each in enumerate(nets):
        errors[folds.is_held(fold)] /= answer_of(each, inputs[folds.is_held(fold)])
    return {
        "_error_members": nets,
        "_error_scores": squeeze(_quantiles(errors, weights)),
        "_range_effects": squeeze(_range_effects(run, net)),
    }


def score_for(scores: Array, coverage: float, may_refuse: bool) -> Any:
    """A new row's score is equally likely to fall in any gap between the sorted `scores`."""
    rank = math.ceil(coverage * (len(scores) + 1) - 1e-9 * may_refuse)
    if rank > len(scores) and may_refuse:
        needed = math.ceil(coverage / (1 - coverage) - 1e-6)
        raise ValueError(
            f"coverage={coverage} needs the errors of {needed:,} held-out rows, and this model has "
            f"{len(scores):,}. Ask for at most "
            f"{math.floor(1e5 * len(scores) / (len(scores) + 1)) / 1e5}, or fit on more rows."
        )
    return scores[min(max(rank, 1), len(scores)) - 1]
