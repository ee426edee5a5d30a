"""Reads text by a layout for `strptime`, through pandas."""

from __future__ import annotations

import datetime as dt
import functools
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..._types import Array
from .cells import seconds_of

# This layout means seconds since 1970.
_EPOCH = "%s"
# pandas lacks these directives of C's strftime, so they are replaced.
_SYNONYMS = {
    "%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y", "%r": "%I:%M:%S %p",
    "%e": "%d", "%k": "%H", "%l": "%I", "%h": "%b", "%P": "%p",
}  # fmt: skip
_ZONES = {"%z": r"(Z|[+-]\d\d(?::?\d\d)?)", "%Z": r"([A-Za-z][\w/+-]*|[+-]\d+)"}


class _Layout(NamedTuple):
    format: str  # the layout for pandas, without zones
    ending: str  # appended to each text, to fill the fields that were added to `format`
    zones: re.Pattern[str] | None  # matches a text, with a group for each zone
    digits: int  # the length of a text if the layout has only digits, and otherwise 0


def standard_layout(layout: str) -> str:
    """Returns the layout in directives that pandas knows."""
    layout = re.sub(r"%[-#_:]?(.)", lambda x: _SYNONYMS.get(f"%{x[1]}", f"%{x[1]}"), layout)
    return layout.replace("%Y", "%G") if "%V" in layout else layout


def _zone_finder(layout: str) -> re.Pattern[str]:
    def pattern(part: str) -> str:
        if part in _ZONES:
            return _ZONES[part]
        if part[0] == "%":
            return r"[^\W\d]+" if part[1] in "aAbBp" else r"\d+"
        return r"\s+" if part.isspace() else re.escape(part)

    return re.compile("".join(map(pattern, re.findall(r"(?:%[^zZaAbBp])+|%.|\s+|.", layout))))


@functools.lru_cache(256)
def _prepared(layout: str) -> _Layout:
    """Adapts a layout to pandas, which reads only one zone and no abbreviation of one."""
    layout = re.sub(r"(?<=%[HMSfp])( ?)(Z|UTC|GMT)$", r"\1%Z", standard_layout(layout))
    zones = _zone_finder(layout) if re.search("%[zZ]", layout) else None
    layout, ending = re.sub("%[zZ]", "", layout), ""
    digits = len(layout.replace("%Y", "%y%y")) if re.fullmatch("(%[YymdHMS])+", layout) else 0
    # pandas ignores a week without a weekday, and its default year has no 29 February.
    if re.search("%[UWV]", layout) and not re.search("%[aAuwd]", layout):
        layout, ending = f"{layout}|%w", "|0" if "%U" in layout else "|1"
    if not re.search("%[YyGcx]", layout):
        layout, ending = f"{layout}|%Y", f"{ending}|2000"
    return _Layout(layout, ending, zones, digits)


def check_layout(layout: str) -> None:
    """Raises a ValueError that gives the reason, if pandas cannot use the layout."""
    if "%" not in layout:
        raise ValueError("it has no directive")
    try:
        read_by_layout(["1"], layout)
    except re.error as error:
        raise ValueError("it has a directive twice") from error


def _without_zones(text: str, finder: re.Pattern[str]) -> tuple[str, str]:
    """Returns the rest of the text, and its zone. An offset says more than an abbreviation."""
    if not (found := finder.fullmatch(text)):
        return "", ""
    for group in range(finder.groups, 0, -1):
        text = text[: found.start(group)] + text[found.end(group) :]
    return text, min(found.groups(), key=lambda zone: ("/" not in zone, zone[0] not in "+-"))


def _as_text(cell: Any, digits: int) -> str:
    """Returns a cell as text to parse, with the leading zeros that a number has lost.

    "now" and "today" are blanked, since pandas would read them as the present time.
    """
    if isinstance(cell, int | float | np.integer | np.floating) and cell % 1 == 0:
        return str(int(cell)).zfill(digits)
    text = cell.strip() if isinstance(cell, str) else ""
    return text if len(text) < 100 and text not in ("now", "today") else ""


def read_by_layout(cells: list[Any], layout: str) -> tuple[Array, list[str]]:
    """Returns each cell's seconds since 1970 on its own clock, or NaN, and its zone or ""."""
    if layout == _EPOCH:
        given = [x if isinstance(x, float) else _as_text(x, 0) for x in cells]
        seconds = pd.to_numeric(pd.Series(given, dtype=object), errors="coerce").to_numpy(float)
        return np.where(abs(seconds) < 2.5e11, seconds, np.nan), ["UTC"] * len(cells)
    form, ending, finder, digits = _prepared(layout)
    if not re.search("%[YyGmbBdjcx]", standard := standard_layout(layout)):
        cells = [x.strftime(standard) if isinstance(x, dt.time) else x for x in cells]
    texts, zones = [_as_text(cell, digits) for cell in cells], [""] * len(cells)
    if finder is not None:
        pairs = [_without_zones(text, finder) for text in texts]
        texts, zones = [text for text, _ in pairs], [zone for _, zone in pairs]
    texts = [text + ending for text in texts] if ending else texts
    moments = pd.to_datetime(pd.Index(texts, object), format=form, errors="coerce", cache=False)
    return seconds_of(moments.to_numpy()), zones


def date_part(layout: str) -> str | None:
    """Returns the layout without its clock, zone and weekday, if a year and a month remain."""
    layout = re.sub(
        r"(T|,?\s+(at\s+)?|:|^)(%[HI]:%M(:%S([.,]%f)?)?|%I(?=\s*%p))(\s*%p)?(\s*(%[zZ]|Z|UTC))*",
        " ",
        standard_layout(layout),
    )
    layout = " ".join(re.sub(r"%[aA]\.?,?", "", layout).replace("%B", "%b").split()).strip(",")
    is_date = re.search("%[Yy]", layout) and re.search("%[mbj]", layout)
    return layout if is_date and not re.search("%[HIzZ]", layout) else None
