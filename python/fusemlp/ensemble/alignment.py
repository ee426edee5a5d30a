"""Checks that networks can form an ensemble, and matches their columns, heads and classes."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _io
from .._data import Array, Label, real_array
from .._engine import Alignment, EnsembleModel, HeadSlice, Model
from ..outputs import Categorical, Output, Quantile


def checked_weights(given: Any, count: int) -> Array:
    """Returns a read-only weight for each member, with a sum of 1."""
    weights = np.ones(count) if given is None else real_array("weights", given).astype(np.float64)
    if weights.shape != (count,):
        raise ValueError(
            f"weights must have one number for each of the {count} networks, not the shape "
            f"{weights.shape}."
        )
    if not (is_valid := (weights >= 0) & (weights < np.inf)).all():
        place = is_valid.argmin()
        raise ValueError(f"weights[{place}] must be finite and at least 0, not {weights[place]}.")
    if not weights.any():
        raise ValueError("weights is zero for every network. Make at least one positive.")
    # Weights that are normalised already keep their bits, so a saved ensemble predicts the same.
    if weights.max() > 1 or abs(weights.sum() - 1) > 1e-12:
        weights /= weights.max()
        weights /= weights.sum()
    weights.flags.writeable = False
    return weights


def _order(places: Sequence[int]) -> tuple[int, ...] | None:
    return None if list(places) == list(range(len(places))) else tuple(places)


def _places(wanted: Sequence[Any], given: Sequence[Any]) -> list[int] | None:
    """Returns the place of each `wanted` label among those `given`, if they are the same set."""
    places = {label: place for place, label in enumerate(given)}
    return [places[x] for x in wanted] if places.keys() == set(wanted) else None


def _input_orders(models: Sequence[Model]) -> tuple[tuple[Label, ...] | None, list[Any]]:
    """Returns the labels of the ensemble's columns, and each member's order of them."""
    labels = [x.scaler.columns for x in models]
    first, columns = next(((i, x) for i, x in enumerate(labels) if x is not None), (0, None))
    orders: list[tuple[int, ...] | None] = []
    for number, (model, own) in enumerate(zip(models, labels, strict=True)):
        if model.layout.inputs != models[0].layout.inputs:
            raise ValueError(
                f"nets[{number}] takes {model.layout.inputs} inputs, but nets[0] takes "
                f"{models[0].layout.inputs}. Fit all the members on the same columns."
            )
        if own is None or columns is None:
            orders.append(None)
        elif (places := _places(own, columns)) is not None:
            orders.append(_order(places))
        else:
            raise ValueError(
                f"nets[{number}] has the columns {reprlib.repr([*{*own} - {*columns}])}, which "
                f"nets[{first}] lacks. Fit all the members on the same columns."
            )
    if None in labels and any(orders):
        raise ValueError(
            f"nets[{labels.index(None)}] has no column labels, and the other networks have theirs "
            "in different orders, so its order is unknown. Fit it on a frame too."
        )
    return columns, orders


def _signature(output: Output) -> tuple[Any, ...]:
    """Returns all that two outputs must share for their predictions to be averaged."""
    kind = next((x for x in type(output).__mro__ if x in _io.PARTS), type(output))
    levels = output.levels if isinstance(output, Quantile) else ()
    return kind, output.width, output.engine_cost.target_width, levels


def _classes(output: Categorical) -> Sequence[Any]:
    return range(output.classes) if isinstance(output.classes, int) else output.classes


def _head_order(number: int, wanted: HeadSlice, own: HeadSlice) -> list[int]:
    """Returns a member's linear outputs for one head, in the order of the first member's."""
    where = f" in the head {own.name!r}" if own.name else ""
    if _signature(own.output) != _signature(wanted.output):
        raise ValueError(
            f"nets[{number}] has the output {own.output!r}{where}, but nets[0] has "
            f"{wanted.output!r}. The members' outputs must be of one kind and size."
        )
    places: Sequence[int] | None = range(own.output.width)
    if isinstance(own.output, Categorical):
        places = _places(_classes(wanted.output), _classes(own.output))
    if places is None:
        ours, theirs = (reprlib.repr(list(_classes(x.output))) for x in (own, wanted))
        raise ValueError(
            f"nets[{number}] has the classes {ours}{where}, but nets[0] has {theirs}. Give all "
            "the members the same classes."
        )
    return [own.columns.start + place for place in places]


def _output_order(number: int, model: Model, first: Model) -> tuple[int, ...] | None:
    heads, wanted = {x.name: x for x in model.layout.heads}, first.layout.heads
    if heads.keys() != {x.name for x in wanted}:
        ours, theirs = (
            f"the heads {list(x)}" if any(x) else "a single output"
            for x in (heads, [head.name for head in wanted])
        )
        raise ValueError(
            f"nets[{number}] has {ours}, but nets[0] has {theirs}. Give all the members the same "
            "outputs."
        )
    return _order([place for x in wanted for place in _head_order(number, x, heads[x.name])])


def _check_target_labels(model: EnsembleModel) -> None:
    """Refuses members whose labels show that one place holds different targets."""
    for head in model.layout.heads:
        labelled = list(model.labels_by_member(head).items())
        for number, own in labelled[1:]:
            first, wanted = labelled[0]
            if own != wanted:
                where = f" in the head {head.name!r}" if head.name else ""
                raise ValueError(
                    f"nets[{number}] has the targets {reprlib.repr(list(own))}{where}, but "
                    f"nets[{first}] has {reprlib.repr(list(wanted))}. Fit all the members on the "
                    "same targets, in one order."
                )


def aligned(models: Sequence[Model], weights: Any) -> EnsembleModel:
    """Returns the ensemble of those very models, or raises an error that names a misfit."""
    if not models:
        raise ValueError("nets is empty. An ensemble needs at least one network.")
    columns, orders = _input_orders(models)
    alignments = [
        Alignment(order, _output_order(number, model, models[0]))
        for number, (model, order) in enumerate(zip(models, orders, strict=True))
    ]
    ensemble = EnsembleModel(models, checked_weights(weights, len(models)), alignments, columns)
    _check_target_labels(ensemble)
    return ensemble
