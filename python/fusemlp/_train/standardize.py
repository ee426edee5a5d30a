"""What a model learns of its data before its first fit, and of its errors after each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .._data import BLOCK_BYTES, FAR_ABOVE, Array, Dataset, Label, Matrix, Moments
from .._engine import Layout, Model, Units

# The scaling comes from this many cells of each part of the data, within these numbers of rows.
_CELLS, _LEAST_ROWS, _MOST_ROWS = 2**21, 2**11, 2**16
NOISE_ROWS = 4096
_COVERAGE = 0.9


def remember_labels(model: Model, labels: tuple[Label, ...] | None) -> None:
    """Those of the first frame whose columns all have their own."""
    is_new = labels is not None and model.runtime.units.columns is None
    if labels and is_new and len(set(labels)) == len(labels) == model.layout.inputs:
        model.units = model.units.replace(columns=labels)


def check_codes(layout: Layout, inputs: Matrix) -> None:
    """An embedding would turn a code that it does not have into zeros."""
    if not layout.code_counts or layout.stages[0].kind != "category_embedding":
        return
    counts, first = np.array(layout.code_counts), layout.inputs - len(layout.code_counts)
    size = max(1, BLOCK_BYTES // 8 // len(counts))
    for start in range(0, inputs.rows, size):
        codes: Any = inputs.exact(slice(start, start + size), first)
        codes = codes.toarray() if inputs.is_sparse else codes
        if not (is_code := codes == np.clip(np.floor(codes), -1, counts - 1)).all():
            inputs.check_finite()
            row, column = np.argwhere(~is_code)[0]
            raise ValueError(
                f"{inputs.name} has {codes[row, column]:g} at row {start + row}, column "
                f"{first + column}, but CategoryEmbedding's codes for it are the whole numbers "
                f"from 0 to {counts[column] - 1}, and -1 for an unknown category."
            )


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
        is_sized = output._locations is not None or output._cost.name == "poisson"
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


def residuals_of(
    model: Model, parts: Iterable[Dataset], trained_rows: int
) -> list[tuple[Array, Array]]:
    """The sizes of the errors of a sample of each part, in the user's units, and their weights.

    After a short fit the sample is small, so that it adds little to the time.
    """
    found = []
    count = min(max(trained_rows // 16, NOISE_ROWS // 8), NOISE_ROWS)
    for data in parts:
        sample = data.sample(min(max(_CELLS // 4 // model.layout.width, 100), count))
        for _, rows, z in model.runtime.output_blocks(data.inputs, sample.subset):
            weights = np.ones(len(z)) if data.weights is None else data.weights[rows]
            errors = abs(np.subtract(z, data.given[rows].reshape(z.shape), dtype=np.float64))
            found.append((errors, weights * np.float64(data.rows / sample.rows)))
    return found


def estimate_noise(model: Model, residuals: Callable[[], list[tuple[Array, Array]]]) -> None:
    """Sets the scale at which the central 90% of the distribution holds 90% of the errors."""
    output = model.layout.output
    if not (output._has_fixed_scale and (found := residuals())):
        return
    errors, weights = (np.concatenate(x) for x in zip(*found, strict=True))
    # A new error is equally likely to fall in any gap between the sorted ones.
    level = min(_COVERAGE * (1 + 1 / len(errors)), 1)
    if weights.min() == weights.max():
        place = min(int(level * len(errors)), len(errors) - 1)
        sizes = np.partition(errors, place, axis=0)[place]
    else:
        sizes = np.quantile(errors, level, axis=0, method="inverted_cdf", weights=weights)
    noise = sizes / output._half_width
    if np.isfinite(noise).all():
        units = model.units
        least = np.finfo(model.layout.dtype).eps * (units.targets.scale if units.targets else 1)
        model.units = units.replace(noise=np.maximum(noise, least))
