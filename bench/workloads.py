"""What the training benchmarks run: the seven named workloads, and drawn ones."""

from __future__ import annotations

import functools
import gzip
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Workload:
    name: str
    data: str  # a data set, or "normal" for made-up rows
    hidden: tuple[int, ...]
    activation: str
    optimizer: str
    batch: int
    inputs: int
    classes: int
    rows: int = 0  # of made-up data
    density: float = 1.0
    is_regression: bool = False  # then `classes` counts its targets

    @property
    def rate(self) -> float:
        return 0.01 if self.optimizer == "sgd" else 0.001

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.inputs, *self.hidden, self.classes)

    @property
    def row_flops(self) -> int:
        """Of a dense step: three products a layer, but no backward one for the first."""
        sizes = [a * b for a, b in zip(self.widths, self.widths[1:], strict=False)]
        return 6 * sum(sizes) - 2 * sizes[0]

    def describe(self) -> str:
        shape = "-".join(map(str, self.widths))
        rule = "SGD" if self.optimizer == "sgd" else "Adam"
        zeros = f", {1 - self.density:.0%} zeros" * (self.density < 1)
        return f"{shape} {self.activation}, {rule}, {self.batch}{zeros}"


SEVEN = (
    Workload("tutorial", "mnist", (500,), "tanh", "sgd", 20, 784, 10),
    Workload("mnist-default", "mnist", (100,), "relu", "adam", 200, 784, 10),
    Workload("fashion-deep", "fashion-mnist", (256, 128), "relu", "adam", 128, 784, 10),
    Workload("letter-deep", "letter", (256, 256, 256), "relu", "adam", 256, 16, 26),
    Workload("letter-small", "letter", (64, 64), "relu", "adam", 32, 16, 26),
    Workload("magic-default", "magic", (100,), "relu", "adam", 200, 10, 2),
    Workload("wide", "normal", (1024, 1024), "relu", "sgd", 512, 1024, 100, rows=10_240),
)


def drawn(seed: int, count: int) -> list[Workload]:
    """Shapes that nothing was tuned to. Sizes are log-uniform, so small ones are as common.

    The last fifth are regressions by small, smooth networks.
    """
    rng = np.random.default_rng(seed)
    size = functools.partial(log_uniform, rng)
    workloads = []
    for index in range(count):
        settings = {
            "hidden": tuple(size(3, 2048) for _ in range(rng.integers(0, 9))),
            "activation": str(rng.choice(["relu", "relu", "tanh", "sigmoid", "identity"])),
            "optimizer": str(rng.choice(["sgd", "adam"])),
            "batch": size(1, 2048),
            "inputs": size(3, 2048),
            "classes": size(1, 1000),
            "density": float(rng.choice([1, 1, 0.5, 0.2, 0.05])),
        }
        if index >= 0.8 * count:
            settings = {
                "hidden": (size(32, 96),) * rng.integers(2, 4),
                "activation": str(rng.choice(["tanh", "silu"])),
                "optimizer": "adam",
                "batch": 128,
                "inputs": size(3, 10),
                "classes": size(1, 8),
                "is_regression": True,
            }
        shape = Workload("", "normal", **settings)
        # Enough steps for an epoch of some 30 ms, within 200 MB of rows.
        steps = 4e9 / ((shape.batch + 30) * shape.row_flops + 3e5)
        steps = int(np.clip(min(steps, 5e7 / shape.batch / shape.inputs), 4, 5000))
        workloads.append(
            Workload(f"{seed}.{index}", "normal", **settings, rows=steps * shape.batch)
        )
    return workloads


def log_uniform(rng: np.random.Generator, least: int, most: int) -> int:
    return round(np.exp(rng.uniform(np.log(least), np.log(most))))


def wide_size(rng: np.random.Generator, least: int = 256) -> int:
    """Draws a log-uniform size of up to 2,048 that is not a power of two."""
    while (size := log_uniform(rng, least, 2048)).bit_count() == 1:
        pass
    return size


def drawn_wide(seed: int, count: int) -> list[Workload]:
    """Draws networks of 256 to 2,048 units a layer, at batches of 128 to 2,048.

    Every other one is ReLU and the rest are smooth. Both halves take SGD and Adam in turn.
    """
    rng = np.random.default_rng(seed)
    workloads = []
    for index in range(count):
        job = Workload(
            f"{seed}.{index}",
            "normal",
            hidden=tuple(wide_size(rng) for _ in range(rng.integers(1, 5))),
            activation=("tanh", "silu", "gelu")[index // 2 % 3] if index % 2 else "relu",
            optimizer=("sgd", "adam")[index // 2 % 2],
            batch=wide_size(rng, 128),
            inputs=wide_size(rng),
            classes=log_uniform(rng, 2, 100),
        )
        # Enough steps for an epoch of some 60 ms.
        steps = max(4, int(2e10 / (job.batch * job.row_flops)))
        workloads.append(replace(job, rows=steps * job.batch))
    return workloads


def read_idx(path: Path) -> np.ndarray:
    raw = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(raw, ">u4", raw[3], 4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape)


def images(folder: Path, part: str = "train") -> tuple[np.ndarray, np.ndarray]:
    """Pixels as bytes, and labels."""
    X = read_idx(folder / f"{part}-images-idx3-ubyte.gz")
    return X.reshape(len(X), -1), read_idx(folder / f"{part}-labels-idx1-ubyte.gz").astype(np.int64)


def load(workload: Workload, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Whole batches of float32 rows, and labels. One class stands for one yes-or-no output."""
    if workload.data == "normal":
        rng = np.random.default_rng(0)
        X = rng.standard_normal((workload.rows, workload.inputs), np.float32)
        if workload.density < 1:
            X *= rng.random(X.shape, np.float32) < workload.density
        teacher = rng.standard_normal((workload.inputs, max(workload.classes, 2)), np.float32)
        y = np.concatenate([(part @ teacher).argmax(axis=1) for part in np.array_split(X, 16)])
        if workload.is_regression:
            y = np.sin(X @ teacher[:, : workload.classes] / 2)
    elif workload.data.endswith("mnist"):
        pixels, y = images(folder / workload.data)
        X = pixels / np.float32(255)
    else:
        import pandas as pd

        table = pd.read_csv(folder / "tabular" / f"{workload.data}.csv.gz")
        y = pd.factorize(table.pop("letter" if workload.data == "letter" else "class"))[0]
        X = ((table - table.mean()) / table.std()).to_numpy(np.float32)
    rows = len(X) // workload.batch * workload.batch
    return np.ascontiguousarray(X[:rows]), y[:rows]


def initial_weights(workload: Workload) -> list[np.ndarray]:
    """Every contender starts from these, and from zero biases."""
    rng = np.random.default_rng(0)
    shapes = zip(workload.widths, workload.widths[1:], strict=False)
    return [(rng.uniform(-1, 1, x) * np.sqrt(6 / sum(x))).astype(np.float32) for x in shapes]
