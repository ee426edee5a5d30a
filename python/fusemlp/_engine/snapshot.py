"""Copies of a model's arrays to go back to, which leave out what training cannot change."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .._data import Array
from .layout import Layout
from .model import Model


class Region(NamedTuple):
    """The part of the parameters that training may change."""

    layout: Layout
    rows: Mapping[int, Array] = {}  # by a parameter's number. Any other may change everywhere.

    def _parts(self, flat: Array) -> list[tuple[Array, Array | None]]:
        """Returns views of a flat array, each with its rows that may change, or None for all."""
        size = self.layout.size
        if not self.rows or len(flat) % size:
            return [(flat, None)]
        return [
            (parameter.padded(copy), self.rows.get(number))
            for copy in flat.reshape(-1, size)
            for number, parameter in enumerate(self.layout.parameters)
        ]

    def take(self, flat: Array, room: list[Array] | None = None) -> list[Array]:
        """Copies this region of a flat array, over an earlier copy if `room` is one."""
        found = []
        for place, (view, rows) in enumerate(self._parts(flat)):
            if rows is None:
                found.append(room[place] if room else np.empty_like(view))
                found[-1][...] = view
            else:  # take would first copy a transposed view whole
                found.append(view.take(rows, axis=0) if view.flags.c_contiguous else view[rows])
        return found

    def put(self, flat: Array, contents: list[Array]) -> None:
        for (view, rows), values in zip(self._parts(flat), contents, strict=True):
            view[... if rows is None else rows] = values


class Snapshot:
    """A copy of all that training writes into."""

    def __init__(self, model: Model, region: Region | None = None) -> None:
        self._model = model
        self._state = state = model.state
        self._scaler = model.scaler
        self._copies: list[tuple[Region, Array, list[Array]]] = []  # the latest first
        self.extend(region or Region(model.layout))
        others = state.counters, state.missed, state.curvature and state.curvature.matrix
        self._others = [(x, x.copy()) for x in others if x is not None]

    @property
    def was_untrained(self) -> bool:
        """Whether the model still had its random initial weights, and was free to scale targets."""
        return "targets" in self._scaler.pending

    def extend(self, region: Region) -> None:
        """Also copies a region that may change from now on. Earlier copies stay as they are."""
        flats = self._model.parameters, self._state.slots
        copy_of = self._model.runtime.native_model.copy_of
        self._copies[:0] = [
            (region, x, region.take(x) if region.rows else [copy_of(x)])
            for x in flats
            if x is not None
        ]

    def restore(self) -> None:
        for region, flat, contents in self._copies:
            region.put(flat, contents)
        for array, values in self._others:
            array[:] = values
        self._model.state, self._model.scaler = self._state, self._scaler
        self._model.note_change()
