"""All that training changes, beside the parameters.

A save may come at any moment, from a signal handler or another thread. So a state is replaced
whole, in one assignment, and only the engine writes into its arrays, a whole step at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from .._data import Array
from .slots import Slots

# The places in `State.counters`.
STEPS, UPDATES, BLENDS = range(3)


class Patience(NamedTuple):
    """The best value so far, where lower is better, and the epochs since the last gain."""

    best: float = math.inf
    waited: int = 0

    def after(self, value: float, min_delta: float) -> Patience:
        """Returns the patience after an epoch. A gain beats the last by more than `min_delta`."""
        if value < self.best - min_delta:
            return Patience(value, 0)
        return Patience(self.best, self.waited + 1)


class Plateau(NamedTuple):
    """The memory of an OnPlateau schedule."""

    monitor: str = ""
    patience: Patience = Patience()
    cuts: int = 0


class OpenEpoch(NamedTuple):
    """An epoch that has begun and not ended. A fit on the same batches goes on with it."""

    fingerprint: int | Callable[[], int]  # of the batches; a running fit works it out on demand
    first_step: int
    first_shuffle: int
    steps: int | None  # in all, where that is known
    totals: Array  # the sums of the costs and of the weights of the rows so far

    def identity(self) -> int:
        return self.fingerprint() if callable(self.fingerprint) else self.fingerprint


class MarquardtState(NamedTuple):
    """What Levenberg-Marquardt carries from step to step. A damping of 0 is yet to be chosen."""

    damping: float = 0.0
    steps: int = 0
    # A Bayesian fit has these, for each group of residuals and each group of parameters.
    variances: tuple[float, ...] = ()
    precisions: tuple[float, ...] = ()
    cost: float = (
        0.0  # after the last step, by which a later fit knows that its problem is the same
    )
    has_restarted: bool = False


class Curvature(NamedTuple):
    """A full-batch method's state, in float64, over the packed parameters that train."""

    frozen: tuple[int, ...]  # the numbers of the others
    # L-BFGS has the last steps, each with the change of the gradient as a second row.
    pairs: tuple[Array, ...] = ()
    # BFGS has a matrix, and a change that its next product will make, as `multiply_inverse` says.
    matrix: Array | None = None
    change: Array | None = None
    marquardt: MarquardtState | None = None

    def copy(self) -> Curvature:
        """Copies the matrix, which is the only part that is ever written to."""
        return self if self.matrix is None else self._replace(matrix=self.matrix.copy())


class TrainedRows(NamedTuple):
    """What a later fit needs to know of one fit's training rows, in order to hold out others."""

    probes: tuple[int, ...]  # the hashes of a few
    rows: int
    floors: tuple[float, ...]  # the lowest key of a training row: in each class, or in all


class State(NamedTuple):
    """The counters, the optimizer's state and the moving average of a model."""

    seed: int
    counters: Array
    missed: Array  # for each parameter, the optimizer's updates during which it was frozen
    epochs: int = 0  # that have ended
    shuffles: int = 0
    slot_kind: Slots = Slots()
    slots: Array | None = None  # the optimizer's, as their kind lays them out
    curvature: Curvature | None = None  # which a full-batch method has in their place
    # Under weight averaging the parameters are the average. Within an epoch, `iterate` is what
    # trains. Between epochs it is `lead` away from them, so that it follows an edit of the weights.
    iterate: Array | None = None
    lead: Array | None = None
    plateau: Plateau = Plateau()
    epoch: OpenEpoch | None = None
    # The step and the epoch at which each schedule was first used. Format 1 did not record them,
    # and then the schedules of the next call count from 0.
    starts: Mapping[str, tuple[int, int]] | None = {}
    trained_rows: tuple[TrainedRows, ...] = ()  # of the latest fits

    @property
    def steps(self) -> int:
        return self.counters.item(STEPS)

    @property
    def is_epoch_complete(self) -> bool:
        """Whether an open epoch has taken all its steps."""
        return self.epoch is not None and self.steps - self.epoch.first_step == self.epoch.steps

    @property
    def epochs_trained(self) -> int:
        return self.epochs + self.is_epoch_complete

    def without_epoch(self) -> State:
        return self if self.epoch is None else self._replace(epochs=self.epochs_trained, epoch=None)

    def without_average(self) -> State:
        if self.lead is None and self.iterate is None and not self.counters[BLENDS]:
            return self
        return self._replace(iterate=None, lead=None, counters=self._counters_without(BLENDS))

    def with_slots(self, kind: Slots, slots: Array | None) -> State:
        """Returns the state with a fresh optimizer that has these slots."""
        counters, missed = self._counters_without(UPDATES), np.zeros_like(self.missed)
        return self._replace(
            slot_kind=kind, slots=slots, curvature=None, counters=counters, missed=missed
        )

    def without_optimizer(self) -> State:
        bare = self.without_epoch().without_average().with_slots(Slots(), None)
        return bare._replace(plateau=Plateau())

    def at_rest(self, parameters: Array) -> State:
        """Returns the state of a fit that stopped in an epoch, with no reference to its data."""
        epoch = self.epoch and self.epoch._replace(fingerprint=self.epoch.identity())
        if self.iterate is None or self.lead is not None:
            return self._replace(epoch=epoch)
        with np.errstate(all="ignore"):
            return self._replace(epoch=epoch, lead=self.iterate - parameters)

    def _counters_without(self, place: int) -> Array:
        counters = self.counters.copy()
        counters[place] = 0
        return counters


def unaveraged(average: Array, iterate: Array | None, lead: Array | None, out: Array) -> Array:
    """Writes the weights that training goes on from, which follow any edit of the average."""
    if iterate is None:
        out[...] = average
        return out if lead is None else np.add(out, lead, out=out)
    is_edited = lead is not None and np.subtract(iterate, average, out=out) != lead
    out[...] = iterate
    return out if lead is None else np.add(average, lead, out=out, where=is_edited)
