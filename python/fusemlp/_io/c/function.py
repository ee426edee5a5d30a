"""The body of a C function: the loops that it needs, and their arrays on the stack."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from ..pruning import pruned
from .loops import CTensor, Loop, LoopWriter, for_loop
from .program import Program

_VARIABLE = re.compile(r"\bv\d+\b")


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
        found.append(zeros + LoopWriter(loop, is_first).lines())
    return found


class Stack:
    """Lets variables share an array when their lives do not overlap.

    `once` are the statements that run once, and `repeated` those of a loop that comes after them.
    """

    def __init__(
        self, g: Program, once: Sequence[list[str]], repeated: Sequence[list[str]] = ()
    ) -> None:
        uses = [dict.fromkeys(_VARIABLE.findall(" ".join(x))) for x in (*once, *repeated)]
        ends = {name: place for place, names in enumerate(uses) for name in names}
        for name in (x for names in uses[: len(once)] for x in names):
            ends[name] = len(uses) if ends[name] >= len(once) else ends[name]
        self._arrays: dict[str, CTensor] = {}
        self._array_names: dict[str, str] = {}
        free: list[CTensor] = []
        for place, names in enumerate(uses):
            for name in names:
                if name not in self._array_names:
                    self._array_names[name] = self._take(g.variables[name], free)
            free += (self._arrays[self._array_names[x]] for x in names if ends[x] == place)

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
