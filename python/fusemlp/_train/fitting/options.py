"""The settings of one `fit` call."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ... import _checks
from ...callbacks import Callback, EarlyStopping
from ...metrics import Metric
from ...optimizers import Adam, LevenbergMarquardt
from ...schedules import OnPlateau, Schedule
from ..updates import UpdateSettings
from .auto_schedule import AutoSchedule

# What a setting of None means, unless a fit without `epochs` chooses it.
_USUAL: dict[str, Any] = {"epochs": 1, "batch_size": 128, "optimizer": Adam(), "weight_decay": 0.0}


@dataclass(kw_only=True)
class Options(UpdateSettings):
    """The checked arguments of `MLP.fit`, which documents them."""

    epochs: int
    batch_size: int
    average: float | None
    shuffle: bool
    metrics: Any
    early_stopping: EarlyStopping | bool | None
    callbacks: Sequence[Callback]
    time_limit: float | None
    progress: bool | None
    start: float  # of the call, before any data is read
    unset: tuple[str, ...] = ()  # the settings that the caller left out
    auto_schedule: AutoSchedule | None = None  # for a fit without `epochs`

    @classmethod
    def of(cls, **given: Any) -> Options:
        unset = tuple(name for name in _USUAL if given[name] is None)
        return cls(
            **given | {name: _USUAL[name] for name in unset}, unset=unset, start=time.monotonic()
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.epochs = _checks.whole("epochs", self.epochs)
        self.batch_size = _checks.whole("batch_size", self.batch_size)
        if self.time_limit is not None:
            self.time_limit = _checks.number("time_limit", self.time_limit, above=0)
        if self.average is not None:
            self.average = _checks.number("average", self.average, above=0, below=1)
        self.deadline = self.start + (self.time_limit or math.inf)
        self.shuffle = _checks.flag("shuffle", self.shuffle)
        if self.progress is not None:
            self.progress = _checks.flag("progress", self.progress)
        if isinstance(self.metrics, Mapping):
            pairs = self.metrics.items()
            self.metrics = [(x, y) for x, own in pairs for y in _checks.as_list("metrics", own)]
        self.metrics = _checks.as_list("metrics", self.metrics)
        is_misplaced = isinstance(self.callbacks, EarlyStopping)
        self.callbacks = _checks.as_list(
            "callbacks", [self.callbacks] if is_misplaced else self.callbacks
        )
        for callback in self.callbacks:
            if isinstance(callback, EarlyStopping):
                raise TypeError("Pass an EarlyStopping as early_stopping=, not in callbacks.")
            if not callable(callback):
                raise TypeError(f"A callback must be a function of (net, history): {callback!r}.")
        self.stopping = (
            self.early_stopping if isinstance(self.early_stopping, EarlyStopping) else None
        )
        if self.stopping is None and _checks.flag("early_stopping", self.early_stopping or False):
            self.stopping = None if "epochs" in self.unset else EarlyStopping()

        self.needs_total_steps = any(
            isinstance(x, Schedule) and x.needs_total_steps for x in self.schedules
        )
        plateaus = [x for x in self.schedules if isinstance(x, OnPlateau)]
        if len({(x.monitor, x.patience, x.min_delta) for x in plateaus}) > 1:
            raise ValueError("All OnPlateau schedules must share monitor, patience and min_delta.")
        self.plateau = plateaus[0] if plateaus else None

    def described(self, validation_rows: int, outliers: Sequence[int]) -> dict[str, Any]:
        """Returns the `settings` of a `History`."""
        names = ("epochs", "batch_size", "optimizer", "weight_decay", "average", "precision")
        settings = {name: getattr(self, name) for name in names}
        # As text, so that a history can be pickled whatever functions the settings hold.
        plain = {
            x: y if isinstance(y, int | float | str | None) else repr(y)
            for x, y in settings.items()
        }
        return plain | {"validation_rows": validation_rows, "outliers": list(outliers)}

    @property
    def is_bayesian(self) -> bool:
        """Whether the optimizer prevents overfitting by itself."""
        return isinstance(self.optimizer, LevenbergMarquardt) and self.optimizer.bayesian

    @property
    def monitored(self) -> list[Metric]:
        """The metrics that early stopping and schedules watch."""
        watchers = (self.stopping, self.plateau)
        return [x.monitor for x in watchers if x is not None and x.monitor != "loss"]
