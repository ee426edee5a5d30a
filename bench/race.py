"""Races training against JAX, PyTorch and scikit-learn.

python bench/race.py --data FOLDER           the seven workloads
python bench/race.py --sweep SEED            drawn shapes of every size
python bench/race.py --wide SEED             drawn shapes of 256 to 2,048 units, on all cores
python bench/race.py --sweep SEED --alone    fusemlp's int16 against its float32, with no peers
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

import report
from contenders import CONTENDERS
from timing import (
    CORE_COUNTS,
    CORES,
    interleaved_ratios,
    multiply_add_limit,
    own_process,
    time_epochs,
)
from workloads import SEVEN, Workload, drawn, drawn_wide, load

PEERS = {
    "jax": "JAX",
    "jax-bf16": "JAX bfloat16",
    "torch": "PyTorch",
    "torch-bf16": "PyTorch bfloat16",
    "torch-compiled": "PyTorch compiled",
    "torch-bf16-compiled": "PyTorch bfloat16 compiled",
    "sklearn": "scikit-learn",
}
NAMES = PEERS | {"fusemlp-int16": report.INT16}
# Compiling takes seconds for each shape, so these run on one number of cores, as fusemlp does.
ON_ALL_CORES = ("fusemlp", "fusemlp64", "fusemlp-int16", "torch-compiled", "torch-bf16-compiled")
PROBE = Workload("probe", "normal", (512, 512), "relu", "sgd", 256, 512, 10, rows=256)
# workload -> contender -> cores -> (seconds a step, final loss)
Results = dict[str, dict[str, dict[int, tuple[float, float]]]]


def measure(contender: str, job: Workload, folder: Path) -> tuple[float, float]:
    X, y = load(job, folder)
    time.sleep(0.15)  # NumPy's BLAS threads spin for a while after making the data
    seconds, loss = time_epochs(CONTENDERS[contender](job, X, y))
    return seconds / (len(X) // job.batch), loss


def without_slow_bfloat16(peers: list[str]) -> list[str]:
    """Drops a library's bfloat16 if it takes over 3 times as long as its float32 on a small job.

    That happens on processors without bfloat16 instructions, where the race would take hours.
    """
    for library in sorted({x.split("-")[0] for x in peers if "bf16" in x}):
        with own_process(CORES) as call:
            full, half = (call(measure, x, PROBE, Path())[0] for x in (library, f"{library}-bf16"))
        if half > 3 * full:
            print(f"{NAMES[library]}'s bfloat16 is left out: {half / full:.0f} times as slow here")
            peers = [x for x in peers if not x.startswith(f"{library}-bf16")]
    return peers


def race(
    jobs: list[Any], entries: list[tuple[str, int]], timer: Callable[..., Any], rounds: int
) -> Results:
    """Contenders take turns on each workload, so that a slow spell of the machine meets them all.

    Each entry is a contender and its number of cores. A peer that took over 1.5 times the fastest
    peer's time in the first round sits out the rest. timer(contender, job) gives the seconds of a
    step and the final loss.
    """
    results: Results = defaultdict(lambda: defaultdict(dict))
    with contextlib.ExitStack() as stack:
        calls = {entry: stack.enter_context(own_process(entry[1])) for entry in entries}
        for job in jobs:
            runs = {entry: [calls[entry](timer, entry[0], job)] for entry in entries}
            bar = 1.5 * min(runs[entry][0][0] for entry in entries if entry[0] in PEERS)
            for entry in entries * (rounds - 1):
                if entry[0] not in PEERS or runs[entry][0][0] < bar:
                    runs[entry].append(calls[entry](timer, entry[0], job))
            for (contender, cores), values in runs.items():
                results[job.name][contender][cores] = statistics.median_high(values)
    return results


def raw_rows(jobs: list[Workload], results: Results, limit: float) -> list[dict[str, Any]]:
    return [
        {"workload": job.name, "shape": job.describe(), "flops": job.row_flops * job.batch}
        | {
            "activation": job.activation,
            "limit": limit,
            "contender": NAMES.get(name, name),
            "cores": cores,
        }
        | {"seconds": seconds, "loss": loss}
        for job in jobs
        for name, by_cores in results[job.name].items()
        for cores, (seconds, loss) in by_cores.items()
    ]


def compare_precisions(job: Workload, folder: Path, rounds: int) -> dict[str, Any]:
    """Returns the median speed of int16 over float32's, and the median's 95% confidence interval.

    Each round times 8 pairs of epochs on new networks, since a network's place in memory can
    change its speed by a few percent.
    """
    X, y = load(job, folder)
    time.sleep(0.15)  # NumPy's BLAS threads spin for a while after making the data
    ratios: list[float] = []
    for _ in range(rounds):
        floats, integers = (CONTENDERS[x](job, X, y) for x in ("fusemlp", "fusemlp-int16"))
        ratios += interleaved_ratios(floats.__next__, integers.__next__, 8)
    ratios.sort()
    # The number of ratios below the true median is binomial.
    rank = max(0, int(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios))) - 1)
    row = {"shape": job.describe(), "ratio": statistics.median(ratios)}
    return row | {"low": ratios[rank], "high": ratios[-1 - rank]}


def draw_chart(rows: list[dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    table = report.at_defaults(pd.DataFrame(rows), "workload")
    ratios = pd.DataFrame({x: report.lead(table, report.PEERS, y) for x, y in report.OURS.items()})
    figure, axes = plt.subplots(figsize=(7, 0.9 + 0.5 * len(ratios)), layout="constrained")
    ratios.plot.barh(ax=axes, width=0.8, ylabel="")
    for bars in axes.containers:
        axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("fusemlp's training speed over that of the fastest peer at any precision")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, help="holds mnist/, fashion-mnist/ and tabular/")
    source.add_argument("--sweep", type=int, metavar="SEED")
    source.add_argument("--wide", type=int, metavar="SEED")
    parser.add_argument("--count", type=int, help="shapes to draw: 30, or 12 with --wide")
    parser.add_argument("--rounds", type=int, help="the median counts: 3, or 12 with --alone")
    against = parser.add_mutually_exclusive_group()
    against.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    against.add_argument("--alone", action="store_true", help="int16 against float32")
    parser.add_argument("--chart", type=Path, help="also draw the ratios here")
    args = parser.parse_args()

    if args.data:
        name, jobs = "race", list(SEVEN)
    elif args.wide is None:
        name, jobs = "sweep", drawn(args.sweep, args.count or 30)
    else:
        name, jobs = "wide", drawn_wide(args.wide, args.count or 12)
    with own_process(CORES) as call:
        if args.alone:
            rows = [call(compare_precisions, x, args.data, args.rounds or 12) for x in jobs]
            report.publish("int16_sweep", rows)
            return
        limit = call(multiply_add_limit, CORES)
    print(f"Multiply-add limit: {limit / 1e9:.0f} GFLOP/s on {CORES} cores", flush=True)
    ours = [x for x in ON_ALL_CORES if x not in PEERS and (name, x) != ("wide", "fusemlp64")]
    entries = [
        (x, cores)
        for x in (*ours, *without_slow_bfloat16(args.peers))
        for cores in ([CORES] if name == "wide" or x in ON_ALL_CORES else CORE_COUNTS)
    ]
    timer = functools.partial(measure, folder=args.data)
    rows = raw_rows(jobs, race(jobs, entries, timer, args.rounds or 3), limit)
    report.publish(name, rows)
    if args.chart:
        draw_chart(rows, args.chart)


if __name__ == "__main__":
    main()
