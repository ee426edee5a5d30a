"""Converts a model to and from a record, which is a JSON document and named arrays.

Files and pickles both hold a record. docs/file-format.md defines its keys.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import _checks
from .._data import Array, are_labels_for, as_label
from .._engine import (
    SLOTS,
    STEPS,
    UPDATES,
    Curvature,
    Layout,
    MarquardtState,
    Model,
    OpenEpoch,
    Patience,
    Plateau,
    Scaler,
    Slots,
    State,
    TrainedRows,
    checked_standardize,
    unaveraged,
)
from ..errors import ModelFileError
from ..layers import Layer
from ..outputs import CustomCost, Heads, layout_of
from .codec import PARTS, Codec
from .container import Document
from .quantized_records import quantized_arrays, take_quantized

_CODEC = Codec(*PARTS)
_MATRIX, _CHANGE, _PAIRS = (f"optimizer.curvature.{x}" for x in ("matrix", "change", "pairs"))


def _upgraded(document: Document) -> Document:
    """Returns a network's document with the keys that formats 1 and 2 lack filled in."""
    document = {"starts": None, "columns": None, "standardize": False, "pending": [], **document}
    if document["optimizer"] is not None:
        document["optimizer"] = {
            "has_iterate": False,
            "missed": {},
            "epoch": None,
            "longest_side": 0,
            "curvature": None,
            "trained_rows": [],
            **document["optimizer"],
        }
    return document


def _views(layout: Layout, parameters: Array, state: State) -> dict[str, Array]:
    """Returns views of the parameters and of the optimizer's arrays, by their names in a file."""
    flats = {"": parameters}
    if state.iterate is not None:
        flats["optimizer.iterate."] = state.iterate
    elif state.lead is not None:
        flats["optimizer.lead."] = state.lead
    views = {
        x + name: view for x, flat in flats.items() for name, view in layout.views(flat).items()
    }
    if state.slots is not None:
        views |= {f"optimizer.{x.name}": x.view(state.slots) for x in state.slot_kind.parts(layout)}
    return views


def _curvature_arrays(curvature: Curvature | None) -> dict[str, Array]:
    if curvature is None:
        return {}
    if curvature.matrix is not None and curvature.change is not None:
        return {_MATRIX: curvature.matrix.copy(), _CHANGE: curvature.change}
    return {_PAIRS: np.stack(curvature.pairs)} if curvature.pairs else {}


def _take_curvature(layout: Layout, entry: Any, arrays: dict[str, Array]) -> Curvature:
    """Returns the state of a full-batch method, and removes its tensors from `arrays`."""
    frozen = layout.frozen(entry["frozen"])
    size = layout.count - sum(math.prod(layout.parameters[number].shape) for number in frozen)

    def take(name: str, shape: tuple[int, ...]) -> Array:
        array = arrays.pop(name)
        if array.dtype != np.float64 or array.shape != shape or not np.isfinite(array).all():
            raise ModelFileError(f"its {name} must be finite float64 of the shape {shape}.")
        return array.copy()

    if (own := entry.get("marquardt")) is not None:
        damping = _checks.number("damping", own["damping"], least=0)
        variances, precisions = (
            tuple(_checks.number(name, x, above=0) for x in own[name])
            for name in ("variances", "precisions")
        )
        cost = _checks.number("cost", own["cost"])
        has_restarted = _checks.flag("has_restarted", own["has_restarted"])
        steps = _read_count(own, "steps")
        state = MarquardtState(damping, steps, variances, precisions, cost, has_restarted)
        return Curvature(frozen, marquardt=state)
    if _MATRIX in arrays:
        return Curvature(frozen, (), take(_MATRIX, (size**2 + 1,)), take(_CHANGE, (2 * size + 2,)))
    if _PAIRS in arrays:
        return Curvature(frozen, tuple(take(_PAIRS, (*arrays[_PAIRS].shape[:1], 2, size))))
    return Curvature(frozen)


def _describe_curvature(layout: Layout, curvature: Curvature) -> Document:
    entry: Document = {"frozen": [layout.parameters[x].name for x in curvature.frozen]}
    if (own := curvature.marquardt) is not None:
        lists = {"variances": [*own.variances], "precisions": [*own.precisions]}
        entry["marquardt"] = own._asdict() | lists
    return entry


def _describe_optimizer(layout: Layout, state: State) -> Document:
    _, updates, blends = state.counters.tolist()
    monitor, (best, waited), cuts = state.plateau
    epoch = None
    if state.epoch is not None:
        totals = np.nan_to_num(state.epoch.totals).tolist()
        epoch = state.epoch._asdict() | {"fingerprint": state.epoch.identity(), "totals": totals}
    return {
        "updates": updates,
        "blends": blends,
        "missed": {x: n for x, n in zip(layout.shapes, state.missed.tolist(), strict=True) if n},
        "slots": list(state.slot_kind.names),
        "longest_side": state.slot_kind.longest_side,
        "curvature": state.curvature and _describe_curvature(layout, state.curvature),
        "has_iterate": state.iterate is not None,
        "has_lead": state.iterate is None and state.lead is not None,
        "plateau": {
            "monitor": monitor,
            "best": best if math.isfinite(best) else None,
            "waited": waited,
            "cuts": cuts,
        },
        "epoch": epoch,
        "trained_rows": [
            {"probes": [*x.probes], "rows": x.rows, "floors": [*x.floors]}
            for x in state.trained_rows
        ],
    }


def describe(model: Model, state: State, optimizer: bool, scaler: Scaler | None = None) -> Document:
    layout, scaler = model.layout, scaler or model.scaler
    rounded = [{"name": name, "input_bits": x.input_bits} for name, x in layout.quantized.items()]
    optional = {"quantized": rounded} if rounded else {}
    if any(labels := [scaler.of_head(x).columns for x in layout.heads]):
        optional["target_columns"] = _CODEC.encode(labels)
    return (optional | {"unit_inputs": True} if scaler.has_unit_inputs else optional) | {
        "inputs": layout.inputs,
        "hidden": _CODEC.encode(list(layout.hidden)),
        "output": _CODEC.encode(layout.output),
        "dtype": layout.dtype.name,
        "seed": state.seed,
        "progress": {"epochs": state.epochs, "shuffles": state.shuffles, "steps": state.steps},
        "starts": None if state.starts is None else {x: [*y] for x, y in state.starts.items()},
        "columns": _CODEC.encode(scaler.columns),
        "standardize": scaler.standardize,
        "pending": list(scaler.pending),
        "optimizer": _describe_optimizer(layout, state) if optimizer else None,
    }


def to_record(model: Model, optimizer: bool = True) -> tuple[Document, dict[str, Array]]:
    """Returns the model's record. Its arrays are copies, which a concurrent fit cannot change."""
    return model.read_whole(lambda scaler: _record(model, scaler, optimizer))


def _record(model: Model, scaler: Scaler, optimizer: bool) -> tuple[Document, dict[str, Array]]:
    layout, state = model.layout, model.state
    # A fit on another thread goes on counting, and `missed` must not pass `updates`.
    counters = state.counters.copy()
    state = state._replace(counters=counters, missed=np.minimum(state.missed, counters[UPDATES]))
    state = state if optimizer else state.without_optimizer()
    arrays = {name: view.copy() for name, view in _views(layout, model.parameters, state).items()}
    arrays |= _curvature_arrays(state.curvature) | quantized_arrays(layout)
    if state.iterate is not None and state.lead is not None:
        for parameter in layout.parameters:
            average, iterate, lead = map(
                parameter.view, (model.parameters, state.iterate, state.lead)
            )
            unaveraged(average, iterate, lead, arrays[f"optimizer.iterate.{parameter.name}"])
    return describe(model, state, optimizer, scaler), arrays | scaler.arrays()


def _check_arrays(
    layout: Layout, kind: Slots, extras: Sequence[str], arrays: Mapping[str, Array]
) -> None:
    prefixes = ["", *(f"optimizer.{name}." for name in extras)]
    wanted = {prefix + x: shape for prefix in prefixes for x, shape in layout.shapes.items()}
    wanted |= {f"optimizer.{part.name}": part.shape for part in kind.parts(layout)}
    for name in sorted(wanted.keys() | arrays.keys()):
        needs = (layout.dtype, wanted[name]) if name in wanted else None
        has = (arrays[name].dtype, arrays[name].shape) if name in arrays else None
        if needs != has:
            needed, had = ("nothing" if x is None else f"{x[0]} {x[1]}" for x in (needs, has))
            raise ModelFileError(
                f"its tensors disagree with its architecture, which needs {needed} as {name!r}, "
                f"where the file has {had}."
            )


def _read_count(values: Mapping[str, Any], name: str) -> int:
    return _checks.whole(name, values[name], least=0)


def _read_open_epoch(entry: Mapping[str, Any], steps: int) -> OpenEpoch:
    first_step = _checks.whole("first_step", entry["first_step"], least=0, most=steps)
    cost, weight = (_checks.number("A total", x) for x in entry["totals"])
    return OpenEpoch(
        _read_count(entry, "fingerprint"),
        first_step,
        _read_count(entry, "first_shuffle"),
        None
        if entry["steps"] is None
        else _checks.whole("steps", entry["steps"], steps - first_step),
        np.array([cost, weight]),
    )


def _read_trained_rows(entry: Mapping[str, Any]) -> TrainedRows:
    return TrainedRows(
        tuple(_checks.whole("A probe", x, least=0, most=2**32 - 1) for x in entry["probes"]),
        _read_count(entry, "rows"),
        tuple(_checks.number("A floor", x, least=0, most=1) for x in entry["floors"]),
    )


def _read_optimizer(model: Model, kind: Slots, entry: Mapping[str, Any]) -> State:
    state = model.state_with_slots(kind)
    updates = _read_count(entry, "updates")
    state.counters[1:] = updates, _read_count(entry, "blends")
    numbers = {name: number for number, name in enumerate(model.layout.shapes)}
    for name, missed in entry["missed"].items():
        state.missed[numbers[name]] = _checks.whole("missed", missed, most=updates)
    plateau = entry["plateau"]
    best = math.inf if plateau["best"] is None else _checks.number("best", plateau["best"])
    patience = Patience(best, _read_count(plateau, "waited"))
    return state._replace(
        iterate=model.zeros() if entry["has_iterate"] else None,
        lead=model.zeros() if entry["has_lead"] and not entry["has_iterate"] else None,
        plateau=Plateau(str(plateau["monitor"]), patience, _read_count(plateau, "cuts")),
        epoch=None if entry["epoch"] is None else _read_open_epoch(entry["epoch"], state.steps),
        trained_rows=tuple(map(_read_trained_rows, entry["trained_rows"])),
    )


def _read_scaler(document: Document, layout: Layout) -> Scaler:
    if (columns := _CODEC.decode(document["columns"])) is not None:
        columns = tuple(map(as_label, columns))
        if not are_labels_for(columns, layout.inputs):
            raise ValueError("each input needs a label of its own")
    standardize = checked_standardize(document["standardize"])
    pending = tuple(x for x in ("inputs", "targets") if x in document["pending"])
    scaler = Scaler(columns, standardize=standardize, pending=pending)
    by_head = _CODEC.decode(document.get("target_columns", [None] * len(layout.heads)))
    for head, labels in zip(layout.heads, by_head, strict=True):
        if labels is not None:
            if not head.takes_labels(labels := tuple(map(as_label, labels))):
                raise ValueError("each target needs a label of its own")
            scaler = scaler.with_head(head, columns=labels)
    return scaler


def _read_starts(document: Document, state: State) -> dict[str, tuple[int, int]] | None:
    if (starts := document["starts"]) is None:
        return None
    return {
        name: (
            _checks.whole("A first step", step, least=0, most=state.steps),
            _checks.whole("A first epoch", epoch, least=0),
        )
        for name, (step, epoch) in starts.items()
    }


def _for_pickle(part: Any) -> Any:
    """Copies a layer or an output without its initial values, which may be large or unpicklable."""
    if isinstance(part, Heads):
        return {name: _for_pickle(head) for name, head in part.items()}
    part = copy.copy(part)
    if isinstance(part, Layer):
        inner = {name: tuple(map(_for_pickle, x)) for name, x in part._inner().items()}
        _checks.set_fields(part, **inner)
    if hasattr(part, "has_bias"):
        _checks.set_fields(part, init=0.0, bias=0.0 if part.has_bias else False)
    return part


def _has_user_class(part: Any) -> bool:
    if isinstance(part, Heads):
        return any(map(_has_user_class, part.values()))
    inner = itertools.chain(*part._inner().values()) if isinstance(part, Layer) else ()
    return type(part) not in PARTS or any(map(_has_user_class, inner))


def unrecorded_parts(layout: Layout) -> dict[str, Any]:
    """Returns a custom cost and the user's subclasses, as keyword arguments of `from_record`."""
    parts: dict[str, Any] = {"cost": getattr(layout.output, "function", None)}
    if any(map(_has_user_class, (*layout.hidden, layout.output))):
        parts |= {
            "hidden": [*map(_for_pickle, layout.hidden)],
            "output": _for_pickle(layout.output),
        }
    return parts


def from_record(
    document: Document,
    arrays: Mapping[str, Array],
    *,
    cost: Any = None,
    hidden: Any = None,
    output: Any = None,
) -> Model:
    """Returns the model in a record of any format, which is checked before the engine sees it."""
    document = _upgraded(document)
    if output is None:
        hidden, output = _CODEC.decode([document["hidden"], document["output"]])
        if cost is not None and isinstance(output, CustomCost):
            output = dataclasses.replace(output, function=cost)
    layout = layout_of(document["inputs"], hidden, output, document["dtype"])
    optimizer = document["optimizer"]
    scaler, arrays = _read_scaler(document, layout).with_arrays(layout, arrays)
    if "quantized" in document:
        if optimizer is not None:
            raise ModelFileError("a quantized network has no optimizer.")
        layout = take_quantized(layout, document["quantized"], arrays)
    extras, kind, curvature = [], Slots(), None
    if optimizer is not None:
        if (slots := tuple(optimizer["slots"])) not in SLOTS.values():
            raise ModelFileError(f"no optimizer keeps the state {slots}.")
        kind = Slots(slots, _read_count(optimizer, "longest_side"))
        extras = [name for name in ("iterate", "lead") if optimizer[f"has_{name}"]]
        if optimizer["curvature"] is not None:
            curvature = _take_curvature(layout, optimizer["curvature"], arrays)
    _check_arrays(layout, kind, extras, arrays)

    model = Model(layout, _checks.whole("seed", document["seed"], least=0, most=2**64 - 1))
    progress = document["progress"]
    model.state.counters[STEPS] = _read_count(progress, "steps")
    model.state = model.state._replace(
        epochs=_read_count(progress, "epochs"),
        shuffles=_read_count(progress, "shuffles"),
        starts=_read_starts(document, model.state),
    )
    model.scaler = scaler.replace(has_unit_inputs=document.get("unit_inputs") is True)
    state = model.state if optimizer is None else _read_optimizer(model, kind, optimizer)
    for name, view in _views(layout, model.parameters, state).items():
        view[...] = arrays[name]
    model.state = state.at_rest(model.parameters)._replace(curvature=curvature)
    return model
