"""Smooth functions in their own physical units, with no noise."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy import cos, exp, log, pi, sin, sqrt

Array = np.ndarray


def borehole(x: Array) -> Array:
    radius, reach, upper, upper_head, lower, lower_head, length, conductivity = x
    ratio = log(reach / radius)
    resistance = 1 + 2 * length * upper / (ratio * radius**2 * conductivity) + upper / lower
    return 2 * pi * upper * (upper_head - lower_head) / (ratio * resistance)


def oscillator(x: Array) -> Array:
    time, frequency, damping = x
    return 0.002 * exp(-damping * time) * cos(frequency * time)


def impedance(x: Array) -> Array:
    resistance, frequency, inductance, capacitance = x
    return np.hypot(resistance, frequency * inductance - 1 / (frequency * capacitance))


def piston(x: Array) -> Array:
    mass, area, start, spring, pressure, ambient, filling = x
    force, gas = pressure * area + 19.62 * mass - spring * start / area, pressure * start / filling
    volume = area / (2 * spring) * (sqrt(force**2 + 4 * spring * gas * ambient) - force)
    return 2 * pi * sqrt(mass / (spring + area**2 * gas * ambient / volume**2))


def projectile(x: Array) -> Array:
    speed, degrees, height = x
    up, along = speed * sin(np.radians(degrees)), speed * cos(np.radians(degrees))
    return along * (up + sqrt(up**2 + 19.62 * height)) / 9.81


def ishigami(x: Array) -> Array:
    return sin(x[0]) * (1 + 0.1 * x[2] ** 4) + 7 * sin(x[1]) ** 2


def arm(x: Array) -> Array:
    return abs((x[:3] * exp(1j * x[3:].cumsum(axis=0))).sum(axis=0))


def wing(x: Array) -> Array:
    """The weight of a light aircraft's wing (Forrester, Sóbester and Keane, 2008)."""
    area, fuel, aspect, degrees, pressure, taper, thickness, load, gross, paint = x
    sweep = cos(np.radians(degrees))
    shape = (aspect / sweep**2) ** 0.6 * taper**0.04 * (100 * thickness / sweep) ** -0.3
    size = area**0.758 * fuel**0.0035 * pressure**0.006 * (load * gross) ** 0.49
    return 0.036 * size * shape + area * paint


def ringing(x: Array) -> Array:
    """A damped oscillator, at 64 times."""
    (frequency, damping, phase), time = x[..., None], np.linspace(0, 0.01, 64)
    return 0.002 * exp(-damping * time) * cos(frequency * time + phase)


def spectrum(x: Array) -> Array:
    """The light that passes a gas with two absorption lines, at 100 wavelengths."""
    (centre, gap, width, depth), wavelength = x[..., None], np.linspace(500, 600, 100)
    lines = (1 / (1 + ((wavelength - centre - side * gap) / width) ** 2) for side in (-1, 1))
    return exp(-depth * sum(lines))


# Each function, and the range of each of its inputs.
Simulator = tuple[Callable[[Array], Array], list[tuple[float, float]]]
TUNED: list[Simulator] = [
    (borehole, [(0.05, 0.15), (100, 5e4), (63070, 115600), (990, 1110), (63, 116), (700, 820),
                (1120, 1680), (9855, 12045)]),
    (oscillator, [(0, 0.01), (500, 1500), (0, 300)]),
    (impedance, [(0, 100), (125, 1760), (0, 1), (1e-6, 11e-6)]),
]  # fmt: skip
UNTUNED: list[Simulator] = [
    (piston, [(30, 60), (0.005, 0.02), (0.002, 0.01), (1000, 5000), (9e4, 11e4), (290, 296),
              (340, 360)]),
    (projectile, [(5, 300), (5, 85), (0, 2000)]),
    (ishigami, [(-pi, pi)] * 3),
    (arm, [(0, 1000)] * 3 + [(0, 2 * pi)] * 3),
]  # fmt: skip
WING: Simulator = wing, [
    (150, 200), (220, 300), (6, 10), (-10, 10), (16, 45), (0.5, 1), (0.08, 0.18), (2.5, 6),
    (1700, 2500), (0.025, 0.08),
]  # fmt: skip
RINGING: Simulator = ringing, [(500, 1500), (0, 300), (0, pi)]
SPECTRUM: Simulator = spectrum, [(535, 565), (5, 20), (4, 10), (0.2, 2)]


def rows_of(simulator: Simulator, count: int) -> tuple[Array, Array]:
    function, ranges = simulator
    X = np.random.default_rng(0).uniform(*np.transpose(ranges), (count, len(ranges)))
    return X, function(X.T)
