"""Checks of X, y and sample weights.

scikit-learn's validation takes longer than a small batch takes to train. So it is skipped for
arrays that it would not change, and the engine finds NaN and infinity in X as it reads the rows.
"""

from __future__ import annotations

import sys
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.validation import validate_data

from .._data import as_sample_weight
from ._types import Array

_SPARSE_FORMATS = ("csr", "csc")
_FLOATS = (np.dtype(np.float64), np.dtype(np.float32))


def _plain_rows(estimator: Any, X: Any, reset: bool = False) -> Array | None:
    """Returns X as an array, or None if it needs scikit-learn's validation."""
    fitted = vars(estimator)
    if (names := fitted.get("feature_names_in_")) is not None:
        frame = getattr(sys.modules.get("pandas"), "DataFrame", None)
        if type(X) is not frame or X.columns.tolist() != names.tolist():
            return None
        X = X.to_numpy()
    if type(X) is not np.ndarray or X.ndim != 2 or not X.size or X.dtype.kind not in "fiub":
        return None
    return X if reset or X.shape[1] == fitted.get("n_features_in_") else None


def _are_plain_targets(y: Any, rows: int) -> bool:
    if type(y) is not np.ndarray or y.shape[:1] != (rows,):
        return False
    if y.ndim != 1 and (y.ndim != 2 or y.shape[1] < 2):
        return False
    return bool(np.isfinite(y).all()) if y.dtype.kind == "f" else y.dtype.kind in "iubU"


def check_finite(estimator: Any, X: Any) -> None:
    """Raises scikit-learn's own error for a NaN or an infinity."""
    assert_all_finite(X, estimator_name=type(estimator).__name__, input_name="X")


def check_rows(estimator: Any, X: Any) -> Any:
    """Returns X, checked for prediction."""
    if (rows := _plain_rows(estimator, X)) is not None:
        return rows
    return validate_data(estimator, X, accept_sparse=_SPARSE_FORMATS, reset=False)


def check_examples(estimator: Any, X: Any, y: Any, reset: bool) -> tuple[Any, Any]:
    """Returns X and y, checked. With `reset`, the estimator records X's width and names."""
    rows = _plain_rows(estimator, X, reset)
    if rows is not None and _are_plain_targets(y, len(rows)):
        if reset:
            estimator.n_features_in_ = rows.shape[1]
        return rows, y
    X, y = validate_data(
        estimator,
        X,
        y,
        reset=reset,
        accept_sparse=_SPARSE_FORMATS,
        dtype=_FLOATS,
        multi_output=True,
        y_numeric=estimator._has_numeric_targets,
    )
    if y.shape[1:] == (1,):
        y = column_or_1d(y, warn=True)
    return X, y


def check_weights(given: Any, rows: int, name: str) -> Array | None:
    if given is None:
        return None
    return as_sample_weight(np.full(rows, given) if isinstance(given, Real) else given, rows, name)
