"""Finds rows that reach every bound inside some steps, however far out it lies.

No list of clamps and comparisons is kept. An operator can change its behaviour only where an
operand crosses zero, one of the operator's constants, or another operand. Each such difference is
called a margin here. Rows run along two paths from hugely negative to hugely positive, and wherever
a margin changes sign between two of them, the rows at and around its root are added.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._data import Array
from .trace import ROWS, Step, StepSpan, refuse

# Times at most 4, these powers of two span the range of float32. They are closest around 1.
_SIZES = 2.0 ** np.array(
    [-100, -60, -40, -30, -20, -12, -8, -5, *range(-3, 6), 8, 12, 20, 30, 40, 60, 80, 100, 125]
)
_LEVELS = np.concatenate([-_SIZES[::-1], [0.0], _SIZES])
# The rows around a root differ from it by this share, which is two units of float32's last place.
_ROOT_OFFSET = 2.0**-22
# A root may uncover others, as that of x - 9 does those of |x - 9| - 0.1.
_ROUNDS = 3
_MOST_ROOTS = 8  # that one round looks for in one margin
# A path may have this many items, or else this many rows.
_MOST_ITEMS, _MOST_WIDE_ROWS = 2**21, 100
_MOST_MARGINS = 256
_TOO_MANY = "the steps before it have too many bounds to check"
_MOST_ITERATIONS = 120  # every other one halves the interval, which may span a factor of 2^40


class _Margin(NamedTuple):
    """operand - other, where `other` is a second operand or a constant."""

    operand: Step
    other: Step | Array

    def of(self, values: dict[Step, Array], rows: int) -> Array:
        other = values[self.other] if isinstance(self.other, Step) else self.other
        return (values[self.operand].astype(np.float64) - other).reshape(rows, -1)

    @property
    def steps(self) -> list[Step]:
        return [x for x in self if isinstance(x, Step)]


def _broadcasts_to(shape: Sequence[int], into: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(into), strict=False)
    return len(shape) <= len(into) and all(size in (1, limit) for size, limit in pairs)


def _margins(span: StepSpan) -> list[_Margin]:
    """Lists the margins of every operand that has the same number of reals for each row."""
    margins: dict[object, _Margin] = {}
    for step in (x for x in span.steps if x.bounds != "none"):
        operands = [x for x in step.sources if x.is_real and x.has_rows(span.rows)]
        for operand in operands:
            for number in (0.0, *step.numbers):
                margins[operand, number] = _Margin(operand, np.array(number))
            for array in step.arrays:
                if _broadcasts_to(array.shape, operand.shape):
                    margins[operand, id(array)] = _Margin(operand, array)
        for first, second in itertools.permutations(
            operands[:3] if step.bounds == "any" else (), 2
        ):
            if _broadcasts_to(second.shape, first.shape) and (second, first) not in margins:
                margins[first, second] = _Margin(first, second)
    return [*margins.values()]


def _signs(span: StepSpan, margins: Sequence[_Margin], X: Array) -> list[Array]:
    """Each margin's signs on the rows, with 0 for a NaN."""
    batches = [
        [np.sign(np.nan_to_num(x.of(values, span.rows))).astype(np.int8) for x in margins]
        for values in span.batches(X, {step for x in margins for step in x.steps})
    ]
    return [np.concatenate(parts)[: len(X)] for parts in zip(*batches, strict=True)]


def _measure(span: StepSpan, margin: _Margin, places: Array | None, X: Array) -> Array:
    """Evaluates a margin on the rows. With `places`, each row gives only that item."""
    batches = span.up_to(*margin.steps).batches(X, margin.steps)
    found = np.concatenate([margin.of(values, span.rows) for values in batches])[: len(X)]
    return found if places is None else found[np.arange(len(X)), places, None]


def _root(margin: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Finds a margin's roots between two sets of rows, by secants and bisection in turn.

    Each column moves by itself if the margin has an item for each, and otherwise whole rows move.
    """
    at_low, at_high = margin(low), margin(high)
    noise = 1e-13 * np.minimum(abs(at_low), abs(at_high))
    is_unconverged, middle = at_low * np.sign(at_high) < 0, low
    for iteration in range(_MOST_ITERATIONS):
        secant = np.nan_to_num(at_low / (at_low - at_high), nan=0.5).clip(0, 1)
        middle = np.where(
            is_unconverged, low + (0.5 if iteration % 2 else secant) * (high - low), middle
        )
        at_middle = margin(middle)
        is_low = np.sign(at_middle) == np.sign(at_low)
        low, at_low = np.where(is_low, middle, low), np.where(is_low, at_middle, at_low)
        high, at_high = np.where(is_low, high, middle), np.where(is_low, at_high, at_middle)
        is_unconverged = (
            is_unconverged
            & (abs(at_middle) > noise)
            & (abs(high - low) > _ROOT_OFFSET / 4 * abs(middle))
        )
        if not is_unconverged.any():
            break
    return middle


def _roots(span: StepSpan, margin: _Margin, signs: Array, X: Array) -> Iterator[Array]:
    """Rows at which the margin is zero, between neighbours on the path X."""
    is_apart = abs(np.diff(X, axis=0)) > 4 * _ROOT_OFFSET * abs(X[1:])
    crosses = (signs[1:] * signs[:-1] < 0) & is_apart.any(axis=1, keepdims=True)
    if signs.shape == X.shape and (crosses := crosses & is_apart).any():
        # Most steps treat each column alone, so one row can hold a root of every column.
        firsts = np.argsort(~crosses, axis=0, kind="stable")
        firsts = firsts[: min(crosses.sum(axis=0).max(), _MOST_ROOTS)]
        ends = (np.take_along_axis(X, firsts + x, axis=0) for x in (0, 1))
        roots = _root(functools.partial(_measure, span, margin, None), *ends)
        yield roots
        at_sides = (
            _measure(span, margin, None, roots * (1 + x)) for x in (-_ROOT_OFFSET, _ROOT_OFFSET)
        )
        crosses[:, (np.prod([*map(np.sign, at_sides)], axis=0) <= 0).any(axis=0)] = False
    if crosses.any():
        firsts, places = np.nonzero(crosses)
        some = np.unique(np.linspace(0, len(firsts) - 1, _MOST_ROOTS).astype(int))
        measure = functools.partial(_measure, span, margin, places[some])
        yield _root(measure, X[firsts[some]], X[firsts[some] + 1])


def _path(span: StepSpan, margins: Sequence[_Margin], direction: Array) -> Array:
    """Multiples of the direction in ascending order, with rows at and around the margins' roots."""
    X, most_rows = _LEVELS[:, None] * direction, max(_MOST_ITEMS // span.inputs, _MOST_WIDE_ROWS)
    for _ in range(_ROUNDS if margins else 0):
        parts = [X]
        for margin, signs in zip(margins, _signs(span, margins, X), strict=True):
            for roots in _roots(span, margin, signs, X):
                parts += [roots * (1 + side) for side in (-_ROOT_OFFSET, 0, _ROOT_OFFSET)]
            if sum(map(len, parts)) > most_rows:
                refuse(span.last.name, _TOO_MANY)
        if len(parts) == 1:
            break
        X = np.sort(np.vstack(parts) * np.sign(direction), axis=0) * np.sign(direction)
    return X


@np.errstate(all="ignore")
def rows_that_reach_bounds(span: StepSpan) -> Array:
    """Returns rows along two paths through the margins' roots, and random rows of all sizes."""
    rng, width, margins = np.random.default_rng(2), span.inputs, _margins(span)
    if len(margins) > _MOST_MARGINS:
        refuse(span.last.name, _TOO_MANY)
    directions = rng.uniform(1, 4, (2, width))
    directions[1] *= rng.permutation(np.resize([-1, 1], width))
    mixed = rng.normal(size=(ROWS, width)) * rng.choice(_SIZES[:-1], (ROWS, width))
    huge = rng.uniform(-4, 4, (ROWS, width)) * _SIZES[-1]
    return np.vstack([*(_path(span, margins, x) for x in directions), mixed, huge])


def takes_both_branches(span: StepSpan, X: Array) -> bool:
    """Whether each item of every condition is true on some of the rows, and false on others."""
    conditions = [x for x in span.steps if x.is_condition]
    seen = {x: np.int8(0) for x in conditions}  # a bit for false, and one for true
    for values in span.batches(X, conditions) if conditions else ():
        for step in conditions:
            items = values[step].reshape(span.rows if step.has_rows(span.rows) else 1, -1)
            seen[step] |= np.bitwise_or.reduce(1 + items, axis=0)
    return all(np.all(x == 3) for x in seen.values())
