"""Copies, wild targets, gaps and lack of time do not spoil a tabular model or its measures."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score

import fusemlp as fm
from fusemlp.sklearn import TabularClassifier, TabularRegressor
from fusemlp.sklearn.tabular._ensemble.shrinkage import constant_share
from fusemlp.sklearn.tabular._ensemble.tasks import Regression, RegressionLoss
from fusemlp.sklearn.tabular._ensemble.training import Training
from fusemlp.sklearn.tabular._outliers import outlier_rows

QUICK = {"n_members": 2, "epochs": 20, "random_state": 0}
pytestmark = pytest.mark.filterwarnings("ignore:.*is left out")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def covered(model, X, y, coverage=0.9):
    low, high = np.moveaxis(model.predict_interval(X, coverage), -1, 0)
    return np.mean((low <= y) & (y <= high), axis=0)


def used_rows(X, y, **settings):
    return len(Training(TabularRegressor(**settings), X, None, None).merge_copies(y, None).used)


def test_copies_give_the_model_that_the_rows_give_once(rng):
    X, y = pd.DataFrame(rng.normal(size=(100, 3))), rng.normal(size=100)
    X["town"] = [f"t{x}" for x in rng.integers(40, size=100)]
    rows, settings = np.r_[:100, :100], QUICK | {"column_types": {"batch": "ignore"}}
    once = TabularRegressor(**settings).fit(X.assign(batch=0), y)
    twice = TabularRegressor(**settings).fit(
        X.iloc[rows].assign(batch=np.arange(200) // 100), y[rows]
    )
    np.testing.assert_array_equal(twice.predict_interval(X), once.predict_interval(X))
    np.testing.assert_array_equal(twice.held_out_predictions_, once.held_out_predictions_[rows])


def test_rows_that_repeat_by_nature_are_all_used(rng):
    few, store = rng.integers(4, size=(3000, 5)), rng.integers(400, size=3000)
    coin = (rng.random(3000) < 0.2 + 0.1 * few[:, 0]).astype(int)
    one_hot = np.hstack([np.eye(20)[x] for x in rng.integers(20, size=(2, 3000))])
    for X, y in (
        (few, coin),
        (few[:, :1], coin),
        (few, rng.poisson(1 + few[:, 0]).astype(float)),
        (few, np.sin(few @ rng.normal(size=5))),
        (few, rng.lognormal(size=3000) * coin),
        (few[:, :3], (30 * few[:, :3] @ rng.normal(size=3) + rng.normal(0, 3, 3000)).round()),
        (one_hot, one_hot @ rng.normal(size=40)),
        (rng.normal(size=(400, 6))[store], coin),
        ({"product": [f"p{x}" for x in store]}, rng.normal(size=400)[store]),
        (np.arange(3000)[:, None], np.sin(np.arange(3000) // 10)),
    ):
        assert used_rows(X, y) == 3000


def test_copies_are_found_among_rows_that_also_repeat_by_nature(rng):
    X, y = rng.integers(4, size=(1000, 5)), (rng.random(1000) < 0.3).astype(int)
    assert used_rows(np.tile(X, (2, 1)), np.tile(y, 2)) == 1000
    drawn = rng.integers(1000, size=1000)
    assert used_rows(X[drawn], rng.normal(size=1000)[drawn]) == len(set(drawn))
    rows = np.append(np.flatnonzero(y == 0), rng.choice(np.flatnonzero(y), 1500))
    assert used_rows(X[rows], y[rows]) <= 1000


def found_groups(X, y, groups=None):
    run = Training(TabularRegressor(), X, None, groups)
    run.merge_copies(y, None)
    return run.groups


def specimens(rng, rows):
    """Yields tables whose rows are unlikely to occur again."""
    X = rng.normal(size=(rows, 6))
    yield from (X, X[:, :1], X[:, :2], X.round(1), (1000 * X[:, :3]).round(), X.astype(str))
    yield pd.DataFrame(X).assign(name=[f"s{x}" for x in range(rows)], kind=np.arange(rows) % 2)
    yield rng.integers(7, size=(rows, 12))


@pytest.mark.parametrize(("rows", "times"), [(15, 10), (40, 10), (60, 30), (150, 100)])
def test_many_copies_of_a_small_table_are_merged(rows, times, rng):
    taken = rng.permutation(np.arange(rows).repeat(times))
    for X in specimens(rng, rows):
        for y in (rng.normal(size=rows), rng.integers(2, size=rows)):
            assert used_rows(pd.DataFrame(X).iloc[taken], y[taken]) == rows


@pytest.mark.parametrize("rows", [30, 300])
def test_replicates_are_all_used_and_become_groups(rows, rng):
    taken = rng.permutation(np.arange(rows).repeat(rng.integers(3, 7, rows)))
    y, line = rng.normal(size=len(taken)), np.arange(len(taken))
    for X in specimens(rng, rows):
        X = pd.DataFrame(X).iloc[taken]
        for table in (X, X.assign(line=line)):
            assert used_rows(table, y) == len(y)
            np.testing.assert_array_equal(found_groups(table, y), pd.factorize(taken)[0])
        assert found_groups(X, (y > 0).astype(int)) is not None
        assert len(set(found_groups(X, y, groups=line))) == len(y)


def test_rows_that_differ_only_in_a_line_number_become_groups(rng):
    taken, line = np.divmod(np.arange(800), 4)
    X, y = rng.normal(size=(200, 3))[taken], rng.normal(size=200)[taken]
    for table in (np.c_[X, line], np.c_[line, X]):
        for targets in (y, (y > 0).astype(int)):
            np.testing.assert_array_equal(found_groups(table, targets), taken)
        assert found_groups(table, y + line) is None


def test_designs_and_coded_columns_are_neither_merged_nor_grouped(rng):
    corners = np.array(list(itertools.product([-1, 1], repeat=4)))
    town = np.arange(40)
    names = {"town": [f"t{x}" for x in town], "county": [f"c{x // 4}" for x in town]}
    for distinct, is_complete in (
        (np.array(list(itertools.product([0.1, 0.3, 1.0], repeat=3))), True),
        (np.linspace(0, 1, 25)[:, None], True),
        (rng.choice(10**6, (40, 1)), True),
        (np.eye(30), True),
        (names, True),
        (names | {"code": town, "state": [f"s{x // 20}" for x in town]}, True),
        (np.c_[rng.normal(size=(12, 4)).repeat(3, axis=0), np.arange(36) % 3], True),
        (np.vstack([corners, 2 * np.eye(4), -2 * np.eye(4), np.zeros(4)]), False),
        (np.hstack([corners, corners * np.roll(corners, 1, axis=1)]), False),
    ):
        distinct = pd.DataFrame(distinct)
        taken = np.arange(len(distinct)).repeat(20)
        X, exact = distinct.iloc[taken], rng.normal(size=len(distinct))[taken]
        noisy = exact + rng.normal(size=len(X))
        for y in [noisy, (noisy > 0).astype(int), *([exact] if is_complete else [])]:
            assert used_rows(X, y) == len(X)
            assert found_groups(X, y) is None


def test_replicates_do_not_flatter_the_score_or_the_intervals(rng):
    X, y = rng.normal(size=(1150, 8)), rng.normal(size=1150)
    taken = np.arange(150).repeat(4)
    model = TabularRegressor(**QUICK).fit(X[taken], y[taken] + rng.normal(0, 0.1, 600))
    assert model.held_out_score_ < 0.15
    assert covered(model, X[150:], y[150:]) > 0.8


@pytest.mark.parametrize(
    ("signal", "columns", "share"), [(0.8, 10, 0), (0.8, 200, 0.4), (2, 200, 0)]
)
def test_a_weak_fit_is_doubted_if_there_are_more_columns_than_rows(signal, columns, share):
    explained, noise = np.tile([1.0, -1], 50), np.tile([1.0, 1, -1, -1], 25)
    task = Regression(
        (signal * explained + noise)[:, None], None, loss=RegressionLoss(), ratios=None
    )
    rows = np.arange(40)
    found = constant_share(task, signal * explained[rows, None], rows, columns)
    assert found == pytest.approx(share)


def test_an_oversampled_class_keeps_its_share_and_is_not_memorised(rng):
    X, y = rng.normal(size=(420, 8)), np.arange(420) < 20
    rows = np.append(rng.integers(20, size=400), np.arange(20, 420))
    model = TabularClassifier(3, random_state=0).fit(X[rows], y[rows])
    assert model.held_out_score_ < 0.75
    assert model.predict_proba(rng.normal(size=(1000, 8)))[:, 1].mean() > 0.25


@pytest.mark.parametrize("shared", [200, 600])
def test_validation_rows_that_are_also_in_x_are_not_trained_on(shared, rng):
    X, y = pd.DataFrame(rng.normal(size=(2600, 20))).add_prefix("x"), rng.normal(size=2600)
    model = TabularRegressor(3, random_state=0)
    model.fit(X[:600], y[:600], X_val=X[:shared].iloc[:, ::-1], y_val=y[:shared])
    assert model.held_out_predictions_.shape == (shared,)
    assert model.held_out_score_ < 0.05
    assert covered(model, X[600:], y[600:]) > 0.83


def test_validation_rows_from_x_are_found_among_rows_that_repeat_by_nature(rng):
    X, y = rng.integers(4, size=(1100, 5)), (rng.random(1100) < 0.3).astype(int)
    for taken, wanted in ((slice(100), 1000), (slice(1000, None), 1100)):
        run = Training(TabularClassifier(), X[:1000], X[taken], None)
        assert len(run.merge_copies(np.append(y[:1000], y[taken]), None).used) == wanted


@pytest.mark.parametrize(("times", "seen", "new"), [(3, 150, 0), (3, 60, 70), (1, 100, 0)])
def test_replicates_in_x_val_do_not_flatter_the_score_or_the_intervals(times, seen, new, rng):
    X, y = rng.normal(size=(1300, 12)), rng.normal(size=1300)
    taken, held = np.arange(200).repeat(times), np.r_[:seen, 200 : 200 + new]
    y_train, y_val = (y[x] + rng.normal(0, 0.05, len(x)) for x in (taken, held))
    model = TabularRegressor(2, epochs=60, random_state=0)
    model.fit(X[taken], y_train, X_val=X[held], y_val=y_val)
    assert model.held_out_score_ == pytest.approx(r2_score(y_val, model.held_out_predictions_))
    assert model.held_out_score_ < 0.15
    assert covered(model, X[300:], y[300:]) > 0.8


def test_new_rows_of_x_val_are_scored_by_their_own_targets_when_folds_are_held_out(rng):
    X = rng.normal(size=(300, 3))
    y = X[:, 0] + rng.normal(0, 0.1, 300)
    model = TabularRegressor(**QUICK).fit(X[:200], y[:200], X_val=X[50:], y_val=y[50:])
    assert model.held_out_score_ == pytest.approx(r2_score(y[50:], model.held_out_predictions_))


def test_a_classifier_scores_replicates_in_x_val_by_their_own_labels(rng):
    X, y = rng.normal(size=(200, 12)).repeat(4, axis=0), rng.normal(size=200).repeat(4)
    y, is_val = y + rng.normal(0, 0.3, 800) > 0, np.arange(800) % 4 == 0
    model = TabularClassifier(**QUICK).fit(X[~is_val], y[~is_val], X_val=X[is_val], y_val=y[is_val])
    is_right = model.held_out_predictions_.argmax(axis=1) == y[is_val]
    assert model.held_out_score_ == pytest.approx(is_right.mean())
    assert model.held_out_score_ < 0.68


@pytest.mark.filterwarnings("error")
def test_a_balanced_x_val_is_named_as_the_cause_of_other_probabilities(rng):
    X = rng.normal(size=(6000, 2))
    y = np.where(rng.random(6000) < 0.05 + 0.1 * (X[:, 0] > 0), "ill", "well")
    held = np.r_[tuple(2000 + np.flatnonzero(y[2000:] == x)[:300] for x in ("ill", "well"))]
    model, given = TabularClassifier(**QUICK), {"X_val": X[held], "y_val": y[held]}
    with pytest.warns(UserWarning, match="'ill' is 50.0% of y_val but"):
        model.fit(X[:2000], y[:2000], **given)
    model.fit(X[:2000], y[:2000], **given, sample_weight_val=np.where(y[held] == "ill", 1, 9))
    assert model.predict_proba(X)[:, 0].mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize(("seen", "holds_out_val", "used"), [(30, False, 2000), (10, True, 2020)])
def test_a_few_replicates_that_fill_x_val_count_in_one_table(seen, holds_out_val, used, rng):
    held = np.r_[:seen, 2000 : 2030 - seen]
    for X in (rng.normal(size=(2030, 6)), rng.integers(7, size=(2030, 12))):
        run = Training(TabularRegressor(), X[:2000], X[held], None)
        rows = run.merge_copies(rng.normal(size=2030), None)
        assert (rows.holds_out_val, len(rows.used)) == (holds_out_val, used)
        np.testing.assert_array_equal(rows.place_of[:seen], rows.place_of[2000 : 2000 + seen])


def test_x_val_is_held_out_if_its_inputs_recur_by_nature(rng):
    grid = np.array(list(itertools.product(range(5), repeat=3)))
    for X in (grid, grid.repeat(4, axis=0)):
        run = Training(TabularRegressor(), X, grid[::2], None)
        rows = run.merge_copies(rng.normal(size=len(X) + 63), None)
        assert (rows.holds_out_val, len(rows.used)) == (True, len(X) + 63)


def test_an_error_counts_rows_with_their_copies(rng):
    X, y = rng.normal(size=(50, 2)).repeat(2, axis=0), rng.normal(size=50).repeat(2)
    prices = ["1,5"] * 80 + ["2.5"] * 20
    with pytest.raises(ValueError, match="'2.5' at row 80"):
        TabularRegressor(**QUICK).fit({"x": X[:, 0], "price": prices}, y)


@pytest.mark.parametrize("kind", [TabularRegressor, TabularClassifier])
def test_the_score_of_a_small_table_of_noise_is_not_flattered(kind, rng):
    gaps = []
    for seed in range(6):
        X, y = rng.normal(size=(560, 100)), rng.normal(size=560)
        y = y if kind is TabularRegressor else y > 0
        model = kind(random_state=seed, n_jobs=1).fit(X[:60], y[:60])
        gaps.append(model.held_out_score_ - model.score(X[60:], y[60:]))
    assert np.mean(gaps) < 0.1


@pytest.mark.parametrize("seed", [0, 17, 29])
def test_a_column_that_barely_passes_screening_does_not_flatter_the_score(seed):
    """With these seeds, a column passes on all rows, but fails without some of the folds."""
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(560, 200))[:60], rng.normal(size=60)
    X[:, 0] = 0.85 * X[:, 0] + 0.55 * y
    assert TabularRegressor(2, epochs=60, random_state=0).fit(X, y).held_out_score_ < 0.22


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "gamma", "poisson"])
def test_a_row_of_totals_is_left_out_under_any_loss(loss, rng):
    X = rng.uniform(1, 3, (1200, 2))
    y = X @ [3, 1] + rng.normal(0, 0.1, 1200)
    model = TabularRegressor(3, loss=loss, random_state=0)
    with pytest.warns(UserWarning, match="at row 200"):
        model.fit(np.vstack([X[:200], X[:200].sum(axis=0)]), [*y[:200], y[:200].sum()])
    assert model.score(X[200:], y[200:]) > 0.95
    assert model.held_out_score_ > 0.95


def test_heavy_tails_are_kept_and_sentinels_among_them_are_not(rng):
    for draw in (
        lambda: rng.lognormal(0, 2, (2000, 1)),
        lambda: rng.pareto(1.5, (2000, 1)),
        lambda: rng.lognormal(7, 1.5, (2000, 1)) * (rng.random((2000, 1)) < 0.05),
    ):
        samples, rows = [draw() for _ in range(100)], np.arange(2000)
        assert sum(len(outlier_rows(y, rows)) for y in samples) <= 4
        y = samples[0]
        assert outlier_rows(np.vstack([y, y.sum()]), np.arange(2001)).tolist() == [2000]
        y[:9] = -99_999_999
        assert outlier_rows(y, rows).tolist() == list(range(9))


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "gamma"])
def test_a_skewed_target_has_useful_lower_ends(loss, rng, tmp_path):
    X = rng.normal(size=(4000, 3))
    median = np.exp(8 + 1.5 * X[:, 0])
    y = median * rng.lognormal(0, 0.5, 4000)
    model = TabularRegressor(3, loss=loss, random_state=0).fit(X[:1500], y[:1500])
    ends = model.predict_interval(X[1500:])
    assert covered(model, X[1500:], y[1500:]) == pytest.approx(0.91, abs=0.04)
    assert np.mean(ends[:, 0] > median[1500:] / 10) > 0.9
    model.save(tmp_path / "model.safetensors")
    for twin in (fm.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(twin.predict_interval(X[1500:]), ends)


def test_skewed_and_other_targets_are_covered_together(rng):
    X = rng.normal(size=(3000, 2))
    skewed = np.exp(X[:, 0] + rng.normal(0, 0.6, 3000))
    y = np.c_[skewed, X[:, 1] + rng.normal(size=3000), -skewed]
    model = TabularRegressor(**QUICK).fit(X[:1000], y[:1000])
    np.testing.assert_allclose(covered(model, X[1000:], y[1000:]), 0.91, atol=0.05)
    ends = model.predict_interval(X[1000:])
    assert np.mean((ends[:, 0, 0] > 0) & (ends[:, 2, 1] < 0)) > 0.95


def test_gaps_that_training_seldom_had_widen_the_intervals(rng):
    X = pd.DataFrame(rng.normal(size=(2500, 3)), columns=["a", "b", "noise"])
    X["twin"], X["town"] = X.a + rng.normal(0, 0.1, 2500), rng.choice(list("uvwx"), 2500)
    X["day"] = pd.Timestamp("2020") + pd.to_timedelta(days := rng.integers(900, size=2500), "D")
    y = (8 * X.a + 6 * X.b + 10 * (X.town == "u") + days / 60 + rng.normal(size=2500)).to_numpy()
    X.loc[:4, "b"] = np.nan
    model = TabularRegressor(3, random_state=0).fit(X[:1000], y[:1000])
    X, y = X[1000:], y[1000:]
    with pytest.warns(UserWarning, match="never showed"):
        assert covered(model, X.assign(town="new"), y) > 0.83
    for names in (["a"], ["b"], ["a", "twin"], ["town"], ["day"], X.columns):
        assert covered(model, X.assign(**dict.fromkeys(names)), y) > 0.83
    assert covered(model, X.assign(b=np.nan), y, 0.99) > 0.97
    usual, idle = (model.predict_interval(x) for x in (X, X.assign(noise=np.nan)))
    assert np.ptp(idle, axis=1).mean() < 1.3 * np.ptp(usual, axis=1).mean()
    gappy = X.assign(b=X.b.mask(X.index % 2 == 0))
    np.testing.assert_allclose(model.predict_interval(gappy)[1::2], usual[1::2], atol=1e-3)


@pytest.mark.parametrize(
    "settings", [{}, {"loss": "gamma"}, {"loss": "quantile", "quantile": [0.1, 0.9]}]
)
def test_with_no_time_a_regressor_is_no_worse_than_a_constant(settings, rng):
    X = rng.normal(size=(3000, 50))
    y = np.exp(X[:, 0] * X[:, 1] / 4)
    model = TabularRegressor(time_limit=1e-9, random_state=0, **settings).fit(X[:1000], y[:1000])
    assert model.score(X[1000:], y[1000:]) > -0.02
    assert covered(model, X[1000:], y[1000:]) > 0.85


@pytest.mark.parametrize("labels", [1, 3])
def test_with_no_time_a_classifier_is_no_worse_than_a_constant(labels, rng):
    X, y = rng.normal(size=(3000, 50)), (rng.random((3000, labels)) < 0.2).squeeze()
    model = TabularClassifier(time_limit=1e-9, random_state=0).fit(X[:1000], y[:1000])
    assert abs(model.predict_proba(X[1000:])[:, -1] - 0.2).mean() < 0.04


def test_the_expected_value_is_near_the_mean_prediction_and_from_no_real_row(rng):
    income = rng.lognormal(size=1500)
    X = pd.DataFrame({"income": income, "debt": income * rng.lognormal(0, 0.2, 1500)})
    classifier = TabularClassifier(2, random_state=0).fit(X, X.debt / X.income > 1.4)
    assert classifier.expected_value_ == pytest.approx(
        classifier.predict_proba(X)[:, 1].mean(), abs=0.015
    )
    regressor = TabularRegressor(2, random_state=0).fit(X, X.debt * X.income)
    assert regressor.expected_value_ == pytest.approx(regressor.predict(X).mean(), rel=0.15)
    for model in (classifier, regressor):
        assert not (model._background[:, None] == model._inputs(X)).all(axis=2).any()


def test_score_reads_the_targets_that_fit_reads():
    X = np.arange(200.0)[:, None]
    for y in ([f"${1000 + 50 * x:,}" for x in range(200)], pd.to_timedelta(X[:, 0], "h")):
        assert TabularRegressor(2, random_state=0).fit(X, y).score(X, y) > 0.9
    y = pd.Series(np.arange(200) // 100, dtype=object)
    assert TabularClassifier(**QUICK).fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize("kind", [TabularRegressor, TabularClassifier])
def test_score_matches_several_targets_by_label(kind, rng, tmp_path):
    X = rng.normal(size=(200, 2))
    y = pd.DataFrame(X if kind is TabularRegressor else X > 0, columns=["a", "b"])
    model = kind(**QUICK).fit(X, y)
    wanted, swapped = model.score(X, y.to_numpy()), y[["b", "a"]]
    assert model.score(X, swapped.to_numpy()) < wanted - 0.2
    model.save(tmp_path / "model.safetensors")
    for twin in (model, fm.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model))):
        assert twin.score(X, swapped) == twin.score(X, swapped.assign(c=y.a)) == wanted
    with pytest.raises(ValueError, match=r"y lacks columns .*\['b'\]"):
        model.score(X, y.rename(columns={"b": "c"}))
    model.fit(X, swapped.to_numpy())
    assert model.score(X, swapped) == model.score(X, swapped.to_numpy())


@pytest.mark.parametrize("shape", [(5, 5), (3, 15), (8, 8)])
def test_intervals_widen_between_the_levels_of_a_grid(shape):
    def truth(X):
        return np.sin(3 * X[:, 0]) + np.exp(X[:, 0] * X[:, 1])

    X = np.stack(np.meshgrid(*(np.linspace(0, 1, x) for x in shape)), axis=-1).reshape(-1, 2)
    model = TabularRegressor(random_state=0).fit(X, truth(X))
    new = np.random.default_rng(0).random((300, 2))
    low, high = model.predict_interval(new).T
    assert np.mean((low <= truth(new)) & (truth(new) <= high)) > 0.8
    assert np.diff(model.predict_interval(X)).mean() < np.mean(high - low)
