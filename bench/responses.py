"""The functions of bench/designs.py, and the range of each of their inputs."""

from __future__ import annotations

import numpy as np
from numpy import cos, exp, log, pi, sin, sqrt
from scipy import stats

import simulators
from simulators import Array, Simulator


def branin(x: Array) -> Array:
    valley = x[1] - 5.1 * (x[0] / (2 * pi)) ** 2 + 5 * x[0] / pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * pi)) * cos(x[0]) + 10


def friedman(x: Array) -> Array:
    return 10 * sin(pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]


def circuit(x: Array) -> Array:
    """The midpoint voltage of a push-pull circuit without an output transformer."""
    first, second, feedback, collector, load, gain = x
    base, scaled = 12 * second / (first + second), gain * (load + 9)
    total = (base + 0.74) * scaled + 11.35 * feedback + 0.74 * feedback * scaled / collector
    return total / (scaled + feedback)


def franke(x: Array) -> Array:
    a, b = 9 * x
    hills = 0.75 * exp(-((a - 2) ** 2 + (b - 2) ** 2) / 4)
    hills += 0.75 * exp(-((a + 1) ** 2) / 49 - (b + 1) / 10)
    hills += 0.5 * exp(-((a - 7) ** 2 + (b - 3) ** 2) / 4)
    return hills - 0.2 * exp(-((a - 4) ** 2) - (b - 7) ** 2)


def sobol(x: Array) -> Array:
    """Sobol's g-function, which has a kink in each input."""
    damping = np.array([0, 1, 4.5, 9, 99, 99])[:, None]
    return ((abs(4 * x - 2) + damping) / (1 + damping)).prod(axis=0)


def welch(x: Array) -> Array:
    """The screening function of Welch and others (1992), with 20 inputs."""
    slopes = [0, 0.05, 0.08, 0, 1, -0.03, 0.03, 0, -0.09, -0.01, -0.07, 0, 0, -0.04, 0.06, 0]
    curved = 5 * x[11] / (1 + x[0]) + 5 * (x[3] - x[19]) ** 2 + 40 * x[18] ** 3 + x[12] ** 2 / 4
    return curved + np.array([*slopes, -0.01, -0.03, -5, 0]) @ x


def margin(x: Array) -> Array:
    """The smaller of a shaft's margins against two kinds of failure."""
    return np.minimum(x[0] * x[1] ** 2 - x[2], 2 * x[1] - x[2] * x[3])


def cantilever(x: Array) -> Array:
    """The displacement of a beam's tip under two loads."""
    modulus, across, down, width, height = x
    return 4e6 / (modulus * width * height) * np.hypot(down / height**2, across / width**2)


def camel(x: Array) -> Array:
    a, b = x
    return (4 - 2.1 * a**2 + a**4 / 3) * a**2 + a * b + 4 * (b**2 - 1) * b**2


def hartmann(x: Array) -> Array:
    sharpness = np.array([[3, 10, 30], [0.1, 10, 35]] * 2)[..., None]
    centres = [[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]]
    squares = (x - 1e-4 * np.array(centres)[..., None]) ** 2
    return -np.array([1, 1.2, 3, 3.2]) @ exp(-(sharpness * squares).sum(axis=1))


def dette(x: Array) -> Array:
    """The function of Dette and Pepelyshev (2010), with eight inputs."""
    curved = 4 * (x[0] - 2 + 8 * x[1] - 8 * x[1] ** 2) ** 2 + (3 - 4 * x[1]) ** 2
    tail = np.arange(4, 9) @ log(1 + x[2:].cumsum(axis=0)[1:])
    return curved + 16 * sqrt(x[2] + 1) * (2 * x[2] - 1) ** 2 + tail


def gramacy(x: Array) -> Array:
    """The function of Gramacy and Lee (2009), whose last two inputs are idle."""
    return exp(sin((0.9 * (x[0] + 0.48)) ** 10)) + x[1] * x[2] + x[3]


def option(x: Array) -> Array:
    """Black and Scholes's price of a call whose strike is 100."""
    price, years, rate, volatility = x
    spread, strike = volatility * sqrt(years), 100 * exp(-rate * years)
    upper = log(price / strike) / spread + spread / 2
    return price * stats.norm.cdf(upper) - strike * stats.norm.cdf(upper - spread)


def turbine(x: Array) -> Array:
    """A wind turbine's power, which has a kink where it reaches the generator's rating."""
    wind, density, radius, yaw, rating = x
    return np.minimum(0.7 * density * radius**2 * (wind * cos(yaw)) ** 3, rating)


def ridge(x: Array) -> Array:
    """Genz's continuous function, which has a kink in each input."""
    return exp(-np.array([2, 1.5, 1]) @ abs(x - np.array([[0.4], [0.6], [0.3]])))


def reactor(x: Array) -> Array:
    """The yield of the middle product of two reactions in series. Later inputs are idle."""
    kelvin, time, feed, first, second = x[:5]
    made, lost = first * exp(10 - 3500 / kelvin), second * exp(14 - 4900 / kelvin)
    return feed * made / (lost - made) * (exp(-made * time) - exp(-lost * time))


def chirp(x: Array) -> Array:
    return sin(14 * x[0] ** 3) * (1 + 0.3 * x[1]) + x[2] * x[3] + 0.5 * x[1]


def burst(x: Array) -> Array:
    return cos(22 * (1 - x[1]) ** 7) + x[0] * x[2] - 0.7 * x[3]


def doppler(x: Array) -> Array:
    return 2 * sqrt(x[2] * (1 - x[2])) * sin(2.1 * pi / (x[2] + 0.15)) + sin(2 * x[0] + x[1])


def bumps(x: Array) -> Array:
    centres = np.array([[0.2, 0.7, 0.4, 0.5], [0.75, 0.3, 0.6, 0.2], [0.6, 0.8, 0.15, 0.8]])
    sharpness = np.array([[8, 3, 12, 1], [2, 14, 6, 4], [10, 9, 2, 3]])[..., None]
    return np.array([1, 1.5, -1.2]) @ exp(-(sharpness * (x - centres[..., None]) ** 2).sum(axis=1))


def growth(x: Array) -> Array:
    """Logistic growth. The inputs after the fifth are idle."""
    return x[0] / (1 + (x[0] / x[1] - 1) * exp(-x[2] * x[3] * exp(-(x[4] ** 2))))


def fin(x: Array) -> Array:
    """The heat that a cooling fin gives off."""
    film, conductivity, thickness, length, excess = x
    conductance = conductivity * thickness
    return sqrt(2 * film * conductance) * excess * np.tanh(sqrt(2 * film / conductance) * length)


def resonance(x: Array) -> Array:
    """The amplitude of a driven spring. The last two inputs are idle."""
    drive, natural, damping, force = x[:4]
    return force / np.hypot(natural**2 - drive**2, 2 * damping * natural * drive)


def slits(x: Array) -> Array:
    """The light behind two slits, over a stray light that is the same at each angle."""
    angle, width, gap, stray = x
    return (np.sinc(width * angle) * cos(pi * gap * angle)) ** 2 + stray**2


def plume(x: Array) -> Array:
    """The concentration at the ground downwind of a chimney."""
    along, across, height, wind, rate = x
    wide, tall = 0.16 * along / sqrt(1 + 1e-4 * along), 0.12 * along
    return (
        rate / (pi * wind * wide * tall) * exp(-((across / wide) ** 2 + (height / tall) ** 2) / 2)
    )


def network(x: Array) -> Array:
    """The time that a project of twelve tasks takes, on the longest of its three paths."""
    return np.max([x[:5].sum(axis=0), x[[0, 5, 6, 7, 4]].sum(axis=0), 1.2 * x[8:].sum(axis=0)], 0)


_UNIT = [(0.0, 1.0)]
_SHARED = [*simulators.TUNED, *simulators.UNTUNED, simulators.WING]
FUNCTIONS: dict[str, Simulator] = {
    simulator[0].__name__: simulator
    for simulator in [
        *_SHARED,
        (branin, [(-5, 10), (0, 15)]),
        (friedman, _UNIT * 10),
        (circuit, [(50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300)]),
        (franke, _UNIT * 2),
        (sobol, _UNIT * 6),
        (welch, [(-0.5, 0.5)] * 20),
        (margin, [(0.5, 2)] * 4),
        (cantilever, [(2.5e7, 3.3e7), (200, 800), (700, 1300), (2, 4), (2, 4)]),
        (camel, [(-2, 2), (-1, 1)]),
        (hartmann, _UNIT * 3),
        (dette, _UNIT * 8),
        (gramacy, _UNIT * 6),
        (option, [(60, 140), (0.1, 2), (0, 0.08), (0.1, 0.6)]),
        (turbine, [(3, 16), (1.1, 1.3), (35, 45), (-0.4, 0.4), (1.5e6, 2.5e6)]),
        (ridge, _UNIT * 3),
        (reactor, [(320, 380), (0.1, 3), (1, 2), (0.8, 1.5), (0.2, 0.5), *_UNIT * 15]),
        (chirp, _UNIT * 7),
        (burst, _UNIT * 5),
        (doppler, _UNIT * 4),
        (bumps, _UNIT * 4),
        (growth, [(5, 10), (0.2, 1), (0.5, 2), (0, 5), (-1, 1), *_UNIT * 11]),
        (fin, [(10, 200), (50, 400), (0.001, 0.005), (0.01, 0.1), (20, 80)]),
        (resonance, [(0.5, 2), (0.9, 1.3), (0.08, 0.3), (1, 2), *_UNIT * 2]),
        (slits, [(-1, 1), (0.8, 1.2), (1.8, 2.2), (0, 0.5)]),
        (plume, [(300, 2000), (-100, 100), (20, 60), (2, 8), (1, 2)]),
        (network, [(1, 3)] * 12),
    ]
}
