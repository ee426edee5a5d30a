"""The test error of `fit` with named `epochs`, against PyTorch with its own initial weights.

python bench/initial_weights.py --data FOLDER            on tables that were not tuned to
python bench/initial_weights.py --data FOLDER --tuned    on those that chose the defaults
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fusemlp as fm
from defaults import Problem, problems
from report import publish

NETWORKS = [(2, 64, "relu"), (1, 256, "relu"), (8, 48, "relu"), (3, 96, "silu"), (2, 64, "tanh")]
MODULES = {"relu": nn.ReLU, "silu": nn.SiLU, "tanh": nn.Tanh}
# The first half of the rows trains, and the second half tests.
EPOCHS, SEEDS, ROWS = (20, 80), 4, 2400


def prepared(problem: Problem) -> Problem:
    """With standardized inputs, and real targets between 0 and 1."""
    X, y = problem.X[:ROWS], problem.y[:ROWS]
    X = (X - X.mean(axis=0)) / np.where(X.std(axis=0), X.std(axis=0), 1)
    y = y if problem.classes else ((y - y.min()) / np.ptp(y)).astype(np.float32)
    return problem._replace(X=X.astype(np.float32), y=y)


def our_errors(problem: Problem, network: tuple[int, int, str], seed: int) -> Iterator[float]:
    """The test log loss or RMSE after each number of `EPOCHS`."""
    (depth, units, activation), X, y = network, problem.X, problem.y
    half = len(y) // 2
    output = fm.Categorical(problem.classes) if problem.classes else fm.Gaussian()
    net = fm.MLP(X.shape[1], [fm.Dense(units, activation)] * depth, output, seed=seed)
    for epochs in np.diff(EPOCHS, prepend=0).tolist():
        net.fit(X[:half], y[:half], epochs=epochs)
        loss = net.loss(X[half:], y[half:])
        yield loss if problem.classes else (2 * loss) ** 0.5


def torch_errors(problem: Problem, network: tuple[int, int, str], seed: int) -> Iterator[float]:
    """The same with Adam's defaults and batches of 128, as `fit` has."""
    (depth, units, activation), X, y = network, torch.tensor(problem.X), torch.tensor(problem.y)
    half = len(y) // 2
    torch.manual_seed(seed)
    sizes = itertools.pairwise([X.shape[1], *[units] * depth])
    hidden = [x for size in sizes for x in (nn.Linear(*size), MODULES[activation]())]
    module = nn.Sequential(*hidden, nn.Linear(units, problem.classes or 1))
    cost, y = (nn.CrossEntropyLoss(), y) if problem.classes else (nn.MSELoss(), y[:, None])
    optimizer = torch.optim.Adam(module.parameters(), fused=True)
    for epoch in range(1, EPOCHS[-1] + 1):
        for rows in torch.randperm(half).split(128):
            optimizer.zero_grad()
            cost(module(X[rows]), y[rows]).backward()
            optimizer.step()
        if epoch in EPOCHS:
            loss = cost(module(X[half:]), y[half:]).item()
            yield loss if problem.classes else loss**0.5


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tuned", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    tables = [prepared(x) for x in problems(args.data, args.tuned) if x.kind == "tables"]
    rows = []
    for problem, network in itertools.product(tables, NETWORKS):
        ours, theirs = (
            np.log([[*errors(problem, network, seed)] for seed in range(SEEDS)]).mean(axis=0)
            for errors in (our_errors, torch_errors)
        )
        name = "{} x {} {}".format(*network)
        rows += [
            {"table": problem.name, "network": name, "epochs": epochs, "ratio": float(ratio)}
            for epochs, ratio in zip(EPOCHS, np.exp(ours - theirs), strict=True)
        ]
    publish("initial_weights", rows)


if __name__ == "__main__":
    main()
