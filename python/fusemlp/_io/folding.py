"""Folds BatchNorm layers into the weights beside them, for a model that will only predict."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from .._data import Array
from .._engine import Layout, Model
from ..activations import name_and_setting
from ..layers import Activation, BatchNorm, Dense, Dropout, Gated, Maxout
from ..outputs import Output

# The next layer does not take a mean of more standard deviations than this, since its sums would
# then be small differences of large terms.
_MOST_OFFSET = 16


class _Part(NamedTuple):
    """A layer or an output, and its parameters in float64, by their names within it."""

    layer: Any
    arrays: dict[str, Array]


def _within(arrays: dict[str, Array], name: str) -> dict[str, Array]:
    return {key[len(name) :]: x for key, x in arrays.items() if key.startswith(name)}


def _parts(layers: tuple[Any, ...], arrays: dict[str, Array], prefix: str) -> list[_Part]:
    return [_Part(x, _within(arrays, f"{prefix}{i}.")) for i, x in enumerate(layers)]


def _named(parts: list[_Part], prefix: str) -> dict[str, Array]:
    return {f"{prefix}{i}.{key}": x for i, part in enumerate(parts) for key, x in part[1].items()}


def _factors(norm: _Part) -> Array:
    return norm.arrays["gain"] / np.sqrt(abs(norm.arrays["variance"]) + norm.layer.epsilon)


def _with_weights(part: _Part, weight: Array, bias: Array) -> _Part:
    replace = (
        type(part.layer).with_settings if isinstance(part.layer, Output) else dataclasses.replace
    )
    layer = replace(part.layer, init=0.0, bias=0.0)
    return _Part(layer, part.arrays | {"weight": weight, "bias": bias})


def _is_linear(part: _Part) -> bool:
    return (
        isinstance(part.layer, Dense) and name_and_setting(part.layer.activation)[0] == "identity"
    )


def _is_idle(part: _Part) -> bool:
    """Returns whether a layer does nothing in prediction."""
    return isinstance(part.layer, Dropout) and part.layer.rescale


def _into_previous(dense: _Part, norm: _Part) -> _Part:
    factors, bias = _factors(norm), dense.arrays.get("bias", 0)
    bias = (bias - norm.arrays["mean"]) * factors + norm.arrays["shift"]
    return _with_weights(dense, dense.arrays["weight"] * factors, bias)


def _into_next(norm: _Part, part: _Part) -> _Part:
    factors, weight = _factors(norm), part.arrays["weight"]
    offsets = norm.arrays["shift"] - norm.arrays["mean"] * factors
    bias = part.arrays.get("bias", 0) + np.einsum("i,ij->j", offsets, weight)
    return _with_weights(part, factors[:, None] * weight, bias)


def _can_take_next(norm: _Part, part: _Part) -> bool:
    has_weights = isinstance(part.layer, Dense | Maxout | Gated | Output)
    if not isinstance(norm.layer, BatchNorm) or not has_weights:
        return False
    deviations = np.sqrt(abs(norm.arrays["variance"]) + norm.layer.epsilon)
    is_centred = (abs(norm.arrays["mean"]) <= _MOST_OFFSET * deviations).all()
    return bool(is_centred) and not getattr(part.layer, "fixed", False)


def _folded_within(part: _Part) -> _Part:
    """Folds the layers inside a Residual or a Concat."""
    layer, arrays = part
    for field, layers in ({} if isinstance(layer, Output) else layer._inner()).items():
        prefix = "" if field == "layers" else f"{field}."
        inner = _parts(layers, arrays, prefix)
        old, inner = _named(inner, prefix), _folded(inner)
        arrays = {key: x for key, x in arrays.items() if key not in old} | _named(inner, prefix)
        layer = dataclasses.replace(layer, **{field: [x.layer for x in inner]})
    return _Part(layer, arrays)


def _folded(parts: list[_Part]) -> list[_Part]:
    kept: list[_Part] = []
    has_folded = False  # the last part, into the one before
    for part in map(_folded_within, parts):
        follows_fold, has_folded = has_folded, False
        last = next((i for i in reversed(range(len(kept))) if not _is_idle(kept[i])), 0)
        if isinstance(part.layer, BatchNorm) and kept and _is_linear(kept[-1]):
            kept[-1], has_folded = _into_previous(kept[-1], part), True
        elif follows_fold and isinstance(part.layer, Activation):
            dense = dataclasses.replace(kept[-1].layer, activation=part.layer.activation)
            kept[-1] = _Part(dense, kept[-1].arrays | part.arrays)
        elif last > 0 and _can_take_next(kept[last], part):
            kept.append(_into_next(kept.pop(last), part))
        else:
            kept.append(part)
    return kept


def folded(model: Model) -> Model:
    """Returns a model that predicts the same, without the BatchNorm layers that can be folded.

    Those are the ones after a `Dense` layer without an activation, or before a layer with weights.
    One that comes first is kept, since it may be all that brings the inputs to unit size.
    """
    layout = model.layout
    if layout.quantized or all(x.kind != "batch_norm" for x in layout.stages):
        return model
    arrays, scaler = model.read_whole(
        lambda scaler: ({name: x.astype(np.float64) for name, x in model.views().items()}, scaler)
    )
    with np.errstate(all="ignore"):
        output = _Part(layout.output, _within(arrays, "output."))
        *hidden, output = _folded([*_parts(layout.hidden, arrays, "hidden."), output])
        layers = tuple(x.layer for x in hidden)
        result = Model(Layout(layout.inputs, layers, output.layer, layout.dtype), model.state.seed)
        arrays = _named(hidden, "hidden.") | {f"output.{key}": x for key, x in output[1].items()}
        for name, view in result.views().items():
            view[...] = arrays[name]
    result.note_new_weights(scaler)
    result.runtime.set_threads(model.runtime.threads)
    return result
