"""Training under other conditions: wide dense layers, late epochs, and crowded cores.

python bench/conditions.py --data FOLDER
"""

from __future__ import annotations

import argparse
import os
import resource
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import joblib
import numpy as np
from joblib.externals.loky import get_reusable_executor
from sklearn.model_selection import GridSearchCV

import fusemlp as fm
from fusemlp._engine.loader import native
from fusemlp.sklearn import MLPClassifier
from timing import CORES, own_process
from workloads import SEVEN, Workload, load

BY_NAME = {job.name: job for job in SEVEN}


def network(job: Workload, threads: int | None) -> fm.MLP:
    hidden = [fm.Dense(units, job.activation) for units in job.hidden]
    return fm.MLP(job.inputs, hidden, fm.Categorical(job.classes), seed=0, threads=threads)


def train(net: fm.MLP, job: Workload, X: np.ndarray, y: np.ndarray, epochs: int) -> fm.History:
    optimizer = (fm.SGD if job.optimizer == "sgd" else fm.Adam)(job.rate)
    return net.fit(X, y, epochs=epochs, batch_size=job.batch, optimizer=optimizer)


def epoch_seconds(
    job: Workload, folder: Path, epochs: int, threads: int | None = None
) -> np.ndarray:
    X, y = load(job, folder)
    time.sleep(0.15)
    return np.diff([0, *train(network(job, threads), job, X, y, epochs).seconds])


def share_of_limit(folder: Path) -> float:
    """tanh leaves no zeros to skip. The clock speed drifts, so each epoch has its own limit."""
    job = BY_NAME["wide"]
    X, y = load(job, folder)
    net = fm.MLP(job.inputs, [fm.Dense(x, "tanh") for x in job.hidden], fm.Categorical(job.classes))
    shares, starts = [], [time.perf_counter()]

    def measure(*_: object) -> None:
        rate = job.row_flops * job.rows / (time.perf_counter() - starts[-1])
        shares.append(rate / native.multiply_add_rate(CORES, 4 * 10**7))
        starts.append(time.perf_counter())

    net.fit(X, y, epochs=15, batch_size=job.batch, optimizer=fm.SGD(job.rate), callbacks=[measure])
    return statistics.median(shares)


def threads_over_one(job: Workload, folder: Path) -> float:
    """The speed on default threads over that on one, from epochs that take turns."""
    X, y = load(job, folder)
    time.sleep(0.15)
    nets = [network(job, threads) for threads in (1, None)]
    times = [[train(net, job, X, y, 1).seconds[0] for net in nets] for _ in range(15)]
    return statistics.median(one / default for one, default in times)


def memory_over_parameters() -> float:
    """The peak's growth in a fit with Adam, in copies of the parameters."""
    X = np.random.default_rng(0).standard_normal((20_000, 1024), np.float32)
    net = fm.MLP(1024, [1024] * 4, fm.Gaussian(), seed=0)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    net.fit(X, X[:, 0], epochs=2)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return grown * 1024 / sum(weights.nbytes for weights in net.weights)


def three_at_once(job: Workload, folder: Path, epochs: int, threads: int | None) -> float:
    with ProcessPoolExecutor(3, get_context("spawn")) as pool:
        runs = [pool.submit(epoch_seconds, job, folder, epochs, threads) for _ in range(3)]
        return statistics.mean(run.result().sum() for run in runs)


def search_seconds(folder: Path, backend: str) -> float:
    warnings.simplefilter("ignore")
    X, y = load(BY_NAME["letter-small"], folder)
    model = MLPClassifier((64, 64), max_iter=40, n_iter_no_change=40)
    search = GridSearchCV(model, {"alpha": [0, 1e-4, 1e-3]}, cv=2, n_jobs=-1, refit=False)
    with joblib.parallel_config(backend):
        search.fit(X[:300], y[:300])
        start = time.perf_counter()
        search.fit(X, y)
    seconds = time.perf_counter() - start
    get_reusable_executor().shutdown()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    folder = parser.parse_args().data
    with own_process(CORES) as call:
        print(f"A fit with Adam adds {call(memory_over_parameters):.1f}x the parameters' memory")
        print(f"Wide dense layers: {call(share_of_limit, folder):.0%} of the multiply-add limit")
        for job in SEVEN:
            print(f"{job.name}: {call(threads_over_one, job, folder):.2f}x the speed of one thread")
        for name in ("mnist-default", "letter-deep"):
            times = call(epoch_seconds, BY_NAME[name], folder, 200)
            ratio = statistics.median(times[-10:]) / statistics.median(times[1:6])
            print(f"{name}: epochs 191 to 200 take {ratio:.2f}x the time of epochs 2 to 6")
    for name, epochs in (("letter-small", 300), ("tutorial", 8), ("letter-deep", 25)):
        default, alone = (three_at_once(BY_NAME[name], folder, epochs, x) for x in (None, 1))
        print(f"{name}: three jobs take {default / alone:.2f}x as long as on one thread each")
    for backend in ("loky", "threading"):
        times = []
        for threads in (CORES, 1):
            os.environ["OMP_NUM_THREADS"] = str(threads)
            with own_process(CORES) as call:
                times.append(call(search_seconds, folder, backend))
        print(f"GridSearchCV on {backend}: {times[0] / times[1]:.2f}x the time of one thread each")


if __name__ == "__main__":
    main()
