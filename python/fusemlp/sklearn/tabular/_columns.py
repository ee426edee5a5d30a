"""Learns how to turn each column of a table into the network's inputs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ... import _checks
from ..._data import Array
from ._reading import Cells, Numbers, Raw, cells_of, meaning_of, number_in, time_in

# A column keeps this many categories at most, each seen this often. The rest share one code.
MAX_CATEGORIES = 1000
MIN_CATEGORY_ROWS = 3
# Text that stands for a missing value among numbers or dates.
MARKERS = frozenset(
    [
        "",
        "?",
        "-",
        "--",
        ".",
        "na",
        "n/a",
        "#n/a",
        "nan",
        "nat",
        "null",
        "none",
        "missing",
        "unknown",
    ]
)
DAY = 86_400.0
# The cycles that a date is also placed in: a day, a week and a year.
PERIODS = (DAY, 7 * DAY, 365.2425 * DAY)
PIECES = 32


def _is_marker(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in MARKERS)


def check_list(name: str, given: Any, kinds: Any) -> None:
    if not isinstance(given, list) or not all(isinstance(item, kinds) for item in given):
        raise TypeError(f"{name} must be a list of {kinds}")


@dataclass
class Feature:
    """One number, or its place in a cycle of length `period`, and how it is scaled."""

    period: float
    centre: float
    spread: float
    knots: list[float] = field(default_factory=lambda: [0.0])
    ranks: list[float] = field(default_factory=lambda: [0.0])

    def __post_init__(self) -> None:
        self.period = _checks.number("period", self.period, least=0)
        self.centre = _checks.number("centre", self.centre)
        self.spread = _checks.number("spread", self.spread, above=0)
        self.knots = [_checks.number("A knot", x) for x in self.knots]
        self.ranks = [_checks.number("A rank", x, least=-1, most=1) for x in self.ranks]
        if not 0 < len(self.knots) == len(self.ranks):
            raise ValueError("a feature needs a rank for each knot")

    @classmethod
    def fit(cls, values: Array, period: float) -> Feature | None:
        """None if the values, which are all present, do not vary."""
        values = values % period if period else values
        if len(values) == 0 or values.min() == values.max():
            return None
        # Halves, so that no difference overflows.
        points = np.quantile(values / 2, np.linspace(0, 1, PIECES + 1))
        low, centre, high = points[PIECES // 4 :: PIECES // 4][:3]
        spread = max(high - low or points[-1] / 2 - points[0] / 2, np.finfo(float).tiny)
        feature = cls(period, float(centre), float(spread))
        knots = np.unique(feature.scaled(points * 2))
        feature.knots, feature.ranks = knots.tolist(), np.linspace(-1, 1, len(knots)).tolist()
        return feature

    def scaled(self, values: Array) -> Array:
        """By the median and the interquartile range, then squashed smoothly into (-3, 3)."""
        with np.errstate(over="ignore"):
            z = ((values % self.period if self.period else values) / 2 - self.centre) / self.spread
        z = np.clip(z, -1e9, 1e9)
        z[np.isnan(z)] = 0
        return z / np.sqrt(1 + z * z / 9)


@dataclass
class NumberColumn:
    """Numbers or dates. It gives its features, and a flag if training had missing values."""

    is_time: bool
    takes_any_text: bool = False  # as missing, since training met text that is no usual marker
    has_flag: bool = False
    features: list[Feature] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in ("is_time", "takes_any_text", "has_flag"):
            _checks.flag(name, getattr(self, name))
        check_list("features", self.features, Feature)

    def fit(self, name: str, raw: Raw) -> None:
        values = self.values(name, raw)
        present = values[~np.isnan(values)]
        self.has_flag = 0 < len(present) < len(values)
        fitted = (Feature.fit(present, x) for x in (0.0, *(PERIODS if self.is_time else ())))
        self.features = [feature for feature in fitted if feature is not None]

    def values(self, name: str, raw: Raw) -> Array:
        kind = "dates" if self.is_time else "numbers"
        if isinstance(raw, Cells):
            read = time_in if self.is_time else number_in
            numbers = [read(cell) for cell in raw.distinct]
            for cell, number in zip(raw.distinct, numbers, strict=True):
                if number is None and not (self.takes_any_text or _is_marker(cell)):
                    raise ValueError(f"{name} held {kind} in training, but now has {cell!r}.")
            values = np.array(numbers, np.float64)[raw.places]
        else:
            values = raw.values
            if raw.is_time != self.is_time and not np.isnan(values).all():
                raise ValueError(f"{name} held {kind} in training, but now has another type.")
        if (infinite := np.isinf(values)).any():
            raise ValueError(
                f"{name} has an infinite value (inf) at row {infinite.argmax()}. Replace it by a "
                "finite number, or by NaN for missing."
            )
        return values


@dataclass
class CategoryColumn:
    """A category's code is its place in `categories`, where None stands for missing."""

    categories: list[str | None] = field(default_factory=list)
    has_other: bool = False  # the next code is for all rare and unseen categories; else they get -1

    def __post_init__(self) -> None:
        check_list("categories", self.categories, str | None)
        _checks.flag("has_other", self.has_other)

    @property
    def count(self) -> int:
        return len(self.categories) + self.has_other

    def fit(self, name: str, raw: Cells) -> None:
        counts: Counter[str | None] = Counter()
        for cell, rows in zip(raw.distinct, np.bincount(raw.places).tolist(), strict=True):
            counts[None if cell is None else str(cell)] += rows
        # In a small table, even a category of one row is worth keeping.
        least = MIN_CATEGORY_ROWS if len(counts) > 16 else 1
        common = sorted((-n, x is None, x) for x, n in counts.items() if n >= least)
        self.categories = [category for *_, category in common[:MAX_CATEGORIES]]
        self.has_other = len(self.categories) < len(counts)

    @cached_property
    def _codes(self) -> tuple[dict[object, int], dict[object, int]]:
        """By spelling, and by meaning."""
        spelt = {category: code for code, category in enumerate(self.categories)}
        meant = {meaning_of(x): code for x, code in reversed(spelt.items()) if x is not None}
        return dict(spelt.items()), meant

    def codes(self, raw: Raw) -> Array:
        if isinstance(raw, Numbers):
            raw = cells_of((raw.values if raw.whole is None else raw.whole).tolist())
        spelt, meant = self._codes
        other = len(self.categories) if self.has_other else -1

        def code(cell: Any) -> int:
            if cell is None:
                return spelt.get(None, other)
            text = str(cell)
            return spelt[text] if text in spelt else meant.get(meaning_of(text), other)

        return np.array([code(cell) for cell in raw.distinct])[raw.places]


Column = NumberColumn | CategoryColumn


def _strays(cells: list[Any], read: Callable[[Any], float | None]) -> int | None:
    """How many distinct cells `read` fails on, or None if that is more than a few markers."""
    allowed = max(10, len(cells) // 20) if len(cells) > 20 else 0
    strays = 0
    for cell in cells:
        strays += read(cell) is None
        if strays > allowed:
            return None
    return strays


def fit_column(name: str, raw: Raw) -> Column:
    if isinstance(raw, Numbers):
        column = NumberColumn(raw.is_time)
    else:
        cells = [cell for cell in raw.distinct if not _is_marker(cell)]
        # A declared category is one, unless it is plainly a measurement read as text.
        may_be_numbers = not raw.is_categorical or (
            len(cells) > math.sqrt(len(raw.places)) + 100 and any(type(x) is str for x in cells)
        )
        for read in (number_in, time_in) if may_be_numbers and cells else ():
            if (strays := _strays(cells, read)) is not None:
                column = NumberColumn(read is time_in, takes_any_text=strays > 0)
                break
        else:
            categories = CategoryColumn()
            categories.fit(name, raw)
            return categories
    column.fit(name, raw)
    return column
