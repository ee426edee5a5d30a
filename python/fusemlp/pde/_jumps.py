"""Refuses jumps whose derivative would be taken as zero, which would give a wrong solution.

SymPy differentiates a jump in `Piecewise` to zero as the user writes an equation, so (k u')'
arrives as k u''. Only the jump in the coefficient is left to show it. The derivative of `Heaviside`
is a delta function, so a `Heaviside` that arrives without one has not been differentiated.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import sympy as sp

from ._domain import Domain
from ._expressions import TWO_MATERIALS, Array, Compiled, Expression, Unknown

_STEPS = sp.Heaviside, sp.sign  # whose derivatives SymPy keeps
_BRANCHES = sp.Piecewise, sp.Abs, sp.atan, sp.atan2  # as in Abs(x) / x and atan(1 / x)
_LINES, _INTERVALS, _BISECTIONS = 32, 1024, 36
_LEAST_JUMP = 1e-4  # as a share of the values beside it
# A function or a constant may take values of any size.
_ANY_VALUE = np.sinh(np.linspace(-70, 71, _INTERVALS + 1)) * 1e-15


def _jumps(formula: Any, expression: Expression, column: int, ticks: Array, rows: Array) -> bool:
    """Tells whether a formula jumps as one argument moves along `ticks`, from any of the rows."""
    function = Compiled(expression.name, expression.arguments, [formula])
    X = rows.repeat(len(ticks), axis=0)

    def values(at: Array) -> Array:
        X[:, column] = at
        return function(*X.T)[:, 0]

    # Each row has its own offset, so that a layer between two ticks is found too.
    inner = ticks[:-1] + np.outer((np.arange(len(rows)) + 0.618) / len(rows), np.diff(ticks))
    low, high = (
        np.insert(inner, 0, ticks[0], 1).ravel(),
        np.c_[inner, [ticks[-1]] * len(rows)].ravel(),
    )
    left, right, changes = values(low), values(high), []
    least = _LEAST_JUMP * np.maximum(abs(left), abs(right))
    with np.errstate(all="ignore"):
        for _ in range(_BISECTIONS):
            found = values(middle := (low + high) / 2)
            found = np.where(np.isnan(found), left, found)  # as Abs(x) / x is at zero
            is_left = abs(found - left) > abs(right - found)
            low, left = np.where(is_left, (low, left), (middle, found))
            high, right = np.where(is_left, (middle, found), (high, right))
            changes.append(abs(right - left))
        # The change across a shrinking interval falls at a kink, and rises at a pole.
        is_steady = np.ptp(changes[-10:], axis=0) < 0.01 * changes[-1]
    return bool((is_steady & (changes[-1] > least)).any())


def _rows(expression: Expression, points: Array, guesses: Array) -> Array:
    """Returns arguments for an expression, at some of the points."""
    rng = np.random.default_rng(0)
    unknowns = rng.uniform(0.5, 1, (_LINES, len(expression.unknowns)))
    constants = np.where(guesses, guesses, 1) * rng.uniform(0.5, 1, (_LINES, len(guesses)))
    return np.hstack([rng.choice(points, _LINES), unknowns, constants])


def _switches(formula: Any, symbol: Any, kinds: tuple[Any, ...]) -> bool:
    return any(x.has(symbol) for x in formula.atoms(*kinds))


def check_constants(expression: Expression, points: Array, guesses: Array) -> None:
    """Refuses a jump that a constant moves, since the slopes by that constant do not show it."""
    formula, rows = expression.formula, _rows(expression, points, guesses)
    for i in range(rows.shape[1] - len(guesses), rows.shape[1]):
        may_jump = _switches(formula, expression.arguments[i], _STEPS + _BRANCHES)
        if may_jump and _jumps(formula, expression, i, _ANY_VALUE, rows):
            raise ValueError(
                f"{expression.name} has a jump whose place depends on an unknown constant, which "
                "gives no slope to follow. Write a smooth step, as in sp.tanh((x - a) / width)."
            )


def check_coefficients(expression: Expression, domain: Domain, guesses: Array) -> None:
    """Refuses an equation in which a derivative's coefficient may have lost a delta function."""
    unknowns, inputs = expression.unknowns, len(domain.variables)
    derivatives = [x for x in unknowns if x.derivative]
    # This is the definition of a flux, q + k u'.
    if [len(x.derivative) for x in derivatives] == [1] and len({x.output for x in unknowns}) > 1:
        return
    slopes = {x: expression.slope_formulas[unknowns.index(x)] for x in derivatives}
    rows = _rows(expression, domain.draw(200, np.random.default_rng(0), {}), guesses)
    shares = np.linspace(-1 + 1e-6, 1 - 1e-6, _INTERVALS + 1)  # A jump at an end does no harm.
    for (_, by, output), slope in slopes.items():
        # A kink in k makes k' jump in k u'' + k' u', and nothing is lost.
        if len(by) == 1 and slopes.get(Unknown(0, by * 2, output), sp.S.One).has(*_BRANCHES):
            continue
        smooth = slope.replace(lambda x: isinstance(x, _STEPS), lambda x: sp.tanh(x.args[0]))
        moves = {i: domain.centre[i] + shares * domain.radius[i] for i in by}
        moves |= {
            i: _ANY_VALUE for i, x in enumerate(unknowns, inputs) if len(x.derivative) < len(by)
        }
        for i, values in moves.items():
            may_jump = _switches(smooth, expression.arguments[i], _BRANCHES)
            if may_jump and _jumps(smooth, expression, i, values, rows):
                raise ValueError(
                    f"{expression.name} has a jump in the coefficient of a derivative. If that "
                    "coefficient was differentiated, SymPy has dropped the jump's derivative. "
                    f"{TWO_MATERIALS} If it was not, write the jump with sp.Heaviside."
                )
