"""The rounded matrices in the record of a quantized model."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._data import Array
from .._engine import Layout, QuantizedWeights, pair_sizes
from ..errors import ModelFileError


def quantized_arrays(layout: Layout) -> dict[str, Array]:
    """Returns the tensors of the rounded matrices, by their names in a file."""
    arrays: dict[str, Array] = {}
    for name, weights in layout.quantized.items():
        arrays |= {name: weights.integers, f"{name}.steps": weights.steps}
        if weights.has_factors:
            arrays[f"{name}.input_factors"] = weights.input_factors
    return arrays


def _take(
    name: str, shape: tuple[int, ...], bits: Any, arrays: dict[str, Array]
) -> QuantizedWeights:
    def take_scales(key: str, size: int) -> Array:
        array = arrays.pop(key)
        is_valid = array.dtype == np.float32 and array.shape == (size,)
        if not is_valid or not ((array >= 0) & (array < np.inf)).all():
            raise ModelFileError(f"its {key} must be {size} finite float32, none negative.")
        return array

    if type(bits) is not int or bits not in (0, 8, 16):
        raise ModelFileError(f"the input_bits of {name} must be 0, 8 or 16, not {bits!r}.")
    integers, types = arrays.pop(name), ("int8",) if bits == 8 else ("int8", "int16")
    if integers.dtype.name not in types or integers.shape != shape:
        raise ModelFileError(f"its {name} must be {' or '.join(types)} of the shape {shape}.")
    if bits == 8 and pair_sizes(integers).max() > 128:
        raise ModelFileError(f"its {name} has a pair of weights whose sum is beyond 128.")
    key = f"{name}.input_factors"
    factors = take_scales(key, shape[0]) if key in arrays else np.ones(shape[0], np.float32)
    weights = QuantizedWeights(integers, take_scales(f"{name}.steps", shape[1]), factors, bits)
    if bits and weights.levels < 1:
        raise ModelFileError(f"the sums of its {name} would not fit 32 bits.")
    return weights


def take_quantized(layout: Layout, entries: Any, arrays: dict[str, Array]) -> Layout:
    """Returns the layout with the rounded matrices that `entries` lists.

    Their tensors leave `arrays`, which gains the floats of those that the engine takes as floats.
    """
    if layout.dtype != np.float32 or not isinstance(entries, list):
        raise ModelFileError("a quantized network must be float32, and list its rounded matrices.")
    products, tables = {x.name for x, _ in layout.affines}, {x.name for x in layout.tables}
    quantized = {}
    for entry in entries:
        if (name := entry["name"]) not in products and name not in tables:
            raise ModelFileError(f"its network has no matrix {name!r} that can be rounded.")
        weights = quantized[name] = _take(name, layout.shapes[name], entry["input_bits"], arrays)
        if name in tables and (weights.input_bits or weights.has_factors):
            raise ModelFileError(f"its {name} is a table, which has no inputs to round or scale.")
        if not weights.input_bits:
            with np.errstate(over="ignore", invalid="ignore"):
                arrays[name] = weights.as_floats()
    return layout.with_quantized(quantized)
