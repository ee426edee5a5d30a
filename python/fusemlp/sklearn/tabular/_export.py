"""Exports an ensemble and its preprocessing as one ONNX graph.

Each function that takes a `Graph` adds nodes to it. A `str` is the name of a value in the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._io import Graph
from ...outputs import Bernoulli
from .._types import Array, Path
from ._encoder import Encoder
from ._ensemble.blend import Blend
from ._ensemble.targets import TargetTransform
from ._ensemble.tasks import LogLink, has_log_link
from ._reading.categories import CategoryReading
from ._reading.cells import MISSING_MARKERS, folded
from ._reading.dates import DateReading
from ._reading.features import Feature, LeftOut
from ._reading.quantities import MISSING, QuantityReading
from ._reading.spellings import usual_spellings
from ._reading.target_encoding import TargetEncoding
from ._reading.text import TextReading
from ._reading.zones import changes_of

_OUTPUTS = ("probabilities", "prediction")
# This many of the commonest categories of a column are also matched with spaces around them.
_MOST_WITH_SPACES = 200
_double = np.float64


def _cast(g: Graph, x: str, dtype: type) -> str:
    return g.Cast(x, to=g.code(dtype))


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
    if period := _double(feature.period):
        x = g.Sub(x, _double(feature.origin))
        x = g.Sub(x, g.Mul(g.Floor(g.Div(x, period)), period))
    z = g.Div(g.Sub(g.Div(x, _double(2)), _double(feature.centre)), _double(feature.spread))
    z = g.Clip(g.Where(g.IsNaN(z), _double(0), z), _double(-1e9), _double(1e9))
    return g.Div(z, g.Sqrt(g.Add(g.Div(g.Mul(z, z), _double(9)), _double(1))))


def _padded(lists: Sequence[Any], size: int, fill: float) -> Array:
    """Pads each list to that size with `fill`, and joins them into one array."""
    return np.concatenate([np.append(x, [fill] * (size - len(x))) for x in lists])


def _search(g: Graph, x: str, lists: Sequence[Any]) -> tuple[str, int]:
    """Searches each column's sorted list by bisection. Returns the result and the padded size.

    For a value in column i, the result is i times that size, plus the number of items that are at
    most the value.
    """
    size = 2 ** max(map(len, lists)).bit_length()
    items = g.Identity(_padded(lists, size, np.inf))
    indices = g.Expand(np.arange(len(lists)) * size, g.Shape(x))
    for step in (size >> np.arange(1, size.bit_length())).tolist():
        is_past = g.LessOrEqual(g.Gather(items, g.Add(indices, step - 1)), x)
        indices = g.Where(is_past, g.Add(indices, step), indices)
    return indices, size


def _ranks(g: Graph, scaled: str, features: Sequence[Feature]) -> str:
    """Interpolates the ranks between the knots, and holds them constant beyond the ends."""
    indices, size = _search(g, scaled, [x.knots for x in features])
    knots, starts, slopes = (
        g.Gather(_padded(lists, size, 0), indices)
        for lists in (
            [[0, *x.knots] for x in features],
            [[x.ranks[0], *x.ranks] for x in features],
            [[0, *np.diff(x.ranks) / np.maximum(np.diff(x.knots), 1e-300)] for x in features],
        )
    )
    return g.Add(starts, g.Mul(slopes, g.Sub(scaled, knots)))


def _target_encoding(
    g: Graph, inputs: str, encoding: TargetEncoding, position_of: Callable[[int], int]
) -> str:
    """Looks up a target encoding. An unknown value gets an added last row of zeros."""
    row: Any = 0
    for key, edges in zip(encoding.keys, encoding.edges, strict=True):
        values = _cast(g, g.columns(inputs, position_of(key), position_of(key) + 1), np.float64)
        indices = np.arange(len(edges) + 1)
        numbers = np.where(indices % 2, indices // 2, len(encoding.table))
        row = g.Add(g.Mul(row, len(edges) // 2), g.Gather(numbers, _search(g, values, [edges])[0]))
    table = np.vstack([encoding.table, np.zeros_like(encoding.table[:1])])
    return g.Flatten(g.Gather(table, g.Min(row, len(encoding.table))))


def _look_up(g: Graph, x: str, numbers: Mapping[str, int], default: int) -> str:
    keys, values = list(numbers), list(numbers.values())
    return g.LabelEncoder(
        x, domain="ai.onnx.ml", keys_strings=keys, values_int64s=values, default_int64=default
    )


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
    return _look_up(g, x, {x: at for x, at in indices.items() if at < unknown or not x}, unknown)


def _local_clock(g: Graph, utc: str, zone: str) -> str:
    first, moments, changes = changes_of(zone)
    local = g.Add(utc, _double(first))
    if not len(moments):
        return local
    steps = g.Where(g.GreaterOrEqual(utc, moments), changes, _double(0))
    return g.Add(local, g.ReduceSum(steps, [1]))


def _local_date(g: Graph, x: str, column: DateReading) -> str:
    """Moves a time to the column's zone and century, as `DateReading.parse` does."""
    if column.training_zone is not None:
        x = _local_clock(g, x, column.training_zone)
    for low, high, shift in column.other_centuries:
        is_inside = g.And(g.GreaterOrEqual(x, _double(low)), g.LessOrEqual(x, _double(high)))
        x = g.Where(is_inside, g.Add(x, _double(shift)), x)
    return x


def _word_codes(g: Graph, x: str, word: str, column: QuantityReading) -> str:
    """Gives each row the code of its word, or else that of a number or of a missing value."""
    codes = {
        spelt: column.codes[folded(spelt)]
        for text in column.words
        for spelt in sorted(usual_spellings(text, with_spaces=False))
        if folded(spelt) in column.codes
    }
    word_codes = g.Unsqueeze(_look_up(g, word, codes | {MISSING: 0}, 0), [1])
    return g.Where(g.And(g.IsNaN(x), g.Equal(word_codes, 0)), column.codes[MISSING], word_codes)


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
        is_text = column.holds_text if isinstance(column, LeftOut) else column.kind == "category"
        # If no column is used, the first tells the number of rows.
        is_needed = column.is_used or (index == 0 and not encoder.used)
        g.input(name, object if is_text else np.float64, [], is_optional=not is_needed)
        if isinstance(column, QuantityReading) and column.words:
            word = _unique_name(f"{name}_word", taken)
            words[index] = g.input(word, object, [], is_optional=True)
    return names, words


def _encoded(g: Graph, encoder: Encoder) -> str:
    """Computes the networks' inputs from the columns, as `Encoder.transform` does."""
    inputs, words = _declare_inputs(g, encoder)
    numbers, plain, codes = [], [], []
    for index in encoder.used:
        column, x = encoder.columns[index], g.Unsqueeze(inputs[index], [1])
        if lookup := column.code_lookup():
            codes.append(_look_up(g, x, *lookup))
        elif isinstance(column, CategoryReading):
            indices = _category_indices(g, x, column)
            if column.plain_width:
                plain.append(g.Flatten(g.Gather(column.means, indices)))
            if column.code_count > 1:
                codes.append(g.Gather(column.codes_at(np.arange(len(column.means))), indices))
        else:
            if isinstance(column, DateReading):
                x = _local_date(g, x, column)
            numbers += [_scaled(g, x, feature) for feature in column.features]
            if column.plain_width:
                plain.append(g.IsNaN(x))
            if isinstance(column, QuantityReading) and column.words:
                codes.append(_word_codes(g, x, words[index], column))
    if numbers:
        scaled = g.Concat(*numbers, axis=1)
        features = [feature for column in encoder.columns for feature in column.features]
        numbers = [_ranks(g, scaled, features), scaled]
    first = [_cast(g, x, np.float32) for x in numbers + plain]
    last = [_cast(g, x, np.float32) for x in codes]
    if not first + last:
        return g.ConstantOfShape(g.Concat(g.Shape(inputs[0]), [1], axis=0))
    x, block = g.Concat(*first, *last, axis=1), encoder.target_encoding_inputs

    def position_of(key: int) -> int:
        """Returns an input's position in `x`, which has no target encodings yet."""
        return key if key < block.start else key - block.stop + block.start

    encodings = [_target_encoding(g, x, each, position_of) for each in encoder.target_encodings]
    return g.Concat(*first, *encodings, *last, axis=1) if encodings else x


def _blended(g: Graph, encoder: Encoder, blend: Blend, log_link: LogLink | None = None) -> str:
    """Computes `Blend.predict` in float64."""
    x, terms = _encoded(g, encoder), []

    def standardised(z: str) -> str:
        assert log_link is not None
        z = g.Min(_cast(g, z, np.float64), log_link.most_logarithm)
        return g.Mul(g.Sub(g.Exp(z), _double(1)), log_link.mean)

    for ensemble, share in blend.parts:
        is_linked = log_link is not None and has_log_link(ensemble.output)
        mean = g.add_ensemble(ensemble._model, x, standardised if is_linked else None)
        terms.append(g.Mul(g.Reshape(mean, [-1, ensemble.output.width]), _double(share)))
    return g.Sum(*terms)


def export_classifier(
    encoder: Encoder, blend: Blend, calibration: Array | None, classes: Array, path: Path
) -> None:
    g = Graph()
    mean = _blended(g, encoder, blend)
    if calibration is not None:
        powers, factors, floors = calibration
        odds = g.Mul(g.Pow(mean, powers), factors)
        mean = g.Add(g.Mul(g.Div(odds, g.ReduceSum(odds, [1])), 1 - floors.sum()), floors)
    mean = _cast(g, mean, np.float32)
    if isinstance(blend.nets[0].output, Bernoulli):
        marks = _cast(g, g.Greater(mean, 0.5), np.int64)
        results = {
            "probabilities": g.shaped(mean, len(classes)),
            "prediction": g.shaped(marks, len(classes), dtype=np.int64),
        }
    else:
        results = g.add_class_results(mean, mean, classes)
    g.list_labels("classes", classes)
    g.save(path, results)


def export_regressor(
    encoder: Encoder, blend: Blend, transform: TargetTransform, path: Path
) -> None:
    g, count = Graph(), np.size(transform.mean)
    levels = blend.nets[0].output.width // count
    shape = (count,) if levels == 1 else (levels, count)
    prediction = g.Reshape(_blended(g, encoder, blend, transform.log_link), [-1, *shape])
    mean, scale = np.array(transform.mean, _double), np.array(transform.scale, _double)
    low, high = (np.array(x, _double) for x in transform.bounds)
    value = g.Min(g.Max(g.Add(g.Mul(prediction, scale), mean), low), high)
    g.save(path, {"prediction": g.shaped(value, *shape, dtype=np.float64)})
