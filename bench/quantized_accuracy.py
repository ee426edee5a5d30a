"""How much `quantize` changes the test error, on raw tables, simulators and images.

python bench/quantized_accuracy.py --data FOLDER            on problems that were not tuned to
python bench/quantized_accuracy.py --data FOLDER --tuned    on those that chose the tolerances
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import fusemlp as fm
from defaults import Problem, problems
from report import publish
from workloads import images

HIDDEN, EPOCHS = [256, 128], 15
# How the columns reach the first layer. "folded" is a standardisation folded into its weights, as
# an imported network may have it.
SCALINGS = "own", "folded", "none"


def image_problems(folder: Path) -> Iterator[Problem]:
    """30,000 training images and then the test images, so that those are the last quarter."""
    for name in ("mnist", "fashion-mnist"):
        parts = zip(images(folder / name), images(folder / name, "t10k"), strict=True)
        X, y = (np.concatenate([train[:30_000], test]) for train, test in parts)
        yield Problem(name, X, y, 10, "images")


def trained(X: np.ndarray, y: np.ndarray, classes: int, scaling: str) -> fm.MLP:
    def network(standardize: bool | str) -> fm.MLP:
        output = fm.Categorical(classes) if classes else fm.Gaussian()
        return fm.MLP(X.shape[1], HIDDEN, output, seed=0, standardize=standardize)

    settings: dict[str, Any] = {"epochs": EPOCHS, "optimizer": fm.Adam(fm.Cosine(3e-3))}
    net = network("auto" if scaling == "own" else False)
    if scaling != "folded":
        net.fit(X, y, **settings)
        return net
    mean, deviation = X.mean(axis=0), np.where(X.std(axis=0), X.std(axis=0), 1)
    shift, scale = (0.0, 1.0) if classes else (y.mean(), y.std())
    net.fit((X - mean) / deviation, y if classes else (y - shift) / scale, **settings)
    weights, biases = ([x.astype(float) for x in arrays] for arrays in (net.weights, net.biases))
    weights[0] /= deviation[:, None]
    biases[0] -= mean @ weights[0]
    weights[-1], biases[-1] = weights[-1] * scale, biases[-1] * scale + shift
    folded = network(False)
    folded.weights, folded.biases = weights, biases
    return folded


def measure(problem: Problem, scaling: str, passes_rows: bool) -> dict[str, Any]:
    """`rise` is in points of the error rate for a classifier, and in percent of RMSE otherwise."""
    X, y, cut = problem.X, problem.y, len(problem.y) * 3 // 4
    net = trained(X[:cut], y[:cut], problem.classes, scaling)
    quantized = net.quantize(X=X[:cut], y=y[:cut]) if passes_rows else net.quantize()
    before, after = (1 - x.score(X[cut:], y[cut:]) for x in (net, quantized))
    matrices = [x.integers for x in quantized._model.layout.quantized.values()] or net.weights
    return {
        "problem": problem.name,
        "kind": problem.kind,
        "scaling": scaling,
        "is_class": bool(problem.classes),
        "rise": 100 * (after - before if problem.classes else (after / before) ** 0.5 - 1),
        "bits": 8 * sum(x.nbytes for x in matrices) / sum(x.size for x in matrices),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tuned", action="store_true")
    parser.add_argument("--rows", action="store_true", help="pass the training rows to quantize")
    args = parser.parse_args()
    chosen = [*problems(args.data, args.tuned), *([] if args.tuned else image_problems(args.data))]
    publish(
        "quantized_accuracy", [measure(*x, args.rows) for x in itertools.product(chosen, SCALINGS)]
    )


if __name__ == "__main__":
    main()
