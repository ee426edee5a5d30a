"""Leaves the rows with an outlier out of a fit, since one could spoil the fit of all the others."""

from __future__ import annotations

import warnings

import numpy as np

from ..._data import (
    Array,
    Dataset,
    DenseMatrix,
    Matrix,
    Scaling,
    are_set_apart,
    outlying_rows,
    row_hashes,
)
from ..._engine import HeadSlice, Model
from .holdout import labels_of_rows, probe_rows

# Searching more cells than this would add much to a fit of one epoch, so the result is remembered.
_QUICK_CELLS = 2**18
# At most these shares of the rows are left out for their inputs, and for their targets.
_INPUT_SHARE, _TARGET_SHARE = 0.005, 0.02
# An outlying derivative is also this many times the size of nine in ten of its kind.
_STEEP = 50
_UNSCALED = Scaling(np.zeros(1), np.ones(1))


def _known(scaling: Scaling | None, is_pending: bool) -> Scaling | None:
    return None if is_pending else scaling or _UNSCALED


def _in_inputs(model: Model, inputs: Matrix) -> Array:
    columns, scaler = model.layout.numeric_inputs, model.scaler
    scaling = _known(scaler.inputs, "inputs" in scaler.pending)
    if inputs.rows * inputs.columns <= _QUICK_CELLS:
        return outlying_rows(inputs, columns, scaling, _INPUT_SHARE)
    key = row_hashes(inputs, inputs.rows, probe_rows(inputs.rows)).tobytes()
    if key not in model.known_outliers:
        model.known_outliers = {key: outlying_rows(inputs, columns, scaling, _INPUT_SHARE)}
    return model.known_outliers[key]


def _in_targets(model: Model, head: HeadSlice, data: Dataset) -> Array:
    own, scaler = data.of_head(head.number), model.scaler.of_head(head)
    is_pending = "targets" in model.scaler.pending or scaler.awaits_targets
    targets = (
        own.targets
        if own.subset is data.subset
        else own.targets.copy_of(own.row_numbers(np.arange(own.rows)))
    )
    rows = outlying_rows(
        targets, targets.columns, _known(scaler.targets, is_pending), _TARGET_SHARE
    )
    return rows if targets is own.targets else own.row_numbers(rows)


def outliers_in(model: Model, data: Dataset) -> Array:
    """The numbers of the rows to leave out, of which it warns. `data` is in the user's units."""
    if not model.scaler.standardize:
        return np.zeros(0, np.int64)
    rows = _in_inputs(model, data.inputs)
    for head in model.layout.heads:
        if head.output.location_outputs is None and not head.output.has_log_link:
            continue
        more = _in_targets(model, head, data)
        # Extreme targets are real if an input marks their rows.
        if len(more) and not are_set_apart(data.inputs, more):
            rows = np.union1d(rows, more)
    if len(rows) and data.weights is not None:
        rows = rows[data.weights[rows] > 0]
    if len(rows) > 1 and (labels := labels_of_rows(data)).any():
        # Extreme values may be just what marks a rare class.
        counts, lost = np.bincount(labels), np.bincount(labels[rows], minlength=labels.max() + 1)
        rows = rows[~((lost > 1) & (5 * lost > counts))[labels[rows]]]
    if len(rows):
        warnings.warn(
            f"fit leaves out these rows of {data.inputs.name}, each of which has an input or a "
            f"target far beyond all the others of its column: {rows.tolist()}. To train on them, "
            "make the model with standardize=False.",
            stacklevel=2,
        )
    return rows


def without_outlying_derivatives(model: Model, jacobian: Array) -> Array:
    """Returns known derivatives with their outliers marked as unknown, of which it warns."""
    is_known = ~np.isnan(jacobian)
    found = []
    for column in np.flatnonzero(is_known.any(axis=0)) if model.scaler.standardize else ():
        rows = np.flatnonzero(is_known[:, column])
        values = DenseMatrix("jacobian", jacobian[rows, column][:, None], np.dtype(np.float64))
        far = rows[outlying_rows(values, 1, None, _TARGET_SHARE)]
        usual = np.quantile(abs(values.array), 0.9) if len(far) else 0
        found += [
            (x, column) for x in far.tolist() if abs(jacobian[x, column]) > _STEEP * usual > 0
        ]
    if found:
        jacobian[tuple(np.transpose(found))] = np.nan
        warnings.warn(
            "fit leaves out a derivative that is far beyond all the others of its kind, in these "
            f"rows of jacobian: {sorted({x for x, _ in found})}. To train on it, make the model "
            "with standardize=False.",
            stacklevel=2,
        )
    return jacobian
