"""Numbers, as people write them."""

from __future__ import annotations

import contextlib
import datetime as dt
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ._cells import Cells, Numbers, Raw, Times, as_cells, is_marker
from ._dates import CLOCK, clock_seconds
from ._features import check_list
from ._measures import Measure, Parsed, word_of

# What `column_types` calls each decimal mark.
STYLES = {"1,234.5": ".", "1.234,5": ","}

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
_DURATION = re.compile(rf"(?:(?P<days>-?\d+) days?,? ?\+?)?(?:{CLOCK})?")
# Digits that are well formed under each decimal mark. India groups by twos before the last three.
_FORMS = {
    ".": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3})(?:\.\d*)?"),
    ",": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?"),
}
_TO_PLAIN = {".": str.maketrans("", "", ","), ",": str.maketrans(",", ".", ".")}
_SPACES = str.maketrans("", "", " '’")  # noqa: RUF001
# A bare number beside these is on another scale.
_SCALES = frozenset(("%", "‰", "k", "m", "b", "mn", "bn", "thousand", "million", "billion"))
_LONGEST = 80
_PLAIN = float, int
_TRUTHS = {"true": 1.0, "false": 0.0}


class Written(NamedTuple):
    digits: str  # with separators whose meaning depends on the column
    power: str = ""
    is_negative: bool = False
    currency: str = ""
    unit: str = ""
    limit: str = ""


def _in_text(text: str) -> Written | float | None:
    if text.replace(".", "", 1).isdecimal():
        return Written(text)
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
            return Written(
                digits.translate(_SPACES),
                power,
                marks in ("-", "()"),
                currency.upper(),
                unit,
                limit,
            )
    if text and (found := _DURATION.fullmatch(text)):
        return int(found["days"] or 0) * 86_400 + clock_seconds(found)
    word = text.casefold()
    return (
        float(word)
        if word.lstrip("+-") in ("inf", "infinity") and word.count("-") + word.count("+") < 2
        else _TRUTHS.get(word)
    )


def number_in(cell: Any) -> Written | float | None:
    """What a cell holds, if it is a number. A duration or a time of day is its seconds."""
    if isinstance(cell, str):
        return _in_text(cell)
    if isinstance(cell, np.timedelta64):
        return float(cell / np.timedelta64(1, "s"))
    if isinstance(cell, Real | Decimal | np.bool_):
        with contextlib.suppress(OverflowError):
            return float(cell)
        return np.inf
    if isinstance(cell, dt.timedelta):
        return cell.total_seconds()
    if isinstance(cell, dt.time):
        return cell.hour * 3600 + cell.minute * 60 + cell.second + cell.microsecond / 1e6
    return None


def marks_for(digits: str) -> str:
    """The decimal marks under which the digits are a number."""
    if digits.isdecimal():
        return ".,"
    return "".join(mark for mark, form in _FORMS.items() if form.fullmatch(digits))


def read_cells(cells: list[Any]) -> list[Written | float | None]:
    found = [number_in(cell) for cell in cells]
    is_odd = [
        type(x) is Written
        and x.digits.count(".") + x.digits.count(",") > 1
        and not marks_for(x.digits)
        for x in found
    ]
    return [None if odd else x for x, odd in zip(found, is_odd, strict=True)]


def units_clash(found: list[Written | float | None]) -> list[int]:
    """The places of two numbers that are in different units, or none."""
    for part in ("currency", "unit"):
        places: dict[str, int] = {}
        for place, x in enumerate(found):
            if isinstance(x, Written) and (getattr(x, part) or x.digits.strip("0.,")):
                places.setdefault(getattr(x, part), place)
        if part == "currency" or _SCALES.isdisjoint(places):
            places.pop("", None)
        if len(places) > 1:
            return list(places.values())[:2]
    return []


def _decimal_mark(
    title: str, cells: Cells, written: dict[int, Written], is_training: bool
) -> str | None:
    """The one mark that all the numbers allow, or None if they have no separator."""
    only: dict[str, int] = {}  # the place of a number that needs each mark
    doubtful = []
    for place, x in written.items():
        if len(marks := marks_for(x.digits)) == 1:
            only.setdefault(marks, place)
        elif not x.digits.isdecimal():
            doubtful.append(place)
    if len(only) == 2:
        raise ValueError(
            f"{title} mixes decimal points and decimal commas: it has {cells.describe(only['.'])} "
            f"and {cells.describe(only[','])}. Write them one way."
        )
    if only or not doubtful:
        return next(iter(only), None)
    # Each has one separator and three digits after it, as in 1,250.
    first = written[doubtful[0]]
    separator = first.digits[-4]
    if all(written[place].digits[-4] == separator for place in doubtful):
        # Whoever wrote 987 without decimals would not have kept the zero of a decimal 1,250.
        if len(doubtful) < len(written) and any(written[x].digits.endswith("0") for x in doubtful):
            return "." if separator == "," else ","
        # These currencies have a decimal point, and so has a program's plain spelling of a number.
        if first.currency in ("$", "£", "¥") or (separator == "." and not is_training):
            return "."
    label = title.partition("column ")[2]
    cure = (
        f"Say which with column_types={{{label}: '1,234.5'}} or '1.234,5'."
        if is_training and label
        else "Convert it to numbers first."
    )
    raise ValueError(
        f"{title} is ambiguous: the separator in {cells.describe(doubtful[0])} may mark thousands "
        f"or decimals. {cure}"
    )


@dataclass(kw_only=True)
class NumberReading(Measure):
    kind: ClassVar[str] = "number"
    decimal: str | None = None  # its mark, if training showed one
    currency: str = ""
    unit: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_list("currency and unit", [self.currency, self.unit], str)
        if self.decimal not in (None, *_FORMS):
            raise ValueError("a decimal mark is a point or a comma")

    @property
    def layout(self) -> str:
        style = next((name for name, mark in STYLES.items() if mark == self.decimal), "")
        return " ".join(filter(None, (self.currency, style, self.unit)))

    def learn(self, title: str, cells: Cells, found: list[Written | float | None]) -> Parsed:
        """Settles how the column is written, and reads it."""
        if clash := units_clash(found):
            raise ValueError(
                f"{title} mixes units: it has {cells.describe(clash[0])} and "
                f"{cells.describe(clash[1])}. Convert them to one."
            )
        written = {place: x for place, x in enumerate(found) if isinstance(x, Written)}
        self.decimal = self.decimal or _decimal_mark(title, cells, written, is_training=True)
        self.currency, self.unit = (
            max(Counter(getattr(x, part) for x in written.values()), default="")
            for part in ("currency", "unit")
        )
        return self._read(title, cells, found)

    def _value_in(self, cell: Any) -> float | None:
        return float(cell) if isinstance(cell, _PLAIN) and abs(cell) < 1e308 else None

    def parse(self, title: str, raw: Raw) -> Parsed:
        if isinstance(raw, Numbers) or (isinstance(raw, Times) and np.isnan(raw.values).all()):
            return Parsed(raw.values)
        cells = as_cells(title, raw)
        return self._read(title, cells, read_cells(cells.distinct))

    def _read(self, title: str, cells: Cells, found: list[Written | float | None]) -> Parsed:
        written = {place: x for place, x in enumerate(found) if isinstance(x, Written)}
        mark = self.decimal or _decimal_mark(title, cells, written, is_training=False) or "."
        values: list[Any] = list(found)
        words = {
            place: word_of(cells.distinct[place]) for place, x in enumerate(found) if x is None
        }
        for place, (digits, power, is_negative, currency, unit, limit) in written.items():
            is_foreign = (unit and unit != self.unit) or (
                currency and self.currency not in ("", currency)
            )
            if is_foreign or not (digits.isdecimal() or _FORMS[mark].fullmatch(digits)):
                raise ValueError(
                    f"{title} holds numbers written as {self.layout or '1234.5'}, but has "
                    f"{cells.describe(place)}."
                )
            value = float(digits.translate(_TO_PLAIN[mark]) + power)
            values[place] = -value if is_negative else value
            if limit:
                words[place] = limit
        return Parsed(np.array(values, np.float64)[cells.places], cells, words)


def target_numbers(name: str, raw: Raw) -> np.ndarray[Any, Any]:
    """A regression target, with NaN where it is missing."""
    if isinstance(raw, Numbers):
        return raw.values
    cells = as_cells(name, raw)
    found = read_cells(cells.distinct)
    for place, cell in enumerate(cells.distinct):
        if found[place] is None and not is_marker(cell):
            raise ValueError(
                f"{name} must hold numbers, but has {cells.describe(place)}. For labels, use "
                "TabularClassifier."
            )
    return NumberReading().learn(name, cells, found).values
