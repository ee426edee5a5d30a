"""An autoencoder learns from unlabelled digits, and its frozen encoder then serves a classifier.

The classifier sees only a few labels. Its hidden layers stay as the autoencoder left them, and a
random encoder of the same shape shows what they are worth.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fusemlp as fm
import pictures

ENCODER = [
    fm.Dropout(0.2),
    fm.Dense(128, "identity", bias=False),
    fm.LayerNorm(),
    fm.Activation("relu"),
    fm.Dense(12, "tanh"),
]
LABELS = (20, 50, 100, 200, 500)


def accuracy_of_a_new_head(net: fm.MLP, X: np.ndarray, y: np.ndarray, test: tuple) -> float:
    classifier = net.with_output(fm.Categorical(10))
    classifier.fit(X, y, epochs=300, optimizer=fm.Adam(0.03), freeze=["hidden"], dropout_factor=0)
    assert (classifier.activations(X, layer=-1) == net.activations(X, layer=-1)).all()
    return classifier.score(*test)


def main() -> None:
    args = pictures.arguments(__doc__, "autoencoder.png")
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X / 16, y, test_size=500, random_state=0)

    # The output layer is the decoder: a probability for each pixel.
    autoencoder = fm.MLP(64, ENCODER, fm.Bernoulli(64), seed=0)
    optimizer = fm.Adam(fm.Cosine(0.01))
    autoencoder.fit(X, X, epochs=60 if args.quick else 400, batch_size=64, optimizer=optimizer)
    rebuilt = autoencoder.predict_proba(X_test)
    print(f"mean error of a rebuilt pixel: {abs(rebuilt - X_test).mean():.3f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), width_ratios=[3, 2])
    shown = [np.flatnonzero(y_test == digit)[0] for digit in range(10)]
    tiles = np.stack([X_test[shown], rebuilt[shown]]).reshape(2, 2, 5, 8, 8).swapaxes(0, 1)
    tiles = np.pad(tiles.reshape(4, 5, 8, 8), [(0, 0), (0, 0), (1, 1), (1, 1)])
    left.imshow(tiles.swapaxes(1, 2).reshape(40, 50), "gray_r")
    left.set_title("Test digits, and below each its rebuilding from 12 numbers")
    left.set_axis_off()

    untrained = fm.MLP(64, ENCODER, fm.Bernoulli(64), seed=0)
    for name, net in (("trained encoder", autoencoder), ("random encoder", untrained)):
        scores = [100 * accuracy_of_a_new_head(net, X[:n], y[:n], (X_test, y_test)) for n in LABELS]
        print(f"{name}: {', '.join(f'{score:.1f}%' for score in scores)}")
        right.semilogx(LABELS, scores, "o-", label=name)
    right.set(title="A new head on a frozen encoder", xlabel="labels", ylabel="test accuracy, %")
    right.set_xticks(LABELS, map(str, LABELS))
    right.minorticks_off()
    right.legend()
    pictures.save(figure, args.out)


if __name__ == "__main__":
    main()
