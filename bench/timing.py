"""How the benchmarks take their times."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

CORES = len(os.sched_getaffinity(0))
CORE_COUNTS = sorted({1, CORES})


@contextlib.contextmanager
def own_process(cores: int) -> Iterator[Callable[..., Any]]:
    """Yields call(function, *arguments), which runs in one new process on that many cores."""
    # These would hold NumPy's BLAS to older kernels.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    mine = os.sched_getaffinity(0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        # The process inherits the mask, so that each library sizes its thread pool to it.
        os.sched_setaffinity(0, sorted(mine)[:cores])
        pool.submit(int).result()
        os.sched_setaffinity(0, mine)
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def time_epochs(epochs: Iterator[float], count: int = 6) -> tuple[float, float]:
    """The median seconds of all epochs but the first, which may compile, and the last loss."""
    times = []
    for _ in range(count):
        start = time.perf_counter()
        loss = next(epochs)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]), loss


def time_calls(call: Callable[[], object], seconds: float = 0.3) -> float:
    """The median seconds of a call, over groups of calls that take about 10 ms each."""
    call()
    start = time.perf_counter()
    call()
    repeats = max(1, int(0.01 / (time.perf_counter() - start)))
    times: list[float] = []
    while len(times) < 3 or sum(times) * repeats < seconds:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times)


def interleaved_ratios(
    first: Callable[[], object], second: Callable[[], object], pairs: int
) -> list[float]:
    """Returns the time of `first` over that of `second`, for each of `pairs` pairs of calls.

    The two take turns to go first, so that a drift in the machine's speed favours neither.
    """
    ratios = []
    for pair in range(pairs + 1):
        seconds = [0.0, 0.0]
        for index in (pair % 2, 1 - pair % 2):
            start = time.perf_counter()
            (first, second)[index]()
            seconds[index] = time.perf_counter() - start
        ratios.append(seconds[0] / seconds[1])
    return ratios[1:]  # The first pair warms up.


def instructions_in_use() -> str:
    """Names this process's engine, and whether its integer products use fused dot products."""
    from fusemlp._engine import loader

    is_fused = loader.native.uses_fused_dots()
    names = {
        "avx512": ("AVX-512 without VNNI", "AVX-512 VNNI"),
        "avx2": ("AVX2 without VNNI", "AVX2 and AVX-VNNI"),
    }
    engine = f"the {loader.instruction_set} engine"
    return names.get(loader.instruction_set, (engine, f"{engine} and DotProd"))[is_fused]


def multiply_add_limit(cores: int) -> float:
    """In float32 operations a second: the best of several tries."""
    from fusemlp._engine.loader import native

    return max(native.multiply_add_rate(cores, 10**7) for _ in range(7))
