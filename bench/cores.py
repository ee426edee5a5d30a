"""What training gains from more cores: measured up to this machine's number, and simulated beyond.

python bench/cores.py

A simulation runs a team's threads one at a time on one core, and takes the longest time between
barriers. It adds the cost of the barriers, and of the bytes that the engine's plan says cross
between cores, both as measured between two cores here. It knows nothing of memory bandwidth.
"""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import fusemlp as fm
from fusemlp._engine.loader import native
from fusemlp._engine.specs import ThreadPolicy
from report import publish
from timing import CORES, interleaved_ratios, own_process
from workloads import Workload, load

COUNTS = (2, 4, 8, 16)


def job(depth: int, width: int, batch: int, activation: str, inputs: int = 32) -> Workload:
    """Returns a workload whose epoch takes some 25 ms on one core."""
    steps = max(4, round(1.2e9 / (depth * width**2 * batch)))
    name = f"{depth} x {width:,} {activation}, batch {batch:,}"
    hidden = (width,) * depth
    return Workload(name, "normal", hidden, activation, "adam", batch, inputs, 10, steps * batch)


JOBS = (
    job(6, 128, 64, "relu"),
    job(8, 96, 48, "relu"),
    job(4, 200, 32, "relu"),
    job(5, 150, 40, "tanh", 20),
    job(10, 72, 56, "silu", 50),
    job(3, 256, 256, "relu", 256),
    job(3, 256, 256, "tanh", 256),
    job(3, 1024, 512, "relu", 1024),
    job(3, 1024, 512, "tanh", 1024),
)


class Exchange(NamedTuple):
    """The seconds of a barrier between two cores, and of each byte that crosses between them."""

    barrier: float
    byte: float

    @property
    def is_far(self) -> bool:
        """Whether the cores seem to share no cache. A virtual machine's may move at any time."""
        return self.barrier > 100e-9


def measure_exchange() -> Exchange:
    def seconds(size: int, cross: bool) -> float:
        return statistics.median(native.exchange_seconds(size, cross, 200) for _ in range(15))

    size = 2**16
    return Exchange(seconds(0, False) / 2, (seconds(size, True) - seconds(size, False)) / size)


def epochs_of(work: Workload, threads: int) -> tuple[fm.MLP, Callable[[], object]]:
    """Returns a network, and a function that trains it for an epoch."""
    X, y = load(work, Path())
    hidden = [fm.Dense(units, work.activation) for units in work.hidden]
    net = fm.MLP(work.inputs, hidden, fm.Categorical(work.classes), seed=0, threads=threads)
    # At this rate the share of zeros after a ReLU stays as it starts.
    return net, lambda: net.fit(X, y, epochs=1, batch_size=work.batch, optimizer=fm.Adam(1e-6))


def paired_epochs(work: Workload, threads: int) -> list[Callable[[], object]]:
    """Returns an epoch on one thread and one on several, once the engine has tuned itself."""
    epochs = [epochs_of(work, count)[1] for count in (1, threads)]
    time.sleep(0.15)  # NumPy's BLAS threads spin for a while after making the data
    interleaved_ratios(*epochs, 8)
    return epochs


def measured_gains(work: Workload, threads: int) -> list[tuple[Exchange, float]]:
    """Returns the gains of some short runs, during each of which the cores stayed in place."""
    epochs, found = paired_epochs(work, threads), []
    for _ in range(4):
        before, ratios = measure_exchange(), interleaved_ratios(*epochs, 4)
        if before.is_far == measure_exchange().is_far:
            found.append((before, statistics.median(ratios)))
    return found


def crowded_gain(work: Workload) -> float:
    """Returns the gain from all cores while a busy process is pinned to the last of them."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            os.sched_setaffinity(busy.pid, [max(os.sched_getaffinity(0))])
            return statistics.median(interleaved_ratios(*paired_epochs(work, CORES), 20))
        finally:
            busy.kill()


class Timing(NamedTuple):
    """A simulated epoch of one strategy, beside the seconds of an epoch on one thread."""

    alone: float
    busy: float
    barriers: float
    crossing_bytes: int


def simulate(work: Workload, threads: int) -> list[list[Timing]]:
    """Returns three timings of each strategy that uses over half of the threads."""
    native.set_thread_policy(ThreadPolicy.SIMULATED)
    (net, epoch), alone = epochs_of(work, threads), epochs_of(work, 1)[1]

    def simulated(run: Callable[[], object]) -> tuple[float, int]:
        run()  # which brings the weights back into the cache
        native.take_simulated_time()
        run()
        return native.take_simulated_time()

    def timing(team: int, crossing: int) -> Timing:
        (seconds, _), (busy, waits) = simulated(alone), simulated(epoch)
        # Each thread's arrival at a barrier moves one cache line.
        return Timing(seconds, busy, waits * team / 2, work.rows // work.batch * crossing)

    epoch()
    (trainer,) = net._model.runtime._trainers.values()
    found = []
    for number, (team, _, crossing, follows_speeds, _) in enumerate(trainer.tuning()[0]):
        if 2 * team > threads and not follows_speeds:
            native.force_strategy(number)
            found.append([timing(team, crossing) for _ in range(3)])
    return found


def simulated_gain(strategies: list[list[Timing]], exchange: Exchange) -> float:
    """Returns the gain of the best strategy, which the engine would find by timing them."""

    def gain(x: Timing) -> float:
        return x.alone / (x.busy + x.barriers * exchange.barrier + x.crossing_bytes * exchange.byte)

    return max([1.0, *(statistics.median(map(gain, timings)) for timings in strategies)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--counts", type=int, nargs="+", default=COUNTS, help="of cores")
    counts = parser.parse_args().counts
    rows: list[dict[str, Any]] = []
    runs: dict[tuple[Workload, bool, int], list[tuple[Exchange, float]]] = defaultdict(list)
    with own_process(CORES) as on_all, own_process(1) as on_one:
        for _, work, count in itertools.product(range(3), JOBS, [x for x in counts if x <= CORES]):
            for exchange, gain in on_all(measured_gains, work, count):
                runs[work, exchange.is_far, count].append((exchange, gain))
        for work in JOBS:
            crowded = on_all(crowded_gain, work)
            simulated = [x for x in counts if x == 2 or x > CORES]
            timings = {count: on_one(simulate, work, count) for count in simulated}
            for is_far in (False, True):
                found = {x: runs[work, is_far, x] for x in counts if runs[work, is_far, x]}
                if not (exchanges := [x for own in found.values() for x, _ in own]):
                    continue
                exchange = Exchange(*map(statistics.median, zip(*exchanges, strict=True)))
                for count in counts:
                    row = {"network": work.name, "is_far": is_far, "cores": count}
                    if count in found:
                        row["measured"] = statistics.median(gain for _, gain in found[count])
                    if count in timings:
                        row["simulated"] = simulated_gain(timings[count], exchange)
                    rows.append(row | exchange._asdict() | {"crowded": crowded})
    publish("cores", rows)


if __name__ == "__main__":
    main()
