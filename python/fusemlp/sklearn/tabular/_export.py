"""An ensemble and its preprocessing as one ONNX graph."""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy as np

from ..._data import Array
from ..._io import Graph, Path, class_results, label_array, linear_outputs
from ...network import MLP
from ._columns import CategoryColumn, Feature
from ._encoder import Encoder

_OUTPUTS = ("probabilities", "prediction")
_double = np.float64


def _input_names(encoder: Encoder) -> list[str]:
    """The columns' own names, with underscores added where ONNX would not allow one."""
    names = encoder.names or [f"x{index}" for index in range(len(encoder.columns))]
    taken = {*names, *_OUTPUTS, ""}
    allowed = []
    for name in names:
        if name in (*_OUTPUTS, ""):
            while name in taken:
                name += "_"
            taken.add(name)
        allowed.append(name)
    return allowed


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


def _codes(g: Graph, x: str, column: CategoryColumn) -> str:
    """The empty text stands for a missing value, unless it is itself a category."""
    codes = {text or "": code for code, text in enumerate(column.categories) if text is None}
    codes |= {text: code for code, text in enumerate(column.categories) if text is not None}
    return g.LabelEncoder(
        x,
        domain="ai.onnx.ml",
        keys_strings=list(codes),
        values_int64s=list(codes.values()),
        default_int64=len(column.categories) if column.has_other else -1,
    )


def _encoded(g: Graph, encoder: Encoder) -> str:
    inputs = [
        g.input(name, object if isinstance(column, CategoryColumn) else np.float64, [])
        for name, column in zip(_input_names(encoder), encoder.columns, strict=True)
    ]
    ranks, numbers, flags, codes = [], [], [], []
    for column, name in zip(encoder.columns, inputs, strict=True):
        if isinstance(column, CategoryColumn):
            if column.count > 1:
                codes.append(g.Unsqueeze(_codes(g, name, column), [1]))
            continue
        x = g.Unsqueeze(name, [1])
        for feature in column.features:
            numbers.append(_scaled(g, x, feature))
            ranks.append(_rank(g, numbers[-1], feature))
        if column.has_flag:
            flags.append(g.IsNaN(x))
    parts = [g.Cast(x, to=g.code(np.float32)) for x in (*ranks, *numbers, *flags, *codes)]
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
    encoder: Encoder, members: Sequence[MLP], centre: float, scale: float, path: Path
) -> None:
    g = Graph()
    x = _encoded(g, encoder)
    mean = g.Cast(
        g.Mean(*(linear_outputs(g, net._model, x) for net in members)), to=g.code(np.float64)
    )
    value = g.Add(g.Mul(mean, _double(scale)), _double(centre))
    g.save(path, {"prediction": g.shaped(value, 1, dtype=np.float64)})
