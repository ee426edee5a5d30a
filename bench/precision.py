"""The test error of training with `precision="int16"`, over that of float32 from the same seeds.

python bench/precision.py --data FOLDER

The error is the log loss or the RMSE. A ratio is bold if int16 is worse by more than 2% and by more
than the spread, which is the relative standard deviation of float32's error between seeds.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import defaults
import fusemlp as fm
from defaults import Problem
from report import publish
from workloads import images

# Large enough for integer products to pay, so that the engine uses them.
HIDDEN, BATCH = (256, 256), 256
TABLES_AND_SIMULATORS = ("cells", "computers", "compactiv", "piston", "ishigami", "arm")
IMAGES = 8000
NO_SETTINGS = "No settings"
SETTINGS: dict[str, dict[str, Any]] = {
    "Adam": {"optimizer": fm.Adam(fm.Cosine(2e-3)), "epochs": 15, "batch_size": BATCH},
    "SGD": {"optimizer": fm.SGD(fm.Cosine(0.02), momentum=0.9), "epochs": 15, "batch_size": BATCH},
    "SOAP": {"optimizer": fm.SOAP(fm.Cosine(3e-3, warmup=0.05)), "epochs": 5, "batch_size": BATCH},
    "L-BFGS": {"optimizer": fm.LBFGS(), "epochs": 25},
    NO_SETTINGS: {},
}


def problems(folder: Path) -> Iterator[Problem]:
    for name in ("mnist", "fashion-mnist"):
        pixels, labels = images(folder / name)
        yield Problem(name, pixels[:IMAGES] / np.float32(255), labels[:IMAGES], 10, "images")
    yield from (x for x in defaults.problems(folder, False) if x.name in TABLES_AND_SIMULATORS)


def errors(problem: Problem, optimizer: str, seed: int) -> dict[str, float]:
    """Returns the test error at each precision. The fit with no settings gets unscaled data."""
    if optimizer != NO_SETTINGS and problem.kind != "images":
        problem = problem.standardized()
    activation = "silu" if problem.kind == "simulators" else "relu"
    hidden = [fm.Dense(units, activation) for units in HIDDEN]
    found = {
        x: problem.error(hidden, seed, precision=x, **SETTINGS[optimizer])
        for x in ("float32", "int16")
    }
    if found["float32"] == found["int16"]:
        raise RuntimeError(f"{optimizer} used no integer products on {problem.name}.")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=4, help="at least 2")
    parser.add_argument("--without", nargs="+", choices=SETTINGS, default=[], help="optimizers")
    args = parser.parse_args()
    optimizers = [x for x in SETTINGS if x not in args.without]
    cases = itertools.product(problems(args.data), optimizers, range(args.seeds))
    rows = [
        {"problem": problem.name, "optimizer": optimizer, "seed": seed}
        | errors(problem, optimizer, seed)
        for problem, optimizer, seed in cases
    ]
    publish("precision", rows)


if __name__ == "__main__":
    main()
