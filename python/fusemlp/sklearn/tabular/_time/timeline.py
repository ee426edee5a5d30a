"""Reads `time_column`, and finds the series of the table."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..._types import Array
from .._reading.cells import Cells, read_column
from .._reading.date_parsing import DAY, YEAR
from .._reading.dates import DateReading
from .._reading.kinds import KEY, Fitted, fit_column
from .._reading.numbers import NumberReading
from .._reading.quantities import QuantityReading
from .._reading.table import Table
from .._reading.target_columns import TargetColumns
from .axis import TimeAxis
from .calendars import Calendar
from .key_columns import KeyColumn, find_keys
from .levels import Panel
from .months import are_months, monthly_features
from .panels import combined, is_quantity
from .prices.candidates import price_columns

_HELD_SHARE = 0.2
# Times within a day are taken together if there are so many days.
_LEAST_DAYS = 14
# Steps are made longer until there are at most so many, and so many for all series together.
_MOST_STEPS, _MOST_CELLS = 8192, 2**21
# Beside a trend, the networks' input for the time spans so many years, but at most so many times
# the span of training. It then varies too little for them to fit the noise of the latest rows.
_CHANGE_YEARS, _MOST_STRETCH = 12, 5
# Dates may be written as whole numbers in these layouts, within these years. Each layout has its
# number of digits, and the place value of the field that must change.
_PACKED_LAYOUTS = (
    ("%Y%m", 6, 100),
    ("%G%V", 6, 100),
    ("%Y%m%d", 8, 100),
    ("%Y%m%d%H", 10, 10**4),
    ("%Y%m%d%H%M", 12, 10**6),
    ("%Y%m%d%H%M%S", 14, 10**8),
)
_YEARS = 1800, 2200


def time_index(table: Table, label: Any, kinds: Mapping[int, str]) -> int:
    """Returns the index of the column that `time_column` names."""
    try:
        (index,) = table.indices_of("time_column", [label])
    except ValueError as error:
        raise ValueError(f"{error} If it is the index, call reset_index() first.") from None
    if kinds.get(index) in ("ignore", "category", "text"):
        raise ValueError(f"column_types gives the time_column the type {kinds[index]!r}.")
    return index


def _packed_layout(times: Array) -> str | None:
    """Returns the layout of times that are dates written as whole numbers, such as 20240131.

    They must cross the end of a month, or without days that of a year, where a counter would not
    jump as they do.
    """
    distinct = np.unique(times)
    if distinct[0] <= 0 or (distinct % 1).any():
        return None
    for layout, digits, unit in _PACKED_LAYOUTS:
        years, periods = distinct[[0, -1]] // 10 ** (digits - 4), distinct[[0, -1]] // unit
        if years[0] >= _YEARS[0] and years[1] <= _YEARS[1] and periods[0] < periods[1]:
            # A week needs a weekday before pandas reads it.
            end, pattern = ("1", layout + "%u") if "%V" in layout else ("", layout)
            texts = [f"{x:.0f}{end}" for x in distinct]
            if pd.to_datetime(texts, format=pattern, errors="coerce").notna().all():
                return layout
    return None


def _read_times(table: Table, index: int, kind: str | None) -> tuple[QuantityReading, Array]:
    title, rows = table.title(index), table.rows
    raw = read_column(title, table.column(index))
    if isinstance(raw, Cells):
        raw.is_declared, raw.row_numbers = False, table.row_numbers
    reading, (times, *_) = fit_column(
        title, raw, kind, TargetColumns.of(np.zeros(rows), None, None)
    )
    if not isinstance(reading, QuantityReading) or times is None or not reading.features:
        raise ValueError(
            f"{title} is the time_column, so it must hold at least two different dates or numbers."
        )
    for is_bad, what in (
        (~np.isfinite(times), "no time"),
        (times > reading.features[0].high, "a time far later than the others"),
    ):
        if is_bad.any():
            row = is_bad.argmax() if table.row_numbers is None else table.row_numbers[is_bad][0]
            raise ValueError(
                f"{title} is the time_column, but has {what} at row {row}. Correct or drop it."
            )
    if kind is None and not isinstance(reading, DateReading) and (layout := _packed_layout(times)):
        return _read_times(table, index, layout)
    return reading, np.maximum(times, reading.features[0].low)


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The times and the series of training's rows."""

    column: int
    times: Array
    gap: float  # the usual distance between two times
    kind: str  # as in `column_types`: "number", "date" or a layout of dates
    has_years: bool  # whether the times show the seasons of more than one year
    possible_keys: dict[int, KeyColumn]
    keys: list[int]  # the columns that tell the series apart
    has_trend: bool  # whether a trend follows the level, so that the networks need not
    calendar: Calendar | None = None  # for months, in which the encoder finds no recurring days

    @classmethod
    def of(cls, table: Table, index: int, kinds: Mapping[int, str], has_trend: bool) -> Timeline:
        reading, times = _read_times(table, index, kinds.get(index))
        distinct, order = np.unique(times, return_inverse=True)
        gaps = np.diff(distinct)
        gap = float(gaps[gaps <= 1.5 * np.median(gaps)].mean())
        has_years = any(x.period == YEAR for x in reading.features)
        columns, keys = find_keys(table, index, kinds, order) if has_trend else ({}, [])
        kind = (reading.declared or "date") if isinstance(reading, DateReading) else "number"
        return cls(index, times, gap, kind, has_years, columns, keys, has_trend)

    def unordered_keys(self, values: Array) -> dict[int, Array]:
        """Returns the possible keys, less the quantities with which the target rises or falls."""
        return {
            x: own.codes
            for x, own in self.possible_keys.items()
            if own.numbers is None or not is_quantity(own.codes, own.numbers, values)
        }

    @cached_property
    def order(self) -> Array:
        """Each row's place among the distinct times."""
        return np.unique(self.times, return_inverse=True)[1]

    @cached_property
    def series(self) -> Array:
        return combined((self.possible_keys[x].codes for x in self.keys), len(self.times))

    @cached_property
    def axis(self) -> TimeAxis:
        span, step = float(np.ptp(self.times)), self.gap
        if self.kind != "number" and step < DAY <= span / _LEAST_DAYS:
            step = DAY
        most = np.clip(_MOST_CELLS // (self.series.max() + 1), 16, _MOST_STEPS)
        factor = math.ceil(span / step / most)
        step *= 7 * math.ceil(factor / 7) if step == DAY and factor > 1 else factor
        if self.has_trend and self.kind != "number":
            span = min(max(span, _CHANGE_YEARS * YEAR), _MOST_STRETCH * span)
        return TimeAxis(float(self.times.max()), step, span / step)

    def panel(self, series: Array, weights: Array) -> Panel:
        axis = self.axis
        year, gap = YEAR / axis.step * (self.kind != "number"), min(self.gap / axis.step, 1)
        return Panel(series, axis.positions(self.times), weights, year, self.has_years, gap)

    def is_latest(self, has_weight: Array) -> Array:
        """Returns a mask of the rows to hold out, which have the latest times."""
        times = self.times[has_weight]
        distinct, counts = np.unique(times, return_counts=True)
        if len(distinct) < 2:
            raise ValueError("The rows with a weight all have the same time in the time_column.")
        errors = abs(counts.cumsum()[:-1] - (1 - _HELD_SHARE) * len(times))
        return self.times > distinct[errors.argmin()]

    def kinds(self, declared: Mapping[int, str]) -> dict[int, str]:
        """Returns how to read the columns: a key is a category, even if it is a number."""
        return {self.column: self.kind} | dict(declared) | dict.fromkeys(self.keys, KEY)

    def _add_logarithms(self, fitted: dict[int, Fitted]) -> None:
        """Gives the columns that look like prices a hidden input, for their elasticities."""
        columns = {
            index: (own, encoded.values)
            for index, (own, encoded) in sorted(fitted.items())
            if isinstance(own, NumberReading) and encoded.values is not None
            if index != self.column and own.features
        }
        values = {x: own[1] for x, own in columns.items()}
        for index in price_columns(values, self.panel(self.series, np.ones(len(self.times)))):
            own = columns[index][0]
            own.has_logarithm = True
            fitted[index] = own, fitted[index][1]._replace(plain=own.plain(values[index]))

    def adapt(self, fitted: dict[int, Fitted]) -> None:
        """Replaces the inputs that the networks would extrapolate with those of the `axis`."""
        if self.has_trend:
            self._add_logarithms(fitted)
        reading, encoded = fitted[self.column]
        if not isinstance(reading, QuantityReading):
            raise ValueError("time_limit left no time to read the time_column. Raise it.")
        # The features of the time itself give zeros, and still know the range of training.
        constant: dict[str, Any] = {"spread": 1e300, "knots": [0.0, 1.0], "ranks": [0.0, 0.0]}
        reading.features = [
            x if x.period else dataclasses.replace(x, **constant, has_levels=False)
            for x in reading.features
        ]
        if self.kind != "number" and are_months(self.times):
            reading.features = monthly_features(reading.features, self.times)
        reading.axis, reading.calendar = self.axis, reading.calendar or self.calendar
        fitted[self.column] = (
            reading,
            encoded._replace(values=self.times, plain=reading.plain(self.times)),
        )
