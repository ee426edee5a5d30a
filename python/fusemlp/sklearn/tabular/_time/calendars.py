"""A learned calendar, which gives each day the effect of the holidays that fall on it.

A day is in three cells. The first says whether its year is a leap year, which day of the year it
is, and which day of the week. The other two give its distance from Easter and from Orthodox Easter.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..._types import Array
from .._reading.date_parsing import DAY
from .._reading.features import check_list, check_table

# A date outside these years has no effect.
FIRST_YEAR, LAST_YEAR = 1600, 2499
# Days at most this far from an Easter have cells of their own, and all others share one more.
EASTER_REACH = 70
YEAR_CELLS, EASTER_CELLS = 2 * 366 * 7, 2 * EASTER_REACH + 2
CELLS = YEAR_CELLS + 2 * EASTER_CELLS


@functools.cache
def year_table() -> tuple[Array, Array, Array]:
    """Returns each year's first day, whether it is a leap year, and the days of its two Easters.

    Days count from 1970. The first array has one more item, which ends the last year.
    """
    years = np.arange(FIRST_YEAR, LAST_YEAR + 2)
    starts = (years - 1970).astype("datetime64[Y]").astype("datetime64[D]").astype(np.int64)
    is_leap, years = np.diff(starts) - 365, years[:-1]
    golden, century = years % 19, years // 100
    skipped = century - century // 4 - 2  # the days by which the Julian calendar is behind
    # These are the days from 21 March to the paschal full moon, by the rules of the two churches.
    moon = (19 * golden + 17 + skipped - (8 * century + 13) // 25) % 30
    moon -= (moon == 29) | ((moon == 28) & (golden > 10))
    moons = np.stack([moon, (19 * golden + 15) % 30 + skipped]) + starts[:-1] + 79 + is_leap
    # Easter is the next Sunday. Day 3 was a Sunday.
    return starts, is_leap, moons + 7 - (moons - 3) % 7


def cells_of_days(days: Array) -> Array:
    """Returns (days, 3) cells for whole days since 1970, which must lie in the known years."""
    starts, is_leap, easters = year_table()
    year = starts.searchsorted(days, "right") - 1
    in_year = (is_leap[year] * 366 + days - starts[year]) * 7 + (days + 3) % 7
    distances = days - easters[:, year]
    near = np.where(abs(distances) <= EASTER_REACH, distances + EASTER_REACH, EASTER_CELLS - 1)
    return np.column_stack([in_year, YEAR_CELLS + near[0], YEAR_CELLS + EASTER_CELLS + near[1]])


def known_days(seconds: Array) -> tuple[Array, Array]:
    """Returns a mask of the times that lie in the known years, and the whole days of those."""
    starts = year_table()[0]
    is_known = (seconds >= starts[0] * DAY) & (seconds < starts[-1] * DAY)
    return is_known, (seconds[is_known] // DAY).astype(np.int64)


@dataclass
class Calendar:
    """The cells that have an effect on the target. A day's effect is the sum over its cells."""

    names: list[str]  # the recurring days in words, the strongest first
    cells: Array
    effects: Array  # a row for each of `cells`, and a column for each column of the target

    def __post_init__(self) -> None:
        check_list("names", self.names, str)
        check_table("A calendar's effects", self.effects, len(self.cells))
        cells = self.cells
        if cells.dtype.kind != "i" or cells.ndim != 1 or ((cells < 0) | (cells >= CELLS)).any():
            raise ValueError("a calendar has a cell that does not exist")

    @cached_property
    def table(self) -> Array:
        """The effects of all cells."""
        table = np.zeros((CELLS, self.effects.shape[1]), np.float32)
        table[self.cells] = self.effects
        return table

    @cached_property
    def _by_day(self) -> dict[float, list[float]]:
        return {}

    def at(self, seconds: Array) -> Array:
        """Returns a row of effects for each time, with zeros for a missing one."""
        found = np.zeros((len(seconds), self.effects.shape[1]), np.float32)
        is_known, days = known_days(seconds)
        in_year, western, orthodox = (self.table[x] for x in cells_of_days(days).T)
        found[is_known] = in_year + western + orthodox
        return found

    def at_one(self, seconds: float) -> list[float]:
        """Returns the effects for one finite time, which are computed once for each day."""
        if (day := seconds // DAY) not in self._by_day:
            self._by_day[day] = self.at(np.array([seconds]))[0].tolist()
        return self._by_day[day]
