"""What a foreign model does to a batch, as steps that can be run again."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NoReturn

import numpy as np

from ..._data import Array
from ..pruning import pruned

# The rows of a batch, unless the model fixes them. It is seldom also a width.
ROWS = 13
MAX_STEPS = 20_000

# A "plain" step is whatever running it shows. A "foreign" one could pass for what it is not.
Kind = Literal["input", "matrix", "dropout", "sum", "prelu", "plain", "foreign"]


@dataclass(eq=False)
class Step:
    name: str  # as the user knows it
    kind: Kind
    shape: tuple[int, ...]  # of its value
    sources: Sequence[Step] = field(default=(), repr=False)
    run: Callable[..., Array] = np.asarray  # on the values of the sources, with reals in float64
    numbers: Sequence[float] = ()  # its single-number settings; a dropout's first is its rate
    weight: Array | None = None  # of a matrix, as (inputs, units)
    has_bias: bool = False


def refuse(what: str, why: str = "") -> NoReturn:
    why = why or "fusemlp has no layer or activation that does the same"
    raise ValueError(f"Cannot convert {what}: {why}.")


@dataclass(frozen=True)
class Span:
    """The steps that lead from the value of `entry` to that of the last, in order."""

    entry: Step
    steps: Sequence[Step]
    rows: int

    @property
    def last(self) -> Step:
        return self.steps[-1] if self.steps else self.entry

    @property
    def inputs(self) -> int:
        return math.prod(self.entry.shape) // self.rows

    def up_to(self, last: Step) -> Span:
        """Those that `last` needs."""
        steps = pruned(self.steps, [last], writes=lambda x: [x], reads=lambda x: x.sources)
        return Span(self.entry, steps, self.rows)

    def after(self, entry: Step) -> Span:
        return Span(entry, self.steps[self.steps.index(entry) + 1 :], self.rows)

    def _last_uses(self) -> dict[Step, int]:
        """The place of the last step that reads each value."""
        return {source: place for place, step in enumerate(self.steps) for source in step.sources}

    def blocks(self) -> list[Span]:
        """It is cut after each step whose value is all that the later ones need."""
        ends = self._last_uses()
        blocks, entry, first, reach = [], self.entry, 0, ends.get(self.entry, 0)
        for place, step in enumerate(self.steps):
            if reach <= place:
                blocks.append(Span(entry, self.steps[first : place + 1], self.rows))
                entry, first = step, place + 1
            reach = max(reach, ends.get(step, 0))
        return blocks

    @classmethod
    def of(cls, blocks: Sequence[Span]) -> Span:
        return cls(blocks[0].entry, [x for block in blocks for x in block.steps], blocks[0].rows)

    @np.errstate(all="ignore")
    def __call__(self, X: Array) -> Array:
        """From (count, inputs) to (count, outputs), a batch at a time."""
        count = math.ceil(len(X) / self.rows) * self.rows
        padded = np.resize(X.astype(np.float64), (count, self.inputs))
        ends, results = self._last_uses(), []
        for first in range(0, len(X), self.rows):
            values = {self.entry: padded[first : first + self.rows].reshape(self.entry.shape)}
            for place, step in enumerate(self.steps):
                values[step] = step.run(*(values[x] for x in step.sources))
                for source in {x for x in step.sources if ends[x] == place}:
                    del values[source]
            results.append(values[self.last].reshape(self.rows, -1))
        return np.concatenate(results)[: len(X)]
