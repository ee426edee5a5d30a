"""The solvers from outside, and the cases where they differ from scikit-learn's on purpose."""

import copy
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge

from fusemlp._train import Stepper
from fusemlp._train.quasi_newton import Objective
from fusemlp.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 5))
Z = X @ RNG.normal(size=(5, 3))
LABELS = Z.argmax(axis=1)
SMALL = {"hidden_layer_sizes": 6, "random_state": 0}
PLAIN_SGD = SMALL | {"solver": "sgd", "momentum": 0, "alpha": 0}


def rate_of_next_step(model, step):
    """With one batch, no momentum and no penalty, a step is the rate times the gradient."""
    before, slope = model.coefs_[0].copy(), model.network_.gradients(X, LABELS).weights[0]
    step(X, LABELS)
    return ((before - model.coefs_[0]) * slope).sum() / (slope**2).sum()


def test_one_step_matches_arithmetic_by_hand():
    x, rate, alpha = np.array([[0.5, -1.0]]), 0.1, 0.3
    model = MLPClassifier(3, "logistic", solver="sgd", momentum=0, alpha=alpha, random_state=0)
    model.set_params(learning_rate_init=rate).partial_fit(x, [1], classes=[0, 1])
    W, V = np.array([[0.2, -0.4, 0.1], [0.3, 0.5, -0.6]]), np.array([[0.7], [-0.2], [0.4]])
    b, c = np.array([0.1, 0.0, -0.1]), np.array([0.5])
    model.coefs_, model.intercepts_ = [W, V], [b, c]
    model.partial_fit(x, [1])
    h = 1 / (1 + np.exp(-x @ W - b))
    miss = 1 / (1 + np.exp(-h @ V - c)) - 1
    back = miss @ V.T * h * (1 - h)
    assert_allclose(model.coefs_[0], W - rate * (x.T @ back + alpha * W))
    assert_allclose(model.coefs_[1], V - rate * (h.T @ miss + alpha * V))
    assert_allclose(model.intercepts_[0], b - rate * back[0])
    assert_allclose(model.intercepts_[1], c - rate * miss[0])


@pytest.mark.parametrize("activation", ["identity", "logistic", "tanh", "relu", "prelu"])
@pytest.mark.parametrize(
    ("kind", "y"), [(MLPClassifier, LABELS), (MLPClassifier, LABELS == 0), (MLPRegressor, Z)]
)
def test_lbfgs_gets_the_gradient_of_its_loss(kind, y, activation, monkeypatch):
    real, slopes = Objective.start, []

    def checking(objective):
        start = real(objective)
        steps, at = 1e-6 * np.eye(len(start.parameters)), objective.at
        slopes.append(
            [
                (at(start.parameters + x).value - at(start.parameters - x).value) / 2e-6
                for x in steps
            ]
        )
        slopes.append(start.gradient)
        return start

    monkeypatch.setattr(Objective, "start", checking)
    model = kind(**SMALL, activation=activation, solver="lbfgs", alpha=2, max_iter=1)
    model.fit(X, y, np.arange(len(X)) / 50)
    assert_allclose(*slopes, atol=1e-7)


def test_lbfgs_with_several_targets_finds_ridge_and_reports_the_loss_of_sgd():
    settings = {"hidden_layer_sizes": (), "alpha": 20, "random_state": 0, "tol": 1e-9}
    model = MLPRegressor(**settings, solver="lbfgs").fit(X, Z)
    assert_allclose(model.coefs_[0].T, Ridge(alpha=20).fit(X, Z).coef_, atol=1e-4)
    reported = model.loss_
    assert model.set_params(solver="sgd").partial_fit(X, Z).loss_ == pytest.approx(reported)


def test_lbfgs_steps_back_from_an_overflow():
    rows = np.array([[1000.0], [2000.0], [3000.0]])
    model = MLPRegressor("poisson", (), solver="lbfgs", warm_start=True, alpha=0)
    model.coefs_, model.intercepts_ = [np.zeros((1, 1))], [np.zeros(1)]
    assert_allclose(model.fit(rows, [2, 4, 8]).predict(rows), [2, 4, 8], rtol=0.2)


@pytest.mark.parametrize(("schedule", "factor"), [("constant", 1), ("invscaling", 181**-0.25)])
def test_the_schedule_counts_the_rows_of_every_warm_start(schedule, factor):
    model = MLPClassifier(**PLAIN_SGD, learning_rate=schedule, power_t=0.25, warm_start=True)
    model.set_params(max_iter=1).fit(X, LABELS).fit(X, LABELS)
    assert rate_of_next_step(model, model.partial_fit) == pytest.approx(1e-3 * factor)


def test_the_adaptive_rate_falls_until_it_is_too_small():
    model = MLPClassifier(**PLAIN_SGD, learning_rate="adaptive", tol=9).fit(X, LABELS)
    assert model.n_iter_ == 1 + 6 * 11
    assert rate_of_next_step(model, model.partial_fit) == pytest.approx(1e-3 / 5**5)


@pytest.mark.parametrize(("patience", "epochs"), [(2, 4), (50, 52), (np.inf, 300)])
def test_training_stops_after_n_iter_no_change(patience, epochs):
    model = MLPClassifier(**SMALL, tol=1e9, n_iter_no_change=patience, max_iter=300)
    assert model.fit(X, LABELS).n_iter_ == epochs


@pytest.mark.parametrize(
    ("schedule", "factor"), [("constant", 1), ("adaptive", 1), ("invscaling", 91**-0.5)]
)
def test_partial_fit_follows_a_new_rate(schedule, factor):
    model = MLPClassifier(**PLAIN_SGD, learning_rate=schedule)
    model.partial_fit(X, LABELS, classes=[0, 1, 2]).set_params(learning_rate_init=0.5)
    assert rate_of_next_step(model, model.partial_fit) == pytest.approx(0.5 * factor)


def test_adam_follows_a_new_rate_and_keeps_its_moments():
    slow = MLPRegressor(**SMALL).partial_fit(X, Z)
    fast, start = copy.deepcopy(slow).set_params(learning_rate_init=0.003), slow.coefs_[0].copy()
    moves = [model.partial_fit(X[:9], -Z[:9]).coefs_[0] - start for model in (slow, fast)]
    assert_allclose(moves[1], 3 * moves[0])


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_a_batch_without_weight_takes_no_step(loss):
    settings = SMALL | {"loss": loss, "shuffle": False, "batch_size": 10, "max_iter": 3}
    weights = np.repeat([0, 1, 2, 0, 0, 3, 1, 1, 0], 10)
    whole = MLPRegressor(**settings).fit(X, abs(Z), weights)
    rest = MLPRegressor(**settings).fit(X[weights > 0], abs(Z)[weights > 0], weights[weights > 0])
    assert_array_equal(whole.coefs_[0], rest.coefs_[0])
    assert_allclose(whole.loss_curve_, rest.loss_curve_)


@pytest.mark.parametrize("size", [1e-60, 1e60])
def test_weights_beyond_float32_are_usable(size):
    model = MLPRegressor(**SMALL, alpha=0, max_iter=3, dtype="float32")
    assert_allclose(copy.copy(model).fit(X, Z, size).loss_curve_, model.fit(X, Z).loss_curve_)


@pytest.mark.filterwarnings("error::UserWarning")
def test_one_class_has_one_column():
    model = MLPClassifier(**SMALL, early_stopping=True).fit(X, ["only"] * len(X))
    assert_array_equal(model.predict_proba(X), np.ones((len(X), 1)), strict=True)
    assert_array_equal(model.predict_log_proba(X), np.zeros((len(X), 1)), strict=True)
    assert set(model.predict(X * 100)) == {"only"}
    assert set(model.validation_scores_) == {1.0}


@pytest.mark.parametrize("y", [LABELS, LABELS == 0, Z > 0], ids=["many", "two", "multilabel"])
def test_log_probabilities_stay_finite_at_large_logits(y, dtype):
    rows = (X * 1e4).astype(dtype)
    model = MLPClassifier(**SMALL, max_iter=2).fit(X.astype(dtype), y)
    logits, found = model.network_.linear_outputs(rows), model.predict_log_proba(rows)
    if y is LABELS:
        wanted = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    else:
        wanted = -np.logaddexp(0, -logits if y.ndim == 2 else np.hstack([logits, -logits]))
    assert found.min() < -1000
    assert_allclose(found, wanted, rtol=1e-4, atol=1e-3)


def test_early_stopping_can_be_turned_on_and_off_in_warm_starts():
    model = MLPClassifier(**SMALL, warm_start=True, max_iter=3).fit(X, LABELS)
    model.set_params(early_stopping=True).fit(X, LABELS)
    assert (len(model.loss_curve_), len(model.validation_scores_)) == (6, 3)
    assert (model.best_loss_, model.best_validation_score_) == (None, max(model.validation_scores_))
    model.set_params(early_stopping=False).fit(X, LABELS)
    assert (model.best_loss_, model.best_validation_score_) == (min(model.loss_curve_[6:]), None)


def test_divergence_under_early_stopping_warns_and_keeps_the_best_weights():
    model = MLPRegressor(**SMALL, solver="sgd", activation="identity", learning_rate_init=3)
    with pytest.warns(ConvergenceWarning, match="diverged.*best weights"):
        model.set_params(early_stopping=True).fit(X, Z, X_val=X, y_val=Z)
    assert np.isnan(model.validation_scores_[-1])
    assert len(model.validation_scores_) == len(model.loss_curve_) == model.n_iter_
    assert model.score(X, Z) == pytest.approx(np.nanmax(model.validation_scores_))


def test_divergence_in_the_first_epoch_keeps_the_first_weights():
    model = MLPRegressor(**SMALL, solver="sgd", batch_size=1, learning_rate_init=1e3)
    with pytest.warns(ConvergenceWarning, match="diverged.*began with"):
        model.set_params(early_stopping=True, activation="identity").fit(X, Z)
    assert abs(model.coefs_[0]).max() < 1


@pytest.mark.parametrize("settings", [{}, {"early_stopping": True}, {"solver": "lbfgs"}])
def test_ctrl_c_is_raised_and_leaves_a_usable_model(settings, monkeypatch):
    real, calls = Stepper.run, iter(range(30))

    def interrupted(*arguments, **settings):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return real(*arguments, **settings)

    model = MLPRegressor(**SMALL, **settings, learning_rate_init=0.05, tol=0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stepper, "run", interrupted)
        model.fit(X, Z)
    assert model.score(X, Z) > 0.7
    assert model.set_params(warm_start=True).fit(X, Z).score(X, Z) > 0.9


def changed(array, value):
    array = array.astype(float)
    array[-1] = value
    return array


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, (changed(X, np.nan), abs(Z)), "Input X contains NaN"),
        ({}, (changed(X, np.inf), abs(Z), changed(LABELS, 0)), "Input X contains infinity"),
        ({}, (X, changed(Z, np.nan)), "Input y contains NaN"),
        ({}, (X, abs(Z), changed(LABELS, -1)), "negative weight"),
        ({}, (X, abs(Z), 0), "at least one non-zero"),
        ({}, (X, abs(Z)[1:]), "inconsistent numbers of samples"),
        ({"loss": "poisson"}, (X, changed(abs(Z), -1)), "Poisson targets cannot be negative"),
        ({"dtype": "float32"}, (changed(X, 1e300), abs(Z)), "too large for float32"),
        ({"solver": "sgd", "learning_rate_init": 1e200}, (X, abs(Z)), "non-finite parameter"),
        ({"solver": "lbfgs"}, (X * 1e300, abs(Z)), "non-finite parameter"),
        ({"solver": "lbfgs", "dropout": 0.1}, (X, abs(Z)), "dropout needs solver"),
        ({"alpha": -1}, (X, abs(Z)), "The 'alpha' parameter of MLPRegressor must be"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(method, settings, arguments, message):
    model = MLPRegressor(**SMALL, batch_size=10, shuffle=False).partial_fit(X, abs(Z))
    twin, blank = copy.deepcopy(model), MLPRegressor(**model.get_params() | settings)
    for each in (model.set_params(**settings), blank):
        with pytest.raises(ValueError, match=re.escape(message)):
            getattr(each, method)(*arguments)
    assert vars(blank) == blank.get_params()
    model.set_params(**twin.get_params()).partial_fit(X, Z)
    assert model.loss_curve_ == twin.partial_fit(X, Z).loss_curve_
    assert_array_equal(model.coefs_[0], twin.coefs_[0])


@pytest.mark.parametrize(
    "scoring", [lambda model, X, y: -abs(model.predict(X) - y).mean(), "neg_max_error"]
)
def test_a_scorer_that_takes_no_weights_still_stops_a_weighted_fit(scoring):
    model = MLPRegressor(**SMALL, early_stopping=True, scoring=scoring, learning_rate_init=0.05)
    with pytest.warns(UserWarning, match="takes no sample_weight"):
        model.fit(X, X[:, 0], sample_weight=np.arange(len(X)) % 3 + 1)
    assert model.best_validation_score_ > model.validation_scores_[0]
