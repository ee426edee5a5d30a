"""A whole table to the network's inputs: ranks, scaled numbers, missing flags, category codes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import _checks
from ..._core import Array
from ._columns import CategoryColumn, Column, Feature, NumberColumn, fit_column
from ._reading import read_column, read_table


@dataclass
class Encoder:
    names: list[str] | None
    columns: list[Column]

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

    def to_plain(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Encoder:
        columns = [_column_from(each) for each in plain["columns"]]
        names = None if plain["names"] is None else _texts(plain["names"])
        if names is not None and (None in names or len(set(names)) != len(columns)):
            raise ValueError("each column needs a name of its own")
        return cls(names, columns)


def _texts(given: Any) -> list[Any]:
    if not isinstance(given, list) or not all(isinstance(x, str | None) for x in given):
        raise TypeError("names and categories must be lists of text")
    return given


def _feature_from(plain: dict[str, Any]) -> Feature:
    feature = Feature(
        _checks.number("period", plain["period"], least=0),
        _checks.number("centre", plain["centre"]),
        _checks.number("spread", plain["spread"], above=0),
        [_checks.number("A knot", x) for x in plain["knots"]],
        [_checks.number("A rank", x, least=-1, most=1) for x in plain["ranks"]],
    )
    if not 0 < len(feature.knots) == len(feature.ranks):
        raise ValueError("a feature needs a rank for each knot")
    return feature


def _column_from(plain: dict[str, Any]) -> Column:
    if "categories" in plain:
        return CategoryColumn(
            _texts(plain["categories"]), _checks.flag("has_other", plain["has_other"])
        )
    flags = {x: _checks.flag(x, plain[x]) for x in ("is_time", "takes_any_text", "has_flag")}
    return NumberColumn(**flags, features=[_feature_from(each) for each in plain["features"]])
