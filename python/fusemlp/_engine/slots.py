"""The state that each optimizer declares, and where that lies in one flat array."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._data import Array
from .cores import one_blas_thread
from .layout import Layout, Parameter, aligned_zeros
from .specs import Rule, Tensor

# The numbers that each of the engine's rules keeps for each parameter.
SLOTS = {
    "sgd": (),
    "momentum": ("velocity",),
    "nesterov": ("velocity",),
    "adam": ("mean", "square"),
    "soap": ("turned_mean", "turned_square"),
}
# The updates whose bases NumPy finds. At all others, the engine follows them by power iteration.
EXACT_UPDATES = tuple(16 * 8**power for power in range(20))


class Side(NamedTuple):
    """SOAP's state for the rows or for the columns of a weight matrix."""

    statistics: Parameter
    basis: Parameter  # which has a vector in each row
    proposal: int  # the offset of the next basis in the array of proposed bases

    @property
    def state(self) -> int:
        return self.statistics.tensor.offset


class LayerMatrix(NamedTuple):
    """A weight matrix that SOAP rotates, with its bias as one more row if that is stored next."""

    weight: int  # its number among the parameters
    has_bias: bool
    left: Side | None
    right: Side | None


class Slots(NamedTuple):
    """The layout of an optimizer's state: a copy of the parameters' for each name, then SOAP's."""

    names: tuple[str, ...] = ()
    longest_side: int = 0

    @classmethod
    def of(cls, rule: Rule) -> Slots:
        return cls(SLOTS[rule.name], rule.longest_side)

    def matrices(self, layout: Layout) -> list[LayerMatrix]:
        start = end = len(self.names) * layout.size

        def side(name: str, which: str, size: int, extra: bool = False) -> Side | None:
            nonlocal end
            if size > self.longest_side or (size := size + extra) == 1:
                return None
            stride, proposal, parts = layout.stride_for(size), (end - start) // 2, []
            for part in ("statistics", "basis"):
                tensor = Tensor(end, size, size, stride, False, False, 0.0)
                parts.append(Parameter(f"{which}_{part}.{name}", (size, size), 0.0, tensor))
                end += size * stride
            return Side(parts[0], parts[1], proposal)

        matrices, numbers = [], {name: number for number, name in enumerate(layout.shapes)}
        for weight, bias in layout.affines if self.longest_side else ():
            name, tensor = weight.name, weight.tensor
            has_bias = bias is not None and not tensor.transposed
            sides = side(name, "left", tensor.rows, has_bias), side(name, "right", tensor.columns)
            if any(sides):
                matrices.append(LayerMatrix(numbers[name], has_bias, *sides))
        return matrices

    def sides(self, layout: Layout) -> list[Side]:
        return [side for x in self.matrices(layout) for side in (x.left, x.right) if side]

    def parts(self, layout: Layout) -> Iterator[Parameter]:
        """Yields every array of the state."""
        for copy, slot in enumerate(self.names):
            for part in layout.parameters:
                tensor = part.tensor._replace(offset=copy * layout.size + part.tensor.offset)
                yield part._replace(name=f"{slot}.{part.name}", tensor=tensor)
        for side in self.sides(layout):
            yield from (side.statistics, side.basis)

    def new(self, layout: Layout) -> Array:
        """Returns a fresh state: zeros, and identity matrices as the bases."""
        bases = [side.basis for side in self.sides(layout)]
        size = len(self.names) * layout.size + 2 * sum(_items(x) for x in bases)
        flat = aligned_zeros(size, layout.dtype)
        for basis in bases:
            np.fill_diagonal(basis.view(flat), 1)
        return flat


def _items(part: Parameter) -> int:
    return part.tensor.rows * part.tensor.stride


class Bases:
    """Proposes the exact eigenvectors of SOAP's statistics, between calls of the engine.

    They depend on the state alone, and the engine takes them within a step. So nothing here needs
    saving, and an interruption cannot leave the state half changed.
    """

    def __init__(self, layout: Layout, kind: Slots, slots: Array) -> None:
        self.matrices, self._sides, self._slots = kind.matrices(layout), kind.sides(layout), slots
        self.proposals = aligned_zeros(sum(_items(x.basis) for x in self._sides), layout.dtype)
        self.proposed_for = np.zeros(1, np.int64)

    def prepare(self, updates: int) -> int:
        """Prepares the step after that many updates. Returns how many steps that serves."""
        if updates + 1 in EXACT_UPDATES:
            with one_blas_thread():
                for side in self._sides:
                    self._propose(side)
            self.proposed_for[0] = updates + 1
        return next(x for x in EXACT_UPDATES if x > updates + 1) - updates - 1

    def _propose(self, side: Side) -> None:
        basis, matrix = side.basis.view(self._slots), side.statistics.view(self._slots)
        if np.isfinite(matrix).all() and matrix.any():
            basis = np.linalg.eigh(matrix)[1].T[::-1]
        place = side.basis._replace(tensor=side.basis.tensor._replace(offset=side.proposal))
        place.view(self.proposals)[...] = basis
