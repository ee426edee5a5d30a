"""Decides which spellings are the same category."""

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
# A rarer one stays apart only if its mean target differs by this t statistic.
_LEAST_T = 3


def cell_text(cell: Any) -> str:
    """Returns a cell as text. A missing value and blank text both give ""."""
    if type(cell) is str:
        return "" if cell.isspace() else cell
    if isinstance(cell, dt.datetime) and cell.tzinfo is None and cell.time() == dt.time():
        cell = cell.date()
    text = "" if cell is None else str(cell)
    return text if text.strip() else ""


def trimmed(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def canonical_value(text: str) -> object:
    """Returns the same for all spellings of one value, such as "Ely" and "ELY", or 7 and "007"."""
    text = folded(text)
    if len(text) < 40 and text[:1] in "+-.0123456789" and "_" not in text:
        with contextlib.suppress(ArithmeticError):
            if (number := Decimal(text)).is_finite() and abs(number.adjusted()) < 40:
                return number
    return {"true": 1, "false": 0}.get(text, text)


def single_precision(text: str) -> object:
    """Returns a decimal fraction rounded to float32, and any other text as it is."""
    number = canonical_value(text) if "." in text else None
    if isinstance(number, Decimal) and -(2**16) < number < 2**16:
        return float(np.float32(float(number)))
    return text


def usual_spellings(text: str, with_spaces: bool) -> set[str]:
    """Returns ways to write a category that programs and people often use."""
    short = trimmed(text)
    forms = {text, short, unicodedata.normalize("NFD", short)}
    if isinstance(number := canonical_value(text), Decimal | int):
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
    texts: list[str], indices: Array, targets: Array, deadline: float | None
) -> Array:
    """Returns for each text the index of the one that stands for it.

    `indices` has each row's text. A rare spelling joins the commonest with the same canonical
    value, unless the target tells the two apart.
    """
    merged = np.arange(len(texts))
    for key in (trimmed, canonical_value):
        row_texts = merged[indices]
        rows = np.bincount(row_texts, minlength=len(texts))
        rare = np.argsort(-rows, kind="stable")[: np.count_nonzero(rows)]
        first: dict[object, int] = {}
        blocks = in_blocks(rare.tolist(), deadline)
        common = np.array([first.setdefault(key(texts[x]), x) for block in blocks for x in block])
        joins = (rare != common) & (rows[rare] < _ENOUGH_ROWS)
        rare, common = rare[joins], common[joins]
        differs = np.zeros(len(rare), bool)
        for target in targets.T if len(rare) else ():
            means = np.bincount(row_texts, target, len(texts)) / np.maximum(rows, 1)
            squares = np.bincount(row_texts, (target - means[row_texts]) ** 2, len(texts))
            freedom = np.maximum(rows[rare] + rows[common] - 2, 1)
            variance = (squares[rare] + squares[common] + 1e-9) / freedom
            error = np.sqrt(variance * (1 / rows[rare] + 1 / rows[common]))
            differs |= (rows[rare] > 1) & (abs(means[rare] - means[common]) > _LEAST_T * error)
        moves = np.arange(len(texts))
        moves[rare[~differs]] = common[~differs]
        merged = moves[merged]
    return merged
