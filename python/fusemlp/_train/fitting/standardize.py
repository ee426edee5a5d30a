"""What a model learns of its data before its first fit."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._data import (
    FAR_ABOVE,
    MUTING_SCALE,
    Array,
    Dataset,
    DenseMatrix,
    Matrix,
    Moments,
    Scaling,
    as_dense,
    row_blocks,
    rows_per_block,
    with_quiet_bins_shrunk,
)
from ..._engine import HeadSlice, Layout, Model, Scaler, TargetScaler
from ...outputs import Bounded

# The scaling comes from this many cells of each part of the data, within these numbers of rows.
_CELLS, _LEAST_ROWS, _MOST_ROWS = 2**21, 2**11, 2**16
# A later fit looks at this many rows for unused inputs that have grown large, unless it is wider.
_RECHECKED_ROWS, _MOST_RECHECKED_INPUTS = 256, 2**12
# Among several heads, targets or a cost further than this factor from unit size are scaled.
_UNEVEN = 2
# A small cost is raised only until it has this curvature by the linear outputs, to keep SGD stable.
_LEAST_COST_UNIT, _MOST_CURVATURE = 1e-15, 100
# An only output's gradient is raised if its cost is below this, or Adam's epsilon would hide it.
_FAINT_COST = 1e-5


def _muted(scaler: Scaler) -> Array | None:
    """Marks the inputs that the scaling zeroes until a fit in which they vary, if any."""
    is_muted = scaler.inputs and scaler.standardize and scaler.inputs.scale == MUTING_SCALE
    return is_muted if isinstance(is_muted, np.ndarray) and is_muted.any() else None


def needs_statistics(model: Model) -> bool:
    """Whether the model has anything to learn of the data before it trains."""
    scaler = model.scaler
    return bool(scaler.pending) or scaler.awaits_targets or _muted(scaler) is not None


def _with_own_weights(layout: Layout) -> Array:
    """Marks the inputs that act only through their own row of the first weights."""
    alone = np.ones(layout.inputs, bool)
    for stage in layout.lead_in:
        if stage.kind == "number_embedding":
            alone[: stage.tensors[0].rows] = False
        elif stage.kind == "grid_embedding":
            alone[: stage.tensors[0].columns] = False
        elif stage.kind not in ("dropout", "scale", "category_embedding"):
            alone[:] = False
    return alone


def far_unused_inputs(model: Model, data: Dataset) -> list[int]:
    """The inputs of a trained model whose weights are still zero, and which are now very large."""
    layout, scaler = model.layout, model.scaler
    if not (scaler.standardize and model.state.steps) or layout.inputs > _MOST_RECHECKED_INPUTS:
        return []
    weights = layout.affines[0][0].view(model.parameters)[: layout.numeric_inputs]
    if weights[:, 0].all() or not data.rows:
        return []
    unused = np.flatnonzero(~weights.any(axis=1) & _with_own_weights(layout)[: len(weights)])
    values = as_dense(data.inputs.exact(data.sample_rows(_RECHECKED_ROWS))[:, unused])
    shift, scale = (x[unused] for x in scaler.inputs) if scaler.inputs else (0, 1)
    return unused[abs(values - shift).sum(axis=0) > FAR_ABOVE * scale * len(values)].tolist()


def mute(model: Model, inputs: list[int]) -> None:
    """Zeroes those inputs, so that the next statistics give them a new scaling."""
    count = model.layout.inputs
    shift, scale = model.scaler.inputs or (np.zeros(count), np.ones(count))
    scale = np.where(np.isin(np.arange(count), inputs), MUTING_SCALE, scale)
    model.scaler = model.scaler.replace(inputs=Scaling(shift, scale))


def _moments(matrix: Matrix, rows: Array, weights: Array, of_differences: bool = False) -> Moments:
    """Measures the columns in those rows, or the differences of neighbouring columns."""
    size = len(rows) if matrix.is_sparse else rows_per_block(matrix.columns)
    with np.errstate(all="ignore"):
        blocks = ((matrix.exact(rows[x]), weights[x]) for x in row_blocks(len(rows), size))
        parts = (Moments.of(np.diff(x) if of_differences else x, own) for x, own in blocks)
        moments = functools.reduce(Moments.plus, parts)
    if not (of_differences or np.isfinite(moments.deviation).all()):
        matrix.refuse()
    return moments


def _sample(data: Dataset) -> tuple[Array, Array]:
    """The numbers and the weights of the rows from which moments are taken."""
    columns = max(data.inputs.columns, data.targets.columns)
    rows = data.sample_rows(min(max(_CELLS // columns, _LEAST_ROWS), _MOST_ROWS))
    weights = np.ones(len(rows)) if data.sample_weight is None else data.sample_weight[rows]
    return rows, weights * (data.rows / max(len(rows), 1) / 2.0**64)


def _plus(a: Moments | None, b: Moments | None) -> Moments | None:
    return a.plus(b) if a and b else a or b


class TargetStatistics(NamedTuple):
    """The moments of one head's targets, and of the differences of neighbouring columns."""

    columns: Moments
    differences: Moments | None

    @classmethod
    def of(cls, targets: DenseMatrix, rows: Array, weights: Array) -> TargetStatistics:
        columns = _moments(targets, rows, weights)
        return cls(columns, _moments(targets, rows, weights, True) if targets.columns > 1 else None)

    def plus(self, other: TargetStatistics) -> TargetStatistics:
        differences = _plus(self.differences, other.differences)
        return TargetStatistics(self.columns.plus(other.columns), differences)

    def scaling(self, layout: Layout, head: HeadSlice, always: bool) -> Scaling | None:
        """Chooses the scaling of real targets."""
        output, columns = head.output, self.columns
        shares = getattr(output, "shared_scaling", None)
        if len(layout.heads) > 1 and not columns.are_constant().all():
            size = np.hypot.reduce(columns.deviation, initial=0) / len(columns.mean) ** 0.5
            always = always or not 1 / _UNEVEN <= size <= _UNEVEN
        scaling = columns.target_scaling(layout.affines[-1][1] is not None, always, shares)
        # A learned spread already weighs each column by its own errors.
        if scaling and shares is None and output.cost_degree and self.differences:
            return with_quiet_bins_shrunk(scaling, columns, self.differences)
        return scaling

    @np.errstate(all="ignore")
    def cost_unit(self, head: HeadSlice) -> float:
        """About the deviance of a constant prediction, if that is far from other heads' costs."""
        mean, deviation = self.columns.mean, self.columns.deviation
        power = 0 if isinstance(head.output, Bounded) else getattr(head.output, "power", 1)
        unit = float(np.nan_to_num((deviation / mean ** (power / 2)) ** 2).mean())
        if unit >= 1 / _UNEVEN or not self.columns.show_spread():
            return unit if unit > _UNEVEN else 1.0
        if isinstance(output := head.output, Bounded):
            curvature = output.slope(output.inverse(mean)) ** 2
        else:
            curvature = mean ** (2 - power)
        return min(max(unit, float(curvature.mean()) / _MOST_CURVATURE, _LEAST_COST_UNIT), 1.0)

    @np.errstate(all="ignore")
    def are_far_for(self, head: HeadSlice, scaler: TargetScaler) -> bool:
        """Whether these targets are far from unit size under that scaler of their head."""
        columns = self.columns
        if head.output.location_outputs is None:
            ratio = self.cost_unit(head) / scaler.cost_unit
            return columns.show_spread() and not FAR_ABOVE**-4 < ratio < FAR_ABOVE**4
        shift, scale = scaler.targets or (0, 1)
        is_faint = columns.show_spread() and (columns.deviation / scale).max() < FAR_ABOVE**-2
        sizes = np.hypot(columns.mean - shift, columns.deviation) / scale
        return bool(is_faint or sizes.max() > FAR_ABOVE)

    @np.errstate(all="ignore")
    def first_bias(self, head: HeadSlice) -> Array:
        """The bias that predicts the mean through the head's link, or NaN if that is near 0."""
        mean = self.columns.mean
        if isinstance(head.output, Bounded):
            bias = head.output.inverse(mean)
            return np.where(abs(bias) > 1, bias, np.nan)
        is_far = (mean > FAR_ABOVE) | ((mean > 0) & (mean < 1 / FAR_ABOVE))
        return np.where(is_far, np.log(mean), np.nan)


class DataStatistics(NamedTuple):
    """The moments of the inputs and targets of some data, and its number of rows."""

    rows: int = 0
    inputs: Moments | None = None
    targets: Mapping[int | None, TargetStatistics] = {}  # by the head's number

    @classmethod
    def of(cls, model: Model, data: Dataset) -> DataStatistics:
        """Measures a sample of the data, for only the moments that the model still needs."""
        if not needs_statistics(model):
            return cls(data.rows)
        sample, inputs, targets = _sample(data), None, {}
        if len(sample[0]) and (
            "inputs" in model.scaler.pending or _muted(model.scaler) is not None
        ):
            inputs = _moments(data.inputs, *sample)
        for head in model.unsettled_heads():
            own = data.of_head(head.number)
            rows, weights = sample if own is data else _sample(own)
            if len(rows):
                targets[head.number] = TargetStatistics.of(own.targets, rows, weights)
        return cls(data.rows, inputs, targets)

    @classmethod
    def total(cls, parts: Iterable[DataStatistics]) -> DataStatistics:
        rows, inputs, targets = 0, None, dict[int | None, TargetStatistics]()
        for part in parts:
            rows, inputs = rows + part.rows, _plus(inputs, part.inputs)
            for number, own in part.targets.items():
                targets[number] = targets[number].plus(own) if number in targets else own
        return cls(rows, inputs, targets)

    def _idle_inputs(self, layout: Layout) -> Array:
        """Marks the inputs that never varied. Without a first bias, only those that were zero.

        A constant input stands in for the bias of a layer that has none.
        """
        assert self.inputs is not None
        is_number = np.arange(layout.inputs) < layout.numeric_inputs
        has_bias = layout.absorbs_input_shift
        return self.inputs.never_vary() & is_number & (has_bias | (abs(self.inputs.mean) < 2**-20))

    def _input_scaling(self, layout: Layout, scaler: Scaler) -> Scaling | None:
        """Chooses the inputs' scaling. Nothing is shifted for a first layer without a bias."""
        assert self.inputs is not None
        has_bias, muted = layout.absorbs_input_shift, _muted(scaler)
        if muted is not None and scaler.inputs:
            wakes = muted & ~self.inputs.are_constant()
            found = self.inputs.scaling(wakes, has_bias, always=True) or scaler.inputs
            return Scaling(*(np.where(wakes, *x) for x in zip(found, scaler.inputs, strict=True)))
        is_number = np.arange(layout.inputs) < layout.numeric_inputs
        scaling = self.inputs.scaling(is_number, has_bias, scaler.standardize is True)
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
            np.where(shifts, self.inputs.low, shift), np.where(mutes, MUTING_SCALE, scale)
        )

    def scaler_for(self, model: Model) -> Scaler:
        """Returns the model's scaler, with the scaling that these statistics call for."""
        layout, scaler = model.layout, model.scaler
        if self.inputs:
            scaler = scaler.replace(
                inputs=self._input_scaling(layout, scaler),
                has_unit_inputs=scaler.has_unit_inputs or "inputs" in scaler.pending,
            )
        for head in model.unsettled_heads():
            scaler = scaler.with_head(head, awaits_targets=layout.has_heads and self._lacks(head))
        for head, own in self._resized_heads(model):
            if head.output.location_outputs is not None:
                scaling = own.scaling(layout, head, scaler.standardize is True)
                scaler = scaler.with_head(head, targets=scaling)
            elif len(layout.heads) > 1:
                scaler = scaler.with_head(head, cost_unit=own.cost_unit(head))
            elif isinstance(head.output, Bounded) and (unit := own.cost_unit(head)) < _FAINT_COST:
                scaler = scaler.with_head(head, cost_unit=unit)
        return scaler.replace(pending=())

    def _lacks(self, head: HeadSlice) -> bool:
        return (
            head.number not in self.targets or not self.targets[head.number].columns.show_spread()
        )

    def lack_a_head(self, model: Model) -> bool:
        """Whether one of several heads needs more targets than these to settle its scaling."""
        return model.layout.has_heads and any(map(self._lacks, model.unsettled_heads()))

    def far_heads(self, model: Model) -> list[HeadSlice]:
        """The heads without a settled scaling whose targets are far from unit size under it."""
        return [
            x
            for x in model.unsettled_heads()
            if (own := self.targets.get(x.number)) and own.are_far_for(x, model.scaler.of_head(x))
        ]

    def _resized_heads(self, model: Model) -> list[tuple[HeadSlice, TargetStatistics]]:
        """The heads that take a scaling now. A few targets replace one only if it is far off."""
        is_first, far = "targets" in model.scaler.pending, self.far_heads(model)
        return [
            (x, self.targets[x.number])
            for x in model.unsettled_heads()
            if x.number in self.targets and (is_first or x in far or not self._lacks(x))
        ]

    def changes_scaling(self, model: Model) -> bool:
        """Returns whether these statistics would change the model's scaling, or cannot tell."""
        scaler = self.scaler_for(model)
        return scaler.awaits_targets or not scaler.scales_as(model.scaler)

    def apply_to(self, model: Model, freeze: Sequence[str]) -> None:
        """Gives the model its scaling, and the initial values that depend on the data."""
        if not needs_statistics(model):
            return
        layout, is_first = model.layout, "inputs" in model.scaler.pending
        resized, model.scaler = self._resized_heads(model), self.scaler_for(model)
        first = layout.affines[0][0]
        is_frozen = layout.number_of(first) in layout.frozen(freeze)
        if is_first and self.inputs and not is_frozen:
            # Training cannot move these weights, so they would stay random.
            rows = np.flatnonzero(self._idle_inputs(layout) & _with_own_weights(layout))
            first.view(model.parameters)[rows] = 0
            model.note_change()
        # Targets that the network gives through a link cannot be scaled, so their size is a bias.
        bias = layout.affines[-1][1]
        for head, own in resized:
            if bias and bias.tensor.rate_factor and head.output.location_outputs is None:
                values, wanted = bias.view(model.parameters)[head.columns], own.first_bias(head)
                values[...] = np.where(
                    np.isnan(wanted), 0 if head.output.has_log_link else values, wanted
                )
                model.note_change()
