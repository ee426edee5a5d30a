"""Estimators with scikit-learn's interface."""

from .._checks import optional_module

optional_module("sklearn", "sklearn")

from ._classifier import MLPClassifier  # noqa: E402
from ._regressor import MLPRegressor  # noqa: E402
from .tabular._classifier import TabularClassifier  # noqa: E402
from .tabular._regressor import TabularRegressor  # noqa: E402

__all__ = ["MLPClassifier", "MLPRegressor", "TabularClassifier", "TabularRegressor"]
