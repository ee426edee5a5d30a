"""Exports MLPClassifier and MLPRegressor to ONNX, alone or through skl2onnx."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._checks import optional_module
from .._io import Graph
from ._types import Path

_MIN_OPSET, _OPSET_OF_MISH = 11, 18


def _results(g: Graph, estimator: Any, x: str, classes: Any) -> dict[str, Any]:
    net = estimator.network_
    z = g.add_network(net._model, x)
    if not net.output.is_classifier or estimator._label_form != "single":
        return g.add_results(net.output, z)
    # A model of one or two classes has a single logit.
    logits = g.Pad(z, [0, 1, 0, 0]) if len(classes) == 2 else z
    return g.add_class_results(g.Softmax(logits, axis=1), logits, classes)


def export(estimator: Any, path: Path, dtype: Any) -> None:
    g = Graph(dtype)
    x = g.input("X", g.dtype, [estimator.network_.inputs])
    for key, name in [("classes", "classes_"), ("feature_names", "feature_names_in_")]:
        if hasattr(estimator, name):
            g.list_labels(key, getattr(estimator, name))
    g.save(path, _results(g, estimator, x, getattr(estimator, "classes_", None)))


def _is_double(operator: Any) -> bool:
    return type(operator.inputs[0].type).__name__ == "DoubleTensorType"


def _declare_outputs(operator: Any) -> None:
    """Gives the outputs the types that skl2onnx uses for scikit-learn's own perceptrons."""
    from skl2onnx.common import data_types as types

    estimator, rows = operator.raw_operator, operator.inputs[0].get_first_dimension()
    real = types.DoubleTensorType if _is_double(operator) else types.FloatTensorType
    if (classes := getattr(estimator, "classes_", None)) is None:
        operator.outputs[0].type = real([rows, estimator.network_.output.width])
        return
    label = types.Int64TensorType if classes.dtype.kind in "biuf" else types.StringTensorType
    shape = [rows] if estimator._label_form == "single" else [rows, len(classes)]
    operator.outputs[0].type, operator.outputs[1].type = label(shape), real([rows, len(classes)])


def _convert(scope: Any, operator: Any, container: Any) -> None:
    if container.target_opset < _MIN_OPSET:
        raise ValueError(f"fusemlp's estimators need a target_opset of {_MIN_OPSET} or more.")
    estimator, g = operator.raw_operator, Graph(np.float64 if _is_double(operator) else np.float32)
    if container.target_opset < _OPSET_OF_MISH:
        g.spelled_out.add("Mish")
    classes = getattr(estimator, "classes_", None)
    if classes is not None and classes.dtype.kind in "biuf":
        classes = classes.astype(np.int64)
    x = g.Cast(g.input("X", g.dtype, []), to=g.code(g.dtype))
    results = {name: value for name, (value, *_) in _results(g, estimator, x, classes).items()}
    if classes is None:
        values = [g.Reshape(results["prediction"], [-1, estimator.network_.output.width])]
    else:
        values = [results["prediction"], results["probabilities"]]
    names = {"X": operator.inputs[0].full_name}
    names |= zip(map(g.Identity, values), operator.output_full_names, strict=True)
    for made in (*(x.name for x in g.constants), *(node.output[0] for node in g.nodes)):
        names.setdefault(made, scope.get_unique_variable_name(made))
    for tensor in g.constants:
        items = [*tensor.string_data] or g.onnx.numpy_helper.to_array(tensor).ravel()
        container.add_initializer(names[tensor.name], tensor.data_type, [*tensor.dims], items)
    for node in g.nodes:
        container.add_node(
            node.op_type,
            [names[x] for x in node.input],
            [names[x] for x in node.output],
            name=scope.get_unique_operator_name(node.op_type),
            **{x.name: g.onnx.helper.get_attribute_value(x) for x in node.attribute},
        )


def register(classifier: type, regressor: type) -> None:
    update = optional_module("skl2onnx", "skl2onnx").update_registered_converter
    choices = {"zipmap": [True, False, "columns"], "output_class_labels": [False, True]}
    update(
        classifier,
        "FusemlpMLPClassifier",
        _declare_outputs,
        _convert,
        options=choices | {"nocl": [False]},
    )
    update(regressor, "FusemlpMLPRegressor", _declare_outputs, _convert)
