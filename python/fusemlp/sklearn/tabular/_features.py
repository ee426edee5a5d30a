"""What every kind of column gives the network."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ... import _checks
from ..._data import Array
from ._cells import Raw

DAY = 86_400.0
# The cycles that a date is also placed in: a day, a week and a year.
PERIODS = (DAY, 7 * DAY, 365.2425 * DAY)
# A number's rank is linear between at most this many knots.
_KNOTS = 129
_QUARTERS = np.linspace(0, 1, 5)


def check_list(name: str, given: Any, kinds: Any) -> None:
    if not isinstance(given, list) or not all(isinstance(item, kinds) for item in given):
        raise TypeError(f"{name} must be a list of {kinds}")


def check_table(name: str, given: Any, rows: int) -> None:
    is_table = isinstance(given, np.ndarray) and given.dtype == np.float32 and given.ndim == 2
    if not (is_table and len(given) == rows and np.isfinite(given).all()):
        raise ValueError(f"{name} must be a table of {rows} rows")


def refuse_infinity(title: str, values: Array) -> None:
    if (infinite := np.isinf(values)).any():
        raise ValueError(
            f"{title} has an infinite value (inf) at row {infinite.argmax()}. Replace it by a "
            "finite number, or by NaN for missing."
        )


@dataclass
class Feature:
    """One number, or its place in a cycle of length `period`, and how it is scaled."""

    period: float
    centre: float
    spread: float
    knots: list[float] = field(default_factory=lambda: [0.0])
    ranks: list[float] = field(default_factory=lambda: [0.0])
    low: float = -math.inf  # the range of training, where it has one
    high: float = math.inf

    def __post_init__(self) -> None:
        self.period = _checks.number("period", self.period, least=0)
        self.centre = _checks.number("centre", self.centre)
        self.spread = _checks.number("spread", self.spread, above=0)
        self.knots = [_checks.number("A knot", x) for x in self.knots]
        self.ranks = [_checks.number("A rank", x, least=-1, most=1) for x in self.ranks]
        if not 0 < len(self.knots) == len(self.ranks):
            raise ValueError("a feature needs a rank for each knot")
        if not float(self.low) < float(self.high):
            raise ValueError("a feature's range is empty")

    @classmethod
    def fit(cls, values: Array, period: float) -> Feature | None:
        """None if the values, which are all present, do not vary."""
        values = values % period if period else values
        if len(values) == 0 or values.min() == values.max():
            return None
        # Halves, so that no difference overflows.
        values = np.sort(values)
        least, low, centre, high, most = np.interp(
            _QUARTERS * (len(values) - 1), np.arange(len(values)), values / 2
        )
        spread = max(high - low or most / 2 - least / 2, np.finfo(float).tiny)
        feature = cls(period, float(centre), float(spread))
        # A value takes room by the root of its rows, so a common one leaves some for the others.
        knots, rows = np.unique(feature.scaled(values), return_counts=True)
        places = np.sqrt(rows).cumsum() - np.sqrt(rows) / 2
        if len(knots) > _KNOTS:
            kept = np.unique(places.searchsorted(np.linspace(places[0], places[-1], _KNOTS)))
            knots, places = knots[kept], places[kept]
        ranks = 2 * (places - places[0]) / (places[-1] - places[0] or 1) - 1
        feature.knots, feature.ranks = knots.tolist(), ranks.tolist()
        if not period:
            feature.low, feature.high = float(values[0]), float(values[-1])
        return feature

    @property
    def curve(self) -> Array:
        """As the engine takes it."""
        return np.array([self.period, self.centre, self.spread, *self.knots, *self.ranks])

    def excess(self, values: Array) -> Array:
        """How far outside the range of training each value lies, in lengths of that range."""
        with np.errstate(over="ignore"):
            gap = np.fmax(np.fmax(self.low / 2 - values / 2, values / 2 - self.high / 2), 0)
            return np.minimum(gap / max(self.high / 2 - self.low / 2, np.finfo(float).tiny), 1e30)

    def scaled(self, values: Array) -> Array:
        """By the median and the interquartile range, then squashed smoothly into (-3, 3)."""
        with np.errstate(over="ignore"):
            z = ((values % self.period if self.period else values) / 2 - self.centre) / self.spread
        z = np.clip(z, -1e9, 1e9)
        z[np.isnan(z)] = 0
        return z / np.sqrt(1 + z * z / 9)


# One row's value, its plain numbers and its code.
EncodedCell = tuple[float, Sequence[float], int]


class Encoded(NamedTuple):
    """One column's inputs. Each part is None if the column has none."""

    values: Array | None = None  # for its features
    plain: Array | None = None  # (rows, plain_width), of about unit size
    codes: Array | None = None

    def first(self) -> EncodedCell:
        value, plain, code = (x if x is None else x[0].tolist() for x in self)
        return math.nan if value is None else value, plain or (), code or 0


class Reading:
    """How one column is read. It is learned at `fit`, and saved."""

    kind: ClassVar[str]
    features: list[Feature]
    missing: float = math.nan  # the share of training's rows

    @property
    def layout(self) -> str:
        """In words, for `columns_`."""
        return ""

    @property
    def plain_width(self) -> int:
        return 0

    @property
    def count(self) -> int:
        """The number of its codes. It gives codes only if there are two or more."""
        return 0

    @property
    def is_used(self) -> bool:
        return bool(self.features or self.plain_width or self.count > 1)

    def encode(self, title: str, raw: Raw) -> Encoded:
        raise NotImplementedError

    def encode_cell(self, cell: Any) -> EncodedCell | None:
        """What `encode` would give for one cell, or None unless that is quickly known."""
        return None


@dataclass
class LeftOut(Reading):
    kind: ClassVar[str] = "left out"
    reason: str
    holds_text: bool = False
    missing: float = math.nan

    def __post_init__(self) -> None:
        check_list("reason", [self.reason], str)
        self.features, self.missing = [], float(self.missing)
