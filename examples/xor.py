"""XOR, which no linear model can learn and two ReLUs can (Deep Learning, section 6.1)."""

import time

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import fusemlp as fm
import pictures
from pictures import BLUE, GREEN, GREY, ORANGE

X = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
y = np.array([0, 1, 1, 0])


def train(hidden: list[fm.Dense], seed: int = 0) -> tuple[fm.MLP, np.ndarray]:
    """Gradient descent on all four rows. Returns the network and each step's mean squared error."""
    net = fm.MLP(2, hidden, fm.Gaussian(), seed=seed, dtype="float64")
    history = net.fit(X, y, epochs=1000, batch_size=4, optimizer=fm.SGD(0.2))
    return net, 2 * np.array(history.loss)


def exact_network() -> fm.MLP:
    hidden = fm.Dense(2, "relu", init=[[1, 1], [1, 1]], bias=[0, -1])
    return fm.MLP(2, [hidden], fm.Gaussian(init=[[1], [-2]], bias=0))


def show(label: str, values: np.ndarray) -> None:
    print(f"{label}: {' '.join(f'{value:z.4f}' for value in values)}")


def draw_space(axes: Axes, points: np.ndarray, grid: np.ndarray, outputs: np.ndarray) -> None:
    """Shades where the output rounds to 0 and to 1, under the four points."""
    axes.contourf(*grid.T, outputs.T, [-99, 0.5, 99], colors=[BLUE, ORANGE], alpha=0.15)
    for point, target in zip(points, y, strict=True):
        axes.plot(*point, "o", markersize=20, color=ORANGE if target else BLUE)
        axes.text(*point, target, color="white", weight="bold", ha="center", va="center_baseline")
    axes.set(xticks=np.unique(points[:, 0]), yticks=[0, 1])


def draw(net: fm.MLP, solved: list[np.ndarray], stuck: list[np.ndarray]) -> Figure:
    figure, (inputs, hidden, descent) = plt.subplots(1, 3, figsize=(11, 3.6))
    side = np.linspace(-0.3, 1.3, 200)
    grid = np.stack(np.meshgrid(side, side), axis=-1)
    draw_space(inputs, X, grid, net.predict(grid.reshape(-1, 2)).reshape(200, 200))
    inputs.set(title="Input space: no line parts the classes", xlabel="$x_1$", ylabel="$x_2$")
    grid = grid * [2, 1]
    draw_space(hidden, net.activations(X)[0], grid, grid @ net.weights[1][:, 0] + net.biases[1])
    hidden.set(title="Hidden space: a line parts them", xlabel="$h_1$", ylabel="$h_2$")
    for name, curves, color in [("stuck", stuck, GREY), ("solved", solved, GREEN)]:
        for curve in curves:
            descent.semilogx(np.arange(len(curve)) + 1, curve, color=color, linewidth=0.8)
        descent.plot([], color=color, label=f"{name}: {len(curves)} seeds")
    descent.set(title="Gradient descent with two ReLUs", xlabel="step", ylabel="mean squared error")
    descent.set_ylim(-0.02, 0.6)
    descent.legend()
    return figure


def main() -> None:
    args = pictures.arguments(__doc__, "xor.png")
    start = time.perf_counter()

    design = np.column_stack([X, np.ones(4)])
    show("normal equations, w and b", np.linalg.solve(design.T @ design, design.T @ y))
    linear, _ = train([])
    show("trained linear model, w and b", np.append(linear.weights[0], linear.biases[0]))
    stacked, _ = train([fm.Dense(4, "identity"), fm.Dense(4, "identity")])
    show("three linear layers predict", stacked.predict(X))
    exact = exact_network()
    show("the exact network predicts", exact.predict(X))

    curves = [train([fm.Dense(2, "relu")], seed)[1] for seed in range(12 if args.quick else 40)]
    solved = [curve for curve in curves if curve[-1] < 0.01]
    stuck = [curve for curve in curves if curve[-1] >= 0.01]
    print(f"seeds that solve it: {len(solved)} of {len(curves)}")
    print(f"trained in {time.perf_counter() - start:.1f} s")
    pictures.save(draw(exact, solved, stuck), args.out)


if __name__ == "__main__":
    main()
