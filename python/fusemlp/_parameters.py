"""Live views of a model's parameters, and of gradients."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._core import Array
from ._matrix import cast, real_array


def assign(name: str, views: list[Array], given: Iterable[Any]) -> None:
    """Copies arrays into the views, all or none."""
    arrays = [real_array(name, array) for array in given]
    wanted, found = [view.shape for view in views], [array.shape for array in arrays]
    if wanted != found:
        raise ValueError(f"{name} must have the shapes {wanted}, not {found}.")
    copies = [cast(array, views[0].dtype).copy() for array in arrays]
    if not all(np.isfinite(array).all() for array in copies):
        raise ValueError(f"{name} cannot be set to NaN or infinite values.")
    for view, array in zip(views, copies, strict=True):
        view[...] = array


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
    """Views by name. Setting an item copies into it, so that the model sees the change."""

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
    """What `MLP.gradients` returns. It unpacks as (weights, biases).

    Attributes
    ----------
    weights, biases, parameters
        Shaped like the network's attributes of those names.
    objective : float
        The value whose gradient this is: the loss plus the penalties.
    """

    weights: list[Array]
    biases: list[Array]
    parameters: dict[str, Array]
    objective: float

    def __iter__(self) -> Iterator[list[Array]]:
        return iter((self.weights, self.biases))
