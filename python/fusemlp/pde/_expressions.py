"""Turns SymPy expressions into NumPy functions. No name of the user's gets into their code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef
from sympy.printing.numpy import SciPyPrinter

Array = np.ndarray[Any, Any]
MAX_ORDER = 4
TWO_MATERIALS = (
    "Across two materials, make the flux a function of its own: write (k u')' = f as the system "
    "[q - k * u.diff(x), q.diff(x) - f]."
)
# These functions jump, and SymPy has no derivative for them.
_STAIRCASES = sp.Mod, sp.floor, sp.ceiling, sp.frac


class Unknown(NamedTuple):
    """A value that the network supplies to an expression."""

    point: int  # only a periodic condition has a second one
    derivative: tuple[int, ...]
    output: int


def as_expression(given: Any) -> Any:
    """Returns what should be zero. Text is refused, since SymPy would execute it."""
    if isinstance(given, sp.Eq):
        given = given.lhs - given.rhs
    if not isinstance(given, sp.Expr) or given.is_Matrix:
        raise TypeError(
            f"An equation or condition must be a SymPy expression or an sp.Eq, not {given!r}. "
            "Write a - b, since SymPy may reduce a == b, or even sp.Eq(a, b), to True or False."
        )
    if not given.has(AppliedUndef):
        raise ValueError(f"{given} has no unknown function, such as sp.Function('u')(x).")
    for function in given.atoms(AppliedUndef):
        if hasattr(function, "_imp_"):
            raise ValueError(
                f"{function} is implemented in Python, and would be taken for an unknown function. "
                "Write it in SymPy, or make it from a table with sp.interpolating_spline."
            )
    return given


def check_symbols(expression: Any, known: Sequence[Any]) -> None:
    for symbol in sorted(expression.free_symbols - set(known), key=str):
        hint = (
            "Put it in the domain, in constants or in a condition's `at`, or substitute a number."
        )
        if str(symbol) in map(str, known):
            hint = "Another symbol has the same name, but other assumptions."
        raise ValueError(f"{expression} has the unknown symbol {symbol}. {hint}")
    if any("physics.units" in str(type(x)) for x in sp.preorder_traversal(expression)):
        raise ValueError(f"{expression} has units. Write plain numbers, in one system of units.")


def _with_derivatives_taken(formula: Any) -> Any:
    return formula.replace(lambda x: isinstance(x, sp.Derivative), lambda x: x.doit())


def _differentiates_staircase(formula: Any, symbols: Sequence[Any] = ()) -> bool:
    """Tells whether a formula, or its slope by a symbol, has a derivative of `_STAIRCASES`."""
    if not formula.has(*_STAIRCASES):
        return False
    # SymPy can recurse without end on the derivative of a Mod, so another function stands in.
    opaque = sp.Function("_staircase", real=True)
    formula = formula.replace(lambda x: isinstance(x, _STAIRCASES), lambda x: opaque(*x.args))
    parts = [_with_derivatives_taken(formula), *(formula.diff(x) for x in symbols)]
    return any(x.expr.has(opaque) for part in parts for x in part.atoms(sp.Derivative))


class Compiled:
    """A function that gives (rows, results). Its first argument must be an array."""

    def __init__(self, name: str, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        self._source = name, arguments, results
        names = [sp.Symbol(f"_{i}", real=True) for i in range(len(arguments))]
        changes = dict(zip(arguments, names, strict=True))
        # NumPy's functions take no integer of more than 64 bits.
        changes |= {n: sp.Float(n) for x in results for n in x.atoms(sp.Integer) if abs(n) > 2**62}
        results = [x.xreplace(changes) for x in results]
        printer = SciPyPrinter({"fully_qualified_modules": False, "inline": True, "strict": True})
        try:
            self._function = sp.lambdify(
                names, results, "scipy", printer, use_imps=False, docstring_limit=0
            )
        except (NotImplementedError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise ValueError(f"{name} has a part that SciPy cannot compute. {cause}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, self._source

    def __call__(self, *columns: Any) -> Array:
        with np.errstate(all="ignore"):
            parts = self._function(*columns)
        found = np.empty((len(columns[0]), len(parts)))
        for i, x in enumerate(parts):
            # Some of SciPy's special functions have a complex type even where they are real.
            found[:, i] = np.where(x.imag == 0, x.real, np.nan) if np.iscomplexobj(x) else x
        return found


class Expression:
    """A residual and its slopes, as functions of given columns, the unknowns and the constants."""

    def __init__(
        self,
        name: str,
        formula: Any,
        columns: Sequence[Any],
        unknowns: Mapping[Unknown, Any],
        constants: Sequence[Any],
    ) -> None:
        self.name, self.unknowns = name, sorted(unknowns)
        self.derivatives = sorted({x.derivative for x in unknowns})
        rows = [(x.point, self.derivatives.index(x.derivative), x.output) for x in self.unknowns]
        self.places = (slice(None), *np.transpose(rows))  # of the unknowns among the values
        free = [*(unknowns[x] for x in self.unknowns), *constants]
        slopes = [formula.diff(x).replace(sp.DiracDelta, lambda *_: sp.S.Zero) for x in free]
        self.arguments, self.formula, self.slope_formulas = [*columns, *free], formula, slopes
        self._residual = Compiled(name, self.arguments, [formula])
        self._slopes = Compiled(name, self.arguments, slopes)

    def residuals(self, columns: Array, unknowns: Array, constants: Array) -> Array:
        return self._residual(*columns.T, *unknowns.T, *constants)[:, 0]

    def slopes(self, columns: Array, unknowns: Array, constants: Array) -> tuple[Array, Array]:
        """Returns the slopes by the unknowns and by the constants."""
        slopes = self._slopes(*columns.T, *unknowns.T, *constants)
        slopes[~np.isfinite(slopes)] = 0  # as that of sqrt(u) is at zero
        return slopes[:, : len(self.unknowns)], slopes[:, len(self.unknowns) :]


def translate(
    given: Any,
    variables: Sequence[Any],
    functions: Sequence[Any],
    constants: Sequence[Any],
    data: Sequence[Any] = (),
) -> Expression:
    """Compiles an expression whose columns are the variables and then the data."""
    symbols = [*variables, *data, *constants]
    check_symbols(given, symbols)
    if given.has(sp.I):
        raise ValueError(f"{given} is complex. Write its real and imaginary parts as a system.")
    if _differentiates_staircase(given):
        raise ValueError(
            f"{given} has the derivative of Mod, floor, ceiling or frac, which has no value where "
            f"that jumps. Write out the derivative between the jumps. {TWO_MATERIALS}"
        )
    # Real stand-ins let SymPy differentiate Abs and its like.
    real = {x: sp.Dummy(real=True) for x in symbols}
    inputs = [real[x] for x in variables]
    outputs = [sp.Function(f"_f{i}", real=True)(*inputs) for i in range(len(functions))]
    formula = given.xreplace(real | dict(zip(functions, outputs, strict=True)))
    formula = _with_derivatives_taken(formula)
    # One of a negative order is a delta function, which would otherwise be computed as zero.
    formula = formula.replace(
        lambda x: isinstance(x, sp.SingularityFunction), lambda x: x.rewrite(sp.Heaviside)
    )
    if formula.has(sp.DiracDelta):
        raise ValueError(
            f"{given} has a delta function or the derivative of a jump, which has no value at a "
            f"point. Write a point source as a narrow Gaussian. {TWO_MATERIALS}"
        )
    if formula.has(sp.Integral, sp.Subs):
        raise ValueError(
            f"{given} has an integral or a substitution, which has no value at a point. To say "
            "where a condition holds, use Condition(..., at={x: 0})."
        )
    parts = {x: Unknown(0, (), i) for i, x in enumerate(outputs)}
    for part in formula.atoms(sp.Derivative):
        if part.expr in outputs:
            if (order := part.derivative_count) > MAX_ORDER:
                raise ValueError(f"{given} is of order {order}, and the limit is {MAX_ORDER}.")
            by = tuple(sorted(map(inputs.index, part.variables)))
            parts[part] = Unknown(0, by, outputs.index(part.expr))
    stand_ins = {x: sp.Dummy(real=True) for x in parts.values()}
    formula = formula.xreplace({part: stand_ins[x] for part, x in parts.items()})
    unknowns = {x: symbol for x, symbol in stand_ins.items() if formula.has(symbol)}
    if not unknowns:
        raise ValueError(f"{given} does not depend on any unknown function.")
    if _differentiates_staircase(formula, [*unknowns.values(), *(real[x] for x in constants)]):
        raise ValueError(
            f"{given} has an unknown function or constant inside Mod, floor, ceiling or frac, "
            "whose jumps give no slope to follow. Write it with smooth functions."
        )
    columns = [real[x] for x in (*variables, *data)]
    return Expression(str(given), formula, columns, unknowns, [real[x] for x in constants])
