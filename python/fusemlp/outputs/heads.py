"""Several outputs on one body, which share the last affine layer as ranges of its columns."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _checks
from .._data import (
    Array,
    ColumnLabels,
    Cost,
    DenseMatrix,
    EncodedTargets,
    TargetTable,
    check_rows,
    find_missing,
    real_array,
)
from .._engine import HeadSlice, Layout, head_slices
from ..initializers import draw_values
from ..layers import as_layers
from .base import Output, check_output

_MOST_STAND_INS = 100


def _check_head(name: Any, head: Any) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"A head's name must be text that is not empty, not {name!r}.")
    if not isinstance(head, Output) or head.named_heads:
        raise TypeError(f"The head {name!r} must be an output such as Gaussian(), not {head!r}.")
    if head.engine_cost.is_external:
        raise ValueError(
            f"The head {name!r} is a CustomCost, which cannot be one of several. Make it a "
            "Gaussian, and pass your own gradient to Trainer.backward."
        )


def _read_head(
    head: Output, prefix: str, name: str, y: Any, rows: int, dtype: np.dtype[Any]
) -> tuple[TargetTable, Array | None]:
    """Returns one head's targets, and marks the rows that lack them, which hold another row's."""
    is_missing: Array | None = np.ones(rows, bool)
    if y is not None:
        y, is_missing = find_missing(name, head.ordered_targets(name, y))
        check_rows(prefix, rows, name, y)
    if is_missing is not None and is_missing.all():
        cost = head.engine_cost
        zeros = np.zeros((rows, cost.target_width))
        return TargetTable(zeros, EncodedTargets(DenseMatrix(name, zeros, dtype), cost)), is_missing

    def read(y: Any) -> TargetTable:
        given = head.read_targets(name, y)
        return TargetTable(given, head.encode_targets(name, given, dtype))

    if is_missing is None:
        return read(y), None
    # Gaps are filled with a valid row, so that an error names the place of the one that is not.
    present = np.flatnonzero(~is_missing)
    for stand_in in present[:_MOST_STAND_INS]:
        with contextlib.suppress(ValueError):
            read(y[stand_in : stand_in + 1])
            break
    return read(y[np.where(is_missing, stand_in, np.arange(rows))]), is_missing


@dataclass(frozen=True, eq=False, repr=False)
class Heads(Output, Mapping[str, Output]):
    """The outputs of a network with several heads, as a read-only dict."""

    heads: tuple[tuple[str, Output], ...]

    def __post_init__(self) -> None:
        if not self.heads:
            raise ValueError("output is an empty dict. Name at least one head.")
        for name, head in self.heads:
            _check_head(name, head)
        if len({(x.has_bias, x.fixed) for _, x in self.heads}) > 1:
            raise ValueError(
                "The heads are one layer, so bias=False and fixed=True are for all of them or none."
            )
        if not any(x.weight for _, x in self.heads):
            raise ValueError("weight is zero for every head.")
        first, heads = self.heads[0][1], tuple((str.__str__(name), x) for name, x in self.heads)
        _checks.set_fields(self, heads=heads, fixed=first.fixed, has_bias=first.has_bias)

    def __getitem__(self, name: str) -> Output:
        return dict(self.heads)[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self.heads)

    def __len__(self) -> int:
        return len(self.heads)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and self.heads == tuple(other.items())

    def __hash__(self) -> int:
        return hash(self.heads)

    def __repr__(self) -> str:
        return repr(dict(self.heads))

    def _initializers(self) -> tuple[Any, Any]:
        return self._drawn("init"), self._drawn("bias") if self.has_bias else False

    @property
    def named_heads(self) -> tuple[tuple[str, Output], ...]:
        return self.heads

    @property
    def takes_plain_targets(self) -> bool:
        return all(x.takes_plain_targets for _, x in self.heads)

    @property
    def has_fixed_scale(self) -> bool:  # type: ignore[override]
        return any(x.has_fixed_scale for _, x in self.heads)

    @functools.cached_property
    def width(self) -> int:
        return sum(x.width for _, x in self.heads)

    @functools.cached_property
    def slices(self) -> tuple[HeadSlice, ...]:
        return head_slices(self)

    @functools.cached_property
    def engine_cost(self) -> Cost:
        return self._sum_of(tuple(x.engine_cost for _, x in self.heads))

    def with_settings(self, **changes: Any) -> Output:
        return Heads(tuple((name, x.with_settings(**changes)) for name, x in self.heads))

    def _drawn(self, setting: str) -> Any:
        """Returns an initializer that draws each head's columns by that head's own setting."""

        def draw(rng: Any, shape: tuple[int, ...]) -> Array:
            parts = []
            for name, head in self.heads:
                init, own = getattr(head, setting), (*shape[:-1], head.width)
                values = draw_values(
                    repr(name), 0.0 if init is True else init, own, rng, np.float64
                )
                parts.append(np.broadcast_to(values, own))
            return np.concatenate(parts, axis=-1)

        return draw

    @functools.cached_property
    def _sums(self) -> dict[tuple[Cost, ...], Cost]:
        return {}

    def _sum_of(self, costs: tuple[Cost, ...]) -> Cost:
        if costs not in self._sums:
            self._sums[costs] = Cost.sum_of(
                [
                    cost._replace(
                        outputs=head.width,
                        weight=head.weight,
                        has_class_weight=getattr(head, "class_weight", None) is not None,
                    )
                    for cost, (_, head) in zip(costs, self.heads, strict=True)
                ]
            )
        return self._sums[costs]

    def split(self, z: Array) -> dict[str, Array]:
        """Returns each head's columns of the linear outputs, as views."""
        return {x.name: z[:, x.columns] for x in self.slices}

    def joined(self, name: str, given: Any) -> Array:
        """Returns a dict of arrays like those of `split` as one array. None stands for zeros."""
        items = zip(self.slices, self.items_of(name, given), strict=True)
        parts = [(x, real_array(f"{name}[{x.name!r}]", own)) for x, own in items if own is not None]
        if not parts:
            raise ValueError(f"{name} is None for every head.")
        rows = len(np.atleast_1d(parts[0][1]))
        whole = np.zeros((rows, self.width), np.result_type(np.float32, *(x for _, x in parts)))
        for head, part in parts:
            shape = rows, head.output.width
            if part.shape != shape and (*part.shape, 1) != shape:
                raise ValueError(
                    f"{name}[{head.name!r}] must have shape {shape}, not {part.shape}."
                )
            whole[:, head.columns] = part.reshape(shape)
        return whole

    def items_of(self, name: str, given: Any) -> list[Any]:
        """Returns each head's item of a dict, or its column of a frame or a structured array."""
        names = [x for x, _ in self.heads]
        if isinstance(given, Mapping):
            keys = list(given)
        elif isinstance(given, np.ndarray) and given.dtype.names:
            keys = list(given.dtype.names)
        elif (labels := ColumnLabels.of(given)) is not None:
            keys = list(labels.positions(name))
        else:
            raise TypeError(
                f"{name} must be a dict or a DataFrame with the keys {names}, not "
                f"{type(given).__name__}."
            )
        if keys != names:
            if unknown := [x for x in keys if x not in names]:
                raise ValueError(f"{name} has the keys {unknown}, but the heads are {names}.")
            if absent := [x for x in names if x not in keys]:
                raise ValueError(
                    f"{name} lacks the heads {absent}. To leave a head out, give None for it."
                )
        return [given[x] for x in names]

    def plain_table(self, y: Any) -> Array | None:
        """Returns a dict of plain arrays as the targets of `engine_cost`, unchecked, or None."""
        if type(y) is not dict or len(y) != len(self.heads):
            return None
        table, first, cost = None, 0, self.engine_cost
        for (name, _), head in zip(self.heads, cost.heads, strict=True):
            own, width = y.get(name), head.target_width
            if type(own) is not np.ndarray or own.dtype.kind not in "biuf" or not own.ndim:
                return None
            if table is None:
                (table := np.empty((len(own), cost.target_width))).fill(1)
            if width == 1 and own.shape == table.shape[:1]:
                table[:, first] = own
            elif own.shape == (len(table), width):
                table[:, first : first + width] = own
            else:
                return None
            first += width
        return table

    def target_table(self, prefix: str, y: Any, rows: int, dtype: np.dtype[Any]) -> TargetTable:
        items = zip(self.heads, self.items_of(f"{prefix}y", y), strict=True)
        parts = [
            _read_head(x, prefix, f"{prefix}y[{key!r}]", own, rows, dtype)
            for (key, x), own in items
        ]
        cost = self._sum_of(tuple(x.encoded.cost for x, _ in parts))
        table, first = np.empty((rows, cost.target_width)), 0
        given = np.empty((rows, cost.target_width - len(parts)))
        for column, ((own, encoded), is_missing) in enumerate(parts, given.shape[1]):
            columns = slice(first, first := first + encoded.cost.target_width)
            table[:, columns] = encoded.targets.array
            given[:, columns] = own[:, None] if own.ndim == 1 else own
            table[:, column] = 1 if encoded.weights is None else encoded.weights
            if is_missing is not None:
                table[is_missing, columns] = table[is_missing, column] = 0
                given[is_missing, columns] = np.nan
        return TargetTable(given, EncodedTargets(DenseMatrix(f"{prefix}y", table, dtype), cost))


def as_output(given: Any) -> Output:
    """Returns a checked output, which for a dict is its `Heads`."""
    if isinstance(given, Mapping) and not isinstance(given, Heads):
        return Heads(tuple(given.items()))
    check_output(given)
    return given


def layout_of(inputs: int, hidden: Any, output: Any, dtype: Any) -> Layout:
    """Checks an architecture and lays it out, without allocating."""
    return Layout(inputs, as_layers(hidden), as_output(output), dtype)
