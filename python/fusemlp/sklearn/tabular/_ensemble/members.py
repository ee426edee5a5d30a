"""Trains several networks in parallel, within a shared time limit."""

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

# Python's work between epochs takes as long as training on a thousand rows. A small table is
# therefore repeated within an epoch, up to this many rows, as long as this many epochs remain.
_EPOCH_ROWS, _LEAST_EPOCHS = 6000, 24
# A training of fewer rows than this, over all epochs, is too short to report on or to interrupt.
_BRIEF_ROWS = 2**20


class TrainingJob(NamedTuple):
    """All that a worker needs to train one network, apart from the inputs."""

    net: MLP
    settings: dict[str, Any]  # arguments of `MLP.fit`
    targets: Array
    weights: Array | None
    is_held: Array  # a mask of the rows that are held out for early stopping
    work: float = 1.0  # proportional to the time that the training takes
    length: float = 1.0  # the largest share of the epochs that may be run
    predict_held_out: Callable[[MLP], Array] | None = None  # called for the trace


class TrainedNetwork(NamedTuple):
    net: MLP
    length: float  # the share of the epochs that gave the kept weights, or 0 if it diverged
    was_cut: bool  # whether the time limit stopped the training
    trace: PredictionTrace


@dataclass
class Budget:
    """The workers, the deadline and the progress bar of a fit. Other processes get a copy."""

    workers: int
    deadline: float | None  # a `time.time()`, because other processes share that clock
    progress: Progress | None  # counts networks, or seconds if there is a deadline
    start: float
    done: float = 0.0
    is_cancelled: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "progress": None}

    @property
    def seconds_left(self) -> float:
        return float("inf") if self.deadline is None else self.deadline - time.time()

    def advance(self, networks: float) -> None:
        self.done += networks
        if self.progress is not None:
            self.progress.show(self.done if self.deadline is None else time.time() - self.start)


def count_jobs(n_jobs: int | None) -> int:
    """Returns the number of workers: by default one for each core, or as joblib is configured."""
    backend, _ = joblib.parallel.get_active_backend(prefer="threads")
    if n_jobs is None:
        # Asked with a preference for threads, joblib reports one job whatever the user has set.
        _, configured = joblib.parallel.get_active_backend(prefer=None)
        is_local = getattr(backend, "uses_threads", False)
        n_jobs = configured or (default_threads() if is_local else -1)
    return int(backend.effective_n_jobs(n_jobs))


def _data_for(job: TrainingJob, inputs: Array) -> dict[str, Any]:
    """Returns the job's rows and its number of epochs, as arguments of `MLP.fit`."""
    epochs, own = job.settings["epochs"], np.flatnonzero(~job.is_held)
    arrays = [inputs, job.targets, job.weights]
    validation: Any = job.is_held
    if (repeats := min(_EPOCH_ROWS // len(own), epochs // _LEAST_EPOCHS)) > 1:
        epochs, own = round(epochs / repeats), np.tile(own, repeats)
        arrays, validation = (
            [None if x is None else x[rows] for x in arrays] for rows in (own, job.is_held)
        )
    names = "X", "y", "sample_weight"
    validation = validation if job.is_held.any() else None
    return dict(zip(names, arrays, strict=True), validation=validation, epochs=epochs)


def _train(
    job: TrainingJob, inputs: Array, budget: Budget, time_share: float, threads: int
) -> TrainedNetwork:
    """Trains one network, for at most `time_share` of the time that is left."""
    net, settings = job.net, job.settings | _data_for(job, inputs)
    epochs, is_brief = settings["epochs"], job.settings["epochs"] * len(inputs) < _BRIEF_ROWS
    last, trace = math.ceil(job.length * epochs), PredictionTrace()

    def after_epoch(*_: object) -> bool:
        if job.predict_held_out is not None and net.epochs_trained % trace.step == 0:
            trace.add(net.epochs_trained / epochs, job.predict_held_out(net))
        budget.advance(1 / epochs)
        return budget.is_cancelled or net.epochs_trained >= last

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
    net.threads = min(budget.workers, default_threads())  # The race predicts with it from here on.
    budget.advance(1 - net.epochs_trained / epochs if has_callback else 1)
    net.reset_optimizer()  # The optimizer's state would triple the network's size.
    return TrainedNetwork(net, kept / epochs, was_cut, trace)


def train_networks(
    jobs: Sequence[TrainingJob], inputs: Array, budget: Budget, later_work: float = 0.0
) -> list[TrainedNetwork]:
    """Runs the jobs, the longest first, and returns their results in the order of `jobs`.

    Under a deadline each job gets time in proportion to its work, and some is saved for
    `later_work`.
    """
    order = sorted(range(len(jobs)), key=lambda index: -jobs[index].work)
    threads = max(budget.workers // len(jobs), 1)
    calls, left = [], later_work + sum(job.work for job in jobs)
    for job in (jobs[index] for index in order):
        # Most networks stop early, so each may take more than its proportion of the time.
        share = min(1.5 * budget.workers * job.work / left, 1 if later_work == 0 else 0.5)
        calls.append(joblib.delayed(_train)(job, inputs, budget, share, threads))
        left -= job.work
    try:
        with unpinned():
            nets = joblib.Parallel(budget.workers, prefer="threads", batch_size=1)(calls)
    except BaseException:
        budget.is_cancelled = True
        raise
    return [nets[place] for place in np.argsort(order)]
