"""The processes that share a fit. Without MPI there is one, which has rank 0."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from ..._engine import Model
from .epochs import MinibatchEpochs
from .options import Options

_Value = TypeVar("_Value")


class Ranks:
    """A single process. `MpiRanks` has the same methods for many.

    Every rank must call them in the same order, whatever goes wrong on one.
    """

    rank = 0
    is_shared = False

    def gather(self, work: Callable[[], _Value]) -> list[_Value]:
        """Calls `work` on every rank, and returns all the small results. If one raises, all do."""
        return [work()]

    def gather_on_first(self, work: Callable[[], _Value]) -> list[_Value] | None:
        """As `gather`, for results of any size, which only rank 0 gets."""
        return [work()]

    def run(self, work: Callable[[], _Value]) -> _Value:
        """As `gather`, but each rank gets only its own result."""
        return work()

    def agreed_options(self, make: Callable[[], Options], model: Model, validation: Any) -> Options:
        """Calls `make`, and checks that all ranks mean the same fit."""
        return make()

    def share_model(self, model: Model) -> None:
        """Gives every rank the weights and the state of rank 0."""

    def sharing_cores(self, model: Model) -> contextlib.AbstractContextManager[object]:
        """Within this context, the model uses only this rank's share of the cores."""
        return contextlib.nullcontext()

    def minibatch_epochs(self, model: Model, data: Any, options: Options) -> MinibatchEpochs:
        """What trains on this rank's data, in step with the others."""
        return MinibatchEpochs(model, data, options)
