"""Writable views of a model's parameters, and the result of `MLP.gradients`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._data import Array, cast, real_array


def assign(name: str, views: list[Array], given: Iterable[Any]) -> None:
    """Copies an array into each view. If any array is invalid, it raises and changes nothing."""
    arrays = [real_array(name, array) for array in given]
    wanted, found = [view.shape for view in views], [array.shape for array in arrays]
    if wanted != found:
        raise ValueError(f"{name} must have the shapes {wanted}, not {found}.")
    copies = [cast(array, views[0].dtype).copy() for array in arrays]
    if not all(np.isfinite(array).all() for array in copies):
        raise ValueError(f"{name} cannot be set to NaN or infinite values.")
    if any(x.any() for view, x in zip(views, copies, strict=True) if not view.flags.writeable):
        raise ValueError(f"{name} must be zeros for a layer with bias=False.")
    for view, array in zip(views, copies, strict=True):
        if view.flags.writeable:
            view[...] = array


def assign_by_name(views: Mapping[str, Array], given: Mapping[str, Any]) -> None:
    """Copies each array into the view of its name. If any is invalid, it changes nothing."""
    missing, unknown = [x for x in views if x not in given], [x for x in given if x not in views]
    if faults := [f"{verb} {x}" for verb, x in (("lack", missing), ("have", unknown)) if x]:
        raise ValueError(f"The arrays do not fit this network: they {' and '.join(faults)}.")
    copies = {name: np.empty_like(view) for name, view in views.items()}
    for name, copy in copies.items():
        assign(name, [copy], [given[name]])
    for name, copy in copies.items():
        views[name][...] = copy


class LiveArrays(list[Array]):
    """A list of views. Setting an item copies into it, so that the model sees the change."""

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, slice):
            assign("The arrays", self[index], value)
        elif value is not self[index]:
            assign("The array", [self[index]], [value])

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class LiveParameters(Mapping[str, Array]):
    """A mapping of names to views. Setting an item copies into it, so the model sees the change."""

    def __init__(self, views: dict[str, Array]) -> None:
        self._views = views

    def __getitem__(self, name: str) -> Array:
        return self._views[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if value is not self[name]:
            assign(name, [self[name]], [value])

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)

    def __repr__(self) -> str:
        return repr(self._views)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._views,)


@dataclass(frozen=True)
class Gradients:
    """The gradients that `MLP.gradients` returns. The object unpacks as (weights, biases).

    Attributes
    ----------
    weights, biases, parameters
        The gradients, arranged like the network's attributes of those names.
    objective : float
        The value whose gradient this is: the loss plus the penalties.
    """

    weights: list[Array]
    biases: list[Array]
    parameters: dict[str, Array]
    objective: float

    def __iter__(self) -> Iterator[list[Array]]:
        return iter((self.weights, self.biases))
