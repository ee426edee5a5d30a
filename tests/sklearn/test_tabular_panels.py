"""Forecasts of a shop's items: new, slow, declining or sold out."""

import numpy as np
import pandas as pd
import pytest

from fusemlp.sklearn import TabularRegressor
from panels import QUICK, forecast, panel

pytestmark = pytest.mark.filterwarnings("error")
SEASONS = np.array([0.8, 0.8, 0.9, 1, 1, 1, 1.1, 1, 0.9, 1, 1.2, 1.8])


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


def test_the_newest_launches_neither_fail_nor_disturb_the_others():
    X, week = panel(117, "W", 12), np.arange(117).repeat(12)
    mean = 100.0 * (week >= np.array([60, 90, 98, 101, 102, 103, *[0] * 6])[X.item])
    found = forecast(X, mean, week < 104)[1].reshape(13, 12).mean(axis=0)
    np.testing.assert_allclose(found, 100, rtol=0.35)


@pytest.mark.parametrize("weeks", [52, 104])
def test_flagged_weeks_without_stock_are_no_season(weeks):
    X, week = panel(weeks + 13, "W", 20), np.arange(weeks + 13).repeat(20)
    X["sold_out"] = (week < weeks) & (np.random.default_rng(1).random(len(X)) < 0.18)
    found = forecast(X, 100 * ~X.sold_out, week < weeks)[1]
    assert np.sqrt(np.mean((found - 100) ** 2)) < 8


def test_one_large_week_at_the_end_is_no_new_level():
    X, week = panel(130, "W", 4), np.arange(130).repeat(4)
    mean = 100 * np.exp(np.random.default_rng(2).normal(0, 0.04, 130).cumsum())[week]
    usual, found = (forecast(X, mean * x, week < 117)[1] for x in (1, 1 + 2 * (week == 116)))
    assert found.mean() < 1.15 * usual.mean()


@pytest.mark.parametrize("column", ["year", "last year's sales", "list price"])
def test_a_column_that_drifts_does_not_take_the_trend(column):
    X, month = panel(78, "MS", 8), np.arange(78).repeat(8)
    mean = np.linspace(500, 3000, 8)[X.item] * (1 + 0.03 * month)
    X[column] = {
        "year": X.day.dt.year,
        "last year's sales": pd.Series(np.random.default_rng(1).poisson(mean)).shift(12 * 8),
        "list price": (2 + X.item) * 1.04 ** (month // 12),
    }[column]
    model, found = forecast(X, mean, month < 60)
    assert np.mean((found / mean[month >= 60])[-48:]) == pytest.approx(1, abs=0.05)
    assert column != "list price" or not model.columns_[column].note


@pytest.mark.parametrize("settings", [{}, {"monotonic_cst": {"count": 1}}])
@pytest.mark.parametrize("dtype", [int, str])
def test_a_quantity_in_a_list_of_orders_keeps_its_order(dtype, settings):
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2021") + pd.to_timedelta(rng.integers(700, size=4000), "D")
    counts = rng.choice([1, 2, 3, 5, 8, 10, 20], 4000, p=[0.7, 0.1, *[0.04] * 5])
    X = pd.DataFrame({"day": days, "till": rng.choice(list("abcd"), 4000), "count": counts})
    model = TabularRegressor(**QUICK, **settings)
    model.fit(X.astype({"count": dtype}), counts * rng.lognormal(3, 0.1, 4000))
    asked = pd.DataFrame({"day": days.max(), "till": "a", "count": [1, 4, 10, 15]})
    found = model.predict(asked.astype({"count": dtype}))
    np.testing.assert_allclose(found, 20 * asked["count"], rtol=0.15)


def test_many_series_of_two_times_can_be_fitted():
    X = panel(3, "YS", 30).astype({"item": str})
    mean = np.geomspace(100, 5000, 30)[X.item.astype(int)]
    found = forecast(X, mean, X.day < "2023")[1]
    assert np.median(abs(np.log(found / mean[-30:]))) < 0.2
