"""Reads free text as the TF-IDF of hashed character 3- and 4-grams, reduced to a few inputs.

Some inputs are the leading components of a singular value decomposition. The others are a ridge
regression of the target, which finds predictive words that are too rare to form a component.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
from sklearn.utils.extmath import randomized_svd

from .... import _checks
from ..._types import Array
from .cells import Cells, RawColumn, as_cells, folded, is_missing
from .deadlines import OutOfTimeError, seconds_left
from .features import EncodedColumn, Reading, check_table
from .spellings import cell_text
from .target_columns import TargetColumns

_BITS = 15
_COMPONENTS = 24
# _BLOCK_CHARACTERS are hashed at a time, and a sample of _SAMPLE_CHARACTERS is learned from.
_BLOCK_CHARACTERS, _SAMPLE_CHARACTERS = 2**19, 2**21
# The sample has at least this many texts if possible, and takes excerpts of long ones to fit them.
_LEAST_TEXTS = 200
# An excerpt has up to _PIECES pieces of at least _LEAST_PIECE characters, from all over its text.
_PIECES, _LEAST_PIECE = 8, 200
# Under a deadline, the speed is measured on _PROBE_CHARACTERS. The sample keeps at least
# _LEAST_SAMPLE characters, and each text at least _LEAST_EXCERPT.
_PROBE_CHARACTERS, _LEAST_SAMPLE, _LEAST_EXCERPT = 2**15, 2**14, 32
# The costs of learning from a character, and of starting on a text, in characters that are read.
_LEARNING_COST, _TEXT_COST = 12, 24
_RIDGE, _RIDGE_STEPS, RIDGE_FOLDS = 0.5, 20, 5
# Inputs are cut off at this many of their deviations.
FURTHEST_INPUT = 6.0
_WORD = re.compile(r"[^\W\d_]{2,}\S*|[\u0e00-\u0e7f\u3040-\u9fff]{2}")
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{2}")


def is_prose(cells: list[Any]) -> bool:
    """Whether most cells have several words. Two Chinese, Japanese or Thai signs count as one."""
    texts = [cell[:200] for cell in cells if isinstance(cell, str)]
    words = sum(max(len(_WORD.findall(text)), len(_UNSPACED.findall(text))) for text in texts)
    return words >= 1.5 * len(cells) > 0


def _excerpt(text: str, size: int) -> str:
    if len(text) <= size:
        return text
    pieces = min(max(size // _LEAST_PIECE, 1), _PIECES)
    step = (len(text) - size // pieces) // max(pieces - 1, 1)
    return " ".join(text[step * x : step * x + size // pieces] for x in range(pieces))


def _tidy(text: str, size: int | None) -> str:
    """Returns the text that is hashed, from at most `size` characters of the given one."""
    return "" if is_missing(text) else f" {folded(text if size is None else _excerpt(text, size))} "


def _counts(texts: list[str]) -> Any:
    """Returns a sparse row for each text, with an entry for each n-gram. Repeats are not summed."""
    lengths = np.array([len(text) for text in texts])
    joined = "".join(texts) + "\0" * 3
    characters = np.frombuffer(joined.encode("utf-32-le", "replace"), np.uint32)
    grams, code = np.empty((lengths.sum(), 2), np.uint32), np.zeros(lengths.sum(), np.uint32)
    for size in range(1, 5):
        code = (code + characters[size - 1 : len(characters) - 4 + size]) * np.uint32(0x9E3779B1)
        code ^= code >> 15
        if size > 2:
            grams[:, size - 3] = code * np.uint32(0x85EBCA6B) >> 32 - _BITS
    # An n-gram that runs into the next text counts for nothing.
    ends = lengths.cumsum()
    left = np.repeat(ends, lengths) - np.arange(len(grams))
    is_whole = (left[:, None] >= (3, 4)).astype(np.float32)
    parts = is_whole.ravel(), grams.view(np.int32).ravel(), 2 * np.append(0, ends)
    return scipy.sparse.csr_array(parts, shape=(len(texts), 2**_BITS))


def _tf_idf(counts: Any, idf: Array) -> Any:
    """Weights the counts in place by `idf`, and scales each row to about unit length."""
    counts.data *= idf[counts.indices]
    squares = scipy.sparse.csr_array((counts.data**2, counts.indices, counts.indptr), counts.shape)
    lengths = np.sqrt(squares @ np.ones(counts.shape[1], np.float32))
    counts.data /= np.repeat(np.maximum(lengths, 1e-6), np.diff(counts.indptr))
    return counts


def _blocks(texts: list[str]) -> Iterator[slice]:
    sizes = np.cumsum([len(text) + 1 for text in texts]) // _BLOCK_CHARACTERS
    edges = [0, *(np.flatnonzero(np.diff(sizes)) + 1).tolist(), len(texts)]
    return map(slice, edges, edges[1:])


def _project(texts: list[str], table: Array) -> Array:
    """Multiplies the texts' TF-IDF by the table, whose first column is the IDF itself."""
    numbers, idf = np.empty((len(texts), table.shape[1] - 1), np.float32), table[:, 0].copy()
    for block in _blocks(texts):
        numbers[block] = (_tf_idf(_counts(texts[block]), idf) @ table)[:, 1:]
    return numbers


def _longest_within(lengths: Array, total: float) -> int:
    """Returns the greatest length to which texts can be cut for their lengths to fit the total."""
    lengths = np.sort(lengths)
    spare = total - (lengths.cumsum() - lengths)
    return int((spare / np.arange(len(lengths), 0, -1)).max())


def _sizes_within(texts: list[str], lengths: Array, deadline: float | None) -> tuple[int, int]:
    """Returns how many characters to read of each text, and to learn from, to meet the deadline."""
    if deadline is None or lengths.sum() <= 2 * _PROBE_CHARACTERS:
        return _BLOCK_CHARACTERS, _SAMPLE_CHARACTERS
    costs = np.minimum(lengths, _PROBE_CHARACTERS) + _TEXT_COST
    count = int(costs.cumsum().searchsorted(_PROBE_CHARACTERS)) + 1
    table, durations = np.ones((2**_BITS, _COMPONENTS + 2), np.float32), []
    for _ in range(2):  # the first run may be slowed by cold caches or another process
        start = time.perf_counter()
        _project([_tidy(text, _PROBE_CHARACTERS) for text in texts[:count]], table)
        durations.append(time.perf_counter() - start)
    affordable = seconds_left(deadline) / min(durations) * costs[:count].sum()
    affordable -= _TEXT_COST * len(texts)
    # Reading every text whole comes first, but leaves a quarter of the time for learning.
    longest = min(_longest_within(lengths, 0.75 * affordable), _BLOCK_CHARACTERS)
    if longest < _LEAST_EXCERPT:
        raise OutOfTimeError
    sample = (affordable - np.minimum(lengths, longest).sum()) / _LEARNING_COST
    return longest, int(np.clip(sample, _LEAST_SAMPLE, _SAMPLE_CHARACTERS))


def ridge_weights(X: Any, targets: TargetColumns) -> Array:
    """Returns ridge weights for the target columns without each fold in turn, then from all rows.

    One run of conjugate gradients solves for every fold and every target, as columns.
    """
    values, weights, order, _ = targets
    folds, width = order % RIDGE_FOLDS, values.shape[1]
    masks = (folds[:, None] != np.arange(RIDGE_FOLDS + 1)) * weights[:, None]
    masks = masks.repeat(width, axis=1).astype(np.float32)
    residual = X.T @ (masks * np.tile(values, RIDGE_FOLDS + 1))
    solution, direction, size = np.zeros_like(residual), residual.copy(), (residual**2).sum(axis=0)
    for _ in range(_RIDGE_STEPS):
        product = X.T @ (masks * (X @ direction)) + _RIDGE * direction
        step = size / np.maximum((direction * product).sum(axis=0), 1e-30)
        solution += step * direction
        residual -= step * product
        size, before = (residual**2).sum(axis=0), size
        direction = residual + size / np.maximum(before, 1e-30) * direction
    return solution


def scaling_of(numbers: Array, components: int, scores: int) -> Array:
    """Returns a mean and a factor for some components, then ridge scores, then other numbers."""
    # The components keep their proportions, and together count as much as a few columns.
    spread = numbers.std(axis=0, dtype=np.float64)
    spread[:components] = 2 * np.sqrt(np.mean(spread[:components] ** 2))
    spread[components:][:scores] = np.maximum(spread[components:][:scores], 1)
    # What did not vary in training has no effect.
    factors = (spread > 1e-6) / np.maximum(spread, 1e-3)
    return np.array([numbers.mean(axis=0, dtype=np.float64), factors], np.float32)


def scale_in_place(numbers: Array, scaling: Array) -> Array:
    """Applies a result of `scaling_of` to the numbers, and returns them."""
    numbers -= scaling[0]
    numbers *= scaling[1]
    return np.clip(numbers, -FURTHEST_INPUT, FURTHEST_INPUT, out=numbers)


def _learn(texts: list[str], targets: TargetColumns) -> tuple[Array, Array, Array]:
    """Returns each hash's IDF, its weights in the components, and its `ridge_weights`."""
    counts = _counts(texts)
    present = counts.copy()
    present.sum_duplicates()
    document_counts = np.bincount(present.indices[present.data > 0], minlength=2**_BITS)
    idf = (np.log((1 + len(texts)) / (1 + document_counts)) + 1).astype(np.float32)
    X = _tf_idf(counts, idf)
    X.sum_duplicates()
    # A small sample has few of the hashes, and is solved sooner without the others.
    seen = np.union1d(np.flatnonzero(document_counts), range(_COMPONENTS))
    X = X[:, seen]
    components = randomized_svd(X, min(_COMPONENTS, len(texts)), n_iter=3, random_state=0)[2].T
    found = np.hstack([components, ridge_weights(X, targets)])
    weights = np.zeros((2**_BITS, found.shape[1]), np.float32)
    weights[seen] = found
    return idf, weights[:, : components.shape[1]], weights[:, components.shape[1] :]


@dataclass(kw_only=True)
class TextReading(Reading):
    """The reading of a column of free text."""

    kind: ClassVar[str] = "text"
    # Each hash has a row with its inverse document frequency, and then its weight in each input.
    table: Array = field(default_factory=lambda: np.zeros((2**_BITS, 1), np.float32))
    # The two rows have each input's mean and factor. The last input is the logarithm of the length.
    scaling: Array = field(default_factory=lambda: np.zeros((2, 1), np.float32))
    missing: float = math.nan
    longest: int | None = None  # a text with more characters is read by an excerpt of that many
    rules: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.longest is not None:
            _checks.whole("longest", self.longest)
        check_table("table", self.table, 2**_BITS)
        check_table("scaling", self.scaling, 2)
        if not self.scaling.shape[1] == self.table.shape[1] > 0:
            raise ValueError("text needs a scaling for each number")

    @property
    def layout(self) -> str:
        return f"{self.plain_width} numbers"

    @property
    def plain_width(self) -> int:
        return self.table.shape[1]

    def fit(
        self, cells: Cells, targets: TargetColumns, deadline: float | None = None
    ) -> EncodedColumn:
        given = [cell_text(cell) for cell in cells.distinct]
        lengths = np.array([len(text) for text in given])
        self.longest, characters = _sizes_within(given, lengths, deadline)
        texts = [_tidy(text, self.longest) for text in given]
        self.missing = float(np.mean(np.array([not text for text in texts])[cells.indices]))
        order = np.random.RandomState(0).permutation(len(cells.indices))
        sizes = np.minimum(lengths, self.longest)[cells.indices[order]] + 10
        sample = order[: max(_LEAST_TEXTS, sizes.cumsum().searchsorted(characters))]
        size = max(_longest_within(sizes[: len(sample)], characters), _LEAST_EXCERPT)
        chosen = [texts[index] for index in cells.indices[sample]]
        idf, components, ridge = _learn([_excerpt(x, size) for x in chosen], targets.at(sample))
        width, first = targets.values.shape[1], components.shape[1]
        self.table = np.column_stack([idf, components, ridge[:, -width:]])
        numbers = self._numbers(given, texts)[cells.indices]
        # A row of the sample gets its scores from the other folds, or they would hold its target.
        by_fold = _project(chosen, np.column_stack([idf, ridge[:, :-width]]))
        folds = targets.order[sample] % RIDGE_FOLDS
        by_fold = by_fold.reshape(len(sample), -1, width)
        numbers[sample, first:-1] = by_fold[range(len(sample)), folds]
        self.scaling = scaling_of(numbers, first, width)
        return EncodedColumn(plain=scale_in_place(numbers, self.scaling))

    def encode(self, title: str, raw: RawColumn) -> EncodedColumn:
        cells = as_cells(title, raw)
        given = [cell_text(cell) for cell in cells.distinct]
        numbers = self._numbers(given, [_tidy(text, self.longest) for text in given])
        return EncodedColumn(plain=scale_in_place(numbers, self.scaling)[cells.indices])

    def _numbers(self, given: list[str], texts: list[str]) -> Array:
        """Returns the unscaled numbers of texts, from their given and their tidied forms."""
        longest = self.longest or math.inf
        lengths = [len(x if len(x) > longest else y) for x, y in zip(given, texts, strict=True)]
        return np.column_stack([_project(texts, self.table), np.log1p(lengths).astype(np.float32)])
