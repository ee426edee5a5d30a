"""Forecasts of the series that say little by themselves: new ones, and those that seldom sell."""

import numpy as np
import pandas as pd
import pytest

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
