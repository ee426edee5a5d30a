"""Code that `fit` runs after each epoch."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from . import _checks
from ._io import destination
from .history import History
from .metrics import Metric

# callback(net, history). Training stops if it returns True.
Callback: TypeAlias = Callable[[Any, History], object]


@dataclass(frozen=True)
class EarlyStopping:
    """Stops when progress stalls, and restores the best epoch's weights however training ends.

    Parameters
    ----------
    monitor : str or function
        "loss" or a metric, on the validation set.
    patience : int
        The epochs in a row that may fail to better the best value by more than `min_delta`.
    min_delta : float
    higher_is_better : bool, optional
        Known for the built-in metrics. A function needs it.
    """

    monitor: Metric = "loss"
    patience: int = 10
    min_delta: float = 0.0
    higher_is_better: bool | None = None

    def __post_init__(self) -> None:
        _checks.whole("patience", self.patience)
        _checks.number("min_delta", self.min_delta, least=0)
        if self.higher_is_better is not None:
            _checks.flag("higher_is_better", self.higher_is_better)
        elif callable(self.monitor):
            raise ValueError("To monitor a function, set higher_is_better to True or False.")


@dataclass(frozen=True)
class Checkpoint:
    """A callback that saves the model, with its optimizer's state, after each `every` epochs.

    Epochs are counted over all of the model's fits.
    """

    path: str | os.PathLike[str]
    every: int = 1

    def __post_init__(self) -> None:
        _checks.whole("every", self.every)
        destination(self.path)

    def __call__(self, net: Any, history: History) -> None:
        if net.epochs_trained % self.every == 0:
            net.save(self.path)
