"""A fit with no settings, named classes, metrics of scores, and what lasts between calls."""

import datetime as dt
import functools
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.datasets import load_digits, load_wine

import fusemlp as fm
from cases import onnx_session, problem
from isolation import memory_of
from sklearn import metrics


@pytest.mark.parametrize("seed", range(3))
def test_it_solves_xor(seed):
    X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    net = fm.MLP(2, [16], fm.Bernoulli(), seed=seed)
    assert net.fit(X, y).settings["validation_rows"] == 0
    assert net.predict(X).tolist() == y


@pytest.mark.parametrize("load", [load_wine, load_digits])
def test_it_learns_raw_data_and_keeps_the_best_epoch(load):
    X, y = load(return_X_y=True)
    net, seen = fm.MLP(X.shape[1], [64], fm.Categorical(y.max() + 1), seed=0), []
    history = net.fit(X[::2], y[::2], callbacks=[lambda net, _: seen.append(net.predict_proba(X))])
    assert net.score(X[1::2], y[1::2]) > 0.94
    assert history.best_epoch == np.argmin(history.validation_loss)
    np.testing.assert_array_equal(net.predict_proba(X), seen[history.best_epoch])
    assert history.stopped_by == "early_stopping"
    assert history.epochs < history.settings["epochs"]


def test_what_is_given_is_kept():
    net, X, y = problem(rows=200)
    history = net.fit(X, y, optimizer=fm.SGD(0.05), validation=0.3)
    assert set(history.learning_rate) == {0.05}
    wanted = {"batch_size": 128, "weight_decay": 0, "average": None, "validation_rows": 60}
    wanted["precision"] = "float32"
    assert wanted.items() <= history.settings.items()
    history = net.fit(
        X, y, batch_size=7, weight_decay=0, early_stopping=fm.EarlyStopping(patience=2)
    )
    assert (history.settings["batch_size"], history.settings["weight_decay"]) == (7, 0)
    assert history.epochs == history.best_epoch + 3


def test_another_call_never_makes_it_worse():
    net, X, y = problem(rows=200)
    held = X[150:], y[150:]
    net.fit(X[:150], y[:150], validation=held)
    before = net.loss(*held)
    net.fit(X[:150], y[:150], validation=held)
    assert net.loss(*held) <= before


def test_chunks_need_no_settings():
    X = np.random.default_rng(0).normal(900, 50, size=(60_000, 2))
    chunks = [(x, x[:, 0] - x[:, 1]) for x in np.split(X, 60)]
    for source, is_once in ((chunks[:2], False), (iter(chunks), True)):
        net = fm.MLP(2, [16], fm.Gaussian(), seed=0)
        assert (net.fit(source).epochs == 1) == is_once
        assert net.score(*chunks[-1]) > 0.99


@pytest.mark.parametrize(
    "labels",
    [["ox", "cat", "émeu"], [30, -1, 7], [0.5, "a", 2], [dt.date(2020, 1, x) for x in (3, 1, 2)]],
)
def test_labels_go_in_and_come_out(labels, tmp_path):
    X = np.random.default_rng(0).normal(size=(90, 3)).astype(np.float32)
    codes = X.argmax(axis=1)
    y = [labels[code] for code in codes]
    net = fm.MLP(3, [], fm.Categorical(labels, class_weight={labels[0]: 2}), seed=0)
    twin = fm.MLP(3, [], fm.Categorical(3, class_weight=[2, 1, 1]), seed=0)
    asked = ["accuracy", "log_loss", "auc"]
    assert (
        net.fit(X, y, epochs=2, metrics=asked).metrics
        == twin.fit(X, codes, epochs=2, metrics=asked).metrics
    )
    net = pickle.loads(pickle.dumps(net))
    assert net.predict(X).tolist() == [labels[code] for code in twin.predict(X)]
    assert net.score(X, pd.Series(y, dtype="category")) == twin.score(X, codes)
    law = net.predict_distribution(X)
    np.testing.assert_array_equal(law.log_prob(y), twin.predict_distribution(X).log_prob(codes))
    assert set(law.sample(seed=0).tolist()) == set(labels)
    net.to_onnx(tmp_path / "net.onnx")
    found = onnx_session(tmp_path / "net.onnx").run(["prediction"], {"X": X})[0]
    assert list(map(str, found)) == list(map(str, net.predict(X)))
    trainer, other = fm.Trainer(net), fm.Trainer(twin)
    for _ in range(2):
        assert trainer.step(X, np.array(y, object)) == other.step(X, codes)


def test_strange_labels_are_refused():
    net = fm.MLP(1, [], fm.Categorical(["cat", "dog"]))
    for y, message in (
        (["cat", "cow"], "'cow' at row 1"),
        ([0, 1], "0 at row 0"),
        (["cat", None], "None"),
    ):
        with pytest.raises(ValueError, match=message):
            net.fit([[0], [1]], y)
    with pytest.raises(ValueError, match="each label once"):
        fm.Categorical(["cat", "cat"])
    with pytest.raises(TypeError, match=r"Categorical\(\['cat'"):
        fm.MLP(1, [], fm.Categorical(2)).fit([[0], [1]], ["cat", "dog"])


@pytest.mark.parametrize(
    "output", [fm.Bernoulli(), fm.Bernoulli(3), fm.Categorical(2), fm.Categorical(4)]
)
def test_metrics_of_scores_match_scikit_learn(output):
    net, X, y = problem(output=output, rows=200, dtype="float64")
    X[100:] = X[:100]  # for ties
    y, weights = y.squeeze(), np.arange(200) % 3
    auc = functools.partial(metrics.roc_auc_score, multi_class="ovr")
    asked = ["auc", "average_precision", auc, metrics.accuracy_score]
    found = net.fit(X, y, epochs=1, sample_weight=weights, metrics=asked).latest
    scores = net.predict_proba(X)[:, 1] if output.width == 2 else net.predict_proba(X)
    assert found("auc") == pytest.approx(auc(y, scores, sample_weight=weights))
    precision = metrics.average_precision_score(y, scores, sample_weight=weights)
    assert found("average_precision") == pytest.approx(precision)
    assert found("roc_auc_score") == pytest.approx(found("auc"))
    assert found("accuracy_score") == pytest.approx(net.score(X, y, weights))


@pytest.mark.parametrize("code", [5, -2, 0.5])
def test_training_refuses_a_code_that_the_embedding_lacks(code):
    net = fm.MLP(2, [fm.CategoryEmbedding([5])], fm.Gaussian())
    X, y, trainer = np.array([[9.5, -1], [3, 4]]), np.zeros(2), fm.Trainer(net)
    trainer.step(X, y)
    X[1, 1] = code
    for call in (
        lambda: net.fit(X, y),
        lambda: net.fit(scipy.sparse.csr_array(X), y),
        lambda: net.fit([(X, y)]),
        lambda: trainer.step(X, y),
        lambda: trainer.forward(X),
    ):
        with pytest.raises(ValueError, match=f"{code} at row 1, column 1.*0 to 4"):
            call()


def rates(net, schedule, epochs=2):
    X = np.zeros((1, net.inputs))
    return net.fit(X, [0], epochs=epochs, optimizer=fm.SGD(schedule)).learning_rate


@pytest.mark.parametrize(
    "make", [lambda x: fm.StepDecay(x, 0.5, 1), lambda x: fm.Exponential(x, 0.5)]
)
def test_a_schedule_counts_from_its_first_use_and_then_goes_on(make, tmp_path):
    net = problem()[0]
    rates(net, 0.1, 7)
    assert rates(net, make(1)) == [1, 0.5]
    net.save(tmp_path / "net.safetensors", optimizer=False)
    net = fm.load(tmp_path / "net.safetensors")
    assert rates(net, make(1.0)) == [0.25, 0.125]
    assert rates(net, make(0.5)) == [0.5, 0.25]


def test_a_new_plateau_schedule_has_no_cuts():
    net = problem()[0]
    assert rates(net, fm.OnPlateau(0.1, patience=1, min_delta=9), 4)[-1] == 0.025
    assert rates(net, fm.OnPlateau(0.2, patience=1, min_delta=9)) == [0.2, 0.2]


def test_the_schedule_of_a_format_1_file_goes_on():
    net = fm.load(Path(__file__).parents[1] / "fixtures" / "format-1" / "layers.safetensors")
    assert rates(net, fm.StepDecay(1, 0.5, 1), 1) == [0.5**3]


@pytest.mark.parametrize("epochs", [30, None])
def test_a_late_divergence_carries_the_history_and_the_best_model(epochs):
    X = np.random.default_rng(0).normal(500, 90, (40, 2))
    y, net = X[:, 0], fm.MLP(2, [9], fm.Gaussian(), seed=0)
    before, optimizer = memory_of(net), fm.SGD(lambda step: 0.05 if step < 20 else 1e12)
    with pytest.raises(fm.DivergenceError, match="best so far") as caught:
        net.fit(X, y, epochs=epochs, optimizer=optimizer, validation=(X, y))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.history.epochs >= 20, error.history.stopped_by) == (True, "divergence")
    assert error.model.loss(X, y) == min(error.history.validation_loss) < y.var() / 2
    assert memory_of(net) == before
