"""SOAP: against the reference, and with all that `fit` and `Trainer` offer."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from threadpoolctl import threadpool_limits

import fusemlp as fm
from cases import EMBEDDINGS, LAYERS, OUTPUTS, bits, problem
from checks import assert_matches_reference
from fusemlp._io import container

HIDDEN = [fm.Dense(13, "tanh"), fm.Dense(17, "silu")]
SETTINGS = {
    "plain": {},
    "penalties": {"l1": 1e-3, "l2": 0.01, "weight_decay": 0.1},
    "bounds": {"clip_norm": 0.3, "max_norm": 1.2, "average": 0.8},
    "frozen bias": {"freeze": ["hidden.1.bias"]},
    "frozen weight": {"freeze": ["hidden.1.weight", "hidden.0"]},
    "short sides": {"optimizer": fm.SOAP(0.003, longest_side=13, epsilon=1e-6)},
    "schedules": {
        "optimizer": fm.SOAP(lambda n: 0.01 / (1 + n), lambda n: 0.5 + n / 999, epsilon=1e-6)
    },
}


def wave(rows=600, **settings):
    X = np.random.default_rng(0).uniform(-1, 1, (rows, 3))
    net = fm.MLP(3, [fm.Dense(24, "tanh")] * 2, fm.Gaussian(), seed=0, **settings)
    return net, X, np.sin(3 * X[:, 0] * X[:, 1]) + X[:, 2] ** 2


@pytest.mark.parametrize("name", SETTINGS)
def test_the_engine_matches_the_reference(name, engine):
    """Its 140 steps pass two exact bases, and periods of up to 16."""
    net, X, y = problem(HIDDEN, fm.Gaussian(14), rows=70 * 24, dtype="float64", standardize=False)
    settings = {"optimizer": fm.SOAP(0.003, epsilon=1e-6), "batch_size": 24} | SETTINGS[name]
    assert_matches_reference(net, X, y, slack=1e4, **settings)


@pytest.mark.parametrize("hidden", [[], [40], LAYERS["no_bias"], LAYERS["residual"]])
def test_narrow_and_unusual_layers_match_the_reference(hidden, engine, dtype):
    """A large epsilon keeps Adam from magnifying the rounding in directions with no gradient."""
    net, X, y = problem(hidden, fm.Gaussian(2), rows=100, dtype=dtype, standardize=False)
    assert_matches_reference(
        net, X, y, slack=30, optimizer=fm.SOAP(1e-3, epsilon=0.01), batch_size=50
    )


@pytest.mark.parametrize("output", OUTPUTS)
def test_it_lowers_every_cost(output):
    net, X, y = problem(HIDDEN, OUTPUTS[output])
    before = net.loss(X, y)
    net.fit(X, y, epochs=30, optimizer=fm.SOAP(0.01))
    assert net.loss(X, y) < before or output == "one_class"


def test_it_ends_far_below_adam_on_a_smooth_function():
    losses = []
    for kind in (fm.SOAP, fm.Adam):
        net, X, y = wave()
        net.fit(X, y, epochs=100, batch_size=64, optimizer=kind(fm.Cosine(0.03, warmup=0.02)))
        losses.append(net.loss(X, y))
    assert losses[0] < losses[1] / 10


def test_threads_and_sparse_rows_change_no_bit(engine, dtype):
    found = []
    for threads, form in ((1, np.asarray), (3, np.asarray), (2, scipy.sparse.csr_array)):
        net, X, y = problem(
            [130, 70], rows=80, inputs=150, density=0.3, dtype=dtype, threads=threads
        )
        with threadpool_limits(threads):
            net.fit(form(X), y, epochs=2, batch_size=8, optimizer=fm.SOAP(), l2=0.01)
        found.append(bits(net))
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("steps", [1, 15, 16, 40])
def test_it_resumes_to_the_bit(steps, dtype, tmp_path):
    net, X, y = problem(EMBEDDINGS[1:], dtype=dtype)
    whole, settings = copy.copy(net), {"optimizer": fm.SOAP(0.01), "average": 0.5}
    whole.fit(X, y, epochs=50, **settings)
    net.fit(X, y, epochs=steps, **settings)
    net.save(tmp_path / "net.safetensors")
    for twin in (
        fm.load(tmp_path / "net.safetensors"),
        pickle.loads(pickle.dumps(net)),
        copy.copy(net),
        net,
    ):
        twin.fit(X, y, epochs=50 - steps, **settings)
        assert bits(twin) == bits(whole)


def test_a_trainer_takes_the_steps_of_fit():
    net, X, y = wave(64, dtype="float64", standardize=False)
    fused, split, optimizer = copy.copy(net), copy.copy(net), fm.SOAP(0.003, epsilon=1e-6)
    net.fit(X, y, epochs=40, optimizer=optimizer, shuffle=False)
    trainers = fm.Trainer(fused, optimizer), fm.Trainer(split, optimizer)
    for step in range(1, 41):
        trainers[0].step(X, y)
        trainers[1].backward((trainers[1].forward(X)[:, 0] - y) / 64)
        trainers[1].update()
        # The two ways round differently. From step 16, the eigenvectors of nearly equal eigenvalues
        # magnify that, as they do a change of one weight in its last bit: to 1e-6 by step 40.
        if step <= 17:
            tolerance = 1e-11 if step < 16 else 1e-6
            np.testing.assert_allclose(split.predict(X), fused.predict(X), rtol=0, atol=tolerance)
    assert bits(fused) == bits(net)
    np.testing.assert_allclose(split.predict(X), net.predict(X), atol=1e-3)


def test_another_optimizer_or_side_starts_afresh():
    net, X, y = wave(64)
    for optimizer in (fm.Adam(), fm.SOAP(), fm.SOAP(longest_side=5), fm.Adam()):
        fresh = copy.copy(net)
        fresh.reset_optimizer()
        for each in (net, fresh):
            each.fit(X, y, epochs=3, optimizer=optimizer)
        assert bits(net) == bits(fresh)


def test_a_gradient_of_zero_or_of_huge_size_breaks_nothing():
    net = fm.MLP(3, [fm.Dense(5, bias=0.0)], fm.Gaussian(), seed=0, standardize=False)
    before, X = bits(net), np.zeros((8, 3))
    net.fit(X, np.zeros(8), epochs=40, optimizer=fm.SOAP())
    assert bits(net) == before
    with pytest.raises(fm.DivergenceError):
        net.fit(X + 1e15, np.zeros(8), epochs=40, optimizer=fm.SOAP())
    assert bits(net) == before


def test_a_long_side_gets_no_basis():
    net = fm.MLP(20_000, [8], fm.Gaussian(), seed=0)
    net.fit(np.ones((2, 20_000)), [0, 1], epochs=1, optimizer=fm.SOAP())
    assert len(pickle.dumps(net)) < 4 * 20_000 * 8 * 3.1


def test_a_file_whose_bases_do_not_fit_is_refused(tmp_path):
    net, X, y = wave(64)
    net.fit(X, y, epochs=1, optimizer=fm.SOAP())
    net.save(path := tmp_path / "net.safetensors")
    document, arrays = container.ModelFile.read(path)
    document["network"]["optimizer"]["longest_side"] = 5
    container.ModelFile(document, arrays).write(path)
    with pytest.raises(fm.ModelFileError, match="left_basis"):
        fm.load(path)
