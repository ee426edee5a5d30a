"""Optimizers. Each holds only immutable settings, and the network holds its state."""

from __future__ import annotations

from dataclasses import dataclass

from . import _checks
from ._engine import Rule
from .schedules import Setting, checked_setting

# SOAP would spend many seconds, uninterruptibly, on the eigenvectors of a larger matrix.
_MAX_SIDE = 2048


class Optimizer:
    """The base of all optimizers."""

    lr: Setting

    @property
    def _rule(self) -> Rule:
        raise NotImplementedError

    @property
    def _momentum(self) -> Setting:
        raise NotImplementedError


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent: v = momentum * v - lr * g, then w += v.

    With `nesterov`, w += momentum * v - lr * g instead (Sutskever and others, 2013).
    `lr` and `momentum` may be schedules.
    """

    lr: Setting
    momentum: Setting = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        _checks.set_fields(
            self,
            lr=checked_setting("The learning rate lr", self.lr, above=0),
            momentum=checked_setting("momentum", self.momentum, least=0, below=1),
            nesterov=_checks.flag("nesterov", self.nesterov),
        )
        if self.nesterov and self.momentum == 0:
            raise ValueError("nesterov=True needs a momentum above 0.")

    @property
    def _rule(self) -> Rule:
        return Rule("sgd" if self.momentum == 0 else "nesterov" if self.nesterov else "momentum")

    @property
    def _momentum(self) -> Setting:
        return self.momentum


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015): w -= lr * m / (sqrt(v) + epsilon).

    m and v are moving averages of the gradient and its square, corrected for their start at zero.
    `lr` and `beta1` may be schedules. With `fit`'s `weight_decay`, this is AdamW.

    With `lazy`, a step skips the columns of a sparse X, and the codes of a `CategoryEmbedding`,
    that do not occur in its batch. Their weights and moving averages stay as they are, even under
    penalties and weight decay.
    """

    lr: Setting = 1e-3
    beta1: Setting = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    lazy: bool = False

    def __post_init__(self) -> None:
        _checks.set_fields(
            self,
            lr=checked_setting("The learning rate lr", self.lr, above=0),
            beta1=checked_setting("beta1", self.beta1, least=0, below=1),
            beta2=_checks.number("beta2", self.beta2, least=0, below=1),
            epsilon=_checks.number("epsilon", self.epsilon, above=0),
            lazy=_checks.flag("lazy", self.lazy),
        )

    @property
    def _rule(self) -> Rule:
        return Rule("adam", self.beta2, self.epsilon, is_lazy=self.lazy)

    @property
    def _momentum(self) -> Setting:
        return self.beta1


@dataclass(frozen=True)
class SOAP(Optimizer):
    """SOAP (Vyas and others, 2024): Adam in the eigenbases of each layer's gradients.

    On smooth functions with little noise it needs several times fewer steps than Adam. A side of a
    weight matrix with more than `longest_side` units is not rotated, and other parameters get plain
    Adam. `lr` and `beta1` may be schedules; a `Cosine` that ends at zero works best.
    """

    lr: Setting = 3e-3
    beta1: Setting = 0.95
    beta2: float = 0.95
    epsilon: float = 1e-12
    longest_side: int = 256

    def __post_init__(self) -> None:
        adam = Adam(self.lr, self.beta1, self.beta2, self.epsilon)
        longest = _checks.whole("longest_side", self.longest_side, most=_MAX_SIDE)
        shared = {x: getattr(adam, x) for x in ("lr", "beta1", "beta2", "epsilon")}
        _checks.set_fields(self, **shared, longest_side=longest)

    @property
    def _rule(self) -> Rule:
        return Rule("soap", self.beta2, self.epsilon, longest_side=self.longest_side)

    @property
    def _momentum(self) -> Setting:
        return self.beta1


class FullBatch(Optimizer):
    """The base of the optimizers whose epoch is one step on all the rows."""

    lr = 1.0  # the step length that is tried first

    @property
    def _rule(self) -> Rule:
        return Rule("sgd")

    @property
    def _momentum(self) -> Setting:
        return 0.0


@dataclass(frozen=True)
class BFGS(FullBatch):
    """Self-scaled BFGS (Oren and Luenberger, 1974), which fits a small network most precisely.

    It keeps a number for each pair of parameters, so at most 8,192 parameters may be unfrozen.
    Use it with dtype="float64".
    """


@dataclass(frozen=True)
class LBFGS(FullBatch):
    """Limited-memory BFGS (Liu and Nocedal, 1989), which keeps the last `memory` steps."""

    memory: int = 30

    def __post_init__(self) -> None:
        _checks.set_fields(self, memory=_checks.whole("memory", self.memory, most=10_000))


@dataclass(frozen=True)
class LevenbergMarquardt(FullBatch):
    """Damped Gauss-Newton steps (Levenberg, 1944; Marquardt, 1963) with geodesic acceleration.

    It fits a small, smooth network in the fewest steps. The parameters that train, or else the rows
    times the outputs, may number at most 8,192. Use it with dtype="float64".

    With `bayesian`, it also sets the penalties and the noise by the evidence (MacKay, 1992), so it
    needs no validation rows and no `l2`. Each input's weights have a penalty of their own.
    """

    bayesian: bool = False

    def __post_init__(self) -> None:
        _checks.set_fields(self, bayesian=_checks.flag("bayesian", self.bayesian))
