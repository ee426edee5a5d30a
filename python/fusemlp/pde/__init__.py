"""Solves differential equations, written in SymPy, with a small network."""

import importlib.util

if importlib.util.find_spec("sympy") is None:
    raise ImportError("fusemlp.pde needs SymPy. Install it with: pip install 'fusemlp[pde]'")

from ._problem import Condition, Periodic
from ._solution import ConvergenceWarning, Solution
from ._solve import solve

__all__ = ["Condition", "ConvergenceWarning", "Periodic", "Solution", "solve"]
