"""The ways to fit a simulator. Each gives (seconds, test error) for runs of growing length."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import fusemlp as fm
import simulators

Array = np.ndarray
Curve = Iterator[tuple[float, float]]
ROWS, TEST_ROWS = 8192, 4096
ADAM_EPOCHS, ADAM_RATES, ADAM_BATCH = 300, (1e-3, 3e-3, 1e-2), 128
# These were chosen on the tuned simulators.
SOAP_RATE, SOAP_BATCH = 0.04, 128


class Problem(NamedTuple):
    name: str
    X: Array  # the test rows come last; both are standardised
    y: Array
    units: tuple[int, ...]
    activation: str

    @classmethod
    def of(cls, name: str, X: Array, y: Array, units: tuple[int, ...], activation: str) -> Problem:
        y = y.reshape(len(y), -1)
        X, y = (X - X.mean(axis=0)) / X.std(axis=0), y - y.mean(axis=0)
        return cls(name, X, y / y.std(), units, activation)

    @classmethod
    def simulated(cls, simulator: Any, units: tuple[int, ...], activation: str) -> Problem:
        rows = simulators.rows_of(simulator, ROWS + TEST_ROWS)
        return cls.of(simulator[0].__name__, *rows, units, activation)

    def training(self, dtype: str = "float32") -> tuple[Array, Array]:
        """A whole number of batches."""
        rows = len(self.X) * 2 // 3 // 256 * 256
        return self.X[:rows].astype(dtype), self.y[:rows].astype(dtype)

    def error(self, predict: Any) -> float:
        first = len(self.X) * 2 // 3
        found = np.asarray(predict(self.X[first:])).reshape(self.y[first:].shape)
        return float(np.sqrt(np.mean((found - self.y[first:]) ** 2)))

    def network(self, dtype: str = "float32") -> fm.MLP:
        """Every contender starts from its weights."""
        hidden = [fm.Dense(x, self.activation, init="glorot") for x in self.units]
        output = fm.Gaussian(self.y.shape[1])
        return fm.MLP(self.X.shape[1], hidden, output, seed=0, dtype=dtype, standardize=False)


def lengths() -> Iterator[int]:
    """Epochs, each about 1.25 times the last."""
    return (x for x, _ in itertools.groupby(round(2 * 1.25**power) for power in itertools.count()))


def our_run(problem: Problem, dtype: str = "float32", **settings: Any) -> tuple[float, float]:
    net, data = problem.network(dtype), problem.training(dtype)
    start = time.perf_counter()
    net.fit(*data, **settings)
    return time.perf_counter() - start, problem.error(net.predict)


def our_soap(problem: Problem) -> Curve:
    optimizer = fm.SOAP(fm.Cosine(SOAP_RATE, warmup=0.02))
    our_run(problem, epochs=1, optimizer=optimizer)
    for epochs in lengths():
        yield our_run(problem, epochs=epochs, batch_size=SOAP_BATCH, optimizer=optimizer)


def our_adam(problem: Problem, epochs: int, dtype: str = "float32") -> tuple[float, float]:
    """At the best of three rates."""
    settings = {"epochs": epochs, "batch_size": ADAM_BATCH}
    runs = [
        our_run(problem, dtype, optimizer=fm.Adam(fm.Cosine(x)), **settings) for x in ADAM_RATES
    ]
    return min(runs, key=lambda run: run[1])


def jax_model(problem: Problem) -> tuple[Any, Any, Any]:
    """The first parameters, the network's function, and the loss."""
    import jax

    net, activation = problem.network(), getattr(jax.nn, problem.activation)

    def predict(layers: Any, x: Any) -> Any:
        for weight, bias in layers[:-1]:
            x = activation(x @ weight + bias)
        return x @ layers[-1][0] + layers[-1][1]

    layers = [tuple(map(jax.numpy.array, x)) for x in zip(net.weights, net.biases, strict=True)]
    return layers, predict, lambda layers, x, y: ((predict(layers, x) - y) ** 2).sum() / len(x) / 2


def jax_adam(problem: Problem) -> tuple[float, float]:
    """An epoch is one jitted scan. The run with the least error, without its compilation."""
    import jax
    import optax

    (first, predict, loss), (X, y) = jax_model(problem), map(jax.numpy.array, problem.training())
    cosine = optax.cosine_decay_schedule(1.0, ADAM_EPOCHS * len(X) // ADAM_BATCH)
    adam = optax.adam(cosine)

    @jax.jit
    def epoch(state: Any, order: Any, rate: float) -> Any:
        def step(now: Any, rows: Any) -> Any:
            changes, moments = adam.update(jax.grad(loss)(now[0], X[rows], y[rows]), now[1])
            return (
                jax.tree.map(lambda x, change: x + rate * change, now[0], changes),
                moments,
            ), None

        return jax.lax.scan(step, state, order)[0]

    def run(rate: float, epochs: int) -> tuple[float, float]:
        rng, state, start = np.random.default_rng(0), (first, adam.init(first)), time.perf_counter()
        for _ in range(epochs):
            state = epoch(
                state, rng.permutation(len(X)).astype(np.int32).reshape(-1, ADAM_BATCH), rate
            )
        jax.block_until_ready(state)
        return time.perf_counter() - start, problem.error(lambda x: predict(state[0], x))

    run(1e-3, 2)
    return min((run(rate, ADAM_EPOCHS) for rate in ADAM_RATES), key=lambda found: found[1])


def scipy_lbfgs(problem: Problem) -> Curve:
    """On JAX's jitted gradient. One long run is looked at along the way."""
    import jax
    import scipy.optimize
    from jax.flatten_util import ravel_pytree
    from threadpoolctl import threadpool_limits

    (first, predict, loss), (X, y) = jax_model(problem), map(jax.numpy.array, problem.training())
    flat, unravel = ravel_pytree(first)
    both = jax.jit(jax.value_and_grad(lambda x: loss(unravel(x), X, y)))
    both(flat)
    path, start = [], time.perf_counter()

    def note(point: Array) -> None:
        path.append((time.perf_counter() - start, point.astype(np.float32)))
        if path[-1][0] > 5:
            raise StopIteration

    with threadpool_limits(1, "blas"):
        scipy.optimize.minimize(
            lambda x: tuple(np.float64(part) for part in both(x.astype(np.float32))),
            np.float64(flat),
            method="L-BFGS-B",
            jac=True,
            callback=note,
            options={"maxiter": 10**6, "maxfun": 10**6, "ftol": 0, "gtol": 0, "maxcor": 30},
        )
    for place in np.unique(np.geomspace(min(30, len(path)), len(path), 12).astype(int)):
        seconds, point = path[place - 1]
        yield seconds, problem.error(lambda x, at=point: predict(unravel(at), x))


def torch_soap(problem: Problem, rate: float = 0.04, batch: int = 1024) -> Curve:
    """That of the package pytorch-optimizer, at its best settings on the tuned simulators."""
    import torch
    from pytorch_optimizer import SOAP
    from torch import nn

    torch.set_flush_denormal(True)
    X, y = map(torch.tensor, problem.training())
    for epochs in itertools.islice(lengths(), 4, None, 2):
        layers: list[nn.Module] = []
        for weight in problem.network().weights:
            linear = nn.Linear(*weight.shape)
            linear.load_state_dict(
                {"weight": torch.tensor(weight.T.copy()), "bias": 0 * linear.bias}
            )
            layers += [linear, {"tanh": nn.Tanh, "silu": nn.SiLU}[problem.activation]()]
        model, steps = nn.Sequential(*layers[:-1]), epochs * len(X) // batch
        optimizer = SOAP(
            model.parameters(), rate, (0.9, 0.95), weight_decay=0, precondition_1d=True, eps=1e-12
        )
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, rate, steps, pct_start=0.02, cycle_momentum=False
        )
        start = time.perf_counter()
        for _ in range(epochs):
            for rows in torch.randperm(len(X)).view(-1, batch):
                optimizer.zero_grad()
                (((model(X[rows]) - y[rows]) ** 2).sum() / batch / 2).backward()
                optimizer.step()
                schedule.step()
        seconds = time.perf_counter() - start
        yield seconds, problem.error(lambda x, net=model: net(torch.tensor(x).float()).detach())
