"""Solves (J'J + D) d = -(J'r + p) for a diagonal D, in the space of the parameters or of the rows.

r has the residuals, and p is the gradient of the penalty.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._data import Array, row_blocks
from ..._engine import loader
from .cholesky import Cholesky, padded_zeros
from .jacobian import ResidualJacobian

# One call of the engine does at most about this many multiply-adds, so that Ctrl-C is handled soon.
_CALL_WORK = 2**33


def _squares(matrix: Array) -> Array:
    return np.einsum("ij,ij->i", matrix, matrix)


class Influence(NamedTuple):
    """How far the data, and not the diagonal, decide the solution."""

    shares: Array  # for each parameter, from 0 to 1
    log_ratio: float  # of the determinants of J'J + D and of D
    leverages: Callable[[], Array]  # gives the diagonal of J (J'J + D)^-1 J', until the next solve


class ParameterSystem:
    """Factorises J'J + D itself."""

    def __init__(self, jacobian: ResidualJacobian) -> None:
        self._jacobian, self._cholesky = jacobian, Cholesky(jacobian.columns)

    def load(self, residuals: Array) -> None:
        """Takes the Jacobian as it now is, and its residuals."""
        jacobian, gram = self._jacobian, self._cholesky.matrix
        gram[...], self._gradient = 0, np.zeros(jacobian.columns)
        for rows, block in jacobian.blocks():
            self._gradient += residuals[rows] @ block
            for part in row_blocks(len(block), max(_CALL_WORK // gram.size, 1)):
                own = block[part]
                loader.native.add_gram(jacobian.native_model, own, own, False, None, gram)

    def factorize(self, diagonal: Array) -> bool:
        self._diagonal = diagonal
        return self._cholesky.factorize(diagonal)

    def step(self, pull: Array, residuals: Array | None = None) -> Array:
        """Returns d, where `pull` is p. The residuals are by default those that were loaded."""
        gradient = (
            self._gradient if residuals is None else self._jacobian.transposed_times(residuals)
        )
        return -self._cholesky.solve(gradient + pull)

    def inverse_factor(self) -> Array:
        return self._cholesky.inverse_factor()

    def influence(self) -> Influence:
        """Uses up the factorisation."""
        log_ratio = self._cholesky.log_determinant() - float(np.log(self._diagonal).sum())
        inverse = self.inverse_factor()
        return Influence(
            1 - self._diagonal * _squares(inverse),
            log_ratio,
            lambda: np.concatenate([_squares(x @ inverse) for _, x in self._jacobian.blocks()]),
        )


class RowSystem:
    """Factorises I + J D^-1 J', which by Woodbury's identity is enough."""

    def __init__(self, jacobian: ResidualJacobian) -> None:
        self._jacobian, self._cholesky = jacobian, Cholesky(jacobian.rows)

    def load(self, residuals: Array) -> None:
        self._residuals, self._shape = residuals, np.zeros(0)

    def factorize(self, diagonal: Array) -> bool:
        """The matrix is multiplied by D's largest item, so that any multiple of D can reuse it."""
        self._largest = float(diagonal.max())
        shape = self._largest / diagonal
        if not np.array_equal(shape, self._shape):
            self._add_up(np.sqrt(shape))
            self._shape = shape
        return self._cholesky.factorize(self._largest)

    def _add_up(self, scales: Array) -> None:
        jacobian, gram = self._jacobian, self._cholesky.matrix
        add, model = loader.native.add_gram, jacobian.native_model
        gram[...] = 0
        for rows, block in jacobian.blocks():
            add(model, block, block, True, scales, gram[rows, rows])
            if rows.stop < jacobian.rows:
                (kept := padded_zeros(*block.shape))[...] = block
                for columns, other in jacobian.blocks(rows.stop):
                    add(model, kept, other, True, scales, gram[rows, columns])

    def step(self, pull: Array, residuals: Array | None = None) -> Array:
        jacobian, shrunk = self._jacobian, pull * self._shape / self._largest
        residuals = self._residuals if residuals is None else residuals
        if pull.any():
            residuals = residuals - jacobian.times(shrunk)
        return -self._shape * jacobian.transposed_times(self._cholesky.solve(residuals)) - shrunk

    def influence(self) -> Influence:
        jacobian, largest = self._jacobian, self._largest
        log_ratio = self._cholesky.log_determinant() - jacobian.rows * np.log(largest)
        inverse, shares = self._cholesky.inverse_factor(), np.zeros(jacobian.columns)
        for columns in [rows for rows, _ in jacobian.blocks()]:
            product = sum(inverse[rows, columns].T @ block for rows, block in jacobian.blocks())
            shares += _squares(np.transpose(product))
        return Influence(shares * self._shape, log_ratio, lambda: 1 - largest * _squares(inverse))


System = ParameterSystem | RowSystem
