"""The time and memory of the tabular estimators on large made-up tables.

python bench/tabular_sizes.py              as the rows grow
python bench/tabular_sizes.py --reading    the time to read a million written rows, and to train
"""

from __future__ import annotations

import argparse
import resource
import time

import numpy as np
import pandas as pd

from fusemlp.sklearn import TabularRegressor
from fusemlp.sklearn.tabular._encoder import Encoder
from fusemlp.sklearn.tabular._reading.table import read_table
from fusemlp.sklearn.tabular._reading.target_columns import TargetColumns
from report import publish
from timing import CORES, own_process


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
    Encoder.fit_transform(read_table(X), None, TargetColumns.of(y, None, None))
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
    parser.add_argument("--reading", action="store_true")
    args = parser.parse_args()
    if args.reading:
        return read_and_train()
    results = []
    for rows in (5_000, 50_000, 500_000):
        with own_process(CORES) as call:
            seconds, megabytes = call(fit_made_up, rows)
        results.append({"rows": rows, "seconds": seconds, "megabytes": megabytes})
    return publish("tabular_sizes", results)


if __name__ == "__main__":
    main()
