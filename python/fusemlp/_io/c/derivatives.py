"""The loops that carry a derivative forwards or backwards through other loops."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from .loops import COUNTER, CTensor, Loop
from .program import Program

# The C variable that counts the passes, of which there is one for each input or for each result.
PASS = "k"


class Jacobian(NamedTuple):
    before: list[Loop]  # these compute the partial derivatives, once
    in_each_pass: list[Loop]
    found: CTensor  # a column of the matrix if it `goes_forwards`, and otherwise a row
    goes_forwards: bool


class _Partial(NamedTuple):
    """The derivative of `target` by `source` is `formula` of the `operands`."""

    source: CTensor
    target: CTensor
    formula: str
    operands: tuple[CTensor, ...]


def _partials(g: Program, loops: Sequence[Loop], row: CTensor) -> list[_Partial]:
    """Lists the loops' partial derivatives, and appends loops to `g` that store costly ones."""
    partials, dependent = [], {row.array}
    for loop in loops:
        for source, slope in zip(loop.operands, loop.slopes, strict=False):
            if not slope or source.array not in dependent or not loop.target.is_real:
                continue
            operands = (*loop.operands, loop.target)
            slope = slope.replace("{y}", f"{{{len(loop.operands)}}}")
            if slope in ("1", "-1"):
                factor: tuple[CTensor, ...] = ()
            elif plain := re.fullmatch(r"\{(\d)\}", slope):
                factor = (operands[int(plain[1])],)
            else:
                factor = (g.apply([slope], *operands),)
            formula = "{0} * {1}" if factor else slope.replace("1", "{0}")
            partials.append(_Partial(source, loop.target, formula, factor))
            dependent.add(loop.target.array)
    return partials


def jacobian_of(g: Program, loops: Sequence[Loop], row: CTensor, result: CTensor) -> Jacobian:
    """Differentiates the loops in forward or reverse mode, whichever takes fewer passes."""
    first = len(g.loops)
    partials = _partials(g, loops, row)
    forwards = row.size <= result.size
    derivatives: dict[str, CTensor] = {}

    def derivative_of(x: CTensor) -> CTensor:
        """Returns the matching items of the array that holds the derivatives of x."""
        if x.array not in derivatives:
            derivatives[x.array] = g.variable(g.variables.get(x.array, row).shape, x.type)
        return x._replace(array=derivatives[x.array].array)

    start, end = (row, result) if forwards else (result, row)
    places = CTensor(COUNTER, "int", start.shape)
    passes = [Loop(derivative_of(start), f"({start.type})({{0}} == {PASS})", (places,))]
    for source, target, formula, operands in partials if forwards else reversed(partials):
        known, wanted = (source, target) if forwards else (target, source)
        if known.array in derivatives:
            term = formula if known.type == wanted.type else f"({wanted.type})({formula})"
            passes.append(Loop(derivative_of(wanted), term, (derivative_of(known), *operands)))
    if end.array not in derivatives:
        passes.append(Loop(derivative_of(end), "0", ()))
    return Jacobian(g.loops[first:], passes, derivative_of(end), forwards)
