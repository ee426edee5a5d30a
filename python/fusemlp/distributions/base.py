"""What every predicted distribution has."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from .. import _checks
from .._data import (
    Array,
    Label,
    Support,
    as_table,
    check_support,
    real_array,
    squeeze,
    targets_in_order,
)
from .._engine import loader
from .._engine.special import ONE_THREAD

if TYPE_CHECKING:
    from numpy.random import Generator


@functools.cache
def _process_generator(process_id: int) -> Generator:
    """Returns an unseeded generator, cached since making one is slow. A fork gets a new one."""
    return np.random.default_rng()


def _generator(seed: Any) -> Generator:
    if seed is None:
        return _process_generator(os.getpid())
    return seed if type(seed) is np.random.Generator else np.random.default_rng(seed)


def engine_seed(rng: Generator) -> int:
    """Draws a seed of 53 bits, more quickly than `rng.integers` would."""
    return int(rng.random() * 2**53)


class Density(NamedTuple):
    """The density exp(-cost - log_normalizer), for one of the engine's costs."""

    cost: str
    setting: float = 0.0
    log_normalizer: float = 0.0
    least: float = -sys.float_info.max  # These bound the targets.
    most: float = sys.float_info.max


class Distribution:
    """The base of all predicted distributions. A method that does not apply raises TypeError."""

    _shape: tuple[int, ...]  # (rows, outputs)
    # These methods raise, because a model that was not validated would understate its errors.
    _refused: tuple[str, ...] = ()
    # For each output, the factor by which quantiles are moved away from the central one.
    _stretch: Array | None = None
    # The labels of the targets in training, by which `log_prob` orders a frame's columns.
    _columns: tuple[Label, ...] | None = None
    # The levels of a lower, a central and an upper quantile, which validation rows check.
    _checked_levels = (0.05, 0.5, 0.95)
    # The threads that the engine may use, as `Runtime.native_threads` gives them.
    _threads = ONE_THREAD
    _density: Density
    _support = Support()

    @property
    def parameters(self) -> dict[str, Array]:
        """The distribution's parameters, by name."""
        raise NotImplementedError

    def mean(self) -> Array:
        """Returns the expected value of each row's targets."""
        return squeeze(self._mean())

    def std(self) -> Array:
        """Returns the standard deviation of each row's targets."""
        self._check_not_refused("std")
        return squeeze(self._std())

    def quantile(self, levels: float | Sequence[float]) -> Array:
        """Returns the quantile of each output. A list of levels adds an axis after the rows."""
        self._check_not_refused("quantile")
        if np.size(levels) == 0:
            raise ValueError("levels is empty. Pass a level between 0 and 1, or a list of them.")
        values = [
            self._quantile(_checks.number("A quantile level", level, above=0, below=1))
            for level in np.atleast_1d(levels).tolist()
        ]
        if self._stretch is not None:
            centre = self._quantile(self._checked_levels[1])
            values = [centre + self._stretch.astype(x.dtype) * (x - centre) for x in values]
        return squeeze(np.stack(values, axis=1) if np.ndim(levels) else values[0])

    def log_prob(self, y: Any) -> Array:
        """Returns the joint log-probability or log-density of each row's targets, as (rows,)."""
        y = self._as_numbers(targets_in_order("y", y, self._columns))
        if y.shape[:1] != self._shape[:1]:
            raise ValueError(f"The distribution has {self._shape[0]} rows; y has shape {y.shape}.")
        return self._log_prob(y)

    def sample(self, count: int | None = None, seed: Any = None) -> Array:
        """Returns one draw for each row, or `count` draws along a new first axis.

        `seed` is a number or a NumPy generator. In a loop, a generator is much faster.
        """
        self._check_not_refused("sample")
        draws = 1 if count is None else _checks.whole("count", count)
        values = self._draw(_generator(seed), draws)
        return values[0] if count is None else values

    def _draw(self, rng: Generator, draws: int) -> Array:
        return squeeze(self._sample(rng, (draws, *self._shape)))

    @property
    def _family(self) -> str:
        return type(self).__name__.removesuffix("Distribution")

    def __repr__(self) -> str:
        return f"<{self._family} distribution for {self._shape[0]:,} rows>"

    def _check_not_refused(self, method: str) -> None:
        if method in self._refused:
            raise ValueError(
                f"{method} needs the size of the errors on new rows, but this model was fitted "
                "without validation on rows that it had not seen, and is large enough to have "
                "memorised its training rows. Fit a new model with validation=0.2, or fit this one "
                "for another epoch with validation=(X, y) of new rows."
            )

    def _raise_undefined(self, what: str) -> NoReturn:
        raise TypeError(f"A {self._family} distribution has no {what}.")

    def _as_numbers(self, y: Any) -> Array:
        return real_array("y", y)

    def _log_density(
        self, y: Array, locations: Array, scales: Array | None = None, logits: Array | None = None
    ) -> Array:
        """Returns each row's log-density in float64. The engine checks y as it reads it."""
        table = y if y.dtype.kind == "f" else y.astype(np.float64)
        rest = locations, scales, logits, self._threads
        found = loader.native.log_density(
            self._density, table[:, None] if y.ndim == 1 else table, *rest
        )
        if found is None:
            table = as_table("y", y, self._shape[1], np.dtype(np.float64)).array.astype(np.float64)
            check_support("y", table, self._support)
            found = loader.native.log_density(self._density, table, *rest)
            assert found is not None
        return found[:, 0]

    def _sample_from(
        self, rng: Generator, shape: tuple[int, ...], locations: Array, scales: Array
    ) -> Array:
        """Draws location + scale * noise in the engine, from a seed that `rng` gives."""
        seed, rows = engine_seed(rng), shape[0] * shape[1]
        noise = self._density.cost
        return loader.native.sample(noise, seed, rows, locations, scales, self._threads).reshape(
            shape
        )

    def _mean(self) -> Array:
        self._raise_undefined("mean")

    def _std(self) -> Array:
        self._raise_undefined("standard deviation")

    def _quantile(self, level: float) -> Array:
        self._raise_undefined("quantiles")

    def _log_prob(self, y: Array) -> Array:
        self._raise_undefined("density")

    def _sample(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        self._raise_undefined("samples")
