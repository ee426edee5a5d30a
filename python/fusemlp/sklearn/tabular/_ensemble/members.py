"""Trains networks side by side."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import joblib
import numpy as np

from ...._engine import default_threads, unpinned
from ...._train import Progress
from ....callbacks import EarlyStopping
from ....errors import DivergenceError
from ....network import MLP
from ..._types import Array
from .crossfit import PredictionTrace

# Between epochs, Python takes as long as a thousand rows do. A small table is therefore repeated,
# up to so many rows, while that leaves so many epochs.
_EPOCH_ROWS, _LEAST_EPOCHS = 6000, 24
# Training on fewer rows than this, over all epochs, is too short to report on or to interrupt.
_BRIEF_ROWS = 2**20


class TrainingJob(NamedTuple):
    """With the inputs, this is all that a worker needs, here or on another machine."""

    net: MLP
    settings: dict[str, Any]  # of its `fit`
    targets: Array
    weights: Array | None
    is_held: Array
    work: float = 1.0  # in proportion to its time
    length: float = 1.0  # the share of its schedule that it runs at most
    watch: Callable[[MLP], Array] | None = None  # gives the predictions for its trace


class TrainedNetwork(NamedTuple):
    net: MLP
    length: float  # the share of its schedule that the weights have run; 0 if it diverged
    was_cut: bool  # by the time limit
    trace: PredictionTrace


@dataclass
class Budget:
    """What the members of one fit share. A worker in another process gets a copy."""

    jobs: int
    deadline: float | None  # by the wall clock, which other processes share
    progress: Progress | None  # of members, or of seconds if there is a deadline
    start: float
    done: float = 0.0
    is_cancelled: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "progress": None}

    @property
    def seconds_left(self) -> float:
        return float("inf") if self.deadline is None else self.deadline - time.time()

    def advance(self, members: float) -> None:
        self.done += members
        if self.progress is not None:
            self.progress.show(self.done if self.deadline is None else time.time() - self.start)


def count_jobs(n_jobs: int | None) -> int:
    """The default is a thread for each core, unless the user has set up joblib otherwise."""
    backend, _ = joblib.parallel.get_active_backend(prefer="threads")
    if n_jobs is None:
        # Asked with a preference for threads, joblib reports one job whatever the user has set.
        _, configured = joblib.parallel.get_active_backend(prefer=None)
        is_local = getattr(backend, "uses_threads", False)
        n_jobs = configured or (default_threads() if is_local else -1)
    return int(backend.effective_n_jobs(n_jobs))


def _data_for(member: TrainingJob, inputs: Array) -> dict[str, Any]:
    """Returns the member's rows and its number of epochs, as arguments of `fit`."""
    epochs, own = member.settings["epochs"], np.flatnonzero(~member.is_held)
    arrays = [inputs, member.targets, member.weights]
    validation: Any = member.is_held
    if (repeats := min(_EPOCH_ROWS // len(own), epochs // _LEAST_EPOCHS)) > 1:
        epochs, own = round(epochs / repeats), np.tile(own, repeats)
        arrays, validation = (
            [None if x is None else x[rows] for x in arrays] for rows in (own, member.is_held)
        )
    names = "X", "y", "sample_weight"
    validation = validation if member.is_held.any() else None
    return dict(zip(names, arrays, strict=True), validation=validation, epochs=epochs)


def _train(
    member: TrainingJob, inputs: Array, budget: Budget, time_share: float, threads: int
) -> TrainedNetwork:
    net, settings = member.net, member.settings | _data_for(member, inputs)
    epochs, is_brief = settings["epochs"], member.settings["epochs"] * len(inputs) < _BRIEF_ROWS
    last, trace = math.ceil(member.length * epochs), PredictionTrace()

    def after_epoch(*_: object) -> bool:
        if member.watch is not None and net.epochs_trained % trace.step == 0:
            trace.add(net.epochs_trained / epochs, member.watch(net))
        budget.advance(1 / epochs)
        return budget.is_cancelled or net.epochs_trained >= last

    is_watched = not is_brief or last < epochs or member.watch is not None
    stopping = EarlyStopping(patience=max(epochs // 4, 3))
    net.threads = min(threads, default_threads())
    try:
        history = net.fit(
            **settings,
            early_stopping=stopping if member.is_held.any() else False,
            callbacks=[after_epoch] * is_watched,
            time_limit=budget.deadline and max(time_share * budget.seconds_left, 1e-6),
            progress=False,
        )
        kept = history.epochs if history.best_epoch is None else history.best_epoch + 1
        was_cut = history.stopped_by == "time_limit"
    except DivergenceError:  # It keeps its best weights so far, and the race judges those.
        kept, was_cut = 0, False
    if member.watch is not None and not trace.predictions:
        trace.add(0.0, member.watch(net))
    net.threads = None
    budget.advance(1 - is_watched * net.epochs_trained / epochs)
    net.reset_optimizer()  # whose state would triple its size
    return TrainedNetwork(net, kept / epochs, was_cut, trace)


def train_networks(
    members: Sequence[TrainingJob], inputs: Array, budget: Budget, later_work: float = 0.0
) -> list[TrainedNetwork]:
    """Trains each for its share of the time that is left, of which `later_work` needs some."""
    order = sorted(range(len(members)), key=lambda index: -members[index].work)
    threads = max(budget.jobs // len(members), 1)
    calls, left = [], later_work + sum(member.work for member in members)
    for member in (members[index] for index in order):
        # Most stop early, so each may take more than its part.
        share = min(1.5 * budget.jobs * member.work / left, 1 if later_work == 0 else 0.5)
        calls.append(joblib.delayed(_train)(member, inputs, budget, share, threads))
        left -= member.work
    try:
        with unpinned():
            nets = joblib.Parallel(budget.jobs, prefer="threads", batch_size=1)(calls)
    except BaseException:
        budget.is_cancelled = True
        raise
    by_index = dict(zip(order, nets, strict=True))
    return [by_index[index] for index in range(len(members))]
