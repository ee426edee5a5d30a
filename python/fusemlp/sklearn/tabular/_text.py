"""Free text: TF-IDF of hashed character 3- and 4-grams, reduced to a few numbers.

Some are its main directions, by a singular value decomposition. The others are a ridge regression
of the target, which finds telling words that are too rare to make a direction.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
from sklearn.utils.extmath import randomized_svd

from ..._data import Array
from ._cells import Cells, Raw, as_cells, folded, is_marker
from ._features import Encoded, Reading, check_table
from ._signals import Signals
from ._spellings import spelling

_BITS = 15
_DIRECTIONS = 24
# The characters that are hashed at a time, and that the reductions are learned from.
_BLOCK_CHARACTERS, _SAMPLE_CHARACTERS = 2**19, 2**21
_RIDGE, _RIDGE_STEPS, _FOLDS = 0.5, 20, 5
_WORD = re.compile(r"[^\W\d_]{2,}\S*|[\u0e00-\u0e7f\u3040-\u9fff]{2}")
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{2}")


def is_prose(cells: list[Any]) -> bool:
    """Whether most cells have several words. Two Chinese, Japanese or Thai signs count as one."""
    texts = [cell[:200] for cell in cells if isinstance(cell, str)]
    words = sum(max(len(_WORD.findall(text)), len(_UNSPACED.findall(text))) for text in texts)
    return words >= 1.5 * len(cells) > 0


def _texts(cells: Cells) -> list[str]:
    return ["" if is_marker(cell) else f" {folded(spelling(cell))} " for cell in cells.distinct]


def _counts(texts: list[str]) -> Any:
    """A row for each text, with an entry for each n-gram: repeats are not yet added up."""
    lengths = np.array([len(text) for text in texts])
    points = np.frombuffer(("".join(texts) + "\0" * 3).encode("utf-32-le", "replace"), np.uint32)
    grams, code = np.empty((len(points) - 3, 2), np.uint32), np.zeros(len(points) - 3, np.uint32)
    for size in range(1, 5):
        code = (code + points[size - 1 : len(points) - 4 + size]) * np.uint32(0x9E3779B1)
        code ^= code >> 15
        if size > 2:
            grams[:, size - 3] = code * np.uint32(0x85EBCA6B) >> 32 - _BITS
    # An n-gram that runs into the next text counts for nothing.
    ends = lengths.cumsum()
    left = np.repeat(ends, lengths) - np.arange(len(grams))
    is_whole = (left[:, None] >= (3, 4)).astype(np.float32)
    parts = is_whole.ravel(), grams.view(np.int32).ravel(), 2 * np.append(0, ends)
    return scipy.sparse.csr_array(parts, shape=(len(texts), 2**_BITS))


def _weighted(counts: Any, rarity: Array) -> Any:
    """Rows of about unit length."""
    counts.data *= rarity[counts.indices]
    squares = scipy.sparse.csr_array((counts.data**2, counts.indices, counts.indptr), counts.shape)
    lengths = np.sqrt(squares @ np.ones(counts.shape[1], np.float32))
    counts.data /= np.repeat(np.maximum(lengths, 1e-6), np.diff(counts.indptr))
    return counts


def _blocks(texts: list[str]) -> Iterator[slice]:
    sizes = np.cumsum([len(text) + 1 for text in texts]) // _BLOCK_CHARACTERS
    edges = [0, *(np.flatnonzero(np.diff(sizes)) + 1).tolist(), len(texts)]
    return map(slice, edges, edges[1:])


def _ridge(X: Any, signals: Signals) -> tuple[Array, Array]:
    """The weights from all rows, and each row's prediction from the other folds.

    One run of conjugate gradients solves for every fold and every signal, as columns.
    """
    values, weights, turns = signals
    folds, width = turns % _FOLDS, values.shape[1]
    masks = (folds[:, None] != np.arange(_FOLDS + 1)) * weights[:, None]
    masks = masks.repeat(width, axis=1).astype(np.float32)
    residual = X.T @ (masks * np.tile(values, _FOLDS + 1))
    solution, direction, size = np.zeros_like(residual), residual.copy(), (residual**2).sum(axis=0)
    for _ in range(_RIDGE_STEPS):
        image = X.T @ (masks * (X @ direction)) + _RIDGE * direction
        step = size / np.maximum((direction * image).sum(axis=0), 1e-30)
        solution += step * direction
        residual -= step * image
        size, before = (residual**2).sum(axis=0), size
        direction = residual + size / np.maximum(before, 1e-30) * direction
    by_fold = (X @ solution).reshape(len(folds), -1, width)
    return solution[:, -width:], by_fold[np.arange(len(folds)), folds]


@dataclass(kw_only=True)
class TextReading(Reading):
    kind: ClassVar[str] = "text"
    # For each hash: its rarity, and then its weight in each number.
    table: Array = field(default_factory=lambda: np.zeros((2**_BITS, 1), np.float32))
    # For each number, and last the logarithm of the length: what is taken off, and a factor.
    scaling: Array = field(default_factory=lambda: np.zeros((2, 1), np.float32))
    missing: float = math.nan

    def __post_init__(self) -> None:
        check_table("table", self.table, 2**_BITS)
        check_table("scaling", self.scaling, 2)
        if not self.scaling.shape[1] == self.table.shape[1] > 0:
            raise ValueError("text needs a scaling for each number")
        self.features, self.missing = [], float(self.missing)

    @property
    def layout(self) -> str:
        return f"{self.plain_width} numbers"

    @property
    def plain_width(self) -> int:
        return self.table.shape[1]

    def fit(self, cells: Cells, signals: Signals) -> Encoded:
        texts = _texts(cells)
        lengths = np.array([len(text) for text in texts])[cells.places]
        self.missing = float(np.mean(lengths == 0))
        order = np.random.RandomState(0).permutation(len(lengths))
        sample = order[
            : max(200, np.searchsorted((lengths[order] + 8).cumsum(), _SAMPLE_CHARACTERS))
        ]
        counts = _counts([texts[place] for place in cells.places[sample]])
        present = counts.copy()
        present.sum_duplicates()
        holders = np.bincount(present.indices[present.data > 0], minlength=2**_BITS)
        rarity = (np.log((1 + len(sample)) / (1 + holders)) + 1).astype(np.float32)
        X = _weighted(counts, rarity)
        X.sum_duplicates()
        directions = randomized_svd(X, min(_DIRECTIONS, len(sample)), n_iter=3, random_state=0)[2].T
        scores, held_out = _ridge(X, signals.at(sample))
        self.table = np.column_stack([rarity, directions, scores]).astype(np.float32)
        numbers = self._numbers(texts)[cells.places]
        numbers[sample, -1 - scores.shape[1] : -1] = held_out
        # The directions keep their proportions, and together count as much as a few columns.
        spread = numbers.std(axis=0)
        spread[: directions.shape[1]] = 2 * np.sqrt(np.mean(spread[: directions.shape[1]] ** 2))
        spread[directions.shape[1] : -1] = 1
        self.scaling = np.stack([numbers.mean(axis=0), 1 / np.maximum(spread, 1e-3)]).astype(
            np.float32
        )
        return Encoded(plain=self._scaled(numbers))

    def encode(self, title: str, raw: Raw) -> Encoded:
        cells = as_cells(title, raw)
        return Encoded(plain=self._scaled(self._numbers(_texts(cells)))[cells.places])

    def _numbers(self, texts: list[str]) -> Array:
        numbers = np.empty((len(texts), self.plain_width), np.float32)
        for block in _blocks(texts):
            numbers[block, :-1] = (_weighted(_counts(texts[block]), self.table[:, 0]) @ self.table)[
                :, 1:
            ]
        numbers[:, -1] = np.log1p([len(text) for text in texts])
        return numbers

    def _scaled(self, numbers: Array) -> Array:
        numbers -= self.scaling[0]
        numbers *= self.scaling[1]
        return np.clip(numbers, -6, 6, out=numbers)
