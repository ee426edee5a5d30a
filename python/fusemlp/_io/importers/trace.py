"""What another library's model does to a batch, as steps that can be run again."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NoReturn

import numpy as np

from ..._data import Array
from ..pruning import pruned

# The rows of a batch, unless the model fixes them. It is seldom also a width.
ROWS = 13
OTHER_ROWS = 11  # for a second trace, which shows whether results depend on the size of the batch
MAX_STEPS = 20_000

# A "plain" step is identified by running it. An "unsupported" one is always refused, since test
# rows would not show what it does. "argmax" and "threshold" turn scores into labels.
Kind = Literal[
    "input", "matrix", "dropout", "sum", "prelu", "plain", "argmax", "threshold", "unsupported"
]


@dataclass(eq=False)
class Step:
    name: str  # as the user knows it
    kind: Kind
    shape: tuple[int, ...]  # of the value that it computes
    sources: Sequence[Step] = field(default=(), repr=False)
    run: Callable[..., Array] = np.asarray  # takes the sources' values, with reals in float64
    numbers: Sequence[float] = ()  # its single-number settings; a dropout's first is its rate
    arrays: Sequence[Array] = field(default=(), repr=False)  # its larger constants of real numbers
    weight: Array | None = None  # a matrix step's, as (inputs, units)
    has_bias: bool = False
    # Where its behaviour may change: nowhere if it is linear, and at zero if it is a product.
    bounds: Literal["none", "zero", "any"] = "any"
    value_kind: str = "f"  # NumPy's letter for the kind of its value's dtype
    reason: str = ""  # why an unsupported step is refused, if there is a special reason

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_real(self) -> bool:
        return self.value_kind == "f"

    @property
    def is_condition(self) -> bool:
        return self.value_kind == "b"

    def has_rows(self, rows: int) -> bool:
        """Whether its value has the same positive number of items for each of that many rows."""
        return self.size > 0 and self.size % rows == 0


def refuse(what: str, why: str = "") -> NoReturn:
    why = why or "fusemlp has no layer or activation that does the same"
    raise ValueError(f"Cannot convert {what}: {why}.")


@dataclass(frozen=True)
class StepSpan:
    """The steps that lead from the value of `entry` to that of the last, in order."""

    entry: Step
    steps: Sequence[Step]
    rows: int

    @property
    def last(self) -> Step:
        return self.steps[-1] if self.steps else self.entry

    @property
    def inputs(self) -> int:
        return self.entry.size // self.rows

    def up_to(self, *lasts: Step) -> StepSpan:
        """Returns the span of the steps on which `lasts` depend."""
        steps = pruned(self.steps, lasts, writes=lambda x: [x], reads=lambda x: x.sources)
        return StepSpan(self.entry, steps, self.rows)

    def after(self, entry: Step) -> StepSpan:
        first = 0 if entry is self.entry else self.steps.index(entry) + 1
        return StepSpan(entry, self.steps[first:], self.rows)

    def _last_uses(self) -> dict[Step, int]:
        """The place of the last step that reads each value."""
        return {source: place for place, step in enumerate(self.steps) for source in step.sources}

    def blocks(self) -> list[StepSpan]:
        """Cuts the span after each step whose value is all that the later steps need."""
        ends = self._last_uses()
        blocks, entry, first, reach = [], self.entry, 0, ends.get(self.entry, 0)
        for place, step in enumerate(self.steps):
            if reach <= place:
                blocks.append(StepSpan(entry, self.steps[first : place + 1], self.rows))
                entry, first = step, place + 1
            reach = max(reach, ends.get(step, 0))
        return blocks

    @classmethod
    def of(cls, blocks: Sequence[StepSpan]) -> StepSpan:
        return cls(blocks[0].entry, [x for block in blocks for x in block.steps], blocks[0].rows)

    def batches(
        self, X: Array, kept: Collection[Step], given: Mapping[Step, Array] = {}
    ) -> Iterator[dict[Step, Array]]:
        """Runs the rows a batch at a time, and yields the values of the `kept` steps for each.

        The last batch is filled up with repeated rows. The `given` steps have those values, unrun.
        """
        ends, X = self._last_uses(), X.astype(np.float64) if X.dtype.kind == "f" else X
        for first in range(0, len(X), self.rows):
            values = {self.entry: np.resize(X[first : first + self.rows], self.entry.shape)}
            for place, step in enumerate(self.steps):
                operands = (values[x] for x in step.sources)
                values[step] = given[step] if step in given else step.run(*operands)
                for source in {x for x in step.sources if ends[x] == place and x not in kept}:
                    del values[source]
            yield values

    @np.errstate(all="ignore")
    def __call__(self, X: Array, given: Mapping[Step, Array] = {}) -> Array:
        """Runs the steps on rows of shape (count, inputs), and returns (count, outputs)."""
        results = [x[self.last].reshape(self.rows, -1) for x in self.batches(X, (), given)]
        return np.concatenate(results)[: len(X)]
