"""Checks that the ranks mean the same fit, and gives them the same start."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from ..._data import Dataset, cast, labels_of, relative
from ..._engine import Layout, Model
from ..._engine.layout import aligned_zeros
from .. import auto_settings
from ..chunks import read_training, remember_labels
from ..options import Options
from ..split import Split, split
from ..standardize import DataStatistics
from .ranks import Ranks

# The product of two row counts must fit in 64 bits.
MAX_ROWS = 3 * 10**9


def _outline(value: Any) -> Any:
    """What must be equal on all ranks. A function counts by its name, and a path not at all."""
    if dataclasses.is_dataclass(value):
        fields = (x.name for x in dataclasses.fields(value) if x.compare)
        return type(value).__name__, {name: _outline(getattr(value, name)) for name in fields}
    if isinstance(value, list | tuple):
        return [_outline(item) for item in value]
    return getattr(value, "__name__", "function") if callable(value) else value


def require_same(ranks: Ranks, describe: Callable[[], dict[str, Any]]) -> None:
    outlines = ranks.gather(lambda: {name: _outline(x) for name, x in describe().items()})
    for rank, outline in enumerate(outlines):
        for name, value in outline.items():
            if value != outlines[0][name]:
                raise ValueError(
                    f"The ranks disagree on {name}: rank 0 has {outlines[0][name]}, and rank "
                    f"{rank} has {value}."
                )


def shared_settings(layout: Layout, options: Options, validation: Any) -> dict[str, Any]:
    local = ("callbacks", "progress", "time_limit", "start")
    return {
        **{f"the architecture's {x}": getattr(layout, x) for x in ("inputs", "hidden", "output")},
        "dtype": layout.dtype.name,
        "the validation fraction": validation if isinstance(validation, Real) else None,
        **{
            x.name: getattr(options, x.name)
            for x in dataclasses.fields(options)
            if x.name not in local
        },
    }


def take_first_ranks_state(ranks: Ranks, model: Model) -> None:
    own, names = model.state, ("slots", "iterate", "lead")

    def outline() -> Any:
        sizes = {x: None if (flat := getattr(own, x)) is None else len(flat) for x in names}
        return (
            own._replace(slots=None, curvature=None, iterate=None, lead=None),
            sizes,
            model.scaler,
        )

    state, sizes, scaler = ranks.gather(outline)[0]

    def make_room() -> None:
        if ranks.rank > 0:
            # The first rank's totals for an open epoch count once.
            epoch = state.epoch and state.epoch._replace(totals=np.zeros(2))
            arrays = {
                x: None if n is None else aligned_zeros(n, model.layout.dtype)
                for x, n in sizes.items()
            }
            model.state = state._replace(epoch=epoch, **arrays)

    ranks.gather(make_room)
    for array in (model.parameters, *(getattr(model.state, name) for name in names)):
        if array is not None:
            ranks.copy_from_first(array)
    model.take_scaler(scaler)
    model.note_change()


def read_shard(
    ranks: Ranks, model: Model, arrays: tuple[Any, ...], validation: Any, options: Options
) -> tuple[Split, Options]:
    """This rank's training and validation rows, of which either may be none, and the settings."""
    if model.scaler.columns is None:
        for labels in ranks.gather(lambda: labels_of(arrays[0])):
            remember_labels(model, labels)
    data = ranks.run(lambda: read_training(model, arrays, part=True))
    shards = ranks.gather(lambda: (data.rows, validation is None))
    rows = sum(count for count, _ in shards)
    chooses = "epochs" in options.unset and all(has_none for _, has_none in shards)
    ranks.gather(data.inputs.check_finite)
    parts = ranks.run(lambda: split(model, data, validation, chooses, rows))
    training, held = parts.training, parts.held or dataclasses.replace(data, subset=np.arange(0))
    floors, are_unseen = zip(*ranks.gather(lambda: (parts.floors, parts.is_unseen)), strict=True)
    parts = parts._replace(floors=(min(map(min, floors)),), is_unseen=all(are_unseen))
    statistics = DataStatistics.total(ranks.gather(lambda: DataStatistics.of(model, training)))
    statistics.apply_to(model, options.freeze)
    # Processors of different makes may round differently.
    model.scaler = ranks.gather(lambda: model.scaler)[0]
    scaled, scaled_held = ranks.run(lambda: model.runtime.scaled_pair(training, held))
    parts = parts._replace(training=scaled, held=scaled_held or held)
    return parts, auto_settings.complete(options, model.layout, statistics.rows)


def _scale_to_largest(ranks: Ranks, data: Dataset, name: str) -> None:
    """Scales one kind of weight to at most 1 over all ranks. A rank that has none has ones."""
    own = getattr(data, name)
    tops = ranks.gather(lambda: None if own is None else float(own.max(initial=0)))
    if any(top is not None for top in tops):
        if np.isinf(largest := max(1.0 if top is None else top for top in tops)):
            raise ValueError("sample_weight times class_weight is too large. Rescale them.")
        setattr(data, name, relative(np.ones(data.inputs.rows) if own is None else own, largest))


def balance_weights(ranks: Ranks, data: Dataset, what: str) -> list[int]:
    """Scales the weights to a mean of 1 over all ranks. Returns each rank's number of rows."""
    for name in ("sample_weight", "weights"):
        _scale_to_largest(ranks, data, name)
    if data.weights is not None:
        data.weights = cast(data.weights, data.targets.dtype)
    rows, weights = zip(*ranks.gather(lambda: (data.rows, data.total_weight())), strict=True)
    if sum(rows) > MAX_ROWS:
        raise ValueError(f"The ranks have more than {MAX_ROWS:,} {what} rows in all.")
    if sum(rows) and not sum(weights):
        raise ValueError(f"The weight of every {what} row, on every rank, is zero.")
    if data.weights is not None and sum(rows):
        data.weights = cast(data.weights * np.float64(sum(rows) / sum(weights)), data.targets.dtype)
    return list(rows)
