"""Reads columns of dates and times."""

from __future__ import annotations

import contextlib
import datetime as dt
import warnings
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from .... import _checks
from ..._types import Array
from .cells import Cells, RawColumn, Times, are_few, as_cells, is_missing
from .date_parsing import (
    DAY,
    ISO,
    PLAIN_ISO,
    YEAR,
    DateParts,
    days_in,
    distinct_dates,
    find_layouts,
    split_dates,
    years_of,
)
from .distinct import inliers_of, repeats
from .features import Feature, check_list, count_values
from .layouts import check_layout, date_part, standard_layout
from .quantities import ParsedColumn, QuantityReading, word_of
from .zones import abbreviations_of, canonical, offsets_at, to_utc, zone_named

# The period of each cycle, and by how many seconds the phases in it must vary. Leap years alone
# move the phase of a calendar day by over a day.
_CYCLES = {DAY: 1e-3, 7 * DAY: 1e-3, YEAR: 2 * DAY}
_MANY_CYCLES = 12
# Any day from March 1900 to February 2000 comes again after this many seconds.
CENTURY = 36_525 * DAY
# Years of two digits are put in the century that brings their middle nearest to this year.
_USUAL_YEAR = 1985


def _fit_cycle(times: Array, rows: Array, period: float) -> Feature | None:
    """Fits a feature to the phases of ascending times, if the cycle repeats and the phases vary."""
    if not repeats(times, period):
        return None
    # Over few cycles, the phase picks up part of a trend, and a forecast would fall back
    # where the cycle starts again. That point is three quarters of a cycle after the last time.
    is_short = times[-1] - times[0] < _MANY_CYCLES * period
    origin = float(round(times[-1] - period / 4) % period) if is_short else 0.0
    phases, rows = count_values((times.repeat(rows) - origin) % period)
    variation = period - np.diff(phases, append=phases[0] + period).max()
    feature = Feature.fit(phases, rows, period)
    if feature is None or variation <= _CYCLES[period]:
        return None
    feature.origin = origin
    return feature


def _moved_to(days: Array, first_year: int) -> Array:
    """Moves days by whole centuries, into the hundred years that start with `first_year`."""
    return days - CENTURY * ((years_of(np.nan_to_num(days)) - first_year) // 100)


def _first_year(title: str, years: Array, middle: float) -> int:
    """Returns the start of the hundred years that years of two digits stand for.

    It lies in the middle of the longest run of years that do not occur.
    """
    years = np.unique(years % 100)
    gaps = np.diff(years, append=years[0] + 100)
    if (gap := int(gaps.max())) == 1:
        raise ValueError(
            f"{title} is ambiguous: it has every year from 00 to 99, so their centuries cannot be "
            "told. Write the years with four digits."
        )
    first = int(years[gaps.argmax()]) + (gap + 1) // 2
    return first + 100 * round((middle - first - np.median((years - first) % 100)) / 100)


def _only_layout(
    title: str, cells: Cells, parts: DateParts, layouts: list[str], is_training: bool
) -> str:
    """Returns the one layout that fits, or ISO 8601 if none does. Several are an error."""
    if len(layouts) > 1:
        index = next(index for index, date in enumerate(parts.dates) if date is not None)
        override = f"column_types={{{title.partition('column ')[2]}: {layouts[0]!r}}}"
        raise ValueError(
            f"{title} is ambiguous: day and month cannot be told apart in dates such as "
            f"{cells.describe(index)}, which fit {' and '.join(layouts)}. "
            + (f"Say which, as with {override}." if is_training else "Convert them to dates first.")
        )
    return layouts[0] if layouts else ISO


@dataclass(kw_only=True)
class DateReading(QuantityReading):
    """The reading of a column of dates, as seconds since 1970 on the local clock.

    If training had one zone with known offsets, all times are converted to that zone. Otherwise
    each time stays on its own clock.
    """

    kind: ClassVar[str] = "date"
    pattern: str | None = None  # the dates' layout for strptime, or None if training had no text
    zones: list[str] = field(default_factory=list)
    declared: str | None = None  # the layout from column_types, whose date part is `pattern`
    first_year: int | None = None  # the first that two digits can mean; None leaves it to pandas
    is_century_guessed: bool = False  # whether training had hardly any year of four digits

    def __post_init__(self) -> None:
        super().__post_init__()
        check_list("pattern and declared", [self.pattern, self.declared], str | None)
        _checks.flag("is_century_guessed", self.is_century_guessed)
        if self.first_year is not None:
            _checks.whole("first_year", self.first_year, least=-100, most=10_000)
        if self.declared is not None:
            check_layout(self.declared)
        check_list("zones", self.zones, str)

    @property
    def training_zone(self) -> str | None:
        """The zone that all times are converted to, or None if each stays on its own clock."""
        is_single = len(self.zones) == 1 and zone_named(self.zones[0]) is not None
        return self.zones[0] if is_single else None

    @property
    def layout(self) -> str:
        zones = self.zones if len(self.zones) < 4 else [f"{len(self.zones)} zones"]
        years = self.first_year and f"years from {self.first_year}"
        parts = [self.declared or self.pattern, years, *(x.removeprefix(":") for x in zones)]
        return ", ".join(x for x in parts if x)

    @property
    def other_centuries(self) -> list[tuple[float, float, float]]:
        """The ranges in which a guessed century would be off by one, as (low, high, shift back).

        A date in such a range with a year of four digits then matches the same day with two. The
        first of January 1900 is left alone, since it often stands for no date.
        """
        if not (self.is_century_guessed and self.features):
            return []
        low, high = self.features[0].low, self.features[0].high
        if not high - low < CENTURY:
            return []
        first = pd.Timestamp("1900-03-01").timestamp()
        return [
            (max(low - shift, first), min(high - shift, first + 2 * CENTURY), shift)
            for shift in (CENTURY, -CENTURY)
        ]

    def _fit_features(self, values: Array, rows: Array) -> list[Feature]:
        """Fits a feature to the time itself, and one to its phase in each cycle that repeats."""
        if not (features := super()._fit_features(values, rows)):
            return []
        inner = inliers_of(values)
        day, week, year = (_fit_cycle(values[inner], rows[inner], period) for period in _CYCLES)
        # If the year does not repeat, a second copy of the time helps networks to fit the seasons.
        return [x for x in (features[0], day, week, year or features[0]) if x is not None]

    def learn(
        self,
        title: str,
        raw: RawColumn,
        parts: DateParts | None = None,
        deadline: float | None = None,
    ) -> ParsedColumn:
        """Learns the column's layout and zones, and parses it. `parts` saves splitting it again."""
        self.pattern = self.declared and date_part(self.declared)
        if isinstance(raw, Times):
            self.zones = [] if raw.zone is None else [canonical(raw.zone)]
            return self.parse(title, raw)
        cells = as_cells(title, raw)
        parts = parts or split_dates(cells.distinct, self.rules, self.declared, deadline)
        if self.declared is None and any(
            isinstance(x, str) and not is_missing(x) for x in cells.distinct
        ):
            layouts = find_layouts(distinct_dates(parts))
            layouts = layouts or find_layouts(distinct_dates(parts, cells.common_indices))
            self.pattern = _only_layout(title, cells, parts, layouts, is_training=True)
        return self._read(title, cells, parts, is_training=True)

    def parse(self, title: str, raw: RawColumn) -> ParsedColumn:
        parsed = self._parse_as_written(title, raw)
        values = parsed.values
        for low, high, shift in self.other_centuries:
            values = np.where((low <= values) & (values <= high), values + shift, values)
        return parsed._replace(values=values)

    def _parse_as_written(self, title: str, raw: RawColumn) -> ParsedColumn:
        if not isinstance(raw, Cells) and np.isnan(raw.values).all():
            return ParsedColumn(raw.values)
        if not isinstance(raw, Times):
            cells = as_cells(title, raw)
            return self._read(title, cells, split_dates(cells.distinct, self.rules, self.declared))
        zone = canonical(raw.zone or "")
        self._check_zone(title, zone, "its times")
        if not zone:
            return ParsedColumn(raw.values)
        offsets = offsets_at(raw.values, self.training_zone or zone)
        self._warn_of_zones(title, [zone])
        return ParsedColumn(raw.values + offsets)

    def _quick_value(self, cell: Any) -> float | None:
        if self.is_century_guessed:
            return None
        is_iso = self.pattern == ISO and self.declared is None
        if type(cell) is str and is_iso and "." not in cell and PLAIN_ISO.fullmatch(cell):
            with contextlib.suppress(ValueError):
                cell = dt.datetime.fromisoformat(cell)
        if type(cell) not in (dt.datetime, pd.Timestamp) or cell.tzinfo not in (None, dt.UTC):
            return None
        is_training_zone = self.zones == ([] if cell.tzinfo is None else ["UTC"])
        return cell.replace(tzinfo=dt.UTC).timestamp() if is_training_zone else None

    def _check_zone(self, title: str, zone: str, what: str) -> None:
        if bool(zone) != bool(self.zones):
            known = f"a time zone ({', '.join(self.zones[:3])})" if self.zones else "no time zone"
            raise ValueError(
                f"{title} is read as times with {known}, but has {what} with {zone or 'none'}. "
                "Give all of its times a zone, or none."
            )

    def _warn_of_zones(self, title: str, zones: list[str]) -> None:
        """Warns of times in a new fixed zone, such as UTC, which may have lost their local hour."""
        if self.training_zone is None and len(set(zones)) == 1 and zones[0] not in self.zones:
            offset = zone_named(zones[0])
            if offset is not None and offset.utcoffset(None) is not None:
                warnings.warn(
                    f"{title} had times in {', '.join(self.zones[:3])} in training, and now in "
                    f"{zones[0]}, which is taken for their local time.",
                    stacklevel=10,
                )

    def _days_of(self, title: str, cells: Cells, parts: DateParts) -> tuple[Array, Array]:
        """Returns each cell's day, and whether its year has two digits.

        ISO 8601 cannot be misread, so it is taken beside any layout.
        """
        indices, dates = pd.factorize(np.array(parts.dates, object), sort=True)
        days = days_in(dates.tolist(), self.pattern or ISO)
        is_iso = np.isnan(days)
        if is_iso.any():
            days[is_iso] = days_in(dates[is_iso].tolist(), ISO)
            if self.declared is None and self.pattern in (None, ISO) and np.isnan(days).all():
                layouts = [] if self.odd_cell else find_layouts(dates.tolist())
                layout = _only_layout(title, cells, parts, layouts, is_training=False)
                days = days_in(dates.tolist(), layout)
                if "%y" in layout and self.rules > 1 and self.features:
                    middle = years_of(np.array(2 * self.features[0].centre))
                    days = _moved_to(days, int(middle) - 50)
        days = np.where(indices < 0, parts.days, np.append(days, np.nan)[indices])
        is_short = "%y" in standard_layout(self.declared or self.pattern or "")
        return days, is_short & ~np.append(is_iso, False)[indices] & ~np.isnan(days)

    def _learn_century(self, title: str, cells: Cells, days: Array, is_short: Array) -> None:
        is_whole, counts = ~np.isnan(days) & ~is_short, cells.counts
        self.is_century_guessed = are_few(counts[is_whole].sum(), counts[is_short].sum())
        middle = _USUAL_YEAR if self.is_century_guessed else np.median(years_of(days[is_whole]))
        self.first_year = _first_year(title, years_of(days[is_short]), float(middle))

    def _learn_zones(self, cells: Cells, zones: Array, is_read: Array) -> None:
        """Notes the column's zones, unless only a few of its times have one."""
        counts, is_zoned = cells.counts, is_read & (zones != "")
        if not are_few(counts[is_zoned].sum(), counts[is_read].sum()):
            self.zones = sorted(set(zones[is_zoned].tolist()))

    def _read(
        self, title: str, cells: Cells, parts: DateParts, is_training: bool = False
    ) -> ParsedColumn:
        days, is_short = self._days_of(title, cells, parts)
        if is_training and is_short.any():
            self._learn_century(title, cells, days, is_short)
        if self.first_year is not None:
            days[is_short] = _moved_to(days[is_short], self.first_year)
        values = days + np.where(parts.clocks <= DAY, parts.clocks, np.nan)
        zones, is_read = np.array(parts.zones, object), ~np.isnan(values)
        if is_training:
            self._learn_zones(cells, zones, is_read)
        has_digits = pd.notna(np.array(parts.dates, object)) | (parts.clocks != 0)
        odd = np.flatnonzero(np.where(is_read, (zones != "") != bool(self.zones), has_digits))
        if is_training:
            self._note_odd_cells(cells, odd, values)
        if is_training and self.declared and not is_read.any():
            odd = np.flatnonzero([not is_missing(cell) for cell in cells.distinct])
        if not self._allows_odd_cells(cells, odd):
            if is_read[odd[0]]:
                self._check_zone(title, zones[odd[0]], cells.describe(odd[0]))
            raise ValueError(
                f"{title} held dates written as {self.declared or self.pattern or ISO} in "
                f"training, but has {cells.describe(odd[0])}. A column has one layout."
            )
        values[odd], is_read[odd] = np.nan, False
        words = {x: word_of(cells.distinct[x]) for x in np.flatnonzero(~is_read).tolist()}
        if self.zones:
            zones[~is_read] = None
            numbers, present = pd.factorize(zones, sort=True)
            for number, zone in enumerate(present):
                is_own = numbers == number
                values[is_own] = self._in_training_zone(title, values[is_own], zone)
            self._warn_of_zones(title, present.tolist())
        return ParsedColumn(values[cells.indices], cells, words)

    def _in_training_zone(self, title: str, clocks: Array, zone: str) -> Array:
        known = self.training_zone
        if known is None or zone == known or zone in abbreviations_of(known) - {"UTC"}:
            return clocks
        if zone_named(zone) is None:
            raise ValueError(
                f"{title} had times in {known} in training, and now has {zone}, whose offset its "
                "name does not tell. Give an offset, or a name such as Europe/Paris."
            )
        utc = to_utc(clocks, zone)
        return utc + offsets_at(utc, known)
