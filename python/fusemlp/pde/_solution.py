"""What `solve` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..network import MLP
from ._problem import DifferentialProblem


class ConvergenceWarning(UserWarning):
    """`solve` returned a solution that has not converged."""


@dataclass(frozen=True, eq=False)
class Solution:
    """A network that stands for the unknown functions, and how far it can be trusted.

    Attributes
    ----------
    net : MLP
        Its inputs are in the domain's order, and its outputs in the order of the functions' names.
        Both are in the units of the equations.
    converged : bool
        Whether the estimated error is within the tolerance, and the problem determines the result.
    message : str
        Says why it has converged or not.
    error : float
        The estimated L2 error of the worst function over its standard deviation, or the relative
        error of the worst constant. It leaves out the effect of noise in measurements.
    residual : float
        The root mean square of the equations and conditions on fresh points, each without units.
    constants : dict
        The value of each unknown constant, by its symbol.
    standard_errors : dict
        The uncertainty that the noise of the measurements gives each constant.
    """

    net: MLP = field(repr=False)
    converged: bool
    message: str
    error: float
    residual: float
    constants: dict[Any, float]
    standard_errors: dict[Any, float]
    _problem: DifferentialProblem = field(repr=False)

    def plot(self) -> Any:
        """Draws each function and the equations' residual, and returns the matplotlib figure.

        With more than two variables, it shows the first two, with the others at their middles.
        """
        try:
            from matplotlib import pyplot
        except ImportError:
            raise ImportError("plot needs matplotlib: pip install 'fusemlp[plot]'") from None
        problem, domain = self._problem, self._problem.domain
        shown = min(len(domain.variables), 2)
        count = 1000 if shown == 1 else 200
        middles = (np.arange(count) + 0.5) / count
        ticks = [(domain.low + 2 * domain.radius * middles[:, None])[:, i] for i in range(shown)]
        X = np.tile(domain.centre, (count**shown, 1))
        X[:, :shown] = np.stack(np.meshgrid(*ticks), axis=-1).reshape(len(X), shown)
        constants = np.array(list(self.constants.values()))
        residuals = [x.residuals(self.net, X, constants) for x in problem.equations]
        fields = np.column_stack([self.net.predict(X), abs(np.array(residuals)).max(axis=0)])
        fields[~domain.contains(X)] = np.nan
        titles = [*map(str, problem.functions), "absolute residual"]
        figure, panels = pyplot.subplots(
            1, len(titles), figsize=(4.5 * len(titles), 3.4), layout="constrained"
        )
        for axes, title, values in zip(panels, titles, fields.T, strict=True):
            scale = "log" if axes is panels[-1] and (values > 0).any() else "linear"
            if shown == 1:
                axes.plot(*ticks, values)
                axes.set_yscale(scale)
            else:
                least = np.nanmax(values) / 1e4 if scale == "log" else None
                image = values.reshape(count, count).clip(least, np.inf)
                figure.colorbar(axes.pcolormesh(*ticks, image, norm=scale, rasterized=True))
                axes.set_ylabel(str(domain.variables[1]), parse_math=False)
            axes.set_xlabel(str(domain.variables[0]), parse_math=False)
            axes.set_title(title, parse_math=False)
        return figure
