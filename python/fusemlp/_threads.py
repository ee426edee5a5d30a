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


def _groups(listing: str) -> set[str]:
    """The control groups that hold this process, with all their parents."""
    groups = {""}
    with contextlib.suppress(OSError, ValueError), open(listing, encoding="utf-8") as file:
        for line in file:
            _, controllers, path = line.rstrip("\n").split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                parts = path.split("/")
                groups.update("/".join(parts[: end + 1]) for end in range(len(parts)))
    return groups


@functools.cache
def _quota(root: str = "/sys/fs/cgroup", listing: str = "/proc/self/cgroup") -> int:
    """The whole cores that the tightest CPU quota pays for, under either version of cgroups."""
    cores = os.cpu_count() or 1
    for group in _groups(listing):
        version_1 = [f"{root}/cpu{group}/cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([f"{root}{group}/cpu.max"], version_1):
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(word) for file in files for word in _read(file))
                if quota > 0:
                    cores = min(cores, max(1, quota // period))
    return cores


def default_threads() -> int:
    """The cores that this process may use now."""
    return min(_quota(), engine.available_threads())


def thread_code(threads: int | None) -> int:
    """The engine's form of the setting: a negative count is a cap on what OpenMP allows."""
    return -_quota() if threads is None else threads
