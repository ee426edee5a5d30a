"""The models that tests/fixtures holds as files and pickles, and the rows that they are asked.

Nothing here is drawn at random, so no change in NumPy can change the rows.
"""

import datetime as dt
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from scipy import sparse

import fusemlp as fm
from fusemlp.sklearn import SurrogateRegressor, TabularClassifier, TabularRegressor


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


def scattered(*shape, first=0):
    """Returns irregular numbers from -1 to 1, by whole-number arithmetic that is exact anywhere."""
    n = np.arange(first, first + np.prod(shape), dtype=np.int64).reshape(shape) + 1000
    return (n**2 % 100_003) ** 2 % 2001 / 1000 - 1


def shops(first=0, days=430):
    """Returns two shops' daily rows and sales, which rise, and jump on the first of each month."""
    n = np.arange(first, first + days).repeat(2)
    day, is_large = pd.Timestamp("2021-01-01") + pd.to_timedelta(n, "D"), np.arange(len(n)) % 2
    X = pd.DataFrame({"day": day, "shop": np.array(["Ely", "Rye"])[is_large]})
    X["price"] = scattered(len(n), first=first)
    sales = 20 + n / 50 + 3 * (day.day_of_week > 4) + 15 * (day.day == 1) - 2 * X.price
    return X, sales * (1 + is_large) + scattered(len(n), first=5000)


def listings(first=0, weeks=30):
    """Returns weekly rows and sales of priced items in two shops. One pair begins in week 30."""
    n = np.arange(6 * first, 6 * (first + weeks))
    item, is_large, ratio = n % 3, n // 3 % 2, 1 + scattered(len(n), first=first) / 5
    X = pd.DataFrame({"day": pd.Timestamp("2021-01-01") + pd.to_timedelta(n // 6, "W")})
    X = X.assign(
        shop=np.array(["Ely", "Rye"])[is_large], item=np.array(["nib", "pen", "ink"])[item]
    )
    X["price"] = 3.0**item * ratio
    sales = 90 * (1 + is_large) / (1 + item) / ratio**2 + scattered(len(n), first=5000)
    is_listed = (n % 6 < 5) | (n >= 180)
    return X[is_listed], sales[is_listed]


def loans(first=0, rows=120):
    """Returns rows with limits and a word, and a target that narrows as it rises."""
    n, debt = np.arange(first, first + rows), scattered(rows, first=first)
    years = np.array(["<1", "1", "2", "2+", "3", "4+"], object)[n % 6]
    X = pd.DataFrame({"years": np.where(n % 59 == 30, "refused", years), "debt": debt})
    X["town"] = np.array(list("abcde"))[n % 5]
    return X, n % 6 - debt + (n % 5 == 0) + (6 - n % 6) * scattered(rows, first=5000) / 4


def embedded(first=0, rows=120):
    """Returns rows with a column of vectors, some of which are missing, and their classes."""
    vectors, size = scattered(rows, 6, first=6 * first), scattered(rows, first=5000 + first)
    cells = [None if i % 17 == 3 else x for i, x in enumerate(vectors)]
    is_high = vectors[:, 0] - vectors[:, 4] + size > 0
    return pd.DataFrame({"embedding": cells, "size": size}), np.where(is_high, "high", "low")


def wide(first=0, rows=120):
    """Returns a sparse matrix with one full column and a few rare ones, and its target."""
    n, dense = np.arange(first, first + rows), np.zeros((rows, 1001))
    dense[:, 500] = scattered(rows, first=first)
    dense[range(rows), n % 4 * 333] = (1 + n % 5) * (n % 7 == 0)
    return sparse.csr_array(dense), dense[:, 500] + dense[:, :400].sum(axis=1)


def runs(first=0, rows=30):
    """Returns the inputs of an experiment, and its two noisy results."""
    X = scattered(rows, 2, first=2 * first)
    y = np.c_[np.sin(2 * X[:, 0]) + X[:, 1], 10 + 3 * X[:, 0] * X[:, 1]]
    return X, y + scattered(rows, 2, first=5000 + first) / 5


def _surrogate(X, y):
    """Returns a surrogate of a few tiny networks, since each stores a large covariance."""
    package = "fusemlp.sklearn.surrogate"
    with (
        mock.patch(f"{package}._architectures._MOST_PARAMETERS", 10),
        mock.patch(f"{package}._race._LEAST_WEIGHT", 0.9),
    ):
        return SurrogateRegressor(random_state=0).fit(X, y)


def _ensemble(X, y):
    """Returns an ensemble whose members differ in their layers, dtypes and weights."""
    nets = [
        fm.MLP(2, [fm.Dense(4, "tanh")], fm.Gaussian(2), seed=0),
        fm.MLP(2, [fm.Dense(3, "silu")] * 2, fm.Gaussian(2), seed=1, dtype="float64"),
    ]
    for net in nets:
        net.fit(X, y, epochs=30, optimizer=fm.Adam(0.05), validation=runs(50))
    return fm.Ensemble(nets, [1, 3])


def _tabular_answers(model, X):
    methods = ["predict", "predict_proba" if hasattr(model, "classes_") else "predict_interval"]
    parts = model.explain(X)
    found = {name: getattr(model, name)(X) for name in methods}
    return found | {"explain": np.asarray(parts), "expected_value": parts.expected_value}


def _surrogate_answers(model, X):
    found = {name: getattr(model, name)(X) for name in ("predict", "predict_interval", "jacobian")}
    return found | {"covariance": model.predict(X, return_cov=True)[1], "noise": model.noise_}


def _ensemble_answers(model, X):
    found = {name: getattr(model, name)(X) for name in ("predict", "predict_members", "jacobian")}
    return found | {"interval": model.predict_distribution(X).quantile([0.05, 0.95])}


class StoredModel(NamedTuple):
    """How to make the fixture of one feature, and what to ask it."""

    data: Callable[..., tuple[Any, Any]]  # takes the first row and the count, and gives X and y
    fit: Callable[[Any, Any], Any]
    ask: Callable[[Any, Any], dict[str, Any]] = _tabular_answers
    asked: tuple[int, int] = (140, 12)  # the arguments of `data` for rows that training lacked

    def answers(self, model):
        return self.ask(model, self.data(*self.asked)[0])


_SMALL = {"n_members": 2, "epochs": 60, "hidden_layer_sizes": (4,), "random_state": 0}
_DIRECTIONS = {"years": 1, "debt": -1}
FEATURES = {
    "panel_forecast": StoredModel(
        shops, TabularRegressor(**_SMALL, time_column="day").fit, asked=(450, 12)
    ),
    "priced_quantiles": StoredModel(
        listings,
        TabularRegressor(**_SMALL, loss="quantile", quantile=[0.2, 0.9], time_column="day").fit,
        asked=(33, 2),
    ),
    "monotone": StoredModel(loans, TabularRegressor(**_SMALL, monotonic_cst=_DIRECTIONS).fit),
    "monotone_quantiles": StoredModel(
        loans,
        TabularRegressor(
            **_SMALL, loss="quantile", quantile=[0.1, 0.5, 0.51], monotonic_cst=_DIRECTIONS
        ).fit,
    ),
    "vectors": StoredModel(embedded, TabularClassifier(**_SMALL).fit),
    "wide_sparse": StoredModel(wide, TabularRegressor(**_SMALL).fit),
    "surrogate": StoredModel(runs, _surrogate, _surrogate_answers),
    "ensemble": StoredModel(runs, _ensemble, _ensemble_answers),
}
