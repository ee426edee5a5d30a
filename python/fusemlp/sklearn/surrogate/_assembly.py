"""Joins the components' networks in one `Ensemble`, which takes and gives the user's units."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ensemble import Ensemble
from ...network import MLP
from ...outputs import Gaussian
from .._types import Array
from ._components import Fitted
from ._design import Units


def _member(hidden: Sequence[Any], arrays: dict[str, Array], units: Units, frame: Any) -> MLP:
    inputs, targets = len(units.input_shift), len(units.target_shift)
    net = MLP(inputs, hidden, Gaussian(targets), seed=0, dtype="float64", standardize=True)
    if frame is not None:
        # A network learns its columns' labels from its first fit.
        net.fit(frame, np.zeros((1, targets)), epochs=1, progress=False)
    scaling = {
        f"scaling.{name}": x for name, x in units._asdict().items() if "distance" not in name
    }
    # A member does not know its own errors, so it must refuse to give intervals.
    net.load_state_dict(arrays | scaling | {"scaling.unvalidated": np.ones(1)})
    return net


def assemble(parts: Sequence[Fitted], units: Units, frame: Any) -> Ensemble:
    """`frame` is a row with the labels of the columns, or None.

    An ensemble takes a mean, so each component is multiplied by the number of components.
    """
    members, weights = [], []
    for component, nets in parts:
        for net, weight in zip(nets, component.weights, strict=True):
            arrays = {name: x.astype(np.float64) for name, x in net.state_dict().items()}
            own = units.input_scale * arrays.get("scaling.input_scale", 1)
            arrays = {name: arrays[name] for name in net.parameters}
            for name in ("output.weight", "output.bias"):
                arrays[name] = arrays[name] @ component.basis * len(parts)
            members.append(_member(net.hidden, arrays, units._replace(input_scale=own), frame))
            weights.append(weight)
    if members:
        return Ensemble(members, weights)
    shape = len(units.input_shift), len(units.target_shift)
    zeros = {"output.weight": np.zeros(shape), "output.bias": np.zeros(shape[1])}
    return Ensemble([_member([], zeros, units, frame)])
