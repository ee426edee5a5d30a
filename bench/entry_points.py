"""Every public call beside its fastest peer, on a small input and a large one.

python bench/entry_points.py [CALL ...]

Each function below gives the calls that do one job, by contender. A peer has the same weights.
"""

from __future__ import annotations

import argparse
import functools
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fusemlp as fm
import serve
import serving_peers
from report import publish
from timing import CORE_COUNTS, CORES, own_process, time_calls

Call = Callable[[], object]
# The widths, and the rows.
SIZES = {"small": ((12, 48, 48, 3), 32), "large": ((200, 400, 300, 20), 20_000)}


class Case(NamedTuple):
    widths: tuple[int, ...]
    X: np.ndarray
    folder: Path
    cores: int

    def network(self, output: Any = fm.Categorical) -> tuple[fm.MLP, np.ndarray]:
        """With targets."""
        *hidden, outputs = self.widths[1:]
        net = fm.MLP(self.widths[0], hidden, output(outputs), seed=0, standardize=False)
        y = np.ascontiguousarray(self.X[:, :outputs])
        return net, y.argmax(axis=1) if output is fm.Categorical else y

    def jitted(self, make: Callable[..., Any]) -> Call:
        """make(outputs, cost) gives a function of (parameters, X, y). Its results go to NumPy."""
        import jax

        from jax_models import affine, forward, loss_of

        net, y = self.network()
        weights = jax.tree.map(jax.numpy.array, dict(net.parameters))
        function = jax.jit(
            make(
                lambda p, x: affine(p, "output", forward(net.hidden, p, "hidden", x, 0)),
                lambda p, x, y: loss_of(net)(p, x, y, 0),
            )
        )
        return lambda: jax.tree.map(np.asarray, function(weights, self.X, y))

    def module(self) -> Any:
        from torch import nn

        sizes = zip(self.widths, self.widths[1:], strict=False)
        return nn.Sequential(*[x for pair in sizes for x in (nn.Linear(*pair), nn.ReLU())][:-1])

    def served(self, engine: Any) -> Call:
        serve.save_for_serving(self.widths, path := self.folder / "served.safetensors")
        return functools.partial(engine(path.with_suffix(".onnx"), self.cores), self.X)


def predict_proba(case: Case, who: str) -> Call:
    if who == "fusemlp":
        return functools.partial(case.network()[0].predict_proba, case.X)
    return case.served(serving_peers.RUNTIMES[who])


def ensemble(case: Case, who: str) -> Call:
    """Five networks. A peer runs the graph from `to_onnx`, for the probabilities alone."""
    inputs, *hidden, classes = case.widths
    model = fm.Ensemble(fm.MLP(inputs, hidden, fm.Categorical(classes), seed=x) for x in range(5))
    if who == "fusemlp":
        return functools.partial(model.predict_proba, case.X)
    import onnx

    model.to_onnx(whole := case.folder / "whole.onnx")
    onnx.utils.extract_model(whole, path := case.folder / "ensemble.onnx", ["X"], ["probabilities"])
    return functools.partial(serving_peers.RUNTIMES[who](path, case.cores), case.X)


def loss(case: Case, who: str) -> Call:
    net, y = case.network()
    return (lambda: net.loss(case.X, y)) if who == "fusemlp" else case.jitted(lambda _, cost: cost)


def gradients(case: Case, who: str) -> Call:
    if who == "fusemlp":
        net, y = case.network()
        return lambda: net.gradients(case.X, y)
    import jax

    return case.jitted(lambda _, cost: jax.value_and_grad(cost))


def input_gradients(case: Case, who: str) -> Call:
    if who == "fusemlp":
        net, y = case.network()
        return lambda: net.input_gradients(case.X, y)
    import jax

    return case.jitted(lambda _, cost: jax.grad(cost, 1))


def jacobian(case: Case, who: str) -> Call:
    case = case._replace(X=case.X[:2000])
    if who == "fusemlp":
        return functools.partial(case.network(fm.Gaussian)[0].jacobian, case.X)
    import jax

    return case.jitted(lambda f, _: lambda p, x, _: jax.vmap(jax.jacrev(f, 1), (None, 0))(p, x))


def metric(name: str, output: Any, case: Case, who: str) -> Call:
    """The peer is scikit-learn's function, on predictions that are as quick as ours."""
    from fusemlp._train import scoring
    from sklearn import metrics

    net, y = case.network(output)
    if who == "fusemlp" and name in ("accuracy", "r2"):
        return lambda: net.score(case.X, y)
    if who == "fusemlp":  # as fit does after each epoch
        model = net._model
        data = model.runtime.dataset(case.X, y)
        return lambda: scoring.measure(model, data, name)
    function = {
        "accuracy": metrics.accuracy_score,
        "r2": metrics.r2_score,
        "rmse": metrics.root_mean_squared_error,
        "log_loss": metrics.log_loss,
        "auc": functools.partial(metrics.roc_auc_score, multi_class="ovr"),
    }[name]
    predict = net.predict_proba if name in ("auc", "log_loss") else net.predict
    return lambda: function(y, predict(case.X))


def distribution(method: str, kind: str, case: Case, who: str) -> Call:
    """From the linear outputs on, which both sides get from our network."""
    count = case.widths[-1]
    output = {
        "Gaussian": functools.partial(fm.Gaussian, learn_scale=True),
        "Mixture": functools.partial(fm.Mixture, 3),
    }.get(kind, getattr(fm, kind))
    net, y = case.network(output)
    if kind in ("Bernoulli", "Poisson"):
        y = (y > 0 if kind == "Bernoulli" else np.floor(3 * abs(y))).astype(np.float32)
    z, rng = net.linear_outputs(case.X), np.random.default_rng(0)
    if who == "fusemlp":
        arguments = {"log_prob": [y], "sample": [None, rng], "quantile": [0.9]}.get(method, [])
        model = net._model
        units, threads = model.scaler.of_head(model.layout.heads[0]), model.runtime.native_threads

        def call() -> object:
            predicted = net.output.distribution_of(z, units)
            predicted._threads = threads
            return getattr(predicted, method)(*arguments)

        return call
    import torch
    from torch import distributions as laws

    laws.Distribution.set_default_validate_args(False)
    z, y, level = torch.tensor(z), torch.tensor(y), torch.tensor(0.9)

    def normal(z: Any, *shape: int) -> Any:
        mean, raw = (x.reshape(len(z), *shape) for x in z.chunk(2, 1))
        return laws.Normal(mean, 1e-3 + torch.nn.functional.softplus(raw))

    law = {
        "Gaussian": lambda: normal(z, count),
        "Laplace": lambda: laws.Laplace(z, 1.0),
        "Bernoulli": lambda: laws.Bernoulli(logits=z),
        "Poisson": lambda: laws.Poisson(z.exp()),
        "Categorical": lambda: laws.Categorical(logits=z),
        "Mixture": lambda: laws.MixtureSameFamily(
            laws.Categorical(logits=z[:, :3]), laws.Independent(normal(z[:, 3:], 3, count), 1)
        ),
    }[kind]
    return {
        "log_prob": lambda: law().log_prob(y),
        "sample": lambda: law().sample(),
        "quantile": lambda: law().icdf(level),
        "mean": lambda: law().mean,
        "std": lambda: law().stddev,
    }[method]


def save(case: Case, who: str) -> Call:
    if who == "fusemlp":
        return functools.partial(case.network()[0].save, case.folder / "net")
    import torch

    module = case.module()
    return lambda: torch.save(module.state_dict(), case.folder / "net")


def load(case: Case, who: str) -> Call:
    """Up to a model that can predict."""
    save(case, who)()
    if who == "fusemlp":
        return functools.partial(fm.load, case.folder / "net")
    import torch

    def restore() -> None:
        with torch.device("meta"):
            module = case.module()
        module.load_state_dict(torch.load(case.folder / "net"), assign=True)

    return restore


def to_onnx(case: Case, who: str) -> Call:
    if who == "fusemlp":
        return functools.partial(case.network()[0].to_onnx, case.folder / "net")
    import torch

    arguments = case.module(), (torch.tensor(case.X[:1]),), case.folder / "net"
    return functools.partial(torch.onnx.export, *arguments, dynamo=False)


def trainer_step(case: Case, who: str) -> Call:
    case = case._replace(X=case.X[:512])
    net, y = case.network()
    if who == "fusemlp":
        return functools.partial(fm.Trainer(net).step, case.X, y)
    import jax

    from contenders import jax_step
    from jax_models import loss_of

    step, state = jax_step(loss_of(net), dict(net.parameters), True, 1e-3)
    step = jax.jit(step, donate_argnums=0)

    def take() -> float:
        nonlocal state
        state, value = step(state, case.X, y)
        return float(value)

    return take


def lbfgs(case: Case, who: str) -> Call:
    """Ten iterations of the drop-in."""
    if who == "fusemlp":
        from fusemlp.sklearn import MLPClassifier
    else:
        from sklearn.neural_network import MLPClassifier

    model = MLPClassifier(case.widths[1:-1], solver="lbfgs", max_iter=10, tol=0, random_state=0)
    return functools.partial(model.fit, case.X[:2000], case.network()[1][:2000])


JOBS: dict[str, tuple[Callable[[Case, str], Call], tuple[str, ...]]] = {
    "predict_proba": (predict_proba, tuple(serving_peers.RUNTIMES)),
    "Ensemble.predict_proba": (ensemble, tuple(serving_peers.RUNTIMES)),
    **{x.__name__: (x, ("JAX",)) for x in (loss, gradients, input_gradients, jacobian)},
    **{
        name: (functools.partial(metric, name, output), ("scikit-learn",))
        for output, names in (
            (fm.Categorical, ("accuracy", "auc", "log_loss")),
            (fm.Gaussian, ("r2", "rmse")),
        )
        for name in names
    },
    **{
        f"{kind}.{method}": (functools.partial(distribution, method, kind), ("PyTorch",))
        for kinds, methods in (
            (("Categorical",), ()),
            (("Gaussian", "Laplace"), ("quantile", "mean", "std")),
            (("Mixture", "Bernoulli", "Poisson"), ("mean", "std")),
        )
        for kind in kinds
        for method in ("log_prob", "sample", *methods)
    },
    **{x.__name__: (x, ("PyTorch",)) for x in (save, load, to_onnx)},
    "Trainer.step": (trainer_step, ("JAX",)),
    "lbfgs": (lbfgs, ("scikit-learn",)),
}


def measure(job: str, who: str, size: str, cores: int) -> float:
    widths, rows = SIZES[size]
    X = np.random.default_rng(0).standard_normal((rows, widths[0]), np.float32)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        return time_calls(JOBS[job][0](Case(widths, X, Path(folder), cores), who), 0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="*", metavar="CALL")
    jobs = parser.parse_args().calls or list(JOBS)
    rows = []
    for who in dict.fromkeys(["fusemlp", *(x for job in jobs for x in JOBS[job][1])]):
        for cores in [CORES] if who == "fusemlp" else CORE_COUNTS:
            with own_process(cores) as call:
                rows += [
                    {"call": f"`{job}`", "size": size, "contender": who, "cores": cores}
                    | {"seconds": call(measure, job, who, size, cores)}
                    for job in jobs
                    for size in SIZES
                    if who in ("fusemlp", *JOBS[job][1])
                ]
    publish("entry_points", rows)


if __name__ == "__main__":
    main()
