"""Data-parallel training over mpi4py. Importing this package does not start MPI."""

from __future__ import annotations

import atexit
import functools
import sys

# MPICH's, Open MPI's and Slurm's launchers set one of these.
LAUNCHER_VARIABLES = frozenset({"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"})


def _abort_if_failed() -> None:
    # Python records an uncaught exception before it calls sys.excepthook, whoever has set that. A
    # prompt or a test runner records others, but goes on after them.
    trace = getattr(sys, "last_traceback", None)
    has_failed = trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    if has_failed and "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(sys.last_value)


@functools.cache
def abort_job_on_uncaught_exception() -> None:
    """Aborts the job if a rank ends with an exception, since the others would wait for ever."""
    atexit.register(_abort_if_failed)
