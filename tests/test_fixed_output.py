"""An output whose layer is never trained, so that the last hidden layer bounds the predictions."""

import copy
import pickle

import numpy as np
import pytest

import fusemlp as fm

X = np.random.default_rng(0).normal(size=(64, 3))
FAR = np.tile([50.0, -50.0], (64, 1)) + X[:, :2]
SETTINGS = {
    "default": {},
    "penalties": {"optimizer": fm.SGD(0.01), "l1": 0.01, "l2": 0.1},
    "decay": {"optimizer": fm.Adam(0.1), "weight_decay": 0.5},
    "norms": {"optimizer": fm.Adam(0.1), "max_norm": 0.3, "clip_norm": 1},
    "freeze": {"optimizer": fm.Adam(0.1), "freeze": ["hidden.0"]},
    "soap": {"optimizer": fm.SOAP(0.1)},
}
FIT_ONLY = {
    "average": {"optimizer": fm.Adam(0.1), "average": 0.9},
    "bfgs": {"optimizer": fm.BFGS(), "l2": 0.01},
    "lbfgs": {"optimizer": fm.LBFGS()},
}


def bounded():
    return fm.MLP(3, [8, fm.Dense(2, "tanh")], fm.Gaussian(2, fixed=True), seed=0)


def assert_trained_and_bounded(net):
    assert np.array_equal(net.weights[-1], np.eye(2)) and not net.biases[-1].any()
    assert not np.array_equal(net.weights[1], bounded().weights[1])
    assert abs(net.predict(100 * X)).max() <= 1


@pytest.mark.parametrize("name", SETTINGS | FIT_ONLY)
def test_fit_leaves_a_fixed_output_unchanged(name):
    (net := bounded()).fit(X, FAR, epochs=5, **(SETTINGS | FIT_ONLY)[name])
    assert_trained_and_bounded(net)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_trainer_leaves_a_fixed_output_unchanged(name):
    trainer = fm.Trainer(net := bounded(), **SETTINGS[name])
    for _ in range(5):
        trainer.step(X, FAR)
        trainer.backward(trainer.forward(X) - FAR)
        trainer.update()
    assert_trained_and_bounded(net)


def test_files_pickles_and_copies_keep_the_output_fixed(tmp_path):
    (net := bounded()).save(tmp_path / "net")
    assert "fixed" in repr(net)
    for twin in (fm.load(tmp_path / "net"), pickle.loads(pickle.dumps(net)), copy.copy(net)):
        twin.fit(X, FAR, epochs=5)
        assert_trained_and_bounded(twin)
