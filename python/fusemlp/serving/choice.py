"""Chooses the bits of each layer without data, and builds the quantized model."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral

import numpy as np

from .._data import Array
from .._engine import Layout, Model, QuantizedWeights
from .rounding import equalising_factors, is_faster_in_integers, rounded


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
    layout: Layout,
    arrays: Mapping[str, Array],
    quantized: Mapping[str, QuantizedWeights],
    seed: int,
) -> Model:
    model = Model(layout.with_quantized(quantized), seed)
    for name, view in model.views().items():
        view[...] = quantized[name].as_floats() if name in quantized else arrays[name]
    model.note_change()
    return model


def quantized_model(model: Model, bits: int) -> Model:
    """Returns a float32 copy of a model, whose matrices are rounded to 8 or 16 bits."""
    if not isinstance(bits, Integral) or bits not in (8, 16):
        raise ValueError(f"bits must be 8 or 16, not {bits!r}.")
    bits = int(bits)
    arrays, scaler = model.read_whole(lambda scaler: (_float32_copies(model), scaler))
    quantized = {}
    for weight, _ in model.layout.affines:
        matrix = arrays[weight.name]
        input_bits = bits if is_faster_in_integers(weight.shape, bits) else 0
        quantized[weight.name] = rounded(matrix, equalising_factors(matrix), bits, input_bits)
    result = _assembled(model.layout, arrays, quantized, model.state.seed)
    result.scaler = scaler.replace(pending=())
    result.runtime.set_threads(model.runtime.threads)
    return result
