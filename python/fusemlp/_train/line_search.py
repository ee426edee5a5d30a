"""The line search of Moré and Thuente (1994), with the constants that L-BFGS-B gives it.

It keeps an interval that must hold an acceptable length, and shrinks that by interpolation.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

# The strong Wolfe conditions: the share of the promised fall, and of the first slope, to reach.
_FALL, _FLATNESS = 1e-3, 0.9
_NARROWEST, _MOST_TRIALS, _LONGEST = 0.1, 20, 1e10


class Trial(NamedTuple):
    length: float
    value: float
    slope: float

    def tilted(self, slope: float) -> Trial:
        return Trial(self.length, self.value - self.length * slope, self.slope - slope)


def _cubic(near: Trial, far: Trial) -> tuple[float, bool]:
    """How far from `near` to `far` their cubic's minimum lies, and whether it has one."""
    bend = 3 * (near.value - far.value) / (far.length - near.length) + near.slope + far.slope
    size = max(abs(bend), abs(near.slope), abs(far.slope)) or 1.0
    root = size * math.sqrt(max((bend / size) ** 2 - (near.slope / size) * (far.slope / size), 0))
    root = math.copysign(root, far.length - near.length)
    divisor = 2 * root - near.slope + far.slope
    return (root - near.slope + bend) / divisor if divisor else 0.5, root != 0


def _towards(near: Trial, far: Trial, share: float) -> float:
    return near.length + share * (far.length - near.length)


def _next_length(
    best: Trial, new: Trial, other: Trial | None, limits: tuple[float, float]
) -> float:
    """`other` is the interval's far end, once it has one."""
    if new.value > best.value:
        cubic = _towards(best, new, _cubic(best, new)[0])
        chord = (best.value - new.value) / (new.length - best.length)
        parabola = _towards(best, new, best.slope / (chord + best.slope) / 2)
        is_nearer = abs(cubic - best.length) < abs(parabola - best.length)
        return cubic if is_nearer else (cubic + parabola) / 2
    limit = limits[new.length > best.length]
    if new.slope * best.slope >= 0 and abs(new.slope) >= abs(best.slope):
        return limit if other is None else _towards(new, other, _cubic(new, other)[0])
    share, has_least = _cubic(new, best)
    secant = _towards(new, best, new.slope / (new.slope - best.slope))

    def distance(length: float) -> float:
        return abs(length - new.length)

    if new.slope * best.slope < 0:
        return max(secant, _towards(new, best, share), key=distance)
    cubic = _towards(new, best, share) if share < 0 and has_least else limit
    if other is None:
        return min(max(max(secant, cubic, key=distance), limits[0]), limits[1])
    return min(secant, cubic, _towards(new, other, 0.66), key=distance)


def search(evaluate: Callable[[float], Trial], start: Trial, length: float) -> None:
    """Tries lengths until one is good enough, or none can be. The caller keeps the best."""
    promised, limits = _FALL * start.slope, (0.0, 5 * length)
    best, other, is_tilted = start, None, True
    widths = (2 * _LONGEST, _LONGEST)  # of the interval, two trials ago and one
    for _ in range(_MOST_TRIALS):
        new = evaluate(length)
        if not math.isfinite(new.value + new.slope):
            length = _towards(best, new, 0.01)
            continue
        has_fallen = new.value <= start.value + length * promised
        if has_fallen and abs(new.slope) <= -_FLATNESS * start.slope:
            return
        is_tilted = is_tilted and not (has_fallen and new.slope >= 0)
        # Until then, a gain that is too small counts against the line of the promised fall.
        tilt = promised if is_tilted and new.value <= best.value and not has_fallen else 0.0
        own_best, own_new = best.tilted(tilt), new.tilted(tilt)
        try:
            length = _next_length(own_best, own_new, other and other.tilted(tilt), limits)
        except (ZeroDivisionError, OverflowError):  # rounding has left nothing to go by
            return
        if own_new.value > own_best.value:
            other = new
        else:
            best, other = new, best if own_new.slope * own_best.slope < 0 else other
        if other is None:
            limits = length + 1.1 * (length - best.length), length + 4 * (length - best.length)
        else:
            width = abs(other.length - best.length)
            if width >= 0.66 * widths[0] or not math.isfinite(length):
                length = _towards(best, other, 0.5)
            widths, limits = (
                (widths[1], width),
                (min(best.length, other.length), max(best.length, other.length)),
            )
            if not limits[0] < length < limits[1] or width <= _NARROWEST * limits[1]:
                return
        if not length <= _LONGEST:
            return
