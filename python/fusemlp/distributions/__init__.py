"""The distributions p(y | x), one for each row, that `MLP.predict_distribution` returns.

Results have shape (rows, outputs), or (rows,) with one output.
"""

from .base import Distribution
from .continuous import (
    GaussianDistribution,
    HuberDistribution,
    LaplaceDistribution,
    MixtureDistribution,
    QuantileDistribution,
    TweedieDistribution,
)
from .discrete import BernoulliDistribution, CategoricalDistribution, PoissonDistribution

__all__ = [
    "BernoulliDistribution",
    "CategoricalDistribution",
    "Distribution",
    "GaussianDistribution",
    "HuberDistribution",
    "LaplaceDistribution",
    "MixtureDistribution",
    "PoissonDistribution",
    "QuantileDistribution",
    "TweedieDistribution",
]
