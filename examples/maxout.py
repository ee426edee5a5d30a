"""The MNIST network of "Maxout Networks" (Goodfellow and others, 2013), to the end of stage one.

The paper's 0.94% test error comes after a second stage, which adds the validation rows.
"""

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

import fusemlp as fm
import mnist_data
import pictures

UNITS, PIECES = 240, 5


def build(seed: int) -> fm.MLP:
    small = fm.Uniform(0.005)
    hidden = [
        fm.Dropout(0.2, rescale=False),
        fm.Maxout(UNITS, PIECES, init=small),
        fm.Dropout(0.5),
        fm.Maxout(UNITS, PIECES, init=small),
        fm.Dropout(0.5),
    ]
    return fm.MLP(784, hidden, fm.Categorical(10, init=small), seed=seed)


def draw(net: fm.MLP, history: fm.History) -> Figure:
    figure, (curve, filters) = plt.subplots(1, 2, figsize=(10, 3.6), width_ratios=[2, 3])
    pictures.draw_validation_error(curve, history)
    pieces = net.weights[0].reshape(784, PIECES, UNITS)[:, :, :10]
    pictures.draw_filters(filters, pieces.reshape(784, -1), columns=10)
    filters.set_title("The first 10 units: each column is one unit's 5 pieces")
    return figure


def main() -> None:
    options = mnist_data.parser(__doc__, epochs=1000)
    options.add_argument("--seed", type=int, default=0)
    pictures.add_out(options, "maxout.png")
    args = options.parse_args()
    training, test = mnist_data.load(args.data)
    training, validation = mnist_data.hold_out(training)

    net = build(args.seed)
    history = net.fit(
        *training,
        epochs=args.epochs,
        batch_size=100,
        optimizer=fm.SGD(fm.Exponential(0.1, 1 / 1.000004), momentum=fm.Ramp(0.5, 0.7, epochs=250)),
        max_norm=1.9365,
        validation=validation,
        early_stopping=fm.EarlyStopping("error", patience=100),
    )
    mnist_data.report(net, history, validation, test)
    pictures.save(draw(net, history), args.out)


if __name__ == "__main__":
    main()
