"""Parses durations and times of day, as seconds."""

from __future__ import annotations

import contextlib
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..._types import Array
from .date_parsing import CLOCK, DAY, YEAR, clock_seconds

# What `column_types` calls the two meanings of a clock with two fields, such as 12:30.
HOURS, MINUTES = "%H:%M", "%M:%S"
# The layouts in `column_types` that mean durations, and how each reads a clock with two fields.
CLOCKS = {
    HOURS: HOURS,
    MINUTES: MINUTES,
    "%M:%S.%f": MINUTES,
    "%H:%M:%S": None,
    "%H:%M:%S.%f": None,
}
# The seconds in each unit, by its name in lower case and in the singular.
TIME_UNITS = {
    name: seconds
    for names, seconds in (
        ("ms millisecond", 1e-3),
        ("s sec second", 1.0),
        ("m min minute", 60.0),
        ("h hr hour", 3600.0),
        ("d day", DAY),
        ("w wk week", 7 * DAY),
    )
    for name in names.split()
}

_DAYS_AND_CLOCK = re.compile(rf"(?:(?P<days>-?\d+) days?,? ?\+?)?(?:{CLOCK})?")
_LONG_CLOCK = re.compile(r"(-?\d{1,5}:[0-5]\d)(:[0-5]\d)?([.,]\d+)?")
_AMOUNT = r"\d+(?:\.\d+)?"
_ISO = re.compile(
    rf"[-+]?P(?!$)(?:{_AMOUNT}Y)?(?:{_AMOUNT}M)?(?:{_AMOUNT}W)?(?:{_AMOUNT}D)?"
    rf"(?:T(?!$)(?:{_AMOUNT}H)?(?:{_AMOUNT}M)?(?:{_AMOUNT}S)?)?"
)
# pandas takes months (here N) for minutes, misreads fractions, and refuses years and long numbers.
_MISREAD = re.compile(r"(\d+\.\d+|\d{3,}|\d+(?=[YN]))([YNWDHMS])")
_ISO_UNITS = {"Y": YEAR, "N": YEAR / 12} | {x: TIME_UNITS[x.lower()] for x in "WDHMS"}
_SEVERAL_UNITS = re.compile(rf"-?(?:{_AMOUNT} ?[a-z]+,? ?){{2,5}}")


class Duration(NamedTuple):
    seconds: float
    is_short: bool = False  # whether it has two fields, here taken for hours and minutes


def clock_in(text: str) -> Duration | None:
    """Reads a time of day, or a duration as Python and pandas print it."""
    if not (text and (found := _DAYS_AND_CLOCK.fullmatch(text))):
        return None
    is_short = not (found["days"] or found["second"] or found["half"])
    return Duration(int(found["days"] or 0) * DAY + clock_seconds(found), is_short)


def _pandas_seconds(text: str) -> float:
    return float(pd.Timedelta(text) / pd.Timedelta(seconds=1))


def _iso_seconds(text: str) -> float:
    date, mark, time = text.lstrip("+-P").partition("T")
    terms = date.replace("M", "N") + mark + time
    seconds = sum(float(amount) * _ISO_UNITS[unit] for amount, unit in _MISREAD.findall(terms))
    seconds += _pandas_seconds("P0D" + _MISREAD.sub("", terms))
    return -seconds if text[0] == "-" else seconds


def duration_in(text: str) -> Duration | None:
    """Reads ISO 8601, "1h 30m", and clocks that no day has, such as 100:30:00 or 59:30.5."""
    with contextlib.suppress(ValueError, OverflowError, KeyError):
        if "P" in text[:2] and _ISO.fullmatch(text := text.replace(",", ".")):
            return Duration(_iso_seconds(text))
        if found := _LONG_CLOCK.fullmatch(text):
            start, seconds, fraction = found.groups("")
            rest = float("0" + fraction.replace(",", ".")) * (1 if seconds else 60)
            whole = _pandas_seconds(start + (seconds or ":00"))
            return Duration(whole - rest if text[0] == "-" else whole + rest, not seconds)
        if _SEVERAL_UNITS.fullmatch(text := text.casefold()):
            terms = re.findall(rf"({_AMOUNT}) ?([a-z]{{2,}}?(?=s\b)|[a-z]+)", text)
            units = [TIME_UNITS[unit] for _, unit in terms]
            if units == sorted(set(units), reverse=True):
                total = sum(float(x[0]) * unit for x, unit in zip(terms, units, strict=True))
                return Duration(-total if text[0] == "-" else total)
    return None


def are_minutes(short: Array, others: Array) -> bool:
    """Whether clocks with two fields are minutes and seconds, given the column's other durations.

    Both are in seconds, with the short ones taken for hours and minutes. They are minutes if as
    hours they would be far longer than the others, and would not be times of day beside those.
    """
    if np.mean(short % 60 != 0) > 0.5:  # only seconds have a fraction
        return True
    hours = np.quantile(abs(short), 0.9) / 3600
    if not len(others):
        return bool(hours >= 25)
    usual, long = np.quantile(abs(others), [0.5, 0.9]) / 3600
    return bool(hours > 3 * long and (hours >= 25 or usual < 4))
