"""A whole table to the network's inputs: ranks, scaled numbers, plain numbers, category codes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..._data import Array, Label, as_label
from ._categories import CategoryReading
from ._cells import read_column
from ._columns import CategoryColumn, NumberColumn
from ._dates import DateReading
from ._features import Encoded, Feature, LeftOut, Reading, check_list
from ._kinds import CONSTANT, EMPTY, IGNORED, check_kind, fit_column
from ._numbers import NumberReading
from ._signals import Signals
from ._table import Table, find_columns, read_table
from ._text import TextReading


def _overrides(table: Table, column_types: Any) -> dict[int, str]:
    """By the column's position."""
    if not isinstance(column_types, Mapping | None):
        raise TypeError(f"column_types must be a dict from labels to types, not {column_types!r}.")
    places = {label: place for place, label in enumerate(table.labels or range(table.width))}
    overrides = {}
    for label, kind in (column_types or {}).items():
        check_kind(label, kind)
        if as_label(label) not in places:
            raise ValueError(f"column_types names {label!r}, which is not a column of X.")
        overrides[places[as_label(label)]] = kind
    return overrides


@dataclass
class Encoder:
    names: list[Label] | None
    columns: list[Reading]

    def __post_init__(self) -> None:
        check_list("columns", self.columns, Reading)
        if self.names is not None:
            check_list("names", self.names, str | int | float | tuple | None)
            if self.columns and not len(self.columns) == len(self.names) == len(set(self.names)):
                raise ValueError("each column needs a name of its own")

    @classmethod
    def fit_transform(
        cls, table: Table, column_types: Any, signals: Callable[[], Signals]
    ) -> tuple[Encoder, Array]:
        overrides, titles = _overrides(table, column_types), cls(table.labels, [])
        columns, parts = [], []
        for index in range(table.width):
            column: Reading = LeftOut(IGNORED, holds_text=True)
            if (kind := overrides.get(index)) != "ignore":
                title = titles.title(index)
                column, encoded = fit_column(
                    title, read_column(title, table.column(index)), kind, signals
                )
                parts += [encoded] * column.is_used
            columns.append(column)
        encoder = cls(table.labels, columns)
        encoder._warn_of_left_out()
        return encoder, encoder._assemble((parts.pop(0) for _ in encoder.used), table.rows)

    def _warn_of_left_out(self) -> None:
        for index, column in enumerate(self.columns):
            if isinstance(column, LeftOut) and column.reason not in (CONSTANT, EMPTY, IGNORED):
                warnings.warn(
                    f"{self.title(index)} is left out, because {column.reason}. Use column_types "
                    "to read it as 'number', 'date' or 'text', or to 'ignore' it.",
                    stacklevel=5,
                )

    def label(self, index: int) -> Label:
        return index if self.names is None else self.names[index]

    def title(self, index: int) -> str:
        return f"X's column {self.label(index)!r}"

    @cached_property
    def used(self) -> list[int]:
        return [index for index, column in enumerate(self.columns) if column.is_used]

    @cached_property
    def features(self) -> int:
        return sum(len(column.features) for column in self.columns)

    @cached_property
    def counts(self) -> list[int]:
        """Of each column that gives codes."""
        return [column.count for column in self.columns if column.count > 1]

    @cached_property
    def width(self) -> int:
        """A table in which nothing varies gives one column of zeros."""
        plain = sum(column.plain_width for column in self.columns)
        return max(1, 2 * self.features + plain + len(self.counts))

    def transform(
        self, X: Any, owner: str, see: Callable[[int, Feature, Array], None] | None = None
    ) -> Array:
        """see(number, feature, values) is called for each feature."""
        table = read_table(X)
        places = find_columns(table, self.names, len(self.columns), self.used, owner)

        def parts() -> Iterator[Encoded]:
            for index in self.used:
                title = self.title(index)
                yield self.columns[index].encode(
                    title, read_column(title, table.column(places[index]))
                )

        return self._assemble(parts(), table.rows, see)

    def _assemble(
        self,
        parts: Iterator[Encoded],
        rows: int,
        see: Callable[[int, Feature, Array], None] | None = None,
    ) -> Array:
        inputs = np.zeros((rows, self.width), np.float32)
        number, plain, code = 0, 2 * self.features, self.width - len(self.counts)
        for index, (values, plain_values, codes) in zip(self.used, parts, strict=True):
            column = self.columns[index]
            for feature in column.features:
                assert values is not None
                inputs[:, self.features + number] = scaled = feature.scaled(values)
                inputs[:, number] = np.interp(scaled, feature.knots, feature.ranks)
                if see is not None:
                    see(number, feature, values)
                number += 1
            if column.plain_width:
                inputs[:, plain : plain + column.plain_width] = plain_values
                plain += column.plain_width
            if column.count > 1:
                inputs[:, code] = codes
                code += 1
        return inputs


ENCODER_PARTS = (
    Encoder,
    Feature,
    NumberReading,
    DateReading,
    CategoryReading,
    TextReading,
    LeftOut,
    NumberColumn,
    CategoryColumn,
)


def tag_format_1(plain: dict[str, Any]) -> dict[str, Any]:
    """Format 1 does not name the type of an encoder's parts."""

    def tagged(column: dict[str, Any]) -> dict[str, Any]:
        if "categories" in column:
            return column | {"type": "CategoryColumn"}
        features = [feature | {"type": "Feature"} for feature in column["features"]]
        return column | {"type": "NumberColumn", "features": features}

    return plain | {"type": "Encoder", "columns": [tagged(column) for column in plain["columns"]]}
