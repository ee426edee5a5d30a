"""The Levenberg-Marquardt method, for `fit` and for `LeastSquares`."""

# ruff: noqa: F401
# mypy: implicit-reexport

from .data_terms import check_has_curvature, has_curvature, terms_of
from .evidence import Posterior
from .jacobian import parameter_jacobian, trained_numbers
from .restart import fresh_parameters
from .solver import MarquardtSolver, check_size
from .terms import FunctionTerm, Term
