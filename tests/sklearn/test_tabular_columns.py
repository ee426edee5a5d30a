"""What the tabular estimators learn from each kind of column, and what they say of it."""

import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import fusemlp as fm
from cases import onnx_session
from fusemlp.sklearn import TabularClassifier, TabularRegressor

QUICK = {"n_members": 2, "epochs": 15, "random_state": 0}
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("shares", [[0.99, 0.01], [0.95, 0.04, 0.01]])
def test_rare_classes_get_their_true_share(shares, rng):
    X = rng.normal(size=(12_000, 3))
    logits = np.log(shares) + np.outer(X[:, 0], np.arange(len(shares)) > 0)
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    found = TabularClassifier(3, epochs=5, random_state=0).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(found.mean(axis=0), np.bincount(y) / len(y), rtol=0.2)
    assert found[X[:, 0] < -1, -1].mean() < 0.008


def test_thousands_of_small_categories_are_learned(rng):
    shop, effect = rng.integers(3000, size=18_000), rng.normal(size=3000)
    X, y = pd.DataFrame({"shop": pd.Categorical(shop)}), effect[shop] + rng.normal(0, 0.3, 18_000)
    model = TabularRegressor(2, epochs=3, random_state=0).fit(X[:15_000], y[:15_000])
    assert model.score(X[15_000:], y[15_000:]) > 0.8
    assert len(pickle.dumps(model)) < 1e6


def test_categories_that_say_nothing_do_not_leak_the_target(rng):
    X = pd.DataFrame(
        {"x": rng.normal(size=6000), "id": pd.Categorical(rng.integers(1500, size=6000))}
    )
    y = X.x + rng.normal(size=6000)
    assert TabularRegressor(**QUICK).fit(X[:4000], y[:4000]).score(X[4000:], y[4000:]) > 0.44


def test_an_embedding_and_a_mean_together_do_not_give_the_target_away(rng):
    X = pd.DataFrame({"who": pd.Categorical(rng.integers(600, size=6000))})
    y = rng.normal(size=600)[X.who] / 2 + rng.normal(size=6000)
    model = TabularRegressor(2, random_state=0).fit(X[:3000], y[:3000])
    low, high = model.predict_interval(X[3000:]).T
    assert np.mean((low < y[3000:]) & (y[3000:] < high)) > 0.87
    assert model.score(X[3000:], y[3000:]) > 0


def test_spellings_match_unless_training_told_them_apart():
    X = pd.DataFrame({"x": ["ab", "AB", "São", "007", None] * 20})
    model = TabularRegressor(**QUICK | {"epochs": 60}).fit(X, [0, 1, 2, 3, 4] * 20)
    wanted = model.predict(X[:5])
    assert abs(wanted - range(5)).max() < 0.5
    for row in (["ab ", " AB", "SA\N{COMBINING TILDE}O", 7, ""], ["ab", "AB", "são", 7.0, "N/A"]):
        np.testing.assert_array_equal(model.predict({"x": row}), wanted)
    model.predict({"x": ["ab", "AB", "new"]})
    with pytest.warns(UserWarning, match="Most of X's column 'x'.*'new'"):
        model.predict({"x": ["ab", "new", "newer"]})


def test_rare_spellings_in_training_give_the_clean_model(rng, tmp_path):
    X = pd.DataFrame({"x": rng.choice(["Ely", "Rye", "São"], 200)}, dtype=object)
    y = (X.x == "Ely") + rng.normal(size=200)
    odd_cell = X.copy()
    odd_cell.loc[:20, "x"] = [
        [x.upper(), f" {x}", x.lower() + " "][i % 3] for i, x in X.x[:21].items()
    ]
    model, clean = (TabularRegressor(**QUICK).fit(x, y) for x in (odd_cell, X))
    np.testing.assert_array_equal(model.predict(odd_cell), clean.predict(X))
    model.to_onnx(tmp_path / "model.onnx")
    found = onnx_session(tmp_path / "model.onnx").run(None, {"x": odd_cell.x.values})
    np.testing.assert_allclose(found[0], clean.predict(X), atol=1e-4)


def reviews(rng, rows):
    words = ["".join(rng.choice(list("abcdefghijkl"), 6)) for _ in range(300)]
    y = rng.random(rows) < 0.3
    texts = [" ".join([*rng.choice(words[10:], 8), rng.choice(words[5 * x :][:5])]) for x in y]
    return pd.DataFrame({"note": texts}), y


def test_free_text_is_learned_and_saved(rng, tmp_path):
    X, y = reviews(rng, 1000)
    X.loc[0, "note"] = None
    model = TabularClassifier(**QUICK).fit(X[:700], y[:700])
    found = model.predict_proba(X[700:])
    assert roc_auc_score(y[700:], found[:, 1]) > 0.98
    model.save(tmp_path / "model.safetensors")
    loaded = fm.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded.predict_proba({"note": X.note[700:].str.upper()}), found)
    np.testing.assert_allclose(loaded.predict_proba({"note": X.note[700]}), found[:1], atol=1e-5)
    with pytest.raises(ValueError, match="'note' is free text"):
        model.to_onnx(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    "labels", [[1, "1"], [2020, 2021], [("a", 1), ("a", 2)], [0.5, pd.Timestamp(0)], [1, 0]]
)
def test_columns_are_matched_by_labels_of_any_type(labels, rng, tmp_path):
    X = pd.DataFrame(dict(zip(labels, rng.normal(size=(2, 40)), strict=True)))
    model = TabularRegressor(**QUICK).fit(X, X.iloc[:, 0])
    model.save(tmp_path / "model.safetensors")
    for each in (model, fm.load(tmp_path / "model.safetensors")):
        np.testing.assert_array_equal(each.predict(X.iloc[:, ::-1]), model.predict(X))
        with pytest.raises(ValueError, match="lacks columns"):
            each.predict(X.iloc[:, :1])


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pd.DataFrame({"x": [1, [2, 3]]}), "'x' has a list at row 1"),
        (pl.DataFrame({"x": [{"a": 1}, {"a": 2}]}), "'x' has a dict at row 0"),
        (pl.DataFrame({"x": [1, 2]}).lazy(), "LazyFrame.*Collect"),
        ({"x": [1, 2], "y": [1]}, "different lengths"),
        ([{"x": 1}, [2]], "mixes dicts"),
    ],
)
def test_what_cannot_be_read_is_named(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TabularRegressor().fit(X, [1, 2])


def test_class_weight_takes_digits_as_text():
    X, y = np.zeros((400, 1)), np.where(np.arange(400) % 4, "0", "1")
    model = TabularClassifier(**QUICK, class_weight={"0": 1, "1": 3}).fit(X, y)
    assert model.predict_proba(X[:1])[0, 1] == pytest.approx(0.5, abs=0.05)


def test_the_report_and_one_warning_tell_how_each_column_was_read():
    n = np.arange(100)
    X = pd.DataFrame(
        {
            "price": [f"{x},50 €" if x % 4 else None for x in n],
            "day": [f"{x % 28 + 1}.03.2021" for x in n],
            "code": n % 3,
            "same": 1,
            "id": [f"A{x}" for x in n],
            "secret": [[]] * 100,
        }
    )
    model = TabularRegressor(**QUICK, column_types={"code": "category", "secret": "ignore"})
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.fit(X, n)
    assert [(str(x.message)[:28], x.filename) for x in caught] == [
        ("X's column 'id' is left out,", __file__)
    ]
    assert model.columns_["price"] == ("number", "€ 1.234,5", 0.25, "")
    assert model.columns_["day"][:2] == ("date", "%d.%m.%Y")
    assert model.columns_["code"][:2] == ("category", "3 categories")
    line = str(model.columns_).splitlines()[4]
    assert " ".join(line.split()) == "'same' left out 0.0% it is constant"
    for types, message in (({"typo": "number"}, "'typo'"), ({"day": "numeric"}, "Choose from")):
        with pytest.raises(ValueError, match=message):
            model.set_params(column_types=types).fit(X, n)


def test_intervals_keep_the_sign_widen_far_away_and_refuse_too_much(rng):
    X = rng.uniform(size=(200, 1))
    y = X[:, 0] * rng.exponential(size=200)
    for sign in (1, -1):
        model = TabularRegressor(5, epochs=15, random_state=0).fit(X, sign * y)
        assert (sign * model.predict_interval(X, 0.99)).min() == 0
    widths = np.ptp(model.predict_interval([[1], [2], [10], [100]]), axis=1)
    assert (widths[1:] > 1.3 * widths[:-1]).all()
    with pytest.raises(ValueError, match="needs the errors of 999 held-out rows.*has 200"):
        model.predict_interval(X, 0.999)


def test_onnx_agrees_on_zones_words_gaps_and_many_categories(rng, tmp_path):
    utc = rng.integers(15 * 10**8, 16 * 10**8, 600).astype(float)
    level, words = rng.normal(size=600), rng.choice(["", "", "", "refused", "absent"], 600)
    level[(words != "") | (rng.random(600) < 0.1)] = np.nan
    X = pd.DataFrame(
        {
            "when": pd.to_datetime(utc, unit="s", utc=True).tz_convert("Europe/Paris"),
            "level": np.where(words != "", words, level.astype(str)),
            "shop": [f"s{x}" for x in rng.integers(150, size=600)],
            "gappy": rng.choice(["a", "", None], 600),
            "same": 1,
        }
    )
    model = TabularRegressor(**QUICK).fit(X[:400], X.when.dt.hour[:400])
    model.to_onnx(tmp_path / "model.onnx")
    session = onnx_session(tmp_path / "model.onnx")
    feed = {"when": utc, "level": level, "level_word": words.astype(object)}
    feed["shop"] = X.shop.to_numpy(object)
    for gappy in (X.gappy.fillna(""), X.gappy):
        found = session.run(None, feed | {"gappy": gappy.to_numpy(object)})[0]
        np.testing.assert_allclose(found, model.predict(X), atol=1e-3)


def test_onnx_agrees_on_other_spellings_centuries_and_infinity(rng, tmp_path):
    born = pd.Timestamp("1920") + pd.to_timedelta(rng.integers(7000, size=300), "D")
    zoned = pd.to_datetime(rng.integers(15 * 10**8, 16 * 10**8, 300), unit="s", utc=True)
    X = pd.DataFrame(
        {
            "code": rng.choice([1, 3, 2.5, np.nan], 300),
            "town": rng.choice(["New Ely", "São", "NA"], 300),
            "member": rng.random(300) < 0.5,
            "born": born.strftime("%m/%d/%y"),
            "when": zoned.tz_convert("CET"),
            "ratio": np.append([np.inf, -np.inf], rng.normal(size=298)),
        }
    )
    types = {"code": "category", "member": "category"}
    model = TabularRegressor(**QUICK, column_types=types).fit(X, rng.normal(size=300))
    model.to_onnx(tmp_path / "model.onnx")
    model.save(tmp_path / "model.safetensors")
    new = X[:9].assign(
        code=["1", "3", "003", "3.00", "2.50", " 1.0", "N/A", "null", "9"],
        town=["new ely", "NEW ELY ", " São", "SÃO", "SA\N{COMBINING TILDE}O", "na", "", "?", "Rye"],
        member=["1", "0", "true", "FALSE", "True", "1.0", "0.0", "", "False"],
        born=born[:9],
    )
    feed = {name: new[name].to_numpy(object) for name in ("code", "town", "member")}
    feed |= {"ratio": new.ratio.to_numpy(), "when": zoned[:9].as_unit("s").asi8.astype(float)}
    feed["born"] = born[:9].as_unit("s").asi8.astype(float)
    found = onnx_session(tmp_path / "model.onnx").run(None, feed)[0]
    np.testing.assert_allclose(found, model.predict(new), atol=1e-5)
    np.testing.assert_array_equal(
        fm.load(tmp_path / "model.safetensors").predict(new), model.predict(new)
    )


def test_a_forecast_does_not_fall_back_at_new_year(rng):
    dates = pd.date_range("2021-07-01", "2021-12-31").repeat(3)
    y = np.linspace(100, 200, len(dates)) + rng.normal(0, 4, len(dates))
    model = TabularRegressor(2, random_state=0).fit({"date": dates}, y)
    assert model.predict({"date": "2022-01-02"}) > 185
