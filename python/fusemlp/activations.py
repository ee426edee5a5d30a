"""The activations that have a setting. All other activations are given by name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from . import _checks
from ._engine import loader


@dataclass(frozen=True)
class LeakyReLU:
    """max(0, z) + slope * min(0, z), with a fixed slope."""

    name: ClassVar[str] = "leaky_relu"
    slope: float = 0.01

    def __post_init__(self) -> None:
        _checks.set_fields(self, slope=_checks.number("slope", self.slope))


@dataclass(frozen=True)
class PReLU:
    """max(0, z) + a * min(0, z), where each unit learns its own a, starting at `slope`.

    He, Zhang, Ren and Sun (2015).
    """

    name: ClassVar[str] = "prelu"
    slope: float = 0.25

    def __post_init__(self) -> None:
        _checks.set_fields(self, slope=_checks.number("slope", self.slope))


@dataclass(frozen=True)
class ELU:
    """z above zero and alpha * (exp(z) - 1) below. Clevert, Unterthiner and Hochreiter (2016)."""

    name: ClassVar[str] = "elu"
    alpha: float = 1.0

    def __post_init__(self) -> None:
        _checks.set_fields(self, alpha=_checks.number("alpha", self.alpha))


ActivationLike: TypeAlias = str | LeakyReLU | PReLU | ELU

NAMES = (*loader.native.activations, "prelu", "softmax")
_WITH_DEFAULT_SETTING: dict[str, ActivationLike] = {
    kind.name: kind() for kind in (LeakyReLU, PReLU, ELU)
}


def name_and_setting(activation: ActivationLike) -> tuple[str, float]:
    """Returns the activation's name and its slope or alpha, which is 0 if it has neither."""
    if isinstance(activation, str):
        activation = _WITH_DEFAULT_SETTING.get(activation, activation)
    if isinstance(activation, ELU):
        return activation.name, activation.alpha
    if isinstance(activation, LeakyReLU | PReLU):
        return activation.name, activation.slope
    if not isinstance(activation, str) or activation not in NAMES:
        raise ValueError(f"Unknown activation {activation!r}. Choose from {', '.join(NAMES)}.")
    return activation, 0.0
