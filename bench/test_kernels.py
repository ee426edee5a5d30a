"""pytest-benchmark cases that each isolate one kernel: `pytest bench`."""

from __future__ import annotations

from typing import Any

import numpy as np
import pytest
from scipy import sparse

import fusemlp as fm


def rows(count: int, columns: int, density: float = 1.0) -> np.ndarray:
    rng = np.random.default_rng(0)
    return rng.standard_normal((count, columns), np.float32) * (
        rng.random((count, columns)) < density
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("density", [1.0, 0.5, 0.1])
@pytest.mark.parametrize("units", [2, 100, 512], ids=["dots", "ragged", "wide"])
def test_forward_product(benchmark: Any, units: int, density: float, dtype: str) -> None:
    net = fm.MLP(512, [], fm.Gaussian(units), dtype=dtype, threads=1)
    assert benchmark(net.linear_outputs, rows(192, 512, density).astype(dtype)).shape[1] == units


def test_sparse_product(benchmark: Any) -> None:
    net = fm.MLP(20_000, [], fm.Gaussian(100), threads=1)
    assert len(benchmark(net.linear_outputs, sparse.csr_array(rows(500, 20_000, 0.002)))) == 500


@pytest.mark.parametrize("batch", [1, 256], ids=["dots", "transposed"])
def test_backward_product(benchmark: Any, batch: int) -> None:
    net = fm.MLP(512, [fm.Dense(512, "identity")], fm.Gaussian(), threads=1)
    assert benchmark(net.input_gradients, rows(batch, 512)).any()


@pytest.mark.parametrize("optimizer", [fm.SGD(1e-4), fm.SGD(1e-4, 0.9), fm.Adam()], ids=repr)
def test_fused_update(benchmark: Any, optimizer: Any) -> None:
    net, X = fm.MLP(256, [], fm.Gaussian(256), threads=1), rows(1024, 256)
    assert benchmark(net.fit, X, X, epochs=1, batch_size=8, optimizer=optimizer).loss[0] > 0


@pytest.mark.parametrize("name", fm.activations.NAMES)
def test_activation(benchmark: Any, name: str) -> None:
    net = fm.MLP(1, [fm.Dense(512, name)], fm.Gaussian(), threads=1)
    assert np.isfinite(benchmark(net.predict, rows(1000, 1))).all()


@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_softmax_cost(benchmark: Any, classes: int) -> None:
    net = fm.MLP(1, [], fm.Categorical(classes), threads=1)
    assert benchmark(net.loss, rows(5000, 1), np.arange(5000) % classes) > 0
