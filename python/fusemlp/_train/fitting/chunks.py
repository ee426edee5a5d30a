"""Training data that comes in chunks, and the checks that whole arrays share with them."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np

from ..._data import (
    ColumnLabels,
    Dataset,
    Matrix,
    are_labels_for,
    as_dense,
    cast,
    is_sparse,
    row_blocks,
    rows_per_block,
)
from ..._engine import Layout, Model
from .outliers import outliers_in
from .standardize import DataStatistics, needs_statistics

# The scale of the errors comes from at most this many rows.
NOISE_ROWS = 4096
_FIRST_ROWS, _FIRST_CELLS = 1000, 2**21
# A source that can be read once is read this far ahead for a head's first targets.
_WAITING_CELLS = 2**23
_NO_TARGETS = "y is missing. Pass X and y, or an iterable of (X, y) chunks alone."


def labels_of(layout: Layout, X: Any, y: Any) -> list[ColumnLabels | None]:
    """Returns the column labels of X, and then those of each head's targets."""
    return [ColumnLabels.of(X), *(ColumnLabels.of(x.part_of(y)) for x in layout.heads)]


def remember_labels(model: Model, labels: Sequence[ColumnLabels | None]) -> None:
    """Gives the model what `labels_of` found, wherever it has no labels yet."""
    if model.runtime.scaler.columns is None and are_labels_for(labels[0], model.layout.inputs):
        model.scaler = model.scaler.replace(columns=labels[0])
    for head, own in zip(model.layout.heads, labels[1:], strict=True):
        if model.runtime.scaler.of_head(head).columns is None and head.takes_labels(own):
            model.scaler = model.scaler.with_head(head, columns=own)


def check_codes(layout: Layout, inputs: Matrix) -> None:
    """Refuses a category code that the embedding lacks, which it would turn into zeros."""
    if not layout.code_counts or layout.stages[0].kind != "category_embedding":
        return
    counts, first = np.array(layout.code_counts), layout.numeric_inputs
    for rows in row_blocks(inputs.rows, rows_per_block(len(counts))):
        # NumPy is slow on short rows, so the codes are laid out column by column.
        codes = np.asfortranarray(as_dense(inputs.exact(rows, first)))
        if not (is_code := (codes == np.floor(codes)) & (codes >= -1) & (codes < counts)).all():
            inputs.check_finite()
            row, column = np.argwhere(~is_code)[0]
            raise ValueError(
                f"{inputs.name} has {codes[row, column]:g} at row {rows.start + row}, column "
                f"{first + column}, but CategoryEmbedding's codes for it are the whole numbers "
                f"from 0 to {counts[column] - 1}, and -1 for an unknown category."
            )


def unpack(what: str, given: Any) -> tuple[Any, ...]:
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise TypeError(f"{what} must be (X, y) or (X, y, sample_weight).")
    return tuple(given)


class Chunks:
    """Training data that comes in pieces, anew for each epoch."""

    def __init__(self, model: Model, source: Any) -> None:
        is_table = hasattr(source, "shape") or is_sparse(source)
        if is_table or not (callable(source) or isinstance(source, Iterable)):
            raise ValueError(_NO_TARGETS)
        self._model = model
        self._source = source
        self.is_one_shot = isinstance(source, Iterator)
        self._begun: Iterator[Dataset] | None = None  # a pass whose first chunks have been read
        self.recent: deque[Dataset] = deque()  # copies of some rows, if the model needs its errors

    def statistics(self, counts_rows: bool) -> DataStatistics:
        """Returns what the model needs to know of the data, in as few reads as it can.

        Reading a source once more may change what it gives next. The first chunks show whether
        there is anything to scale, and the first epoch goes on from them. They alone decide the
        scaling of a source that can be read only once.
        """
        if not (needs_statistics(self._model) or counts_rows):
            return DataStatistics()
        rest, first = self._read(), deque[Dataset]()
        statistics = DataStatistics()
        for data in rest:
            statistics = DataStatistics.total([statistics, DataStatistics.of(self._model, data)])
            enough = min(_FIRST_ROWS, _FIRST_CELLS // data.inputs.columns)
            if self.is_one_shot and statistics.lack_a_head(self._model):
                enough = _WAITING_CELLS // (data.inputs.columns + data.targets.columns)
            if statistics.rows >= enough:
                first.append(data)
                break
            first.append(data.compact())  # the source may fill its arrays again
        reads_all = (
            counts_rows
            or isinstance(self._source, Sequence)
            or statistics.changes_scaling(self._model)
        )
        if self.is_one_shot or not reads_all:
            self._begun = itertools.chain((first.popleft() for _ in range(len(first))), rest)
            return statistics
        return DataStatistics.total(
            itertools.chain([statistics], (DataStatistics.of(self._model, x) for x in rest))
        )

    def __iter__(self) -> Iterator[Dataset]:
        parts, self._begun = self._begun or self._read(), None
        for data in map(self._scaled, parts):
            if self._model.layout.output.has_fixed_scale:
                self.recent.append(data.sample(NOISE_ROWS // 4).compact())
                while sum(x.rows for x in self.recent) > NOISE_ROWS or len(self.recent) > 64:
                    self.recent.popleft()
            yield data

    def _scaled(self, data: Dataset) -> Dataset:
        """Scales a chunk. Refuses the targets of a head that came too late to be scaled."""
        model = self._model
        if self.is_one_shot and model.scaler.awaits_targets:
            for head in DataStatistics.of(model, data).far_heads(model):
                raise ValueError(
                    f"The targets of the head {head.name!r} need scaling, but the first chunks had "
                    "too few different ones to find it. Pass a function that returns the chunks, "
                    "or first fit some rows that have this head."
                )
        return model.runtime.conversion.dataset(data)

    def _read(self) -> Iterator[Dataset]:
        rows, model = 0, self._model
        for index, chunk in enumerate(self._source() if callable(self._source) else self._source):
            if isinstance(chunk, list | tuple) and chunk and isinstance(chunk[0], Real):
                raise ValueError(_NO_TARGETS)
            arrays = unpack("With y left out, each chunk", chunk)
            remember_labels(model, labels_of(model.layout, *arrays[:2]))
            data = model.runtime.read(*arrays, prefix=f"Chunk {index}'s ", part=True)
            check_codes(model.layout, data.inputs)
            if data.weights is not None:
                data.weights = cast(data.weights, model.layout.dtype)
                if not np.isfinite(data.weights).all():
                    raise ValueError(
                        f"Chunk {index}'s sample_weight is too large for {model.layout.dtype}. "
                        "Rescale it."
                    )
            rows += data.rows
            if data.rows:
                yield data.without(outliers_in(model, data))
        if rows == 0:
            raise ValueError("The chunks hold no rows.")
