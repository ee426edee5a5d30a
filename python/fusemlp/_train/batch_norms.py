"""The statistics of BatchNorm layers: merged over the ranks, and measured for given weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._data import Array, Cost, Dataset
from .._data.dataset import Gather
from .._engine import Model, Optimization, TrainerSpec
from .stepper import Stepper, stateless_optimizer

# The sample's values take this many bytes in all the layers, within these numbers of rows.
_BYTES, _LEAST_ROWS, _MOST_ROWS = 2**25, 256, 4096


@np.errstate(all="ignore")
def merge_moments(
    moments: Array, weight: float, has_variance: bool, add_up: Callable[[Array], Array]
) -> float:
    """Replaces this rank's two rows of means by those of all ranks, and returns the total weight.

    With `has_variance`, the second row is the variance about the first. `add_up` sums a vector
    over the ranks. The variance between ranks is summed apart, so that it is 0 for a single rank.
    """
    terms = np.vstack([moments, np.square(moments[0], dtype=np.float64)])
    sums = add_up(np.append(terms * weight, weight))
    first, second, square = sums[:-1].reshape(terms.shape) / (sums[-1] or 1)
    moments[:] = first, second + np.maximum(square - first**2, 0) if has_variance else second
    return float(sums[-1])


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
        found: list[Array] = []
        gather = self._gather

        def add_up(own: Array) -> Array:
            return np.sum(gather(lambda: own), axis=0)

        rows, count = add_up(np.array([self._data.rows, len(self._rows)])).tolist()

        def share_moments(moments: Array, _: int, has_variance: bool) -> int:
            merge_moments(moments, self._data.rows / rows, has_variance, add_up)
            found.append(moments * [[1], [count / max(count - 1, 1)]])
            return count

        prepared: list[tuple[Stepper, Any]] = []
        gather(lambda: prepared.append(self._prepared(share_moments)))
        ((stepper, sample),) = prepared
        stepper.native_trainer.forward(sample, 0, dropout_factor)
        for stage, (mean, variance) in zip(self._stages, found, strict=False):
            # A sample may miss the rare rows in which a column varies.
            is_known = variance > (1e-5 * mean) ** 2 if count < rows else variance >= 0
            is_known &= variance < np.finfo(self._model.layout.dtype).max
            for tensor, values in zip(stage.tensors[2:], (mean, variance), strict=True):
                kept = self._model.parameters[tensor.offset : tensor.offset + tensor.columns]
                kept[is_known] = values[is_known]
