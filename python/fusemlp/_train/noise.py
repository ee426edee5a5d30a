"""The scale of an output that does not learn one, from the errors after a fit."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from .._data import Array, Dataset
from .._engine import Model

# The errors come from at most this many rows, and this many cells.
NOISE_ROWS, _CELLS = 4096, 2**19


def residuals_of(
    model: Model, parts: Iterable[Dataset], trained_rows: int
) -> list[tuple[Array, Array]]:
    """The sizes of the errors of a sample of each part, in the user's units, and their weights.

    After a short fit the sample is small, so that it adds little to the time.
    """
    found = []
    count = min(max(trained_rows // 16, NOISE_ROWS // 8), NOISE_ROWS)
    for data in parts:
        sample = data.sample(min(max(_CELLS // model.layout.width, 100), count))
        for _, rows, z in model.runtime.output_blocks(data.inputs, sample.subset):
            weights = np.ones(len(z)) if data.weights is None else data.weights[rows]
            errors = abs(np.subtract(z, data.given[rows].reshape(z.shape), dtype=np.float64))
            found.append((errors, weights * np.float64(data.rows / sample.rows)))
    return found


def estimate_noise(model: Model, residuals: Callable[[], list[tuple[Array, Array]]]) -> None:
    """Sets the scale at which a central share of the distribution holds that share of errors."""
    output = model.layout.output
    if not (output._has_fixed_scale and (found := residuals())):
        return
    errors, weights = (np.concatenate(x) for x in zip(*found, strict=True))
    # A new error is equally likely to fall in any gap between the sorted ones.
    level = min(output._coverage * (1 + 1 / len(errors)), 1)
    if weights.min() == weights.max():
        place = min(int(level * len(errors)), len(errors) - 1)
        sizes = np.partition(errors, place, axis=0)[place]
    else:
        sizes = np.quantile(errors, level, axis=0, method="inverted_cdf", weights=weights)
    noise = sizes / output._half_width
    if np.isfinite(noise).all():
        units = model.units
        least = np.finfo(model.layout.dtype).eps * (units.targets.scale if units.targets else 1)
        model.units = units.replace(noise=np.maximum(noise, least))
