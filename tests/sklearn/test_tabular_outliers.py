"""Far targets stay if a column explains them, and a few odd inputs do not set a column's scale."""

import numpy as np
import pandas as pd
import pytest

from fusemlp.sklearn import TabularRegressor
from fusemlp.sklearn.tabular._outliers import outlier_rows
from fusemlp.sklearn.tabular._reading.cells import read_column

pytestmark = pytest.mark.filterwarnings("error")
ROWS = np.arange(600)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def dropped(y, *columns):
    return outlier_rows(y[:, None], ROWS, lambda: ([read_column("X", x)] for x in columns)).tolist()


def fit(X, y, **more):
    return TabularRegressor(2, epochs=15, n_jobs=1, random_state=0).fit(X, y, **more)


@pytest.mark.parametrize(
    "far", [[1e6] * 4, [-1e4] * 5, [65535] * 25, [1e6, -1e4, 65535] * 3, 1e6 + np.arange(10)]
)
def test_several_far_targets_are_dropped(far, rng):
    y = rng.normal(50, 3, 600)
    y[: len(far)] = far
    unrelated = *rng.normal(size=(20, 600)), rng.choice(list("abcd"), 600), ROWS.astype(str)
    assert dropped(y, *unrelated) == list(range(len(far)))


def test_skewed_targets_keep_their_tails(rng):
    for draw in (
        lambda: rng.lognormal(0, 3, 600),
        lambda: rng.pareto(0.8, 600),
        lambda: np.minimum(rng.lognormal(0, 2, 600), 100),
        lambda: rng.choice([0, 2, 5, 1000], 600, p=[0.9, 0.04, 0.04, 0.02]),
    ):
        assert sum(len(dropped(draw())) > 3 for _ in range(100)) <= 1


EXPLANATIONS = {
    "category": lambda far, x: np.where(far, "enterprise", "basic"),
    "flag": lambda far, x: far,
    "threshold": lambda far, x: x + far,
    "band": lambda far, x: np.where(far, x / 10, np.where(x < 0.5, x - 1, x)),
    "list": lambda far, x: (x - far).tolist(),
}


@pytest.mark.parametrize(("count", "value"), [(25, 999), (8, 1e6), (3, -1e5)])
@pytest.mark.parametrize("name", EXPLANATIONS)
def test_far_targets_that_a_column_explains_stay(name, count, value, rng):
    far = rng.permutation(600) < count
    y = np.where(far, value, rng.normal(20, 3, 600))
    assert len(dropped(y)) == count
    assert dropped(y, EXPLANATIONS[name](far, rng.random(600))) == []


def test_a_sentinel_beside_explained_targets_is_dropped(rng):
    y = np.where(ROWS < 8, 1e5, rng.normal(20, 3, 600))
    y[100] = -1e5
    assert dropped(y, ROWS < 8) == [100]


def test_a_run_of_rows_or_of_empty_inputs_explains_nothing(rng):
    far, x = (ROWS >= 100) & (ROWS < 120), rng.normal(size=600)
    days = pd.Series(pd.date_range("2020", periods=600))
    columns = ROWS, days, days.tolist(), np.where(far, np.nan, x), np.where(far, -999, x)
    assert dropped(np.where(far, -999, x), *columns) == ROWS[far].tolist()


def test_a_fit_learns_an_explained_price_and_drops_sentinels(rng):
    X = pd.DataFrame({"x": rng.normal(size=600), "plan": np.where(ROWS % 25, "basic", "top")})
    y = np.where(X.plan == "top", 999, 20 + 2 * X.x)
    for model in (fit(X, y), fit(X[:450], y[:450], X_val=X[450:], y_val=y[450:])):
        assert model.predict({"x": 0, "plan": "top"}) > 700
    with pytest.warns(UserWarning, match="65535 at row 0.* 9 more"):
        model = fit(X, np.where(ROWS < 10, 65535, X.x))
    assert model.score(X, X.x) > 0.9


@pytest.mark.parametrize(
    ("usual", "odd", "new"),
    [
        (20, [20.001] * 3, 21),
        (2023, [2024], 2025),
        (5, [4, 6, np.nan], 0),
        tuple(np.array(x, "datetime64[D]") for x in ("2023-01-01", ["2023-01-02"], "2024-01-01")),
    ],
)
def test_a_nearly_constant_column_does_not_move_predictions(usual, odd, new, rng):
    x = rng.uniform(size=200)
    model = fit({"x": x, "c": np.append(odd, np.full(200 - len(odd), usual))}, x)
    before, after = (model.predict_interval({"x": x, "c": np.full(200, c)}) for c in (usual, new))
    np.testing.assert_array_equal(before, after)


def test_a_rare_flag_with_unusual_targets_is_used(rng):
    x, flag = rng.uniform(size=600), ROWS < 3
    assert fit({"x": x, "flag": flag}, x + 3 * flag).columns_["flag"].kind == "number"
