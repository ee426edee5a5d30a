"""The rules by which a day can recur, such as "the last Monday of May". No country is assumed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._types import Array
from .calendars import CELLS, EASTER_CELLS, EASTER_REACH, YEAR_CELLS

_MONTHS = (
    "January", "February", "March", "April", "May", "June", "July", "August", "September",
    "October", "November", "December",
)  # fmt: skip
_WEEKDAYS = "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"
_ORDINALS = "first", "second", "third", "fourth", "last"
_LENGTHS = np.array([31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
# A date is numbered by its place in a leap year. These give each date's month and day, from 0.
_MONTH = np.repeat(np.arange(12), _LENGTHS)
_DAY = np.concatenate([np.arange(x) for x in _LENGTHS])
_LEAP_DAY = 59
# A run of days at the turn of a month takes so many from the old month, and so many from the new.
_TURNS = (0, 3), (0, 7), (0, 12), (2, 5), (4, 8), (3, 0), (7, 0)
# Within a family, rules with neighbouring numbers differ by one day. A gap follows the last.
_GAP = 4


class Family(NamedTuple):
    """Rules of one kind."""

    members: Array  # (cells, any number): the rules that hold in each cell, or -1
    # A rule's threshold grows with the number of rules that are as plausible as it is.
    thresholds: Array
    name: Callable[[int], str]


def _date_name(date: int) -> str:
    return f"{_DAY[date] + 1} {_MONTHS[_MONTH[date]]}"


def _date_before(days: int) -> Array:
    """Returns the date that lies so many days before each cell of the year."""
    is_leap, day, _ = np.unravel_index(np.arange(YEAR_CELLS), (2, 366, 7))
    day = day - days
    return (day + ((day >= _LEAP_DAY) & (is_leap == 0))) % 366


def _in_year(*columns: Array) -> Array:
    return np.vstack([np.column_stack(columns), np.full((CELLS - YEAR_CELLS, len(columns)), -1)])


def _fixed_dates(weekday: Array) -> list[Family]:
    """Returns a date, the same on working days alone, and the two ways to move it off a weekend."""
    date, even = _date_before(0), np.full(366, 16.0)
    working = np.where(weekday < 5, date, -1)
    saturday, sunday = (np.where(weekday == 0, _date_before(x), -1) for x in (2, 1))
    friday = np.where(weekday == 4, _date_before(-1), -1)
    return [
        Family(_in_year(date), even, _date_name),
        Family(_in_year(working), even + 1, lambda x: f"{_date_name(x)} on a working day"),
        Family(
            _in_year(working, saturday, sunday),
            even + 3,
            lambda x: f"the first working day from {_date_name(x)}",
        ),
        Family(
            _in_year(working, friday, sunday),
            even + 3,
            lambda x: f"the working day nearest to {_date_name(x)}",
        ),
    ]


def _weekdays_from_dates(weekday: Array) -> Family:
    """Returns the first such weekday from each date, as is a month's nth or last weekday."""
    starts = [_date_before(x) for x in range(7)]
    members = [(weekday - start) % 7 * 366 + start for start in starts]
    is_nth, is_last = (_DAY % 7 == 0) & (_DAY < 28), _LENGTHS[_MONTH] - _DAY == 7
    distance = abs(np.arange(366)[:, None] - np.flatnonzero(is_nth | is_last)).min(axis=1)

    def name(rule: int) -> str:
        date = rule % 366
        day = _WEEKDAYS[(rule // 366 + date) % 7]
        if distance[date]:
            return f"the first {day} from {_date_name(date)}"
        ordinal = _ORDINALS[_DAY[date] // 7 if is_nth[date] else -1]
        return f"the {ordinal} {day} of {_MONTHS[_MONTH[date]]}"

    return Family(_in_year(*members), np.tile(16.0 + 3 * np.minimum(distance, 2), 7), name)


def _days_from_easter(first_cell: int, feast: str, threshold: float) -> Family:
    members, count = np.full((CELLS, 1), -1), EASTER_CELLS - 1
    members[first_cell : first_cell + count, 0] = np.arange(count)
    distance = np.arange(count) - EASTER_REACH
    # Carnival, Holy Week, Ascension, Whitsun and Corpus Christi are the likeliest.
    is_likely = np.isin(distance, (-48, -47, -46, -3, -2, -1, 0, 1, 39, 49, 50, 60))

    def name(rule: int) -> str:
        return f"{feast} {distance[rule]:+}" if distance[rule] else feast

    return Family(members, np.where(is_likely, threshold, threshold + 6), name)


def _days_of_months(weekday: Array) -> list[Family]:
    """Returns the days that recur in every month, or at the end of every quarter."""
    date = _date_before(0)
    month, day = _MONTH[date], _DAY[date]
    is_short = (month == 1) & (np.arange(YEAR_CELLS) < YEAR_CELLS // 2)
    left = _LENGTHS[month] - is_short - day - 1
    is_working, is_friday, is_quarter = weekday < 5, weekday == 4, month % 3 == 2
    is_last = (is_working & (left == 0)) | (is_friday & (left < 3))
    is_first = (is_working & (day == 0)) | ((weekday == 0) & (day < 3))
    paydays = [np.where(is_working, day, -1)]
    paydays += [np.where(is_friday & (left >= x), day + x, -1) for x in (1, 2)]
    # Each has its rules in each cell, their number, and their name.
    kinds: list[tuple[list[Array], int, Callable[[int], str]]] = [
        ([day], 31, lambda x: f"day {x + 1} of a month"),
        (paydays, 31, lambda x: f"the last working day up to day {x + 1} of a month"),
        ([np.where(left < 7, left, -1)], 7, lambda x: _before_end(x, "month")),
        ([np.where(is_quarter & (left < 7), left, -1)], 7, lambda x: _before_end(x, "quarter")),
        ([is_first - 1], 1, lambda _: "the first working day of a month"),
        ([is_last - 1], 1, lambda _: "the last working day of a month"),
        ([(is_last & is_quarter) - 1], 1, lambda _: "the last working day of a quarter"),
        (
            [np.where(day < 28, day // 7 * 7 + weekday, -1), np.where(left < 7, 28 + weekday, -1)],
            35,
            lambda x: f"the {_ORDINALS[x // 7]} {_WEEKDAYS[x % 7]} of a month",
        ),
    ]
    for before, after in _TURNS:
        is_near = (left < before) | (day < after)
        kinds.append(([is_near - 1], 1, functools.partial(_turn_name, before, after)))
    return [Family(_in_year(*x), np.full(count, 15.0), name) for x, count, name in kinds]


def _turn_name(before: int, after: int, _: int) -> str:
    parts = [f"the last {before}"] * bool(before) + [f"the first {after}"] * bool(after)
    return f"{' and '.join(parts)} days of a month"


def _before_end(days: int, period: str) -> str:
    return f"the last day of a {period}" + (f" {-days}" if days else "")


class Recurrences(NamedTuple):
    """All families together, with their rules numbered in one sequence."""

    families: list[Family]
    firsts: Array  # the number of each family's first rule
    # (cells, any number): the rules that hold in each cell. The last rule stands for none.
    members: Array
    thresholds: Array

    def name(self, rule: int) -> str:
        place = int(self.firsts.searchsorted(rule, "right")) - 1
        return self.families[place].name(int(rule - self.firsts[place]))


@functools.cache
def recurrences() -> Recurrences:
    weekday = np.arange(YEAR_CELLS) % 7
    families = [
        *_fixed_dates(weekday),
        _weekdays_from_dates(weekday),
        _days_from_easter(YEAR_CELLS, "Easter", 11),
        _days_from_easter(YEAR_CELLS + EASTER_CELLS, "Orthodox Easter", 14),
        *_days_of_months(weekday),
    ]
    thresholds = [np.append(x.thresholds, [np.inf] * _GAP) for x in families]
    *firsts, count = np.cumsum([0, *map(len, thresholds)])
    members = [
        np.where(x.members < 0, count - 1, x.members + first)
        for x, first in zip(families, firsts, strict=True)
    ]
    return Recurrences(families, np.array(firsts), np.hstack(members), np.concatenate(thresholds))
