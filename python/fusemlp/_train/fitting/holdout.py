"""Chooses validation rows that training has not seen: not as copies, and not in an earlier fit.

Each row has a key from 0 to 1 that comes from its inputs and the model's seed, and the rows with
the lowest keys in each class are held out. So a row stays held out when others are added or the
order changes. The model remembers, for each recent fit, the lowest keys that it trained on.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._data import Array, Dataset, Gather, holdout_keys, row_hashes
from ..._engine import Model, State, TrainedRows

# A fit is recognised by the hashes of this many of its rows, and this many fits are remembered.
_PROBES, _MOST_FITS = 32, 16
# A key has few enough bits that adding the number of a class to it is exact.
_KEY_BITS = 36
# Fewer rows than this are not worth validating on, unless no more were asked for.
_LEAST_UNSEEN = 10
# An earlier fit is ignored if it had less than this share of the present rows.
_LEAST_OVERLAP = 0.02


class Holdout(NamedTuple):
    """The rows that a fit holds out."""

    is_held: Array
    floors: tuple[float, ...] = (0.0,)  # the lowest key that trains: in each class, or in all
    is_unseen: bool = True  # otherwise an earlier fit may have trained on them


def labels_of_rows(data: Dataset) -> Array:
    """The class of each row in use, or zeros if the target is not one label.

    Of several heads, the first with one label counts, and a row that lacks it is of class 0.
    """
    for number, cost in enumerate(data.cost.heads or [data.cost]):
        if cost.name in ("categorical", "bernoulli") and cost.target_width == 1:
            column = data.cost.columns_of(number)[0].start if data.cost.heads else 0
            return data.used(data.targets.array[:, column]).round().astype(np.int64)
    return np.zeros(data.rows, np.int64)


def probe_rows(rows: int) -> Array:
    """A few row numbers, spread evenly."""
    count = min(rows, _PROBES)
    return (2 * np.arange(count) + 1) * rows // max(2 * count, 1)


def _short(hashes: Array) -> Array:
    return hashes.astype(np.uint32)


def with_weight(data: Dataset) -> Dataset:
    """Returns the data without its rows of weight zero, which training learns nothing from."""
    return data if data.weights is None else data.sample(data.rows)


def remember_rows(
    model: Model, data: Dataset, is_whole: bool, floors: tuple[float, ...], gather: Gather
) -> None:
    """Records a fit's training rows in the model. Of chunks, only the first is known."""
    data = with_weight(data)
    state, rows = model.state, data.row_numbers(probe_rows(data.rows))
    own = _short(row_hashes(data.inputs, state.seed, rows)).tolist()
    shards, counts = zip(*gather(lambda: (own, data.rows)), strict=True)
    probes = sorted({x for shard in shards for x in shard})[:_PROBES]
    fit = TrainedRows(tuple(probes), sum(counts) if is_whole else 2**40, floors)
    earlier = [x for x in state.trained_rows if x != fit]
    model.state = state._replace(trained_rows=(*earlier, fit)[-_MOST_FITS:])


def _probes(state: State) -> Array:
    """The hashes by which all the remembered fits are recognised."""
    return np.array([x for fit in state.trained_rows for x in fit.probes], np.uint32)


def _lowest_trained(state: State, hashes: Array, classes: int) -> Array:
    """In each class, the lowest key that an earlier fit on some of these rows trained on."""
    lowest = np.ones(classes)
    probes = _probes(state)
    present = set(probes[np.isin(probes, _short(hashes))].tolist()) if len(probes) else set()
    for fit in state.trained_rows:
        # One match may be chance, or a row that any table of the kind has.
        matches = len(present.intersection(fit.probes))
        is_shared = matches * fit.rows > _LEAST_OVERLAP * len(hashes) * len(fit.probes)
        if is_shared and matches >= min(2, len(fit.probes)):
            floors = fit.floors * classes if len(fit.floors) == 1 else fit.floors[:classes]
            lowest[: len(floors)] = np.minimum(lowest[: len(floors)], floors)
    return lowest


def without_copies(held: Dataset, training: Dataset) -> Dataset:
    """Returns the validation rows, less those that equal a training row in inputs and targets."""
    ours, theirs = (
        row_hashes(x.inputs, 0, x.subset) + row_hashes(x.targets, 1, x.subset)
        for x in (held, with_weight(training))
    )
    theirs.sort()  # This takes a fraction of the time of `np.isin`.
    is_copy = theirs.searchsorted(ours, "right") > theirs.searchsorted(ours)
    return held.without(held.row_numbers(np.flatnonzero(is_copy)))


def repeats_by_chance(data: Dataset) -> bool:
    """Whether new rows are likely to equal old ones, so that equal rows are not copies."""
    return holdout_keys(data, row_hashes(data.inputs, 0, data.subset))[1]


def was_trained_on(held: Dataset, training: Dataset, state: State) -> bool:
    """Whether validation rows that are not among `training` were trained on in an earlier fit."""
    probes = _probes(state)
    for data, is_wanted in ((held, True), (training, False)):
        if len(probes) < 2:  # one match may be chance
            return False
        hashes = _short(row_hashes(data.inputs, state.seed, data.subset))
        probes = np.unique(probes[np.isin(probes, hashes) == is_wanted])
    return len(probes) >= 2 and not (repeats_by_chance(held) or repeats_by_chance(training))


class Keys:
    """The keys of the rows in use. Rows that share a key are held out together."""

    def __init__(self, data: Dataset, state: State) -> None:
        self._data, self._labels = data, labels_of_rows(data)
        hashes = row_hashes(data.inputs, state.seed, data.subset)
        keys, is_by_chance = holdout_keys(data, hashes)
        self._keys = np.ldexp((keys >> np.uint64(64 - _KEY_BITS)).astype(np.float64), -_KEY_BITS)
        # The distinct keys, each plus the number of its class, and where each class begins.
        self._sorted = np.unique(self._labels + self._keys)
        classes = int(self._labels.max(initial=0)) + 1
        self._starts = np.searchsorted(self._sorted, np.arange(classes + 1))
        self._limits = np.ones(classes) if is_by_chance else _lowest_trained(state, hashes, classes)

    @property
    def distinct(self) -> int:
        """The number of rows, less the copies."""
        return len(self._sorted)

    def stratified(self, share: float, least_of_class: int = 0) -> Holdout:
        """Holds out that share of each class, but nothing of a class with too few rows."""
        counts = np.diff(self._starts)
        counts = np.where(counts < least_of_class, 0, counts)
        firsts = self._starts[:-1] + np.diff((counts.cumsum() * share).round(), prepend=0)
        lowest = np.append(self._sorted, np.inf)[firsts.astype(np.int64)]
        return self._below(np.minimum(lowest - np.arange(len(counts)), 1))

    def unstratified(self, share: float) -> Holdout:
        """Holds out each row with that chance, so that separate shards agree on every row."""
        return self._below(np.full(len(self._limits), share))

    def _below(self, wanted: Array) -> Holdout:
        floors = np.minimum(wanted, self._limits)
        is_wanted, is_held = (self._keys < x[self._labels] for x in (wanted, floors))
        is_unseen = bool(is_held.sum() >= min(_LEAST_UNSEEN, is_wanted.sum()))
        is_held = is_held if is_unseen else is_wanted
        if self.distinct < len(is_held) or len(floors) > 1:
            # Copies with different labels may lie on both sides of their classes' floors.
            edge = self._keys[~is_held & (self._keys < wanted.max())]
            is_held &= ~np.isin(self._keys, edge)
        mask = np.zeros(self._data.inputs.rows, bool)
        mask[slice(None) if self._data.subset is None else self._data.subset] = is_held
        return Holdout(mask, tuple(floors.tolist()) if is_unseen else (0.0,), is_unseen)
