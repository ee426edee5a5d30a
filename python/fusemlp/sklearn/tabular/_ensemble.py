"""Trains one network for each fold of the rows, side by side."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import joblib
import numpy as np

from ..._core import Array
from ..._dataset import as_dataset
from ..._fit import Fit
from ..._options import Options
from ..._progress import Progress
from ..._records import from_record, to_record
from ..._threads import default_threads
from ...network import MLP


@dataclass
class Member:
    """All that a worker needs, here or on another machine."""

    net: MLP
    options: Options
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
    order = rng.permutation(len(targets))
    order = order[np.argsort(targets[order], kind="stable")]
    fold_of = np.empty(len(targets), np.intp)
    fold_of[order] = np.arange(len(targets)) % folds
    return fold_of


def _train(
    member: Member, arrays: Sequence[Any], fold_of: Array, budget: Budget, turns_left: int
) -> tuple[MLP, Array]:
    """Returns the network, and its linear outputs on the fold that it did not train on."""
    net, options = member.net, member.options
    net.threads = 1
    data = as_dataset(net, *arrays)
    held = np.flatnonzero(fold_of == member.fold)
    rest = np.flatnonzero(fold_of != member.fold)

    def after_epoch(*_: object) -> bool:
        budget.done += 1 / options.epochs
        if budget.progress is not None:
            budget.progress.show(budget.done)
        return budget.is_cancelled

    limit = None
    if budget.deadline is not None:
        limit = max((budget.deadline - time.time()) / turns_left, 1e-6)
    options = replace(options, callbacks=[after_epoch], time_limit=limit, progress=False)
    Fit(net, replace(data, subset=rest), replace(data, subset=held), options).run()
    outputs = net._runtime.values(data.inputs, subset=held)
    # The optimizer's state would triple the size of the fitted model.
    lean = from_record(MLP.__new__(MLP), *to_record(net, optimizer=False))
    return lean, outputs


def train_members(
    members: Sequence[Member],
    arrays: Sequence[Any],
    fold_of: Array,
    budget: Budget,
    n_jobs: int | None,
) -> tuple[list[MLP], Array]:
    """Trains on (inputs, targets, weights), by threads unless the user has set a joblib backend.

    Returns the networks, and each row's linear outputs from the one that held it out, or NaN.
    """
    backend, configured = joblib.parallel.get_active_backend(prefer="threads")
    if n_jobs is None:
        is_local = getattr(backend, "uses_threads", False)
        n_jobs = configured or (default_threads() if is_local else -1)
    workers = backend.effective_n_jobs(n_jobs)
    try:
        results = joblib.Parallel(n_jobs, prefer="threads", batch_size=1)(
            joblib.delayed(_train)(
                member, arrays, fold_of, budget, -((i - len(members)) // workers)
            )
            for i, member in enumerate(members)
        )
    except BaseException:
        budget.is_cancelled = True
        raise
    held_out = np.full((len(fold_of), results[0][1].shape[1]), np.nan)
    for member, (_, outputs) in zip(members, results, strict=True):
        held_out[fold_of == member.fold] = outputs
    return [net for net, _ in results], held_out
