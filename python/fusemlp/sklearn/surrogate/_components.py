"""Fits the targets as a sum of components, each of which is a weighted mean of networks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ...callbacks import EarlyStopping
from ...layers import Dense
from ...network import MLP
from ...optimizers import SOAP
from ...outputs import Gaussian
from ...schedules import Cosine
from .._types import Array
from .._workers import Map
from ._architectures import architectures_for
from ._design import Design
from ._race import Entrant, members_of, race, rounds_for, typical_square

# With more targets than this, their principal components are fitted.
_MOST_SEPARATE = 8
# Those end when the variance that is left is under this share of the squared error so far, or when
# this many in a row cannot be predicted.
_NEGLIGIBLE, _MOST_FAILURES = 0.1, 3
# Levenberg-Marquardt takes at most this many residuals of a target, and SOAP any larger design.
MOST_RESIDUALS = 5000
_SOAP_MEMBERS, _SOAP_UNITS, _SOAP_STEPS, _SOAP_BATCH, _SOAP_RATE = 3, 64, 6000, 256, 0.01
_MOST_HELD = 2000
# The deviations are scaled so that this central interval holds its share of the held-out errors.
_LEVEL = 0.9
# A larger factor comes from leverages that round to 1, and not from the errors.
_MOST_FACTOR = 6
# A row that is left out has still helped to choose the penalties and the networks. The variance
# grows by the first number for each penalty over the rows that the fit leaves to spare, and by at
# most the second. These were fitted to the coverage on the tuning set, as was the next.
_PENALTY_OPTIMISM, _MOST_OPTIMISM = 2, 3
# The errors of networks of different shapes mostly cancel in their mean. This share of the variance
# among them is taken to remain. With few rows they err alike, and the share is that number of rows
# over theirs, squared, up to all of it.
_DISAGREEMENT, _ALIKE_ROWS = 0.15, 20


@dataclass
class Component:
    """All that is known of some outputs but their networks. It is in scaled units."""

    basis: Array  # (outputs, targets): what a unit of each output adds to the targets
    weights: Array  # of the networks
    roots: list[Array]  # V of each network, where V V' is its parameters' covariance; or none
    noise: Array  # each output's variance about a network's prediction
    factor: Array  # multiplies each output's variance, to calibrate it
    error: Array  # each output's mean squared error on rows that were left out
    optimism: float = 1.0  # multiplies the part of the variance that is not noise
    disagreement: float = 1.0  # multiplies the variance among the networks


class Fitted(NamedTuple):
    component: Component
    nets: list[MLP]


def _calibration(errors: Array, variances: Array) -> Array:
    """Returns the factor for each column's variances, given errors on rows that were left out."""
    level = min(_LEVEL * (1 + 1 / len(errors)), 1)
    return np.quantile(errors**2 / variances, level, axis=0) / ndtri(0.5 + _LEVEL / 2) ** 2


def _bayesian(design: Design, basis: Array, members: Sequence[Entrant], weights: Array) -> Fitted:
    """Makes a component of a race's best networks, and calibrates it by leaving each row out."""
    noises = np.array([x.posterior.noise[0] ** 2 for x in members])
    unexplained = np.array([x.unexplained for x in members])
    each = np.array([x.left_out_errors() for x in members])
    errors = weights @ each
    spare = max(float(weights @ unexplained.sum(axis=1)), 1e-9)
    optimism = min(_PENALTY_OPTIMISM * (design.varying_inputs + 4) / spare, _MOST_OPTIMISM)
    disagreement = float(np.clip((_ALIKE_ROWS / len(design.X)) ** 2, _DISAGREEMENT, 1))
    own = noises[:, None] / design.weights / unexplained
    variances = weights @ (own + disagreement * (each - errors) ** 2)
    component = Component(
        basis=basis[None],
        weights=weights,
        roots=[np.array(x.posterior.covariance_root) for x in members],
        noise=np.array([weights @ noises]),
        factor=_calibration(errors[:, None], variances[:, None]).clip(1, _MOST_FACTOR),
        error=np.array([typical_square(errors * np.sqrt(design.weights))]),
        optimism=1 + optimism,
        disagreement=disagreement,
    )
    return Fitted(component, [x.net for x in members])


def _directions(design: Design) -> tuple[Array, bool]:
    """Returns orthonormal combinations of the targets, and whether they are principal ones."""
    targets, is_shared = design.y.shape[1], True
    if design.jacobian is not None:
        # A combination's derivative is known only where those of all the targets are.
        is_unknown = np.isnan(design.jacobian)
        is_shared = bool((is_unknown == is_unknown[:, :1]).all())
    if targets <= _MOST_SEPARATE or not is_shared:
        return np.eye(targets), False
    rows = design.y * np.sqrt(design.weights)[:, None]
    if design.jacobian is not None:
        slopes = np.nan_to_num(design.jacobian).swapaxes(1, 2).reshape(-1, targets)
        rows = np.vstack([rows, slopes / np.sqrt(design.X.shape[1])])
    return np.linalg.svd(rows, full_matrices=False)[2], True


def _size(design: Design) -> float:
    """Returns the root mean square of the one target, or of its derivatives if it is zero."""
    size = float(np.average(design.y[:, 0] ** 2, weights=design.weights)) ** 0.5
    if size < 1e-14 and design.jacobian is not None:
        return float(np.mean(np.nan_to_num(design.jacobian) ** 2)) ** 0.5
    return size


def _small(design: Design, seed: int, map_: Map) -> Iterator[Fitted]:
    directions, are_principal = _directions(design)
    sizes = np.array([_size(design.along(x)) for x in directions])
    rounds, architectures = rounds_for(design), architectures_for(design)
    error, failures = 0.0, 0
    for number, (direction, size) in enumerate(zip(directions, sizes, strict=True)):
        is_finished = (sizes[number:] ** 2).sum() <= _NEGLIGIBLE * error
        if are_principal and (is_finished or failures == _MOST_FAILURES):
            return
        if size < 1e-14:
            continue
        own = design.along(direction / size)
        entrants = race(own, seed + number, rounds, architectures, map_)
        chosen = members_of(entrants, own, rounds[-1].networks)
        yield (fitted := _bayesian(own, size * direction, *chosen))
        error += min(fitted.component.error[0], 1) * size**2
        failures = failures + 1 if fitted.component.error[0] > 0.9 else 0
        if len(directions) > _MOST_SEPARATE and number:
            rounds = rounds_for(design, is_brief=True)
            architectures = tuple(dict.fromkeys(x.architecture for x in entrants))


def _large(design: Design, seed: int, map_: Map) -> Fitted:
    """Trains wider networks on all the targets at once, and calibrates them on held-out rows."""
    (rows, targets), rng = design.y.shape, np.random.default_rng(seed)
    held, kept = np.split(rng.permutation(rows), [min(-(-rows // 10), _MOST_HELD)])
    jacobian = None if design.jacobian is None else design.jacobian[kept]
    epochs = max(round(_SOAP_STEPS / -(-len(kept) // _SOAP_BATCH)), 3)

    def train(seed: int) -> MLP:
        hidden = [Dense(_SOAP_UNITS, "gelu")] * 3
        net = MLP(
            design.X.shape[1], hidden, Gaussian(targets), seed=seed, threads=1, standardize=False
        )
        net.fit(
            design.X[kept],
            design.y[kept],
            sample_weight=design.weights[kept],
            jacobian=jacobian,
            epochs=epochs,
            batch_size=_SOAP_BATCH,
            optimizer=SOAP(Cosine(_SOAP_RATE, warmup=0.02)),
            validation=(design.X[held], design.y[held], design.weights[held]),
            early_stopping=EarlyStopping(patience=epochs),
            progress=False,
        )
        return net

    nets = list(map_(train, rng.integers(2**31, size=_SOAP_MEMBERS).tolist()))
    each = design.y[held] - np.array([x.predict(design.X[held]).reshape(-1, targets) for x in nets])
    errors = each.mean(axis=0)
    error = np.average(errors**2, 0, design.weights[held]) + 1e-30
    noise = np.maximum(error - each.var(axis=0).mean(axis=0), error / 10)
    factor = _calibration(errors, noise / design.weights[held, None] + each.var(axis=0))
    weights = np.full(len(nets), 1 / len(nets))
    return Fitted(Component(np.eye(targets), weights, [], noise, factor, error), nets)


def fit_components(design: Design, seed: int, map_: Map) -> list[Fitted]:
    """Returns none if the targets are constant."""
    if design.residuals > MOST_RESIDUALS and len(design.X) >= 100:
        return [_large(design, seed, map_)]
    return list(_small(design, seed, map_))
