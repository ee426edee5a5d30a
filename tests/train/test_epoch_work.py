"""The work that a fit leaves out of its epochs, or does ahead, changes no result."""

import numpy as np
import pytest

import fusemlp as fm

X = np.random.default_rng(0).normal(size=(300, 4))
y = X[:, 0] + X[:, 1] ** 2


def noise_by_epoch(*needs):
    """Returns the noise that callbacks saw after each epoch, and the final noise."""
    net, seen = fm.MLP(4, [8], fm.Gaussian(), seed=0), []
    callbacks = [lambda net, _: seen.append(net.state_dict().get("scaling.noise")) for _ in needs]
    for callback, need in zip(callbacks, needs, strict=True):
        if need is not None:
            callback.needs_noise = need
    net.fit(X, y, epochs=3, callbacks=callbacks)
    return seen, net.state_dict()["scaling.noise"]


def test_noise_waits_for_the_end_only_if_no_callback_needs_it():
    seen, final = noise_by_epoch(False, None)
    assert seen[0] != seen[-1] == final
    seen, same = noise_by_epoch(False, False)
    assert seen[0] == seen[-1] != final
    assert same == final


class EpochByEpochCosine(fm.Cosine):
    """A subclass may have a state, so its values are never computed ahead."""


@pytest.mark.parametrize(("epochs", "batch_size"), [(7, 32), (5, 1000), (60, 1)])
def test_a_cosine_computed_ahead_gives_the_same_model(epochs, batch_size):
    results = []
    for kind in (fm.Cosine, EpochByEpochCosine):
        net, optimizer = fm.MLP(4, [8], fm.Gaussian(), seed=0), fm.Adam(kind(0.01, warmup=0.1))
        history = net.fit(X, y, epochs=epochs, batch_size=batch_size, optimizer=optimizer)
        results.append((history.learning_rate, net.predict(X).tolist()))
    assert results[0] == results[1]
