"""Turns layers into the engine's stages, and places each parameter in one flat array."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from .. import _checks
from .._data import Array, Cost, Label, TargetReader, are_labels_for
from .specs import QuantizedWeights, Stage, Tensor

MAX_PARAMETERS = 2**32
MAX_STAGES = 10_000
MAX_NESTING = 32
_CACHE_LINE = 64


class Buildable(Protocol):
    """A layer or an output."""

    def _build(self, layout: Layout, name: str) -> None: ...


class Head(Buildable, TargetReader, Protocol):
    """What the core needs of an output distribution. `Output` implements and documents it."""

    is_classifier: ClassVar[bool]
    has_log_link: ClassVar[bool]

    @property
    def width(self) -> int: ...
    @property
    def engine_cost(self) -> Cost: ...
    @property
    def cost_degree(self) -> int: ...
    @property
    def has_fixed_scale(self) -> bool: ...
    @property
    def has_sized_targets(self) -> bool: ...
    @property
    def location_outputs(self) -> slice | None: ...
    @property
    def link(self) -> tuple[str, int] | None: ...
    @property
    def named_heads(self) -> tuple[tuple[str, Any], ...]: ...
    def length_setting(self, scale: Any) -> Any: ...
    def evaluate_cost(self, z: Array, y: Array) -> tuple[Array, Array]: ...
    def point_estimate(self, z: Array) -> Array: ...
    def point_slopes(self, z: Array, slopes: Array) -> Array: ...


class HeadSlice(NamedTuple):
    """One head and its linear outputs. A network's only output has no number and no name."""

    number: int | None
    name: str
    output: Any
    columns: slice

    def part_of(self, y: Any) -> Any:
        """Returns this head's item of a dict of targets, or None. An only output has all of y."""
        if self.number is None:
            return y
        return y.get(self.name) if isinstance(y, Mapping) else None

    def takes_labels(self, labels: Sequence[Label] | None) -> bool:
        """Returns whether those labels tell apart the several columns of this head's targets."""
        output = self.output
        width = output.width if output.is_classifier else output.engine_cost.target_width
        return width > 1 and are_labels_for(labels, width)


def head_slices(output: Head) -> tuple[HeadSlice, ...]:
    slices, end = [], 0
    for number, (name, head) in enumerate(output.named_heads):
        slices.append(HeadSlice(number, name, head, slice(end, end := end + head.width)))
    return tuple(slices) or (HeadSlice(None, "", output, slice(0, output.width)),)


class Parameter(NamedTuple):
    """A named array of the model: its shape as users see it, and its place in the flat array."""

    name: str
    shape: tuple[int, ...]
    init: Any
    tensor: Tensor

    def padded(self, flat: Array) -> Array:
        """Returns this parameter's part of a flat array as a matrix, with its rows' padding."""
        offset, rows, _, stride, transposed = self.tensor[:5]
        stored = flat[offset : offset + rows * stride].reshape(rows, stride)
        return stored.T if transposed else stored

    def view(self, flat: Array) -> Array:
        """Returns this parameter's part of an array that is laid out like the parameters."""
        if len(self.shape) == 1:
            return flat[self.tensor.offset : self.tensor.offset + self.shape[0]]
        return self.padded(flat)[: self.shape[0], : self.shape[1]]


def aligned_zeros(size: int, dtype: np.dtype[Any]) -> Array:
    room = np.zeros(size + _CACHE_LINE // dtype.itemsize, dtype)
    first = -room.__array_interface__["data"][0] % _CACHE_LINE // dtype.itemsize
    return room[first : first + size]


class Layout:
    """A checked architecture. It allocates nothing, so it may be tried on any size."""

    def __init__(
        self,
        inputs: int,
        hidden: tuple[Any, ...],
        output: Head,
        dtype: Any,
        quantized: Mapping[str, QuantizedWeights] = {},
    ) -> None:
        """A matrix that `quantized` names is not a parameter, if its inputs are rounded too."""
        self.quantized = quantized
        self.inputs = _checks.whole("inputs", inputs, most=2**31 - 1)
        self.hidden = hidden
        self.output = output
        self.dtype = _checks.float_type("dtype", dtype)
        self.width = self.inputs  # of the last stage so far
        self.size = 0
        self.stages: list[Stage] = []
        self.parameters: list[Parameter] = []
        self.affines: list[tuple[Parameter, Parameter | None]] = []  # each weight, and its bias
        self.has_product = False  # among the stages so far
        self.code_counts: tuple[int, ...] = ()  # of the last inputs, if those are category codes
        self._part_names = {"hidden"}
        # How many stages come before each hidden layer's values.
        self.nodes = [self.add_part(x, f"hidden.{index}") for index, x in enumerate(hidden)]
        self.add_part(output, "output")
        self.heads, self.has_heads = head_slices(output), bool(output.named_heads)
        self.shapes = {parameter.name: parameter.shape for parameter in self.parameters}
        self.row_bytes = (self.inputs + sum(x.width for x in self.stages)) * self.dtype.itemsize
        # The stages before the first product, through which sparse rows stay sparse if they can.
        self.lead_in = self.stages[: [x.kind.endswith("affine") for x in self.stages].index(True)]
        # A parameter whose rate is zero is always frozen.
        self._fixed = tuple(i for i, x in enumerate(self.parameters) if not x.tensor.rate_factor)

    def head_named(self, setting: str, name: object) -> HeadSlice:
        """Returns the head that a setting names."""
        names = [x.name for x in self.heads if x.name]
        if name not in names:
            found = f"the heads are {names}" if names else "this network has no named heads"
            raise ValueError(f"{setting} names the head {name!r}, but {found}.")
        return self.heads[names.index(name)]

    def add_name(self, name: str) -> None:
        """Records a group of parameters that `freeze` may name."""
        self._part_names.add(name)

    def add_part(self, part: Buildable, name: str) -> int:
        self.add_name(name)
        part._build(self, name)
        return len(self.stages)

    def with_quantized(self, quantized: Mapping[str, QuantizedWeights]) -> Layout:
        """Returns the same architecture in float32, with these rounded matrices."""
        return Layout(self.inputs, self.hidden, self.output, np.float32, quantized)

    @property
    def tables(self) -> list[Parameter]:
        """The embeddings' matrices in which a row of inputs looks up a few items."""
        kinds = "category_embedding", "grid_embedding"
        tensors = {x for stage in self.stages if stage.kind in kinds for x in stage.tensors}
        return [x for x in self.parameters if x.tensor in tensors]

    @property
    def numeric_inputs(self) -> int:
        """The number of inputs that come before the category codes."""
        return self.inputs - len(self.code_counts)

    @property
    def absorbs_input_shift(self) -> bool:
        """Whether the first product has a bias, or a BatchNorm beside it that serves as one."""
        product, *rest = self.stages[len(self.lead_in) :]
        beside = [*self.lead_in, *(rest[:1] if product.activation == "identity" else [])]
        return self.affines[0][1] is not None or any(x.kind == "batch_norm" for x in beside)

    @property
    def count(self) -> int:
        return sum(math.prod(parameter.shape) for parameter in self.parameters)

    @property
    def is_large(self) -> bool:
        """Whether a pass over all the weights costs much beside a sparse step."""
        return self.size * self.dtype.itemsize > 2**18

    def add_stage(self, stage: Stage) -> None:
        if len(self.stages) == MAX_STAGES:
            raise ValueError(f"The network is too deep: the limit is {MAX_STAGES:,} stages.")
        self.stages.append(stage)
        self.width = stage.width

    def stride_for(self, columns: int) -> int:
        """Pads to an odd number of cache lines, so that a column uses all the sets of a cache."""
        line = _CACHE_LINE // self.dtype.itemsize
        return (-(-columns // line) | 1) * line

    def add_parameter(
        self,
        name: str,
        shape: tuple[int, ...],
        init: Any,
        *,
        is_weight: bool = False,
        transposed: bool = False,
        rate_factor: float = 1.0,
        is_statistic: bool = False,
    ) -> Tensor:
        rows, columns = (1, *shape)[-2:][:: -1 if transposed else 1]
        stride = self.stride_for(columns)
        tensor = Tensor(
            self.size, rows, columns, stride, transposed, is_weight, rate_factor, is_statistic
        )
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
        init: Any,
        bias: Any,
        activation: tuple[str, float] = ("identity", 0.0),
        rate_factor: float = 1.0,
    ) -> None:
        """Adds activation(x W + b). With a `bias` of False there is no b, and True means zeros."""
        fan_in, self.has_product = self.width, True
        # A few units would leave most lanes of a vector empty. Stored with a row for each unit,
        # they fill them all, at the price of a sum across lanes that is worth 64 inputs.
        narrow = units <= 12 and units * (fan_in + 64) < 15 * fan_in
        add = functools.partial(self.add_parameter, rate_factor=rate_factor)
        if (rounded := self.quantized.get(f"{name}.weight")) and rounded.input_bits:
            biases = () if bias is False else (add(f"{name}.bias", (units,), 0.0),)
            stage = Stage("quantized_affine", units, biases, activation[0], activation[1:], rounded)
            return self.add_stage(stage)
        tensors: tuple[Tensor, ...] = (
            add(f"{name}.weight", (fan_in, units), init, is_weight=True, transposed=narrow),
        )
        self.affines.append((self.parameters[-1], None))
        if bias is not False:
            tensors += (add(f"{name}.bias", (units,), 0.0 if bias is True else bias),)
            self.affines[-1] = self.parameters[-2], self.parameters[-1]
        self.add_stage(Stage("affine", units, tensors, activation[0], activation[1:]))

    def live_batch_norms(self, frozen: Iterable[int]) -> list[int]:
        """Returns the places of the BatchNorm stages whose statistics are not frozen."""
        kept = {self.parameters[number].tensor for number in frozen}
        stages = enumerate(self.stages)
        return [i for i, x in stages if x.kind == "batch_norm" and x.tensors[2] not in kept]

    def number_of(self, parameter: Parameter) -> int:
        return list(self.shapes).index(parameter.name)

    def views(self, flat: Array) -> dict[str, Array]:
        return {parameter.name: parameter.view(flat) for parameter in self.parameters}

    def weights_in(self, flat: Array) -> list[Array]:
        return [weight.view(flat) for weight, _ in self.affines]

    def biases_in(self, flat: Array) -> list[Array]:
        """Returns each affine layer's biases, or read-only zeros for a layer without any."""
        return [
            bias.view(flat) if bias else np.broadcast_to(self.dtype.type(0), weight.shape[1:])
            for weight, bias in self.affines
        ]

    def copy(self, other: Layout, source: Array, to: Array) -> None:
        """Copies a flat array from a layout with the same shapes, in any dtype."""
        if other.dtype == self.dtype:
            to[:] = source
            return
        for theirs, ours in zip(other.parameters, self.parameters, strict=True):
            ours.view(to)[...] = theirs.view(source)

    def numbers_of(self, setting: str, name: str) -> list[int]:
        """Returns the numbers of the parameters that a name in that setting stands for."""
        if name not in self._part_names and name not in self.shapes:
            if self.has_heads and any(name in (x.name, f"output.{x.name}") for x in self.heads):
                raise ValueError(
                    f"{setting} cannot name one head, as {name!r} does, since all the heads are "
                    "one layer, 'output'. Change that head's weight, or give None as its targets."
                )
            raise ValueError(
                f"{setting} names {name!r}, which is not a layer or a parameter of this network. "
                f"It takes names such as 'hidden', 'output' and {self.parameters[0].name!r}."
            )
        return [i for i, x in enumerate(self.shapes) if f"{x}.".startswith(f"{name}.")]

    def frozen(self, names: Iterable[str]) -> tuple[int, ...]:
        """Returns the numbers of the parameters that do not train, given the names in `freeze`."""
        numbers = set(self._fixed).union(*(self.numbers_of("freeze", name) for name in names))
        statistics = [i for i, x in enumerate(self.parameters) if x.tensor.is_statistic]
        for mean, variance in zip(statistics[::2], statistics[1::2], strict=True):
            if (mean in numbers) != (variance in numbers):
                pair = f"{self.parameters[mean].name!r} and {self.parameters[variance].name!r}"
                raise ValueError(f"freeze must name both of {pair}, or neither.")
        return tuple(sorted(numbers))
