"""What a model shows of itself: its gradients and its summary."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from ._dataset import Dataset
from ._parameters import Gradients
from ._stepper import DivergenceError, sum_gradients

if TYPE_CHECKING:
    from .network import MLP


def gradients_of(net: MLP, data: Dataset, l1: float, l2: float) -> Gradients:
    flat = net._state.zeros()
    try:
        objective = sum_gradients(net._runtime, data, flat)
    except DivergenceError:
        raise FloatingPointError("The loss is NaN or infinite, so has no gradient.") from None
    found = net._layout.views(flat)
    weights = [found[weight.name] for weight, _ in net._layout.affines]
    biases = [found[bias.name] for _, bias in net._layout.affines]
    if l1 or l2:
        for gradient, weight in zip(weights, net.weights, strict=True):
            gradient += l1 * np.sign(weight) + 2 * l2 * weight
            objective += float((l1 * abs(weight) + l2 * weight**2).sum(dtype=np.float64))
    return Gradients(weights, biases, found, objective)


def summary_of(net: MLP) -> str:
    """A line for the whole, and one for each layer."""
    counts: Counter[int] = Counter()
    for name, view in net.parameters.items():
        group, place = name.split(".")[:2]
        counts[len(net.hidden) if group == "output" else int(place)] += view.size
    parts = [repr(part) for part in (*net.hidden, net.output)]
    room = min(max(map(len, parts)), 72)
    lines = [f"  {x:{room}}  {counts[place]:>11,} parameters" for place, x in enumerate(parts)]
    title = f"MLP: {net.inputs:,} inputs, {counts.total():,} parameters, {net.dtype}"
    return "\n".join([title, *lines])
