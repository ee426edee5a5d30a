"""Turns a whole table into the inputs of the networks.

A row of inputs has five blocks, in this order: the rank of each feature, the scaled value of each
feature, the plain inputs, the target encodings, and the codes for embeddings.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ... import _checks
from ..._engine import InputEncoder, default_threads
from .._types import Array, Label
from ._reading.categories import CategoryReading
from ._reading.cells import RawColumn, read_column
from ._reading.dates import DateReading
from ._reading.deadlines import partial_deadline
from ._reading.features import EncodedColumn, Feature, LeftOut, Reading, check_list
from ._reading.kinds import LATE, UNIQUE, USELESS, check_kind, fit_columns
from ._reading.numbers import LimitSteps, NumberReading
from ._reading.quantities import QuantityReading
from ._reading.table import Table, column_title, find_columns
from ._reading.target_columns import TargetColumns
from ._reading.target_encoding import TargetEncoding
from ._reading.text import TextReading
from ._reading.vectors.reading import VectorReading
from ._reading.vectors.wide import later_table
from ._time.axis import TimeAxis
from ._time.calendars import Calendar
from ._time.timeline import Timeline

# `transform` calls such a function with each feature's index, the feature and its unscaled values.
FeatureCallback = Callable[[int, Feature, Array], None]
# `inputs_of` calls such a function with each used column's index, its cells and their encoding.
ColumnCallback = Callable[[int, RawColumn, EncodedColumn], None]
# Fitting may take this share of the time until a deadline. The rest is for computing the inputs.
_FITTING_SHARE = 0.8


def declared_kinds(table: Table, column_types: Any) -> dict[int, str]:
    """Checks `column_types`, and returns its kinds by the index of the column."""
    if not isinstance(column_types, Mapping | None):
        raise TypeError(f"column_types must be a dict from labels to types, not {column_types!r}.")
    given = column_types or {}
    for label, kind in given.items():
        check_kind(label, kind)
    return dict(zip(table.indices_of("column_types", list(given)), given.values(), strict=True))


class InputSpans(NamedTuple):
    """The positions of one column's inputs in each block of a row."""

    ranks: range
    scaled: range
    plain: range
    codes: range

    @property
    def inputs(self) -> list[int]:
        return [index for part in self for index in part]


@dataclass
class Encoder:
    """The readings of a table's columns, and the target encodings of the inputs that they give."""

    names: list[Label] | None
    columns: list[Reading]
    target_encodings: list[TargetEncoding] = field(
        default_factory=list, metadata={"name_in_files": "effects"}
    )
    # If training had a wide sparse matrix, this counts its columns.
    sparse_width: int | None = field(default=None, metadata={"saved_unless": None})

    def __post_init__(self) -> None:
        check_list("columns", self.columns, Reading)
        check_list("effects", self.target_encodings, TargetEncoding)
        if self.names is not None:
            check_list("names", self.names, str | int | float | tuple | None)
            if self.columns and not len(self.columns) == len(self.names) == len(set(self.names)):
                raise ValueError("each column needs a name of its own")
        if self.sparse_width is not None:
            _checks.whole("sparse_width", self.sparse_width)
            check_list("names", (self.names or [None])[:-1], int)
        if any(key >= self.width for encoding in self.target_encodings for key in encoding.keys):
            raise ValueError("a target encoding reads an input that does not exist")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores the fields alone, so that cached values are computed again."""
        self.names, self.columns = state["names"], state["columns"]
        self.target_encodings = state.get("target_encodings", [])
        self.sparse_width = state.get("sparse_width")

    @classmethod
    def fit_transform(
        cls,
        table: Table,
        column_types: Any,
        targets: TargetColumns,
        deadline: float | None = None,
        timeline: Timeline | None = None,
        directions: Mapping[int, int] = {},
    ) -> tuple[Encoder, Array]:
        """Learns to read each column, and returns the table's inputs too.

        It aims to return by `deadline`, a `time.monotonic()` value, and may use all the time until
        then. Free text is learned from less, and columns that cannot be read in time are left out.
        """
        kinds = declared_kinds(table, column_types)
        kinds = kinds if timeline is None else timeline.kinds(kinds)
        deadline = partial_deadline(deadline, _FITTING_SHARE)
        fitted = fit_columns(table, kinds, targets, deadline, directions)
        if timeline is not None:
            timeline.adapt(fitted)
        encoder = cls(
            table.labels, [fitted[index][0] for index in range(table.width)], [], table.sparse_width
        )
        encoder._check_constrained(directions)
        encoder._warn_of_unread()
        return encoder, encoder._assemble((fitted.pop(x)[1] for x in encoder.used), table.rows)

    def _check_constrained(self, indices: Iterable[int]) -> None:
        """Refuses `monotonic_cst` for those columns, if it could not hold."""
        for index in indices:
            column, start = self.columns[index], f"monotonic_cst names {self.title(index)}"
            if getattr(column, "axis", None):
                raise ValueError(
                    f"{start}, which is the time_column. A forecast's trend and seasons are free "
                    "to rise and fall with time. Leave out that constraint, or time_column."
                )
            if column.is_used and not isinstance(column, NumberReading):
                raise ValueError(
                    f"{start}, which is read as a {column.kind}. Only a column of numbers can be "
                    "constrained, so convert it to numbers in their order."
                )

    def _warn_of_unread(self) -> None:
        """Warns of IDs, of odd cells, and of columns that there was no time to read."""
        reasons = {i: x.reason for i, x in enumerate(self.columns) if isinstance(x, LeftOut)}
        for index, reason in reasons.items():
            if reason == UNIQUE:
                warnings.warn(
                    f"{self.title(index)} is left out, because {reason}. Use column_types "
                    "to read it as 'number', 'date' or 'text', or to 'ignore' it.",
                    stacklevel=5,
                )
        for index, column in enumerate(self.columns):
            if isinstance(column, QuantityReading) and column.odd_cell:
                warnings.warn(
                    f"{self.title(index)} has a few cells that are not written like its other "
                    f"{column.kind}s, such as {column.odd_cell}. They count as missing.",
                    stacklevel=5,
                )
        if late := [index for index, reason in reasons.items() if reason == LATE]:
            others = f" The same holds for {len(late) - 1:,} more." if len(late) > 1 else ""
            warnings.warn(
                f"{self.title(late[0])} is left out, because {LATE}.{others} Raise time_limit.",
                stacklevel=5,
            )

    def select_columns(self, kept: Collection[int]) -> tuple[Encoder, list[int]]:
        """Returns an encoder of those columns, without target encodings, and the inputs kept.

        The columns that a forecast's trend reads are always kept.
        """
        kept = {*kept, *self.hidden_inputs}
        columns = list(self.columns)
        for index in set(self.used).difference(kept):
            holds_text = columns[index].kind in ("category", "text")
            columns[index] = LeftOut(USELESS, holds_text, columns[index].missing)
        inputs = sorted(x for index in kept for x in self.spans[index].inputs)
        return replace(self, columns=columns, target_encodings=[]), inputs

    def with_target_encodings(self, encodings: list[TargetEncoding]) -> Encoder:
        """Returns a copy with those encodings. Keys that are codes move, as the codes do."""
        first, added = self.target_encoding_inputs.start, sum(x.table.shape[1] for x in encodings)
        moved = [
            replace(x, keys=[k if k < first else k + added for k in x.keys]) for x in encodings
        ]
        return replace(self, target_encodings=moved)

    def label(self, index: int) -> Label:
        return index if self.names is None else self.names[index]

    def title(self, index: int) -> str:
        return column_title(self.names, index)

    @cached_property
    def used(self) -> list[int]:
        """The indices of the columns that give any input."""
        return [index for index, column in enumerate(self.columns) if column.is_used]

    @cached_property
    def feature_count(self) -> int:
        return sum(len(column.features) for column in self.columns)

    @cached_property
    def code_counts(self) -> list[int]:
        """The number of distinct codes in each column that gives codes."""
        return [column.code_count for column in self.columns if column.code_count > 1]

    @cached_property
    def target_encoding_inputs(self) -> slice:
        first = 2 * self.feature_count + sum(column.plain_width for column in self.columns)
        return slice(first, first + sum(x.table.shape[1] for x in self.target_encodings))

    @cached_property
    def width(self) -> int:
        """The number of inputs. A table in which nothing varies gives one input of zeros."""
        return max(1, self.target_encoding_inputs.stop + len(self.code_counts))

    @cached_property
    def spans(self) -> dict[int, InputSpans]:
        """The positions of each used column's inputs, by the index of the column."""
        spans, count = {}, self.feature_count
        starts = [0, count, 2 * count, self.target_encoding_inputs.stop]
        for index in self.used:
            column = self.columns[index]
            features, codes = len(column.features), 1 if column.code_count > 1 else 0
            stops = list(map(operator.add, starts, (features, features, column.plain_width, codes)))
            spans[index], starts = InputSpans(*map(range, starts, stops)), stops
        return spans

    @cached_property
    def hidden_inputs(self) -> dict[int, int]:
        """The position of each input that networks must ignore, by the index of its column."""
        return {x: span.plain[-1] for x, span in self.spans.items() if self.columns[x].hidden_width}

    @cached_property
    def directions(self) -> dict[int, int]:
        """1 or -1, by the index of each used column in which predictions are monotone."""
        return {x: own for x in self.used if (own := getattr(self.columns[x], "direction", 0))}

    @cached_property
    def _compiled(self) -> InputEncoder:
        curves = tuple(feature.curve for column in self.columns for feature in column.features)
        return InputEncoder(curves, self.tables)

    @cached_property
    def _origins(self) -> Array:
        return np.array([feature.origin for column in self.columns for feature in column.features])

    @cached_property
    def tables(self) -> tuple[tuple[int, Array, tuple[int, ...], tuple[Array, ...]], ...]:
        """The target encodings as the engine takes them: (first input, table, keys, edges)."""
        tables, first = [], self.target_encoding_inputs.start
        for x in self.target_encodings:
            edges = tuple(map(np.ascontiguousarray, x.edges))
            tables.append((first, np.ascontiguousarray(x.table), tuple(x.keys), edges))
            first += x.table.shape[1]
        return tuple(tables)

    def fill_target_encodings(self, inputs: Array) -> Array:
        """Computes the target encodings in place from the other inputs, and returns all inputs."""
        if self.target_encodings:
            self._compiled.look_up(inputs, _threads_for(len(inputs)))
        return inputs

    def table_of(self, X: Any, owner: str) -> tuple[Table, Mapping[int, int] | range]:
        """Returns X as a table, and the index there of each used column."""
        if isinstance(X, list | tuple) and not X:
            return Table(self.names, lambda _: [], len(self.columns), 0), range(len(self.columns))
        table = later_table(X, self.names, self.sparse_width)
        return table, find_columns(table, self.names, len(self.columns), self.used, owner)

    def transform(self, X: Any, owner: str, on_feature: FeatureCallback | None = None) -> Array:
        """Returns the float32 inputs for X. `owner` names the estimator in an error."""
        return self.inputs_of(*self.table_of(X, owner), on_feature)

    def inputs_of(
        self,
        table: Table,
        indices: Mapping[int, int] | range,
        on_feature: FeatureCallback | None = None,
        on_column: ColumnCallback | None = None,
    ) -> Array:
        """Returns the float32 inputs for the result of `table_of`."""
        if not table.rows:
            return np.zeros((0, self.width), np.float32)

        def encode(index: int) -> EncodedColumn:
            title, column = self.title(index), self.columns[index]
            raw = read_column(title, table.column(indices[index]), column.rules)
            encoded = column.encode(title, raw)
            if on_column is not None:
                on_column(index, raw, encoded)
            return encoded

        is_watched = on_feature is not None or on_column is not None
        if table.rows == 1 and table.first_row is not None and self.used and not is_watched:
            return self._one_row(table.first_row(), indices, encode)
        return self._assemble(map(encode, self.used), table.rows, on_feature)

    def _one_row(
        self,
        cells: list[Any],
        indices: Mapping[int, int] | range,
        encode: Callable[[int], EncodedColumn],
    ) -> Array:
        """Encodes one row quickly. `encode` handles any cell that `encode_cell` does not."""
        numbers: list[float] = []
        plain: list[float] = []
        codes: list[int] = []
        for index in self.used:
            column = self.columns[index]
            value, extra, code = column.encode_cell(cells[indices[index]]) or encode(index).first()
            numbers += [value] * len(column.features)
            plain += extra
            if column.code_count > 1:
                codes.append(code)
        inputs = np.empty((1, self.width), np.float32)
        inputs[0, 2 * self.feature_count : self.target_encoding_inputs.start] = plain
        inputs[0, self.target_encoding_inputs.stop :] = codes
        self._compiled.encode(np.subtract(numbers, self._origins), inputs, 1)
        return self.fill_target_encodings(inputs)

    def _assemble(
        self, parts: Iterable[EncodedColumn], rows: int, on_feature: FeatureCallback | None = None
    ) -> Array:
        """Joins the encoded columns into rows of inputs, and has the engine scale and rank them."""
        inputs = np.zeros((rows, self.width), np.float32)
        numbers: list[Array] = []
        for (index, span), (values, plain, codes) in zip(self.spans.items(), parts, strict=True):
            for feature in self.columns[index].features:
                unscaled = np.require(values, np.float64, ("C", "A"))
                numbers.append(unscaled - feature.origin if feature.origin else unscaled)
                if on_feature is not None:
                    on_feature(len(numbers) - 1, feature, unscaled)
            if span.plain:
                inputs[:, span.plain.start : span.plain.stop] = plain
            if span.codes:
                inputs[:, span.codes.start] = codes
        self._compiled.encode(tuple(numbers), inputs, _threads_for(rows))
        return self.fill_target_encodings(inputs)


def _threads_for(rows: int) -> int:
    return default_threads() if rows > 256 else 1


# The classes that a file may name as parts of an encoder.
ENCODER_PARTS = (
    Encoder,
    TargetEncoding,
    Feature,
    NumberReading,
    LimitSteps,
    DateReading,
    CategoryReading,
    TextReading,
    VectorReading,
    LeftOut,
    Calendar,
    TimeAxis,
)
