"""The one kind of statement that generated C is made of, and its text."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

# Stands for an array whose every item is its own index.
COUNTER = "#"
# The type of a place in a table, which may be past the range of a 16-bit int.
INDEX = "int32_t"
_MOST_SHORT_INT = 2**15 - 1
ITEM_BYTES = {"float": 4, "double": 8, "int": 4, INDEX: 4, "uint32_t": 4, "int16_t": 2}
ITEM_BYTES |= {"int8_t": 1, "uint8_t": 1}
AVR_ITEM_BYTES = ITEM_BYTES | {"double": 4, "int": 2}
VECTOR_BYTES, WIDE_BYTES = 32, 64
# 8 vectors of sums hide the latency of the additions, and 13 leave registers for the operands.
_PANEL_VECTORS, _MOST_PANEL_VECTORS = 8, 13
# Compilers vectorise sums badly or not at all, so those are written for a type of several lanes.
# It is a single number where the compiler or the processor has no vectors.
PREAMBLE = """\
#if defined(__GNUC__) && (defined(__SSE2__) || defined(__ARM_NEON))
#define $ALIGNED __attribute__((aligned(64)))
#define $OF_BYTES(count) __attribute__((vector_size(count), aligned(4), may_alias))
#elif defined(__GNUC__) && defined(__arm__)
#define $ALIGNED __attribute__((aligned(8)))
#define $OF_BYTES(count)
#else
#define $ALIGNED
#define $OF_BYTES(count)
#endif
#if defined(__AVX512F__)
typedef real $vector $OF_BYTES(32), $wide $OF_BYTES(64);
#elif defined(__AVX__)
typedef real $vector $OF_BYTES(32), $wide $OF_BYTES(32);
#else
typedef real $vector $OF_BYTES(16), $wide $OF_BYTES(16);
#endif
#define $LANES(type) ((int)sizeof(type) / (int)sizeof(real))
#if (defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 8)) && \\
    (defined(__SSE2__) || defined(__ARM_NEON))
#define $UNROLLED _Pragma("GCC unroll 32")
#else
#define $UNROLLED
#endif"""


class CTensor(NamedTuple):
    """Adjacent items of a C array. With an empty shape, `array` is any expression."""

    array: str
    type: str
    shape: tuple[int, ...] = ()
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_table(self) -> bool:
        """Whether it is a constant array, which must be read through the macros of tables.py."""
        return self.array.startswith("$")

    @property
    def is_real(self) -> bool:
        return self.type in ("float", "double")

    def shaped(self, *shape: int) -> CTensor:
        return self._replace(shape=shape)


class Loop(NamedTuple):
    """target += formula(*operands), over the shape to which they all broadcast.

    So an axis that the target lacks is summed over. Arrays start at zero. `slopes` are the
    formula's derivatives by the first operands, in which {y} is the target, and "" is zero.
    """

    target: CTensor
    formula: str
    operands: tuple[CTensor, ...]
    slopes: tuple[str, ...] = ()
    skips_zeros: bool = False  # a product of a vector and a matrix skips the vector's zeros
    is_call: bool = False  # the formula is one statement on whole arrays, which fills {y}

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*(x.shape for x in (self.target, *self.operands)))


def scratch_bytes(loop: Loop, item_bytes: Mapping[str, int]) -> int:
    """The most stack that a loop's accumulators and any list of nonzeros take."""
    if loop.is_call or loop.target.size == math.prod(loop.shape):
        return 0
    kind, listed = loop.target.type, loop.operands[0].size if loop.skips_zeros else 0
    last = next(size for size in reversed(loop.shape) if size > 1)
    sums = min(last, _MOST_PANEL_VECTORS * VECTOR_BYTES // ITEM_BYTES[kind])
    return sums * item_bytes[kind] + listed * item_bytes["int"]


def block(head: str, body: Sequence[str]) -> list[str]:
    if head and len(body) == 1 and len(head) + len(body[0]) < 90:
        return [f"{head} {body[0]}"]
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in body), "}"]


def for_loop(index: str, end: int | str, body: Sequence[str], step: int = 1) -> list[str]:
    advance = f"++{index}" if step == 1 else f"{index} += {step}"
    return block(f"for (int {index} = 0; {index} < {end}; {advance})", body)


def _each(count: str, statement: str) -> list[str]:
    return ["$UNROLLED", *for_loop("j", count, [statement])]


def call_lines(loop: Loop) -> list[str]:
    """Returns C for a loop that `is_call`. Each array stands for the address of its first item."""
    target, *operands = (
        f"({x.array} + {x.offset})" if x.offset else x.array for x in (loop.target, *loop.operands)
    )
    return [f"{loop.formula.format(*operands, y=target)};"]


class LoopWriter:
    """Writes a loop as C. If it `is_first`, it overwrites its target instead of adding to it."""

    def __init__(self, loop: Loop, is_first: bool) -> None:
        self.loop, self.is_first, self.shape = loop, is_first, loop.shape
        self.axes = [axis for axis, size in enumerate(self.shape) if size > 1]
        self.summed = [axis for axis in self.axes if not self._stride(loop.target, axis)]
        self.lanes = VECTOR_BYTES // ITEM_BYTES[loop.target.type]

    def _stride(self, tensor: CTensor, axis: int) -> int:
        shape = (1,) * (len(self.shape) - len(tensor.shape)) + tensor.shape
        return math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0

    def _place(self, tensor: CTensor, last: str) -> str:
        """Returns the C index of an item. `last` replaces the counter of the last axis."""
        terms = [str(tensor.offset)] if tensor.offset else []
        cast = f"({INDEX})" if tensor.size > _MOST_SHORT_INT else ""
        for axis in self.axes:
            index = last if last and axis == self.axes[-1] else f"i{axis}"
            if stride := self._stride(tensor, axis):
                terms.append(index if stride == 1 else f"{cast}{index} * {stride}")
        return " + ".join(terms) or "0"

    def _item(self, tensor: CTensor, last: str = "", vector: str = "") -> str:
        """Returns C for an item, or for the j-th `vector` from there unless it is broadcast."""
        if not tensor.shape:
            return tensor.array
        array, place = tensor.array, self._place(tensor, last)
        if vector and self._stride(tensor, self.axes[-1]):
            if tensor.is_table:
                return f"$VECTOR_AT({vector}, {array}, {place}, j)"
            return f"((const {vector} *)&{array}[{place}])[j]"
        if tensor.is_table:
            return f"$AT({array}, {place})"
        return f"({place})" if array == COUNTER else f"{array}[{place}]"

    def _term(self, last: str = "", vector: str = "") -> str:
        return self.loop.formula.format(*(self._item(x, last, vector) for x in self.loop.operands))

    def _store(self, value: str) -> str:
        return f"{self._item(self.loop.target)} {'=' if self.is_first else '+='} {value};"

    def _over(self, axes: Sequence[int], body: list[str]) -> list[str]:
        for axis in reversed(axes):
            body = for_loop(f"i{axis}", self.shape[axis], body)
        return body

    def lines(self) -> list[str]:
        if not self.summed:
            return self._over(self.axes, [self._store(self._term())])
        kept = [axis for axis in self.axes[:-1] if axis not in self.summed]
        body = [*(self._dot() if self.axes[-1] in self.summed else self._panels())]
        return self._over(kept, body) if kept else block("", body)

    def _sums(self, width: int) -> tuple[str, str, list[str]]:
        """Returns the type, the count and the declaration of accumulators for `width` items."""
        is_wide = not width * VECTOR_BYTES // self.lanes % WIDE_BYTES
        vector = "$wide" if is_wide else "$vector"
        count = f"{width} / $LANES({vector})"
        declaration = [f"const {vector} zero = {{0}};", f"{vector} sums[{count}];"]
        return vector, count, declaration + _each(count, "sums[j] = zero;")

    def _dot(self) -> Iterator[str]:
        """Yields a sum along the last axis, into up to four vectors and then across lanes."""
        last, size = self.axes[-1], self.shape[self.axes[-1]]
        width = min(size // (2 * self.lanes), 4) * self.lanes
        whole = size - size % width if width else 0
        yield f"{self.loop.target.type} sum = 0;"
        if whole:
            vector, count, declaration = self._sums(width)
            yield from declaration
            step = _each(count, f"sums[j] += {self._term('p', vector)};")
            yield from self._over(self.summed[:-1], for_loop("p", whole, step, width))
            yield f"{vector} total = zero;"
            yield from _each(count, "total += sums[j];")
            lane = f"((const {self.loop.target.type} *)&total)[j]"
            yield from _each(f"$LANES({vector})", f"sum += {lane};")
        if whole < size:
            rest = (
                f"for (int i{last} = {whole}; i{last} < {size}; ++i{last}) sum += {self._term()};"
            )
            yield from self._over(self.summed[:-1], [rest])
        yield self._store("sum")

    def _panels(self) -> Iterator[str]:
        """Yields a sum along other axes, for as many columns at a time as fit in registers."""
        last, size = self.axes[-1], self.shape[self.axes[-1]]
        in_vectors, width = size - size % self.lanes, _PANEL_VECTORS * self.lanes
        whole = max(0, -((_MOST_PANEL_VECTORS * self.lanes - in_vectors) // width)) * width
        if self.loop.skips_zeros:
            (axis,), first = self.summed, self._item(self.loop.operands[0])
            yield f"int used[{self.shape[axis]}], count = 0;"
            yield from self._over(
                [axis], [f"used[count] = i{axis};", f"count += $nonzero({first});"]
            )
        if whole:
            yield from for_loop("p", whole, self._panel("p", width), width)
        if whole < in_vectors:
            yield from block("", self._panel(str(whole), in_vectors - whole))
        if in_vectors < size:
            body = self._over(self.summed, [f"sum += {self._term()};"])
            body = [f"{self.loop.target.type} sum = 0;", *body, self._store("sum")]
            yield from block(f"for (int i{last} = {in_vectors}; i{last} < {size}; ++i{last})", body)

    def _panel(self, first: str, width: int) -> list[str]:
        vector, count, declaration = self._sums(width)
        body = _each(count, f"sums[j] += {self._term(first, vector)};")
        if self.loop.skips_zeros:
            body = for_loop("n", "count", [f"const int i{self.summed[0]} = used[n];", *body])
        else:
            body = self._over(self.summed, body)
        target = f"(({vector} *)&{self._item(self.loop.target, first)})[j]"
        store = _each(count, f"{target} {'=' if self.is_first else '+='} sums[j];")
        return [*declaration, *body, *store]
