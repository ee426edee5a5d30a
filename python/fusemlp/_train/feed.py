"""The training and validation data of one `fit` call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any

import numpy as np

from .. import _checks
from .._data import Array, Dataset, as_dataset, cast, deal, is_sparse
from .._engine import Layout, special

_NO_TARGETS = "y is missing. Pass X and y, or an iterable of (X, y) chunks alone."


def unpack(what: str, given: Any) -> tuple[Any, ...]:
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise TypeError(f"{what} must be (X, y) or (X, y, sample_weight).")
    return tuple(given)


class Chunks:
    """Training data that comes in pieces, anew for each epoch."""

    def __init__(self, layout: Layout, source: Any) -> None:
        is_table = hasattr(source, "shape") or is_sparse(source)
        if is_table or not (callable(source) or isinstance(source, Iterable)):
            raise ValueError(_NO_TARGETS)
        self._layout = layout
        self._source = source
        self.is_one_shot = isinstance(source, Iterator)

    def __iter__(self) -> Iterator[Dataset]:
        rows = 0
        for index, chunk in enumerate(self._source() if callable(self._source) else self._source):
            if isinstance(chunk, list | tuple) and chunk and isinstance(chunk[0], Real):
                raise ValueError(_NO_TARGETS)
            arrays = unpack("With y left out, each chunk", chunk)
            data = as_dataset(self._layout, *arrays, prefix=f"Chunk {index}'s ", part=True)
            if data.weights is not None:
                data.weights = cast(data.weights, self._layout.dtype)
                if not np.isfinite(data.weights).all():
                    raise ValueError(
                        f"Chunk {index}'s sample_weight is too large for {self._layout.dtype}. "
                        "Rescale it."
                    )
            rows += data.rows
            if data.rows:
                yield data
        if rows == 0:
            raise ValueError("The chunks hold no rows.")


def held_out(data: Dataset, validation: Any, seed: int) -> Array | None:
    """Which rows a fraction or a mask holds out, or None if `validation` is neither.

    A fraction holds out the same rows for a given seed, stratified by label.
    """
    if getattr(validation, "ndim", 0) == 1 and (mask := np.asarray(validation)).dtype == bool:
        if len(mask) != data.rows:
            raise ValueError(f"validation marks {len(mask)} rows, but X has {data.rows}.")
        return mask
    if not isinstance(validation, Real):
        return None
    count = round(_checks.number("validation", validation, above=0, below=1) * data.rows)
    hands = np.zeros(data.rows, bool)
    hands[(2 * np.arange(count) + 1) * data.rows // max(2 * count, 1)] = True
    is_label = data.cost.name in ("categorical", "bernoulli") and data.cost.target_width == 1
    order = special.shuffled(data.rows, seed, 2**64 - 1)
    return deal(hands, order, data.targets.array[:, 0] if is_label else None)


def own_validation(layout: Layout, validation: Any, part: bool = False) -> Dataset:
    arrays = unpack("validation, unless it is a fraction or a mask of the rows,", validation)
    held = as_dataset(layout, *arrays, prefix="The validation ", part=part)
    held.inputs.check_finite()
    return held


def as_feed(
    layout: Layout, seed: int, X: Any, y: Any, sample_weight: Any, validation: Any
) -> tuple[Dataset | Chunks, Dataset | None]:
    if y is None and sample_weight is not None:
        raise ValueError("y is missing. With chunks, put sample_weight in each chunk.")
    data = Chunks(layout, X) if y is None else as_dataset(layout, X, y, sample_weight)
    if validation is None:
        return data, None
    if isinstance(data, Chunks):
        if not isinstance(validation, tuple | list):
            raise ValueError("Chunks cannot be split. Pass validation=(X, y).")
        return data, own_validation(layout, validation)
    if (is_held := held_out(data, validation, seed)) is None:
        return data, own_validation(layout, validation)
    data.inputs.check_finite()
    training, held = data.split(is_held)
    if not (training.rows and held.rows):
        raise ValueError(
            f"Of {data.rows} rows, validation leaves {held.rows} to validate on and "
            f"{training.rows} to train on. Each needs at least one."
        )
    if not (training.total_weight() and held.total_weight()):
        raise ValueError("validation leaves a part whose rows all have weight zero.")
    return training, held
