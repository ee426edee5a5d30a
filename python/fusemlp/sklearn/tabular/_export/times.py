"""Graph nodes for dates: their zones, a calendar, and a forecast's trend."""

from __future__ import annotations

import numpy as np

from ...._io import Graph
from ..._types import Array
from .._reading.date_parsing import DAY
from .._reading.dates import DateReading
from .._reading.zones import changes_of
from .._time.axis import FURTHEST_POSITION, TimeAxis
from .._time.calendars import EASTER_CELLS, EASTER_REACH, YEAR_CELLS, Calendar, year_table
from .._time.keys import key_starts
from .._time.prices.elasticities import LEAST_PRICE, MOST_PRICE, NO_LOGARITHM, REACH, Elasticities
from .._time.trend import Trend
from .lookups import cast, search


def _local_clock(g: Graph, utc: str, zone: str) -> str:
    first, moments, changes = changes_of(zone)
    local = g.Add(utc, np.float64(first))
    if not len(moments):
        return local
    steps = g.Where(g.GreaterOrEqual(utc, moments), changes, np.float64(0))
    return g.Add(local, g.ReduceSum(steps, [1]))


def local_date(g: Graph, x: str, column: DateReading) -> str:
    """Moves a time to the column's zone and century, as `DateReading.parse` does."""
    if column.training_zone is not None:
        x = _local_clock(g, x, column.training_zone)
    for low, high, shift in column.other_centuries:
        is_inside = g.And(g.GreaterOrEqual(x, np.float64(low)), g.LessOrEqual(x, np.float64(high)))
        x = g.Where(is_inside, g.Add(x, np.float64(shift)), x)
    return x


def calendar_effects(g: Graph, x: str, calendar: Calendar) -> str:
    """Computes `Calendar.at`."""
    starts, is_leap, easters = year_table()
    is_known = g.And(g.GreaterOrEqual(x, starts[0] * DAY), g.Less(x, starts[-1] * DAY))
    whole_days = g.Floor(g.Div(g.Where(is_known, x, np.float64(0)), np.float64(DAY)))
    year, days = g.Sub(search(g, whole_days, [starts])[0], 1), cast(g, whole_days, np.int64)
    in_year = g.Add(days, g.Gather(is_leap * 366 - starts[:-1], year))
    cells = [g.Add(g.Mul(in_year, 7), g.Mod(g.Add(days, 3), 7))]
    for place, easter in enumerate(easters):
        distance = g.Sub(days, g.Gather(easter, year))
        is_near = g.LessOrEqual(g.Abs(distance), EASTER_REACH)
        near = g.Where(is_near, g.Add(distance, EASTER_REACH), EASTER_CELLS - 1)
        cells.append(g.Add(near, YEAR_CELLS + place * EASTER_CELLS))
    table = g.Identity(calendar.table)
    first, second, third = (g.Flatten(g.Gather(table, x)) for x in cells)
    return g.Mul(g.Add(g.Add(first, second), third), cast(g, is_known, np.float32))


def axis_inputs(g: Graph, x: str, axis: TimeAxis) -> list[str]:
    """Computes `TimeAxis.inputs`. A missing time gives NaN."""
    positions, far = (
        g.Div(g.Sub(x, np.float64(axis.last)), np.float64(axis.step)),
        FURTHEST_POSITION,
    )
    recency = g.Add(g.Mul(positions, np.float64(2 / axis.span)), np.float64(1))
    return [
        g.Clip(recency, np.float64(-1), np.float64(1)),
        g.Clip(positions, np.float64(-far), np.float64(far)),
    ]


def logarithm(g: Graph, x: str) -> str:
    """Computes `logarithms_of`."""
    found = g.Log(g.Clip(x, np.float64(LEAST_PRICE), np.float64(MOST_PRICE)))
    return g.Where(g.IsNaN(x), np.float64(NO_LOGARITHM), found)


def _exponents(g: Graph, inputs: str, own: Elasticities, usual: str, series: str) -> str:
    """Computes `Elasticities.exponents`, given the rows' usual logarithms."""
    ratios = g.Sub(cast(g, g.Gather(inputs, own.places, axis=1), np.float64), usual)
    ratios = g.Where(g.Greater(g.Abs(ratios), own.farthest), np.float64(0), ratios)
    ratios = g.Min(g.Max(ratios, own.ranges[0] - REACH), own.ranges[1] + REACH)
    return g.Flatten(
        g.MatMul(g.Unsqueeze(ratios, [1]), g.Squeeze(g.Gather(own.powers, series), [1]))
    )


def with_trend(g: Graph, remainders: str, inputs: str, trend: Trend, levels: int) -> str:
    """Computes `Trend.restored`, for that many quantiles of each target."""

    def column(place: int) -> str:
        return cast(g, g.columns(inputs, place, place + 1), np.float64)

    position, knots, count = column(trend.time_input), trend.knots, len(trend.numbers)
    series = g.Expand(0, g.Shape(position))
    if trend.key_inputs:
        keys = zip(trend.key_inputs, trend.strides, strict=True)
        number = g.Sum(*(g.Mul(column(place), stride) for place, stride in keys))
        series = search(g, number, [trend.numbers[1:]])[0] if count > 1 else series
        series = g.Where(g.Equal(g.Gather(trend.numbers, series), number), series, count)
    position = g.Clip(position, knots[0], knots[-1])
    below = g.Min(g.Sub(search(g, position, [knots])[0], 1), len(knots) - 2)
    below = g.Max(below, 0)
    share = g.Div(g.Sub(position, g.Gather(knots, below)), g.Gather(np.diff(knots), below))
    first = g.Add(g.Mul(series, len(knots)), below)

    def interpolated(cells: Array) -> str:
        table = g.Identity(cells.reshape(-1, trend.scales.shape[1]))
        low, high = (g.Flatten(g.Gather(table, x)) for x in (first, g.Add(first, 1)))
        return g.Add(low, g.Mul(share, g.Sub(high, low)))

    def by_level(x: str) -> str:
        return g.Unsqueeze(x, [1]) if levels > 1 else x

    def key_sums(table: Array) -> str:
        indices = cast(g, g.Gather(inputs, trend.key_inputs, axis=1), np.int64)
        terms = g.Gather(table, g.Add(indices, key_starts(trend.key_counts)))
        return g.ReduceSum(terms, [1], keepdims=0)

    level = interpolated(trend.levels)
    scale, multiplies = g.Flatten(g.Gather(trend.scales, series)), trend.scales[0] == 0
    offset, factor = g.Where(multiplies, np.float64(0), level), g.Where(multiplies, level, scale)
    found = g.Add(by_level(offset), g.Mul(by_level(factor), remainders))
    if trend.normal_values is not None:
        widening = by_level(interpolated(trend.widenings))
        found = g.Add(found, g.Mul(widening, trend.normal_values[:, None]))
    is_known = g.Less(series, count)
    if (own := trend.elasticities) is not None:
        usual = g.Flatten(g.Gather(own.usual, series))
        if own.key_terms is not None:
            usual = g.Where(is_known, usual, key_sums(own.key_terms))
        found = g.Mul(found, by_level(g.Exp(_exponents(g, inputs, own, usual, series))))
    if trend.key_effects is not None:
        factors = g.Exp(key_sums(trend.key_effects))
        found = g.Mul(found, by_level(g.Where(is_known, np.float64(1), factors)))
    return g.Min(g.Max(found, trend.bounds[0]), trend.bounds[1])
