"""Races fusemlp.sklearn against scikit-learn's own perceptrons, through the same calls.

python bench/estimators.py --data FOLDER
"""

from __future__ import annotations

import argparse
import functools
import importlib
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from contenders import estimator_settings
from report import publish
from timing import CORE_COUNTS, CORES, own_process, time_calls, time_epochs
from workloads import SEVEN, Workload, load

OURS, THEIRS = "fusemlp.sklearn", "sklearn.neural_network"
DTYPES = ("float32", "float64")
# These keep one of scikit-learn's epochs under about a second, and its fits under about three.
MOST_ROWS, MOST_EPOCH_FLOPS, FIT_FLOPS = 10_240, 4e10, 2e10
LEAST_EPOCHS, MOST_EPOCHS = 3, 10
# Seconds, by table and then by row.
Times = dict[str, dict[str, float]]


@functools.cache
def rows_of(job: Workload, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Whole batches, drawn at random because some tables are sorted by class."""
    X, y = load(job, folder)
    most = int(min(MOST_ROWS, MOST_EPOCH_FLOPS / job.row_flops)) // job.batch * job.batch
    rows = np.random.default_rng(0).permutation(len(X))[:most]
    return X[rows], y[rows]


def seconds_of(call: Callable[[], object]) -> float:
    """One call if it is long, and otherwise the median of several."""
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    return seconds if seconds > 0.25 else time_calls(call, 0.15)


def time_workload(module: str, job: Workload, dtype: str, folder: Path) -> dict[str, float]:
    """`fit` counts whole, with its checks and first weights, and is given for each epoch."""
    warnings.simplefilter("ignore")
    kind = importlib.import_module(module).MLPClassifier
    X, y = rows_of(job, folder)
    X, classes = X.astype(dtype), np.arange(job.classes)
    epochs = int(np.clip(FIT_FLOPS / job.row_flops / len(X), LEAST_EPOCHS, MOST_EPOCHS))
    settings = estimator_settings(job) | {"max_iter": epochs, "n_iter_no_change": np.inf}
    time.sleep(0.15)  # NumPy's BLAS threads spin for a while after making the data
    model = kind(**settings)
    passes = iter(lambda: model.partial_fit(X, y, classes=classes).loss_, None)
    row, batch = X[:1], (X[: job.batch], y[: job.batch])
    return {
        "`partial_fit`, an epoch": time_epochs(passes, epochs)[0],
        "`fit`": seconds_of(lambda: kind(**settings).fit(X, y)) / epochs,
        "`predict_proba`, one row": time_calls(lambda: model.predict_proba(row), 0.05),
        "`predict`, 2,000 rows": time_calls(lambda: model.predict(X[:2000]), 0.05),
        "`partial_fit`, one batch": time_calls(lambda: model.partial_fit(*batch), 0.05),
    }


def time_others(module: str, folder: Path) -> dict[str, float]:
    """Small tables, lbfgs and other kinds of input, where fixed costs could outweigh the engine."""
    import pandas as pd
    import scipy.sparse
    from sklearn.datasets import load_diabetes, load_iris

    warnings.simplefilter("ignore")
    estimators = importlib.import_module(module)
    classifier = functools.partial(estimators.MLPClassifier, random_state=0)
    regressor = functools.partial(estimators.MLPRegressor, random_state=0)
    iris, diabetes = load_iris(return_X_y=True), load_diabetes(return_X_y=True)
    jobs = {job.name: job for job in SEVEN}
    pixels, digits = (part[:4000] for part in rows_of(jobs["mnist-default"], folder))
    shapes, letters = rows_of(jobs["letter-small"], folder)
    frame = pd.DataFrame(shapes.astype(np.float64)).add_prefix("x")
    names = pd.Series(letters).map("letter {}".format)
    # Rounding changes when lbfgs converges, so both sides stop at a limit before that.
    lbfgs = {"solver": "lbfgs", "max_iter": 20}
    fits: dict[str, tuple[Any, ...]] = {
        "150 rows, adam": (classifier(), *iris),
        "150 rows, sgd": (classifier(solver="sgd"), *iris),
        "150 rows, lbfgs": (classifier(solver="lbfgs", max_iter=60), *iris),
        "150 rows, early stopping": (classifier(early_stopping=True), *iris),
        "150 rows, one epoch": (classifier(max_iter=1), *iris),
        "diabetes, regression": (regressor(), *diabetes),
        "diabetes, Poisson": (regressor("poisson"), *diabetes),
        "letter, lbfgs": (classifier(**lbfgs), frame.to_numpy(), letters),
        "mnist, lbfgs, float32": (classifier(**lbfgs), pixels, digits),
        "mnist, lbfgs, float64": (classifier(**lbfgs), pixels.astype(np.float64), digits),
        "mnist, sparse": (classifier(max_iter=3), scipy.sparse.csr_array(pixels), digits),
        "letter, weighted": (classifier(max_iter=5), shapes, letters, letters + 1.0),
        "letter, frame and strings": (classifier(max_iter=5), frame, names),
    }
    times = {
        name: seconds_of(functools.partial(model.fit, *data))
        for name, (model, *data) in fits.items()
    }
    model, row = fits["letter, frame and strings"][0], frame[:1]
    return times | {"predict_proba, a frame's row": time_calls(lambda: model.predict_proba(row))}


def measure(module: str, cores: int, jobs: list[Workload], folder: Path) -> Times:
    times: Times = {}
    with own_process(cores) as call:
        for dtype in DTYPES:
            for job in jobs:
                for task, seconds in call(time_workload, module, job, dtype, folder).items():
                    times.setdefault(f"{task}, {dtype}", {})[job.name] = seconds
        times["Small tables, lbfgs and other input"] = call(time_others, module, folder)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, required=True, help="holds mnist/, fashion-mnist/ and tabular/"
    )
    names = [job.name for job in SEVEN]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    args = parser.parse_args()

    jobs = [job for job in SEVEN if job.name in args.workloads]
    entries = [("fusemlp", OURS, CORES), *(("scikit-learn", THEIRS, x) for x in CORE_COUNTS)]
    rows = [
        {"group": group, "case": case, "contender": name, "cores": cores, "seconds": seconds}
        for name, module, cores in entries
        for group, times in measure(module, cores, jobs, args.data).items()
        for case, seconds in times.items()
    ]
    publish("estimators", rows)


if __name__ == "__main__":
    main()
