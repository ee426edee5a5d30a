"""One hidden layer fits a curve ever better as it widens, and then fits noise unless penalised."""

import time

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

import fusemlp as fm
import pictures

GRID = np.linspace(-1, 1, 512)[:, None]
WIDTHS = (3, 10, 100)
PENALTIES = {"no penalty": {}, "L1": {"l1": 1e-3}, "L2": {"l2": 1e-3}}


def wave(X: np.ndarray) -> np.ndarray:
    return np.sin(7 * X[:, 0]) * np.exp(-(X[:, 0] ** 2)) + X[:, 0] / 2


def arch(X: np.ndarray) -> np.ndarray:
    return np.sin(3 * X[:, 0])


def train(units: int, X: np.ndarray, y: np.ndarray, epochs: int, **penalty: float) -> fm.MLP:
    # These initial values spread the units' kinks over the inputs' range.
    hidden = fm.Dense(units, "relu", init=fm.Normal(2), bias=fm.Uniform(1.5))
    net = fm.MLP(1, [hidden], fm.Gaussian(init="zeros"), seed=0)
    net.fit(X, y, epochs=epochs, batch_size=32, optimizer=fm.Adam(fm.Cosine(0.02)), **penalty)
    return net


def report(axes: Axes, name: str, net: fm.MLP, truth: np.ndarray) -> None:
    """Prints and draws how far the network is from the true curve."""
    fitted = net.predict(GRID)
    error = np.sqrt(np.mean((fitted - truth) ** 2))
    print(f"{name}: RMS error {error:.4f}")
    axes.plot(GRID, truth, "--", color=pictures.GREY, linewidth=1, label="true curve")
    axes.plot(GRID, fitted, label="network")
    axes.set(title=f"{name}: RMS error {error:.3f}", xticks=[-1, 0, 1], yticks=[-1, 0, 1])


def main() -> None:
    args = pictures.arguments(__doc__, "approximation.png")
    epochs = 500 if args.quick else 2000
    figure, (top, bottom) = plt.subplots(2, 3, figsize=(11, 6), sharex=True, sharey="row")
    start = time.perf_counter()

    for axes, units in zip(top, WIDTHS, strict=True):
        report(axes, f"{units} units", train(units, GRID, wave(GRID), epochs), wave(GRID))

    X = np.linspace(-1, 1, 24)[:, None]
    y = arch(X) + np.random.default_rng(0).normal(0, 0.3, len(X))
    for axes, (name, penalty) in zip(bottom, PENALTIES.items(), strict=True):
        net = train(300, X, y, 10 * epochs, **penalty)
        report(axes, name, net, arch(GRID))
        axes.plot(X, y, ".", color=pictures.ORANGE, label="training rows")

    print(f"trained in {time.perf_counter() - start:.1f} s")
    top[0].set_ylabel("Widening, on exact data", size=11)
    bottom[0].set_ylabel(f"300 units, on {len(X)} noisy rows", size=11)
    bottom[0].legend()
    pictures.save(figure, args.out)


if __name__ == "__main__":
    main()
