"""A drop-in estimator as an ONNX graph."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from .._io import Graph, Path, class_results, label_array, linear_outputs, results_of


def export(estimator: Any, path: Path) -> None:
    net = estimator.network_
    g = Graph()
    z = linear_outputs(g, net._model, g.input("X", np.float32, [net.inputs]))
    if net.output.is_classifier and estimator._label_form == "single":
        # One class and two both have a single logit.
        logits = g.Pad(z, [0, 1, 0, 0]) if len(estimator.classes_) == 2 else z
        results = class_results(g, g.Softmax(logits, axis=1), logits, estimator.classes_)
    else:
        results = results_of(g, net.output, z)
    notes = {
        note: json.dumps(label_array(getattr(estimator, name)).tolist())
        for note, name in [("classes", "classes_"), ("feature_names", "feature_names_in_")]
        if hasattr(estimator, name)
    }
    g.save(path, results, notes)
