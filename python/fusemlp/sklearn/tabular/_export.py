"""An ensemble and its preprocessing as one ONNX graph."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

import numpy as np

from ..._data import Array
from ..._io import Graph, Path, class_results, label_array, linear_outputs
from ...network import MLP
from ._categories import CategoryReading
from ._columns import CategoryColumn
from ._dates import DateReading
from ._encoder import Encoder
from ._features import Feature, LeftOut
from ._measures import MISSING, Measure
from ._text import TextReading
from ._zones import changes_of

_OUTPUTS = ("probabilities", "prediction")
_double = np.float64


def _input_names(encoder: Encoder) -> list[str]:
    """The columns' labels as text, with underscores added where ONNX would not allow a name."""
    labels = encoder.names or [f"x{index}" for index in range(len(encoder.columns))]
    taken = {*(label for label in labels if isinstance(label, str)), *_OUTPUTS, ""}
    return [
        x if isinstance(x, str) and x not in (*_OUTPUTS, "") else _unused(str(x), taken)
        for x in labels
    ]


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _scaled(g: Graph, x: str, feature: Feature) -> str:
    """As `Feature.scaled`, in float64."""
    if period := _double(feature.period):
        x = g.Sub(x, g.Mul(g.Floor(g.Div(x, period)), period))
    z = g.Div(g.Sub(g.Div(x, _double(2)), _double(feature.centre)), _double(feature.spread))
    z = g.Clip(g.Where(g.IsNaN(z), _double(0), z), _double(-1e9), _double(1e9))
    return g.Div(z, g.Sqrt(g.Add(g.Div(g.Mul(z, z), _double(9)), _double(1))))


def _rank(g: Graph, scaled: str, feature: Feature) -> str:
    """Linear interpolation, as a sum of ramps."""
    knots, ranks = np.array(feature.knots), np.array(feature.ranks)
    ramps = g.Clip(g.Div(g.Sub(scaled, knots[:-1]), np.diff(knots)), _double(0), _double(1))
    return g.Add(g.ReduceSum(g.Mul(ramps, np.diff(ranks)), [1]), ranks[0])


def _look_up(g: Graph, x: str, numbers: Mapping[str, int], default: int) -> str:
    keys, values = list(numbers), list(numbers.values())
    return g.LabelEncoder(
        x, domain="ai.onnx.ml", keys_strings=keys, values_int64s=values, default_int64=default
    )


def _format_1_codes(g: Graph, x: str, column: CategoryColumn) -> str:
    """The empty text stands for a missing value, unless it is itself a category."""
    codes = {"": column.categories.index(None)} if None in column.categories else {}
    codes |= {text: code for code, text in enumerate(column.categories) if text is not None}
    return _look_up(g, x, codes, len(column.categories) if column.has_other else -1)


def _places(g: Graph, x: str, column: CategoryReading) -> str:
    """ONNX Runtime spells a missing value in an array of objects as `str` does."""
    texts = ("", "None", "nan", "<NA>", *column.categories, *column.respelt)
    return _look_up(g, x, {text: column.place_of(text) for text in texts}, len(column.categories))


def _local_clock(g: Graph, utc: str, zone: str) -> str:
    first, moments, changes = changes_of(zone)
    local = g.Add(utc, _double(first))
    if not len(moments):
        return local
    steps = g.Where(g.GreaterOrEqual(utc, moments), changes, _double(0))
    return g.Add(local, g.ReduceSum(steps, [1]))


def _word_codes(g: Graph, x: str, word: str, column: Measure) -> str:
    """A value has the code of its word if it has one, and else that of a number or of a gap."""
    own = g.Unsqueeze(_look_up(g, word, column.codes | {MISSING: 0}, 0), [1])
    return g.Where(g.And(g.IsNaN(x), g.Equal(own, 0)), column.codes[MISSING], own)


def _declare(g: Graph, encoder: Encoder) -> tuple[list[str], dict[int, str]]:
    """Each column's input, and the inputs for words among numbers and dates."""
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
        is_needed = column.is_used or not (index or encoder.used)
        g.input(name, object if is_text else np.float64, [], is_optional=not is_needed)
        if isinstance(column, Measure) and column.words:
            words[index] = g.input(_unused(f"{name}_word", taken), object, [], is_optional=True)
    return names, words


def _encoded(g: Graph, encoder: Encoder) -> str:
    inputs, words = _declare(g, encoder)
    ranks, numbers, plain, codes = [], [], [], []
    for index in encoder.used:
        column, x = encoder.columns[index], g.Unsqueeze(inputs[index], [1])
        if isinstance(column, CategoryColumn):
            codes.append(_format_1_codes(g, x, column))
        elif isinstance(column, CategoryReading):
            places = _places(g, x, column)
            if column.plain_width:
                plain.append(g.Flatten(g.Gather(column.means, places)))
            if column.count > 1:
                codes.append(g.Gather(column.codes_at(np.arange(len(column.means))), places))
        else:
            if isinstance(column, DateReading) and column.home_zone is not None:
                x = _local_clock(g, x, column.home_zone)
            for feature in column.features:
                numbers.append(_scaled(g, x, feature))
                ranks.append(_rank(g, numbers[-1], feature))
            if column.plain_width:
                plain.append(g.IsNaN(x))
            if isinstance(column, Measure) and column.words:
                codes.append(_word_codes(g, x, words[index], column))
    parts = [g.Cast(x, to=g.code(np.float32)) for x in (*ranks, *numbers, *plain, *codes)]
    if not parts:
        return g.ConstantOfShape(g.Concat(g.Shape(inputs[0]), [1], axis=0))
    return g.Concat(*parts, axis=1)


def export_classifier(encoder: Encoder, members: Sequence[MLP], classes: Array, path: Path) -> None:
    g = Graph()
    x = _encoded(g, encoder)
    mean = g.Mean(*(g.Softmax(linear_outputs(g, net._model, x), axis=1) for net in members))
    notes = {"classes": json.dumps(label_array(classes).tolist())}
    g.save(path, class_results(g, mean, mean, classes), notes)


def export_regressor(
    encoder: Encoder,
    members: Sequence[MLP],
    centre: float,
    scale: float,
    bounds: tuple[float, float],
    path: Path,
) -> None:
    g = Graph()
    x = _encoded(g, encoder)
    mean = g.Cast(
        g.Mean(*(linear_outputs(g, net._model, x) for net in members)), to=g.code(np.float64)
    )
    value = g.Clip(g.Add(g.Mul(mean, _double(scale)), _double(centre)), *map(_double, bounds))
    g.save(path, {"prediction": g.shaped(value, 1, dtype=np.float64)})
