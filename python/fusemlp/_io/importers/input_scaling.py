"""Finds the shift and the scale that a source applies to each input before its first layers.

Any scaling gives an equivalent network, since the chain starts by undoing it. This one cancels
against the source's own, so that no weight has to hold it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._data import Array, Scaling
from .chain import LARGE_SHIFT
from .column_map import ColumnMap
from .probes import Probe, is_plain
from .trace import Step, StepSpan

# These limit the time of the search.
_MOST_BRANCHES, _MOST_STEPS, _MOST_MIXED_COLUMNS = 8, 32, 1024


class InputScaling(NamedTuple):
    scaling: Scaling | None
    # Some inputs count only through sums or differences, so their own size may be anything.
    is_underdetermined: bool = False


def _first_operands(span: StepSpan) -> list[Step]:
    """The values that go into a matrix without having passed through one, or else the result."""
    later, operands, skipping = set[Step](), list[Step](), list[Step]()
    for step in span.steps[: len(span.steps) - len(span.after_matrices())]:
        if not later.isdisjoint(step.sources):
            later.add(step)
            if step.is_linear and step.kind != "sum":  # it joins them with later values
                skipping += [x for x in step.sources if x not in later and x.has_rows(span.rows)]
        elif step.kind == "matrix":
            later.add(step)
            operands += step.sources
    return [*dict.fromkeys(operands + skipping)][:_MOST_BRANCHES] or [span.last]


def _of_map(features: ColumnMap) -> Scaling:
    """The scaling that a map applies. The largest factor counts for a column that it uses twice."""
    shift, scale = np.zeros(features.inputs), np.ones(features.inputs)
    order = np.argsort(abs(features.scale), kind="stable")
    used = order[features.scale[order] != 0]
    scale[features.columns[used]] = 1 / abs(features.scale[used])
    shift[features.columns[used]] = 0 - features.shift[used] / features.scale[used]
    return Scaling(shift, scale)


def _of_matrix(weight: Array, bias: Array) -> InputScaling:
    """The shift brings x @ weight + bias nearest to zero, and the scale gives unit weights."""
    gains = abs(weight).max(axis=1)
    scale = 1 / np.where(gains > 0, gains, 1)
    shift, _, rank, _ = np.linalg.lstsq(weight.T * scale, -bias, rcond=None)
    shift[abs(shift) < 1e-12 * abs(shift).max()] = 0
    return InputScaling(Scaling(shift * scale, scale), bool(rank < np.count_nonzero(gains)))


def _large_shifts_in(block: StepSpan, before: ColumnMap) -> Iterator[InputScaling]:
    """The scalings with a large shift inside a nonlinear block, last first."""
    for step in reversed(block.steps[:_MOST_STEPS]):
        if is_plain(part := block.up_to(step)) and (found := Probe(part).as_map()) is not None:
            shift, scale = _of_map(before.then(found))
            is_large = abs(shift) >= LARGE_SHIFT * scale
            yield InputScaling(Scaling(shift * is_large, np.where(is_large, scale, 1.0)))


def _scalings_in(span: StepSpan) -> Iterator[InputScaling]:
    """The scaling that the steps apply up to their first nonlinearity, passing over clips."""
    # Given a mix, the features are features(x @ mix).
    features, mix = ColumnMap.of(span.inputs), None
    for block in span.blocks():
        if block.last.kind == "dropout" and len(block.steps) == 1:
            continue
        if block.last.kind == "batch_norm" and len(block.steps) == 1:
            # It keeps its statistics, but for a mean that would cost float32 its digits.
            *_, mean, variance = block.last.arrays
            is_large = mean**2 >= LARGE_SHIFT**2 * (variance + block.last.numbers[1])
            features = features.then(ColumnMap.of(len(mean), 1.0, -mean * is_large))
        if not is_plain(block):
            break
        if (found := (probe := Probe(block)).as_map()) is not None:
            features = features.then(found)
        elif len(probe.zero) == block.inputs and probe.as_clip():
            continue
        elif not probe.is_additive():
            yield from _large_shifts_in(block, features) if mix is None else ()
            break
        elif max(span.inputs, features.inputs, block.inputs, len(probe.zero)) > _MOST_MIXED_COLUMNS:
            break
        else:
            weight, bias = features.then_matrix(probe.weight(np.eye(block.inputs)))
            if not np.isfinite(weight).all() or not np.isfinite(bias + probe.zero).all():
                break
            mix = weight if mix is None else mix @ weight
            features = ColumnMap.of(len(bias), 1.0, bias + probe.zero)
    if mix is None:
        yield InputScaling(_of_map(features))
    else:
        yield _of_matrix(mix[:, features.columns] * features.scale, features.shift)


def input_scaling(span: StepSpan) -> InputScaling:
    """Where branches scale a column differently, the first with a shift is preferred."""
    found = [x for last in _first_operands(span) for x in _scalings_in(span.up_to(last))]
    shifts, scales = np.array([x.scaling for x in found]).transpose(1, 0, 2)
    best = (2 * (shifts != 0) + (scales != 1)).argmax(axis=0), np.arange(span.inputs)
    scaling = Scaling(shifts[best], scales[best])
    is_needed = (scaling.shift.any() or (scaling.scale != 1).any()) and np.isfinite(scaling).all()
    return InputScaling(scaling if is_needed else None, any(x.is_underdetermined for x in found))
