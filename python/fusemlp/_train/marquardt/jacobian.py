"""The derivatives of residuals by the parameters, which the engine makes a block at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._data import Array, row_blocks
from ..._engine import Layout, Model
from .cholesky import padded_zeros
from .terms import Slopes, Term

# A Jacobian is kept whole if it takes at most this much, or as much as two of its Gram matrices.
_KEPT_BYTES = 2**26
# A block of any other has this size, if that allows as many rows as a panel of the Gram matrix has.
_BLOCK_BYTES, _PANEL_ROWS = 2**22, 128


def trained_numbers(layout: Layout, frozen: Sequence[int]) -> list[int]:
    """Returns the numbers of the parameters that have a gradient, in the order of their columns."""
    parameters = enumerate(layout.parameters)
    return [i for i, x in parameters if i not in frozen and not x.tensor.is_statistic]


def _room_for(rows: int, columns: int) -> int:
    return max(_KEPT_BYTES, 16 * min(rows, columns) ** 2)


class ResidualJacobian:
    """J, with a row for each residual, and a column for each parameter and constant."""

    def __init__(
        self, model: Model, terms: Sequence[Term], frozen: Sequence[int], sizes: tuple[int, int]
    ) -> None:
        """`sizes` counts the network's parameters that are not frozen, and the constants."""
        self.native_model, self._terms, self._parameters = (
            model.runtime.native_model,
            terms,
            sizes[0],
        )
        self._gradients = [x.evaluator.row_gradients(frozen) for x in terms]
        self.ends = list(itertools.accumulate((x.rows for x in terms), initial=0))
        self.rows, self.columns = rows, columns = self.ends[-1], sum(sizes)
        room = _room_for(rows, columns)
        self._block_rows = rows
        if 8 * rows * columns > room:
            # In the rows' space each pair of blocks is made anew, so those blocks are large.
            most = room // 2 if rows < columns else max(_BLOCK_BYTES, 8 * columns * _PANEL_ROWS)
            self._block_rows = min(max(most // (64 * columns), 1) * 8, rows)
        self._block = padded_zeros(self._block_rows, columns)
        self._written = self._block
        if model.layout.dtype != np.float64:
            self._written = padded_zeros(self._block_rows, sizes[0], model.layout.dtype)
        self._held: slice | None = None  # the rows that the block has

    @property
    def is_whole(self) -> bool:
        """Whether it is stored. If not, the model must have its weights whenever it is used."""
        return self._block_rows == self.rows

    def move_to(self, slopes: Sequence[Slopes], scales: Array) -> None:
        """Makes this the Jacobian at the model's present weights, of residuals times `scales`."""
        self._slopes, self._scales, self._held = slopes, scales, None

    def blocks(self, first: int = 0) -> Iterator[tuple[slice, Array]]:
        """Yields the blocks of rows from `first` on. Each lasts until the next is made."""
        for start in range(first, self.rows, self._block_rows):
            rows = slice(start, min(start + self._block_rows, self.rows))
            if rows != self._held:
                self._held = None
                self._fill(rows)
                self._held = rows
            yield rows, self._block[: rows.stop - start]

    def _fill(self, rows: slice) -> None:
        parts = zip(self._terms, self._gradients, self._slopes, self.ends, strict=False)
        for term, gradients, slopes, start in parts:
            first, last = max(rows.start, start), min(rows.stop, start + term.rows)
            if first >= last:
                continue
            own, place = (slice(first - x, last - x) for x in (start, rows.start))
            scales, count = self._scales[first:last], self._parameters
            if not gradients.run(
                *term.seeds(slopes, own, scales), term.points, self._written[place]
            ):
                term.inputs.refuse()
            if self._written is not self._block:
                self._block[place, :count] = self._written[place]
            if count < self.columns:
                given = slopes.by_constants
                self._block[place, count:] = 0 if given is None else given[own] * scales[:, None]

    def times(self, vector: Array) -> Array:
        result = np.empty(self.rows)
        for rows, block in self.blocks():
            np.matmul(block, vector, out=result[rows])
        return result

    def transposed_times(self, vector: Array) -> Array:
        result = np.zeros(self.columns)
        for rows, block in self.blocks():
            result += vector[rows] @ block
        return result

    def squared_rows(self) -> Array:
        """Returns the squared length of each row."""
        return np.concatenate([np.einsum("ij,ij->i", x, x) for _, x in self.blocks()])


def parameter_jacobian(model: Model, X: Any, frozen: Sequence[int]) -> Any:
    """Returns what `MLP.parameter_jacobian` does."""
    layout, inputs = model.layout, model.runtime.matrix(X)
    predictions = model.runtime.derivatives([()])
    count = sum(math.prod(layout.parameters[x].shape) for x in trained_numbers(layout, frozen))
    if not count:
        raise ValueError("There is no parameter left: each is in freeze, or is fixed.")
    outputs, gradients = predictions.width, predictions.row_gradients(frozen)
    result = np.empty((inputs.rows, outputs, count))
    size = min(max(_BLOCK_BYTES // (8 * count), 1), inputs.rows)
    block, seeds = padded_zeros(size, count, layout.dtype), np.eye(outputs)
    for rows, output in itertools.product(row_blocks(inputs.rows, size), range(outputs)):
        own = block[: rows.stop - rows.start]
        if not gradients.run(inputs.take(rows), seeds[[output] * len(own)], 1, own):
            inputs.refuse()
        np.multiply(own, predictions.factor[output], out=result[rows, output])
    heads = predictions.heads
    return result if "" in heads else {name: result[:, own] for name, own in heads.items()}
