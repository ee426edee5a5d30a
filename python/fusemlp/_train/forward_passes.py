"""Keeps a `Trainer`'s forward passes until a backward pass takes them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass

from .._data import Array, Cost, Matrix
from .._engine import Derivatives
from .online import OnlineStepper

# At most this many passes keep their buffers.
MOST_WAITING = 8


@dataclass(slots=True, eq=False)
class ForwardPass:
    """One call of `forward`, whose values are in the buffers of its stepper."""

    stepper: OnlineStepper
    inputs: Matrix | Array
    rows: int
    outputs: weakref.ref[Array]  # to the array that the user got
    kept_outputs: Array | None  # a copy, if the targets are scaled
    derivatives: Derivatives | None = None  # which it gave in place of the linear outputs

    def gave(self, array: object) -> bool:
        """Returns whether the array is this pass's outputs, a view of them or a dict of views."""
        if isinstance(array, Mapping):
            return any(map(self.gave, array.values()))
        outputs = self.outputs()
        return outputs is not None and (array is outputs or getattr(array, "base", None) is outputs)


class ForwardPasses:
    """The passes since the weights last changed that have had no backward pass.

    A pass gives up its buffers to a later one once the user has dropped its outputs.
    """

    def __init__(self, stepper: OnlineStepper) -> None:
        self._first, self._spare = stepper, [stepper]
        self._waiting: list[ForwardPass] = []
        self._dropped_sizes: set[int] = set()  # the rows of the passes that gave up their buffers
        self._version = -1
        # An update or a clearing sets this. The next pass then replaces all the earlier ones.
        self.is_step_over = False
        self.has_derivatives = False  # whether any pass has given them

    def spare_stepper(self, version: int, cost: Cost) -> OnlineStepper:
        """Returns the stepper for a new pass, through weights of that version."""
        is_new_step = version != self._version or self.is_step_over
        for old in self._waiting[:]:
            if is_new_step or old.outputs() is None or len(self._waiting) == MOST_WAITING:
                self.release(old)
                self._dropped_sizes.add(old.rows)
        if is_new_step:
            self._dropped_sizes.clear()
            self._version, self.is_step_over = version, False
        if not (self._spare and self._spare[-1].has_buffers_for(cost)):
            self._spare.sort(key=lambda x: x.has_buffers_for(cost))
            is_fit = self._spare and self._spare[-1].has_buffers_for(cost)
            if not is_fit and len(self._spare) + len(self._waiting) < MOST_WAITING:
                self._spare.append(self._first.twin())
        return self._spare[-1]

    def add(
        self,
        inputs: Matrix | Array,
        outputs: Array,
        kept_outputs: Array | None,
        derivatives: Derivatives | None = None,
    ) -> None:
        """Records the pass that the spare stepper has made."""
        stepper, link = self._spare.pop(), weakref.ref(outputs)
        self._waiting.append(
            ForwardPass(stepper, inputs, len(outputs), link, kept_outputs, derivatives)
        )
        self.has_derivatives = self.has_derivatives or derivatives is not None

    def has(self, outputs: object) -> bool:
        return any(x.gave(outputs) for x in self._waiting)

    def find(self, version: int, rows: int, outputs: object) -> ForwardPass:
        """Returns the pass that gave `outputs` or, if that is None, the one with so many rows."""
        if not self._waiting:
            raise RuntimeError("backward needs a forward first, and each forward allows one.")
        if version != self._version:
            raise RuntimeError("The network has been updated since forward. Call forward again.")
        if outputs is not None:
            if not self.has(outputs):
                raise ValueError(
                    f"`of` must be the array that one of the last {MOST_WAITING} calls of forward "
                    "returned, not a copy. Each forward allows one backward, before any update."
                )
            self._dropped_sizes.clear()
            return next(x for x in self._waiting if x.gave(outputs))
        found = self._waiting
        if len(found) > 1:
            found = [x for x in found if x.rows == rows]
        if len(found) > 1 or rows in self._dropped_sizes:
            raise RuntimeError(
                "forward has been called more than once since the last update, so this gradient "
                "could be for either call. Keep the outputs, and pass backward(d_outputs, "
                "of=outputs). For outputs that need no gradient, use net.linear_outputs."
            )
        return (found or self._waiting)[-1]

    def release(self, done: ForwardPass) -> None:
        self._waiting.remove(done)
        self._spare.append(done.stepper)
