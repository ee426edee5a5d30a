"""Chooses the bits of each layer, and builds the quantized model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from .._data import Array
from .._engine import Layout, Model, QuantizedWeights, Scaler
from . import probing, tolerances
from .candidates import Candidates, exact_candidate, product_candidates, table_candidates

# A layer's own error is held to this where more bits cost little speed.
_LAYER_ERROR = 0.02
_SMALL_LAYER_SHARE = 0.1
# More inputs than this are usually sparse, and floats multiply sparse rows faster than integers do.
_MOST_DENSE_INPUTS = 8192
# A smaller table stays in floats, since its steps and its entry in a file would undo the saving.
_LEAST_TABLE_ITEMS = 512
# A layer's inputs are bounded, as after tanh, if very large columns leave them below this.
_BOUNDED_SIZE = 100


@np.errstate(over="ignore")
def _float32_copies(model: Model) -> dict[str, Array]:
    arrays = {name: view.astype(np.float32, order="C") for name, view in model.views().items()}
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(
                f"The network cannot be quantized: {name} has a value that is NaN, or infinite in "
                "float32."
            )
    return arrays


def _assembled(
    layout: Layout, arrays: Mapping[str, Array], quantized: Mapping[str, QuantizedWeights] = {}
) -> Model:
    """Returns a float32 model without scaling, which uses one thread."""
    model = Model(layout.with_quantized(quantized), 0)
    for name, view in model.views().items():
        view[...] = quantized[name].as_floats() if name in quantized else arrays[name]
    model.note_change()
    model.runtime.set_threads(1)
    return model


def _outputs_of(model: Model, rows: Array) -> Array:
    return model.runtime.outputs(rows).astype(np.float64)


class _Search:
    """Starts each matrix at its cheapest safe rounding, and adds bits where errors are largest."""

    def __init__(
        self, model: Model, arrays: Mapping[str, Array], scaler: Scaler, X: Any, y: Any
    ) -> None:
        self._layout = layout = model.layout
        self._arrays = arrays
        exact = _assembled(layout, arrays)
        is_given = X is not None
        rows, targets = (
            probing.given_rows(model, X, y) if is_given else (probing.unit_rows(layout), None)
        )
        self._inputs = probing.inputs_of_products(exact, rows)
        outputs = _outputs_of(exact, rows)
        if "inputs" in scaler.pending:
            check = tolerances.logit_check(outputs)
        else:
            check = tolerances.trained_check(layout, scaler, outputs, is_given, targets)
        self._checks = [(rows, check)]
        # The outputs may be small differences of large values, which no synthetic row would show.
        # This marks the affine layers that such values can reach.
        self._is_unbounded = [False] * len(layout.affines)
        if layout.numeric_inputs and not (is_given or scaler.has_unit_inputs):
            rows = probing.large_rows(layout)
            inputs = probing.inputs_of_products(exact, rows)
            self._is_unbounded = [not 0 < abs(x).max() < _BOUNDED_SIZE for x in inputs]
            if self._is_unbounded[-1]:
                self._checks.append((rows, tolerances.row_check(_outputs_of(exact, rows))))

    def _candidates(self, bits: int) -> dict[str, Candidates]:
        found = {
            table.name: Candidates(table_candidates(self._arrays[table.name], bits))
            for table in self._layout.tables
            if math.prod(table.shape) >= _LEAST_TABLE_ITEMS
        }
        affines = zip(self._layout.affines, self._inputs, self._is_unbounded, strict=True)
        for place, ((weight, _), inputs, is_unbounded) in enumerate(affines):
            matrix = self._arrays[weight.name]
            if not weight.tensor.rate_factor and np.isin(matrix, (0, 1)).all():
                found[weight.name] = Candidates([exact_candidate(matrix)])
            else:
                is_sparse = place == 0 and len(matrix) > _MOST_DENSE_INPUTS
                least_bits, rounds_inputs = (16, False) if is_unbounded else (bits, not is_sparse)
                found[weight.name] = Candidates(
                    product_candidates(matrix, inputs, least_bits, rounds_inputs)
                )
        return found

    def _first_choices(self, bits: int) -> dict[str, Candidates]:
        """Returns the candidates, with more bits already where those cost little speed."""
        matrices = self._candidates(bits)
        for matrix in matrices.values():
            weights = matrix.current.weights
            is_small = weights.integers.size <= _SMALL_LAYER_SHARE * self._layout.count
            if not weights.input_bits:
                matrix.tighten(_LAYER_ERROR * 2.0 ** (8 - bits))
            elif is_small:
                matrix.tighten(_LAYER_ERROR)
        return matrices

    def run(self, bits: int) -> Model:
        """Returns the cheapest model that was found to be close, or else an unrounded one."""
        matrices = self._first_choices(bits)
        while True:
            chosen = {name: matrix.current.weights for name, matrix in matrices.items()}
            model = _assembled(self._layout, self._arrays, chosen)
            if all(check(_outputs_of(model, rows)) for rows, check in self._checks):
                return model
            # Each round halves the error that one matrix may have, until some matrix changes.
            for most_error in np.geomspace(1, 2.0**-20, 21).tolist():
                if sum(matrix.tighten(most_error) for matrix in matrices.values()):
                    break
            else:
                return _assembled(self._layout, self._arrays)


def quantized_model(model: Model, bits: int, X: Any, y: Any, is_untrained: bool) -> Model:
    """Returns a float32 copy of a model, whose matrices are rounded to 8 or 16 bits."""
    if not isinstance(bits, Integral) or bits not in (8, 16):
        raise ValueError(f"bits must be 8 or 16, not {bits!r}.")
    if X is None and y is not None:
        raise ValueError("quantize needs X as well as y.")
    arrays, scaler = model.read_whole(lambda scaler: (_float32_copies(model), scaler))
    scaler = scaler.replace(
        has_unit_inputs=scaler.has_unit_inputs or is_untrained,
        pending=("inputs",) if is_untrained else (),
    )
    # Synthetic rows may overflow, and then nothing counts as close.
    with np.errstate(all="ignore"):
        result = _Search(model, arrays, scaler, X, y).run(bits)
    result.scaler = scaler.replace(pending=())
    result.runtime.set_threads(model.runtime.threads)
    return result
