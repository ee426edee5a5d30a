"""Checks that the ranks mean the same fit, and gives them the same start."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _checks
from .._dataset import Dataset, as_dataset
from .._feed import _unpack
from .._options import Options
from .group import Group

if TYPE_CHECKING:
    from ..network import MLP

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


def require_same(group: Group, describe: Callable[[], dict[str, Any]]) -> None:
    outlines = group.gather(lambda: {name: _outline(x) for name, x in describe().items()})
    for rank, outline in enumerate(outlines):
        for name, value in outline.items():
            if value != outlines[0][name]:
                raise ValueError(
                    f"The ranks disagree on {name}: rank 0 has {outlines[0][name]}, and rank "
                    f"{rank} has {value}."
                )


def shared_settings(net: MLP, options: Options, validation: Any) -> dict[str, Any]:
    local = ("callbacks", "progress", "time_limit")
    return {
        **{f"the architecture's {x}": getattr(net, x) for x in ("inputs", "hidden", "output")},
        "dtype": net.dtype.name,
        "the validation fraction": validation if isinstance(validation, Real) else None,
        **{
            x.name: getattr(options, x.name)
            for x in dataclasses.fields(options)
            if x.name not in local
        },
    }


def take_first_ranks_state(group: Group, net: MLP) -> None:
    state = net._state

    def plain() -> tuple[dict[str, Any], bool]:
        names = ("seed", "epochs", "shuffles", "slot_names", "plateau")
        return {name: getattr(state, name) for name in names}, state.lead is not None

    fields, has_lead = group.gather(plain)[0]

    def make_room() -> None:
        state.slots_for(fields["slot_names"])
        if group.rank > 0:
            vars(state).update(fields, lead=state.zeros() if has_lead else None)

    group.gather(make_room)
    for array in (state.parameters, state.counters, state.slots, state.lead):
        if array is not None:
            group.copy_from_first(array)


def _checked(net: MLP, arrays: tuple[Any, ...], prefix: str = "") -> Dataset:
    data = as_dataset(net, *arrays, prefix=prefix, part=True)
    data.inputs.check_finite()
    return data


def read_shard(net: MLP, arrays: tuple[Any, ...], validation: Any) -> tuple[Dataset, Dataset]:
    """This rank's training and validation rows. Either may be none."""
    data = _checked(net, arrays)
    none = dataclasses.replace(data, subset=np.arange(0))
    if not isinstance(validation, Real):
        if validation is None:
            return data, none
        return data, _checked(net, _unpack("validation", validation), "The validation ")
    fraction = _checks.number("validation", validation, above=0, below=1)
    if not 0 < round(fraction * data.rows) < data.rows:
        return data, none
    return data.split(fraction, net.seed)


def balance_weights(group: Group, data: Dataset, what: str) -> list[int]:
    """Scales the weights to a mean of 1 over all ranks. Returns each rank's number of rows."""
    rows, weights = zip(*group.gather(lambda: (data.rows, data.total_weight())), strict=True)
    if sum(rows) > MAX_ROWS:
        raise ValueError(f"The ranks have more than {MAX_ROWS:,} {what} rows in all.")
    if sum(rows) and not sum(weights):
        raise ValueError(f"The weight of every {what} row, on every rank, is zero.")
    if sum(rows) != sum(weights):
        given = np.ones(data.inputs.rows) if data.weights is None else data.weights
        data.weights = (given * np.float64(sum(rows) / sum(weights))).astype(data.inputs.dtype)
    return list(rows)
