"""What every output has."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from .. import _checks, distributions
from .._data import (
    Array,
    Cost,
    EncodedTargets,
    TargetTable,
    as_table,
    check_rows,
    check_support,
    real_array,
    squeeze,
)
from .._engine import Layout, TargetScaler
from .._engine.special import softplus
from ..initializers import BIAS_METADATA, Initializer, set_has_bias


def sigmoid(z: Array) -> Array:
    return np.exp(-softplus(-z))


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def through_softmax(logits: Array, slopes: Array) -> Array:
    """Turns derivatives of the logits into those of the probabilities."""
    shares = softmax(logits)
    return shares * (slopes - (shares * slopes).sum(axis=-1, keepdims=True))


def _identity(_: Any, shape: tuple[int, int]) -> Array:
    return np.eye(*shape)


@dataclass(frozen=True)
class Output:
    """The base of all outputs. `init` and `bias` are those of the last layer, as for `Dense`.

    If it is `fixed`, that layer's weights start as the identity, and training never changes them
    or its biases. The importers use it for a model that has no last linear layer of its own.
    Among several heads, `weight` multiplies this one's cost. A network's only output ignores it.
    """

    _: KW_ONLY
    init: Initializer = field(default="fan_in", repr=False, compare=False)
    bias: Initializer = field(default=0.0, repr=False, compare=False, metadata=BIAS_METADATA)
    has_bias: bool = field(default=True, init=False, repr=False)
    fixed: bool = field(default=False, repr=False, compare=False, metadata={"saved_as": True})
    weight: float = field(default=1.0, repr=False, metadata={"saved_unless": 1.0})

    is_classifier: ClassVar[bool] = False
    # The power of a real target's scale that its cost grows by. A log-density has 0.
    cost_degree: ClassVar[int] = 0
    has_fixed_scale: ClassVar[bool] = False
    has_log_link: ClassVar[bool] = False

    def __post_init__(self) -> None:
        set_has_bias(self)
        _checks.set_fields(
            self,
            fixed=_checks.flag("fixed", self.fixed),
            weight=_checks.number("weight", self.weight, least=0, most=1e30),
        )

    @property
    def named_heads(self) -> tuple[tuple[str, Output], ...]:
        """The names and outputs of several heads. A single output has none."""
        return ()

    @property
    def takes_plain_targets(self) -> bool:
        """Whether the engine can read the user's targets as they are."""
        return True

    def with_settings(self, **changes: Any) -> Output:
        """Returns a copy with other values of `init`, `bias` or `fixed`."""
        return replace(self, **changes)

    def _build(self, layout: Layout, name: str) -> None:
        width = _checks.width("The output's width", self.width)
        init, bias = self._initializers()
        init = _identity if self.fixed else init
        layout.add_affine(name, width, init, bias, rate_factor=0.0 if self.fixed else 1.0)

    def _initializers(self) -> tuple[Any, Any]:
        return self.init, self.bias

    @property
    def width(self) -> int:
        """The number of linear outputs."""
        return self.engine_cost.target_width

    @property
    def engine_cost(self) -> Cost:
        """The cost that the engine computes for this output."""
        raise NotImplementedError

    @property
    def scale_outputs(self) -> slice:
        """The linear outputs that set learned scales."""
        return slice(0)

    @property
    def location_outputs(self) -> slice | None:
        """The linear outputs in the units of real targets. Any later ones go through a softplus."""
        return None

    @property
    def link(self) -> tuple[str, int] | None:
        """The function that gives the predictions or probabilities, and how many outputs it takes.

        Those are the first linear outputs. It is None if the engine has no such function.
        """
        return "identity", self.width

    @property
    def has_sized_targets(self) -> bool:
        """Whether a first fit adapts the model to the size of the targets."""
        return self.location_outputs is not None or self.has_log_link

    def length_setting(self, scale: Any) -> Any:
        """Returns the cost's setting that is in the targets' units, such as Huber's delta.

        `scale` is what the targets are divided by. An output without such a setting returns it.
        """
        return scale

    def scale_for_errors(self, errors: Callable[[float], Array]) -> Array:
        """Returns a fixed scale, given a function that finds quantiles of the absolute errors."""
        raise NotImplementedError

    def ordered_targets(self, name: str, y: Any) -> Any:
        """Orders a frame's columns, if the output itself has labels for them."""
        return y

    def read_targets(self, name: str, y: Any) -> Array:
        """Returns the targets as numbers, with any labels replaced by their classes' numbers."""
        return real_array(name, y)

    def with_labels(self, values: Array) -> Array:
        """Turns classes' numbers into the user's labels, and leaves other values as they are."""
        return values

    def encode_targets(self, name: str, y: Array, dtype: np.dtype[Any]) -> EncodedTargets:
        """Checks numeric targets, and returns them as the engine takes them."""
        cost = self.engine_cost
        targets = as_table(name, y, cost.target_width, dtype)
        check_support(name, targets.array, cost.support)
        return EncodedTargets(targets, cost)

    def target_table(self, prefix: str, y: Any, rows: int, dtype: np.dtype[Any]) -> TargetTable:
        """Reads, checks and encodes the targets of that many rows."""
        given = self.read_targets(name := f"{prefix}y", y)
        check_rows(prefix, rows, name, given)
        return TargetTable(given, self.encode_targets(name, given, dtype))

    def evaluate_cost(self, z: Array, y: Array) -> tuple[Array, Array]:
        """For a cost that the engine lacks, returns each row's, as a column, and its gradient."""
        raise NotImplementedError

    def distribution_of(self, z: Array, scaler: TargetScaler) -> distributions.Distribution:
        """Returns the predicted distribution, given linear outputs z in the user's units."""
        raise NotImplementedError

    def point_estimate(self, z: Array) -> Array:
        """Returns what `predict` gives, from the linear outputs z."""
        return squeeze(z[:, : self.engine_cost.target_width])

    def point_slopes(self, z: Array, slopes: Array) -> Array:
        """Turns derivatives of z into those of the real predictions, or of the probabilities.

        The outputs are the last axis of both, and z broadcasts against its slopes.
        """
        return slopes[..., : self.engine_cost.target_width]


def check_output(output: Any) -> None:
    if not isinstance(output, Output):
        raise TypeError(
            f"output must be a distribution such as Categorical(10), or a dict of them: {output!r}."
        )


def output_of(layout: Layout) -> Output:
    """Returns a layout's output, with all the members that the engine's `Head` leaves out."""
    assert isinstance(layout.output, Output)
    return layout.output


@dataclass(frozen=True)
class Independent(Output):
    """One or more targets, each with a distribution of its own."""

    outputs: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.set_fields(self, outputs=_checks.width("outputs", self.outputs))
