"""Code that `fit` runs after each epoch."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from . import _checks
from ._container import destination
from ._core import Array
from .history import History
from .metrics import HIGHER_IS_BETTER, Metric, name_of

if TYPE_CHECKING:
    from .network import MLP

# callback(net, history). Training stops if it returns True.
Callback: TypeAlias = Callable[["MLP", History], object]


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


def badness(history: History, monitor: Metric, higher_is_better: bool | None = None) -> float:
    """The monitored value after the last epoch, signed so that lower is better."""
    if higher_is_better is None:
        higher_is_better = isinstance(monitor, str) and monitor in HIGHER_IS_BETTER
    value = history.latest(name_of(monitor))
    return math.inf if math.isnan(value) else -value if higher_is_better else value


class BestWeights:
    """Carries out an EarlyStopping for one fit."""

    def __init__(self, rule: EarlyStopping, net: MLP) -> None:
        self._rule = rule
        self._state = net._state
        self._best = self._to_beat = math.inf
        self._waited = 0
        self._kept: Array | None = None
        self._kept_lead: Array | None = None

    def is_stalled(self, history: History) -> bool:
        value = badness(history, self._rule.monitor, self._rule.higher_is_better)
        if value < self._best:
            self._best, self._kept = value, self._state.parameters.copy()
            self._kept_lead = self._state.lead
            history.best_epoch = history.epochs - 1
        self._waited += 1
        if value < self._to_beat:
            self._to_beat, self._waited = value - self._rule.min_delta, 0
        return self._waited >= self._rule.patience

    def restore(self) -> bool:
        """Returns whether there was an epoch to go back to."""
        if self._kept is not None:
            self._state.parameters[:] = self._kept
            self._state.lead = self._kept_lead
        return self._kept is not None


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

    def __call__(self, net: MLP, history: History) -> None:
        if net.epochs_trained % self.every == 0:
            net.save(self.path)
