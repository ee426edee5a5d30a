"""Between a classifier's labels and the numbers that the engine trains on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.multiclass import type_of_target, unique_labels

from .._data import as_codes, relative, weights_by_class
from ._types import Array


def classes_in(y: Any) -> Array:
    """The sorted labels, or the numbers of the columns if each row can have several."""
    classes = None
    if y.ndim == 1 and y.dtype.kind in "iub":
        classes = np.unique(y)
    elif y.ndim == 1 and y.dtype.kind in "UO":
        labels = y.tolist()
        if set(map(type, labels)) == {str}:
            classes = np.array(sorted(set(labels)))
    # With more, scikit-learn warns that y looks like a regression target.
    if classes is not None and 2 * len(classes) <= len(y):
        return classes
    if "multioutput" in (kind := type_of_target(y, input_name="y")):
        raise ValueError(
            f"Multioutput target data is not supported, and y is {kind}. Pass one label a row, or "
            "a matrix of 0 and 1 with a column for each label."
        )
    return unique_labels(y)


def encode(classes: Array, is_multilabel: bool, y: Any, name: str) -> Array:
    """Each row's class number, or its row of 0 and 1."""
    if is_multilabel:
        if y.shape[1:] != classes.shape:
            raise ValueError(
                f"{name} must have a column for each of the {len(classes)} labels that the model "
                f"was fitted with, not the shape {y.shape}."
            )
        marks = y.toarray() if issparse(y) else y
        is_set = marks != 0
        if (marks != is_set).any():
            classes_in(y)  # refuses all but an indicator matrix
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
    class_weight: str | Mapping[Any, float], classes: Array, places: Array, weights: Array | None
) -> Array:
    """Each row's weight times that of its class."""
    if places.ndim != 1:
        raise ValueError("class_weight needs one label a row. Use sample_weight for multilabel y.")
    totals = np.bincount(places, None if weights is None else relative(weights), len(classes))
    labels = classes.tolist()
    if isinstance(class_weight, Mapping):
        # Labels that are digits may have been read as text, or the other way round.
        by_text = {str(label): label for label in labels}
        class_weight = {by_text.get(str(key), key): x for key, x in class_weight.items()}
    by_row = weights_by_class(class_weight, labels, totals)[places]
    if weights is None:
        return by_row
    with np.errstate(over="ignore"):
        product = by_row * weights
    # Weights this large leave any penalty nothing, so only their ratios matter.
    return product if np.isfinite(product).all() else relative(by_row) * weights
