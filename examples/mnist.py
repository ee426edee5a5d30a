"""Trains a classifier of MNIST's digits to over 98% test accuracy."""

import time

import fusemlp as fm
import mnist_data


def main() -> None:
    options = mnist_data.parser(__doc__, epochs=10)
    options.add_argument("--seed", type=int, default=0)
    args = options.parse_args()
    training, test = mnist_data.load(args.data)

    output = fm.Categorical(10, label_smoothing=0.1)
    net = fm.MLP(784, [fm.Dropout(0.2), 512, 256], output, seed=args.seed)
    optimizer = fm.Adam(fm.Cosine(0.002, warmup=0.05))
    start = time.perf_counter()
    history = net.fit(*training, epochs=args.epochs, batch_size=128, optimizer=optimizer)

    print(net)
    print(f"trained {history.epochs} epochs in {time.perf_counter() - start:.1f} s")
    print(f"test accuracy: {net.score(*test):.2%}")


if __name__ == "__main__":
    main()
