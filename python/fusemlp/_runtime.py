"""The compiled side of one model: runs rows through it, for any answer but an update."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ._core import Answer, Array, Cost, engine_for
from ._dataset import Dataset
from ._layout import Layout
from ._matrix import BLOCK_BYTES, Matrix
from ._threads import thread_code
from .outputs import CustomCost, Output

if TYPE_CHECKING:
    from ._core import engine

# One call does at most about this many multiply-adds, so that Ctrl-C is heard within 0.2 s.
_CALL_WORK = 2**31
# A trainer with more room for activations than this is not kept for the next fit.
_KEPT_TRAINER_BYTES = 2**25


class Runtime:
    def __init__(self, inputs: int, layout: Layout, output: Output, parameters: Array) -> None:
        self.engine = engine_for(layout.dtype)
        self.model = self.engine.Model(inputs, layout.stages, parameters)
        self.layout = layout
        self.output = output
        self.threads = thread_code(None)
        self.last_node = len(layout.stages)
        self.call_rows = max(48, _CALL_WORK // max(layout.size, 2048))
        self._row_bytes = (inputs + sum(x.width for x in layout.stages)) * layout.dtype.itemsize
        self._evaluators: dict[tuple[Answer, int, Cost], engine.float32.Evaluator] = {}
        self._trainer: tuple[tuple[Cost, int, bool], engine.float32.Trainer] | None = None

    def evaluator(
        self, answer: Answer, node: int | None = None, cost: Cost | None = None
    ) -> engine.float32.Evaluator:
        key = (answer, self.last_node if node is None else node, cost or self.output._cost)
        if key not in self._evaluators:
            self._evaluators[key] = self.engine.Evaluator(self.model, key[2], answer, key[1])
        return self._evaluators[key]

    def trainer(self, cost: Cost, rows: int, sparse: bool) -> engine.float32.Trainer:
        """A trainer for the caller alone, until it hands it to `keep`."""
        kept, self._trainer = self._trainer, None
        if kept is not None and kept[0] == (cost, rows, sparse):
            return kept[1]
        return self.engine.Trainer(self.model, cost, rows, sparse)

    def keep(self, cost: Cost, rows: int, sparse: bool, trainer: engine.float32.Trainer) -> None:
        if rows * self._row_bytes <= _KEPT_TRAINER_BYTES:
            self._trainer = (cost, rows, sparse), trainer

    def run(
        self, evaluator: Any, inputs: Matrix, rows: slice | Array, targets: Any = None
    ) -> Array:
        result: Array | None = evaluator.run(inputs.take(rows), targets, self.threads)
        if result is None:
            inputs.check_finite()
            raise ValueError(f"{inputs.name} changed while it was being read.")
        return result

    def blocks(
        self, inputs: Matrix, width: int, subset: Array | None = None
    ) -> Iterator[tuple[slice, slice | Array]]:
        """Each block's place in the result, and its rows of the input."""
        size = min(self.call_rows, max(48, BLOCK_BYTES // 8 // width))
        if inputs.whole is None or subset is not None:
            size = min(size, inputs.block_rows)
        for first in range(0, inputs.rows if subset is None else len(subset), size):
            place = slice(first, first + size)
            yield place, place if subset is None else subset[place]

    def collect(
        self,
        inputs: Matrix,
        width: int,
        answer: Callable[[slice | Array], Array],
        subset: Array | None = None,
    ) -> Array:
        """Joins answer(rows) for every block. `width` is the most columns that it works with."""
        count = inputs.rows if subset is None else len(subset)
        result = np.empty(0)
        for place, rows in self.blocks(inputs, width, subset):
            block = answer(rows)
            if len(block) == count:
                return block
            if place.start == 0:
                result = np.empty((count, *block.shape[1:]), block.dtype)
            result[place] = block
        return result

    def values(
        self,
        inputs: Matrix,
        answer: Answer = Answer.NODE,
        node: int | None = None,
        finish: Callable[[Array], Array] = lambda block: block,
        subset: Array | None = None,
    ) -> Array:
        """The values of a node, the last by default, or the probabilities."""
        evaluator = self.evaluator(answer, node)
        width = self.layout.stages[(node or self.last_node) - 1].width
        return self.collect(
            inputs, width, lambda rows: finish(self.run(evaluator, inputs, rows)), subset
        )

    def total_cost(self, data: Dataset) -> float:
        """The sum of each row's cost times its weight."""
        total = 0.0
        for _, rows in self.blocks(data.inputs, data.cost.target_width, data.subset):
            targets = data.targets.take(rows)
            if isinstance(self.output, CustomCost):
                outputs = self.run(self.evaluator(Answer.NODE), data.inputs, rows)
                costs = self.output._evaluate(outputs, targets)[0][:, 0]
            else:
                evaluator = self.evaluator(Answer.COSTS, cost=data.cost)
                costs = self.run(evaluator, data.inputs, rows, targets)[:, 0]
            if data.weights is not None:
                weights = data.weights[rows].astype(np.float64)
                costs = np.where(weights > 0, costs, 0) * weights
            total += float(costs.sum(dtype=np.float64))
        return total

    def input_gradients(self, inputs: Matrix, columns: int, of: Dataset | int) -> Array:
        """Of each row's cost, or of one linear output."""
        linear = Cost("linear", self.output.width)

        def answer(rows: slice | Array) -> Array:
            if isinstance(of, Dataset) and not isinstance(self.output, CustomCost):
                cost, targets = of.cost, of.targets.take(rows)
            else:
                outputs = self.run(self.evaluator(Answer.NODE), inputs, rows)
                cost, targets = linear, np.zeros_like(outputs)
                if isinstance(of, int):
                    targets[:, of] = 1
                elif isinstance(self.output, CustomCost):
                    targets[:] = self.output._evaluate(outputs, of.targets.take(rows))[1]
            evaluator = self.evaluator(Answer.INPUT_GRADIENTS, cost=cost)
            return self.run(evaluator, inputs, rows, targets)

        return self.collect(inputs, max(columns, self.output.width), answer)
