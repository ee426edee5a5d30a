"""The tabular estimators average their networks through ensembles."""

import copy
import pickle

import numpy as np
import pytest

import fusemlp as fm
from cases import assert_close, onnx_session
from fusemlp.sklearn import TabularRegressor

X = np.random.default_rng(0).normal(size=(60, 2))


@pytest.fixture(scope="module")
def fitted():
    return TabularRegressor(3, epochs=2, n_jobs=1, random_state=0).fit(X, np.exp(X[:, 0]))


def test_members_with_and_without_a_log_link_are_averaged(fitted, tmp_path):
    model, inputs = copy.deepcopy(fitted), fitted._inputs(X)
    outputs = [fm.Poisson(), fm.Gaussian(), fm.Poisson(bias=50.0)]
    model.members_ = [fm.MLP(inputs.shape[1], [4], x, seed=0) for x in outputs]
    model.member_weights_ = np.array([0.5, 0.3, 0.2])
    mean, scale, (linked, plain, _) = model.target_mean_, model.target_scale_, model.members_
    # The last member predicts beyond the cap, which is twice the largest target.
    each = mean * linked.predict(inputs), mean + scale * plain.predict(inputs)
    wanted = 0.5 * each[0] + 0.3 * each[1] + 0.2 * 2 * np.exp(X[:, 0].max())
    assert_close(model.predict(X), wanted, "float32")
    assert model.predict(X[7:8]) == model.predict(X)[7]
    model.to_onnx(path := str(tmp_path / "model.onnx"))
    assert_close(onnx_session(path).run(None, {"x0": X[:, 0], "x1": X[:, 1]})[0], wanted, "float32")


def test_predictions_follow_changes_to_the_members_and_their_weights(fitted):
    model = copy.deepcopy(fitted)
    last = model.predict(X)
    for change in (
        lambda: np.copyto(model.member_weights_, [0.9, 0.1, 0]),
        lambda: model.members_.reverse(),
        lambda: model.members_[0].biases[-1].fill(1),
    ):
        change()
        assert not np.array_equal(last, last := model.predict(X))
        assert np.array_equal(last, pickle.loads(pickle.dumps(model)).predict(X))


@pytest.mark.parametrize("weights", [[0.0, 0, 0], [2.0, -1, 0]])
def test_a_file_with_impossible_weights_is_refused(fitted, weights, tmp_path):
    model = copy.copy(fitted)
    model.member_weights_ = np.array(weights)
    model.save(path := tmp_path / "model")
    with pytest.raises(fm.ModelFileError, match="member_weights_"):
        fm.load(path)
