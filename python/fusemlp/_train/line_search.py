"""The line search of Moré and Thuente (1994), with the constants that L-BFGS-B gives it.

It keeps an interval that must hold an acceptable length, and shrinks that by interpolation.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

# These are c1 and c2 of the strong Wolfe conditions.
_DECREASE, _CURVATURE = 1e-3, 0.9
_MIN_WIDTH, _MAX_TRIALS, _MAX_LENGTH = 0.1, 20, 1e10


class Trial(NamedTuple):
    length: float
    value: float
    slope: float

    def tilted(self, slope: float) -> Trial:
        """Returns this trial on the function less a line of that slope."""
        return Trial(self.length, self.value - self.length * slope, self.slope - slope)


def _cubic(near: Trial, far: Trial) -> tuple[float, bool]:
    """Returns how far from `near` to `far` their cubic's minimum lies, and whether it has one."""
    theta = 3 * (near.value - far.value) / (far.length - near.length) + near.slope + far.slope
    size = max(abs(theta), abs(near.slope), abs(far.slope)) or 1.0
    root = size * math.sqrt(max((theta / size) ** 2 - (near.slope / size) * (far.slope / size), 0))
    root = math.copysign(root, far.length - near.length)
    divisor = 2 * root - near.slope + far.slope
    return (root - near.slope + theta) / divisor if divisor else 0.5, root != 0


def _towards(near: Trial, far: Trial, fraction: float) -> float:
    return near.length + fraction * (far.length - near.length)


def _next_length(
    best: Trial, new: Trial, other: Trial | None, limits: tuple[float, float]
) -> float:
    """Returns the next step length to try. `other` is the interval's far end, if it has one."""
    if new.value > best.value:
        cubic = _towards(best, new, _cubic(best, new)[0])
        chord = (best.value - new.value) / (new.length - best.length)
        parabola = _towards(best, new, best.slope / (chord + best.slope) / 2)
        is_nearer = abs(cubic - best.length) < abs(parabola - best.length)
        return cubic if is_nearer else (cubic + parabola) / 2
    limit = limits[new.length > best.length]
    if new.slope * best.slope >= 0 and abs(new.slope) >= abs(best.slope):
        return limit if other is None else _towards(new, other, _cubic(new, other)[0])
    fraction, has_minimum = _cubic(new, best)
    secant = _towards(new, best, new.slope / (new.slope - best.slope))

    def distance(length: float) -> float:
        return abs(length - new.length)

    if new.slope * best.slope < 0:
        return max(secant, _towards(new, best, fraction), key=distance)
    cubic = _towards(new, best, fraction) if fraction < 0 and has_minimum else limit
    if other is None:
        return min(max(max(secant, cubic, key=distance), limits[0]), limits[1])
    return min(secant, cubic, _towards(new, other, 0.66), key=distance)


def search(evaluate: Callable[[float], Trial], start: Trial, length: float) -> None:
    """Tries lengths until one is good enough, or none can be. The caller keeps the best."""
    required_slope, limits = _DECREASE * start.slope, (0.0, 5 * length)
    best, other, is_tilted = start, None, True
    widths = (2 * _MAX_LENGTH, _MAX_LENGTH)  # These are the interval's last two widths.
    for _ in range(_MAX_TRIALS):
        new = evaluate(length)
        if not math.isfinite(new.value + new.slope):
            length = _towards(best, new, 0.01)
            continue
        has_decreased = new.value <= start.value + length * required_slope
        if has_decreased and abs(new.slope) <= -_CURVATURE * start.slope:
            return
        is_tilted = is_tilted and not (has_decreased and new.slope >= 0)
        # In the first stage, too small a decrease is measured from the sufficient-decrease line.
        tilt = (
            required_slope if is_tilted and new.value <= best.value and not has_decreased else 0.0
        )
        tilted_best, tilted_new = best.tilted(tilt), new.tilted(tilt)
        try:
            length = _next_length(tilted_best, tilted_new, other and other.tilted(tilt), limits)
        except (ZeroDivisionError, OverflowError):  # The trials differ only by rounding.
            return
        if tilted_new.value > tilted_best.value:
            other = new
        else:
            best, other = new, best if tilted_new.slope * tilted_best.slope < 0 else other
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
            if not limits[0] < length < limits[1] or width <= _MIN_WIDTH * limits[1]:
                return
        if not length <= _MAX_LENGTH:
            return
