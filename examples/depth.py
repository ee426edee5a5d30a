"""Why depth helps: each layer can fold its input (Deep Learning, section 6.4.1).

Two absolute-value units fold the plane in four, so each such layer multiplies the number of linear
regions by four. Trained on a repeating pattern, deep networks beat a wide one of the same size.
"""

import time

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

import fusemlp as fm
import pictures

SIDE = 256
CENTRES = (2 * np.arange(SIDE) + 1) / SIDE - 1
PLANE = np.stack(np.meshgrid(CENTRES, CENTRES), axis=-1).reshape(-1, 2)
# Each has 865 to 901 parameters, the shallow one the most.
SHAPES = ([225], [27, 27], [16, 16, 16, 16])


def folding_network(layers: int) -> fm.MLP:
    """Each layer after the first stretches the folded square, [0, 1], back over [-1, 1]."""
    first = fm.Dense(2, "abs", init=np.eye(2))
    later = fm.Dense(2, "abs", init=2 * np.eye(2), bias=-1)
    return fm.MLP(2, [first] + [later] * (layers - 1), fm.Gaussian(init=[[2], [1]]))


def linear_regions(net: fm.MLP) -> np.ndarray:
    """Numbers each point of the plane by which side of its fold every unit is on."""
    inputs = [PLANE, *net.activations(PLANE)]
    affines = zip(inputs[:-1], net.weights[:-1], net.biases[:-1], strict=True)
    sides = np.hstack([x @ W + b > 0 for x, W, b in affines])
    return np.unique(sides @ 2 ** np.arange(sides.shape[1]), return_inverse=True)[1]


def pattern(X: np.ndarray) -> np.ndarray:
    """A checkerboard of 8 x 8 squares."""
    return np.floor(4 * X).sum(axis=1) % 2


def train(widths: list[int], seed: int, epochs: int) -> fm.MLP:
    X = np.random.default_rng(0).uniform(-1, 1, (10_000, 2))
    hidden = [fm.Dense(units, "abs", bias=fm.Uniform(0.5)) for units in widths]
    net = fm.MLP(2, hidden, fm.Bernoulli(), seed=seed)
    net.fit(X, pattern(X), epochs=epochs, batch_size=64, optimizer=fm.Adam(fm.Cosine(0.01)))
    return net


def draw(axes: Axes, title: str, values: np.ndarray) -> None:
    colors = plt.get_cmap("RdBu_r", 15)
    image = values.reshape(SIDE, SIDE)
    axes.imshow(image, colors, vmin=-0.2, vmax=1.2, origin="lower", interpolation="nearest")
    axes.set_title(title, size=10)
    axes.set_axis_off()


def main() -> None:
    args = pictures.arguments(__doc__, "depth.png")
    seeds, epochs = (1, 100) if args.quick else (5, 300)
    figure, (top, bottom) = plt.subplots(2, 4, figsize=(11, 6.2))
    start = time.perf_counter()

    for layers, axes in enumerate(top):
        net = folding_network(layers + 1)
        regions = linear_regions(net).reshape(SIDE, SIDE)
        title = f"folded by depth {layers + 1}: {regions.max() + 1} linear regions"
        print(title)
        draw(axes, title, net.predict(PLANE) / 3)
        for axis, lines in enumerate([axes.axhline, axes.axvline]):
            for edge in np.flatnonzero(np.diff(regions, axis=axis).any(axis=1 - axis)):
                lines(edge + 0.5, color="black", linewidth=0.7)

    draw(bottom[0], "the pattern to learn", pattern(PLANE))
    for axes, widths in zip(bottom[1:], SHAPES, strict=True):
        nets = [train(widths, seed, epochs) for seed in range(seeds)]
        errors = [1 - net.score(PLANE, pattern(PLANE)) for net in nets]
        middle = np.argsort(errors)[seeds // 2]
        size = sum(array.size for array in nets[0].parameters.values())
        name = f"depth {len(widths)}, width {widths[0]}"
        spread = f"{min(errors):.1%} to {max(errors):.1%}"
        print(f"{name}: {size} parameters, median error {errors[middle]:.1%} ({spread})")
        title = f"{name}\n{size} parameters, {errors[middle]:.1%} wrong"
        draw(axes, title, nets[middle].predict_proba(PLANE))

    print(f"trained in {time.perf_counter() - start:.1f} s")
    pictures.save(figure, args.out)


if __name__ == "__main__":
    main()
