"""Training one step at a time, for loops of your own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from ._data import Array, Cost, Dataset, DenseMatrix, Matrix, real_array
from ._engine import STEPS, Outcome, Slots, Snapshot, State
from ._train import (
    OnlineStepper,
    RiskyStepError,
    Stepper,
    UpdateSettings,
    check_codes,
    check_outcome,
)
from .errors import DivergenceError
from .network import MLP
from .optimizers import Adam, Optimizer, QuasiNewton
from .schedules import Schedule, Setting, StepPositions

_Result = TypeVar("_Result")
_ONE_STEP = np.zeros(1, np.int64)
# A step that moves the weights very far is undone if a typical row's cost rises by this factor.
_MOST_RISE = 10


class Trainer:
    """Takes the steps that `fit` takes, on batches that you choose.

    `step` trains on the output's own cost. `forward`, `backward` and `update` train on a gradient
    from anywhere, so that networks can be chained. The optimizer's state lives with the network,
    and is saved with it. A step either succeeds, or raises and leaves the network as it was.

    Parameters
    ----------
    net : MLP
    optimizer : SGD, Adam or SOAP
        A setting may be a number, `Exponential` or a function of `net.steps_trained`.
    l1, l2, weight_decay, clip_norm, max_norm, freeze, precision
        As for `MLP.fit`. With every layer frozen, `backward` gives only the gradient by the input.
    """

    # An assignment to any other name, such as `lr`, raises AttributeError.
    __slots__ = (
        "__weakref__", "_constants", "_forward", "_frozen", "_fused", "_has_gradient", "_inputs",
        "_learns", "_model", "_net", "_outer_cost", "_outputs", "_own_state", "_split",
        "_try_conversion", "_try_state", "_try_step", "_updates",
    )  # fmt: skip

    def __init__(
        self,
        net: MLP,
        optimizer: Optimizer = Adam(),
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        weight_decay: Setting = 0.0,
        clip_norm: float | None = None,
        max_norm: float | None = None,
        freeze: Sequence[str] = (),
        precision: str | None = None,
    ) -> None:
        if not isinstance(net, MLP):
            raise TypeError(f"Trainer needs an MLP, not {type(net).__name__}.")
        if isinstance(optimizer, QuasiNewton):
            raise TypeError(f"{type(optimizer).__name__} needs all the rows at each step. Use fit.")
        self._net, self._model = net, net._model
        self._updates = UpdateSettings(
            optimizer=optimizer,
            l1=l1,
            l2=l2,
            weight_decay=weight_decay,
            clip_norm=clip_norm,
            max_norm=max_norm,
            freeze=freeze,
            precision=precision,
        )
        for setting in self._updates.schedules:
            if isinstance(setting, Schedule) and not setting.depends_on_step_only:
                raise ValueError(
                    f"{type(setting).__name__} follows the epochs of fit, and a Trainer has none. "
                    "Pass a function of the step instead."
                )
        self._frozen = self._model.layout.frozen(self._updates.freeze)
        self._learns = len(self._frozen) < len(self._model.layout.parameters)
        self._constants = None if self._updates.schedules else self._settings()
        self._fused = OnlineStepper(self._model, self._updates, self._frozen, is_split=False)
        self._split = OnlineStepper(self._model, self._updates, self._frozen, is_split=True)
        self._outer_cost = Cost.external(self._model.layout.width)
        self._own_state: State | None = None  # the last that was made to fit this optimizer
        # A step without Python's checks, which is valid while the model has this state and scaling.
        self._try_step: Callable[..., float | None] | None = None
        self._try_state: State | None = None
        self._try_conversion: object = None
        self._outputs: Array | None = None  # of the last forward, if the targets are scaled
        self._forward: tuple[int, int] | None = None  # its rows, and the weights' version
        self._inputs: Matrix | None = None  # of the last forward
        self._has_gradient = False  # from a backward since the last update

    @property
    def net(self) -> MLP:
        """The network that it trains."""
        return self._net

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that it was given. For other settings, make a new Trainer."""
        return self._updates.optimizer

    @optimizer.setter
    def optimizer(self, _: Optimizer) -> None:
        raise AttributeError(
            "A Trainer's settings are fixed. Pass a function of the step as the rate, or make a "
            "new Trainer, which goes on from the optimizer's state in the network."
        )

    def step(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """One update on a batch's mean cost, which it returns: with dropout, without penalties."""
        return self._model.run_exclusively(self._step, X, y, sample_weight)

    def _step(self, X: Any, y: Any, sample_weight: Any) -> float:
        runtime = self._model.runtime
        is_usual = (
            self._model.state is self._try_state and runtime.conversion is self._try_conversion
        )
        if is_usual and sample_weight is None and self._try_step:
            constants = self._constants
            cost = self._try_step(X, y, self._settings() if constants is None else constants)
            if cost is not None:
                return cost
        data = runtime.dataset(X, y, sample_weight)
        check_codes(self._model.layout, data.inputs)
        if not self._learns:
            raise ValueError("There is no parameter to train: each is in freeze, or is fixed.")
        totals = np.zeros(2)

        def take() -> Stepper:
            stepper = self._fused.stepper_for(data.cost, data.inputs)
            bounds, settings = np.array([0, data.rows], np.int64), self._settings(1 / data.rows)
            try:
                stepper.run(data, None, bounds, settings, totals=totals, is_guarded=True)
            except RiskyStepError:
                with self._undone_on_failure(data.inputs):
                    before = self._median_cost(data)
                    stepper.run(data, None, bounds, settings, totals=totals)
                    if not self._median_cost(data) <= _MOST_RISE * max(abs(before), 1):
                        raise DivergenceError("the batch's loss would explode") from None
            return stepper

        stepper = self._with_own_state("step", take)
        self._try_step = self._quick_step(stepper)
        self._try_state, self._try_conversion = self._model.state, runtime.conversion
        return data.cost.reported(float(totals[0] / totals[1]))

    def _median_cost(self, data: Dataset) -> float:
        """Returns the rows' median cost, or NaN if one is not finite. A `CustomCost` gives 0."""
        if data.cost.is_external:
            return 0
        costs = self._model.runtime.row_costs(data)
        costs = costs if data.weights is None else costs[data.weights > 0]
        return float(np.median(costs)) if np.isfinite(costs).all() else np.nan

    def _quick_step(self, stepper: Stepper) -> Callable[..., float | None] | None:
        """Returns a step that leaves all checks to the engine, unless the data needs Python's."""
        layout, output = self._model.layout, self._model.layout.output
        has_names = any(
            getattr(output, x, None) is not None for x in ("class_weight", "class_labels")
        )
        if has_names or layout.code_counts or stepper.spec.cost.name != output.engine_cost.name:
            return None
        return self._model.runtime.conversion.unchecked_step(stepper.try_step)

    def forward(self, X: Any) -> Array:
        """The linear outputs, (rows, output.width), with new dropout masks at each call.

        It changes nothing of the network. `backward` may follow.
        """
        self._forward = None
        inputs = self._model.runtime.matrix(X)
        if self._learns:
            check_codes(self._model.layout, inputs)
        if inputs.is_sparse and not self._learns:
            raise ValueError("With sparse X and every layer frozen, there is no gradient to find.")

        runtime, version = self._model.runtime, self._version()
        stepper = self._split.stepper_for(self._outer_cost, inputs)
        first_row = self._model.next_dropout_row(inputs.rows)
        outcome, outputs = stepper.native_trainer.forward(inputs.all_rows(), first_row)
        if outcome == Outcome.DIVERGED:
            raise DivergenceError("A weight, or the optimizer's state, is NaN or infinite.")
        if outcome:
            check_outcome(outcome, inputs)
        outputs = runtime.conversion.outputs(outputs)
        self._outputs = outputs.copy() if runtime.conversion.scales_targets else None
        self._forward, self._inputs = (inputs.rows, version), inputs
        return outputs

    def backward(self, d_outputs: Any) -> Array | None:
        """Takes a gradient by the last `forward`'s outputs, and returns the one by its X.

        It adds to the parameters' gradients the sum over the rows, not their mean. For a sparse X
        it returns None.
        """
        if self._forward is None:
            raise RuntimeError("backward needs a forward first, and each forward allows one.")
        (rows, version), layout = self._forward, self._model.layout
        if version != self._version():
            raise RuntimeError("The network has been updated since forward. Call forward again.")
        given = real_array("d_outputs", d_outputs)
        if given.shape != (rows, layout.width) and (given.shape, layout.width) != ((rows,), 1):
            raise ValueError(
                f"d_outputs must have the shape of forward's outputs, {(rows, layout.width)}, not "
                f"{given.shape}."
            )
        conversion, given = self._model.runtime.conversion, given.reshape(rows, -1)
        # The optimizer's state and its rate are in the units of the scaled cost.
        unit = conversion.gradient_unit
        if self._outputs is not None:
            given = conversion.output_gradient(self._outputs, given, unit)
        matrix = DenseMatrix("d_outputs", given, layout.dtype)
        outcome, by_input = self._split.native_trainer.backward(
            matrix.all_rows(), self._has_gradient
        )
        if outcome:
            check_outcome(outcome, matrix)
        self._forward, self._has_gradient = None, True
        return None if by_input is None else conversion.input_gradient(by_input, unit)

    def update(self) -> None:
        """Applies the gradients that `backward` has added up, and the penalties. It clears them."""
        if self._has_gradient and self._learns:
            self._model.run_exclusively(self._with_own_state, "update", self._apply)
        self.clear()

    def _apply(self) -> None:
        settings = self._settings() if self._constants is None else self._constants
        self._split.follow_state()
        self._split.prepare()
        outcome = self._split.native_trainer.update(settings, True)
        self.clear()
        if outcome == Outcome.RISKY and self._inputs is not None:
            with self._undone_on_failure(self._inputs):
                if self._split.native_trainer.update(settings, False):
                    raise DivergenceError("a weight would become NaN or infinite")
        elif outcome:
            raise DivergenceError("a gradient or a weight is NaN or infinite")

    @contextlib.contextmanager
    def _undone_on_failure(self, inputs: Matrix) -> Iterator[None]:
        """Encloses a step that the engine cannot prove safe, and checks its predictions."""
        model, before = self._model, Snapshot(self._model)
        try:
            yield
            outputs, output = model.runtime.all_outputs(inputs), model.layout.output
            with np.errstate(all="ignore"):
                is_real = not output.is_classifier
                if not np.isfinite(output.point_estimate(outputs) if is_real else outputs).all():
                    raise DivergenceError("the batch's predictions would overflow")
        except BaseException:
            before.restore()
            raise

    def clear(self) -> None:
        """Drops the gradients that `backward` has added up, and applies nothing."""
        self._has_gradient = False

    def _version(self) -> int:
        """Returns a number that grows whenever a step or a copy replaces the weights."""
        return self._model.state.steps + self._model.assignments

    def _settings(self, gradient_scale: float = 1.0) -> Array:
        state = self._model.state
        positions = StepPositions(_ONE_STEP + state.steps, 0, _ONE_STEP, 0.0, 0, state.starts or {})
        return self._updates.table(positions, gradient_scale)

    def _with_own_slots(self) -> State:
        """Returns the state for this optimizer. A trainer of some layers gets its own back."""
        state, own = self._model.state, self._own_state
        is_displaced = (
            own is not None and state.slots is not None and state.slot_kind != own.slot_kind
        )
        if own is None or not (is_displaced and self._updates.freeze):
            return self._model.state_with_slots(Slots.of(self._updates.rule))
        counters = own.counters.copy()
        counters[STEPS] = state.steps
        return state._replace(
            slot_kind=own.slot_kind, slots=own.slots, counters=counters, missed=own.missed
        )

    def _with_own_state(self, call: str, work: Callable[[], _Result]) -> _Result:
        """Gives the model this optimizer's state, and takes that back if no step was taken."""
        model = self._model
        before, steps = model.state, model.state.steps
        try:
            if before is not self._own_state:
                state = self._with_own_slots()
                state = self._updates.started(state.without_epoch().without_average())
                model.state = self._own_state = state
            return work()
        except BaseException as error:
            if model.state.steps == steps:
                model.state = before
            if isinstance(error, DivergenceError):
                raise DivergenceError(
                    f"Training diverged: {error}, so this {call} changed nothing. Lower the "
                    "learning rate, scale the inputs and targets, or set clip_norm. If ordinary "
                    "batches fail too, earlier steps have done the harm: go back to a copy."
                ) from None
            raise

    def __reduce__(self) -> Any:
        raise TypeError(
            "A Trainer cannot be pickled or copied. Save its network, which holds the optimizer's "
            "state, and make a new Trainer for that."
        )
