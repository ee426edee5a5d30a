"""Stands in for calibration data: synthetic rows, and what a network's weights say of its own."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from .._data import Array
from .._engine import Layout, Model, Scaler
from .rounding import row_sizes

# A network with more inputs is taken to read pixels, signals or counts, which share a unit.
MOST_TABLE_COLUMNS = 256
_MOST_ROWS, _LEAST_ROWS, _ROWS_BYTES = 256, 4, 2**24
_MOST_EQUATIONS = 1024  # beyond which solving for a layer's centre would take long
_DEGREES_OF_FREEDOM = 4  # of Student's t
# The kurtosis of uniform draws, of normal ones cut at two deviations, and of normal ones, each with
# its standard error times the root of their number.
_KURTOSES = (1.8, 1.15), (2.37, 2.1), (3.0, 4.9)


def looks_trained(matrix: Array) -> bool:
    """Returns whether a matrix is far from one of independent draws around zero.

    Training moves a unit's weights together, and an input's, which a chi-square test of their sums
    shows. It also changes their kurtosis from that of any common initialization.
    """
    if not (largest := abs(matrix).max()):
        return False
    matrix = matrix / largest
    squares = matrix**2
    mean_square = squares.mean(dtype=np.float64)
    for axis in (0, 1):
        sums = matrix.sum(axis=axis, dtype=np.float64)
        if (sums**2).sum() > mean_square * matrix.size * (1 + 5 * np.sqrt(2 / len(sums))):
            return True
    kurtosis = np.square(squares, out=squares).mean(dtype=np.float64) / mean_square**2
    return all(abs(kurtosis - x) > 6 * error / np.sqrt(matrix.size) for x, error in _KURTOSES)


def has_unknown_units(layout: Layout, scaler: Scaler, steps: int) -> bool:
    """Returns whether the first product takes columns that no fit has brought near unit size."""
    is_checked = scaler.inputs or scaler.pending or (scaler.standardize and steps)
    kinds = {stage.kind for stage in layout.lead_in}
    return not is_checked and kinds <= {"dropout", "clip", "fork"}


def _centre(matrix: Array, bias: Array) -> Array:
    """Returns the row that best cancels the biases, by ridge regression.

    If a standardisation has been folded into the layer, this is near the columns' means.
    """
    is_tall = len(matrix) > len(bias)
    gram = matrix.T @ matrix if is_tall else matrix @ matrix.T
    gram += 1e-2 * (gram.trace() / len(gram) or 1) * np.eye(len(gram))
    return (
        matrix @ np.linalg.solve(gram, -bias) if is_tall else np.linalg.solve(gram, -matrix @ bias)
    )


def synthetic_rows(layout: Layout, arrays: Mapping[str, Array], infers_units: bool) -> Array:
    """Returns seeded, heavy-tailed rows of unit size, with valid category codes.

    With `infers_units`, each column has the size at which it matters as much as any other to the
    first layer, and the rows lie around that layer's centre.
    """
    rng = np.random.default_rng(0)
    count = min(max(_ROWS_BYTES // layout.row_bytes, _LEAST_ROWS), _MOST_ROWS)
    rows = rng.standard_t(_DEGREES_OF_FREEDOM, (count, layout.inputs))
    rows *= np.sqrt(1 - 2 / _DEGREES_OF_FREEDOM)
    if infers_units:
        weight, bias = layout.affines[0]
        sizes = row_sizes(matrix := arrays[weight.name])
        units = np.divide(layout.inputs**-0.5, sizes, np.zeros_like(sizes), where=sizes > 1e-30)
        if bias and min(matrix.shape) <= _MOST_EQUATIONS:
            rows += _centre(matrix * units[:, None], arrays[bias.name])
        rows *= units
    if codes := layout.code_counts:
        rows[:, -len(codes) :] = rng.integers(codes, size=(count, len(codes)))
    return rows.clip(-1e37, 1e37, out=rows).astype(np.float32)


def inputs_of_products(model: Model, rows: Array) -> list[Array]:
    """Returns the values that reach each affine layer of a float model."""
    places = [i for i, stage in enumerate(model.layout.stages) if stage.kind == "affine"]
    found = model.runtime.nodes(model.runtime.matrix(rows), [x for x in places if x])
    return found if places[0] else [rows, *found]


def with_random_signs(layout: Layout, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Returns parameters of the same sizes, whose matrices have learned nothing."""
    rng, signs = np.random.default_rng(0), np.array([-1, 1], np.int8)
    matrices = {x.name: arrays[x.name] * rng.choice(signs, x.shape) for x, _ in layout.affines}
    return {**arrays, **matrices}
