"""Tables of several series, and quick forecasts of them."""

import numpy as np
import pandas as pd

from fusemlp.sklearn import TabularRegressor

QUICK = {"n_members": 3, "random_state": 0, "n_jobs": 1, "time_column": "day"}


def panel(steps, frequency, series):
    days = pd.DataFrame({"day": pd.date_range("2021-01-01", periods=steps, freq=frequency)})
    return days.merge(pd.DataFrame({"item": range(series)}), how="cross")


def forecast(X, mean, is_past, seed=0, **settings):
    """Fits Poisson counts, and returns the model and its forecasts of the other rows."""
    y = np.random.default_rng(seed).poisson(mean)
    model = TabularRegressor(**QUICK, **settings).fit(X[is_past], y[is_past])
    return model, model.predict(X[~is_past])
