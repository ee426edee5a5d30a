"""Fits a raw table with no tuning, and draws its intervals, its errors and what drives it."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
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
            "temperature": np.where(rng.random(rows) < 0.05, np.nan, warmth.to_numpy().round(1)),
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
shares = pd.Series(model.feature_importances_, X.columns).sort_values()
print(f"R squared {model.score(X_test, y_test):.3f}, and {model.held_out_score_:.3f} held out")
print(f"The 90% intervals cover {covered:.1%}. The most important column is {shares.index[-1]}")

plt.rcParams["text.parse_math"] = False
figure, axes = plt.subplots(2, 2, figsize=(10, 7), layout="constrained")
intervals, held_out, importances, one_row = axes.flat
shown = np.argsort(predicted)[:: max(1, len(predicted) // 120)]
places = range(len(shown))
intervals.vlines(places, low[shown], high[shown], "lightsteelblue", label="90% interval")
intervals.plot(places, predicted[shown], label="prediction")
intervals.plot(places, y_test[shown], "k.", markersize=3, label="truth")
intervals.set(xlabel="test rows, in order of prediction", ylabel=args.target)
intervals.legend()

held_out.plot(model.held_out_predictions_, y, ".", markersize=2, alpha=0.4)
held_out.axline((y.mean(), y.mean()), slope=1, color="k", linewidth=0.8)
held_out.set(
    xlabel=f"held-out prediction (R squared {model.held_out_score_:.2f})", ylabel=args.target
)

importances.barh(shares.index, shares)
importances.set(xlabel="importance: share of the error that shuffling adds")

row = predicted.argmax()
parts = pd.Series(model.explain(X_test.iloc[[row]])[0], X.columns)[shares.index]
labels = [f"{name} = {str(X_test[name].iloc[row])[:13]}" for name in parts.index]
one_row.barh(labels, parts, color=np.where(parts > 0, "tab:red", "tab:blue"))
one_row.set(xlabel=f"why one row gets {predicted[row]:.0f}, and not {model.expected_value_:.0f}")
figure.savefig(args.out, dpi=90)
