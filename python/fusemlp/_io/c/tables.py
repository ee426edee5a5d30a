"""The text of constant arrays, and of the code that reads them from flash on AVR.

AVR keeps flash in an address space of its own, which an ordinary pointer cannot reach. So all
code reads a table through the macro $AT, which on any other processor is a plain subscript.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..._data import Array
from .loops import AVR_ITEM_BYTES, block
from .program import c_type, literal

ACCESS = """\
#ifdef __AVR__
#define $AT(table, place) table##_at(place)
#define $VECTOR_AT(type, table, place, j) table##_at((place) + (j))
#ifdef __AVR_HAVE_ELPM__
/* The tables go among the code, which leaves the first 64 KB to the program's PROGMEM data. */
#define $CONSTANT __attribute__((section(".text.$tables")))
#define $LOAD(item, table, place) \\
  memcpy_PF(&item, __extension__ pgm_get_far_address(table) + (size_t)(place) * sizeof item, \\
            sizeof item)
#else
#define $CONSTANT PROGMEM
#define $LOAD(item, table, place) memcpy_P(&item, &table[place], sizeof item)
#endif
#else
#define $AT(table, place) table[place]
#define $VECTOR_AT(type, table, place, j) ((const type *)&table[place])[j]
#define $CONSTANT $ALIGNED
#endif"""
# An array on AVR must be smaller than 32 KB, so a table is cut into parts there.
_PART_BYTES = 2**14
# No AVR has this much flash, so the tables of a larger model are left whole.
_MOST_FLASH_BYTES = 2**19


def _lines(items: Iterable[str], in_line: int) -> Iterator[str]:
    items = iter(items)
    while line := ", ".join(itertools.islice(items, in_line)):
        yield f"  {line},\n"


def _integer(number: Any) -> str:
    return f"0x{number:08x}" if number.dtype == np.uint32 else str(number)


def _utf8(label: Any) -> bytes:
    data = str(label).encode(errors="replace")
    if 0 in data or len(data) > 4095:
        raise ValueError(
            f"A C string cannot hold the label {str(label)[:50]!r}: it has a zero byte, or more "
            "than 4,095 bytes."
        )
    return data


class Strings:
    """Labels or column names, both as C literals and packed into tables."""

    def __init__(self, labels: Iterable[Any]) -> None:
        self.items = [_utf8(x) for x in labels]
        self.sizes = np.array([len(x) + 1 for x in self.items])

    def initializer(self) -> str:
        """Only letters, digits and harmless marks are not escaped."""
        texts = (
            re.sub(rb"[^\w .,:;()+=<>-]", lambda x: b"\\%03o" % x[0][0], x) for x in self.items
        )
        return "{\n" + "".join(_lines((f'"{x.decode()}"' for x in texts), 1)) + "}"

    def packed(self) -> Array:
        """Each string and its zero byte."""
        return np.frombuffer(b"\0".join(self.items) + b"\0", np.uint8)

    def starts(self) -> Array:
        return np.cumsum(self.sizes) - self.sizes


def avr_flash_bytes(tables: Mapping[str, Array]) -> int:
    return sum(x.size * AVR_ITEM_BYTES[c_type(x.dtype)] for x in tables.values())


def _reader(kind: str, parts: list[str], part_size: int) -> list[str]:
    """The function that $AT calls on AVR."""
    body = [f"{kind} item;"]
    for start, part in zip(itertools.count(0, part_size), parts, strict=False):
        test = f"if (place < {start + part_size}) " if part != parts[-1] else ""
        place = f"place - {start}" if start else "place"
        body.append(f"{'else ' if start else ''}{test}$LOAD(item, {part}, {place});")
    return block(f"static {kind} {parts[0]}_at(int32_t place)", [*body, "return item;"])


def _table(name: str, array: Array, part_size: int) -> Iterator[str]:
    # On AVR, code may follow a table, and must start at an even address.
    kind, items = c_type(array.dtype), np.pad(array.ravel(), (0, array.nbytes % 2))
    starts = range(0, array.size, part_size)
    parts = [f"{name}_part{start // part_size}" if start else name for start in starts]
    for part, start in zip(parts, starts, strict=True):
        head = f"static const {kind} {part}[] $CONSTANT = {{\n"
        yield f"#ifdef __AVR__\n}};\n{head}#endif\n" if start else head
        numbers = items[start:] if part == parts[-1] else items[start : start + part_size]
        texts = map(literal if array.dtype.kind == "f" else _integer, numbers)
        yield from _lines(texts, min(24 // array.itemsize, 16))
    yield "\n".join(["};", "#ifdef __AVR__", *_reader(kind, parts, part_size), "#endif\n\n"])


def definitions(tables: Mapping[str, Array]) -> Iterator[str]:
    is_cut = avr_flash_bytes(tables) <= _MOST_FLASH_BYTES
    for name, array in tables.items():
        yield from _table(name, array, _PART_BYTES // array.itemsize if is_cut else array.size)
