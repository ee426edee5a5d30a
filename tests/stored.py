"""The estimators that tests/fixtures holds as files and pickles, and the rows that they are asked.

Nothing here is drawn at random, so no change in NumPy can change the rows.
"""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd


def every_kind_of_column(first=0, rows=90):
    """Later rows have categories, gaps and words that earlier ones lack."""
    n = np.arange(first, first + rows)
    wave = np.sin(n * 1.7).round(3)
    when = pd.Timestamp("2021-03-01") + pd.to_timedelta(n * 7919 % 20_000, "h")

    def cycle(*values):
        return [values[i % len(values)] for i in n]

    return pd.DataFrame(
        {
            "number": wave * 1e6,
            "gaps": np.where(n % 7 == 0, np.nan, np.cos(n)),
            "whole": n % 11,
            "flag": n % 3 == 0,
            "nullable": pd.array(cycle(1, None, 5, 2), "Int64"),
            "maybe": pd.array(cycle(True, False, None, True, False), "boolean"),
            "decimal": [Decimal(int(i % 13)) / 4 for i in n],
            "number_text": [str(x) if i % 9 else "?" for i, x in zip(n, wave, strict=True)],
            "stray_words": [str(x) if i % 40 else f"note {i}" for i, x in enumerate(wave, first)],
            "truth_text": cycle("true", "False", "TRUE"),
            "money_text": cycle("$1,200.50", "$7.00", "$31.25", "$980.00"),
            "time": when,
            "zoned": when.tz_localize("UTC").tz_convert("Asia/Tokyo"),
            "iso_text": when.strftime("%Y-%m-%dT%H:%M:%S"),
            "offset_text": when.strftime("%Y-%m-%d %H:%M+02:00"),
            "other_date_text": cycle("03/04/2020", "25/12/2021", "01/01/2022"),
            "date": [dt.date(2020, 1, 1) + dt.timedelta(int(i * 37 % 500)) for i in n],
            "duration": pd.to_timedelta(n % 17, "min"),
            "clock": [dt.time(i % 24, i % 60) for i in n],
            "town": cycle("Ely", "Rye", None, "ely", " Rye", "São Paulo", ""),
            "new_town": [f"town {i % (3 if i < 90 else 5)}" for i in n],
            "declared": pd.Categorical(cycle(10, 20, 30, 20)),
            "declared_text": pd.Categorical(cycle("007", "12", "x")),
            "rare": [f"shop {i % 6 if i % 4 else i}" for i in n],
            "identifier": [f"row-{i}" for i in n],
            "constant": 7,
            "empty": np.nan,
        }
    )


def numbers(first=0, rows=90):
    n = np.arange(first, first + rows)
    return pd.DataFrame({"height": np.sin(n * 1.7), "girth": np.cos(n), "âge": n % 11 / 11})


def targets(is_class):
    n = np.arange(90)
    values = np.sin(n * 1.7) + n % 11 / 5
    return (
        np.array(["ash", "elm", "érable"])[np.digitize(values, [0.5, 1.5])] if is_class else values
    )


# For each estimator: its rows, and the methods whose answers are kept.
ESTIMATORS = {
    "MLPClassifier": (numbers, ["predict", "predict_proba"]),
    "MLPRegressor": (numbers, ["predict"]),
    "TabularClassifier": (every_kind_of_column, ["predict", "predict_proba"]),
    "TabularRegressor": (every_kind_of_column, ["predict", "predict_interval"]),
}


def answers(model):
    """Returns the model's predictions for unseen rows, also after some more training."""
    rows, methods = ESTIMATORS[type(model).__name__]
    found = {name: getattr(model, name)(rows(80, 50)) for name in methods}
    if hasattr(model, "partial_fit"):
        model.partial_fit(rows(), targets(hasattr(model, "classes_")))
        found["resumed"] = model.coefs_[0]
    return found
