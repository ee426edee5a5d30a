"""SurrogateRegressor: its accuracy, its uncertainty, its inputs and its files."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

import fusemlp as fm
from fusemlp.sklearn import SurrogateRegressor
from fusemlp.sklearn.surrogate import _components
from fusemlp.sklearn.surrogate._architectures import ARCHITECTURES, hidden_layers
from fusemlp.sklearn.surrogate._design import Design, scaled
from fusemlp.sklearn.surrogate._race import Round

LOW, HIGH = np.array([1e4, 1e-3, -2]), np.array([3e4, 4e-3, 2])


def rows(count, seed=0):
    return np.random.default_rng(seed).uniform(LOW, HIGH, (count, 3))


def function(X):
    return 500 + np.sqrt(X[:, 0]) * np.sin(600 * X[:, 1]) + 10 * X[:, 2] ** 2


def gradient(X):
    root, angle = np.sqrt(X[:, 0]), 600 * X[:, 1]
    return np.column_stack([np.sin(angle) / (2 * root), 600 * root * np.cos(angle), 20 * X[:, 2]])


def error(model, wanted=function):
    X = rows(300, seed=1)
    return np.sqrt(np.mean((model.predict(X) - wanted(X)) ** 2) / np.mean(wanted(X).var(axis=0)))


def fit(X, y, **given):
    return SurrogateRegressor(random_state=0, n_jobs=1).fit(X, y, **given)


@pytest.fixture(scope="module")
def model():
    return fit(rows(60), function(rows(60)))


@pytest.fixture
def brief(monkeypatch):
    """Shortens the races, where a test is not about accuracy."""
    rounds = Round(2, 15), Round(2, 10)
    monkeypatch.setattr(_components, "rounds_for", lambda *_, **__: rounds)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_it_is_as_accurate_as_a_gaussian_process(model):
    kernel = kernels.ConstantKernel() * kernels.Matern([1.0] * 3, nu=2.5)
    process = GaussianProcessRegressor(kernel, normalize_y=True)
    process.fit((rows(60) - LOW) / (HIGH - LOW), function(rows(60)))
    X = rows(300, seed=1)
    theirs = np.std(process.predict((X - LOW) / (HIGH - LOW)) - function(X)) / function(X).std()
    assert error(model) < theirs < 0.05


def test_intervals_hold_noisy_runs_and_the_noise_is_found():
    rng, X, new = np.random.default_rng(0), rows(120), rows(1000, seed=1)
    model = fit(X, function(X) + rng.normal(0, 2, 120))
    (low, high), y = model.predict_interval(new).T, function(new) + rng.normal(0, 2, 1000)
    assert 0.82 < np.mean((low < y) & (y < high)) < 0.98
    assert 1.4 < model.noise_ < 2.6


def test_the_deviation_grows_away_from_the_data(model):
    X = (LOW + HIGH) / 2 + np.outer([0, 0.8, 2, 10], HIGH - LOW)
    assert (np.diff(np.log(model.predict(X, return_std=True)[1])) > 0.5).all()


def test_covariances_and_samples_agree_with_the_deviations(model):
    X = np.vstack([rows(3, seed=2), HIGH * 1.2, HIGH * 1.201])
    (mean, std), covariance = (
        model.predict(X, return_std=True),
        model.predict(X, return_cov=True)[1],
    )
    assert np.allclose(covariance.diagonal(), std**2)
    assert covariance[3, 4] > 0.3 * std[3] * std[4]
    draws = (model.sample_y(X, 4000) - mean[:, None]) / std[:, None]
    assert np.allclose(draws @ draws.T / 4000, covariance / np.outer(std, std), atol=0.1)


def test_the_jacobian_is_in_the_users_units(model):
    X = rows(50, seed=2)
    errors = (model.jacobian(X)[:, 0] - gradient(X)) / abs(gradient(X)).max(axis=0)
    assert np.sqrt(np.mean(errors**2)) < 0.02


def test_known_gradients_cut_the_error_and_some_may_be_unknown():
    X, J = rows(15), gradient(rows(15))
    J[::3, 1] = np.nan
    assert error(fit(X, function(X), jacobian=J)) < error(fit(X, function(X))) / 4


def test_a_constant_input_has_the_effect_that_its_derivative_says():
    X = np.column_stack([np.linspace(0, 1, 8), np.full(8, 300.0)])
    model = fit(X, X[:, 0], jacobian=np.tile([1, 0.02], (8, 1)))
    assert np.allclose(model.jacobian(X), [1, 0.02], rtol=0.05)


def test_each_of_several_targets_is_fitted_in_its_own_units():
    def targets(X):
        return np.column_stack([function(X), 1e-9 * X[:, 2] ** 3, np.full(len(X), 7.0)])

    model, X = fit(rows(40), targets(rows(40))), rows(50, seed=1)
    mean, std = model.predict(X, return_std=True)
    assert (np.std(mean - targets(X), axis=0)[:2] < 0.05 * targets(X).std(axis=0)[:2]).all()
    np.testing.assert_allclose(mean[:, 2], 7, 1e-14)
    assert (std[:, 1] < 1e-9).all()
    assert model.predict_interval(X).shape == (50, 3, 2)
    assert model.predict(X, return_cov=True)[1].shape == (50, 50, 3)
    assert model.sample_y(X, 2).shape == (50, 3, 2)


def test_many_targets_are_fitted_by_their_principal_components(brief):
    def curves(X):
        times = np.linspace(0, 1, 100)
        return np.outer(X[:, 2], np.sin(5 * times)) + np.outer(X[:, 0] / 1e4, times + 1)

    model = fit(rows(40), curves(rows(40)))
    assert len(model.ensemble_) <= 4
    assert error(model, curves) < 0.05


def test_a_large_design_trains_with_soap(monkeypatch):
    monkeypatch.setattr(_components, "MOST_RESIDUALS", 100)
    monkeypatch.setattr(_components, "_SOAP_STEPS", 200)
    rng, X, new = np.random.default_rng(0), rows(1000), rows(1000, seed=1)
    model = fit(X, function(X) + rng.normal(0, 2, 1000))
    (low, high), y = model.predict_interval(new).T, function(new) + rng.normal(0, 2, 1000)
    assert model.ensemble_.members[0].hidden[0].units == 64
    assert error(model) < 0.1
    assert 0.8 < np.mean((low < y) & (y < high)) < 0.98
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict_interval(new), np.c_[low, high])


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_a_tiny_design_is_surer_at_its_rows_than_far_from_them(count):
    X = np.linspace(1, 2, count)[:, None]
    model = fit(X, np.sin(2 * X[:, 0]))
    mean, near = model.predict(X, return_std=True)
    assert (abs(mean - np.sin(2 * X[:, 0])) <= 3 * near + 1e-12).all()
    assert model.predict([[4.0]], return_std=True)[1] > 2 * near.max()


def test_constant_columns_have_no_effect(brief):
    X = np.column_stack([rows(30), np.full(30, 0.1)])
    model = fit(X, function(X))
    assert np.allclose(model.predict(X + np.array([0, 0, 0, 50])), model.predict(X), rtol=1e-12)


def test_copies_order_threads_and_rows_without_weight_change_nothing(brief):
    X, y = rows(30), function(rows(30))
    wanted = fit(X, y).predict(X, return_std=True)
    order = np.random.default_rng(0).permutation(60) % 30
    assert np.array_equal(fit(X[order], y[order]).predict(X, return_std=True), wanted)
    weighted = fit(np.r_[X, X[:1]], np.r_[y, 1e9], sample_weight=np.r_[np.full(30, 5), 0])
    assert np.array_equal(weighted.predict(X, return_std=True), wanted)
    threaded = SurrogateRegressor(random_state=0, n_jobs=2).fit(X, y)
    assert np.array_equal(threaded.predict(X, return_std=True), wanted)


def test_rows_of_little_weight_count_for_little():
    X = rows(60)
    noise = np.random.default_rng(0).normal(0, 30, 60) * (np.arange(60) >= 45)
    assert error(fit(X, function(X) + noise, sample_weight=np.where(noise, 1e-8, 1))) < 0.03


def test_frames_are_matched_by_label_in_the_ensemble_and_the_jacobian(brief):
    X, J = (pd.DataFrame(x, columns=list("abc")) for x in (rows(20), gradient(rows(20))))
    model = fit(X, function(X.to_numpy()), jacobian=J[["c", "a", "b"]])
    plain = fit(X.to_numpy(), function(X.to_numpy()), jacobian=J.to_numpy())
    assert np.array_equal(model.predict(X), plain.predict(X.to_numpy()))
    assert np.array_equal(model.ensemble_.predict(X[["b", "c", "a"]]), model.predict(X))
    check_dataframe_column_names_consistency("SurrogateRegressor", SurrogateRegressor())


def test_files_and_copies_predict_the_same(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    X, loaded = rows(20, seed=2), fm.load(tmp_path / "model.safetensors")
    for other in (loaded, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert other.get_params() == model.get_params()
        assert np.array_equal(other.predict_interval(X), model.predict_interval(X))


def test_the_ensemble_exports_in_the_users_units(model, tmp_path):
    runtime, X = pytest.importorskip("onnxruntime"), rows(20, seed=2)
    model.ensemble_.to_onnx(tmp_path / "model.onnx", dtype="float64")
    (found,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"X": X})
    assert np.allclose(found.ravel(), model.predict(X), rtol=1e-6)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"jacobian": np.zeros((5, 3))}, "jacobian must have the shape"),
        ({"jacobian": np.full((5, 2), np.inf)}, "jacobian contains infinity"),
        ({"sample_weight": np.zeros(5)}, "zero"),
        ({"sample_weight": -np.ones(5)}, "negative"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_model(model, given, message):
    model, wanted = copy.deepcopy(model), model.predict(rows(5))
    with pytest.raises(ValueError, match=message):
        model.fit(rows(5)[:, :2], np.arange(5), **given)
    assert model.n_features_in_ == 3
    assert np.array_equal(model.predict(rows(5)), wanted)


@parametrize_with_checks([SurrogateRegressor(n_jobs=1)])
def test_estimator_checks(estimator, check, brief):
    check(estimator)


def test_a_quick_wave_in_one_of_many_inputs_is_not_taken_for_noise():
    def wave(X):
        return np.sin(30 * X[:, 0]) + X[:, 1] * X[:, 2]

    X, new = np.split(np.random.default_rng(0).random((620, 8)), [120])
    assert fit(X, wave(X)).score(new, wave(new)) > 0.95


def test_each_shape_of_network_is_exported_and_saved(tmp_path):
    X, design = rows(20), scaled(Design(rows(20), function(rows(20))[:, None], np.ones(20)))[0]
    for shape in ARCHITECTURES:
        net = fm.MLP(3, hidden_layers(shape, design), fm.Gaussian(), seed=0, dtype="float64")
        fm.Ensemble([net]).to_c(tmp_path / "net.c", "net", jacobian=True)
        net.save(tmp_path / "net.safetensors")
        assert np.array_equal(fm.load(tmp_path / "net.safetensors").predict(X), net.predict(X))
