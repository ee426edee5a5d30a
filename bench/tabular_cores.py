"""The gain of a tabular fit from more cores, simulated from times that were measured on one.

python bench/tabular_cores.py --data FOLDER [TABLE ...]

The estimator runs unchanged, but for its pool of threads. Each job runs at once on this thread, and
its CPU time is recorded in pieces: those in the engine, and all others, which count as holding the
GIL. A simulation then plays the pieces on N cores and one GIL, and tells the estimator which jobs
have finished by when. So the estimator makes its own decisions, and pays for its wrong guesses.

A network gains nothing here from having several threads. Cores do not slow each other through
their caches or their clocks. The last columns compare the simulation with this machine's cores.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from fusemlp._engine.loader import native
from fusemlp.sklearn import TabularClassifier, TabularRegressor
from fusemlp.sklearn.tabular._ensemble.jobs import members, scheduler
from report import publish
from tables import Table, tables_in
from timing import CORES, own_process

SIMULATED_CORES = sorted({2, 4, 8, 16, CORES} - {1})
# These calls of the engine release the GIL, unless they are over in a few microseconds.
RELEASING_CALLS = (native.Trainer, "run"), (native.Evaluator, "run"), (native.Evaluator, "try_run")
# A thread that had to wait for the GIL takes about this long to wake.
WAKE_SECONDS = 30e-6
# A thread's piece of work is one of these. A job may be cancelled at the end of an epoch.
PYTHON, ENGINE, EPOCH_END = range(3)


@dataclass(eq=False)
class Thread:
    """The pieces that a job or the main thread has yet to play, as [kind, seconds]."""

    pieces: deque[list[Any]] = field(default_factory=deque)
    status: members.JobStatus | None = None
    finish: Callable[[], None] = lambda: None


class Simulation:
    """Stands in for the estimator's `ThreadPoolExecutor`, and for its `wait`."""

    def __init__(self, cores: int) -> None:
        self.cores, self.seconds, self.python_seconds = cores, 0.0, 0.0
        self.main = self.recording = Thread()
        self.jobs: list[Thread] = []  # The first `cores` of them have a worker.
        self.gil_queue: list[Thread] = []  # The first holds the GIL.
        self.mark = time.thread_time()

    def record(self, kind: int) -> None:
        """Ends the piece of work that is being timed."""
        seconds = time.thread_time() - self.mark
        self.recording.pieces.append([kind, seconds])
        self.python_seconds += seconds * (kind != ENGINE)
        self.mark = time.thread_time()

    def _step(self) -> None:
        """Advances the clock to the end of the next piece."""
        live = [x for x in (self.main, *self.jobs[: self.cores]) if x.pieces]
        for thread in live:
            if thread.pieces[0][0] != ENGINE and thread not in self.gil_queue:
                thread.pieces[0][1] += WAKE_SECONDS if self.gil_queue else 0
                self.gil_queue.append(thread)
        running = [x for x in live if x.pieces[0][0] == ENGINE] + self.gil_queue[:1]
        work = min(x.pieces[0][1] for x in running)
        self.seconds += work * max(len(running) / self.cores, 1)
        for thread in running:
            thread.pieces[0][1] -= work
            if thread.pieces[0][1] > 0:
                continue
            kind, _ = thread.pieces.popleft()
            if kind == EPOCH_END and thread.status and thread.status.is_cancelled:
                thread.pieces = deque([thread.pieces[-1]])
            if kind != ENGINE and (not thread.pieces or thread.pieces[0][0] == ENGINE):
                self.gil_queue.remove(thread)
            if not thread.pieces and thread is not self.main:
                self.jobs.remove(thread)
                thread.finish()

    def play(self, until: Callable[[], object] = lambda: True) -> None:
        """Plays what the main thread has done so far, and then waits for the condition."""
        self.record(PYTHON)
        while self.main.pieces or not until():
            self._step()
        self.mark = time.thread_time()

    def submit(self, train: Callable[..., Any], job: Any, status: Any, *rest: Any) -> Future[Any]:
        self.play()
        future: Future[Any] = Future()
        self.recording = thread = Thread(status=status)
        thread.finish = functools.partial(future.set_result, train(job, status, *rest))
        self.record(PYTHON)
        self.recording = self.main
        self.jobs.append(thread)
        return future

    def wait(self, futures: list[Future[Any]], *_: Any) -> Any:
        self.play(lambda: any(x.done() for x in futures))
        return SimpleNamespace(done=True)

    def shutdown(self, **_: Any) -> None:
        """Does nothing, since the fit does not wait for its cancelled jobs."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        def marked(call: Callable[..., Any], kind: int) -> Callable[..., Any]:
            def timed(*arguments: Any, **options: Any) -> Any:
                self.record(PYTHON)
                result = call(*arguments, **options)
                self.record(kind)
                return result

            return timed

        replacements = [
            *((x, name, marked(getattr(x, name), ENGINE)) for x, name in RELEASING_CALLS),
            (members.JobStatus, "report", marked(members.JobStatus.report, EPOCH_END)),
            (scheduler, "ThreadPoolExecutor", lambda _: self),
            (scheduler, "wait", self.wait),
            (scheduler, "default_threads", lambda: self.cores),
        ]
        with contextlib.ExitStack() as stack:
            for replacement in replacements:
                stack.enter_context(mock.patch.object(*replacement))
            self.mark = time.thread_time()
            yield
            self.play()


def fitter(table: Table, rows: int, seed: int) -> Callable[[int], object]:
    """Returns a function that fits the table with a given `n_jobs`."""
    warnings.simplefilter("ignore")
    X, y, *_ = table.split(seed, rows)
    kind = TabularClassifier if table.is_class else TabularRegressor
    kind(2, epochs=1, n_jobs=1, progress=False).fit(X[:500], y[:500])  # This loads the modules.
    return lambda n_jobs: kind(n_jobs=n_jobs, random_state=seed, progress=False).fit(X, y)


def simulate(table: Table, rows: int, seed: int, counts: list[int]) -> dict[str, float]:
    """Returns the seconds of a fit on one core and on each count, and its share in Python."""
    fit, seconds = fitter(table, rows, seed), {}
    for cores in (1, *counts):
        with (simulation := Simulation(cores)).installed():
            fit(cores)
        seconds[str(cores)] = simulation.seconds
        seconds.setdefault("python", simulation.python_seconds / simulation.seconds)
    return seconds


def measure(table: Table, rows: int, seed: int) -> float:
    """Returns the seconds of a real fit on all cores, at the better of two tries."""
    fit, times = fitter(table, rows, seed), []
    for _ in range(2):
        start = time.perf_counter()
        fit(CORES)
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="TABLE")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--rows", type=int, default=100_000, help="the most to use of a table")
    parser.add_argument("--cores", type=int, nargs="+", default=SIMULATED_CORES)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    reported = tables_in(args.data)
    tables, results = tables_in(args.data, tuned=True) | reported, []
    counts = sorted({*args.cores, CORES} - {1})
    with own_process(1) as on_one, own_process(CORES) as on_all:
        for name in args.names or reported:
            case = tables[name], args.rows, args.seed
            seconds = on_one(simulate, *case, counts)
            real = {"real_cores": CORES, "real": on_all(measure, *case)}
            results.append({"table": name} | seconds | real)
    publish("tabular_cores", results)


if __name__ == "__main__":
    main()
