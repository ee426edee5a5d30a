"""The settings that a fit without `epochs` chooses, from the sizes of the data and the network."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from ..._data import Dataset
from ..._engine import Layout, State
from ...callbacks import EarlyStopping
from ...optimizers import Adam, FullBatch
from .auto_schedule import AutoSchedule
from .holdout import Holdout, Keys, with_weight
from .options import Options

# Fewer rows than this are all needed for training, and a class with fewer keeps all of its own.
_LEAST_ROWS, _LEAST_OF_CLASS = 50, 5
_MOST_HELD = 50_000
# These were chosen with bench/defaults.py --tuned.
_PEAK_RATE, _USUAL_WIDTH = 0.01, 128
# The share of a weight that decay takes in a step, in epochs of up to so many steps.
_SHRINK, _SHRINK_STEPS = 1e-3, 200
_EPOCHS, _LEAST_STEPS, _MOST_STEPS = 200, 4000, 200_000
_PATIENCE, _PATIENCE_STEPS = 6, 100
_BAYESIAN_STEPS = 300


def own_holdout(data: Dataset, state: State, all_rows: int | None) -> Holdout | None:
    """Chooses rows to validate on, if there are enough. A shard is one part of `all_rows`."""
    keys = Keys(with_weight(data), state)
    rows = keys.distinct if all_rows is None else all_rows
    if rows < _LEAST_ROWS:
        return None
    share = min(0.2 if rows < 500 else 0.1, _MOST_HELD / rows)
    if all_rows is not None:
        return keys.unstratified(share)
    holdout = keys.stratified(share, _LEAST_OF_CLASS)
    return holdout if holdout.is_held.any() else None


def complete(options: Options, layout: Layout, rows: int | None, has_jacobian: bool) -> Options:
    """Fills in what a fit without `epochs` chooses. `rows` is None if it cannot be counted."""
    chooses = "optimizer" in options.unset and "epochs" in options.unset
    if options.precision is None:
        rounds = chooses and layout.dtype == np.float32 and not has_jacobian
        options.precision = "int16" if rounds else layout.dtype.name
    if "epochs" not in options.unset:
        return options
    if options.is_bayesian:
        stopping = options.stopping or (EarlyStopping() if options.early_stopping else None)
        return dataclasses.replace(options, epochs=_BAYESIAN_STEPS, early_stopping=stopping)
    chosen: dict[str, Any] = {}
    is_full_batch = isinstance(options.optimizer, FullBatch)
    batch = rows if is_full_batch and rows else options.batch_size
    if chooses and rows and "batch_size" in options.unset:
        batch = chosen["batch_size"] = min(max(2 ** round(math.log2(2 * rows**0.5)), 32), 1024)
    steps = -(-(rows or 1) // batch)  # in an epoch
    epochs = round(min(max(_EPOCHS, _LEAST_STEPS / steps), max(_MOST_STEPS / steps, 3)))
    patience = math.ceil(min(max(_PATIENCE, _PATIENCE_STEPS / steps), epochs / 20))
    # A step moves a unit's sum by more, the more inputs the unit has.
    widest = max(weight.shape[0] for weight, _ in layout.affines)
    peak = _PEAK_RATE * min(max((_USUAL_WIDTH / widest) ** 0.5, 0.2), 1)
    is_density = any(
        x.output.location_outputs is not None and x.output.cost_degree == 0 for x in layout.heads
    )
    is_relative = not (is_density or layout.output.engine_cost.is_external)
    auto_schedule = AutoSchedule(peak, patience if chooses else 2 * patience, is_relative)
    if chooses:
        chosen["optimizer"] = Adam(auto_schedule if rows else peak / 3, beta2=0.99)
        chosen["average"] = options.average or 1 - 1 / max(100, min(steps, 1000))
        if "weight_decay" in options.unset and not (options.l1 or options.l2):
            chosen["weight_decay"] = _SHRINK / peak * min(_SHRINK_STEPS / steps, 1) if rows else 0.0
    return dataclasses.replace(
        options, **chosen, epochs=epochs if rows else 1, auto_schedule=auto_schedule
    )
