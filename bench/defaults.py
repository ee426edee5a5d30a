"""`fit` with no settings on raw data, against the best of nine settings of Adam on scaled data.

python bench/defaults.py --data FOLDER             on data that the recipe was not tuned to
python bench/defaults.py --data FOLDER --tuned     on the data that it was
python bench/defaults.py --data FOLDER --sizes     on raw MNIST, and from 4 rows to 10 million
"""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import fusemlp as fm
import simulators
from report import publish
from tables import tables_in
from workloads import images

Array = np.ndarray


class Problem(NamedTuple):
    name: str
    X: Array
    y: Array
    classes: int  # 0 for a number
    kind: str = "tables"

    def error(self, hidden: Sequence[Any] = (128, 128), seed: int = 0, **settings: Any) -> float:
        """The log loss or the RMSE of the last quarter of the rows, after a fit on the others."""
        X, y, cut = self.X, self.y, len(self.y) * 3 // 4
        output = fm.Categorical(self.classes) if self.classes else fm.Gaussian()
        net = fm.MLP(X.shape[1], hidden, output, seed=seed)
        net.fit(X[:cut], y[:cut], **settings)
        loss = net.loss(X[cut:], y[cut:])
        return loss if self.classes else (2 * loss) ** 0.5

    def standardized(self) -> Problem:
        """Returns the problem with zero mean and unit variance in each input and a real target."""
        X = (self.X - self.X.mean(axis=0)) / np.where(self.X.std(axis=0), self.X.std(axis=0), 1)
        y = self.y if self.classes else (self.y - self.y.mean()) / self.y.std()
        return self._replace(X=X.astype(np.float32), y=y)

    def best_of_nine(self) -> float:
        """Picked on the test rows, which flatters it."""
        unit, scaled = 1.0 if self.classes else self.y.std(), self.standardized()
        return unit * min(
            scaled.error(epochs=epochs, optimizer=fm.Adam(fm.Cosine(rate)))
            for rate, epochs in itertools.product((1e-3, 3e-3, 1e-2), (10, 40, 160))
        )


def problems(folder: Path, tuned: bool) -> Iterator[Problem]:
    """A table keeps its numbers as they are, and has a column for each of up to 30 categories."""
    for name, table in tables_in(folder, tuned).items():
        parts = table.split(0)
        X, y = pd.concat(parts[::2]), pd.concat(parts[1::2])
        X = X.drop(columns=[x for x in X.select_dtypes(exclude="number") if X[x].nunique() > 30])
        X = pd.get_dummies(X).astype(float).dropna(axis=1, how="all")
        codes, labels = pd.factorize(y)
        targets = (codes, len(labels)) if table.is_class else (y.to_numpy(float), 0)
        yield Problem(name, X.fillna(X.median()).to_numpy(), *targets)
    for simulator in simulators.TUNED if tuned else simulators.UNTUNED:
        yield Problem(simulator[0].__name__, *simulators.rows_of(simulator, 8000), 0, "simulators")


def compare(folder: Path, tuned: bool) -> None:
    rows = []
    for problem in problems(folder, tuned):
        start = time.perf_counter()
        row = {"problem": problem.name, "kind": problem.kind, "best_error": problem.best_of_nine()}
        middle = time.perf_counter()
        row |= {"error": problem.error(), "seconds": time.perf_counter() - middle}
        rows.append(row | {"all_seconds": middle - start})
    publish("defaults", rows)


def timed_fit(name: str, net: fm.MLP, X: Array, y: Array, test: tuple[Array, Array]) -> None:
    start = time.perf_counter()
    history = net.fit(X, y)
    seconds = time.perf_counter() - start
    print(f"{name:24} score {net.score(*test):.5f}  {seconds:5.1f} s  {history.epochs} epochs")


def sizes(folder: Path) -> None:
    training, test = (images(folder / "mnist", part) for part in ("train", "t10k"))
    for seed in range(3):
        timed_fit("Raw MNIST", fm.MLP(784, [256], fm.Categorical(10), seed=seed), *training, test)
    X, y = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0, 1, 1, 0])
    timed_fit("XOR", fm.MLP(2, [128, 128], fm.Bernoulli(), seed=0), X, y, (X, y))
    for rows in (150, 100_000, 10_000_000):
        X, y = simulators.rows_of(simulators.UNTUNED[-1], rows + 10_000)
        net = fm.MLP(X.shape[1], [128, 128], fm.Gaussian(), seed=0)
        timed_fit(f"arm, {rows:,} rows", net, X[:rows], y[:rows], (X[rows:], y[rows:]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tuned", action="store_true")
    parser.add_argument("--sizes", action="store_true")
    args = parser.parse_args()
    return sizes(args.data) if args.sizes else compare(args.data, args.tuned)


if __name__ == "__main__":
    main()
