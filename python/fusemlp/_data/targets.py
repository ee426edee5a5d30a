"""Checks of targets, and the weights of classes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _checks
from .matrix import Array, DenseMatrix, refuse_value, row_blocks, rows_per_block


class Support(NamedTuple):
    """The targets that a distribution can produce, and the rule in words."""

    least: Any = -math.inf  # a number, or an array with one for each column
    most: Any = math.inf
    is_whole: bool = False
    rule: str = ""


PROBABILITIES = Support(0, 1, rule="Bernoulli targets lie in [0, 1]")
COUNTS = Support(0, rule="Poisson targets cannot be negative")


class Link(NamedTuple):
    """A function of some linear outputs: "softmax", "exp" or an activation."""

    name: str
    begin: int
    end: int


class DerivativeSpec(NamedTuple):
    """Derivatives that take the place of the linear outputs: of columns[i], by inputs[i].

    The results of the links count as columns after the linear outputs.
    """

    links: tuple[Link, ...]
    inputs: tuple[tuple[int, ...], ...]
    columns: tuple[int, ...]

    @classmethod
    def of_outputs(cls, width: int) -> DerivativeSpec:
        """Returns the spec of that many linear outputs themselves."""
        return cls((), ((),) * width, tuple(range(width)))

    def part(self, own: slice) -> DerivativeSpec:
        return DerivativeSpec(self.links, self.inputs[own], self.columns[own])


class Cost(NamedTuple):
    """One of the engine's costs. Without a name, the engine is given the cost's gradient."""

    name: str
    target_width: int
    settings: tuple[float, ...] = ()
    support: Support = Support()
    # With scaled targets: the engine's table of them, and the way back to the user's units.
    by_target: tuple[float, ...] = ()
    factor: float = 1.0
    offset: float = 0.0
    # The cost of several heads is the sum of theirs. Their targets lie side by side, and then each
    # has a column of factors on the rows' weights, which is 0 where it has no target.
    heads: tuple[Cost, ...] = ()
    # A head has this many linear outputs, this factor on its cost, and one on only its gradient.
    outputs: int = 0
    weight: float = 1.0
    emphasis: float = 1.0
    has_class_weight: bool = False
    derivatives: DerivativeSpec | None = None  # which it takes in place of the linear outputs

    @classmethod
    def sum_of(cls, heads: Sequence[Cost]) -> Cost:
        return cls("heads", sum(x.target_width + 1 for x in heads), heads=tuple(heads))

    def emphasized(self, factors: Sequence[float]) -> Cost:
        """Returns the cost with those factors on its heads' gradients, if there are any."""
        if not factors:
            return self
        pairs = zip(self.heads, [*factors, 1.0], strict=False)  # known derivatives come last
        return self._replace(heads=tuple(head._replace(emphasis=x) for head, x in pairs))

    def only_head(self, head: int) -> Cost:
        """Returns the cost in which that head has weight 1, and the others 0."""
        heads = enumerate(self.heads)
        return Cost.sum_of([x._replace(weight=float(number == head)) for number, x in heads])

    @property
    def parts(self) -> tuple[Cost, ...]:
        """Each head's cost. A network's only output is its only head."""
        return self.heads or (self,)

    def columns_of(self, head: int) -> tuple[slice, int]:
        """Returns the columns of a head's targets, and the column of its factors."""
        first = sum(x.target_width for x in self.heads[:head])
        factors = self.target_width - len(self.heads) + head
        return slice(first, first + self.heads[head].target_width), factors

    @classmethod
    def external(cls, width: int) -> Cost:
        """Returns the cost whose targets are its gradient by that many linear outputs."""
        return cls("", width)

    @property
    def is_external(self) -> bool:
        return not self.name

    def reported(self, cost: float) -> float:
        """Converts a mean of the engine's costs to the user's units."""
        return cost * self.factor + self.offset

    def as_reported(self) -> Cost:
        """Returns the cost in which scaled targets count as they do in the user's units."""
        lengths, factors = self._rows()
        return self._replace(by_target=lengths + factors + factors)

    def as_trained(self) -> Cost:
        """Returns the cost that training lowers, in which scaled targets count equally."""
        lengths, factors = self._rows()
        slopes = self.by_target[len(lengths + factors) :]
        heads = tuple(x.as_trained() for x in self.heads)
        return self._replace(by_target=lengths + slopes + slopes, heads=heads)

    def _rows(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        width = self.target_width
        return self.by_target[:width], self.by_target[width : 2 * width]


class EncodedTargets(NamedTuple):
    """Targets as the engine takes them, their cost, and each row's class weight."""

    targets: DenseMatrix
    cost: Cost
    weights: Array | None = None


class TargetTable(NamedTuple):
    """All of y: as metrics see it, and as the engine takes it."""

    given: Array
    encoded: EncodedTargets


def check_rows(prefix: str, rows: int, name: str, y: Array) -> None:
    if y.ndim == 0 or len(y) != rows:
        raise ValueError(f"{prefix}X has {rows} rows, but {name} has shape {y.shape}.")


def squeeze(values: Array) -> Array:
    """Leaves out the last axis, that of the outputs, if there is only one."""
    return values[..., 0] if values.shape[-1] == 1 else values


def as_table(name: str, y: Array, columns: int, dtype: np.dtype[Any]) -> DenseMatrix:
    if y.shape[1:] != (columns,) and (y.ndim != 1 or columns != 1):
        wanted = "(rows,) or (rows, 1)" if columns == 1 else f"(rows, {columns})"
        raise ValueError(f"{name} must have shape {wanted} for this output, not {y.shape}.")
    table = DenseMatrix(name, y[:, None] if y.ndim == 1 else y, dtype)
    table.check_finite()
    return table


def check_support(name: str, y: Array, support: Support) -> None:
    if not support.rule:
        return
    for rows in row_blocks(len(y), rows_per_block(y.shape[1])):
        block = y[rows]
        inside = (block >= support.least) & (block <= support.most)
        if not inside.all():
            row, column = np.argwhere(~inside)[0] + (rows.start, 0)
            place = f"row {row}" + (f", column {column}" if y.shape[1] > 1 else "")
            raise ValueError(f"{name} is {y[row, column]:g} at {place}, but {support.rule}.")


def as_labels(name: str, y: Array, classes: int) -> Array:
    """Returns checked class numbers of shape (rows,)."""
    if y.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must hold one label a row, not have shape {y.shape}.")
    y = y.reshape(len(y))
    is_integer = y.dtype.kind in "iu"
    if not is_integer or (len(y) and not 0 <= y.min() <= y.max() < classes):
        with np.errstate(invalid="ignore"):
            real = y.astype(np.float64)
        valid = (real >= 0) & (real < classes) & (real == np.floor(real))
        if not valid.all():
            row = int(np.argmin(valid))
            if not np.isfinite(real[row]):
                refuse_value(name, real[row], f"row {row}", real.dtype)
            raise ValueError(
                f"{name} has the label {real[row]:g} at row {row}, but the labels of {classes} "
                f"classes are the whole numbers from 0 to {classes - 1}."
            )
    return y if is_integer else y.astype(np.int64)


def weights_by_class(given: Any, labels: Sequence[Any], totals: Array | None = None) -> Array:
    """Returns each class's weight, from a list, a mapping or "balanced".

    A class that a mapping leaves out has weight 1. "balanced" needs each class's total weight in
    `totals`, and gives 0 to a class that has none.
    """
    if isinstance(given, str) and given == "balanced" and totals is not None:
        return (
            totals.sum() / max(np.count_nonzero(totals), 1) / np.where(totals > 0, totals, np.inf)
        )
    if isinstance(given, Mapping):
        # A fold of cross-validation may lack a class, so a spare key alone is no mistake.
        strangers = given.keys() - labels
        if strangers and labels - given.keys():
            raise ValueError(
                f"class_weight names {sorted(strangers, key=str)}, but the classes are {labels}."
            )
        given = [given.get(label, 1.0) for label in labels]
    if np.shape(given) != (len(labels),):
        raise ValueError(f"class_weight must have a number for each of {len(labels)} classes.")
    return np.array([_checks.number("class_weight", weight, least=0) for weight in given])
