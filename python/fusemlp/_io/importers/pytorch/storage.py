"""Which step's value lies in each piece of PyTorch's memory, as operators read and write it.

Tensors are told apart by their storage, so a write through one view shows in all the others.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...._data import Array
from ..trace import Step, refuse


class _StridedView(NamedTuple):
    """The part of its storage that a tensor shows, in items."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Any) -> _StridedView:
        return cls(tuple(tensor.shape), tuple(tensor.stride()), tensor.storage_offset())

    def offsets(self) -> Array:
        """Where each item lies in the storage."""
        offsets = np.array(self.offset)
        for size, stride in zip(self.shape, self.strides, strict=True):
            offsets = offsets[..., None] + stride * np.arange(size)
        return offsets


@dataclass(eq=False)
class _Contents:
    """A storage holds the value of `step` at the places of `view`."""

    step: Step
    view: _StridedView
    dtype: Any
    views: dict[_StridedView, Step] = field(default_factory=dict)

    def indices(self, tensor: Any) -> Array | None:
        """The place in the flat value of each of a tensor's items, if they all have one."""
        wanted, own = _StridedView.of(tensor).offsets(), self.view.offsets().ravel()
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
        # These references stop Python from reusing the addresses and ids that serve as keys.
        self._storages, self._aliases = list[Any](), list[Any]()
        # For a tensor that came out of dropout, by its id: its storage's contents at that time, and
        # the same values as the dropout's step. Other tensors on that storage bypass the dropout.
        self._dropped: dict[int, tuple[_Contents, _Contents]] = {}

    def key(self, x: Any) -> int | None:
        """Identifies a dense tensor's storage, which it shares with its views and aliases."""
        is_dense = isinstance(x, self._torch.Tensor) and x.layout == self._torch.strided
        return x.untyped_storage()._cdata if is_dense else None

    def is_traced(self, x: Any) -> bool:
        """Whether a tensor holds traced values. One that borrows their memory is refused."""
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
        contents, view = self._contents_of(tensor), _StridedView.of(tensor)
        if tensor.dtype == contents.dtype and view == contents.view:
            return contents.step
        if tensor.dtype != contents.dtype or view not in contents.views:
            step = Step(self._name("view"), "unsupported", view.shape, [contents.step])
            if (indices := contents.indices(tensor)) is None:
                step.reason = "it reads memory as another type, or past its end"
                return self._add(step)
            step.kind, step.bounds, step.value_kind = "plain", "none", contents.step.value_kind
            step.run = lambda value: np.asarray(value.ravel()[indices])
            contents.views[view] = self._add(step)
        return contents.views[view]

    def create(self, tensor: Any, step: Step) -> None:
        """Notes that a tensor holds the step's value, and that its storage holds nothing else."""
        self._storages.append(storage := tensor.untyped_storage())
        self._contents[storage._cdata] = _Contents(step, _StridedView.of(tensor), tensor.dtype)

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
            indices, view, fixed = old.indices(tensor), old.view, []
            merged.shape, merged.sources = view.shape, [step, old.step]
        else:
            indices, view = _StridedView.of(tensor).offsets(), _StridedView((size,), (1,), 0)
            whole = tensor.detach().as_strided(*view).cpu()
            fixed = [(whole.double() if whole.is_floating_point() else whole).numpy().copy()]
        if indices is None:
            merged.kind, merged.reason = "unsupported", "it writes memory as another type"
        else:
            merged.run = lambda *values: _overwritten(indices, *values, *fixed)
        self.create(tensor.as_strided(*view), self._add(merged))

    def drop_out(self, tensor: Any, step: Step) -> Any:
        """A new alias of the tensor, which alone is read through the dropout's step."""
        self._aliases.append(alias := tensor.view_as(tensor))
        contents = self._contents[tensor.untyped_storage()._cdata]
        self._dropped[id(alias)] = contents, _Contents(step, _StridedView.of(alias), alias.dtype)
        return alias

    def note_view(self, view: Any, base: Any) -> None:
        if id(base) in self._dropped:
            self._aliases.append(view)
            self._dropped[id(view)] = self._dropped[id(base)]

    def invalidate(self, step: Step, others: list[Any]) -> None:
        """Makes all traced tensors, and the `others`, read as the value of this step."""
        for tensor in others:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self.create(tensor.as_strided((size,), (1,), 0), step)
        self._contents = {
            key: _Contents(step, x.view, x.dtype) for key, x in self._contents.items()
        }
