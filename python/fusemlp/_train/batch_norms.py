"""Measures the statistics of BatchNorm layers anew, for the weights that the model has now."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._data import Array, Cost, Dataset
from .._data.dataset import Gather
from .._engine import Model, Optimization, TrainerSpec
from .stepper import Stepper, stateless_optimizer

# The sample's values take this many bytes in all the layers, within these numbers of rows.
_BYTES, _LEAST_ROWS, _MOST_ROWS = 2**25, 256, 4096


class StatisticsMeasurer:
    """Runs a sample of the training rows through the model as one batch.

    The pass is that of training, with dropout, since the weights suit the variance that it adds.
    """

    def __init__(
        self, model: Model, data: Dataset, frozen: tuple[int, ...], gather: Gather
    ) -> None:
        layout = model.layout
        self._model, self._data, self._gather = model, data, gather
        self._stages = [layout.stages[place] for place in layout.live_batch_norms(frozen)]
        self._rows = data.sample_rows(min(max(_BYTES // layout.row_bytes, _LEAST_ROWS), _MOST_ROWS))
        cost, rows = Cost.external(layout.width), max(len(self._rows), 1)
        self._spec = TrainerSpec(cost, rows, data.inputs.is_sparse, frozen=frozen)
        self._stepper: Stepper | None = None

    def _prepared(self, share_moments: Any) -> tuple[Stepper, Any]:
        """Returns a stepper that reports each layer's moments, and the sample."""
        model = self._model
        optimization = Optimization(stateless_optimizer(model), share_moments=share_moments)
        self._stepper = self._stepper or Stepper(model, self._spec, optimization, calls_cost=False)
        self._stepper.configure(optimization)
        return self._stepper, self._data.inputs.take(self._rows)

    @np.errstate(all="ignore")
    def measure(self, dropout_factor: float) -> None:
        """Sets each layer's mean and variance. Every rank must call it."""
        found: list[tuple[Array, bool]] = []
        gather, own = self._gather, (self._data.rows, len(self._rows))

        def share_moments(moments: Array, rows: int, _: bool) -> int:
            shards = zip(*gather(lambda: (*own, *moments.astype(np.float64))), strict=True)
            weights, counts, means, variances = map(np.array, shards)
            mean = np.average(means, axis=0, weights=weights)
            moments[:] = mean, np.average(variances + (means - mean) ** 2, axis=0, weights=weights)
            count = int(counts.sum())
            found.append((moments * [[1], [count / max(count - 1, 1)]], count < weights.sum()))
            return count

        prepared: list[tuple[Stepper, Any]] = []
        gather(lambda: prepared.append(self._prepared(share_moments)))
        ((stepper, sample),) = prepared
        stepper.native_trainer.forward(sample, 0, dropout_factor)
        for stage, ((mean, variance), is_partial) in zip(self._stages, found, strict=False):
            # A sample may miss the rare rows in which a column varies.
            is_known = variance > (1e-5 * mean) ** 2 if is_partial else variance >= 0
            is_known &= variance < np.finfo(self._model.layout.dtype).max
            for tensor, values in zip(stage.tensors[2:], (mean, variance), strict=True):
                kept = self._model.parameters[tensor.offset : tensor.offset + tensor.columns]
                kept[is_known] = values[is_known]
