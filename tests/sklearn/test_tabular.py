"""The tabular estimators."""

import datetime as dt
import functools
import operator
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

import fusemlp as fm
from cases import onnx_session
from fusemlp._io import container
from fusemlp.sklearn import MLPClassifier, TabularClassifier, TabularRegressor
from fusemlp.sklearn.tabular._ensemble.jobs import scheduler

FIXTURES = Path(__file__).parents[1] / "fixtures" / "tabular"
QUICK = {"n_members": 2, "epochs": 15, "random_state": 0}
pytestmark = pytest.mark.filterwarnings("ignore:.*is left out")


def messy(rows=400, seed=0):
    """A table with every kind of column, and a number that depends on several."""
    rng = np.random.default_rng(seed)
    city = rng.choice(["Oslo", "São Paulo", "$x^2$", 'a "b"'], rows)
    count = rng.integers(10, size=rows)
    when = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(10**8, size=rows), "s")
    tiny = rng.normal(size=rows)
    X = pd.DataFrame(
        {
            "offset": 1e12 + tiny,
            "huge": rng.normal(size=rows) * 1e300,
            "count": count,
            "city": city,
            "size": pd.Categorical(rng.choice([10, 20, 30], rows)),
            "flag": rng.random(rows) < 0.5,
            "nullable": pd.array(rng.choice([1, 2, None], rows), "Int64"),
            "maybe": pd.array(rng.choice([True, False, None], rows), "boolean"),
            "when": when,
            "marked": np.where(rng.random(rows) < 0.1, "?", rng.normal(size=rows).astype(str)),
            "gappy": rng.choice(["a", "b", None], rows),
            "constant": 7,
            "empty": np.nan,
            "prediction": [f"id-{seed}-{row}" for row in range(rows)],
        }
    )
    return X, tiny + 2 * (city == "Oslo") + count / 3 + 2 * (when.year > 2021)


@pytest.fixture(scope="module")
def regressor():
    return TabularRegressor(2, random_state=0).fit(*messy(1000))


@pytest.fixture(scope="module")
def classifier():
    X, y = messy()
    return TabularClassifier(**QUICK).fit(X, np.where(y > 3, "höch", "=low"))


@parametrize_with_checks(
    [TabularClassifier(2, epochs=40), TabularRegressor(2, epochs=40)],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{x}_data": "repeated rows change folds and batches"
        for x in ("dense", "sparse")
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_it_learns_from_every_kind_of_column(regressor):
    assert regressor.score(*messy(seed=1)) > 0.9


def through_csv(X, reader, tmp_path):
    X.to_csv(tmp_path / "table.csv", index=False)
    return reader(tmp_path / "table.csv")


FORMS = {
    "reordered": lambda X, _: X[X.columns[::-1]].assign(extra=1),
    "arrow": lambda X, _: (
        X.drop(columns="huge").convert_dtypes(dtype_backend="pyarrow").join(X.huge)
    ),
    "objects": lambda X, _: X.astype(object),
    "array": lambda X, _: X.to_numpy(),
    "lists": lambda X, _: X.to_numpy().tolist(),
    "polars": lambda X, _: pl.from_pandas(X.astype({"size": int})),
    "floats": lambda X, _: X.astype({"count": float, "size": float, "flag": int}),
    "categories": lambda X, _: X.assign(city=pd.Categorical(X.city, sorted(set(X.city))[::-1])),
    "arrow_table": lambda X, _: pa.Table.from_pandas(X),
    "records": lambda X, _: X.to_dict("records"),
    "columns": lambda X, _: X.to_dict("list"),
    "only_used": lambda X, _: X.drop(columns=["constant", "prediction"]).assign(
        empty=[[]] * len(X)
    ),
    "shouted": lambda X, _: X.assign(city=X.city.str.upper() + " ", count=X["count"].astype(str)),
    "spelt_dates": lambda X, _: X.assign(when=X.when.dt.strftime("%A %d %B %Y, %I:%M:%S %p")),
    "pandas_csv": lambda X, folder: through_csv(X, pd.read_csv, folder),
    "polars_csv": lambda X, folder: through_csv(X, pl.read_csv, folder),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_a_table_predicts_the_same(form, regressor, tmp_path):
    X = messy(seed=1)[0]
    np.testing.assert_allclose(
        regressor.predict(FORMS[form](X, tmp_path)),
        regressor.predict(X),
        atol=1e-2 if "csv" in form else 0,
    )


def test_polars_trains_the_same_model_as_pandas():
    X, y = messy(100)
    X = X.drop(columns="size")
    found, wanted = (TabularRegressor(**QUICK).fit(x, y).predict(X) for x in (pl.from_pandas(X), X))
    np.testing.assert_array_equal(found, wanted)


def test_unseen_categories_and_new_gaps_predict_sensibly(regressor):
    X, y = messy(seed=1)
    X = X.assign(city="Atlantis", count=np.nan, size=99, flag=None, when=pd.NaT, marked="n/a")
    assert abs(regressor.predict(X).mean() - y.mean()) < 2
    assert regressor.predict(X[:1]).shape == (1,)


def test_dates_and_durations_of_python_types_are_numbers():
    days = np.random.default_rng(0).integers(1000, size=300)
    for make in (lambda n: dt.date(2000, 1, 1) + dt.timedelta(n), dt.timedelta):
        X = pd.DataFrame({"x": pd.Series([make(n) for n in days.tolist()], dtype=object)})
        model = TabularRegressor(2, random_state=0).fit(X, days)
        assert model.score(pl.DataFrame({"x": X.x.tolist()}), days) > 0.95


def test_numbers_with_odd_markers_are_not_categories():
    x = np.random.default_rng(0).normal(size=1200)
    X = pd.DataFrame({"x": ["<LOD", "see note", *x[2:].astype(str)]}, dtype=object)
    assert TabularRegressor(**QUICK).fit(X[:900], x[:900]).score(X[900:], x[900:]) > 0.9


def test_unique_ids_take_little_memory():
    X = pd.DataFrame({"id": [f"user{i}" for i in range(30_000)], "x": np.arange(30_000)})
    tracemalloc.start()
    model = TabularRegressor(2, epochs=1).fit(X, X.x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6
    assert len(pickle.dumps(model)) < 1e6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X: X.drop(columns="city"), "lacks columns.*'city'"),
        (lambda X: X.assign(count="many"), "'count' held numbers.*'many'"),
        (lambda X: X.assign(when=3.5), "'when' held dates"),
        (lambda X: X.rename(columns={"flag": "city"}), "more than one column called 'city'"),
    ],
)
def test_bad_tables_are_refused_by_name(change, message, regressor):
    with pytest.raises(ValueError, match=message):
        regressor.predict(change(messy(20)[0]))


@pytest.mark.parametrize(
    "y",
    [
        [1, np.nan, 0, 1],
        [1, None, 0, 1],
        pd.array([1, None, 0, 1], "Int64"),
        ["1", np.nan, "0", "1"],
    ],
)
def test_a_missing_target_is_refused_and_the_model_kept(y, regressor, classifier):
    X = messy(4)[0]
    for model in (regressor, classifier):
        before = model.predict(X)
        with pytest.raises(ValueError, match="y has a missing value.*row 1"):
            model.fit(X[["count"]], y)
        np.testing.assert_array_equal(model.predict(X), before)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_targets_of_any_scale(scale):
    x = np.random.default_rng(0).normal(size=(300, 1))
    found = TabularRegressor(2, random_state=0).fit(x, x[:, 0] * scale).predict(x) / scale
    assert np.mean((found - x[:, 0]) ** 2) < 0.05


def test_a_table_in_which_nothing_varies():
    X = [[1, "a"]] * 6
    assert TabularRegressor(**QUICK).fit(X, [2.5] * 6).predict(X).tolist() == [2.5] * 6
    assert TabularClassifier(**QUICK).fit(X, ["one"] * 6).predict_proba(X).shape == (6, 1)


def test_probabilities_are_calibrated():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 3))
    chance = 1 / (1 + np.exp(-3 * X[:, 0]))
    model = TabularClassifier(3, epochs=10, random_state=0).fit(X, rng.random(4000) < chance)
    found = model.predict_proba(X)[:, 1]
    assert abs(found - chance).mean() < 0.025
    assert found[chance > 0.99].mean() > 0.975


def test_intervals_cover_and_follow_the_noise():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(6000, 2))
    y = X[:, 0] + rng.normal(size=6000) * np.where(X[:, 1] > 0.5, 1, 0.1)
    model = TabularRegressor(5, epochs=20, random_state=0).fit(X[:3000], y[:3000])
    low, high = model.predict_interval(X[3000:]).T
    assert np.mean((low < y[3000:]) & (y[3000:] < high)) == pytest.approx(0.9, abs=0.025)
    is_noisy = X[3000:, 1] > 0.5
    assert (high - low)[is_noisy].mean() > 3 * (high - low)[~is_noisy].mean()


def test_weights_move_the_answer():
    X, y = np.zeros((1000, 1)), np.arange(1000) % 4 == 0
    for settings, weights, wanted in (
        ({}, None, 0.25),
        ({"class_weight": "balanced"}, None, 0.5),
        ({"class_weight": {True: 9, False: 1}}, None, 0.75),
        ({}, np.where(y, 9, 1), 0.75),
    ):
        model = TabularClassifier(2, random_state=0, **settings).fit(X, y, weights)
        assert model.predict_proba(X[:1])[0, 1] == pytest.approx(wanted, abs=0.04)


def test_a_time_limit_ends_the_fit_with_a_usable_model():
    X, y = messy()
    model = TabularRegressor(3, epochs=10**7, time_limit=0.3).fit(X, y)
    assert np.isfinite(model.predict_interval(X)).all()


def test_a_progress_bar_counts_members(capsys):
    TabularRegressor(**QUICK, progress=True).fit(*messy(50))
    assert "11.0/11 members" in capsys.readouterr().err


def test_any_number_of_jobs_gives_the_same_model():
    X, y = messy(200)
    found = [TabularRegressor(**QUICK, n_jobs=n).fit(X, y).predict_interval(X) for n in (1, 3)]
    np.testing.assert_array_equal(*found)


def test_ensembles_and_searches_give_the_same_results_on_dask():
    distributed = pytest.importorskip("distributed")
    X, y = messy(200)
    numbers, labels = X[["count", "flag"]].astype(float), y > 3
    search = GridSearchCV(MLPClassifier(random_state=0, tol=0.1), {"alpha": [0, 9]}, cv=2, n_jobs=2)

    def results():
        scores = clone(search).fit(numbers, labels).cv_results_["mean_test_score"]
        return TabularRegressor(**QUICK).fit(X, y).predict(X).tolist(), scores.tolist()

    local = results()
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **settings) as cluster,
        distributed.Client(cluster) as client,
        joblib.parallel_config(backend="dask"),
        distributed.get_task_stream(client) as stream,
    ):
        assert results() == local
    assert any("train_network" in str(task["key"]) for task in stream.data)


def test_save_and_load_keep_everything(regressor, classifier, tmp_path):
    X = messy(seed=1)[0]
    for model, method in ((regressor, "predict_interval"), (classifier, "predict_proba")):
        model.save(tmp_path / "model.safetensors")
        loaded = fm.load(tmp_path / "model.safetensors")
        assert loaded.get_params() == model.get_params()
        assert loaded.feature_names_in_.tolist() == X.columns.tolist()
        np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
        np.testing.assert_array_equal(getattr(loaded, method)(X), getattr(model, method)(X))


@pytest.mark.parametrize("method", ["predict_interval", "predict_proba"])
def test_a_saved_model_still_opens(method):
    model = fm.load(FIXTURES / f"format-1-{method}.safetensors")
    found = getattr(model, method)(pd.read_csv(FIXTURES / "rows.csv"))
    np.testing.assert_allclose(found, np.loadtxt(FIXTURES / f"{method}.txt"), atol=1e-4)


@pytest.mark.parametrize(
    ("method", "place", "value"),
    [
        ("predict_proba", "encoder names", []),
        ("predict_proba", "encoder names 2", {}),
        ("predict_proba", "encoder columns 0 has_flag", 0.0),
        ("predict_proba", "encoder columns 0 features 0 centre", 10**400),
        ("predict_proba", "encoder columns 0 features 0 knots", 1),
        ("predict_proba", "encoder columns 0 features 0 ranks 1", None),
        ("predict_proba", "encoder columns 2 categories 0", 1),
        ("predict_proba", "fitted classes_", []),
        ("predict_interval", "fitted target_mean_", [1.0, 2.0]),
    ],
)
def test_a_malformed_description_is_refused_on_loading(method, place, value, tmp_path, monkeypatch):
    document, arrays = container.ModelFile.read(FIXTURES / f"format-1-{method}.safetensors")
    *keys, last = (int(key) if key.isdigit() else key for key in place.split())
    functools.reduce(operator.getitem, keys, document)[last] = value
    monkeypatch.setattr(container, "FORMAT", 1)
    container.ModelFile(document, arrays).write(tmp_path / "model.safetensors")
    with pytest.raises(fm.ModelFileError):
        fm.load(tmp_path / "model.safetensors")


def test_onnx_runtime_agrees_from_raw_columns(regressor, classifier, tmp_path):
    X = messy(seed=1)[0]
    X.loc[0, "city"] = "Atlantis"
    numbers = X.drop(columns=["city", "size", "gappy", "prediction"])
    numbers["when"] = (X.when - pd.Timestamp(0)).dt.total_seconds()
    feed = {
        x: pd.to_numeric(numbers[x], "coerce").to_numpy(float, na_value=np.nan) for x in numbers
    }
    feed |= {
        x: X[x].astype(object).fillna("").astype(str).to_numpy(object)
        for x in ("city", "size", "gappy")
    }
    feed["prediction_"] = X.prediction.to_numpy(object)
    for model, output, wanted in (
        (regressor, "prediction", regressor.predict(X)),
        (classifier, "probabilities", classifier.predict_proba(X)),
    ):
        model.to_onnx(tmp_path / "model.onnx")
        session = onnx_session(tmp_path / "model.onnx")
        np.testing.assert_allclose(session.run([output], feed)[0], wanted, atol=1e-4)
    assert session.run(["prediction"], feed)[0].tolist() == classifier.predict(X).tolist()


def test_the_example_finds_the_column_that_matters(tmp_path):
    script, picture = Path(__file__).parents[2] / "examples" / "tabular.py", tmp_path / "out.png"
    command = [sys.executable, script, "--rows", "600", "--out", picture]
    assert "most important column is time" in subprocess.check_output(command, text=True)
    assert picture.stat().st_size > 10_000


def test_members_train_on_every_core_unless_joblib_is_told_otherwise(monkeypatch):
    jobs, pool = [], scheduler.ThreadPoolExecutor
    monkeypatch.setattr(scheduler, "ThreadPoolExecutor", lambda n: jobs.append(n) or pool(n))
    monkeypatch.setattr("fusemlp.sklearn._workers.default_threads", lambda: 5)
    X, y = np.arange(20.0)[:, None], np.arange(20) % 2
    TabularClassifier(**QUICK).fit(X, y)
    with joblib.parallel_config(n_jobs=3):
        TabularClassifier(**QUICK).fit(X, y)
    assert jobs == [5, 3]


def test_the_recipe_can_be_written_with_public_names():
    X, y = np.random.default_rng(0).normal(size=(60, 1)), np.arange(60) % 2
    hidden = TabularClassifier(**QUICK).fit(X, y).members_[0].hidden
    net = fm.MLP(2, hidden, fm.Categorical(2), seed=0)
    settings = {"average": 0.99, "early_stopping": True, "dropout_factor": fm.Cosine(1.0)}
    history = net.fit(np.hstack([X, X]), y, validation=np.arange(60) < 12, **settings)
    assert history.validation_loss[history.best_epoch] == net.loss(np.hstack([X, X])[:12], y[:12])


def test_huge_weights_count_by_their_ratios():
    X, y = messy(60)
    weights = np.arange(60) % 3 + 1.0
    for model, target in (
        (TabularRegressor(**QUICK), y),
        (TabularClassifier(**QUICK, class_weight="balanced"), y > 3),
    ):
        found, wanted = (
            clone(model).fit(X, target, weights * x).predict(X) for x in (2.0**1022, 1)
        )
        np.testing.assert_array_equal(found, wanted)
