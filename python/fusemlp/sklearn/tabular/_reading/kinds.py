"""Decides what kind of column each is, and learns how to read it."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..._types import Array
from .categories import CategoryReading, count_rows
from .cells import (
    RULES,
    Cells,
    Numbers,
    RawColumn,
    Times,
    are_few,
    as_cells,
    is_marker,
    is_numeric,
    read_column,
)
from .date_parsing import distinct_dates, find_layouts, take_apart
from .dates import DateReading
from .deadlines import OutOfTimeError, in_blocks, partial_deadline, seconds_left
from .durations import CLOCKS, Duration
from .features import EncodedColumn, LeftOut, Reading
from .layouts import check_layout
from .number_parsing import Found, read_cells
from .numbers import SECONDS, STYLES, NumberReading, count_units, main_unit, written_in
from .quantities import FEW, Parsed, QuantityReading, are_mostly_values
from .table import Table
from .target_columns import TargetColumns
from .text import TextReading, is_prose

KINDS = ("number", "date", "category", "text", "ignore")
CONSTANT, EMPTY, IGNORED = "it is constant", "it is empty", "column_types ignores it"
NESTED = "each of its values belongs to one of the groups"
USELESS = "the held-out rows were predicted better without it"
UNIQUE = "nearly every row has a value of its own, as with an ID"
LATE = "time_limit left no time to read it"
# A rule sees this many of a column's distinct cells before it reads them all.
_SAMPLE = 500
# The digits of a US postal code.
_LEAST_CODE = 5
# So many cells take hardly any time, and are read whatever the deadline. A column costs as much
# as this many more.
_FREE_CELLS, _CELLS_PER_COLUMN = 100_000, 1000
# A short column of free text costs as much as this many others.
_COLUMNS_PER_TEXT = 30
# Parsing its cells is this share of the work on a column of written numbers or dates.
_PARSING_SHARE = 0.8
# Where free text cannot have this many seconds a column, only the first columns are read.
_LEAST_TEXT_SECONDS = 0.05

Fitted = tuple[Reading, EncodedColumn]


def check_kind(label: Any, kind: Any) -> None:
    if isinstance(kind, str) and kind in (*KINDS, *STYLES):
        return
    try:
        check_layout(kind if isinstance(kind, str) else "")
    except ValueError as error:
        cause = f", which is no layout: {error}" if "%" in str(kind) else ""
        raise ValueError(
            f"column_types gives {label!r} the type {kind!r}{cause}. Choose from "
            f"{', '.join(KINDS)}; {' or '.join(STYLES)} for numbers; or a layout of dates such as "
            "%d/%m/%Y."
        ) from None


def _measured(title: str, reading: QuantityReading, parsed: Parsed) -> Fitted:
    encoded = reading.fit(title, parsed)
    if reading.is_used:
        return reading, encoded
    return LeftOut(
        EMPTY if reading.missing == 1 else CONSTANT, False, reading.missing
    ), EncodedColumn()


def _samples(cells: Cells, is_given: Array) -> list[list[Any]]:
    """Returns a sample of the distinct cells, and one without the rarest if those are many."""
    groups = [np.flatnonzero(is_given).tolist()]
    if 3 * len(cells.distinct) < len(cells.indices):
        usual = [place for place in cells.usual_places if is_given[place]]
        groups += [usual] if 0 < len(usual) < 0.7 * len(groups[0]) else []
    return [
        [cells.distinct[x[i]] for i in np.linspace(0, len(x) - 1, min(len(x), _SAMPLE), dtype=int)]
        for x in groups
    ]


def _are_codes(cells: Cells, found: list[Found]) -> bool:
    """Whether numbers are codes such as 02134 or 4B, from their zeros in front or their units."""
    count = sum(x is not None for x in found)
    is_repeated = len(cells.indices) >= 3 * count
    if not (is_repeated or count <= FEW) or any(type(x) is Duration for x in found):
        return False
    written, counts = written_in(found), cells.counts.tolist()
    widths, padded = Counter[int](), Counter[int]()
    for place, x in written.items():
        widths[len(x.digits)] += counts[place]
        if len(x.digits) > 1 and x.digits[0] == "0" and x.digits.isdecimal():
            padded[len(x.digits)] += counts[place]
    if is_repeated and padded:
        # A few such are codes only if they are long, and all the numbers have their width.
        width = padded.most_common(1)[0][0]
        is_fixed = width >= _LEAST_CODE and are_few(widths.total() - widths[width], widths.total())
        if is_fixed or not are_few(padded.total(), widths.total()):
            return True
    units, currencies = (count_units(written, counts, part) for part in ("unit", "currency"))
    if None not in (main_unit(units, "unit"), main_unit(currencies, "currency")):
        return False
    is_measured = 2 * units[""] > units.total() and max(map(len, units)) > 2
    return count <= FEW or (len(units) > 3 and not is_measured)


def _as_numbers(
    title: str, cells: Cells, is_given: Array, samples: list[list[Any]], deadline: float | None
) -> Fitted | None:
    """Numbers are a column's kind unless it has few values with many words or units among them."""
    if all(3 * sum(x is not None for x in read_cells(each)) < len(each) for each in samples):
        return None
    found = read_cells(cells.distinct, RULES, partial_deadline(deadline, _PARSING_SHARE))
    is_number = np.array([x is not None for x in found])
    if not are_mostly_values(cells, is_number, is_given) or _are_codes(cells, found):
        return None
    reading = NumberReading(rules=RULES)
    return _measured(title, reading, reading.learn(title, cells, found, deadline))


def _as_dates(
    title: str, cells: Cells, is_given: Array, samples: list[list[Any]], deadline: float | None
) -> Fitted | None:
    if not any(find_layouts(distinct_dates(take_apart(sample))) for sample in samples):
        return None
    stamps = take_apart(cells.distinct, deadline=partial_deadline(deadline, _PARSING_SHARE))
    if not are_mostly_values(cells, np.array([x is not None for x in stamps.dates]), is_given):
        return None
    reading = DateReading(rules=RULES)
    return _measured(title, reading, reading.learn(title, cells, stamps))


def _is_nested(cells: Cells, turns: Array) -> bool:
    """Whether rows come in groups, and no value is in two. It then tells nothing of a new group."""
    turn_of = np.empty(len(cells.distinct), turns.dtype)
    turn_of[cells.indices] = turns
    return bool(turns.max() + 1 < len(turns) and (turn_of[cells.indices] == turns).all())


def _as_categories_or_text(
    cells: Cells, kind: str | None, signals: TargetColumns, deadline: float | None
) -> Fitted:
    counts, rows = count_rows(cells, partial_deadline(deadline, 0.5)), len(cells.indices)
    missing = counts[""] / rows
    if len(counts) == 1:
        return LeftOut(EMPTY if missing else CONSTANT, True, missing), EncodedColumn()
    if kind is None and not cells.is_declared and len(counts) > FEW:
        rare = [text for text, count in counts.items() if count < 3]
        if len(rare) > (rows - counts[""]) / 10 and is_prose(rare[:: -(-len(rare) // _SAMPLE)]):
            kind = "text"
    if kind == "text":
        return TextReading(rules=RULES), EncodedColumn()
    if _is_nested(cells, signals.turns):
        return LeftOut(NESTED, True, missing), EncodedColumn()
    categories = CategoryReading(rules=RULES)
    encoded = categories.fit(cells, counts, signals, deadline)
    return (
        (categories, encoded)
        if categories.is_used
        else (LeftOut(UNIQUE, True, missing), EncodedColumn())
    )


def fit_column(
    title: str,
    raw: RawColumn,
    kind: str | None,
    signals: TargetColumns,
    deadline: float | None = None,
) -> Fitted:
    """Fits a column as the user's `kind` or the one that it finds. Free text is left unfitted."""
    if kind in ("category", "text") or (
        kind is None and isinstance(raw, Cells) and raw.is_declared
    ):
        return _as_categories_or_text(as_cells(title, raw), kind, signals, deadline)
    if kind in ("number", *CLOCKS, *STYLES) or (kind is None and isinstance(raw, Numbers)):
        clock = CLOCKS.get(kind or "")
        numbers = NumberReading(decimal=STYLES.get(kind or ""), clock=clock, rules=RULES)
        if isinstance(raw, Numbers):
            numbers.unit = SECONDS if raw.are_seconds else ""
            return _measured(title, numbers, Parsed(raw.values))
        cells = as_cells(title, raw)
        found = read_cells(cells.distinct, RULES, partial_deadline(deadline, _PARSING_SHARE))
        if all(x is None for x in found) and not all(map(is_marker, cells.distinct)):
            raise ValueError(
                f"column_types makes numbers of {title}, but it has none: {cells.describe(0)}."
            )
        return _measured(title, numbers, numbers.learn(title, cells, found, deadline))
    if kind is not None or isinstance(raw, Times):
        dates = DateReading(declared=None if kind == "date" else kind, rules=RULES)
        return _measured(
            title,
            dates,
            dates.learn(title, raw, deadline=partial_deadline(deadline, _PARSING_SHARE)),
        )
    cells = as_cells(title, raw)
    blocks = in_blocks(cells.distinct, partial_deadline(deadline, 0.5))
    is_given = np.array([not is_marker(cell) for block in blocks for cell in block])
    if is_given.sum() > 1 or (
        is_given.any() and not isinstance(cells.distinct[is_given.argmax()], str)
    ):
        samples = _samples(cells, is_given)
        for rule in (_as_numbers, _as_dates):
            if fitted := rule(title, cells, is_given, samples, deadline):
                return fitted
    return _as_categories_or_text(cells, None, signals, deadline)


def _quickest_first(
    table: Table, indices: list[int], title_of: Callable[[int], str], is_ordered: bool
) -> Iterator[tuple[int, RawColumn]]:
    """Yields the columns. If ordered, the numeric ones are first and the slowest to parse last."""
    later = []
    for index in indices:
        column = table.column(index)
        if is_ordered and not is_numeric(column):
            # The distinct ones among its first cells tell how many there will be to parse.
            first = (
                column[:_SAMPLE] if isinstance(column, list | np.ndarray) else column.head(_SAMPLE)
            )
            head = read_column(title_of(index), first)
            later.append((len(head.distinct) if isinstance(head, Cells) else 0, index, column))
        else:
            yield index, read_column(title_of(index), column)
    for _, index, column in sorted(later, key=lambda x: x[:2]):
        yield index, read_column(title_of(index), column)


def fit_columns(
    table: Table,
    title_of: Callable[[int], str],
    kinds: Mapping[int, str],
    signals: TargetColumns,
    deadline: float | None,
) -> dict[int, Fitted]:
    """Fits each column, by its position. Free text comes last, and shares the time that is left."""
    wanted = [index for index in range(table.width) if kinds.get(index) != "ignore"]
    fitted: dict[int, Fitted] = dict.fromkeys(kinds, (LeftOut(IGNORED, True), EncodedColumn()))
    fitted |= dict.fromkeys(wanted, (LeftOut(LATE, True), EncodedColumn()))
    texts, free = {}, _FREE_CELLS // (table.rows + _CELLS_PER_COLUMN)
    columns = _quickest_first(table, wanted, title_of, deadline is not None)
    for done, (index, raw) in enumerate(columns, 1):
        if isinstance(raw, Cells):
            raw.row_numbers = table.row_numbers
        with contextlib.suppress(OutOfTimeError):
            reading, encoded = fit_column(title_of(index), raw, kinds.get(index), signals, deadline)
            if isinstance(reading, TextReading):
                texts[index] = reading, as_cells(title_of(index), raw)
            elif reading.features and encoded.values is not None:
                values = reading.features[0].without_lone_outliers(encoded.values, signals.values)
                fitted[index] = reading, encoded._replace(values=values)
            else:
                fitted[index] = reading, encoded
        if done > free and seconds_left(deadline) < 0:
            break
    for done, (index, (text, cells)) in enumerate(texts.items()):
        if done <= free // _COLUMNS_PER_TEXT or seconds_left(deadline) > 0:
            with contextlib.suppress(OutOfTimeError):
                sharers = min(
                    len(texts) - done, max(seconds_left(deadline) / _LEAST_TEXT_SECONDS, 1)
                )
                own_deadline = partial_deadline(deadline, 1 / sharers)
                fitted[index] = text, text.fit(cells, signals, own_deadline)
    return fitted
