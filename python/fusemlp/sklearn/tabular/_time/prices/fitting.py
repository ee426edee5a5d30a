"""Fits the elasticities of prices, and removes their effects from training's targets."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...._types import Array
from ..levels import LevelRegression, Panel, Terms, without_returns
from .candidates import usual_logarithms
from .elasticities import FAR, LEAST_PRICE, MOST_PRICE, NO_USUAL, REACH, Elasticities, has_price

# A column is left out if its ratios have this correlation with those of an earlier one.
_MOST_CORRELATION = 0.98
# A ratio's logarithm is left out of the fit if it is this many times that quantile of the others
# that are not near zero. Otherwise a few typing errors would decide the elasticity.
_OUTLYING, _BULK, _LEAST_CHANGE = 2.5, 0.9, 1e-3
_NEVER_OUTLYING = np.log(2.2)
# The columns share one fit if this share of the rows has them all.
_ENOUGH_ROWS = 0.8
# Logarithms are multiplied by this, so that the regression's ridge suits elasticities near 1.
_SCALE = 20.0
# An elasticity is kept if it is this many standard errors from zero, and at least this in size.
_LEAST_SIGNIFICANCE, _LEAST_POWER = 5.0, 0.1
# Up to this variance over its squared mean, a series has its full weight.
_USUAL_VARIANCE = 0.5
# Seasons must leave this share of a column's quick changes, or its effect could be theirs.
_LEAST_UNSEASONAL = 0.25
# These values of `Elasticities.farthest` take in every positive number, and every number.
_POSITIVE, _EVERY = np.log(MOST_PRICE) / 2, np.log(MOST_PRICE / LEAST_PRICE)
# A series' own elasticity takes so many steps, each of at most this size.
_NEWTON_STEPS, _LONGEST_STEP = 4, 2.0
# Its variance is taken to be this many times the estimate, since neighbouring errors are alike.
_CAUTION = 2.0
_DEGREE = 6  # of the polynomials in `curves_of`


def _is_ordinary(ratios: Array) -> Array:
    """Returns a mask of the logarithms of one column's ratios that are not missing or outlying."""
    sizes = abs(ratios)
    changes = sizes[(sizes > _LEAST_CHANGE) & (sizes <= FAR)]
    bulk = np.quantile(changes, _BULK) if len(changes) else 0
    return sizes <= np.clip(_OUTLYING * bulk, _NEVER_OUTLYING, FAR)


def _distinct(ratios: Array) -> Array:
    """Returns a mask of the columns that vary, and do not merely follow an earlier one."""
    units = ratios / np.maximum(np.linalg.norm(ratios, axis=0), 1e-300)
    return ratios.any(axis=0) & ~(abs(np.tril(units.T @ units, -1)) > _MOST_CORRELATION).any(axis=1)


def _precisions(panel: Panel, relative: Array) -> Array:
    """Returns a weight for each row, which is under 1 in an unusually erratic series."""
    variances, has_sales = panel.means((relative - 1) ** 2) + 1e-12, panel.means(relative) > 0
    usual = max(np.median(variances[has_sales]), _USUAL_VARIANCE)
    return (np.minimum(usual / variances, 1) * has_sales)[panel.series]


def _departures(panel: Panel, ratios: Array, values: Array, fitted: Array) -> Array:
    """Returns what each series adds to the shared elasticity that `fitted` has.

    A Poisson regression in each series gives an estimate. It is shrunk by the share that its own
    variance has in the estimates' scatter (DerSimonian and Laird, 1986).
    """
    found, sums = np.zeros(panel.series.max() + 1), panel.sums
    for _ in range(_NEWTON_STEPS):
        rates = fitted * np.exp(found[panel.series] * ratios)
        rates = rates * (sums(values) / (sums(rates) + 1e-9))[panel.series] + 1e-9
        centred = ratios - (sums(rates * ratios) / (sums(rates) + 1e-9))[panel.series]
        scores, information = centred * (values - rates), sums(rates * centred**2) + 1e-9
        found += (sums(scores) / information).clip(-_LONGEST_STEP, _LONGEST_STEP)
    usual = panel.means((values - rates) ** 2 / rates) * information
    variances = _CAUTION * np.maximum(usual, sums(panel.weights * scores**2)) / information**2
    is_known = information > _LEAST_CHANGE
    precisions = is_known / (variances + _LEAST_CHANGE)
    between = max(precisions @ found**2 - is_known.sum(), 0) / (precisions.sum() + 1e-9)
    return found * between * precisions / (between * precisions + 1)


def _powers(panel: Panel, terms: Terms, ratios: Array, values: Array) -> Array:
    """Returns one target's elasticities, in the shape (series + 1, columns), or 0 if not clear."""
    means = panel.means(values)
    powers = np.zeros((len(means) + 1, ratios.shape[1]))
    if values.min() < 0 or not means.any():
        return powers
    values = values * (panel.weights > 0) / np.where(means > 0, means, 1)[panel.series]
    even = panel._replace(weights=panel.weights * _precisions(panel, values))
    # A slow change in a column cannot be told from one in the level, least of all a shared one.
    changes = np.array([even._replace(series=0 * even.series).without_lines(x) for x in ratios.T])
    levels, ones = LevelRegression(even), np.ones(len(means))
    quick = np.array([x - levels.adding(x, ones).level for x in changes])
    parts = LevelRegression(even, terms.with_columns(_SCALE * changes.T)).multiplying(values)
    seasons = LevelRegression(even, Terms(terms.of_time, terms.of_columns[:, :0]))
    for column, shared in enumerate(_SCALE * parts.effects[-len(quick) :]):
        own = quick[column]
        variance = even.weights @ own**2
        deviation = np.linalg.norm(even.weights * (values - parts.fitted) * own)
        if abs(shared) < _LEAST_POWER or abs(shared) * variance <= _LEAST_SIGNIFICANCE * deviation:
            continue
        unseasonal = own - seasons.adding(own, ones).fitted
        if even.weights @ unseasonal**2 > _LEAST_UNSEASONAL * variance:
            found = shared + np.append(_departures(panel, own, values, parts.fitted), 0)
            powers[:, column] = found * (found * shared > 0)
    return powers


def _shown(exponents: Array, panel: Panel, values: Array, is_ordinary: Array) -> Array:
    """Returns the part of each row's exponent that its target shows, beside the ordinary rows'."""
    ordinary = panel.among(is_ordinary)
    usual = values / np.exp(exponents * is_ordinary[:, None])
    means = np.column_stack([ordinary.means(x) for x in usual.T])[panel.series]
    shown = np.log(np.maximum(values, 1e-300)) - np.log(np.maximum(means, 1e-300))
    return shown.clip(np.minimum(exponents, 0), np.maximum(exponents, 0))


def _limits(ratios: Array, powers: Array, panel: Panel, values: Array) -> tuple[float, Array]:
    """Returns one column's `farthest` and `ranges`, given the (rows, targets) powers.

    Its outlying values count if the targets follow them. If not, the farthest are placeholders.
    """
    is_ordinary, is_given = _is_ordinary(ratios), (abs(ratios) < _POSITIVE) & (panel.weights > 0)
    exponents, is_outlying = (ratios * is_given)[:, None] * powers, is_given & ~is_ordinary
    shown = _shown(exponents, panel, values, is_ordinary)
    are_followed = 2 * abs(shown[is_outlying]).sum() > abs(exponents[is_outlying]).sum()
    ranges = np.quantile(ratios[is_given & (is_ordinary | are_followed)], [0.001, 0.999])
    has_placeholders = not are_followed and (abs(ratios[is_given]) > FAR).any()
    return FAR if has_placeholders else _POSITIVE, ranges


def fit_elasticities(
    inputs: Array, directions: Mapping[int, int], panel: Panel, terms: Terms, values: Array
) -> Elasticities | None:
    """Returns the elasticities of those hidden inputs whose effect is clear.

    `directions` has each input's `monotonic_cst`, by its place. `terms` are of the other columns.
    `values` are the targets, of which none is above 1 in size.
    """
    places, signs = list(directions), np.array(list(directions.values()))[:, None]
    logarithms = inputs[:, places].astype(np.float64)
    usual = usual_logarithms(
        logarithms, panel.series, has_price(logarithms) & (panel.weights > 0)[:, None]
    )
    ratios = logarithms - usual[panel.series]
    is_used = np.column_stack([_is_ordinary(x) & (panel.weights > 0) for x in ratios.T])
    used, powers = ratios * is_used, np.zeros((len(usual) + 1, len(places), values.shape[1]))
    tried = np.flatnonzero(_distinct(used))
    # Each column is fitted to the rows that have it, or a promotion's flag would take its effect.
    masks = is_used.T[tried]
    if masks.all(axis=0).sum() >= _ENOUGH_ROWS * masks.any(axis=0).sum():
        masks[:] = masks.all(axis=0)
    for mask in {x.tobytes(): x for x in masks}.values():
        own = panel.among(mask)
        found = [_powers(own, terms, used[:, tried], without_returns(x)) for x in values.T]
        has_mask = (masks == mask).all(axis=1)
        powers[:, tried[has_mask]] = np.stack(found, axis=-1)[:, has_mask]
    # A product of two monotone factors is monotone if neither can be negative.
    powers *= (signs == 0) | ((signs * powers > 0) & (values.min(axis=0) >= 0))
    if not (kept := powers[-1].any(axis=1)).any():
        return None
    limits = (
        _limits(ratios[:, x], powers[panel.series, x], panel, values) for x in np.flatnonzero(kept)
    )
    farthest, ranges = map(np.array, zip(*limits, strict=True))
    farthest[signs[kept, 0] != 0] = _EVERY
    usual = np.vstack([usual, np.full(len(places), NO_USUAL)])
    places = np.compress(kept, places).tolist()
    return Elasticities(places, usual[:, kept], farthest, ranges.T.copy(), powers[:, kept])


def without_prices(own: Elasticities, inputs: Array, panel: Panel, values: Array) -> Array:
    """Returns training's targets as they would have been at the usual prices.

    A price beyond the `ranges` may be mistyped, so it accounts for no more than its row shows.
    """
    ratios = own.ratios(inputs, own.usual[panel.series])
    exponents = own.exponents(ratios, panel.series)
    is_ordinary = (abs(ratios - ratios.clip(*own.ranges)) < REACH / 4).all(axis=1)
    shown = _shown(exponents, panel, values, is_ordinary)
    return values / np.exp(np.where(is_ordinary[:, None], exponents, shown))


def curves_of(own: Elasticities, inputs: Array, panel: Panel) -> Array:
    """Returns regressors for what the elasticities leave of their columns' effects.

    They are of the ratios, since those of the prices would confuse one series with another.
    """
    low, high = own.ranges
    ratios = own.ratios(inputs, own.usual[panel.series]).clip(low, high)
    scaled = (2 * ratios - low - high) / np.maximum(high - low, _LEAST_CHANGE)
    scaled = scaled[:, [not panel.drifts(x) for x in scaled.T]]
    return np.polynomial.legendre.legvander(scaled, _DEGREE)[..., 1:].reshape(len(inputs), -1)
