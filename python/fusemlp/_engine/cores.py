"""The cores that this process may use: its affinity mask, its CPU quota and its physical cores."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple


class Quota(NamedTuple):
    cores: int
    group: str | None = None  # This control group sets the quota.


def _read(path: str) -> list[str]:
    with open(path, encoding="ascii") as file:
        return file.read().split()


def _groups(listing: str) -> set[str]:
    """Returns the control groups that hold this process, with all their parents."""
    groups = {""}
    with contextlib.suppress(OSError, ValueError), open(listing, encoding="utf-8") as file:
        for line in file:
            _, controllers, path = line.rstrip("\n").split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                parts = path.split("/")
                groups.update("/".join(parts[: end + 1]) for end in range(len(parts)))
    return groups


@functools.cache
def quota(root: str = "/sys/fs/cgroup", listing: str = "/proc/self/cgroup") -> Quota:
    """Returns the whole cores that the tightest CPU quota allows, under cgroups v1 or v2."""
    tightest = Quota(os.cpu_count() or 1)
    for group in sorted(_groups(listing)):
        version_1 = [f"{root}/cpu{group}/cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([f"{root}{group}/cpu.max"], version_1):
            with contextlib.suppress(OSError, ValueError):
                time, period = (int(word) for file in files for word in _read(file))
                if time > 0 and max(1, time // period) < tightest.cores:
                    tightest = Quota(max(1, time // period), group)
    return tightest


def is_pinning() -> bool:
    """Returns whether an OpenMP runtime, as it loads, pins the thread that loads it to one core."""
    binding = os.environ.get("OMP_PROC_BIND", "").strip().lower()
    has_places = os.environ.get("OMP_PLACES") or os.environ.get("GOMP_CPU_AFFINITY")
    return hasattr(os, "sched_setaffinity") and binding != "false" and bool(binding or has_places)


def process_cores() -> set[int]:
    """Returns this thread's cores, and those that it had before any OpenMP runtime pinned it."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    cores = os.sched_getaffinity(0)
    if is_pinning():
        import ctypes

        from threadpoolctl import ThreadpoolController

        for runtime in ThreadpoolController().select(internal_api="openmp").lib_controllers:
            for place in range(runtime.dynlib.omp_get_num_places()):
                numbers = (ctypes.c_int * runtime.dynlib.omp_get_place_num_procs(place))()
                runtime.dynlib.omp_get_place_proc_ids(place, numbers)
                cores.update(numbers)
    return cores


def physical_cores() -> int:
    """Returns how many physical cores this process may use. Hyperthreads of one count once."""
    mask = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return _physical_cores_under(frozenset(mask))


@functools.lru_cache(maxsize=64)
def _physical_cores_under(mask: frozenset[int]) -> int:
    """Counts the cores once for each affinity mask, since that reads a file for each."""
    return count_physical(process_cores())


def count_physical(processors: Iterable[int], root: str = "/sys/devices/system/cpu") -> int:
    """Counts the cores that hold the process's logical `processors`, or those if it cannot tell."""
    if ask_system := {"darwin": _macos_cores, "win32": _windows_cores}.get(sys.platform):
        return ask_system() or len(set(processors))
    siblings = {number: str(number) for number in processors}
    for number in siblings:
        with contextlib.suppress(OSError, ValueError):
            (siblings[number],) = _read(f"{root}/cpu{number}/topology/thread_siblings_list")
    return len(set(siblings.values()))


def _macos_cores() -> int:
    import ctypes

    count, size = ctypes.c_int(), ctypes.c_size_t(4)
    ctypes.CDLL(None).sysctlbyname(
        b"hw.physicalcpu", ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return count.value


def _windows_cores() -> int:
    import ctypes

    kernel = ctypes.CDLL("kernel32")
    # Each core has a record of 48 bytes, with the mask of its logical processors at byte 32.
    records, size = ctypes.create_string_buffer(48 * 4096), ctypes.c_uint32(48 * 4096)
    kernel.GetLogicalProcessorInformationEx(0, records, ctypes.byref(size))
    masks = [mask for (mask,) in struct.iter_unpack("32xQ8x", records.raw[: size.value]) if mask]
    own, every = ctypes.c_size_t(), ctypes.c_size_t()
    kernel.GetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.byref(own), ctypes.byref(every))
    return sum(own.value == every.value or bool(mask & own.value) for mask in masks)


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """Lets this thread, and any that it starts in the block, run on all the process's cores."""
    if not is_pinning():
        yield
        return
    before = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, process_cores())
        yield
    finally:
        os.sched_setaffinity(0, before)


@functools.cache
def obey_openmp_limits(engine: Any) -> None:
    """Makes a build without OpenMP obey OpenMP's thread limits, which joblib's workers set."""
    import threadpoolctl

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api, internal_api = "openmp", "fusemlp"
        filename_prefixes, check_symbols = ("native.",), ("fusemlp_limit_threads",)

        def get_num_threads(self) -> int:
            return engine.available_threads()

        def set_num_threads(self, count: int) -> None:
            engine.limit_threads(min(count, 2**30))

        def get_version(self) -> None:
            return None

    threadpoolctl.register(Controller)
    given = (os.environ.get(x, "").split(",")[0] for x in ("OMP_NUM_THREADS", "OMP_THREAD_LIMIT"))
    counts = [int(x) for x in given if x.strip().isdecimal() and int(x) > 0]
    engine.limit_threads(min([2**30, *counts]))


@functools.lru_cache(maxsize=1)
def _blas_pools(modules: int) -> Any:
    """Finds the BLAS libraries. The result is cached until the number of `modules` changes."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


class _BlasLimit:
    """Limits BLAS to one thread for as long as any thread of the process is in the context."""

    def __init__(self) -> None:
        self._lock, self._users = threading.RLock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                pools = _blas_pools(len(sys.modules)).lib_controllers
                self._before = [(x, count) for x in pools if (count := x.get_num_threads()) != 1]
                for pool, _ in self._before:
                    pool.set_num_threads(1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            for pool, count in () if self._users else self._before:
                pool.set_num_threads(count)


_BLAS_LIMIT = _BlasLimit()


def one_blas_thread() -> contextlib.AbstractContextManager[None]:
    """Limits BLAS to one thread, since more would compete with the engine and change sums."""
    return _BLAS_LIMIT
