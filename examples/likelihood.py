"""Why the cost is the negative log-likelihood (Deep Learning, section 6.2.2.2).

One output unit starts confidently wrong. Cross-entropy corrects it at once. Squared error barely
moves a saturated sigmoid, and never moves a linear unit that is clipped to [0, 1].
"""

import time

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

import fusemlp as fm
import pictures

# With a single input of 0, the linear output z is the bias.
X, y = np.zeros((1, 1)), np.ones(1)
START = -6.0


def sigmoid(z: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-z))


def clip(z: np.ndarray) -> np.ndarray:
    return z.clip(0, 1)


def squared_sigmoid(z: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    p = sigmoid(z)
    return (p - y) ** 2, 2 * (p - y) * p * (1 - p)


def squared_clip(z: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    p = clip(z)
    return (p - y) ** 2, 2 * (p - y) * (p == z)


# Each unit's output, and how it turns z into a probability.
UNITS = {
    "sigmoid, cross-entropy": (fm.Bernoulli(bias=START), sigmoid),
    "sigmoid, squared error": (fm.CustomCost(squared_sigmoid, bias=START), sigmoid),
    "clipped, squared error": (fm.CustomCost(squared_clip, bias=START), clip),
}


def train(name: str, steps: int) -> np.ndarray:
    """The probability of the right answer, at the start and after each step."""
    output, squash = UNITS[name]
    z = [START]

    def record(net: fm.MLP, history: fm.History) -> None:
        z.append(net.linear_outputs(X).item())

    net = fm.MLP(1, [], output, seed=0)
    net.fit(X, y, epochs=steps, optimizer=fm.SGD(0.5), callbacks=[record])
    return squash(np.array(z))


def draw(curves: dict[str, np.ndarray]) -> Figure:
    figure, (costs, slopes, training) = plt.subplots(1, 3, figsize=(11, 3.6))
    z = np.linspace(-7, 5, 500)[:, None]
    for name, (output, _) in UNITS.items():
        passes_z = fm.MLP(1, [], output, seed=0)
        passes_z.weights[0][:], passes_z.biases[0][:] = 1, 0
        costs.plot(z, [passes_z.loss(row[None], y) for row in z], label=name)
        slopes.plot(z, abs(passes_z.input_gradients(z, np.ones(len(z)))))
        training.plot(curves[name])
    for axes in (costs, slopes):
        axes.axvline(START, color=pictures.GREY, linestyle=":", linewidth=1)
        axes.set_xlabel("linear output z (dotted: the start)")
    costs.set_title("Cost, when the answer is 1")
    costs.legend()
    slopes.set_title("Size of its gradient")
    training.set(title="Probability given to the right answer", xlabel="step")
    return figure


def main() -> None:
    args = pictures.arguments(__doc__, "likelihood.png")
    steps = 500 if args.quick else 600
    start = time.perf_counter()
    curves = {name: train(name, steps) for name in UNITS}
    for name, curve in curves.items():
        right = curve > 0.5
        outcome = f"right after {right.argmax()}" if right.any() else f"still wrong after {steps}"
        print(f"{name}: {outcome} steps")
    print(f"trained in {time.perf_counter() - start:.1f} s")
    pictures.save(draw(curves), args.out)


if __name__ == "__main__":
    main()
