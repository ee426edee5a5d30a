"""Reads columns of numbers, each of which has one unit and one decimal mark."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from .... import _checks
from ..._types import Array
from .cells import RULES, Cells, Numbers, RawColumn, Times, are_few, as_cells, is_missing
from .deadlines import in_blocks
from .durations import HOURS, MINUTES, TIME_UNITS, Duration, are_minutes
from .features import EncodedColumn, check_list, count_values
from .number_parsing import DIGIT_PATTERNS, NumberParts, ParsedCell, marks_for, parse_numbers
from .quantities import LIMITS, ParsedColumn, QuantityReading, word_of

# What `column_types` calls each decimal mark.
DECIMAL_STYLES = {"1,234.5": ".", "1.234,5": ","}
# The unit of a column of durations, in which any unit of time is taken.
SECONDS = "seconds"

# These units scale a number, so a column cannot mix them with bare numbers.
_SCALES = frozenset(("%", "‰", "k", "m", "b", "mn", "bn", "thousand", "million", "billion"))
# A constrained column has steps for at most this many limits, which are the commonest.
_MOST_STEPS = 16


def text_numbers_in(found: list[ParsedCell]) -> dict[int, NumberParts]:
    """Returns the numbers that were parsed from text, by the index of their cell."""
    return {index: x for index, x in enumerate(found) if type(x) is NumberParts}


def count_units(written: dict[int, NumberParts], counts: list[int], part: str) -> Counter[str]:
    """Counts the rows of each "unit" or "currency". A bare zero fits any, and is not counted."""
    rows, place = Counter[str](), NumberParts._fields.index(part)
    for index, x in written.items():
        if x[place] or x.digits.strip("0.,"):
            rows[str(x[place])] += counts[index]
    return rows


def _clashing(units: list[str], part: str) -> list[str]:
    """Returns two of the units that one column cannot have, or none."""
    if part == "currency" or _SCALES.isdisjoint(units):
        units = [unit for unit in units if unit]
    return units[:2] if len(units) > 1 else []


def main_unit(rows: Counter[str], part: str) -> str | None:
    """Returns the unit of all but a few rows, which may be "", or None if there is no such unit."""
    if not _clashing(list(rows), part):
        return max(rows, default="")
    common = [unit for unit, count in rows.items() if not are_few(count, rows.total())]
    rest = rows.total() - sum(rows[unit] for unit in common)
    return max(common) if are_few(rest, rows.total()) and not _clashing(common, part) else None


def _decimal_mark(
    title: str, cells: Cells, written: dict[int, NumberParts], is_training: bool
) -> str | None:
    """Returns the decimal mark that the numbers call for, or None if they have no separator."""
    # These hold the indices of the cells that are numbers under only one mark.
    needing: dict[str, list[int]] = {".": [], ",": []}
    ambiguous = []  # the cells that fit both marks, as 1,250 does
    for index, x in written.items():
        if len(marks := marks_for(x.digits)) == 1:
            needing[marks].append(index)
        elif not x.digits.isdecimal():
            ambiguous.append(index)
    counts = cells.counts
    rows = {mark: counts[indices].sum() for mark, indices in needing.items() if indices}
    rows_with_marks = sum(rows.values()) + counts[ambiguous].sum()
    if len(rows) == 2 and not (is_training and are_few(min(rows.values()), sum(rows.values()))):
        point, comma = (cells.describe(needing[mark][0]) for mark in ".,")
        raise ValueError(
            f"{title} mixes decimal points and decimal commas: it has {point} and {comma}. Write "
            "them one way."
        )
    needed = max(rows, key=lambda mark: rows[mark], default=None)
    # A few cells such as 3,5 do not make decimals of a column that is clearly in thousands.
    is_sure = needed and not (is_training and are_few(rows[needed], rows_with_marks))
    if is_sure or not ambiguous:
        return needed
    first = written[ambiguous[0]]
    separator = first.digits[-4]
    if all(written[index].digits[-4] == separator for index in ambiguous):
        # Whoever wrote 987 without decimals would not have kept the zero of a decimal 1,250.
        has_whole = len(ambiguous) + sum(map(len, needing.values())) < len(written)
        if has_whole and any(written[x].digits.endswith("0") for x in ambiguous):
            return "." if separator == "," else ","
        # These currencies have a decimal point, and so has a program's plain spelling of a number.
        if first.currency in ("$", "£", "¥") or (separator == "." and not is_training):
            return "."
    if needed:
        return needed
    label = title.partition("column ")[2]
    advice = (
        f"Say which with column_types={{{label}: '1,234.5'}} or '1.234,5'."
        if is_training and label
        else "Convert it to numbers first."
    )
    raise ValueError(
        f"{title} is ambiguous: the separator in {cells.describe(ambiguous[0])} may mark thousands "
        f"or decimals. {advice}"
    )


@dataclass
class LimitSteps:
    """Places limits such as "<21" and "21+" among the numbers of a column with a `direction`.

    A code for the limit would be a free input, so a limit counts as its number. Where training
    wrote one number in several ways, a step is inserted into the scale to keep them apart.
    """

    below: list[float]  # the numbers that have a step between "<x" and "x"
    above: list[float]  # the numbers that have a step between "x" and ">x"
    size: float

    def __post_init__(self) -> None:
        self.below = [_checks.number("A limit", x) for x in self.below]
        self.above = [_checks.number("A limit", x) for x in self.above]
        self.size = _checks.number("size", self.size, above=0)

    @classmethod
    def fit(cls, values: Array, sides: Array) -> LimitSteps:
        """`sides` has -1 for each row with "<", 1 for each with ">", and otherwise 0."""
        is_finite = np.isfinite(values)
        values, sides = values[is_finite], sides[is_finite]
        tied: list[tuple[int, float, int]] = []
        for side in LIMITS.values():
            numbers, rows = count_values(values[sides == side])
            is_tied = np.isin(numbers, values[sides != side])
            tied += [(-n, x, side) for n, x in zip(rows[is_tied], numbers[is_tied], strict=True)]
        kept = sorted(tied)[:_MOST_STEPS]
        below, above = (sorted(x for _, x, own in kept if own == side) for side in (-1, 1))
        distinct = np.unique(values / 2)  # Halves cannot overflow.
        gaps = np.diff(distinct) if len(distinct) > 1 else [max(abs(distinct).sum(), 0.5)]
        return cls(below, above, 2 * min(float(np.median(gaps)), 1e300))

    def positions(self, values: Array, sides: Array) -> Array:
        """Returns the values with the steps added, which keeps their order."""
        steps = np.zeros(len(values))
        for x in self.above:
            steps += np.where(sides > 0, values >= x, values > x)
        for x in self.below:
            steps -= np.where(sides < 0, values <= x, values < x)
        with np.errstate(over="ignore"):
            return values + self.size * steps


def _split_limits(parsed: ParsedColumn) -> tuple[Array, Mapping[int, str]]:
    """Returns each row's side, as `LimitSteps` takes it, and the words that are not limits."""
    values, cells, words = parsed
    if cells is None:
        return np.zeros(len(values), int), words
    sides, has_value = np.zeros(len(cells.distinct), int), np.zeros(len(cells.distinct), bool)
    has_value[cells.indices] = ~np.isnan(values)
    for index, word in words.items():
        sides[index] = LIMITS[word] if has_value[index] else 0
    return sides[cells.indices], {index: x for index, x in words.items() if not sides[index]}


@dataclass(kw_only=True)
class NumberReading(QuantityReading):
    """The reading of a column of numbers or durations."""

    kind: ClassVar[str] = "number"
    decimal: str | None = None  # the decimal mark, if training showed one
    currency: str = ""
    unit: str = ""
    clock: str | None = None  # the meaning of two fields, as in 12:30, if training had any
    is_clock_guessed: bool = False  # whether training had no other durations to confirm `clock`
    # A column with a `direction` has this if training had any limit.
    limits: LimitSteps | None = field(default=None, metadata={"saved_unless": None})

    def __post_init__(self) -> None:
        super().__post_init__()
        check_list("currency and unit", [self.currency, self.unit], str)
        if self.decimal not in (None, *DIGIT_PATTERNS):
            raise ValueError("a decimal mark is a point or a comma")
        if self.clock not in (None, HOURS, MINUTES):
            raise ValueError(f"a clock is {HOURS} or {MINUTES}")
        _checks.flag("is_clock_guessed", self.is_clock_guessed)
        check_list("limits", [self.limits], LimitSteps | None)

    @property
    def layout(self) -> str:
        style = next((name for name, mark in DECIMAL_STYLES.items() if mark == self.decimal), "")
        return " ".join(filter(None, (self.currency, style, self.unit, self.clock)))

    def learn(
        self, title: str, cells: Cells, found: list[ParsedCell], deadline: float | None = None
    ) -> ParsedColumn:
        """Learns the column's unit, currency and decimal mark, and returns its values."""
        written, counts = text_numbers_in(found), cells.counts.tolist()
        self._learn_durations(found, counts)
        for part in ("currency", "unit"):
            if part == "unit" and self.unit == SECONDS:
                break
            rows = count_units(written, counts, part)
            if (unit := main_unit(rows, part)) is None:
                first, second = (
                    cells.describe(next(i for i, x in written.items() if getattr(x, part) == unit))
                    for unit in _clashing(list(rows), part)
                )
                raise ValueError(
                    f"{title} mixes units: it has {first} and {second}. Convert them to one."
                )
            setattr(self, part, unit)
            if _clashing(list(rows), part):
                odd = (i for i, x in written.items() if self._has_other_unit(x, is_strict=True))
                self.odd_cell = self.odd_cell or cells.describe(next(odd))
        self.decimal = self.decimal or _decimal_mark(title, cells, written, is_training=True)
        return self._read(title, cells, found, is_training=True, deadline=deadline)

    def _learn_durations(self, found: list[ParsedCell], counts: list[int]) -> None:
        durations = {index: x for index, x in enumerate(found) if type(x) is Duration}
        if not durations:
            return
        total = sum(count for count, x in zip(counts, found, strict=True) if x is not None)
        rows = np.array([counts[index] for index in durations])
        seconds, is_short = np.array(list(durations.values())).T
        is_short = is_short.astype(bool)
        units = {x.unit for x in found if type(x) is NumberParts}
        if len(units & TIME_UNITS.keys()) > 1 or not are_few(rows.sum(), total):
            self.unit = SECONDS
        if self.clock is None and is_short.any():
            self.clock = MINUTES if are_minutes(seconds[is_short], seconds[~is_short]) else HOURS
            self.is_clock_guessed = bool(is_short.all())

    def fit(self, title: str, parsed: ParsedColumn) -> EncodedColumn:
        if self.direction and (sides := _split_limits(parsed)[0]).any():
            self.limits = LimitSteps.fit(parsed.values, sides)
        return super().fit(title, self._in_order(parsed))

    def encode(self, title: str, raw: RawColumn) -> EncodedColumn:
        return self._encoded(title, self._in_order(self.parse(title, raw)))

    def _in_order(self, parsed: ParsedColumn) -> ParsedColumn:
        """With a `direction`, makes each limit a part of its value, so that it gets no code."""
        if not self.direction:
            return parsed
        sides, words = _split_limits(parsed)
        values = self.limits.positions(parsed.values, sides) if self.limits else parsed.values
        return ParsedColumn(values, parsed.cells, words)

    def _quick_value(self, cell: Any) -> float | None:
        if self.limits is not None:
            return None
        return float(cell) if isinstance(cell, (float, int)) and abs(cell) < 1e308 else None

    def parse(self, title: str, raw: RawColumn) -> ParsedColumn:
        if isinstance(raw, Numbers) and raw.are_seconds:
            return ParsedColumn(raw.values / self._seconds_in_unit)
        if isinstance(raw, Numbers) or (isinstance(raw, Times) and np.isnan(raw.values).all()):
            return ParsedColumn(raw.values)
        cells = as_cells(title, raw)
        return self._read(title, cells, parse_numbers(cells.distinct, self.rules))

    @property
    def _seconds_in_unit(self) -> float:
        return TIME_UNITS.get(self.unit, 1) if self.rules > 1 else 1

    def _has_other_unit(self, x: NumberParts, is_strict: bool) -> bool:
        """Whether a number has another unit or currency than the column.

        With `is_strict`, so does a bare number among percentages, or a currency where there was
        none.
        """
        if x.currency and x.currency != self.currency and (self.currency or is_strict):
            return True
        if not x.unit:
            return is_strict and self.unit in _SCALES and bool(x.digits.strip("0.,"))
        return x.unit != self.unit and not (self.unit == SECONDS and x.unit in TIME_UNITS)

    def _duration_value(self, title: str, cells: Cells, index: int, duration: Duration) -> float:
        seconds, is_short = duration
        if self.rules == 1:
            return seconds
        low, high = (self.features[0].low, self.features[0].high) if self.features else (0, np.inf)
        if is_short:
            # Where training had no such clock, it is minutes if as hours it would be far too long.
            is_too_long = self.unit == SECONDS and seconds > 4 * high
            seconds /= 60 if self.clock == MINUTES or (self.clock is None and is_too_long) else 1
        elif self.is_clock_guessed and 0 < low < high < np.inf:
            factor = 1 / 60 if self.clock == MINUTES else 60
            if low <= factor * seconds <= high and not low / 4 <= seconds <= 4 * high:
                raise ValueError(
                    f"{title} is ambiguous: its times in training were taken for {self.clock}, "
                    f"which {cells.describe(index)} does not fit. Write it as in training, or fit "
                    f"with {HOURS!r} or {MINUTES!r} in column_types."
                )
        return seconds / self._seconds_in_unit

    def _read(
        self,
        title: str,
        cells: Cells,
        found: list[ParsedCell],
        is_training: bool = False,
        deadline: float | None = None,
    ) -> ParsedColumn:
        mark = self.decimal or _decimal_mark(title, cells, text_numbers_in(found), False) or "."
        form, separator = DIGIT_PATTERNS[mark], "," if mark == "." else "."
        is_strict = bool(self.odd_cell)
        values: list[Any] = list(found)
        words, odd = {}, []
        for index, x in enumerate(x for block in in_blocks(found, deadline) for x in block):
            if type(x) is NumberParts:
                digits, power, is_negative, currency, unit, limit = x
                is_odd = (unit or currency or is_strict) and self._has_other_unit(x, is_strict)
                if is_odd or not (digits.isdecimal() or form.fullmatch(digits)):
                    odd.append(index)
                    values[index] = None
                    continue
                value = float(digits.replace(separator, "").replace(",", ".") + power)
                value *= TIME_UNITS[unit] if unit and self.unit == SECONDS else 1
                values[index] = -value if is_negative else value
                if limit:
                    words[index] = limit
            elif type(x) is Duration:
                values[index] = self._duration_value(title, cells, index, x)
        numbers: Array = np.array(values, np.float64)
        if is_training:
            self._note_odd_cells(cells, odd, numbers)
        if not self._allows_odd_cells(cells, odd):
            raise ValueError(
                f"{title} holds numbers written as {self.layout or '1234.5'}, but has "
                f"{cells.describe(odd[0])}."
            )
        words |= {i: word_of(cells.distinct[i]) for i, x in enumerate(values) if x is None}
        return ParsedColumn(numbers[cells.indices], cells, words)


def target_numbers(name: str, raw: RawColumn) -> Array:
    """Returns a regression target as numbers, with NaN where it is missing."""
    if isinstance(raw, Numbers):
        return raw.values
    cells = as_cells(name, raw)
    found = parse_numbers(cells.distinct)
    for index, cell in enumerate(cells.distinct):
        if found[index] is None and not is_missing(cell):
            raise ValueError(
                f"{name} must hold numbers, but has {cells.describe(index)}. For labels, use "
                "TabularClassifier."
            )
    reading = NumberReading(rules=RULES)
    values = reading.learn(name, cells, found).values
    if reading.odd_cell:
        raise ValueError(
            f"{name} mixes units or decimal marks: it has {reading.odd_cell} among numbers written "
            f"as {reading.layout or '1234.5'}. Write them one way."
        )
    return values
