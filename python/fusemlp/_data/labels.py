"""The labels of a frame's columns, and how they are matched with the labels seen in training."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Label = Any


def as_label(given: Any) -> Label:
    """Returns a column's label in a form that a file can hold and that equal labels share."""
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


def _folded(label: Label) -> str:
    return str(label).strip().casefold()


def _warn_of_positions(name: str) -> None:
    warnings.warn(
        f"{name}'s labels are not those of training, so its columns count by position.",
        stacklevel=6,
    )


class ColumnLabels(tuple[Label, ...]):
    """The labels of some columns, in order, each in the form that `as_label` gives."""

    def __new__(cls, given: Iterable[Any]) -> ColumnLabels:
        return super().__new__(cls, map(as_label, given))

    @classmethod
    def of(cls, X: Any) -> ColumnLabels | None:
        """Returns the labels of a pandas, Polars or Arrow frame, or None for other data."""
        given = getattr(X, "column_names", None) if hasattr(X, "schema") else None
        if given is None and (given := getattr(X, "columns", None)) is None:
            return None
        return cls(given.tolist() if hasattr(given, "tolist") else given)

    def positions(self, name: str = "X") -> dict[Label, int]:
        """Returns the position of each label. A repeated label raises ValueError."""
        positions = {label: position for position, label in enumerate(self)}
        if len(positions) < len(self):
            repeated = Counter(self).most_common(1)[0][0]
            raise ValueError(f"{name} has more than one column called {repeated!r}.")
        return positions

    def match(
        self, known: Sequence[Label], wanted: Sequence[int], name: str = "X"
    ) -> dict[int, int] | None:
        """Maps each `wanted` index of `known` to the position of that label among these labels.

        A label may be spelt differently, as 2021 is "2021" in a CSV file, if that is unambiguous.
        If one side has only 0, 1, ... and the other has names, the columns count by position, and
        the result is None.
        """
        positions = self.positions(name)
        found = {index: positions.get(known[index], -1) for index in wanted}
        if min(found.values(), default=0) >= 0:
            return found
        extra = positions.keys() - known
        in_known, in_extra = Counter(map(_folded, known)), Counter(map(_folded, extra))
        respelt = {
            _folded(x): positions[x]
            for x in extra
            if in_known[_folded(x)] == in_extra[_folded(x)] == 1
        }
        found |= {i: respelt.get(_folded(known[i]), -1) for i in wanted if found[i] < 0}
        if not (missing := [known[index] for index in wanted if found[index] < 0]):
            return found
        is_numbered = list(range(len(known))) in (list(self), list(known))
        if not (is_numbered and len(extra) == len(self) == len(known)):
            raise ValueError(f"{name} lacks columns that it had in training: {missing}.")
        _warn_of_positions(name)
        return None


def are_labels_for(labels: Sequence[Label] | None, columns: int) -> bool:
    """Returns whether the labels give each of that many columns a different one."""
    return labels is not None and len(labels) == len(set(labels)) == columns


def in_order(name: str, X: Any, known: tuple[Label, ...] | None) -> Any:
    """Returns a frame with only the `known` columns, in their order, and other data unchanged."""
    if known is None or (labels := ColumnLabels.of(X)) is None or labels == known:
        return X
    if (found := labels.match(known, range(len(known)), name)) is None:
        return X
    positions = list(found.values())
    return X.iloc[:, positions] if hasattr(X, "iloc") else X.select([labels[x] for x in positions])


def targets_in_order(name: str, y: Any, known: tuple[Label, ...] | None) -> Any:
    """Does as `in_order`, but leaves a frame that has none of the known labels as it is.

    Such a frame holds other targets, as in fine-tuning, or one column of class labels.
    """
    if known is None or (labels := ColumnLabels.of(y)) is None or labels == known:
        return y
    if len(labels) > 1 and not set(map(_folded, labels)).isdisjoint(map(_folded, known)):
        return in_order(name, y, known)
    if len(labels) == len(known):
        _warn_of_positions(name)
    return y
