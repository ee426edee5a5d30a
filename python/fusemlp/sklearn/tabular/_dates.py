"""Dates and times, as people write them.

A time of day and a zone explain themselves. Only the date needs a layout, which pandas finds.
"""

from __future__ import annotations

import contextlib
import datetime as dt
import re
import warnings
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from ..._data import Array
from . import _zones
from ._cells import Cells, Raw, Times, as_cells, is_marker
from ._features import PERIODS, check_list
from ._measures import Measure, Parsed, word_of

_ISO = "%Y-%m-%d"
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
CLOCK = (
    r"(?P<hour>\d\d?)(?::(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?|(?=\s*[AaPp]\.?[Mm]\b))"
    r"(?:\s*(?P<half>[AaPp])\.?[Mm]\b\.?)?"
)
_ZONE = (
    rf"(?:UTC|GMT)?[+-]\d\d?(?::?\d\d)?|[A-Z][a-z]+/[\w/+-]+|(?!(?i:{_MONTHS}))(?:Z|[A-Z]{{2,5}})\b"
)
# The clock and its zone, with whatever joins them to the date.
_TIME = re.compile(
    rf"(?:T|(?<=\d{{4}}):|,?\s+(?:(?i:at)\s+|- )?|^){CLOCK}"
    rf"(?:\s*(?P<zone>{_ZONE})(?:\s*[(\[].*[)\]])?)?(?![\d:])"
)
_RESPELLINGS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b\.?,?", ""),
        (r"(?<=\d)(st|nd|rd|th)\b( of\b)?", ""),
        (rf"({_MONTHS})(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?(?![a-z])", r"\1"),
        (r"[年月]\s*(?=\d)", "-"),
        (r"[月日]", ""),
    )
]
_QUARTER = re.compile(r"(\d{4})[- ]?Q([1-4])|Q([1-4])[- ](\d{4})")
# A date has a month's name and a number, or three numbers, or a year and a month.
_SHAPE = re.compile(
    rf"(?=.*\d)(\d++\W*+)*(?i:{_MONTHS})(\W*+\d++)*|\d+([-/]|\. ?)\d+([-/]|\. ?)\d+\.?"
    r"|\d{4}[-/]\d\d?|\d\d?[-/]\d{4}|\d{8}"
)

_PLAIN = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d)?Z?)?")


class Stamps(NamedTuple):
    """Distinct cells, taken apart."""

    dates: list[str | None]  # None for a cell that has no digit
    clocks: Array  # seconds into the day
    zones: list[str]  # "" for none


def clock_seconds(found: re.Match[str]) -> float:
    hour = int(found["hour"] or 0)
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"] in "Pp")
    return (
        hour * 3600
        + int(found["minute"] or 0) * 60
        + float((found["second"] or "0").replace(",", "."))
    )


def _as_text(cell: Any) -> str:
    if isinstance(cell, pd.Period):
        cell = cell.start_time
    elif isinstance(cell, np.datetime64):
        cell = pd.Timestamp(cell)
    if isinstance(cell, dt.datetime) and (key := getattr(cell.tzinfo, "key", None)):
        return f"{cell.replace(tzinfo=None).isoformat()} {key}"
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return cell.isoformat() if isinstance(cell, dt.date) else str(cell)


def _respelt(date: str) -> str:
    """Without a weekday, and with a month's name in three letters."""
    if found := _QUARTER.fullmatch(date):
        return f"{found[1] or found[4]}-{3 * int(found[2] or found[3]) - 2:02}-01"
    for pattern, replacement in _RESPELLINGS:
        date = pattern.sub(replacement, date)
    return " ".join(date.split()).strip(",").title()


def take_apart(cells: list[Any]) -> Stamps:
    dates: list[str | None] = []
    clocks, zones = np.zeros(len(cells)), [""] * len(cells)
    respelt: dict[str, str | None] = {}
    for place, cell in enumerate(cells):
        text = "" if cell is None else (cell if type(cell) is str else _as_text(cell)).strip()
        if (
            len(text) > 14 and text[8] == "T" and text[9:15].isdecimal()
        ):  # ISO 8601 without separators
            text = f"{text[:11]}:{text[11:13]}:{text[13:]}"
        if len(text) < 80 and (found := _TIME.search(text)):
            clocks[place], zones[place] = clock_seconds(found), found["zone"] or ""
            text = text[: found.start()] + " " + text[found.end() :]
        elif text.endswith((" UTC", " GMT")):
            text, zones[place] = text[:-4], "UTC"
        if text not in respelt:
            has_date = any(map(str.isdecimal, text)) and not is_marker(cell)
            respelt[text] = _respelt(text[:80].strip()) if has_date else None
        dates.append(respelt[text])
    names = {zone: _zones.canonical(zone) for zone in set(zones)}
    return Stamps(dates, clocks, [names[zone] for zone in zones])


def _days(dates: list[str], layout: str) -> Array:
    """In seconds since 1970, with NaN for what does not fit the layout."""
    found = pd.to_datetime(pd.Index(dates, object), format=layout, errors="coerce")
    return (found.to_numpy("datetime64[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def _guesses(date: str) -> set[str]:
    """pandas knows only whole dates with whole years, so a shorter one is filled in for it."""
    fields = re.findall(r"\d+|[A-Za-z]+", date)
    gap = next(iter(re.findall(r"\W+", date)), "")
    day = f"15{gap}" if len(fields) == 2 and (fields[0].isalpha() or len(fields[1]) == 4) else ""
    trials = [(date, "%Y")]
    # A version such as 1.2.10, a range such as 10-12 and a day such as Jan 15 are not dates.
    is_padded = all(len(field) > 1 for field in fields)
    if max(map(len, fields)) < 4 and (
        gap == "-" and day if len(fields) == 2 else gap != "." or is_padded
    ):
        trials = [(f"{date[:-2]}20{date[-2:]}", "%y"), (f"20{date}", "%y")]
    layouts = set()
    for text, year in trials:
        for is_day_first in (False, True):
            with warnings.catch_warnings(action="ignore"):
                layout = guess_datetime_format(day + text, dayfirst=is_day_first) or ""
            if (
                "%Y" in layout
                and re.search("%[mbB]", layout)
                and not re.match("%Y.*%d.*%[mbB]", layout)
            ):
                layout = layout.removeprefix(f"%d{gap}" if day else "")
                layouts.add(layout.replace("%Y", year).replace("%B", "%b"))
    return layouts


def find_layouts(dates: list[str]) -> list[str]:
    """Those that read the most of these distinct dates. There are none if few are dates at all."""
    shaped = [date for date in dates if _SHAPE.fullmatch(date)]
    if 2 * len(shaped) <= len(dates):
        return []
    guesses = {layout for date in shaped[:: -(-len(shaped) // 8)] for layout in _guesses(date)}
    read = {layout: _days(shaped, layout) for layout in sorted(guesses)}
    counts = {layout: np.count_nonzero(~np.isnan(days)) for layout, days in read.items()}
    most = max(counts.values(), default=0)
    best = [layout for layout in read if counts[layout] == most and 3 * most > len(dates)]
    # A short year may stand first only if that makes fewer years, and the month has no name.
    years = {
        x: len(np.unique(read[x].astype("datetime64[s]").astype("datetime64[Y]"))) for x in best
    }
    fewest = min((years[x] for x in best if not x.startswith("%y")), default=np.inf)
    return [
        x
        for x in best
        if not x.startswith("%y") or fewest == np.inf or (years[x] < fewest and "%b" not in x)
    ]


def distinct_dates(stamps: Stamps) -> list[str]:
    return sorted({date for date in stamps.dates if date is not None})


def _one_layout(
    title: str, cells: Cells, stamps: Stamps, layouts: list[str], is_training: bool
) -> str:
    if len(layouts) > 1:
        place = next(place for place, date in enumerate(stamps.dates) if date is not None)
        override = f"column_types={{{title.partition('column ')[2]}: {layouts[0]!r}}}"
        raise ValueError(
            f"{title} is ambiguous: day and month cannot be told apart in dates such as "
            f"{cells.describe(place)}, which fit {' and '.join(layouts)}. "
            + (f"Say which, as with {override}." if is_training else "Convert them to dates first.")
        )
    return layouts[0] if layouts else _ISO


@dataclass(kw_only=True)
class DateReading(Measure):
    """Its values are the seconds since 1970 on the local clock.

    If training had one zone, and one whose offsets are known, all times are moved to that zone.
    Otherwise each is on the clock of its own.
    """

    kind: ClassVar[str] = "date"
    periods: ClassVar[tuple[float, ...]] = (0.0, *PERIODS)
    pattern: str | None = None  # as for strptime; None if training had no text
    zones: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_list("pattern", [self.pattern], str | None)
        check_list("zones", self.zones, str)

    @property
    def home_zone(self) -> str | None:
        is_single = len(self.zones) == 1 and _zones.zone_named(self.zones[0]) is not None
        return self.zones[0] if is_single else None

    @property
    def layout(self) -> str:
        zones = self.zones if len(self.zones) < 4 else [f"{len(self.zones)} zones"]
        return ", ".join(filter(None, [self.pattern, *zones]))

    def learn(
        self, title: str, raw: Raw, stamps: Stamps | None = None, layouts: list[str] | None = None
    ) -> Parsed:
        """Settles how the column is written, and reads it. The last two may be known already."""
        if isinstance(raw, Times):
            self.zones = [] if raw.zone is None else [_zones.canonical(raw.zone)]
            return self.parse(title, raw)
        cells = as_cells(title, raw)
        stamps = stamps or take_apart(cells.distinct)
        if self.pattern is None and any(
            isinstance(x, str) and not is_marker(x) for x in cells.distinct
        ):
            layouts = layouts or find_layouts(distinct_dates(stamps))
            self.pattern = _one_layout(title, cells, stamps, layouts, is_training=True)
        self.zones = sorted(set(stamps.zones) - {""})
        return self._read(title, cells, stamps)

    def parse(self, title: str, raw: Raw) -> Parsed:
        if isinstance(raw, Cells) or not (isinstance(raw, Times) or np.isnan(raw.values).all()):
            cells = as_cells(title, raw)
            return self._read(title, cells, take_apart(cells.distinct))
        zone = _zones.canonical(raw.zone or "") if isinstance(raw, Times) else ""
        if np.isnan(raw.values).all():
            return Parsed(raw.values)
        self._check_zone(title, zone, "its times")
        if not zone:
            return Parsed(raw.values)
        offsets = _zones.offsets_at(raw.values, self.home_zone or zone)
        self._warn_of_zones(title, [zone])
        return Parsed(raw.values + offsets)

    def _value_in(self, cell: Any) -> float | None:
        if type(cell) is str and self.pattern == _ISO and _PLAIN.fullmatch(cell):
            with contextlib.suppress(ValueError):
                cell = dt.datetime.fromisoformat(cell)
        if type(cell) not in (dt.datetime, pd.Timestamp) or cell.tzinfo not in (None, dt.UTC):
            return None
        is_at_home = self.zones == ([] if cell.tzinfo is None else ["UTC"])
        return cell.replace(tzinfo=dt.UTC).timestamp() if is_at_home else None

    def _check_zone(self, title: str, zone: str, what: str) -> None:
        if bool(zone) != bool(self.zones):
            known = f"a time zone ({', '.join(self.zones[:3])})" if self.zones else "no time zone"
            raise ValueError(
                f"{title} is read as times with {known}, but has {what} with {zone or 'none'}. "
                "Give all of its times a zone, or none."
            )

    def _warn_of_zones(self, title: str, zones: list[str]) -> None:
        """Times that were moved to another zone, such as UTC, have lost their local hour."""
        if self.home_zone is None and len(set(zones)) == 1 and zones[0] not in self.zones:
            offset = _zones.zone_named(zones[0])
            if offset is not None and offset.utcoffset(None) is not None:
                warnings.warn(
                    f"{title} had times in {', '.join(self.zones[:3])} in training, and now in "
                    f"{zones[0]}, which is taken for their local time.",
                    stacklevel=9,
                )

    def _days_of(self, title: str, cells: Cells, stamps: Stamps) -> Array:
        """ISO 8601 cannot be misread, so it is taken beside any layout."""
        dates = distinct_dates(stamps)
        days = _days(dates, self.pattern or _ISO)
        if (unread := np.flatnonzero(np.isnan(days))).size:
            rest = [dates[index] for index in unread]
            days[unread] = _days(rest, _ISO)
            if self.pattern in (None, _ISO) and np.isnan(days).all():
                days = _days(
                    dates, _one_layout(title, cells, stamps, find_layouts(dates), is_training=False)
                )
        by_date = dict(zip(dates, days.tolist(), strict=True))
        return np.array([np.nan if date is None else by_date[date] for date in stamps.dates])

    def _read(self, title: str, cells: Cells, stamps: Stamps) -> Parsed:
        values = self._days_of(title, cells, stamps) + np.where(
            stamps.clocks <= 86_400, stamps.clocks, np.nan
        )
        words = {}
        for place in np.flatnonzero(np.isnan(values)).tolist():
            if stamps.dates[place] is not None or stamps.clocks[place]:
                raise ValueError(
                    f"{title} held dates written as {self.pattern or _ISO} in training, but has "
                    f"{cells.describe(place)}. A column has one layout."
                )
            words[place] = word_of(cells.distinct[place])
        zones = np.array(stamps.zones, object)
        zones[np.isnan(values)] = None
        present = sorted(set(zones.tolist()) - {None})
        for zone in present:
            places = np.flatnonzero(zones == zone)
            self._check_zone(title, zone, cells.describe(places[0]))
            values[places] = self._at_home(title, values[places], zone)
        if self.zones:
            self._warn_of_zones(title, present)
        return Parsed(values[cells.places], cells, words)

    def _at_home(self, title: str, clocks: Array, zone: str) -> Array:
        if (
            (home := self.home_zone) is None
            or zone == home
            or zone in _zones.abbreviations_of(home) - {"UTC"}
        ):
            return clocks
        if _zones.zone_named(zone) is None:
            raise ValueError(
                f"{title} had times in {home} in training, and now has {zone}, whose offset its "
                "name does not tell. Give an offset, or a name such as Europe/Paris."
            )
        utc = _zones.to_utc(clocks, zone)
        return utc + _zones.offsets_at(utc, home)


def date_pattern(layout: str) -> str:
    """The part of a user's strptime layout that `take_apart` leaves of a text."""
    layout = re.sub(
        r"(T|,?\s+(at\s+)?|:|^)(%[HI]:%M(:%S([.,]%f)?)?|%I(?=\s*%p))(\s*%p)?(\s*(%[zZ]|Z|UTC))*",
        " ",
        layout,
    )
    layout = " ".join(re.sub(r"%[aA]\.?,?", "", layout).replace("%B", "%b").split()).strip(",")
    if not (re.search("%[Yy]", layout) and re.search("%[mbj]", layout)):
        raise ValueError("it names no year and month")
    _days([], layout)
    return layout
