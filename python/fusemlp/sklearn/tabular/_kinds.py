"""Decides what kind of column each is, and learns how to read it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..._data import Array
from ._categories import CategoryReading, count_rows
from ._cells import Cells, Numbers, Raw, Times, as_cells, is_marker, is_numeric, read_column
from ._dates import DateReading, date_pattern, distinct_dates, find_layouts, take_apart
from ._deadlines import OutOfTimeError, seconds_left
from ._features import Encoded, LeftOut, Reading
from ._measures import FEW, Measure, Parsed, are_mostly_values
from ._numbers import STYLES, NumberReading, Written, read_cells, units_clash
from ._signals import Signals
from ._table import Table
from ._text import TextReading, is_prose

KINDS = ("number", "date", "category", "text", "ignore")
CONSTANT, EMPTY, IGNORED = "it is constant", "it is empty", "column_types ignores it"
NESTED = "each of its values belongs to one of the groups"
USELESS = "the held-out rows were predicted better without it"
UNIQUE = "nearly every row has a value of its own, as with an ID"
LATE = "time_limit left no time to read it"
# A rule sees this many of a column's distinct cells before it reads them all.
_SAMPLE = 500
# So many cells take hardly any time, and are read whatever the deadline. A column costs as much
# as this many more.
_FREE_CELLS, _CELLS_PER_COLUMN = 100_000, 1000

Fitted = tuple[Reading, Encoded]


def check_kind(label: Any, kind: Any) -> None:
    if isinstance(kind, str) and kind in (*KINDS, *STYLES):
        return
    try:
        date_pattern(kind)
    except (TypeError, ValueError):
        raise ValueError(
            f"column_types gives {label!r} the type {kind!r}. Choose from {', '.join(KINDS)}; "
            f"{' or '.join(STYLES)} for numbers; or a layout of dates such as %d/%m/%Y."
        ) from None


def _measured(title: str, reading: Measure, parsed: Parsed) -> Fitted:
    encoded = reading.fit(title, parsed)
    if reading.is_used:
        return reading, encoded
    return LeftOut(EMPTY if reading.missing == 1 else CONSTANT, False, reading.missing), Encoded()


def _as_numbers(title: str, cells: Cells, sample: list[Any], markers: int) -> Fitted | None:
    """Numbers are a column's kind unless it has few values with a word or two units among them."""
    if 3 * sum(x is not None for x in read_cells(sample)) < len(sample):
        return None
    found = read_cells(cells.distinct)
    count = sum(x is not None for x in found)
    if not are_mostly_values(count, len(found) - count - markers):
        return None
    # Zeros in front, or several units, mark codes such as 02134 and 4B, if they repeat.
    repeats = len(cells.places) >= 3 * count
    is_padded = any(
        type(x) is Written and len(x.digits) > 1 and x.digits[0] == "0" and x.digits.isdecimal()
        for x in found
    )
    if (is_padded and repeats) or ((count <= FEW or repeats) and _are_lettered(found, count)):
        return None
    reading = NumberReading()
    return _measured(title, reading, reading.learn(title, cells, found))


def _are_lettered(found: list[Any], count: int) -> bool:
    units = {x.unit for x in found if type(x) is Written}
    return bool(units_clash(found)) and (count <= FEW or len(units) > 3)


def _as_dates(title: str, cells: Cells, sample: list[Any], markers: int) -> Fitted | None:
    if not find_layouts(distinct_dates(take_apart(sample))):
        return None
    stamps = take_apart(cells.distinct)
    words = stamps.dates.count(None) - markers
    if not are_mostly_values(len(stamps.dates) - words - markers, words):
        return None
    reading = DateReading()
    return _measured(title, reading, reading.learn(title, cells, stamps))


def _is_nested(cells: Cells, turns: Array) -> bool:
    """Whether rows come in groups, and no value is in two. It then tells nothing of a new group."""
    turn_of = np.empty(len(cells.distinct), turns.dtype)
    turn_of[cells.places] = turns
    return bool(turns.max() + 1 < len(turns) and (turn_of[cells.places] == turns).all())


def _as_categories_or_text(cells: Cells, kind: str | None, signals: Signals) -> Fitted:
    counts, rows = count_rows(cells), len(cells.places)
    missing = counts[""] / rows
    if len(counts) == 1:
        return LeftOut(EMPTY if missing else CONSTANT, True, missing), Encoded()
    if kind is None and not cells.is_declared and len(counts) > FEW:
        rare = [text for text, count in counts.items() if count < 3]
        if len(rare) > (rows - counts[""]) / 10 and is_prose(rare[:: -(-len(rare) // _SAMPLE)]):
            kind = "text"
    if kind == "text":
        text = TextReading()
        return text, text.fit(cells, signals)
    if _is_nested(cells, signals.turns):
        return LeftOut(NESTED, True, missing), Encoded()
    categories = CategoryReading()
    encoded = categories.fit(cells, counts, signals)
    return (
        (categories, encoded) if categories.is_used else (LeftOut(UNIQUE, True, missing), Encoded())
    )


def fit_column(title: str, raw: Raw, kind: str | None, signals: Signals) -> Fitted:
    """`kind` is the user's override, if there is one."""
    if kind in ("category", "text") or (
        kind is None and isinstance(raw, Cells) and raw.is_declared
    ):
        return _as_categories_or_text(as_cells(title, raw), kind, signals)
    if kind == "number" or kind in STYLES or (kind is None and isinstance(raw, Numbers)):
        numbers = NumberReading(decimal=STYLES.get(kind or ""))
        if isinstance(raw, Numbers):
            return _measured(title, numbers, Parsed(raw.values))
        cells = as_cells(title, raw)
        found = read_cells(cells.distinct)
        if all(x is None for x in found) and not all(map(is_marker, cells.distinct)):
            raise ValueError(
                f"column_types makes numbers of {title}, but it has none: {cells.describe(0)}."
            )
        return _measured(title, numbers, numbers.learn(title, cells, found))
    if kind is not None or isinstance(raw, Times):
        dates = DateReading(pattern=None if kind is None or kind == "date" else date_pattern(kind))
        return _measured(title, dates, dates.learn(title, raw))
    cells = as_cells(title, raw)
    given = [cell for cell in cells.distinct if not is_marker(cell)]
    if len(given) > 1 or (given and not isinstance(given[0], str)):
        sample = [
            given[place]
            for place in np.linspace(0, len(given) - 1, min(len(given), _SAMPLE), dtype=int)
        ]
        for rule in (_as_numbers, _as_dates):
            if fitted := rule(title, cells, sample, len(cells.distinct) - len(given)):
                return fitted
    return _as_categories_or_text(cells, None, signals)


def fit_columns(
    table: Table,
    title_of: Callable[[int], str],
    kinds: Mapping[int, str],
    signals: Signals,
    deadline: float | None,
) -> dict[int, Fitted]:
    """Fits each column, by its position. Under a deadline, the quick numeric ones come first."""
    fitted: dict[int, Fitted] = {}
    waiting, free = list(range(table.width)), _FREE_CELLS
    for is_first_pass in (True, False):
        for index in (x for x in waiting if x not in fitted):
            if kinds.get(index) == "ignore":
                fitted[index] = LeftOut(IGNORED, holds_text=True), Encoded()
            elif free > 0 or seconds_left(deadline) > 0:
                column, title = table.column(index), title_of(index)
                if is_first_pass and deadline is not None and not is_numeric(column):
                    continue
                free -= table.rows + _CELLS_PER_COLUMN
                with contextlib.suppress(OutOfTimeError):
                    raw = read_column(title, column)
                    fitted[index] = fit_column(title, raw, kinds.get(index), signals)
    return {x: fitted.get(x) or (LeftOut(LATE, holds_text=True), Encoded()) for x in waiting}
