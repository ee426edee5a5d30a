"""Several models that predict together, in one call of the engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._data import (
    Array,
    Dataset,
    DenseMatrix,
    Label,
    Matrix,
    SparseMatrix,
    as_dataset,
    as_inputs,
    in_order,
    row_blocks,
    rows_per_block,
)
from . import loader
from .layout import HeadSlice
from .model import Model
from .runtime import heads_in_order
from .specs import Quantity

_FLOAT64 = np.dtype(np.float64)
# NumPy finishes the members' values in blocks of at most this many rows. The temporary arrays of
# larger blocks would go back to the system each time, and cost page faults.
_MOST_ROWS = 1536

Finish = Callable[[Array], list[Array]]


def _as_it_is(values: Array) -> list[Array]:
    return [values]


class Alignment(NamedTuple):
    """Says where a member's columns are. None means that they are in the ensemble's order."""

    inputs: tuple[int, ...] | None = None  # for each of the member's inputs, the ensemble's
    outputs: tuple[int, ...] | None = None  # for each linear output of the ensemble, the member's


class EnsembleModel:
    """The object below `Ensemble`. It shares its models, and reads their weights at each call.

    The first model's layout stands for the inputs and outputs of all, and its threads for theirs.
    """

    def __init__(
        self,
        models: Sequence[Model],
        weights: Array,
        alignments: Sequence[Alignment],
        columns: tuple[Label, ...] | None,
    ) -> None:
        self.models, self.weights, self.alignments = models, weights, alignments
        self.layout, self.columns = models[0].layout, columns
        self._call_rows = max(48, int(1 / sum(1 / x.runtime.call_rows for x in models)))
        self._block_rows = min(max(8, rows_per_block(len(models) * self.layout.width)), _MOST_ROWS)
        self._heads: dict[str, list[HeadSlice]] = {x.name: [] for x in self.layout.heads}
        for model in models:
            for head in model.layout.heads:
                self._heads[head.name].append(head)
        self._is_in_order = all(x.inputs is None for x in alignments)

    def with_models(self, models: Sequence[Model]) -> EnsembleModel:
        """Returns the same ensemble of other models, which have the same inputs and outputs."""
        return EnsembleModel(models, self.weights, self.alignments, self.columns)

    def heads_like(self, head: HeadSlice) -> list[HeadSlice]:
        """Returns each member's own head of that name."""
        return self._heads[head.name]

    def labels_by_member(self, head: HeadSlice) -> dict[int, tuple[Label, ...]]:
        """Returns the labels of a head's targets, for the members that were fitted on a frame.

        Those of classes are in the order of the ensemble's classes.
        """
        found = {}
        for number, own in enumerate(self.heads_like(head)):
            if labels := self.models[number].scaler.of_head(own).columns:
                order = self.alignments[number].outputs
                if order is not None and len(labels) == own.output.width:
                    labels = tuple(labels[x - own.columns.start] for x in order[head.columns])
                found[number] = labels
        return found

    def target_labels(self, head: HeadSlice) -> tuple[Label, ...] | None:
        """Returns the labels by which a frame of that head's targets is matched."""
        return next(iter(self.labels_by_member(head).values()), None)

    def dataset(self, X: Any, y: Any, sample_weight: Any) -> Dataset:
        """Returns the data checked, in the ensemble's order and the user's units."""
        inputs, y = self.matrix(X), heads_in_order("y", y, self.layout, self.target_labels)
        return as_dataset(inputs, self.layout.output, y, sample_weight, "", False)

    def compiled(self, quantity: Quantity, columns: Sequence[Sequence[int]]) -> MemberColumns:
        """Returns the means to compute those columns of each member's quantity."""
        members = []
        for model, weight, own in zip(self.models, self.weights.tolist(), columns, strict=True):
            cost, last = model.layout.output.engine_cost, [len(model.layout.stages)]
            evaluator = loader.native.Evaluator(model.runtime.native_model, cost, quantity, last)
            members.append((evaluator, weight, list(own)))
        quick_rows = min(self._call_rows, self._block_rows) if self._is_in_order else 0
        return MemberColumns(self, loader.native.Ensemble(tuple(members)), quick_rows)

    def matrix(self, X: Any) -> Matrix:
        """Returns X checked and unrounded, with its columns in the ensemble's order."""
        return as_inputs(in_order("X", X, self.columns), self.layout.inputs, _FLOAT64)

    def rows_of(self, number: int, inputs: Matrix, rows: slice = slice(None)) -> Any:
        """Returns some rows as the user gave them, with their columns in one member's order."""
        order = self.alignments[number].inputs
        return inputs.given(rows) if order is None else inputs.given(rows)[:, order]

    def blocks(self, inputs: Matrix, is_for_all: bool) -> Iterator[tuple[slice, list[Any]]]:
        """Yields each block's rows, and those rows as each member's engine takes them.

        With `is_for_all`, a block is small enough to hold all the members' values.
        """
        size = self._block_rows if is_for_all else max(8, rows_per_block(self.layout.width))
        size = min(size, self._call_rows)
        if isinstance(inputs, SparseMatrix):
            own = [self._sparse_of(number, inputs) for number in range(len(self.models))]
            for rows in row_blocks(inputs.rows, size):
                yield rows, [x.take(rows) for x in own]
            return
        orders = [x.inputs for x in self.alignments]
        if inputs.whole is None or not self._is_in_order:
            size = min(size, inputs.block_rows)
        for rows in row_blocks(inputs.rows, size):
            block = inputs.take(rows)
            by_order = {x: block if x is None else block.take(x, axis=1) for x in set(orders)}
            yield rows, [by_order[x] for x in orders]

    def _sparse_of(self, number: int, inputs: SparseMatrix) -> Matrix:
        """Returns sparse rows in a member's order, type and units, as its engine needs them."""
        model = self.models[number]
        if self.alignments[number].inputs is not None or model.layout.dtype != _FLOAT64:
            inputs = SparseMatrix("X", self.rows_of(number, inputs), model.layout.dtype)
        return model.runtime.conversion.inputs(inputs)

    def refuse(self, inputs: Matrix) -> NoReturn:
        """Raises the error for a value that some member has found not to be finite."""
        if isinstance(inputs, DenseMatrix):
            dtype = min((x.layout.dtype for x in self.models), key=lambda x: x.itemsize)
            inputs = DenseMatrix(inputs.name, inputs.array, dtype)
        inputs.is_scaled = any(x.runtime.scaler.inputs for x in self.models)
        inputs.refuse()


class MemberColumns:
    """Computes some columns of every member's linear outputs or probabilities, in float64.

    A plain array of a few rows goes straight to the engine, with none of Python's checks.
    """

    def __init__(
        self, model: EnsembleModel, native: loader.native.Ensemble, quick_rows: int
    ) -> None:
        self._model, self._native, self._quick_rows = model, native, quick_rows
        self._try_run = native.try_run

    def mean(self, X: Any) -> Array:
        """Returns the weighted mean over the members, as (rows, columns)."""
        found = self._try_run(X, self._quick_rows, True)
        return self._gathered(X, _as_it_is, True, 0)[0] if found is None else found

    def each(self, X: Any, finish: Finish = _as_it_is, axis: int = 1) -> list[Array]:
        """Returns finish() of the (members, rows, columns) values, applied block by block.

        The rows are that `axis` of each array that it gives.
        """
        if (found := self._try_run(X, self._quick_rows, False)) is None:
            return self._gathered(X, finish, False, axis)
        return finish(self._by_member(found))

    def mean_of(self, values: Array) -> Array:
        """Returns the weighted mean of any array whose first axis is the members."""
        mean = self._native.mean_of(np.ascontiguousarray(values, np.float64))
        return mean.reshape(values.shape[1:])

    def _by_member(self, found: Array) -> Array:
        return found.reshape(len(self._model.models), -1, found.shape[1])

    def _gathered(self, X: Any, finish: Finish, averages: bool, axis: int) -> list[Array]:
        inputs, results = self._model.matrix(X), list[Array]()
        for rows, sources in self._model.blocks(inputs, not averages):
            if (found := self._native.run(sources, averages)) is None:
                self._model.refuse(inputs)
            blocks = finish(found if averages else self._by_member(found))
            if rows == slice(0, inputs.rows):
                return blocks
            results = results or [
                np.empty((*x.shape[:axis], inputs.rows, *x.shape[axis + 1 :]), x.dtype)
                for x in blocks
            ]
            for result, block in zip(results, blocks, strict=True):
                result[(slice(None),) * axis + (rows,)] = block
        return results
