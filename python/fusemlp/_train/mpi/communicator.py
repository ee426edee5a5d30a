"""The collective operations of a fit, over an mpi4py communicator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ... import _checks
from ..._data import Array
from ..._engine import cores, default_threads
from ...errors import DivergenceError
from ..fitting.ranks import Ranks

_Value = TypeVar("_Value")
# On the other ranks, an error keeps its type if it is one of these.
_KINDS = (DivergenceError, KeyboardInterrupt, ValueError, TypeError, MemoryError, OSError)
# MPI counts in 32 bits, and some implementations count bytes so.
_MESSAGE_ITEMS = 2**27


def _messages(array: Array) -> Iterator[Array]:
    return (array[first : first + _MESSAGE_ITEMS] for first in range(0, len(array), _MESSAGE_ITEMS))


class Communicator(Ranks):
    """The ranks of an mpi4py communicator."""

    is_shared = True

    def __init__(self, comm: Any) -> None:
        self._mpi = _checks.optional_module("mpi4py.MPI", "mpi")
        if not isinstance(comm, self._mpi.Intracomm):
            raise TypeError(f"comm must be a communicator such as MPI.COMM_WORLD, not {comm!r}.")
        self._comm = comm
        self.rank = comm.Get_rank()

    def gather(self, work: Callable[[], _Value]) -> list[_Value]:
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
        results: list[_Value] = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def gather_on_first(self, work: Callable[[], _Value]) -> list[_Value] | None:
        from mpi4py.util import pkl5

        result = self.run(work)
        return pkl5.Intracomm(self._comm).gather(result)

    def sum(self, array: Array) -> None:
        """Replaces each rank's array with the sum of all."""
        for message in _messages(array):
            self._comm.Allreduce(self._mpi.IN_PLACE, message)

    def copy_from_first(self, array: Array) -> None:
        """Replaces each rank's array with that of rank 0."""
        for message in _messages(array):
            self._comm.Bcast(message)

    def threads_each(self) -> int:
        """This rank's share of the cores and the CPU quota that it has in common with others."""
        host, mine, quota = self._mpi.Get_processor_name(), cores.process_cores(), cores.quota()
        places = self.gather(lambda: (host, mine, quota))
        neighbours = [(theirs, limit) for name, theirs, limit in places if name == host]
        share = cores.count_physical(mine) // sum(bool(mine & theirs) for theirs, _ in neighbours)
        if quota.group is not None:
            share = min(share, quota.cores // sum(limit == quota for _, limit in neighbours))
        return max(1, min(default_threads(), share))
