"""Inputs, targets and weights that belong together."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ._core import Array, Cost, engine
from ._matrix import DenseMatrix, Matrix, as_inputs, cast, real_array, refuse_value

if TYPE_CHECKING:
    from .network import MLP

# Shuffling more rows than this would hold up Ctrl-C for a tenth of a second or longer.
_QUICK_SHUFFLE_ROWS = 2**21


def shuffled(rows: int, seed: int, counter: int) -> Array:
    """A permutation. A long one is drawn on another thread, so that this one hears signals."""
    if rows <= _QUICK_SHUFFLE_ROWS:
        return engine.permutation(rows, seed, counter)
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(engine.permutation, rows, seed, counter).result()
    finally:
        pool.shutdown(wait=False)


@dataclass
class Dataset:
    inputs: Matrix
    given: Array  # the targets as metrics see them
    targets: DenseMatrix
    cost: Cost
    sample_weight: Array | None  # the user's, for metrics
    weights: Array | None  # times the class weights, for the cost
    subset: Array | None = None  # the rows in use, in order; None is all

    @property
    def rows(self) -> int:
        return self.inputs.rows if self.subset is None else len(self.subset)

    def used(self, values: Array) -> Array:
        """The entries of the rows in use, from an array that has one for every row."""
        return values if self.subset is None else values[self.subset]

    def total_weight(self) -> float:
        if self.weights is None:
            return self.rows
        return float(self.used(self.weights).sum(dtype=np.float64))

    def split(self, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
        """Training and validation rows: the same for a given seed, and stratified by label."""
        held = round(fraction * self.rows)
        if not 0 < held < self.rows:
            raise ValueError(
                f"validation={fraction} of {self.rows} rows leaves {held} to validate on and "
                f"{self.rows - held} to train on. Each needs at least one."
            )
        order = shuffled(self.rows, seed, 2**64 - 1)
        if self.cost.name in ("categorical", "bernoulli") and self.cost.target_width == 1:
            order = order[np.argsort(self.targets.array[order, 0], kind="stable")]
        is_held = np.zeros(self.rows, bool)
        is_held[order[(2 * np.arange(held) + 1) * self.rows // (2 * held)]] = True
        return (
            replace(self, subset=np.flatnonzero(~is_held)),
            replace(self, subset=np.flatnonzero(is_held)),
        )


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


def as_dataset(
    net: MLP, X: Any, y: Any, sample_weight: Any = None, *, prefix: str = "", part: bool = False
) -> Dataset:
    """Checks all but the finiteness of dense inputs.

    Only the ratios of the weights matter, so they are scaled to a mean of 1. A `part` of a larger
    whole keeps its weights as they are, and may be empty.
    """
    inputs = as_inputs(X, net.inputs, net.dtype, f"{prefix}X", may_be_empty=part)
    if y is None:
        raise ValueError(f"{prefix}y is missing.")
    given = real_array(f"{prefix}y", y)
    if given.ndim == 0 or len(given) != inputs.rows:
        raise ValueError(
            f"{prefix}X has {inputs.rows} rows, but {prefix}y has shape {given.shape}."
        )
    targets, cost, weights = net.output._encode(f"{prefix}y", given, net.dtype)
    if sample_weight is not None:
        sample_weight = as_sample_weight(sample_weight, inputs.rows, f"{prefix}sample_weight")
        weights = sample_weight if weights is None else weights * sample_weight
    if weights is not None:
        if not part:
            if not weights.any():
                raise ValueError(f"{prefix}sample_weight or class_weight is zero for every row.")
            weights = weights / weights.max()
            weights /= weights.mean()
        elif weights.max(initial=0) > float(np.finfo(net.dtype).max):
            raise ValueError(f"{prefix}sample_weight is too large for {net.dtype}. Rescale it.")
        weights = cast(weights, net.dtype)
    return Dataset(inputs, given, targets, cost, sample_weight, weights)
