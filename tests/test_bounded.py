"""The bounded output's range, units and refusals."""

import numpy as np
import pytest

import fusemlp as fm
from cases import assert_all_close, assert_close, problem
from fusemlp import reference

X = np.random.default_rng(0).normal(size=(400, 3))


@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
def test_a_wide_range_trains_and_is_never_left(activation):
    y = 3e5 + 2e5 * np.tanh(X[:, 0] * 2)
    net = fm.MLP(3, [16], fm.Bounded(1, activation, 1e5, 5e5), seed=0)
    history = net.fit(X, y, epochs=40, batch_size=32, optimizer=fm.Adam(0.01), validation=(X, y))
    assert net.score(X, y) > 0.99
    half_square = np.mean((net.predict(X) - y) ** 2) / 2
    assert history.validation_loss[-1] == pytest.approx(half_square, rel=1e-3)
    trainer = fm.Trainer(net, fm.SGD(1e-12))
    assert [trainer.step(X, y) for _ in range(2)] == pytest.approx([half_square] * 2, rel=1e-3)
    far = net.predict(1e4 * X)
    assert (far.min(), far.max()) == (1e5, 5e5)
    assert net.quantize(X=X, y=y).score(X, y) > 0.99


def test_gradients_are_in_the_units_of_the_bounds():
    net, X, y = problem(output=fm.Bounded(2, "sigmoid", -3, [40, 2]), dtype="float64")
    twin = reference.Network(net)
    assert_all_close(net.gradients(X, y).parameters, twin.gradients(X, y), "float64")
    assert_close(net.input_gradients(X, y), twin.input_gradients(X, y), "float64")


def test_each_column_may_have_its_own_bounds(tmp_path):
    output, y = fm.Bounded(2, low=[0, -100], high=np.array([1, 100])), np.tanh(X[:, :2])
    y = y * [0.5, 100] + [0.5, 0]
    net = fm.MLP(3, [16], {"action": output, "value": fm.Gaussian()}, seed=0)
    net.fit(X, targets := {"action": y, "value": X[:, 2]})
    net.save(tmp_path / "net")
    found = fm.load(tmp_path / "net").predict(X)["action"]
    assert (((found - y) ** 2).mean(axis=0) < 0.01 * y.var(axis=0)).all()
    half_square = ((found - y) ** 2).sum(axis=1).mean() / 2
    assert net.loss(X, targets, head="action") == pytest.approx(half_square, rel=1e-3)
    with pytest.raises(ValueError, match="is 2 at row 0, column 0"):
        net.loss(X[:1], {"action": [[2, 2]], "value": None})


@pytest.mark.parametrize("share", [0.002, 0.998, 1e-5])
def test_targets_near_a_bound_train_in_few_epochs(share, tmp_path):
    y = abs(round(share) - min(share, 1 - share) * np.exp(0.4 * X[:, 0]))
    net = fm.MLP(3, [32], fm.Bounded(activation="sigmoid"), seed=0)
    net.fit(X, y, epochs=30, batch_size=32)
    assert net.score(X, y) > 0.9
    net.save(tmp_path / "net")
    twin = fm.load(tmp_path / "net")
    assert twin.state_dict().keys() == net.state_dict().keys()
    half_square = np.mean((net.predict(X) - y) ** 2) / 2
    assert twin.loss(X, y) == pytest.approx(half_square, rel=1e-2, abs=0)
    assert fm.Trainer(twin).step(X, y) == pytest.approx(half_square, rel=1e-2, abs=0)


def test_a_target_beyond_the_bounds_is_refused():
    trainer = fm.Trainer(fm.MLP(3, [], fm.Bounded(), seed=0))
    trainer.step(X[:2], np.array([-1.0, 1.0]))
    with pytest.raises(ValueError, match=r"y is 1.5 at row 1, .* lie in \[-1, 1\]"):
        trainer.step(X[:2], np.array([0, 1.5]))


@pytest.mark.parametrize(
    "settings",
    [
        {"activation": "relu"},
        {"high": -1, "low": 0},
        {"low": np.nan, "high": 1},
        {"low": 0},
        {"low": [0, 0], "high": 1},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        fm.Bounded(**settings)
