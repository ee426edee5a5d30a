"""The replacement for scikit-learn's MLPRegressor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import RegressorMixin

from ..activations import ActivationLike
from ..network import MLP
from ..outputs import Gaussian, Huber, Laplace, Output, Poisson, Quantile
from . import _constraints
from ._base import BaseMLP
from ._objective import Examples
from ._types import Array


class MLPRegressor(RegressorMixin, BaseMLP):  # type: ignore[misc]
    """A multilayer perceptron for one or more real targets.

    It has the parameters, methods and attributes of `sklearn.neural_network.MLPRegressor`, with
    the same meanings and defaults. Only what it adds is listed here.

    Parameters
    ----------
    loss : "squared_error", "poisson", "absolute_error", "huber" or "quantile"
    activation : str or LeakyReLU or PReLU or ELU
        Any of fusemlp's activations, or "logistic".
    dropout : float
        The share of each hidden layer's values that a training step sets to zero.
    scoring : str or callable, optional
        The validation score, where higher is better: "loss" for minus the loss, a scorer's name, or
        scorer(estimator, X, y). The default is R squared for the squared error and the Poisson
        loss, and "loss" for the others.
    dtype : "float32" or "float64", optional
        The type to compute in. The default is float32 for float32 X, and otherwise float64.
    delta : float
        The size of error at which the Huber loss turns from square to linear.
    quantile : float
        The level that the quantile loss estimates.

    Attributes
    ----------
    network_ : fusemlp.MLP
    validation_loss_curve_ : list of float or None
        The loss on the validation rows after each epoch, without the penalty.
    """

    __module__ = "fusemlp.sklearn"  # Pickles name this public module.
    _constraints = _constraints.REGRESSOR
    _has_numeric_targets = True

    def __init__(
        self,
        loss: str = "squared_error",
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: ActivationLike = "relu",
        *,
        solver: str = "adam",
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 0.001,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: int | np.random.RandomState | None = None,
        tol: float = 1e-4,
        verbose: bool | int = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        dropout: float = 0.0,
        scoring: str | Callable[..., float] | None = None,
        dtype: Any = None,
        delta: float = 1.0,
        quantile: float = 0.5,
    ) -> None:
        self._set_parameters(locals())

    def _output(self, width: int) -> Output:
        match self.loss:
            case "poisson":
                return Poisson(width, init=0.0)
            case "absolute_error":
                return Laplace(width, init=0.0)
            case "huber":
                return Huber(width, float(self.delta), init=0.0)
            case "quantile":
                return Quantile(float(self.quantile), width, init=0.0)
        return Gaussian(width, init=0.0)

    def _examples(self, X: Any, y: Any, weights: Array | None, name: str) -> Examples:
        y = y.toarray() if issparse(y) else y
        return Examples(X, y, y, weights, weights)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains for one pass over these rows. With lbfgs, it is a warm start."""
        return self._fit((X, y, sample_weight), None, is_partial=True)

    def predict(self, X: Any) -> Array:
        """Returns an array of shape (n_samples, n_outputs), or (n_samples,) for one target."""
        return self._predict_with(X, self._estimates)

    def _estimates(self, net: MLP, X: Any) -> Array:
        return net.output.point_estimate(self._linear_outputs(net, X))
