"""Each contender takes a workload and its data, and yields the mean loss after each epoch.

An epoch includes shuffling. Imports are local, since each contender has a process to itself.
"""

from __future__ import annotations

import functools
import operator
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from workloads import Workload, initial_weights

Epochs = Iterator[float]


def fusemlp_model(job: Workload, dtype: str = "float32") -> tuple[Any, Any]:
    """The network and its optimizer."""
    import fusemlp as fm

    output = fm.Categorical(job.classes) if job.classes > 1 else fm.Bernoulli()
    if job.is_regression:
        output = fm.Gaussian(job.classes)
    hidden = [fm.Dense(units, job.activation) for units in job.hidden]
    net = fm.MLP(job.inputs, hidden, output, seed=0, dtype=dtype)
    net.weights = initial_weights(job)
    return net, (fm.SGD if job.optimizer == "sgd" else fm.Adam)(job.rate)


def fusemlp_epochs(
    job: Workload, X: np.ndarray, y: np.ndarray, dtype: str = "float32", precision: str = ""
) -> Epochs:
    """One `fit` call an epoch, so that its checks and fixed costs count every time."""
    net, optimizer = fusemlp_model(job, dtype)
    X = X.astype(dtype, copy=False)
    settings = {"batch_size": job.batch, "optimizer": optimizer, "precision": precision or dtype}
    while True:
        yield net.fit(X, y, epochs=1, **settings).loss[0]


def jax_step(
    loss: Callable[..., Any], parameters: Any, adam: bool, rate: float, statistics: Any = None
) -> tuple[Any, Any]:
    """step(state, X, y), which gives the next state and the loss; and the first state.

    loss(parameters, X, y, step) is a batch's mean. If there are running `statistics`, it takes them
    as a last argument, and returns the mean and their next values.
    """
    import jax
    import jax.numpy as jnp

    tree_map = jax.tree.map

    def stateless(*arguments: Any) -> Any:
        return loss(*arguments[:-1]), None

    differentiate = jax.value_and_grad(stateless if statistics is None else loss, has_aux=True)

    def step(state: Any, X: Any, y: Any) -> Any:
        parameters, mean, square, count, running = state
        (value, running), slopes = differentiate(parameters, X, y, count, running)
        count += 1
        if not adam:
            parameters = tree_map(lambda p, g: p - rate * g, parameters, slopes)
            return (parameters, (), (), count, running), value
        mean = tree_map(lambda m, g: 0.9 * m + 0.1 * g, mean, slopes)
        square = tree_map(lambda v, g: 0.999 * v + 0.001 * g * g, square, slopes)
        root = jnp.sqrt(1 - 0.999**count)
        size = rate * root / (1 - 0.9**count)
        parameters = tree_map(
            lambda p, m, v: p - size * m / (jnp.sqrt(v) + 1e-8 * root), parameters, mean, square
        )
        return (parameters, mean, square, count, running), value

    parameters = tree_map(jnp.array, parameters)
    moments = [tree_map(jnp.zeros_like, parameters) if adam else () for _ in range(2)]
    return step, (parameters, *moments, jnp.float32(0), tree_map(jnp.array, statistics))


def jax_trainer(
    loss: Callable[..., Any],
    parameters: Any,
    X: Any,
    y: Any,
    batch: int,
    adam: bool,
    rate: float,
    statistics: Any = None,
) -> Epochs:
    """A whole epoch is one jitted scan."""
    import jax

    step, state = jax_step(loss, parameters, adam, rate, statistics)

    @functools.partial(jax.jit, donate_argnums=0)
    def epoch(state: Any, X: Any, y: Any, order: Any) -> Any:
        def step_on(state: Any, rows: Any) -> Any:
            return step(state, *jax.tree.map(lambda x: x[rows], (X, y)))

        state, losses = jax.lax.scan(step_on, state, order)
        return state, losses.mean()

    X, y = jax.tree.map(jax.numpy.array, (X, y))
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(len(X)).astype(np.int32).reshape(-1, batch)
        state, value = epoch(state, X, y, order)
        yield float(value)


def jax_model(job: Workload, bfloat16: bool = False) -> tuple[Callable[..., Any], Any]:
    """The loss, and the first parameters."""
    import jax

    from jax_models import activation_named, bfloat16_product

    activation = activation_named(job.activation)
    product = bfloat16_product if bfloat16 else operator.matmul

    def loss(layers: Any, x: Any, labels: Any, _: Any) -> Any:
        for weight, bias in layers[:-1]:
            x = activation(product(x, weight) + bias)
        z = product(x, layers[-1][0]) + layers[-1][1]
        if job.is_regression:
            return ((z - labels) ** 2).sum(axis=1).mean() / 2
        if job.classes == 1:
            return jax.nn.softplus((1 - 2 * labels) * z[:, 0]).mean()
        return -(jax.nn.one_hot(labels, job.classes) * jax.nn.log_softmax(z)).sum(axis=1).mean()

    return loss, [(weight, np.zeros_like(weight[0])) for weight in initial_weights(job)]


def jax_epochs(job: Workload, X: np.ndarray, y: np.ndarray, bfloat16: bool = False) -> Epochs:
    return jax_trainer(
        *jax_model(job, bfloat16), X, y, job.batch, job.optimizer == "adam", job.rate
    )


def torch_step(
    job: Workload, X: np.ndarray, y: np.ndarray, bfloat16: bool = False, compiled: bool = False
) -> tuple[Callable[..., float], Any, Any]:
    """step(inputs, labels), which gives the loss; and the data as tensors."""
    import torch
    from torch import nn

    activations = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "identity": nn.Identity}
    activations |= {"silu": nn.SiLU, "gelu": nn.GELU}
    layers: list[nn.Module] = []
    for weight in initial_weights(job):
        linear = nn.Linear(*weight.shape)
        linear.load_state_dict({"weight": torch.tensor(weight.T), "bias": 0 * linear.bias})
        layers += [linear, activations[job.activation]()]
    model = nn.Sequential(*layers[:-1])
    inputs, labels, cost = torch.tensor(X), torch.tensor(y), nn.CrossEntropyLoss()
    if job.is_regression:
        cost = nn.MSELoss()
    elif job.classes == 1:
        labels, cost = labels.float()[:, None], nn.BCEWithLogitsLoss()

    def forward(inputs: Any, labels: Any) -> Any:
        return cost(model(inputs), labels)

    step = torch_update(forward, model, job.optimizer == "adam", job.rate, bfloat16, compiled)
    return step, inputs.bfloat16() if bfloat16 else inputs, labels


def torch_update(
    forward: Callable[..., Any], model: Any, adam: bool, rate: float, bfloat16: bool, compiled: bool
) -> Callable[..., float]:
    """Returns a function that takes a step on the loss `forward(*batch)`, and returns that loss.

    With `bfloat16`, the forward pass runs under autocast, and the weights stay float32. With
    `compiled`, torch.compile gets the network and its loss.
    """
    import torch

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.set_flush_denormal(True)
    kind = torch.optim.Adam if adam else torch.optim.SGD
    optimizer = kind(model.parameters(), lr=rate, fused=True)
    if bfloat16:
        forward = torch.autocast("cpu", torch.bfloat16)(forward)
    if compiled:
        torch.compiler.reset()  # It stops compiling a function that it has seen with 8 networks.
        forward = torch.compile(forward, dynamic=False)

    def step(*batch: Any) -> float:
        optimizer.zero_grad()
        loss = forward(*batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def torch_trainer(step: Callable[..., float], *tensors: Any, batch: int) -> Epochs:
    import torch

    while True:
        batches = torch.randperm(len(tensors[0])).split(batch)
        yield float(np.mean([step(*[x.index_select(0, y) for x in tensors]) for y in batches]))


def torch_epochs(job: Workload, X: np.ndarray, y: np.ndarray, **options: bool) -> Epochs:
    return torch_trainer(*torch_step(job, X, y, **options), batch=job.batch)


def estimator_settings(job: Workload) -> dict[str, Any]:
    renamed = {"sigmoid": "logistic", "silu": "tanh", "gelu": "tanh"}
    return {
        "hidden_layer_sizes": job.hidden,
        "activation": renamed.get(job.activation, job.activation),
        "solver": job.optimizer,
        "batch_size": job.batch,
        "learning_rate_init": job.rate,
        "momentum": 0,
        "nesterovs_momentum": False,
        "random_state": 0,
    }


def sklearn_epochs(job: Workload, X: np.ndarray, y: np.ndarray) -> Epochs:
    """It draws its own weights, gives two classes one output, and has tanh for SiLU and GELU."""
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    warnings.simplefilter("ignore")
    settings = estimator_settings(job) | {"random_state": np.random.RandomState(0)}
    model = (MLPRegressor if job.is_regression else MLPClassifier)(**settings, alpha=0)
    classes = {} if job.is_regression else {"classes": np.arange(max(job.classes, 2))}
    while True:
        yield model.partial_fit(X, y, **classes).loss_


CONTENDERS: dict[str, Callable[..., Epochs]] = {
    "fusemlp": fusemlp_epochs,
    "fusemlp64": functools.partial(fusemlp_epochs, dtype="float64"),
    "fusemlp-int16": functools.partial(fusemlp_epochs, precision="int16"),
    "jax": jax_epochs,
    "jax-bf16": functools.partial(jax_epochs, bfloat16=True),
    "torch": torch_epochs,
    "torch-bf16": functools.partial(torch_epochs, bfloat16=True),
    "torch-compiled": functools.partial(torch_epochs, compiled=True),
    "torch-bf16-compiled": functools.partial(torch_epochs, bfloat16=True, compiled=True),
    "sklearn": sklearn_epochs,
}
