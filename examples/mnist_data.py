"""Loads MNIST, the handwritten digits of Yann LeCun, Corinna Cortes and Christopher Burges."""

import argparse
import gzip
from pathlib import Path

import numpy as np

import fusemlp as fm

# Pixels, (rows, 784), and labels.
Split = tuple[np.ndarray, np.ndarray]

FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


def parser(description: str | None, epochs: int) -> argparse.ArgumentParser:
    """The options that every MNIST example takes."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument(
        "--data",
        type=_folder,
        help="the folder of MNIST's four .gz files (default: fetch the set from OpenML)",
    )
    options.add_argument("--epochs", type=int, default=epochs, help="(default: %(default)s)")
    return options


def _folder(text: str) -> Path:
    if missing := [name for name in FILES if not Path(text, name).is_file()]:
        raise argparse.ArgumentTypeError(f"{text} has no {', '.join(missing)}")
    return Path(text)


def read_idx(path: Path) -> np.ndarray:
    """An IDX file holds 0, 0, a type code, a count of axes, each one's length, then the values."""
    raw = gzip.decompress(path.read_bytes())
    if raw[:3] != b"\0\0\x08":
        raise ValueError(f"{path} is not an IDX file of unsigned bytes.")
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def load(folder: Path | None, divisor: int = 255) -> tuple[Split, Split]:
    """The training and test sets, in file order, with the pixels divided by `divisor`."""
    if folder is None:
        from sklearn.datasets import fetch_openml

        X, y = fetch_openml(
            "mnist_784", version=1, return_X_y=True, as_frame=False, parser="liac-arff"
        )
        arrays = [X[:-10_000], y[:-10_000], X[-10_000:], y[-10_000:]]
    else:
        arrays = [read_idx(folder / name) for name in FILES]
    training, test = (
        (images.reshape(-1, 784).astype(np.float32) / divisor, labels.astype(np.int64))
        for images, labels in (arrays[:2], arrays[2:])
    )
    return training, test


def hold_out(data: Split) -> tuple[Split, Split]:
    """Keeps the last sixth for validation: 10,000 of the 60,000 training rows."""
    X, y = data
    cut = len(X) * 5 // 6
    return (X[:cut], y[:cut]), (X[cut:], y[cut:])


def report(net: fm.MLP, history: fm.History, validation: Split, test: Split) -> None:
    print(f"trained {history.epochs} epochs in {history.seconds[-1]:.1f} s")
    print(f"best epoch: {history.best_epoch + 1}")
    print(f"validation error: {1 - net.score(*validation):.2%}")
    print(f"test error: {1 - net.score(*test):.2%}")
