"""The error with monotonic_cst over that without it, where the truth is monotone or should be.

python bench/monotone.py --data FOLDER [--tuned]
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import log_loss, root_mean_squared_error

from fusemlp.sklearn import TabularClassifier, TabularRegressor
from report import publish

Problem = tuple[pd.DataFrame, pd.Series, dict[str, int]]
ROWS = 3000
# Each formula takes columns that are uniform from 0 to 1. It has the directions, and the noise over
# the formula's deviation, or None for two classes whose log-odds it gives.
Formula = tuple[Callable[[pd.DataFrame], pd.Series], dict[str, int], float | None]
FORMULAS: dict[bool, dict[str, Formula]] = {
    True: {
        "steps": (
            lambda x: (x.a > 0.3) + 2.0 * (x.a > 0.8) - np.floor(3 * x.b) + np.sin(6 * x.c),
            {"a": 1, "b": -1},
            0.3,
        ),
        "product": (lambda x: x.a**2 * np.sqrt(x.b) / (0.3 + x.c), {"a": 1, "b": 1, "c": -1}, 0.15),
        "bottleneck": (
            lambda x: np.minimum(x.a, 1 - x.b) + np.maximum(x.c, x.d) + x.e,
            {"a": 1, "b": -1, "c": 1, "d": 1, "e": 1},
            0.2,
        ),
        "score": (
            lambda x: 2 * np.log(x.a + 0.05) + 4 * x.b * x.c + 2 * np.cos(7 * x.d),
            {"a": 1, "b": 1},
            None,
        ),
    },
    False: {
        "saturation": (
            lambda x: expit(12 * (x.a + x.b - 1)) * (1.5 + np.sin(5 * x.c)),
            {"a": 1, "b": 1},
            0.25,
        ),
        "utility": (
            lambda x: (
                (x.a**-2.0 + (0.2 + x.b) ** -2.0) ** -0.5 * np.exp(-x.c * x.d) + np.abs(x.e - 0.4)
            ),
            {"a": 1, "b": 1, "c": -1, "d": -1},
            0.2,
        ),
        "thresholds": (
            lambda x: 3.0 * ((x.a > 0.5) & (x.b < 0.6)) + 9 * (x.c - 0.5) ** 2 - 2 * x.d,
            {"a": 1, "b": -1, "d": -1},
            None,
        ),
    },
}
# Each table has its target, and the directions that its subject suggests.
TABLES: dict[bool, dict[str, tuple[str, dict[str, int]]]] = {
    True: {
        "power_plant": ("PE", {"AT": -1}),
        "concrete": ("strength", {"cement": 1, "age": 1}),
        "credit": ("Status", {"Income": 1, "Seniority": 1, "Amount": -1, "Assets": 1}),
    },
    False: {
        "computers": ("price", {"speed": 1, "hd": 1, "ram": 1, "screen": 1}),
        "california_housing": ("median_house_value", {"median_income": 1}),
        "ames": (
            "Sale_Price",
            {"Gr_Liv_Area": 1, "Lot_Area": 1, "Year_Built": 1, "Garage_Cars": 1},
        ),
        "adult": ("income", {"education-num": 1, "hours-per-week": 1}),
    },
}


def problems(data: Path, tuned: bool) -> dict[str, Problem]:
    found, rng = {}, np.random.default_rng(0)
    for name, (formula, directions, noise) in FORMULAS[tuned].items():
        X = pd.DataFrame(rng.random((3 * ROWS, 5)), columns=list("abcde"))
        y = formula(X)
        y = (
            expit(y) > rng.random(len(y))
            if noise is None
            else y + rng.normal(0, noise * y.std(), len(y))
        )
        found[name] = X, y, directions
    for name, (target, directions) in TABLES[tuned].items():
        table = pd.read_csv(data / "tabular" / f"{name}.csv.gz").sample(frac=1, random_state=0)
        found[name] = table.drop(columns=target), table[target], directions
    return found


def measure(problem: Problem, is_constrained: bool, seed: int) -> dict[str, float]:
    X, y, directions = problem
    rows, is_class = min(ROWS, len(y) * 2 // 3), y.nunique() == 2
    model = (TabularClassifier if is_class else TabularRegressor)(
        monotonic_cst=directions if is_constrained else None, random_state=seed
    )
    start = time.perf_counter()
    model.fit(X[:rows], y[:rows])
    seconds, X, y = time.perf_counter() - start, X[rows:], y[rows:]
    if is_class:
        return {"seconds": seconds, "error": log_loss(y, model.predict_proba(X))}
    return {"seconds": seconds, "error": root_mean_squared_error(y, model.predict(X))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tuned", action="store_true", help="the problems that chose the method")
    args = parser.parse_args()
    results = [
        {"problem": name, "is_constrained": is_constrained} | measure(problem, is_constrained, seed)
        for name, problem in problems(args.data, args.tuned).items()
        for is_constrained in (False, True)
        for seed in range(2)
    ]
    publish("monotone", results)
