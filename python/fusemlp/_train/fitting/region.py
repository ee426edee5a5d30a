"""Finds the weights of a sparse first layer, or of an embedding, that a fit can change.

A fit copies the model in case it fails. For a table with millions of entries, that copy would take
several times as long as hundreds of sparse steps, so only the entries in the data are copied.
"""

from __future__ import annotations

import numpy as np

from ..._data import Dataset, DenseMatrix, SparseMatrix
from ..._engine import Layout, Model, Region
from ...optimizers import FullBatch
from .options import Options

# A parameter with fewer items is quicker to copy than the data is to search.
_LEAST_ITEMS = 2**18


def _candidates(layout: Layout, options: Options) -> dict[int, int | None]:
    """Maps each large, sparsely updated parameter's number to its column of codes, or to None."""
    rewrites = options.average or options.max_norm or options.bounds or options.callbacks
    if rewrites or isinstance(options.optimizer, FullBatch) or not options.updates_sparsely(layout):
        return {}
    found: dict[int, int | None] = {}
    if layout.stages[0].kind == "category_embedding":
        found |= enumerate(range(layout.numeric_inputs, layout.inputs))
    if all(x.kind == "dropout" for x in layout.lead_in):
        found[layout.number_of(layout.affines[0][0])] = None
    sizes = {x: np.prod(layout.parameters[x].shape) for x in found}
    return {x: column for x, column in found.items() if sizes[x] >= _LEAST_ITEMS}


def region_of_setup(model: Model, options: Options, is_shared: bool) -> Region:
    """Returns what to copy before the data is read, which is everything unless waiting pays.

    Reading sets only the last bias, except in a first fit that scales its inputs, and under MPI.
    """
    layout, may_wait = model.layout, not (is_shared or "inputs" in model.scaler.pending)
    others = range(len(layout.parameters) - 1) if may_wait and _candidates(layout, options) else ()
    return Region(layout, dict.fromkeys(others, np.zeros(0, int)))


def region_of_steps(layout: Layout, options: Options, data: object) -> Region:
    """Returns the weights that steps on this data can change. Chunks can change all of them."""
    if not isinstance(data, Dataset):
        return Region(layout)
    found, inputs = {}, data.inputs
    for number, column in _candidates(layout, options).items():
        count = layout.parameters[number].shape[0]
        is_touched = np.zeros(count, bool)
        if column is not None and isinstance(inputs, DenseMatrix) and inputs.rows < count:
            is_touched[np.asarray(inputs.array[:, column], np.int64)] = True
        elif column is None and isinstance(inputs, SparseMatrix) and inputs.csr.nnz < count:
            is_touched[inputs.csr.indices] = True
        else:
            continue
        found[number] = np.flatnonzero(is_touched)
    return Region(layout, found)
