"""The labels of classes, and their conversion to class numbers."""

from __future__ import annotations

import datetime as dt
import reprlib
from collections.abc import Iterable, Set
from typing import Any

import numpy as np

from .. import _checks
from .labels import ColumnLabels, in_order
from .matrix import Array, real_array


def as_class(label: Any) -> Any:
    """Returns a class's label in a form that a file can hold."""
    if isinstance(label, dt.date | np.datetime64):
        return np.datetime64(label)
    label = label.item() if isinstance(label, np.generic) else label
    if not isinstance(label, str | bytes | int | float) or label != label:
        raise TypeError(f"A class's label must be text, a number or a date, not {label!r}.")
    return label


def as_classes(given: Any) -> int | tuple[Any, ...]:
    """Returns the number of classes, or their labels. A set has no order, so it is sorted."""
    if (
        isinstance(given, str | bytes)
        or not isinstance(given, Iterable)
        or getattr(given, "ndim", 1) == 0
    ):
        return _checks.width("classes", given)
    labels = tuple(map(as_class, sorted(given, key=str) if isinstance(given, Set) else given))
    if len(set(labels)) < _checks.width("classes", len(labels)):
        raise ValueError(f"classes must name each label once, not be {reprlib.repr(labels)}.")
    return labels


def array_of_labels(labels: tuple[Any, ...]) -> Array:
    is_uniform = len(set(map(type, labels))) == 1 and not isinstance(labels[0], str | bytes)
    return np.array(labels, None if is_uniform else object)


def _search(y: Array, labels: Array) -> Array | None:
    """Returns each target's index by binary search, or None if that misses a target."""
    kinds, count = {y.dtype.kind, labels.dtype.kind}, len(labels)
    if kinds == {"i"} and y.size and labels.tolist() == list(range(count)):
        # As unsigned numbers, negative ones are huge, so one pass checks both bounds.
        codes = y.astype(np.int64, copy=False)
        return codes if codes.view(np.uint64).max() < count else None
    if "O" in kinds or (len(kinds) > 1 and not kinds <= set("biuf")):
        return None
    codes = np.minimum(labels.searchsorted(y), count - 1)
    return codes if (labels[codes] == y).all() else None


def in_class_order(name: str, y: Any, classes: Array | None) -> Any:
    """Orders a frame of probabilities whose columns are labelled with the classes."""
    if (found := ColumnLabels.of(y)) is None or found == (numbers := tuple(range(len(found)))):
        return y
    wanted = numbers if classes is None else ColumnLabels(classes)
    return in_order(name, y, wanted) if set(found) == set(wanted) else y


def as_codes(name: str, y: Any, labels: Array | None) -> Array:
    """Returns each target's index in `labels`. Rows of probabilities stay such rows."""
    y = in_class_order(name, y, labels)
    if labels is None:
        try:
            return real_array(name, y)
        except (TypeError, ValueError) as error:
            error.args = (f"{error} For other labels, name them: Categorical(['cat', 'dog']).",)
            raise
    y = np.asarray(y, object if isinstance(y, list | tuple) else None)
    if y.ndim == 0 or y.shape[1:] not in ((), (1,)):
        return real_array(name, y)
    given = y = y.ravel()
    # The search is faster, and succeeds if the labels are sorted and include every target.
    if (codes := _search(y, labels)) is not None:
        return codes
    if labels.dtype.kind == "M":
        y, labels = y.astype("datetime64[us]"), labels.astype("datetime64[us]")
    indices = {label: index for index, label in enumerate(labels.tolist())}
    distinct, inverse = (y, slice(None)) if y.dtype == object else np.unique_inverse(y)
    codes = np.array([indices.get(x, -1) for x in distinct.tolist()], np.int64)[inverse]
    if codes.min(initial=0) < 0:
        row = int(codes.argmin())
        raise ValueError(
            f"{name} has the label {given[row : row + 1].tolist()[0]!r} at row {row}, but the "
            f"classes are {reprlib.repr(list(indices))}."
        )
    return codes
