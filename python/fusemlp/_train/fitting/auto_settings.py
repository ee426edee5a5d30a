"""The settings that a fit without `epochs` chooses, from the sizes of the data and the network."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._data import Dataset
from ..._engine import Curvature, Layout, Model, State
from ...callbacks import EarlyStopping
from ...errors import DivergenceError
from ...layers import Dense, Gated
from ...optimizers import Adam, FullBatch, LevenbergMarquardt
from ..marquardt import MarquardtSolver, terms_of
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
_BAYESIAN_STEPS, _BAYESIAN_PATIENCE = 300, 40
# A fit chooses Levenberg-Marquardt up to these sizes. The last is the multiply-adds of a step.
_MOST_RESIDUALS, _MOST_PARAMETERS, _MOST_WORK = 2000, 2000, 3e8
# A trial has this many steps, within that share of a time limit. Nine in ten of its errors must be
# under the last number times the targets' deviation.
_TRIAL_STEPS, _TRIAL_SHARE, _MOST_TRIAL_ERROR = 50, 0.25, 0.2
_LEAST_TRIAL_ROWS = 10
_SMOOTH = ("tanh", "sigmoid", "softplus", "silu", "gelu", "gelu_tanh", "mish", "sin", "identity")
# A fit that is given any of these keeps to Adam.
_FIRST_ORDER_SETTINGS = (
    "l1", "l2", "weight_decay", "clip_norm", "max_norm", "average", "rate_factors", "freeze",
    "bounds", "early_stopping",
)  # fmt: skip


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


def suits_marquardt(options: Options, model: Model, data: Dataset, is_untrained: bool) -> bool:
    """Whether a fit should choose Bayesian Levenberg-Marquardt.

    Its prior is for scaled data, and would undo weights that were trained in another way.
    """
    layout, curvature = model.layout, model.state.curvature
    is_free = {"optimizer", "epochs", "batch_size"} <= {*options.unset} and not options.precision
    is_free = is_free and not any(getattr(options, name) for name in _FIRST_ORDER_SETTINGS)
    goes_on = bool(curvature and curvature.marquardt and curvature.marquardt.variances)
    if not (is_free and model.scaler.standardize and (is_untrained or goes_on)):
        return False
    is_squared_error = not layout.has_heads and layout.output.engine_cost.name == "gaussian"
    derivatives = 0 if data.with_derivatives is None else layout.inputs
    residuals = data.rows * layout.width * (1 + derivatives)
    work = residuals * layout.count * min(residuals, layout.count)
    is_small = residuals <= _MOST_RESIDUALS and layout.count <= _MOST_PARAMETERS
    if not (is_squared_error and is_small and work <= _MOST_WORK and _is_smooth(layout.hidden)):
        return False
    return goes_on or (data.rows >= _LEAST_TRIAL_ROWS and _has_little_noise(options, model, data))


def _has_little_noise(options: Options, model: Model, data: Dataset) -> bool:
    """Whether a short trial on a copy predicts left-out rows closely. If not, Adam does better."""
    twin, deadline = model.twin(), options.start + _TRIAL_SHARE * (options.time_limit or math.inf)
    terms = terms_of(twin, data)
    try:
        solver = MarquardtSolver(twin, terms, Curvature(()), 0.0, True, np.zeros(0))
        if not solver.run(_TRIAL_STEPS, deadline):
            return False
        errors = solver.point.parts[0].residuals / (1 - solver.leverages()[0])
    except (DivergenceError, FloatingPointError):
        return False
    return bool(np.quantile(errors**2, 0.9) < _MOST_TRIAL_ERROR**2 * terms[0].typical_square)


def _is_smooth(layers: Sequence[Any]) -> bool:
    """Whether there are hidden layers, and all are dense or gated with smooth activations."""
    return bool(layers) and all(
        isinstance(x, Dense | Gated) and x.activation in _SMOOTH for x in layers
    )


def with_marquardt(options: Options, has_validation: bool) -> Options:
    """Returns the settings of a fit that has chosen Bayesian Levenberg-Marquardt."""
    # Its training loss may rise as the penalties grow, so that alone never ends the fit.
    stalls = AutoSchedule(_PEAK_RATE, _BAYESIAN_PATIENCE, True) if has_validation else None
    return dataclasses.replace(
        options,
        optimizer=LevenbergMarquardt(bayesian=True),
        epochs=_BAYESIAN_STEPS,
        auto_schedule=stalls,
        unset=(),
    )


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
