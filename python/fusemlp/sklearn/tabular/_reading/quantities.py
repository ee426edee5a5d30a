"""What numbers and dates share: features, a flag for missing values, and words among the values."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .... import _checks
from ..._types import Array
from .cells import RULES, Cells, RawColumn, are_few, folded, is_marker
from .features import EncodedCell, EncodedColumn, Feature, Reading, check_list, count_values

# Among this many distinct values or fewer, one word makes a column of categories.
FEW = 20
MISSING = ""
# A batch may have this many rows of strays that training never showed, or else a fifth of its rows.
_MOST_STRAYS = 5


class Parsed(NamedTuple):
    """A column's values, with NaN where it has none. Only cells can have words."""

    values: Array
    cells: Cells | None = None
    words: dict[int, str] = {}  # by the cell's place; a limit such as "<" comes with a value  # noqa: RUF012


def are_mostly_values(cells: Cells, is_value: Array, is_given: Array) -> bool:
    """Whether a column holds numbers or dates, from which of its distinct cells are such values.

    It does if few rows have words, and does not if few rows have values among several words.
    Otherwise it needs many distinct values, and more than it has words.
    """
    is_word, counts = is_given & ~is_value, cells.counts
    if are_few(counts[is_word].sum(), counts[is_given].sum()):
        return True
    if is_word.sum() > 1 and are_few(counts[is_value].sum(), counts[is_given].sum()):
        return False
    return bool(is_value.sum() > max(FEW, is_word.sum()))


@dataclass(kw_only=True)
class QuantityReading(Reading):
    """Each word has a code from 1 up, and a plain value has 0."""

    features: list[Feature] = field(default_factory=list)
    has_flag: bool = False
    words: list[str] = field(default_factory=list)  # folded; of the markers, the commonest is first
    missing: float = math.nan
    # Describes one of the few cells that training had in another unit or layout, if it had any.
    # Such cells then count as words, where they would otherwise be refused.
    odd_cell: str = field(default="", metadata={"name_in_files": "stray"})
    rules: int = 1

    def __post_init__(self) -> None:
        check_list("features", self.features, Feature)
        check_list("words", self.words, str)
        check_list("stray", [self.odd_cell], str)
        _checks.whole("rules", self.rules, most=RULES)
        _checks.flag("has_flag", self.has_flag)
        self.missing = float(self.missing)

    @property
    def plain_width(self) -> int:
        return int(self.has_flag)

    @property
    def code_count(self) -> int:
        return len(self.words) + 1

    def parse(self, title: str, raw: RawColumn) -> Parsed:
        raise NotImplementedError

    def _admit_strays(self, cells: Cells, indices: Sequence[int] | Array, values: Array) -> None:
        """Notes the cells at those places as strays, if they are few beside those with values."""
        counts, is_given = cells.counts, ~np.isnan(values)
        is_given[indices] = True
        if len(indices) and are_few(counts[indices].sum(), counts[is_given].sum()):
            self.odd_cell = cells.describe(indices[0])

    def _takes_strays(self, cells: Cells, indices: Sequence[int] | Array) -> bool:
        """Whether those cells may count as words. Many new ones show a changed column."""
        if not (len(indices) and self.odd_cell):
            return not len(indices)
        known = set(self.words)
        new = [place for place in indices if word_of(cells.distinct[place]) not in known]
        return bool(cells.counts[new].sum() <= max(_MOST_STRAYS, len(cells.indices) / 5))

    def _fit_features(self, values: Array, rows: Array) -> list[Feature]:
        """Fits them to the ascending distinct values, given each one's rows."""
        feature = Feature.fit(values, rows)
        return [] if feature is None else [feature]

    def fit(self, title: str, parsed: Parsed) -> EncodedColumn:
        values, counts = count_values(parsed.values)
        self.missing = 1 - int(counts.sum()) / len(parsed.values)
        self.has_flag = 0 < self.missing < 1
        self.features = self._fit_features(values, counts)
        if parsed.cells is not None:
            rows, counts = Counter[str](), parsed.cells.counts
            for place, word in parsed.words.items():
                rows[word] += counts[place]
            # The flag alone tells of one kind of missing value.
            if len(rows) > 1 or not all(map(is_marker, rows)):
                self.words = sorted(rows, key=lambda word: (-rows[word], word))
            self.missing = sum(n for word, n in rows.items() if is_marker(word)) / len(
                parsed.values
            )
        return self._encoded(title, parsed)

    def encode(self, title: str, raw: RawColumn) -> EncodedColumn:
        return self._encoded(title, self.parse(title, raw))

    def _value_in(self, cell: Any) -> float | None:
        """If it is a plain one, and finite."""
        raise NotImplementedError

    def encode_cell(self, cell: Any) -> EncodedCell | None:
        if cell is None or (type(cell) is float and cell != cell):
            return math.nan, (1,) * self.has_flag, self.codes[MISSING]
        value = self._value_in(cell)
        return None if value is None else (value, (0,) * self.has_flag, 0)

    @cached_property
    def codes(self) -> dict[str, int]:
        """Of each word, and of a missing value."""
        codes = {word: code for code, word in enumerate(self.words, 1)}
        return {MISSING: next((codes[x] for x in self.words if is_marker(x)), 0)} | codes

    def _encoded(self, title: str, parsed: Parsed) -> EncodedColumn:
        values, cells, words = parsed
        is_gap = np.isnan(values)
        codes = np.where(is_gap, self.codes[MISSING], 0) if self.words else None
        if cells is not None and words:
            by_place = np.zeros(len(cells.distinct), np.int64)
            for place, word in words.items():
                by_place[place] = self.codes.get(word, -1)
                if by_place[place] < 0 and (is_marker(word) or word in ("<", ">")):
                    by_place[place] = self.codes[MISSING] if is_marker(word) else 0
            if (is_new := by_place < 0).any():
                self._complain(title, cells.describe(int(is_new.argmax())))
            codes = (
                np.where(is_new, self.codes[MISSING], by_place)[cells.indices]
                if self.words
                else None
            )
        return EncodedColumn(values, is_gap[:, None] if self.has_flag else None, codes)

    def _complain(self, title: str, cell: str) -> None:
        message = f"{title} held {self.kind}s in training, but now has {cell}"
        if all(is_marker(word) or word in ("<", ">") for word in self.words):
            raise ValueError(f"{message}.")
        warnings.warn(
            f"{message}, which training never showed. It counts as missing.", stacklevel=9
        )


def word_of(cell: object) -> str:
    return MISSING if cell is None else folded(str(cell))
