"""The labels of a frame's columns, and their match with those of training."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

Label = Any


def as_label(given: Any) -> Label:
    """A form that a file can hold, and that equal labels share."""
    if type(given) in (str, int) or given is None:
        return given
    if isinstance(given, tuple):
        return tuple(map(as_label, given))
    if isinstance(given, np.generic) and given.dtype.kind in "biufU":
        given = given.item()
    if isinstance(given, str):
        return str.__str__(given)
    if isinstance(given, int | float) and given == given:
        return int(given) if given % 1 == 0 else float(given)
    return (type(given).__name__, str(given))


def labels_of(X: Any) -> tuple[Label, ...] | None:
    """Of a pandas, Polars or Arrow frame."""
    given = getattr(X, "column_names", None) if hasattr(X, "schema") else None
    if given is None and (given := getattr(X, "columns", None)) is None:
        return None
    return tuple(map(as_label, given.tolist() if hasattr(given, "tolist") else given))


def places_of(labels: Sequence[Label], name: str = "X") -> dict[Label, int]:
    places = {label: place for place, label in enumerate(labels)}
    if len(places) < len(labels):
        twice = Counter(labels).most_common(1)[0][0]
        raise ValueError(f"{name} has more than one column called {twice!r}.")
    return places


def _loosely(label: Label) -> str:
    return str(label).strip().casefold()


def match_labels(
    labels: Sequence[Label], known: Sequence[Label], wanted: Sequence[int], name: str = "X"
) -> dict[int, int] | None:
    """The place among `labels` of each wanted one of `known`, or None to go by position.

    That is for when one side has only 0, 1, ... where the other has names. A label may be spelt
    otherwise, as 2021 is "2021" in a CSV file, if nothing else could be meant.
    """
    places = places_of(labels, name)
    found = {index: places.get(known[index], -1) for index in wanted}
    if min(found.values(), default=0) >= 0:
        return found
    spare = places.keys() - known
    ours, theirs = Counter(map(_loosely, known)), Counter(map(_loosely, spare))
    respelt = {
        _loosely(x): places[x] for x in spare if ours[_loosely(x)] == theirs[_loosely(x)] == 1
    }
    found = {i: respelt.get(_loosely(known[i]), -1) if at < 0 else at for i, at in found.items()}
    if not (missing := [known[index] for index, place in found.items() if place < 0]):
        return found
    is_numbered = list(range(len(known))) in (list(labels), list(known))
    if not (is_numbered and len(spare) == len(labels) == len(known)):
        raise ValueError(f"{name} lacks columns that it had in training: {missing}.")
    warnings.warn(
        f"{name}'s labels are not those of training, so its columns count by position.",
        stacklevel=5,
    )
    return None


def in_order(name: str, X: Any, known: tuple[Label, ...] | None) -> Any:
    """A frame with the known columns alone, in their order. Anything else stays as it is."""
    if known is None or (labels := labels_of(X)) is None or labels == known:
        return X
    if (found := match_labels(labels, known, range(len(known)), name)) is None:
        return X
    places = list(found.values())
    return X.iloc[:, places] if hasattr(X, "iloc") else X.select([labels[x] for x in places])
