"""Trains one network for each fold of the rows, side by side."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import joblib
import numpy as np

from ..._data import Array, deal
from ..._engine import default_threads, unpinned
from ..._train import Progress
from ...network import MLP


@dataclass
class Member:
    """All that a worker needs, here or on another machine."""

    net: MLP
    settings: dict[str, Any]  # of its `fit`
    fold: int


@dataclass
class Budget:
    """What the members of one fit share. A worker in another process gets a copy."""

    deadline: float | None  # by the wall clock, which other processes share
    progress: Progress | None
    done: float = 0.0
    is_cancelled: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "progress": None}


def assign_folds(targets: Array, folds: int, rng: np.random.RandomState) -> Array:
    """Deals the rows out in order of their targets, so that each fold has all classes and sizes."""
    return deal(np.arange(len(targets)) % folds, rng.permutation(len(targets)), targets)


def _train(
    member: Member, arrays: Sequence[Any], fold_of: Array, budget: Budget, turns_left: int
) -> MLP:
    net, (inputs, targets, weights) = member.net, arrays

    def after_epoch(*_: object) -> bool:
        budget.done += 1 / member.settings["epochs"]
        if budget.progress is not None:
            budget.progress.show(budget.done)
        return budget.is_cancelled

    limit = None
    if budget.deadline is not None:
        limit = max((budget.deadline - time.time()) / turns_left, 1e-6)
    net.threads = 1
    net.fit(
        inputs,
        targets,
        sample_weight=weights,
        validation=fold_of == member.fold,
        callbacks=[after_epoch],
        time_limit=limit,
        progress=False,
        **member.settings,
    )
    net.threads = None
    net.reset_optimizer()  # whose state would triple the size of the fitted model
    return net


def train_members(
    members: Sequence[Member],
    arrays: Sequence[Any],
    fold_of: Array,
    budget: Budget,
    n_jobs: int | None,
) -> list[MLP]:
    """Trains on (inputs, targets, weights), by threads unless the user has set a joblib backend."""
    backend, _ = joblib.parallel.get_active_backend(prefer="threads")
    if n_jobs is None:
        # Asked with a preference for threads, joblib reports one job whatever the user has set.
        _, configured = joblib.parallel.get_active_backend(prefer=None)
        is_local = getattr(backend, "uses_threads", False)
        n_jobs = configured or (default_threads() if is_local else -1)
    workers = backend.effective_n_jobs(n_jobs)
    try:
        with unpinned():
            return joblib.Parallel(n_jobs, prefer="threads", batch_size=1)(
                joblib.delayed(_train)(
                    member, arrays, fold_of, budget, -((i - len(members)) // workers)
                )
                for i, member in enumerate(members)
            )
    except BaseException:
        budget.is_cancelled = True
        raise


def held_out_outputs(nets: Sequence[MLP], inputs: Array, fold_of: Array, rows: Array) -> Array:
    """The linear outputs of these rows, each from the network whose number is its fold's."""
    outputs = np.empty((len(rows), nets[0].output.width))
    for fold, net in enumerate(nets):
        if (own := fold_of[rows] == fold).any():
            outputs[own] = net.linear_outputs(inputs[rows[own]])
    return outputs
