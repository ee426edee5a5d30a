"""The time to reach the test error of 300 epochs of Adam in JAX, on simulators without noise.

python bench/accuracy.py [--tuned] [--chart FILE]
python bench/accuracy.py --bfgs           BFGS and L-BFGS against Adam in the same time, in float64
python bench/accuracy.py --data FOLDER    SOAP against Adam on two noisy tables
python bench/accuracy.py --jacobian       the time of a Jacobian, in calls of predict
"""

from __future__ import annotations

import argparse
import itertools
import math
import statistics
from pathlib import Path
from typing import Any

import numpy as np

import accuracy_contenders as contenders
import fusemlp as fm
from accuracy_contenders import Problem, our_adam, our_run
from report import publish
from simulators import RINGING, SPECTRUM, TUNED, UNTUNED, WING
from tables import tables_in
from timing import CORES, own_process, time_calls

Points = list[tuple[float, float]]
CONTENDERS = {
    "fusemlp's SOAP": contenders.our_soap,
    "PyTorch's SOAP": contenders.torch_soap,
    "SciPy's L-BFGS": contenders.scipy_lbfgs,
}
# A contender gives up after a run of this many seconds.
MOST_SECONDS = 8


def problems(tuned: bool) -> list[Problem]:
    if tuned:
        networks = [
            ((32, 32), "tanh"),
            ((128, 128), "silu"),
            ((64, 64), "tanh"),
            ((64,) * 3, "silu"),
        ]
        return [Problem.simulated(x, *y) for x, y in zip([*TUNED, RINGING], networks, strict=True)]
    networks = [
        ((32,) * 3, "tanh"), ((48, 48), "silu"), ((64,) * 3, "tanh"), ((128,) * 3, "silu"),
        ((32, 32), "silu"), ((96, 96), "tanh"),
    ]  # fmt: skip
    return [
        Problem.simulated(x, *y) for x, y in zip([*UNTUNED, WING, SPECTRUM], networks, strict=True)
    ]


def until(name: str, problem: Problem, target: float) -> Points:
    points = []
    for seconds, error in CONTENDERS[name](problem):
        points.append((seconds, error))
        if error <= target or seconds > MOST_SECONDS:
            break
    return points


def seconds_to(points: Points, target: float) -> float:
    """Between the last two runs, on logarithmic scales. Infinite if none reached it."""
    if points[-1][1] > target:
        return math.inf
    seconds, errors = np.log(points[-2:][::-1]).T
    return float(np.exp(np.interp(np.log(target), errors, seconds)))


def race(tuned: bool, chart: Path | None) -> None:
    found: dict[str, dict[str, Any]] = {}
    with own_process(CORES) as call:
        targets = [(x, *call(contenders.jax_adam, x)) for x in problems(tuned)]
    for name in CONTENDERS:
        with own_process(CORES) as call:
            found[name] = {x.name: call(until, name, x, error) for x, _, error in targets}
    rows = []
    for x, seconds, error in targets:
        shape = "-".join(map(str, (x.X.shape[1], *x.units, x.y.shape[1])))
        times = {name: seconds_to(found[name][x.name], error) for name in CONTENDERS}
        rows += [
            {"simulator": f"{x.name}, {shape} {x.activation}", "error": error, "contender": name}
            | {"seconds": time if time < math.inf else MOST_SECONDS, "reached": time < math.inf}
            for name, time in ({"JAX's Adam": seconds} | times).items()
        ]
    publish("accuracy", rows)
    if chart:
        draw(targets, found, chart)


def draw(targets: list[Any], found: dict[str, dict[str, Points]], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(2, len(targets) // 2, figsize=(10, 5.6), layout="constrained")
    for axes, (problem, seconds, error) in zip(panels.flat, targets, strict=True):
        for name, curves in found.items():
            axes.loglog(*np.transpose(curves[problem.name]), ".-", label=name)
        axes.axhline(error, color="gray", linewidth=0.7)
        axes.plot(seconds, error, "k*", markersize=10, label="JAX Adam, 300 epochs")
        axes.set_title(problem.name, fontsize=10)
    figure.supxlabel("seconds", fontsize=10)
    figure.supylabel("test RMSE, in standard deviations", fontsize=10)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=90)


def quasi_newton(tuned: bool, seconds: float = 5.0) -> None:
    """On the networks of under 3,000 parameters, and a third of the rows."""
    ratios = []
    for whole in problems(tuned):
        if whole.network()._model.layout.count >= 3000:
            continue
        problem = whole._replace(X=whole.X[:3072], y=whole.y[:3072])
        settings = {"epochs": 10**9, "time_limit": seconds}
        errors = [
            our_run(problem, "float64", optimizer=x, **settings)[1] for x in (fm.BFGS(), fm.LBFGS())
        ]
        epochs = round(200 * seconds / our_adam(problem, 200, "float64")[0])
        taken, adam = our_adam(problem, epochs, "float64")
        ratios.append(errors[0] / adam)
        print(
            f"{problem.name:11} BFGS {errors[0]:.1e}  L-BFGS {errors[1]:.1e}  "
            f"Adam {adam:.1e} in {taken:.1f} s"
        )
    print(f"BFGS's error over Adam's, geometric mean: {statistics.geometric_mean(ratios):.3f}")


def noisy(folder: Path) -> None:
    """Each optimizer's least test error, over lengths and rates."""
    for name in ("compactiv", "computers"):
        X, y, *test = tables_in(folder)[name].split(0)
        X, y = (
            np.concatenate(x)
            for x in ((X.select_dtypes("number"), test[0].select_dtypes("number")), (y, test[1]))
        )
        problem = Problem.of(name, X, y, (64, 64), "silu")
        for kind, rates in ((fm.Adam, contenders.ADAM_RATES), (fm.SOAP, (3e-3, 1e-2, 3e-2))):
            runs = [
                our_run(problem, epochs=epochs, optimizer=kind(fm.Cosine(rate, warmup=0.02)))
                for rate, epochs in itertools.product(rates, (10, 30, 100, 300))
            ]
            seconds, error = min(runs, key=lambda run: run[1])
            print(f"{name:10} {kind.__name__}: RMSE {error:.4f} after {seconds:.2f} s")


def jacobians() -> None:
    for inputs, outputs, rows in itertools.product((4, 100), (4, 100), (1, 10_000)):
        if inputs != outputs:
            net = fm.MLP(inputs, [fm.Dense(64, "tanh")] * 2, fm.Gaussian(outputs), seed=0)
            X = np.random.default_rng(0).normal(size=(rows, inputs)).astype(np.float32)
            whole, one = (time_calls(lambda f=f, X=X: f(X)) for f in (net.jacobian, net.predict))
            print(f"{inputs:3} inputs, {outputs:3} outputs, {rows:6,} rows: {whole / one:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tuned", action="store_true")
    parser.add_argument("--chart", type=Path)
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--bfgs", action="store_true")
    task.add_argument("--data", type=Path)
    task.add_argument("--jacobian", action="store_true")
    args = parser.parse_args()
    if args.bfgs:
        quasi_newton(args.tuned)
    elif args.data:
        noisy(args.data)
    elif args.jacobian:
        jacobians()
    else:
        race(args.tuned, args.chart)


if __name__ == "__main__":
    main()
