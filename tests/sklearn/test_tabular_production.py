"""Labelled explanations, sparse matrices, vectors, a lone column of text, and empty batches."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.special import logit

import fusemlp as fm
from cases import onnx_session
from fusemlp.sklearn import TabularClassifier, TabularRegressor
from fusemlp.sklearn.tabular import _encoder

QUICK = {"n_members": 2, "epochs": 20, "random_state": 0, "n_jobs": 1}
RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {"age": RNG.uniform(20, 70, 400), "town": RNG.choice(["Ely", "Rye"], 400), "flat": 1},
    index=np.arange(400) + 1000,
)
Y = X.age / 10 + (X.town == "Ely") + RNG.normal(0, 0.3, 400)


@pytest.fixture(scope="module")
def models():
    pair = pd.DataFrame({"cost": Y, "gain": -Y})
    return {
        "binary": TabularClassifier(**QUICK).fit(X, Y > 5),
        "classes": TabularClassifier(**QUICK).fit(X, np.array(list("abc"))[np.digitize(Y, [4, 6])]),
        "number": TabularRegressor(**QUICK).fit(X, Y),
        "quantiles": TabularRegressor(**QUICK, loss="quantile", quantile=[0.1, 0.9]).fit(X, pair),
    }


def test_an_explanation_is_an_array_with_labels(models):
    parts = models["number"].explain(X[["town", "age"]][:5])
    frame = parts.to_frame()
    assert (list(frame), list(frame.index)) == (list(X), list(X.index[:5]))
    np.testing.assert_array_equal(frame, parts)
    assert parts.expected_value == models["number"].expected_value_
    assert {type(x) for x in (parts[:, 1:], abs(parts), parts.sum(axis=1))} == {np.ndarray}
    for rows in (slice(3, 0, -1), [4, 0], frame.age.to_numpy() > frame.age.median()):
        assert parts[rows].to_frame().equals(frame.iloc[rows])
    assert pickle.loads(pickle.dumps(parts)).to_frame().equals(frame)
    assert "town" in repr(parts)


@pytest.mark.parametrize("duplicate", [lambda x: x.copy(), copy.copy, copy.deepcopy])
def test_a_copy_of_an_explanation_keeps_its_labels(models, duplicate):
    parts = models["classes"].explain(X[:3])
    twin = duplicate(parts)
    assert twin.to_frame().equals(parts.to_frame())
    np.testing.assert_array_equal(twin.expected_value, parts.expected_value)
    assert not np.shares_memory(twin, parts)
    assert not hasattr(np.sort(twin, axis=0), "expected_value")
    assert not hasattr(np.partition(twin, 1, axis=0), "expected_value")


@pytest.mark.parametrize("orient", ["index", "dict", "split", "tight", "series"])
@pytest.mark.parametrize("keys", [["b", "a"], [7], [("p", 1), ("q", 1)]], ids=str)
def test_an_explanation_keeps_the_keys_of_a_dicts_rows(models, orient, keys):
    rows = X[: len(keys)].set_axis(pd.Index(keys))
    frame = models["number"].explain(rows.to_dict(orient)).to_frame()
    assert frame.index.tolist() == keys
    np.testing.assert_array_equal(frame, models["number"].explain(rows))


def test_explain_reads_each_column_once(models, monkeypatch):
    calls = []
    for name in ("later_table", "read_column"):
        real = getattr(_encoder, name)
        monkeypatch.setattr(_encoder, name, lambda *x, f=real: calls.append(f.__name__) or f(*x))
    models["number"].explain(X[:3])
    assert calls == ["later_table", "read_column", "read_column"]


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_shap_gets_the_numbers_that_texts_spell():
    shap, plt = pytest.importorskip("shap"), pytest.importorskip("matplotlib.pyplot")
    plt.switch_backend("agg")
    pay, days = (X.age**2).round().to_numpy(), np.arange(len(X))
    written = X.assign(
        pay=[f"${x:,.0f}" for x in pay],
        late=np.resize(["<1", "1", "2", "10+"], len(X)),
        day=(pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")).strftime("%d/%m/%Y"),
    )
    model = TabularRegressor(**QUICK, monotonic_cst={"late": 1}).fit(written, Y)
    rows = written[:24].astype(object)
    rows.iloc[20:, [1, 3]] = None
    parts = model.explain(rows)[:22].to_shap()
    town = 2 * (X.town == "Rye")  # "None" lies between "Ely" and "Rye".
    wanted = [X.age, town, X.flat * np.nan, pay, np.resize([1, 1, 2, 10], len(X))]
    np.testing.assert_array_equal(parts.data[:20, :5], np.transpose(wanted)[:20])
    np.testing.assert_array_equal(parts.data[:, 5], 1577836800 + 86400 * days[:22])
    assert parts.display_data[:20, 3:].tolist() == rows.iloc[:20, 3:].to_numpy().tolist()
    for plot in ("violin", "beeswarm", "bar", "heatmap"):
        getattr(shap.plots, plot)(parts, show=False)
    for name in ("pay", "town", "late", "day"):
        shap.plots.scatter(parts[:, name], color=parts[:, "town"], show=False)
    shap.plots.waterfall(parts[21], show=False)
    shap.plots.force(parts[0], matplotlib=True, show=False)
    plt.close("all")


@pytest.mark.parametrize("y", [Y, np.c_[Y, -Y]], ids=["one target", "two targets"])
def test_several_quantiles_take_sample_weights(y):
    weights = np.arange(len(X)) % 3
    model = TabularRegressor(**QUICK, loss="quantile", quantile=[0.1, 0.5, 0.9]).fit(X, y, weights)
    assert model.held_out_score_ == pytest.approx(model.score(X, y, weights), abs=0.1)


def test_several_outputs_are_labelled(models):
    parts = models["classes"].explain(X[:3])
    np.testing.assert_array_equal(parts.to_frame()["b"], parts[:, :, 1])
    parts = models["quantiles"].explain(X[:3])
    np.testing.assert_array_equal(parts.to_frame()["cost at 0.9", "age"], parts[:, 0, 1, 0])


@pytest.mark.parametrize("rows", [1, 50])
def test_log_odds_add_up_against_the_users_background(models, rows):
    model, background = models["binary"], X[X.town == "Rye"][:rows]
    parts = model.explain(X[:9], background=background, log_odds=True)
    own, base = (logit(model.predict_proba(x)[:, 1]) for x in (X[:9], background))
    np.testing.assert_allclose(parts.sum(axis=1), own - base.mean(), atol=1e-3)
    assert parts.expected_value == pytest.approx(base.mean(), abs=1e-3)
    np.testing.assert_allclose(parts[X.town[:9] == "Rye", 1], 0, atol=1e-3)
    with pytest.raises(ValueError, match="In background.*'age'"):
        model.explain(X[:1], background=background.drop(columns="age"))


def test_an_infinity_in_a_wide_sparse_matrix_is_named():
    wide = sparse.lil_array(sparse.eye(60, 1100))
    model = TabularRegressor(**QUICK).fit(wide, np.arange(60))
    wide[7, 1005] = -np.inf
    for call in (model.predict, lambda x: model.fit(x, np.arange(60))):
        with pytest.raises(ValueError, match="infinity at row 7, column 1005"):
            call(wide)


def test_the_plots_of_shap_take_an_explanation(models):
    shap, plt = pytest.importorskip("shap"), pytest.importorskip("matplotlib.pyplot")
    plt.switch_backend("agg")
    classes = models["classes"].explain(X[:20]).to_shap()
    for parts in (models["binary"].explain(X[:20]).to_shap(), classes[:, :, "b"]):
        shap.plots.waterfall(parts[0], show=False)
        assert any(X.town.iloc[0] in x.get_text() for x in plt.gcf().axes[0].get_yticklabels())
        for plot, own in (("beeswarm", parts), ("bar", parts), ("scatter", parts[:, "age"])):
            getattr(shap.plots, plot)(own, show=False)
        plt.close("all")
    totals = classes.values.sum(axis=1) + classes.base_values
    np.testing.assert_allclose(totals, models["classes"].predict_proba(X[:20]), atol=1e-5)


@pytest.mark.parametrize(
    "empty", [X[:0], [], X[:0].to_numpy(), pl.DataFrame(X[:0].to_dict("list"))]
)
def test_an_empty_batch_gives_empty_results(models, empty):
    for model in models.values():
        for name in {"predict", "predict_proba", "predict_interval", "explain"} & {*dir(model)}:
            found, usual = (getattr(model, name)(x) for x in (empty, X[:2]))
            assert (found.shape, found.dtype) == ((0, *usual.shape[1:]), usual.dtype)
    with pytest.raises(ValueError, match="row|sample|2D"):
        TabularRegressor().fit(empty, [])


def test_a_lone_series_of_text_is_a_column():
    words = RNG.choice(["red", "big", "old", "wet", "new", "odd", "shy"], (300, 5))
    text = pd.Series(map(" ".join, words), name="review")
    y = text.str.contains("red")
    model = TabularClassifier(**QUICK).fit(text, y)
    wanted = TabularClassifier(**QUICK).fit(text.to_frame(), y).predict_proba(text.to_frame())
    for form in (text, text.rename(None), text.tolist(), text.to_numpy(), pl.Series(text.tolist())):
        np.testing.assert_array_equal(model.predict_proba(form), wanted)
    assert model.score(text, y) > 0.9
    for other in (text.rename("title"), text.to_frame().assign(stars=3).iloc[0]):
        with pytest.raises(ValueError, match="review|Series"):
            model.predict(other)


def embedded(rows, seed):
    rng = np.random.default_rng(seed)
    hidden, mixing = rng.normal(size=(rows, 4)), np.random.default_rng(0).normal(size=(4, 100))
    matrix, x = 1e4 + hidden @ mixing + rng.normal(size=(rows, 100)), rng.normal(size=rows)
    return matrix, x, hidden[:, 0] + abs(hidden[:, 1]) + x


def test_a_column_of_vectors_is_learned_in_any_container(tmp_path):
    matrix, x, y = embedded(900, 1)
    model = TabularRegressor(**QUICK).fit(pd.DataFrame({"v": list(matrix), "x": x}), y)
    matrix, x, y = embedded(200, 2)
    assert model.columns_["v"].kind == "vector"
    assert model.score({"v": matrix, "x": x}, y) > 0.9
    matrix[3] = np.nan
    lists = [None if i == 3 else row for i, row in enumerate(matrix.tolist())]
    wanted, columns = model.predict({"v": matrix, "x": x}), {"v": lists, "x": x}
    for form in (pd.DataFrame, pl.DataFrame, pa.table):
        np.testing.assert_allclose(model.predict(form(columns)), wanted, atol=1e-5)
        np.testing.assert_allclose(model.predict(form(columns)[4:]), wanted[4:], atol=1e-5)
    singles = [model.predict({"v": lists[i], "x": x[i]})[0] for i in (2, 3)]
    np.testing.assert_allclose(singles, wanted[2:4], atol=1e-5)
    widths = np.diff(model.predict_interval(columns))[:, 0]
    assert widths[3] > 1.5 * np.median(widths)
    model.save(tmp_path / "model.safetensors")
    np.testing.assert_allclose(fm.load(tmp_path / "model.safetensors").predict(columns), wanted)
    model.to_onnx(tmp_path / "model.onnx")
    found = onnx_session(tmp_path / "model.onnx").run(None, {"v": matrix, "x": x})[0]
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    for cells, message in (
        ([[1.0] * 99] * 2, "100 numbers in training, not 99"),
        ([[1.0] * 100, [1.0]], "at row 1"),
        ([[np.inf] * 100] * 2, "infinity at row 0"),
        ([1, 2], "not single values"),
    ):
        with pytest.raises(ValueError, match=message):
            model.predict({"v": cells, "x": x[:2]})
    with pytest.raises(TypeError, match="'x' has lists"):
        model.predict({"v": matrix, "x": matrix})


def test_far_items_and_empty_vectors_count_as_missing():
    matrix, x, y = embedded(300, 1)
    spoilt = matrix.copy()
    spoilt[3, 0], spoilt[7] = 1e9, -9999
    matrix[3, 0] = matrix[7] = matrix[0] = np.nan
    wanted, found = (
        TabularRegressor(**QUICK).fit({"v": cells, "x": x}, y)
        for cells in (matrix, [[], *spoilt[1:]])
    )
    new = {"v": matrix, "x": x}
    np.testing.assert_allclose(found.predict(new), wanted.predict(new), atol=1e-5)
    assert found.predict({"v": [[]], "x": x[:1]}) == found.predict({"v": [None], "x": x[:1]})


@pytest.mark.parametrize("separator", [", ", " "])
def test_vectors_that_a_csv_file_made_text_are_vectors(separator):
    matrix, x, y = embedded(300, 1)
    texts = [f"[{separator.join(map(str, row))}]" for row in matrix.tolist()]
    bins = [f"[{k % 30}, {k % 30 + 1}]" for k in range(300)]
    tables = [pd.DataFrame({"v": v, "x": x, "bin": bins}) for v in (list(matrix), texts)]
    wanted, found = (TabularRegressor(**QUICK).fit(table, y) for table in tables)
    assert [found.columns_[x].kind for x in ("v", "bin")] == ["vector", "category"]
    for table in tables:
        np.testing.assert_allclose(found.predict(table), wanted.predict(table), atol=1e-5)


def test_a_narrow_sparse_matrix_gives_the_model_of_its_dense_form():
    matrix = sparse.random_array((200, 12), density=0.3, format="coo", random_state=0)
    y = matrix @ np.arange(12.0)
    found = [TabularRegressor(**QUICK).fit(x, y).predict(x) for x in (matrix, matrix.toarray())]
    np.testing.assert_array_equal(*found)


def test_a_wide_sparse_matrix_uses_its_rare_and_its_full_columns(tmp_path):
    rng, rows, width = np.random.default_rng(0), 2400, 2**18
    codes, x = rng.integers(150, size=rows), rng.normal(size=rows)
    rare = sparse.csr_array((np.ones(rows), (np.arange(rows), codes * 1700)), (rows, width))
    matrix, y = sparse.hstack([rare, x[:, None]], "csr"), rng.normal(size=150)[codes] + 2 * abs(x)
    model = TabularRegressor(**QUICK).fit(
        matrix[:1800], y[:1800], X_val=matrix[1800:2000], y_val=y[1800:2000]
    )
    assert (list(model.columns_), model.n_features_in_) == ([width, "all columns"], width + 1)
    assert model.score(matrix[2000:], y[2000:]) > 0.9
    model.save(tmp_path / "model.safetensors")
    for other in (fm.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(other.predict(matrix[:3].toarray()), model.predict(matrix[:3]))
    assert model.explain(matrix[:2]).shape == (2, 2)
    assert model.predict(matrix[:0]).shape == (0,)
    with pytest.raises(ValueError, match="training's sparse matrix had"):
        model.predict(rare)
    with pytest.raises(ValueError, match="cannot have column_types"):
        TabularRegressor(column_types={width: "ignore"}).fit(matrix, y)
