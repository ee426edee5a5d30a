"""Microseconds a step on sparse rows, as the columns grow, beside PyTorch's EmbeddingBag.

python bench/sparse_steps.py
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from report import publish
from timing import CORE_COUNTS, CORES, own_process

STEPS, BATCH, NONZEROS = 400, 128, 50
COLUMNS = 100_000, 10_000_000
# The first layer's units, the optimizer, and the weight decay. No units is a linear model.
CASES = {
    "Linear model, SGD": (0, "sgd", 0),
    "16 units, SGD": (16, "sgd", 0),
    "48 units, SGD": (48, "sgd", 0),
    "16 units, lazy Adam": (16, "adam", 0),
    "The same with weight decay": (16, "adam", 0.01),
}
WAYS = {"fit": "`fit`", "step": "`Trainer.step`", "torch": "PyTorch"}


def problem(columns: int) -> tuple[Any, np.ndarray]:
    """The columns are drawn evenly, which is the worst case for the caches."""
    rng, rows = np.random.default_rng(0), STEPS * BATCH
    band = columns // NONZEROS
    places = (rng.integers(band, size=(rows, NONZEROS)) + band * np.arange(NONZEROS)).ravel()
    parts = (
        rng.random(len(places), np.float32),
        np.int32(places),
        np.int32(np.arange(rows + 1) * NONZEROS),
    )
    return sparse.csr_array(parts, (rows, columns)), rng.integers(2, size=rows)


def ours(way: str, columns: int, units: int, rule: str, decay: float) -> Callable[[], object]:
    import fusemlp as fm

    X, y = problem(columns)
    net = fm.MLP(columns, [units] * (units > 0), fm.Bernoulli(), seed=0, standardize=False)
    settings: dict[str, Any] = {"optimizer": fm.SGD(0.1) if rule == "sgd" else fm.Adam(lazy=True)}
    settings["weight_decay"] = decay
    if way == "fit":
        return lambda: net.fit(X, y, epochs=1, batch_size=BATCH, **settings)
    trainer = fm.Trainer(net, **settings)
    batches = [(X[x : x + BATCH], y[x : x + BATCH]) for x in range(0, len(y), BATCH)]
    return lambda: [trainer.step(*batch) for batch in batches]


def theirs(_: str, columns: int, units: int, rule: str, __: float) -> Callable[[], object]:
    """Its batches are cut beforehand. It has no decay with sparse gradients."""
    import torch
    from torch import nn

    X, y = problem(columns)
    bag = nn.EmbeddingBag(columns, max(units, 1), mode="sum", sparse=True)
    bias = nn.Parameter(torch.zeros(max(units, 1)))
    rest = nn.Sequential(*([nn.ReLU(), nn.Linear(units, 1)] if units else []))
    groups = [*bag.parameters()], [bias, *rest.parameters()]
    optimizers = [torch.optim.SGD([*groups[0], *groups[1]], 0.1)]
    if rule == "adam":
        optimizers = [torch.optim.SparseAdam(groups[0]), torch.optim.Adam(groups[1], fused=True)]
    parts = X.indices.astype(np.int64), X.data, y.astype(np.float32)
    batches = list(zip(*(torch.tensor(x).view(STEPS, -1) for x in parts), strict=True))
    starts = torch.arange(BATCH) * NONZEROS

    def epoch() -> None:
        for places, values, labels in batches:
            z = rest(bag(places, starts, values) + bias)
            nn.functional.binary_cross_entropy_with_logits(z[:, 0], labels).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    return epoch


def measure(way: str, *case: Any) -> float:
    """The better of two epochs after the first."""
    epoch, times = (theirs if way == "torch" else ours)(way, *case), []
    for _ in range(3):
        start = time.perf_counter()
        epoch()
        times.append(time.perf_counter() - start)
    return min(times[1:]) / STEPS


def main() -> None:
    rows = []
    for way, cores in [("fit", CORES), ("step", CORES), *(("torch", x) for x in CORE_COUNTS)]:
        with own_process(cores) as call:
            for (name, case), columns in itertools.product(CASES.items(), COLUMNS):
                if way != "torch" or not case[2]:
                    row = {"case": name, "columns": columns, "contender": WAYS[way], "cores": cores}
                    rows.append(row | {"seconds": call(measure, way, columns, *case)})
    publish("sparse_steps", rows)


if __name__ == "__main__":
    main()
