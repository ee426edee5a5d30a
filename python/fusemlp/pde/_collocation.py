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

# Each round picks its points from this many times as many fresh ones.
_POOL = 5
# Noisy data are weighted so that their residual counts as this much, which leaves the equations
# in force. A noise of 1% then has a weight of 1e-6.
_NOISE_LEVEL = 1e-5


class Collocation:
    """A network and constants, with the points and the weight of each term."""

    def __init__(self, problem: DifferentialProblem, net: MLP, rng: np.random.Generator) -> None:
        self.problem, self.net, self.constants, self.rng = problem, net, problem.guesses, rng
        self.terms = terms = problem.terms
        self.density = 1.6  # the equations' points, for each parameter
        # Each term's residuals are divided by its unit. Only noisy data have a weight under 1.
        self.units, self.weights = np.ones(len(terms)), np.ones(len(terms))
        self.is_noisy = np.zeros(len(terms), bool)
        self.points = [x.draw(self._count(x), rng) for x in terms]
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

    def is_better_than(self, later: Collocation) -> bool:
        """Compares the residuals on fresh points, in the later one's units."""
        own, other = (np.square(x.misfits / later.units) for x in (self, later))
        # The residuals of noisy data rise a little as the equations take over from them.
        counted = ~later.is_noisy | (own > 4 * other) | (other > 4 * own)
        return bool(own[counted].sum() < other[counted].sum())

    def values(self, X: Array) -> Array:
        return self.net.predict(X).reshape(len(X), -1)

    def _count(self, term: ResidualTerm) -> int:
        """Returns the number of points for a term."""
        parameters = sum(x.size for x in self.net.parameters.values())
        inner = self.density * parameters / len(self.problem.equations) ** 0.5
        share = term.dimensions / len(self.problem.domain.variables)
        return int(inner if share == 1 else max(min(2 * inner**share, inner / 6), 32, term.rows))

    def solver(self, weights: Array) -> LeastSquares:
        parts = zip(self.terms, self.points, self.units, weights, strict=True)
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
        lengths = np.array([rms(x) for x in solver.sensitivities()]) / np.sqrt(self.weights)
        self.units = self.units * np.where(lengths > 0, lengths, 1)

    def resample(self) -> None:
        """Measures the terms on fresh points, and picks the next points from among those."""
        misfits, trained, points = [], [], []
        for term, old in zip(self.terms, self.points, strict=True):
            count = self._count(term)
            pool = term.draw(_POOL * count, self.rng)
            unknowns = term.unknowns(self.net, pool)
            residuals = term.expression.residuals(pool, unknowns, self.constants)
            trained.append(rms(term.residuals(self.net, old, self.constants)))
            # An expression such as sqrt(u) may be undefined in a sliver where u is nearly zero.
            is_finite = np.isfinite(residuals)
            misfits.append(rms(residuals[is_finite]) if is_finite.mean() > 0.99 else np.inf)
            pool, unknowns, residuals = pool[is_finite], unknowns[is_finite], residuals[is_finite]
            if term.dimensions and len(pool) > count:
                slopes = term.expression.slopes(pool, unknowns, self.constants)[0]
                activity = abs(slopes * (unknowns - unknowns.mean(axis=0))).sum(axis=1)
                density = 1 + _shares(abs(residuals)) + 0.5 * _shares(activity)
                # Any first part of the pool is even, so each place takes a part of its own length.
                pool = pool[np.argsort(np.arange(1, len(pool) + 1) / density)[:count]]
            points.append(pool if len(pool) else old)
        self.misfits, self.points = np.array(misfits), points
        self.is_overfit = rms(self.misfits / self.units) > 2 * rms(trained / self.units)

    def run_round(self, steps: int, has_time: Callable[[], bool]) -> None:
        solver = self.solver(self.weights)
        for _ in range(steps):
            if not (has_time() and solver.step()):
                break
        self.constants = solver.constants * self.constant_sizes
        self._balance(solver)
        self._size_constants()
        before = self.misfits
        self.resample()
        self._weigh_data(self.misfits > 0.7 * before)

    def _weigh_data(self, has_stalled: Array) -> None:
        """Moves the weights of noisy data towards the inverse of their variance."""
        for i, term in enumerate(self.terms):
            if term.has_data:
                self.is_noisy[i] = (self.is_noisy[i] or has_stalled[i]) and self._is_noise(i)
        rows = self.is_noisy * [len(x) for x in self.points]
        level = max(_NOISE_LEVEL**2 / max(rows.sum(), 1), self.residual**2 / 20)
        variances = np.maximum((self.misfits / self.units) ** 2, 1e-30)
        wanted = np.where(self.is_noisy, np.minimum(level * rows / variances, 1), 1)
        self.weights = np.clip(wanted, self.weights / 30, self.weights * 30)

    def _is_noise(self, number: int) -> bool:
        """Tells whether residuals are small beside the signal, and unlike their neighbours'."""
        from scipy.spatial import KDTree

        term, points = self.terms[number], self.points[number]
        if (rows := len(points)) < len(self.constants) + 4:
            return False
        unknowns = term.unknowns(self.net, points)
        found = term.expression.residuals(points, unknowns, self.constants)
        signal = (term.expression.slopes(points, unknowns, self.constants)[0] * unknowns).sum(
            axis=1
        )
        X = term.inputs(points)[:, 0] / self.problem.domain.radius
        pairs = KDTree(X).query(X, 2)[1]
        nearest = np.where(pairs[:, 0] == np.arange(rows), pairs[:, 1], pairs[:, 0])
        is_white = found @ found[nearest] <= min(0.05 + 4 / rows**0.5, 0.7) * (found @ found)
        return bool(is_white and rms(found) < min(rows**0.5 / 10, 1) * signal.std())


def _shares(values: Array) -> Array:
    return values / (values.mean() or 1)


def _residuals(
    term: ResidualTerm, points: Array, unit: float, weight: float, sizes: Array
) -> Residuals:
    """Returns a term for the solver, whose constants are in units of `sizes`."""
    expression = term.expression

    def function(values: Array, constants: Array) -> Array:
        return expression.residuals(points, values[expression.places], constants * sizes) / unit

    def slopes(values: Array, constants: Array) -> Any:
        found = expression.slopes(points, values[expression.places], constants * sizes)
        by_values = np.zeros(values.shape)
        by_values[expression.places] = found[0] / unit
        return by_values, found[1] * sizes / unit

    X = term.inputs(points)
    return Residuals(X, function, slopes, derivatives=expression.derivatives, weight=weight)
