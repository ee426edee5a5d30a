"""Reads scikit-learn's perceptrons and fusemlp's replacements, with any scalers around them."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from ... import _checks
from ..._data import Array, Scaling
from ...layers import Dropout
from ...outputs import Output
from .assembly import Imported, assemble
from .chain import Chain
from .column_map import ColumnMap
from .heads import needs_heads
from .trace import refuse


def _scaling(scaler: Any) -> tuple[ColumnMap, tuple[float, float] | None]:
    """Returns a scaler's map, and any bounds that it clips to."""
    from sklearn import preprocessing

    kinds = ("StandardScaler", "RobustScaler", "MaxAbsScaler", "MinMaxScaler")
    if not any(isinstance(scaler, getattr(preprocessing, x)) for x in kinds):
        refuse(type(scaler).__name__, f"the steps before the network must be {', '.join(kinds)}")
    width, bounds = scaler.n_features_in_, getattr(scaler, "feature_range", (-1, 1))
    bounds = bounds if getattr(scaler, "clip", False) else None
    scale = np.asarray(1 if scaler.scale_ is None else scaler.scale_, np.float64)
    if isinstance(scaler, preprocessing.MinMaxScaler):
        return ColumnMap.of(width, scale, np.asarray(scaler.min_, np.float64)), bounds
    centre = (
        scaler.mean_ if getattr(scaler, "with_mean", False) else getattr(scaler, "center_", None)
    )
    return ColumnMap.of(width, 1 / scale, 0.0 if centre is None else -centre / scale), bounds


def _check_methods(estimator: Any) -> None:
    """Refuses a subclass that overrides a method, since only its attributes are read."""
    for name in ("transform", "inverse_transform", "predict", "predict_proba"):
        owner = next((x for x in type(estimator).__mro__ if name in vars(x)), None)
        if owner and owner.__module__.partition(".")[0] not in ("sklearn", "imblearn", "fusemlp"):
            refuse(type(estimator).__name__, f"it has a {name} method of its own")


def _steps(estimator: Any) -> list[Any]:
    """Lists an estimator's steps, looking into nested pipelines and a search's winner."""
    _check_methods(estimator)
    if hasattr(estimator, "best_estimator_"):
        return _steps(estimator.best_estimator_)
    if isinstance(getattr(estimator, "steps", None), list):
        return [x for _, step in estimator.steps for x in _steps(step)]
    return [] if estimator is None or isinstance(estimator, str) else [estimator]


def _add_network(chain: Chain, mlp: Any) -> None:
    net = getattr(mlp, "network_", None)
    layers = [x for x in net.hidden if not isinstance(x, Dropout)] if net else ()
    rate = next((x.rate for x in net.hidden if isinstance(x, Dropout)), 0) if net else 0
    slopes = [x for name, x in net.state_dict().items() if name.endswith("slope")] if net else ()
    for index, (weight, bias) in enumerate(zip(mlp.coefs_, mlp.intercepts_, strict=True)):
        chain.matrix(np.array(weight, np.float64), np.array(bias, np.float64))
        if index < len(mlp.coefs_) - 1:
            name = (
                layers[index].activation if net else mlp.activation.replace("logistic", "sigmoid")
            )
            chain.activation(name, slopes[index] if slopes else None)
            chain.dropout(rate)


def _add(chain: Chain, estimator: Any) -> Any:
    """Appends an estimator's scalers and layers to the chain, and returns its perceptron."""
    *scalers, last = _steps(estimator) or [estimator]
    for scaler in scalers:
        step, bounds = _scaling(scaler)
        chain.map(step)
        if bounds:
            chain.clip(*(np.full(chain.width, float(x)) for x in bounds))
    if hasattr(last, "regressor_") and hasattr(last, "transformer_"):
        mlp = _add(chain, last.regressor_)
        if mlp.out_activation_ != "identity":
            refuse(f"{type(last).__name__} around a Poisson loss")
        for scaler in reversed(_steps(last.transformer_)):
            step = _scaling(scaler)[0]
            chain.map(ColumnMap.of(chain.width, 1 / step.scale, -step.shift / step.scale))
        return mlp
    if not all(hasattr(last, x) for x in ("coefs_", "intercepts_", "out_activation_")):
        refuse(type(last).__name__, "the last step must be an MLPClassifier or an MLPRegressor")
    _add_network(chain, last)
    return last


def _input_scaling(estimator: Any, inputs: int) -> Scaling | None:
    """The scaling that all the scalers before the network amount to."""
    features, steps = ColumnMap.of(inputs), _steps(estimator)
    while len(steps) > 1 or (steps and hasattr(steps[0], "regressor_")):
        if len(steps) == 1:
            steps = _steps(steps[0].regressor_)
        else:
            features = features.then(_scaling(steps.pop(0))[0])
    _, _, scale, shift = features
    return None if features.is_identity else Scaling(0 - shift / scale, 1 / scale)


def _standardises(scaler: Any) -> bool:
    """Returns whether a scaler centres each column and divides it by its standard deviation."""
    return bool(getattr(scaler, "with_mean", False) and getattr(scaler, "with_std", False))


def read_sklearn(estimator: Any, output: Output | None) -> Imported:
    _checks.optional_module("sklearn", "sklearn")
    from sklearn.base import BaseEstimator
    from sklearn.utils.validation import check_is_fitted

    if not isinstance(estimator, BaseEstimator):
        raise TypeError(f"from_sklearn needs an estimator, not {type(estimator).__name__}.")
    if needs_heads(output):
        raise ValueError(
            f"output cannot be {output!r}, which no estimator of scikit-learn ends in."
        )
    for step in (steps := _steps(estimator)):
        check_is_fitted(step)
    first = next(iter(steps), estimator)
    inputs = getattr(first, "n_features_in_", 1)
    chain = Chain(inputs, _input_scaling(estimator, inputs))
    mlp, labels = _add(chain, estimator), None
    link = {"logistic": "sigmoid", "identity": ""}.get(mlp.out_activation_, mlp.out_activation_)
    is_binary = link == "sigmoid" and chain.width == 1
    if link == "softmax" or is_binary:
        if len(labels := mlp.classes_) < 2:
            refuse(type(mlp).__name__, "it was fitted on one class")
    elif output is None and hasattr(mlp, "network_"):
        output = mlp.network_.output

    def source(X: Array) -> Array:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            if link not in ("sigmoid", "softmax"):
                return estimator.predict(X)
            return estimator.predict_proba(X)[:, int(is_binary) :]

    return assemble(
        chain,
        link,
        output,
        labels,
        source=source,
        dtype="float32" if np.asarray(mlp.coefs_[0]).dtype == np.float32 else "float64",
        has_unit_inputs=len(steps) > 1 and _standardises(steps[-2]),
        columns=getattr(first, "feature_names_in_", None),
    )
