"""How the tabular estimators choose their inputs, their recipes and their members."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_limits

import fusemlp as fm
from cases import onnx_session
from fusemlp.sklearn import TabularClassifier, TabularRegressor
from fusemlp.sklearn.tabular._encoder import Encoder
from fusemlp.sklearn.tabular._ensemble.race import Race
from fusemlp.sklearn.tabular._ensemble.recipes.portfolios import LARGE_TABLES, SMALL_TABLES
from fusemlp.sklearn.tabular._ensemble.simplify import simplified
from fusemlp.sklearn.tabular._reading.table import read_table
from fusemlp.sklearn.tabular._reading.target_columns import TargetColumns
from fusemlp.sklearn.tabular._reading.target_encoding import find_target_encodings
from stored import every_kind_of_column

pytestmark = pytest.mark.filterwarnings("ignore:.*is left out")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def encoded(X):
    return Encoder.fit_transform(
        read_table(X), None, TargetColumns.of(np.arange(len(X)) % 7.0, None, None)
    )


@pytest.mark.parametrize("rows", [2, 63, 1000])
def test_the_engine_places_numbers_as_numpy_does(rows, engine, rng):
    X = pd.DataFrame(
        {
            "normal": rng.normal(size=rows),
            "few": np.arange(rows) % 3,
            "tiny": rng.normal(size=rows) * 1e-310,
            "huge": rng.normal(size=rows) * 1e300,
            "time": pd.to_datetime(rng.integers(-(10**9), 10**9, rows), unit="s"),
        }
    )
    encoder, _ = encoded(X)
    X = pd.concat([X, X.assign(normal=np.nan, few=-1e308, tiny=1.0, huge=X.huge / 3)])
    seen = []
    found = encoder.transform(
        X, "", lambda _, feature, values: seen.append((feature, feature.scaled(values)))
    )
    ranks = [np.interp(scaled, feature.knots, feature.ranks) for feature, scaled in seen]
    wanted = np.column_stack([*ranks, *(scaled for _, scaled in seen)])
    np.testing.assert_allclose(found, wanted, atol=2e-7)


@pytest.mark.parametrize(
    "form", [lambda X: X, lambda X: X.to_dict("records"), pd.DataFrame.to_numpy]
)
def test_one_row_is_read_as_it_is_among_many(form):
    X = every_kind_of_column(0, 120).assign(utc=lambda X: X.iso_text + "Z")
    encoder, _ = encoded(X[:90])
    found = np.vstack([encoder.transform(form(X[row : row + 1]), "") for row in range(120)])
    np.testing.assert_allclose(found, encoder.transform(X, ""), atol=1e-6)


def test_a_long_column_of_text_is_read_as_a_short_one_is(rng):
    towns = rng.choice(["Ely", "Rye", None, " ely"], 2000)
    X = pd.DataFrame({"text": pd.array(towns, "string"), "declared": pd.Categorical(towns)})
    encoder, inputs = encoded(X)
    np.testing.assert_array_equal(encoder.transform(X[:100], ""), inputs[:100])


@pytest.mark.parametrize("recipe", SMALL_TABLES.recipes + LARGE_TABLES.recipes)
def test_a_simplified_member_predicts_as_it_did_in_training(recipe):
    encoder, inputs = encoded(every_kind_of_column())
    net = recipe.network(encoder, fm.Gaussian(), seed=0)
    net.fit(inputs, inputs[:, 0], epochs=2)
    twin = simplified(net)
    assert not any(isinstance(x, fm.Dropout | fm.Scale) for x in twin.hidden)
    np.testing.assert_allclose(twin.predict(inputs), net.predict(inputs), atol=1e-4)


def test_numbers_that_are_ids_in_disguise_get_target_encodings(rng, tmp_path):
    batch, (a, b) = rng.integers(500, size=6000), rng.integers(20, size=(2, 6000))
    X = pd.DataFrame(
        {"x": rng.normal(size=6000), "pressure": (1000 + batch / 100).round(2), "a": a}
    )
    X["b"] = pd.Categorical(b.astype(str))
    y = (
        3 * X.x
        + rng.normal(size=500)[batch]
        + rng.normal(size=(20, 20))[a, b]
        + rng.normal(0, 0.1, 6000)
    )
    model = TabularRegressor(random_state=0).fit(X[:5000], y[:5000])
    X, y = X[5000:], y[5000:]
    assert {len(effect.keys) for effect in model._encoder.target_encodings} == {1, 2}
    assert np.std(model.predict(X) - y) < 0.65
    np.testing.assert_allclose(
        model.predict(X.astype({"pressure": "float32"})), model.predict(X), atol=0.01
    )
    assert model.feature_importances_.min() > 0.02
    X = pd.concat([X, X.assign(pressure=1000.005), X.assign(b="new")])
    model.save(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(
        fm.load(tmp_path / "model.safetensors").predict(X), model.predict(X)
    )
    model.to_onnx(tmp_path / "model.onnx")
    feed = {name: X[name].to_numpy(object if name == "b" else float) for name in X}
    found = onnx_session(tmp_path / "model.onnx").run(None, feed)[0]
    np.testing.assert_allclose(found, model.predict(X), atol=1e-3)


def test_useless_columns_are_dropped_and_need_not_be_given(rng):
    X = pd.DataFrame(rng.normal(size=(1600, 300))).add_prefix("x")
    y = np.sin(2 * X.x7) + X.x100 * X.x200 + X.x299 / 3 + rng.normal(0, 0.1, 1600)
    model = TabularRegressor(3, random_state=0).fit(X[:1200], y[:1200])
    kept = [name for name, column in model.columns_.items() if column.kind != "left out"]
    assert {"x7", "x100", "x200", "x299"} <= set(kept)
    assert len(kept) < 12
    assert model.score(X[kept][1200:], y[1200:]) > 0.93


def test_useless_columns_are_dropped_with_validation_rows_too(rng):
    X = rng.normal(size=(400, 100))
    y = X[:, 3] + rng.normal(0, 0.3, 400)
    model = TabularRegressor(2, random_state=0).fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
    assert sum(column.kind != "left out" for column in model.columns_.values()) < 10


def test_many_weak_columns_are_all_kept(rng):
    X = rng.normal(size=(1500, 100))
    y = X[:, 0] * 3 + X.sum(axis=1)
    model = TabularRegressor(3, random_state=0).fit(X[:500], y[:500])
    assert model.score(X[500:], y[500:]) > 0.7


@pytest.mark.parametrize("count", [2, 3, 7, 13])
def test_the_ensemble_has_as_many_members_as_were_asked_for(count, rng):
    X = rng.normal(size=(30, 2))
    model = TabularClassifier(count, epochs=2, random_state=0).fit(X, X[:, 0] > 0)
    assert len(set(model.members_)) == len(model.member_weights_) == count
    assert model.member_weights_.sum() == pytest.approx(1)


def test_a_member_stops_when_it_stops_improving(rng, monkeypatch):
    epochs, fit = [], fm.MLP.fit

    def watched(*arguments, **settings):
        history = fit(*arguments, **settings)
        epochs.append(history.epochs / settings["epochs"])
        return history

    monkeypatch.setattr(fm.MLP, "fit", watched)
    TabularClassifier(random_state=0).fit(rng.normal(size=(2000, 5)), rng.random(2000) < 0.5)
    assert np.mean(epochs) < 0.7


def test_the_members_learn_from_every_row_that_is_not_for_validation(rng, monkeypatch):
    rows, fit = [], fm.MLP.fit

    def watched(net, **settings):
        history = fit(net, **settings)
        if isinstance(net.output, fm.Categorical):
            rows.append(len(settings["X"]) - history.settings["validation_rows"])
        return history

    monkeypatch.setattr(fm.MLP, "fit", watched)
    X = rng.normal(size=(500, 3))
    model = TabularClassifier(3, epochs=10, n_jobs=1, random_state=0).fit(X, X[:, 0] > 0)
    assert rows == [400] * 9 + [500] * 3
    rows.clear()
    model.fit(X[:450], X[:450, 0] > 0, X_val=X[450:], y_val=X[450:, 0] > 0)
    assert rows == [450] * 9


def test_spare_time_goes_to_variants_of_the_finalists(rng, monkeypatch):
    """The limit is far off, so the search ends by its own count, and no clock decides."""
    monkeypatch.setattr("fusemlp.sklearn.tabular._ensemble.race._MOST_RACES", 3)
    costs, search = [], Race.search_variants

    def watched(race):
        costs.append(race._rank(race.finalists, 5)[1])
        search(race)
        costs.append(race._rank(race.finalists, 5)[1])

    monkeypatch.setattr(Race, "search_variants", watched)
    X = rng.uniform(-1, 1, (600, 3))
    y = np.sin(5 * X[:, 0] * X[:, 1]) + X[:, 2]
    models = [
        TabularRegressor(time_limit=x, random_state=0).fit(X[:300], y[:300]) for x in (None, 1e6)
    ]
    assert costs[1] < costs[0]
    assert models[1].score(X[300:], y[300:]) > models[0].score(X[300:], y[300:])


def test_the_number_of_cores_changes_no_bit(rng):
    X = pd.DataFrame(rng.integers(40, size=(3000, 40)))
    y = X[0] + rng.normal(size=40)[X[1]] * 9 + rng.normal(size=3000)
    found = []
    for cores in (1, 5):
        with threadpool_limits(cores):
            model = TabularRegressor(2, epochs=4, n_jobs=cores, random_state=0).fit(X, y)
            found.append(np.append(model.predict_interval(X), model.feature_importances_))
    np.testing.assert_array_equal(*found)


def test_soap_leaves_the_inputs_that_a_recipe_does_not_use_without_effect(rng):
    X = pd.DataFrame({"id": rng.integers(200, size=3000), "x": rng.normal(size=3000)})
    y = rng.normal(size=200)[X.id]
    encoder, inputs = encoded(X)
    targets = TargetColumns.of(y, None, None)
    [(encoding, own)] = find_target_encodings(inputs, [2], targets.values, targets)
    encoder, inputs = encoder.with_target_encodings([encoding]), np.hstack([inputs, own])
    recipe = dataclasses.replace(SMALL_TABLES.recipes[0], uses_encodings=False)
    assert recipe.uses_soap
    net = recipe.network(encoder, fm.Gaussian(), seed=0)
    net.fit(inputs, y, **recipe.settings(len(y)), bounds=recipe.bounds(encoder, net))
    changed = np.hstack([inputs[:, :-1], 1e6 * own])
    np.testing.assert_array_equal(net.predict(changed), net.predict(inputs))


def test_a_large_table_has_a_smaller_race_that_learns_as_well(rng):
    X = rng.uniform(-1, 1, (11_000, 3))
    y = np.sin(4 * X[:, 0] * X[:, 1]) + (X[:, 2] > 0)
    small, large = (
        TabularRegressor(epochs=8, random_state=0).fit(X[:rows], y[:rows])
        for rows in (9_999, 10_000)
    )
    assert (len(small.members_), len(large.members_)) == (9, 4)
    assert min(x.score(X[10_000:], y[10_000:]) for x in (small, large)) > 0.97
