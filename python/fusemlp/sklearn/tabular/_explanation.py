"""The labelled array that `explain` returns."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..._checks import optional_module
from .._types import Array, Label
from ._encoder import Encoder
from ._reading.cells import Cells, Numbers, RawColumn, Times, as_cells
from ._reading.features import EncodedColumn, Reading
from ._reading.numbers import NumberReading


class Labels(NamedTuple):
    """What an explanation knows besides its values."""

    expected_value: Any
    columns: list[Label]
    outputs: list[Any] | None  # a label for each item of the axes after the columns, if any
    cells: pd.DataFrame  # the explained rows as they were written
    numbers: Array  # those rows as numbers, by which plots place and colour them


def _cells(raw: RawColumn) -> Array | None:
    """Returns each row's cell as it was written, or None for a column of vectors."""
    if isinstance(raw, Cells | Times):
        own = as_cells("X", raw)
        return np.fromiter(own.distinct, object)[own.indices]
    return raw.values if isinstance(raw, Numbers) else None


def _numbers(column: Reading, raw: RawColumn, encoded: EncodedColumn) -> Array | float:
    """Returns each row's number, its date in seconds, or its text's place in alphabetical order."""
    if isinstance(column, NumberReading) and column.limits is not None:
        return column.parse("X", raw).values  # The encoded values include the limits' steps.
    if encoded.values is not None:
        return encoded.values
    if isinstance(raw, Cells):
        texts = np.array([str(x) for x in raw.distinct], object)
        return np.unique(texts[raw.indices], return_inverse=True)[1]
    return raw.values if isinstance(raw, Numbers | Times) else np.nan


def read_rows(encoder: Encoder, X: Any, owner: str) -> tuple[Array, pd.DataFrame, Array]:
    """Returns X's inputs, and its `Labels.cells` and `Labels.numbers`.

    Unused columns and vectors have None for their cells, and NaN for their numbers.
    """
    (table, indices), width = encoder.table_of(X, owner), len(encoder.columns)
    cells = dict.fromkeys(range(width), np.full(table.rows, None))
    numbers = np.full((table.rows, width), np.nan)

    def note(index: int, raw: RawColumn, encoded: EncodedColumn) -> None:
        if (own := _cells(raw)) is not None:
            cells[index], numbers[:, index] = own, _numbers(encoder.columns[index], raw, encoded)

    inputs, frame = encoder.inputs_of(table, indices, on_column=note), pd.DataFrame(cells)
    if (keys := table.row_labels) is not None:
        frame.index = pd.Index(keys) if isinstance(keys, list) else keys
    frame.columns = pd.Index([encoder.label(x) for x in range(width)], tupleize_cols=False)
    return inputs, frame, numbers


class Explanation(np.ndarray[Any, Any]):
    """Shapley values, as a (rows, columns, ...) array that knows its labels.

    A copy and a selection of rows keep the labels. Other operations give plain arrays.
    """

    _labels: Labels | None = None

    @classmethod
    def of(cls, values: Array, labels: Labels | None) -> Explanation:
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
        rows = np.arange(len(self))[key]
        cells, numbers = labels.cells.iloc[rows], labels.numbers[rows]
        return self.of(values, labels._replace(cells=cells, numbers=numbers))

    def copy(self, order: Any = "C") -> Explanation:
        return self.of(np.array(self, order=order), self._labels)

    def __copy__(self) -> Explanation:
        return self.copy("K")

    def __deepcopy__(self, memo: dict[int, Any] | None, /) -> Explanation:
        return self.of(np.array(self), copy.deepcopy(self._labels, memo))

    # `np.sort` and `np.partition` call these on a copy, whose labels would no longer fit.
    def sort(self, *arguments: Any, **settings: Any) -> None:
        super().sort(*arguments, **settings)
        self._labels = None

    def partition(self, *arguments: Any, **settings: Any) -> None:
        super().partition(*arguments, **settings)
        self._labels = None

    def __array_wrap__(self, array: Any, _: Any = None, is_scalar: bool = False, /) -> Any:
        return np.asarray(array)[()] if is_scalar else np.asarray(array)

    def __reduce__(self) -> Any:
        return type(self).of, (np.asarray(self), self._labels)

    def __repr__(self) -> str:
        return repr(np.asarray(self) if self._labels is None else self.to_frame())

    __str__ = __repr__

    def to_frame(self) -> pd.DataFrame:
        """Returns a frame with X's index and columns. Several outputs add a level of columns."""
        data, outputs = self._known.cells, self._known.outputs
        if outputs is None:
            return pd.DataFrame(np.array(self), data.index, data.columns)
        each = np.moveaxis(self._by_output(), 2, 0)
        frames = [pd.DataFrame(x, data.index, data.columns) for x in each]
        return pd.concat(frames, axis=1, keys=outputs)

    def to_shap(self) -> Any:
        """Returns a `shap.Explanation`, which the plots of the package shap take.

        Its `data` has numbers, with codes for categories. Its `display_data` has the cells as they
        were written, unless all were numbers.
        """
        shap = optional_module("shap", "shap")
        expected, columns, outputs, cells, numbers = self._known
        values = np.array(self) if outputs is None else self._by_output()
        is_number = [x.kind == "f" for x in cells.dtypes]
        return shap.Explanation(
            values,
            np.broadcast_to(np.ravel(expected), (len(values), *values.shape[2:])).copy(),
            numbers.copy(),
            display_data=None if all(is_number) else cells.to_numpy(object, copy=True),
            feature_names=[str(x) for x in columns],
            output_names=outputs and [str(x) for x in outputs],
        )

    def _by_output(self) -> Array:
        return np.array(self).reshape(*self.shape[:2], np.size(self.expected_value))
