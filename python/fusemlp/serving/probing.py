"""The rows on which errors are measured: a sample of the user's, or synthetic ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._data import Array, as_dense, as_inputs, in_order
from .._engine import Layout, Model

_SYNTHETIC_ROWS, _GIVEN_ROWS, _LEAST_ROWS, _ROWS_BYTES = 256, 2048, 4, 2**24
_DEGREES_OF_FREEDOM = 4  # of Student's t
_LARGE_VALUE = 1e9  # about that of a Unix time


def _row_count(layout: Layout, most: int) -> int:
    return min(max(_ROWS_BYTES * most // _SYNTHETIC_ROWS // layout.row_bytes, _LEAST_ROWS), most)


def unit_rows(layout: Layout, count: int | None = None) -> Array:
    """Returns seeded, heavy-tailed rows of unit size, with valid category codes."""
    rng, count = np.random.default_rng(0), count or _row_count(layout, _SYNTHETIC_ROWS)
    rows = rng.standard_t(_DEGREES_OF_FREEDOM, (count, layout.inputs))
    rows *= np.sqrt(1 - 2 / _DEGREES_OF_FREEDOM)
    if codes := layout.code_counts:
        rows[:, -len(codes) :] = rng.integers(codes, size=(count, len(codes)))
    return rows.astype(np.float32)


def large_rows(layout: Layout) -> Array:
    """Returns rows in each of which one column is very large, or two are if there are few."""
    most, columns = _row_count(layout, _GIVEN_ROWS), layout.numeric_inputs
    if columns * (columns + 1) // 2 <= most:
        first, second = np.triu_indices(columns)
    else:
        first = second = np.linspace(0, columns - 1, min(most, columns)).round().astype(int)
    rows, places = unit_rows(layout, len(first)), np.arange(len(first))
    rows[places, first] = rows[places, second] = _LARGE_VALUE
    return rows


def given_rows(model: Model, X: Any, y: Any) -> tuple[Array, list[Array] | None]:
    """Checks the user's data, and returns a sample of it in the network's scaled units.

    Each head has its own targets, with NaN where they are missing.
    """
    layout, scaler = model.layout, model.scaler
    inputs = as_inputs(in_order("X", X, scaler.columns), layout.inputs, layout.dtype)
    inputs.check_finite()
    if inputs.rows < _LEAST_ROWS:
        raise ValueError(f"quantize needs at least {_LEAST_ROWS} rows of X, not {inputs.rows}.")
    count = min(_row_count(layout, _GIVEN_ROWS), inputs.rows)
    chosen = np.sort(np.random.default_rng(0).choice(inputs.rows, count, replace=False))
    shift, scale = scaler.inputs or (0.0, 1.0)
    rows = ((as_dense(inputs.exact(chosen)) - shift) / scale).astype(np.float32)
    if y is None:
        return rows, None
    data, targets = model.runtime.dataset(X, y), []
    for own in (data.of_head(head.number) for head in layout.heads):
        is_missing = np.isnan(own.given[chosen].reshape(count, -1)[:, :1])
        targets.append(np.where(is_missing, np.nan, own.targets.array[chosen]))
    return rows, targets


def inputs_of_products(model: Model, rows: Array) -> list[Array]:
    """Returns the values that reach each affine layer of a float model."""
    places = [i for i, stage in enumerate(model.layout.stages) if stage.kind == "affine"]
    found = model.runtime.nodes(model.runtime.matrix(rows), [x for x in places if x])
    return found if places[0] else [rows, *found]
