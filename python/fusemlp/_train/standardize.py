"""What a model learns of its data before its first fit."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .._data import BLOCK_BYTES, FAR_ABOVE, Array, Dataset, Matrix, Moments, Scaling
from .._engine import Layout, Model, Units

# The scaling comes from this many cells of each part of the data, within these numbers of rows.
_CELLS, _LEAST_ROWS, _MOST_ROWS = 2**21, 2**11, 2**16
# An input that is divided by this has no effect.
_MUTING_SCALE = 1e30


def _muted(units: Units) -> Array | None:
    """Which inputs the scaling silences, if any, until a fit in which they vary."""
    is_muted = units.inputs and units.standardize and units.inputs.scale == _MUTING_SCALE
    return is_muted if isinstance(is_muted, np.ndarray) and is_muted.any() else None


def needs_survey(model: Model) -> bool:
    """Whether the model has anything to learn of the data before it trains."""
    units = model.units
    return bool(units.pending) or _muted(units) is not None


def _with_own_weights(layout: Layout) -> Array:
    """Which inputs act only through their own row of the first weights."""
    alone = np.ones(layout.inputs, bool)
    for stage in layout.lead_in:
        if stage.kind == "number_embedding":
            alone[: stage.tensors[0].rows] = False
        elif stage.kind == "grid_embedding":
            alone[: stage.tensors[0].columns] = False
        elif stage.kind not in ("dropout", "scale", "category_embedding"):
            alone[:] = False
    return alone


def _moments(matrix: Matrix, rows: Array, weights: Array) -> Moments:
    size = len(rows) if matrix.is_sparse else max(1, BLOCK_BYTES // 8 // matrix.columns)
    blocks = (slice(first, first + size) for first in range(0, len(rows), size))
    with np.errstate(all="ignore"):
        parts = (Moments.of(matrix.exact(rows[x]), weights[x]) for x in blocks)
        moments = functools.reduce(Moments.plus, parts)
    if not np.isfinite(moments.deviation).all():
        matrix.refuse()
    return moments


class Survey(NamedTuple):
    """The moments of the inputs and targets of some data, and its number of rows."""

    rows: int = 0
    inputs: Moments | None = None
    targets: Moments | None = None

    @classmethod
    def of(cls, model: Model, data: Dataset) -> Survey:
        """It has only the moments that the model still needs."""
        pending, output = model.units.pending, model.layout.output
        columns = max(data.inputs.columns, data.targets.columns)
        count = min(max(_CELLS // columns, _LEAST_ROWS), _MOST_ROWS)
        if not needs_survey(model) or (rows := data.sample(count).subset) is None or not len(rows):
            return cls(data.rows)
        weights = np.ones(len(rows)) if data.sample_weight is None else data.sample_weight[rows]
        weights = weights * (data.rows / len(rows) / 2.0**64)
        is_sized = output._locations is not None or output._is_logarithm
        needs_inputs = "inputs" in pending or _muted(model.units) is not None
        return cls(
            data.rows,
            _moments(data.inputs, rows, weights) if needs_inputs else None,
            _moments(data.targets, rows, weights) if "targets" in pending and is_sized else None,
        )

    @classmethod
    def total(cls, surveys: Iterable[Survey]) -> Survey:
        def plus(a: Moments | None, b: Moments | None) -> Moments | None:
            return a.plus(b) if a and b else a or b

        rows, inputs, targets = cls()
        for more in surveys:
            rows, inputs, targets = (
                rows + more.rows,
                plus(inputs, more.inputs),
                plus(targets, more.targets),
            )
        return cls(rows, inputs, targets)

    def _idle_inputs(self, layout: Layout) -> Array:
        """The inputs that never varied. Without a first bias, only those that were zero.

        A constant input stands in for the bias of a layer that has none.
        """
        assert self.inputs is not None
        is_number = np.arange(layout.inputs) < layout.inputs - len(layout.code_counts)
        has_bias = layout.affines[0][1] is not None
        return self.inputs.never_vary() & is_number & (has_bias | (abs(self.inputs.mean) < 2**-20))

    def _input_scaling(self, layout: Layout, units: Units) -> Scaling | None:
        """A layer without a bias promises to map zero to zero, so nothing is shifted for it."""
        assert self.inputs is not None
        has_bias, muted = layout.affines[0][1] is not None, _muted(units)
        if muted is not None and units.inputs:
            wakes = muted & ~self.inputs.are_constant()
            found = self.inputs.scaling(wakes, has_bias, always=True) or units.inputs
            return Scaling(*(np.where(wakes, *x) for x in zip(found, units.inputs, strict=True)))
        is_number = np.arange(layout.inputs) < layout.inputs - len(layout.code_counts)
        scaling = self.inputs.scaling(is_number, has_bias, units.standardize is True)
        idle = self._idle_inputs(layout)
        # Zero weights do not suffice for an input that other stages read, nor for rounding errors,
        # which Adam would follow. An input that only a sample shows to be constant may be rare.
        is_read = ~_with_own_weights(layout) & (self.inputs.rows == self.rows)
        mutes = idle & (is_read | (self.inputs.low < self.inputs.high))
        shifts = idle & has_bias & (abs(self.inputs.low) >= 2**-20)
        if not (mutes.any() or shifts.any()):
            return scaling
        shift, scale = scaling or (0.0, np.ones(layout.inputs))
        return Scaling(
            np.where(shifts, self.inputs.low, shift), np.where(mutes, _MUTING_SCALE, scale)
        )

    def units_for(self, model: Model) -> Units:
        layout, units = model.layout, model.units
        if self.inputs:
            units = units.replace(inputs=self._input_scaling(layout, units))
        if self.targets and layout.output._locations is not None:
            has_bias, always = layout.affines[-1][1] is not None, units.standardize is True
            units = units.replace(targets=self.targets.target_scaling(has_bias, always))
        return units.replace(pending=())

    def finds_far(self, model: Model) -> bool:
        return not self.units_for(model).scales_as(model.units)

    def settle(self, model: Model, freeze: Sequence[str]) -> None:
        """Gives the model its scaling, and the initial values that depend on the data."""
        if not needs_survey(model):
            return
        layout, is_first = model.layout, "inputs" in model.units.pending
        model.units = self.units_for(model)
        first = layout.affines[0][0]
        is_frozen = list(layout.shapes).index(first.name) in layout.frozen(freeze)
        if is_first and self.inputs and not is_frozen:
            # Training cannot move these weights, so they would stay random.
            rows = np.flatnonzero(self._idle_inputs(layout) & _with_own_weights(layout))
            first.view(model.parameters)[rows] = 0
            model.note_change()
        # A count's logarithm is what the network gives, so its size is a bias.
        if self.targets and layout.output._locations is None and (bias := layout.affines[-1][1]):
            rate = self.targets.mean
            bias.view(model.parameters)[...] = np.log(np.where(rate > FAR_ABOVE, rate, 1))
            model.note_change()
