"""Graph nodes that turn a table's columns into the networks' inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...._io import Graph
from .._encoder import Encoder
from .._reading.categories import CategoryReading
from .._reading.cells import MISSING_MARKERS, folded
from .._reading.dates import DateReading
from .._reading.features import Feature, LeftOut
from .._reading.numbers import LimitSteps, NumberReading
from .._reading.quantities import LIMITS, MISSING, QuantityReading
from .._reading.spellings import usual_spellings
from .._reading.target_encoding import TargetEncoding
from .._reading.text import FURTHEST_INPUT, TextReading
from .._reading.vectors.reading import VectorReading
from .lookups import cast, look_up, padded, search
from .times import axis_inputs, calendar_effects, local_date, logarithm

_OUTPUTS = ("probabilities", "prediction")
# This many of the commonest categories of a column are also matched with spaces around them.
_MOST_WITH_SPACES = 200


def _input_names(encoder: Encoder) -> list[str]:
    """Returns the columns' labels as text, with underscores added where a name is not allowed."""
    labels = encoder.names or [f"x{index}" for index in range(len(encoder.columns))]
    taken = {*(label for label in labels if isinstance(label, str)), *_OUTPUTS, ""}
    return [
        x if isinstance(x, str) and x not in (*_OUTPUTS, "") else _unique_name(str(x), taken)
        for x in labels
    ]


def _unique_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _scaled(g: Graph, x: str, feature: Feature) -> str:
    """Scales and squashes the values as the engine does, in float64."""
    if period := np.float64(feature.period):
        x = g.Sub(x, np.float64(feature.origin))
        x = g.Sub(x, g.Mul(g.Floor(g.Div(x, period)), period))
    z = g.Div(
        g.Sub(g.Div(x, np.float64(2)), np.float64(feature.centre)), np.float64(feature.spread)
    )
    z = g.Clip(g.Where(g.IsNaN(z), np.float64(0), z), np.float64(-1e9), np.float64(1e9))
    return g.Div(z, g.Sqrt(g.Add(g.Div(g.Mul(z, z), np.float64(9)), np.float64(1))))


def _ranks(g: Graph, scaled: str, features: Sequence[Feature]) -> str:
    """Interpolates the ranks between the knots, and holds them constant beyond the ends."""
    indices, size = search(g, scaled, [x.knots for x in features])
    knots, starts, slopes = (
        g.Gather(padded(lists, size, 0), indices)
        for lists in (
            [[0.0, *x.knots] for x in features],
            [[x.ranks[0], *x.ranks] for x in features],
            [[0.0, *np.diff(x.ranks) / np.maximum(np.diff(x.knots), 1e-300)] for x in features],
        )
    )
    return g.Add(starts, g.Mul(slopes, g.Sub(scaled, knots)))


def _target_encoding(
    g: Graph, inputs: str, encoding: TargetEncoding, position_of: Callable[[int], int]
) -> str:
    """Looks up a target encoding. An unknown value gets an added last row of zeros."""
    row: Any = 0
    for key, edges in zip(encoding.keys, encoding.edges, strict=True):
        values = cast(g, g.columns(inputs, position_of(key), position_of(key) + 1), np.float64)
        indices = np.arange(len(edges) + 1)
        numbers = np.where(indices % 2, indices // 2, len(encoding.table))
        row = g.Add(g.Mul(row, len(edges) // 2), g.Gather(numbers, search(g, values, [edges])[0]))
    table = np.vstack([encoding.table, np.zeros_like(encoding.table[:1])])
    return g.Flatten(g.Gather(table, g.Min(row, len(encoding.table))))


def _category_indices(g: Graph, x: str, column: CategoryReading) -> str:
    """Looks up the usual spellings of each category, since ONNX cannot normalise a text itself."""
    # ONNX Runtime spells a missing value in an array of objects as `str` does.
    missing = [*sorted(MISSING_MARKERS), "NaN", "NaT"]
    texts = sorted(
        spelt
        for number, text in enumerate([*missing, *column.categories, *column.respelt])
        for spelt in usual_spellings(
            text, with_spaces=0 <= number - len(missing) < _MOST_WITH_SPACES
        )
    )
    indices, unknown = {x: column.index_of(x) for x in [*texts, " ", "  "]}, len(column.categories)
    return look_up(g, x, {x: at for x, at in indices.items() if at < unknown or not x}, unknown)


def _word_codes(g: Graph, x: str, word: str, column: QuantityReading) -> str:
    """Gives each row the code of its word, or else that of a number or of a missing value."""
    codes = {
        spelt: column.codes[folded(spelt)]
        for text in column.words
        for spelt in sorted(usual_spellings(text, with_spaces=False))
        if folded(spelt) in column.codes
    }
    word_codes = g.Unsqueeze(look_up(g, word, codes | {MISSING: 0}, 0), [1])
    if column.direction:  # A code beside a number could break the order.
        word_codes = g.Where(g.IsNaN(x), word_codes, 0)
    return g.Where(g.And(g.IsNaN(x), g.Equal(word_codes, 0)), column.codes[MISSING], word_codes)


def _positions(g: Graph, x: str, word: str, limits: LimitSteps) -> str:
    """Computes `LimitSteps.positions`."""
    sides, terms = g.Unsqueeze(look_up(g, word, LIMITS, 0), [1]), []
    for side, numbers, is_past in ((1, limits.above, g.Greater), (-1, limits.below, g.Less)):
        if numbers:
            is_limit = g.And(g.Equal(x, np.array(numbers)), g.Equal(sides, side))
            steps = cast(g, g.Or(is_past(x, np.array(numbers)), is_limit), np.float64)
            terms.append(g.Mul(g.ReduceSum(steps, [1]), np.float64(side)))
    return g.Add(x, g.Mul(g.Sum(*terms), np.float64(limits.size))) if terms else x


def _vector_inputs(g: Graph, x: str, column: VectorReading) -> list[str]:
    """Computes `VectorReading.encode`."""
    is_nan, (means, factors) = g.IsNaN(x), column.scaling.astype(np.float64)
    items = g.Where(is_nan, np.float64(0), g.Mul(g.Sub(x, column.items[0]), column.items[1]))
    scaled = g.Mul(g.Sub(g.MatMul(items, column.table.astype(np.float64)), means), factors)
    is_missing = g.Equal(g.ReduceSum(cast(g, is_nan, np.int64), [1]), len(column.table))
    return [g.Clip(scaled, np.float64(-FURTHEST_INPUT), np.float64(FURTHEST_INPUT)), is_missing]


def _declare_inputs(g: Graph, encoder: Encoder) -> tuple[list[str], dict[int, str]]:
    """Adds the graph's inputs. Returns the columns' names, and those of their inputs for words."""
    names, words = _input_names(encoder), {}
    taken = set(names)
    for index, (name, column) in enumerate(zip(names, encoder.columns, strict=True)):
        if isinstance(column, TextReading):
            raise ValueError(
                f"{encoder.title(index)} is free text, which has no ONNX form. Fit with "
                f"column_types={{{encoder.label(index)!r}: 'ignore'}}, or use save."
            )
        if encoder.sparse_width is not None:
            raise ValueError("A model of a wide sparse matrix has no ONNX form. Use save.")
        is_text = column.holds_text if isinstance(column, LeftOut) else column.kind == "category"
        # If no column is used, the first tells the number of rows.
        is_needed = column.is_used or (index == 0 and not encoder.used)
        shape = [len(column.table)] if isinstance(column, VectorReading) else []
        g.input(name, object if is_text else np.float64, shape, is_optional=not is_needed)
        has_limits = isinstance(column, NumberReading) and column.limits is not None
        if has_limits or (isinstance(column, QuantityReading) and column.words):
            word = _unique_name(f"{name}_word", taken)
            words[index] = g.input(word, object, [], is_optional=True)
    return names, words


def encoded(g: Graph, encoder: Encoder) -> str:
    """Computes the networks' inputs from the columns, as `Encoder.transform` does."""
    inputs, words = _declare_inputs(g, encoder)
    numbers, plain, codes = [], [], []
    for index in encoder.used:
        column, x = encoder.columns[index], g.Unsqueeze(inputs[index], [1])
        if lookup := column.code_lookup():
            codes.append(look_up(g, x, *lookup))
        elif isinstance(column, VectorReading):
            plain += _vector_inputs(g, inputs[index], column)
        elif isinstance(column, CategoryReading):
            indices = _category_indices(g, x, column)
            if column.plain_width:
                plain.append(g.Flatten(g.Gather(column.plain_table, indices)))
            if column.code_count > 1:
                codes.append(g.Gather(column.codes_at(np.arange(len(column.means))), indices))
        else:
            if isinstance(column, DateReading):
                x = local_date(g, x, column)
            if isinstance(column, NumberReading) and column.limits is not None:
                x = _positions(g, x, words[index], column.limits)
            numbers += [_scaled(g, x, feature) for feature in column.features]
            if getattr(column, "has_flag", False):
                plain.append(g.IsNaN(x))
            if isinstance(column, QuantityReading) and column.calendar is not None:
                plain.append(calendar_effects(g, x, column.calendar))
            if isinstance(column, QuantityReading) and column.axis is not None:
                plain += axis_inputs(g, x, column.axis)
            if column.has_logarithm:
                plain.append(logarithm(g, x))
            if isinstance(column, QuantityReading) and column.words:
                codes.append(_word_codes(g, x, words[index], column))
    if numbers:
        scaled = g.Concat(*numbers, axis=1)
        features = [feature for column in encoder.columns for feature in column.features]
        numbers = [_ranks(g, scaled, features), scaled]
    first = [cast(g, x, np.float32) for x in numbers + plain]
    last = [cast(g, x, np.float32) for x in codes]
    if not first + last:
        return g.ConstantOfShape(g.Concat(g.Shape(inputs[0]), [1], axis=0))
    x, block = g.Concat(*first, *last, axis=1), encoder.target_encoding_inputs

    def position_of(key: int) -> int:
        """Returns an input's position in `x`, which has no target encodings yet."""
        return key if key < block.start else key - block.stop + block.start

    encodings = [_target_encoding(g, x, each, position_of) for each in encoder.target_encodings]
    return g.Concat(*first, *encodings, *last, axis=1) if encodings else x
