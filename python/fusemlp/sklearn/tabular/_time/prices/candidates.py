"""Finds the columns that may get an elasticity, before the table is encoded."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ...._types import Array
from ..levels import Panel
from .elasticities import FAR, NO_USUAL, has_price, logarithms_of

# In a candidate, at most this share of the values is zero.
_MOST_ZEROS = 0.2
# At most this share of its logarithm's variance lies within the series, or it drifts. Or else, as
# in a list of prices, this share of its values is the same as the one before, and they are not all
# small codes.
_MOST_WITHIN, _LEAST_UNCHANGED, _LARGEST_CODE = 0.3, 0.4, 12
_MOST_COLUMNS = 8


def usual_logarithms(logarithms: Array, series: Array, is_counted: Array) -> Array:
    """Returns (series, columns) medians of the (rows, columns) `logarithms` that are counted."""
    medians = pd.DataFrame(logarithms).where(is_counted).groupby(series).median()
    return medians.fillna(NO_USUAL).to_numpy(np.float64)


def _share_within(values: Array, panel: Panel) -> float | None:
    """Returns the share of a candidate's variance that lies within the series, or None.

    The rows are in the order of their series and their times.
    """
    logarithms = logarithms_of(values)
    is_given = has_price(logarithms)
    if not is_given.any() or np.mean(values <= 0) > _MOST_ZEROS:
        return None
    usual = usual_logarithms(logarithms[:, None], panel.series, is_given[:, None])[panel.series, 0]
    ratios = np.where(abs(logarithms - usual) <= FAR, logarithms - usual, 0)
    if (within := ratios[is_given].var()) < 1e-8:
        return None
    share = float(within / (within + usual[is_given].var()))
    if share < _MOST_WITHIN or panel.among(is_given).drifts(ratios):
        return share
    given = values[is_given]
    are_codes = given.max() <= _LARGEST_CODE and not (given % 1).any()
    return share if np.mean(given[1:] == given[:-1]) > _LEAST_UNCHANGED and not are_codes else None


def price_columns(columns: Mapping[int, Array], panel: Panel) -> list[int]:
    """Returns the columns of positive numbers that behave as prices do, or that drift.

    The `panel` must have equal weights.
    """
    order = np.lexsort([panel.positions, panel.series])
    panel = panel._replace(series=panel.series[order], positions=panel.positions[order])
    found = {x: _share_within(own[order], panel) for x, own in columns.items()}
    shares = {x: own for x, own in found.items() if own is not None}
    return sorted(shares, key=shares.__getitem__)[:_MOST_COLUMNS]
