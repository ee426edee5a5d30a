"""What training gains from more cores: measured up to this machine's number, and simulated beyond.

python bench/cores.py

A simulation runs a team's threads one at a time on one core, and takes the longest time between
barriers. It adds the cost of the barriers, and of the bytes that the engine's plan says cross
between cores, both as measured between two cores here. It knows nothing of memory bandwidth.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import time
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


def measured_gain(work: Workload, threads: int) -> float:
    one, many = (epochs_of(work, count)[1] for count in (1, threads))
    time.sleep(0.15)  # NumPy's BLAS threads spin for a while after making the data
    return statistics.median(interleaved_ratios(one, many, 40)[10:])


def crowded_gain(work: Workload) -> float:
    """Returns the gain from all cores while a busy process is pinned to the last of them."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            os.sched_setaffinity(busy.pid, [max(os.sched_getaffinity(0))])
            return measured_gain(work, CORES)
        finally:
            busy.kill()


def simulated_gain(work: Workload, threads: int, exchange: Exchange) -> float:
    """Returns the gain of the best strategy, which the engine would find by timing them."""
    native.set_thread_policy(ThreadPolicy.SIMULATED)
    (net, epoch), alone = epochs_of(work, threads), epochs_of(work, 1)[1]
    steps = work.rows // work.batch

    def seconds(run: Callable[[], object], team: int = 1, crossing: int = 0) -> float:
        run()  # which brings the weights back into the cache
        native.take_simulated_time()
        run()
        busy, waits = native.take_simulated_time()
        # Each thread's arrival at a barrier moves one cache line.
        return busy + waits * exchange.barrier * team / 2 + steps * crossing * exchange.byte

    epoch()
    (trainer,) = net._model.runtime._trainers.values()
    gains = [1.0]
    for number, (team, _, crossing, follows_speeds) in enumerate(trainer.tuning()[0]):
        if 2 * team > threads and not follows_speeds:
            native.force_strategy(number)
            ratios = [seconds(alone) / seconds(epoch, team, crossing) for _ in range(3)]
            gains.append(statistics.median(ratios))
    return max(gains)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--counts", type=int, nargs="+", default=COUNTS, help="of cores")
    counts = parser.parse_args().counts
    rows: list[dict[str, Any]] = []
    with own_process(CORES) as on_all, own_process(1) as on_one:
        for work in JOBS:
            exchange = on_all(measure_exchange)
            for count in counts:
                row = {"network": work.name, "cores": count} | exchange._asdict()
                if count <= CORES:
                    row["measured"] = on_all(measured_gain, work, count)
                if count == CORES:
                    row["crowded"] = on_all(crowded_gain, work)
                if count == 2 or count > CORES:
                    row["simulated"] = on_one(simulated_gain, work, count, exchange)
                rows.append(row)
    publish("cores", rows)


if __name__ == "__main__":
    main()
