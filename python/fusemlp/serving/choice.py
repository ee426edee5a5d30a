"""Chooses the bits of each layer without data, and builds the quantized model.

An error is a root mean square on synthetic rows, as a share of how much the exact values vary.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Integral

import numpy as np

from .._data import Array
from .._engine import Layout, Model, QuantizedWeights, Scaler
from . import probing
from .candidates import Candidates, exact_candidate, product_candidates, table_candidates

# The errors allowed in logits, and in the outputs of a regression whose noise is not known.
_LOGIT_ERROR, _REGRESSION_ERROR = 0.05, 0.015
# An error of this share of a regression's noise adds 1% to its root mean squared error.
_NOISE_SHARE = 0.14
# A layer's own error is held to this where more bits cost little speed.
_LAYER_ERROR = 0.02
_SMALL_LAYER_SHARE = 0.1
# More inputs than this are usually sparse, and floats multiply sparse rows faster than integers do.
_MOST_DENSE_INPUTS = 8192
# A smaller table stays in floats, since its steps and its entry in a file would undo the saving.
_LEAST_TABLE_ITEMS = 512
# A network has learned to read the synthetic rows if its outputs on them vary by this many logits
# or noise scales, or this many times as much as they do with random signs on its weights.
_CLEAR_RESPONSE, _CLEAR_GAIN = 2, 8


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


class _Search:
    """Starts each matrix at its cheapest rounding, and adds bits where the errors are largest."""

    def __init__(self, model: Model, arrays: Mapping[str, Array], scaler: Scaler) -> None:
        self._layout = layout = model.layout
        self._arrays, steps = arrays, model.state.steps
        matrices = (arrays[x.name] for x, _ in layout.affines if x.tensor.rate_factor)
        self._is_trained = steps > 0 or any(map(probing.looks_trained, matrices))
        self._has_unknown_units = probing.has_unknown_units(layout, scaler, steps)
        is_table = layout.inputs <= probing.MOST_TABLE_COLUMNS
        self._may_read_raw_table = is_table and self._has_unknown_units and self._is_trained
        self._noise = None if scaler.noise is None else scaler.noise / scaler.target_scale
        self._rows = probing.synthetic_rows(layout, arrays, self._has_unknown_units)
        exact = _assembled(layout, arrays)
        self._inputs = probing.inputs_of_products(exact, self._rows)
        self._outputs = self._outputs_of(exact)

    def _outputs_of(self, model: Model) -> Array:
        return model.runtime.outputs(self._rows).astype(np.float64)

    def _may_cancel_large_inputs(self) -> bool:
        """Returns whether the network seems to have been trained on a table's raw columns.

        Its outputs are then small differences of large values, which 8 bits lose. The weights do
        not say how large, but such a network hardly responds to rows of unit size.
        """
        layout = self._layout
        unit = 1.0 if layout.output.is_classifier else self._noise
        if not self._may_read_raw_table or unit is None:
            return False
        response = self._outputs.var(axis=0).mean()
        if response >= _CLEAR_RESPONSE**2 * np.mean(unit) ** 2:
            return False
        untrained = _assembled(layout, probing.with_random_signs(layout, self._arrays))
        return bool(response < _CLEAR_GAIN**2 * self._outputs_of(untrained).var(axis=0).mean())

    def _is_close(self, model: Model) -> bool:
        errors = ((self._outputs_of(model) - self._outputs) ** 2).mean(axis=0)
        variances = self._outputs.var(axis=0)
        if self._layout.output.is_classifier or not self._is_trained:
            return bool(errors.sum() <= _LOGIT_ERROR**2 * variances.sum())
        allowed = _REGRESSION_ERROR**2 * variances
        if self._noise is not None:
            allowed = (_NOISE_SHARE * np.resize(self._noise, len(errors))) ** 2
        return bool(np.mean(errors / np.maximum(allowed, 1e-300)) <= 1)

    def _candidates(self, bits: int) -> dict[str, Candidates]:
        found = {
            table.name: Candidates(table_candidates(self._arrays[table.name], bits))
            for table in self._layout.tables
            if math.prod(table.shape) >= _LEAST_TABLE_ITEMS
        }
        for (weight, _), inputs in zip(self._layout.affines, self._inputs, strict=True):
            matrix = self._arrays[weight.name]
            if not weight.tensor.rate_factor and np.isin(matrix, (0, 1)).all():
                found[weight.name] = Candidates([exact_candidate(matrix)])
            else:
                is_sparse = (
                    weight is self._layout.affines[0][0] and len(matrix) > _MOST_DENSE_INPUTS
                )
                found[weight.name] = Candidates(
                    product_candidates(matrix, inputs, bits, not is_sparse)
                )
        return found

    def _first_choices(self, bits: int) -> dict[str, Candidates]:
        """Returns the candidates, with more bits already where those cost little speed."""
        may_cancel = bits == 8 and self._may_cancel_large_inputs()
        matrices = self._candidates(bits := 16 if may_cancel else bits)
        first = matrices[self._layout.affines[0][0].name]
        for matrix in matrices.values():
            weights = matrix.current.weights
            is_small = weights.integers.size <= _SMALL_LAYER_SHARE * self._layout.count
            is_cheap = is_small and not weights.input_bits
            if matrix is first and (may_cancel or (self._may_read_raw_table and is_cheap)):
                # Columns far from zero, such as years, multiply this layer's errors.
                matrix.tighten(0)
            elif not weights.input_bits:
                matrix.tighten(_LAYER_ERROR * 2.0 ** (8 - bits))
            elif is_small:
                matrix.tighten(_LAYER_ERROR)
        return matrices

    def run(self, bits: int) -> Model:
        """Returns the cheapest model that was found to be close, or else the most exact one."""
        matrices = self._first_choices(bits)
        while True:
            chosen = {name: matrix.current.weights for name, matrix in matrices.items()}
            if self._is_close(model := _assembled(self._layout, self._arrays, chosen)):
                return model
            # Each round halves the error that one matrix may have, until some matrix changes.
            for most_error in np.geomspace(1, 2.0**-20, 21).tolist():
                if sum(matrix.tighten(most_error) for matrix in matrices.values()):
                    break
            else:
                return model


def quantized_model(model: Model, bits: int) -> Model:
    """Returns a float32 copy of a model, whose matrices are rounded to 8 or 16 bits."""
    if not isinstance(bits, Integral) or bits not in (8, 16):
        raise ValueError(f"bits must be 8 or 16, not {bits!r}.")
    arrays, scaler = model.read_whole(lambda scaler: (_float32_copies(model), scaler))
    # Synthetic rows may overflow, and then nothing counts as close.
    with np.errstate(all="ignore"):
        result = _Search(model, arrays, scaler).run(bits)
    result.scaler = scaler.replace(pending=())
    result.runtime.set_threads(model.runtime.threads)
    return result
