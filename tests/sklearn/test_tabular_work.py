"""The work around a tabular model: held-out rows, losses, several targets, and explanations."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import GridSearchCV

import fusemlp as fm
from cases import onnx_session
from fusemlp.sklearn import TabularClassifier, TabularRegressor

QUICK = {"n_members": 2, "epochs": 20, "random_state": 0}
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def shop(rng, rows=900):
    """A table, and a number that follows `a` most, then `town`, and not `noise`."""
    X = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["a", "noise"])
    X["town"], X["same"] = rng.choice(["Ely", "Rye", "Wells"], rows), 1.0
    return X, (X.a + (X.town == "Ely") + rng.normal(0, 0.3, rows)).to_numpy()


def covered(model, X, y):
    low, high = np.moveaxis(model.predict_interval(X), -1, 0)
    return np.mean((low <= y) & (y <= high), axis=0)


def test_with_groups_intervals_cover_new_people(rng):
    person = np.repeat(np.arange(300), 12)
    X = pd.DataFrame({"person": [f"p{x}" for x in person], "x": rng.normal(size=3600)})
    X["height"] = rng.normal(size=300)[person]
    y = X.x + rng.normal(size=300)[person] + rng.normal(0, 0.3, 3600)
    model = TabularRegressor(random_state=0).fit(X[:1800], y[:1800], groups=X.person[:1800])
    assert covered(model, X[1800:], y[1800:]) == pytest.approx(0.9, abs=0.05)
    assert model.held_out_score_ == pytest.approx(model.score(X[1800:], y[1800:]), abs=0.1)
    assert "belongs to one of the groups" in model.columns_["person"].note


def test_a_group_does_not_learn_a_category_from_its_own_rows(rng):
    person = np.repeat(np.arange(200), 10)
    X = pd.DataFrame({"street": pd.Categorical(person // 2)})
    y = rng.normal(size=200)[person]
    assert TabularRegressor(random_state=0).fit(X, y, groups=person).held_out_score_ < 0.1


def test_validation_rows_are_judged_and_never_trained_on(rng):
    X, y = shop(rng)
    model = TabularRegressor(**QUICK).fit(X[:600], y[:600], X_val=X[600:], y_val=y[600:] + 5)
    assert abs(np.mean(model.predict(X) - y)) < 0.5
    assert model.target_mean_ == pytest.approx(y[:600].mean())
    assert model.held_out_predictions_.shape == (300,)
    assert model.held_out_score_ == pytest.approx(
        r2_score(y[600:] + 5, model.held_out_predictions_)
    )
    assert covered(model, X, y + 5) > 0.8


def test_a_classifier_takes_validation_rows_in_any_order_of_columns(rng):
    X, y = shop(rng)
    y = np.where(y > 0, "up", "down")
    found = [
        TabularClassifier(**QUICK)
        .fit(X[:600], y[:600], X_val=x[600:], y_val=y[600:])
        .predict_proba(X)
        for x in (X, X.iloc[:, ::-1])
    ]
    np.testing.assert_array_equal(*found)
    assert accuracy_score(y == "up", found[0][:, 1] > 0.5) > 0.85


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X_val": [[1]]}, "X_val and y_val go together"),
        ({"X_val": [[1]], "y_val": [0, 1]}, "X_val and y_val have inconsistent"),
        ({"X_val": [[1, 2]], "y_val": [0]}, "In X_val: X has 2 features"),
        ({"X_val": [[1]], "y_val": [np.nan]}, "y_val has a missing value"),
        ({"X_val": [[1]], "y_val": [[0, 1]]}, "y_val has the shape"),
        ({"X_val": [[1]], "y_val": [0], "sample_weight_val": [0]}, "zero for every row of X_val"),
        ({"sample_weight_val": [1]}, "needs X_val"),
        ({"groups": [1, 2]}, "a label for each of the 6 rows"),
        ({"groups": [7] * 6}, "only one group"),
        ({"groups": ["a", None] * 3}, "groups has a missing value.*row 1"),
    ],
)
@pytest.mark.parametrize("kind", [TabularClassifier, TabularRegressor])
def test_bad_held_out_rows_are_refused(kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        kind(**QUICK).fit(np.arange(6.0)[:, None], [0, 1] * 3, **arguments)


def test_a_class_that_only_validation_has_is_named():
    with pytest.raises(ValueError, match="y_val has the label 'c'"):
        TabularClassifier().fit([[0], [1]] * 3, ["a", "b"] * 3, X_val=[[2]], y_val=["c"])


def test_held_out_predictions_know_nothing_of_their_own_rows(rng):
    X, y = rng.normal(size=(400, 20)), rng.normal(size=400)
    weights = np.arange(400) % 10 > 0
    model = TabularRegressor(random_state=0).fit(X, y, weights)
    found = model.held_out_predictions_  # They may be constant, and then have no correlation.
    assert abs(np.cov(found, y, ddof=0)[0, 1]) <= 0.2 * found.std() * y.std() + 1e-12
    assert model.held_out_score_ == pytest.approx(
        r2_score(y, model.held_out_predictions_, sample_weight=weights)
    )


def test_held_out_probabilities_stand_in_the_order_of_the_rows(rng):
    X, y = shop(rng)
    y, weights = np.digitize(y, [-0.5, 1]), np.arange(900) % 4 > 0
    model = TabularClassifier(**QUICK).fit(X, y, weights)
    found = model.held_out_predictions_
    assert abs(found - model.predict_proba(X)).mean() < 0.04
    assert model.held_out_score_ == pytest.approx(
        accuracy_score(y, found.argmax(axis=1), sample_weight=weights)
    )


@pytest.mark.parametrize("loss", ["poisson", "gamma", "tweedie"])
def test_losses_for_amounts_find_the_mean(loss, rng):
    X = rng.uniform(-1, 1, (4000, 2))
    mean = np.exp(1.5 * X[:, 0])
    y = {
        "poisson": rng.poisson(mean),
        "gamma": 1e6 * rng.gamma(2, mean / 2),
        "tweedie": 1e6 * rng.gamma(2 * rng.poisson(mean / 2)),
    }[loss]
    found = TabularRegressor(**QUICK, loss=loss).fit(X, y).predict(X) / (
        1 if loss == "poisson" else 1e6
    )
    assert found.min() > 0
    assert abs(np.log(found / mean)).mean() < 0.12


def test_absolute_error_and_quantiles_follow_a_skewed_target(rng):
    X = rng.uniform(1, 2, (4000, 1))
    y = X[:, 0] * rng.exponential(size=4000)
    median = TabularRegressor(**QUICK, loss="absolute_error").fit(X, y).predict(X)
    assert np.mean(median / X[:, 0]) == pytest.approx(np.log(2), abs=0.06)
    one = TabularRegressor(**QUICK, loss="quantile", quantile=0.8).fit(X, y)
    assert np.mean(y < one.predict(X)) == pytest.approx(0.8, abs=0.03)
    model = TabularRegressor(**QUICK, loss="quantile", quantile=[0.1, 0.5, 0.9]).fit(X, y)
    found = model.predict(X)
    np.testing.assert_allclose(np.mean(y[:, None] < found, axis=0), [0.1, 0.5, 0.9], atol=0.03)
    assert (np.diff(found) >= 0).all()
    assert 0 < model.score(X, y) < 0.1


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"loss": "huber"}, [1, 2], "loss must be"),
        ({"loss": "poisson"}, [1, -2], "negative value at row 1"),
        ({"loss": "poisson"}, [0, 0], "zero in every row"),
        ({"loss": "gamma"}, [1, 0], "zero at row 1.*tweedie"),
        ({"loss": "tweedie", "power": 3}, [1, 2], "power must be"),
        ({"loss": "quantile", "quantile": [0.9, 0.1]}, [1, 2], "ascending"),
        ({"quantile": 0.9}, [1, 2], "quantile is for loss='quantile'"),
        ({"dropout": 1}, [1, 2], "dropout must be"),
        ({"hidden_layer_sizes": []}, [1, 2], "hidden_layer_sizes must"),
    ],
)
def test_bad_settings_and_targets_are_refused(settings, y, message):
    with pytest.raises(ValueError, match=message):
        TabularRegressor(**settings).fit([[0], [1]], y)


def test_several_targets_of_any_size_each_get_predictions_and_intervals(rng):
    X, y = shop(rng, 2000)
    Y = pd.DataFrame(
        {"small": 1e-6 * y, "large": 1e9 * np.exp(X.noise / 3 + rng.normal(0, 0.05, 2000))}
    )
    model = TabularRegressor(**QUICK).fit(X[:1000], Y[:1000])
    assert r2_score(Y[1000:], model.predict(X[1000:]), multioutput="raw_values").min() > 0.85
    np.testing.assert_allclose(covered(model, X[1000:], Y[1000:].to_numpy()), 0.9, atol=0.05)


def test_several_labels_are_learned_together(rng):
    X, y = shop(rng)
    Y = pd.DataFrame({"high": y > 1, "noisy": X.noise > 0})
    model = TabularClassifier(**QUICK).fit(X, Y)
    assert (model.predict(X) == Y).mean().min() > 0.9
    assert model.predict_proba(X).shape == model.held_out_predictions_.shape == (900, 2)
    with pytest.raises(ValueError, match="must hold 0 or 1.*'Ely'.*MultiOutputClassifier"):
        model.fit(X, Y.assign(noisy="Ely"))


MODELS = {
    "number": (TabularRegressor(**QUICK), lambda y: y),
    "counts": (TabularRegressor(**QUICK, loss="poisson"), lambda y: np.exp(y).round()),
    "targets": (TabularRegressor(**QUICK, loss="gamma"), lambda y: np.exp(np.c_[y, -y])),
    "levels": (TabularRegressor(**QUICK, loss="quantile", quantile=[0.2, 0.5, 0.8]), lambda y: y),
    "both": (
        TabularRegressor(**QUICK, loss="quantile", quantile=[0.2, 0.5, 0.8]),
        lambda y: np.c_[y, -y],
    ),
    "two classes": (TabularClassifier(**QUICK), lambda y: y > 0),
    "classes": (TabularClassifier(**QUICK), lambda y: np.digitize(y, [0, 1])),
    "labels": (TabularClassifier(**QUICK), lambda y: np.c_[y > 0, y > 1]),
}


@pytest.fixture(scope="module", params=MODELS)
def fitted(request):
    model, targets = MODELS[request.param]
    X, y = shop(np.random.default_rng(0))
    return clone(model).fit(X, targets(y)), X[:20]


def answers(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


def test_importances_rank_the_columns(fitted):
    a, noise, town, same = fitted[0].feature_importances_
    assert a > town > 0.05 > noise >= same == 0
    assert a + noise + town == pytest.approx(1)


def test_contributions_add_up_to_the_prediction(fitted):
    model, X = fitted
    parts, wanted = model.explain(X), answers(model, X)
    wanted = wanted[:, 1] if parts.ndim == 2 == wanted.ndim else wanted
    assert parts.shape == (20, 4, *wanted.shape[1:])
    np.testing.assert_allclose(parts.sum(axis=1) + model.expected_value_, wanted, atol=1e-5)
    np.testing.assert_allclose(model.explain(X[3:4])[0], parts[3], atol=1e-5)


def test_contributions_are_the_terms_of_a_sum(rng):
    X, y = shop(rng, 3000)
    parts = TabularRegressor(random_state=0).fit(X, y).explain(X[:200])
    wanted = np.c_[X.a, 0 * X.a, (X.town == "Ely") - 1 / 3, 0 * X.a][:200]
    assert abs(parts - wanted).mean(axis=0).max() < 0.08


def test_a_model_keeps_no_row_of_training(rng):
    X = rng.normal(size=(40, 1)) + np.zeros(8)
    background = TabularRegressor(**QUICK).fit(X, X[:, 0])._background
    assert np.ptp(background[:, :8], axis=1).min() > 0


def test_every_kind_of_model_is_saved_pickled_and_exported(fitted, tmp_path):
    model, X = fitted
    model.save(tmp_path / "model.safetensors")
    for twin in (fm.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model))):
        assert vars(twin).keys() == vars(model).keys()
        np.testing.assert_array_equal(answers(twin, X), answers(model, X))
        np.testing.assert_array_equal(twin.explain(X[:2]), model.explain(X[:2]))
        np.testing.assert_array_equal(twin.held_out_predictions_, model.held_out_predictions_)
    model.to_onnx(tmp_path / "model.onnx")
    session = onnx_session(tmp_path / "model.onnx")
    feed = {"a": X.a.to_numpy(), "noise": X.noise.to_numpy(), "town": X.town.to_numpy(object)}
    np.testing.assert_allclose(session.run(None, feed)[0], answers(model, X), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(
        session.run(["prediction"], feed)[0], model.predict(X), rtol=1e-4, atol=1e-4
    )


def test_parameters_reach_every_member_and_can_be_searched(rng):
    X, y = shop(rng, 300)
    model = TabularRegressor(
        5, epochs=10, hidden_layer_sizes=(7, 5), dropout=0.2, weight_decay=0, random_state=0
    )
    search = GridSearchCV(model, {"learning_rate": [1e-6, 0.02]}, cv=2).fit(X, y)
    assert search.best_params_ == {"learning_rate": 0.02}
    assert [[x.shape[1] for x in net.weights] for net in search.best_estimator_.members_] == [
        [7, 5, 1]
    ] * 5


def test_validation_rows_with_one_target_do_not_draw_the_model_towards_it(rng):
    X, y = shop(rng)
    held = {"X_val": X[600:700], "y_val": np.zeros(100, int)}
    regressor = TabularRegressor(**QUICK).fit(X[:600], y[:600], **held)
    assert regressor.score(X[700:], y[700:]) > 0.85
    assert regressor.held_out_predictions_.shape == (100,)
    labels = (y > 0.5).astype(int)
    classifier = TabularClassifier(**QUICK).fit(X[:600], labels[:600], **held)
    assert classifier.score(X[700:], labels[700:]) > 0.85
    assert classifier.held_out_score_ < 0.8
