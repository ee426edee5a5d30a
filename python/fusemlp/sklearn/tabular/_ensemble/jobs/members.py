"""Trains one network of a fit, within its share of the time limit."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ....._engine import default_threads
from ....._train import Progress
from .....callbacks import EarlyStopping
from .....errors import DivergenceError
from .....network import MLP
from ...._types import Array
from ..crossfit import PredictionTrace

# Python's work between epochs takes as long as training on a thousand rows. A small table is
# therefore repeated within an epoch, up to this many rows, as long as this many epochs remain.
_EPOCH_ROWS, _LEAST_EPOCHS = 6000, 24
# A training of fewer rows than this, over all epochs, is too short to report on or to interrupt.
_BRIEF_ROWS = 2**20


class TrainingJob(NamedTuple):
    """All that a worker needs to train one network."""

    build: Callable[[], MLP]  # returns the new network
    settings: dict[str, Any]  # arguments of `MLP.fit`
    inputs: Array
    targets: Array
    weights: Array | None
    is_held: Array  # a mask of the rows that are held out for early stopping
    work: float = 1.0  # proportional to the time that the training takes
    length: float = 1.0  # the largest share of the epochs that may be run
    predict_held_out: Callable[[MLP], Array] | None = None  # called for the trace
    bounds: Callable[[MLP], Any] | None = None  # returns that argument of `MLP.fit`
    # This trains in place of `build` and `settings`, given the examples and when to stop.
    train: Callable[[Any, Callable[[], bool]], MLP] | None = None


class TrainedNetwork(NamedTuple):
    net: MLP
    length: float  # the share of the epochs that gave the kept weights, or 0 if it diverged
    was_cut: bool  # whether the time limit stopped the training
    trace: PredictionTrace


@dataclass
class Budget:
    """The deadline and the progress bar of a fit. Other processes get a copy."""

    deadline: float | None  # a `time.time()`, because other processes share that clock
    progress: Progress | None  # counts networks, or seconds if there is a deadline
    start: float
    done: float = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "progress": None}

    @property
    def seconds_left(self) -> float:
        return float("inf") if self.deadline is None else self.deadline - time.time()

    def advance(self, networks: float) -> None:
        self.done += networks
        if self.progress is not None:
            done = max(self.done, 0) if self.deadline is None else time.time() - self.start
            self.progress.show(done)


@dataclass
class JobStatus:
    """What a job's worker and the thread that started the job tell each other."""

    budget: Budget
    is_needed: bool = True  # False while the job is speculative
    is_cancelled: bool = False
    reported: float = 0.0  # the share of the job that the progress bar has counted

    def report(self, share: float) -> None:
        """Tells the progress bar that this share of the job is done, if the job is needed."""
        if self.is_needed and not self.is_cancelled:
            self.budget.advance(share - self.reported)
            self.reported = share


def _data_for(job: TrainingJob) -> dict[str, Any]:
    """Returns the job's rows and its number of epochs, as arguments of `MLP.fit`."""
    epochs, own = job.settings["epochs"], np.flatnonzero(~job.is_held)
    arrays = [job.inputs, job.targets, job.weights]
    validation: Any = job.is_held
    if (repeats := min(_EPOCH_ROWS // len(own), epochs // _LEAST_EPOCHS)) > 1:
        epochs, own = round(epochs / repeats), np.tile(own, repeats)
        arrays, validation = (
            [None if x is None else x[rows] for x in arrays] for rows in (own, job.is_held)
        )
    names = "X", "y", "sample_weight"
    validation = validation if job.is_held.any() else None
    return dict(zip(names, arrays, strict=True), validation=validation, epochs=epochs)


def _train_by_own_method(job: TrainingJob, status: JobStatus, time_share: float) -> TrainedNetwork:
    assert job.train is not None
    deadline, trace = time.time() + time_share * status.budget.seconds_left, PredictionTrace()
    examples = [x if x is None else x[~job.is_held] for x in (job.inputs, job.targets, job.weights)]
    net = job.train(examples, lambda: status.is_cancelled or time.time() > deadline)
    net.threads = 1
    if job.predict_held_out is not None:
        trace.add(1.0, job.predict_held_out(net))
    status.report(1)
    was_cut = time.time() > deadline
    return TrainedNetwork(net, 0.0 if was_cut and not job.is_held.any() else 1.0, was_cut, trace)


def train_network(
    job: TrainingJob, status: JobStatus, time_share: float, threads: int
) -> TrainedNetwork:
    """Trains one network, for at most `time_share` of the time that is left."""
    if job.train is not None:
        return _train_by_own_method(job, status, time_share)
    net, settings, budget = job.build(), job.settings | _data_for(job), status.budget
    is_brief = status.is_needed and job.settings["epochs"] * len(job.inputs) < _BRIEF_ROWS
    epochs = settings["epochs"]
    if job.bounds is not None:
        settings["bounds"] = job.bounds(net)
    last, trace = math.ceil(job.length * epochs), PredictionTrace()

    def after_epoch(*_: object) -> bool:
        if job.predict_held_out is not None and net.epochs_trained % trace.step == 0:
            trace.add(net.epochs_trained / epochs, job.predict_held_out(net))
        status.report(net.epochs_trained / epochs)
        return status.is_cancelled or net.epochs_trained >= last

    after_epoch.needs_noise = False  # type: ignore[attr-defined]
    has_callback = not is_brief or last < epochs or job.predict_held_out is not None
    stopping = EarlyStopping(patience=max(epochs // 4, 3))
    net.threads = min(threads, default_threads())
    try:
        history = net.fit(
            **settings,
            early_stopping=stopping if job.is_held.any() else False,
            callbacks=[after_epoch] if has_callback else [],
            time_limit=budget.deadline and max(time_share * budget.seconds_left, 1e-6),
            progress=False,
        )
        kept = history.epochs if history.best_epoch is None else history.best_epoch + 1
        was_cut = history.stopped_by == "time_limit"
    except DivergenceError:  # The network keeps its best weights so far, and is scored on those.
        kept, was_cut = 0, False
    if job.predict_held_out is not None and not trace.predictions:
        trace.add(0.0, job.predict_held_out(net))
    net.threads = 1  # The race predicts with it while other networks train.
    status.report(1)
    net.reset_optimizer()  # The optimizer's state would triple the network's size.
    return TrainedNetwork(net, kept / epochs, was_cut, trace)
