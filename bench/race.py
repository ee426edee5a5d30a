"""Races training against JAX, PyTorch and scikit-learn.

python bench/race.py --data FOLDER     the seven workloads
python bench/race.py --sweep SEED      drawn shapes, worst ratios first
"""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from contenders import CONTENDERS
from timing import CORE_COUNTS, CORES, multiply_add_limit, own_process, time_epochs
from workloads import SEVEN, Workload, drawn, load

PEERS = ("jax", "torch", "sklearn")
# workload -> contender -> cores -> (microseconds a step, final loss)
Results = dict[str, dict[str, dict[int, tuple[float, float]]]]


def measure(contender: str, job: Workload, folder: Path) -> tuple[float, float]:
    X, y = load(job, folder)
    time.sleep(0.15)  # NumPy's BLAS threads spin for a while after making the data
    seconds, loss = time_epochs(CONTENDERS[contender](job, X, y))
    return seconds / (len(X) // job.batch) * 1e6, loss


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


def summary(job: Workload, result: dict[str, Any], limit: float) -> dict[str, Any]:
    """Peers count at their better number of cores, and fusemlp at its default: all of them."""
    best = {name: min(result[name].values()) for name in PEERS if name in result}
    best["fusemlp"] = result["fusemlp"][CORES]
    ours = best["fusemlp"][0]
    return {
        "name": job.name,
        "shape": job.describe(),
        "microseconds": {name: value[0] for name, value in best.items()},
        "loss": {name: value[1] for name, value in best.items()},
        "ratio": min(best[name][0] for name in best if name != "fusemlp") / ours,
        "of_limit": job.row_flops * job.batch / (ours * 1e-6) / limit,
        "over_one_core": result["fusemlp"][1][0] / ours,
        "float64": ours / result["fusemlp64"][CORES][0],
    }


def show(rows: list[dict[str, Any]], with_shapes: bool) -> None:
    names = list(rows[0]["microseconds"])
    print("Microseconds a step (final loss). Skipping zeros can pass the dense limit.")
    heads = "".join(f"{name:>19}" for name in names)
    print(f"{'':14}{heads}{'ratio':>8}{'of limit':>10}{'/ 1 core':>10}{'float64':>9}")
    for row in rows:
        times = "".join(f"{row['microseconds'][x]:11,.1f} ({row['loss'][x]:5.3f})" for x in names)
        print(
            f"{row['name']:14}{times}{row['ratio']:7.2f}x{row['of_limit']:10.0%}"
            f"{row['over_one_core']:9.2f}x{row['float64']:8.2f}x"
            + (f"  {row['shape']}" if with_shapes else "")
        )
    ratios = [row["ratio"] for row in rows]
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")


def draw_chart(rows: list[dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 0.9 + 0.35 * len(rows)), layout="constrained")
    bars = axes.barh([row["name"] for row in rows], [row["ratio"] for row in rows])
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
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--chart", type=Path, help="also draw the ratios here")
    args = parser.parse_args()

    jobs = list(SEVEN) if args.data else drawn(args.sweep, args.count)
    with own_process(CORES) as call:
        limit = call(multiply_add_limit, CORES)
    print(f"Multiply-add limit: {limit / 1e9:.0f} GFLOP/s on {CORES} cores", flush=True)
    results = race(jobs, ["fusemlp", "fusemlp64", *args.peers], args.data, args.rounds)
    rows = [summary(job, results[job.name], limit) for job in jobs]
    if not args.data:
        rows.sort(key=lambda row: row["ratio"])
    show(rows, with_shapes=not args.data)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))
    if args.chart:
        draw_chart(rows, args.chart)


if __name__ == "__main__":
    main()
