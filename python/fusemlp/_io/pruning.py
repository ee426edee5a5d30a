"""Drops the steps of a computation that its results do not depend on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Step = TypeVar("Step")


def pruned(
    steps: Sequence[Step],
    results: Iterable[Hashable],
    writes: Callable[[Step], Iterable[Hashable]],
    reads: Callable[[Step], Iterable[Hashable]],
) -> list[Step]:
    """Returns, in order, the steps that the results need. Writers must precede readers."""
    needed, kept = set(results), []
    for step in reversed(steps):
        if not needed.isdisjoint(writes(step)):
            needed.update(reads(step))
            kept.append(step)
    return kept[::-1]
