"""A model: its layout, its parameters, the state of its training, and its compiled side."""

from __future__ import annotations

import os
import weakref
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import numpy as np

from .._data import Array
from .layout import HeadSlice, Layout, aligned_zeros
from .runtime import Runtime
from .scaler import Scaler
from .slots import Slots
from .state import STEPS, Curvature, State

_Result = TypeVar("_Result")


class Model:
    """The object below `MLP`. Whoever writes to its `parameters` calls `note_change` afterwards."""

    def __init__(self, layout: Layout, seed: int) -> None:
        self.layout = layout
        self.parameters = self.zeros()  # never replaced: the engine and the user point into it
        self.state = State(seed, np.zeros(3, np.int64), np.zeros(len(layout.parameters), np.int64))
        self.runtime = Runtime(layout, self.parameters)
        self.note_change = self.runtime.native_model.note_change
        self._user_view: Callable[[], Array | None] = lambda: None
        # Of the initial parameters, from before the user could write to them.
        self._initial_checksum: int | None = None
        self._claims: dict[int, object] = {}  # by process, since a fork leaves a running fit behind
        self.assignments = 0  # of all the parameters at once
        self.known_outliers: dict[bytes, Array] = {}  # of the last large X, by a hash of it
        self._dropout_rows = 0, 0  # a count of steps, and the rows that have drawn masks since

    @property
    def scaler(self) -> Scaler:
        """The scaler, with nothing pending once the model has trained or a weight has been set.

        Another thread may be fitting, so reading this must not write to the model.
        """
        scaler = self.runtime.scaler
        if scaler.pending and (self.state.steps or self._is_edited()):
            return scaler.replace(pending=())
        return scaler

    @scaler.setter
    def scaler(self, scaler: Scaler) -> None:
        self.runtime.set_scaler(scaler)

    def take_scaler(self, scaler: Scaler) -> None:
        """Takes the scaler of another model, whose parameters have been copied into this one."""
        self.scaler, self._initial_checksum = scaler, None
        if scaler.pending and self._user_view() is not None:
            self._initial_checksum = zlib.crc32(self.parameters.data)

    def unsettled_heads(self) -> list[HeadSlice]:
        """Returns the heads, or the only output, whose targets the next fit may scale."""
        scaler = self.scaler
        if not ((is_first := "targets" in scaler.pending) or scaler.awaits_targets):
            return []
        heads = [x for x in self.layout.heads if is_first or scaler.of_head(x).awaits_targets]
        return [x for x in heads if x.output.has_sized_targets]

    def settle_heads(self, unsettled: Sequence[HeadSlice], trained: Collection[str]) -> None:
        """Records which of the heads that were unsettled before a step it has trained, by name."""
        scaler = self.scaler
        for head in unsettled:
            scaler = scaler.with_head(head, awaits_targets=head.name not in trained)
        self.scaler = scaler

    def _is_edited(self) -> bool:
        return (
            self._initial_checksum is not None
            and zlib.crc32(self.parameters.data) != self._initial_checksum
        )

    def zeros(self) -> Array:
        """Returns a flat array of zeros that is laid out like the parameters."""
        return aligned_zeros(self.layout.size, self.layout.dtype)

    def touched_mask(self) -> Array:
        """Returns an empty mask, in which a sparse step marks the weights that it has touched."""
        return np.zeros(self.layout.size // 64 + 2 * len(self.layout.parameters), np.uint64)

    def views(self) -> dict[str, Array]:
        """Returns a view of each parameter by name, for fusemlp's own code."""
        return self.layout.views(self.parameters)

    def view_for_user(self) -> Array:
        """Returns the flat array. The engine expects writes to it until its last view is gone."""
        if (view := self._user_view()) is None:
            if self._initial_checksum is None and self.runtime.scaler.pending:
                self._initial_checksum = zlib.crc32(self.parameters.data)
            # NumPy's views refer to the array that owns the memory, unless a buffer stands between.
            view = np.asarray(self.parameters.data)
            self.runtime.native_model.count_views(1)
            weakref.finalize(view, self.runtime.native_model.count_views, -1)
            self._user_view = weakref.ref(view)
        return view

    def next_dropout_row(self, count: int) -> int:
        """Reserves `count` row numbers for new dropout masks, and returns the first."""
        steps, first = self._dropout_rows
        first = first if steps == self.state.steps else 0
        self._dropout_rows = self.state.steps, first + count
        return first

    def read_whole(self, read: Callable[[Scaler], _Result]) -> _Result:
        """Calls read(scaler), and again if another thread's fit changes the scaling meanwhile."""
        while True:
            result = read(scaler := self.scaler)
            if scaler.scales_as(self.runtime.scaler):
                return result

    def state_with_slots(self, kind: Slots) -> State:
        """Returns the state for that kind of optimizer, afresh if the last one was of another."""
        if self.state.slots is not None and kind == self.state.slot_kind:
            return self.state
        return self.state.with_slots(kind, kind.new(self.layout))

    def note_new_weights(self, scaler: Scaler) -> None:
        """Records that all the parameters were set, so are neither random nor a moving average."""
        self.scaler = scaler.replace(pending=()) if scaler.pending else scaler
        self.assignments += 1
        if not self.is_training:
            self.state = self.state.without_epoch().without_average()
        self.note_change()

    def move_towards(self, other: Model, share: float) -> None:
        """Moves every parameter that share of the way to another model's, and takes its scaling."""
        ours, theirs = self.layout.shapes, other.layout.shapes
        if ours != theirs:
            name = next(x for x in (*ours, *theirs) if ours.get(x) != theirs.get(x))
            raise ValueError(
                f"The networks differ in {name}: this one has {ours.get(name, 'none')}, and the "
                f"other has {theirs.get(name, 'none')}."
            )
        heads = [[(x.name, x.output.width) for x in model.layout.heads] for model in (self, other)]
        if heads[0] != heads[1]:
            raise ValueError(f"The networks' heads and widths differ: {heads[0]} and {heads[1]}.")
        # A target network that starts as a copy may meet the scaling only after the first fit.
        own, scaler = self.scaler, other.scaler
        has_scaling_of_its_own = own.inputs or own.target_scalings or self.state.steps
        if 0 < share < 1 and has_scaling_of_its_own and not own.scales_as(scaler):
            raise ValueError(
                "The networks scale their data differently, so their weights cannot be blended. "
                "Copy one whole first, with share=1."
            )
        goals, native = other.parameters, self.runtime.native_model
        if other.layout.dtype == self.layout.dtype:
            is_finite = other.runtime.native_model.has_finite_weights()
        else:
            with np.errstate(all="ignore"):
                self.layout.copy(other.layout, other.parameters, goals := self.zeros())
            is_finite = bool(np.isfinite(goals).all())
        if not is_finite or not (share == 1 or native.has_finite_weights()):
            raise ValueError("A network cannot be set to NaN or infinite values.")
        if share:
            native.move_towards(goals, share)
            scaler = scaler.with_labels_of(own, self.layout)
            self.note_new_weights(scaler.replace(standardize=own.standardize))

    def twin(self) -> Model:
        """Returns a model with the same weights, scaling and threads, in which to try others."""
        twin = Model(self.layout, 0)
        twin.parameters[:], twin.scaler = self.parameters, self.scaler
        twin.runtime.set_threads(self.runtime.threads)
        return twin

    def take_full_step(self, parameters: Array, curvature: Curvature, epochs: int) -> None:
        """Takes the result of a full-batch method's step, which counts as that many epochs."""
        state = self.state
        if state.curvature is None:
            state = state.without_optimizer()
        counters = state.counters.copy()
        counters[STEPS] += 1
        state = state._replace(curvature=curvature, counters=counters, epochs=state.epochs + epochs)
        self.parameters[:], self.state = parameters, state
        self.note_change()

    def copy_from(self, other: Model) -> None:
        """Copies the parameters and state of a model with the same shapes, in any dtype."""

        def converted(flat: Array | None) -> Array | None:
            if flat is None:
                return None
            self.layout.copy(other.layout, flat, result := self.zeros())
            return result

        state, slots = other.state.at_rest(other.parameters), None
        if state.slots is not None:
            kind, slots = state.slot_kind, state.slot_kind.new(self.layout)
            for ours, theirs in zip(kind.parts(self.layout), kind.parts(other.layout), strict=True):
                ours.view(slots)[...] = theirs.view(state.slots)
        self.layout.copy(other.layout, other.parameters, self.parameters)
        self.state = state._replace(
            counters=state.counters.copy(),
            missed=state.missed.copy(),
            slots=slots,
            curvature=state.curvature and state.curvature.copy(),
            iterate=converted(state.iterate),
            lead=converted(state.lead),
            epoch=state.epoch and state.epoch._replace(totals=state.epoch.totals.copy()),
        )
        self.scaler = other.scaler
        self.runtime.set_threads(other.runtime.threads)
        self.note_change()

    @property
    def is_training(self) -> bool:
        return bool(self._claims) and os.getpid() in self._claims

    def run_exclusively(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        """Calls work(*arguments), unless another call is training the model."""
        process, claim = os.getpid(), object()
        try:
            if self._claims.setdefault(process, claim) is not claim:
                raise RuntimeError(
                    "This model is already being fitted, or is in a Trainer's step. Train a copy, "
                    "or wait for that call to end."
                )
            return work(*arguments)
        finally:
            if self._claims.get(process) is claim:
                del self._claims[process]
