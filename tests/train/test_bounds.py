"""Bounds on parameters, in fit and in a Trainer."""

import numpy as np
import pytest

import fusemlp as fm
from cases import bits

X = np.random.default_rng(0).uniform(-1, 1, (200, 3))
Y = np.sin(6 * X).sum(axis=1)
LINEAR = X @ [1, -1, 2]
POSITIVE = {"output.weight": (0, None)}
FALLING = np.linspace(1, -1, 10)[:, None]  # a value for each row of the first grid


def linear(**settings):
    return fm.MLP(3, [], fm.Gaussian(), seed=0, **settings)


def gridded(**settings):
    hidden = [fm.GridEmbedding(3, 2, (4, 9)), fm.Dense(20, "tanh")]
    return fm.MLP(3, hidden, fm.Gaussian(), seed=0, standardize=False, **settings)


def test_only_the_named_columns_of_a_grid_ascend_at_any_thread_count(dtype):
    nets = [gridded(threads=x, dtype=dtype) for x in (1, 3)]
    for net in nets:
        net.fit(X, Y, epochs=3, bounds={"hidden.0": fm.Ascending([0, 2])})
    assert bits(nets[0]) == bits(nets[1])
    for level in range(2):
        rises = np.diff(net.parameters[f"hidden.0.grid{level}.weight"].reshape(-1, 2, 3), axis=0)
        assert (rises.min(axis=(0, 1)) >= 0).tolist() == [True, False, True]


def test_a_trainer_bounds_each_network_by_its_own_names():
    nets = [gridded(), gridded()]
    trainer = fm.Trainer(nets, bounds={"output": (0, None), "1.output": (None, 0)})
    trainer.backward(trainer.forward([X, X]))
    trainer.update()
    assert nets[0].weights[-1].min() == 0 == nets[1].weights[-1].max()


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((0, 1), "must be a dict"),
        ({"output": 0}, "a lower and an upper bound"),
        ({"output": (1, 0)}, "no finite value"),
        ({"output": (np.nan, 0)}, "has a NaN"),
        ({"last": (0, 1)}, "'last', which is not a layer"),
        ({"hidden.1.bias": ([0, 0], 1)}, r"shape \(2,\), but hidden.1.bias has \(20,\)"),
        ({"hidden.1": fm.Ascending([0])}, "needs a GridEmbedding"),
        ({"hidden.0": fm.Ascending([3])}, "needs a GridEmbedding"),
        (
            {"hidden.0": fm.Ascending([0]), "hidden.0.grid0.weight": (FALLING, FALLING + 0.1)},
            "cannot ascend within",
        ),
    ],
)
def test_bad_bounds_are_refused_and_change_nothing(bounds, message):
    before = bits(net := gridded())
    with pytest.raises((TypeError, ValueError), match=message):
        net.fit(X, Y, epochs=1, bounds=bounds)
    assert bits(net) == before


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"epochs": 20, "average": 0.999},
        {"epochs": 20, "early_stopping": True, "validation": (X, LINEAR), "average": 0.99},
        {"optimizer": fm.SGD(0.01)},
    ],
    ids=str,
)
def test_a_bounded_fit_does_not_go_back_to_the_weights_of_a_free_one(settings):
    net = linear()
    net.fit(X, LINEAR, epochs=100, optimizer=fm.Adam(0.05), average=0.9)
    assert net.weights[0][1] < -0.5
    history = net.fit(X, LINEAR, bounds=POSITIVE, **settings)
    np.testing.assert_allclose(net.weights[0][:, 0], [1, 0, 2], atol=0.2)
    assert net.weights[0].min() >= 0
    assert "epochs" in settings or history.best_epoch is not None


def test_grids_ascend_after_a_free_fit():
    net = gridded()
    net.fit(X, Y, epochs=30, average=0.99)
    net.fit(X, Y, epochs=2, average=0.99, bounds={"hidden.0": fm.Ascending([1])})
    assert np.diff(net.parameters["hidden.0.grid1.weight"][:, 1].reshape(-1, 2), axis=0).min() >= 0


def test_the_constant_of_a_fit_without_time_is_within_the_bounds():
    net, bounds = linear(), {"output.weight": (0.5, 1), "output.bias": (0.25, None)}
    history = net.fit(X, -X.sum(axis=1), bounds=bounds, epochs=1000, time_limit=1e-9)
    assert history.stopped_by == "time_limit"
    assert net.weights[0].tolist() == [[0.5]] * 3
    assert net.parameters["output.bias"] >= 0.25


@pytest.mark.parametrize("average", [None, 0.9])
def test_rounding_does_not_take_a_weight_past_its_bound(average):
    net = linear(standardize=False)
    bounds = {"output.weight": (-0.1, 0.1), "output.bias": (0.3, 0.3)}
    net.fit(X, LINEAR, epochs=100, optimizer=fm.Adam(0.05), average=average, bounds=bounds)
    sizes = abs(net.weights[0].astype(float))
    assert 0.0999 < sizes.min() <= sizes.max() <= 0.1
    assert net.parameters["output.bias"] == np.float32(0.3)


def test_a_grid_ascends_within_bounds_that_differ_by_point():
    net, bounds = gridded(), {"hidden.0": fm.Ascending([0]), "hidden.0.grid0.weight": (FALLING, 2)}
    fm.Trainer(net, bounds=bounds).step(X, Y)
    grid = net.parameters["hidden.0.grid0.weight"]
    assert (grid >= FALLING).all()
    assert np.diff(grid[:, 0].reshape(-1, 2), axis=0).min() >= 0


@pytest.mark.parametrize("bounds", [{"hidden.1": (0, None)}, {"hidden.0": fm.Ascending([0])}])
def test_a_frozen_parameter_outside_its_bounds_is_refused(bounds):
    before = bits(net := gridded())
    with pytest.raises(ValueError, match=r"hidden.*weight is outside bounds.*frozen"):
        net.fit(X, Y, epochs=1, bounds=bounds, freeze=["hidden"])
    with pytest.raises(ValueError, match=r"hidden.*weight is outside bounds.*frozen"):
        fm.Trainer(net, bounds=bounds, freeze=["hidden"])
    assert bits(net) == before
    net.fit(X, Y, epochs=1, bounds=bounds)
    net.fit(X, Y, epochs=1, bounds=bounds, freeze=["hidden"])


def test_a_statistic_cannot_be_bounded():
    net = fm.MLP(3, [fm.BatchNorm()], fm.Gaussian(), seed=0)
    name = next(x for x in net.state_dict() if "mean" in x)
    with pytest.raises(ValueError, match="a statistic"):
        net.fit(X, Y, epochs=1, bounds={name: (0, 1)})


def test_a_trainer_bounds_weights_that_were_averaged():
    net = linear()
    net.fit(X, LINEAR, epochs=100, optimizer=fm.Adam(0.05), average=0.9)
    fm.Trainer(net, bounds=POSITIVE).step(X, LINEAR)
    assert net.weights[0][1] == 0


def test_none_in_an_array_is_no_bound_and_an_unscaled_network_has_the_users_units():
    net, bounds = linear(standardize=False), ([[None], [-0.5], [None]], [[None], [None], [1.5]])
    net.fit(X, LINEAR, epochs=200, optimizer=fm.Adam(0.02), bounds={"output.weight": bounds})
    slopes = net.predict(np.eye(3)) - net.predict(np.zeros((1, 3)))
    assert slopes[0] == pytest.approx(1, abs=0.15)
    np.testing.assert_allclose(slopes[1:], [-0.5, 1.5], atol=1e-5)


@pytest.mark.parametrize("optimizer", [fm.BFGS(), fm.LBFGS(), fm.LevenbergMarquardt()], ids=repr)
def test_a_full_batch_optimizer_names_those_that_take_bounds(optimizer):
    with pytest.raises(ValueError, match="cannot take bounds. Use Adam, SGD or SOAP"):
        linear().fit(X, Y, epochs=1, optimizer=optimizer, bounds=POSITIVE)
