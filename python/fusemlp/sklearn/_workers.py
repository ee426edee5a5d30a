"""How many networks an estimator trains at once, and threads for them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import joblib
from threadpoolctl import threadpool_limits

from .._engine import default_threads, unpinned

# This is `map`, or its like on several threads.
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


def uses_threads() -> bool:
    """Returns whether joblib is configured to run jobs in this process."""
    backend, _ = joblib.parallel.get_active_backend(prefer="threads")
    return bool(getattr(backend, "uses_threads", False))


def count_jobs(n_jobs: int | None) -> int:
    """Returns the number of workers: by default one for each core, or as joblib is configured."""
    backend, _ = joblib.parallel.get_active_backend(prefer="threads")
    if n_jobs is None:
        # Asked with a preference for threads, joblib reports one job whatever the user has set.
        _, configured = joblib.parallel.get_active_backend(prefer=None)
        n_jobs = configured or (default_threads() if uses_threads() else -1)
    return int(backend.effective_n_jobs(n_jobs))


@contextlib.contextmanager
def thread_map(n_jobs: int | None) -> Iterator[Map]:
    """Gives a `map` on threads. BLAS has one thread meanwhile, since more would change its sums."""
    workers = min(count_jobs(n_jobs), default_threads())
    pool = ThreadPoolExecutor(workers)

    def map_(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        with unpinned():
            results = pool.map(function, items)
        return list(results)

    with threadpool_limits(1, "blas"):
        try:
            yield map_ if workers > 1 else map
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
