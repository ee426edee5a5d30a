"""The output for a cost of the user's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import _checks, distributions
from .._data import (
    Array,
    Cost,
    EncodedTargets,
    real_array,
    squeeze,
)
from .._engine import TargetScaler
from .base import Output


@dataclass(frozen=True)
class CustomCost(Output):
    """Linear outputs, which `predict` gives, trained by a NumPy function.

    Parameters
    ----------
    function : callable or None
        function(z, y) takes a batch's outputs (rows, outputs) and targets (rows, targets). It
        returns each row's cost, (rows,), and that cost's gradient with respect to z,
        (rows, outputs). A model that was loaded from a file has None here.
    outputs : int
    targets : int, optional
        The number of columns of y. The default is `outputs`.
    """

    function: Callable[[Array, Array], tuple[Any, Any]] | None = field(metadata={"loaded_as": None})
    outputs: int = 1
    targets: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.function is not None and not callable(self.function):
            raise TypeError(f"CustomCost needs a function, not {self.function!r}.")
        outputs = _checks.width("outputs", self.outputs)
        targets = outputs if self.targets is None else _checks.width("targets", self.targets)
        _checks.set_fields(self, outputs=outputs, targets=targets)

    @property
    def width(self) -> int:
        return self.outputs

    @property
    def engine_cost(self) -> Cost:
        return Cost("", self.targets or self.outputs)

    def encode_targets(self, name: str, y: Array, dtype: np.dtype[Any]) -> EncodedTargets:
        if self.function is None:
            raise ValueError(
                "This model's cost is a Python function, which a file cannot hold. To train or "
                "score it, load it with fusemlp.load(path, cost=your_function)."
            )
        return super().encode_targets(name, y, dtype)

    def evaluate_cost(self, z: Array, y: Array) -> tuple[Array, Array]:
        assert self.function is not None
        answer: object = self.function(np.array(z), np.array(y, z.dtype))
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise TypeError(
                "The cost function must return a pair: each row's cost, and its gradient."
            )
        costs, gradient = (real_array("What the cost function returns", x) for x in answer)
        if costs.shape not in ((len(z),), (len(z), 1)) or squeeze(z).shape != (
            squeeze(gradient).shape if gradient.ndim == 2 else gradient.shape
        ):
            raise ValueError(
                f"The cost function must return each row's cost, of shape ({len(z)},), and a "
                f"gradient of shape {z.shape}, not {costs.shape} and {gradient.shape}."
            )
        return costs.reshape(-1, 1), gradient.reshape(z.shape)

    def distribution_of(self, z: Array, scaler: TargetScaler) -> distributions.Distribution:
        raise TypeError("A CustomCost output has no distribution. Use predict for its values.")

    def point_estimate(self, z: Array) -> Array:
        return squeeze(z)
