"""Levenberg-Marquardt one step at a time, on data and on residuals of your own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from . import _checks
from ._data import Array, real_array
from ._engine import Curvature, Model, check_fixed_statistics
from ._train import (
    FunctionTerm,
    MarquardtSolver,
    Posterior,
    Term,
    check_codes,
    check_has_curvature,
    labels_of,
    read_jacobian,
    remember_labels,
    terms_of,
    trained_numbers,
    with_jacobian,
)
from .errors import DivergenceError
from .network import MLP

__all__ = ["LeastSquares", "Observations", "Posterior", "Residuals"]


@dataclass(frozen=True, eq=False)
class Observations:
    """Rows with targets, and perhaps derivatives, as `fit` takes them. The cost is the output's."""

    X: Any
    y: Any
    _: KW_ONLY
    sample_weight: Any = None
    jacobian: Any = None

    def _terms(self, model: Model, frozen: tuple[int, ...]) -> list[Term]:
        check_has_curvature(model.layout)
        data = model.runtime.dataset(self.X, self.y, self.sample_weight)
        check_codes(model.layout, data.inputs)
        if self.jacobian is not None:
            jacobian = read_jacobian(model, self.X, self.y, self.jacobian, data)
            data = with_jacobian(model, data, jacobian, frozen, lambda work: [work()])
        return terms_of(model, data)


@dataclass(frozen=True, eq=False)
class Residuals:
    """One number for each row of X that should be zero. Its cost is half their mean square.

    Parameters
    ----------
    X : array
        (rows, inputs), or (rows, points, inputs) if a residual compares several points.
    function : function
        function(values, constants) returns the residuals, (rows,). `values` is what
        `net.derivatives` gives, in float64: (rows, derivatives, outputs), with an axis of points
        after the rows if X has one. The outputs of several heads lie side by side.
    slopes : function
        slopes(values, constants) returns each residual's derivatives by its values, in their shape.
        If the residuals depend on the constants, it returns a pair, whose second item is
        (rows, constants).
    derivatives : list of tuples
        As for `net.derivatives`.
    weight : float
        Multiplies the cost.
    """

    X: Any
    function: Callable[[Array, Array], Any]
    slopes: Callable[[Array, Array], Any]
    _: KW_ONLY
    derivatives: Sequence[Sequence[int | str]] = ((),)
    weight: float = 1.0

    def __post_init__(self) -> None:
        if not (callable(self.function) and callable(self.slopes)):
            raise TypeError("Residuals needs a function, and a function that gives its slopes.")
        _checks.set_fields(self, weight=_checks.number("weight", self.weight, above=0))

    def _terms(self, model: Model, frozen: tuple[int, ...]) -> list[Term]:
        X, points = self.X, tuple[int, ...]()
        if np.ndim(X) == 3:
            X = real_array("X", X)
            X, points = X.reshape(-1, X.shape[2]), X.shape[1:2]
        inputs = model.runtime.matrix(X)
        inputs.check_finite()
        inputs = inputs.copy_of(np.arange(inputs.rows))
        shape = inputs.rows // (points[0] if points else 1), *points
        derivatives = model.runtime.derivatives(self.derivatives)
        return [FunctionTerm(derivatives, inputs, shape, (self.function, self.slopes), self.weight)]


@contextlib.contextmanager
def _refusing_nan() -> Iterator[None]:
    try:
        yield
    except DivergenceError:
        raise ValueError(
            "A residual, or one of its slopes, is NaN or infinite at the network's weights."
        ) from None


class LeastSquares:
    """Takes Levenberg-Marquardt steps on the sum of some terms' costs.

    It keeps the network's scaling as it is, and switches dropout off. The damping lives with the
    network, so a new solver with other terms goes on from where the last one stopped.

    Parameters
    ----------
    net : MLP
    terms : list of Observations and Residuals
    constants : sequence of float
        First guesses of unknown numbers that the residuals depend on. They share the damping with
        the weights, so each should be of about unit size.
    l2, freeze
        As for `MLP.fit`.
    bayesian : bool
        As for `LevenbergMarquardt`. Each `Residuals` then has a noise of its own, and there can be
        no constants.
    """

    def __init__(
        self,
        net: MLP,
        terms: Sequence[Observations | Residuals],
        *,
        constants: Sequence[float] = (),
        l2: float = 0.0,
        bayesian: bool = False,
        freeze: Sequence[str] = (),
    ) -> None:
        if not isinstance(net, MLP):
            raise TypeError(f"LeastSquares needs an MLP, not {type(net).__name__}.")
        self._terms = tuple(terms) if isinstance(terms, list | tuple) else (terms,)
        if not (self._terms and all(isinstance(x, Observations | Residuals) for x in self._terms)):
            raise TypeError("terms must be a list of one or more Observations and Residuals.")
        self._net, self._model, layout = net, net._model, net._model.layout
        self._l2 = _checks.number("l2", l2, least=0)
        self._is_bayesian = _checks.flag("bayesian", bayesian)
        guesses = [_checks.number("A constant", x) for x in _checks.as_list("constants", constants)]
        if self._is_bayesian and (self._l2 or guesses):
            raise ValueError("With bayesian=True, there can be no l2 and no constants.")
        self._frozen = layout.frozen(_checks.as_list("freeze", freeze))
        if not trained_numbers(layout, self._frozen):
            raise ValueError("There is no parameter to train: each is in freeze, or is fixed.")
        check_fixed_statistics(layout, self._frozen)
        self._start(np.array(guesses))

    def _start(self, constants: Array) -> None:
        model, twin = self._model, self._model.twin()
        for given in self._terms:
            remember_labels(twin, labels_of(twin.layout, given.X, getattr(given, "y", None)))
        terms = [x for given in self._terms for x in given._terms(twin, self._frozen)]
        for term in terms:
            if isinstance(term, FunctionTerm):
                term.check_slopes(constants)
        own = model.state.curvature
        own = own if own and own.frozen == self._frozen else Curvature(self._frozen)
        with _refusing_nan():
            solver = MarquardtSolver(twin, terms, own, self._l2, self._is_bayesian, constants)
        self._solver, self._twin, self._accepted = solver, twin, model.parameters.copy()
        self._first_step = solver.state.steps + 1

    def _current(self) -> MarquardtSolver:
        """Returns the solver, which starts again if anything else has changed the network."""
        model = self._model
        is_same = model.runtime.scaler.scales_as(self._twin.runtime.scaler)
        if not (is_same and np.array_equal(model.parameters, self._accepted)):
            self._start(self.constants)
        return self._solver

    @property
    def net(self) -> MLP:
        """The network that it trains."""
        return self._net

    @property
    def constants(self) -> Array:
        """The present values of the constants."""
        return self._solver.point.parameters[len(self._solver.indices) :].copy()

    @property
    def cost(self) -> float:
        """The sum of the terms' costs, on scaled targets and without the penalties."""
        return self._current().cost

    def step(self) -> bool:
        """Takes a step. Returns False, with nothing changed, if the solver has converged."""
        return self._model.run_exclusively(self._step)

    def _step(self) -> bool:
        model, solver = self._model, self._current()
        with _refusing_nan():
            if not solver.step():
                return False
        self._accepted[solver.indices] = solver.point.parameters[: len(solver.indices)]
        model.take_full_step(self._accepted, solver.curvature, epochs=0)
        if solver.state.steps == self._first_step:
            model.scaler = model.scaler.with_labels_of(self._twin.runtime.scaler, model.layout)
        return True

    def sensitivities(self) -> list[Array]:
        """For each term, the length of each residual's gradient by the parameters and constants.

        The weight's root is included. `Observations` count as a term for each head, and one more
        for their derivatives.
        """
        return self._current().sensitivities()

    def leverages(self, penalty: float | None = None) -> list[Array]:
        """For each term, how far each residual alone decides the fit at its point, from 0 to 1.

        They are the diagonal of J (J'J + D)^-1 J', where D has the fit's penalties plus `penalty`.
        By default that is only enough to make the inverse exist. Terms count as in `sensitivities`.
        """
        if penalty is not None:
            penalty = _checks.number("penalty", penalty, least=0)
        solver = self._current()
        with _refusing_nan():
            return solver.leverages(penalty)

    def jacobian(self) -> Array:
        """(residuals, parameters + constants): the derivatives of all the terms' residuals.

        Each row is scaled so that the cost is half the sum of squares. The parameters are those of
        `MLP.parameter_jacobian`.
        """
        return self._current().jacobian()

    def posterior(self) -> Posterior:
        """The evidence, the noise and the parameters' uncertainty. It needs bayesian=True."""
        if not self._is_bayesian:
            raise ValueError("Only a solver with bayesian=True has a posterior.")
        return self._current().posterior()
