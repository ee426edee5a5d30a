"""Output distributions p(y | x). Each owns the last affine layer, and its cost is -log p."""

from .base import Output, layout_of, output_of
from .classes import Bernoulli, Categorical
from .custom import CustomCost
from .numbers import Gaussian, Huber, Laplace, Mixture, Poisson, Quantile, Tweedie

__all__ = [
    "Bernoulli",
    "Categorical",
    "CustomCost",
    "Gaussian",
    "Huber",
    "Laplace",
    "Mixture",
    "Output",
    "Poisson",
    "Quantile",
    "Tweedie",
    "layout_of",
    "output_of",
]

# Pickles name this package, so that its files may change.
for _name in __all__:
    globals()[_name].__module__ = __name__
