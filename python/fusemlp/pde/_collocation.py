"""Fits a network to the terms at chosen points, by rounds of Levenberg-Marquardt steps."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from ..least_squares import LeastSquares, Residuals
from ..network import MLP
from ._expressions import Array
from ._networks import copy_of, rms, unit_sizes
from ._problem import DifferentialProblem, ResidualTerm
from ._sampling import is_noise, measure, places_between, volumes

# Each round picks its points from this many times as many fresh ones.
_POOL = 5
_POINTS_PER_PARAMETER = 1.6
# A result is checked on this many times as many, since a narrow feature can lie between the others.
_LARGE_POOL, _MOST_POINTS = 100, 2**18
_KEPT_SHARE, _BETWEEN_SHARE = 0.55, 0.1
# Noisy data are weighted so that their residual counts as this much, which leaves the equations
# in force. A noise of 1% then has a weight of 1e-6.
_NOISE_LEVEL = 1e-5


class Collocation:
    """A network and constants, with the points and the weight of each term."""

    def __init__(self, problem: DifferentialProblem, net: MLP, rng: np.random.Generator) -> None:
        self.problem, self.net, self.constants, self.rng = problem, net, problem.guesses, rng
        self.terms = terms = problem.terms
        self._densities = np.ones(len(terms))  # multiply the terms' numbers of points
        self._pool = _POOL
        # It multiplies the residuals at some points, in the cost but not in the measurements.
        self.emphasis: Callable[[Array], Array] = lambda points: np.ones(len(points))
        # Each term's residuals are divided by its unit. Only noisy data have a weight under 1.
        self.units, self.weights = np.ones(len(terms)), np.ones(len(terms))
        self.is_noisy = np.zeros(len(terms), bool)
        self.points = [x.draw(n, rng) for x, n in zip(terms, self._counts(), strict=True)]
        for term, points in zip(terms, self.points, strict=True):
            if len(bad := points[~np.isfinite(term.residuals(net, points, self.constants))]):
                place = dict(zip(problem.domain.variables, bad[0].tolist(), strict=False))
                raise FloatingPointError(f"{term.expression.name} is not finite at {place}.")
        self._size_constants()
        self._balance(self.solver(self.weights))
        self.resample()

    @property
    def scale(self) -> Array:
        """The unit of each of the network's outputs."""
        ones = np.ones(len(self.problem.functions))
        return self.net.state_dict().get("scaling.target_scale", ones)

    @property
    def residual(self) -> float:
        """The length of the terms' scaled residuals on fresh points, without noisy data."""
        return float(np.linalg.norm((self.misfits / self.units)[~self.is_noisy]))

    def copy(self) -> Collocation:
        """Returns a copy that later rounds leave as it is."""
        other = copy.copy(self)
        other.net, other.is_noisy = copy_of(self.net, {}), self.is_noisy.copy()
        return other

    def move_to(self, problem: DifferentialProblem) -> None:
        """Goes on with the same terms on a larger domain."""
        self.problem, self.terms = problem, problem.terms
        self.resample()

    def is_better_than(self, later: Collocation) -> bool:
        """Compares the residuals on fresh points, in the later one's units."""
        own, other = (np.square(x.misfits / later.units) for x in (self, later))
        # The residuals of noisy data rise a little as the equations take over from them.
        counted = ~later.is_noisy | (own > 4 * other) | (other > 4 * own)
        return bool(own[counted].sum() < other[counted].sum())

    def values(self, X: Array) -> Array:
        return self.net.predict(X).reshape(len(X), -1)

    def _counts(self) -> Array:
        """Returns the number of points for each term."""
        parameters = sum(x.size for x in self.net.parameters.values())
        inner = _POINTS_PER_PARAMETER * parameters / len(self.problem.equations) ** 0.5
        shares = np.array([x.dimensions for x in self.terms]) / len(self.problem.domain.variables)
        counts = np.where(shares == 1, inner, np.minimum(2 * inner**shares, inner / 6).clip(32))
        return np.maximum(counts * self._densities, [x.rows for x in self.terms]).astype(int)

    def add_points(self) -> None:
        """Gives more points to the terms that are much larger on fresh points than on their own."""
        growth = [1.15 if x in self.problem.equations else 1.4 for x in self.terms]
        most = [3 if x in self.problem.equations else 6 for x in self.terms]
        self._densities = np.minimum(self._densities * np.power(growth, self._is_overfit), most)

    def factors(self) -> list[Array]:
        """Returns what each term's residuals are multiplied by.

        An equation's points are weighted by the volume around each. Its cost is then an integral,
        which keeps errors that would add up over the domain small.
        """
        factors = [self.emphasis(x) for x in self.points]
        for i, X in enumerate(self.points[: len(self.problem.equations)]):
            factors[i] *= np.sqrt(volumes(self.terms[i], X))
        return [x / unit for x, unit in zip(factors, self.units, strict=True)]

    def solver(self, weights: Array) -> LeastSquares:
        parts = zip(self.terms, self.points, self.factors(), weights, strict=True)
        terms = [_residuals(*part, self.constant_sizes) for part in parts]
        return LeastSquares(self.net, terms, constants=list(self.constants / self.constant_sizes))

    def _size_constants(self) -> None:
        """A constant's size is its value, or near zero the least of its guess and what matters."""
        effects, scale = np.zeros(len(self.constants)), self.scale
        for term, points in zip(self.terms, self.points, strict=True) if len(effects) else ():
            unknowns = term.unknowns(self.net, points)
            by_unknowns, by_constants = term.expression.slopes(points, unknowns, self.constants)
            sizes = unit_sizes(term) * scale[[x.output for x in term.expression.unknowns]]
            effects = np.maximum(effects, rms(by_constants) / (rms(by_unknowns) @ sizes or np.inf))
        pairs = zip(abs(self.problem.guesses), effects, strict=True)
        floors = [min(guess or np.inf, 1 / x) if x else guess or 1 for guess, x in pairs]
        self.constant_sizes = np.maximum(abs(self.constants), floors)

    def _balance(self, solver: LeastSquares) -> None:
        """Gives the terms gradients of one length by the parameters."""
        pairs = zip(solver.sensitivities(), self.points, strict=True)
        lengths = np.array([rms(x / self.emphasis(at)) for x, at in pairs]) / np.sqrt(self.weights)
        self.units = self.units * np.where(lengths > 0, lengths, 1)

    def resample(self, importances: list[Array] | None = None) -> None:
        """Measures the terms on fresh points, and picks the next points.

        Those are the most important old ones, some between them, and some of the fresh ones.
        """
        misfits, trained, points = [], [], []
        for i, (term, count) in enumerate(zip(self.terms, self._counts(), strict=True)):
            old, kept = self.points[i], self.points[i][:0]
            pool = term.draw(self._pool * count, self.rng)
            fresh, density, misfit = measure(term, self.net, pool, self.constants)
            misfits.append(misfit)
            trained.append(rms(term.residuals(self.net, old, self.constants)))
            if term.dimensions and importances:
                kept = old[np.argsort(-importances[i])[: int(_KEPT_SHARE * count)]]
                if term in self.problem.equations:
                    between = places_between(term, self.net, old, self.constants, self.rng)
                    kept = np.vstack([kept, between[: int(_BETWEEN_SHARE * count)]])
                kept = kept[np.isfinite(term.residuals(self.net, kept, self.constants))]
            if term.dimensions:
                # Any first part of the fresh points is even, so each place takes a part that is as
                # long as its density calls for.
                order = np.argsort(np.arange(1, len(fresh) + 1) / density)
                fresh = np.vstack([kept, fresh[order[: count - len(kept)]]])
            points.append(fresh if len(fresh) >= len(old) / 2 else old)
        self.misfits, self.points = np.array(misfits), points
        matters = self.misfits / self.units > 0.3 * self.residual
        self._is_overfit = matters & (self.misfits > 2 * np.array(trained))

    def verify(self) -> bool:
        """Measures the terms on far more points, and tells whether the residual holds there."""
        before, rng = self.residual, np.random.default_rng(0)
        sizes = np.minimum(_LARGE_POOL * self._counts(), _MOST_POINTS)
        found = [
            measure(term, self.net, term.draw(size, rng), self.constants)[2]
            for term, size in zip(self.terms, sizes, strict=True)
        ]
        self.misfits = np.maximum(self.misfits, found)
        return self.residual <= 3 * before

    def sample_densely(self) -> None:
        """Picks the points of later rounds from about as many as `verify` uses."""
        self._pool = max(min(_LARGE_POOL, _MOST_POINTS // self._counts().max()), _POOL)

    def run_round(self, steps: int, has_time: Callable[[], bool]) -> None:
        solver = self.solver(self.weights)
        for _ in range(steps):
            if not (has_time() and solver.step()):
                break
        self.constants = solver.constants * self.constant_sizes
        self._balance(solver)
        self._size_constants()
        before = self.misfits
        self.resample(solver.leverages(penalty=solver.cost))
        self._weigh_data(self.misfits > 0.7 * before)

    def _weigh_data(self, has_stalled: Array) -> None:
        """Moves the weights of noisy data towards the inverse of their variance."""
        for i, term in enumerate(self.terms):
            if term.has_data and (self.is_noisy[i] or has_stalled[i]):
                self.is_noisy[i] = is_noise(term, self.net, self.points[i], self.constants)
        rows = self.is_noisy * [len(x) for x in self.points]
        level = max(_NOISE_LEVEL**2 / max(rows.sum(), 1), self.residual**2 / 20)
        variances = np.maximum((self.misfits / self.units) ** 2, 1e-30)
        wanted = np.where(self.is_noisy, np.minimum(level * rows / variances, 1), 1)
        self.weights = np.clip(wanted, self.weights / 30, self.weights * 30)


def _residuals(
    term: ResidualTerm, points: Array, factors: Array, weight: float, sizes: Array
) -> Residuals:
    """Returns a term for the solver, whose constants are in units of `sizes`."""
    expression = term.expression

    def function(values: Array, constants: Array) -> Array:
        return expression.residuals(points, values[expression.places], constants * sizes) * factors

    def slopes(values: Array, constants: Array) -> Any:
        found = expression.slopes(points, values[expression.places], constants * sizes)
        by_values = np.zeros(values.shape)
        by_values[expression.places] = found[0] * factors[:, None]
        return by_values, found[1] * sizes * factors[:, None]

    X = term.inputs(points)
    return Residuals(X, function, slopes, derivatives=expression.derivatives, weight=weight)
