"""The record of losses, metrics and settings that `fit` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from . import _checks


@dataclass
class History:
    """The record of one `fit` call. Each list has an entry for each epoch.

    Attributes
    ----------
    loss : list of float
        The running mean of the training cost in each epoch, with dropout and without penalties.
    validation_loss : list of float
        The loss on the validation set. The list is empty if there was no such set.
    metrics, validation_metrics : dict of lists
        The values of each metric, by its name, measured at the end of each epoch.
    learning_rate : list of float
        The rate of each epoch's last step. BFGS and LBFGS record the line search's step length.
    seconds : list of float
        The time from the start of the call to the end of each epoch.
    best_epoch : int or None
        Under early stopping or without `epochs`, the index in these lists of the epoch whose
        weights were kept.
    stopped_by : str
        "epochs", "early_stopping", "callback", "time_limit" or "divergence"; or "converged", when
        BFGS or LBFGS finds that no step lowers the cost.
    settings : dict
        The settings that the call was given or chose: the limit on `epochs`, `batch_size`,
        `optimizer`, `weight_decay`, `average` and `validation_rows`. Any rows that it left out are
        listed as `outliers`. If targets are scaled, `target_scale` lists each one's divisor.
    """

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    validation_metrics: dict[str, list[float]] = field(default_factory=dict)
    learning_rate: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    best_epoch: int | None = None
    stopped_by: str = "epochs"
    settings: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def epochs(self) -> int:
        """The number of epochs that the call ran."""
        return len(self.loss)

    def curves(self, name: str) -> tuple[list[float], list[float]]:
        """Returns the training and validation curves of "loss" or a metric. Either may be empty."""
        if name == "loss":
            return self.loss, self.validation_loss
        return self.metrics.get(name, []), self.validation_metrics.get(name, [])

    def latest(self, name: str) -> float:
        """Returns the last value of "loss" or a metric, on the validation set if there is one."""
        training, validation = self.curves(name)
        if not (validation or training):
            raise KeyError(f"No value of {name!r} was recorded. Name metrics in fit's metrics=.")
        return (validation or training)[-1]

    def _extend(self, later: History) -> None:
        for name in ("loss", "validation_loss", "learning_rate", "seconds"):
            getattr(self, name).extend(getattr(later, name))
        for curves, more in (
            (self.metrics, later.metrics),
            (self.validation_metrics, later.validation_metrics),
        ):
            for name, values in more.items():
                curves.setdefault(name, []).extend(values)

    def plot(self) -> Any:
        """Draws the loss and each metric against the epoch, and returns the matplotlib figure."""
        pyplot = _checks.optional_module("matplotlib.pyplot", "plot")
        names = ["loss", *{**self.metrics, **self.validation_metrics}]
        figure, panels = pyplot.subplots(
            1, len(names), figsize=(4.5 * len(names), 3.4), squeeze=False, layout="constrained"
        )
        for name, axes in zip(names, panels[0], strict=True):
            for label, color, curve in zip(
                ("training", "validation"), ("C0", "C1"), self.curves(name), strict=True
            ):
                if curve:
                    marker = "." if len(curve) < 30 else None
                    axes.plot(range(1, len(curve) + 1), curve, color, marker=marker, label=label)
            if self.best_epoch is not None:
                axes.axvline(self.best_epoch + 1, color="gray", linestyle=":", label="best epoch")
            axes.set_xlabel("epoch")
            axes.set_ylabel(name, parse_math=False)
            axes.xaxis.get_major_locator().set_params(integer=True)
            axes.legend()
        return figure

    def __repr__(self) -> str:
        last = {"loss": self.loss, "validation_loss": self.validation_loss}
        values = "".join(f", {name}={curve[-1]:.4g}" for name, curve in last.items() if curve)
        return f"History(epochs={self.epochs}{values}, stopped_by={self.stopped_by!r})"
