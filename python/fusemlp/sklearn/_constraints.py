"""The values that each constructor parameter may have."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .. import _checks
from ..activations import ELU, NAMES, LeakyReLU, PReLU


class InvalidParameterError(ValueError, TypeError):
    """A parameter is not valid. As in scikit-learn, this is a ValueError and a TypeError."""


class Constraint(NamedTuple):
    description: str
    holds: Callable[[Any], bool]


def _either(*options: Constraint) -> Constraint:
    return Constraint(
        " or ".join(option.description for option in options),
        lambda value: any(option.holds(value) for option in options),
    )


def _named(*names: str) -> Constraint:
    description = repr(names[0]) if len(names) == 1 else f"one of {', '.join(map(repr, names))}"
    return Constraint(description, lambda value: isinstance(value, str) and value in names)


def _instance(description: str, *kinds: type) -> Constraint:
    return Constraint(description, lambda value: isinstance(value, kinds))


def _passing(description: str, check: Callable[..., Any], **bounds: float) -> Constraint:
    def holds(value: Any) -> bool:
        try:
            check("", value, **bounds)
        except (TypeError, ValueError):
            return False
        return True

    return Constraint(description, holds)


def _are_widths(value: Any) -> bool:
    if isinstance(value, str | Mapping) or not hasattr(value, "__len__"):
        return False
    return getattr(value, "ndim", 1) == 1 and all(map(_COUNT.holds, value))


def _is_float_type(value: Any) -> bool:
    try:
        return np.dtype(value) in (np.float32, np.float64)
    except (TypeError, ValueError):
        return False


_NONE = _instance("None", type(None))
_FLAG = _passing("True or False", _checks.flag)
_COUNT = _passing("a whole number > 0", _checks.whole, most=math.inf)
_POSITIVE = _passing("a finite number above 0", _checks.number, above=0)
_NOT_NEGATIVE = _passing("a finite number of at least 0", _checks.number, least=0)
_FRACTION = _passing("a number in [0, 1)", _checks.number, least=0, below=1)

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
        _passing("a whole number in [0, 2**32)", _checks.whole, least=0, most=2**32 - 1),
        _instance("a numpy.random.RandomState", np.random.RandomState),
    ),
    "tol": _NOT_NEGATIVE,
    "verbose": _either(_FLAG, _passing("a whole number of at least 0", _checks.whole, least=0)),
    "warm_start": _FLAG,
    "momentum": _passing("a number in [0, 1]", _checks.number, least=0, most=1),
    "nesterovs_momentum": _FLAG,
    "early_stopping": _FLAG,
    "validation_fraction": _FRACTION,
    "beta_1": _FRACTION,
    "beta_2": _FRACTION,
    "epsilon": _POSITIVE,
    "n_iter_no_change": _either(
        _COUNT, Constraint("infinity", lambda x: isinstance(x, Real) and x == math.inf)
    ),
    "max_fun": _COUNT,
    "dropout": _FRACTION,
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
    "quantile": _passing("a number in (0, 1)", _checks.number, above=0, below=1),
}
SURROGATE = {
    "n_jobs": _either(_NONE, _COUNT, _passing("one < 0", _checks.whole, least=-math.inf, most=-1)),
    "random_state": _SHARED["random_state"],
}


def check_parameters(estimator: Any, constraints: Mapping[str, Constraint]) -> None:
    for name, (description, holds) in constraints.items():
        if not holds(value := getattr(estimator, name)):
            raise InvalidParameterError(
                f"The {name!r} parameter of {type(estimator).__name__} must be {description}, "
                f"not {value!r}."
            )
