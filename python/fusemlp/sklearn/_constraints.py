"""What each constructor parameter may be."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from ..activations import ELU, NAMES, LeakyReLU, PReLU


class InvalidParameterError(ValueError, TypeError):
    """Like scikit-learn's, it is caught as either of its bases."""


class Constraint(NamedTuple):
    wanted: str
    holds: Callable[[Any], bool]


def _either(*options: Constraint) -> Constraint:
    return Constraint(
        " or ".join(option.wanted for option in options),
        lambda value: any(option.holds(value) for option in options),
    )


def _named(*names: str) -> Constraint:
    wanted = "one of " * (len(names) > 1) + ", ".join(map(repr, names))
    return Constraint(wanted, lambda value: isinstance(value, str) and value in names)


def _instance(wanted: str, *kinds: type) -> Constraint:
    return Constraint(wanted, lambda value: isinstance(value, kinds))


def _number(wanted: str, holds: Callable[[Any], bool], kind: type = Real) -> Constraint:
    return Constraint(wanted, lambda value: isinstance(value, kind) and holds(value))


def _is_float_type(value: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return np.dtype(value) in (np.float32, np.float64)
    return False


def _are_widths(value: Any) -> bool:
    if isinstance(value, str | Mapping) or not hasattr(value, "__len__"):
        return False
    return getattr(value, "ndim", 1) == 1 and all(map(_COUNT.holds, value))


_NONE = _instance("None", type(None))
_FLAG = _instance("True or False", bool, np.bool_)
_COUNT = _number("a whole number > 0", lambda x: x > 0, Integral)
_POSITIVE = _number("a finite number above 0", lambda x: 0 < x < math.inf)
_NOT_NEGATIVE = _number("a finite number of at least 0", lambda x: 0 <= x < math.inf)
_SHARE = _number("a number in [0, 1)", lambda x: 0 <= x < 1)

_SHARED = {
    "hidden_layer_sizes": _either(_COUNT, Constraint("a sequence of them", _are_widths)),
    "activation": _either(
        _named("logistic", *NAMES), _instance("a LeakyReLU, PReLU or ELU", LeakyReLU, PReLU, ELU)
    ),
    "solver": _named("adam", "sgd", "lbfgs"),
    "alpha": _NOT_NEGATIVE,
    "batch_size": _either(_named("auto"), _COUNT),
    "learning_rate": _named("constant", "invscaling", "adaptive"),
    "learning_rate_init": _POSITIVE,
    "power_t": _NOT_NEGATIVE,
    "max_iter": _COUNT,
    "shuffle": _FLAG,
    "random_state": _either(
        _NONE,
        _number("a whole number in [0, 2**32)", lambda x: 0 <= x < 2**32, Integral),
        _instance("a numpy.random.RandomState", np.random.RandomState),
    ),
    "tol": _NOT_NEGATIVE,
    "verbose": _either(_FLAG, _number("a whole number of at least 0", lambda x: x >= 0, Integral)),
    "warm_start": _FLAG,
    "momentum": _number("a number in [0, 1]", lambda x: 0 <= x <= 1),
    "nesterovs_momentum": _FLAG,
    "early_stopping": _FLAG,
    "validation_fraction": _SHARE,
    "beta_1": _SHARE,
    "beta_2": _SHARE,
    "epsilon": _POSITIVE,
    "n_iter_no_change": _either(_COUNT, _number("infinity", lambda x: x == math.inf)),
    "max_fun": _COUNT,
    "dropout": _SHARE,
    "scoring": _either(
        _NONE, _instance("'loss' or a scorer's name", str), Constraint("a scorer", callable)
    ),
    "dtype": _either(_NONE, Constraint("'float32' or 'float64'", _is_float_type)),
}
CLASSIFIER = _SHARED | {
    "class_weight": _either(_NONE, _named("balanced"), _instance("a dict", Mapping)),
}
REGRESSOR = _SHARED | {
    "loss": _named("squared_error", "poisson", "absolute_error", "huber", "quantile"),
    "delta": _POSITIVE,
    "quantile": _number("a number in (0, 1)", lambda x: 0 < x < 1),
}


def check_parameters(estimator: Any, constraints: Mapping[str, Constraint]) -> None:
    for name, (wanted, holds) in constraints.items():
        if not holds(value := getattr(estimator, name)):
            raise InvalidParameterError(
                f"The {name!r} parameter of {type(estimator).__name__} must be {wanted}, "
                f"not {value!r}."
            )
