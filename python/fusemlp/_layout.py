"""Turns layers into the engine's stages, and places each parameter in one flat array."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ._core import Array, Stage, Tensor
from .initializers import Initializer

MAX_PARAMETERS = 2**32
MAX_STAGES = 10_000
MAX_NESTING = 32
_CACHE_LINE = 64


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    init: Initializer
    tensor: Tensor

    def view(self, flat: Array) -> Array:
        """This parameter's part of an array that is laid out like the parameters."""
        offset, rows, columns, stride, transposed = self.tensor[:5]
        stored = flat[offset : offset + rows * stride].reshape(rows, stride)[:, :columns]
        if len(self.shape) == 1:
            return stored[0]
        return stored.T if transposed else stored


def aligned_zeros(size: int, dtype: np.dtype[Any]) -> Array:
    room = np.zeros(size + _CACHE_LINE // dtype.itemsize, dtype)
    first = -room.__array_interface__["data"][0] % _CACHE_LINE // dtype.itemsize
    return room[first : first + size]


class Layout:
    """Collects stages and parameters. It allocates nothing, so it may be tried on any size."""

    def __init__(self, inputs: int, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self.width = inputs
        self.size = 0
        self.stages: list[Stage] = []
        self.parameters: list[Parameter] = []
        self.affines: list[tuple[Parameter, Parameter]] = []

    @property
    def count(self) -> int:
        return sum(math.prod(parameter.shape) for parameter in self.parameters)

    def add_stage(self, stage: Stage) -> None:
        if len(self.stages) == MAX_STAGES:
            raise ValueError(f"The network is too deep: the limit is {MAX_STAGES:,} stages.")
        self.stages.append(stage)
        self.width = stage.width

    def add_parameter(
        self,
        name: str,
        shape: tuple[int, ...],
        init: Initializer,
        *,
        is_weight: bool = False,
        transposed: bool = False,
        rate_factor: float = 1.0,
    ) -> Tensor:
        rows, columns = (1, *shape)[-2:][:: -1 if transposed else 1]
        # An odd number of cache lines, so that a column spreads over all the sets of a cache.
        line = _CACHE_LINE // self.dtype.itemsize
        stride = (-(-columns // line) | 1) * line
        tensor = Tensor(self.size, rows, columns, stride, transposed, is_weight, rate_factor)
        self.size += rows * stride
        if self.size > MAX_PARAMETERS:
            raise ValueError(
                f"The network is too large: {name}, of shape {shape}, takes it past the limit of "
                f"{MAX_PARAMETERS:,} parameters."
            )
        self.parameters.append(Parameter(name, shape, init, tensor))
        return tensor

    def add_affine(
        self,
        name: str,
        units: int,
        init: Initializer,
        bias: Initializer,
        activation: tuple[str, float] = ("identity", 0.0),
    ) -> None:
        fan_in = self.width
        # A few units would leave most lanes of a vector empty. Stored with a row for each unit,
        # they fill them all, at the price of a sum across lanes that is worth 64 inputs.
        narrow = units <= 12 and units * (fan_in + 64) < 15 * fan_in
        tensors = (
            self.add_parameter(
                f"{name}.weight", (fan_in, units), init, is_weight=True, transposed=narrow
            ),
            self.add_parameter(f"{name}.bias", (units,), bias),
        )
        self.affines.append((self.parameters[-2], self.parameters[-1]))
        self.add_stage(Stage("affine", units, tensors, activation[0], activation[1:]))

    def views(self, flat: Array) -> dict[str, Array]:
        return {parameter.name: parameter.view(flat) for parameter in self.parameters}
