"""Takes two models out of Python: a classifier into a C program, and a surrogate into a solver.

It writes the generated files and the programs into the current folder. It needs cc and gfortran.
"""

import subprocess
from pathlib import Path

import numpy as np
from sklearn.datasets import load_wine
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fusemlp as fm

HERE = Path(__file__).parent


def run(command: list[object], rows: np.ndarray) -> list[list[str]]:
    """Builds a program, and gives the words of each line that it prints for these rows."""
    subprocess.run([*map(str, command), "-O3", "-I.", "-lm", "-o", "program"], check=True)
    text = "\n".join(" ".join(map(str, row)) for row in rows)
    printed = subprocess.check_output(["./program"], input=text, text=True)
    return [line.split() for line in printed.splitlines()]


def classify_in_c() -> None:
    wine = load_wine()
    pipeline = make_pipeline(StandardScaler(), MLPClassifier(16, max_iter=2000, random_state=0))
    pipeline.fit(wine.data, wine.target_names[wine.target])
    net = fm.from_sklearn(pipeline, dtype="float32")
    net.to_c("wine.c", name="wine")
    labels, shares = np.transpose(run(["cc", HERE / "classify.c", "wine.c"], wine.data))
    gap = abs(shares.astype(float) - net.predict_proba(wine.data).max(axis=1)).max()
    same = sum(labels == net.predict(wine.data))
    print(f"labels from C that are predict's: {same} of {len(labels)}")
    print(f"largest difference in a probability: {gap:.7f}")


def throw(launches: np.ndarray) -> np.ndarray:
    """From speeds and angles in degrees, to distances and greatest heights."""
    speed, angle = launches[:, 0], np.radians(launches[:, 1])
    return (speed**2 / 9.81 * [np.sin(2 * angle), np.sin(angle) ** 2 / 2]).T


def solve_in_fortran() -> None:
    launches = np.random.default_rng(0).uniform([10, 15], [30, 70], (2000, 2))
    net = fm.MLP(2, [fm.Dense(16, "tanh")] * 2, fm.Gaussian(2), seed=0, dtype="float64")
    net.fit(launches, throw(launches), epochs=300, optimizer=fm.BFGS())
    net.to_c("throw.c", name="throw", jacobian=True)
    printed = run(["gfortran", HERE / "aim.f90", "throw.c"], np.array([[50, 9]]))
    launch, found = np.array(printed, float).reshape(2, 1, 2)
    print("speed and angle from Fortran: {:.2f} {:.2f}".format(*launch[0]))
    print("the true distance and height there: {:.2f} {:.2f}".format(*throw(launch)[0]))
    print(f"difference from predict: {abs(found - net.predict(launch)).max():.14f}")


if __name__ == "__main__":
    classify_in_c()
    solve_in_fortran()
