"""The built-in recipes, for small and for large tables."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from ..folds import FOLDS
from .recipe import Recipe

# From this many rows, a table has recipes of its own.
_LARGE_ROWS = 10_000
_LEAST_CANDIDATES = 4


class Portfolio(NamedTuple):
    """The recipes for tables of some size, and how large their race is by default."""

    recipes: tuple[Recipe, ...]  # Each is the best on another kind of table.
    members: int
    # The first and the second split have so many candidates for each finalist.
    candidates: tuple[float, float]

    def candidates_per_split(self, n_finalists: int) -> tuple[int, ...]:
        """Returns how many candidates run each split. A small race takes the first recipes."""
        first, second = (math.ceil(x * n_finalists) for x in self.candidates)
        return max(first, _LEAST_CANDIDATES), second, *[n_finalists] * (FOLDS - 2)


def portfolio_for(rows: int) -> Portfolio:
    return LARGE_TABLES if rows >= _LARGE_ROWS else SMALL_TABLES


# fmt: off
_SOAP = Recipe((64, 64), "relu", grid_size=8, finer_std=0.4, finer_rate=2, input_dropout=0.05,
               dropout=0, uses_soap=True, rate=0.02, decay=0.5, length=0.9, uses_encodings=True)
_PERIODIC = dataclasses.replace(
    _SOAP, finer_std=0.2, grid_rate=0.9, finer_rate=0.8, frequency=1, scale_rate=8,
    input_dropout=0.1, decay=0.4, l1=0, length=1)
_COARSE = dataclasses.replace(
    _SOAP, units=(64, 64, 64), pieces=(2,), grid_std=2, grid_rate=0.2, l1=0, average=0.9)
_FINE = dataclasses.replace(
    _SOAP, pieces=(4, 16, 64, 256), grid_rate=0.4, finer_rate=1, scale_rate=10,
    dropout_fades=False, uses_log_link=True)
_LOGARITHMIC = Recipe(
    activation="silu", pieces=(4, 16, 64, 256), grid_std=0.6, finer_std=0.3, grid_rate=0.6,
    finer_rate=0.5, scale_rate=40, input_dropout=0, dropout=0.1, rate=0.02, decay=0.2, l1=1e-4,
    uses_log_link=True)
_SMOOTH = Recipe((64, 64), pieces=(), input_dropout=0.2, rate=0.006, decay=0.02, l1=1e-5, length=2,
                 batch=0.5)
_ADDITIVE = Recipe((32,), finer_std=0.4, input_dropout=0, dropout=0, rate=0.005, decay=2, length=2)

SMALL_TABLES = Portfolio(members=9, candidates=(3, 1.6), recipes=(
    # This one suits most tables, and values that repeat, each with an effect of its own.
    _PERIODIC,
    # This one suits fine detail in few columns, and effects that multiply.
    _LOGARITHMIC,
    # This one suits smooth functions.
    _SMOOTH,
    # This one suits noisy tables, since it is nearly an additive model.
    _ADDITIVE,
    # This one suits clusters and sharp borders.
    dataclasses.replace(_COARSE, input_dropout=0),
    # This one suits tables with little noise.
    Recipe((128, 128), pieces=(4, 16, 64), grid_std=2, grid_rate=0.2, finer_rate=0.5, frequency=1,
           input_dropout=0, dropout=0.1, rate=0.008, decay=0.4, length=1.5, batch=0.5),
    # This one suits many columns that say the same.
    dataclasses.replace(_PERIODIC, grid_std=0.5, frequency=0.3, input_dropout=0.4, decay=0.7),
    # This one suits counts and amounts that depend on exact values.
    dataclasses.replace(_FINE, batch=0.5),
    # This one suits noisy amounts.
    dataclasses.replace(_LOGARITHMIC, units=(64, 64), pieces=(2, 8, 32), input_dropout=0.4,
                        dropout=0.2, rate=0.012),
))
# With many rows, networks need less regularisation, one fold ranks them well, and batches are
# large enough to hide the cost of SOAP.
LARGE_TABLES = Portfolio(members=4, candidates=(3, 1), recipes=(
    dataclasses.replace(_PERIODIC, units=(128, 128), activation="mish", input_dropout=0, decay=0.15,
                        batch=2),
    dataclasses.replace(_FINE, activation="mish", rate=0.03, decay=0.2, average=0.9, length=1.2,
                        batch=2, uses_encodings=False),
    dataclasses.replace(_ADDITIVE, length=1),
    dataclasses.replace(_SMOOTH, uses_soap=True, input_dropout=0.05, rate=0.012, decay=0.1,
                        length=1, batch=2),
    dataclasses.replace(_COARSE, decay=0.4),
    dataclasses.replace(_SOAP, finer_std=0.3, grid_rate=0.4, scale_rate=10, dropout_fades=False,
                        decay=0.2, l1=1e-5, length=1, batch=2),
))
# fmt: on
# The networks that predict the size of the errors, for intervals, can be small.
ERROR_RECIPE = Recipe(
    (32, 32),
    pieces=(),
    input_dropout=0,
    dropout=0.1,
    rate=0.005,
    l1=0,
    length=0.5,
    obeys_constraints=False,
)
