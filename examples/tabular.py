"""Fits a raw table with no tuning, and draws its intervals and the columns that matter."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.inspection import permutation_importance
from sklearn.model_selection import train_test_split

from fusemlp.sklearn import TabularRegressor


def made_up_rentals(rows: int) -> pd.DataFrame:
    """Hourly bicycle rentals, with text, dates, gaps and a column of IDs."""
    rng = np.random.default_rng(0)
    time = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(8760, size=rows), "h")
    sky = rng.choice(["clear", "cloud", "rain"], rows)
    warmth = 11 - 9 * np.cos(time.day_of_year / 58) + rng.normal(0, 4, rows)
    rush = sum(np.exp(-((time.hour - peak) ** 2) / 6) for peak in (8, 17))
    rate = (20 + 150 * rush) * np.where(sky == "rain", 0.4, 1) * np.exp(warmth / 30)
    return pd.DataFrame(
        {
            "record": [f"R{row}" for row in range(rows)],
            "time": time,
            "sky": sky,
            "temperature": np.where(rng.random(rows) < 0.05, np.nan, warmth),
            "wind": np.where(rng.random(rows) < 0.05, "?", rng.gamma(2, 3, rows).round(1)),
            "rentals": rng.poisson(rate * rng.gamma(60, 1 / 60, rows)),
        }
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--csv", help="your own table; the default is a made-up one")
parser.add_argument("--target", default="rentals")
parser.add_argument("--rows", type=int, default=6000, help="of the made-up table")
parser.add_argument("--out", default="tabular.png")
args = parser.parse_args()

X = pd.read_csv(args.csv) if args.csv else made_up_rentals(args.rows)
y = X.pop(args.target).to_numpy()
X, X_test, y, y_test = train_test_split(X, y, random_state=0)

model = TabularRegressor(random_state=0).fit(X, y)
predicted = model.predict(X_test)
low, high = model.predict_interval(X_test, 0.9).T
covered = np.mean((low <= y_test) & (y_test <= high))
importance = permutation_importance(model, X_test, y_test, n_repeats=3, random_state=0)
drops = pd.Series(importance.importances_mean, X.columns).sort_values()
print(f"R squared {model.score(X_test, y_test):.3f}; the 90% intervals cover {covered:.1%}")
print(f"The most important column is {drops.index[-1]}")

plt.rcParams["text.parse_math"] = False
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
shown = np.argsort(predicted)[:: max(1, len(predicted) // 120)]
places = range(len(shown))
left.vlines(places, low[shown], high[shown], "lightsteelblue", label="90% interval")
left.plot(places, predicted[shown], label="prediction")
left.plot(places, y_test[shown], "k.", markersize=3, label="truth")
left.set(xlabel="test rows, in order of prediction", ylabel=args.target)
left.legend()
right.barh(drops.index, drops)
right.set(xlabel="fall in R squared when the column is shuffled")
figure.savefig(args.out, dpi=90)
