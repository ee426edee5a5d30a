"""Times one row through generated C, beside emlearn's C and beside `predict` on one thread.

keras2c is left out, because its package lacks the C library that its output needs.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import emlearn
import numpy as np

import fusemlp as fm
from report import publish
from timing import time_calls

ROWS = 1024
EMLEARN_ACTIVATIONS = {"relu": "relu", "tanh": "tanh", "sigmoid": "logistic"}
ACTIVATIONS = ("relu", "relu", "relu", "tanh", "tanh", "sigmoid", "gelu", "silu", "sin", "elu")
# The model is a unit of its own, so that no compiler works on several rows at once.
DRIVER = """
void one_row(const float *row, float *result);
void all_rows(const float *rows, float *results, int count, int inputs, int outputs) {
  for (int i = 0; i < count; ++i) one_row(rows + i * inputs, results + i * outputs);
}
"""


def drawn_network(rng: np.random.Generator) -> tuple[str, fm.MLP]:
    """Of up to 100,000 weights."""
    while True:
        inputs, units = (int(np.exp(rng.uniform(*np.log(x)))) for x in ((2, 800), (8, 400)))
        depth, activation = int(rng.integers(1, 5)), str(rng.choice(ACTIVATIONS))
        outputs = int(np.exp(rng.uniform(0, np.log(50))))
        output = fm.Categorical if outputs > 1 and rng.random() < 0.5 else fm.Gaussian
        norm = [fm.LayerNorm()] * (rng.random() < 0.15)
        net = fm.MLP(inputs, [fm.Dense(units, activation), *norm] * depth, output(outputs), seed=0)
        net.biases = [rng.normal(0, 0.1, x.shape) for x in net.biases]
        if sum(x.size for x in net.weights) <= 100_000:
            shape = "-".join(map(str, [inputs, *[units] * depth, outputs]))
            return f"{shape} {activation}{' with LayerNorm' * len(norm)}", net


def our_source(net: fm.MLP, folder: Path) -> str:
    net.to_c(folder / "model.c")
    return f"#define model_predict one_row\n{(folder / 'model.c').read_text()}"


# Its inline form fails on the name of an activation, and works with the number.
@mock.patch(
    "emlearn.net.c_activation_function", lambda x: emlearn.net.ACTIVATION_FUNCTIONS.index(x)
)
def emlearn_sources(net: fm.MLP) -> list[str]:
    """Both of its forms, or none for a network that it cannot express."""
    names = [EMLEARN_ACTIVATIONS.get(getattr(x, "activation", "")) for x in net.hidden]
    if None in names:
        return []
    parts = [*names, "softmax" if net.output.is_classifier else "identity"], net.weights, net.biases
    calls = {
        emlearn.net.c_generate_net_loadable: ("eml_net_infer(&m, row, {})", "m_buf2"),
        emlearn.net.c_generate_net_inline: (
            "m_infer(row, {}, m_activations1, m_activations2, m_activations_length)",
            "m_activations2",
        ),
    }
    return [
        f"{generate(*parts, prefix='m')}\nvoid one_row(const float *row, float *result) {{"
        f"{call.format(net.inputs)};"
        f"for (int i = 0; i < {net.output.width}; ++i) result[i] = {outputs}[i]; }}"
        for generate, (call, outputs) in calls.items()
    ]


def time_c(compiler: str, source: str, X: np.ndarray, wanted: np.ndarray) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.c").write_text(source)
        Path(folder, "driver.c").write_text(DRIVER)
        flags = ["-O3", "-march=native", "-w", "-shared", "-fPIC", "-fno-semantic-interposition"]
        files = [f"-I{emlearn.includedir}", "model.c", "driver.c", "-lm", "-o", "model.so"]
        subprocess.run([compiler, *flags, *files], cwd=folder, check=True)
        all_rows = ctypes.CDLL(f"{folder}/model.so").all_rows
    found = np.empty_like(wanted)
    arguments = X.ctypes, found.ctypes, *X.shape, wanted[0].size
    seconds = time_calls(lambda: all_rows(*arguments), 0.15)
    np.testing.assert_allclose(found, wanted, atol=1e-3)
    return seconds / len(X)


def measure(net: fm.MLP, compiler: str) -> list[tuple[str, float]]:
    X = np.random.default_rng(0).standard_normal((ROWS, net.inputs), np.float32)
    net.threads, predict = 1, net.predict_proba if net.output.is_classifier else net.predict
    rows, wanted = itertools.cycle(list(X[:, None])), predict(X)
    with tempfile.TemporaryDirectory() as folder:
        source = our_source(net, Path(folder))
    return [
        ("predict", time_calls(lambda: predict(next(rows)), 0.15)),
        ("to_c", time_c(compiler, source, X, wanted)),
        *(("emlearn", time_c(compiler, x, X, wanted)) for x in emlearn_sources(net)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="of the drawn networks; 0 was tuned to")
    parser.add_argument("--compilers", nargs="+", default=["gcc", "clang"])
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    nets = [drawn_network(rng) for _ in range(30)]
    rows = [
        {"network": name, "compiler": compiler, "contender": contender, "seconds": seconds}
        for compiler in options.compilers
        for name, net in nets
        for contender, seconds in measure(net, compiler)
    ]
    publish("c_code", rows)


if __name__ == "__main__":
    main()
