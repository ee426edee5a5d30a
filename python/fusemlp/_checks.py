"""Checks of single settings. Each returns a plain Python value or raises an error that names it."""

from __future__ import annotations

import contextlib
import importlib
import math
import os
from collections.abc import Iterable
from numbers import Integral, Real
from types import ModuleType
from typing import Any

import numpy as np

# Class codes reach the engine as floats, and float32 holds every integer up to this one.
MAX_WIDTH = 2**24


def whole(name: str, value: object, least: int = 1, most: int = 2**62) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be a whole number, not {value!r}.")
        value = int(value)
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    if value > most:
        raise ValueError(f"{name} must be at most {most:,}, not {value:,}.")
    return value


def seed(value: object) -> int:
    """Returns the checked seed, or a random one if `value` is None."""
    if value is None:
        return int.from_bytes(os.urandom(8))
    return whole("seed", value, least=0, most=2**64 - 1)


def width(name: str, value: object) -> int:
    return whole(name, value, most=MAX_WIDTH)


def number(
    name: str,
    value: object,
    *,
    least: float = -math.inf,
    above: float = -math.inf,
    below: float = math.inf,
    most: float = math.inf,
) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, not {value!r}.")
        value = float(value)
    if not (least <= value <= most and above < value < below):
        bounds = {"at least": least, "above": above, "below": below, "at most": most}
        wanted = [f"{word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound)]
        raise ValueError(f"{name} must be {' and '.join(['finite', *wanted])}, not {value}.")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def float_type(name: str, value: Any) -> np.dtype[Any]:
    with contextlib.suppress(TypeError, ValueError):
        if value is not None and (dtype := np.dtype(value)) in (np.float32, np.float64):
            return dtype
    raise ValueError(f"{name} must be 'float32' or 'float64', not {value!r}.")


def as_list(name: str, given: Any) -> list[Any]:
    """Returns `given` as a list. None gives an empty one, and a name or a function one item."""
    if given is None:
        return []
    if isinstance(given, str) or callable(given):
        return [given]
    if not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a list, not {given!r}.")
    return list(given)


def set_fields(frozen: object, **values: Any) -> None:
    """Stores checked values in the fields of a frozen dataclass."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


def optional_module(name: str, extra: str) -> ModuleType:
    """Imports a package that one of fusemlp's extras installs."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"This feature needs {name.partition('.')[0]}. Install fusemlp with its '{extra}' "
            f"extra: pip install 'fusemlp[{extra}]'."
        ) from error
