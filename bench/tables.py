"""The ten tables of the tabular benchmark."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd

# The target of each, and whether it is a class.
TABLES = {
    "adult": ("income", True),
    "bank_marketing": ("y", True),
    "magic": ("class", True),
    "phoneme": ("class", True),
    "letter": ("letter", True),
    "california_housing": ("median_house_value", False),
    "bike_sharing_hour": ("cnt", False),
    "concrete": ("strength", False),
    "power_plant": ("PE", False),
    "kin8nm": ("y", False),
}


def split(folder: Path, name: str, seed: int = 0) -> tuple[pd.DataFrame, ...]:
    """X and y to train on, then to test on: up to 8,000 shuffled rows, split 75 to 25."""
    table = pd.read_csv(folder / "tabular" / f"{name}.csv.gz")
    table = table.drop(columns=["casual", "registered", "instant", "dteday"], errors="ignore")
    table = table.iloc[np.random.RandomState(seed).permutation(len(table))[:8000]]
    y = table.pop(TABLES[name][0])
    cut = len(table) * 3 // 4
    return table[:cut], y[:cut], table[cut:], y[cut:]


def error(name: str, y: pd.Series, predictions: np.ndarray) -> float:
    """The share misclassified, or the root mean squared error."""
    if TABLES[name][1]:
        return float(np.mean(np.ravel(predictions) != y.to_numpy()))
    return float(np.sqrt(np.mean((predictions - y.to_numpy()) ** 2)))
