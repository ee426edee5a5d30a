"""Takes a call of `MLP.fit` from its arguments to the loop, in one process or in many."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._engine import Model, Snapshot
from ...history import History
from ...optimizers import FullBatch
from ..known_derivatives import read_jacobian, scale_by_jacobian, with_jacobian
from . import auto_settings
from .chunks import Chunks, check_codes, labels_of, remember_labels
from .full_batch import FullBatchEpochs, check_full_batch
from .loop import Fit
from .options import Options
from .outliers import without_outlying_derivatives
from .ranks import Ranks
from .region import region_of_setup, region_of_steps
from .split import Split, checked_validation, read_validation, split
from .standardize import DataStatistics, far_unused_inputs, mute, needs_statistics


def _read_chunks(
    model: Model, source: Any, validation: Any, options: Options
) -> tuple[Split, int | None]:
    """Returns the scaled data, and the number of training rows if the source can be read again."""
    chunks = Chunks(model, source)
    if not isinstance(validation, tuple | list | None):
        raise ValueError("Chunks cannot be split. Pass validation=(X, y).")
    statistics = chunks.statistics(counts_rows="epochs" in options.unset)
    held = None if validation is None else read_validation(model, validation)
    statistics.apply_to(model, options.freeze)
    rows = None if chunks.is_one_shot else statistics.rows
    return Split(chunks, held and model.runtime.conversion.dataset(held)), rows


def _read_arrays(
    ranks: Ranks, model: Model, arrays: tuple[Any, ...], validation: Any, options: Options
) -> tuple[Split, int]:
    """Returns this rank's scaled data, and the number of training rows on all the ranks."""
    for labels in ranks.gather(lambda: labels_of(model.layout, *arrays[:2])):
        remember_labels(model, labels)
    data = ranks.run(lambda: model.runtime.read(*arrays[:3], part=ranks.is_shared))
    ranks.run(lambda: check_codes(model.layout, data.inputs))
    jacobian = None
    if any(ranks.gather(lambda: arrays[3] is not None)):
        jacobian = ranks.run(lambda: read_jacobian(model, arrays[0], arrays[1], arrays[3], data))
        jacobian = without_outlying_derivatives(model, jacobian)
    if model.layout.has_heads:
        blanks = ranks.gather(lambda: (data.rows, np.isnan(data.given).all()))
        if any(rows for rows, _ in blanks) and all(is_blank for _, is_blank in blanks):
            raise ValueError("y has no target for any head, so there is nothing to train on.")
    counts, lack_validation = zip(
        *ranks.gather(lambda: (data.rows, validation is None)), strict=True
    )
    chooses = "epochs" in options.unset and all(lack_validation) and not options.is_bayesian
    all_rows = sum(counts) if ranks.is_shared else None
    parts = ranks.run(lambda: split(model, data, validation, chooses, all_rows))
    decides_end = "epochs" in options.unset or options.stopping is not None
    parts = ranks.run(lambda: checked_validation(model, parts, decides_end))
    weights, layout = parts.training.weights, model.layout
    if weights is not None and layout.live_batch_norms(layout.frozen(options.freeze)):
        # A row without weight would still count in the statistics of its batch.
        kept = parts.training.without(np.flatnonzero(weights == 0))
        kept = kept if ranks.is_shared else kept.with_normalized_weights("", ranks.gather)
        parts = parts._replace(training=kept)
    if ranks.is_shared:
        parts = _joined(ranks, parts)
    found = ranks.gather(lambda: far_unused_inputs(model, parts.training))
    if unused := [column for columns in found for column in columns]:
        mute(model, unused)
    unsettled = model.unsettled_heads()
    if needs_statistics(model):
        shards = ranks.gather(lambda: DataStatistics.of(model, parts.training))
        DataStatistics.total(shards).apply_to(model, options.freeze)
        # Processors of different makes may round differently.
        model.scaler = ranks.gather(lambda: model.scaler)[0]
    if jacobian is not None:
        scale_by_jacobian(model, unsettled, parts.training, jacobian, ranks.gather)
    training, held = ranks.run(
        lambda: model.runtime.conversion.datasets(parts.training, parts.held)
    )
    if jacobian is not None:
        frozen = layout.frozen(options.freeze)
        training = with_jacobian(model, training, jacobian, frozen, ranks.gather)
    return parts._replace(training=training, held=held), sum(ranks.gather(lambda: training.rows))


def _joined(ranks: Ranks, parts: Split) -> Split:
    """Makes each rank's shard a part of one data set, with weights on the same scale."""
    training = parts.training
    held = parts.held or dataclasses.replace(training, subset=np.arange(0))
    ranks.run(training.inputs.check_finite)
    shards = ranks.gather(lambda: (training.rows, held.rows, min(parts.floors), parts.is_unseen))
    rows, held_rows, floors, are_unseen = zip(*shards, strict=True)
    if not any(rows):
        raise ValueError("X has no rows on any rank.")
    training = training.with_normalized_weights("", ranks.gather)
    held = held.with_normalized_weights("The validation ", ranks.gather) if any(held_rows) else None
    return parts._replace(
        training=training, held=held, floors=(min(floors),), is_unseen=all(are_unseen)
    )


def _with_target_scales(history: History, model: Model) -> History:
    """Adds to the settings what each scaled target was divided by, by head if there are several."""
    scalings = {x.name: model.scaler.of_head(x).targets for x in model.layout.heads}
    if scales := {name: x.scale.tolist() for name, x in scalings.items() if x}:
        history.settings["target_scale"] = scales if model.layout.has_heads else scales.popitem()[1]
    return history


def fit(
    net: Any,
    model: Model,
    arrays: tuple[Any, Any, Any, Any],
    validation: Any,
    make_options: Callable[[], Options],
    ranks: Ranks,
) -> History:
    """Trains `model` on (X, y, sample_weight, jacobian). `net` is what the callbacks get."""
    options = ranks.agreed_options(make_options, model, validation)
    X, y, sample_weight, jacobian = arrays
    has_chunks = y is None and not ranks.is_shared
    if has_chunks and sample_weight is not None:
        raise ValueError("y is missing. With chunks, put sample_weight in each chunk.")
    if has_chunks and jacobian is not None:
        raise ValueError("y is missing. jacobian needs X and y as arrays, and not chunks.")
    if is_full_batch := isinstance(options.optimizer, FullBatch):
        check_full_batch(model, options, has_arrays=not has_chunks)
    region = region_of_setup(model, options, ranks.is_shared)
    before = Snapshot(model, region)
    try:
        ranks.share_model(model)
        if has_chunks:
            parts, rows = _read_chunks(model, X, validation, options)
        else:
            parts, rows = _read_arrays(ranks, model, arrays, validation, options)
        if not (has_chunks or ranks.is_shared) and auto_settings.suits_marquardt(
            options, model, parts.training, before.was_untrained
        ):
            options = auto_settings.with_marquardt(options, parts.held is not None)
            is_full_batch = True
        options = auto_settings.complete(options, model.layout, rows, jacobian is not None)
        if region.rows:
            before.extend(region := region_of_steps(model.layout, options, parts.training))
        make_epochs = FullBatchEpochs if is_full_batch else ranks.minibatch_epochs
        loop = Fit(net, parts, make_epochs(model, parts.training, options), ranks, region)
    except BaseException:
        before.restore()
        raise
    with ranks.sharing_cores(model):
        history = loop.run(before)
    return _with_target_scales(history, model)
