"""A model as plain data: a JSON document and named arrays. Files and pickles both use it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from . import _checks, activations, embeddings, layers, outputs
from ._container import Document, ModelFileError
from ._core import Array
from ._layout import MAX_NESTING
from ._state import Plateau
from .optimizers import SLOTS

if TYPE_CHECKING:
    from .network import MLP

# All that a file can name. Nothing else is ever constructed from one.
_PARTS: dict[str, type] = {
    name: kind
    for module in (activations, embeddings, layers, outputs)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and not name.startswith("_")
    if module is activations or layers.Layer in kind.__mro__ or outputs.Output in kind.__mro__[1:]
}
_COUNTERS = ("steps", "updates", "blends")


def _saved_fields(kind: Any) -> list[str]:
    return [x.name for x in dataclasses.fields(kind) if x.compare and x.name != "function"]


def _to_plain(part: Any) -> Any:
    if isinstance(part, tuple):
        return [_to_plain(item) for item in part]
    if not dataclasses.is_dataclass(part):
        return part
    kind = type(part).__name__
    if _PARTS.get(kind) is not type(part):
        raise TypeError(
            f"{kind} is not one of fusemlp's own layers or outputs, so cannot be saved."
        )
    return {"type": kind, **{x: _to_plain(getattr(part, x)) for x in _saved_fields(part)}}


def _from_plain(plain: Any, cost: Callable[..., Any] | None = None, depth: int = 0) -> Any:
    if depth > 2 * MAX_NESTING + 4:
        raise ModelFileError(f"its layers are nested more than {MAX_NESTING} deep.")
    if isinstance(plain, list):
        return tuple(_from_plain(item, None, depth + 1) for item in plain)
    if not isinstance(plain, dict):
        return plain
    kind = _PARTS[plain["type"]]
    settings = {x: _from_plain(plain[x], None, depth + 1) for x in _saved_fields(kind)}
    return kind(cost, **settings) if kind is outputs.CustomCost else kind(**settings)


def _flat_arrays(net: MLP) -> dict[str, Array]:
    """Each array that is laid out like the parameters, by the prefix of its tensors' names."""
    state = net._state
    flats = {"": state.parameters}
    if state.slots is not None:
        copies = state.slots.reshape(-1, state.parameters.size)
        flats |= {f"optimizer.{x}.": flat for x, flat in zip(state.slot_names, copies, strict=True)}
    if state.lead is not None:
        flats["optimizer.lead."] = state.lead
    return flats


def to_record(net: MLP, optimizer: bool = True) -> tuple[Document, dict[str, Array]]:
    state = net._state
    flats = _flat_arrays(net) if optimizer else {"": state.parameters}
    counters = dict(zip(_COUNTERS, state.counters.tolist(), strict=True))
    document = {
        "inputs": net.inputs,
        "hidden": _to_plain(net.hidden),
        "output": _to_plain(net.output),
        "dtype": net.dtype.name,
        "seed": state.seed,
        "progress": {
            "epochs": state.epochs,
            "shuffles": state.shuffles,
            "steps": counters.pop("steps"),
        },
        "optimizer": None,
    }
    if optimizer:
        document["optimizer"] = {
            **counters,
            "slots": list(state.slot_names),
            "has_lead": state.lead is not None,
            "plateau": dataclasses.asdict(state.plateau),
        }
    arrays = {
        prefix + name: view.copy()
        for prefix, flat in flats.items()
        for name, view in net._layout.views(flat).items()
    }
    return document, arrays


def _check_arrays(net: MLP, prefixes: list[str], arrays: Mapping[str, Array]) -> None:
    wanted = {prefix + x.name: x.shape for prefix in prefixes for x in net._layout.parameters}
    for name in sorted(wanted.keys() | arrays.keys()):
        needs = f"{net.dtype} {wanted[name]}" if name in wanted else "nothing"
        has = f"{arrays[name].dtype} {arrays[name].shape}" if name in arrays else "nothing"
        if needs != has:
            raise ModelFileError(
                f"its tensors disagree with its architecture, which needs {needs} as {name!r}, "
                f"where the file has {has}."
            )


def from_record(
    net: MLP,
    document: Document,
    arrays: Mapping[str, Array],
    cost: Callable[..., Any] | None = None,
) -> MLP:
    """Fills a blank `net`. Everything is checked before the engine sees it."""

    def count(values: Mapping[str, Any], name: str) -> int:
        return _checks.whole(name, values[name], least=0)

    output = _from_plain(document["output"], cost)
    net._describe(document["inputs"], _from_plain(document["hidden"]), output, document["dtype"])
    optimizer = document["optimizer"]
    slots = () if optimizer is None else tuple(optimizer["slots"])
    has_lead = optimizer is not None and optimizer["has_lead"]
    if slots not in SLOTS.values():
        raise ModelFileError(f"no optimizer keeps the state {slots}.")
    extras = [*slots, "lead"] if has_lead else slots
    _check_arrays(net, ["", *(f"optimizer.{name}." for name in extras)], arrays)

    net._allocate(_checks.whole("seed", document["seed"], least=0, most=2**64 - 1))
    state, progress = net._state, document["progress"]
    state.epochs, state.shuffles = count(progress, "epochs"), count(progress, "shuffles")
    state.counters[0] = count(progress, "steps")
    if optimizer is not None:
        state.slots_for(slots)
        state.lead = state.zeros() if has_lead else None
        state.counters[1:] = [count(optimizer, name) for name in _COUNTERS[1:]]
        memory = optimizer["plateau"]
        best = None if memory["best"] is None else _checks.number("best", memory["best"])
        state.plateau = Plateau(
            str(memory["monitor"]), best, count(memory, "waited"), count(memory, "cuts")
        )
    for prefix, flat in _flat_arrays(net).items():
        for name, view in net._layout.views(flat).items():
            view[...] = arrays[prefix + name]
    return net
