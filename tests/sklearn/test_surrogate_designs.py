"""SurrogateRegressor on grids, on crowded or collinear rows, and with runs that failed."""

import itertools
import warnings

import numpy as np
import pytest

from fusemlp.sklearn import SurrogateRegressor
from fusemlp.sklearn.surrogate._design import Design, scaled
from fusemlp.sklearn.surrogate._uncertainty import Remainder

X, NEW = np.split(np.random.default_rng(0).random((330, 2)), [30])


def function(X):
    return np.log(0.3 + X[:, 0]) * np.sqrt(0.2 + X[:, 1])


def grid(*levels):
    return np.array(list(itertools.product(*(np.linspace(0, 1, x) for x in levels))))


def fit(X, y, **given):
    return SurrogateRegressor(random_state=0, n_jobs=1).fit(X, y, **given)


def remainder(X):
    return Remainder.of(scaled(Design(X, function(X)[:, None], np.ones(len(X))))[0], [], 0)


def test_a_grid_is_fitted_between_its_levels():
    model = fit(grid(8, 8), function(grid(8, 8)))
    assert np.std(model.predict(NEW) - function(NEW)) < 0.004 * function(NEW).std()


def test_an_input_with_three_levels_is_uncertain_only_between_them():
    rows = grid(3, 12)
    model, size = fit(rows, function(rows)), function(rows).std()
    assert model.predict([[0.25, 0.5]], return_std=True)[1] > 0.05 * size
    assert np.median(model.predict(rows, return_std=True)[1]) < 0.02 * size
    points = [[0.25, 0.5], [0.26, 0.5]]
    std, covariance = model.predict(points, True)[1], model.predict(points, return_cov=True)[1]
    assert np.allclose(covariance.diagonal(), std**2)
    assert covariance[0, 1] > 0.5 * std.prod()


def test_inputs_that_moved_together_are_uncertain_apart():
    rows = X[:, [0, 0]]
    std = fit(rows, function(rows)).predict([[0.5, 0.5], [0.3, 0.7]], return_std=True)[1]
    assert std[0] < 0.02 * function(rows).std() < 0.1 * std[1]


def test_crowded_rows_do_not_vouch_for_the_rest_of_the_range():
    crowded = np.vstack([X[:5], 0.5 + 0.001 * X[5:]])
    assert remainder(crowded).prior > 0.5 * remainder(X[:6]).prior > 100 * remainder(X).prior


@pytest.mark.parametrize("code", [0, -999, 1e20])
def test_a_failed_run_is_left_out(code):
    y = 300 + function(X)
    wanted = fit(np.delete(X, 3, 0), np.delete(y, 3)).predict(NEW, return_std=True)
    y[3] = code
    with pytest.warns(UserWarning, match=r"failed runs.*\[3\]"):
        model = fit(X, y)
    assert np.array_equal(model.predict(NEW, return_std=True), wanted)


@pytest.mark.parametrize("floor", ["tail", "noise", "cliff"])
def test_a_real_peak_is_kept(floor):
    y = 1 / (1e-6 + ((X - X[3]) ** 2).sum(axis=1)) ** 2
    if floor == "noise":
        y = np.random.default_rng(0).normal(0, 1, len(X)) + 100 * (np.arange(len(X)) == 3)
    if floor == "cliff":
        y, nearest = function(X), np.argsort(-y)[:2]
        y[nearest] = 100, 120
    with warnings.catch_warnings(action="error"):
        model = fit(X, y)
    assert model.predict(X[[3]]) > 0.02 * y[3]
