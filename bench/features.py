"""Races each layer and output against JAX, and sparse input against scikit-learn.

python bench/features.py --data FOLDER
"""

from __future__ import annotations

import argparse
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import fusemlp as fm
from contenders import jax_trainer
from report import publish
from timing import CORE_COUNTS, CORES, own_process, time_epochs

INPUTS, UNITS, BATCH, ROWS = 40, 120, 100, 10_000
CODES = 4  # the last columns hold category codes
CLASSES = fm.Categorical(10)


def twice(*layers: Any) -> list[Any]:
    return [*layers, *layers]


CASES: dict[str, tuple[list[Any], Any]] = {
    **{name: (twice(fm.Dense(UNITS, name)), CLASSES) for name in fm.activations.NAMES},
    "Maxout": (twice(fm.Maxout(UNITS // 2, 3)), CLASSES),
    "Dropout": (twice(UNITS, fm.Dropout(0.3)), CLASSES),
    "LayerNorm": (twice(UNITS, fm.LayerNorm()), CLASSES),
    "Residual": ([UNITS, fm.Residual([UNITS])], CLASSES),
    "Scale": ([fm.Scale(), *twice(UNITS)], CLASSES),
    "CategoryEmbedding": ([fm.CategoryEmbedding([20] * CODES), *twice(UNITS)], CLASSES),
    "PeriodicEmbedding": ([fm.PeriodicEmbedding(20), *twice(UNITS)], CLASSES),
    "PiecewiseEmbedding": ([fm.PiecewiseEmbedding(20), *twice(UNITS)], CLASSES),
    "GridEmbedding": ([fm.GridEmbedding(20), *twice(UNITS)], CLASSES),
    "label smoothing": (twice(UNITS), fm.Categorical(10, 0.1)),
    "Bernoulli": (twice(UNITS), fm.Bernoulli(5)),
    "Gaussian": (twice(UNITS), fm.Gaussian()),
    "learned scale": (twice(UNITS), fm.Gaussian(2, learn_scale=True)),
    "Mixture": (twice(UNITS), fm.Mixture(5, 2)),
    "Poisson": (twice(UNITS), fm.Poisson()),
    "Tweedie": (twice(UNITS), fm.Tweedie()),
    "Laplace": (twice(UNITS), fm.Laplace()),
    "Huber": (twice(UNITS), fm.Huber()),
    "Quantile": (twice(UNITS), fm.Quantile()),
}


def problem(name: str) -> tuple[fm.MLP, np.ndarray, np.ndarray]:
    net = fm.MLP(INPUTS, *CASES[name], seed=0)
    rng = np.random.default_rng(0)
    X = rng.standard_normal((ROWS, INPUTS), np.float32)
    if name == "CategoryEmbedding":
        X[:, -CODES:] = rng.integers(20, size=(ROWS, CODES))
    if isinstance(net.output, fm.Categorical):
        return net, X, X[:, :10].argmax(axis=1)
    y = X[:, : net.output.outputs] + rng.standard_normal((ROWS, net.output.outputs), np.float32)
    is_whole = isinstance(net.output, fm.Bernoulli | fm.Poisson | fm.Tweedie)
    return net, X, (y > 0).astype(np.float32) if is_whole else y


def our_epochs(net: fm.MLP, X: Any, y: np.ndarray, batch: int) -> Iterator[float]:
    while True:
        yield net.fit(X, y, epochs=1, batch_size=batch).loss[0]


def measure(contender: str, name: str) -> tuple[float, float]:
    net, X, y = problem(name)
    if contender == "JAX":
        from jax_models import loss_of

        epochs = jax_trainer(loss_of(net), dict(net.parameters), X, y, BATCH, True, 1e-3)
    else:
        epochs = our_epochs(net, X, y, BATCH)
    seconds, loss = time_epochs(epochs, 10)
    return seconds / (ROWS // BATCH), loss


def measure_sparse(contender: str, name: str, folder: Path) -> tuple[float, float]:
    import pandas as pd
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
    from sklearn.neural_network import MLPClassifier

    messages = pd.read_csv(folder / "text" / "sms_spam.csv.gz")
    vectorizer = TfidfVectorizer(dtype=np.float32)
    if name != "TF-IDF":
        vectorizer = HashingVectorizer(n_features=100_000, ngram_range=(1, 2), dtype=np.float32)
    X, y = vectorizer.fit_transform(messages.text), pd.factorize(messages.label)[0]
    time.sleep(0.15)
    if contender == "scikit-learn":
        warnings.simplefilter("ignore")
        model = MLPClassifier(alpha=0, random_state=np.random.RandomState(0))
        epochs = (model.partial_fit(X, y, classes=[0, 1]).loss_ for _ in range(99))
    else:
        hidden = [fm.Dense(100, init="glorot")]
        epochs = our_epochs(fm.MLP(X.shape[1], hidden, fm.Bernoulli(), seed=0), X, y, 200)
    seconds, loss = time_epochs(epochs, 4)
    return seconds / -(-len(y) // 200), loss


def race(group: str, peer: str, function: Any, names: list[str], *extra: Any) -> list[Any]:
    rows = []
    for contender, cores in [("fusemlp", CORES), *((peer, x) for x in CORE_COUNTS)]:
        with own_process(cores) as call:
            for name in names:
                seconds, loss = call(function, contender, name, *extra)
                row = {"group": group, "case": name, "contender": contender, "cores": cores}
                rows.append(row | {"seconds": seconds, "loss": loss})
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="holds text/sms_spam.csv.gz")
    data = parser.parse_args().data
    rows = race("Each activation, layer and output, over JAX's", "JAX", measure, list(CASES))
    if data:
        group, names = "Sparse text, over scikit-learn's", ["TF-IDF", "100,000 hashed columns"]
        rows += race(group, "scikit-learn", measure_sparse, names, data)
    publish("features", rows)
