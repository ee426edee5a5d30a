"""scikit-learn's own tests of its perceptrons, and its checks of any estimator, on our classes."""

import pytest
from sklearn.base import clone
from sklearn.neural_network.tests import test_mlp as theirs_module
from sklearn.utils import check_random_state
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from fusemlp.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

OURS = {theirs_module.MLPClassifier: MLPClassifier, theirs_module.MLPRegressor: MLPRegressor}
# These reach into private state. test_sklearn_solvers.py checks the same things from outside.
PRIVATE = {
    "test_fit",
    "test_gradient",
    "test_learning_rate_warmstart",
    "test_adaptive_learning_rate",
    "test_n_iter_no_change",
    "test_n_iter_no_change_inf",
}
# From 1.10 on, their regressor has no partial_fit with lbfgs. Ours keeps the one that it documents.
DIFFERENT = {"test_partial_fit_available"}
THEIRS = {x: test for x, test in vars(theirs_module).items() if x.startswith("test_")}
globals().update({name: test for name, test in THEIRS.items() if name not in PRIVATE | DIFFERENT})


@pytest.fixture(autouse=True)
def our_classes(request, monkeypatch):
    """Swaps them in, both where a test names a class and where it takes one as a parameter."""
    for theirs, ours in OURS.items():
        monkeypatch.setattr(theirs_module, theirs.__name__, ours)
    parameters = getattr(request.node, "callspec", None)
    for name, value in parameters.params.items() if parameters else ():
        if isinstance(value, type) and value in OURS:
            monkeypatch.setitem(request.node.funcargs, name, OURS[value])


@pytest.fixture(autouse=True)
def seeded():
    """Several of their tests leave random_state unset."""
    generator = check_random_state(None)
    before = generator.get_state()
    generator.seed(0)
    yield
    generator.set_state(before)


@pytest.fixture
def global_random_seed():
    return 42


@pytest.mark.parametrize("kind", list(OURS))
def test_the_classes_are_swapped(kind):
    assert kind in OURS.values()
    assert getattr(theirs_module, kind.__name__) is kind
    assert THEIRS.keys() > PRIVATE


@parametrize_with_checks([MLPClassifier(max_iter=100), MLPRegressor(max_iter=100)])
def test_estimator_checks(estimator, check):
    # Weights equal repeated rows only in a whole batch and when the fit is stable. scikit-learn
    # runs this check of its own classes with these settings.
    if check.func.__name__ == "check_sample_weight_equivalence_on_dense_data":
        settings = {"solver": "sgd", "tol": 1e-2, "random_state": 42}
        estimator = clone(estimator).set_params(
            **({"solver": "lbfgs"} if isinstance(estimator, MLPClassifier) else settings)
        )
    check(estimator)


@pytest.mark.parametrize("ours", list(OURS.values()))
def test_column_names_are_checked(ours):
    check_dataframe_column_names_consistency(ours.__name__, ours(max_iter=5))
