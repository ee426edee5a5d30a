"""Output distributions p(y | x). Each owns the last affine layer, and its cost is -log p."""

from .base import Output, output_of
from .bounded import Bounded
from .classes import Bernoulli, Categorical
from .custom import CustomCost
from .heads import Heads, as_output, layout_of
from .numbers import Gaussian, Huber, Laplace, Mixture, Poisson, Quantile, Tweedie

__all__ = [
    "Bernoulli",
    "Bounded",
    "Categorical",
    "CustomCost",
    "Gaussian",
    "Heads",
    "Huber",
    "Laplace",
    "Mixture",
    "Output",
    "Poisson",
    "Quantile",
    "Tweedie",
    "as_output",
    "layout_of",
    "output_of",
]

# Pickles name this package, so that its files may change.
for _name in __all__:
    globals()[_name].__module__ = __name__
