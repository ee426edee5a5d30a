"""Times a loop of one's own: `Trainer` beside `fit`, JAX and PyTorch, and sampling an action."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np

import fusemlp as fm
from contenders import Epochs, fusemlp_model, jax_model, jax_step, torch_step
from report import publish
from timing import CORE_COUNTS, CORES, own_process, time_calls, time_epochs
from workloads import Workload, load

# The layers, the activation and the batch.
SHAPES = (
    ((4, 64, 64, 2), "relu", 64),
    ((4, 64, 64, 2), "relu", 256),
    ((17, 64, 64, 6), "tanh", 64),
    ((8, 128, 128, 4), "relu", 128),
    ((24, 256, 256, 4), "relu", 256),
    ((784, 256, 128, 10), "relu", 128),
)
ROUNDS = 3


def by_fit(job: Workload, X: np.ndarray, y: np.ndarray) -> Epochs:
    net, optimizer = fusemlp_model(job)
    while True:
        yield net.fit(
            X, y, epochs=1, batch_size=job.batch, optimizer=optimizer, shuffle=False
        ).loss[0]


def looping(step: Callable[..., float], X: np.ndarray, y: np.ndarray, batch: int) -> Epochs:
    batches = [
        (X[first : first + batch], y[first : first + batch]) for first in range(0, len(X), batch)
    ]
    while True:
        for inputs, labels in batches:
            loss = step(inputs, labels)
        yield float(loss)


def by_step(job: Workload, X: np.ndarray, y: np.ndarray) -> Epochs:
    return looping(fm.Trainer(*fusemlp_model(job)).step, X, y, job.batch)


def by_parts(job: Workload, X: np.ndarray, y: np.ndarray) -> Epochs:
    """The three calls alone, on a gradient that is made beforehand."""
    trainer = fm.Trainer(*fusemlp_model(job))

    def step(inputs: np.ndarray, gradient: np.ndarray) -> float:
        trainer.forward(inputs)
        trainer.backward(gradient)
        trainer.update()
        return 0.0

    gradients = np.random.default_rng(0).standard_normal((len(X), job.classes), np.float32)
    return looping(step, X, gradients / job.batch, job.batch)


def by_jax(job: Workload, X: np.ndarray, y: np.ndarray) -> Epochs:
    """Its batches are already JAX's arrays, and it waits for a result only once an epoch."""
    import jax

    step, state = jax_step(*jax_model(job), job.optimizer == "adam", job.rate)
    jitted = jax.jit(step, donate_argnums=0)

    def call(inputs: np.ndarray, labels: np.ndarray) -> float:
        nonlocal state
        state, loss = jitted(state, inputs, labels)
        return loss

    return looping(call, jax.numpy.array(X), jax.numpy.array(y), job.batch)


def by_torch(job: Workload, X: np.ndarray, y: np.ndarray) -> Epochs:
    return looping(*torch_step(job, X, y), job.batch)


OURS = {"fit": by_fit, "step": by_step, "parts": by_parts}
PEERS = {"JAX": by_jax, "PyTorch": by_torch}


def measure(name: str, job: Workload) -> float:
    """Seconds a step."""
    seconds, _ = time_epochs((OURS | PEERS)[name](job, *load(job, Path())), count=4)
    return seconds / (job.rows // job.batch)


def race() -> None:
    entries = [(x, CORES) for x in OURS] + [(x, cores) for x in PEERS for cores in CORE_COUNTS]
    results = []
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(own_process(CORES))
        calls = {
            x: ours if x[0] in OURS else stack.enter_context(own_process(x[1])) for x in entries
        }
        for widths, activation, batch in SHAPES:
            inputs, *hidden, classes = widths
            rows = batch * (1000 if max(widths) < 200 else 200)
            job = Workload(
                "", "normal", tuple(hidden), activation, "adam", batch, inputs, classes, rows
            )
            rounds = [[calls[x](measure, x[0], job) for x in entries] for _ in range(ROUNDS)]
            case = f"{'-'.join(map(str, widths))} {activation}, {batch}"
            results += [
                {"case": case, "contender": name, "cores": cores, "seconds": statistics.median(x)}
                for (name, cores), x in zip(entries, zip(*rounds, strict=True), strict=True)
            ]
    publish("steps", results)


def sampling() -> None:
    net, rng = fm.MLP(4, [64, 64], fm.Categorical(2), seed=0), np.random.default_rng(0)
    rows = itertools.cycle(rng.standard_normal((4096, 1, 4), np.float32))
    base = time_calls(lambda: net.predict_proba(next(rows)))
    print(f"One row of 4-64-64-2: predict_proba takes {base * 1e6:.2f} microseconds")
    for name, seed in (("no seed", None), ("a generator", rng), ("a number as its seed", 0)):
        seconds = time_calls(
            lambda seed=seed: net.predict_distribution(next(rows)).sample(seed=seed)
        )
        print(f"Sampling an action with {name}: {seconds / base:.1f} times that")


if __name__ == "__main__":
    race()
    sampling()
