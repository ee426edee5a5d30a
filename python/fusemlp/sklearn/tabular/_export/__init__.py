"""Exports an ensemble and its preprocessing as one ONNX graph.

Each function that takes a `Graph` adds nodes to it. A `str` is the name of a value in the graph.
"""

from __future__ import annotations

import numpy as np

from ...._io import Graph
from ....outputs import Bernoulli, Heads
from ..._types import Array, Path
from .._encoder import Encoder
from .._ensemble.blend import Blend
from .._ensemble.targets import TargetTransform
from .._ensemble.tasks import LogLink, has_log_link
from .._time.trend import Trend
from .inputs import encoded
from .lookups import cast
from .times import with_trend


def _blended(g: Graph, x: str, blend: Blend, log_link: LogLink | None = None) -> str:
    """Computes `Blend.predict` in float64."""
    terms = []

    def standardised(z: str) -> str:
        assert log_link is not None
        z = g.Min(cast(g, z, np.float64), log_link.most_logarithm)
        return g.Mul(g.Sub(g.Exp(z), np.float64(1)), log_link.mean)

    for ensemble, share in blend.parts:
        output = ensemble.output
        if isinstance(output, Heads):
            mean = g.add_ensemble(ensemble._model, x, lambda z: cast(g, z, np.float64))
            levels = len(output)
            mean = g.sorted(g.Reshape(mean, [-1, levels, output.width // levels]), 1, levels)
        else:
            is_linked = log_link is not None and has_log_link(output)
            mean = g.add_ensemble(ensemble._model, x, standardised if is_linked else None)
        terms.append(g.Mul(g.Reshape(mean, [-1, output.width]), np.float64(share)))
    return g.Sum(*terms)


def export_classifier(
    encoder: Encoder, blend: Blend, calibration: Array | None, classes: Array, path: Path
) -> None:
    g = Graph()
    mean = _blended(g, encoded(g, encoder), blend)
    if calibration is not None:
        powers, factors, floors = calibration
        odds = g.Mul(g.Pow(mean, powers), factors)
        mean = g.Add(g.Mul(g.Div(odds, g.ReduceSum(odds, [1])), 1 - floors.sum()), floors)
    mean = cast(g, mean, np.float32)
    if isinstance(blend.nets[0].output, Bernoulli):
        marks = cast(g, g.Greater(mean, 0.5), np.int64)
        results = {
            "probabilities": g.shaped(mean, len(classes)),
            "prediction": g.shaped(marks, len(classes), dtype=np.int64),
        }
    else:
        results = g.add_class_results(mean, mean, classes)
    g.list_labels("classes", classes)
    g.save(path, results)


def export_regressor(
    encoder: Encoder, blend: Blend, transform: TargetTransform, trend: Trend | None, path: Path
) -> None:
    g, count = Graph(), np.size(transform.mean)
    levels = blend.nets[0].output.width // count
    shape = (count,) if levels == 1 else (levels, count)
    inputs = encoded(g, encoder)
    prediction = g.Reshape(_blended(g, inputs, blend, transform.log_link), [-1, *shape])
    mean, scale = np.array(transform.mean, np.float64), np.array(transform.scale, np.float64)
    low, high = (np.array(x, np.float64) for x in transform.bounds)
    value = g.Min(g.Max(g.Add(g.Mul(prediction, scale), mean), low), high)
    if trend is not None:
        value = with_trend(g, value, inputs, trend, levels)
    g.save(path, {"prediction": g.shaped(value, *shape, dtype=np.float64)})
