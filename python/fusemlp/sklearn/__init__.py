"""Estimators with scikit-learn's interface."""

import importlib
from typing import TYPE_CHECKING, Any

from .._checks import optional_module

optional_module("sklearn", "sklearn")

from . import _export  # noqa: E402
from ._classifier import MLPClassifier  # noqa: E402
from ._regressor import MLPRegressor  # noqa: E402
from .surrogate._regressor import SurrogateRegressor  # noqa: E402

if TYPE_CHECKING:
    from .tabular._classifier import TabularClassifier
    from .tabular._regressor import TabularRegressor

__all__ = [
    "MLPClassifier",
    "MLPRegressor",
    "SurrogateRegressor",
    "TabularClassifier",
    "TabularRegressor",
    "register_skl2onnx",
]


def register_skl2onnx() -> None:
    """Lets skl2onnx convert `MLPClassifier` and `MLPRegressor`, alone or in a Pipeline."""
    _export.register(MLPClassifier, MLPRegressor)


def __getattr__(name: str) -> Any:
    """Imports the tabular estimators on first use, since they need an extra of their own."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = f"{__name__}.tabular._{name.removeprefix('Tabular').lower()}"
    return getattr(importlib.import_module(module), name)


def __dir__() -> list[str]:
    return __all__
