"""How every estimator is saved, loaded, pickled and copied."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator

from .._io import Codec, ModelFile
from ..activations import ELU, LeakyReLU, PReLU
from ..errors import ModelFileError
from ._types import Array, Path

_PARAMETERS = Codec(ELU, LeakyReLU, PReLU)


def _decode_parameter(plain: Any) -> Any:
    if isinstance(plain, dict) and "activation" in plain:  # as format 1 writes one
        name, setting = plain["activation"]
        return {kind.name: kind for kind in (ELU, LeakyReLU, PReLU)}[name](setting)
    return _PARAMETERS.decode(plain)


def _comes_back_exactly(value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biufUSMm":
        return value.dtype == object and all(type(item) is str for item in value.flat)
    return True


class Saved(BaseEstimator):  # type: ignore[misc]
    """A file holds the parameters, the fitted attributes in `_saved`, and the networks.

    A pickle holds that file's bytes, and beside them whatever else the estimator has.
    """

    _saved: ClassVar[Mapping[str, Any]]  # the types that each may have
    _network_attributes: ClassVar[tuple[str, ...]]

    @classmethod
    def _codec(cls, tensors: dict[str, Array]) -> Codec:
        """For the attributes. It may keep some among the file's tensors."""
        return Codec()

    def _has_networks(self) -> bool:
        raise NotImplementedError

    def _networks_file(self, optimizer: bool) -> ModelFile:
        raise NotImplementedError

    def _restore_networks(self, file: ModelFile) -> None:
        raise NotImplementedError

    def _check_loaded(self) -> None:
        """Refuses parts of a file that cannot predict together."""
        raise NotImplementedError

    @classmethod
    def _attributes_in(cls, document: dict[str, Any]) -> Mapping[str, Any]:
        """As the present format writes them."""
        return document["attributes"]

    @classmethod
    def _own_class(cls) -> type:
        """A user's subclass is saved as the class that `fusemlp.load` knows."""
        return next(kind for kind in cls.__mro__ if kind.__module__ == "fusemlp.sklearn")

    def _to_file(self, attributes: Mapping[str, Any], optimizer: bool) -> ModelFile:
        document, arrays = self._networks_file(optimizer)
        codec = self._codec(arrays)
        plain = {name: codec.encode(value) for name, value in attributes.items()}
        document |= {"model": self._own_class().__name__, "attributes": plain}
        return ModelFile(document, arrays)

    def _save(self, path: Path, optimizer: bool) -> None:
        known = dict(vars(self))
        file = self._to_file({x: known[x] for x in self._saved if x in known}, optimizer)
        parameters = file.document["parameters"] = {}
        for name in inspect.signature(self._own_class()).parameters:
            try:
                parameters[name] = _PARAMETERS.encode(getattr(self, name))
            except TypeError as error:
                warnings.warn(
                    f"{name} is left out of the file, and will have its default on loading. "
                    f"{error}",
                    stacklevel=3,
                )
        file.write(path)

    def _restore(self, file: ModelFile) -> None:
        codec = self._codec(dict(file.arrays))
        for name, plain in self._attributes_in(file.document).items():
            if not isinstance(value := codec.decode(plain), self._saved[name]):
                raise ModelFileError(f"its {name} is a {type(value).__name__}.")
            setattr(self, name, value)
        self._restore_networks(file)

    @classmethod
    def _from_file(cls, file: ModelFile) -> Self:
        """A parameter that the file lacks has its default."""
        parameters = file.document["parameters"]
        estimator = cls(**{name: _decode_parameter(x) for name, x in parameters.items()})
        estimator._restore(file)
        estimator._check_loaded()
        return estimator

    def _state(self) -> dict[str, Any]:
        """The attributes as objects, which `__setstate__` also takes."""
        return dict(super().__getstate__())

    def __getstate__(self) -> dict[str, Any]:
        state = self._state()
        if not self._has_networks():
            return state
        attributes = {
            name: state.pop(name)
            for name, kinds in self._saved.items()
            if name in state and isinstance(state[name], kinds) and _comes_back_exactly(state[name])
        }
        for name in self._network_attributes:
            state.pop(name, None)
        return state | {"file": self._to_file(attributes, optimizer=True).to_bytes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: x for name, x in state.items() if name != "file"})
        if "file" in state:
            self._restore(ModelFile.from_bytes(state["file"]))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self._state(), memo))
        return twin

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin
