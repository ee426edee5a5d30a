"""Races training against JAX, PyTorch and scikit-learn.

python bench/race.py --data FOLDER     the seven workloads
python bench/race.py --sweep SEED      drawn shapes
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import pandas as pd

import report
from contenders import CONTENDERS
from timing import CORE_COUNTS, CORES, multiply_add_limit, own_process, time_epochs
from workloads import SEVEN, Workload, drawn, load

NAMES = {"jax": "JAX", "torch": "PyTorch", "sklearn": "scikit-learn"}
PEERS = tuple(NAMES)
# workload -> contender -> cores -> (seconds a step, final loss)
Results = dict[str, dict[str, dict[int, tuple[float, float]]]]


def measure(contender: str, job: Workload, folder: Path) -> tuple[float, float]:
    X, y = load(job, folder)
    time.sleep(0.15)  # NumPy's BLAS threads spin for a while after making the data
    seconds, loss = time_epochs(CONTENDERS[contender](job, X, y))
    return seconds / (len(X) // job.batch), loss


def race(jobs: list[Workload], contenders: list[str], folder: Path, rounds: int) -> Results:
    """Contenders take turns on each workload, so that a slow spell of the machine meets them all.

    A peer that took over 1.5 times the fastest peer's time in the first round sits out the rest.
    """
    results: Results = defaultdict(lambda: defaultdict(dict))
    entries = [(x, n) for x in contenders for n in ([CORES] if x == "fusemlp64" else CORE_COUNTS)]
    with contextlib.ExitStack() as stack:
        calls = {entry: stack.enter_context(own_process(entry[1])) for entry in entries}
        for job in jobs:
            runs = {entry: [calls[entry](measure, entry[0], job, folder)] for entry in entries}
            bar = 1.5 * min(runs[entry][0][0] for entry in entries if entry[0] in PEERS)
            for entry in entries * (rounds - 1):
                if entry[0] not in PEERS or runs[entry][0][0] < bar:
                    runs[entry].append(calls[entry](measure, entry[0], job, folder))
            for (contender, cores), values in runs.items():
                results[job.name][contender][cores] = statistics.median_high(values)
    return results


def raw_rows(jobs: list[Workload], results: Results, limit: float) -> list[dict[str, Any]]:
    return [
        {"workload": job.name, "shape": job.describe(), "flops": job.row_flops * job.batch}
        | {"limit": limit, "contender": NAMES.get(name, name), "cores": cores}
        | {"seconds": seconds, "loss": loss}
        for job in jobs
        for name, by_cores in results[job.name].items()
        for cores, (seconds, loss) in by_cores.items()
    ]


def draw_chart(rows: list[dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    ratios = report.lead(report.at_defaults(pd.DataFrame(rows), "workload"), report.PEERS)
    figure, axes = plt.subplots(figsize=(7, 0.9 + 0.35 * len(ratios)), layout="constrained")
    bars = axes.barh(ratios.index, ratios)
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("fusemlp's training speed over that of the fastest peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, help="holds mnist/, fashion-mnist/ and tabular/")
    source.add_argument("--sweep", type=int, metavar="SEED")
    parser.add_argument("--count", type=int, default=30, help="shapes in a sweep")
    parser.add_argument("--rounds", type=int, default=3, help="the median one counts")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--chart", type=Path, help="also draw the ratios here")
    args = parser.parse_args()

    jobs = list(SEVEN) if args.data else drawn(args.sweep, args.count)
    with own_process(CORES) as call:
        limit = call(multiply_add_limit, CORES)
    print(f"Multiply-add limit: {limit / 1e9:.0f} GFLOP/s on {CORES} cores", flush=True)
    results = race(jobs, ["fusemlp", "fusemlp64", *args.peers], args.data, args.rounds)
    rows = raw_rows(jobs, results, limit)
    report.publish("race" if args.data else "sweep", rows)
    if args.chart:
        draw_chart(rows, args.chart)


if __name__ == "__main__":
    main()
