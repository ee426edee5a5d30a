"""The tabular estimators against CatBoost and LightGBM, on tables that they were not tuned to.

python bench/tabular.py                errors and times, with defaults on every side
python bench/tabular.py --rows 1333    the same on so many rows, of which three quarters train
python bench/tabular.py --large        the same with up to 50,000 rows to train on
python bench/tabular.py --limit 60     the errors with that time_limit
python bench/tabular.py --useless      the score with and without a thousand columns of noise
python bench/tabular.py --curve        the error as time_limit grows

The tables come from packages of the bench extra, or from the folder given as --data.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error

from fusemlp._engine import loader
from fusemlp.sklearn import TabularClassifier, TabularRegressor
from report import publish
from tables import LARGE, Table, tables_in
from timing import CORES, own_process, time_calls

MULTIPLES = (0.5, 2, 5, 20)
LARGE_ROWS = 66_667


def prepare(contender: str, table: Table, X: pd.DataFrame, X_test: pd.DataFrame) -> tuple[Any, ...]:
    """The model, and both tables as it takes them."""
    if contender == "fusemlp":
        return (
            (TabularClassifier if table.is_class else TabularRegressor)(random_state=0),
            X,
            X_test,
        )
    X, X_test = table.for_trees(X), table.for_trees(X_test)
    words = list(X.select_dtypes(exclude=["number", "bool"]))
    if contender == "lightgbm":
        import lightgbm

        kind = lightgbm.LGBMClassifier if table.is_class else lightgbm.LGBMRegressor
        types = {x: pd.CategoricalDtype(pd.concat([X[x], X_test[x]]).unique()) for x in words}
        return kind(n_jobs=CORES, verbose=-1), X.astype(types), X_test.astype(types)
    import catboost

    model = (catboost.CatBoostClassifier if table.is_class else catboost.CatBoostRegressor)(
        cat_features=[x for x in words if x not in table.text],
        text_features=list(table.text) or None,
        thread_count=CORES,
        verbose=0,
        allow_writing_files=False,
    )
    return model, X, X_test


def fit(model: Any, table: Table, *parts: Any) -> dict[str, float]:
    """The error is the log loss, or the root mean squared error."""
    (X, y, X_test, y_test), start = parts, time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        model.fit(X, y)
    seconds = time.perf_counter() - start
    if table.is_class:
        error = log_loss(y_test, model.predict_proba(X_test), labels=model.classes_)
    else:
        error = root_mean_squared_error(y_test, model.predict(X_test))
    return {"error": error, "seconds": seconds}


def measure(contender: str, table: Table, seed: int, rows: int) -> dict[str, float]:
    X, y, X_test, y_test = table.split(seed, rows)
    model, X, X_test = prepare(contender, table, X, X_test)
    result = fit(model, table, X, y, X_test, y_test)
    if contender == "fusemlp" and not table.is_class:
        low, high = model.predict_interval(X_test).T
        result["coverage"] = np.mean((low <= y_test) & (y_test <= high))
    row, many = X_test[:1], X_test.sample(50_000, replace=True, random_state=0)
    predict = model.predict_proba if table.is_class else model.predict
    result["one_row"] = time_calls(lambda: predict(row), 0.05)
    if seed == 0:
        result["many_rows"] = time_calls(lambda: predict(many), 0)
    return result


def race(tables: dict[str, Table], splits: int, rows: int) -> list[dict[str, Any]]:
    results, held_back = [], ["fusemlp on AVX2"] * (loader.native.vector_bytes > 32)
    for contender in ("fusemlp", *held_back, "LightGBM", "CatBoost"):
        setting = {"FUSEMLP_ISA": "avx2"} if contender in held_back else {}
        with mock.patch.dict(os.environ, setting), own_process(CORES) as call:
            results += [
                {"contender": contender, "table": name, "split": seed}
                | call(measure, contender.split()[0].lower(), table, seed, rows)
                for name, table in tables.items()
                for seed in range(splits)
            ]
    return results


def with_limit(contender: str, table: Table, limit: float | None) -> dict[str, float]:
    X, y, X_test, y_test = table.split(0)
    model, X, X_test = prepare(contender, table, X, X_test)
    if limit is not None:
        model.set_params(time_limit=limit)
    return fit(model, table, X, y, X_test, y_test)


def limited(tables: dict[str, Table], limit: float) -> list[dict[str, Any]]:
    results = []
    for contender, own in (
        ("fusemlp", None),
        ("fusemlp with the limit", limit),
        ("CatBoost", None),
    ):
        with own_process(CORES) as call:
            results += [
                {"contender": contender, "table": name}
                | call(with_limit, contender.split()[0].lower(), table, own)
                for name, table in tables.items()
            ]
    return results


def with_noise(contender: str, table: Table, columns: int) -> float:
    """Accuracy, or R squared."""
    rng, (X, y, X_test, y_test) = np.random.default_rng(0), table.split(0)
    X, X_test = (
        x.join(pd.DataFrame(rng.normal(size=(len(x), columns)), x.index).add_prefix("noise"))
        for x in (X, X_test)
    )
    model, X, X_test = prepare(contender, table, X, X_test)
    fit(model, table, X, y, X_test, y_test)
    return float(model.score(X_test, y_test))


def useless(tables: dict[str, Table]) -> None:
    scores = {}
    for contender in ("fusemlp", "lightgbm"):
        with own_process(CORES) as call:
            clean, noisy = (
                pd.Series(
                    {name: call(with_noise, contender, x, columns) for name, x in tables.items()}
                )
                for columns in (0, 1000)
            )
        scores[contender] = pd.DataFrame({"clean": clean, "noisy": noisy, "lost": clean - noisy})
    frame = pd.concat(scores, axis=1)
    frame.loc["mean"] = frame.mean()
    print(frame.to_string(float_format="{:.3f}".format))


def errors_by_time(table: Table) -> dict[float, float]:
    """Over the default's error, for each multiple of its time."""
    X, _, X_test, _ = parts = table.split(0)
    model = prepare("fusemlp", table, X, X_test)[0]
    error, seconds = fit(model, table, *parts).values()
    return {
        x: fit(model.set_params(time_limit=x * seconds), table, *parts)["error"] / error
        for x in MULTIPLES
    }


def curve(tables: dict[str, Table]) -> None:
    with own_process(CORES) as call:
        frame = pd.DataFrame({name: call(errors_by_time, x) for name, x in tables.items()}).T
    frame.loc["geometric mean"] = frame.apply(statistics.geometric_mean)
    print(frame.to_string(float_format="{:.3f}".format))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path)
    parser.add_argument(
        "--tuned", action="store_true", help="the other half of the folder's tables"
    )
    parser.add_argument("--only", nargs="+", metavar="TABLE")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--rows", type=int, default=8000)
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--large", action="store_true")
    task.add_argument("--limit", type=float, metavar="SECONDS")
    task.add_argument("--useless", action="store_true")
    task.add_argument("--curve", action="store_true")
    args = parser.parse_args()
    if args.tuned and args.data is None:
        parser.error("--tuned needs --data")
    tables = LARGE if args.large else tables_in(args.data, args.tuned)
    tables = {name: tables[name] for name in args.only or tables}
    if args.useless:
        useless(tables)
    elif args.curve:
        curve(tables)
    elif args.limit:
        publish("tabular_limit", limited(tables, args.limit))
    elif args.large:
        publish("tabular_large", race(tables, args.splits, LARGE_ROWS))
    else:
        publish("tabular", race(tables, args.splits, args.rows))


if __name__ == "__main__":
    main()
