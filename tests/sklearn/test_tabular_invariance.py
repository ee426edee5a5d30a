"""Changes to a table that carry no information leave the error and the coverage where they were."""

import functools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import log_loss

from fusemlp.sklearn import TabularClassifier, TabularRegressor

ROWS = 500
KINDS = [TabularRegressor, TabularClassifier]
pytestmark = pytest.mark.filterwarnings("ignore:.*is left out")


def table(kind, rows, seed):
    """The regressor's noise has a standard deviation of 1."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(rows, 4)), columns=list("abcd"))
    X["town"] = rng.choice(["Ely", "Rye", "Wells"], rows)
    y = (1.5 * X.a + np.sin(2 * X.b) + (X.town == "Ely") + rng.normal(size=rows)).to_numpy()
    return X, y if kind is TabularRegressor else y > 0


def same(x):
    return x


def measured(kind, training=lambda X, y: (X, y), form=same, target=same, **arguments):
    """The error on new rows, the coverage or else the mean confidence, and the score's optimism.

    `training` changes the training rows alone. `form` and `target` change the new rows too.
    """
    (X, y), (X_new, y_new) = training(*table(kind, ROWS, 0)), table(kind, 3000, 1)
    model = kind(3, random_state=0, n_jobs=1).fit(form(X), target(y), **arguments)
    X_new, y_new = (
        form(X_new.assign(**{x: X[x].iloc[0] for x in X if x not in X_new})),
        target(y_new),
    )
    optimism = model.held_out_score_ - model.score(X_new, y_new)
    if kind is TabularClassifier:
        found = model.predict_proba(X_new)
        return log_loss(y_new, found), found.max(axis=1).mean(), optimism
    low, high = model.predict_interval(X_new).T
    error = np.sqrt(1 - model.score(X_new, y_new))
    return error, np.mean((low <= y_new) & (y_new <= high)), optimism


usual = functools.cache(measured)


def assert_as_usual(kind, found):
    error, coverage, optimism = found
    assert error < 1.12 * usual(kind)[0]
    assert coverage == pytest.approx(usual(kind)[1], abs=0.05)
    assert optimism < 0.08


def taken(rows, **columns):
    return lambda X, y: (X.iloc[rows].assign(**columns), y[rows])


def planted(X, y):
    return X.assign(a=X.a.mask(X.index == 7, 1e12)), y


SHUFFLED = np.random.default_rng(2).permutation(ROWS)
THRICE = np.tile(np.arange(ROWS), 3)
UNEVENLY = np.repeat(SHUFFLED, 1 + np.random.default_rng(3).poisson(1.5, ROWS))
CHANGES = {
    "each row thrice": {"training": taken(THRICE)},
    "rows repeated unevenly": {"training": taken(UNEVENLY)},
    "copies with numbers for IDs": {"training": taken(UNEVENLY, id=np.arange(len(UNEVENLY)))},
    "copies with new names": {"training": taken(THRICE, id=[f"r{x}" for x in range(3 * ROWS)])},
    "copies with the same names": {"training": taken(THRICE, id=[f"r{x}" for x in THRICE])},
    "copies in other groups": {"training": taken(THRICE), "groups": np.arange(3 * ROWS) // 7},
    "a constant column": {"form": lambda X: X.assign(same=0.3)},
    "a copied column": {"form": lambda X: X.assign(again=X.a)},
    "other units": {"form": lambda X: X.assign(a=X.a * 1e-9, b=X.b * 1e15)},
    "offsets": {"form": lambda X: X.assign(a=X.a + 1e9, b=X.b - 273.15)},
    "polars": {"form": pl.from_pandas, "training": taken(THRICE)},
    "records": {"form": lambda X: X.to_dict("records"), "training": taken(THRICE)},
    "an array of objects": {"form": pd.DataFrame.to_numpy, "training": taken(THRICE)},
    "shuffled rows": {"training": taken(SHUFFLED)},
    "rows sorted by target": {"training": lambda X, y: taken(np.argsort(y, kind="stable"))(X, y)},
    "a wild input": {"training": planted},
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_change_of_the_table_leaves_the_results(kind, change):
    assert_as_usual(kind, measured(kind, **CHANGES[change]))


@pytest.mark.parametrize("target", [lambda y: y * 1e-12, lambda y: y + 1e9, lambda y: 50 - y])
def test_the_units_of_the_target_leave_the_results(target):
    assert_as_usual(TabularRegressor, measured(TabularRegressor, target=target))


@pytest.mark.parametrize("value", [300, -999, 99_999_999, 1e300])
def test_one_wild_target_leaves_the_results(value):
    with pytest.warns(UserWarning, match="at row 7, which is far beyond"):
        found = measured(
            TabularRegressor, lambda X, y: (X, np.where(np.arange(ROWS) == 7, value, y))
        )
    assert_as_usual(TabularRegressor, found)


def test_one_stray_label_leaves_the_results():
    (X, y), (X_new, y_new) = table(TabularClassifier, ROWS, 0), table(TabularClassifier, 3000, 1)
    model = TabularClassifier(3, random_state=0).fit(X, np.where(np.arange(ROWS) == 7, 9999, y))
    found = model.predict_proba(X_new)[np.arange(3000), y_new.astype(int)]
    assert -np.log(found).mean() < 1.12 * usual(TabularClassifier)[0]
