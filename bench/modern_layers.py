"""Races a training step with normalisation, gates, skips and several heads against JAX and PyTorch.

python bench/modern_layers.py
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import fusemlp as fm
from contenders import Epochs, jax_trainer, torch_trainer, torch_update
from race import NAMES, ON_ALL_CORES, race, without_slow_bfloat16
from report import publish
from timing import CORE_COUNTS, CORES, time_epochs

CLASSES = fm.Categorical(10)


class Size(NamedTuple):
    inputs: int
    units: int
    batch: int
    steps: int  # of an epoch
    rate: float


SIZES = {"small": Size(16, 64, 64, 400, 1e-3), "large": Size(500, 1000, 500, 5, 1e-4)}


class Job(NamedTuple):
    name: str
    size: Size


def cases(units: int) -> dict[str, tuple[list[Any], Any]]:
    """Returns the hidden layers and the output of each case."""
    unbiased, relu = fm.Dense(units, "identity", bias=False), fm.Activation("relu")
    return {
        "BatchNorm": ([unbiased, fm.BatchNorm(), relu] * 2, CLASSES),
        "RMSNorm": ([unbiased, fm.RMSNorm(), relu] * 2, CLASSES),
        "Gated": ([fm.Gated(units)] * 2, CLASSES),
        "Concat": ([fm.Concat([units]), units], CLASSES),
        "Residual with a projection": ([fm.Residual([units, units], shortcut="linear")], CLASSES),
        "Several heads": ([units, units], {"kind": fm.Categorical(3), "price": fm.Gaussian()}),
        "Bounded": ([units, units], fm.Bounded(4)),
    }


def targets_for(output: Any, X: np.ndarray, rng: np.random.Generator) -> Any:
    """Returns noisy targets, so that every contender's loss stays well above zero."""
    if isinstance(output, Mapping):
        return {name: targets_for(head, X, rng) for name, head in output.items()}
    signal = X[:, : output.width] + rng.standard_normal((len(X), output.width), np.float32) / 2
    return signal.argmax(axis=1) if isinstance(output, fm.Categorical) else np.tanh(signal)


def our_epochs(net: fm.MLP, X: np.ndarray, y: Any, size: Size, precision: str) -> Epochs:
    settings = {"batch_size": size.batch, "optimizer": fm.Adam(size.rate), "precision": precision}
    while True:
        yield net.fit(X, y, epochs=1, **settings).loss[0]


def jax_epochs(net: fm.MLP, X: np.ndarray, y: Any, size: Size, bfloat16: bool) -> Epochs:
    from jax_models import model_of

    loss, parameters, statistics = model_of(net, bfloat16)
    return jax_trainer(loss, parameters, X, y, size.batch, True, size.rate, statistics)


def torch_epochs(
    net: fm.MLP, X: np.ndarray, y: Any, size: Size, bfloat16: bool, compiled: bool
) -> Epochs:
    import torch

    from torch_modules import model_of

    step = torch_update(*model_of(net), True, size.rate, bfloat16, compiled)
    inputs = torch.tensor(X, dtype=torch.bfloat16 if bfloat16 else torch.float32)
    targets = map(torch.tensor, y.values() if isinstance(y, dict) else [y])
    return torch_trainer(step, inputs, *targets, batch=size.batch)


def measure(contender: str, job: Job) -> tuple[float, float]:
    """Returns the seconds of a step and the last epoch's loss. All start from the same weights."""
    size, rng = job.size, np.random.default_rng(0)
    net = fm.MLP(size.inputs, *cases(size.units)[job.name], seed=0, standardize=False)
    X = rng.standard_normal((size.steps * size.batch, size.inputs), np.float32)
    problem = net, X, targets_for(net.output, X, rng), size
    library, *options = contender.split("-")
    if library == "jax":
        epochs = jax_epochs(*problem, "bf16" in options)
    elif library == "torch":
        epochs = torch_epochs(*problem, "bf16" in options, "compiled" in options)
    else:
        epochs = our_epochs(*problem, "int16" if options else "float32")
    time.sleep(0.15)  # The threads of the contender before may still be spinning.
    seconds, loss = time_epochs(epochs)
    return seconds / size.steps, loss


def entries_for(size: str) -> list[tuple[str, int]]:
    """Returns each contender and its number of cores."""
    if size == "small":
        names = ["fusemlp", "jax", "torch"]
        return [(x, n) for x in names for n in ([CORES] if x in ON_ALL_CORES else CORE_COUNTS)]
    peers = without_slow_bfloat16(["jax", "jax-bf16", "torch", "torch-bf16"])
    # Compiling takes seconds for each case, so only PyTorch's faster precision is compiled.
    compiled = "torch-bf16-compiled" if "torch-bf16" in peers else "torch-compiled"
    return [(x, CORES) for x in ("fusemlp", "fusemlp-int16", *peers, compiled)]


def rows_for(name: str, rounds: int) -> list[dict[str, Any]]:
    size = SIZES[name]
    title = f"{size.inputs} inputs, {size.units:,} units, batches of {size.batch}"
    results = race([Job(x, size) for x in cases(size.units)], entries_for(name), measure, rounds)
    return [
        {"size": title, "case": case, "contender": NAMES.get(contender, contender)}
        | {"cores": cores, "seconds": seconds, "loss": loss}
        for case, by_contender in results.items()
        for contender, by_cores in by_contender.items()
        for cores, (seconds, loss) in by_cores.items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=3, help="their median counts")
    args = parser.parse_args()
    publish("modern_layers", [row for x in args.sizes for row in rows_for(x, args.rounds)])
