"""Early stopping and checkpoints, which act after each epoch of `fit`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from . import _checks
from ._io import destination
from .history import History
from .metrics import Metric

# A callback is called with the network and the history. Training stops if it returns True.
# One whose attribute `needs_noise` is False spares `fit` an estimate of the noise in each epoch.
Callback: TypeAlias = Callable[[Any, History], object]


@dataclass(frozen=True)
class EarlyStopping:
    """Stops when the validation value stops improving, and restores the best epoch's weights.

    The weights are restored however training ends.

    Parameters
    ----------
    monitor : str or function
        The value to watch on the validation set: "loss" or a metric.
    patience : int
        Training stops after this many epochs in a row without an improvement.
    min_delta : float
        An improvement must beat the best value by more than this.
    higher_is_better : bool, optional
        The direction of improvement. It is needed only if `monitor` is a function.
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
