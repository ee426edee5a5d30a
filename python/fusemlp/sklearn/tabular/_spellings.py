"""Which spellings are one category."""

from __future__ import annotations

import contextlib
import datetime as dt
import unicodedata
from decimal import Decimal
from typing import Any

import numpy as np

from ..._data import Array
from ._cells import folded

# A spelling with this many rows can be learned by itself, so nothing is lost by keeping it apart.
_ENOUGH_ROWS = 30
_LEAST_T = 3


def spelling(cell: Any) -> str:
    """Blank text is a missing value, and is spelt "" like one."""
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


def merge_spellings(texts: list[str], places: Array, signals: Array) -> Array:
    """For each text, the one that stands for it. `places` has each row's text.

    A rare spelling joins the commonest of its meaning, unless the target tells the two apart.
    """
    heads = np.arange(len(texts))
    for key in (trimmed, meaning):
        at = heads[places]
        rows = np.bincount(at, minlength=len(texts))
        own = np.argsort(-rows, kind="stable")[: np.count_nonzero(rows)]
        first: dict[object, int] = {}
        main = np.array([first.setdefault(key(texts[x]), x) for x in own.tolist()])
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
