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

_PARAMETER_CODEC = Codec(ELU, LeakyReLU, PReLU)


def _decode_parameter(plain: Any) -> Any:
    if isinstance(plain, dict) and "activation" in plain:  # This is the form in format 1.
        name, setting = plain["activation"]
        return {kind.name: kind for kind in (ELU, LeakyReLU, PReLU)}[name](setting)
    return _PARAMETER_CODEC.decode(plain)


def _survives_saving(value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biufUSMm":
        return value.dtype == object and all(type(item) is str for item in value.flat)
    return True


class Saved(BaseEstimator):  # type: ignore[misc]
    """An estimator whose file holds its parameters, the attributes in `_saved` and its networks.

    A pickle holds that file's bytes, and beside them whatever else the estimator has.
    """

    _saved: ClassVar[Mapping[str, Any]]  # This gives the allowed types of each attribute.
    _network_attributes: ClassVar[tuple[str, ...]]

    @classmethod
    def _codec(cls, tensors: dict[str, Array]) -> Codec:
        """Returns the codec for the attributes, which may store arrays among the `tensors`."""
        return Codec()

    def _has_networks(self) -> bool:
        raise NotImplementedError

    def _networks_file(self, optimizer: bool) -> ModelFile:
        raise NotImplementedError

    def _restore_networks(self, file: ModelFile) -> None:
        raise NotImplementedError

    def _check_loaded(self) -> None:
        """Raises ModelFileError if the parts that were loaded do not fit together."""
        raise NotImplementedError

    @classmethod
    def _attributes_in(cls, document: dict[str, Any]) -> Mapping[str, Any]:
        """Returns the document's attributes, as the current format writes them."""
        return document["attributes"]

    @classmethod
    def _public_class(cls) -> type:
        """Returns the public class that `fusemlp.load` makes, even for a user's subclass."""
        return next(kind for kind in cls.__mro__ if kind.__module__ == "fusemlp.sklearn")

    def _to_file(self, attributes: Mapping[str, Any], optimizer: bool) -> ModelFile:
        document, arrays = self._networks_file(optimizer)
        codec = self._codec(arrays)
        plain = {name: codec.encode(value) for name, value in attributes.items()}
        document |= {"model": self._public_class().__name__, "attributes": plain}
        return ModelFile(document, arrays)

    def _save(self, path: Path, optimizer: bool) -> None:
        fitted = dict(vars(self))
        file = self._to_file({x: fitted[x] for x in self._saved if x in fitted}, optimizer)
        parameters = file.document["parameters"] = {}
        for name in inspect.signature(self._public_class()).parameters:
            try:
                parameters[name] = _PARAMETER_CODEC.encode(getattr(self, name))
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
        """Returns the saved estimator. A parameter that the file lacks has its default."""
        parameters = file.document["parameters"]
        estimator = cls(**{name: _decode_parameter(x) for name, x in parameters.items()})
        estimator._restore(file)
        estimator._check_loaded()
        return estimator

    def _state(self) -> dict[str, Any]:
        """Returns the attributes as objects, a form that `__setstate__` also accepts."""
        return dict(super().__getstate__())

    def __getstate__(self) -> dict[str, Any]:
        state = self._state()
        if not self._has_networks():
            return state
        attributes = {
            name: state.pop(name)
            for name, kinds in self._saved.items()
            if name in state and isinstance(state[name], kinds) and _survives_saving(state[name])
        }
        for name in self._network_attributes:
            state.pop(name, None)
        return state | {"file": self._to_file(attributes, optimizer=True).to_bytes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: x for name, x in state.items() if name != "file"})
        if "file" in state:
            self._restore(ModelFile.from_bytes(state["file"]))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(self._state(), memo))
        return duplicate

    def __copy__(self) -> Self:
        duplicate = type(self).__new__(type(self))
        duplicate.__dict__.update(vars(self))
        return duplicate
