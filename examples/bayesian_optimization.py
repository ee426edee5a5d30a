"""Bayesian optimisation, with a SurrogateRegressor where a Gaussian process usually is.

It looks for the least value of Branin's function, which is 0.398 at three places. After a Latin
hypercube of runs, each next run is the candidate with the most expected improvement.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import norm, qmc

import pictures
from fusemlp.sklearn import SurrogateRegressor

LOW, HIGH, LEAST = np.array([-5, 0]), np.array([10, 15]), 5 / (4 * np.pi)


def branin(X: np.ndarray) -> np.ndarray:
    a, b = X.T
    valley = b - 5.1 * (a / (2 * np.pi)) ** 2 + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def expected_improvement(model: SurrogateRegressor, X: np.ndarray, best: float) -> np.ndarray:
    mean, std = model.predict(X, return_std=True)
    # Only the uncertainty about the function is worth a run, and not what is taken for noise.
    std = np.sqrt(np.maximum(std**2 - model.noise_**2, 1e-12))
    z = (best - mean) / std
    return std * (z * norm.cdf(z) + norm.pdf(z))


def main() -> None:
    args, rng = pictures.arguments(__doc__, "bayesian_optimization.png"), np.random.default_rng(0)
    first, runs = (6, 16) if args.quick else (12, 40)
    X = qmc.scale(qmc.LatinHypercube(2, seed=rng).random(first), LOW, HIGH)
    y, model = branin(X), SurrogateRegressor(random_state=0)
    while len(X) < runs:
        candidates = rng.uniform(LOW, HIGH, (10_000, 2))
        chosen = candidates[[expected_improvement(model.fit(X, y), candidates, y.min()).argmax()]]
        X, y = np.vstack([X, chosen]), np.append(y, branin(chosen))

    gaps = np.minimum.accumulate(y) - LEAST
    searches = branin(rng.uniform(LOW, HIGH, (1000 * runs, 2))).reshape(1000, runs)
    random_gaps = np.median(np.minimum.accumulate(searches, axis=1), axis=0) - LEAST
    print(f"above the least value, at first and at last: {gaps[first - 1]:.4f} {gaps[-1]:.4f}")
    print(f"the median random search: {random_gaps[-1]:.4f}")

    figure, (*maps, progress) = plt.subplots(1, 3, figsize=(11, 3.6))
    grid = np.stack(np.meshgrid(*np.linspace(LOW, HIGH, 100).T), axis=-1)
    mean, std = model.fit(X, y).predict(grid.reshape(-1, 2), return_std=True)
    shown = {"The surrogate, and the runs": mean, "Its standard deviation": std}
    for axes, (title, values) in zip(maps, shown.items(), strict=True):
        levels = np.geomspace(max(values.min(), values.max() / 1000), values.max(), 12)
        style = {"levels": levels, "norm": "log", "cmap": "Blues", "extend": "min"}
        filled = axes.contourf(grid[..., 0], grid[..., 1], values.reshape(100, 100), **style)
        figure.colorbar(filled, format="%.3g", ticks=levels[::2])
        axes.plot(*X[:first].T, "s", color=pictures.GREY, markersize=4)
        axes.plot(*X[first:].T, "o", color=pictures.ORANGE, markersize=4)
        axes.set(title=title)
    progress.semilogy(np.arange(runs) + 1, gaps, color=pictures.ORANGE, label="this search")
    progress.semilogy(np.arange(runs) + 1, random_gaps, color=pictures.GREY, label="random, median")
    progress.set(title="The best run so far", xlabel="runs", ylabel="above the least value")
    progress.legend()
    pictures.save(figure, args.out)


if __name__ == "__main__":
    main()
