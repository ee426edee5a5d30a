"""The tabular estimators against CatBoost, with defaults, on ten tables.

python bench/tabular.py --data FOLDER [--seed N]
python bench/tabular.py --scaling          time and memory as the rows grow
"""

from __future__ import annotations

import argparse
import resource
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

from fusemlp.sklearn import TabularClassifier, TabularRegressor
from tables import TABLES, error, split
from timing import CORES, own_process, time_calls


def make(contender: str, X: pd.DataFrame, is_class: bool) -> Any:
    if contender == "fusemlp":
        return (TabularClassifier if is_class else TabularRegressor)(random_state=0)
    import catboost

    kind = catboost.CatBoostClassifier if is_class else catboost.CatBoostRegressor
    text = list(X.select_dtypes(exclude="number"))
    return kind(cat_features=text, thread_count=CORES, verbose=0, allow_writing_files=False)


def measure(contender: str, folder: Path, name: str, seed: int) -> dict[str, float]:
    X, y, X_test, y_test = split(folder, name, seed)
    model = make(contender, X, TABLES[name][1])
    start = time.perf_counter()
    model.fit(X, y)
    result = {"seconds": time.perf_counter() - start}
    result["error"] = error(name, y_test, model.predict(X_test))
    if TABLES[name][1]:
        result["log loss"] = log_loss(y_test, model.predict_proba(X_test), labels=model.classes_)
    elif contender == "fusemlp":
        low, high = model.predict_interval(X_test).T
        result["90% covers"] = np.mean((low <= y_test) & (y_test <= high))
    row = X_test[:1]
    result["row ms"] = time_calls(lambda: model.predict(row), 0.1) * 1e3
    return result


def race(folder: Path, seed: int) -> None:
    frames = {}
    for contender in ("fusemlp", "catboost"):
        with own_process(CORES) as call:
            rows = {name: call(measure, contender, folder, name, seed) for name in TABLES}
        frames[contender] = pd.DataFrame(rows).T
    ours, theirs = frames.values()
    ours["error ratio"] = ours["error"] / theirs["error"]
    print(pd.concat(frames, axis=1).to_string(float_format="{:.4g}".format, na_rep=""))
    for name in ("error", "log loss"):
        ratio = statistics.geometric_mean((ours[name] / theirs[name]).dropna())
        print(f"{name} over CatBoost's, geometric mean: {ratio:.3f}")
    print(f"Total fit: {ours.seconds.sum():.1f} s, CatBoost {theirs.seconds.sum():.1f} s")


def fit_made_up(rows: int) -> tuple[float, float]:
    """The seconds of a default fit, and the megabytes that it adds to the process's peak."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(rows, 10))).add_prefix("x")
    X["group"] = rng.integers(50, size=rows).astype(str)
    X["id"] = [f"row {row}" for row in range(rows)]
    y = X.x0 * X.x1 + rng.normal(size=rows)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    TabularRegressor(random_state=0).fit(X, y)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return time.perf_counter() - start, grown / 1024


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--data", type=Path)
    task.add_argument("--scaling", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="of the split")
    args = parser.parse_args()
    if args.data:
        return race(args.data, args.seed)
    for rows in (5_000, 50_000, 500_000):
        with own_process(CORES) as call:
            seconds, megabytes = call(fit_made_up, rows)
        print(f"{rows:>9,} rows: {seconds:6.1f} s, {megabytes:5.0f} MB", flush=True)


if __name__ == "__main__":
    main()
