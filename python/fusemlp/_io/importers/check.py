"""Compares a whole converted network with its source, on rows from tiny to huge."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from ..._data import Array
from ..._engine import Model
from .trace import ROWS

# The rows' sizes, in units of the inputs' scaling. The first are the ordinary ones.
_SIZES = (1.0, 1e-6, 1e-3, 30.0, 1e3, 1e6)
_UNDERFLOW = 1e-30  # float32 has lost the digits of smaller results
_TRIALS = 3  # random perturbations that measure how much rounding changes the results
# Near the source's centre, results may differ by this share of their standard deviation, or by
# this much in the network's own units.
_SHARE_OF_SPREAD, _NEGLIGIBLE = 0.01, 1e-4
# An activation may be spelled with constants that were rounded to float32.
_CONSTANT_ROUNDING = float(np.finfo(np.float32).eps)


def _rows(model: Model, size: float, rng: np.random.Generator) -> Array:
    X = size * rng.normal(size=(2 * ROWS, model.layout.inputs))
    scaling = model.scaler.inputs
    return X * scaling.scale + scaling.shift if scaling else X


def _perturbed(values: Array, share: float, rng: np.random.Generator) -> Array:
    """Moves each value up or down by twice that share. The signs repeat with a prime period."""
    factors = (1 + rng.choice([-2, 2], 4099) * share).astype(values.dtype)
    return values * np.resize(factors, values.shape)


def _largest(values: Array) -> float:
    return float(abs(values[np.isfinite(values)]).max(initial=0))


def _results(model: Model, link: Callable[[Array], Array], X: Array) -> Array:
    return link(model.runtime.outputs(X).astype(np.float64)).reshape(len(X), -1)


@np.errstate(all="ignore")
def check_digits(
    model: Model,
    link: Callable[[Array], Array],
    exact: Callable[[Array], Array],
    result_dtype: np.dtype[np.floating],
    unit: Array | float,
) -> None:
    """Raises if, on rows of the source's own centre and spread, errors hide how the results vary.

    `exact` is the source in float64. The source itself rounds its results to `result_dtype`.
    `unit` is the scale of the targets.
    """
    X = _rows(model, 1.0, np.random.default_rng(1))
    wanted = exact(X)
    spread, errors = wanted.std(axis=0), abs(_results(model, link, X) - wanted).max(axis=0)
    tolerance = _SHARE_OF_SPREAD * spread + _NEGLIGIBLE * unit
    tolerance += 30 * np.finfo(result_dtype).eps * abs(wanted).max(axis=0)
    if (is_wrong := (errors > tolerance) & (np.ptp(wanted, axis=0) > 0)).any():
        column = is_wrong.argmax()
        raise ValueError(
            f"In {model.layout.dtype}, output {column} of the converted network is off by "
            f"{errors[column]:.3g} where it varies by {spread[column]:.3g}, since a layer must "
            "hold large numbers with small differences. Pass dtype='float64', here and to any "
            "export, or subtract the large offset outside the model."
        )


@np.errstate(all="ignore")
def check(
    model: Model,
    link: Callable[[Array], Array],
    source: Callable[[Array], Array],
    dtype: np.dtype[np.floating],
    rounding: float,
) -> None:
    """Raises if the model differs from its source by more than rounding explains.

    `link` takes the model's linear outputs to what the source gives. The source takes rows of that
    `dtype`, and `rounding` is its own epsilon, if that is larger. Where the source overflows,
    nothing is compared.
    """
    rng = np.random.default_rng(0)
    epsilon = max(rounding, *(float(np.finfo(x).eps) for x in (dtype, model.layout.dtype)))
    # Larger rows would overflow inside a source of half precision.
    batches = [_rows(model, x, rng).astype(dtype) for x in _SIZES if x * epsilon < 1]

    found = [_results(model, link, X) for X in batches]
    noise, perturbed = np.zeros(len(batches)), Model(model.layout, 0)
    perturbed.scaler = model.scaler
    for _ in range(_TRIALS):
        perturbed.parameters[:] = _perturbed(
            model.parameters, max(epsilon, _CONSTANT_ROUNDING), rng
        )
        perturbed.note_change()
        moved = (_results(perturbed, link, _perturbed(X, epsilon, rng)) for X in batches)
        noise = np.maximum(noise, [_largest(x - y) for x, y in zip(moved, found, strict=True)])

    least_tolerance = 0.0
    for index, (X, ours) in enumerate(zip(batches, found, strict=True)):
        wanted = np.full_like(ours, np.nan)
        # A source may refuse extreme rows, as a distribution does whose scale underflows.
        with contextlib.suppress(ValueError) if index else contextlib.nullcontext():
            wanted = np.reshape(source(X), (len(X), -1)).astype(np.float64)
        is_finite, error = np.isfinite(wanted), np.nan
        if wanted.shape == ours.shape and (index or is_finite.any()):
            error = abs(ours - wanted)[is_finite].max(initial=0)
        tolerance = 30 * noise[index] + (2e-6 + 30 * epsilon) * _largest(wanted) + _UNDERFLOW
        least_tolerance = least_tolerance if index else tolerance
        if not error <= max(tolerance, least_tolerance):
            raise ValueError(
                f"The converted network differs from its source by {error:.3g} on random rows of "
                f"size {_SIZES[index]:g}. The source may be random, depend on its batch, or "
                "compute outside its own library."
            )
