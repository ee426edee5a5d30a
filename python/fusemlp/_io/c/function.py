"""The body of a C function: the loops that it needs, and their arrays on the stack."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from ..pruning import pruned
from .loops import CTensor, Loop, LoopWriter, call_lines, for_loop
from .program import Program

_VARIABLE = re.compile(r"\bv\d+\b")
_ASSIGNMENT = re.compile(r"for \([^()]*\)[ {]*v\d+\[(i\d)\] = ([^;]*);[ }]*")


def needed(loops: Sequence[Loop], results: Iterable[CTensor]) -> list[Loop]:
    return pruned(
        loops,
        (x.array for x in results),
        writes=lambda loop: [loop.target.array],
        reads=lambda loop: (x.array for x in loop.operands),
    )


def statements(g: Program, loops: Sequence[Loop]) -> list[list[str]]:
    """Returns the lines of C for each loop. The first to write into an array sets all of it."""
    written, found = set(), []
    for loop in loops:
        whole, zeros = g.variables[loop.target.array], []
        is_first = whole.array not in written
        if is_first and loop.target.size < whole.size:
            zeros, is_first = for_loop("j", whole.size, [f"{whole.array}[j] = 0;"]), False
        written.add(whole.array)
        lines = call_lines(loop) if loop.is_call else LoopWriter(loop, is_first).lines()
        found.append(zeros + lines)
    return found


def _may_be_overwritten(statement: Sequence[str]) -> list[str]:
    """Lists the variables that a loop of one assignment reads only at the place that it writes."""
    text = " ".join(statement)
    if not (found := _ASSIGNMENT.fullmatch(text)):
        return []
    place, formula = found.groups()
    elsewhere = _VARIABLE.findall(re.sub(rf"(?<!&)\bv\d+\[{place}\]", "", formula))
    return [name for name in _VARIABLE.findall(formula) if name not in elsewhere]


class Stack:
    """Lets variables share an array when their lives do not overlap, or a loop can work in place.

    `once` are the statements that run once, and `repeated` those of a loop that comes after them.
    """

    def __init__(
        self, g: Program, once: Sequence[list[str]], repeated: Sequence[list[str]] = ()
    ) -> None:
        steps = [*once, *repeated]
        uses = [dict.fromkeys(_VARIABLE.findall(" ".join(x))) for x in steps]
        ends = {name: place for place, names in enumerate(uses) for name in names}
        for name in (x for names in uses[: len(once)] for x in names):
            ends[name] = len(uses) if ends[name] >= len(once) else ends[name]
        self._arrays: dict[str, CTensor] = {}
        self._array_names: dict[str, str] = {}
        free: list[CTensor] = []
        for place, names in enumerate(uses):
            ending = [x for x in names if ends[x] == place]
            spare = [x for x in _may_be_overwritten(steps[place]) if x in ending]
            for name in (x for x in names if x not in self._array_names):
                variable = g.variables[name]
                alike = (x for x in spare if g.variables[x].type == variable.type)
                if source := next(alike, None):
                    ending.remove(source)
                choices = [self._arrays[self._array_names[source]]] if source else free
                self._array_names[name] = self._take(variable, choices)
            free += (self._arrays[self._array_names[x]] for x in ending)

    def _take(self, variable: CTensor, free: list[CTensor]) -> str:
        """The smallest free array that is large enough, or else the largest, which then grows."""
        if fitting := [x for x in free if x.type == variable.type]:
            array = min(
                fitting, key=lambda x: (x.size < variable.size, abs(x.size - variable.size))
            )
            free.remove(array)
        else:
            array = variable._replace(array=f"a{len(self._arrays)}")
        self._arrays[array.array] = array.shaped(max(array.size, variable.size))
        return array.array

    def bytes(self, item_bytes: Mapping[str, int]) -> int:
        return sum(x.size * item_bytes[x.type] for x in self._arrays.values())

    def body(self, lines: Iterable[str]) -> list[str]:
        declared = [f"{x.type} {x.array}[{x.size}] $ALIGNED;" for x in self._arrays.values()]
        return declared + [_VARIABLE.sub(lambda x: self._array_names[x[0]], line) for line in lines]
