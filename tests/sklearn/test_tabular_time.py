"""Forecasts with a time_column, and the recurring days of a column of dates."""

import pickle

import numpy as np
import pandas as pd
import pytest
from dateutil.easter import EASTER_ORTHODOX, easter

import fusemlp as fm
from cases import onnx_session
from fusemlp.sklearn import TabularClassifier, TabularRegressor
from fusemlp.sklearn.tabular._reading.target_columns import TargetColumns, target_encode
from fusemlp.sklearn.tabular._time.breaks import find_breaks
from fusemlp.sklearn.tabular._time.calendars import FIRST_YEAR, LAST_YEAR, year_table
from fusemlp.sklearn.tabular._time.extrapolation import extrapolate
from fusemlp.sklearn.tabular._time.holidays import find_calendar
from fusemlp.sklearn.tabular._time.panels import identifying_keys

pytestmark = pytest.mark.filterwarnings("error")
QUICK = {"n_members": 2, "epochs": 25, "random_state": 0, "n_jobs": 1, "time_column": "day"}
DAYS = pd.date_range("2015-01-01", "2020-12-31")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def seconds(dates):
    return ((dates - pd.Timestamp(0)) / pd.Timedelta("1s")).to_numpy()


def shops(seed=0):
    """Returns four years of three shops, their mean sales and their sales. Christmas is closed."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"day": DAYS[:1461]}).merge(pd.DataFrame({"shop": [3, 10, 7]}), how="cross")
    X["price"], years = rng.uniform(1, 2, len(X)), (X.day - DAYS[0]).dt.days / 365
    level = X.shop.map({3: 100, 10: 900, 7: 300}) + years * X.shop.map({3: 90, 10: -120, 7: 0})
    mean = level * np.where(X.day.dt.day_of_week == 5, 1.4, 1) / X.price**0.5
    mean *= np.where(X.day.dt.strftime("%m%d") == "1225", 0.2, 1)
    return X, mean, mean * rng.normal(1, 0.04, len(X))


X, MEAN, Y = shops()
PAST = (X.day < "2018-03-01").to_numpy()


@pytest.fixture(scope="module")
def model():
    return TabularRegressor(**QUICK).fit(X[PAST], Y[PAST])


def test_both_easters_match_dateutil():
    years = range(FIRST_YEAR, LAST_YEAR + 1)
    for found, method in zip(year_table()[2], (3, EASTER_ORTHODOX), strict=True):
        assert found.astype("datetime64[D]").tolist() == [easter(x, method) for x in years]


@pytest.mark.parametrize(
    ("name", "is_special"),
    [
        ("14 July", (DAYS.month == 7) & (DAYS.day == 14)),
        ("the last Monday of May", (DAYS.month == 5) & (DAYS.day > 24) & (DAYS.day_of_week == 0)),
        (
            "the second Monday of October",
            DAYS.isin(pd.date_range(DAYS[0], DAYS[-1], freq="WOM-2MON")) & (DAYS.month == 10),
        ),
        ("Easter +39", np.array([(x.date() - easter(x.year)).days == 39 for x in DAYS])),
        ("the last day of a month", DAYS.is_month_end),
        ("the first 7 days of a month", DAYS.day <= 7),
    ],
)
def test_a_recurring_day_is_found_and_falls_on_the_right_days_of_a_later_year(name, is_special):
    y = np.random.default_rng(0).normal(size=len(DAYS)) + DAYS.day_of_week + 9 * is_special
    is_past = DAYS.year < 2020
    calendar = find_calendar(
        seconds(DAYS[is_past]), TargetColumns.of(np.array(y[is_past]), None, None)
    )
    assert calendar.names[0] == name
    effects = calendar.at(seconds(DAYS[~is_past]))[:, 0]
    np.testing.assert_array_equal(effects > effects.max() / 2, is_special[~is_past])


def test_noise_and_random_walks_have_no_recurring_days():
    rng = np.random.default_rng(0)
    draws = [rng.normal(size=len(DAYS)).cumsum(), *rng.standard_t(3, (4, len(DAYS)))]
    assert not any(find_calendar(seconds(DAYS), TargetColumns.of(x, None, None)) for x in draws)


def test_each_series_keeps_its_own_trend(model):
    errors = (model.predict(X) / MEAN - 1)[~PAST].groupby(X.shop)
    assert errors.mean().abs().max() < 0.05
    assert errors.std().max() < 0.12
    assert model.columns_["shop"].note == "a key of the series"
    assert "25 December" in model.columns_["day"].note


def test_intervals_cover_later_rows_and_widen_with_the_horizon(model):
    assert 0.8 < Y[~PAST].between(*model.predict_interval(X[~PAST]).T).mean() < 0.995
    days = pd.Timestamp("2018-03-07") + pd.to_timedelta([0, 364, 5 * 364], "D")
    widths = np.diff(model.predict_interval({"day": days, "shop": [7] * 3, "price": [1.5] * 3}))
    assert (np.diff(widths[:, 0]) > 0).all()


def test_the_latest_rows_are_held_out_and_then_trained_on():
    X = pd.DataFrame({"day": np.arange(600), "x": np.random.default_rng(0).normal(size=600)})
    y = np.where(X.day < 480, X.x, -X.x) > 0
    model = TabularClassifier(**QUICK | {"epochs": 200}).fit(X[::-1], y[::-1])
    np.testing.assert_array_equal(np.isnan(model.held_out_predictions_[::-1, 0]), X.day < 480)
    assert model.held_out_score_ < 0.6
    assert model.score(X.assign(day=700), X.x < 0) > 0.8


def test_target_encoding_sees_only_earlier_times():
    order, indices = np.arange(400) // 4, np.arange(400) % 3
    targets = TargetColumns.of(indices + np.sin(np.arange(400)), None, None, None, order)
    values = np.where(order[:, None] >= 50, targets.values[::-1], targets.values)
    found, changed = (
        target_encode(indices, 3, x)[1] for x in (targets, targets._replace(values=values))
    )
    assert np.corrcoef(found[order <= 50, 0], changed[order <= 50, 0])[0, 1] > 0.98
    assert not found[order == 0].any()


def test_the_keys_are_the_columns_that_identify_a_row_at_a_time():
    time, shop, product = np.indices((30, 4, 5)).reshape(3, -1)
    noise = np.random.default_rng(0).integers(6, size=len(time))
    assert identifying_keys({0: noise, 1: shop // 2, 2: shop, 3: product}, time) == [2, 3]
    assert identifying_keys({0: noise}, time) == []


def test_files_pickles_single_rows_and_onnx_agree(model, tmp_path):
    new = pd.concat([X[::97], X[-3:].assign(shop=[99, 3, 7], day=pd.Timestamp("2090-12-25"))])
    wanted = model.predict(new)
    model.save(tmp_path / "model.safetensors")
    for other in (fm.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(other.predict(new), wanted)
        np.testing.assert_array_equal(other.predict_interval(new), model.predict_interval(new))
    singles = [model.predict(row)[0] for row in new.to_dict("records")]
    np.testing.assert_allclose(singles, wanted, 1e-4)
    model.to_onnx(tmp_path / "model.onnx")
    feed = {"day": seconds(new.day), "shop": new.shop.astype(str).to_numpy(object)}
    found = onnx_session(tmp_path / "model.onnx").run(None, feed | {"price": new.price.to_numpy()})
    np.testing.assert_allclose(found[0], wanted, 1e-4)
    feed |= {"day": np.nan * feed["day"], "price": new.price.to_numpy()}
    assert np.isnan(onnx_session(tmp_path / "model.onnx").run(None, feed)[0]).all()


def test_explanations_and_importances_include_the_trend(model):
    parts = model.explain(X[-3:])
    np.testing.assert_allclose(
        parts.sum(axis=1) + model.expected_value_, model.predict(X[-3:]), 1e-4
    )
    assert model.feature_importances_[1] > model.feature_importances_[2] > 0


@pytest.mark.parametrize(
    "settings", [{"loss": "poisson"}, {"loss": "quantile", "quantile": [0.1, 0.5, 0.9]}, {}]
)
def test_other_losses_and_several_targets_carry_the_trend(settings):
    X = pd.DataFrame({"day": pd.date_range("2000", periods=150, freq="MS")})
    mean = 50 + 2 * np.arange(150) + 10 * np.sin(X.day.dt.month.to_numpy() * np.pi / 6)
    mean = np.column_stack([mean, 3 * mean if settings else -1e-6 * mean])
    y = mean * np.random.default_rng(0).normal(1, 0.01, mean.shape)
    found = TabularRegressor(**QUICK, **settings).fit(X[:130], y[:130]).predict(X[130:])
    np.testing.assert_allclose(found[:, 1] if found.ndim == 3 else found, mean[130:], 0.09)


@pytest.mark.parametrize(
    ("change", "more", "message"),
    [
        (lambda x: x.rename(columns={"day": "date"}), {}, "'day', which is not a column"),
        (lambda x: x.assign(day=x.day.where(x.index != 5)), {}, "no time at row 5"),
        (lambda x: x.assign(day=DAYS[0]), {}, "two different dates"),
        (lambda x: x.assign(day=x.shop.map({3: "a", 7: "b", 10: "c"})), {}, "dates or numbers"),
        (lambda x: x, {"groups": np.arange(300)}, "groups has no use"),
        (lambda x: x, {"X_val": X[:9], "y_val": Y[:9]}, "add the rows of X_val"),
    ],
)
def test_an_unusable_time_column_is_refused(change, more, message):
    with pytest.raises(ValueError, match=message):
        TabularRegressor(**QUICK).fit(change(X[:300]), Y[:300], **more)


def test_a_missing_time_is_refused_at_prediction(model):
    for rows in (X[:2].assign(day=[DAYS[0], None]), {"day": None, "shop": 3, "price": 1}):
        with pytest.raises(ValueError, match="has no time"):
            model.predict(rows)


def panel(**means):
    """Returns 560 days of a shop for each mean, the means and Poisson sales, and the first 500."""
    X = pd.DataFrame({"day": DAYS[:560]}).merge(pd.DataFrame({"shop": list(means)}), how="cross")
    mean = np.column_stack([np.broadcast_to(x, 560) for x in means.values()]).ravel()
    return X, mean, np.random.default_rng(0).poisson(mean), (X.day < DAYS[500]).to_numpy()


@pytest.mark.parametrize("odd", [50, 0, 0.1, np.where(np.arange(560) < 450, 0, 60)])
def test_each_series_gets_intervals_of_its_own_width(odd):
    X, mean, y, is_past = panel(small=10, large=5000, middle=150, odd=odd)
    model = TabularRegressor(**QUICK).fit(X[is_past], y[is_past])
    later = X.assign(mean=mean, y=y)[~is_past]
    low, high = model.predict_interval(later).T
    assert later.y.between(low, high).groupby(later.shop).mean().min() > 0.7
    deviations = ((high - low) / 2 / np.sqrt(later["mean"]))[later.shop != "odd"]
    assert deviations.groupby(later.shop).mean().between(1.2, 4).all()


def test_a_typing_error_in_a_small_series_is_left_out_but_a_promotion_is_learned():
    X, mean, y, is_past = panel(small=30, middle=300, large=5000)
    y[1497] = 3000
    with pytest.warns(UserWarning, match="3000 at row 1497.*of its series"):
        model = TabularRegressor(**QUICK).fit(X[is_past], y[is_past])
    np.testing.assert_allclose(model.predict(X[~is_past]), mean[~is_past], 0.15)
    X, mean, y, is_past = panel(**{f"shop {x}": 1000 * 2**x for x in range(6)})
    X["offer"] = X.index.isin(np.arange(6) * 301 + 600)
    TabularRegressor(**QUICK).fit(X[is_past], (y * (1 + 2 * X.offer))[is_past])  # It must not warn.


@pytest.mark.parametrize(
    ("layout", "step"), [("%Y%m%d", "D"), ("%Y%m", "MS"), ("%G%V", "W-MON"), ("%Y%m%d%H", "12h")]
)
def test_dates_that_are_written_as_whole_numbers_are_dates(layout, step):
    dates = pd.date_range("2019-11-04", periods=150, freq=step)
    y = np.arange(150) + np.random.default_rng(0).normal(size=150)
    wanted, found = (
        TabularRegressor(**QUICK).fit({"day": x[:130]}, y[:130]).predict({"day": x[130:]})
        for x in (dates, dates.strftime(layout).astype(int))
    )
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("first", [0, 200_001, 20_200_101])
def test_a_counter_stays_a_number_and_a_large_offset_keeps_the_trend(first):
    X, mean = pd.DataFrame({"day": first + np.arange(300)}), 1e9 + np.arange(300)
    y = mean + np.random.default_rng(0).normal(size=300)
    model = TabularRegressor(**QUICK).fit(X[:260], y[:260])
    assert model.columns_["day"].kind == "number"
    assert abs(model.predict(X[260:]) - mean[260:]).max() < 5


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.assign(price=x["item"] * 2.5 + (x.shop == "a") * 0.1),
        lambda x: x.assign(day=x.day + pd.to_timedelta(x.index * 37 % 3600, "s")),
        lambda x: pd.concat([x, x[::11]]),
    ],
    ids=["a price for each series", "times that differ a little", "repeated rows"],
)
def test_two_keys_are_found_in_an_untidy_panel(change):
    X = panel(a=1, b=1)[0].merge(pd.DataFrame({"item": [1, 2, 3]}), how="cross")
    X = change(X)
    slopes = np.where((X.shop == "a") ^ (X["item"] == 2), 0.002, -0.001)
    y = np.random.default_rng(0).poisson(100 * X["item"] * (1 + slopes * (X.day - DAYS[0]).dt.days))
    columns = TabularRegressor(**QUICK | {"epochs": 2}).fit(X, y).columns_
    assert [x for x in X if "key" in columns[x].note] == ["shop", "item"]


def test_a_column_that_only_multiplies_the_target_is_no_second_key():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"day": DAYS[rng.integers(500, size=4000)], "item": rng.choice([*"ab"], 4000)})
    X["count"], days = rng.integers(1, 6, 4000), (X.day - DAYS[0]).dt.days
    y = X["count"] * np.where(X["item"] == "a", 10 + days / 20, 50 - days / 20)
    columns = TabularRegressor(**QUICK | {"epochs": 2}).fit(X, y * rng.gamma(50, 1, 4000)).columns_
    assert [x for x in X if "key" in columns[x].note] == ["item"]


@pytest.mark.parametrize(
    ("step", "count", "age", "before", "after"),
    [
        ("D", 1100, 45, 100, 50),
        ("D", 1100, 250, 100, 200),
        ("MS", 96, 8, 100, 200),
        ("D", 800, 30, -100, -200),
        ("D", 800, 60, 0, 100),
        ("6h", 1600, 100, 100, 200),
    ],
)
def test_a_jump_of_the_level_is_neither_a_season_nor_a_slope(step, count, age, before, after):
    dates = pd.date_range("2015", periods=count + count // 15, freq=step)
    mean = np.where(np.arange(len(dates)) < count - age, before, after)
    mean = mean * (
        1 + 0.2 * np.sin(dates.day_of_year.to_numpy() / 58.1) * (step != "6h") * (before != 0)
    )
    y = mean * np.random.default_rng(0).normal(1, 0.03, len(dates))
    model = TabularRegressor(**QUICK).fit({"day": dates[:count]}, y[:count])
    assert abs(model.predict(dates) - mean).max() < (0.08 if before else 0.15) * abs(mean).max()
    if age < count / 5:  # The held-out forecast cannot know of the jump.
        assert abs(model.held_out_predictions_[-age:].mean() - before) < abs(after - before) / 2


def test_rows_of_tiny_weight_make_no_break():
    y = np.random.default_rng(0).normal(100, 5, 500) * (np.arange(500) < 470)
    model = TabularRegressor(**QUICK).fit({"day": DAYS[:500]}, y, np.where(y, 1, 1e-6))
    np.testing.assert_allclose(model.predict(DAYS[500:530]), 100, 0.1)


def test_a_jump_that_comes_every_year_is_no_break():
    noise = np.random.default_rng(0).normal(size=(2, 1200))
    values = noise + 20 * np.array([np.arange(1200) % 365 > 80, np.arange(1200) > 1175])
    assert find_breaks(values, values, np.ones((2, 1200), bool), 365.25).tolist() == [[0], [1176]]


@pytest.mark.parametrize("years", [2, 3])
def test_many_series_of_a_few_times_each_keep_their_levels(years):
    day, shop = np.indices((years + 1, 200)).reshape(2, -1)
    rng, X = np.random.default_rng(0), pd.DataFrame({"day": 2020 + day, "shop": shop})
    mean = rng.lognormal(5, 1, 200)[shop]
    y = mean * rng.normal(1, 0.02, len(X))
    model = TabularRegressor(**QUICK).fit(X[day < years], y[day < years])
    np.testing.assert_allclose(model.predict(X[day == years]), mean[day == years], 0.15)


def test_counts_that_are_all_zero_are_refused_as_without_a_time():
    with pytest.raises(ValueError, match="zero in every row"):
        TabularRegressor(**QUICK, loss="poisson").fit({"day": DAYS[:50]}, np.zeros(50))


def test_a_panel_with_few_times_has_intervals():
    day, shop = np.indices((12, 20)).reshape(2, -1)
    X, y = pd.DataFrame({"day": day, "shop": shop}), np.random.default_rng(0).poisson(50 + shop)
    low, high = TabularRegressor(**QUICK).fit(X, y).predict_interval(X.assign(day=12)).T
    assert np.mean((low < y) & (y < high)) > 0.8


@pytest.mark.parametrize("step", ["MS", "ME", "QS"])
def test_a_month_gets_the_same_season_in_every_later_year(step):
    dates = pd.date_range("2000", "2023-12-31", freq=step)
    seasons = np.random.default_rng(0).normal(0, 10, (2, 13))
    y = seasons[0, dates.month] + np.random.default_rng(1).normal(0, 3, len(dates))
    model = TabularRegressor(**QUICK | {"epochs": 200}).fit({"day": dates}, y)
    later = pd.date_range("2250", "2257-12-31", freq=step)  # The level is constant by then.
    assert pd.Series(model.predict(later)).groupby(later.month).std().max() < 0.25
    assert "recurring" not in model.columns_["day"].note


@pytest.mark.parametrize("step", ["MS", "ME"])
def test_a_month_with_five_saturdays_sells_more(step, tmp_path):
    days = pd.date_range("2010", "2021-12-31")
    mean = pd.Series(np.where(days.day_of_week == 5, 8.0, 1.0), days).resample(step).sum()
    y = mean + np.random.default_rng(0).normal(0, 0.5, len(mean))
    model = TabularRegressor(**QUICK | {"epochs": 100}).fit({"day": y.index[:120]}, y[:120])
    found = model.predict(y.index[120:])
    assert np.std(found - mean[120:]) < 0.4 * mean.std()
    model.save(tmp_path / "model.safetensors")
    assert (fm.load(tmp_path / "model.safetensors").predict(y.index[120:]) == found).all()
    model.to_onnx(tmp_path / "model.onnx")
    exported = onnx_session(tmp_path / "model.onnx").run(None, {"day": seconds(y.index[120:])})
    np.testing.assert_allclose(exported[0], found, 1e-4)


@pytest.mark.parametrize(("step", "offset"), [("D", 0), ("W", -200), ("MS", 0)])
def test_with_one_year_of_training_the_forecast_follows_last_years_course(step, offset):
    dates = pd.date_range("2021-01-01", "2022-12-31", freq=step)
    mean = offset + 100 + 50 * np.exp(-(((dates.day_of_year.to_numpy() - 200) / 40) ** 2))
    y, is_past = mean + np.random.default_rng(0).normal(0, 2, len(dates)), dates < "2022-02-15"
    model = TabularRegressor(**QUICK).fit({"day": dates[is_past]}, y[is_past])
    assert np.std((model.predict(dates) - mean)[~is_past]) < 0.55 * mean[~is_past].std()


def test_dates_without_any_cycle_can_be_exported(tmp_path):
    dates = pd.date_range("2021", periods=80, freq="W")
    y = np.random.default_rng(0).normal(size=60).cumsum()
    model = TabularRegressor(**QUICK).fit({"day": dates[:60]}, y)
    model.to_onnx(tmp_path / "model.onnx")
    found = onnx_session(tmp_path / "model.onnx").run(None, {"day": seconds(dates)})
    np.testing.assert_allclose(found[0], model.predict(dates), atol=1e-4)


def test_a_series_that_did_not_exist_last_year_keeps_its_level():
    X, _, y, is_past = panel(old=200 + 100 * np.sin(np.arange(560) / 58.1), new=500)
    is_past = is_past & ((X.shop == "old") | (X.day > DAYS[400]))
    model = TabularRegressor(**QUICK).fit(X[is_past], y[is_past])
    np.testing.assert_allclose(model.predict(X[-120:].query("shop == 'new'")), 500, 0.06)


def test_a_holiday_at_the_end_of_training_is_no_change_of_the_level():
    rng = np.random.default_rng(0)
    y = 100 + rng.normal(0, 1.5, 200).cumsum()
    usual, y[-1] = y[-2], y[-1] / 2
    model = TabularRegressor(**QUICK).fit({"day": DAYS[:200]}, y)
    np.testing.assert_allclose(model.predict(DAYS[200:214]), usual, 0.06)


def test_growth_that_compounds_is_carried_on():
    steps = np.arange(240)
    mean = np.exp(steps / 60)
    values = mean[None, :200] * np.random.default_rng(0).normal(1, 0.05, (1, 200))
    linear, compounding = (
        extrapolate(values, np.ones((1, 200)), mean[None, :200], mean[None, :200], x)
        for x in (False, True)
    )
    wanted = np.exp((199 + linear.horizons[5]) / 60)
    assert abs(compounding.levels[0, 5] - wanted) < 0.9 * abs(linear.levels[0, 5] - wanted)


def test_intervals_allow_for_the_end_of_a_slope():
    y = 100 + np.arange(200) + np.random.default_rng(0).normal(0, 0.5, 200)
    model = TabularRegressor(**QUICK).fit({"day": np.arange(200)}, y)
    assert model.predict_interval({"day": [230]})[0, 0] < 310 < model.predict({"day": [230]})[0]


def forecast_of(days, y, later):
    model = TabularRegressor(**QUICK).fit(pd.DataFrame({"day": days}), y)
    return model, pd.DataFrame({"day": later})


@pytest.mark.parametrize(("rate", "size"), [(0.05, 1), (0.15, 1), (0.15, 40)])
def test_a_slow_item_is_forecast_at_its_usual_rate(rate, size, rng):
    found = []
    for y in size * rng.poisson(rate, (4, 1095)):
        model, later = forecast_of(DAYS[:1095], y, DAYS[1095:1185])
        found.append(model.predict(later).mean())
    assert np.mean(found) == pytest.approx(size * rate, rel=0.3)


@pytest.mark.parametrize(("floor", "weeks"), [(0, 35), (5000, 15)], ids=["decline", "launch"])
def test_a_series_that_has_fallen_far_goes_on_from_its_latest_level(floor, weeks, rng):
    days, mean = pd.date_range("2020", periods=160, freq="W"), np.exp(-np.arange(160) / weeks)
    mean = floor + 1e5 * mean
    model, later = forecast_of(days[:156], rng.poisson(mean[:156]), days[156:])
    np.testing.assert_allclose(model.predict(later), mean[156:], rtol=0.3)


@pytest.mark.parametrize("start", ["2021-12-01", "2021-11-01", "2021-09-01"])
def test_a_second_december_is_a_season_and_no_break(start, rng):
    days = pd.date_range(start, "2022-12-31")
    y = rng.poisson(np.where(days.month == 12, 360, 200))
    model, later = forecast_of(days, y, pd.date_range("2023-01-15", "2023-04-30"))
    assert model.predict(later).mean() == pytest.approx(200, rel=0.15)


def test_the_only_december_leaves_room_for_the_old_level(rng):
    days = pd.date_range("2022-01-01", "2022-12-31")
    y = rng.poisson(np.where(days.month == 12, 360, 200))
    model, later = forecast_of(days, y, pd.date_range("2023-02-01", "2023-04-30"))
    assert model.predict_interval(later)[:, 0].max() < 200


@pytest.mark.parametrize(("months", "error"), [(12, 0.3), (13, 0.1), (16, 0.1)])
def test_a_year_of_months_that_ends_on_its_peak_is_not_taken_for_growth(months, error, rng):
    season = 1000 * np.array([0.8, 0.8, 0.9, 1, 1, 1, 1.1, 1, 0.9, 1, 1.2, 1.8])
    days = pd.date_range(end="2022-12-01", periods=months, freq="MS")
    y = season[days.month - 1] * rng.normal(1, 0.02, months)
    model, later = forecast_of(days, y, pd.date_range("2023", periods=12, freq="MS"))
    assert model.predict(later).sum() == pytest.approx(season.sum(), rel=error)
