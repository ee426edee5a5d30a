"""What the estimators add to scikit-learn's, their weights, and their use in its tools."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.metrics import f1_score, log_loss, mean_pinball_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import compute_sample_weight

import fusemlp as fm
import sklearn
from fusemlp.activations import NAMES
from fusemlp.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(240, 4))
Z = X @ RNG.normal(size=(4, 3))
LABELS = np.array(["ash", "elm", "oak"])[(Z + np.array([1, 0, 0])).argmax(axis=1)]
WEIGHTS = RNG.exponential(size=len(X))
FRAME = pd.DataFrame(X, columns=list("abcd"))
QUICK = {"hidden_layer_sizes": 8, "random_state": 0, "max_iter": 20, "learning_rate_init": 0.03}


def classifier(**settings):
    return MLPClassifier(**QUICK | settings)


@pytest.mark.parametrize("activation", [*NAMES, fm.LeakyReLU(0.2)], ids=str)
def test_every_activation_learns(activation):
    model = classifier(activation=activation).fit(X, LABELS)
    assert model.network_.hidden == (fm.Dense(8, activation),)
    assert model.score(X, LABELS) > 0.8


def test_dropout_is_seeded_and_acts_only_in_training():
    first, second, plain = (classifier(dropout=x).fit(X, LABELS) for x in (0.5, 0.5, 0))
    assert first.loss_curve_ == second.loss_curve_
    assert first.loss_ > 1.3 * plain.loss_
    assert first.network_.seed != classifier(random_state=1).fit(X, LABELS).network_.seed
    plain.coefs_, plain.intercepts_ = list(first.coefs_), list(first.intercepts_)
    assert_allclose(first.predict_proba(X), plain.predict_proba(X))


def test_a_change_of_architecture_keeps_the_state_of_training():
    model = classifier(activation="prelu").fit(X, LABELS)
    twin = copy.deepcopy(model).set_params(dropout=1e-12, dtype="float32").partial_fit(X, LABELS)
    assert (len(twin.network_.hidden), twin.coefs_[0].dtype) == (2, np.float32)
    assert_allclose(twin.coefs_[0], model.partial_fit(X, LABELS).coefs_[0], atol=1e-5)


@pytest.mark.parametrize("class_weight", ["balanced", {"elm": 5, "oak": 0.5}])
def test_class_weights_multiply_sample_weights(class_weight):
    weights = compute_sample_weight(class_weight, LABELS)
    given = None if class_weight == "balanced" else WEIGHTS
    found = classifier(class_weight=class_weight).fit(X, LABELS, given)
    wanted = classifier().fit(X, LABELS, weights if given is None else weights * given)
    assert_allclose(found.loss_curve_, wanted.loss_curve_)


@pytest.mark.parametrize(
    ("settings", "best"),
    [
        ({"loss": "absolute_error"}, np.median),
        ({"loss": "quantile", "quantile": 0.9}, lambda y: np.quantile(y, 0.9)),
        ({"loss": "huber", "delta": 100}, np.mean),
        ({"loss": "huber", "delta": 0.01}, np.median),
    ],
)
def test_each_loss_finds_its_own_centre(settings, best):
    model = MLPRegressor(**settings, hidden_layer_sizes=(), solver="lbfgs", random_state=0)
    assert model.fit(0 * X, WEIGHTS).predict(0 * X[:1]) == pytest.approx(best(WEIGHTS), abs=0.03)


def test_a_quantile_model_stops_by_its_own_loss():
    model = MLPRegressor("quantile", **QUICK, quantile=0.8, early_stopping=True)
    model.fit(X[50:], Z[50:], X_val=X[:50], y_val=Z[:50])
    wanted = mean_pinball_loss(Z[:50], model.predict(X[:50]), alpha=0.8)
    assert -model.best_validation_score_ == pytest.approx(wanted)


@pytest.mark.filterwarnings("error:X does not have valid feature names")
@pytest.mark.parametrize("scoring", [None, "loss", "f1_macro", "callable"])
def test_early_stopping_uses_the_given_rows_and_score(scoring):
    def own(model, X, y, sample_weight):
        return -abs(model.predict_proba(X)[:, 0] - (y == "ash")) @ sample_weight

    held = FRAME[:60], LABELS[:60], WEIGHTS[:60]
    model = classifier(early_stopping=True, scoring=own if scoring == "callable" else scoring)
    model.fit(FRAME[60:], LABELS[60:], X_val=held[0], y_val=held[1], sample_weight_val=held[2])
    loss = log_loss(held[1], model.predict_proba(held[0]), sample_weight=held[2])
    scores = {
        None: model.score(*held),
        "loss": -loss,
        "f1_macro": f1_score(
            held[1], model.predict(held[0]), average="macro", sample_weight=held[2]
        ),
        "callable": own(model, *held),
    }
    assert model.t_ == 180 * model.n_iter_
    assert model.best_validation_score_ == pytest.approx(scores[scoring])
    assert model.validation_loss_curve_[np.argmax(model.validation_scores_)] == pytest.approx(loss)


def test_a_validation_set_alone_is_only_measured():
    watched = classifier().fit(X, LABELS, X_val=X[:9], y_val=LABELS[:9])
    plain = classifier().fit(X, LABELS)
    assert watched.loss_curve_ == plain.loss_curve_
    assert (len(watched.validation_loss_curve_), plain.validation_loss_curve_) == (20, None)


def test_float64_data_can_train_in_float32():
    model = classifier(dtype="float32").fit(X, LABELS)
    narrow = classifier().fit(X.astype(np.float32), LABELS)
    assert_array_equal(model.predict_proba(X), narrow.predict_proba(X.astype("f4")), strict=True)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"X_val": X}, "both X_val and y_val"),
        ({}, {"X_val": X[:, :2], "y_val": LABELS}, "X has 2 features"),
        ({}, {"X_val": X * np.nan, "y_val": LABELS}, "validation X has a NaN"),
        ({}, {"X_val": X[:1], "y_val": ["fir"]}, "`y_val` has classes not in"),
        ({"solver": "lbfgs"}, {"X_val": X, "y_val": LABELS}, "X_val needs solver"),
        ({"early_stopping": True, "scoring": "luck"}, {}, "'luck' is not a valid scoring"),
        ({"class_weight": {"fir": 2}}, {}, "class_weight names"),
        ({"class_weight": {"ash": -2}}, {}, "class_weight must be"),
        ({"class_weight": "balanced"}, {"y": Z > 0}, "one label a row"),
        ({}, {"y": Z.astype(int)}, "Multioutput"),
        ({}, {"y": Z[:, 0]}, "Unknown label type"),
    ],
)
def test_a_bad_argument_is_named(settings, arguments, message):
    with pytest.raises(ValueError, match=message):
        classifier(**settings).fit(**{"X": X, "y": LABELS} | arguments)


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_every_parameter_is_checked(kind):
    for name in kind().get_params():
        for value in (object(), np.nan, -1, [0]):
            with pytest.raises(ValueError, match=f"The '{name}' parameter of {kind.__name__}"):
                kind(**{name: value}).fit(X, LABELS == "ash")


@pytest.mark.parametrize("classes", [[0, 1, 2], [2, 4, 6], ["a", "b"], [1.0, 2.0]])
@pytest.mark.parametrize("stranger", [[-1], [3], [9], ["c"], [5.0], np.array(["c"], object)])
def test_partial_fit_refuses_an_unknown_label(classes, stranger):
    model = classifier().partial_fit(X[:1], np.array(classes[:1]), classes=classes)
    with pytest.raises(ValueError, match="classes not in"):
        model.partial_fit(X[:1], np.array(stranger))


def test_weights_are_live_in_the_estimator_and_in_its_copies():
    fitted = MLPRegressor(**QUICK).fit(X, Z)
    for model in (pickle.loads(pickle.dumps(fitted)), copy.deepcopy(fitted), fitted):
        assert model.score(X, Z) > 0.9
        model.coefs_[1][:] = 0
        model.intercepts_[1] += 5
        assert_allclose(model.predict(X[:1])[0], model.intercepts_[1])
        assert_array_equal(model.network_.predict(X), model.predict(X))


def test_replaced_weights_keep_their_values_and_can_be_put_back():
    model = MLPRegressor(**QUICK).fit(X, Z)
    before, arrays = model.predict(X), model.coefs_
    kept = arrays[1]
    arrays[1] = np.zeros((8, 3))
    assert np.ptp(pickle.loads(pickle.dumps(model)).predict(X), axis=0).max() == 0
    assert np.ptp(model.predict(X), axis=0).max() == 0
    arrays[1] = kept
    assert_array_equal(model.predict(X), before)


def test_units_can_be_pruned_by_assignment():
    model = MLPRegressor(**QUICK).fit(X, Z)
    (W, V), (b, c) = model.coefs_, model.intercepts_
    model.coefs_ = [W[:, :5], V]
    with pytest.raises(ValueError, match="coefs_ must be matrices"):
        model.predict(X)
    model.coefs_, model.intercepts_ = [W[:, :5], V[:5]], [b[:5], c]
    assert_allclose(model.predict(X), np.maximum(X @ W[:, :5] + b[:5], 0) @ V[:5] + c)
    assert model.partial_fit(X, Z).coefs_[0].shape == (4, 5)


def test_an_unfitted_estimator_has_no_network(tmp_path):
    assert not hasattr(classifier(), "network_")
    with pytest.raises(NotFittedError):
        classifier().save(tmp_path / "model.safetensors")


def test_a_parallel_grid_search_over_a_pipeline_matches_a_serial_one():
    pipeline = make_pipeline(StandardScaler(), classifier())
    grid = {"mlpclassifier__alpha": [1e3, 1e-3], "mlpclassifier__dropout": [0, 0.1]}
    one, two = (GridSearchCV(pipeline, grid, cv=2, n_jobs=n).fit(X, LABELS) for n in (1, 2))
    assert two.best_params_["mlpclassifier__alpha"] == 1e-3
    assert_array_equal(one.cv_results_["mean_test_score"], two.cv_results_["mean_test_score"])


def test_it_can_be_calibrated():
    model = CalibratedClassifierCV(classifier(), cv=2).fit(X, LABELS, sample_weight=WEIGHTS)
    assert model.score(X, LABELS) > 0.85


def test_weights_and_a_validation_set_are_routed_through_a_pipeline():
    scaled = StandardScaler().fit_transform(X)
    wanted = classifier().fit(scaled, LABELS, WEIGHTS, X_val=scaled[:9], y_val=LABELS[:9])
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        model = clone(classifier().set_fit_request(sample_weight=True, X_val=True, y_val=True))
        pipeline = make_pipeline(scaler, model, transform_input=["X_val"])
        pipeline.fit(X, LABELS, sample_weight=WEIGHTS, X_val=X[:9], y_val=LABELS[:9])
    assert_allclose(model.validation_loss_curve_, wanted.validation_loss_curve_)


@pytest.mark.parametrize("y", [LABELS, LABELS == "ash"], ids=["many", "two"])
def test_the_short_ways_to_predict_lose_no_check(y):
    plain, named = classifier().fit(X, y), classifier().fit(FRAME, y)
    assert_allclose(plain.predict_proba(X[:1]), plain.predict_proba(X[:1].tolist()))
    assert_allclose(named.predict_proba(FRAME[:1]), plain.predict_proba(X[:1]))
    for model, rows, message in [
        (plain, X[:1] * np.nan, "Input X contains NaN"),
        (plain, X[:1, :3], "X has 3 features"),
        (plain, X[0], "Expected 2D array"),
        (plain, X[:0], "0 sample"),
        (named, abs(FRAME[:1]) * np.inf, "Input X contains infinity"),
        (named, FRAME[list("bacd")], "same order"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict_proba(rows)
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        named.predict_proba(X[:1])
    with pytest.warns(UserWarning, match="fitted without feature names"):
        plain.predict_proba(FRAME[:1])
