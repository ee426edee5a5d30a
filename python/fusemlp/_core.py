"""Picks the compiled engine for this processor, and names what is passed to it."""

from __future__ import annotations

import enum
import importlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from . import _cpu

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


def _chosen_instruction_set() -> str:
    name = os.environ.get("FUSEMLP_ISA") or _cpu.instruction_sets[0]
    if name not in (*_cpu.instruction_sets, "emulated"):
        raise ImportError(
            f"FUSEMLP_ISA is {name!r}, which this processor cannot run. "
            f"Choose from {', '.join(_cpu.instruction_sets)}, or unset it."
        )
    return name


instruction_set = _chosen_instruction_set()
if TYPE_CHECKING:
    from . import _engine_baseline as engine

    __all__ = ["engine"]
else:
    engine = importlib.import_module(f"._engine_{instruction_set}", __package__)


def engine_for(dtype: np.dtype[Any]) -> type[engine.float32]:
    """The engine's classes for one floating-point type."""
    return engine.float32 if dtype.itemsize == 4 else engine.float64


class Tensor(NamedTuple):
    """Where a parameter lies in the flat array. Rows and columns are as stored."""

    offset: int
    rows: int
    columns: int
    stride: int
    transposed: bool
    is_weight: bool
    rate_factor: float


class Stage(NamedTuple):
    kind: str
    width: int
    tensors: tuple[Tensor, ...] = ()
    activation: str = ""
    settings: tuple[float, ...] = ()


class Cost(NamedTuple):
    name: str
    target_width: int
    settings: tuple[float, ...] = ()


class Rule(NamedTuple):
    name: str
    beta2: float = 0.0
    epsilon: float = 0.0
    corrects_epsilon: bool = True


class Method(NamedTuple):
    """How gradients change a model: see `Method` in csrc/engine/job.hpp."""

    rule: Rule | None = None
    state: Array | None = None
    counters: Array | None = None
    dropout_seed: int = 0
    gradient: Array | None = None
    clip_norm: float = 0.0
    max_norm: float = 0.0
    average: Array | None = None
    average_decay: float = 0.0
    reports_squares: bool = False
    own_cost: Callable[..., None] | None = None
    share_gradient: Callable[[], None] | None = None


# The columns of the table of settings, which has a row for each step.
RATE, MOMENTUM, L1, L2, DECAY, GRADIENT_SCALE, DROPOUT_FACTOR = range(7)
SETTINGS = 7


class Answer(enum.IntEnum):
    NODE = 0
    PROBABILITIES = 1
    COSTS = 2
    INPUT_GRADIENTS = 3


class Outcome(enum.IntEnum):
    FINE = 0
    BAD_INPUT = 1
    DIVERGED = 2
