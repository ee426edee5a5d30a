"""Settings that change in training: the rate, the momentum or the weight decay.

A schedule counts steps and epochs from the model's first use of it or of an equal schedule. A plain
function may take a schedule's place. It is given the number of steps over all of the model's fits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, is_dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import _checks
from ._data import Array


class StepPositions(NamedTuple):
    """The positions in training of consecutive steps, from which schedules compute their values."""

    step: Array  # the number of earlier steps, over all of the model's fits
    epoch: int  # the number of earlier epochs, over all of the model's fits
    progress: Array  # the fraction of this call's steps that came before each step
    step_share: float  # one step as a fraction of this call's steps
    plateaus: int  # the number of times that OnPlateau has reduced its value
    starts: Mapping[str, tuple[int, int]] = {}  # each schedule's first step and epoch


class Schedule:
    """The base of the built-in schedules."""

    @property
    def needs_total_steps(self) -> bool:
        """Whether it spans one call of `fit`, and so must know that call's number of steps."""
        return False

    @property
    def depends_on_step_only(self) -> bool:
        """Whether it needs no epochs, and so also works in a `Trainer`."""
        return False

    def values(self, positions: StepPositions) -> Array | float:
        raise NotImplementedError

    @functools.cached_property
    def key(self) -> str:
        """A text that identifies the schedule's class and settings, in any process."""
        settings: tuple[Any, ...] = astuple(self) if is_dataclass(self) else ()
        values = (x if isinstance(x, str | None) else float(x) for x in settings)
        return repr((type(self).__name__, *values))

    def _check(self, **bounds: dict[str, float]) -> None:
        for name, bound in bounds.items():
            _checks.number(name, getattr(self, name), **bound)


Setting: TypeAlias = float | Schedule | Callable[[int], float]


@dataclass(frozen=True)
class Cosine(Schedule):
    """Rises linearly to `peak`, then falls along half a cosine to `final`, over one `fit` call.

    `warmup` is the fraction of the steps that the rise takes. With `steps`, it spans that many
    steps in any number of calls, and then stays at `final`. A `Trainer` needs that.
    """

    peak: float
    warmup: float = 0.0
    final: float = 0.0
    steps: int | None = None

    def __post_init__(self) -> None:
        self._check(peak={"least": 0}, warmup={"least": 0, "below": 1}, final={"least": 0})
        if self.steps is not None:
            _checks.whole("steps", self.steps)

    @property
    def needs_total_steps(self) -> bool:
        return self.steps is None

    @property
    def depends_on_step_only(self) -> bool:
        return self.steps is not None

    def values(self, positions: StepPositions) -> Array:
        progress, share = positions.progress, positions.step_share
        if self.steps is not None:
            progress, share = np.minimum(positions.step / self.steps, 1), 1 / self.steps
        fall = np.maximum(progress - self.warmup, 0) / (1 - self.warmup)
        rise = np.minimum((progress + share) / (self.warmup or 1e-300), 1)
        return rise * (self.final + (self.peak - self.final) * (1 + np.cos(np.pi * fall)) / 2)


@dataclass(frozen=True)
class StepDecay(Schedule):
    """Starts at `initial`, and is multiplied by `factor` after each `every` epochs."""

    initial: float
    factor: float = 0.1
    every: int = 10

    def __post_init__(self) -> None:
        self._check(initial={"least": 0}, factor={"above": 0, "most": 1})
        _checks.whole("every", self.every)

    def values(self, positions: StepPositions) -> float:
        return self.initial * self.factor ** (positions.epoch // self.every)


@dataclass(frozen=True)
class Exponential(Schedule):
    """initial * factor ** (step / steps): it shrinks smoothly by `factor` in each `steps` steps."""

    initial: float
    factor: float
    steps: int = 1

    @property
    def depends_on_step_only(self) -> bool:
        return True

    def __post_init__(self) -> None:
        self._check(initial={"least": 0}, factor={"above": 0, "most": 1})
        _checks.whole("steps", self.steps)

    def values(self, positions: StepPositions) -> Array:
        return self.initial * self.factor ** (positions.step / self.steps)


@dataclass(frozen=True)
class Ramp(Schedule):
    """Goes linearly from `initial` to `final` over its first `epochs`, and then stays there."""

    initial: float
    final: float
    epochs: int

    def __post_init__(self) -> None:
        self._check(initial={"least": 0}, final={"least": 0})
        _checks.whole("epochs", self.epochs)

    def values(self, positions: StepPositions) -> float:
        return self.initial + (self.final - self.initial) * min(positions.epoch / self.epochs, 1)


@dataclass(frozen=True)
class OnPlateau(Schedule):
    """Starts at `initial`, and is multiplied by `factor` whenever progress stalls.

    It stalls when `patience` epochs in a row fail to improve `monitor` by more than `min_delta`.
    `monitor` is "loss" or a built-in metric, on the validation set if there is one. The value
    never falls below `least`.
    """

    initial: float
    factor: float = 0.5
    patience: int = 5
    monitor: str = "loss"
    min_delta: float = 0.0
    least: float = 0.0

    def __post_init__(self) -> None:
        self._check(
            initial={"least": 0},
            factor={"above": 0, "below": 1},
            min_delta={"least": 0},
            least={"least": 0},
        )
        _checks.whole("patience", self.patience)
        if not isinstance(self.monitor, str):
            raise TypeError(f"monitor must be 'loss' or a metric's name, not {self.monitor!r}.")

    def values(self, positions: StepPositions) -> float:
        return max(self.initial * self.factor**positions.plateaus, self.least)


def checked_setting(name: str, setting: Setting, **bounds: float) -> Setting:
    if isinstance(setting, type):
        raise TypeError(f"{name} needs a schedule with its settings: {setting.__name__}(...).")
    if isinstance(setting, Schedule) or callable(setting):
        return setting
    return _checks.number(name, setting, **bounds)


def values_of(
    name: str, setting: Setting, positions: StepPositions, **bounds: float
) -> Array | float:
    """Returns the setting's value at each step, or one value for all, checked against `bounds`."""
    if isinstance(setting, Schedule):
        step, epoch = positions.starts.get(setting.key, (0, 0))
        since_start = positions._replace(step=positions.step - step, epoch=positions.epoch - epoch)
        values = np.asarray(setting.values(since_start))
    elif callable(setting):
        values = np.array([setting(step) for step in positions.step.tolist()], dtype=float)
    else:
        return setting
    for extreme in (values.min(), values.max()) if values.size > 1 else (values.item(),):
        _checks.number(f"The schedule of {name}", float(extreme), least=0, **bounds)
    return values
