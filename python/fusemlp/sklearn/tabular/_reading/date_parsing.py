"""Splits written times into a date, a clock and a zone, and finds the layout of the dates.

A clock and a zone can be read without a layout. Only the date needs one, which pandas guesses.
"""

from __future__ import annotations

import datetime as dt
import math
import re
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from ..._types import Array
from .cells import RULES, is_missing, seconds_of, without_footnotes
from .deadlines import in_blocks
from .layouts import read_by_layout
from .zones import canonical, typed_name

DAY = 86_400.0
YEAR = 365.2425 * DAY
ISO = "%Y-%m-%d"
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
CLOCK = (
    r"(?P<hour>\d\d?)(?::(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?|(?=\s*[AaPp]\.?[Mm]\b))"
    r"(?:\s*(?P<half>[AaPp])\.?[Mm]\b\.?)?"
)
_ABBREVIATION = rf"(?!(?i:{_MONTHS}))(?:Z|[A-Z]{{2,5}})\b"
_ZONE = rf"(?:UTC|GMT)?[+-]\d\d?(?::?\d\d)?|[A-Z][A-Za-z]+/[\w/+-]+|{_ABBREVIATION}"
# A zone may be followed by its name, and in Go by the reading of a monotonic clock.
_AFTER_ZONE = rf"(?:\s*[(\[].*[)\]]| (?:{_ABBREVIATION}|[+-]\d+)(?: m=\S+)?)?"
# This matches the clock and its zone, with whatever joins them to the date.
_TIME = re.compile(
    rf"(?:T|(?<=\d{{4}}):|,?\s+(?:(?i:at)\s+|- )?|^){CLOCK}"
    rf"(?:\s*(?P<zone>{_ZONE}){_AFTER_ZONE})?(?![\d:])"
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

PLAIN_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:([T ])\d\d:\d\d(:\d\d)?(\.\d+)?(Z?))?")
# From this many cells on, pandas reads plain ISO 8601 faster than `_split` does.
_MANY_CELLS = 200


class DateParts(NamedTuple):
    """The date, the clock and the zone of each distinct cell."""

    dates: list[str | None]  # None for a cell that has no digit
    clocks: Array  # seconds into the day
    zones: list[str]  # "" for none
    days: Array  # the start of the day where a declared layout has read it, and otherwise NaN


def clock_seconds(found: re.Match[str]) -> float:
    hour, minute, second, half = found.group("hour", "minute", "second", "half")
    hours = int(hour or 0)
    if half:
        hours = hours % 12 + (12 if half in "Pp" else 0)
    return hours * 3600 + int(minute or 0) * 60 + float((second or "0").replace(",", "."))


def _as_text(cell: Any, rules: int) -> tuple[str, str]:
    """Returns the text of a cell of another type, and the name of its zone if it has one."""
    if isinstance(cell, pd.Period):
        cell = cell.start_time
    elif isinstance(cell, np.datetime64):
        cell = pd.Timestamp(cell)
    if isinstance(cell, dt.datetime) and cell.tzinfo is not None:
        # These are the names in zoneinfo and in pytz.
        key = getattr(cell.tzinfo, "key", None) or getattr(cell.tzinfo, "zone", None)
        if key:
            zone = typed_name(key) if rules > 1 else key
            return cell.replace(tzinfo=None).isoformat(), zone
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return cell.isoformat() if isinstance(cell, dt.date) else str(cell), ""


def _normalised(date: str) -> str:
    """Returns a date without its weekday, and with the month's name in three letters."""
    if found := _QUARTER.fullmatch(date):
        return f"{found[1] or found[4]}-{3 * int(found[2] or found[3]) - 2:02}-01"
    for pattern, replacement in _RESPELLINGS:
        date = pattern.sub(replacement, date)
    return " ".join(date.split()).strip(",").title()


def _split(cell: Any, rules: int) -> tuple[str, float, str]:
    """Returns the text of the date, the seconds into the day, and the zone."""
    text, zone = (cell.strip(), "") if type(cell) is str else _as_text(cell, rules)
    if len(text) > 14 and text[8] == "T" and text[9:15].isdecimal():  # ISO 8601 without separators
        text = f"{text[:11]}:{text[11:13]}:{text[13:]}"
    if len(text) < 80:
        text = without_footnotes(text)
        if found := _TIME.search(text):
            start, end = found.span()
            return f"{text[:start]} {text[end:]}", clock_seconds(found), found["zone"] or zone
    return (text[:-4], 0, "UTC") if text.endswith((" UTC", " GMT")) else (text, 0, zone)


def _read_plain(cells: list[Any]) -> tuple[Array, list[str]]:
    """Reads many cells at once if they have the form of the first, and that is plain ISO 8601."""
    first = next((cell for cell in cells if cell is not None), None)
    found = len(cells) >= _MANY_CELLS and type(first) is str and PLAIN_ISO.fullmatch(first)
    if not found or not found[1]:
        return np.full(len(cells), np.nan), [""] * len(cells)
    ending = found[4]
    texts = [x.removesuffix(ending) if type(x) is str and x.endswith(ending) else "" for x in cells]
    layout = f"{ISO}{found[1]}%H:%M{':%S' if found[2] else ''}{'.%f' if found[3] else ''}"
    return read_by_layout(texts, layout)[0], [ending] * len(cells)


def _split_block(
    cells: list[Any], rules: int, layout: str | None, normalised: dict[str, str | None]
) -> DateParts:
    moments, zones = _read_plain(cells) if layout is None else read_by_layout(cells, layout)
    days = np.floor(moments / DAY) * DAY
    clocks, dates = moments - days, np.full(len(cells), None, object)
    is_read = ~np.isnan(moments)
    if layout is None and is_read.any():
        indices, distinct = pd.factorize(days[is_read].astype("datetime64[s]"))
        dates[is_read] = np.datetime_as_string(distinct, "D").astype(object)[indices]
        days[:] = np.nan
    date_list, clock_list = dates.tolist(), clocks.tolist()
    for index in np.flatnonzero(~is_read).tolist():
        text, clock_list[index], zones[index] = _split(cells[index], rules)
        if text not in normalised:
            has_date = any(map(str.isdecimal, text)) and not is_missing(cells[index])
            normalised[text] = _normalised(text[:80].strip()) if has_date else None
        date_list[index] = normalised[text]
    names = {zone: canonical(zone) for zone in set(zones)}
    return DateParts(date_list, np.array(clock_list, np.float64), [names[x] for x in zones], days)


def split_dates(
    cells: list[Any], rules: int = RULES, layout: str | None = None, deadline: float | None = None
) -> DateParts:
    """Splits each cell into its parts, by the declared `layout` where the cell fits that."""
    normalised: dict[str, str | None] = {}
    blocks = [_split_block(x, rules, layout, normalised) for x in in_blocks(cells, deadline)]
    return DateParts(
        [date for block in blocks for date in block.dates],
        np.concatenate([block.clocks for block in blocks]),
        [zone for block in blocks for zone in block.zones],
        np.concatenate([block.days for block in blocks]),
    )


def days_in(dates: list[str], layout: str) -> Array:
    """Returns seconds since 1970, with NaN for what does not fit the layout."""
    found = pd.to_datetime(pd.Index(dates, object), format=layout, errors="coerce")
    return seconds_of(found.to_numpy("datetime64[s]"))


def years_of(days: Array) -> Array:
    return days.astype("datetime64[s]").astype("datetime64[Y]").astype(np.int64) + 1970


def _guess_layouts(date: str) -> set[str]:
    """Returns the layouts that a date may have.

    pandas guesses only from whole dates with years of four digits, so a shorter one is filled in.
    """
    fields = re.findall(r"\d+|[A-Za-z]+", date)
    mark = next(iter(re.findall(r"\W+", date)), "")  # what separates the fields
    day = f"15{mark}" if len(fields) == 2 and (fields[0].isalpha() or len(fields[1]) == 4) else ""
    trials = [(date, "%Y")]
    # A version such as 1.2.10, a range such as 10-12 and a day such as Jan 15 are not dates.
    is_padded = all(len(field) > 1 for field in fields)
    may_be_date = mark == "-" and day if len(fields) == 2 else mark != "." or is_padded
    if max(map(len, fields)) < 4 and may_be_date:
        trials = [(f"{date[:-2]}20{date[-2:]}", "%y"), (f"20{date}", "%y")]
    layouts = set()
    for text, year in trials:
        for is_day_first in (False, True):
            with warnings.catch_warnings(action="ignore"):
                layout = guess_datetime_format(day + text, dayfirst=is_day_first) or ""
            has_year_and_month = "%Y" in layout and re.search("%[mbB]", layout)
            if has_year_and_month and not re.match("%Y.*%d.*%[mbB]", layout):
                layout = layout.removeprefix(f"%d{mark}" if day else "")
                layouts.add(layout.replace("%Y", year).replace("%B", "%b"))
    return layouts


def find_layouts(dates: list[str]) -> list[str]:
    """Returns the layouts that read the most of these distinct dates, or none if few are dates."""
    shaped = [date for date in dates if _SHAPE.fullmatch(date)]
    if 2 * len(shaped) <= len(dates):
        return []
    sample = shaped[:: math.ceil(len(shaped) / 8)]
    guesses = {layout for date in sample for layout in _guess_layouts(date)}
    read = {layout: days_in(shaped, layout) for layout in sorted(guesses)}
    counts = {layout: np.count_nonzero(~np.isnan(days)) for layout, days in read.items()}
    most = max(counts.values(), default=0)
    best = [layout for layout in read if counts[layout] == most and 3 * most > len(dates)]
    # A two-digit year is taken to stand first only if that gives fewer distinct years, and the
    # month is a number.
    years = {x: len(np.unique(years_of(read[x]))) for x in best}
    fewest = min((years[x] for x in best if not x.startswith("%y")), default=np.inf)
    if fewest == np.inf:
        return best
    return [x for x in best if not x.startswith("%y") or (years[x] < fewest and "%b" not in x)]


def distinct_dates(parts: DateParts, indices: list[int] | None = None) -> list[str]:
    """Returns the sorted distinct dates of all the cells, or of those at the indices."""
    dates = parts.dates if indices is None else [parts.dates[index] for index in indices]
    return sorted({date for date in dates if date is not None})
