"""The look that the examples' pictures share."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

import fusemlp as fm

# From Okabe and Ito's palette, whose colours stay distinct with colour blindness.
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#777777"

plt.switch_backend("agg")
plt.rcParams.update(
    {
        "axes.prop_cycle": plt.cycler(color=[BLUE, ORANGE, GREEN]),
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlesize": 11,
        "figure.constrained_layout.use": True,
        "legend.fontsize": 9,
        "legend.frameon": False,
    }
)


def add_out(options: argparse.ArgumentParser, name: str) -> None:
    options.add_argument("--out", type=Path, default=name, help="the PNG (default: %(default)s)")


def arguments(description: str | None, name: str) -> argparse.Namespace:
    """The command line of an example that makes its own data."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--quick", action="store_true", help="train less")
    add_out(options, name)
    return options.parse_args()


def draw_validation_error(axes: Axes, history: fm.History) -> None:
    errors = 100 * np.array(history.validation_metrics["error"])
    best = history.best_epoch
    axes.semilogx(np.arange(history.epochs) + 1, errors)
    axes.plot(best + 1, errors[best], "o", label=f"kept: epoch {best + 1}, {errors[best]:.2f}%")
    axes.set(title="Validation error", xlabel="epoch", ylabel="%", ylim=(0, 6 * errors[best] + 0.1))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend()


def draw_filters(axes: Axes, weights: np.ndarray, columns: int) -> None:
    """Shows each column of a (784, units) matrix as an image, on its own scale about zero."""
    tiles = (weights / abs(weights).max(axis=0)).T.reshape(-1, columns, 28, 28)
    tiles = np.pad(tiles, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=np.nan)
    sheet = tiles.swapaxes(1, 2).reshape(-1, columns * 30)
    axes.imshow(sheet, plt.get_cmap("RdBu_r", 31), vmin=-1, vmax=1, interpolation="nearest")
    axes.set_axis_off()


def save(figure: Figure, path: Path) -> None:
    """Writes a PNG with a palette, which keeps it small."""
    figure.canvas.draw()
    image = Image.fromarray(np.asarray(figure.canvas.buffer_rgba())).convert("RGB")
    path.parent.mkdir(parents=True, exist_ok=True)
    image.quantize(256, Image.Quantize.MAXCOVERAGE).save(path, "png", optimize=True)
    print(f"picture: {path}")
