"""The Deep Learning Tutorials' logistic regression on MNIST, which has nothing random in it.

The published errors are 7.500% on the validation set and 7.4896% on the test set.
"""

import time

import fusemlp as fm
import mnist_data

BATCH_SIZE = 600


def whole_batches(data: mnist_data.Split) -> mnist_data.Split:
    """The tutorials leave out a short last batch, in scoring as in training."""
    X, y = data
    rows = len(X) - len(X) % BATCH_SIZE
    return X[:rows], y[:rows]


def main() -> None:
    options = mnist_data.parser(__doc__, epochs=73)
    options.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    args = options.parse_args()
    training, test = mnist_data.load(args.data, divisor=256)
    training, validation, test = map(whole_batches, (*mnist_data.hold_out(training), test))

    net = fm.MLP(784, [], fm.Categorical(10, init="zeros"), dtype=args.dtype)
    start = time.perf_counter()
    history = net.fit(
        *training, epochs=args.epochs, batch_size=BATCH_SIZE, optimizer=fm.SGD(0.13), shuffle=False
    )

    print(f"trained {history.epochs} epochs in {time.perf_counter() - start:.1f} s")
    for name, (X, y) in {"validation": validation, "test": test}.items():
        wrong = net.predict(X) != y
        print(f"{name} errors: {wrong.sum()} of {len(y)} ({wrong.mean():.4%})")


if __name__ == "__main__":
    main()
