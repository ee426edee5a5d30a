"""Categories: a learned vector for each common one, and the mean target of every one."""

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
from .cells import RULES, Cells, RawColumn, as_cells, is_marker
from .deadlines import in_blocks
from .features import EncodedCell, EncodedColumn, Reading, check_list, check_table
from .spellings import meaning, merge_spellings, single_precision, spelling, trimmed
from .target_columns import TargetColumns, shrunk_means

# Each step goes over every vector, so only this many categories get one, each seen this often.
_MOST_VECTORS, _LEAST_ROWS = 1000, 3
# With no more categories than this, even one of a single row is kept. With more, it takes two rows.
_FEW = 16
# With more than this, each also gets its mean target, which needs fewer rows than a vector does.
_MANY = 64


def count_rows(cells: Cells, deadline: float | None = None) -> Counter[str]:
    counts = Counter[str]()
    texts = (spelling(cell) for block in in_blocks(cells.distinct, deadline) for cell in block)
    for text, rows in zip(texts, cells.counts.tolist(), strict=True):
        counts[text] += rows
    return counts


def _may_be_real(marker: str, categories: list[str]) -> bool:
    """Whether a word for a missing value may here be a category, as NA is North America."""
    marker = marker.strip()
    if marker == "NA":
        return not all(x.islower() or is_marker(x) for x in categories)
    if marker == "-":
        return "+" in categories
    return marker.casefold() in ("na", "none") or marker in ("Nan", "Nat", "NAN", "NAT")


@dataclass(kw_only=True)
class CategoryReading(Reading):
    kind: ClassVar[str] = "category"
    categories: list[str] = field(default_factory=list)  # the commonest first
    respelt: list[str] = field(default_factory=list)  # their other spellings, for ONNX
    vectors: int = 0  # the first so many have codes of their own
    has_other: bool = False  # the next code is for all the others; without it they get -1
    # A row for each category, and a last of zeros.
    means: Array = field(default_factory=lambda: np.zeros((1, 0), np.float32))
    singles: float = 0.0  # the share of training's rows whose category was too rare to keep
    missing: float = math.nan
    rules: int = 1

    def __post_init__(self) -> None:
        check_list("categories", self.categories, str)
        check_list("respelt", self.respelt, str)
        _checks.whole("vectors", self.vectors, least=0, most=len(self.categories))
        _checks.whole("rules", self.rules, most=RULES)
        _checks.flag("has_other", self.has_other)
        check_table("means", self.means, len(self.categories) + 1)
        self.features, self.singles, self.missing = [], float(self.singles), float(self.missing)

    @property
    def layout(self) -> str:
        return f"{len(self.categories):,} categories"

    @property
    def plain_width(self) -> int:
        return self.means.shape[1]

    @property
    def code_count(self) -> int:
        return self.vectors + self.has_other

    def fit(
        self, cells: Cells, counts: Counter[str], signals: TargetColumns, deadline: float | None
    ) -> EncodedColumn:
        texts = list(counts)
        numbers = {text: number for number, text in enumerate(texts)}
        indices = np.array([numbers[spelling(cell)] for cell in cells.distinct])[cells.indices]
        heads = merge_spellings(texts, indices, signals.values, deadline)
        rows = np.bincount(heads[indices], minlength=len(texts))
        total = np.count_nonzero(rows)
        is_few = total <= _FEW
        kept = sorted(
            np.flatnonzero(rows > (not is_few)).tolist(),
            key=lambda x: (-rows[x], texts[x] == "", texts[x].casefold()),
        )
        self.categories = [texts[x] for x in kept]
        self.respelt = sorted(texts[x] for x in np.flatnonzero((rows == 0) & (rows[heads] > 1)))
        self.vectors = min(int(np.sum(is_few | (rows[kept] >= _LEAST_ROWS))), _MOST_VECTORS)
        self.has_other = bool(self.vectors < total)
        self.singles = float(total - len(kept)) / len(indices)
        self.missing = counts[""] / len(indices)
        ranks = np.full(len(texts), len(kept))
        ranks[kept] = range(len(kept))
        indices = ranks[heads][indices]
        self.means, plain = np.zeros((len(kept) + 1, 0), np.float32), None
        if len(kept) > _MANY or len(kept) > self.vectors > 0:
            self.means, plain = shrunk_means(indices, len(kept), signals)
        return EncodedColumn(None, plain, self.codes_at(indices))

    @cached_property
    def _lookups(self) -> list[tuple[Any, dict[Any, int]]]:
        """From the strictest way to match to the loosest. The commonest category wins a tie."""
        ranked = list(enumerate(self.categories))[::-1]
        keys: list[Any] = [str, trimmed, meaning]
        if self.rules > 1 and any("." in x for x in self.categories):
            keys.append(single_precision)
        return [(key, {key(x): place for place, x in ranked}) for key in keys]

    @cached_property
    def missing_place(self) -> int:
        """Training may have spelt a missing value as a word."""
        markers = (
            place
            for place, x in enumerate(self.categories)
            if is_marker(x) and not (self.rules > 1 and _may_be_real(x, self.categories))
        )
        return self._lookups[0][1].get("", next(markers, len(self.categories)))

    def place_of(self, cell: Any) -> int:
        text = spelling(cell)
        for key, indices in self._lookups:
            if (place := indices.get(key(text))) is not None:
                return place
        return self.missing_place if is_marker(text) else len(self.categories)

    def codes_at(self, indices: Array) -> Array:
        return np.where(indices < self.vectors, indices, self.vectors if self.has_other else -1)

    def encode_cell(self, cell: Any) -> EncodedCell | None:
        is_missing = cell is None or (type(cell) is float and cell != cell)
        if not (is_missing or type(cell) in (str, int, bool)):
            return None
        place = self.place_of(None if is_missing else cell)
        code = place if place < self.vectors else self.vectors if self.has_other else -1
        return math.nan, self.means[place].tolist() if self.plain_width else (), code

    def encode(self, title: str, raw: RawColumn) -> EncodedColumn:
        cells = as_cells(title, raw)
        found = np.array([self.place_of(cell) for cell in cells.distinct])
        if (
            len(cells.indices) > 1
            and self.singles < 0.25
            and (is_new := found == len(self.categories)).any()
        ):
            is_given = np.array([not is_marker(cell) for cell in cells.distinct])
            counts = cells.counts
            if counts[is_new & is_given].sum() > max(counts[is_given].sum() / 2, 1):
                warnings.warn(
                    f"Most of {title} is categories that training never showed, such as "
                    f"{cells.describe(int((is_new & is_given).argmax()))}. They tell the model "
                    "nothing.",
                    stacklevel=7,
                )
        indices = found[cells.indices]
        return EncodedColumn(
            None, self.means[indices] if self.plain_width else None, self.codes_at(indices)
        )
