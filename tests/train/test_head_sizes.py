"""Heads whose targets are very small, come late or come in an ambiguous order."""

import pickle

import numpy as np
import pytest

import fusemlp as fm

X = np.random.default_rng(0).normal(size=(1200, 3))
KIND = (X[:, 0] + np.random.default_rng(1).normal(size=1200) > 0) * 1
PRICE = 3e5 + 8e4 * X[:, 1]
Y = {"kind": KIND, "y": PRICE}


def network(head=None):
    return fm.MLP(3, [16], {"kind": fm.Categorical(2), "y": head or fm.Gaussian()}, seed=0)


@pytest.mark.parametrize("head", [fm.Bounded(activation="sigmoid"), fm.Poisson(), fm.Tweedie()])
def test_a_small_rate_is_learned_beside_a_noisy_head(head):
    net, y = network(head), {"kind": KIND, "y": 0.001 * np.exp(0.4 * X[:, 1])}
    net.fit(X, y)
    assert net.score(X, y)["y"] > 0.9


@pytest.mark.parametrize("first", ["one", "two", "zeros", "trainer"])
def test_a_head_is_scaled_once_it_has_enough_targets(first):
    net = network()
    if first == "trainer":
        fm.Trainer(net).step(X[:32], {"kind": KIND[:32], "y": None})
    else:
        few = np.where(np.arange(1200) < (1 if first == "one" else 2), PRICE, np.nan)
        net.fit(X, {"kind": KIND, "y": 0 * PRICE if first == "zeros" else few}, epochs=1)
    assert net.fit(X, Y).settings["target_scale"]["y"] == pytest.approx([8e4], rel=0.1)
    assert net.score(X, Y)["y"] > 0.95


@pytest.mark.parametrize("bias", [0.0, False])
@pytest.mark.parametrize("way", ["step", "backward"])
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_fit_scales_only_the_heads_that_no_step_has_trained(bias, way, is_trained):
    heads = {"kind": fm.Categorical(2, bias=bias), "y": fm.Gaussian(bias=bias)}
    net, rows = fm.MLP(3, [16], heads, seed=0), X[:32]
    for y in (None, X[:32, 1] if is_trained else None):
        trainer = fm.Trainer(net := pickle.loads(pickle.dumps(net)))
        for own in (None, y):
            if way == "step":
                trainer.step(rows, {"kind": KIND[:32], "y": own})
            else:
                trainer.backward({"kind": trainer.forward(rows)["kind"] / 32, "y": own})
                trainer.update()
    settings = net.fit(X, {"kind": KIND, "y": 10 * X[:, 1]}, epochs=1).settings
    assert ("target_scale" in settings) != is_trained


def test_a_stream_is_read_ahead_for_a_late_head_or_refused(monkeypatch):
    def chunks():
        return iter([(X, Y | {"y": None})] * 2 + [(X, Y)] * 2)

    history = network().fit(chunks(), epochs=1)
    assert history.settings["target_scale"]["y"] == pytest.approx([8e4], rel=0.1)
    monkeypatch.setattr("fusemlp._train.fitting.chunks._WAITING_CELLS", 100)
    with pytest.raises(ValueError, match="head 'y' need scaling"):
        network().fit(chunks(), epochs=1)


def test_indexes_in_different_orders_are_refused():
    pd = pytest.importorskip("pandas")
    net, frame = network(), pd.DataFrame(Y)
    assert net.loss(pd.DataFrame(X), dict(frame)) == pytest.approx(net.loss(X, Y))
    with pytest.raises(ValueError, match=r"y\['y'\] has the index of y\['kind'\] in another"):
        net.fit(X, {"kind": frame.kind, "y": frame.y[::-1]})
    with pytest.raises(ValueError, match="y has the index of X in another"):
        net.fit(pd.DataFrame(X), frame[::-1])


def test_a_lazy_frame_is_refused():
    with pytest.raises(TypeError, match="y is a LazyFrame"):
        network().fit(X, pytest.importorskip("polars").LazyFrame(Y))


def test_a_head_without_validation_targets_cannot_be_monitored():
    held, stopping = (X, Y | {"y": None}), fm.EarlyStopping("y.rmse")
    with pytest.raises(ValueError, match="no validation row has a target for the head 'y'"):
        network().fit(X, Y, epochs=2, validation=held, early_stopping=stopping)
