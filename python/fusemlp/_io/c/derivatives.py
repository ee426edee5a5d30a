"""The loops that carry a derivative forwards or backwards through other loops."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from .loops import COUNTER, Loop, Tensor
from .program import Program

# The C variable that counts the passes, of which there is one for each input or for each result.
PASS = "k"


class Jacobian(NamedTuple):
    before: list[Loop]  # which work out the slopes, once
    in_each_pass: list[Loop]
    found: Tensor  # a column of the matrix if it `goes_forwards`, and otherwise a row
    goes_forwards: bool


class _Link(NamedTuple):
    """The derivative of `target` by `source` is `formula` of the `operands`."""

    source: Tensor
    target: Tensor
    formula: str
    operands: tuple[Tensor, ...]


def _links(g: Program, loops: Sequence[Loop], row: Tensor) -> list[_Link]:
    """Slopes that are more than a constant or an operand are stored, by new loops of `g`."""
    links, moving = [], {row.array}
    for loop in loops:
        for source, slope in zip(loop.operands, loop.slopes, strict=False):
            if not slope or source.array not in moving or not loop.target.is_real:
                continue
            operands = (*loop.operands, loop.target)
            slope = slope.replace("{y}", f"{{{len(loop.operands)}}}")
            if slope in ("1", "-1"):
                factor: tuple[Tensor, ...] = ()
            elif plain := re.fullmatch(r"\{(\d)\}", slope):
                factor = (operands[int(plain[1])],)
            else:
                factor = (g.apply([slope], *operands),)
            formula = "{0} * {1}" if factor else slope.replace("1", "{0}")
            links.append(_Link(source, loop.target, formula, factor))
            moving.add(loop.target.array)
    return links


def jacobian_of(g: Program, loops: Sequence[Loop], row: Tensor, result: Tensor) -> Jacobian:
    """By whichever way takes fewer passes."""
    first = len(g.loops)
    links = _links(g, loops, row)
    forwards = row.size <= result.size
    twins: dict[str, Tensor] = {}

    def twin(x: Tensor) -> Tensor:
        """The same items of the array that holds its derivatives."""
        if x.array not in twins:
            twins[x.array] = g.variable(g.variables.get(x.array, row).shape, x.type)
        return x._replace(array=twins[x.array].array)

    start, end = (row, result) if forwards else (result, row)
    places = Tensor(COUNTER, "int", start.shape)
    passes = [Loop(twin(start), f"({start.type})({{0}} == {PASS})", (places,))]
    for source, target, formula, operands in links if forwards else reversed(links):
        known, wanted = (source, target) if forwards else (target, source)
        if known.array in twins:
            term = formula if known.type == wanted.type else f"({wanted.type})({formula})"
            passes.append(Loop(twin(wanted), term, (twin(known), *operands)))
    if end.array not in twins:
        passes.append(Loop(twin(end), "0", ()))
    return Jacobian(g.loops[first:], passes, twin(end), forwards)
