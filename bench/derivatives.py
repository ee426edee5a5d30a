"""Races a step of Adam on the squared error of a Laplacian against JAX and PyTorch.

python bench/derivatives.py
"""

from __future__ import annotations

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import fusemlp as fm
from contenders import Epochs
from report import publish
from timing import CORE_COUNTS, CORES, own_process, time_epochs

RATE = 1e-3
Array = np.ndarray


class Job(NamedTuple):
    inputs: int
    hidden: tuple[int, ...]
    activation: str
    rows: int
    dtype: str

    @property
    def name(self) -> str:
        shape = "-".join(map(str, (self.inputs, *self.hidden, 1)))
        return f"{shape} {self.activation}, {self.rows:,}, {self.dtype}"

    @property
    def steps(self) -> int:
        """The steps that are timed together, which take JAX about a twentieth of a second."""
        work = self.rows * (self.inputs + 2) * sum(x * (x + 60) for x in self.hidden)
        return max(2, 300_000_000 // work)


TUNED = [Job(2, (20, 20, 20), "tanh", 4096, "float64"), Job(2, (64,) * 3, "tanh", 1024, "float32")]
UNTUNED = [
    Job(1, (32, 32), "tanh", 128, "float32"),
    Job(2, (50,) * 4, "tanh", 2500, "float32"),
    Job(2, (40, 40), "sin", 1000, "float64"),
    Job(3, (24,) * 3, "silu", 600, "float64"),
    Job(3, (128,) * 3, "tanh", 2000, "float32"),
    Job(6, (48, 48), "silu", 10_000, "float32"),
]


def our_epochs(net: fm.MLP, X: Array, source: Array, job: Job) -> Epochs:
    trainer, seconds = fm.Trainer(net, fm.Adam(RATE)), [(x, x) for x in range(job.inputs)]
    ones = np.ones((job.inputs, job.inputs), job.dtype)
    while True:
        for _ in range(job.steps):
            # Each column of the product is the Laplacian.
            errors = trainer.forward(X, derivatives=seconds)[..., 0] @ ones - source[:, None]
            trainer.backward(errors / len(X))
            trainer.update()
        yield float(np.mean(errors**2) / 2)


def jax_laplacian(form: str, activation: str) -> Callable[[Any, Any], Any]:
    """Returns a function of the layers and the rows, in one of three ways of writing it."""
    import jax
    import jax.numpy as jnp

    f = {"tanh": jnp.tanh, "sin": jnp.sin, "silu": jax.nn.silu}[activation]

    def value(layers: Any, x: Any) -> Any:
        for weight, bias in layers[:-1]:
            x = f(x @ weight + bias)
        return (x @ layers[-1][0] + layers[-1][1])[..., 0]

    def twice(function: Any, x: Any, direction: Any) -> Any:
        return jax.jvp(lambda x: jax.jvp(function, (x,), (direction,)), (x,), (direction,))

    def forward(layers: Any, x: Any) -> Any:
        """Carries the value, the gradient and the Laplacian together (Li and others, 2023)."""
        slopes, laplacian = jnp.eye(x.shape[1], dtype=x.dtype)[:, None], None
        for weight, bias in layers[:-1]:
            z, slopes = x @ weight + bias, slopes @ weight
            (x, first), (_, second) = twice(f, z, jnp.ones_like(z))
            bend = second * (slopes**2).sum(axis=0)
            laplacian = bend if laplacian is None else bend + first * (laplacian @ weight)
            slopes = first * slopes
        return (laplacian @ layers[-1][0])[:, 0]

    def nested(layers: Any, x: Any) -> Any:
        own, units = functools.partial(value, layers), jnp.eye(x.shape[1], dtype=x.dtype)
        return sum(twice(own, x, jnp.broadcast_to(unit, x.shape))[1][1] for unit in units)

    def hessian(layers: Any, x: Any) -> Any:
        return jax.vmap(lambda row: jnp.trace(jax.hessian(value, 1)(layers, row)))(x)

    return {"forward": forward, "nested": nested, "hessian": hessian}[form]


def jax_epochs(net: fm.MLP, X: Array, source: Array, job: Job, form: str) -> Epochs:
    import jax
    import optax

    jax.config.update("jax_enable_x64", job.dtype == "float64")
    laplacian, adam = jax_laplacian(form, job.activation), optax.adam(RATE)

    @jax.jit
    def epoch(state: Any, X: Any, source: Any) -> Any:
        def step(state: Any, _: None) -> Any:
            cost = jax.value_and_grad(lambda x: ((laplacian(x, X) - source) ** 2).mean() / 2)
            loss, gradient = cost(state[0])
            change, moments = adam.update(gradient, state[1])
            return (optax.apply_updates(state[0], change), moments), loss

        return jax.lax.scan(step, state, length=job.steps)

    layers = jax.tree.map(jax.numpy.array, list(zip(net.weights, net.biases, strict=True)))
    state, data = (layers, adam.init(layers)), jax.device_put((X, source))
    while True:
        state, losses = epoch(state, *data)
        yield float(losses[-1])


def torch_epochs(net: fm.MLP, X: Array, source: Array, job: Job) -> Epochs:
    import torch

    f = {"tanh": torch.tanh, "sin": torch.sin, "silu": torch.nn.functional.silu}[job.activation]
    weights, biases = (
        [torch.tensor(np.array(x), requires_grad=True) for x in own]
        for own in (net.weights, net.biases)
    )
    adam = torch.optim.Adam([*weights, *biases], RATE, fused=True)
    rows, wanted = torch.tensor(X, requires_grad=True), torch.tensor(source)

    def by_rows(values: Any) -> Any:
        return torch.autograd.grad(values.sum(), rows, create_graph=True)[0]

    while True:
        for _ in range(job.steps):
            x = rows
            for weight, bias in zip(weights[:-1], biases, strict=False):
                x = f(torch.addmm(bias, x, weight))
            slopes = by_rows(torch.addmm(biases[-1], x, weights[-1]))
            laplacian = sum(by_rows(slopes[:, i])[:, i] for i in range(job.inputs))
            loss = ((laplacian - wanted) ** 2).mean() / 2
            adam.zero_grad()
            loss.backward(inputs=[*weights, *biases])
            adam.step()
        yield loss.item()


def measure(contender: str, job: Job) -> tuple[float, float]:
    """Returns the seconds of a step and the last loss. All start from the same weights."""
    hidden = [fm.Dense(x, job.activation, init="glorot") for x in job.hidden]
    net = fm.MLP(job.inputs, hidden, fm.Gaussian(), seed=0, dtype=job.dtype, standardize=False)
    X = np.random.default_rng(0).uniform(-1, 1, (job.rows, job.inputs)).astype(job.dtype)
    problem, (library, *form) = (net, X, np.sin(3 * X).sum(axis=1), job), contender.split()
    make = {"fusemlp": our_epochs, "JAX": jax_epochs, "PyTorch": torch_epochs}[library]
    time.sleep(0.15)  # The threads of the contender before may still be spinning.
    seconds, loss = time_epochs(make(*problem, *form), 8)
    return seconds / job.steps, loss


def rows_for(contender: str, cores: int, jobs: list[Job]) -> list[dict[str, Any]]:
    with own_process(cores) as call:
        results = [call(measure, contender, job) for job in jobs]
    return [
        {"case": job.name, "contender": contender, "cores": cores, "seconds": seconds, "loss": loss}
        for job, (seconds, loss) in zip(jobs, results, strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuned", action="store_true", help="the shapes that were used in tuning")
    jobs = TUNED if parser.parse_args().tuned else UNTUNED
    peers = ["JAX forward", "JAX nested", "JAX hessian", "PyTorch"]
    entries = [("fusemlp", CORES), *((x, n) for x in peers for n in CORE_COUNTS)]
    publish("derivatives", [row for entry in entries for row in rows_for(*entry, jobs)])
