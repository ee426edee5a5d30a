"""Checks and reads what a tabular fit is given: its hyperparameters, tables, groups and weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn.base import is_regressor

from ... import _checks
from ..._data import as_sample_weight, relative
from .._labels import row_weights
from .._types import Array
from ._encoder import declared_kinds
from ._ensemble.folds import group_numbers
from ._ensemble.rows import stacked_columns
from ._monotone import directions_of
from ._reading.cells import RawColumn
from ._reading.table import read_table
from ._reading.vectors.wide import is_wide, later_table, wide_table
from ._time.timeline import Timeline, time_index


def _layer_sizes(name: str, given: Any) -> tuple[int, ...]:
    if np.ndim(given) > 1 or np.size(given) == 0:
        raise ValueError(f"{name} must list the units of each layer, not be {given!r}.")
    return tuple(_checks.whole(name, x, most=2**24) for x in np.atleast_1d(given).tolist())


def overrides_of(estimator: Any) -> dict[str, Any]:
    """Returns the hyperparameters that the user has set, checked, as fields of a `Recipe`."""
    rules: dict[str, tuple[str, Callable[[str, Any], Any]]] = {
        "epochs": ("epochs", _checks.whole),
        "hidden_layer_sizes": ("units", _layer_sizes),
        "learning_rate": ("rate", functools.partial(_checks.number, above=0)),
        "dropout": ("dropout", functools.partial(_checks.number, least=0, below=1)),
        "weight_decay": ("decay", functools.partial(_checks.number, least=0)),
    }
    return {
        field: check(name, given)
        for name, (field, check) in rules.items()
        if (given := getattr(estimator, name)) is not None
    }


class GivenRows:
    """The rows of X and then those of X_val, with their groups, constraints and order in time."""

    timeline: Timeline | None = None

    def __init__(self, estimator: Any, X: Any, X_val: Any, groups: Any) -> None:
        self._estimator = estimator
        self._table, self._X_val = (table := wide_table(X) if is_wide(X) else read_table(X)), X_val
        if table.sparse_width and (estimator.column_types or estimator.time_column is not None):
            raise ValueError("A wide sparse matrix cannot have column_types or a time_column.")
        self._validation = (
            None if X_val is None else later_table(X_val, table.labels, table.sparse_width)
        )
        for name, own in (("X", table), ("X_val", self._validation)):
            if own is not None and not own.rows:
                raise ValueError(f"{name} has 0 sample(s), but needs a row.")
        self.x_rows = self._table.rows
        self.val_rows = 0 if self._validation is None else self._validation.rows
        # These given rows get held-out predictions: the latest, those of X_val, or those of X.
        self.reported: slice | Array = slice(self.x_rows if self.val_rows else 0, None)
        self.groups = None if groups is None else group_numbers(groups, self.x_rows)
        self.directions = directions_of(table, estimator.monotonic_cst)
        if estimator.time_column is not None:
            if X_val is not None or groups is not None:
                raise ValueError(
                    "With a time_column, the latest rows of X are held out and then trained on, so "
                    f"{'groups has no use' if X_val is None else 'add the rows of X_val to X'}."
                )
            kinds = declared_kinds(self._table, estimator.column_types)
            index = time_index(self._table, estimator.time_column, kinds)
            kinds |= {x: "number" for x in self.directions if x != index}  # so that none is a key
            self.timeline = Timeline.of(self._table, index, kinds, is_regressor(estimator))

    def read_weights(
        self, sample_weight: Any, sample_weight_val: Any, labels: tuple[Array, Array] | None = None
    ) -> Array | None:
        """Returns each given row's weight, scaled to at most 1 so that no later sum overflows.

        A classifier passes its classes and each row's class number as `labels`, for `class_weight`.
        """
        if sample_weight_val is not None and not self.val_rows:
            raise ValueError("sample_weight_val needs X_val and y_val.")

        def read(given: Any, rows: int, name: str) -> Array:
            return np.ones(rows) if given is None else relative(as_sample_weight(given, rows, name))

        weights = None
        if sample_weight is not None or sample_weight_val is not None:
            of_x = read(sample_weight, self.x_rows, "sample_weight")
            weights = np.append(of_x, read(sample_weight_val, self.val_rows, "sample_weight_val"))
        if labels is None or self._estimator.class_weight is None:
            return weights
        return relative(row_weights(self._estimator.class_weight, *labels, weights))

    def columns(self) -> Iterator[list[RawColumn]]:
        """Yields each column that is not ignored, as its parts in X and in X_val."""
        return stacked_columns(self._table, self._validation, self._estimator.column_types)
