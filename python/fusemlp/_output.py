"""What every output provides to the network."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ._core import Array, Cost
from ._matrix import DenseMatrix
from ._targets import as_table, squeeze
from .distributions import Distribution
from .initializers import Initializer


class Encoded(NamedTuple):
    targets: DenseMatrix
    cost: Cost
    weights: Array | None = None


@dataclass(frozen=True)
class Output:
    """The base of all outputs. `init` and `bias` are those of the last layer, as for `Dense`."""

    _: KW_ONLY
    init: Initializer = field(default="glorot", repr=False, compare=False)
    bias: Initializer = field(default=0.0, repr=False, compare=False)

    is_classifier: ClassVar[bool] = False

    @property
    def width(self) -> int:
        """The number of linear outputs."""
        return self._cost.target_width

    @property
    def _cost(self) -> Cost:
        raise NotImplementedError

    @property
    def _scales(self) -> slice:
        """The linear outputs that set learned scales."""
        return slice(0)

    def _encode(self, name: str, y: Array, dtype: np.dtype[Any]) -> Encoded:
        cost = self._cost
        targets = as_table(name, y, cost.target_width, dtype)
        self._check_support(name, targets.array)
        return Encoded(targets, cost)

    def _check_support(self, name: str, y: Array) -> None:
        """Refuses targets that the distribution cannot produce."""

    def _distribution(self, z: Array) -> Distribution:
        raise NotImplementedError

    def _point(self, z: Array) -> Array:
        """The point estimate, from the linear outputs."""
        return squeeze(z[:, : self._cost.target_width])
