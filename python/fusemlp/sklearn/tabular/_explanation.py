"""The labelled array that `explain` returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..._checks import optional_module
from .._types import Array, Label
from ._reading.cells import Cells, Numbers, Times, as_cells, read_column
from ._reading.table import Table


class Labels(NamedTuple):
    """What an explanation knows besides its values."""

    expected_value: Any
    columns: list[Label]
    outputs: list[Any] | None  # a label for each item of the axes after the columns, if any
    data: pd.DataFrame  # the explained rows


def shown_rows(
    X: Any, table: Table, places: dict[int, int], labels: Sequence[Label]
) -> pd.DataFrame:
    """Returns the cells of the columns at `places`, with None for other columns and for vectors."""

    def cells(index: int) -> Any:
        raw = read_column("X", table.column(places[index])) if index in places else None
        if isinstance(raw, Numbers):
            return raw.values
        if isinstance(raw, Cells | Times):
            own = as_cells("X", raw)
            return np.fromiter(own.distinct, object)[own.indices]
        return np.full(table.rows, None)

    index = X.index if isinstance(X, pd.DataFrame | pd.Series) else None
    frame = pd.DataFrame({x: cells(x) for x in range(len(labels))}, index)
    return frame.set_axis(pd.Index(labels, tupleize_cols=False), axis=1)


class Explanation(np.ndarray[Any, Any]):
    """Shapley values, as a (rows, columns, ...) array that knows its labels.

    A selection of rows keeps the labels. Other indexing, and computing, give plain arrays.
    """

    _labels: Labels | None = None

    @classmethod
    def of(cls, values: Array, labels: Labels) -> Explanation:
        explanation = values.view(cls)
        explanation._labels = labels
        return explanation

    @property
    def _known(self) -> Labels:
        if self._labels is None:
            raise AttributeError("This array was derived from an explanation, and has no labels.")
        return self._labels

    @property
    def expected_value(self) -> Any:
        """The mean for the background rows. A row's values add up to its prediction less this."""
        return self._known.expected_value

    def __getitem__(self, key: Any) -> Any:
        values, labels = np.asarray(self)[key], self._labels
        is_list = isinstance(key, list | np.ndarray | pd.Series) and np.ndim(key) == 1
        if labels is None or not (is_list or isinstance(key, slice)):
            return values
        return self.of(values, labels._replace(data=labels.data.iloc[np.arange(len(self))[key]]))

    def __array_wrap__(self, array: Any, _: Any = None, is_scalar: bool = False, /) -> Any:
        return np.asarray(array)[()] if is_scalar else np.asarray(array)

    def __reduce__(self) -> Any:
        return type(self).of, (np.asarray(self), self._labels)

    def __repr__(self) -> str:
        return repr(np.asarray(self) if self._labels is None else self.to_frame())

    __str__ = __repr__

    def to_frame(self) -> pd.DataFrame:
        """Returns a frame with X's index and columns. Several outputs add a level of columns."""
        data, outputs = self._known.data, self._known.outputs
        if outputs is None:
            return pd.DataFrame(np.array(self), data.index, data.columns)
        each = np.moveaxis(self._by_output(), 2, 0)
        frames = [pd.DataFrame(x, data.index, data.columns) for x in each]
        return pd.concat(frames, axis=1, keys=outputs)

    def to_shap(self) -> Any:
        """Returns a `shap.Explanation`, which the plots of the package shap take."""
        shap, (expected, columns, outputs, data) = optional_module("shap", "shap"), self._known
        values = np.array(self) if outputs is None else self._by_output()
        is_number = [x.kind == "f" for x in data.dtypes]
        return shap.Explanation(
            values,
            np.broadcast_to(np.ravel(expected), (len(values), *values.shape[2:])).copy(),
            data.to_numpy(float if all(is_number) else object),
            feature_names=[str(x) for x in columns],
            output_names=outputs and [str(x) for x in outputs],
        )

    def _by_output(self) -> Array:
        return np.array(self).reshape(*self.shape[:2], np.size(self.expected_value))
