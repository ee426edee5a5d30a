"""Inputs, targets and weights that belong together."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from .matrix import (
    Array,
    DenseMatrix,
    Matrix,
    cast,
    index_of,
    real_array,
    refuse_lazy,
    refuse_value,
)
from .targets import Cost, EncodedTargets, TargetTable, squeeze

_GOLDEN = (5**0.5 - 1) / 2
# Calls a function in each of the processes that share a data set, and returns all the results.
Gather = Callable[[Callable[[], Any]], list[Any]]


class TargetReader(Protocol):
    """What checks and encodes targets. `Output` implements and documents it."""

    def target_table(self, prefix: str, y: Any, rows: int, dtype: np.dtype[Any]) -> TargetTable: ...


@dataclass
class Dataset:
    """Checked inputs, targets and weights, of which `subset` may pick some rows."""

    inputs: Matrix
    given: Array  # the targets as metrics see them, with NaN where a head has none
    targets: DenseMatrix
    cost: Cost
    sample_weight: Array | None  # the user's, scaled to at most 1, for metrics
    weights: Array | None  # times the class weights, for the cost
    subset: Array | None = None  # the rows in use, in order; None is all
    with_derivatives: EncodedTargets | None = None  # the targets, joined with known derivatives

    @property
    def rows(self) -> int:
        return self.inputs.rows if self.subset is None else len(self.subset)

    def as_fitted(self) -> Dataset:
        """Returns the data that steps are taken on, whose targets include any known derivatives."""
        if (joined := self.with_derivatives) is None:
            return self
        return replace(self, targets=joined.targets, cost=joined.cost, with_derivatives=None)

    def used(self, values: Array) -> Array:
        """Picks the entries of the rows in use from an array that has one for every row."""
        return values if self.subset is None else values[self.subset]

    def row_numbers(self, places: Array) -> Array:
        """Converts places among the rows in use to numbers among all the rows."""
        return places if self.subset is None else self.subset[places]

    def total_weight(self) -> float:
        if self.weights is None:
            return self.rows
        return float(self.used(self.weights).sum(dtype=np.float64))

    def of_head(self, head: int | None) -> Dataset:
        """Returns one head's targets, with only the rows that have them in use. None is all."""
        if head is None:
            return self
        cost, (columns, column) = self.cost.heads[head], self.cost.columns_of(head)
        given, subset, weights = self.given[:, columns], self.subset, self.weights
        if (is_missing := np.isnan(given[:, 0])).any():
            subset = self.row_numbers(np.flatnonzero(~self.used(is_missing)))
        if cost.name == "categorical":
            given = np.nan_to_num(given).astype(np.int64)
        if cost.has_class_weight:
            weights = self.targets.array[:, column] * (1 if weights is None else weights)
        targets = DenseMatrix(self.targets.name, self.targets.array[:, columns], self.targets.dtype)
        return Dataset(
            self.inputs, squeeze(given), targets, cost, self.sample_weight, weights, subset
        )

    def _with_normalized_class_weights(self, gather: Gather) -> Dataset:
        """Scales each head's class weights to a mean of 1 over the rows that have its target."""
        if not (heads := [i for i, x in enumerate(self.cost.heads) if x.has_class_weight]):
            return self
        table, places = self.targets.array.copy(), [self.cost.columns_of(x) for x in heads]
        weights = self.used(np.ones(len(table)) if self.weights is None else self.weights)
        for columns, column in places:
            shares = self.used(~np.isnan(self.given[:, columns.start])), self.used(table[:, column])
            own = [(weights * x).sum(dtype=np.float64) for x in shares]
            present, total = np.sum(gather(own.copy), axis=0)
            table[:, column] *= present / total if total else 1
        return replace(self, targets=DenseMatrix(self.targets.name, table, self.targets.dtype))

    def with_normalized_weights(self, prefix: str, gather: Gather) -> Dataset:
        """Scales the weights of the rows in use to a mean of 1, since only their ratios matter.

        The rows may be one shard of several, in which a shard without weights counts as ones.
        """
        own = [None if x is None else x.max(initial=0) for x in (self.sample_weight, self.weights)]
        tops = list(zip(*gather(lambda: own), strict=True))
        if all(x is None for x in tops[1]):
            return self._with_normalized_class_weights(gather)
        given, largest = (max(1.0 if x is None else x for x in kind) for kind in tops)
        if np.isinf(largest):
            raise ValueError(
                f"{prefix}sample_weight times class_weight is too large. Rescale them."
            )
        ones = np.ones(self.inputs.rows)
        weights = (ones if self.weights is None else self.weights) / (largest or 1)
        total, rows = np.sum(gather(lambda: (self.used(weights).sum(), self.rows)), axis=0)
        if not total:
            raise ValueError(f"{prefix}sample_weight or class_weight is zero for every row.")
        sample_weight = None
        if any(x is not None for x in tops[0]):
            sample_weight = relative(
                ones if self.sample_weight is None else self.sample_weight, given
            )
        weights = cast(weights / weights.dtype.type(total / rows), self.targets.dtype)
        data = replace(self, sample_weight=sample_weight, weights=weights)
        return data._with_normalized_class_weights(gather)

    def without(self, rows: Array) -> Dataset:
        """Returns the data with those row numbers no longer in use."""
        if not len(rows):
            return self
        used = self.row_numbers(np.arange(self.rows))
        return replace(self, subset=used[np.isin(used, rows, invert=True)])

    def split(self, is_held: Array) -> tuple[Dataset, Dataset]:
        """Divides the rows in use into training rows and validation rows."""
        is_held = self.used(is_held)
        training, held = (self.row_numbers(np.flatnonzero(x)) for x in (~is_held, is_held))
        return replace(self, subset=training), replace(self, subset=held)

    def sample(self, count: int) -> Dataset:
        """Returns the data with only the rows of `sample_rows` in use."""
        return replace(self, subset=self.sample_rows(count))

    def sample_rows(self, count: int) -> Array:
        """Picks at most that many of the rows that have weight, evenly but with no period."""
        rows = self.subset
        if self.weights is not None:
            rows = self.row_numbers(np.flatnonzero(self.used(self.weights) > 0))
        total = self.rows if rows is None else len(rows)
        places = np.arange(min(count, total))
        if count < total:
            places = ((places + places * _GOLDEN % 1) * (total / count)).astype(np.int64)
        return places if rows is None else rows[places]

    def compact(self) -> Dataset:
        """Copies the rows in use, so that no change of the user's arrays can reach them."""
        rows = self.row_numbers(np.arange(self.rows))
        weights = (None if x is None else x[rows] for x in (self.sample_weight, self.weights))
        inputs, targets = self.inputs.copy_of(rows), self.targets.copy_of(rows)
        return Dataset(inputs, self.given[rows], targets, self.cost, next(weights), next(weights))

    def fingerprint(self) -> int:
        """Tells data sets apart by a sample of their rows, in whatever form they were given."""
        places = np.linspace(0, self.rows - 1, min(self.rows, 64), dtype=np.int64)
        code = self.rows % 2**32
        for row in self.row_numbers(places).tolist():
            code = zlib.crc32(self.inputs.nonzeros(row), code)
            code = zlib.crc32(self.targets.nonzeros(row), code)
        return code


def relative(weights: Array, largest: float | None = None) -> Array:
    """Scales weights to at most 1 by a power of two, so that their sums cannot overflow."""
    return np.ldexp(weights, -math.frexp(weights.max(initial=0) if largest is None else largest)[1])


def as_sample_weight(given: Any, rows: int, name: str = "sample_weight") -> Array:
    weights = real_array(name, given).astype(np.float64, copy=False)
    if weights.shape != (rows,):
        raise ValueError(f"{name} must have shape ({rows},), one a row, not {weights.shape}.")
    if not (finite := np.isfinite(weights)).all():
        row = int(np.argmin(finite))
        refuse_value(name, weights[row], f"row {row}", weights.dtype)
    if rows and weights.min() < 0:
        row = int(np.argmin(weights))
        raise ValueError(f"{name} has a negative weight, {weights[row]:g}, at row {row}.")
    return weights


def check_row_order(prefix: str, inputs: Matrix, parts: Mapping[str, Any]) -> None:
    """Refuses pandas indexes of X and of the named parts that differ only in their order."""
    found = {"X": getattr(inputs, "index", None)} | {key: index_of(x) for key, x in parts.items()}
    indexes = [(name, x) for name, x in found.items() if x is not None]
    for (name, index), (other_name, other) in itertools.combinations(indexes, 2):
        if not index.equals(other) and index.isin(other).all() and other.isin(index).all():
            raise ValueError(
                f"{prefix}{other_name} has the index of {name} in another order. Reindex it to "
                "pair the rows by label, or pass its to_numpy() to pair them by position."
            )


def as_dataset(
    inputs: Matrix, reader: TargetReader, y: Any, sample_weight: Any, prefix: str, part: bool
) -> Dataset:
    """Checks the targets and the weights, and joins them with the inputs.

    Only the ratios of the weights matter, so they are scaled to a mean of 1. A `part` of a larger
    whole may be empty, and keeps its weights as they are, in float64, for the caller to scale.
    """
    if y is None:
        raise ValueError(f"{prefix}y is missing.")
    refuse_lazy(f"{prefix}y", y)
    given, (targets, cost, weights) = reader.target_table(prefix, y, inputs.rows, inputs.dtype)
    if cost.heads:
        parts = {f"y[{key!r}]": x for key, x in y.items()} if isinstance(y, Mapping) else {"y": y}
        check_row_order(prefix, inputs, parts)
    if sample_weight is not None:
        sample_weight = as_sample_weight(sample_weight, inputs.rows, f"{prefix}sample_weight")
        sample_weight = sample_weight if part else relative(sample_weight)
        with np.errstate(over="ignore"):
            weights = sample_weight if weights is None else weights * sample_weight
    data = Dataset(inputs, given, targets, cost, sample_weight, weights)
    if part or (weights is None and not any(x.has_class_weight for x in cost.heads)):
        return data
    return data.with_normalized_weights(prefix, lambda work: [work()])
