"""The recipe of Bayesian networks, which TabularRegressor races on small tables."""

import pickle

import numpy as np
import pandas as pd
import pytest

import fusemlp as fm
from cases import onnx_session
from fusemlp.sklearn import TabularRegressor
from fusemlp.sklearn.tabular._ensemble import race


def table(count, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"load": rng.uniform(1e3, 5e3, count), "angle": rng.uniform(0, 3, count)})
    X["metal"] = rng.choice(["steel", "brass"], count)
    return X, np.sqrt(X.load) * np.sin(X.angle) + 20 * (X.metal == "steel")


def fit(X, y, **settings):
    return TabularRegressor(random_state=0, progress=False, **{"n_jobs": 1} | settings).fit(X, y)


@pytest.fixture(scope="module")
def model():
    return fit(*table(100))


def test_a_smooth_table_has_far_less_error(model, monkeypatch):
    monkeypatch.setattr(race, "suits", lambda *_: False)
    X, y = table(500, seed=1)
    assert 1 - model.score(X, y) < (1 - fit(*table(100)).score(X, y)) / 10


def test_workers_files_and_pickles_change_nothing(model, tmp_path):
    X = table(50, seed=1)[0]
    model.save(tmp_path / "model.safetensors")
    copies = pickle.loads(pickle.dumps(model)), fm.load(tmp_path / "model.safetensors")
    for other in (*copies, fit(*table(100), n_jobs=2)):
        assert np.array_equal(other.predict(X), model.predict(X))


def test_intervals_hold_new_rows(model):
    X, y = table(500, seed=1)
    low, high = model.predict_interval(X).T
    assert np.mean((low <= y) & (y <= high)) > 0.75
    assert np.median(high - low) < 0.05 * y.std()


def test_odd_values_give_ordinary_predictions(model):
    X = pd.DataFrame({"load": [np.nan, 1e30], "angle": [1.0, -1e9], "metal": ["tin", None]})
    assert (abs(model.predict(X)) < 1000).all()


def test_onnx_runtime_agrees(model, tmp_path):
    X = table(50, seed=1)[0]
    model.to_onnx(tmp_path / "model.onnx")
    feed = {x: X[x].to_numpy(object if x == "metal" else float) for x in X}
    found = onnx_session(tmp_path / "model.onnx").run(None, feed)[0]
    np.testing.assert_allclose(found.ravel(), model.predict(X), atol=1e-2)


def test_explanations_add_up_to_the_prediction(model):
    X = table(5, seed=1)[0]
    found = model.explain(X)
    np.testing.assert_allclose(found.sum(axis=1) + found.expected_value, model.predict(X), 1e-3)


def test_a_constraint_holds_though_the_data_go_against_it():
    model = fit(*table(100), monotonic_cst={"angle": 1})
    X = pd.DataFrame({"load": 3000.0, "angle": np.linspace(0, 3, 50), "metal": "steel"})
    assert np.diff(model.predict(X)).min() > -1e-3
