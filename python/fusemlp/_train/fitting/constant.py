"""The best constant prediction, which a fit that ran out of time must not fall below."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from ..._data import Array, Dataset, DenseMatrix
from ..._engine import (
    Layout,
    Model,
    Optimization,
    Rule,
    Slots,
    Snapshot,
    TrainerSpec,
    settings_table,
)
from ..bounds import ParameterBounds
from ..stepper import Stepper, batch_bounds, optimizer_for
from .epochs import Epochs
from .ranks import Ranks

_STEPS, _BATCH_ROWS = 200, 64
# The rate falls to zero, and over all the steps can move an output by 25.
_FIRST_RATE = 0.375


def _constant_outputs(model: Model, data: Dataset, start: Array) -> Array:
    """The linear outputs with about the least cost on these rows, by Adam from `start`."""
    rows = data.sample_rows(_STEPS * _BATCH_ROWS)
    if not len(rows):
        return start
    constant = Model(Layout(1, (), model.layout.output, model.layout.dtype), model.state.seed)
    bias = constant.views()["output.bias"]
    bias[...], rule = start, Rule("adam", 0.99, 1e-8)
    state = constant.state_with_slots(Slots.of(rule))
    zeros = np.broadcast_to(bias.dtype.type(0), (data.inputs.rows, 1))
    data = dataclasses.replace(data, inputs=DenseMatrix("X", zeros, bias.dtype))
    order = np.random.default_rng(state.seed).permutation(rows)
    rates = _FIRST_RATE * np.linspace(1, 0, _STEPS) ** 2
    spec = TrainerSpec(data.cost, _BATCH_ROWS, takes_sparse=False)
    Stepper(constant, spec, Optimization(optimizer_for(state, rule))).run(
        data,
        np.resize(order, _STEPS * _BATCH_ROWS),
        batch_bounds(0, _STEPS * _BATCH_ROWS, _BATCH_ROWS),
        settings_table(_STEPS, rate=rates, momentum=0.9, gradient_scale=1 / _BATCH_ROWS),
    )
    return bias


def fall_back_on_a_constant(
    epochs: Epochs, loss: Callable[[], float], ranks: Ranks, bounds: ParameterBounds | None
) -> bool:
    """Makes the output layer give the best constant, if that lowers loss(). Returns whether so.

    With `bounds`, the layer comes as near to that constant as they allow.
    """
    model, data = epochs.model, epochs.latest_chunk
    layout, (weight, bias) = model.layout, model.layout.affines[-1]
    is_frozen = any(
        layout.parameters[number].name.startswith("output.") for number in epochs.frozen
    )
    if data is None or bias is None or is_frozen or layout.output.engine_cost.is_external:
        return False
    biases = bias.view(model.parameters)
    shards = ranks.gather(lambda: (_constant_outputs(model, data, biases), data.rows))
    trained, trained_loss = Snapshot(model), loss()
    outputs, rows = zip(*shards, strict=True)
    weight.view(model.parameters)[...], biases[...] = 0, np.average(outputs, 0, rows)
    model.state = model.state.without_average()
    model.note_change()
    if bounds:
        bounds.enforce()
    if not (is_better := loss() < trained_loss):
        trained.restore()
    return is_better
