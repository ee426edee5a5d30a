"""The tabular estimators against CatBoost, with defaults, on tables that they were not tuned to.

python bench/tabular.py --data FOLDER [--seed N] [--skip TABLE ...]
python bench/tabular.py --scaling          time and memory as the rows grow
python bench/tabular.py --reading          the time to read a million written rows, and to train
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
from sklearn.metrics import log_loss, root_mean_squared_error

from fusemlp.sklearn import TabularClassifier, TabularRegressor
from fusemlp.sklearn.tabular._encoder import Encoder
from fusemlp.sklearn.tabular._signals import Signals
from fusemlp.sklearn.tabular._table import read_table
from tables import Table, tables_in
from timing import CORES, own_process, time_calls


def make(contender: str, table: Table, X: pd.DataFrame) -> Any:
    if contender == "fusemlp":
        return (TabularClassifier if table.is_class else TabularRegressor)(random_state=0)
    import catboost

    kind = catboost.CatBoostClassifier if table.is_class else catboost.CatBoostRegressor
    categories = [x for x in X.select_dtypes(exclude=["number", "bool"]) if x not in table.text]
    return kind(
        cat_features=categories,
        text_features=table.text or None,
        thread_count=CORES,
        verbose=0,
        allow_writing_files=False,
    )


def measure(contender: str, table: Table, seed: int) -> dict[str, float]:
    """The error is the log loss, or the root mean squared error."""
    X, y, X_test, y_test = table.split(seed)
    if contender == "catboost":
        X, X_test = table.for_catboost(X), table.for_catboost(X_test)
    model = make(contender, table, X)
    start = time.perf_counter()
    model.fit(X, y)
    result = {"seconds": time.perf_counter() - start}
    if table.is_class:
        result["error"] = log_loss(y_test, model.predict_proba(X_test), labels=model.classes_)
    else:
        result["error"] = root_mean_squared_error(y_test, model.predict(X_test))
    if contender == "fusemlp" and not table.is_class:
        low, high = model.predict_interval(X_test).T
        result["90% covers"] = np.mean((low <= y_test) & (y_test <= high))
    row = X_test[:1]
    result["row ms"] = time_calls(lambda: model.predict(row), 0.1) * 1e3
    return result


def race(folder: Path, seed: int, skipped: list[str]) -> None:
    frames, tables = {}, {name: x for name, x in tables_in(folder).items() if name not in skipped}
    for contender in ("fusemlp", "catboost"):
        with own_process(CORES) as call:
            rows = {name: call(measure, contender, x, seed) for name, x in tables.items()}
        frames[contender] = pd.DataFrame(rows).T
    frames["ratio"] = (frames["fusemlp"] / frames["catboost"]).dropna(axis=1)
    print(pd.concat(frames, axis=1).to_string(float_format="{:.4g}".format, na_rep=""))
    for name, ratios in frames["ratio"].items():
        print(f"{name} over CatBoost's, geometric mean: {statistics.geometric_mean(ratios):.3f}")


def read_and_train(rows: int = 1_000_000) -> None:
    """Every column is text, and nearly every price, time and note is distinct."""
    rng = np.random.default_rng(0)
    price, words = rng.lognormal(8, 2, rows), [f"{x:x}ly" for x in rng.integers(2**20, size=5000)]
    times = pd.to_datetime(rng.integers(15 * 10**8, 17 * 10**8, rows), unit="s")
    X = pd.DataFrame(
        {
            "price": [f"${x:,.2f}" for x in price],
            "share": [f"{x:.1f}%" for x in rng.uniform(0, 100, rows)],
            "time": times.strftime("%m/%d/%Y %I:%M:%S %p"),
            "day": times.strftime("%d %B %Y"),
            "shop": [f"shop {x}" for x in rng.integers(50_000, size=rows)],
            "note": [" ".join(x) for x in rng.choice(words, (rows, 8)).tolist()],
        }
    )
    y = np.log(price) + rng.normal(size=rows)
    start = time.perf_counter()
    Encoder.fit_transform(read_table(X), None, lambda: Signals.of(y, None, None))
    middle = time.perf_counter()
    print(TabularRegressor(random_state=0).fit(X, y).columns_)
    reading, fitting = middle - start, time.perf_counter() - middle
    print(f"Reading takes {reading:.1f} s, and the rest of the fit {fitting - reading:.1f} s.")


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
    task.add_argument("--reading", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="of the split")
    parser.add_argument("--skip", nargs="+", default=[], metavar="TABLE")
    args = parser.parse_args()
    if args.data:
        return race(args.data, args.seed, args.skip)
    if args.reading:
        return read_and_train()
    for rows in (5_000, 50_000, 500_000):
        with own_process(CORES) as call:
            seconds, megabytes = call(fit_made_up, rows)
        print(f"{rows:>9,} rows: {seconds:6.1f} s, {megabytes:5.0f} MB", flush=True)


if __name__ == "__main__":
    main()
