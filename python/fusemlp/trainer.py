"""Training one step at a time, for loops of your own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ._data import Array, Cost, DenseMatrix, as_dataset, real_array
from ._engine import SLOTS, State
from ._train import Follower, Stepper, Updates, check_outcome
from .errors import DivergenceError
from .network import MLP
from .optimizers import Adam, Optimizer
from .schedules import Clock, Schedule, Setting

_Result = TypeVar("_Result")
_ONE_STEP = np.zeros(1, np.int64)


class Trainer:
    """Takes the steps that `fit` takes, on batches that you choose.

    `step` trains on the output's own cost. `forward`, `backward` and `update` train on a gradient
    from anywhere, so that networks can be chained. The optimizer's state lives with the network,
    and is saved with it. A call that raises leaves the network as it was.

    Parameters
    ----------
    net : MLP
    optimizer : SGD or Adam
        A setting may be a number, `Exponential` or a function of `net.steps_trained`.
    l1, l2, weight_decay, clip_norm, max_norm, freeze
        As for `MLP.fit`. With every layer frozen, `backward` gives only the gradient by the input.
    """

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
    ) -> None:
        if not isinstance(net, MLP):
            raise TypeError(f"Trainer needs an MLP, not {type(net).__name__}.")
        self._net, self._model = net, net._model
        self._updates = Updates(
            optimizer=optimizer,
            l1=l1,
            l2=l2,
            weight_decay=weight_decay,
            clip_norm=clip_norm,
            max_norm=max_norm,
            freeze=freeze,
        )
        for setting in self._updates.schedules:
            if isinstance(setting, Schedule) and not setting.goes_by_steps:
                raise ValueError(
                    f"{type(setting).__name__} follows the epochs of fit, and a Trainer has none. "
                    "Pass a function of the step instead."
                )
        self._frozen = self._model.layout.frozen(self._updates.freeze)
        self._learns = len(self._frozen) < len(self._model.layout.parameters)
        self._constants = None if self._updates.schedules else self._settings()
        self._fused = Follower(self._model, self._updates, self._frozen, is_split=False)
        self._split = Follower(self._model, self._updates, self._frozen, is_split=True)
        self._outer_cost = Cost("", self._model.layout.width)
        self._own_state: State | None = None  # the last that was made to fit this optimizer
        # The short way to a step, which holds while the model has this state.
        self._try_step: Callable[..., float | None] | None = None
        self._try_state: State | None = None
        self._forward: tuple[int, int] | None = None  # its rows, and the steps before it
        self._rows_summed = 0  # into the gradient

    @property
    def net(self) -> MLP:
        return self._net

    def step(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """One update on a batch's mean cost, which it returns: with dropout, without penalties."""
        if self._model.state is self._try_state and sample_weight is None and self._try_step:
            constants = self._constants
            cost = self._try_step(X, y, self._settings() if constants is None else constants)
            if cost is not None:
                return cost
        data = as_dataset(self._model.layout, X, y, sample_weight)
        if not self._learns:
            raise ValueError("freeze leaves no parameter to train.")
        totals, settings = np.zeros(2), self._settings(1 / data.rows)

        def take() -> Stepper:
            stepper = self._fused.stepper_for(data.cost, data.inputs)
            bounds = np.array([0, data.rows], np.int64)
            stepper.run(data, None, bounds, settings, totals=totals, is_short=True)
            return stepper

        stepper = self._with_own_state("step", take)
        output = self._model.layout.output
        is_plain = data.cost == output._cost and getattr(output, "class_weight", None) is None
        self._try_step = stepper.trainer.try_step if is_plain else None
        self._try_state = self._model.state
        return float(totals[0] / totals[1])

    def forward(self, X: Any) -> Array:
        """The linear outputs, (rows, output.width), with dropout on. `backward` may follow."""
        self._forward = None
        inputs = self._model.runtime.matrix(X)
        if inputs.is_sparse and not self._learns:
            raise ValueError("With sparse X and every layer frozen, there is no gradient to find.")

        def run() -> Array:
            trainer = self._split.stepper_for(self._outer_cost, inputs).trainer
            outcome, outputs = trainer.forward(inputs.all_rows(), self._rows_summed)
            if outcome:
                check_outcome(outcome, inputs)
            return outputs

        outputs = self._with_own_state("forward", run)
        self._forward = inputs.rows, self._model.state.steps
        return outputs

    def backward(self, d_outputs: Any) -> Array | None:
        """Takes a gradient by the last `forward`'s outputs, and returns the one by its X.

        It adds to the parameters' gradients the sum over the rows, not their mean. For a sparse X
        it returns None.
        """
        if self._forward is None:
            raise RuntimeError("backward needs a forward first, and each forward allows one.")
        (rows, steps), layout = self._forward, self._model.layout
        if steps != self._model.state.steps:
            raise RuntimeError("The network has been updated since forward. Call forward again.")
        given = real_array("d_outputs", d_outputs)
        if given.shape != (rows, layout.width) and (given.shape, layout.width) != ((rows,), 1):
            raise ValueError(
                f"d_outputs must have the shape of forward's outputs, {(rows, layout.width)}, not "
                f"{given.shape}."
            )
        matrix = DenseMatrix("d_outputs", given.reshape(rows, -1), layout.dtype)
        outcome, by_input = self._split.trainer.backward(matrix.all_rows(), self._rows_summed > 0)
        if outcome:
            check_outcome(outcome, matrix)
        self._forward, self._rows_summed = None, self._rows_summed + rows
        return by_input

    def update(self) -> None:
        """Applies the gradients that `backward` has added up, and the penalties. It clears them."""
        if self._rows_summed and self._learns:
            self._with_own_state("update", self._apply)
        self.clear()

    def _apply(self) -> None:
        settings = self._settings() if self._constants is None else self._constants
        self._split.follow_state()
        if self._split.trainer.update(settings):
            self.clear()
            raise DivergenceError("a gradient is NaN or infinite")

    def clear(self) -> None:
        """Drops the gradients that `backward` has added up, and applies nothing."""
        self._rows_summed = 0

    def _settings(self, gradient_scale: float = 1.0) -> Array:
        step = _ONE_STEP + self._model.state.steps
        return self._updates.table(Clock(step, 0, _ONE_STEP, 0.0, 0), gradient_scale)

    def _with_own_state(self, call: str, work: Callable[[], _Result]) -> _Result:
        """Gives the model this optimizer's state, and takes that back if no step was taken."""
        model = self._model
        if model.is_training:
            raise RuntimeError("This model is being fitted. Train a copy, or wait.")
        before, steps = model.state, model.state.steps
        try:
            if self._learns and before is not self._own_state:
                state = model.state_with_slots(SLOTS[self._updates.rule.name])
                model.state = self._own_state = state.without_epoch().without_average()
            return work()
        except BaseException as error:
            if model.state.steps == steps:
                model.state = before
            if isinstance(error, DivergenceError):
                raise DivergenceError(
                    f"Training diverged: {error}, so this {call} changed nothing. Lower the "
                    "learning rate, scale the inputs and targets, or set clip_norm."
                ) from None
            raise

    def __reduce__(self) -> Any:
        raise TypeError(
            "A Trainer cannot be pickled or copied. Save its network, which holds the optimizer's "
            "state, and make a new Trainer for that."
        )
