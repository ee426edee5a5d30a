"""Decides the kind of each column, and fits a reading of that kind."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..._types import Array
from .._time.holidays import find_calendar
from .categories import CategoryReading, count_rows
from .cells import (
    RULES,
    Cells,
    Numbers,
    RawColumn,
    Times,
    Vectors,
    are_few,
    as_cells,
    is_missing,
    is_numeric,
    read_column,
)
from .date_parsing import distinct_dates, find_layouts, split_dates
from .dates import DateReading
from .deadlines import OutOfTimeError, in_blocks, partial_deadline, seconds_left
from .durations import CLOCKS, Duration
from .features import EncodedColumn, LeftOut, Reading
from .layouts import check_layout
from .number_parsing import ParsedCell, parse_numbers
from .numbers import DECIMAL_STYLES, SECONDS, NumberReading, count_units, main_unit, text_numbers_in
from .quantities import FEW_VALUES, ParsedColumn, QuantityReading, holds_values
from .table import Table
from .target_columns import TargetColumns
from .text import TextReading, is_prose
from .vectors.reading import VectorReading, as_vectors

KINDS = ("number", "date", "category", "text", "ignore")
# `time_column` gives this kind to a category that tells the series of a panel apart.
KEY = "key"
# The reasons for leaving a column out, as `columns_` gives them.
CONSTANT, EMPTY, IGNORED = "it is constant", "it is empty", "column_types ignores it"
NEARLY_CONSTANT = "it is constant but for a few rows, whose targets are ordinary"
NESTED = "each of its values belongs to one of the groups"
USELESS = "the held-out rows were predicted better without it"
UNIQUE = "nearly every row has a value of its own, as with an ID"
LATE = "time_limit left no time to read it"
# A kind is tried on this many of a column's distinct cells before all are parsed.
_SAMPLE = 500
# A code of fixed width has at least this many digits, as a US postal code does.
_LEAST_CODE = 5
# _UNTIMED_CELLS take hardly any time, and are read whatever the deadline. The overhead of a column
# counts as _CELLS_PER_COLUMN more.
_UNTIMED_CELLS, _CELLS_PER_COLUMN = 100_000, 1000
# A short column of free text costs as much as this many others.
_COLUMNS_PER_TEXT = 30
# Parsing its cells is this share of the work on a column of written numbers or dates.
_PARSING_SHARE = 0.8
# Where free text cannot have this many seconds a column, only the first columns are read.
_LEAST_TEXT_SECONDS = 0.05

Fitted = tuple[Reading, EncodedColumn]


def check_kind(label: Any, kind: Any) -> None:
    """Raises a ValueError unless `column_types` may give a column that kind."""
    if isinstance(kind, str) and kind in (*KINDS, *DECIMAL_STYLES):
        return
    try:
        check_layout(kind if isinstance(kind, str) else "")
    except ValueError as error:
        cause = f", which is no layout: {error}" if "%" in str(kind) else ""
        raise ValueError(
            f"column_types gives {label!r} the type {kind!r}{cause}. Choose from "
            f"{', '.join(KINDS)}; {' or '.join(DECIMAL_STYLES)} for numbers; or a layout of "
            "dates such as %d/%m/%Y."
        ) from None


def _left_out(reason: str, holds_text: bool, missing: float = math.nan) -> Fitted:
    return LeftOut(reason, holds_text, missing), EncodedColumn()


def _fit_quantity(title: str, reading: QuantityReading, parsed: ParsedColumn) -> Fitted:
    """Fits a reading of numbers or dates, or leaves the column out if it does not vary."""
    encoded = reading.fit(title, parsed)
    if reading.is_used:
        return reading, encoded
    return _left_out(EMPTY if reading.missing == 1 else CONSTANT, False, reading.missing)


def _samples(cells: Cells, is_given: Array) -> list[list[Any]]:
    """Returns a sample of the distinct cells, and one without the rarest if those are many."""
    groups = [np.flatnonzero(is_given).tolist()]
    if 3 * len(cells.distinct) < len(cells.indices):
        common = [index for index in cells.common_indices if is_given[index]]
        if 0 < len(common) < 0.7 * len(groups[0]):
            groups.append(common)
    return [
        [cells.distinct[x[i]] for i in np.linspace(0, len(x) - 1, min(len(x), _SAMPLE), dtype=int)]
        for x in groups
    ]


def _are_codes(cells: Cells, found: list[ParsedCell]) -> bool:
    """Whether numbers are codes such as 02134 or 4B, judged by leading zeros and mixed units."""
    count = sum(x is not None for x in found)
    is_repeated = len(cells.indices) >= 3 * count
    if not (is_repeated or count <= FEW_VALUES) or any(type(x) is Duration for x in found):
        return False
    written, counts = text_numbers_in(found), cells.counts.tolist()
    widths, padded = Counter[int](), Counter[int]()
    for index, x in written.items():
        widths[len(x.digits)] += counts[index]
        if len(x.digits) > 1 and x.digits[0] == "0" and x.digits.isdecimal():
            padded[len(x.digits)] += counts[index]
    if is_repeated and padded:
        # A few padded numbers mean codes only if they are long and all numbers have that width.
        width = padded.most_common(1)[0][0]
        is_fixed = width >= _LEAST_CODE and are_few(widths.total() - widths[width], widths.total())
        if is_fixed or not are_few(padded.total(), widths.total()):
            return True
    units, currencies = (count_units(written, counts, part) for part in ("unit", "currency"))
    if None not in (main_unit(units, "unit"), main_unit(currencies, "currency")):
        return False
    has_optional_unit = 2 * units[""] > units.total() and max(map(len, units)) > 2
    return count <= FEW_VALUES or (len(units) > 3 and not has_optional_unit)


def _as_numbers(
    title: str,
    cells: Cells,
    is_given: Array,
    samples: list[list[Any]],
    deadline: float | None,
    direction: int,
) -> Fitted | None:
    """Fits a column of text as numbers, or returns None if it holds something else."""
    if all(3 * sum(x is not None for x in parse_numbers(each)) < len(each) for each in samples):
        return None
    found = parse_numbers(cells.distinct, RULES, partial_deadline(deadline, _PARSING_SHARE))
    is_number = np.array([x is not None for x in found])
    if not holds_values(cells, is_number, is_given) or _are_codes(cells, found):
        return None
    reading = NumberReading(rules=RULES, direction=direction)
    return _fit_quantity(title, reading, reading.learn(title, cells, found, deadline))


def _as_dates(
    title: str, cells: Cells, is_given: Array, samples: list[list[Any]], deadline: float | None
) -> Fitted | None:
    """Fits a column of text as dates, or returns None if it holds something else."""
    if not any(find_layouts(distinct_dates(split_dates(sample))) for sample in samples):
        return None
    parts = split_dates(cells.distinct, deadline=partial_deadline(deadline, _PARSING_SHARE))
    if not holds_values(cells, np.array([x is not None for x in parts.dates]), is_given):
        return None
    reading = DateReading(rules=RULES)
    return _fit_quantity(title, reading, reading.learn(title, cells, parts))


def _is_nested(cells: Cells, groups: Array) -> bool:
    """Whether rows come in groups and no value is in two, so that it cannot predict a new group."""
    group_of = np.empty(len(cells.distinct), groups.dtype)
    group_of[cells.indices] = groups
    return bool(groups.max() + 1 < len(groups) and (group_of[cells.indices] == groups).all())


def _as_categories_or_text(
    cells: Cells, kind: str | None, targets: TargetColumns, deadline: float | None
) -> Fitted:
    counts, rows = count_rows(cells, partial_deadline(deadline, 0.5)), len(cells.indices)
    missing = counts[""] / rows
    if len(counts) == 1:
        return _left_out(EMPTY if missing else CONSTANT, True, missing)
    if kind is None and not cells.is_declared and len(counts) > FEW_VALUES:
        rare = [text for text, count in counts.items() if count < 3]
        has_many_rare = len(rare) > (rows - counts[""]) / 10
        if has_many_rare and is_prose(rare[:: math.ceil(len(rare) / _SAMPLE)]):
            kind = "text"
    if kind == "text":
        return TextReading(rules=RULES), EncodedColumn()
    if _is_nested(cells, targets.groups):
        return _left_out(NESTED, True, missing)
    categories = CategoryReading(rules=RULES, is_key=kind == KEY)
    encoded = categories.fit(cells, counts, targets, deadline)
    return (categories, encoded) if categories.is_used else _left_out(UNIQUE, True, missing)


def fit_column(
    title: str,
    raw: RawColumn,
    kind: str | None,
    targets: TargetColumns,
    deadline: float | None = None,
    direction: int = 0,
) -> Fitted:
    """Fits a column as the given `kind`, or else as the kind that it appears to be.

    The reading of free text is returned unfitted, for `fit_columns` to fit last. `direction` is
    the column's `monotonic_cst`, which only numbers take.
    """
    if isinstance(raw := raw if kind else as_vectors(raw), Vectors):
        if kind is not None:
            raise ValueError(f"{title} holds vectors, which cannot be read as {kind!r}.")
        return VectorReading.fit(raw, targets)
    is_categorical = isinstance(raw, Cells) and raw.is_declared
    if kind in ("category", "text", KEY) or (kind is None and is_categorical):
        return _as_categories_or_text(as_cells(title, raw), kind, targets, deadline)
    if kind in ("number", *CLOCKS, *DECIMAL_STYLES) or (kind is None and isinstance(raw, Numbers)):
        clock = CLOCKS.get(kind or "")
        numbers = NumberReading(
            decimal=DECIMAL_STYLES.get(kind or ""), clock=clock, rules=RULES, direction=direction
        )
        if isinstance(raw, Numbers):
            numbers.unit = SECONDS if raw.are_seconds else ""
            return _fit_quantity(title, numbers, ParsedColumn(raw.values))
        cells = as_cells(title, raw)
        found = parse_numbers(cells.distinct, RULES, partial_deadline(deadline, _PARSING_SHARE))
        if all(x is None for x in found) and not all(map(is_missing, cells.distinct)):
            raise ValueError(
                f"column_types makes numbers of {title}, but it has none: {cells.describe(0)}."
            )
        return _fit_quantity(title, numbers, numbers.learn(title, cells, found, deadline))
    if kind is not None or isinstance(raw, Times):
        dates = DateReading(declared=None if kind == "date" else kind, rules=RULES)
        parsed = dates.learn(title, raw, deadline=partial_deadline(deadline, _PARSING_SHARE))
        return _fit_quantity(title, dates, parsed)
    cells = as_cells(title, raw)
    blocks = in_blocks(cells.distinct, partial_deadline(deadline, 0.5))
    is_given = np.array([not is_missing(cell) for block in blocks for cell in block])
    # A single distinct text is a category, even if it spells a number or a date.
    if is_given.sum() > 1 or (
        is_given.any() and not isinstance(cells.distinct[is_given.argmax()], str)
    ):
        samples = _samples(cells, is_given)
        given = title, cells, is_given, samples, deadline
        if fitted := _as_numbers(*given, direction) or _as_dates(*given):
            return fitted
    return _as_categories_or_text(cells, None, targets, deadline)


def _without_lone_values(fitted: Fitted, targets: TargetColumns, is_declared: bool) -> Fitted:
    """Keeps a few unusual numbers or dates from training, unless their targets are unusual too."""
    reading, encoded = fitted
    if not reading.features or encoded.values is None:
        return fitted
    feature = reading.features[0]
    if is_declared or not feature.is_nearly_constant(encoded.values, targets.values):
        values = feature.without_lone_outliers(encoded.values, targets.values)
        return reading, encoded._replace(values=values)
    reading.features = []
    return fitted if reading.is_used else _left_out(NEARLY_CONSTANT, False, reading.missing)


def _with_calendar(fitted: Fitted, targets: TargetColumns, deadline: float | None) -> Fitted:
    """Lets a reading of dates learn the days that recur, if there is time."""
    reading, encoded = fitted
    if not isinstance(reading, DateReading) or encoded.values is None or seconds_left(deadline) < 0:
        return fitted
    reading.calendar = find_calendar(encoded.values, targets)
    return reading, encoded._replace(plain=reading.plain(encoded.values))


def _quickest_first(
    table: Table, indices: list[int], is_ordered: bool
) -> Iterator[tuple[int, RawColumn]]:
    """Yields each index and column. With `is_ordered`, the slowest to parse come last."""
    later = []
    for index in indices:
        column = table.column(index)
        if is_ordered and not is_numeric(column):
            # The number of distinct cells in the first rows predicts the time to parse them all.
            is_sliceable = isinstance(column, list | np.ndarray)
            first = column[:_SAMPLE] if is_sliceable else column.head(_SAMPLE)
            head = read_column(table.title(index), first)
            later.append((len(head.distinct) if isinstance(head, Cells) else 0, index, column))
        else:
            yield index, read_column(table.title(index), column)
    for _, index, column in sorted(later, key=lambda x: x[:2]):
        yield index, read_column(table.title(index), column)


def fit_columns(
    table: Table,
    kinds: Mapping[int, str],
    targets: TargetColumns,
    deadline: float | None,
    directions: Mapping[int, int] = {},
) -> dict[int, Fitted]:
    """Returns each column's fit by its position. Free text comes last, in the time that is left."""
    wanted = [index for index in range(table.width) if kinds.get(index) != "ignore"]
    fitted = dict.fromkeys(kinds, _left_out(IGNORED, True))
    fitted |= dict.fromkeys(wanted, _left_out(LATE, True))
    texts, untimed = {}, _UNTIMED_CELLS // (table.rows + _CELLS_PER_COLUMN)
    columns = _quickest_first(table, wanted, deadline is not None)
    for done, (index, raw) in enumerate(columns, 1):
        if isinstance(raw, Cells):
            raw.row_numbers = table.row_numbers
        title = table.title(index)
        with contextlib.suppress(OutOfTimeError):
            kind, direction = kinds.get(index), directions.get(index, 0)
            reading, encoded = fit_column(title, raw, kind, targets, deadline, direction)
            if isinstance(reading, TextReading):
                texts[index] = reading, as_cells(title, raw)
            else:
                own = _with_calendar((reading, encoded), targets, deadline)
                fitted[index] = _without_lone_values(own, targets, index in kinds)
        if done > untimed and seconds_left(deadline) < 0:
            break
    for done, (index, (text, cells)) in enumerate(texts.items()):
        if done <= untimed // _COLUMNS_PER_TEXT or seconds_left(deadline) > 0:
            affordable = max(seconds_left(deadline) / _LEAST_TEXT_SECONDS, 1)
            own_deadline = partial_deadline(deadline, 1 / min(len(texts) - done, affordable))
            with contextlib.suppress(OutOfTimeError):
                fitted[index] = text, text.fit(cells, targets, own_deadline)
    return fitted
