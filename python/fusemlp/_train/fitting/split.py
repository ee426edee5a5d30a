"""Divides the rows of one `fit` call into those that train and those that validate."""

from __future__ import annotations

import warnings
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ... import _checks
from ..._data import Dataset
from ..._engine import Model
from .auto_settings import own_holdout
from .chunks import unpack
from .holdout import Holdout, Keys, repeats_by_chance, was_trained_on, without_copies
from .outliers import outliers_in

# Copies of training rows stay among the validation rows if fewer than this many would be left.
_LEAST_NEW_ROWS = 10


class Split(NamedTuple):
    """A fit's rows. `floors` and `is_unseen` are as in `Holdout`."""

    training: Any  # a Dataset, or Chunks
    held: Dataset | None
    floors: tuple[float, ...] = (0.0,)
    is_unseen: bool = True
    is_chosen: bool = False  # by fusemlp, and not by a mask or arrays of the user's
    is_asked_for: bool = True  # by `validation`
    outliers: tuple[int, ...] = ()  # the rows of X that are in neither part
    may_have_copies: bool = True  # of training rows, among validation rows that the user chose


def read_validation(model: Model, validation: Any, part: bool = False) -> Dataset:
    """The rows of a validation set that was given as arrays, less any outliers."""
    arrays = unpack("validation, unless it is a fraction or a mask of the rows,", validation)
    held = model.runtime.read(*arrays, prefix="The validation ", part=part)
    held.inputs.check_finite()
    return held.without(outliers_in(model, held))


def _given_holdout(model: Model, data: Dataset, validation: Any, is_shard: bool) -> Holdout | None:
    """The rows that a fraction or a mask holds out, or None if `validation` is neither."""
    if getattr(validation, "ndim", 0) == 1 and (mask := np.asarray(validation)).dtype == bool:
        if len(mask) != data.inputs.rows:
            raise ValueError(f"validation marks {len(mask)} rows, but X has {data.inputs.rows}.")
        return Holdout(mask)
    if not isinstance(validation, Real):
        return None
    share = _checks.number("validation", validation, above=0, below=1)
    keys = Keys(data, model.state)
    holdout = keys.unstratified(share) if is_shard else keys.stratified(share)
    if not holdout.is_unseen:
        warnings.warn(
            "An earlier fit of this model trained on the rows that validation would hold out, so "
            "their loss is optimistic. Pass validation=(X, y) with new rows.",
            stacklevel=2,
        )
    return holdout


def _without_copied_rows(parts: Split, held: Dataset) -> Split:
    """Leaves out the copies of training rows, whose loss would fall for as long as a fit ran."""
    new = without_copies(held, parts.training)
    if new.rows < held.rows and (new.rows < _LEAST_NEW_ROWS or repeats_by_chance(parts.training)):
        return parts
    if new.rows < 0.95 * held.rows:
        warnings.warn(
            f"{held.rows - new.rows} of the {held.rows} validation rows are copies of training "
            "rows, so fit validates on the others.",
            stacklevel=2,
        )
    return parts._replace(held=new, may_have_copies=False) if new.total_weight() else parts


def checked_validation(model: Model, parts: Split, decides_end: bool) -> Split:
    """Looks for rows that training has seen among validation rows that the user chose."""
    if parts.held is None or parts.is_chosen:
        return parts
    if decides_end and model.scaler.standardize:
        parts = _without_copied_rows(parts, parts.held)
    assert parts.held is not None
    has_spread = any(x.output.location_outputs is not None for x in model.layout.heads)
    is_seen = has_spread and was_trained_on(parts.held, parts.training, model.state)
    return parts._replace(is_unseen=not is_seen)


def split(
    model: Model, data: Dataset, validation: Any, chooses: bool, all_rows: int | None = None
) -> Split:
    """If it `chooses`, it holds rows out unasked. A shard of `all_rows` may leave a part empty."""
    is_shard, outliers = all_rows is not None, outliers_in(model, data)
    data = data.without(outliers)
    whole = Split(data, None, outliers=tuple(outliers.tolist()))
    if validation is None:
        if not chooses or (holdout := own_holdout(data, model.state, all_rows)) is None:
            return whole
    elif (holdout := _given_holdout(model, data, validation, is_shard)) is None:
        return whole._replace(held=read_validation(model, validation, part=is_shard))
    data.inputs.check_finite()
    training, held = data.split(holdout.is_held)
    if not (is_shard or (training.rows and held.rows)):
        raise ValueError(
            f"Of {data.rows} rows, validation leaves {held.rows} to validate on and "
            f"{training.rows} to train on. Each needs at least one, and copies of a row count once."
        )
    if not (is_shard or (training.total_weight() and held.total_weight())):
        raise ValueError("validation leaves a part whose rows all have weight zero.")
    is_chosen = isinstance(validation, Real | None)
    floors, is_unseen = holdout.floors, holdout.is_unseen
    return Split(
        training, held, floors, is_unseen, is_chosen, validation is not None, whole.outliers
    )
