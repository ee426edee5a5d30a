"""Small designs of computer experiments, and the Gaussian process that is the peer on them.

The settings of `SurrogateRegressor` were chosen on TUNING. REPORTED shares no function with it.
"""

from __future__ import annotations

import zlib
from typing import Literal, NamedTuple

import numpy as np
from numpy import cos, exp, log, pi, sin, sqrt
from scipy import linalg, optimize, stats
from scipy.spatial import distance
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import simulators
from simulators import Array, Simulator

TEST_ROWS = 2000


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
    ]
}


class Design(NamedTuple):
    """A Latin hypercube of runs of one function. `noise` is a share of the function's deviation."""

    function: str
    rows: int
    noise: float = 0.0

    def __str__(self) -> str:
        return f"{self.function}, {self.rows} rows" + f", {self.noise:.0%} noise" * bool(self.noise)

    def data(self) -> tuple[Array, Array, Array, Array, Array]:
        """Returns X and y, and then test rows with their exact and their noisy targets."""
        function, ranges = FUNCTIONS[self.function]
        rng, (low, high) = np.random.default_rng(zlib.crc32(str(self).encode())), np.array(ranges).T
        X = low + (high - low) * stats.qmc.LatinHypercube(len(low), seed=rng).random(self.rows)
        test = rng.uniform(low, high, (TEST_ROWS, len(low)))
        exact = function(test.T)
        noise = rng.normal(0, self.noise * exact.std(), self.rows + TEST_ROWS)
        return X, function(X.T) + noise[: self.rows], test, exact, exact + noise[self.rows :]


TUNING = [
    Design(*x)
    for x in [
        ("branin", 30), ("branin", 100, 0.02), ("franke", 100), ("oscillator", 80),
        ("oscillator", 300), ("impedance", 80), ("impedance", 300, 0.05), ("ishigami", 100),
        ("ishigami", 300), ("borehole", 40), ("borehole", 150), ("circuit", 60, 0.02),
        ("circuit", 300), ("friedman", 100), ("friedman", 300, 0.05), ("sobol", 200),
        ("margin", 120), ("welch", 150), ("welch", 100), ("welch", 250, 0.02), ("friedman", 50),
        ("franke", 600), ("impedance", 800),
    ]
]  # fmt: skip
REPORTED = [
    Design(*x)
    for x in [
        ("camel", 30), ("camel", 100), ("projectile", 40), ("projectile", 200, 0.02),
        ("hartmann", 80), ("hartmann", 300), ("ridge", 150), ("option", 60), ("option", 300),
        ("option", 2000), ("cantilever", 50), ("cantilever", 200, 0.05), ("turbine", 100),
        ("turbine", 500, 0.02), ("gramacy", 200), ("arm", 300), ("arm", 1000), ("piston", 70),
        ("piston", 300), ("dette", 100), ("dette", 400), ("wing", 60), ("wing", 300),
        ("wing", 150, 0.05), ("reactor", 100), ("reactor", 400),
    ]
]  # fmt: skip

# The limits of each length, and of the noise as a share of the signal's variance.
_LENGTHS, _NUGGETS = (1e-2, 1e5), (1e-14, 1e2)
# First values of the lengths, over the root of the number of inputs, and of that share.
_STARTS = (1.0, 1e-3), (3.0, 1e-6), (0.4, 1e-2), (0.5, 1e-8), (2.0, 0.1), (10.0, 1e-5)


def _cost(theta: Array, X: Array, y: Array, is_matern: bool) -> tuple[float, Array]:
    """Returns the negative log evidence and its gradient by the logs of the lengths and the nugget.

    The signal's variance has a closed form. This is many times quicker than scikit-learn's own.
    """
    Z, nugget, rows = X / exp(theta[:-1]), exp(theta[-1]), len(X)
    squares = distance.cdist(Z, Z, "sqeuclidean")
    if is_matern:
        decay = exp(-(r := sqrt(5 * squares)))
        gram, slopes = (1 + r + r * r / 3) * decay, 5 / 3 * (1 + r) * decay
    else:
        gram = slopes = exp(-squares / 2)
    factor, failed = linalg.lapack.dpotrf(gram + nugget * np.eye(rows), lower=True)
    if failed:
        return 1e3 * rows, np.zeros_like(theta)
    solved = linalg.cho_solve((factor, True), y)
    variance, inverse = y @ solved / rows, linalg.lapack.dpotri(factor, lower=True)[0]
    by_gram = inverse + np.tril(inverse, -1).T - np.outer(solved, solved / variance)
    by_nugget, by_gram = np.trace(by_gram) * nugget / 2, by_gram * slopes
    by_lengths = by_gram.sum(axis=1) @ Z**2 - (Z * (by_gram @ Z)).sum(axis=0)
    return rows / 2 * log(variance) + log(factor.diagonal()).sum(), np.append(by_lengths, by_nugget)


class Process:
    """A Gaussian process on scaled data, with a length for each input and a fitted noise.

    Of the RBF and the Matern 5/2 kernels, each from several starts, it keeps the most evidence.
    """

    def __init__(self, X: Array, y: Array) -> None:
        self.centre, self.scale = X.mean(axis=0), X.std(axis=0)
        Z, z, inputs = (X - self.centre) / self.scale, (y - y.mean()) / y.std(), X.shape[1]
        limits, fits = log([_LENGTHS] * inputs + [_NUGGETS]), []
        starts = _STARTS[: 1 if len(X) > 1000 else 2 if len(X) > 500 else None]
        for is_matern in (False, True):
            for length, nugget in starts:
                first = log([length * sqrt(inputs)] * inputs + [nugget])
                found = optimize.minimize(
                    # A cost for each row keeps the first step short.
                    lambda x, kind=is_matern: tuple(part / len(Z) for part in _cost(x, Z, z, kind)),
                    first, jac=True, method="L-BFGS-B", bounds=limits,
                    options={"maxfun": 300, "maxls": 10, "ftol": 1e-8},
                )  # fmt: skip
                fits.append((found.fun, is_matern, exp(found.x)))
        _, is_matern, (*lengths, nugget) = min(fits, key=lambda x: x[0])
        shape = kernels.Matern(lengths, nu=2.5) if is_matern else kernels.RBF(lengths)
        kernel = shape + kernels.WhiteKernel(nugget)
        self.model = GaussianProcessRegressor(kernel, alpha=0, optimizer=None, normalize_y=True)
        self.variance = z @ self.model.fit(Z, y).alpha_ / len(z)

    def predict(self, X: Array, return_std: Literal[True]) -> tuple[Array, Array]:
        """Returns the mean and the standard deviation."""
        mean, std = self.model.predict((X - self.centre) / self.scale, return_std)
        return mean, std * sqrt(self.variance)
