"""Takes the steps of each epoch of a fit."""

from __future__ import annotations

import math
import time
import zlib
from collections.abc import Callable

import numpy as np

from ..._data import Array, Dataset
from ..._engine import (
    HeadSlice,
    Model,
    OpenEpoch,
    Optimization,
    Plateau,
    Slots,
    TrainerSpec,
    special,
    unaveraged,
)
from ...schedules import Cosine, StepPositions
from ..stepper import CALL_SECONDS, Stepper, batch_bounds, batch_count
from .chunks import Chunks
from .options import Options

# The most steps whose settings are laid out at a time.
_BLOCK_STEPS = 2**14

Fingerprint = int | Callable[[], int]


class Epochs:
    """The base class of the ways to run an epoch. It counts the steps of one call of `fit`."""

    # True if an epoch's training loss is measured at its final weights, and is not a running mean.
    has_exact_loss = False

    def __init__(self, model: Model, data: Dataset | Chunks, options: Options) -> None:
        self.model, self.data, self.options = model, data, options
        self.frozen = model.layout.frozen(options.freeze)
        if len(self.frozen) == len(model.layout.parameters):
            raise ValueError("There is no parameter to train: each is in freeze, or is fixed.")
        self.batch_norms = model.layout.live_batch_norms(self.frozen)
        self.steps_per_epoch: int | None = 1
        self.steps_done = 0
        self.rate, self.dropout_factor = math.nan, 1.0  # of the last step
        self.is_out_of_time = False
        self.emphasis: tuple[float, ...] = ()  # a factor on each head's gradient, or none
        # The data, or the last chunk that training met.
        self.latest_chunk = data if isinstance(data, Dataset) else None
        self.after_steps: Callable[[], None] = lambda: None

    def begin_fit(self) -> None:
        """Adapts the model's training state to the options."""

    def totals_of_unclosed_epoch(self) -> Array | None:
        """If an earlier call took all of an epoch's steps on this data, returns its totals."""
        return None

    def run(self, before_first_step: Callable[[Dataset], None]) -> Array | None:
        """Trains for an epoch. Returns its total cost and weight, or None if no step lowers it."""
        raise NotImplementedError

    @property
    def averages_weights(self) -> bool:
        """Whether the model's weights are a mean of those that took the steps."""
        return bool(self.options.average)

    def optimism(self, head: HeadSlice) -> Array | float | None:
        """Returns how many times larger new rows' errors are than training rows', if that is known.

        It is infinite if the fit follows its rows so closely that their errors tell nothing.
        """
        return None

    def cross_validation(self) -> list[tuple[Model, Dataset]]:
        """Returns models that were fitted alike, each with the rows that it left out; or none."""
        return []

    def end_epoch(self, plateau: Plateau) -> None:
        """Counts the epoch as ended, and stores `plateau` for an `OnPlateau` schedule."""

    def release(self) -> None:
        """Hands the engine's buffers back for the next fit, after one that did not fail."""

    def is_sound(self) -> bool:
        """After an exception, returns whether the steps so far are worth keeping."""
        return True


class MinibatchEpochs(Epochs):
    """Epochs of SGD, Adam or SOAP. One that is interrupted can be finished by a later call."""

    def __init__(self, model: Model, data: Dataset | Chunks, options: Options) -> None:
        super().__init__(model, data, options)
        if self.batch_norms and options.batch_size == 1:
            raise ValueError(
                "BatchNorm needs batches of at least 2 rows. Raise batch_size, or freeze the layer."
            )
        # With weight averaging, the average goes to the parameters and this is what trains.
        self.raw_weights = model.zeros() if options.average else None
        self.updates_sparsely = options.updates_sparsely(model.layout)
        self.rate_factors = options.factors_for(model.layout)
        self.steps_per_epoch = self._count_steps()
        self.totals = np.zeros(2)
        self._stepper: Stepper | None = None
        # The range of rows of the last block of steps, and its batch bounds.
        self._cached_block: tuple[tuple[int, int], Array] | None = None
        # The settings for that block's next passes, the soonest last.
        self._cached_settings: list[Array] = []

    def steps_for(self, rows: int) -> int:
        """Returns the steps of one pass. BatchNorm cannot use a last batch of one row."""
        return batch_count(rows, self.options.batch_size, bool(self.batch_norms))

    def _count_steps(self) -> int | None:
        """Returns the steps of an epoch. Chunks are counted only if a schedule needs that."""
        options, data = self.options, self.data
        if isinstance(data, Dataset):
            return self.steps_for(data.rows)
        if data.is_one_shot and (options.epochs > 1 or options.needs_total_steps):
            raise ValueError(
                "An iterator of chunks can be read only once, which allows epochs=1 and no Cosine "
                "schedule. Pass a list, or a function that returns a new iterator."
            )
        return sum(self.steps_for(x.rows) for x in data) if options.needs_total_steps else None

    def begin_fit(self) -> None:
        model, options = self.model, self.options
        state = options.started(model.state_with_slots(Slots.of(options.rule)))
        if options.average is None:
            state = state.without_average()
        monitor = "" if options.plateau is None else options.plateau.monitor
        if monitor != state.plateau.monitor:
            state = state._replace(plateau=Plateau(monitor))
        model.state = state
        self.optimization = self.make_optimization()

    def rank_seed(self) -> int:
        """The seed of this process's shuffling and dropout."""
        return self.model.state.seed

    def make_optimization(self) -> Optimization:
        """Says what the engine does with each step's gradient."""
        model, options = self.model, self.options
        return Optimization(
            options.engine_optimizer(model),
            gradient=model.zeros() if options.stores_gradient else None,
            average=model.parameters if options.average else None,
            average_decay=options.average or 0.0,
            touched=model.touched_mask() if self.updates_sparsely else None,
        )

    def fingerprint(self, first_chunk: Dataset) -> Fingerprint:
        """Returns a checksum of an epoch's batches.

        For a whole data set it returns a function, since the checksum is seldom needed.
        """
        batch_rows = min(self.options.batch_size, first_chunk.rows)
        batches = repr((batch_rows, self.options.shuffle, self.steps_per_epoch)).encode()

        def work_out() -> int:
            return zlib.crc32(batches, first_chunk.fingerprint())

        # A chunk must not be held, and its arrays may be filled again.
        return work_out if first_chunk is self.data else work_out()

    def _epoch_to_resume(self, fingerprint: Fingerprint) -> OpenEpoch | None:
        if (epoch := self.model.state.epoch) is None:
            return None
        is_same = epoch.identity() == (fingerprint() if callable(fingerprint) else fingerprint)
        return epoch if is_same else None

    def totals_of_unclosed_epoch(self) -> Array | None:
        if not isinstance(self.data, Dataset):
            return None
        epoch = self._epoch_to_resume(self.fingerprint(self.data))
        return None if epoch is None else epoch.totals

    def _begin_epoch(self, first_chunk: Dataset) -> int:
        """Begins an epoch. Returns the steps that it has taken, if an earlier call began it."""
        model, state, fingerprint = self.model, self.model.state, self.fingerprint(first_chunk)
        if (epoch := self._epoch_to_resume(fingerprint)) is not None:
            epoch = epoch._replace(totals=epoch.totals.copy())
        else:
            steps = self.steps_per_epoch
            epoch = OpenEpoch(fingerprint, state.steps, state.shuffles, steps, np.zeros(2))
        if self.raw_weights is not None:
            unaveraged(model.parameters, state.iterate, state.lead, self.raw_weights)
            for number in self.frozen:
                view = model.layout.parameters[number].view
                view(self.raw_weights)[...] = view(model.parameters)
        model.state = state._replace(
            epoch=epoch, shuffles=epoch.first_shuffle, iterate=self.raw_weights, lead=None
        )
        self.totals = epoch.totals
        return state.steps - epoch.first_step

    def run(self, before_first_step: Callable[[Dataset], None]) -> Array:
        to_skip = None
        for chunk in [self.data] if isinstance(self.data, Dataset) else self.data:
            if to_skip is None:
                before_first_step(chunk)
                to_skip = self._begin_epoch(chunk)
                self.steps_done += to_skip
            self.latest_chunk = chunk
            to_skip = self.train_on(chunk.as_fitted(), self._order(chunk), to_skip)
            if self.is_out_of_time:
                break
        return self.totals

    def end_epoch(self, plateau: Plateau) -> None:
        state = self.model.state
        lead = state.lead
        if lead is None and state.iterate is not None:
            lead = state.iterate - self.model.parameters
        self.model.state = state._replace(
            epochs=state.epochs + 1, epoch=None, iterate=None, lead=lead, plateau=plateau
        )

    def release(self) -> None:
        if self._stepper is not None:
            self._stepper.__exit__()

    def is_sound(self) -> bool:
        # Ctrl-C may come between a step that diverges and the error that reports it.
        trained = self.model.parameters, self.raw_weights, self.model.state.slots
        return all(x is None or np.isfinite(x).all() for x in trained)

    def _order(self, data: Dataset) -> Array | None:
        """Returns the row numbers in the order of this pass, or None for all rows in turn."""
        if not self.options.shuffle:
            return data.subset
        state = self.model.state
        order = special.shuffled(data.rows, self.rank_seed(), state.shuffles)
        self.model.state = state._replace(shuffles=state.shuffles + 1)
        return data.row_numbers(order)

    def stepper_for(self, data: Dataset, batch_rows: int) -> Stepper:
        """Returns the last stepper if it fits batches like these, and otherwise a new one."""
        spec = TrainerSpec(
            data.cost.emphasized(self.emphasis),
            batch_rows,
            data.inputs.is_sparse,
            frozen=self.frozen,
            parameters=self.raw_weights,
            updates_sparsely=self.updates_sparsely,
            rounds=self.options.rounds(self.model.layout),
            rate_factors=self.rate_factors,
        )
        # Only the cost, the rows and the sparsity can differ from those of the last batches.
        if self._stepper is None or self._stepper.spec[:3] != spec[:3]:
            self._stepper = Stepper(self.model, spec, self.optimization)
        return self._stepper

    def train_on(self, data: Dataset, order: Array | None, to_skip: int) -> int:
        """Makes one pass, less its first steps. Returns how many steps are left to skip."""
        batch_rows, steps = min(self.options.batch_size, data.rows), self.steps_for(data.rows)
        stepper = self.stepper_for(data, max(batch_rows, data.rows - (steps - 1) * batch_rows))
        for first in range(to_skip, steps, _BLOCK_STEPS):
            end = first + _BLOCK_STEPS
            block = (first * batch_rows, end * batch_rows if end < steps else data.rows)
            bounds, settings = self._steps_of(block, batch_rows)
            done = stepper.run(
                data,
                order,
                bounds,
                settings,
                totals=self.totals,
                goes_on=self._count_steps_and_check_time,
                seconds=lambda: min(CALL_SECONDS, self.options.deadline - time.monotonic()),
            )
            self.rate, *_, self.dropout_factor = settings[done - 1].tolist()
            if self.is_out_of_time:
                break
        return max(to_skip - steps, 0)

    def _steps_of(self, block: tuple[int, int], batch_rows: int) -> tuple[Array, Array]:
        """Returns the batch bounds and the settings for the next pass over a range of rows."""
        schedules = self.options.schedules
        if self._cached_block is None or self._cached_block[0] != block:
            self._cached_block = block, batch_bounds(*block, batch_rows, bool(self.batch_norms))
            self._cached_settings = []
        bounds = self._cached_block[1]
        if not self._cached_settings:
            steps, passes = len(bounds) - 1, 1
            is_epoch = isinstance(self.data, Dataset) and steps == self.steps_per_epoch
            # A cosine depends only on the fit's progress, so later epochs' values are known now.
            if is_epoch and schedules and all(type(x) is Cosine for x in schedules):
                epochs_left = self.options.epochs - self.steps_done // steps
                passes = max(min(epochs_left, _BLOCK_STEPS // steps), 1)
            table = self.next_settings(np.tile(1 / np.diff(bounds), passes))
            self._cached_settings = list(table.reshape(passes, steps, -1)[::-1])
        return bounds, self._cached_settings.pop() if schedules else self._cached_settings[0]

    def next_settings(self, gradient_scale: Array) -> Array:
        """Returns a row of settings for each of the next steps."""
        state, ahead = self.model.state, np.arange(len(gradient_scale))
        step_share = 1 / ((self.steps_per_epoch or 1) * self.options.epochs)
        progress, cuts = (self.steps_done + ahead) * step_share, state.plateau.cuts
        positions = StepPositions(
            state.steps + ahead, state.epochs, progress, step_share, cuts, state.starts or {}
        )
        return self.options.table(positions, gradient_scale)

    def _count_steps_and_check_time(self, steps: int) -> bool:
        self.steps_done += steps
        self.after_steps()
        self.is_out_of_time = time.monotonic() >= self.options.deadline
        return not self.is_out_of_time
