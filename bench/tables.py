"""The tables of the tabular benchmark, as DATA/tabular/index.csv lists them."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

# The default recipes were chosen on these, so they are not reported.
TUNED = (
    "adult", "bank_marketing", "magic", "phoneme", "letter", "california_housing",
    "bike_sharing_hour", "concrete", "power_plant", "kin8nm",
)  # fmt: skip


class Table(NamedTuple):
    path: Path
    target: str
    is_class: bool
    text: list[str]  # the columns that a peer is told of
    dates: list[str]

    def split(self, seed: int) -> tuple[pd.DataFrame, ...]:
        """X and y to train on, then to test on: up to 8,000 shuffled rows, split 75 to 25."""
        # These two give the number of bicycles away.
        rows = pd.read_csv(self.path).drop(columns=["casual", "registered"], errors="ignore")
        rows = rows.iloc[np.random.RandomState(seed).permutation(len(rows))[:8000]]
        y = rows.pop(self.target)
        cut = len(rows) * 3 // 4
        return rows[:cut], y[:cut], rows[cut:], y[cut:]

    def for_catboost(self, X: pd.DataFrame) -> pd.DataFrame:
        """With dates as numbers, and a word for a missing category."""
        days = {x: pd.to_datetime(X[x], utc=True) - pd.Timestamp(0, tz="UTC") for x in self.dates}
        X = X.assign(**{name: span.dt.total_seconds() for name, span in days.items()})
        return X.fillna(dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]), "missing"))


def tables_in(folder: Path, tuned: bool = False) -> dict[str, Table]:
    index = pd.read_csv(folder / "tabular" / "index.csv", keep_default_na=False)
    return {
        row.name: Table(
            folder / "tabular" / f"{row.name}.csv.gz",
            row.target,
            row.task == "classes",
            row.text.split(),
            row.dates.split(),
        )
        for row in index.itertuples()
        if (row.name in TUNED) == tuned
    }
