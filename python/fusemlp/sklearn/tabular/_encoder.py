"""A whole table to the network's inputs: ranks, scaled numbers, missing flags, category codes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._data import Array
from ._columns import CategoryColumn, Column, Feature, NumberColumn, check_list, fit_column
from ._reading import read_column, read_table


@dataclass
class Encoder:
    names: list[str] | None
    columns: list[Column]

    def __post_init__(self) -> None:
        check_list("columns", self.columns, Column)
        if self.names is not None:
            check_list("names", self.names, str)
            if self.columns and not len(self.columns) == len(self.names) == len(set(self.names)):
                raise ValueError("each column needs a name of its own")

    @classmethod
    def fit_transform(cls, X: Any) -> tuple[Encoder, Array]:
        names, given, rows = read_table(X)
        encoder = cls(names, [])
        for index, column in enumerate(given):
            encoder.columns.append(fit_column(encoder.title(index), read_column(column)))
        return encoder, encoder._encode(given, rows)

    def title(self, index: int) -> str:
        return f"X's column {index if self.names is None else repr(self.names[index])}"

    @property
    def features(self) -> int:
        return sum(len(x.features) for x in self.columns if isinstance(x, NumberColumn))

    @property
    def flags(self) -> int:
        return sum(x.has_flag for x in self.columns if isinstance(x, NumberColumn))

    @property
    def counts(self) -> list[int]:
        """Of each category column that varies."""
        return [x.count for x in self.columns if isinstance(x, CategoryColumn) and x.count > 1]

    @property
    def width(self) -> int:
        """A table in which nothing varies gives one column of zeros."""
        return max(1, 2 * self.features + self.flags + len(self.counts))

    def transform(self, X: Any, owner: str) -> Array:
        names, given, rows = read_table(X)
        if names is not None and self.names is not None:
            by_name = dict(zip(names, given, strict=True))
            if missing := [name for name in self.names if name not in by_name]:
                raise ValueError(f"X lacks columns that it had in training: {missing}.")
            given = [by_name[name] for name in self.names]
        elif len(given) != len(self.columns):
            raise ValueError(
                f"X has {len(given)} features, but {owner} is expecting {len(self.columns)} "
                "features as input."
            )
        return self._encode(given, rows)

    def _encode(self, given: Sequence[Any], rows: int) -> Array:
        inputs = np.zeros((rows, self.width), np.float32)
        features = self.features
        number, flag, code = 0, 2 * features, 2 * features + self.flags
        for index, (column, source) in enumerate(zip(self.columns, given, strict=True)):
            if isinstance(column, CategoryColumn):
                if column.count > 1:
                    inputs[:, code] = column.codes(read_column(source))
                    code += 1
                continue
            values = column.values(self.title(index), read_column(source))
            for feature in column.features:
                inputs[:, features + number] = scaled = feature.scaled(values)
                inputs[:, number] = np.interp(scaled, feature.knots, feature.ranks)
                number += 1
            if column.has_flag:
                inputs[:, flag] = np.isnan(values)
                flag += 1
        return inputs


ENCODER_PARTS = (Encoder, NumberColumn, CategoryColumn, Feature)


def tag_format_1(plain: dict[str, Any]) -> dict[str, Any]:
    """Format 1 does not name the type of an encoder's parts."""

    def tagged(column: dict[str, Any]) -> dict[str, Any]:
        if "categories" in column:
            return column | {"type": "CategoryColumn"}
        features = [feature | {"type": "Feature"} for feature in column["features"]]
        return column | {"type": "NumberColumn", "features": features}

    return plain | {"type": "Encoder", "columns": [tagged(column) for column in plain["columns"]]}
