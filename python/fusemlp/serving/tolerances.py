"""Says whether a rounded network's linear outputs are close enough to the exact ones.

All values are in the network's scaled units, and all errors are root mean squares over the rows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from .._data import Array
from .._engine import Layout, Scaler, TargetScaler
from .._engine.special import softplus
from ..outputs import Bounded, Categorical, Output, Quantile
from ..outputs.base import sigmoid, softmax

Check: TypeAlias = Callable[[Array], bool]

# The errors allowed in logits, and in a regression whose noise is not known, as shares of their
# standard deviation.
_LOGIT_ERROR, _REGRESSION_ERROR = 0.05, 0.0002
_PROBABILITY_ERROR = 0.01
# An error of this share of a regression's noise adds 1% to its root mean squared error.
_NOISE_SHARE = 0.14
# A row's error may be this share of the size of its outputs, however large its inputs are.
_ROW_ERROR = 0.25


def _is_within(errors: Array, allowed: Array | float) -> bool:
    return bool(np.mean((errors / np.maximum(allowed, 1e-150)) ** 2) <= 1)


def logit_check(exact: Array) -> Check:
    """Returns the check for a classifier or an untrained network."""
    allowed = _LOGIT_ERROR * np.sqrt(exact.var(axis=0).mean())
    return lambda z: _is_within(z - exact, allowed)


def row_check(exact: Array) -> Check:
    """Returns a check of each row alone, which fails where large values have cancelled."""
    allowed = _ROW_ERROR * np.maximum(abs(exact).max(axis=1, keepdims=True), 1)
    return lambda z: bool((abs(z - exact) <= allowed).all())


def _probability_check(output: Output, exact: Array) -> Check:
    """Rows with extreme logits inflate the deviation, so the probabilities are compared too."""
    link, has_close_logits = (
        softmax if isinstance(output, Categorical) else sigmoid,
        logit_check(exact),
    )
    wanted = link(exact)
    return lambda z: (
        has_close_logits(z) and _is_within(abs(link(z) - wanted).max(axis=1), _PROBABILITY_ERROR)
    )


def _spread_check(output: Output, scaler: TargetScaler, exact: Array, are_real: bool) -> Check:
    """Returns the check for an output that predicts its own noise for each row."""
    locations, scale = output.location_outputs, scaler.target_scale
    assert locations is not None
    spreads = softplus(exact[:, locations.stop :])
    if isinstance(output, Quantile):
        # The deviation of uniform noise that would have the densest step between the levels.
        shares = np.diff(output.engine_cost.settings)[:, None]
        noise = (spreads.reshape(len(exact), len(shares), -1) / shares).min(axis=1) / 12**0.5
    else:
        least = np.resize(output.length_setting(scale) / scale, spreads.shape[1])
        noise = spreads + least
    if not are_real:
        # The spread may be far larger on synthetic rows than on any real one.
        noise = np.minimum(noise, np.quantile(noise, 0.1, axis=0))

    def check(z: Array) -> bool:
        moves = z - exact
        widenings = softplus(z[:, locations.stop :]) - spreads
        allowed = _NOISE_SHARE * np.tile(noise, spreads.shape[1] // noise.shape[1])
        return (
            _is_within(moves[:, locations], _NOISE_SHARE * noise)
            and _is_within(widenings, np.maximum(allowed, _LOGIT_ERROR * spreads))
            and (not locations.start or _is_within(moves[:, : locations.start], _LOGIT_ERROR))
        )

    return check


def _output_check(
    output: Output, scaler: TargetScaler, exact: Array, are_real: bool, targets: Array | None
) -> Check:
    """Returns the check for one trained output."""
    if output.is_classifier:
        return _probability_check(output, exact) if are_real else logit_check(exact)
    locations = output.location_outputs
    if locations is not None and locations.stop < output.width:
        return _spread_check(output, scaler, exact, are_real)
    link: Callable[[Array], Array] = np.exp if output.has_log_link else np.asarray
    link = output.activated if isinstance(output, Bounded) else link
    has_targets = targets is not None and not np.isnan(targets).all()
    if has_targets and not output.engine_cost.is_external:
        # The median is used so that a few outliers do not hide an accurate fit. 0.6745 is that of
        # the magnitude of a standard normal draw.
        noise = np.nanmedian(abs(link(exact) - targets), axis=0) / 0.6745
        return lambda z: _is_within(link(z) - link(exact), _NOISE_SHARE * noise)
    if scaler.noise is None:
        allowed = _REGRESSION_ERROR * exact.std(axis=0)
    else:
        allowed = _NOISE_SHARE * scaler.noise / scaler.target_scale
    return lambda z: _is_within(z - exact, allowed)


def trained_check(
    layout: Layout, scaler: Scaler, exact: Array, are_real: bool, targets: list[Array] | None
) -> Check:
    """Returns the check of each trained head. `are_real` says that the rows are the user's."""
    checks = []
    for place, head in enumerate(layout.heads):
        own, y = exact[:, head.columns], targets[place] if targets else None
        checks.append((head, _output_check(head.output, scaler.of_head(head), own, are_real, y)))
    return lambda z: all(check(z[:, head.columns]) for head, check in checks)
