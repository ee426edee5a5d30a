"""The Deep Learning Tutorials' MLP on MNIST: 500 tanh units, published at 1.65% test error."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

import fusemlp as fm
import mnist_data
import pictures


class Patience:
    """The tutorials' rule for stopping, as a callback.

    Training gets 10,000 updates. A validation error below 0.995 of the best raises that to twice
    the updates so far.
    """

    def __init__(self) -> None:
        self.updates = 10_000

    def __call__(self, net: fm.MLP, history: fm.History) -> bool:
        *earlier, error = history.validation_metrics["error"]
        if error < 0.995 * min(earlier, default=np.inf):
            self.updates = max(self.updates, 2 * net.steps_trained)
        return net.steps_trained >= self.updates


def draw(net: fm.MLP, history: fm.History) -> Figure:
    figure, (curve, filters) = plt.subplots(1, 2, figsize=(10, 4), width_ratios=[2, 3])
    pictures.draw_validation_error(curve, history)
    strongest = np.argsort(-np.linalg.norm(net.weights[1], axis=1))[:60]
    pictures.draw_filters(filters, net.weights[0][:, strongest], columns=10)
    filters.set_title("Filters of the 60 units with the largest output weights")
    return figure


def main() -> None:
    options = mnist_data.parser(__doc__, epochs=1000)
    options.add_argument("--seed", type=int, default=0)
    pictures.add_out(options, "tutorial_mlp.png")
    args = options.parse_args()
    training, test = mnist_data.load(args.data, divisor=256)
    training, validation = mnist_data.hold_out(training)

    net = fm.MLP(784, [fm.Dense(500, "tanh")], fm.Categorical(10, init="zeros"), seed=args.seed)
    history = net.fit(
        *training,
        epochs=args.epochs,
        batch_size=20,
        optimizer=fm.SGD(0.01),
        l2=1e-4,
        shuffle=False,
        validation=validation,
        # EarlyStopping only keeps the best epoch's weights here. Patience decides when to stop.
        early_stopping=fm.EarlyStopping("error", patience=args.epochs),
        callbacks=[Patience()],
    )
    mnist_data.report(net, history, validation, test)
    pictures.save(draw(net, history), args.out)


if __name__ == "__main__":
    main()
