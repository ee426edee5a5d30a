"""Sets the penalties and the noise by the evidence (MacKay, 1992), in Laplace's approximation.

Each group of parameters has a normal prior with a precision of its own, and each group of residuals
has a variance.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..._data import Array
from ..._engine import Layout, MarquardtState
from .systems import Influence, System
from .terms import Term

# The noise starts at this share of the targets' variance.
_FIRST_NOISE = 0.03
# This is added to a group's well-determined parameters, so that an idle group stays finite.
_PRIOR_COUNT = 0.1
_PRECISIONS = 1e-12, 1e12
# The rates and offsets of a periodic embedding start with this precision, since they are large.
_WAVE_PRECISION = 0.2
# Another processor's rounding changes a cost by less than this share.
_SAME_COST = 1e-4


@dataclass(frozen=True)
class Posterior:
    """What a Bayesian fit knows at its present parameters, as `LeastSquares.posterior` gives it.

    Attributes
    ----------
    log_evidence : float
        The log probability of the scaled targets, over all the values that the parameters could
        have. Of several networks on the same data, the one with the most is the most plausible.
    effective_parameters : float
        How many parameters the data determine.
    noise : array
        The standard deviation of the errors of each target or term. Where the network scales its
        targets, it is that of the scaled ones.
    leverages : array
        For each residual, the share from 0 to 1 by which the fit follows its target. Divided by one
        minus its leverage, a residual is about what it would be if its row were left out.
    """

    log_evidence: float
    effective_parameters: float
    noise: Array
    leverages: Array = field(repr=False)
    _root: Callable[[], Array] = field(repr=False)

    @functools.cached_property
    def covariance_root(self) -> Array:
        """A matrix V whose V V' is the parameters' covariance. Read it before the next step.

        A prediction's variance is the squared length of its `net.parameter_jacobian` times V.
        """
        return self._root()


def _parameter_groups(layout: Layout, numbers: Sequence[int]) -> tuple[Array, tuple[float, ...]]:
    """Returns each parameter's group, and each group's first precision.

    Each input's first weights are a group, and so are its rates and each of its mixtures in an
    embedding of numbers. Each other array of parameters is one group. A first unit's sum starts
    with a prior variance of about 1, however many inputs there are.
    """
    sizes, precisions = [], []
    for parameter in (layout.parameters[x] for x in numbers):
        is_first, role = parameter is layout.affines[0][0], parameter.name.rpartition(".")[2]
        is_by_row = is_first or role in ("rate", "map")
        shape = parameter.shape if is_by_row else (1, int(np.prod(parameter.shape)))
        sizes += [shape[1]] * shape[0]
        first = _WAVE_PRECISION if role in ("rate", "offset") else shape[0] if is_first else 1
        precisions += [float(first)] * shape[0]
    return np.repeat(np.arange(len(sizes)), sizes), tuple(precisions)


def factorize_prior(system: System, penalties: Array) -> None:
    """Factorises with the penalties alone, or with as little more as rounding demands."""
    added, least = 0.0, float(penalties.min())
    while not system.factorize(penalties + added):
        if (added := max(10 * added, least)) == np.inf:
            raise FloatingPointError("The Jacobian is NaN or infinite.")


class Evidence:
    """The groups of one problem, and the updates of their precisions and variances."""

    def __init__(
        self, layout: Layout, numbers: Sequence[int], terms: Sequence[Term], group_of: Array
    ) -> None:
        """`numbers` lists the parameters that train, and `group_of` has each residual's group."""
        self._group_of = group_of
        self._typical = np.repeat([x.typical_square or 1 for x in terms], [x.groups for x in terms])
        self._parameter_group, self._first_precisions = _parameter_groups(layout, numbers)
        self._counts = np.bincount(group_of)
        self._has_noise = np.repeat([x.has_noise for x in terms], [x.groups for x in terms])
        self._least = (8 * float(np.finfo(layout.dtype).eps)) ** 2 * min(self._typical.min(), 1)

    def first_state(self) -> MarquardtState:
        variances = np.where(self._has_noise, _FIRST_NOISE * self._typical, 1)
        return MarquardtState(0, 0, tuple(variances.tolist()), self._first_precisions)

    def resumed(self, state: MarquardtState, cost: float) -> MarquardtState:
        """Returns the state if it is of this problem, whose cost is now `cost`, or else a first."""
        sizes = len(self._counts), len(self._first_precisions)
        is_same = abs(cost - state.cost) <= _SAME_COST * abs(cost) + self._least
        fits = (len(state.variances), len(state.precisions)) == sizes
        return state if fits and is_same else self.first_state()

    def unexplained(self, state: MarquardtState) -> float:
        """Returns the largest share of a group's variance that is taken for noise."""
        return float(np.where(self._has_noise, state.variances / self._typical, 1).max())

    def weights(self, state: MarquardtState) -> tuple[Array, Array]:
        """Returns each noise group's weight and each parameter's penalty.

        The objective is in units of the first variance, so a lone group's weight stays 1.
        """
        unit = state.variances[0]
        precisions = np.array(state.precisions)[self._parameter_group]
        return unit / np.array(state.variances), unit * precisions

    def updated(
        self, state: MarquardtState, parameters: Array, halved_squares: Array, influence: Influence
    ) -> MarquardtState:
        """Moves the precisions and the variances halfway, geometrically, to MacKay's values."""
        shares = np.clip(influence.shares, 0, 1)
        determined = np.bincount(self._parameter_group, shares)
        squares = np.bincount(self._parameter_group, parameters**2)
        precisions = np.clip((determined + _PRIOR_COUNT) / squares, *_PRECISIONS)
        used = shares.sum(keepdims=True)
        if len(self._counts) > 1:
            used = np.bincount(self._group_of, influence.leverages())
        variances = np.maximum(
            2 * halved_squares / np.maximum(self._counts - used, 0.5), self._least
        )
        variances = np.where(self._has_noise, variances, 1)
        return state._replace(
            variances=tuple(np.sqrt(variances * state.variances).tolist()),
            precisions=tuple(np.sqrt(precisions * state.precisions).tolist()),
        )

    def logarithm(
        self,
        state: MarquardtState,
        parameters: Array,
        costs: Array,
        halved_squares: Array,
        influence: Influence,
    ) -> float:
        """Returns the log evidence. The residuals of a group that has noise count as normal."""
        variances = np.array(state.variances)
        normal = halved_squares / variances + self._counts * np.log(2 * np.pi * variances) / 2
        prior = np.bincount(self._parameter_group, parameters**2) @ state.precisions
        misfit = np.where(self._has_noise, normal, costs).sum()
        return -float(misfit + (prior + influence.log_ratio) / 2)

    def posterior(
        self,
        state: MarquardtState,
        log_evidence: float,
        influence: Influence,
        root: Callable[[], Array],
    ) -> Posterior:
        noise = np.sqrt(state.variances)[self._has_noise]
        count, leverages = np.clip(influence.shares, 0, 1).sum(), influence.leverages()
        return Posterior(log_evidence, float(count), noise, np.clip(leverages, 0, 1), root)
