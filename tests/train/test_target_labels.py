"""The columns of a frame of targets are matched by their labels."""

import pickle

import numpy as np
import pandas as pd
import pytest

import fusemlp as fm

X = np.random.default_rng(0).normal(size=(64, 3))
FRAME = pd.DataFrame({"small": X[:, 0], "large": 100 + 10 * X[:, 1]})
SWAPPED = FRAME[["large", "small"]]


@pytest.fixture(params=["output", "head"])
def case(request):
    """Returns a function that makes a network, and one that turns a frame into its y."""
    if request.param == "output":
        return lambda: fm.MLP(3, [8], fm.Gaussian(2), seed=0), lambda frame: frame
    heads = {"other": fm.Gaussian(), "pair": fm.Gaussian(2)}
    return lambda: fm.MLP(3, [8], heads, seed=0), lambda y: {"other": X[: len(y), 2], "pair": y}


def test_validation_later_fits_chunks_and_steps_match_the_labels(case):
    make, y = case
    losses = []
    for frame in (FRAME, SWAPPED, SWAPPED.assign(spare=1.0)):
        net = make()
        first = net.fit(X, y(FRAME), epochs=1, validation=(X[:20], y(frame[:20])))
        later = net.fit(X, y(frame), epochs=1)
        step = fm.Trainer(net).step(X, y(frame))
        chunks = make().fit([(X, y(FRAME)), (X, y(frame))], epochs=1)
        losses.append([first.validation_loss, later.loss, step, chunks.loss, net.loss(X, y(frame))])
    assert losses[0] == losses[1] == losses[2]


def test_the_labels_are_kept_in_files_and_copies(case, tmp_path):
    make, y = case
    (net := make()).fit(X, y(FRAME), epochs=1)
    net.save(tmp_path / "net.safetensors")
    (twin := make()).copy_from(net)
    for other in (fm.load(tmp_path / "net.safetensors"), pickle.loads(pickle.dumps(net)), twin):
        assert other.loss(X, y(SWAPPED)) == net.loss(X, y(FRAME.to_numpy()))


def test_a_missing_label_is_refused_and_wholly_other_labels_count_by_position(case):
    make, y = case
    (net := make()).fit(X, y(FRAME), epochs=1)
    with pytest.raises(ValueError, match=r"y.* lacks columns that it had in training: \['small'\]"):
        net.loss(X, y(SWAPPED.rename(columns={"small": "tiny"})))
    with pytest.warns(UserWarning, match="count by position"):
        assert net.loss(X, y(FRAME.set_axis(["a", "b"], axis=1))) == net.loss(X, y(FRAME))


def test_a_fit_that_fails_leaves_no_labels(case):
    make, y = case
    with pytest.raises(ValueError, match="rows"):
        (net := make()).fit(X, y(SWAPPED[:5]), epochs=1)
    assert net.loss(X, y(FRAME)) == net.loss(X, y(FRAME.to_numpy()))


def test_log_prob_matches_the_labels():
    (net := fm.MLP(3, [8], fm.Gaussian(2), seed=0)).fit(X, FRAME, epochs=1)
    predicted = net.predict_distribution(X)
    np.testing.assert_array_equal(predicted.log_prob(SWAPPED), predicted.log_prob(FRAME.to_numpy()))


@pytest.mark.parametrize("is_head", [False, True])
def test_a_frame_of_probabilities_is_matched_with_the_classes(is_head):
    output, labels = fm.Categorical(["dog", "cat"]), np.where(X[:, 0] > 0, "dog", "cat")
    net = fm.MLP(3, [8], {"pet": output} if is_head else output, seed=0)
    hard, soft = ({"pet": x} if is_head else x for x in (labels, pd.get_dummies(labels)))
    assert net.loss(X, soft) == pytest.approx(net.loss(X, hard), rel=1e-5)


def test_the_labels_of_targets_come_back_from_onnx(tmp_path):
    X = np.random.default_rng(0).normal(size=(30, 2))
    net, y = fm.MLP(2, [], fm.Gaussian(2), seed=0), pd.DataFrame(X, columns=["p", "q"])
    net.fit(X, y, epochs=1)
    net.to_onnx(tmp_path / "net.onnx")
    found = fm.from_onnx(tmp_path / "net.onnx").loss(X, y[["q", "p"]])
    assert found == pytest.approx(net.loss(X, y))
