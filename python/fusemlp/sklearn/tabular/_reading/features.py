"""What the readings of all columns share: their base class, their result, and numeric features."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .... import _checks
from ..._types import Array
from .cells import RULES, RawColumn
from .distinct import inliers_of, without_rounding

# A number's rank is linear between at most this many knots.
_KNOTS = 129
# A number has levels if it has at most so many values, most of which have at least so many rows.
_MOST_LEVELS, _LEAST_REPEATS = 32, 2
# Outliers in at most _LONE_ROWS rows are too few to learn from. Their targets are compared with
# those of the _END_ROWS nearest rows.
_LONE_ROWS, _END_ROWS = 3, 5
# A column is nearly constant if at most _LONE_ROWS, and at most this share of its rows, differ from
# the others. It is still used if their mean target is this many standard errors from that of all.
_LONE_SHARE, _LONE_ERRORS = 0.03, 3
_QUARTERS = np.linspace(0, 1, 5)


def check_list(name: str, given: Any, kinds: Any) -> None:
    if not isinstance(given, list) or not all(isinstance(item, kinds) for item in given):
        raise TypeError(f"{name} must be a list of {kinds}")


def check_table(name: str, given: Any, rows: int) -> None:
    is_table = isinstance(given, np.ndarray) and given.dtype == np.float32 and given.ndim == 2
    if not (is_table and len(given) == rows and np.isfinite(given).all()):
        raise ValueError(f"{name} must be a table of {rows} rows")


def count_values(values: Array) -> tuple[Array, Array]:
    """Returns the distinct values in ascending order, without NaN, and the count of each."""
    values = np.sort(values)
    values = values[: values.searchsorted(np.inf, "right")]
    return _merge_equal(values, np.ones(len(values), np.int64))


def _finite_part(values: Array) -> tuple[int, int]:
    """Returns the start and the stop of the finite values among ascending distinct ones."""
    if not len(values):
        return 0, 0
    return int(values.item(0) == -math.inf), len(values) - int(values.item(-1) == math.inf)


def _merge_equal(values: Array, rows: Array) -> tuple[Array, Array]:
    """Merges equal neighbours among ascending values, and adds up their counts of rows."""
    if (is_new := values[1:] != values[:-1]).all():
        return values, rows
    firsts = np.concatenate([[True], is_new]).nonzero()[0]
    return values[firsts], np.add.reduceat(rows, firsts)


def _centre_and_spread(values: Array, rows: Array) -> tuple[float, float]:
    """Returns half the median and half the interquartile range. Halves cannot overflow."""
    if len(values) < 2:  # all other values are infinite
        centre = float(values.sum()) / 2
        return centre, max(abs(centre), 1)
    ends = rows.cumsum()
    shares, indices = np.modf(_QUARTERS * (ends[-1] - 1))
    before, after = values[ends.searchsorted([indices, indices + (shares > 0)], "right")] / 2
    least, low, centre, high, most = (before + shares * (after - before)).tolist()
    return centre, max(high - low or most / 2 - least / 2, float(np.finfo(float).tiny))


@dataclass
class Feature:
    """Scales and ranks a number, or its phase in a cycle if `period` is not 0.

    It gives a network two inputs. One is the scaled value, and the other is the rank, which is
    interpolated from `knots` and `ranks`.
    """

    period: float
    centre: float
    spread: float
    knots: list[float] = field(default_factory=lambda: [0.0])
    ranks: list[float] = field(default_factory=lambda: [0.0])
    low: float = -math.inf  # with `high`, training's range without its outliers
    high: float = math.inf
    outliers: Sequence[float] = ()  # the least and the greatest outlier on each side that has any
    origin: float = 0.0  # the start of the cycle, which is first subtracted from each value
    # Whether the knots are a few levels that repeat, so that no held-out row lay between them.
    has_levels: bool = field(default=False, metadata={"saved_unless": False})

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
        _checks.flag("has_levels", self.has_levels)
        self.outliers = [float(x) for x in self.outliers]
        if len(self.outliers) not in (0, 2, 4):
            raise ValueError("a feature's outliers need both their ends")

    @classmethod
    def fit(cls, values: Array, rows: Array, period: float = 0.0) -> Feature | None:
        """Fits to ascending distinct values and their counts. Returns None if they do not vary.

        With a period, the values are phases in that cycle.
        """
        first, last = _finite_part(values)
        merged = without_rounding(values[first:last], int(rows.sum()))
        if merged is not None:
            values = np.concatenate([values[:first], merged, values[last:]])
            values, rows = _merge_equal(values, rows)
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
        # A value's share of the ranks is the root of its count, so a common one cannot take most.
        knots, rows = _merge_equal(np.maximum.accumulate(feature._squashed(values)), rows)
        feature.has_levels = (
            not period and len(knots) <= _MOST_LEVELS and bool(np.median(rows) >= _LEAST_REPEATS)
        )
        roots = np.sqrt(rows)
        positions = roots.cumsum() - roots / 2
        if len(knots) > _KNOTS:
            kept = positions.searchsorted(np.linspace(positions[0], positions[-1], _KNOTS))
            kept = kept[np.concatenate([[True], kept[1:] > kept[:-1]])]
            knots, positions = knots[kept], positions[kept]
        ranks = 2 * (positions - positions[0]) / (positions[-1] - positions[0] or 1) - 1
        feature.knots, feature.ranks = knots.tolist(), ranks.tolist()
        return feature

    @property
    def curve(self) -> Array:
        """The feature's numbers in one array, as the engine's `place_columns` takes them."""
        return np.array([self.period, self.centre, self.spread, *self.knots, *self.ranks])

    def excess(self, values: Array) -> Array:
        """Returns each value's distance from training's values, as a multiple of their range."""
        ends, distance = [self.low, self.high, *self.outliers], np.full(len(values), np.inf)
        with np.errstate(over="ignore", invalid="ignore"):
            for low, high in zip(ends[::2], ends[1::2], strict=True):
                beyond = np.fmax(low / 2 - values / 2, values / 2 - high / 2)
                distance = np.minimum(distance, np.fmax(beyond, 0))
            span = max(self.high / 2 - self.low / 2, np.finfo(float).tiny)
            return np.minimum(distance / span, 1e30)

    def distance_from_levels(self, values: Array) -> Array:
        """Returns each value's distance from the nearest level, as a share of all the ranks."""
        if not self.has_levels:
            return np.zeros(len(values))
        places = np.interp(self._squashed(values), self.knots, np.arange(len(self.knots)))
        below = np.nan_to_num(places).astype(int).clip(max=len(self.knots) - 2)
        return np.nan_to_num(abs(places - places.round())) * np.diff(self.ranks)[below] / 2

    def is_nearly_constant(self, values: Array, targets: Array) -> bool:
        """Whether training's values are equal but for a few rows, whose targets are ordinary.

        Those rows would set the scale, and networks would respond to any new value at random.
        """
        if len(self.knots) > _LONE_ROWS + 1:
            return False
        lone = targets[abs(self.scaled(values)) > 1e-3]
        if not 0 < len(lone) <= min(_LONE_ROWS, _LONE_SHARE * np.sum(~np.isnan(values))):
            return False
        largest = max(abs(lone).max(), abs(lone.sum(axis=0)).max() / math.sqrt(len(lone)))
        return bool(largest < _LONE_ERRORS)

    def without_lone_outliers(self, values: Array, targets: Array) -> Array:
        """Returns training's values, with the median for lone outliers that look like mistakes.

        An outlier lands just beyond the greatest or least values, and would bend the fit there. It
        stays only if its row's target is nearer to theirs than to that of all rows, which is 0.
        """
        if not self.outliers:
            return values
        for sign, end in ((-1, self.low), (1, self.high)):
            lone = np.flatnonzero(sign * values > sign * end)
            if 0 < len(lone) <= _LONE_ROWS:
                inside = np.flatnonzero((self.low <= values) & (values <= self.high))
                nearest = inside[np.argsort(-sign * values[inside], kind="stable")[:_END_ROWS]]
                at_end = targets[nearest].mean(axis=0)
                values = values.copy()
                values[lone[targets[lone] @ at_end < at_end @ at_end / 2]] = 2 * self.centre
        return values

    def scaled(self, values: Array) -> Array:
        """Returns the scaled values that the engine computes, with 0 for a missing one."""
        values = (values - self.origin) % self.period if self.period else values
        return np.nan_to_num(self._squashed(values))

    def _squashed(self, values: Array) -> Array:
        """Scales by the median and the interquartile range, and squashes smoothly into (-3, 3)."""
        with np.errstate(over="ignore"):
            z = np.minimum(np.maximum((values / 2 - self.centre) / self.spread, -1e9), 1e9)
        return z / np.sqrt(1 + z * z / 9)


# The value, the plain inputs and the code of one cell, as in `EncodedColumn`.
EncodedCell = tuple[float, Sequence[float], int]


class EncodedColumn(NamedTuple):
    """What a reading makes of a column. A part is None if the column has none."""

    values: Array | None = None  # the numbers that the column's features scale and rank
    plain: Array | None = None  # (rows, plain_width): inputs of about unit size, used as they are
    codes: Array | None = None  # integers for an embedding

    def first(self) -> EncodedCell:
        """Returns the first row in the form that `Reading.encode_cell` gives."""
        value, plain, code = (x if x is None else x[0].tolist() for x in self)
        return math.nan if value is None else value, plain or (), code or 0


class Reading:
    """Turns one column into network inputs. It is learned by `fit`, and saved with the model."""

    kind: ClassVar[str]
    features: Sequence[Feature] = ()
    missing: float = math.nan  # the share of training's rows that had no value
    has_logarithm: bool = False  # whether a hidden input has it, for a forecast's elasticity
    rules: int = 1  # the value of `RULES` when it was fitted

    def __post_init__(self) -> None:
        self.missing = float(self.missing)
        _checks.whole("rules", self.rules, most=RULES)

    @property
    def layout(self) -> str:
        """A short description of how the column is written, for `columns_`."""
        return ""

    @property
    def plain_width(self) -> int:
        """The number of inputs that are used as they are, such as a flag for missing values."""
        return 0

    @property
    def hidden_width(self) -> int:
        """The number of plain inputs, at the end, that are for a trend and not for networks."""
        return 0

    @property
    def code_count(self) -> int:
        """The number of distinct codes. A column gets an embedding only with two or more."""
        return 0

    @property
    def is_used(self) -> bool:
        return bool(self.features or self.plain_width or self.code_count > 1)

    def encode(self, title: str, raw: RawColumn) -> EncodedColumn:
        raise NotImplementedError

    def encode_cell(self, cell: Any) -> EncodedCell | None:
        """Returns what `encode` would give for one cell, or None if that needs `encode` itself."""
        return None

    def code_lookup(self) -> tuple[dict[str, int], int] | None:
        """Returns each text's code and a default code, if ONNX needs only that lookup."""
        return None


@dataclass
class LeftOut(Reading):
    """The reading of a column that the model does not use."""

    kind: ClassVar[str] = "left out"
    reason: str
    holds_text: bool = False
    missing: float = math.nan

    def __post_init__(self) -> None:
        super().__post_init__()
        check_list("reason", [self.reason], str)
