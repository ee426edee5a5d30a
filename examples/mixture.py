"""A mixture density network beside a single Gaussian, where an input has up to three right answers.

The data come from x = y + 0.3 sin(2 pi y) + noise, and the task is to recover y from x.
"""

import time

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

import fusemlp as fm
import pictures

OUTPUTS = {"one Gaussian": fm.Gaussian(learn_scale=True), "mixture of three": fm.Mixture(3)}
NOISE = 0.03


def forward(y: np.ndarray) -> np.ndarray:
    return y + 0.3 * np.sin(2 * np.pi * y)


def make_data(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    y = rng.uniform(0, 1, rows)
    return (forward(y) + rng.normal(0, NOISE, rows))[:, None], y


def draw(axes: Axes, title: str, X: np.ndarray, y: np.ndarray, color: str) -> None:
    axes.plot(X, y, ".", color=color, markersize=2.5, markeredgewidth=0)
    axes.set(title=title, xlabel="x", xlim=(-0.1, 1.1), ylim=(-0.15, 1.15))


def main() -> None:
    args = pictures.arguments(__doc__, "mixture.png")
    epochs = 100 if args.quick else 500
    (X, y), (X_test, y_test) = make_data(3000, seed=0), make_data(3000, seed=1)
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.8), sharey=True)
    draw(panels[0], "Test data", X_test, y_test, pictures.GREY)
    panels[0].set_ylabel("y")
    start = time.perf_counter()

    for axes, (name, output) in zip(panels[1:], OUTPUTS.items(), strict=True):
        net = fm.MLP(1, [fm.Dense(32, "tanh"), fm.Dense(32, "tanh")], output, seed=0)
        net.fit(X, y, epochs=epochs, batch_size=64, optimizer=fm.Adam(fm.Cosine(0.01)))
        samples = net.predict_distribution(X_test).sample(seed=0)
        valid = np.mean(abs(forward(samples) - X_test[:, 0]) < 3 * NOISE)
        loss = net.loss(X_test, y_test)
        print(f"{name}: test loss {loss:.3f}, {valid:.1%} of samples are right answers")
        draw(axes, f"Samples from {name}: loss {loss:.2f}", X_test, samples, pictures.BLUE)
        line = np.linspace(0, 1, 200)[:, None]
        axes.plot(line, net.predict(line), color=pictures.ORANGE, label="predicted mean")
        axes.legend(loc="upper left")

    print(f"trained in {time.perf_counter() - start:.1f} s")
    pictures.save(figure, args.out)


if __name__ == "__main__":
    main()
