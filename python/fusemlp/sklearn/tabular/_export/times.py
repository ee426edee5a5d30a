"""Graph nodes for dates: their zones, a calendar, and a forecast's trend."""

from __future__ import annotations

import numpy as np

from ...._io import Graph
from .._reading.date_parsing import DAY
from .._reading.dates import DateReading
from .._reading.zones import changes_of
from .._time.axis import FURTHEST_POSITION, TimeAxis
from .._time.calendars import EASTER_CELLS, EASTER_REACH, YEAR_CELLS, Calendar, year_table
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
    table = g.Identity(trend.levels.reshape(-1, trend.scales.shape[1]))
    first = g.Add(g.Mul(series, len(knots)), below)
    low, high = (g.Flatten(g.Gather(table, x)) for x in (first, g.Add(first, 1)))
    level = g.Add(low, g.Mul(share, g.Sub(high, low)))
    scale, multiplies = g.Flatten(g.Gather(trend.scales, series)), trend.scales[0] == 0
    offset, factor = g.Where(multiplies, np.float64(0), level), g.Where(multiplies, level, scale)
    if levels > 1:
        offset, factor = g.Unsqueeze(offset, [1]), g.Unsqueeze(factor, [1])
    return g.Min(g.Max(g.Add(offset, g.Mul(factor, remainders)), trend.bounds[0]), trend.bounds[1])
