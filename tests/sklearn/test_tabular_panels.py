"""Forecasts of a shop's items: new, slow, declining or sold out, and at new prices."""

import pickle

import numpy as np
import pandas as pd
import pytest

import fusemlp as fm
from cases import onnx_session
from fusemlp.sklearn import TabularRegressor

pytestmark = pytest.mark.filterwarnings("error")
QUICK = {"n_members": 3, "random_state": 0, "n_jobs": 1, "time_column": "day"}
SEASONS = np.array([0.8, 0.8, 0.9, 1, 1, 1, 1.1, 1, 0.9, 1, 1.2, 1.8])


def panel(steps, frequency, series):
    days = pd.DataFrame({"day": pd.date_range("2021-01-01", periods=steps, freq=frequency)})
    return days.merge(pd.DataFrame({"item": range(series)}), how="cross")


@pytest.mark.parametrize("months", [1, 2, 3])
def test_an_item_that_began_before_christmas_is_not_forecast_at_that_level(months):
    X = panel(39, "MS", 20)
    mean = np.geomspace(300, 5000, 20)[X.item] * SEASONS[X.day.dt.month - 1]
    y = np.random.default_rng(0).poisson(mean)
    begins = pd.Timestamp("2024") - pd.DateOffset(months=months)
    is_past = (X.day < "2024") & ((X.item != 5) | (X.day >= begins))
    is_asked = (X.day >= "2024") & (X.item == 5)
    model = TabularRegressor(**QUICK).fit(X[is_past], y[is_past])
    np.testing.assert_allclose(model.predict(X[is_asked]), mean[is_asked], rtol=0.15)
    assert (np.ptp(model.predict_interval(X[is_asked]), axis=1) < mean[is_asked]).all()


@pytest.mark.parametrize("has_ends", [False, True])
def test_slow_items_are_forecast_near_their_rates(has_ends):
    rng, X = np.random.default_rng(1), panel(143, "W", 20)
    usual, week = np.geomspace(0.05, 2, 20)[X.item], np.arange(len(X)) // 20
    mean = usual * (not has_ends or np.where(X.item % 2, week < 70, week > 40))
    y, is_past = rng.poisson(mean), week < 130
    found = TabularRegressor(**QUICK).fit(X[is_past], y[is_past]).predict(X[~is_past])
    # The errors are in units of a week's noise.
    errors = (found - mean[~is_past]) / np.sqrt(usual[~is_past])
    assert np.sqrt(np.mean(errors**2)) < 0.27


def test_an_interval_has_a_width_where_the_trend_has_reached_zero():
    X = panel(1200, "D", 1)
    y = 70 - np.arange(1200) / 15.7 + np.random.default_rng(0).normal(0, 0.1, 1200)
    model = TabularRegressor(**QUICK, epochs=10).fit(X[:1090], y[:1090])
    low, high = model.predict_interval(X[1150:]).T
    assert not low.any()
    assert (high > 0.2).all()


def forecast(X, mean, is_past, seed=0, **settings):
    """Fits Poisson counts, and returns the model and its forecasts of the other rows."""
    y = np.random.default_rng(seed).poisson(mean)
    model = TabularRegressor(**QUICK, **settings).fit(X[is_past], y[is_past])
    return model, model.predict(X[~is_past])


def test_items_that_all_decline_after_their_launches_go_on_declining():
    rng, X = np.random.default_rng(0), panel(125, "W", 120)
    week = np.arange(len(X)) // 120
    age = week - rng.integers(-20, 112, 120)[X.item]
    mean = rng.lognormal(6, 1, 120)[X.item] * np.exp(-0.06 * age)
    is_alive = (age >= 0) & (age < 40)
    X, mean, is_past = X[is_alive], mean[is_alive], week[is_alive] < 117
    ratios = forecast(X, mean, is_past)[1] / mean[~is_past]
    assert np.median(abs(np.log(ratios))) < 0.2


def test_the_zeros_before_a_launch_are_no_slope():
    X, week = panel(143, "W", 12), np.arange(143).repeat(12)
    mean = np.geomspace(20, 200, 12)[X.item] * ((X.item % 3 > 0) | (week > 95 + 2 * X.item))
    mean *= SEASONS[X.day.dt.month - 1]
    found, is_new = forecast(X, mean, week < 130)[1], X.item[week >= 130] % 3 == 0
    assert np.mean((found / mean[week >= 130])[is_new]) == pytest.approx(1, abs=0.15)


def test_a_flag_for_no_stock_explains_the_latest_zeros():
    X, week = panel(117, "W", 20), np.arange(117).repeat(20)
    X["sold_out"] = (X.item < 4) & (week >= 96) & (week < 104)
    mean = np.linspace(40, 90, 20)[X.item] * ~X.sold_out
    np.testing.assert_allclose(forecast(X, mean, week < 104)[1], mean[week >= 104], rtol=0.25)


def test_a_peak_with_sharp_edges_does_not_raise_the_months_after_it():
    X = panel(800, "D", 4)
    mean = 60 * np.where(X.day.dt.month == 12, 3, 1)
    assert forecast(X, mean, X.day < "2023")[1].mean() == pytest.approx(60, rel=0.08)


def test_quantiles_move_apart_with_the_horizon():
    rng, X, week = np.random.default_rng(0), panel(130, "W", 30), np.arange(130).repeat(30)
    y = rng.poisson(100 * np.exp(rng.normal(0, 0.04, (130, 30)).cumsum(axis=0)).ravel())
    for levels, is_inside in (
        ([0.05, 0.5, 0.95], lambda y, found: (found[:, 0] <= y) & (y <= found[:, 2])),
        (0.9, lambda y, found: y <= found),
    ):
        model = TabularRegressor(**QUICK, loss="quantile", quantile=levels)
        model.fit(X[week < 104], y[week < 104])
        assert is_inside(y[week >= 120], model.predict(X[week >= 120])).mean() > 0.8


def priced():
    """Returns two years of items in three shops, their mean sales, and which rows are for sale."""
    rng, X = np.random.default_rng(0), panel(106, "W", 8)
    X = X.merge(pd.DataFrame({"shop": ["Ely", "Rye", "Hay"]}), how="cross")
    ratios = rng.choice([1, 0.9, 0.8], len(X), p=[0.8, 0.1, 0.1])
    X["price"] = (rng.lognormal(2, 1, 8)[X.item] * ratios).round(2)
    mean = np.geomspace(20, 300, 8)[X.item] * X.shop.map({"Ely": 1, "Rye": 4, "Hay": 16})
    return X, (mean / ratios**2).to_numpy(), (X.item != 7) | (X.shop != "Hay")


def test_a_new_price_and_a_new_pair_of_keys_have_their_effects():
    X, mean, is_listed = priced()
    is_later = X.day >= "2023"
    model, _ = forecast(X, mean, is_listed & ~is_later)
    later, usual = X[is_listed & is_later], mean[is_listed & is_later]
    assert model.columns_["price"].note in ("elasticity -2", "elasticity -1.9", "elasticity -2.1")
    widths = []
    for ratio in (1, 0.6, 1.3):
        repriced = later.assign(price=ratio * later.price)
        errors = np.log(model.predict(repriced) * ratio**2 / usual)
        assert np.median(abs(errors)) < 0.1
        widths.append(np.mean(np.ptp(model.predict_interval(repriced), axis=1) * ratio**2 / usual))
    assert widths[0] < 0.8 * min(widths[1:])
    is_new = ~is_listed & is_later
    for ratio in (1, 0.6):
        found = model.predict(X[is_new].assign(price=ratio * X.price))
        np.testing.assert_allclose(found, mean[is_new] / ratio**2, rtol=0.3)


def test_a_new_item_has_no_usual_price_to_compare_its_own_with():
    X, mean, _ = priced()
    model, _ = forecast(X, mean, X.day < "2023")
    new = X[-1:].assign(item=99)
    cheap, dear = (model.predict(new.assign(price=x))[0] for x in (4.0, 16.0))
    assert 0.3 < cheap / dear < 3


@pytest.mark.parametrize("no_price", [0, np.nan])
def test_weeks_without_a_price_or_sales_do_not_lower_the_forecast(no_price):
    X, mean, _ = priced()
    is_past = X.day < "2023"
    is_out = (X.item < 4) & X.day.between("2022-11-10", "2022-12-20")
    is_out |= is_past & (np.random.default_rng(1).random(len(X)) < 0.05)
    model, found = forecast(X.assign(price=X.price.mask(is_out, no_price)), mean * ~is_out, is_past)
    assert model.columns_["price"].note.startswith("elasticity")
    assert np.mean((found / mean[~is_past])[X.item[~is_past] < 4]) == pytest.approx(1, abs=0.07)


def test_a_missing_or_absurd_price_counts_as_the_usual_one():
    X, mean, _ = priced()
    is_later = X.day >= "2023"
    X.loc[[5, 99, 700, 1500, 2001], "price"] = 9999, 9999, 0.01, 9999, 9999
    model, _ = forecast(X, mean, ~is_later)
    later, usual = X[is_later], X.price.groupby(X.item).transform("median")[is_later]
    wanted = model.predict(later.assign(price=usual))
    for price, factor in ((np.nan, 1), (0, 1), (1.3 * usual, 1.3**-2)):
        errors = np.log(model.predict(later.assign(price=price)) / wanted / factor)
        assert np.median(abs(errors)) < 0.1


def test_the_newest_launches_neither_fail_nor_disturb_the_others():
    X, week = panel(117, "W", 12), np.arange(117).repeat(12)
    mean = 100.0 * (week >= np.array([60, 90, 98, 101, 102, 103, *[0] * 6])[X.item])
    found = forecast(X, mean, week < 104)[1].reshape(13, 12).mean(axis=0)
    np.testing.assert_allclose(found, 100, rtol=0.35)


@pytest.mark.parametrize("levels", [None, 0.9, [0.1, 0.9]])
def test_prices_pairs_and_quantiles_are_saved_and_exported(levels, tmp_path):
    X, mean, is_listed = priced()
    settings = {} if levels is None else {"loss": "quantile", "quantile": levels}
    model, _ = forecast(X, mean, is_listed & (X.day < "2023"), epochs=5, **settings)
    later = X[X.day >= "2023"].copy()
    later.loc[later.index[::5], "shop"], later.loc[later.index[::11], "item"] = "Wye", 99
    later["price"] *= np.resize([1, 0.5, 1.3, np.nan, 0, 1e6, -1], len(later))
    wanted = model.predict(later)
    model.save(tmp_path / "model")
    for copy in (fm.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict(later), wanted)
    model.to_onnx(tmp_path / "model.onnx")
    feeds = {
        "day": ((later.day - pd.Timestamp(0)) / pd.Timedelta("1s")).to_numpy(),
        "item": later.item.astype(str).to_numpy(object),
        "shop": later.shop.to_numpy(object),
        "price": later.price.to_numpy(),
    }
    found = onnx_session(tmp_path / "model.onnx").run(None, feeds)[0]
    np.testing.assert_allclose(found, wanted, rtol=1e-3)
