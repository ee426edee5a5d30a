"""Opens a saved model of any kind."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

from . import _io
from .ensemble import Ensemble
from .errors import ModelFileError
from .network import MLP
from .outputs import CustomCost
from .serving import Predictor, QuantizedMLP

_NETWORKS: dict[str, type[Predictor | Ensemble]] = {
    x._KIND: x for x in (MLP, QuantizedMLP, Ensemble)
}
_ESTIMATORS = (
    "MLPClassifier",
    "MLPRegressor",
    "SurrogateRegressor",
    "TabularClassifier",
    "TabularRegressor",
)


def load(path: _io.Path, *, cost: Callable[..., Any] | None = None) -> Any:
    """Opens what `save` wrote: a network, an Ensemble or an estimator of `fusemlp.sklearn`.

    It runs no code. `cost` gives a model with a `CustomCost` output its function back, so that it
    can train. A file that is damaged, foreign or too new raises `ModelFileError`.
    """
    if cost is not None and not callable(cost):
        raise TypeError(f"cost must be a function, not {cost!r}.")
    path = os.fsdecode(path)
    with _io.errors_naming(path):
        file = _io.ModelFile.read(path)
        kind = file.document["model"]
        if kind in _NETWORKS:
            model = _NETWORKS[kind]._from_file(file, cost)
        elif kind in _ESTIMATORS:
            estimator = getattr(importlib.import_module("fusemlp.sklearn"), kind)
            model = estimator._from_file(file)
        else:
            raise ModelFileError(f"it holds a {kind!r}, which only a newer fusemlp can open.")
    if cost is not None and not isinstance(getattr(model, "output", None), CustomCost):
        raise ValueError("cost= is for a model with a CustomCost output, and this has none.")
    return model
