"""How a step changes the weights: the settings that `fit` and `Trainer` share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import _checks
from .._data import Array
from .._engine import Bases, Layout, Model, OptimizerSpec, Plateau, State, settings_table
from ..optimizers import Optimizer
from ..schedules import OnPlateau, Schedule, Setting, StepPositions, checked_setting, values_of
from .bounds import Bounds, ParameterBounds, checked_bounds
from .stepper import optimizer_for

# A model remembers when this many schedules began.
_MOST_STARTS = 32


def _precision_name(given: Any) -> str:
    """Returns "int16", "float32" or "float64", from that name or from NumPy's type."""
    name = given if isinstance(given, str) else getattr(given, "__name__", str(given))
    if name not in ("int16", "float32", "float64"):
        raise ValueError(
            f"precision must be 'int16' or the network's own dtype, not {given!r}. "
            "For 8 bits in serving, use net.quantize()."
        )
    return name


@dataclass(kw_only=True)
class UpdateSettings:
    """The checked settings of a step, which `MLP.fit` documents."""

    optimizer: Optimizer
    l1: float = 0.0
    l2: float = 0.0
    weight_decay: Setting = 0.0
    clip_norm: float | None = None
    max_norm: float | None = None
    bounds: Bounds = field(default_factory=dict)
    freeze: Sequence[str] = ()
    rate_factors: Mapping[str, float] = field(default_factory=dict)
    dropout_factor: Setting = 1.0
    precision: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise TypeError(
                "optimizer must be an SGD, Adam, SOAP, BFGS, LBFGS or LevenbergMarquardt, not "
                f"{self.optimizer!r}."
            )
        self.l1 = _checks.number("l1", self.l1, least=0)
        self.l2 = _checks.number("l2", self.l2, least=0)
        self.weight_decay = checked_setting("weight_decay", self.weight_decay, least=0)
        self.dropout_factor = checked_setting(
            "dropout_factor", self.dropout_factor, least=0, most=1
        )
        if self.clip_norm is not None:
            self.clip_norm = _checks.number("clip_norm", self.clip_norm, above=0)
        if self.max_norm is not None:
            self.max_norm = _checks.number("max_norm", self.max_norm, above=0)
        self.bounds = checked_bounds(self.bounds)
        self.freeze = _checks.as_list("freeze", self.freeze)
        if not all(isinstance(name, str) for name in self.freeze):
            raise TypeError(f"freeze must list names such as 'hidden.0', not {self.freeze!r}.")
        factors = self.rate_factors
        if not isinstance(factors, Mapping) or not all(isinstance(x, str) for x in factors):
            raise TypeError(f"rate_factors must be a dict such as {{'hidden': 0.1}}: {factors!r}.")
        self.rate_factors = {
            name: _checks.number(f"rate_factors[{name!r}]", factor, least=0)
            for name, factor in factors.items()
        }
        if self.precision is not None:
            self.precision = _precision_name(self.precision)
        self.rule = self.optimizer._rule
        settings = (
            self.optimizer.lr,
            self.optimizer._momentum,
            self.weight_decay,
            self.dropout_factor,
        )
        self.schedules = [x for x in settings if not isinstance(x, float)]

    def started(self, state: State) -> State:
        """Returns the state, with a first step and epoch for each schedule that is new to it."""
        starts = dict(state.starts or {})
        for schedule in self.schedules:
            if isinstance(schedule, Schedule) and not schedule.needs_total_steps:
                is_new = state.starts is not None and schedule.key not in starts
                now = (state.steps, state.epochs_trained) if is_new else (0, 0)
                starts[schedule.key] = starts.pop(schedule.key, now)
                if is_new and isinstance(schedule, OnPlateau):
                    state = state._replace(plateau=Plateau())
        return state._replace(starts=dict(list(starts.items())[-_MOST_STARTS:]))

    def factors_for(self, layout: Layout) -> tuple[float, ...]:
        """Returns the factor on each parameter's rate, or none if all are 1."""
        if not self.rate_factors:
            return ()
        factors = [1.0] * len(layout.parameters)
        for name in sorted(self.rate_factors, key=len):  # so that the closest name comes last
            for number in layout.numbers_of("rate_factors", name):
                factors[number] = self.rate_factors[name]
        for weight, bias in layout.affines if self.rule.longest_side else ():
            if bias and factors[layout.number_of(weight)] != factors[layout.number_of(bias)]:
                raise ValueError(
                    f"SOAP updates {weight.name} and {bias.name} as one matrix, so rate_factors "
                    "must give them the same factor."
                )
        return tuple(factors)

    @property
    def stores_gradient(self) -> bool:
        """Whether a step needs its whole gradient, and cannot apply each piece as it is summed."""
        return bool(self.clip_norm or self.rule.longest_side)

    def updates_sparsely(self, layout: Layout) -> bool:
        """Whether a step updates only the weights of the inputs and codes in its batch."""
        moves_all = self.l1 or self.l2 or self.weight_decay or self.max_norm or self.bounds
        is_plain = self.rule.name == "sgd" and not moves_all
        return self.rule.is_lazy or (is_plain and layout.is_large)

    def rounds(self, layout: Layout) -> bool:
        """Whether products run on 16-bit integers where that is faster."""
        needed = "float32" if self.precision == "int16" else self.precision or layout.dtype.name
        if needed != layout.dtype.name:
            raise ValueError(
                f"precision={self.precision!r} is for a {needed} network, and this one is "
                f"{layout.dtype}. Leave precision out, or make the network with dtype={needed!r}."
            )
        return self.precision == "int16"

    def bounds_for(self, model: Model) -> ParameterBounds | None:
        """Returns the bounds, if there are any. Refuses those that the model cannot meet."""
        if not self.bounds:
            return None
        return ParameterBounds(self.bounds, model, model.layout.frozen(self.freeze))

    def engine_optimizer(self, model: Model) -> OptimizerSpec:
        state = model.state
        optimizer = optimizer_for(state, self.rule, self.clip_norm, self.max_norm)
        if bounds := self.bounds_for(model):
            optimizer = optimizer._replace(bounds=bounds.flat, ascending=bounds.runs)
        if not self.rule.longest_side:
            return optimizer
        return optimizer._replace(bases=Bases(model.layout, state.slot_kind, optimizer.slots))

    def table(self, positions: StepPositions, gradient_scale: Array | float = 1.0) -> Array:
        """Returns a row of settings for each step in `positions`."""
        return settings_table(
            len(positions.step),
            rate=values_of("lr", self.optimizer.lr, positions),
            momentum=values_of("momentum", self.optimizer._momentum, positions, below=1),
            l1=self.l1,
            l2=self.l2,
            decay=values_of("weight_decay", self.weight_decay, positions),
            gradient_scale=gradient_scale,
            dropout_factor=values_of("dropout_factor", self.dropout_factor, positions, most=1),
        )
