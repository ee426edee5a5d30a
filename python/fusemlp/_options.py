"""The settings of one `fit` call, checked before anything changes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from . import _checks
from .callbacks import Callback, EarlyStopping
from .metrics import Metric
from .optimizers import Optimizer
from .schedules import OnPlateau, Schedule, Setting, checked


def _listed(name: str, given: Any) -> list[Any]:
    if given is None:
        return []
    if isinstance(given, str | EarlyStopping) or callable(given):
        return [given]
    if not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a list, not {given!r}.")
    return list(given)


@dataclass
class Options:
    """`MLP.fit` documents these, but for `dropout_factor`, which multiplies every dropout rate."""

    epochs: int
    batch_size: int
    optimizer: Optimizer
    l1: float = 0.0
    l2: float = 0.0
    weight_decay: Setting = 0.0
    clip_norm: float | None = None
    max_norm: float | None = None
    average: float | None = None
    shuffle: bool = True
    metrics: Sequence[Metric] = ()
    early_stopping: EarlyStopping | bool | None = None
    callbacks: Sequence[Callback] = ()
    time_limit: float | None = None
    progress: bool | None = None
    dropout_factor: Setting = 1.0

    def __post_init__(self) -> None:
        self.epochs = _checks.whole("epochs", self.epochs)
        self.batch_size = _checks.whole("batch_size", self.batch_size)
        if not isinstance(self.optimizer, Optimizer):
            raise TypeError(f"optimizer must be an SGD or an Adam, not {self.optimizer!r}.")
        self.l1 = _checks.number("l1", self.l1, least=0)
        self.l2 = _checks.number("l2", self.l2, least=0)
        self.weight_decay = checked("weight_decay", self.weight_decay, least=0)
        for name in ("clip_norm", "max_norm", "time_limit"):
            if getattr(self, name) is not None:
                setattr(self, name, _checks.number(name, getattr(self, name), above=0))
        if self.average is not None:
            self.average = _checks.number("average", self.average, above=0, below=1)
        self.shuffle = _checks.flag("shuffle", self.shuffle)
        if self.progress is not None:
            self.progress = _checks.flag("progress", self.progress)
        self.metrics = _listed("metrics", self.metrics)
        self.callbacks = _listed("callbacks", self.callbacks)
        for callback in self.callbacks:
            if isinstance(callback, EarlyStopping):
                raise TypeError("Pass an EarlyStopping as early_stopping=, not in callbacks.")
            if not callable(callback):
                raise TypeError(f"A callback must be a function of (net, history): {callback!r}.")
        self.stopping = (
            self.early_stopping if isinstance(self.early_stopping, EarlyStopping) else None
        )
        if self.stopping is None and _checks.flag("early_stopping", self.early_stopping or False):
            self.stopping = EarlyStopping()

        settings = self.optimizer.lr, self.optimizer._momentum, self.weight_decay
        varying = [x for x in (*settings, self.dropout_factor) if not isinstance(x, float)]
        self.is_constant = not varying
        self.is_sized = any(isinstance(x, Schedule) and x.is_sized for x in varying)
        plateaus = [x for x in varying if isinstance(x, OnPlateau)]
        if len({(x.monitor, x.patience, x.min_delta) for x in plateaus}) > 1:
            raise ValueError("All OnPlateau schedules must share monitor, patience and min_delta.")
        self.plateau = plateaus[0] if plateaus else None

    @property
    def monitored(self) -> list[Metric]:
        """The metrics that early stopping and schedules watch."""
        watchers = (self.stopping, self.plateau)
        return [x.monitor for x in watchers if x is not None and x.monitor != "loss"]
