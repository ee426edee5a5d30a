"""Data-parallel training over mpi4py. Importing this package does not start MPI."""

from __future__ import annotations

import functools
import sys
from typing import Any

# MPICH's, Open MPI's and Slurm's launchers set one of these.
LAUNCHER_VARIABLES = frozenset({"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"})


@functools.cache
def abort_job_on_uncaught_exception() -> None:
    """Otherwise a rank that fails waits in MPI_Finalize while the others wait for it, for ever."""
    earlier = sys.excepthook

    def hook(*exception: Any) -> None:
        earlier(*exception)
        if "mpi4py.MPI" in sys.modules:
            from mpi4py.run import set_abort_status

            set_abort_status(exception[1])

    sys.excepthook = hook
