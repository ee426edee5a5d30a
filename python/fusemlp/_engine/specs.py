"""What is passed to the compiled engine. csrc/engine/interface.hpp explains each field."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._data import Array, Cost


class Tensor(NamedTuple):
    """Where a parameter lies in the flat array. Rows and columns are as stored."""

    offset: int
    rows: int
    columns: int
    stride: int
    transposed: bool
    is_weight: bool
    rate_factor: float
    is_statistic: bool = False


class QuantizedWeights(NamedTuple):
    """A matrix that has been rounded for serving. Its factors and steps are float32.

    The weight of input i and unit j is input_factors[i] * integers[i, j] * steps[j].
    """

    integers: Array  # int8 or int16
    steps: Array
    input_factors: Array
    # Each row of inputs is rounded to 8 or 16 bits. With 0, the weights are multiplied as floats.
    input_bits: int

    @property
    def levels(self) -> int:
        """How many steps a row of inputs may span, so that no 32-bit sum can overflow.

        At 8 bits they reach from its least to its greatest item, and at 16 from zero to either.
        """
        largest_sum = int(abs(self.integers.astype(np.int32)).sum(axis=0, dtype=np.int64).max())
        return min(254 if self.input_bits == 8 else 32767, (2**31 - 1) // max(largest_sum, 1))

    @property
    def has_factors(self) -> bool:
        return bool((self.input_factors != 1).any())

    def as_floats(self) -> Array:
        return self.input_factors[:, None] * self.integers * self.steps


def pair_sizes(matrix: Array) -> Array:
    """Returns each unit's largest |w[2k] + w[2k + 1]|. With 8-bit inputs, the limit is 128.

    Without VNNI, x86 adds the products of such a pair in 16 bits, and saturates beyond that.
    """
    wide = np.result_type(matrix.dtype, np.int16)
    return abs(np.add(matrix[:-1:2], matrix[1::2], dtype=wide)).max(axis=0, initial=0)


class Stage(NamedTuple):
    """One step of the engine's forward pass, such as a dense layer with its activation."""

    kind: str
    width: int
    tensors: tuple[Tensor, ...] = ()
    activation: str = ""
    settings: tuple[float, ...] = ()
    quantized: QuantizedWeights | None = None  # of a "quantized_affine"


class Rule(NamedTuple):
    """An optimizer's update rule, with the settings that hold for all its steps."""

    name: str
    beta2: float = 0.0
    epsilon: float = 0.0
    corrects_epsilon: bool = True
    longest_side: int = 0  # of a matrix, that gets a basis
    is_lazy: bool = False  # it leaves alone the rows that a batch does not touch


class OptimizerSpec(NamedTuple):
    """A rule, with the arrays of its state and the limits on a step."""

    rule: Rule
    slots: Array
    counters: Array
    missed: Array
    dropout_seed: int
    clip_norm: float
    max_norm: float
    bases: Any = None  # the `Bases` of a rule that has matrices
    bounds: Array | None = None  # all parameters' lower bounds, and then their upper ones
    ascending: tuple[tuple[int, int, int], ...] = ()  # the start, stop and step of such runs


class Optimization(NamedTuple):
    """What a trainer does with each step's gradient."""

    optimizer: OptimizerSpec | None = None
    gradient: Array | None = None
    average: Array | None = None
    average_decay: float = 0.0
    reports_squares: bool = False
    cost: Callable[..., None] | None = None
    share_gradient: Callable[[], None] | None = None
    touched: Array | None = None
    share_moments: Callable[[Array, int, bool], int] | None = None
    defers_update: bool = False


class TrainerSpec(NamedTuple):
    """What decides the buffers of a trainer."""

    cost: Cost
    rows: int
    takes_sparse: bool
    gives_input_gradient: bool = False
    frozen: tuple[int, ...] = ()
    parameters: Array | None = None
    updates_sparsely: bool = False
    rounds: bool = False
    rate_factors: tuple[float, ...] = ()


def settings_table(
    steps: int,
    *,
    rate: Array | float = 0.0,
    momentum: Array | float = 0.0,
    l1: Array | float = 0.0,
    l2: Array | float = 0.0,
    decay: Array | float = 0.0,
    gradient_scale: Array | float = 1.0,
    dropout_factor: Array | float = 1.0,
) -> Array:
    """Returns a row of settings for each step, from the rate to the dropout factor."""
    columns = (rate, momentum, l1, l2, decay, gradient_scale, dropout_factor)
    table = np.empty((steps, len(columns)))
    for index, column in enumerate(columns):
        table[:, index] = column
    return table


class Quantity(enum.IntEnum):
    """What an evaluator computes."""

    NODES = 0
    PROBABILITIES = 1
    JACOBIAN_BY_INPUTS = 2
    JACOBIAN_BY_OUTPUTS = 3
    COSTS = 4
    INPUT_GRADIENTS = 5


class Outcome(enum.IntEnum):
    """Why a call of a trainer ended."""

    FINE = 0
    DIVERGED = 1
    BAD_INPUT = 2
    RISKY = 3


class ThreadPolicy(enum.IntEnum):
    """How the engine chooses its threads. Only tests and benchmarks change it."""

    TUNED = 0
    ALL = 1
    ROTATING = 2
    SIMULATED = 3


class DotPolicy(enum.IntEnum):
    """Which integer kernels the engine runs. Only tests and benchmarks change it."""

    PLAIN = 0
    FASTEST = 1
    FUSED = 2
    WINOGRAD = 3
