"""`fit(X, y, jacobian=J)`."""

import copy

import numpy as np
import pandas as pd
import pytest

import fusemlp as fm
from cases import OUTPUTS, assert_close, bits, problem

SMOOTH = [fm.Dense(16, "tanh")]
OPTIMIZERS = {
    "sgd": (fm.SGD(0.03, 0.9), 1500),
    "adam": (fm.Adam(0.01), 1500),
    "soap": (fm.SOAP(fm.Cosine(0.01)), 600),
    "bfgs": (fm.BFGS(), 150),
    "lbfgs": (fm.LBFGS(), 200),
    "marquardt": (fm.LevenbergMarquardt(), 30),
    "bayesian": (fm.LevenbergMarquardt(bayesian=True), 40),
    "default": (None, None),
}


def surface(rows, seed=0):
    """Returns inputs, values and derivatives in units that are far from 1."""
    a, b = (X := np.random.default_rng(seed).uniform(-1, 1, (rows, 2))).T
    slopes = np.column_stack([2 * np.cos(2 * a) * np.cos(b), -np.sin(2 * a) * np.sin(b)])
    return X * [1e3, 1e-3], 50 + 1e4 * np.sin(2 * a) * np.cos(b), 1e4 * slopes / [1e3, 1e-3]


def fitted(X, y, jacobian, name="adam", **settings):
    net = fm.MLP(2, SMOOTH, fm.Gaussian(), seed=0, dtype="float64")
    settings = dict(zip(("optimizer", "epochs"), OPTIMIZERS[name], strict=True)) | settings
    return net, net.fit(X, y, jacobian=jacobian, **settings)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_gains_from_derivatives(name):
    (X, y, slopes), (rows, truth, _) = surface(12), surface(300, seed=1)
    nets = [fitted(X, y, x, name)[0] for x in (None, slopes)]
    errors = [np.median(abs(x.predict(rows) - truth)) for x in nets]
    assert errors[1] < 0.7 * errors[0]
    assert (np.std(nets[1].jacobian(X)[:, 0] - slopes, axis=0) < 0.1 * slopes.std(axis=0)).all()


@pytest.mark.parametrize(
    "name", ["categorical", "bernoulli", "poisson", "bounded", "learned_scale"]
)
def test_the_gradient_is_that_of_the_squared_errors_of_the_jacobian(name, engine):
    net, X, y = problem(SMOOTH, OUTPUTS[name], rows=9, inputs=3, dtype="float64")
    rng = np.random.default_rng(0)
    known = np.full_like(found := net.jacobian(X), np.nan)
    known[1:, 0, ::2] = rng.normal(size=(8, 2))
    nets, settings = [copy.copy(net) for _ in range(3)], {"epochs": 1, "optimizer": fm.SGD(1e-3)}
    nets[0].fit(X, y, **settings)
    nets[1].fit(X, y, jacobian=known, **settings)
    trainer = fm.Trainer(nets[2], fm.SGD(1e-3))
    trainer.forward(X, derivatives=[(0,), (1,), (2,)])
    trainer.backward(np.nan_to_num(found - known).swapaxes(1, 2))
    trainer.update()
    added, exact = (nets[i].weights[0] - x.weights[0] for i, x in ((1, nets[0]), (2, net)))
    assert_close(added / np.linalg.norm(added), exact / np.linalg.norm(exact), "float32")


def test_every_form_of_the_derivatives_gives_the_same_fit():
    X, y, slopes = surface(20)
    exact = bits(fitted(X, y, slopes, epochs=3)[0])
    frame, labelled = (pd.DataFrame(x, columns=["a", "b"]) for x in (X, slopes))
    for given in (slopes[:, None], slopes.tolist(), labelled[["b", "a"]]):
        assert bits(fitted(frame, y, given, epochs=3)[0]) == exact
    net = fitted(frame, y, slopes * np.nan, epochs=3)[0]
    assert bits(net) == bits(fitted(X, y, None, epochs=3)[0])
    with pytest.raises(ValueError, match="order of jacobian is ambiguous"):
        net.fit(frame[["b", "a"]], y, jacobian=slopes)


@pytest.mark.parametrize("name", ["adam", "bfgs", "marquardt"])
def test_held_out_and_weightless_rows_teach_nothing(name):
    X, y, slopes = surface(30)
    is_held, is_weightless = np.arange(30) < 5, np.arange(30) >= 25
    settings = {"epochs": 4, "validation": is_held, "sample_weight": 1.0 - is_weightless}
    spoiled = np.where((is_held | is_weightless)[:, None], 1e3 * slopes, slopes)
    nets = [fitted(X, y, x, name, **settings)[0] for x in (slopes, spoiled)]
    assert bits(nets[0]) == bits(nets[1])


@pytest.mark.parametrize("name", ["bfgs", "marquardt", "sgd"])
def test_the_reported_loss_is_that_of_the_values(name):
    X, y, slopes = surface(20)
    settings = {"optimizer": fm.SGD(1e-15)} if name == "sgd" else {}
    net, history = fitted(X, y, slopes, name, epochs=3, **settings)
    assert history.loss[-1] == pytest.approx(net.loss(X, y))


@pytest.mark.parametrize("name", ["default", "marquardt"])
def test_each_head_may_have_derivatives_even_where_it_has_no_target(name):
    X, y, slopes = surface(60)
    heads = {"sign": fm.Bernoulli(), "height": fm.Gaussian()}
    net = fm.MLP(2, SMOOTH, heads, seed=0, dtype="float64")
    targets = {"sign": y > 0, "height": np.where(np.arange(60) < 8, y, np.nan)}
    optimizer, epochs = OPTIMIZERS[name]
    net.fit(X, targets, jacobian={"height": slopes}, optimizer=optimizer, epochs=epochs)
    assert np.std(net.predict(X)["height"] - y) < 0.1 * np.std(y)


def test_bad_derivatives_are_refused_and_change_nothing():
    X, y, slopes = surface(20)
    net = fm.MLP(2, SMOOTH, fm.Gaussian(), seed=0)
    before = bits(net)
    for given, message in (
        (slopes.T, r"net\.jacobian\(X\), \(20, 1, 2\)"),
        (slopes[:, 0], r"not \(20,\)"),
        (np.where(X > 0, np.inf, slopes), "infinite value at"),
        (slopes * 1e200, "out of all proportion"),
    ):
        with pytest.raises(ValueError, match=message):
            net.fit(X, y, jacobian=given)
    with pytest.raises(ValueError, match="not chunks"):
        net.fit([(X, y)], jacobian=slopes)
    assert bits(net) == before
    with pytest.raises(ValueError, match="BatchNorm"):
        fm.MLP(2, [fm.BatchNorm()], fm.Gaussian()).fit(X, y, jacobian=slopes)
    with pytest.raises(ValueError, match="CustomCost"):
        fm.MLP(2, [], fm.CustomCost(lambda z, y: (z, z))).fit(X, y, jacobian=slopes)


def test_derivatives_whose_rows_or_outputs_may_be_in_another_order_are_refused():
    X, y, slopes = surface(20)
    frame, targets = pd.DataFrame(X, columns=["a", "b"]), pd.DataFrame({"p": y, "q": -y})
    with pytest.raises(ValueError, match="jacobian has the index of X in another order"):
        fitted(frame, y, pd.DataFrame(slopes, columns=["a", "b"])[::-1])
    net, both = fm.MLP(2, SMOOTH, fm.Gaussian(2)), np.stack([slopes, -slopes], axis=1)
    net.fit(X, targets, jacobian=both, epochs=1)
    with pytest.raises(ValueError, match="y has its columns in another order"):
        net.fit(X, targets[["q", "p"]], jacobian=both[:, ::-1], epochs=1)


def test_masked_missing_and_outlying_derivatives_count_as_unknown():
    X, y, slopes = surface(40)
    is_gap = np.arange(80).reshape(40, 2) == 7
    exact = bits(fitted(X, y, gapped := np.where(is_gap, np.nan, slopes), epochs=2)[0])
    for given in (np.ma.masked_array(slopes, is_gap), pd.DataFrame(gapped).astype("Float64")):
        assert bits(fitted(X, y, given, epochs=2)[0]) == exact
    with pytest.warns(UserWarning, match=r"rows of jacobian: \[3\]"):
        assert bits(fitted(X, y, np.where(is_gap, 1e4 * slopes, slopes), epochs=2)[0]) == exact


@pytest.mark.parametrize("unit", [1e-19, 1e9])
def test_targets_that_do_not_vary_take_their_scale_from_the_derivatives(unit):
    angles = np.linspace(0, 6.2, 30)
    X = np.column_stack([np.cos(angles), np.sin(angles)])
    net = fitted(X, np.zeros(30), unit * X, "marquardt")[0]
    assert abs(net.jacobian(X)[:, 0] / unit - X).max() < 1e-2


@pytest.mark.parametrize("size", [1e-4, 1e6])
def test_the_balance_for_a_rate_does_not_depend_on_its_size(size):
    X, y, slopes = surface(15)
    rates, nets = np.exp(y / 1e4), []
    for factor in (size, 10 * size):
        nets.append(fm.MLP(2, SMOOTH, fm.Poisson(), seed=0, dtype="float64"))
        jacobian = factor * rates[:, None] * slopes / 1e4
        nets[-1].fit(
            X, factor * rates, jacobian=jacobian, epochs=20, optimizer=fm.Adam(0.01, epsilon=1e-20)
        )
    assert_close(nets[1].predict(X) / size, 10 * nets[0].predict(X) / size, "float32")
