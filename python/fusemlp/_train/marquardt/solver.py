"""Levenberg-Marquardt steps with geodesic acceleration (Transtrum and Sethna, 2012)."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._data import Array
from ..._engine import Curvature, MarquardtState, Model, cores
from ...errors import DivergenceError
from . import restart
from .evidence import Evidence, Posterior, factorize_prior
from .jacobian import ResidualJacobian, trained_numbers
from .systems import Influence, ParameterSystem, RowSystem, System
from .terms import Measured, Term

# The matrix and its factor then take 1 GiB.
MAX_SIDE = 8192
# The damping starts at this share of the mean of the diagonal of J'J.
_FIRST_DAMPING = 1e-2
_LEAST_DAMPING, _MOST_TRIES = 1e-100, 50
# The second difference is over this share of a step. A step whose acceleration is longer than
# that many steps fails, in the first few tries.
_PROBE, _MOST_ACCELERATION, _CURVED_TRIES = 0.1, 1.4, 3
# A step that gains less than this share of the prediction is corrected, until a correction adds
# less than that share to its gain.
_GOOD_SHARE, _LEAST_CORRECTION = 0.75, 0.03
# A correction reads J once, and J'J costs as much for about each 20 parameters. The limit ignores
# the rows, so that a row of weight 2 gives the steps that two rows do.
_PARAMETERS_FOR_A_CORRECTION, _MOST_CORRECTIONS = 48, 8
# The evidence sets the penalties from this step on, at this period.
_FIRST_UPDATE, _UPDATE_PERIOD = 10, 4
# A Bayesian fit has converged only if no variance or precision moves by this share.
_SETTLED = 1e-3
# Without a prior, leverages are found with a penalty of this share of the first damping.
_LEAST_PENALTY = 1e-8
# Rounding would swamp a given penalty below this share of the trace of J'J.
_ROUNDING_SHARE = 1e-13


class Iterate(NamedTuple):
    """The parameters that train and then the constants, in float64, with the terms there."""

    parameters: Array
    parts: list[Measured]
    costs: Array  # of each noise group


def check_size(rows: int, parameters: int) -> None:
    if min(rows, parameters) > MAX_SIDE:
        raise ValueError(
            f"Levenberg-Marquardt takes at most {MAX_SIDE:,} parameters or else {MAX_SIDE:,} "
            f"residuals, and this problem has {parameters:,} and {rows:,}. Use a smaller network, "
            "LBFGS or SOAP."
        )


class MarquardtSolver:
    """Minimizes the terms' costs plus l2 times the squared weights, from the model's parameters.

    It tries other parameters in the model, which must therefore be a copy of the user's.
    """

    deadline = math.inf  # at which it gives up a second start

    def __init__(
        self,
        model: Model,
        terms: Sequence[Term],
        curvature: Curvature,
        l2: float,
        is_bayesian: bool,
        constants: Array,
    ) -> None:
        layout, frozen = model.layout, curvature.frozen
        self._model, self._terms, self._frozen = model, terms, frozen
        numbers, places = trained_numbers(layout, frozen), np.arange(layout.size)
        trained = [layout.parameters[x] for x in numbers]
        self.indices = np.concatenate([x.view(places).ravel() for x in trained])
        self._count = count = len(self.indices)
        check_size(sum(x.rows for x in terms), count + len(constants))
        self._jacobian = jacobian = ResidualJacobian(model, terms, frozen, (count, len(constants)))
        is_tall = jacobian.rows >= jacobian.columns
        self._system: System = ParameterSystem(jacobian) if is_tall else RowSystem(jacobian)
        groups = [x.groups for x in terms]
        firsts = np.cumsum([0, *groups])
        self._group_of = np.concatenate([x.group_of + firsts[i] for i, x in enumerate(terms)])
        self._plain_weights = self._weights = np.repeat([x.weight for x in terms], groups)
        is_weight = [np.full(math.prod(x.shape), x.tensor.is_weight) for x in trained]
        self._penalties = 2 * l2 * np.concatenate([*is_weight, np.zeros(len(constants))])
        self._loaded: Iterate | None = None  # whose Jacobian the system has
        self._in_model: Array | None = None
        with self._working():
            self.point = self._at(np.append(model.parameters[self.indices], constants))
        if not np.isfinite(self.point.costs).all():
            raise DivergenceError("the first cost is NaN or infinite")
        self.state = curvature.marquardt or MarquardtState()
        self._evidence, self._numbers = None, numbers
        if is_bayesian:
            self._evidence = Evidence(layout, numbers, terms, self._group_of)
            self._take(self._evidence.resumed(self.state, self.cost))
        elif self.state.variances:
            self.state = MarquardtState()

    @property
    def curvature(self) -> Curvature:
        return Curvature(self._frozen, marquardt=self.state)

    @property
    def cost(self) -> float:
        """The sum of the terms' mean costs."""
        return float(self.point.costs @ self._plain_weights)

    @property
    def length(self) -> float:
        """What a history records as the rate."""
        return self.state.damping

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with cores.one_blas_thread(), np.errstate(all="ignore"):
            yield

    def _set(self, parameters: Array) -> Array:
        """Gives the model those parameters, and returns the constants among them."""
        if parameters is not self._in_model:
            self._model.parameters[self.indices] = parameters[: self._count]
            self._model.note_change()
            self._in_model = parameters
        constants = parameters[self._count :]
        constants.flags.writeable = False
        return constants

    def _at(self, parameters: Array) -> Iterate:
        """Evaluates the nearest point in the model's dtype."""
        constants = self._set(parameters)
        if self._model.layout.dtype != np.float64:
            parameters[: self._count] = self._model.parameters[self.indices]
        parts = [term.measure(constants) for term in self._terms]
        return Iterate(parameters, parts, np.concatenate([x.costs for x in parts]))

    def _value(self, point: Iterate) -> float:
        return float(point.costs @ self._weights + self._penalties @ point.parameters**2 / 2)

    def _take(self, state: MarquardtState) -> None:
        """Takes a state with other variances and precisions."""
        assert self._evidence is not None
        weights, self._penalties = self._evidence.weights(state)
        if not np.array_equal(weights, self._weights):
            self._loaded = None
        self._weights, self.state = weights, state

    def _linearize(self) -> None:
        point = self.point
        constants = self._set(point.parameters)
        if self._loaded is not point:
            self._loaded, pairs = None, zip(self._terms, point.parts, strict=True)
            self._slopes = [term.slopes(part, constants) for term, part in pairs]
            self._scales = np.sqrt(self._weights)[self._group_of]
            self._residuals = self._scales * np.concatenate([x.residuals for x in point.parts])
            self._jacobian.move_to(self._slopes, self._scales)
            self._system.load(self._residuals)
            self._loaded = point

    def _first_damping(self) -> float:
        self._linearize()
        size = float(self._jacobian.squared_rows().sum()) / self._jacobian.columns
        if not math.isfinite(size):
            raise DivergenceError("a derivative of the residuals is NaN or infinite")
        return _FIRST_DAMPING * size or 1.0

    def _residuals_near(self, near: Iterate) -> Array:
        """Returns the residuals at another point, and leaves the Jacobian ready for use."""
        if not self._jacobian.is_whole:
            self._set(self.point.parameters)
        parts = zip(self._terms, self.point.parts, self._slopes, near.parts, strict=True)
        return self._scales * np.concatenate(
            [term.residuals_near(x, y, z) for term, x, y, z in parts]
        )

    def _acceleration(self, direction: Array, change: Array) -> Array:
        """Returns the second-order correction to a step whose first-order `change` is J d."""
        near = self._residuals_near(self._at(self.point.parameters + _PROBE * direction))
        bend = ((near - self._residuals) / _PROBE - change) * (2 / _PROBE)
        return self._system.step(np.zeros_like(direction), bend)

    def _corrected(self, found: Iterate, damping: float, value: float, gain: float) -> Iterate:
        """Improves a step that was to lower the objective's `value` by `gain`, and fell short.

        Each correction solves the damped problem again with the residuals at the step's end, and
        with the Jacobian and the factorisation from its start. This is the chord method. It does
        not pay in a Bayesian fit, whose objective changes every few steps.
        """
        start, lowest = self.point.parameters, self._value(found)
        if self._evidence or not -math.inf < value - lowest < _GOOD_SHARE * abs(gain):
            return found
        for _ in range(min(len(start) // _PARAMETERS_FOR_A_CORRECTION, _MOST_CORRECTIONS)):
            pull = self._penalties * found.parameters + damping * (found.parameters - start)
            correction = self._system.step(pull, self._residuals_near(found))
            moved = self._at(found.parameters + correction)
            if not (lower := self._value(moved)) < lowest:
                break
            found, last, lowest = moved, lowest, lower
            if last - lower < _LEAST_CORRECTION * abs(value - lower):
                break
        return found

    def _descend(self, damping: float) -> bool:
        """Raises the damping from that value until a step lowers the objective, and takes it."""
        start, system = self.point.parameters, self._system
        value, pull = self._value(self.point), self._penalties * start
        for failures in range(_MOST_TRIES):
            self._linearize()
            if system.factorize(self._penalties + damping):
                direction = system.step(pull)
                change, length = self._jacobian.times(direction), direction @ direction
                # This is what the linear model predicts that the objective loses.
                gain = (damping * length - self._residuals @ change - pull @ direction) / 2
                if abs(gain) <= 2**-53 * abs(value):
                    return False
                bend = self._acceleration(direction, change)
                steps = [direction + bend / 2] * bool(bend @ bend < _MOST_ACCELERATION**2 * length)
                # At a kink, or near the limit of precision, the second difference means nothing.
                for step in steps + [direction] * (failures >= _CURVED_TRIES):
                    found = self._corrected(self._at(start + step), damping, value, gain)
                    if (lower := self._value(found)) < value:
                        share = min((value - lower) / abs(gain), 1)
                        damping *= max(1 - (2 * share - 1) ** 3, 1 / 3)  # Nielsen (1999)
                        self.point = found
                        self.state = self.state._replace(damping=max(damping, _LEAST_DAMPING))
                        return True
                    if np.array_equal(found.parameters, start):
                        return False
            damping *= 2 if failures <= _CURVED_TRIES else 8
        return False

    def _influence(self) -> Influence:
        self._linearize()
        factorize_prior(self._system, self._penalties)
        return self._system.influence()

    def _squares(self) -> Array:
        """Returns half the sum of the squared residuals of each noise group."""
        residuals = np.concatenate([x.residuals for x in self.point.parts])
        return np.bincount(self._group_of, residuals**2) / 2

    def _log_evidence(self, influence: Influence) -> float:
        assert self._evidence is not None
        point = self.point
        costs = point.costs, self._squares()
        return self._evidence.logarithm(self.state, point.parameters, *costs, influence)

    def _update_penalties(self, influence: Influence) -> bool:
        """Returns whether they have moved by more than a little."""
        assert self._evidence is not None
        old = self.state
        new = self._evidence.updated(old, self.point.parameters, self._squares(), influence)
        self._take(new)
        ratios = np.divide(new.variances + new.precisions, old.variances + old.precisions)
        return bool(abs(ratios - 1).max() > _SETTLED)

    def _move(self) -> bool:
        """Descends. A damping from other data, or from a narrow valley, may be far off."""
        damping = self.state.damping
        return bool(damping and self._descend(damping)) or self._descend(self._first_damping())

    def _restarts(self, influence: Influence) -> bool:
        """Tries a second start once, if the fit has collapsed. Returns whether it has tried."""
        layout, evidence, count = self._model.layout, self._evidence, influence.shares.sum()
        assert evidence is not None
        unexplained = evidence.unexplained(self.state)
        if self.state.has_restarted or not restart.has_collapsed(
            layout, self._jacobian.rows, count, unexplained
        ):
            return False
        best = self._log_evidence(influence) + restart.LEAST_GAIN
        kept = point, state = self.point, self.state._replace(has_restarted=True)
        try:
            self.point = self._at(restart.fresh_parameters(layout, self._numbers, point.parameters))
            self._take(restart.weakened(evidence.first_state()))
            for step in range(-restart.CLOSE_STEPS, restart.BAYESIAN_STEPS):
                if time.monotonic() > self.deadline:
                    break
                if step >= 0 and step % _UPDATE_PERIOD == 0:
                    if (found := self._log_evidence(influence := self._influence())) > best:
                        own = self.state._replace(steps=state.steps, has_restarted=True)
                        best, kept = found, (self.point, own)
                    self._update_penalties(influence)
                self._move()
        finally:
            self.point = kept[0]
            self._take(kept[1])
        return True

    def _bayesian_step(self) -> bool:
        steps = self.state.steps
        if steps >= _FIRST_UPDATE and (steps - _FIRST_UPDATE) % _UPDATE_PERIOD == 0:
            influence = self._influence()
            if steps >= restart.FIRST_CHECK and self._restarts(influence):
                return True
            self._update_penalties(influence)
        if self._move():
            return True
        return self._restarts(influence := self._influence()) or self._update_penalties(influence)

    def step(self) -> bool:
        """Takes a step. Returns False, with nothing changed, if the solver has converged."""
        before = self.state
        with self._working():
            has_moved = self._bayesian_step() if self._evidence else self._move()
        if has_moved:
            self.state = self.state._replace(steps=before.steps + 1, cost=self.cost)
        elif self._evidence:
            self._take(before)
        return has_moved

    def run(self, steps: int, deadline: float) -> bool:
        """Takes up to that many steps, and leaves the result in the model, unless time runs out."""
        self.deadline = deadline
        for _ in range(steps):
            if time.monotonic() > deadline:
                return False
            if not self.step():
                break
        self._set(self.point.parameters)
        return True

    def sensitivities(self) -> list[Array]:
        """Returns the length of each residual's gradient by the parameters, term by term."""
        with self._working():
            self._linearize()
            lengths = np.sqrt(self._jacobian.squared_rows()) / self._scales
        return np.split(lengths, self._jacobian.ends[1:-1])

    def leverages(self, penalty: float | None = None) -> list[Array]:
        """Returns the share by which the fit follows each residual's target, term by term.

        A `penalty` is added to those of the fit, on the diagonal of J'J.
        """
        with self._working():
            self._linearize()
            if penalty is None:
                added = 0 if self._evidence else _LEAST_PENALTY * self._first_damping()
            else:
                trace = float(self._jacobian.squared_rows().sum())
                added = max(penalty, _ROUNDING_SHARE * trace, 1e-300)
            factorize_prior(self._system, self._penalties + added)
            shares = np.clip(self._system.influence().leverages(), 0, 1 - 1e-12)
        return np.split(shares, self._jacobian.ends[1:-1])

    def jacobian(self) -> Array:
        with self._working():
            self._linearize()
            return np.concatenate([block.copy() for _, block in self._jacobian.blocks()])

    def posterior(self) -> Posterior:
        assert self._evidence is not None
        point, state = self.point, self.state

        def covariance_root() -> Array:
            if self.point is not point or self.state is not state:
                raise RuntimeError("The solver has taken a step since it gave this posterior.")
            check_size(self._jacobian.columns, self._jacobian.columns)
            with self._working():
                self._linearize()
                (system := ParameterSystem(self._jacobian)).load(self._residuals)
                factorize_prior(system, self._penalties)
                return system.inverse_factor() * state.variances[0] ** 0.5

        with self._working():
            influence = self._influence()
            log_evidence = self._log_evidence(influence)
            return self._evidence.posterior(state, log_evidence, influence, covariance_root)
