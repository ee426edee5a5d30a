"""Looks up time zones by name or by offset, and converts times between them."""

from __future__ import annotations

import contextlib
import datetime as dt
import functools
import re
import zoneinfo

import numpy as np
import pandas as pd

from ..._types import Array

_OFFSET = re.compile(r"(?:UTC|GMT|Z)?(?:([+-])(\d\d?)(?::?([0-5]\d))?)?")


@functools.lru_cache(1024)
def zone_named(name: str) -> dt.tzinfo | None:
    """Returns the zone, or None if the name does not tell the offset, as with CST.

    A colon in front, as in POSIX, marks a name as one of the time zone database.
    """
    with contextlib.suppress(ValueError, KeyError, OSError):
        if name and (found := _OFFSET.fullmatch(name)):
            sign, hours, minutes = found.groups("0")
            offset = dt.timedelta(hours=int(hours), minutes=int(minutes))
            return dt.timezone(-offset if sign == "-" else offset)
        if not (name.isupper() and name.isalpha()):
            return zoneinfo.ZoneInfo(name.removeprefix(":"))
    return None


def canonical(name: str) -> str:
    """Returns the same name for all the spellings of an offset."""
    return name if name[:1] == ":" or (zone := zone_named(name)) is None else str(zone)


def typed_name(key: str) -> str:
    """Returns the name for the zone of a time dtype, in which even CET or EST is unambiguous."""
    return f":{key}" if zone_named(key) is None and zone_named(f":{key}") is not None else key


def _moments(seconds: Array) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(np.floor(seconds).astype("datetime64[s]"))


def offsets_at(utc: Array, name: str) -> Array:
    """Returns the seconds by which the zone's clocks are ahead of UTC at those times."""
    # pandas fails where a local time would leave the years 1 to 9999.
    moments = _moments(np.clip(utc, -6.2e10, 2.5e11))
    clocks = moments.tz_localize(dt.UTC).tz_convert(zone_named(name)).tz_localize(None)
    return (clocks - moments).total_seconds().to_numpy()


def to_utc(clock: Array, name: str) -> Array:
    """Converts local times to UTC. A skipped or repeated hour counts as one of its neighbours."""
    return clock - offsets_at(clock - offsets_at(clock, name), name)


def abbreviations_of(name: str) -> set[str | None]:
    """Returns the zone's abbreviations in this century, such as CET and CEST."""
    days = (dt.datetime(year, month, 1) for year in (2000, 2030) for month in (1, 7))
    return {day.replace(tzinfo=zone_named(name)).tzname() for day in days}


def changes_of(name: str) -> tuple[float, Array, Array]:
    """Returns a zone's offset in 1900, and the UTC time and size of each change until 2100."""
    days = np.arange(-70 * 365, 130 * 366) * 86_400.0
    offsets = offsets_at(days, name)
    before = np.flatnonzero(np.diff(offsets))
    low, high = days[before], days[before + 1]
    while (high - low > 1).any():
        middle = (low + high) // 2
        is_old = offsets_at(middle, name) == offsets[before]
        low, high = np.where(is_old, middle, low), np.where(is_old, high, middle)
    return float(offsets[0]), high, np.diff(offsets)[before]
