"""With the same seed, the estimators do what scikit-learn's do."""

import inspect

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import fusemlp.sklearn
from sklearn import neural_network

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(131, 7)) * (RNG.random((131, 7)) < 0.7)
Z = X @ RNG.normal(size=(7, 4)) / 2
WEIGHTS = RNG.exponential(3, len(X)) * (RNG.random(len(X)) < 0.9)
TASKS = {
    "binary": ("MLPClassifier", {}, np.where(Z[:, 0] > 0.3, 7, -2)),
    "multiclass": ("MLPClassifier", {}, Z.argmax(axis=1)),
    "strings": ("MLPClassifier", {}, np.array(["oak", "ash", "elm", "yew"], object)[Z.argmax(1)]),
    "multilabel": ("MLPClassifier", {}, (Z > 0).astype(int)),
    "real": ("MLPRegressor", {}, Z[:, 0]),
    "reals": ("MLPRegressor", {}, Z),
    "count": ("MLPRegressor", {"loss": "poisson"}, RNG.poisson(np.exp(Z[:, 0] / 2))),
    "counts": ("MLPRegressor", {"loss": "poisson"}, RNG.poisson(np.exp(Z / 2))),
}
SETTINGS = {
    "adam": {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 1e-3, "activation": "tanh"},
    "nesterov": {"solver": "sgd", "activation": "logistic", "batch_size": "auto"},
    "momentum": {"solver": "sgd", "nesterovs_momentum": False, "shuffle": False, "alpha": 0},
    "invscaling": {"solver": "sgd", "learning_rate": "invscaling", "power_t": 0.2, "momentum": 0},
    "adaptive": {"solver": "sgd", "learning_rate": "adaptive", "tol": 9, "n_iter_no_change": 1},
    "early": {"early_stopping": True, "validation_fraction": 0.3, "n_iter_no_change": 2},
    "linear": {"hidden_layer_sizes": (), "early_stopping": True, "shuffle": False},
}
NUMBERS = ("loss_", "loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_")
EXACT = ("n_iter_", "t_", "n_layers_", "n_outputs_", "out_activation_", "n_features_in_")
# scikit-learn 1.6 has no sample weights and no choice of loss, and fails to stop early on text.
IS_OLD = "loss" not in neural_network.MLPRegressor().get_params()
needs_new = pytest.mark.skipif(IS_OLD, reason="needs scikit-learn 1.7")
with_and_without_weights = pytest.mark.parametrize(
    "weights",
    [pytest.param((), id="plain"), pytest.param((WEIGHTS,), id="weighted", marks=needs_new)],
)


def pair(task, **settings):
    name, own, y = TASKS[task]
    if IS_OLD and ("loss" in own or (task == "strings" and "early_stopping" in settings)):
        pytest.skip("needs scikit-learn 1.7")
    shared = {"hidden_layer_sizes": (9, 5), "max_iter": 8, "batch_size": 32, "alpha": 0.1}
    settings = shared | {"random_state": 3, "learning_rate_init": 0.01} | own | settings
    return getattr(fusemlp.sklearn, name)(**settings), getattr(neural_network, name)(**settings), y


def assert_same(ours, theirs, numbers=NUMBERS, tolerance=1e-9):
    for name in EXACT:
        assert getattr(ours, name) == getattr(theirs, name), name
    for name in numbers:
        if getattr(theirs, name) is None:
            assert getattr(ours, name) is None, name
        else:
            assert_allclose(getattr(ours, name), getattr(theirs, name), 0, tolerance, err_msg=name)
    arrays = ours.coefs_ + ours.intercepts_, theirs.coefs_ + theirs.intercepts_
    for found, wanted in zip(*arrays, strict=True):
        assert_allclose(found, wanted, 0, tolerance, strict=True)
    if hasattr(theirs, "classes_"):
        assert_array_equal(ours.classes_, theirs.classes_, strict=True)
        assert_array_equal(ours.predict(X), theirs.predict(X), strict=True)
        for method in ("predict_proba", "predict_log_proba"):
            found, wanted = getattr(ours, method)(X), getattr(theirs, method)(X)
            assert_allclose(found, wanted, 1e-6, tolerance, strict=True)
    else:
        assert_allclose(ours.predict(X), theirs.predict(X), 0, tolerance, strict=True)


@needs_new
@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
def test_parameters_keep_their_places_and_defaults(name):
    def described(module, method):
        parameters = inspect.signature(getattr(getattr(module, name), method)).parameters
        return [(x.name, x.kind, x.default) for x in parameters.values()]

    for method in ("__init__", "fit", "partial_fit", "predict", "score"):
        theirs = described(neural_network, method)
        assert described(fusemlp.sklearn, method)[: len(theirs)] == theirs


@with_and_without_weights
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("task", TASKS)
def test_fit_agrees_seed_for_seed(task, settings, weights):
    ours, theirs, y = pair(task, **SETTINGS[settings])
    assert_same(ours.fit(X, y, *weights), theirs.fit(X, y, *weights))


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("task", ["binary", "reals"])
def test_warm_starts_agree(task, settings):
    ours, theirs, y = pair(task, **SETTINGS[settings], warm_start=True, max_iter=3)
    for alpha in (0.1, 1.0, 0.0):
        assert_same(*(model.set_params(alpha=alpha).fit(X, y) for model in (ours, theirs)))


@pytest.mark.parametrize("settings", ["adam", "nesterov", "invscaling", "adaptive"])
@pytest.mark.parametrize("task", ["binary", "strings", "multilabel", "counts"])
def test_partial_fits_agree(task, settings):
    ours, theirs, y = pair(task, **SETTINGS[settings])
    extra = {}
    if TASKS[task][0] == "MLPClassifier":
        extra = {"classes": np.unique(y) if y.ndim == 1 else range(4)}
    for first in (0, 40, 80, 10, 50, 90):
        rows = slice(first, first + 41)
        assert_same(*(model.partial_fit(X[rows], y[rows], **extra) for model in (ours, theirs)))


def test_a_shared_generator_is_left_in_the_same_state():
    models = pair("binary", early_stopping=True)
    generators = [np.random.RandomState(5) for _ in range(2)]
    for model, generator in zip(models, generators, strict=False):
        model.set_params(random_state=generator).fit(X, models[2])
        model.set_params(early_stopping=False).fit(X, models[2]).partial_fit(X, models[2])
    assert_same(*models[:2])
    assert generators[0].random() == generators[1].random()


@with_and_without_weights
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel", "real", "count", "counts"])
def test_lbfgs_agrees(task, weights):
    ours, theirs, y = pair(task, solver="lbfgs", activation="tanh")
    assert_same(ours.fit(X, y, *weights), theirs.fit(X, y, *weights), ["loss_"], 1e-7)
    assert not hasattr(ours, "loss_curve_")


@pytest.mark.parametrize(
    "form", [scipy.sparse.csr_matrix, scipy.sparse.csc_array, np.asfortranarray]
)
def test_other_layouts_agree(form):
    ours, theirs, y = pair("multiclass", early_stopping=True)
    assert_same(ours.fit(form(X), y), theirs.fit(form(X), y))
    assert_allclose(ours.predict_proba(form(X)), theirs.predict_proba(X))


def test_sparse_labels_give_sparse_predictions():
    ours, theirs, y = pair("multilabel")
    found, wanted = (m.fit(X, scipy.sparse.csr_matrix(y)).predict(X) for m in (ours, theirs))
    assert type(found) is type(wanted)
    assert_array_equal(found.toarray(), wanted.toarray())


@pytest.mark.parametrize("fitted", [np.float32, np.float64, np.int16])
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel", "count"])
def test_results_have_the_same_types(task, fitted):
    ours, theirs, y = pair(task, max_iter=2)
    method = "predict" if task == "count" else "predict_proba"
    for model in (ours, theirs):
        model.fit(abs(X).astype(fitted), y)
    assert ours.coefs_[0].dtype == theirs.coefs_[0].dtype
    for asked in (np.float32, np.float64, np.uint8, np.int64):
        found, wanted = (getattr(m, method)(abs(X).astype(asked)) for m in (ours, theirs))
        assert_allclose(found, wanted, rtol=1e-4, strict=True)


@pytest.mark.parametrize("settings", ["adaptive", "early", "adam"])
def test_verbose_output_is_the_same(settings, capsys):
    overrides = {"verbose": True, "max_iter": 50, "tol": 9}
    *models, y = pair("multiclass", **SETTINGS[settings] | overrides)
    printed = []
    for model in models:
        model.fit(X, y)
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
    assert printed[0].endswith("Stopping.\n")


def test_warnings_are_the_same(recwarn):
    *models, y = pair("real", batch_size=500)
    raised = []
    for model in models:
        model.fit(X, y[:, None])
        raised.append([(x.category, str(x.message)[:40]) for x in recwarn])
        recwarn.clear()
    assert raised[0] == raised[1]
    assert len(raised[0]) == 3


def test_losses_agree_where_scikit_learn_caps_them():
    ours, theirs, y = pair("strings", **{**SETTINGS["adam"], "activation": "relu"})
    assert_same(ours.fit(X * 300, y), theirs.fit(X * 300, y))
    assert ours.loss_curve_[0] > 15
