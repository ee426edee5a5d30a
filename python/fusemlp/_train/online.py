"""A stepper for batches that come one at a time, between which anything may happen to the model."""

from __future__ import annotations

import copy
import enum

from .._data import Array, Cost
from .._engine import Model, Optimization, Slots, State, TrainerSpec, loader
from .stepper import Stepper, stateless_optimizer
from .updates import UpdateSettings


class StepKind(enum.Enum):
    """Which parts of a step are separate calls. A separate update is clipped by its caller."""

    FUSED = enum.auto()  # none
    DEFERRED = enum.auto()  # the update
    IN_PARTS = enum.auto()  # the forward pass, the backward pass and the update


class OnlineStepper:
    """Keeps a `Stepper` that fits the size of the batches and the state of the model."""

    def __init__(
        self, model: Model, updates: UpdateSettings, frozen: tuple[int, ...], kind: StepKind
    ) -> None:
        self._model, self._updates, self._frozen, self._kind = model, updates, frozen, kind
        self._is_split = kind is StepKind.IN_PARTS
        self._rate_factors = updates.factors_for(model.layout)
        self._gradient: Array | None = None
        self._touched = model.touched_mask() if updates.updates_sparsely(model.layout) else None
        self._rounds = updates.rounds(model.layout)
        self._stepper: Stepper | None = None
        self._state: State | None = None
        self._small_at = -2  # the step that last had a batch of half the room or less

    @property
    def native_trainer(self) -> loader.native.Trainer:
        assert self._stepper is not None
        return self._stepper.native_trainer

    def twin(self) -> OnlineStepper:
        """Returns one with buffers of its own, which adds to the same gradient."""
        twin = copy.copy(self)
        twin._stepper = None
        return twin

    def has_buffers_for(self, cost: Cost) -> bool:
        """Returns whether it is new, or last took a batch with that cost."""
        return self._stepper is None or self._stepper.spec.cost is cost

    def stepper_for(self, cost: Cost, rows: int, is_sparse: bool) -> Stepper:
        """Returns a stepper for a batch. A lone small batch uses the others' buffers."""
        if (stepper := self._stepper) and self._state is self._model.state:
            spec = stepper.spec
            if spec.cost is cost and spec.rows == rows and spec.takes_sparse is is_sparse:
                return stepper
        steps, kind = self._model.state.steps, (cost, is_sparse)
        fits = stepper is not None and (stepper.spec.cost, stepper.spec.takes_sparse) == kind
        if stepper is not None and 2 * rows <= stepper.spec.rows:
            fits, self._small_at = fits and self._small_at < steps - 1, steps
        if stepper is None or not fits or rows > stepper.spec.rows:
            spec = TrainerSpec(
                cost,
                rows,
                is_sparse,
                self._is_split and not is_sparse,
                self._frozen,
                updates_sparsely=self._touched is not None,
                rounds=self._rounds,
                rate_factors=self._rate_factors,
            )
            self._stepper = stepper = Stepper(
                self._model, spec, self._optimization(), calls_cost=not self._is_split
            )
            self._state = self._model.state
        self._follow_state()
        return stepper

    def prepared_trainer(self) -> loader.native.Trainer:
        """Returns the trainer, ready for a separate update."""
        assert self._stepper is not None
        self._follow_state()
        self._stepper.prepare()
        return self._stepper.native_trainer

    def _follow_state(self) -> None:
        if self._state is not self._model.state and self._stepper is not None:
            self._stepper.configure(self._optimization())
            self._state = self._model.state

    def _optimization(self) -> Optimization:
        defers = self._kind is not StepKind.FUSED
        if (defers or self._updates.stores_gradient) and self._gradient is None:
            self._gradient = self._model.zeros()
        state = self._model.state
        learns = len(self._frozen) < len(self._model.layout.parameters)
        if learns and state.slots is not None and state.slot_kind == Slots.of(self._updates.rule):
            optimizer = self._updates.engine_optimizer(self._model)
        else:
            optimizer = stateless_optimizer(self._model)
        return Optimization(optimizer, self._gradient, touched=self._touched, defers_update=defers)
