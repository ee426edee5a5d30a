"""Which step's value lies in each piece of PyTorch's memory, as operators read and write it.

Tensors are told apart by their storage, so a write through one view shows in all the others.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..._data import Array
from .trace import Step, refuse


class _Window(NamedTuple):
    """The part of its storage that a tensor shows, in items."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Any) -> _Window:
        return cls(tuple(tensor.shape), tuple(tensor.stride()), tensor.storage_offset())

    def places(self) -> Array:
        """Where each item lies in the storage."""
        places = np.array(self.offset)
        for size, stride in zip(self.shape, self.strides, strict=True):
            places = places[..., None] + stride * np.arange(size)
        return places


@dataclass(eq=False)
class _Contents:
    """A storage holds the value of `step` at the places of `window`."""

    step: Step
    window: _Window
    dtype: Any
    views: dict[_Window, Step] = field(default_factory=dict)

    def indices(self, tensor: Any) -> Array | None:
        """The place in the flat value of each of a tensor's items, if they all have one."""
        wanted, own = _Window.of(tensor).places(), self.window.places().ravel()
        inverse = np.full(max(wanted.max(initial=0), own.max(initial=0)) + 1, -1)
        inverse[own] = np.arange(len(own))
        indices = np.asarray(inverse[wanted])
        return indices if tensor.dtype == self.dtype and (indices >= 0).all() else None


def _overwritten(indices: Array, part: Array, whole: Array) -> Array:
    result = whole.flatten()
    result[indices] = part
    return result.reshape(whole.shape)


def _overlap(a: Any, b: Any) -> bool:
    return a.data_ptr() < b.data_ptr() + b.nbytes() and b.data_ptr() < a.data_ptr() + a.nbytes()


class Storages:
    """Follows the traced values through PyTorch's memory."""

    def __init__(self, torch: Any, add: Callable[[Step], Step], name: Callable[[str], str]) -> None:
        """`add` appends a step to the trace, and `name` says where an operator is running."""
        self._torch, self._add, self._name = torch, add, name
        self._contents: dict[int, _Contents] = {}
        # Whatever is held here keeps its address and its id to itself.
        self._storages, self._aliases = list[Any](), list[Any]()
        # For a tensor that came out of dropout, by its id: its storage's contents at that time, and
        # the same values as the dropout's step. Other tensors on that storage bypass the dropout.
        self._dropped: dict[int, tuple[_Contents, _Contents]] = {}

    def key(self, x: Any) -> int | None:
        """What a tensor shares with exactly its views and aliases."""
        is_dense = isinstance(x, self._torch.Tensor) and x.layout == self._torch.strided
        return x.untyped_storage()._cdata if is_dense else None

    def is_traced(self, x: Any) -> bool:
        """Refuses a storage that borrows traced memory, as one from DLPack or NumPy may."""
        if (key := self.key(x)) is None or key in self._contents:
            return key is not None
        if not (own := x.untyped_storage()).resizable() and any(
            _overlap(own, y) for y in self._storages
        ):
            refuse(self._name("a tensor"), "it shares the rows' memory from outside PyTorch")
        return False

    def _contents_of(self, tensor: Any) -> _Contents:
        contents = self._contents[tensor.untyped_storage()._cdata]
        before, dropped = self._dropped.get(id(tensor), (None, contents))
        return dropped if before is contents else contents

    def read(self, tensor: Any) -> Step:
        """The step that gives a traced tensor's present value."""
        contents, window = self._contents_of(tensor), _Window.of(tensor)
        if tensor.dtype == contents.dtype and window == contents.window:
            return contents.step
        if tensor.dtype != contents.dtype or window not in contents.views:
            step = Step(self._name("view"), "foreign", window.shape, [contents.step])
            if (indices := contents.indices(tensor)) is None:
                step.objection = "it reads memory as another type, or past its end"
                return self._add(step)
            step.kind, step.bounds, step.value_kind = "plain", "none", contents.step.value_kind
            step.run = lambda value: np.asarray(value.ravel()[indices])
            contents.views[window] = self._add(step)
        return contents.views[window]

    def create(self, tensor: Any, step: Step) -> None:
        """Notes that a tensor holds the step's value, and that its storage holds nothing else."""
        self._storages.append(storage := tensor.untyped_storage())
        self._contents[storage._cdata] = _Contents(step, _Window.of(tensor), tensor.dtype)

    def write(self, tensor: Any, step: Step) -> None:
        """Notes that the step's value has been written into a tensor, which may be a view."""
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        if tensor.numel() == size:
            self.create(tensor, step)
            return
        merged = Step(
            step.name, "plain", (size,), [step], bounds="none", value_kind=step.value_kind
        )
        if self.is_traced(tensor):
            old = self._contents_of(tensor)
            indices, window, fixed = old.indices(tensor), old.window, []
            merged.shape, merged.sources = window.shape, [step, old.step]
        else:
            indices, window = _Window.of(tensor).places(), _Window((size,), (1,), 0)
            whole = tensor.detach().as_strided(*window).cpu()
            fixed = [(whole.double() if whole.is_floating_point() else whole).numpy().copy()]
        if indices is None:
            merged.kind, merged.objection = "foreign", "it writes memory as another type"
        else:
            merged.run = lambda *values: _overwritten(indices, *values, *fixed)
        self.create(tensor.as_strided(*window), self._add(merged))

    def drop_out(self, tensor: Any, step: Step) -> Any:
        """A new alias of the tensor, which alone is read through the dropout's step."""
        self._aliases.append(alias := tensor.view_as(tensor))
        contents = self._contents[tensor.untyped_storage()._cdata]
        self._dropped[id(alias)] = contents, _Contents(step, _Window.of(alias), alias.dtype)
        return alias

    def note_view(self, view: Any, base: Any) -> None:
        if id(base) in self._dropped:
            self._aliases.append(view)
            self._dropped[id(view)] = self._dropped[id(base)]

    def expire(self, step: Step, others: list[Any]) -> None:
        """From now on, all that is traced and the `others` are read as the value of this step."""
        for tensor in others:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self.create(tensor.as_strided((size,), (1,), 0), step)
        self._contents = {
            key: _Contents(step, x.window, x.dtype) for key, x in self._contents.items()
        }
