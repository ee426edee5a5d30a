"""An estimator's safetensors and ONNX files."""

from __future__ import annotations

import json
from collections.abc import Mapping
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from .. import _checks, _container
from .._container import Document, ModelFileError, Path
from .._core import Array
from .._onnx import Graph, Result, linear_outputs, results_of
from .._records import from_record, to_record
from ..network import MLP
from . import _storage
from ._constraints import check_parameters

_Estimator = TypeVar("_Estimator")

_MEASURE = (Real, type(None))
_CURVE = (list, type(None))
# What a file holds beside the parameters and the network, with the types that it may have.
_SAVED: dict[str, Any] = {
    "classes_": np.ndarray,
    "feature_names_in_": np.ndarray,
    "n_iter_": Real,
    "t_": Real,
    "loss_": Real,
    "best_loss_": _MEASURE,
    "best_validation_score_": _MEASURE,
    "loss_curve_": list,
    "validation_scores_": _CURVE,
    "validation_loss_curve_": _CURVE,
    "_label_form": str,
    "_stalls": Real,
    "_rates": tuple,
}
# All that a fit from new weights forgets.
LEARNED = (*_SAVED, "n_features_in_", "coefs_", "intercepts_", "_network", "_views")


def save(estimator: Any, path: Path, optimizer: bool) -> None:
    network, arrays = to_record(estimator.network_, _checks.flag("optimizer", optimizer))
    check_parameters(estimator, estimator._constraints)
    # A user's subclass is saved as the class that `fusemlp.load` knows.
    kind = next(x for x in type(estimator).__mro__ if x.__module__.startswith(f"{__package__}."))
    known = vars(estimator)
    document = {
        "model": kind.__name__,
        "network": network,
        "parameters": _storage.encode_parameters(estimator, kind),
        "attributes": {name: _storage.encode(known[name]) for name in _SAVED if name in known},
    }
    _container.write(path, document, arrays)


def restore(kind: type[_Estimator], document: Document, arrays: Mapping[str, Array]) -> _Estimator:
    estimator: Any = _storage.construct(kind, document["parameters"])
    check_parameters(estimator, estimator._constraints)
    for name, plain in document["attributes"].items():
        if not isinstance(value := _storage.decode(plain), _SAVED[name]):
            raise ModelFileError(f"its {name} is a {type(value).__name__}.")
        setattr(estimator, name, value)
    net = estimator._bind(from_record(MLP.__new__(MLP), document["network"], arrays))
    estimator.n_features_in_ = net.inputs
    estimator._describe(net)
    output = estimator._output(net.output.width)
    # A regressor's loss may have been changed since it was fitted.
    if output != net.output and (output.is_classifier or net.output.is_classifier):
        raise ModelFileError(f"its network ends in {net.output}, where it needs {output}.")
    if output.is_classifier and estimator.classes_.ndim != 1:
        raise ModelFileError("its classes are not a list.")
    names = getattr(estimator, "feature_names_in_", None)
    if names is not None and names.shape != (net.inputs,):
        raise ModelFileError(f"it does not have a feature name for each of {net.inputs} inputs.")
    return estimator


def _class_results(g: Graph, classes: Array, logits: str) -> dict[str, Result]:
    """With one label a row. One class and two both have a single logit."""
    if len(classes) == 2:
        logits = g.Pad(logits, [0, 1, 0, 0])
    labels = classes.astype(object) if classes.dtype.kind in "US" else classes
    chosen = g.Gather(labels, g.ArgMax(logits, axis=1, keepdims=0))
    return {
        "probabilities": (g.Softmax(logits, axis=1), np.float32, (len(classes),)),
        "prediction": (chosen, labels.dtype, ()),
    }


def export(estimator: Any, path: Path) -> None:
    net = estimator.network_
    g = Graph()
    outputs = linear_outputs(g, net, g.input("X", np.float32, [net.inputs]))
    if net.output.is_classifier and estimator._label_form == "single":
        results = _class_results(g, estimator.classes_, outputs)
    else:
        results = results_of(g, net.output, outputs)
    notes = {
        note: json.dumps(getattr(estimator, name).tolist(), default=str)
        for note, name in [("classes", "classes_"), ("feature_names", "feature_names_in_")]
        if hasattr(estimator, name)
    }
    g.save(path, results, notes)
