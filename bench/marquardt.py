"""Levenberg-Marquardt: the time of a step beside its peers', and the time to the error of BFGS.

python bench/marquardt.py steps
python bench/marquardt.py accuracy
"""

from __future__ import annotations

import argparse
import time
from typing import Any, NamedTuple

import numpy as np

import fusemlp as fm
from contenders import Epochs
from report import publish
from simulators import UNTUNED, WING, Simulator, rows_of
from timing import CORE_COUNTS, CORES, own_process

BFGS_SECONDS, STEPS = 5.0, 12
Array = np.ndarray


class Job(NamedTuple):
    simulator: Simulator
    hidden: tuple[int, ...]
    activation: str
    rows: int

    @property
    def name(self) -> str:
        shape = "-".join(map(str, (len(self.simulator[1]), *self.hidden, 1)))
        return f"{self.simulator[0].__name__}, {shape} {self.activation}, {self.rows:,}"

    def problem(self, dtype: str, seed: int = 0) -> tuple[fm.MLP, Array, Array]:
        """Returns the network, and standardized rows of which those after `rows` are for tests."""
        X, y = (
            (x - x.mean(axis=0)) / x.std(axis=0) for x in rows_of(self.simulator, self.rows + 2000)
        )
        hidden = [fm.Dense(x, self.activation) for x in self.hidden]
        net = fm.MLP(X.shape[1], hidden, fm.Gaussian(), seed=seed, dtype=dtype, standardize=False)
        return net, X.astype(dtype), y.astype(dtype)


JOBS = [
    Job(UNTUNED[0], (16, 16), "tanh", 2000),
    Job(UNTUNED[1], (12, 12), "silu", 500),
    Job(UNTUNED[2], (20, 20, 20), "tanh", 4000),
    Job(UNTUNED[3], (36, 36), "silu", 4000),
    Job(WING, (40,), "tanh", 1000),
]
# This one has more parameters than rows.
WIDE = Job(WING, (48, 48), "tanh", 400)


def our_steps(net: fm.MLP, X: Array, y: Array, _: Job) -> Epochs:
    solver = fm.LeastSquares(net, [fm.Observations(X, y)])
    while True:
        solver.step()
        yield 2 * solver.cost


def jax_steps(net: fm.MLP, X: Array, y: Array, job: Job) -> Epochs:
    import jax
    import jax.numpy as jnp
    from jax.flatten_util import ravel_pytree
    from jax.scipy.linalg import cho_factor, cho_solve

    jax.config.update("jax_enable_x64", X.dtype == np.float64)
    f = {"tanh": jnp.tanh, "silu": jax.nn.silu}[job.activation]
    point, unravel = ravel_pytree(
        jax.tree.map(jnp.array, [*zip(net.weights, net.biases, strict=True)])
    )

    def value(layers: Any, x: Any) -> Any:
        for weight, bias in layers[:-1]:
            x = f(x @ weight + bias)
        return (x @ layers[-1][0] + layers[-1][1])[..., 0]

    @jax.jit
    def step(point: Any, damping: Any, X: Any, y: Any) -> Any:
        values, parts = jax.vmap(jax.value_and_grad(value), (None, 0))(unravel(point), X)
        slopes = jnp.hstack([x.reshape(len(X), -1) for x in jax.tree.leaves(parts)])
        errors, is_tall = values - y, len(X) >= len(point)
        gram = slopes.T @ slopes if is_tall else slopes @ slopes.T
        right, loss = errors @ slopes if is_tall else errors, (errors**2).mean()

        def attempt(last: Any) -> Any:
            damping = 3 * last[1]
            found = cho_solve(cho_factor(gram + damping * jnp.eye(len(gram))), right)
            new = point - (found if is_tall else found @ slopes)
            return new, damping, ((value(unravel(new), X) - y) ** 2).mean()

        def has_failed(last: Any) -> Any:
            return ~(last[2] < loss) & (last[1] < 1e10)

        return jax.lax.while_loop(has_failed, attempt, (point, damping / 9, loss))

    damping, data = jnp.array(10, X.dtype), jax.device_put((X, y))
    while True:
        point, damping, loss = step(point, damping, *data)
        yield float(loss)


def torch_steps(net: fm.MLP, X: Array, y: Array, job: Job) -> Epochs:
    import torch
    import torch_levenberg_marquardt as package

    layers: list[Any] = []
    for weight, bias in zip(net.weights, net.biases, strict=True):
        linear = torch.nn.Linear(*weight.shape)
        linear.weight.data, linear.bias.data = torch.tensor(weight.T.copy()), torch.tensor(bias)
        layers += [linear, {"tanh": torch.nn.Tanh, "silu": torch.nn.SiLU}[job.activation]()]
    model, data = torch.nn.Sequential(*layers[:-1]), (torch.tensor(X), torch.tensor(y[:, None]))
    module = package.training.LevenbergMarquardtModule(model, solve_method="cholesky")
    while True:
        yield module.training_step(*data)[1].item()


def time_steps(contender: str, job: Job, dtype: str) -> tuple[float, float]:
    """Returns the mean seconds of a step, retries included, and the last mean squared error."""
    net, X, y = job.problem(dtype)
    make = {"fusemlp": our_steps, "JAX": jax_steps, "PyTorch": torch_steps}[contender]
    steps = make(net, X[: job.rows], y[: job.rows], job)
    next(steps), next(steps)  # These may compile.
    start = time.perf_counter()
    losses = [next(steps) for _ in range(STEPS)]
    return (time.perf_counter() - start) / STEPS, losses[-1]


def step_rows() -> list[dict[str, Any]]:
    rows = []
    entries = [("fusemlp", CORES), *((x, n) for x in ("JAX", "PyTorch") for n in CORE_COUNTS)]
    for contender, cores in entries:
        with own_process(cores) as call:
            for job, dtype in ((x, y) for x in [*JOBS, WIDE] for y in ("float64", "float32")):
                seconds, loss = call(time_steps, contender, job, dtype)
                row = {"case": job.name, "dtype": dtype, "contender": contender, "cores": cores}
                rows.append(row | {"seconds": seconds, "loss": loss})
    return rows


def accuracy_rows(job: Job, seed: int) -> list[dict[str, Any]]:
    """Finds the least errors that BFGS reaches in its time, and when the other method does."""
    parts = {"training": slice(job.rows), "test": slice(job.rows, None)}

    def curve(optimizer: Any, targets: Array) -> Array:
        """Returns rows of the seconds so far and the errors on both parts."""
        net, X, y = job.problem("float64", seed)
        points, testing = [], 0.0

        def test(net: fm.MLP, history: fm.History) -> bool:
            nonlocal testing
            seconds, start = history.seconds[-1] - testing, time.perf_counter()
            if not points or seconds > 1.02 * points[-1][0] or seconds > BFGS_SECONDS:
                points.append(
                    [seconds, *((2 * net.loss(X[x], y[x])) ** 0.5 for x in parts.values())]
                )
            is_done = seconds > BFGS_SECONDS or (np.array(points[-1][1:]) <= targets).all()
            testing += time.perf_counter() - start
            return bool(is_done)

        test.needs_noise = False
        net.fit(X[: job.rows], y[: job.rows], optimizer=optimizer, epochs=10**6, callbacks=[test])
        return np.array(points)

    targets = curve(fm.BFGS(), np.zeros(2))[:, 1:].min(axis=0)
    seconds, *errors = curve(fm.LevenbergMarquardt(), targets).T
    return [
        {"case": job.name, "part": part, "target": target, "error": own.min()}
        | {"seconds": seconds[own <= target].min(initial=BFGS_SECONDS)}
        for part, target, own in zip(parts, targets, errors, strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["steps", "accuracy"])
    if parser.parse_args().part == "steps":
        publish("marquardt_steps", step_rows())
    else:
        with own_process(CORES) as call:
            rows = [x for job in JOBS for seed in range(2) for x in call(accuracy_rows, job, seed)]
        publish("marquardt_accuracy", [x | {"limit": BFGS_SECONDS} for x in rows])
