"""The inputs for dates that stand for whole months, quarters or years.

The weekday of such a date, and the day by which leap years move its phase, tell the years apart.
Networks that saw them would learn each year's noise in place of the seasons.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from ..._types import Array
from .._reading.date_parsing import DAY, YEAR
from .._reading.features import Feature, count_values
from .calendars import YEAR_CELLS, Calendar, cells_of_days, known_days

_MONTH = YEAR / 12
# The weekdays of a month have an effect if so many months give at least this chi-squared statistic.
_LEAST_MONTHS, _LEAST_STATISTIC = 24, 16.0
# The ridge penalty on the weekdays' effects, and the deviation of the input that they add up to.
_RIDGE, _INPUT_SIZE = 10.0, 0.3


def are_months(times: Array) -> bool:
    """Returns whether all times, in seconds, are on one day of their months, or on the last."""
    days = np.unique(times // DAY).astype(np.int64).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    is_last = (days + np.timedelta64(1, "D")).astype("datetime64[M]") > months
    places = (days - months)[~is_last]
    return len(days) > 1 and len(np.unique(places)) < 2 and len(np.unique(months)) == len(days)


def _by_month(year: Feature, times: Array) -> Feature:
    """Returns the phase in the year, with one rank for all the phases that a month can have."""
    # The year starts between two months, so that no month has phases at both its ends.
    last = times.max()
    origin = float((last + (np.round((year.origin - last) / _MONTH) - 0.5) * _MONTH) % YEAR)
    year = Feature.fit(*count_values((times - origin) % YEAR), YEAR) or year
    year = dataclasses.replace(year, origin=origin)
    knots = year.scaled(origin + np.arange(0.25, 12, 0.5) * _MONTH)
    ranks = np.linspace(-1, 1, 12).repeat(2)
    return dataclasses.replace(year, knots=knots.tolist(), ranks=ranks.tolist())


def monthly_features(features: list[Feature], times: Array) -> list[Feature]:
    """Returns a date's features without the week, and with the year in whole months."""
    return [_by_month(x, times) if x.period == YEAR else x for x in features if x.period != 7 * DAY]


def _months_of_cells() -> tuple[Array, Array]:
    """Returns the month of each cell of the year, and how often each weekday occurs in that month.

    The counts are (cells, 7), and less their mean for the cell.
    """
    is_leap, day, weekday = np.unravel_index(np.arange(YEAR_CELLS), (2, 366, 7))
    dates = np.where(is_leap, np.datetime64("2000-01-01"), np.datetime64("2001-01-01"))
    dates += day.astype("timedelta64[D]")
    months = dates.astype("datetime64[M]")
    lengths = ((months + np.timedelta64(1, "M")).astype("datetime64[D]") - months).astype(int)
    firsts = weekday - (dates - months).astype(int)
    is_fifth = (np.arange(7) - firsts[:, None]) % 7 < lengths[:, None] - 28
    return months.astype(int) % 12, is_fifth - is_fifth.mean(axis=1, keepdims=True)


def trading_days(times: Array, values: Array, weights: Array) -> Calendar | None:
    """Returns the effect of the weekdays that a month has five times, if the times are months.

    `values` are (rows, targets). The effect is fitted to their changes from month to month, and is
    None unless it is clear.
    """
    is_used, days = known_days(np.where(weights > 0, times, np.nan))
    days, places = np.unique(days, return_inverse=True)
    if len(days) < _LEAST_MONTHS or np.median(np.diff(days)) > 31 or not are_months(times):
        return None
    weights, cells = weights[is_used], cells_of_days(days)[:, 0]
    sums = np.column_stack([np.bincount(places, weights * x) for x in values[is_used].T])
    months, counts = _months_of_cells()
    means = sums / np.bincount(places, weights)[:, None]
    changes = np.diff(np.hstack([counts[cells], means]), axis=0)
    seasons = np.eye(12)[months[cells[1:]]]
    terms, wanted = np.hsplit(changes - seasons @ np.linalg.lstsq(seasons, changes)[0], [7])
    slopes = np.linalg.solve(terms.T @ terms + _RIDGE * np.eye(7), terms.T @ wanted)
    before, after = ((x**2).sum(axis=0) for x in (wanted, wanted - terms @ slopes))
    # The seasons take 12 degrees of freedom, and the shrunk effects about 3.
    is_clear = (before - after) * (len(wanted) - 15) > _LEAST_STATISTIC * after + 1e-12
    if not is_clear.any():
        return None
    effects = counts @ slopes[:, is_clear]
    effects = (_INPUT_SIZE * effects / effects.std(axis=0)).astype(np.float32)
    return Calendar(["the weekdays that a month has five times"], np.arange(YEAR_CELLS), effects)
