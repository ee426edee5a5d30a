"""monotonic_cst holds whatever the data says, and costs little where the data agrees."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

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
        {"loss": "quantile", "quantile": [0.2, 0.8], "time_limit": 1},
        {"loss": "quantile", "quantile": [0.2, 0.8], "time_column": "day"},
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


def test_the_time_column_is_refused():
    X, y = table(90)
    with pytest.raises(ValueError, match="'day', which is the time_column. A forecast's trend"):
        TabularRegressor(time_column="day", monotonic_cst={"day": 1}).fit(X.assign(day=X.index), y)


def test_a_wide_sparse_matrix_is_refused():
    with pytest.raises(ValueError, match="read together as one vector"):
        TabularRegressor(monotonic_cst={0: 1}).fit(sparse.eye(60, 1100), np.arange(60))


def exported_for(model, path, numbers, words):
    """Returns the predictions in ONNX of a model whose only column is `x`."""
    model.to_onnx(path / "model.onnx")
    feed = {"x": np.array(numbers, float), "x_word": np.array(words, object)}
    return onnx_session(path / "model.onnx").run(["prediction"], feed)[0]


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(
    "means",
    [
        {"<21": 3, "21": 1, "21+": 0, "22": 2, "23": 4, "24+": 1},
        {"<21": 3, "22": 0, "23": 4, "24+": 1},
        {"20": 3, "21": 0, "22": 4, "23": 1},
    ],
    ids=["beside their numbers", "alone", "only at prediction"],
)
def test_limits_have_their_place_in_the_order(means, direction, tmp_path):
    cells = [f"{x} years" for x in means] * 60 + ["refused", "?"] * 4
    y = direction * np.array([*means.values()] * 60 + [9, -9] * 4) + np.sin(range(len(cells))) / 9
    model = TabularRegressor(**QUICK, monotonic_cst={"x": direction}).fit({"x": cells}, y)
    model.save(tmp_path / "model.safetensors")
    numbers = np.repeat([-1e30, 20, 20.9, 21, 21.1, 22, 23, 24, 25, 1e30], 3)
    words = ["<", "", ">"] * (len(numbers) // 3)
    asked = [f"{word}{x} years" for word, x in zip(words, numbers, strict=True)]
    found = fm.load(tmp_path / "model.safetensors").predict({"x": asked})
    assert (direction * np.diff(found)).min() > -1e-5
    assert np.ptp(found) > 0.01
    np.testing.assert_allclose(exported_for(model, tmp_path, numbers, words), found, atol=1e-4)
    one_by_one = [model.predict({"x": x})[0] for x in numbers[1::3].tolist()]
    np.testing.assert_allclose(one_by_one, found[1::3], atol=1e-4)
    beside_words = exported_for(model, tmp_path, numbers[1::3], ["refused", ""] * 5)
    np.testing.assert_allclose(beside_words, found[1::3], atol=1e-4)


@pytest.mark.parametrize("levels", [["<1", "1", "1+", "2", "3+"], ["<21", "21+"], ["4", "5+"]])
def test_a_limit_is_told_apart_from_its_number(levels, tmp_path):
    truth = np.arange(len(levels))
    y = np.tile(truth, 200) + np.sin(range(200 * len(levels))) / 9
    model = TabularRegressor(2, monotonic_cst=[1], random_state=0).fit({"x": levels * 200}, y)
    np.testing.assert_allclose(model.predict({"x": levels}), truth, atol=0.35)
    numbers = [x.strip("<+") for x in levels]
    words = ["<" if "<" in x else ">" if "+" in x else "" for x in levels]
    np.testing.assert_allclose(exported_for(model, tmp_path, numbers, words), truth, atol=0.35)


def test_sentinels_zeros_and_infinities_of_training_keep_their_order():
    x = np.r_[np.linspace(1, 3, 200), np.repeat([-np.inf, -999, 0, 9999, np.inf, np.nan], 20)]
    y = np.r_[x[:200], np.repeat([9, 7, 5, -5, -7, 0], 20)] + np.sin(range(len(x))) / 9
    model = TabularRegressor(**QUICK, monotonic_cst=[1]).fit({"x": x}, y)
    assert np.diff(model.predict({"x": np.sort(np.r_[SWEEP, -999, 0, 9999])})).min() > -1e-5


def test_a_band_of_rising_quantiles_can_narrow():
    rng = np.random.default_rng(0)
    x = rng.random((2000, 1))
    y = (10 * x + rng.normal(size=x.shape) * (3 - 2.8 * x)).ravel()
    model = TabularRegressor(
        2, loss="quantile", quantile=[0.05, 0.5, 0.95], monotonic_cst=[1], random_state=0
    ).fit(x, y)
    at = np.array([[0.1], [0.5], [0.9]])
    truth = 10 * at + np.array([-1.645, 0, 1.645]) * (3 - 2.8 * at)
    np.testing.assert_allclose(model.predict(at), truth, atol=0.7)


def test_monotone_quantiles_never_cross_in_python_a_file_or_onnx(tmp_path):
    (X, y), new = table(300), table(30, 1)[0]
    # Levels this close cross unless they are sorted.
    settings = {"loss": "quantile", "quantile": [0.49, 0.5, 0.51], "monotonic_cst": DIRECTIONS}
    model = TabularRegressor(**QUICK, **settings).fit(X, np.c_[y, X.up])
    assert np.diff(model.held_out_predictions_, axis=1).min() >= 0
    model.save(tmp_path / "model.safetensors")
    model.to_onnx(tmp_path / "model.onnx")
    session = onnx_session(tmp_path / "model.onnx")

    def exported(rows):
        feed = {x: rows[x].to_numpy(object if x == "town" else float) for x in rows}
        return session.run(["prediction"], feed)[0]

    for predict in (model.predict, fm.load(tmp_path / "model.safetensors").predict, exported):
        assert_monotone(predict, new)
        assert np.diff(predict(new), axis=1).min() >= 0
        np.testing.assert_allclose(predict(new), model.predict(new), atol=1e-4)
        assert predict(new[:0]).shape == (0, 3, 2)
    parts, ends = model.explain(new[:2]), model.predict_interval(new)
    totals = parts.sum(axis=1) + parts.expected_value
    np.testing.assert_allclose(totals, model.predict(new[:2]), atol=1e-4)
    assert ends.shape == (30, 2, 2)
    assert parts.to_frame().columns[0] == ("0 at 0.49", "free")


def test_a_constrained_column_may_have_one_value_and_gaps():
    X = np.random.default_rng(0).normal(size=(200, 2))
    X[:, 0] = np.where(X[:, 0] > 0, 1, np.nan)
    y = np.isnan(X[:, 0]) + X[:, 1]
    model = TabularRegressor(2, monotonic_cst=[1, 0], random_state=0).fit(X, y)
    assert model.score(X, y) > 0.9
