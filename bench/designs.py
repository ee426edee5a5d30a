"""Small designs of computer experiments, and the Gaussian process that is the peer on them.

The settings of `SurrogateRegressor` were chosen on TUNING. REPORTED shares no function with it.
"""

from __future__ import annotations

import zlib
from typing import Literal, NamedTuple

import numpy as np
from numpy import exp, log, sqrt
from scipy import linalg, optimize, stats
from scipy.spatial import distance
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from responses import FUNCTIONS
from simulators import Array

TEST_ROWS = 2000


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
        ("franke", 600), ("impedance", 800), ("gramacy", 200), ("chirp", 150), ("burst", 150),
        ("burst", 250), ("doppler", 120), ("doppler", 300, 0.03), ("bumps", 100), ("bumps", 300),
        ("growth", 100), ("fin", 50), ("fin", 250),
    ]
]  # fmt: skip
REPORTED = [
    Design(*x)
    for x in [
        ("camel", 30), ("camel", 100), ("projectile", 40), ("projectile", 200, 0.02),
        ("hartmann", 80), ("hartmann", 300), ("ridge", 150), ("option", 60), ("option", 300),
        ("option", 2000), ("cantilever", 50), ("cantilever", 200, 0.05), ("turbine", 100),
        ("turbine", 500, 0.02), ("arm", 300), ("arm", 1000), ("piston", 70),
        ("piston", 300), ("dette", 100), ("dette", 400), ("wing", 60), ("wing", 300),
        ("wing", 150, 0.05), ("reactor", 100), ("reactor", 400), ("resonance", 200),
        ("slits", 150), ("plume", 120), ("network", 250),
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
