"""A call of `MLP.fit` in one process, from its arguments to the loop."""

from __future__ import annotations

from typing import Any

from .._engine import Model, Snapshot
from ..history import History
from ..optimizers import QuasiNewton
from . import auto_settings
from .chunks import Chunks, read_training
from .fit import Fit
from .full_batch import FullBatchFit, check_full_batch
from .options import Options
from .region import region_of_setup, region_of_steps
from .split import Split, read_validation, split
from .standardize import DataStatistics, needs_statistics


def _on_chunks(net: Any, model: Model, chunks: Chunks, validation: Any, options: Options) -> Fit:
    if not isinstance(validation, tuple | list | None):
        raise ValueError("Chunks cannot be split. Pass validation=(X, y).")
    statistics = chunks.statistics(counts_rows="epochs" in options.unset)
    held = None if validation is None else read_validation(model, validation)
    statistics.apply_to(model, options.freeze)
    options = auto_settings.complete(
        options, model.layout, None if chunks.is_one_shot else statistics.rows
    )
    return Fit(net, model, Split(chunks, held and model.runtime.scaled(held)), options)


def _on_arrays(net: Any, model: Model, arrays: Any, validation: Any, options: Options) -> Fit:
    parts = split(model, read_training(model, arrays), validation, "epochs" in options.unset)
    if needs_statistics(model):
        DataStatistics.of(model, parts.training).apply_to(model, options.freeze)
    options = auto_settings.complete(options, model.layout, parts.training.rows)
    training, held = model.runtime.scaled_pair(parts.training, parts.held)
    kind = FullBatchFit if isinstance(options.optimizer, QuasiNewton) else Fit
    return kind(net, model, parts._replace(training=training, held=held), options)


def fit_alone(
    net: Any, model: Model, arrays: tuple[Any, Any, Any], validation: Any, options: Options
) -> History:
    X, y, sample_weight = arrays
    if y is None and sample_weight is not None:
        raise ValueError("y is missing. With chunks, put sample_weight in each chunk.")
    if isinstance(options.optimizer, QuasiNewton):
        check_full_batch(model, options, has_arrays=y is not None)
    first_region = region_of_setup(model, options)
    before = Snapshot(model, first_region)
    try:
        if y is None:
            fit = _on_chunks(net, model, Chunks(model, X), validation, options)
        else:
            fit = _on_arrays(net, model, arrays, validation, options)
        if first_region.rows:
            fit.stopper.best.region = region_of_steps(model.layout, fit.options, fit.data)
            before.extend(fit.stopper.best.region)
    except BaseException:
        before.restore()
        raise
    return fit.run(before)
