"""One network's part in a `Trainer`, and the update that several networks take together."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from .._data import Array, Cost, Dataset, DenseMatrix, Matrix, real_array
from .._engine import (
    STEPS,
    HeadSlice,
    Model,
    Outcome,
    Slots,
    Snapshot,
    State,
    check_fixed_statistics,
    loader,
)
from ..errors import DivergenceError
from ..outputs import Heads, output_of
from ..schedules import Schedule, StepPositions
from .fitting import check_codes, labels_of, remember_labels
from .forward_passes import ForwardPass, ForwardPasses
from .online import OnlineStepper, StepKind
from .stepper import RiskyStepError, Stepper, check_outcome
from .updates import UpdateSettings

_Result = TypeVar("_Result")
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_ONE_STEP = np.zeros(1, np.int64)
# A step that moves the weights very far is undone if a typical row's cost rises by this factor.
_MOST_RISE = 10


def _is_plain(given: Any, columns: int) -> bool:
    """Returns whether the engine can take these rows as they are, and check their values itself."""
    return (
        type(given) is np.ndarray
        and given.ndim == 2
        and given.shape[1] == columns
        and given.size > 0
        and given.dtype in _FLOATS
        and given.flags.carray
    )


@dataclass(slots=True)
class PendingUpdate:
    """A learner's gradient, which a stepper holds, and the last rows that added to it."""

    learner: Learner
    stepper: OnlineStepper
    inputs: Matrix | Array


class Learner:
    """Takes single steps on one model. With `is_alone`, no other model shares its updates."""

    def __init__(self, model: Model, updates: UpdateSettings, is_alone: bool) -> None:
        for setting in updates.schedules:
            if isinstance(setting, Schedule) and not setting.depends_on_step_only:
                raise ValueError(
                    f"{type(setting).__name__} follows the epochs of fit, and a Trainer has none. "
                    "Pass Cosine(peak, steps=...), Exponential or a function of the step instead."
                )
        self.model, self.updates = model, updates
        self._frozen = frozen = model.layout.frozen(updates.freeze)
        updates.bounds_for(model)  # so that bad bounds are refused before the first step
        self.learns = len(frozen) < len(model.layout.parameters)
        self._constants = None if updates.schedules else self._table()
        kind = StepKind.FUSED if is_alone else StepKind.DEFERRED
        self._whole = OnlineStepper(model, updates, frozen, kind)
        self.passes = ForwardPasses(OnlineStepper(model, updates, frozen, StepKind.IN_PARTS))
        self.pending: PendingUpdate | None = None  # from a backward since the last update
        self._trained_heads: set[str] = set()  # the unsettled ones that the next update trains
        self._outer_cost = Cost.external(model.layout.width)
        self._heads = model.layout.output if isinstance(model.layout.output, Heads) else None
        self._own_state: State | None = None  # the last that was made to fit this optimizer
        # A step without Python's checks, which is valid while the model has this state and scaling.
        self._try_step: Callable[..., float | None] | None = None
        self._try_state: State | None = None
        self._try_conversion: object = None

    def step(self, X: Any, y: Any, sample_weight: Any) -> float:
        """Takes a fused step, and returns its cost. The caller has claimed the model."""
        runtime = self.model.runtime
        is_usual = (
            self.model.state is self._try_state and runtime.conversion is self._try_conversion
        )
        if is_usual and sample_weight is None and self._try_step:
            constants = self._constants
            cost = self._try_step(X, y, self._table() if constants is None else constants)
            if cost is not None:
                return cost
        data, totals = self.checked(X, y, sample_weight), np.zeros(2)

        def take() -> Stepper:
            try:
                return self._run(data, totals, is_guarded=True)
            except RiskyStepError:
                with self.undone_on_failure(data.inputs):
                    before = self._median_cost(data)
                    stepper = self._run(data, totals)
                    if not self._median_cost(data) <= _MOST_RISE * max(abs(before), 1):
                        raise DivergenceError("the batch's loss would explode") from None
                return stepper

        try:
            stepper = self.with_own_state(take)
        except DivergenceError as error:
            raise _explained(error, "step") from None
        self.note_labels(X, y)
        self._try_step = self._quick_step(stepper)
        self._try_state, self._try_conversion = self.model.state, runtime.conversion
        return data.cost.reported(float(totals[0] / totals[1]))

    def note_labels(self, X: Any, y: Any) -> None:
        """Keeps the column labels of the first frames that a step has been taken on."""
        remember_labels(self.model, labels_of(self.model.layout, X, y))

    def checked(self, X: Any, y: Any, sample_weight: Any) -> Dataset:
        """Returns a batch for a step on the output's own cost."""
        data = self.model.runtime.dataset(X, y, sample_weight)
        check_codes(self.model.layout, data.inputs)
        if not self.learns:
            raise ValueError("There is no parameter to train: each is in freeze, or is fixed.")
        return data

    def _run(self, data: Dataset, totals: Array, is_guarded: bool = False) -> Stepper:
        stepper = self._whole.stepper_for(data.cost, data.rows, data.inputs.is_sparse)
        bounds, settings = np.array([0, data.rows], np.int64), self._table(1 / data.rows)
        self._note_heads(lambda x: x.output.weight and data.of_head(x.number).total_weight())
        stepper.run(data, None, bounds, settings, totals=totals, is_guarded=is_guarded)
        return stepper

    def _unsettled_heads(self) -> list[HeadSlice]:
        return self.model.unsettled_heads() if self._heads else []

    def _note_heads(self, has_gradient: Callable[[HeadSlice], object]) -> None:
        """Notes which heads a gradient trains, since a later fit may scale only the others."""
        earlier = self._trained_heads if self.pending else set()
        self._trained_heads = earlier | {x.name for x in self._unsettled_heads() if has_gradient(x)}

    def differentiate(self, data: Dataset) -> tuple[float, PendingUpdate]:
        """Returns the batch's mean cost and its gradient, for an update with other models."""
        self._run(data, totals := np.zeros(2))
        cost = data.cost.reported(float(totals[0] / totals[1]))
        return cost, PendingUpdate(self, self._whole, data.inputs)

    def _median_cost(self, data: Dataset) -> float:
        """Returns the rows' median cost, or NaN if one is not finite. A `CustomCost` gives 0."""
        if data.cost.is_external:
            return 0
        costs = self.model.runtime.row_costs(data)
        costs = costs if data.weights is None else costs[data.weights > 0]
        return float(np.median(costs)) if np.isfinite(costs).all() else np.nan

    def _quick_step(self, stepper: Stepper) -> Callable[..., float | None] | None:
        """Returns a step that leaves all checks to the engine, unless the data needs Python's."""
        layout, output = self.model.layout, output_of(self.model.layout)
        is_plain = output.takes_plain_targets and not layout.code_counts
        used, usual = (
            [x.name for x in cost.parts] for cost in (stepper.spec.cost, output.engine_cost)
        )
        if not is_plain or used != usual or self._unsettled_heads():
            return None
        step = self.model.runtime.conversion.unchecked_step(stepper.try_step)
        if not isinstance(output, Heads):
            return step
        return lambda X, y, settings: step(X, output.plain_table(y), settings)

    def forward(self, X: Any, wanted: Any = None) -> Any:
        """Returns the linear outputs, or the `wanted` derivatives of the predictions."""
        model, layout, conversion = self.model, self.model.layout, self.model.runtime.conversion
        derivatives, cost = None, self._outer_cost
        if wanted is not None:
            derivatives = model.runtime.derivatives(wanted)
            check_fixed_statistics(layout, self._frozen)
            cost = derivatives.cost
        if _is_plain(X, layout.inputs) and not layout.code_counts:
            inputs, source, rows, is_sparse = X, X, len(X), False
        else:
            inputs = self._checked_inputs(X)
            source, rows, is_sparse = inputs.all_rows(), inputs.rows, inputs.is_sparse
        spare = self.passes.spare_stepper(self._version(), cost)
        trainer = spare.stepper_for(cost, rows, is_sparse).native_trainer
        outcome, outputs = trainer.forward(source, model.next_dropout_row(rows), 1.0)
        if outcome:
            if outcome == Outcome.DIVERGED:
                raise DivergenceError("A weight, or the optimizer's state, is NaN or infinite.")
            check_outcome(outcome, self._as_matrix(inputs))
        if derivatives:
            outputs = derivatives.in_user_units(outputs)
            self.passes.add(inputs, outputs, None, derivatives)
            return derivatives.shaped(outputs)
        kept = None
        if conversion.scales_targets:
            outputs = conversion.outputs(outputs)
            kept = outputs.copy()
        self.passes.add(inputs, outputs, kept)
        return self._heads.split(outputs) if self._heads else outputs

    def _checked_inputs(self, X: Any) -> Matrix:
        inputs = self.model.runtime.matrix(X)
        if self.learns:
            check_codes(self.model.layout, inputs)
        elif inputs.is_sparse:
            raise ValueError("With sparse X and every layer frozen, there is no gradient to find.")
        return inputs

    def _as_matrix(self, inputs: Matrix | Array) -> Matrix:
        return self.model.runtime.matrix(inputs) if isinstance(inputs, np.ndarray) else inputs

    def checked_gradient(self, d_outputs: Any, of: object) -> tuple[ForwardPass, Array]:
        """Returns the pass that a gradient is for, and the gradient as the engine takes it."""
        layout = self.model.layout
        if self.passes.has_derivatives:
            parts = d_outputs.values() if isinstance(d_outputs, Mapping) else [d_outputs]
            rows = next((len(x) for x in parts if np.ndim(x)), 0)
            if (forward := self.passes.find(self._version(), rows, of)).derivatives:
                return forward, self._gradient_by_derivatives(forward, d_outputs)
        if self._heads:
            d_outputs = self._heads.joined("d_outputs", d_outputs)
        is_plain = _is_plain(d_outputs, layout.width)
        given = d_outputs if is_plain else real_array("d_outputs", d_outputs)
        forward = self.passes.find(self._version(), len(given) if given.ndim else 0, of)
        rows = forward.rows
        if is_plain and len(given) == rows and forward.kept_outputs is None:
            return forward, given
        if given.shape != (rows, layout.width) and (given.shape, layout.width) != ((rows,), 1):
            raise ValueError(
                f"d_outputs must have the shape of forward's outputs, {(rows, layout.width)}, not "
                f"{given.shape}."
            )
        conversion, given = self.model.runtime.conversion, given.reshape(rows, -1)
        if forward.kept_outputs is not None:
            # The optimizer's state and its rate are in the units of the scaled cost.
            unit = conversion.gradient_unit
            given = conversion.output_gradient(forward.kept_outputs, given, unit)
        return forward, self._for_engine(given)

    def _gradient_by_derivatives(self, forward: ForwardPass, d_outputs: Any) -> Array:
        derivatives, conversion = forward.derivatives, self.model.runtime.conversion
        assert derivatives is not None

        def checked(name: str, given: Any, own: slice) -> Array:
            shape = forward.rows, derivatives.shape[0], own.stop - own.start
            array = np.zeros(shape) if given is None and self._heads else real_array(name, given)
            if array.shape != shape and (*array.shape, 1) != shape:
                raise ValueError(
                    f"{name} must have the shape of forward's result, {shape}, not {array.shape}."
                )
            return array.reshape(shape)

        if self._heads:
            items = self._heads.items_of("d_outputs", d_outputs)
            pairs = zip(derivatives.heads.items(), items, strict=True)
            parts = [checked(f"d_outputs[{name!r}]", x, own) for (name, own), x in pairs]
            gradient = np.concatenate(parts, axis=2)
        else:
            gradient = checked("d_outputs", d_outputs, derivatives.heads[""])
        gradient = gradient.reshape(forward.rows, -1)
        if derivatives.is_scaled:
            gradient = gradient * (derivatives.factor / conversion.gradient_unit)
        return self._for_engine(gradient)

    def _for_engine(self, gradient: Array) -> Array:
        matrix = self.gradient_matrix(gradient)
        if matrix.whole is not gradient:  # The conversion may turn a large number into infinity.
            matrix.check_finite()
        return matrix.all_rows()

    def gradient_matrix(self, gradient: Array) -> DenseMatrix:
        """Returns a gradient by the outputs as a matrix, which can name an entry that is bad."""
        return DenseMatrix("d_outputs", gradient, self.model.layout.dtype)

    def backward(self, forward: ForwardPass, gradient: Array) -> Array | None:
        stepper = forward.stepper
        outcome, by_input = stepper.native_trainer.backward(gradient, self.pending is not None)
        if outcome:
            check_outcome(outcome, self.gradient_matrix(gradient))
        self.passes.release(forward)
        if self._heads:
            parts = (forward.derivatives.shaped if forward.derivatives else self._heads.split)(
                gradient
            )
            self._note_heads(lambda x: parts[x.name].any())
        self.pending = PendingUpdate(self, stepper, forward.inputs)
        if by_input is None:
            return None
        conversion = self.model.runtime.conversion
        return conversion.input_gradient(by_input, conversion.gradient_unit)

    def clear(self) -> None:
        """Drops the gradient that has been added up."""
        self.pending, self.passes.is_step_over = None, True

    @contextlib.contextmanager
    def undone_on_failure(self, inputs: Matrix | Array) -> Iterator[None]:
        """Encloses a step that the engine cannot prove safe, and checks its predictions."""
        model, before = self.model, Snapshot(self.model)
        try:
            yield
            outputs = model.runtime.all_outputs(self._as_matrix(inputs))
            for _, _, output, columns in model.layout.heads:
                with np.errstate(all="ignore"):
                    z = outputs[:, columns]
                    if not np.isfinite(
                        z if output.is_classifier else output.point_estimate(z)
                    ).all():
                        raise DivergenceError("the batch's predictions would overflow")
        except BaseException:
            before.restore()
            raise

    def _version(self) -> int:
        """Returns a number that grows whenever a step or a copy replaces the weights."""
        return self.model.state.steps + self.model.assignments

    def settings(self) -> Array:
        """Returns the row of settings for the next update."""
        return self._table() if self._constants is None else self._constants

    def _table(self, gradient_scale: float = 1.0) -> Array:
        state = self.model.state
        positions = StepPositions(_ONE_STEP + state.steps, 0, _ONE_STEP, 0.0, 0, state.starts or {})
        return self.updates.table(positions, gradient_scale)

    def _with_own_slots(self) -> State:
        """Returns the state for this optimizer. A trainer of some layers gets its own back."""
        state, own = self.model.state, self._own_state
        is_displaced = (
            own is not None and state.slots is not None and state.slot_kind != own.slot_kind
        )
        if own is None or not (is_displaced and self.updates.freeze):
            return self.model.state_with_slots(Slots.of(self.updates.rule))
        counters = own.counters.copy()
        counters[STEPS] = state.steps
        return state._replace(
            slot_kind=own.slot_kind, slots=own.slots, counters=counters, missed=own.missed
        )

    def with_own_state(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        """Gives the model this optimizer's state, and takes that back if no step was taken."""
        model = self.model
        before, unsettled = model.state, self._unsettled_heads()
        if before is self._own_state and not unsettled:
            return work(*arguments)
        steps = before.steps
        try:
            if before is not self._own_state:
                state = self._with_own_slots()
                state = self.updates.started(state.without_epoch().without_average())
                model.state = self._own_state = state
            return work(*arguments)
        except BaseException:
            if model.state.steps == steps:
                model.state = before
            raise
        finally:
            if unsettled and model.state.steps != steps:
                model.settle_heads(unsettled, self._trained_heads)


def _explained(error: DivergenceError, call: str) -> DivergenceError:
    return DivergenceError(
        f"Training diverged: {error}, so this {call} changed nothing. Lower the learning "
        "rate, scale the inputs and targets, or set clip_norm. If ordinary batches fail too, "
        "earlier steps have done the harm: go back to a copy."
    )


def _while_training(learners: Sequence[Learner], call: str, *work: Any) -> Any:
    """Calls work[0](*work[1:]) with every model claimed, and in its learner's optimizer's state."""
    for learner in learners:
        work = (learner.model.run_exclusively, learner.with_own_state, *work)
    try:
        return work[0](*work[1:])
    except DivergenceError as error:
        raise _explained(error, call) from None


def _apply(pending: Sequence[PendingUpdate]) -> None:
    """Clips the gradients by their joint norm, and applies all of them or none."""
    steps = [(x.stepper.prepared_trainer(), x.learner.settings()) for x in pending]
    update, limit = loader.native.Trainer.update_together, pending[0].learner.updates.clip_norm or 0
    if not (outcome := update(steps, limit, True)):
        return
    if outcome != Outcome.RISKY:
        raise DivergenceError("a gradient or a weight is NaN or infinite")
    with contextlib.ExitStack() as stack:
        for x in pending:
            stack.enter_context(x.learner.undone_on_failure(x.inputs))
        if update(steps, limit, False):
            raise DivergenceError("a weight would become NaN or infinite")


def update_together(learners: Sequence[Learner]) -> None:
    """Applies the gradients that the learners' backward passes have added up, and clears them."""
    pending = [x.pending for x in learners if x.pending and x.learns]

    def apply() -> None:
        for learner in learners:
            learner.clear()
        if pending:
            _apply(pending)

    _while_training([x.learner for x in pending], "update", apply)


def step_together(batches: Sequence[tuple[Learner, Dataset]]) -> list[float]:
    """Takes one step on each learner's own cost, and returns those costs."""

    def take() -> list[float]:
        costs, pending = zip(*(x.differentiate(data) for x, data in batches), strict=True)
        _apply(pending)
        return list(costs)

    return _while_training([learner for learner, _ in batches], "step", take)
