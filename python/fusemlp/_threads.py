"""How many threads a model may use."""

from __future__ import annotations

import contextlib
import functools
import os

from ._core import engine

MAX_THREADS = 1024


def _read(path: str) -> list[str]:
    with open(path, encoding="ascii") as file:
        return file.read().split()


@functools.cache
def _quota(root: str = "/sys/fs/cgroup") -> int:
    """The whole cores that a container's CPU quota pays for, under either version of cgroups."""
    cores = os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for file in files for word in _read(f"{root}/{file}"))
            if quota > 0:
                cores = min(cores, max(1, quota // period))
    return cores


def default_threads() -> int:
    """The cores that this process may use now."""
    return min(_quota(), engine.available_threads())


def thread_code(threads: int | None) -> int:
    """The engine's form of the setting: a negative count is a cap on what OpenMP allows."""
    return -_quota() if threads is None else threads
