"""A call of `MLP.fit` in one process, from its arguments to the loop."""

from __future__ import annotations

from typing import Any

from .._engine import Model, Snapshot
from ..history import History
from ..optimizers import QuasiNewton
from . import recipe
from .feed import Chunks, own_validation, read_training, split
from .fit import Fit
from .full_batch import FullBatchFit, check_full_batch
from .options import Options
from .reach import reach_of_setup, reach_of_steps
from .standardize import Survey


def _on_chunks(net: Any, model: Model, chunks: Chunks, validation: Any, options: Options) -> Fit:
    if not isinstance(validation, tuple | list | None):
        raise ValueError("Chunks cannot be split. Pass validation=(X, y).")
    survey = chunks.survey(counts_rows="epochs" in options.unset)
    held = None if validation is None else own_validation(model, validation)
    survey.settle(model)
    options = recipe.complete(options, model.layout, None if chunks.is_one_shot else survey.rows)
    return Fit(net, model, chunks, held and model.runtime.scaled(held), options)


def _on_arrays(net: Any, model: Model, arrays: Any, validation: Any, options: Options) -> Fit:
    data = read_training(model, arrays)
    if validation is None and "epochs" in options.unset:
        validation = recipe.own_holdout(data, model.state.seed, data.rows)
    data, held = split(model, data, validation)
    if model.units.pending:
        Survey.of(model, data).settle(model)
    options = recipe.complete(options, model.layout, data.rows)
    kind = FullBatchFit if isinstance(options.optimizer, QuasiNewton) else Fit
    return kind(net, model, *model.runtime.scaled_pair(data, held), options)


def fit_alone(
    net: Any, model: Model, arrays: tuple[Any, Any, Any], validation: Any, options: Options
) -> History:
    X, y, sample_weight = arrays
    if y is None and sample_weight is not None:
        raise ValueError("y is missing. With chunks, put sample_weight in each chunk.")
    if isinstance(options.optimizer, QuasiNewton):
        check_full_batch(model, options, has_arrays=y is not None)
    first_reach = reach_of_setup(model.layout, options)
    before = Snapshot(model, first_reach)
    try:
        if y is None:
            fit = _on_chunks(net, model, Chunks(model, X), validation, options)
        else:
            fit = _on_arrays(net, model, arrays, validation, options)
        if first_reach.rows:
            fit.judge.best.reach = reach_of_steps(model.layout, fit.options, fit.data)
            before.extend(fit.judge.best.reach)
    except BaseException:
        before.restore()
        raise
    return fit.run(before)
