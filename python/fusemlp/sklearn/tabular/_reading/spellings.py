"""Which spellings are one category."""

from __future__ import annotations

import contextlib
import datetime as dt
import unicodedata
from decimal import Decimal
from typing import Any

import numpy as np

from ..._types import Array
from .cells import folded
from .deadlines import in_blocks

# A spelling with this many rows can be learned by itself, so nothing is lost by keeping it apart.
_ENOUGH_ROWS = 30
_LEAST_T = 3


def spelling(cell: Any) -> str:
    """Blank text is a missing value, and is spelt "" like one."""
    if type(cell) is str:
        return "" if cell.isspace() else cell
    if isinstance(cell, dt.datetime) and cell.tzinfo is None and cell.time() == dt.time():
        cell = cell.date()
    text = "" if cell is None else str(cell)
    return text if text.strip() else ""


def trimmed(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def meaning(text: str) -> object:
    """Equal for all the ways in which one value is spelt: "Ely" and "ELY"; 7, 7.0 and "007"."""
    text = folded(text)
    if len(text) < 40 and text[:1] in "+-.0123456789" and "_" not in text:
        with contextlib.suppress(ArithmeticError):
            if (number := Decimal(text)).is_finite() and abs(number.adjusted()) < 40:
                return number
    return {"true": 1, "false": 0}.get(text, text)


def single_precision(text: str) -> object:
    """Equal for a fraction in float64 and in float32. Other text stays as it is."""
    if "." in text and isinstance(number := meaning(text), Decimal) and -(2**16) < number < 2**16:
        return float(np.float32(float(number)))
    return text


def usual_spellings(text: str, with_spaces: bool) -> set[str]:
    """Returns ways to write a category that programs and people often use."""
    short = trimmed(text)
    forms = {text, short, unicodedata.normalize("NFD", short)}
    if isinstance(number := meaning(text), Decimal | int):
        forms |= {str(float(number)), f"{Decimal(number).normalize():f}"}
        if -(2**16) < number < 2**16:
            forms |= {str(float(np.float32(float(number)))), str(np.float32(float(number)))}
        if number == int(number):
            forms |= {f"{int(number)}{ending}" for ending in (".", ".0", ".00", ".000")}
            forms |= {f"{int(number):0{width}}" for width in range(1, 7)}
            forms |= {0: {"false"}, 1: {"true"}}.get(int(number), set())
        else:
            forms |= {f"{Decimal(number).normalize():f}{zeros}" for zeros in ("0", "00")}
    cases = str, str.lower, str.upper, str.title, str.capitalize, str.casefold, str.swapcase
    forms = {case(form) for form in forms for case in cases}
    spaces = ("", " ", "  ", "\t", "\N{NO-BREAK SPACE}") if with_spaces else ("",)
    return {before + form + after for form in forms for before in spaces for after in spaces}


def merge_spellings(
    texts: list[str], indices: Array, signals: Array, deadline: float | None
) -> Array:
    """For each text, the one that stands for it. `places` has each row's text.

    A rare spelling joins the commonest of its meaning, unless the target tells the two apart.
    """
    heads = np.arange(len(texts))
    for key in (trimmed, meaning):
        at = heads[indices]
        rows = np.bincount(at, minlength=len(texts))
        own = np.argsort(-rows, kind="stable")[: np.count_nonzero(rows)]
        first: dict[object, int] = {}
        blocks = in_blocks(own.tolist(), deadline)
        main = np.array([first.setdefault(key(texts[x]), x) for block in blocks for x in block])
        joins = (own != main) & (rows[own] < _ENOUGH_ROWS)
        own, main = own[joins], main[joins]
        differs = np.zeros(len(own), bool)
        for signal in signals.T if len(own) else ():
            means = np.bincount(at, signal, len(texts)) / np.maximum(rows, 1)
            squares = np.bincount(at, (signal - means[at]) ** 2, len(texts))
            variance = (squares[own] + squares[main] + 1e-9) / np.maximum(
                rows[own] + rows[main] - 2, 1
            )
            error = np.sqrt(variance * (1 / rows[own] + 1 / rows[main]))
            differs |= (rows[own] > 1) & (abs(means[own] - means[main]) > _LEAST_T * error)
        moves = np.arange(len(texts))
        moves[own[~differs]] = main[~differs]
        heads = moves[heads]
    return heads
