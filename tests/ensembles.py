"""Networks that differ in every way that the members of an ensemble may."""

import numpy as np
import pandas as pd

import fusemlp as fm
from cases import targets_for

WEIGHTS = [2, 1, 5]
LABELS = ["cat", "dog", "eel"]
SHUFFLED = [list("abcd"), list("cabd"), list("dcab")]


def members(output):
    """Returns networks with different layers, dtypes and scalings, and some rows for them."""
    rng = np.random.default_rng(0)
    X, nets = rng.normal(size=(40, 5)), []
    for seed, hidden in enumerate([[9], [fm.Dense(20, "tanh"), fm.BatchNorm(), 7], []]):
        dtype = "float64" if seed == 1 else "float32"
        net = fm.MLP(5, hidden, output, seed=seed, dtype=dtype, standardize=seed > 0)
        y = targets_for(output, len(X), rng)
        y = output.with_labels(y) if output.location_outputs is None else y * (1 + seed) + seed
        net.fit(X * (1 + seed) - seed, y, epochs=2, validation=0.25)
        nets.append(net)
    return nets, X


def shuffled_members():
    """Returns networks whose columns, heads and classes are in different orders, and a frame."""
    rng, nets = np.random.default_rng(0), []
    frame = pd.DataFrame(rng.normal(size=(40, 4)) * [1, 30, 2, 9], columns=SHUFFLED[0])
    y = {"kind": rng.choice(LABELS, 40), "size": 50 * frame["b"] + 900, "yes": frame["a"] > 0}
    for seed, columns in enumerate(SHUFFLED):
        heads = [
            ("kind", fm.Categorical(np.roll(LABELS, seed).tolist())),
            ("size", fm.Gaussian(learn_scale=True)),
            ("yes", fm.Bernoulli()),
        ]
        output = dict(heads[seed:] + heads[:seed])
        nets.append(fm.MLP(4, [fm.Dense(6, "tanh")], output, seed=seed, dtype="float64"))
        nets[-1].fit(frame[columns], y, epochs=2, validation=0.25)
    return nets, frame
