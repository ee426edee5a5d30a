"""Lists of networks in one file, as ensembles and the tabular estimators store them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .. import _io
from .._data import Array
from ..network import MLP
from ..serving import Predictor, QuantizedMLP


def networks_file(lists: Mapping[str, Sequence[Predictor]]) -> _io.ModelFile:
    """Returns named lists of networks, without their optimizers, as the key "networks".

    A network's tensors have its list's name and its index as a prefix, such as "members0/".
    """
    documents: dict[str, list[_io.Document]] = {name: [] for name in lists}
    arrays: dict[str, Array] = {}
    for name, nets in lists.items():
        for index, net in enumerate(nets):
            document, own = net._to_file(optimizer=False)
            documents[name].append(document["network"])
            arrays |= {f"{name}{index}/{key}": array for key, array in own.items()}
    return _io.ModelFile({"networks": documents}, arrays)


def networks_in(
    file: _io.ModelFile, name: str, parts: Sequence[Mapping[str, Any]] = ()
) -> list[Any]:
    """Returns one list of a file's networks. `parts` has what each one's record cannot hold."""
    arrays: dict[str, dict[str, Array]] = {}
    for key, array in file.arrays.items():
        owner, own = key.split("/")
        arrays.setdefault(owner, {})[own] = array
    nets = []
    for index, document in enumerate(file.document["networks"][name]):
        model = _io.from_record(document, arrays[f"{name}{index}"], **parts[index] if parts else {})
        nets.append((QuantizedMLP if "quantized" in document else MLP)._of(model))
    return nets
