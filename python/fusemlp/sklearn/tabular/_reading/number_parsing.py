"""Parses the number in one cell, as people write it."""

from __future__ import annotations

import contextlib
import datetime as dt
import re
import unicodedata
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .cells import RULES, without_footnotes
from .deadlines import in_blocks
from .durations import Duration, clock_in, duration_in

_SIGNS = "".join(x for x in map(chr, range(0x20D0)) if unicodedata.category(x) == "Sc")
_CODES = (
    "USD|EUR|GBP|JPY|CHF|CNY|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|BRL|MXN|ZAR|KRW|HKD|SGD|RUB|TRY"
)
_CURRENCY = re.compile(rf"[A-Z]{{0,3}}[{_SIGNS}]|(?i:{_CODES})|Rs\.?|kr\.?")
_NUMBER = re.compile(
    rf"""(?P<limit>[<>]=?|[≤≥])?\s*
    (?P<open>[-+(]?)\s*(?P<currency>{_CURRENCY.pattern})?\s*(?P<sign>[-+(]?)\s*
    (?P<digits>\d(?:[\d.,]|[ '’](?=\d{{3}}))*|[.,]\d+)(?P<power>[eE][-+]?\d+)?
    (?P<close>[-+)]?)\s*
    (?P<unit>(?:[^\W\d_]|[%‰°'"{_SIGNS}])(?:[^\W\d_]|[ .°/^$]|[23](?![^\W_])){{0,15}}?)?
    \s*(?P<end>\)?)""",  # noqa: RUF001
    re.VERBOSE,
)
# This matches a mark of an estimate before a number, and a superscript or a remark after it.
_REMARKS = re.compile(
    r"^(?:[~≈*†]+|(?i:approx|about|ca?)\b\.?)\s*|(?<=[\d%)])[⁰¹²³⁴-⁹ᵃ-ᵛᶜ⁽⁾]+$"
    r"|(?<=\S)\s?\((?:[^\W\d_][\w .]{0,15}|\d)\)$"
)
# Superscript digits after 10 may be a power or a footnote, so such a cell is no number.
_POWER_OF_TEN = re.compile(r"(?<![\d.,])10[⁰¹²³⁴-⁹]")
# Digits that are well formed under each decimal mark. India groups by twos before the last three.
DIGIT_PATTERNS = {
    ".": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3})(?:\.\d*)?"),
    ",": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?"),
}
_SPACES = str.maketrans("", "", " '’")  # noqa: RUF001
_LONGEST = 80
_BOOLEANS = {"true": 1.0, "false": 0.0}


class NumberParts(NamedTuple):
    """A number in text, split into parts. Its value depends on the rest of the column."""

    digits: str  # with its separators, whose meaning depends on the column
    power: str = ""  # an exponent, such as "e-3"
    is_negative: bool = False
    currency: str = ""
    unit: str = ""
    limit: str = ""  # "<" or ">" if the number is only a bound


ParsedCell = NumberParts | Duration | float | None


def _in_text(text: str, rules: int) -> ParsedCell:
    """Parses a text, if need be without its footnotes and remarks."""
    if text.replace(".", "", 1).isdecimal():
        return NumberParts(text)
    if rules == 1:
        return _in_bare_text(text, rules)
    if len(text) > 2 * _LONGEST or (not text.isascii() and _POWER_OF_TEN.search(text)):
        return None
    # Superscript digits would be read as plain ones, so non-ASCII text loses its remarks first.
    if text.isascii() and (found := _in_bare_text(text, rules)) is not None:
        return found
    bare = _REMARKS.sub("", without_footnotes(text.strip()))
    return None if bare == text and text.isascii() else _in_bare_text(bare, rules)


def _in_bare_text(text: str, rules: int) -> ParsedCell:
    text = " ".join(unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").split())
    if len(text) > _LONGEST:
        return None
    if found := _NUMBER.fullmatch(text):
        limit, opening, currency, sign, digits, power, close, unit, end = found.groups("")
        marks = opening + sign + close + end
        if (
            marks.count("(") == marks.count(")")
            and len(marks.replace(")", "")) <= 1
            and unit.upper() not in ("AM", "PM")
        ):
            if not currency and _CURRENCY.fullmatch(unit):
                currency, unit = unit, ""
            limit = ">" if close == "+" else limit[:1].replace("≤", "<").replace("≥", ">")
            unit = unit.casefold().rstrip(".")
            unit = unit[:-1] if len(unit) > 2 and unit[-1] == "s" and unit[-2].isalpha() else unit
            digits, is_negative = digits.translate(_SPACES), marks in ("-", "()")
            return NumberParts(digits, power, is_negative, currency.upper(), unit, limit)
    if duration := clock_in(text) or (duration_in(text) if rules > 1 else None):
        return duration
    word = text.casefold()
    return float(word) if re.fullmatch("[-+]?inf(inity)?", word) else _BOOLEANS.get(word)


def _number_in(cell: Any, rules: int) -> ParsedCell:
    if isinstance(cell, str):
        found = _in_text(cell, rules)
        if type(found) is NumberParts and found.digits.count(".") + found.digits.count(",") > 1:
            return found if marks_for(found.digits) else None
        return found
    if isinstance(cell, np.timedelta64):
        return Duration(float(cell / np.timedelta64(1, "s")))
    if isinstance(cell, Real | Decimal | np.bool_):
        with contextlib.suppress(OverflowError):
            return float(cell)
        return -np.inf if cell < 0 else np.inf
    if isinstance(cell, dt.timedelta):
        return Duration(cell.total_seconds())
    if isinstance(cell, dt.time):
        return Duration(cell.hour * 3600 + cell.minute * 60 + cell.second + cell.microsecond / 1e6)
    return None


def marks_for(digits: str) -> str:
    """Returns the decimal marks under which the digits are a number, as one string."""
    if digits.isdecimal():
        return ".,"
    return "".join(mark for mark, form in DIGIT_PATTERNS.items() if form.fullmatch(digits))


def parse_numbers(
    cells: list[Any], rules: int = RULES, deadline: float | None = None
) -> list[ParsedCell]:
    """Returns what each cell holds, or None where that is no number."""
    return [_number_in(cell, rules) for block in in_blocks(cells, deadline) for cell in block]
