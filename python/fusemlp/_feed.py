"""The training and validation data of one `fit` call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from numbers import Real
from typing import TYPE_CHECKING, Any

from . import _checks
from ._dataset import Dataset, as_dataset
from ._matrix import is_sparse

if TYPE_CHECKING:
    from .network import MLP

_NO_TARGETS = "y is missing. Pass X and y, or an iterable of (X, y) chunks alone."


def _unpack(what: str, given: Any) -> tuple[Any, ...]:
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise TypeError(f"{what} must be (X, y) or (X, y, sample_weight).")
    return tuple(given)


class Chunks:
    """Training data that comes in pieces, anew for each epoch."""

    def __init__(self, net: MLP, source: Any) -> None:
        is_table = hasattr(source, "shape") or is_sparse(source)
        if is_table or not (callable(source) or isinstance(source, Iterable)):
            raise ValueError(_NO_TARGETS)
        self._net = net
        self._source = source
        self.is_one_shot = isinstance(source, Iterator)

    def __iter__(self) -> Iterator[Dataset]:
        rows = 0
        for index, chunk in enumerate(self._source() if callable(self._source) else self._source):
            if isinstance(chunk, list | tuple) and chunk and isinstance(chunk[0], Real):
                raise ValueError(_NO_TARGETS)
            arrays = _unpack("With y left out, each chunk", chunk)
            data = as_dataset(self._net, *arrays, prefix=f"Chunk {index}'s ", part=True)
            rows += data.rows
            if data.rows:
                yield data
        if rows == 0:
            raise ValueError("The chunks hold no rows.")


def as_validation(net: MLP, validation: Any) -> Dataset:
    arrays = _unpack("validation, unless it is a fraction,", validation)
    held = as_dataset(net, *arrays, prefix="The validation ")
    held.inputs.check_finite()
    return held


def as_feed(
    net: MLP, X: Any, y: Any, sample_weight: Any, validation: Any
) -> tuple[Dataset | Chunks, Dataset | None]:
    if y is None and sample_weight is not None:
        raise ValueError("y is missing. With chunks, put sample_weight in each chunk.")
    data = Chunks(net, X) if y is None else as_dataset(net, X, y, sample_weight)
    if not isinstance(validation, Real):
        return data, None if validation is None else as_validation(net, validation)
    if isinstance(data, Chunks):
        raise ValueError("Chunks cannot be split. Pass validation=(X, y).")
    fraction = _checks.number("validation", validation, above=0, below=1)
    data.inputs.check_finite()
    training, held = data.split(fraction, net._state.seed)
    if not (training.total_weight() and held.total_weight()):
        raise ValueError(f"validation={fraction} leaves a part whose rows all have weight zero.")
    return training, held
