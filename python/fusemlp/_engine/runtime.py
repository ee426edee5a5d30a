"""The compiled side of one model: runs rows through it, and makes its native trainers."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .._data import (
    Array,
    Cost,
    Dataset,
    DenseMatrix,
    Label,
    Matrix,
    as_dataset,
    as_inputs,
    cast,
    in_order,
    row_blocks,
    rows_per_block,
    targets_in_order,
)
from . import cores, loader
from .conversion import Conversion
from .derivatives import Derivatives, Wanted, checked_derivatives
from .layout import HeadSlice, Layout
from .scaler import Scaler
from .specs import Quantity, TrainerSpec

MAX_THREADS = 1024
# One call does at most about this many multiply-adds, so that Ctrl-C is handled in 0.2 s.
_CALL_WORK = 2**31
# A trainer with more room for activations than this is not kept for the next fit.
_KEPT_TRAINER_BYTES = 2**25
_KEPT_DERIVATIVES = 32

Rows = slice | Array


def default_threads() -> int:
    """Returns the number of physical cores that this process may use now."""
    return min(_most_default_threads(), loader.native.available_threads())


def _most_default_threads() -> int:
    return min(cores.quota().cores, cores.physical_cores())


def heads_in_order(
    name: str, y: Any, layout: Layout, labels_of: Callable[[HeadSlice], tuple[Label, ...] | None]
) -> Any:
    """Returns y with the columns of each head's frame in the order of training."""
    for head in layout.heads:
        if (known := labels_of(head)) and (own := head.part_of(y)) is not None:
            if head.number is None:
                return targets_in_order(name, own, known)
            y = {**y, head.name: targets_in_order(f"{name}[{head.name!r}]", own, known)}
    return y


class Runtime:
    """Runs rows through the compiled model in blocks, and keeps its evaluators and a trainer."""

    def __init__(self, layout: Layout, parameters: Array) -> None:
        self._native = loader.native
        self.native_model = self._native.Model(layout.inputs, layout.stages, parameters)
        self.layout = layout
        self.set_threads(None)
        self.scaler = Scaler()
        self.conversion = Conversion(layout, self.scaler, self.native_model)
        integers = sum(x.quantized.integers.size for x in layout.stages if x.quantized)
        self.call_rows = max(48, _CALL_WORK // max(layout.size + integers // 4, 2048))
        self._evaluators: dict[tuple[Quantity, Cost], loader.native.Evaluator] = {}
        self._derivatives: dict[Wanted, Derivatives] = {}
        self._trainers: dict[TrainerSpec, loader.native.Trainer] = {}  # at most one
        self._quick_rows = min(self.call_rows, 2**19 // layout.width)
        self._try_outputs = self._evaluator(Quantity.NODES).try_run
        if layout.output.is_classifier:
            self._try_probabilities = self._evaluator(Quantity.PROBABILITIES).try_run

    def set_scaler(self, scaler: Scaler) -> None:
        if not scaler.scales_as(self.scaler):
            conversion = Conversion(self.layout, scaler, self.native_model)
            self.conversion, self._evaluators, self._derivatives = conversion, {}, {}
        self.scaler = scaler

    def set_threads(self, count: int | None, is_unpinned: bool = False) -> None:
        """Sets the most threads. None is the default, which threadpoolctl may lower at any call."""
        self.threads = count
        self.native_threads = count or _most_default_threads(), count is None, is_unpinned
        self.native_model.set_threads(*self.native_threads)

    @contextlib.contextmanager
    def using_threads(self, count: int, is_unpinned: bool = False) -> Iterator[None]:
        """Within this context, `count` takes the place of the default number of threads.

        With `is_unpinned`, the threads are not pinned to the cores that OpenMP would pick.
        """
        before = self.threads
        try:
            self.set_threads(before or count, is_unpinned)
            yield
        finally:
            self.set_threads(before)

    def take_native_trainer(self, spec: TrainerSpec) -> loader.native.Trainer:
        """Returns a trainer that is the caller's alone, until `keep_native_trainer` gets it."""
        kept = self._trainers.pop(spec, None) if spec.parameters is None else None
        return kept or self._native.Trainer(self.native_model, spec)

    def keep_native_trainer(self, spec: TrainerSpec, trainer: loader.native.Trainer) -> None:
        trainer.configure(None)
        layout = self.layout
        spared = layout.inputs + sum(x.width for x in layout.lead_in) if spec.takes_sparse else 0
        row_bytes = layout.row_bytes - spared * layout.dtype.itemsize
        is_plain = spec.parameters is None and spec.cost.derivatives is None
        if is_plain and spec.rows * row_bytes <= _KEPT_TRAINER_BYTES:
            self._trainers = {spec: trainer}

    def _evaluator(self, quantity: Quantity, cost: Cost | None = None) -> loader.native.Evaluator:
        cost, known = cost or self.layout.output.engine_cost, self._evaluators
        if (quantity, cost) not in known:
            last = [len(self.layout.stages)]
            known[quantity, cost] = self._native.Evaluator(self.native_model, cost, quantity, last)
        return known[quantity, cost]

    def derivatives(self, given: Any) -> Derivatives:
        """Checks the user's list of derivatives, and returns what computes them."""
        known = self._derivatives
        wanted = checked_derivatives(given, self.layout.inputs, self.scaler.columns)
        if (found := known.get(wanted)) is None:
            if len(known) >= _KEPT_DERIVATIVES:
                known.clear()
            found = known[wanted] = Derivatives(self.layout, self.scaler, self.native_model, wanted)
        return found

    def _fill(
        self, evaluator: Any, inputs: Matrix, rows: Rows, targets: Any, results: list[Array]
    ) -> None:
        if not evaluator.run(inputs.take(rows), targets, results):
            inputs.refuse()

    def _blocks(
        self, inputs: Matrix, width: int, subset: Array | None = None
    ) -> Iterator[tuple[slice, Rows]]:
        """Yields each block's place in the result, and its rows of the input.

        `width` is the most columns that the caller makes for a row of a block.
        """
        size = min(self.call_rows, max(8, rows_per_block(width)))
        if inputs.whole is None or subset is not None:
            size = min(size, inputs.block_rows)
        count = inputs.rows if subset is None else len(subset)
        for place in row_blocks(count, size):
            yield place, place if subset is None else subset[place]

    def _collect(
        self,
        evaluator: Any,
        widths: Sequence[int],
        inputs: Matrix,
        subset: Array | None = None,
        targets: DenseMatrix | None = None,
    ) -> list[Array]:
        count = inputs.rows if subset is None else len(subset)
        results = [np.empty((count, width), self.layout.dtype) for width in widths]
        for place, rows in self._blocks(inputs, targets.columns if targets else 1, subset):
            given = targets.take(rows) if targets else None
            self._fill(evaluator, inputs, rows, given, [result[place] for result in results])
        return results

    def matrix(self, X: Any) -> Matrix:
        """Returns X checked, with its columns in order, in the form that the engine takes."""
        X = in_order("X", X, self.scaler.columns)
        return self.conversion.inputs(as_inputs(X, self.layout.inputs, self.layout.dtype))

    def read(
        self, X: Any, y: Any, sample_weight: Any = None, *, prefix: str = "", part: bool = False
    ) -> Dataset:
        """Returns the data checked, but still in the user's units."""
        name, layout = f"{prefix}X", self.layout
        X = in_order(name, X, self.scaler.columns)
        inputs = as_inputs(X, layout.inputs, layout.dtype, name, may_be_empty=part)
        y = heads_in_order(f"{prefix}y", y, layout, lambda head: self.scaler.of_head(head).columns)
        return as_dataset(inputs, layout.output, y, sample_weight, prefix, part)

    def dataset(self, X: Any, y: Any, sample_weight: Any = None) -> Dataset:
        """Returns the data checked and scaled."""
        return self.conversion.dataset(self.read(X, y, sample_weight))

    def outputs(self, X: Any, finish: Callable[[Array], Array] | None = None) -> Array:
        """Returns the linear outputs, or finish() of them, which is applied block by block.

        A plain array of a few rows goes straight to the engine, with none of Python's checks.
        """
        if (found := self._try_outputs(X, self._quick_rows)) is not None:
            if self.conversion.has_soft_outputs:
                self.conversion.soft_outputs(found)
            return finish(found) if finish else found
        inputs = self.matrix(X)
        if finish is None:
            return self.all_outputs(inputs)
        result = np.empty(0)
        for place, _, outputs in self.output_blocks(inputs):
            block = finish(outputs)
            if place.start == 0:
                result = np.empty((inputs.rows, *block.shape[1:]), block.dtype)
            result[place] = block
        return result

    def probabilities(self, X: Any) -> Array:
        if (found := self._try_probabilities(X, self._quick_rows)) is not None:
            return found
        evaluator = self._evaluator(Quantity.PROBABILITIES)
        return self._collect(evaluator, [self.layout.width], self.matrix(X))[0]

    def all_outputs(self, inputs: Matrix, subset: Array | None = None) -> Array:
        evaluator = self._evaluator(Quantity.NODES)
        return self.conversion.outputs(
            self._collect(evaluator, [self.layout.width], inputs, subset)[0]
        )

    def output_blocks(
        self, inputs: Matrix, subset: Array | None = None
    ) -> Iterator[tuple[slice, Rows, Array]]:
        """Yields each block's place in the result, its rows of the input, and their outputs."""
        for place, rows in self._blocks(inputs, self.layout.width, subset):
            outputs = np.empty((place.stop - place.start, self.layout.width), self.layout.dtype)
            self._fill(self._evaluator(Quantity.NODES), inputs, rows, None, [outputs])
            yield place, rows, self.conversion.outputs(outputs)

    def nodes(self, inputs: Matrix, nodes: Sequence[int]) -> list[Array]:
        """Returns the values after each of these numbers of stages, in one pass."""
        if not nodes:
            inputs.check_finite()
            return []
        evaluator = self._native.Evaluator(
            self.native_model, Cost.external(0), Quantity.NODES, nodes
        )
        return self._collect(evaluator, [self.layout.stages[x - 1].width for x in nodes], inputs)

    def custom_cost(self, data: Dataset) -> tuple[Array, Array]:
        """Calls the user's cost on all rows, for each row's cost and its gradient."""
        outputs = self.all_outputs(data.inputs, data.subset)
        return self.layout.output.evaluate_cost(outputs, data.used(data.targets.array))

    def total_cost(self, data: Dataset) -> float:
        """Returns the sum of each row's cost times its weight, in the engine's units."""
        if data.cost.is_external:
            costs = self.custom_cost(data)[0] if data.rows else np.empty((0, 1))
            return weighted_sum(costs, None if data.weights is None else data.used(data.weights))
        evaluator, total = self._evaluator(Quantity.COSTS, data.cost), 0.0
        for place, rows in self._blocks(data.inputs, data.cost.target_width, data.subset):
            costs = np.empty((place.stop - place.start, 1), self.layout.dtype)
            self._fill(evaluator, data.inputs, rows, data.targets.take(rows), [costs])
            total += weighted_sum(costs, None if data.weights is None else data.weights[rows])
        return total

    def head_totals(self, data: Dataset, head: HeadSlice) -> tuple[float, float]:
        """Returns the sum of one head's costs in the user's units, and the weight of its rows."""
        cost = self.conversion.cost_of_head(data.cost, head)
        total = self.total_cost(dataclasses.replace(data, cost=cost))
        weight = data.of_head(head.number).total_weight()
        return total * cost.factor + weight * cost.offset, weight

    def row_costs(self, data: Dataset) -> Array:
        """Returns each row's unweighted cost, which must be one of the engine's own."""
        evaluator = self._evaluator(Quantity.COSTS, data.cost)
        return self._collect(evaluator, [1], data.inputs, data.subset, data.targets)[0][:, 0]

    def input_gradients(self, data: Dataset) -> Array:
        """Returns the gradient of each row's cost by that row."""
        if data.cost.is_external:
            return self.backpropagate(
                data.inputs, cast(self.custom_cost(data)[1], self.layout.dtype)
            )
        evaluator = self._evaluator(Quantity.INPUT_GRADIENTS, data.cost.as_reported())
        found = self._collect(evaluator, [self.layout.inputs], data.inputs, None, data.targets)[0]
        return self.conversion.input_gradient(found, data.cost.factor)

    def jacobian_blocks(self, inputs: Matrix) -> Iterator[tuple[slice, Array, Array]]:
        """Yields each block's place, its linear outputs and their derivatives, all unconverted.

        The derivatives have the shape (rows, inputs, outputs), and last only until the next block.
        """
        ends = self.layout.inputs, self.layout.width
        by_inputs = ends[0] <= ends[1]
        evaluator = self._evaluator(
            Quantity.JACOBIAN_BY_INPUTS if by_inputs else Quantity.JACOBIAN_BY_OUTPUTS
        )
        size = min(self.call_rows // (min(ends) + 1), rows_per_block(math.prod(ends)))
        size = min(max(size, 1), inputs.block_rows, inputs.rows)
        z, found = (np.empty((size, x), self.layout.dtype) for x in (ends[1], math.prod(ends)))
        for place in row_blocks(inputs.rows, size):
            count = place.stop - place.start
            self._fill(evaluator, inputs, place, None, [z, found])
            slopes = found[:count].reshape(count, *sorted(ends))
            yield place, z[:count], slopes if by_inputs else slopes.swapaxes(1, 2)

    def backpropagate(self, inputs: Matrix, output_gradient: Array) -> Array:
        """Turns a gradient by the linear outputs into one by the inputs."""
        evaluator = self._evaluator(Quantity.INPUT_GRADIENTS, Cost.external(self.layout.width))
        if self.conversion.scales_targets:
            output_gradient = self.conversion.output_gradient(
                self.all_outputs(inputs), output_gradient
            )
        given = DenseMatrix("The gradient", output_gradient, self.layout.dtype)
        found = self._collect(evaluator, [self.layout.inputs], inputs, None, given)[0]
        return self.conversion.input_gradient(found)


def weighted_sum(costs: Array, weights: Array | None) -> float:
    """Sums a column of costs. A row of weight zero counts for nothing, even if its cost is NaN."""
    if weights is None:
        return float(costs[:, 0].sum(dtype=np.float64))
    return float((np.where(weights > 0, costs[:, 0], 0) * weights.astype(np.float64)).sum())
