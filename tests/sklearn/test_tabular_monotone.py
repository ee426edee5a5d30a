"""monotonic_cst holds whatever the data says, and costs little where the data agrees."""

import numpy as np
import pandas as pd
import pytest

import fusemlp as fm
from cases import onnx_session
from fusemlp.sklearn import TabularClassifier, TabularRegressor

QUICK = {"n_members": 4, "epochs": 15, "random_state": 0, "n_jobs": 1}
DIRECTIONS = {"up": 1, "down": -1, "free": 0}
SWEEP = np.r_[-np.inf, -1e30, -50, np.linspace(-3, 3, 120), 50, 1e30, np.inf]


def table(rows, seed=0):
    """Returns rows and a positive target that is far from monotone. `down` has few values."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"free": rng.normal(size=rows), "town": rng.choice(list("abc"), rows)})
    X = X.assign(up=rng.normal(size=rows), down=rng.integers(-9, 10, rows) / 4)
    y = np.exp(np.sin(3 * X.up) + X.up / 2 + np.sin(40 * X.down) - X.down * X.free / 3)
    return X, y + (X.town == "a")


def assert_monotone(predict, rows):
    for name in ("up", "down"):
        swept = rows.loc[rows.index.repeat(len(SWEEP))].assign(**{name: np.tile(SWEEP, len(rows))})
        found = np.reshape(predict(swept), (len(rows), len(SWEEP), -1))
        assert (DIRECTIONS[name] * np.diff(found, axis=1)).min() > -1e-5
        assert name == "down" or np.ptp(found, axis=1).max() > 0.01


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss": "gamma"},
        {"loss": "quantile", "quantile": [0.2, 0.8]},
        {"time_limit": 1},
        {"time_column": "day"},
        {"epochs": None},
    ],
    ids=str,
)
def test_a_regressor_is_monotone_for_every_row(settings):
    (X, y), new = table(600 if settings.get("epochs", 1) else 150), table(30, 1)[0]
    if "time_column" in settings:
        X, new = X.assign(day=np.arange(len(X)) // 3), new.assign(day=250)
    model = TabularRegressor(**QUICK | settings, monotonic_cst=DIRECTIONS).fit(X, y)
    assert_monotone(model.predict, new.assign(free=new.free.where(new.index % 5 > 0) * 3))
    assert (model.columns_["up"].note, model.columns_["down"].note) == ("increasing", "decreasing")


def test_a_classifier_is_monotone_in_its_file_and_in_onnx(tmp_path):
    (X, y), new = table(600), table(30, 1)[0]
    model = TabularClassifier(**QUICK, monotonic_cst=[0, 0, 1, -1]).fit(
        X, np.where(y > 1.5, "z", "a")
    )
    model.save(tmp_path / "model.safetensors")
    assert_monotone(lambda x: fm.load(tmp_path / "model.safetensors").predict_proba(x)[:, 1], new)
    model.to_onnx(tmp_path / "model.onnx")
    session = onnx_session(tmp_path / "model.onnx")

    def exported(rows):
        feed = {x: rows[x].to_numpy(object if x == "town" else float) for x in rows}
        return session.run(["probabilities"], feed)[0][:, 1]

    assert_monotone(exported, new)


def test_steps_and_both_kinds_of_bend_are_learned():
    def truth(X):
        return 2.0 * (X.up > 0.5) + np.tanh(2 * X.up) - np.exp(X.down) / 3 + np.cos(2 * X.free)

    X, new = table(1500)[0], table(500, 1)[0]
    model = TabularRegressor(2, monotonic_cst=DIRECTIONS, random_state=0).fit(X, truth(X))
    assert model.score(new, truth(new)) > 0.98


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"age": 1}, "'age', which is not a column"),
        ({"up": 2}, "must give 'up' 1, -1 or 0"),
        ([1, 0], "list all 4 columns"),
        ({"town": 1}, "'town', which is read as a category"),
    ],
)
def test_an_unusable_constraint_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        TabularRegressor(monotonic_cst=given).fit(*table(60))


def test_three_classes_are_refused():
    with pytest.raises(ValueError, match="two classes, and y has 3"):
        TabularClassifier(monotonic_cst={"up": 1}).fit(table(60)[0], np.arange(60) % 3)
