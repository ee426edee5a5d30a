"""Reads columns of categories, as codes for an embedding and by target encoding."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from .... import _checks
from ..._types import Array
from .cells import Cells, RawColumn, as_cells, is_missing
from .deadlines import in_blocks
from .features import EncodedCell, EncodedColumn, Reading, check_list, check_table
from .spellings import canonical_value, cell_text, merge_spellings, single_precision, trimmed
from .target_columns import TargetColumns, target_encode

# Each step updates every embedding, so only this many categories get one.
_MOST_EMBEDDED = 1000
# A category needs this many rows for an embedding, unless there are few categories.
_LEAST_ROWS = 3
# With no more categories than this, or in a key, even one of a single row is kept.
_FEW = 16
# More categories than this are also target encoded, which needs fewer rows than an embedding does.
_MANY = 64


def count_rows(cells: Cells, deadline: float | None = None) -> Counter[str]:
    """Counts the rows that have each text. Missing values count under ""."""
    counts = Counter[str]()
    texts = (cell_text(cell) for block in in_blocks(cells.distinct, deadline) for cell in block)
    for text, rows in zip(texts, cells.counts.tolist(), strict=True):
        counts[text] += rows
    return counts


def _may_be_real(marker: str, categories: list[str]) -> bool:
    """Whether a word for a missing value may here be a category, as NA is North America."""
    marker = marker.strip()
    if marker == "NA":
        return not all(x.islower() or is_missing(x) for x in categories)
    if marker == "-":
        return "+" in categories
    return marker.casefold() in ("na", "none") or marker in ("Nan", "Nat", "NAN", "NAT")


@dataclass(kw_only=True)
class CategoryReading(Reading):
    """The reading of a column of categories."""

    kind: ClassVar[str] = "category"
    categories: list[str] = field(default_factory=list)  # the commonest first
    respelt: list[str] = field(default_factory=list)  # other spellings that ONNX must match
    vectors: int = 0  # this many of the first categories have embeddings of their own
    has_other: bool = False  # whether all other categories share one more code, or else get -1
    # The target encoding has a row for each category, and a last row of zeros for unknown ones.
    means: Array = field(default_factory=lambda: np.zeros((1, 0), np.float32))
    singles: float = 0.0  # the share of training's rows whose category was too rare to keep
    missing: float = math.nan
    rules: int = 1
    # Whether a hidden input has the category's index, by which a trend knows its series.
    is_key: bool = field(default=False, metadata={"saved_unless": False})

    def __post_init__(self) -> None:
        super().__post_init__()
        check_list("categories", self.categories, str)
        check_list("respelt", self.respelt, str)
        _checks.whole("vectors", self.vectors, least=0, most=len(self.categories))
        _checks.flag("has_other", self.has_other)
        check_table("means", self.means, len(self.categories) + 1)
        self.singles = float(self.singles)
        _checks.flag("is_key", self.is_key)

    @property
    def layout(self) -> str:
        return f"{len(self.categories):,} categories"

    @property
    def plain_width(self) -> int:
        return self.means.shape[1] + self.is_key

    @property
    def hidden_width(self) -> int:
        return int(self.is_key)

    @cached_property
    def plain_table(self) -> Array:
        """The plain inputs of each category, and last those of an unknown one."""
        if not self.is_key:
            return self.means
        return np.column_stack([self.means, np.arange(len(self.means), dtype=np.float32)])

    @property
    def code_count(self) -> int:
        return self.vectors + self.has_other

    def fit(
        self, cells: Cells, counts: Counter[str], targets: TargetColumns, deadline: float | None
    ) -> EncodedColumn:
        """Learns the categories, given the result of `count_rows`, and encodes the column."""
        texts = list(counts)
        index_of = {text: index for index, text in enumerate(texts)}
        indices = np.array([index_of[cell_text(x)] for x in cells.distinct])[cells.indices]
        merged = merge_spellings(texts, indices, targets.values, deadline)
        rows = np.bincount(merged[indices], minlength=len(texts))
        total = np.count_nonzero(rows)
        is_few = total <= _FEW
        kept = sorted(
            np.flatnonzero(rows >= (1 if is_few or self.is_key else 2)).tolist(),
            key=lambda x: (-rows[x], texts[x] == "", texts[x].casefold()),
        )
        self.categories = [texts[x] for x in kept]
        self.respelt = sorted(texts[x] for x in np.flatnonzero((rows == 0) & (rows[merged] > 1)))
        self.vectors = min(int(np.sum(is_few | (rows[kept] >= _LEAST_ROWS))), _MOST_EMBEDDED)
        self.has_other = bool(self.vectors < total)
        self.singles = float(total - len(kept)) / len(indices)
        self.missing = counts[""] / len(indices)
        ranks = np.full(len(texts), len(kept))
        ranks[kept] = range(len(kept))
        indices = ranks[merged][indices]
        self.means, plain = np.zeros((len(kept) + 1, 0), np.float32), None
        if len(kept) > _MANY or len(kept) > self.vectors > 0:
            self.means, plain = target_encode(indices, len(kept), targets)
        if self.is_key:
            plain = indices[:, None] if plain is None else np.column_stack([plain, indices])
        return EncodedColumn(None, plain, self.codes_at(indices))

    @cached_property
    def _lookups(self) -> list[tuple[Any, dict[Any, int]]]:
        """Pairs each way to normalise a text with the categories' indices, strictest first.

        Where several categories have the same normal form, the commonest is taken.
        """
        ranked = list(enumerate(self.categories))[::-1]
        keys: list[Any] = [str, trimmed, canonical_value]
        if self.rules > 1 and any("." in x for x in self.categories):
            keys.append(single_precision)
        return [(key, {key(x): index for index, x in ranked}) for key in keys]

    @cached_property
    def missing_index(self) -> int:
        """The index of the category for missing values, which training may have spelt as a word."""
        markers = (
            index
            for index, x in enumerate(self.categories)
            if is_missing(x) and not (self.rules > 1 and _may_be_real(x, self.categories))
        )
        return self._lookups[0][1].get("", next(markers, len(self.categories)))

    def index_of(self, cell: Any) -> int:
        """Returns the index of a cell's category, or the number of categories if it is unknown."""
        text = cell_text(cell)
        for key, indices in self._lookups:
            if (index := indices.get(key(text))) is not None:
                return index
        return self.missing_index if is_missing(text) else len(self.categories)

    def codes_at(self, indices: Array) -> Array:
        return np.where(indices < self.vectors, indices, self.vectors if self.has_other else -1)

    def encode_cell(self, cell: Any) -> EncodedCell | None:
        if type(cell) is float and cell != cell:
            cell = None
        if not (cell is None or type(cell) in (str, int, bool)):
            return None
        index = self.index_of(cell)
        code = index if index < self.vectors else self.vectors if self.has_other else -1
        return math.nan, self.plain_table[index].tolist() if self.plain_width else (), code

    def encode(self, title: str, raw: RawColumn) -> EncodedColumn:
        cells = as_cells(title, raw)
        found = np.array([self.index_of(cell) for cell in cells.distinct])
        is_new = found == len(self.categories)
        if len(cells.indices) > 1 and self.singles < 0.25 and is_new.any():
            is_given = np.array([not is_missing(cell) for cell in cells.distinct])
            if cells.counts[is_new & is_given].sum() > max(cells.counts[is_given].sum() / 2, 1):
                warnings.warn(
                    f"Most of {title} is categories that training never showed, such as "
                    f"{cells.describe(int((is_new & is_given).argmax()))}. They tell the model "
                    "nothing.",
                    stacklevel=7,
                )
        indices = found[cells.indices]
        plain = self.plain_table[indices] if self.plain_width else None
        return EncodedColumn(None, plain, self.codes_at(indices))
