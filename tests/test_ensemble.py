"""An ensemble gives what its members give, averaged."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import fusemlp as fm
from cases import MORE_OUTPUTS, OUTPUTS, answers, assert_close, problem, quartic, targets_for
from ensembles import LABELS, SHUFFLED, WEIGHTS, members, shuffled_members
from fusemlp import _io

EVERY_OUTPUT = OUTPUTS | MORE_OUTPUTS


def mean_of(values):
    return np.average(np.array(values, np.float64), 0, WEIGHTS)


@pytest.mark.parametrize("name", EVERY_OUTPUT)
def test_predictions_are_the_weighted_means_of_the_members(name):
    nets, X = members(EVERY_OUTPUT[name])
    ensemble, each = fm.Ensemble(nets, WEIGHTS), [answers(net, X) for net in nets]
    for rows in (X, X.tolist()):
        assert ensemble.predict_members(rows).shape == np.shape(each)
        assert_close(ensemble.predict_members(rows), each, "float32")
        assert answers(ensemble, rows).shape == each[0].shape
        assert_close(answers(ensemble, rows), mean_of(each), "float32")
    assert_close(ensemble.linear_outputs(X), [net.linear_outputs(X) for net in nets], "float32")
    assert_close(ensemble.jacobian(X), mean_of([net.jacobian(X) for net in nets]), "float32")
    assert np.array_equal(answers(ensemble, X[5:6]), answers(ensemble, X)[5:6])


@pytest.mark.parametrize("name", EVERY_OUTPUT)
def test_a_network_alone_predicts_and_scores_as_it_does_by_itself(name):
    net, X, y = problem(output=EVERY_OUTPUT[name], dtype="float64")
    ensemble, weights = fm.Ensemble([net]), np.arange(len(X))
    assert np.array_equal(ensemble.predict(X), net.predict(X))
    assert ensemble.score(X, y, weights) == pytest.approx(net.score(X, y, weights))


def test_a_label_is_the_one_that_the_mean_probabilities_favour():
    nets, X = members(fm.Categorical(["a", "b", "c"]))
    ensemble = fm.Ensemble(nets, WEIGHTS)
    labels = np.array(["a", "b", "c"])[ensemble.predict_proba(X).argmax(axis=1)]
    assert ensemble.predict(X).tolist() == labels.tolist()
    assert ensemble.score(X, nets[0].predict(X)) == np.mean(labels == nets[0].predict(X)) < 1
    ensemble = fm.Ensemble(members(fm.Bernoulli(3))[0])
    assert np.array_equal(ensemble.predict(X), ensemble.predict_proba(X) > 0.5)


def test_members_may_have_their_own_bounds():
    X = np.ones((2, 3))
    nets = [fm.MLP(3, [], fm.Bounded(low=0, high=x), seed=0) for x in (1, 5, 9)]
    wanted = mean_of([net.predict(X) for net in nets])
    assert_close(fm.Ensemble(nets, WEIGHTS).predict(X), wanted, "float32")


def test_columns_classes_and_heads_are_matched_by_their_labels():
    nets, frame = shuffled_members()
    ensemble = fm.Ensemble(nets, WEIGHTS)
    assert ensemble.columns == tuple(frame)
    classes = [[net.output["kind"].classes.index(x) for x in LABELS] for net in nets]
    pairs = list(zip(nets, classes, strict=True))
    wanted = mean_of([net.predict_proba(frame)["kind"][:, order] for net, order in pairs])
    size = mean_of([net.predict(frame)["size"] for net in nets])
    for X in (frame, frame[SHUFFLED[1]], frame.to_numpy(), scipy.sparse.csr_array(frame)):
        assert_close(ensemble.predict_proba(X)["kind"], wanted, "float32")
        assert_close(ensemble.predict(X)["size"], size, "float32")
    assert (
        list(ensemble.predict(frame)) == list(ensemble.predict_members(frame)) == [*nets[0].output]
    )
    laws = ensemble.predict_distribution(frame)
    assert_close(laws["kind"].parameters["probabilities"], wanted, "float32")
    scales = [net.predict_distribution(frame)["size"].std() for net in nets]
    assert_close(laws["size"].parameters["scale"].T, scales, "float32")

    found, X = ensemble.jacobian(frame), frame.to_numpy()
    for column, step in enumerate(1e-5 * np.eye(X.shape[1])):
        for head, predict in (("kind", ensemble.predict_proba), ("size", ensemble.predict)):
            slope = (predict(X + step)[head] - predict(X - step)[head]) / 2e-5
            assert_close(found[head][:, :, column], slope.reshape(len(X), -1), "float32")

    y = ensemble.predict(frame)
    y["size"][:3] = np.nan
    assert ensemble.score(frame, y) == {"kind": 1, "size": 1, "yes": 1}


def test_the_classes_of_a_single_output_are_matched():
    nets = [fm.MLP(2, [], fm.Categorical(x), seed=0) for x in (3, [2, 0, 1])]
    first, second = (net.predict_proba(X := np.eye(2)) for net in nets)
    wanted = (first + second[:, [1, 2, 0]]) / 2
    assert_close(fm.Ensemble(nets).predict_proba(X), wanted, "float32")


@pytest.mark.parametrize("kind", [fm.Gaussian, fm.Bernoulli])
def test_frames_of_targets_are_matched_by_label(kind):
    X = np.random.default_rng(0).normal(size=(30, 2))
    y = pd.DataFrame({"u": X[:, 0] > -1, "v": X[:, 1] > 1}, dtype=float)
    swapped, nets = y[["v", "u"]], [fm.MLP(2, [], kind(2), seed=x) for x in range(3)]
    for net, targets in zip(nets, (y.to_numpy(), y, swapped), strict=True):
        net.fit(X, targets, epochs=1)
    ensemble = fm.Ensemble(nets[:2])
    assert ensemble.score(X, swapped) == ensemble.score(X, y.to_numpy())
    mixture = ensemble.predict_distribution(X)
    assert np.array_equal(mixture.log_prob(swapped), mixture.log_prob(y.to_numpy()))
    with pytest.raises(ValueError, match=r"nets\[2\] has the targets \['v', 'u'\], but nets\[1\]"):
        fm.Ensemble(nets)


def test_probabilities_as_targets_follow_each_members_order_of_classes():
    y = pd.DataFrame([[0.9, 0.1], [0.2, 0.8]], columns=["a", "b"])
    nets = [fm.MLP(2, [], fm.Categorical(list(x)), seed=0) for x in ("ab", "ba")]
    for net in nets:
        net.fit(np.eye(2), y[list(net.output.classes)], epochs=1)
    ensemble = fm.Ensemble(nets)
    assert ensemble.score(np.eye(2), y[["b", "a"]]) == ensemble.score(np.eye(2), y.to_numpy())


def test_every_form_of_input_gives_the_same_result():
    nets, X = members(fm.Gaussian(2))
    ensemble, X = fm.Ensemble(nets, WEIGHTS), np.maximum(X, 0).round()
    wanted = ensemble.predict(X)
    forms = [X.astype(x) for x in ("u1", "i8", "f2", ">f8")]
    for form in (*forms, np.asfortranarray(X), pd.DataFrame(X), np.repeat(X, 2, 1)[:, ::2]):
        assert np.array_equal(ensemble.predict(form), wanted)
    for form in (scipy.sparse.csr_array(X), scipy.sparse.coo_matrix(X.astype(int))):
        assert_close(ensemble.predict(form), wanted, "float32")
        assert_close(ensemble.jacobian(form), ensemble.jacobian(X), "float32")


@pytest.mark.parametrize("output", [fm.Gaussian(3), fm.Categorical(900), fm.Poisson(2)], ids=repr)
def test_bits_do_not_depend_on_the_threads_or_the_batch(engine, output):
    ensemble = fm.Ensemble(members(output)[0], WEIGHTS)
    X = np.random.default_rng(0).normal(size=(1300, ensemble.inputs))
    ensemble.threads = 1
    for rows in (X, scipy.sparse.csr_array(X * (X > 0))):
        mean, each = answers(ensemble, rows), ensemble.predict_members(rows)
        assert_close(mean, mean_of(each), "float64")
        for ensemble.threads in (2, 3, 7):
            for count in (1, 50, 1300):
                assert np.array_equal(answers(ensemble, rows[-count:]), mean[-count:])
                assert np.array_equal(ensemble.predict_members(rows[-count:]), each[:, -count:])


def test_many_threads_may_predict_at_once():
    nets, X = members(fm.Categorical(4))
    ensemble, X = fm.Ensemble(nets), np.tile(X, (20, 1))
    wanted, counts = ensemble.predict_proba(X), range(1, len(X), 7)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda count: ensemble.predict_proba(X[:count]), counts):
            assert np.array_equal(found, wanted[: len(found)])


def test_quantized_members_predict_but_have_no_jacobian(tmp_path):
    net, X, _ = problem([64, 64], inputs=40)
    nets = [net, net.quantize(), net.quantize(16)]
    ensemble = fm.Ensemble(nets, WEIGHTS)
    assert_close(ensemble.predict_proba(X), mean_of([x.predict_proba(X) for x in nets]), "float64")
    ensemble.save(tmp_path / "ensemble")
    assert list(map(type, fm.load(tmp_path / "ensemble").members)) == list(map(type, nets))
    with pytest.raises(TypeError, match="Member 1 is a QuantizedMLP"):
        ensemble.jacobian(X)
    with pytest.raises(TypeError, match="Member 1 is a QuantizedMLP"):
        ensemble.to_c(tmp_path / "model.c", jacobian=True)


def test_nothing_that_the_user_holds_can_change_an_ensemble():
    nets, X = members(fm.Gaussian())
    ensemble = fm.Ensemble(nets, weights := np.array([0.25, 0.25, 0.5]))
    wanted, weights[0] = ensemble.predict(X), 9
    for net in (*nets, *ensemble.members):
        net.fit(X, X[:, 0], epochs=1)
    with pytest.raises(ValueError, match="read-only"):
        ensemble.weights[0] = 1
    assert np.array_equal(ensemble.predict(X), wanted)


def test_a_member_of_weight_zero_counts_for_nothing():
    nets, X = members(fm.Gaussian())
    nets[1].weights[-1][:] = np.nan
    ensemble = fm.Ensemble(nets[:2], [1e308, 0])
    assert np.array_equal(ensemble.predict(X), nets[0].predict(X))
    assert np.array_equal(ensemble.jacobian(X), nets[0].jacobian(X))
    found, wanted = ensemble.predict_distribution(X), nets[0].predict_distribution(X)
    assert_close(found.quantile(0.9), wanted.quantile(0.9), "float32")


def test_nan_outputs_are_no_label():
    nets, X = members(fm.Categorical(3))
    nets[1].weights[-1][:] = np.nan
    with pytest.raises(FloatingPointError, match="outputs are NaN"):
        fm.Ensemble(nets).predict(X)


def loaded(ensemble, path):
    ensemble.save(path)
    return fm.load(path)


@pytest.mark.parametrize("way", ["file", "pickle", "deepcopy", "copy"])
def test_a_copy_predicts_the_same_bits(way, tmp_path):
    nets, frame = shuffled_members()
    ensemble = fm.Ensemble(nets, [0.1, 0.7, 1 / 3])
    ensemble.note, ensemble.threads = ["mine"], 5
    twin = {
        "file": lambda x: loaded(x, tmp_path / "ensemble"),
        "pickle": lambda x: pickle.loads(pickle.dumps(x)),
        "deepcopy": copy.deepcopy,
        "copy": copy.copy,
    }[way](ensemble)
    assert (type(twin), len(twin), repr(twin)) == (fm.Ensemble, 3, repr(ensemble))
    np.testing.assert_equal(twin.predict(frame), ensemble.predict(frame))
    assert way == "file" or twin.note == ["mine"]
    twin.threads = 1
    assert ensemble.threads == 5


def test_a_custom_cost_comes_back_from_a_pickle_or_an_argument(tmp_path):
    nets, X = members(OUTPUTS["custom"])
    (ensemble := fm.Ensemble(nets)).save(path := tmp_path / "ensemble")
    y = targets_for(ensemble.output, len(X), np.random.default_rng(0))
    for twin in (fm.load(path, cost=quartic), pickle.loads(pickle.dumps(ensemble))):
        assert twin.members[2].loss(X, y) == nets[2].loss(X, y)


@pytest.mark.parametrize(
    "change", [{"weights": [1, -1, 1]}, {"weights": [1]}, {"networks": {"members": []}}]
)
def test_a_file_whose_parts_disagree_is_refused(change, tmp_path):
    fm.Ensemble(members(fm.Gaussian())[0]).save(path := tmp_path / "ensemble")
    document, arrays = _io.ModelFile.read(path)
    _io.ModelFile(document | change, arrays).write(path)
    with pytest.raises(fm.ModelFileError):
        fm.load(path)


def linear(output=None, inputs=2, columns=None):
    net = fm.MLP(inputs, [], output or fm.Gaussian(), seed=0)
    if columns:
        net.fit(pd.DataFrame(np.eye(2), columns=list(columns)), [0, 1], epochs=1)
    return net


@pytest.mark.parametrize(
    ("nets", "message"),
    [
        ([], "nets is empty"),
        (linear(), "nets must be a list of networks, not MLP"),
        ([linear(), "net"], r"nets\[1\] must be an MLP or a QuantizedMLP, not str"),
        ([fm.Ensemble([linear()])], "List its members"),
        ([linear(), linear(inputs=3)], r"nets\[1\] takes 3 inputs, but nets\[0\] takes 2"),
        ([linear(), linear(fm.Laplace())], "one kind and size"),
        ([linear(fm.Gaussian(2)), linear(fm.Gaussian(learn_scale=True))], "one kind and size"),
        ([linear(fm.Quantile(0.1)), linear(fm.Quantile(0.9))], "one kind and size"),
        ([linear(fm.Categorical(2)), linear(fm.Categorical(["a", "b"]))], "the same classes"),
        ([linear(), linear({"a": fm.Gaussian()})], r"heads \['a'\], but .* a single output"),
        ([linear(columns="ab"), linear(columns="ac")], r"columns \['c'\], which nets\[0\] lacks"),
        ([linear(columns="ab"), linear(), linear(columns="ba")], r"nets\[1\] has no column labels"),
    ],
)
def test_networks_that_do_not_fit_together_are_refused(nets, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fm.Ensemble(nets)


@pytest.mark.parametrize("weights", [[1], 1, [1, -1], [1, np.nan], [np.inf, 1], [0, 0], ["a", "b"]])
def test_bad_weights_are_refused(weights):
    with pytest.raises((TypeError, ValueError), match="weights"):
        fm.Ensemble([linear(), linear()], weights)


@pytest.mark.parametrize(
    "method", ["predict", "predict_members", "predict_distribution", "jacobian"]
)
def test_bad_rows_get_the_errors_of_a_network(method):
    call = getattr(fm.Ensemble([linear(columns="ab"), linear(columns="ba")]), method)
    for X, message in [
        (np.zeros((0, 2)), "X has no rows"),
        (np.zeros(2), r"X.reshape\(1, -1\)"),
        (np.zeros((1, 3)), "X has 3 columns"),
        (np.array([[0, 0], [0, np.nan]]), "NaN at row 1, column 1"),
        (np.array([[1e300, 0]]), "too large for float32"),
        (pd.DataFrame({"a": [1], "c": [2]}), "lacks columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(X)
    with pytest.raises(TypeError, match="predict_proba is for Categorical"):
        fm.Ensemble([linear()]).predict_proba([[0, 0]])
