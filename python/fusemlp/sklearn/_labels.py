"""Finds a classifier's classes, and turns its labels into targets and weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.multiclass import type_of_target, unique_labels

from .._data import as_codes, relative, weights_by_class
from ._types import Array


def classes_in(y: Any) -> Array:
    """Returns the sorted labels, or the column numbers of a multilabel matrix."""
    classes = None
    if y.ndim == 1 and y.dtype.kind in "iub":
        classes = np.unique(y)
    elif y.ndim == 1 and y.dtype.kind in "UO":
        labels = y.tolist()
        if set(map(type, labels)) == {str}:
            classes = np.array(sorted(set(labels)))
    # With more classes than this, scikit-learn warns that y looks like a regression target.
    if classes is not None and 2 * len(classes) <= len(y):
        return classes
    if "multioutput" in (kind := type_of_target(y, input_name="y")):
        raise ValueError(
            f"Multioutput target data is not supported, and y is {kind}. Pass one label a row, or "
            "a matrix of 0 and 1 with a column for each label."
        )
    return unique_labels(y)


def encode(classes: Array, is_multilabel: bool, y: Any, name: str) -> Array:
    """Returns each row's class number, or its row of 0 and 1 for multilabel targets."""
    if is_multilabel:
        if y.shape[1:] != classes.shape:
            raise ValueError(
                f"{name} must have a column for each of the {len(classes)} labels that the model "
                f"was fitted with, not the shape {y.shape}."
            )
        indicators = y.toarray() if issparse(y) else y
        is_set = indicators != 0
        if (indicators != is_set).any():
            classes_in(y)  # This raises unless y is an indicator matrix.
        return is_set.view(np.uint8)
    if y.ndim != 1:
        raise ValueError(
            f"The model was not fitted with multilabel input, but {name} has the shape {y.shape}."
        )
    try:
        return as_codes(name, y, classes)
    except (TypeError, ValueError):
        raise ValueError(
            f"`{name}` has classes not in `self.classes_`: it has {classes_in(y)}, and the model "
            f"knows {classes}."
        ) from None


def row_weights(
    class_weight: str | Mapping[Any, float], classes: Array, codes: Array, weights: Array | None
) -> Array:
    """Returns each row's weight times the weight of its class."""
    if codes.ndim != 1:
        raise ValueError("class_weight needs one label a row. Use sample_weight for multilabel y.")
    totals = np.bincount(codes, None if weights is None else relative(weights), len(classes))
    labels = classes.tolist()
    if isinstance(class_weight, Mapping):
        # Labels that are digits may have been read as text, or the other way round.
        by_text = {str(label): label for label in labels}
        class_weight = {by_text.get(str(key), key): x for key, x in class_weight.items()}
    by_row = weights_by_class(class_weight, labels, totals)[codes]
    if weights is None:
        return by_row
    with np.errstate(over="ignore"):
        product = by_row * weights
    # Beside weights this large the penalty is negligible, so only their ratios matter.
    return product if np.isfinite(product).all() else relative(by_row) * weights
