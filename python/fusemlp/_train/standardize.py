"""What a model learns of its data before its first fit."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._data import BLOCK_BYTES, FAR_ABOVE, Array, Dataset, Matrix, Moments
from .._engine import Model, Units

# The scaling comes from this many cells of each part of the data, within these numbers of rows.
_CELLS, _LEAST_ROWS, _MOST_ROWS = 2**21, 2**11, 2**16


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
        if not pending or (rows := data.sample(count).subset) is None or not len(rows):
            return cls(data.rows)
        weights = np.ones(len(rows)) if data.sample_weight is None else data.sample_weight[rows]
        weights = weights * (data.rows / len(rows) / 2.0**64)
        is_sized = output._locations is not None or output._is_logarithm
        return cls(
            data.rows,
            _moments(data.inputs, rows, weights) if "inputs" in pending else None,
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

    def units_for(self, model: Model) -> Units:
        """A layer without a bias promises to map zero to zero, so nothing is shifted for it."""
        layout, units = model.layout, model.units
        always, (first, last) = units.standardize is True, (layout.affines[x][1] for x in (0, -1))
        if self.inputs:
            free = np.arange(layout.inputs) < layout.inputs - len(layout.code_counts)
            units = units.replace(inputs=self.inputs.scaling(free, first is not None, always))
        if self.targets and layout.output._locations is not None:
            free = np.ones(len(self.targets.mean), bool)
            scaling = self.targets.scaling(free, last is not None, always)
            if scaling and last is not None:
                scaling.scale[self.targets.low == self.targets.high] = 1  # its shift says it all
            units = units.replace(targets=scaling)
        return units.replace(pending=())

    def finds_far(self, model: Model) -> bool:
        return not self.units_for(model).scales_as(model.units)

    def settle(self, model: Model) -> None:
        if not model.units.pending:
            return
        layout = model.layout
        model.units = self.units_for(model)
        # A count's logarithm is what the network gives, so its size is a bias.
        if self.targets and layout.output._locations is None and (bias := layout.affines[-1][1]):
            rate = self.targets.mean
            bias.view(model.parameters)[...] = np.log(np.where(rate > FAR_ABOVE, rate, 1))
            model.note_change()
