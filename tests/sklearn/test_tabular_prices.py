"""Forecasts at new prices, from tables with the blemishes that those of shops have."""

import pickle

import numpy as np
import pandas as pd
import pytest

import fusemlp as fm
from cases import onnx_session
from fusemlp.sklearn import TabularRegressor
from panels import QUICK, forecast, panel

pytestmark = pytest.mark.filterwarnings("error")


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


def error_after_a_rise(X, mean, powers=-2, **settings):
    """Returns the median relative error of a forecast for prices that are 20% higher."""
    is_later = (X.day >= "2023").to_numpy()
    X = X.assign(price=X.price * np.where(is_later, 1.2, 1))
    found = forecast(X, mean, ~is_later, **settings)[1]
    wanted = (mean * 1.2**powers)[is_later]
    return np.median(abs(found[wanted > 0] / wanted[wanted > 0] - 1))


@pytest.mark.parametrize(
    "blemish",
    [
        "a series without sales",
        "an item without prices",
        "late prices beside a flag",
        "prices typed too low",
        "prices typed too high",
        "weeks loaded twice",
        "a price before tax",
        "similar prices",
        "one series",
    ],
)
def test_a_blemish_does_not_spoil_the_elasticity(blemish):
    X, mean, _ = priced()
    usual, rows = X.price.groupby(X.item).transform("max"), X.index
    if blemish == "a series without sales":
        mean = mean * ((X.item != 3) | (X.shop != "Ely")).to_numpy()
    elif blemish == "an item without prices":
        X["price"] = X.price.mask(X.item == 2)
    elif blemish == "late prices beside a flag":
        X = X.assign(on_offer=X.price < usual, price=X.price.mask(X.day < "2022-03"))
    elif blemish.startswith("prices typed"):
        X.loc[50:2000:200, "price"] *= 6 if blemish.endswith("high") else 1 / 8
    elif blemish == "weeks loaded twice":
        rows = np.r_[rows, 1000:1200]
    elif blemish == "a price before tax":
        X["net"] = (X.price / 1.2).round(2)
    elif blemish == "similar prices":
        X["price"] = (X.price / usual * (4 + X.item / 4)).round(2)
    else:
        rows = rows[(X.item == 7) & (X.shop == "Hay")]
    assert error_after_a_rise(X.loc[rows], mean[rows]) < 0.1


def test_a_return_does_not_spoil_the_elasticity():
    X, mean, _ = priced()
    y, is_past = np.random.default_rng(0).poisson(mean), X.day < "2023"
    y[500] = -1
    model = TabularRegressor(**QUICK).fit(X[is_past], y[is_past])
    found = model.predict(X[~is_past].assign(price=1.2 * X.price))
    assert np.median(found / mean[~is_past]) == pytest.approx(1.2**-2, rel=0.07)


@pytest.mark.parametrize("settings", [{}, {"monotonic_cst": {"price": -1}}])
def test_each_series_has_its_own_elasticity(settings):
    X, mean, _ = priced()
    ratios = (X.price / X.price.groupby(X.item).transform("max")).to_numpy()
    powers = np.where(X.item % 2, -3.5, -0.5)
    assert error_after_a_rise(X, mean * ratios ** (powers + 2), powers, **settings) < 0.1


@pytest.mark.parametrize("levels", [None, [0.1, 0.9]])
def test_a_constrained_price_is_monotone_at_every_value(levels):
    X, mean, is_listed = priced()
    settings = {} if levels is None else {"loss": "quantile", "quantile": levels}
    settings |= {"monotonic_cst": {"price": -1}, "epochs": 10}
    model, _ = forecast(X, mean, is_listed & (X.day < "2023"), **settings)
    assert "elasticity" in model.columns_["price"].note
    prices = np.r_[-np.inf, -1, 0, 1e-40, np.geomspace(0.05, 20, 200), 1e40, np.inf]
    for row in X.index[-24:]:
        found = model.predict(X.loc[[row] * len(prices)].assign(price=X.price[row] * prices))
        assert (np.diff(found, axis=0) <= 1e-6 * found[1:]).all()


@pytest.mark.parametrize("in_training", [True, False])
def test_a_driver_keeps_its_effect_beyond_ten_times_its_median(in_training):
    rng, X = np.random.default_rng(0), panel(117, "W", 12)
    is_past = (X.day < "2023").to_numpy()
    ratios = rng.choice([1, 2, 15], len(X), p=[0.7, 0.22, 0.08])
    ratios = np.where(is_past & (not in_training), np.minimum(ratios, 8), ratios)
    X["budget"] = rng.lognormal(7, 1, 12)[X.item] * ratios
    mean = np.linspace(100, 500, 12)[X.item] * ratios**0.6
    np.testing.assert_allclose(forecast(X, mean, is_past)[1], mean[~is_past], rtol=0.2)


def test_a_driver_that_drifts_carries_the_forecast_beyond_its_range():
    rng, X, month = np.random.default_rng(0), panel(72, "MS", 1), np.arange(72)
    X["staff"] = 50 * np.exp(rng.normal(np.where(month < 60, 0.02, 0.05), 0.04).cumsum())
    mean = 100 * X.staff.to_numpy()
    np.testing.assert_allclose(forecast(X, mean, month < 60)[1], mean[60:], rtol=0.1)


def test_prices_in_another_unit_are_named():
    X, mean, _ = priced()
    model, _ = forecast(X, mean, X.day < "2023", epochs=5)
    with pytest.warns(UserWarning, match="'price' is mostly over ten times"):
        model.predict(X[-48:].assign(price=100 * X.price))


@pytest.mark.parametrize(("levels", "direction"), [(None, 0), (0.9, -1), ([0.1, 0.9], 0)])
def test_prices_pairs_and_quantiles_are_saved_and_exported(levels, direction, tmp_path):
    X, mean, is_listed = priced()
    settings = {} if levels is None else {"loss": "quantile", "quantile": levels}
    settings |= {"monotonic_cst": {"price": direction}, "epochs": 5}
    model, _ = forecast(X, mean, is_listed & (X.day < "2023"), **settings)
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


@pytest.mark.parametrize("seed", range(8))
def test_weights_far_apart_do_not_break_a_short_panel(seed):
    rng, X = np.random.default_rng(seed), panel(3, "W", 14)
    X["price"] = 3.0**X.item * rng.choice([1, 0.9, 0.5], len(X))
    y, weights = rng.poisson(0.5, len(X)), rng.choice([0, 1e-8, 1, 5], len(X))
    model = TabularRegressor(**QUICK, epochs=2).fit(X, y, sample_weight=weights)
    assert np.isfinite(model.predict(X)).all()
