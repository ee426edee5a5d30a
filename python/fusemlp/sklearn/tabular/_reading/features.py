"""What every kind of column gives the network."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .... import _checks
from ..._types import Array
from .cells import RawColumn
from .distinct import inliers_of, without_rounding

# A number's rank is linear between at most this many knots.
_KNOTS = 129
# A network cannot learn outliers apart from this few rows. They are compared with so many others.
_LONE_ROWS, _END_ROWS = 3, 5
_QUARTERS = np.linspace(0, 1, 5)


def check_list(name: str, given: Any, kinds: Any) -> None:
    if not isinstance(given, list) or not all(isinstance(item, kinds) for item in given):
        raise TypeError(f"{name} must be a list of {kinds}")


def check_table(name: str, given: Any, rows: int) -> None:
    is_table = isinstance(given, np.ndarray) and given.dtype == np.float32 and given.ndim == 2
    if not (is_table and len(given) == rows and np.isfinite(given).all()):
        raise ValueError(f"{name} must be a table of {rows} rows")


def count_values(values: Array) -> tuple[Array, Array]:
    """Returns the distinct values in ascending order, without NaN, and each one's rows."""
    values = np.sort(values)
    values = values[: values.searchsorted(np.inf, "right")]
    return _merged(values, np.ones(len(values), np.int64))


def _finite_part(values: Array) -> tuple[int, int]:
    """Returns where the finite ones of ascending distinct values start and stop."""
    if not len(values):
        return 0, 0
    return int(values.item(0) == -math.inf), len(values) - (values.item(-1) == math.inf)


def _merged(values: Array, rows: Array) -> tuple[Array, Array]:
    """Returns the distinct ones of ascending values, and the sum of each one's rows."""
    if (is_new := values[1:] != values[:-1]).all():
        return values, rows
    firsts = np.concatenate([[True], is_new]).nonzero()[0]
    return values[firsts], np.add.reduceat(rows, firsts)


def _centre_and_spread(values: Array, rows: Array) -> tuple[float, float]:
    """Returns the median and the interquartile range of the halves, which cannot overflow."""
    if len(values) < 2:  # the others are infinite
        centre = float(values.sum()) / 2
        return centre, max(abs(centre), 1)
    ends = rows.cumsum()
    shares, indices = np.modf(_QUARTERS * (ends[-1] - 1))
    before, after = values[ends.searchsorted([indices, indices + (shares > 0)], "right")] / 2
    least, low, centre, high, most = (before + shares * (after - before)).tolist()
    return centre, max(high - low or most / 2 - least / 2, float(np.finfo(float).tiny))


@dataclass
class Feature:
    """One number, or its place in a cycle of length `period`, and how it is scaled."""

    period: float
    centre: float
    spread: float
    knots: list[float] = field(default_factory=lambda: [0.0])
    ranks: list[float] = field(default_factory=lambda: [0.0])
    low: float = -math.inf  # the range of training without its outliers, where it has one
    high: float = math.inf
    outliers: Sequence[float] = ()  # the least and the greatest of those on each side that has any
    origin: float = 0.0  # where a cycle starts; it is taken off each value first

    def __post_init__(self) -> None:
        self.period = _checks.number("period", self.period, least=0)
        self.centre = _checks.number("centre", self.centre)
        self.origin = _checks.number("origin", self.origin)
        self.spread = _checks.number("spread", self.spread, above=0)
        self.knots = [_checks.number("A knot", x) for x in self.knots]
        self.ranks = [_checks.number("A rank", x, least=-1, most=1) for x in self.ranks]
        if not 0 < len(self.knots) == len(self.ranks):
            raise ValueError("a feature needs a rank for each knot")
        if not float(self.low) < float(self.high):
            raise ValueError("a feature's range is empty")
        self.outliers = [float(x) for x in self.outliers]
        if len(self.outliers) not in (0, 2, 4):
            raise ValueError("a feature's outliers need both their ends")

    @classmethod
    def fit(cls, values: Array, rows: Array, period: float = 0.0) -> Feature | None:
        """Fits to ascending distinct values, given each one's rows. None if they do not vary.

        With a period, the values are places in the cycle.
        """
        first, last = _finite_part(values)
        merged = without_rounding(values[first:last], int(rows.sum()))
        if merged is not None:
            values, rows = _merged(np.concatenate([values[:first], merged, values[last:]]), rows)
            first, last = _finite_part(values)
        if len(values) < 2:
            return None
        inner = inliers_of(values[first:last])
        inner = slice(first + inner.start, first + inner.stop)
        feature = cls(period, *_centre_and_spread(values[inner], rows[inner]))
        if not period and inner.stop - inner.start > 1:
            feature.low, feature.high = values.item(inner.start), values.item(inner.stop - 1)
            sides = values[: inner.start], values[inner.stop :]
            feature.outliers = [float(x[end]) for x in sides if len(x) for end in (0, -1)]
        # A value takes room by the root of its rows, so a common one leaves some for the others.
        knots, rows = _merged(np.maximum.accumulate(feature._squashed(values)), rows)
        roots = np.sqrt(rows)
        indices = roots.cumsum() - roots / 2
        if len(knots) > _KNOTS:
            kept = indices.searchsorted(np.linspace(indices[0], indices[-1], _KNOTS))
            kept = kept[np.concatenate([[True], kept[1:] > kept[:-1]])]
            knots, indices = knots[kept], indices[kept]
        ranks = 2 * (indices - indices[0]) / (indices[-1] - indices[0] or 1) - 1
        feature.knots, feature.ranks = knots.tolist(), ranks.tolist()
        return feature

    @property
    def curve(self) -> Array:
        """As the engine takes it."""
        return np.array([self.period, self.centre, self.spread, *self.knots, *self.ranks])

    def excess(self, values: Array) -> Array:
        """How far each value lies from the values of training, in lengths of their range."""
        ends, gap = [self.low, self.high, *self.outliers], np.full(len(values), np.inf)
        with np.errstate(over="ignore", invalid="ignore"):
            for low, high in zip(ends[::2], ends[1::2], strict=True):
                beyond = np.fmax(low / 2 - values / 2, values / 2 - high / 2)
                gap = np.minimum(gap, np.fmax(beyond, 0))
            return np.minimum(gap / max(self.high / 2 - self.low / 2, np.finfo(float).tiny), 1e30)

    def without_lone_outliers(self, values: Array, signals: Array) -> Array:
        """Returns training's values, with the median for lone outliers that look like mistakes.

        An outlier lands just beyond the greatest or least values, and would bend the fit there. It
        stays only if its row's target is nearer to theirs than to that of all rows, which is 0.
        """
        for sign, end in ((-1, self.low), (1, self.high)) if self.outliers else ():
            lone = np.flatnonzero(sign * values > sign * end)
            if 0 < len(lone) <= _LONE_ROWS:
                inside = np.flatnonzero((self.low <= values) & (values <= self.high))
                nearest = inside[np.argsort(-sign * values[inside], kind="stable")[:_END_ROWS]]
                at_end = signals[nearest].mean(axis=0)
                values = values.copy()
                values[lone[signals[lone] @ at_end < at_end @ at_end / 2]] = 2 * self.centre
        return values

    def scaled(self, values: Array) -> Array:
        """By the median and the interquartile range, then squashed smoothly into (-3, 3)."""
        indices = (values - self.origin) % self.period if self.period else values
        return np.nan_to_num(self._squashed(indices))

    def _squashed(self, indices: Array) -> Array:
        with np.errstate(over="ignore"):
            z = np.minimum(np.maximum((indices / 2 - self.centre) / self.spread, -1e9), 1e9)
        return z / np.sqrt(1 + z * z / 9)


# One row's value, its plain numbers and its code.
EncodedCell = tuple[float, Sequence[float], int]


class EncodedColumn(NamedTuple):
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
    rules: int = 1  # the value of `RULES` when it was fitted

    @property
    def layout(self) -> str:
        """In words, for `columns_`."""
        return ""

    @property
    def plain_width(self) -> int:
        return 0

    @property
    def code_count(self) -> int:
        """The number of its codes. It gives codes only if there are two or more."""
        return 0

    @property
    def is_used(self) -> bool:
        return bool(self.features or self.plain_width or self.code_count > 1)

    def encode(self, title: str, raw: RawColumn) -> EncodedColumn:
        raise NotImplementedError

    def encode_cell(self, cell: Any) -> EncodedCell | None:
        """What `encode` would give for one cell, or None unless that is quickly known."""
        return None

    def code_lookup(self) -> tuple[dict[str, int], int] | None:
        """Returns each text's code and a default code, if the column is exported as that alone."""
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
