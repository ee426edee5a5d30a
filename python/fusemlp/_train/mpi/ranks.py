"""Makes the ranks of a communicator agree on one fit, and gives them the same start."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import numpy as np

from ... import _checks
from ..._engine import Model, cores
from ..._engine.layout import aligned_zeros
from ...callbacks import Checkpoint
from ...optimizers import FullBatch
from ..fitting.options import Options
from . import abort_job_on_uncaught_exception
from .communicator import Communicator
from .epochs import SharedEpochs

# The options that may differ between ranks.
_LOCAL = ("callbacks", "progress", "time_limit", "start")


def _outline(value: Any) -> Any:
    """Returns a form of a setting that ranks can compare. A function counts by its name."""
    if dataclasses.is_dataclass(value):
        fields = (x.name for x in dataclasses.fields(value) if x.compare)
        return type(value).__name__, {name: _outline(getattr(value, name)) for name in fields}
    if isinstance(value, dict):
        return {name: _outline(item) for name, item in value.items()}
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_outline(item) for item in value]
    return getattr(value, "__name__", "function") if callable(value) else value


class MpiRanks(Communicator):
    """The ranks of one fit, which exchange gradients or weights every `sync_every` steps."""

    def __init__(self, comm: Any, sync_every: int) -> None:
        super().__init__(comm)
        self._sync_every = sync_every
        abort_job_on_uncaught_exception()

    def agreed_options(self, make: Callable[[], Options], model: Model, validation: Any) -> Options:
        options, layout = self.run(make), model.layout

        def describe() -> dict[str, Any]:
            if isinstance(options.optimizer, FullBatch):
                name = type(options.optimizer).__name__
                raise ValueError(f"{name} runs in one process. With comm, use SOAP.")
            parts = ("inputs", "hidden", "output")
            shared = (x.name for x in dataclasses.fields(options) if x.name not in _LOCAL)
            settings = {
                **{f"the architecture's {x}": getattr(layout, x) for x in parts},
                "dtype": layout.dtype.name,
                "the validation fraction": validation if isinstance(validation, Real) else None,
                **{name: getattr(options, name) for name in shared},
                "sync_every": _checks.whole("sync_every", self._sync_every),
            }
            return {name: _outline(x) for name, x in settings.items()}

        outlines = self.gather(describe)
        for rank, outline in enumerate(outlines):
            for name, value in outline.items():
                if value != outlines[0][name]:
                    raise ValueError(
                        f"The ranks disagree on {name}: rank 0 has {outlines[0][name]}, and rank "
                        f"{rank} has {value}."
                    )
        if self.rank > 0:
            options.progress = False
            options.callbacks = [x for x in options.callbacks if not isinstance(x, Checkpoint)]
        return options

    def share_model(self, model: Model) -> None:
        own, names = model.state, ("slots", "iterate", "lead")
        sizes = {x: None if (flat := getattr(own, x)) is None else len(flat) for x in names}
        bare = own._replace(slots=None, curvature=None, iterate=None, lead=None)
        state, sizes, scaler = self.gather(lambda: (bare, sizes, model.scaler))[0]

        def make_room() -> None:
            if self.rank > 0:
                # The first rank's totals for an open epoch count once.
                epoch = state.epoch and state.epoch._replace(totals=np.zeros(2))
                arrays: dict[str, Any] = {
                    name: None if size is None else aligned_zeros(size, model.layout.dtype)
                    for name, size in sizes.items()
                }
                model.state = state._replace(epoch=epoch, **arrays)

        self.gather(make_room)
        for array in (model.parameters, *(getattr(model.state, name) for name in names)):
            if array is not None:
                self.copy_from_first(array)
        model.take_scaler(scaler)
        model.note_change()

    @contextlib.contextmanager
    def sharing_cores(self, model: Model) -> Iterator[None]:
        threads = self.threads_each()
        # Each rank's OpenMP runtime would pin its threads to the same first cores.
        with cores.unpinned(), model.runtime.using_threads(threads, is_unpinned=cores.is_pinning()):
            yield

    def minibatch_epochs(self, model: Model, data: Any, options: Options) -> SharedEpochs:
        return SharedEpochs(model, data, options, self, self._sync_every)
