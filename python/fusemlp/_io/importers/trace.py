"""What another library's model does to a batch, as steps that can be run again."""

from __future__ import annotations

import dataclasses
import itertools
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
    "input",
    "matrix",
    "dropout",
    "batch_norm",
    "sum",
    "prelu",
    "plain",
    "argmax",
    "threshold",
    "unsupported",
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
    is_learned_scale: bool = False  # it multiplies by a parameter that the source trains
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

    @property
    def is_linear(self) -> bool:
        """Whether it is linear, and is no layer of its own."""
        return self.kind in ("plain", "sum") and self.bounds == "none"

    def mark_batch_norm(self, rows: int, arrays: Sequence[Array | None], *settings: float) -> None:
        """Makes it a "batch_norm", unless several columns share their statistics.

        Its `arrays` are then the gain, the shift, the mean and the variance, of which the first two
        may be given as None. Its `numbers` are the `settings`: the momentum and epsilon.
        """
        shape, self.bounds = self.shape[1:2], "none"
        if self.shape[0] == rows and self.size == rows * math.prod(shape):
            filled = (float(not i) if x is None else x for i, x in enumerate(arrays))
            self.arrays = [np.resize(x, shape or 1) for x in filled]
            self.kind, self.numbers = "batch_norm", settings

    def has_rows(self, rows: int) -> bool:
        """Whether its value has the same positive number of items for each of that many rows."""
        return self.size > 0 and self.size % rows == 0


def _side_by_side(steps: Sequence[Step], rows: int) -> Step:
    """Makes a step whose rows hold those of all the given steps."""

    def run(*values: Array) -> Array:
        return np.hstack([x.reshape(rows, -1) for x in values])

    shape = rows, sum(x.size for x in steps) // rows
    return Step(steps[-1].name, "plain", shape, steps, run, bounds="none")


def column_ranges(whole: Step, parts: Sequence[tuple[str, tuple[int, ...]]]) -> list[Step]:
    """Makes steps of those names and shapes, which take the columns of `whole` in turn."""
    ends = [0, *itertools.accumulate(math.prod(shape) // whole.shape[0] for _, shape in parts)]
    steps = [Step(name, "plain", shape, [whole], bounds="none") for name, shape in parts]
    for step, (first, end) in zip(steps, itertools.pairwise(ends), strict=True):
        step.run = lambda X, part=slice(first, end), shape=step.shape: X[:, part].reshape(shape)
    return steps


def refuse(what: str, why: str = "") -> NoReturn:
    why = why or "fusemlp has no layer or activation that does the same"
    raise ValueError(f"Cannot convert {what}: {why}.")


def refuse_unsupported(steps: Sequence[Step]) -> None:
    for step in steps:
        if step.kind == "unsupported":
            refuse(step.name, step.reason)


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

    @property
    def outputs(self) -> int:
        return self.last.size // self.rows

    def after_matrices(self) -> Sequence[Step]:
        """The steps after the last matrix, or all of them if there is none."""
        last = max((i for i, x in enumerate(self.steps) if x.kind == "matrix"), default=-1)
        return self.steps[last + 1 :]

    def up_to(self, *lasts: Step) -> StepSpan:
        """Returns the span of the steps on which `lasts` depend."""
        steps = pruned(self.steps, lasts, writes=lambda x: [x], reads=lambda x: x.sources)
        return StepSpan(self.entry, steps, self.rows)

    def after(self, entry: Step) -> StepSpan:
        first = 0 if entry is self.entry else self.steps.index(entry) + 1
        return StepSpan(entry, self.steps[first:], self.rows)

    def cut_at(self, values: Sequence[Step]) -> tuple[StepSpan, StepSpan] | None:
        """Returns the spans to the values side by side, and from there to the last step.

        It returns None if the later steps also need the entry, and that is not among the values.
        """
        whole = _side_by_side(values, self.rows)
        entry = Step(whole.name, "input", whole.shape)
        ranges = column_ranges(entry, [(self.last.name, x.shape) for x in values])
        copies = dict(zip(values, ranges, strict=True))
        for step in self.steps:
            if step not in copies and all(x in copies for x in step.sources):
                copies[step] = dataclasses.replace(step, sources=[copies[x] for x in step.sources])
        if self.last not in copies:
            return None
        before = StepSpan(self.entry, [*self.steps, whole], self.rows).up_to(whole)
        return before, StepSpan(entry, [*copies.values()], self.rows).up_to(copies[self.last])

    def entry_maps(self) -> set[Step]:
        """The entry, and the steps that follow from it by linear steps alone."""
        found = {self.entry}
        for step in self.steps:
            if step.is_linear and found.issuperset(step.sources):
                found.add(step)
        return found

    def readers(self) -> dict[Step, set[Step]]:
        """The steps that read each value."""
        found: dict[Step, set[Step]] = {x: set() for x in (self.entry, *self.steps)}
        for step in self.steps:
            for source in step.sources:
                found[source].add(step)
        return found

    def first_branch_end(self) -> Step | None:
        """The last value of the first branch, whose other values no step outside it reads.

        Branches may share the `entry_maps`. The span's own last step ends no branch.
        """
        shared, readers, end = self.entry_maps(), self.readers(), None
        steps = [x for x in self.steps if x not in shared]
        # These sets of steps have a bit for each: those that lead to a step, and their readers.
        bits = {x: 1 << place for place, x in enumerate(steps)}
        inside, reading = dict(bits), dict.fromkeys(steps, 0)
        for step in steps[:-1]:
            for source in set(step.sources) - shared:
                inside[step] |= inside[source]
                reading[step] |= reading[source] | sum(bits[x] for x in readers[source])
            is_closed = inside[step] & 1 and not reading[step] & ~inside[step]
            if is_closed and step.is_real and step.has_rows(self.rows):
                end = step
        return end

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


def joined(spans: Sequence[StepSpan]) -> StepSpan:
    """Returns the span to the results of spans with the same entry, side by side."""
    steps, rows = dict.fromkeys(x for span in spans for x in span.steps), spans[0].rows
    return StepSpan(spans[0].entry, [*steps, _side_by_side([x.last for x in spans], rows)], rows)
