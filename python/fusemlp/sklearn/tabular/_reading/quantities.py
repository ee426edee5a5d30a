"""What the readings of numbers and dates share: features, a missing flag, and codes for words."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .... import _checks
from ..._types import Array
from .._time.axis import TimeAxis
from .._time.calendars import Calendar
from .._time.prices.elasticities import logarithms_of
from .cells import Cells, RawColumn, are_few, folded, is_missing
from .features import EncodedCell, EncodedColumn, Feature, Reading, check_list, count_values

# A column with words in many rows needs more distinct values than this, or it holds categories.
FEW_VALUES = 20
MISSING = ""
# The words that mark a number as a limit, each with the side on which the value lies.
LIMITS = {"<": -1, ">": 1}
# A batch may have this many rows of odd cells that training never showed, or a fifth of its rows.
_MOST_ODD_ROWS = 5


class ParsedColumn(NamedTuple):
    """A column's values, with NaN where it has none, and the words that stand among them."""

    values: Array
    cells: Cells | None = None
    # The words by index into the distinct cells. A limit such as "<" is a word beside a value.
    words: Mapping[int, str] = {}


def holds_values(cells: Cells, is_value: Array, is_given: Array) -> bool:
    """Whether a column holds numbers or dates, given which of its distinct cells parse as such.

    It does if few rows have words, and does not if few rows have values among several words.
    Otherwise it needs many distinct values, and more than it has words.
    """
    is_word, counts = is_given & ~is_value, cells.counts
    if are_few(counts[is_word].sum(), counts[is_given].sum()):
        return True
    if is_word.sum() > 1 and are_few(counts[is_value].sum(), counts[is_given].sum()):
        return False
    return bool(is_value.sum() > max(FEW_VALUES, is_word.sum()))


@dataclass(kw_only=True)
class QuantityReading(Reading):
    """The base of the readings of numbers and dates. Words have codes from 1 up, and values 0."""

    features: list[Feature] = field(default_factory=list)
    has_flag: bool = False  # whether an input flags missing values
    words: list[str] = field(default_factory=list)  # case-folded, and the commonest first
    missing: float = math.nan
    # If training had a few odd cells, in another unit or layout, this describes one of them.
    # Such cells then count as words, where they would otherwise be refused.
    odd_cell: str = field(default="", metadata={"name_in_files": "stray"})
    rules: int = 1
    calendar: Calendar | None = field(default=None, metadata={"saved_unless": None})  # for dates
    axis: TimeAxis | None = field(default=None, metadata={"saved_unless": None})  # for time_column
    direction: int = field(default=0, metadata={"saved_unless": 0})  # from monotonic_cst
    has_logarithm: bool = field(default=False, metadata={"saved_unless": False})

    def __post_init__(self) -> None:
        super().__post_init__()
        check_list("features", self.features, Feature)
        check_list("words", self.words, str)
        check_list("stray", [self.odd_cell], str)
        _checks.flag("has_flag", self.has_flag)
        _checks.whole("direction", self.direction, least=-1, most=1)
        check_list("calendar", [self.calendar], Calendar | None)
        check_list("axis", [self.axis], TimeAxis | None)
        _checks.flag("has_logarithm", self.has_logarithm)

    @property
    def plain_width(self) -> int:
        effects = 0 if self.calendar is None else self.calendar.effects.shape[1]
        return self.has_flag + effects + (self.axis is not None) + self.hidden_width

    @property
    def hidden_width(self) -> int:
        return (self.axis is not None) + self.has_logarithm

    def plain(self, values: Array) -> Array | None:
        """Returns the flag for missing values, the calendar's effects, and a trend's inputs."""
        parts = [np.isnan(values)[:, None]] if self.has_flag else []
        if self.calendar is not None:
            parts.append(self.calendar.at(values))
        if self.axis is not None:
            parts.append(self.axis.inputs(values))
        if self.has_logarithm:
            parts.append(logarithms_of(values)[:, None])
        return np.hstack(parts) if parts else None

    @property
    def code_count(self) -> int:
        return len(self.words) + 1

    def parse(self, title: str, raw: RawColumn) -> ParsedColumn:
        raise NotImplementedError

    def _note_odd_cells(self, cells: Cells, indices: Sequence[int] | Array, values: Array) -> None:
        """Sets `odd_cell` if the cells at those indices have few rows beside those with values."""
        counts, is_given = cells.counts, ~np.isnan(values)
        is_given[indices] = True
        if len(indices) and are_few(counts[indices].sum(), counts[is_given].sum()):
            self.odd_cell = cells.describe(indices[0])

    def _allows_odd_cells(self, cells: Cells, indices: Sequence[int] | Array) -> bool:
        """Whether those odd cells may count as words. Many new ones mean a changed column."""
        if not (len(indices) and self.odd_cell):
            return len(indices) == 0
        known = set(self.words)
        new = [index for index in indices if word_of(cells.distinct[index]) not in known]
        return bool(cells.counts[new].sum() <= max(_MOST_ODD_ROWS, len(cells.indices) / 5))

    def _fit_features(self, values: Array, rows: Array) -> list[Feature]:
        """Fits the features to ascending distinct values, given the count of each."""
        feature = Feature.fit(values, rows)
        return [] if feature is None else [feature]

    def fit(self, title: str, parsed: ParsedColumn) -> EncodedColumn:
        values, counts = count_values(parsed.values)
        self.missing = 1 - int(counts.sum()) / len(parsed.values)
        self.has_flag = 0 < self.missing < 1
        self.features = self._fit_features(values, counts)
        if parsed.cells is not None:
            rows, counts = Counter[str](), parsed.cells.counts
            for index, word in parsed.words.items():
                rows[word] += counts[index]
            # One kind of missing value needs no code, since the flag shows it.
            if len(rows) > 1 or not all(map(is_missing, rows)):
                self.words = sorted(rows, key=lambda word: (-rows[word], word))
            missing_rows = sum(count for word, count in rows.items() if is_missing(word))
            self.missing = missing_rows / len(parsed.values)
        return self._encoded(title, parsed)

    def encode(self, title: str, raw: RawColumn) -> EncodedColumn:
        return self._encoded(title, self.parse(title, raw))

    def _quick_value(self, cell: Any) -> float | None:
        """Returns a cell's value if it is finite and needs no general parsing, or else None."""
        raise NotImplementedError

    def encode_cell(self, cell: Any) -> EncodedCell | None:
        if cell is None or (type(cell) is float and cell != cell):
            is_simple = self.plain_width == self.has_flag
            return (math.nan, [1] * self.has_flag, self.codes[MISSING]) if is_simple else None
        if (value := self._quick_value(cell)) is None:
            return None
        plain = [0.0] if self.has_flag else []
        if self.calendar is not None:
            plain += self.calendar.at_one(value)
        if self.axis is not None:
            plain += self.axis.inputs_of_one(value)
        if self.has_logarithm:
            plain.append(float(logarithms_of(value)))
        return value, plain, 0

    @cached_property
    def codes(self) -> dict[str, int]:
        """The code of each word, and under `MISSING` that of a missing value."""
        codes = {word: code for code, word in enumerate(self.words, 1)}
        return {MISSING: next((codes[x] for x in self.words if is_missing(x)), 0)} | codes

    def _encoded(self, title: str, parsed: ParsedColumn) -> EncodedColumn:
        values, cells, words = parsed
        is_nan = np.isnan(values)
        if self.axis is not None and is_nan.any():
            raise ValueError(
                f"{title} is the time_column, but has no time at row {is_nan.argmax()}."
            )
        codes = np.where(is_nan, self.codes[MISSING], 0) if self.words else None
        if cells is not None and words:
            by_index = np.zeros(len(cells.distinct), np.int64)
            for index, word in words.items():
                by_index[index] = self.codes.get(word, -1)
                if by_index[index] < 0 and (is_missing(word) or word in LIMITS):
                    by_index[index] = self.codes[MISSING] if is_missing(word) else 0
            if (is_new := by_index < 0).any():
                self._report_new_word(title, cells.describe(int(is_new.argmax())))
            if self.words:
                codes = np.where(is_new, self.codes[MISSING], by_index)[cells.indices]
        return EncodedColumn(values, self.plain(values), codes)

    def _report_new_word(self, title: str, cell: str) -> None:
        """Raises an error for an unknown word, or only warns if training had words too."""
        message = f"{title} held {self.kind}s in training, but now has {cell}"
        if all(is_missing(word) or word in LIMITS for word in self.words):
            raise ValueError(f"{message}.")
        warnings.warn(
            f"{message}, which training never showed. It counts as missing.", stacklevel=9
        )


def word_of(cell: object) -> str:
    return MISSING if cell is None else folded(str(cell))
