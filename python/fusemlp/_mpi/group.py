"""The ranks of a communicator, and how they agree."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .. import _checks
from .._core import Array
from .._stepper import DivergenceError
from .._threads import default_threads

_Value = TypeVar("_Value")
# On the other ranks, an error keeps its type if it is one of these.
_KINDS = (DivergenceError, KeyboardInterrupt, ValueError, TypeError, MemoryError, OSError)


class Group:
    def __init__(self, comm: Any) -> None:
        self._mpi = _checks.optional_module("mpi4py.MPI", "mpi")
        if not isinstance(comm, self._mpi.Intracomm):
            raise TypeError(f"comm must be a communicator such as MPI.COMM_WORLD, not {comm!r}.")
        self._comm = comm
        self.rank: int = comm.Get_rank()

    def gather(self, work: Callable[[], _Value]) -> list[_Value]:
        """Runs `work` on every rank, and returns all the results. If one raises, all do."""
        result = failure = None
        try:
            result = work()
        except BaseException as error:
            kind = next((x for x in _KINDS if isinstance(error, x)), RuntimeError)
            self._comm.allgather((None, (kind, f"{type(error).__name__}: {error}")))
            raise
        answers = self._comm.allgather((result, failure))
        for rank, (_, failure) in enumerate(answers):
            if failure is not None:
                raise failure[0](f"rank {rank} raised {failure[1]}")
        return [result for result, _ in answers]

    def sum(self, array: Array) -> None:
        self._comm.Allreduce(self._mpi.IN_PLACE, array)

    def copy_from_first(self, array: Array) -> None:
        self._comm.Bcast(array)

    def threads_each(self) -> int:
        """This rank's share of the cores that it has in common with others."""
        affinity = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))
        host, cores = self._mpi.Get_processor_name(), set(affinity(0))
        places = self.gather(lambda: (host, cores))
        sharers = sum(name == host and bool(cores & theirs) for name, theirs in places)
        return max(1, min(default_threads(), len(cores) // sharers))


def own_bounds(global_bounds: Array, shard_rows: list[int], rank: int) -> Array:
    """How many of this rank's rows come before each bound of the global batches.

    Each rank in turn takes its proportion, rounded down, of what the ranks before it left. So every
    batch has exactly its size, and every row is in exactly one.
    """
    left, rows_left = global_bounds, sum(shard_rows)
    for rows in shard_rows[: rank + 1]:
        taken = left * rows // rows_left if rows else np.zeros_like(left)
        left, rows_left = left - taken, rows_left - rows
    return taken
