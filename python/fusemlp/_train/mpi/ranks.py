"""The ranks of a communicator, and how they agree."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from ... import _checks
from ..._data import Array
from ..._engine import cores, default_threads
from ...errors import DivergenceError

_Value = TypeVar("_Value")
# On the other ranks, an error keeps its type if it is one of these.
_KINDS = (DivergenceError, KeyboardInterrupt, ValueError, TypeError, MemoryError, OSError)
# MPI counts in 32 bits, and some implementations count bytes so.
_MESSAGE_ITEMS = 2**27


def _messages(array: Array) -> Iterator[Array]:
    return (array[first : first + _MESSAGE_ITEMS] for first in range(0, len(array), _MESSAGE_ITEMS))


class Ranks:
    def __init__(self, comm: Any) -> None:
        self._mpi = _checks.optional_module("mpi4py.MPI", "mpi")
        if not isinstance(comm, self._mpi.Intracomm):
            raise TypeError(f"comm must be a communicator such as MPI.COMM_WORLD, not {comm!r}.")
        self._comm = comm
        self.rank: int = comm.Get_rank()

    def gather(self, work: Callable[[], _Value]) -> list[_Value]:
        """Runs `work` on every rank, and returns all the (small) results. If one raises, all do."""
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

    def run(self, work: Callable[[], _Value]) -> _Value:
        """The same, but each rank gets its own result alone."""
        results: list[_Value] = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def gather_on_first(self, work: Callable[[], _Value]) -> list[_Value] | None:
        """The same for results of any size, which only rank 0 gets."""
        from mpi4py.util import pkl5

        result = self.run(work)
        return pkl5.Intracomm(self._comm).gather(result)

    def sum(self, array: Array) -> None:
        for message in _messages(array):
            self._comm.Allreduce(self._mpi.IN_PLACE, message)

    def copy_from_first(self, array: Array) -> None:
        for message in _messages(array):
            self._comm.Bcast(message)

    def threads_each(self) -> int:
        """This rank's share of the cores and the CPU quota that it has in common with others."""
        host, mine, quota = self._mpi.Get_processor_name(), cores.process_cores(), cores.quota()
        places = self.gather(lambda: (host, mine, quota))
        neighbours = [(theirs, limit) for name, theirs, limit in places if name == host]
        share = len(mine) // sum(bool(mine & theirs) for theirs, _ in neighbours)
        if quota.group is not None:
            share = min(share, quota.cores // sum(limit == quota for _, limit in neighbours))
        return max(1, min(default_threads(), share))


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
