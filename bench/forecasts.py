"""TabularRegressor with a time_column against CatBoost and LightGBM with calendar columns.

python bench/forecasts.py [--tuned --data FOLDER]

Each series is cut at three times. The rows before a cut train, and the next tenth test.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import root_mean_squared_error

import series
from fusemlp.sklearn import TabularRegressor
from report import publish
from timing import CORES, own_process

CUTS, HORIZON = (0.6, 0.75, 0.9), 0.1


def split(table: pd.DataFrame, cut: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    places = table.date.rank(method="dense") / table.date.nunique()
    return table[places <= cut], table[(cut < places) & (places <= cut + HORIZON)]


def with_calendar(table: pd.DataFrame) -> pd.DataFrame:
    """Replaces the date with the numbers that users derive from it for trees."""
    dates = table.date.dt
    parts = {x: getattr(dates, x) for x in ("year", "month", "day", "day_of_week", "day_of_year")}
    parts |= {"minute": 60 * dates.hour + dates.minute, "date": table.date.astype("int64")}
    words = table.select_dtypes(exclude=["number", "datetime"])
    return table.assign(**parts).astype(dict.fromkeys(words, "category"))


def measure(
    contender: str, table: pd.DataFrame, cut: float, cores: int = CORES
) -> dict[str, float]:
    past, future = split(table, cut)
    if contender == "fusemlp":
        model = TabularRegressor(time_column="date", random_state=0, n_jobs=cores)
    else:
        import catboost
        import lightgbm

        table = with_calendar(table)
        past, future = table.loc[past.index], table.loc[future.index]
        model = lightgbm.LGBMRegressor(n_jobs=cores, verbose=-1)
        if contender == "CatBoost":
            words = list(table.select_dtypes("category"))
            model = catboost.CatBoostRegressor(
                cat_features=words, thread_count=cores, verbose=0, allow_writing_files=False
            )
    X, start = future.drop(columns="y"), time.perf_counter()
    model.fit(past.drop(columns="y"), past.y)
    result = {"seconds": time.perf_counter() - start}
    if contender == "fusemlp":
        result["coverage"] = np.mean(future.y.between(*model.predict_interval(X).T))
    return result | {"error": root_mean_squared_error(future.y, model.predict(X))}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path)
    parser.add_argument("--tuned", action="store_true", help="the series that chose the method")
    args = parser.parse_args()
    if args.tuned and args.data is None:
        parser.error("--tuned needs --data")
    readers = series.tuned(args.data) if args.tuned else series.UNTUNED
    tables, rows = {name: read() for name, read in readers.items()}, []
    for contender in ("fusemlp", "LightGBM", "CatBoost"):
        with own_process(CORES) as call:
            rows += [
                {"contender": contender, "series": name, "cut": cut}
                | call(measure, contender, table, cut)
                for name, table in tables.items()
                for cut in CUTS
            ]
    publish("forecasts", rows)


if __name__ == "__main__":
    main()
