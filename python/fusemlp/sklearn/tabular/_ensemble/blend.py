"""Predicts the weighted sum of networks whose outputs may be of different kinds."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import numpy as np

from ....ensemble import Ensemble
from ....network import MLP
from ....outputs import Heads
from ..._types import Array
from .tasks import LogLink, has_log_link, sorted_by_level


class Blend:
    """An `Ensemble` for each kind of output, since only some networks may have a log link.

    It shares the networks, so it follows changes to their parameters.
    """

    def __init__(self, nets: Sequence[MLP], weights: Sequence[float]) -> None:
        self.nets, self.weights = list(nets), list(weights)
        by_kind: dict[type, list[tuple[MLP, float]]] = {}
        for net, weight in zip(nets, weights, strict=True):
            if weight:
                by_kind.setdefault(type(net.output), []).append((net, weight))
        if not by_kind:
            raise ValueError("The weight of every member is zero.")
        self.parts: list[tuple[Ensemble, float]] = []  # each with its share of the sum
        for members in by_kind.values():
            own_nets, own_weights = zip(*members, strict=True)
            self.parts.append((Ensemble._sharing(own_nets, own_weights), math.fsum(own_weights)))

    def predict(self, inputs: Array, log_link: LogLink | None = None) -> Array:
        """Returns a float64 matrix of probabilities, or of standardised targets."""
        if not len(inputs):
            return self.predict(np.zeros((1, inputs.shape[1]), inputs.dtype), log_link)[:0]
        total = None
        for ensemble, share in self.parts:
            output = ensemble.output
            if output.is_classifier:
                mean = ensemble.predict_proba(inputs)
            elif log_link is not None and has_log_link(output):
                mean = ensemble._mean_of(log_link.standardised, inputs)
            elif isinstance(output, Heads):
                by_level = np.column_stack([*ensemble.predict(inputs).values()])
                mean = sorted_by_level(by_level, len(output))
            else:
                mean = ensemble.predict(inputs)
            mean = mean.reshape(len(inputs), -1)
            if share != 1:
                mean *= share
            total = mean if total is None else total + mean
        assert total is not None
        return total


class BlendCache:
    """Keeps one blend under each key, since making one takes as long as many predictions do."""

    def __init__(self) -> None:
        self._blends: dict[Hashable, Blend] = {}

    def get(self, key: Hashable, nets: Sequence[MLP], weights: list[float]) -> Blend:
        """Returns the blend under that key, made anew if its networks or weights are others."""
        blend = self._blends.get(key)
        if blend is None or blend.nets != list(nets) or blend.weights != weights:
            blend = self._blends[key] = Blend(nets, weights)
        return blend
