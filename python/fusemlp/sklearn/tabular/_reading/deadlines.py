"""Keeps the reading of a table within a deadline, which is a `time.monotonic()` value or None."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import TypeVar

Item = TypeVar("Item")
# Parsing this many cells takes some tens of milliseconds.
_BLOCK = 8192


class OutOfTimeError(Exception):
    """A column cannot be read by the deadline."""


def seconds_left(deadline: float | None) -> float:
    return math.inf if deadline is None else deadline - time.monotonic()


def partial_deadline(deadline: float | None, share: float) -> float | None:
    """Returns the deadline for work that may take that share of the time that is left."""
    return None if deadline is None else deadline - (1 - share) * seconds_left(deadline)


def in_blocks(items: list[Item], deadline: float | None) -> Iterator[list[Item]]:
    """Yields the items in blocks, and raises as soon as their speed would miss the deadline."""
    # Speed is measured in CPU time, so that a short wait for a core does not lose a column.
    start = time.thread_time()
    for done in range(0, len(items), _BLOCK):
        if done and (time.thread_time() - start) * (len(items) / done - 1) > seconds_left(deadline):
            raise OutOfTimeError
        yield items[done : done + _BLOCK]
