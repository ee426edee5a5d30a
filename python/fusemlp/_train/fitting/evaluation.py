"""Measures the loss and the metrics during a fit, over the rows of all ranks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._data import Array, Dataset
from ..._engine import HeadSlice
from ...history import History
from ...metrics import Metric, checked_metrics, full_name, name_of
from ..balance import balanced
from ..scoring import Scores
from .epochs import Epochs
from .ranks import Ranks

_SAMPLE_ROWS = 512


def _rows_of_head(data: Dataset, head: HeadSlice) -> int:
    return data.of_head(head.number).rows


class Evaluation:
    """Evaluates the model that `epochs` trains. `held` is this rank's validation rows, if any."""

    def __init__(self, epochs: Epochs, held: Dataset | None, ranks: Ranks) -> None:
        self._epochs, self._model, self._ranks, self.held = epochs, epochs.model, ranks, held
        options, layout = epochs.options, epochs.model.layout
        self._reported = checked_metrics(options.metrics, layout)
        # These also have the metrics that early stopping and schedules watch.
        monitored = self._monitored_heads() if layout.has_heads else options.monitored
        self.metrics = checked_metrics([*options.metrics, *monitored], layout)
        self._check_monitored_targets()
        self._balances = False
        chooses = "optimizer" in options.unset and held is not None
        if options.auto_schedule is not None and chooses and len(layout.heads) > 1:
            # The balanced loss is already a sum of logarithms.
            self._balances, options.auto_schedule.is_relative = True, False
        if held is None and any(self.metrics) and not isinstance(epochs.data, Dataset):
            raise ValueError("With chunks, metrics need validation=(X, y).")

    def _monitored_heads(self) -> list[Metric]:
        """Checks that each monitor names a head. Returns those that are built-in metrics."""
        options, heads = self._epochs.options, self._model.layout.heads
        own = zip(heads, self._reported, strict=True)
        functions = {full_name(head, x) for head, named in own for x in named if callable(named[x])}
        for monitor in options.monitored:
            if callable(monitor) or "." not in monitor:
                raise ValueError(
                    f"With several heads, monitor must be 'loss' or name a head, as "
                    f"{full_name(heads[0], name_of(monitor))!r} does. List a function in metrics."
                )
        stopping, plateau = options.stopping, options.plateau
        if (plateau and plateau.monitor in functions) or (
            stopping and stopping.monitor in functions and stopping.higher_is_better is None
        ):
            raise ValueError("To monitor a function, use EarlyStopping and set higher_is_better.")
        return [x for x in options.monitored if x not in functions]

    def _check_monitored_targets(self) -> None:
        """Refuses to watch a head whose targets no validation row has."""
        held, monitored = self.held, self._epochs.options.monitored
        if held is None or not (monitored and self._model.layout.has_heads):
            return
        for head, own in zip(self._model.layout.heads, self.metrics, strict=True):
            names = [name for x in own if (name := full_name(head, x)) in monitored]
            if names and not any(self._ranks.gather(functools.partial(_rows_of_head, held, head))):
                raise ValueError(
                    f"monitor is {names[0]!r}, but no validation row has a target for the head "
                    f"{head.name!r}. Pass validation rows that do, or monitor another head."
                )

    @property
    def is_exact(self) -> bool:
        """Whether the loss that judges an epoch is that of its final weights."""
        return self.held is not None or self._epochs.has_exact_loss

    def _mean(self, totals: Callable[[], Any]) -> float:
        cost, weight = functools.reduce(np.add, self._ranks.gather(totals))
        return float(cost / weight) if weight else 0.0

    def loss(self, data: Dataset, as_trained: bool = False) -> float:
        """The mean cost in the engine's units. `as_trained` gives scaled targets equal weights."""
        if as_trained:
            data = dataclasses.replace(data, cost=data.cost.as_trained())
        return self._mean(lambda: (self._model.runtime.total_cost(data), data.total_weight()))

    def judged_loss(self) -> float:
        """Returns the validation loss that judges a fit without `epochs`.

        With several heads, it also sets how much each counts in the next epoch.
        """
        held = self.held
        assert held is not None
        if not self._balances:
            return self.loss(held, as_trained=True)

        def totals() -> Array:
            costs = [held.cost.only_head(x) for x in range(len(held.cost.heads))]
            total = self._model.runtime.total_cost
            return np.array(
                [
                    (total(dataclasses.replace(held, cost=x)), held.of_head(i).total_weight())
                    for i, x in enumerate(costs)
                ]
            )

        costs, weights = functools.reduce(np.add, self._ranks.gather(totals)).T
        loss, self._epochs.emphasis = balanced(self._model, costs, weights)
        return loss

    def sampled_loss(self, rows: int = _SAMPLE_ROWS, on_training: bool = False) -> float:
        """The loss on some validation rows, or else on the latest training rows."""
        data = self._epochs.latest_chunk if on_training or self.held is None else self.held
        assert data is not None
        return self.loss(data.sample(rows), as_trained=True)

    def losses(self, totals: Array) -> tuple[History, float]:
        """Returns an epoch's losses as a history of it alone, and the loss that judges it."""
        epochs, held, reported = self._epochs, self.held, self._model.runtime.conversion.cost
        judged = training = self._mean(lambda: totals)
        data = epochs.latest_chunk
        if epochs.has_exact_loss and data and data.as_fitted().cost.as_trained() != data.cost:
            training = self.loss(data)
        record = History([reported(training)])
        if held is not None:
            judged = self.loss(held)
            record.validation_loss = [reported(judged)]
            if self._balances:
                judged = self.judged_loss()
            elif epochs.options.auto_schedule is not None and held.cost.as_trained() != held.cost:
                judged = self.loss(held, as_trained=True)
        return record, judged

    def add_metrics(self, record: History) -> History:
        """Adds the metrics of the present weights to an epoch's record, and returns that."""
        training = self._epochs.data
        on_training = self.metrics if self.held is None else self._reported
        if any(on_training) and isinstance(training, Dataset):
            record.metrics = self._curves(training, on_training)
        if self.held is not None and any(self.metrics):
            record.validation_metrics = self._curves(self.held, self.metrics)
        return record

    def _curves(
        self, data: Dataset, metrics: Sequence[Mapping[str, Metric]]
    ) -> dict[str, list[float]]:
        return {
            full_name(head, name): [value]
            for head, own in zip(self._model.layout.heads, metrics, strict=True)
            if own
            for name, value in self._values(head, data, own).items()
        }

    def _values(
        self, head: HeadSlice, data: Dataset, metrics: Mapping[str, Metric]
    ) -> dict[str, float]:
        shards = self._ranks.gather_on_first(lambda: Scores.of(self._model, head, data, metrics))

        def values() -> dict[str, float]:
            if not shards:
                return {}
            return functools.reduce(Scores.plus, shards).values(head.output, metrics)

        return self._ranks.gather(values)[0]
