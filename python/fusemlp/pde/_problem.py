"""Checks the user's equations and conditions, and makes a term of the cost from each."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

from ..network import MLP
from ._domain import Domain, by_symbol
from ._expressions import Array, Expression, Unknown, as_expression, translate
from ._jumps import check_coefficients, check_constants


@dataclass(frozen=True, eq=False)
class Condition:
    """An expression that is zero, or an `sp.Eq` that holds, at some places.

    Parameters
    ----------
    expression : SymPy expression or Eq
    at : dict
        Gives variables a number, or an array of them. The variables that it leaves out are sampled.
        Other symbols get arrays too, such as measured values or the normals of a curved edge.
    """

    expression: Any
    at: Mapping[Any, Any]


@dataclass(frozen=True)
class Periodic:
    """Makes each function agree at both ends of a variable, with the derivatives that it needs."""

    variable: Any


@dataclass(frozen=True, eq=False)
class ResidualTerm:
    """An expression and the places where it should be zero.

    A point is a row with the variables and then the expression's data.
    """

    expression: Expression
    domain: Domain
    fixed: Mapping[int, float] = field(default_factory=dict)  # variables, by their numbers
    listed: Mapping[int, Array] = field(default_factory=dict)  # columns given as arrays
    period: int | None = None  # the variable whose other end is each residual's second point

    @property
    def dimensions(self) -> int:
        """The number of variables that are sampled."""
        return len(set(range(len(self.domain.variables))) - {*self.fixed, *self.listed})

    @property
    def rows(self) -> int:
        """The length of the arrays that were given."""
        return max(map(len, self.listed.values()), default=1)

    @property
    def has_data(self) -> bool:
        """Whether it may be a set of measurements."""
        return not self.dimensions and max(self.listed, default=0) >= len(self.domain.variables)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Returns about `count` points, or all that were given if no variable is sampled."""
        inputs = len(self.domain.variables)
        fixed = {**self.fixed, **{i: x[0] for i, x in self.listed.items() if i < inputs}}
        X = self.domain.draw(count if self.dimensions else self.rows, rng, fixed)
        points = np.pad(X, [(0, 0), (0, max(max(self.listed, default=0) + 1 - inputs, 0))])
        rows = np.arange(len(X))
        if self.dimensions:
            rows = rng.permutation(self.rows)[rows * self.rows // max(len(X), 1)]
        for column, values in self.listed.items():
            points[:, column] = values[rows]
        return points

    def inputs(self, points: Array) -> Array:
        """Returns (rows, points, variables), as `Residuals` takes it."""
        X = points[:, None, : len(self.domain.variables)]
        if self.period is not None:
            X = X.repeat(2, axis=1)
            X[:, 1, self.period] = self.domain.high[self.period]
        return X

    def unknowns(self, net: MLP, points: Array) -> Array:
        """Returns the network's values for the expression, (rows, unknowns)."""
        X = self.inputs(points)
        values = net.derivatives(X.reshape(-1, X.shape[2]), self.expression.derivatives)
        return values.reshape(*X.shape[:2], *values.shape[1:])[self.expression.places]

    def is_singular(self, variable: int, constants: Array) -> bool:
        """Tells whether an equation's highest derivative by a variable drops out somewhere."""
        expression, domain, rng = self.expression, self.domain, np.random.default_rng(0)
        faces = [{variable: x[variable]} for x in (domain.low, domain.high)]
        points = np.vstack([domain.draw(200, rng, x) for x in ({}, *faces)])
        unknowns = np.tile(rng.uniform(0.5, 1, len(expression.unknowns)), (len(points), 1))
        orders = np.array([x.derivative.count(variable) for x in expression.unknowns])
        slopes = expression.slopes(points, unknowns, constants)[0][:, orders == orders.max()]
        vanishes = np.ptp(slopes, axis=0) > 0.99 * abs(slopes).max(axis=0)
        is_finite = np.isfinite(expression.residuals(points, unknowns, constants)).all()
        return bool(orders.any() and (vanishes.any() or not is_finite))

    def residuals(self, net: MLP, points: Array, constants: Array) -> Array:
        return self.expression.residuals(points, self.unknowns(net, points), constants)


def _as_list(given: Any) -> list[Any]:
    """Returns the items of nested lists, of matrices and of equations between matrices."""
    if isinstance(given, sp.Eq) and given.lhs.is_Matrix:
        given = given.lhs - given.rhs
    is_nested = isinstance(given, list | tuple | sp.MatrixBase)
    return [x for part in given for x in _as_list(part)] if is_nested else [given]


class DifferentialProblem:
    """The equations and conditions, as terms. The equations come first."""

    def __init__(
        self, equations: Any, box: Any, inside: Any, conditions: Any, constants: Any
    ) -> None:
        self.domain = domain = Domain(box, inside)
        guesses = by_symbol("constants", constants)
        for symbol, guess in guesses.items():
            if guess.ndim or symbol in domain.variables:
                raise ValueError(f"The constant {symbol} needs one first guess, and no range.")
        self.constants, self.guesses = list(guesses), np.array(list(guesses.values()))
        formulas, conditions = [as_expression(x) for x in _as_list(equations)], _as_list(conditions)
        if not formulas:
            raise ValueError("There is no equation.")
        if not all(isinstance(x, Condition | Periodic) for x in conditions):
            raise TypeError(
                "conditions must be a list of pde.Condition and pde.Periodic. "
                "Write u(0) = 1 as pde.Condition(u - 1, at={x: 0})."
            )
        given = [x for x in conditions if isinstance(x, Condition)]
        stated = [Condition(part, x.at) for x in given for part in _as_list(x.expression)]
        self.functions = self._functions_in(formulas)
        # The network has every input, so a function of fewer needs equations that say so.
        pairs = [(f, x) for f in self.functions for x in domain.variables if x not in f.args]
        self.equations = [
            ResidualTerm(translate(x, domain.variables, self.functions, self.constants), domain)
            for x in (*formulas, *(sp.Derivative(f, x) for f, x in pairs))
        ]
        self.conditions = [self._term_of(x) for x in stated]
        for x in conditions:
            if isinstance(x, Periodic):
                self.conditions += self._periodic(x.variable)
        self.terms = self.equations + self.conditions
        for symbol in self.constants:
            if not any(x.has(symbol) for x in (*formulas, *(c.expression for c in stated))):
                raise ValueError(f"The constant {symbol} is in no equation or condition.")
        for term in self.equations:
            check_coefficients(term.expression, domain, self.guesses)
        for term in self.terms:
            check_constants(term.expression, term.draw(200, np.random.default_rng(0)), self.guesses)
        self._check_conditions(self.equations[: len(formulas)])
        # The functions' sizes are measured at these points.
        self.probes = domain.draw(1000, np.random.default_rng(0), {})
        self.is_homogeneous = all(map(self._is_solved_by_zero, self.terms))

    def _is_solved_by_zero(self, term: ResidualTerm) -> bool:
        points = term.draw(10_000, np.random.default_rng(0))
        zeros = np.zeros((len(points), len(term.expression.unknowns)))
        # A source with an unknown factor vanishes if the guess does, so other constants are tried.
        trials = self.guesses, 2 * self.guesses + 1
        return not any(term.expression.residuals(points, zeros, x).any() for x in trials)

    def _functions_in(self, formulas: list[Any]) -> list[Any]:
        functions = sorted(set().union(*(x.atoms(AppliedUndef) for x in formulas)), key=str)
        for function in functions:
            if not set(function.args) <= set(self.domain.variables):
                is_alike = set(map(str, function.args)) <= set(map(str, self.domain.variables))
                raise ValueError(
                    f"The arguments of {function} must be variables of the domain, which has "
                    f"{self.domain.variables}{' with other assumptions' * is_alike}."
                )
            if len(same := [x for x in functions if x.name == function.name]) > 1:
                raise ValueError(f"The functions {same} have one name, but are not the same.")
        return sorted(functions, key=lambda x: x.name)

    def _term_of(self, condition: Condition) -> ResidualTerm:
        formula, domain = as_expression(condition.expression), self.domain
        for function in formula.atoms(AppliedUndef) - set(self.functions):
            raise ValueError(
                f"The condition {formula} has {function}, but the equations have {self.functions}. "
                "To say where a condition holds, use Condition(..., at={x: 0})."
            )
        at = by_symbol("at", condition.at)
        data = [x for x in at if x not in domain.variables]
        for symbol in data:
            if symbol in self.constants or not formula.has(symbol):
                raise ValueError(f"`at` has {symbol}, which is no variable, nor data in {formula}.")
        shapes = {x.shape for x in at.values() if x.size != 1}
        if len({tuple(n for n in x if n != 1) for x in shapes}) > 1 or any(0 in x for x in shapes):
            raise ValueError(f"The arrays in `at` must have one shape, and some rows: {shapes}.")
        rows = max((x.size for x in at.values()), default=1)
        fixed, listed = {}, {}
        for i, symbol in enumerate([*domain.variables, *data]):
            if (values := at.get(symbol)) is None:
                continue
            # The margin allows for coordinates that were rounded to float32.
            if symbol not in data and abs(values - domain.centre[i]).max() > (
                domain.radius[i] + 2e-7 * abs(values).max()
            ):
                raise ValueError(f"The condition {formula} has {symbol} outside the domain.")
            if symbol in data or values.size > 1:
                listed[i] = np.broadcast_to(values.ravel(), rows)
            else:
                fixed[i] = values.item()
        expression = translate(formula, domain.variables, self.functions, self.constants, data)
        expression.name += (
            f" at {', '.join(f'{x}={at[x]:g}' if not at[x].ndim else str(x) for x in at)}"
        )
        term = ResidualTerm(expression, domain, fixed, listed)
        if not len(term.draw(1, np.random.default_rng(0))):
            raise ValueError(f"The condition {expression.name} lies outside the domain.")
        return term

    def _orders(self, equations: list[ResidualTerm], variable: int) -> list[int]:
        """Returns each function's highest order of derivative by a variable."""
        unknowns = [x for equation in equations for x in equation.expression.unknowns]
        return [
            max((x.derivative.count(variable) for x in unknowns if x.output == output), default=0)
            for output in range(len(self.functions))
        ]

    def _periodic(self, symbol: Any) -> Iterator[ResidualTerm]:
        domain = self.domain
        if symbol not in domain.variables:
            raise ValueError(f"Periodic needs a variable of the domain, not {symbol!r}.")
        i, (low, high) = domain.variables.index(symbol), sp.symbols("a b", cls=sp.Dummy)
        columns, constants = ([sp.Dummy() for _ in x] for x in (domain.variables, self.constants))
        if not len(domain.draw(1, np.random.default_rng(0), {i: domain.low[i]})):
            raise ValueError(
                f"Periodic({symbol}) needs a domain that reaches the ends of {symbol}."
            )
        for output, highest in enumerate(self._orders(self.equations, i)):
            for order in range(max(highest, 1)):
                ends = {Unknown(k, (i,) * order, output): x for k, x in enumerate((low, high))}
                name = f"the periodicity of {self.functions[output]} in {symbol}"
                expression = Expression(name, high - low, columns, ends, constants)
                yield ResidualTerm(expression, domain, {i: domain.low[i]}, period=i)

    def _check_conditions(self, equations: list[ResidualTerm]) -> None:
        """Refuses what surely lacks a condition. Subtler cases show in the error estimate."""
        variables, axes = self.domain.variables, []
        for i, symbol in enumerate(variables):
            orders = self._orders(equations, i)
            needed = sum(orders) if len(variables) == 1 else max(orders)
            # A coefficient that vanishes, as at the origin of polar axes, can replace a condition.
            if any(x.is_singular(i, 2 * self.guesses + 1) for x in equations):
                needed = min(needed, int(not self.conditions))
            elif max(orders) > 1 and i in self.domain.curved:
                axes.append(i)
            given = sum(x.rows for x in self.conditions if i in x.fixed or i in x.listed)
            if given < needed:
                raise ValueError(
                    f"A condition is missing: the derivatives by {symbol} call for {needed} with "
                    f"{symbol} in `at`, or for Periodic({symbol}), and {given} are given."
                )
        # The estimate tries polynomials, which cannot show what is free around a hole.
        placed = [x for x in self.conditions if {*x.fixed, *x.listed}.intersection(axes)]
        X = [
            x.draw(max(x.rows, 200), np.random.default_rng(0))[:, : len(variables)] for x in placed
        ]
        if X and (hole := self.domain.hole_without(np.vstack(X), axes)) is not None:
            place = ", ".join(f"{variables[i]}={hole[i]:.3g}" for i in axes)
            raise ValueError(f"A condition is missing on the edge of the hole around {place}.")

    @property
    def time(self) -> tuple[int, float] | None:
        """A variable whose conditions all hold at one of its ends, and that end."""
        for i, ends in enumerate(zip(self.domain.low, self.domain.high, strict=True)):
            places = {x.fixed[i] for x in self.conditions if i in x.fixed}
            is_free = i not in self.domain.curved and not any(
                i in x.listed or i == x.period for x in self.conditions
            )
            if is_free and len(places) == 1 and places <= set(ends):
                return i, places.pop()
        return None

    def first_part(self, share: float) -> DifferentialProblem:
        """Returns the problem on that share of its span of time."""
        if share == 1 or self.time is None:
            return self
        part = copy.copy(self)
        part.domain = domain = self.domain.shrunk(*self.time, share)
        part.terms = terms = [replace(x, domain=domain) for x in self.terms]
        part.equations, part.conditions = terms[: len(self.equations)], terms[len(self.equations) :]
        part.probes = domain.draw(len(self.probes), np.random.default_rng(0), {})
        return part
