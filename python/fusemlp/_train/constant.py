"""The best constant prediction, which a fit that ran out of time must not fall below."""

from __future__ import annotations

import dataclasses

import numpy as np

from .._data import Array, Dataset, DenseMatrix
from .._engine import Layout, Model, Optimization, Rule, Slots, TrainerSpec, settings_table
from .stepper import Stepper, batch_bounds, optimizer_for

_STEPS, _BATCH_ROWS = 200, 64
# The rate falls to zero, and over all the steps can move an output by 25.
_FIRST_RATE = 0.25


def constant_outputs(model: Model, data: Dataset, start: Array) -> Array:
    """The linear outputs with about the least cost on these rows, by Adam from `start`."""
    sample = data.sample(_STEPS * _BATCH_ROWS)
    if sample.subset is None or not sample.rows:
        return start
    constant = Model(Layout(1, (), model.layout.output, model.layout.dtype), model.state.seed)
    bias = constant.views()["output.bias"]
    bias[...], rule = start, Rule("adam", 0.99, 1e-8)
    state = constant.state_with_slots(Slots.of(rule))
    zeros = np.broadcast_to(bias.dtype.type(0), (data.inputs.rows, 1))
    data = dataclasses.replace(data, inputs=DenseMatrix("X", zeros, bias.dtype))
    order = np.random.default_rng(state.seed).permutation(sample.subset)
    rates = np.linspace(_FIRST_RATE**0.5, 0, _STEPS) ** 2 * 1.5
    spec = TrainerSpec(data.cost, _BATCH_ROWS, takes_sparse=False)
    Stepper(constant, spec, Optimization(optimizer_for(state, rule))).run(
        data,
        np.resize(order, _STEPS * _BATCH_ROWS),
        batch_bounds(0, _STEPS * _BATCH_ROWS, _BATCH_ROWS),
        settings_table(_STEPS, rate=rates, momentum=0.9, gradient_scale=1 / _BATCH_ROWS),
    )
    return bias
