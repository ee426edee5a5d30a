"""An estimator's labels, names and parameters as JSON, so that its file needs no pickle.

`encode(value)` gives what `json` can write, and `decode` gives the value back with its type. They
take None, booleans, numbers (NaN and infinity too), strings, bytes, lists, tuples, ranges, dicts
with any such keys, NumPy scalars, arrays and dtypes, a RandomState, and fusemlp's activations.

`encode_parameters(estimator)` and `construct(kind, plain)` do the same for a constructor's
arguments. `decode` and `construct` raise ValueError, TypeError or LookupError on malformed input,
which `fusemlp.load` turns into a ModelFileError.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from .._core import Array
from ..activations import ELU, LeakyReLU, PReLU

_Estimator = TypeVar("_Estimator")
_ACTIVATIONS = {kind.name: kind for kind in (ELU, LeakyReLU, PReLU)}


def _encode_array(array: Array) -> dict[str, Any]:
    kind = array.dtype.kind
    if kind not in "biufUSOMm":
        raise TypeError(f"An array of {array.dtype} cannot be saved without pickle.")
    items = array.astype(np.int64) if kind in "Mm" else array
    return {
        # The width of text is left out, so that a file cannot ask for more room than it fills.
        "dtype": kind if kind in "US" else array.dtype.name,
        "shape": list(array.shape),
        "items": encode(items.ravel().tolist()),
    }


def _decode_dtype(name: str) -> np.dtype[Any]:
    dtype = np.dtype(name)
    if dtype.kind not in "biufOMm" and name not in ("U", "S"):
        raise ValueError(f"{name!r} is not a dtype that fusemlp writes")
    return dtype


def _decode_array(plain: Mapping[str, Any]) -> Array:
    dtype, items = _decode_dtype(plain["dtype"]), decode(plain["items"])
    array = np.fromiter(items, object) if dtype.kind == "O" else np.array(items, dtype)
    return array.reshape(plain["shape"])


def encode(value: Any) -> Any:
    """Whatever JSON has no form for becomes an object with one key, which names its type."""
    match value:
        case np.ndarray():
            return {"array": _encode_array(value)}
        case np.generic():
            return {"scalar": _encode_array(np.asarray(value))}
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else {"float": repr(value)}
        case bytes():
            return {"bytes": value.hex()}
        case list():
            return [encode(item) for item in value]
        case tuple() | range():
            return {"tuple": [encode(item) for item in value]}
        case Mapping():
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        case np.dtype():
            return {"dtype": value.name}
        case type() if issubclass(value, np.number | float):
            return {"dtype": np.dtype(value).name}
        case np.random.RandomState() if value.get_state(False)["bit_generator"] == "MT19937":
            return {"random_state": encode(value.get_state(False))}
        case ELU() | LeakyReLU() | PReLU():
            return {"activation": [value.name, *dataclasses.astuple(value)]}
    raise TypeError(f"A {type(value).__name__} cannot be saved without pickle.")


def decode(plain: Any) -> Any:
    if isinstance(plain, list):
        return [decode(item) for item in plain]
    if not isinstance(plain, dict):
        return plain
    ((kind, contents),) = plain.items()
    match kind:
        case "array":
            return _decode_array(contents)
        case "scalar":
            return _decode_array(contents)[()]
        case "float":
            return float(contents)
        case "bytes":
            return bytes.fromhex(contents)
        case "tuple":
            return tuple(decode(contents))
        case "dict":
            return dict(decode(contents))
        case "dtype":
            return _decode_dtype(contents)
        case "random_state":
            generator, state = np.random.RandomState(0), decode(contents)
            # NumPy follows this index without a check.
            if not 0 <= state["state"]["pos"] <= len(generator.get_state(False)["state"]["key"]):
                raise ValueError("a random state's position is out of range")
            generator.set_state(state)
            return generator
        case "activation":
            return _ACTIVATIONS[contents[0]](*contents[1:])
    raise ValueError(f"{kind!r} is not a type that fusemlp writes")


def encode_parameters(estimator: Any, kind: type | None = None) -> dict[str, Any]:
    """The arguments that `kind`, by default the estimator's own class, takes.

    One that only pickle could hold, such as a function, is left out with a warning.
    """
    plain = {}
    for name in inspect.signature(kind or type(estimator)).parameters:
        try:
            plain[name] = encode(getattr(estimator, name))
        except TypeError as error:
            warnings.warn(
                f"{name} is left out of the file, and will have its default on loading. {error}",
                stacklevel=3,
            )
    return plain


def construct(kind: type[_Estimator], plain: Mapping[str, Any]) -> _Estimator:
    """An unfitted estimator. A parameter that the file lacks has its default."""
    return kind(**{name: decode(value) for name, value in plain.items()})
