"""Starts the trainings of a fit on its workers, and collects their results."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import joblib

from ....._engine import default_threads, unpinned
from ...._workers import uses_threads
from .members import Budget, JobStatus, TrainedNetwork, TrainingJob, train_network

# Speculation fills at most this many workers. Each training takes memory, and a share of the GIL.
_MOST_SPECULATING = 16
# A wait ends after this many seconds, since Windows delivers Ctrl-C only between waits.
_WAIT_SECONDS = 0.1


class StartedJob(NamedTuple):
    """A job that is queued, running or finished."""

    future: Future[TrainedNetwork]
    status: JobStatus


class Scheduler:
    """Runs jobs on threads while the caller goes on.

    With one worker, or on a joblib backend of other processes, `start` runs its jobs to their end.
    """

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._pool = ThreadPoolExecutor(workers) if workers > 1 and uses_threads() else None
        self._started: list[StartedJob] = []
        # Workers beyond the number of cores are never idle: they take time from the others.
        self.cores = min(workers, default_threads())
        self.speculating_workers = min(self.cores, _MOST_SPECULATING) if self._pool else 0

    def unfinished(self) -> list[StartedJob]:
        """Returns the jobs that are queued or running, in the order of their start."""
        self._started = [x for x in self._started if not x.future.done()]
        return self._started

    def _submit(
        self, job: TrainingJob, status: JobStatus, share: float, threads: int
    ) -> StartedJob:
        assert self._pool is not None
        # OpenMP may pin the caller, and also a worker once that has trained on several threads.
        with unpinned():
            future = self._pool.submit(unpinned()(train_network), job, status, share, threads)
        self._started.append(started := StartedJob(future, status))
        return started

    def start(
        self, jobs: Sequence[TrainingJob], budget: Budget, later_work: float = 0.0, at_once: int = 0
    ) -> list[StartedJob]:
        """Starts the jobs, the longest first, and returns them in the order of `jobs`.

        Under a deadline each job gets time in proportion to its work, and some is saved for
        `later_work`. The cores are divided among all unfinished jobs, or at least `at_once`.
        Speculative jobs are cancelled, the latest first, if they would make these jobs wait.
        """
        active = [x.status for x in self.unfinished() if not x.status.is_cancelled]
        speculative = [x for x in reversed(active) if not x.is_needed]
        for status in speculative[: max(len(active) + len(jobs) - self.cores, 0)]:
            status.is_cancelled = True
        cores = self.workers if self._pool is None else self.cores
        threads = max(cores // max(len(jobs) + len(active), at_once, 1), 1)
        calls, left = {}, later_work + sum(job.work for job in jobs)
        for index, job in sorted(enumerate(jobs), key=lambda x: -x[1].work):
            # Most networks stop early, so each may take more than its proportion of the time.
            share = min(1.5 * self.workers * job.work / left, 1 if later_work == 0 else 0.5)
            calls[index] = job, JobStatus(budget), share, threads
            left -= job.work
        if self._pool is not None:
            started = {index: self._submit(*call) for index, call in calls.items()}
        else:
            started = {index: StartedJob(Future(), call[1]) for index, call in calls.items()}
            parallel = joblib.Parallel(self.workers, prefer="threads", batch_size=1)
            with unpinned():
                results = parallel(joblib.delayed(train_network)(*x) for x in calls.values())
            for each, result in zip(started.values(), results, strict=True):
                each.future.set_result(result)
        return [started[index] for index in range(len(jobs))]

    def speculate(self, job: TrainingJob, budget: Budget) -> StartedJob:
        """Starts a job whose result may never be needed."""
        threads = self.cores // self.speculating_workers
        return self._submit(job, JobStatus(budget, is_needed=False), 1, threads)

    def wait_for_one(self, jobs: Sequence[StartedJob]) -> None:
        """Returns when one of the jobs has finished."""
        futures = [x.future for x in jobs]
        while not wait(futures, _WAIT_SECONDS, FIRST_COMPLETED).done:
            pass

    def result(self, job: StartedJob) -> TrainedNetwork:
        """Waits for a job, and returns its result or raises its error."""
        self.wait_for_one([job])
        trained = job.future.result()
        job.status.report(1)
        return trained

    def close(self) -> None:
        """Cancels all jobs. One that is running ends with its epoch."""
        for job in self._started:
            job.status.is_cancelled = True
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
