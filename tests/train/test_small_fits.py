"""When a fit with no settings chooses Levenberg-Marquardt, and the intervals after that method."""

import numpy as np
import pytest

import fusemlp as fm

BAYESIAN = fm.LevenbergMarquardt(bayesian=True)


def rows(count, noise=0.0, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1.7, 1.7, (count, 3))
    return X, 50 + np.sin(X[:, 0]) * (2 + X[:, 1]) + noise * rng.normal(size=count)


def network(hidden=(fm.Dense(12, "tanh"),), output=fm.Gaussian(), **settings):
    return fm.MLP(3, hidden, output, **{"seed": 0} | settings)


def chose_marquardt(history):
    return "LevenbergMarquardt" in history.settings["optimizer"]


def coverage(net, noise):
    X, y = rows(2000, noise, seed=99)
    low, high = map(net.predict_distribution(X).quantile, (0.05, 0.95))
    return np.mean((low <= y) & (y <= high))


def test_a_small_smooth_problem_gets_marquardt_and_far_less_error():
    chosen, adam = network(), network()
    assert chose_marquardt(chosen.fit(*rows(150)))
    assert not chose_marquardt(adam.fit(*rows(150), batch_size=32))
    assert chosen.loss(*rows(500, seed=1)) < adam.loss(*rows(500, seed=1)) / 10
    assert coverage(chosen, 0.0) > 0.7


@pytest.mark.parametrize(
    ("net", "data", "settings"),
    [
        ({}, (150, 1.0), {}),
        ({}, (8,), {}),
        ({}, (2500,), {}),
        ({"hidden": [fm.Dense(12, "relu")]}, (60,), {}),
        ({"hidden": [fm.Dense(12, "tanh"), fm.Dropout(0.1)]}, (60,), {}),
        ({"output": fm.Laplace()}, (60,), {}),
        ({"standardize": False}, (60,), {}),
        ({}, (60,), {"l2": 1e-4}),
        ({}, (60,), {"epochs": 2}),
        ({}, (60,), {"bounds": {"output.weight": (0, None)}}),
    ],
)
def test_other_fits_keep_to_adam(net, data, settings):
    history = network(**net).fit(*rows(*data), callbacks=[lambda *_: True], **settings)
    assert "Adam" in history.settings["optimizer"]


def test_a_later_fit_keeps_to_the_method_that_trained_the_model():
    by_marquardt, by_adam = network(), network()
    by_marquardt.fit(*rows(60))
    by_adam.fit(*rows(60), epochs=5)
    before = by_marquardt.loss(*rows(500, seed=1))
    assert chose_marquardt(by_marquardt.fit(*rows(200, seed=2)))
    assert by_marquardt.loss(*rows(500, seed=1)) < before
    assert not chose_marquardt(by_adam.fit(*rows(60)))


@pytest.mark.parametrize(
    ("optimizer", "count", "noise", "units"),
    [
        (fm.LevenbergMarquardt(), 200, 0.1, [12]),
        (fm.LevenbergMarquardt(), 200, 0.0, [12]),
        (BAYESIAN, 60, 0.1, [12]),
        (BAYESIAN, 50, 0.0, [10, 10]),  # It passes through each row, so it is cross-validated.
    ],
)
def test_intervals_hold_new_rows_without_validation(optimizer, count, noise, units):
    found = []
    for seed in range(8):
        net = network([fm.Dense(x, "tanh") for x in units], seed=seed, dtype="float64")
        net.fit(*rows(count, noise, seed), optimizer=optimizer, epochs=100)
        found.append(coverage(net, noise))
    assert 0.85 < np.mean(found) < 0.985


@pytest.mark.parametrize("epochs", [3, 50])
def test_a_plain_fit_that_can_pass_through_its_rows_refuses_intervals(epochs):
    net = network()
    net.fit(*rows(40, 0.1), optimizer=fm.LevenbergMarquardt(), epochs=epochs)
    with pytest.raises(ValueError, match="validation"):
        coverage(net, 0.1)


def test_cross_validation_takes_weights_derivatives_and_several_targets():
    (X, y), net = rows(24), network([fm.Dense(14, "tanh")] * 2, fm.Gaussian(2), dtype="float64")
    slopes = np.full((24, 2, 3), np.nan)
    slopes[:, 0, 2] = 0
    weights = np.arange(24) % 4.0
    targets = np.column_stack([y, 1000 * y])
    net.fit(X, targets, jacobian=slopes, sample_weight=weights, optimizer=BAYESIAN, epochs=80)
    X, y = rows(500, seed=1)
    errors = np.quantile(abs(net.predict(X) - np.outer(y, [1, 1000])), 0.9, axis=0)
    ratios = 1.645 * net.predict_distribution(X).std()[0] / errors
    assert ((ratios > 0.3) & (ratios < 30)).all()
