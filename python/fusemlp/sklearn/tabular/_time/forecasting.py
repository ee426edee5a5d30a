"""The steps that a `time_column` adds to the fit of a regressor."""

from __future__ import annotations

import dataclasses

import numpy as np
from scipy.special import ndtri

from ..._types import Array
from .._encoder import Encoder
from .._ensemble.additive import AdditiveFit, terms_of
from .._ensemble.imputation import missing_rows
from .._ensemble.intervals import ErrorScaling, median_prediction
from .._ensemble.targets import TargetTransform
from .._ensemble.tasks import RegressionLoss, Task
from .._ensemble.training import LEAST_LENGTH, Training
from .._reading.categories import CategoryReading
from .._reading.target_columns import TargetColumns
from .detrending import Detrending, sizes_of
from .keys import SeriesKeys
from .levels import Panel, Terms
from .months import trading_days
from .panels import drifting_keys
from .prices.elasticities import Elasticities, has_price
from .prices.fitting import curves_of, fit_elasticities, without_prices
from .spreads import error_spreads
from .target_level import rough_remainders
from .trend import Trend

# The levels are separated from about this many terms of the other columns, at most.
_MOST_TERMS, _ROWS_PER_TERM = 120, 8
# At this relative variance of the noise, the refits' least length is halved, lest they fit it.
_MUCH_NOISE = 0.5


def _keys_of(encoder: Encoder, time: int) -> SeriesKeys:
    hidden = encoder.hidden_inputs
    keys = {
        hidden[x]: own for x in hidden if isinstance(own := encoder.columns[x], CategoryReading)
    }
    return SeriesKeys(hidden[time], list(keys), [len(x.means) for x in keys.values()])


def _prices_of(encoder: Encoder) -> dict[int, int]:
    """Returns the hidden input of each column that may have an elasticity, by its index."""
    return {x: at for x, at in encoder.hidden_inputs.items() if encoder.columns[x].has_logarithm}


def _drifting(encoder: Encoder, inputs: Array, panel: Panel) -> set[int]:
    """Returns the columns that go up or down with time, as a year or an earlier target may."""

    def drifts(index: int) -> bool:
        ranks = inputs[:, encoder.spans[index].ranks[0]]
        return panel.among(~missing_rows(encoder, index, inputs)).drifts(ranks)

    return {x for x in encoder.used if encoder.spans[x].ranks and drifts(x)}


def _terms(encoder: Encoder, inputs: Array, targets: Array, time: int, omitted: set[int]) -> Terms:
    """Returns regressors for the weekday, the time of day, the calendar and relevant columns.

    The `omitted` columns get none.
    """
    span, reading = encoder.spans[time], encoder.columns[time]
    cycles = [
        x for x, own in zip(span.ranks, reading.features, strict=True) if 0 < own.period < 1e6
    ]
    parts = [np.polynomial.legendre.legvander(inputs[:, x], 6)[:, 1:] for x in cycles]
    parts.append(inputs[:, span.plain[:-2]])
    timed = sum(x.shape[1] for x in parts)
    prices = _prices_of(encoder)
    # A row without a price often stands for an item that could not be bought.
    parts += [x[:, None] for x in ~has_price(inputs[:, list(prices.values())].T) if x.any()]
    skipped = omitted | (encoder.hidden_inputs.keys() - prices.keys())
    others = [x for x in encoder.used if x not in skipped]
    rows = np.arange(len(inputs))
    for index in AdditiveFit.of(encoder, inputs, targets, rows, None, others).relevant:
        if sum(x.shape[1] for x in parts) < min(_MOST_TERMS, len(inputs) / _ROWS_PER_TERM):
            parts += [terms_of(encoder, inputs, index), inputs[:, encoder.spans[index].scaled]]
    return Terms(*np.hsplit(np.hstack(parts), [timed]))


class Forecasting:
    """Splits the targets into levels and the remainders to train on.

    The table is first encoded for `rough_task`, whose targets are free of rough levels.
    """

    _elasticities: Elasticities | None = None

    def __init__(self, run: Training, values: Array, weights: Array | None) -> None:
        assert run.timeline is not None
        timeline, self._run = run.timeline, run
        weights = np.ones(len(values)) if weights is None else weights / weights.mean()
        scaled = values / sizes_of(values)
        rough = rough_remainders(panel := timeline.panel(timeline.series, weights), scaled)
        if not timeline.keys and (
            keys := drifting_keys(
                timeline.unordered_keys(scaled[:, 0]), panel.positions, rough[:, 0], scaled[:, 0]
            )
        ):
            timeline = run.timeline = dataclasses.replace(timeline, keys=keys)
            rough = rough_remainders(timeline.panel(timeline.series, weights), scaled)
        if timeline.kind != "number" and (days := trading_days(timeline.times, rough, weights)):
            timeline = run.timeline = dataclasses.replace(timeline, calendar=days)
        self._timeline, self._time, self._values = timeline, timeline.column, values
        self._rough, self._weights, self.rough_task = rough, weights, Task(rough, weights)

    def _terms(self, rough: Array, omitted: set[int]) -> Terms:
        targets = TargetColumns.of(rough, None, self._weights).values
        return _terms(self._encoder, self._inputs, targets, self._time, omitted)

    def _without_prices(self, panel: Panel) -> tuple[Array, Terms]:
        """Fits the elasticities. Returns the targets without them, and the levels' terms."""
        encoder, inputs, values = self._encoder, self._inputs, self._values
        # A drifting column would take the trend from the level, and networks do not carry it on.
        drifting, prices = _drifting(encoder, inputs, panel), _prices_of(encoder)
        if prices:
            signs = {at: encoder.directions.get(x, 0) for x, at in prices.items()}
            terms, scaled = self._terms(self._rough, set(prices)), values / sizes_of(values)
            self._elasticities = fit_elasticities(inputs, signs, panel, terms, scaled)
        if (own := self._elasticities) is None:
            return values, self._terms(self._rough, drifting)
        values = without_prices(own, inputs, panel, values)
        priced = {x for x, at in prices.items() if at in own.places}
        terms = self._terms(rough_remainders(panel, values / sizes_of(values)), drifting | priced)
        return values, terms.with_columns(curves_of(own, inputs, panel))

    def remainders(
        self, encoder: Encoder, inputs: Array, loss: RegressionLoss
    ) -> tuple[Array, Array]:
        """Fits the levels. Returns the remainders, and the weights of their rows."""
        self._encoder, self._inputs, weights = encoder, inputs, self._weights
        self._numbers, self._series = _keys_of(encoder, self._time).numbers(inputs)
        panel, self._loss = self._timeline.panel(self._series, weights), loss
        values, terms = self._without_prices(panel)
        self._levels = Detrending(panel, terms, values, loss.power > 0)
        self._remainders, factors = self._levels.remainders(values)
        return self._remainders, weights * factors

    @property
    def least_length(self) -> float:
        """The least share of the epochs that a refit runs."""
        return LEAST_LENGTH / (1 + (self._levels.noise / _MUCH_NOISE) ** 2)

    def _fit_spreads(self, transform: TargetTransform, blend: Array) -> ErrorScaling:
        kept, sizes = self._run.has_weight, self._levels.sizes
        held = np.flatnonzero(kept & np.asarray(self._run.reported))
        found = transform.inverse(median_prediction(blend[held], sizes.shape[1]))
        errors = self._remainders[held] - found
        self._spreads, of_rows = np.empty(sizes.shape), np.ones(self._remainders.shape)
        for x in range(sizes.shape[1]):
            both = error_spreads(self._series[held], abs(errors[:, x]), sizes[:, x])
            self._spreads[:, x], of_rows[held, x] = both
        self._error = (errors / of_rows[held]).std(axis=0)
        return ErrorScaling(of_rows[kept], self._weights[kept])

    def _trend(self, encoder: Encoder, is_later: Array | None = None) -> Trend:
        """Returns the whole trend for that encoder's inputs. `is_later` is as in `Detrending`."""
        keys = _keys_of(encoder, self._time)
        trend = self._levels.trend(keys, self._numbers, self._spreads, is_later)
        if (own := self._elasticities) is not None:
            before = _prices_of(self._encoder)
            places = [encoder.hidden_inputs[x] for x in before if before[x] in own.places]
            is_kept = np.append(np.isin(self._numbers, trend.numbers), True)
            usual, powers = own.usual[is_kept], own.powers[is_kept]
            terms = keys.price_terms(trend.numbers, usual[:-1])
            own = Elasticities(places, usual, own.farthest, own.ranges, powers, terms)
            trend = dataclasses.replace(trend, elasticities=own)
        if (normal_values := ndtri(self._loss.levels)).any():
            errors = trend.spreads * self._error
            trend = dataclasses.replace(trend, normal_values=normal_values, errors=errors)
        return trend

    def finish(self, transform: TargetTransform, blend: Array) -> tuple[Trend, ErrorScaling]:
        """Returns the trend for the inputs that the race has chosen, and the errors' scaling.

        `blend` has the race's predictions, at the rows that it held out. The importances are
        measured here, so that they include the trend.
        """
        scaling = self._fit_spreads(transform, blend)
        trend = self._trend(self._run.final_encoder)

        def rebased(found: Array, inputs: Array, own_inputs: Array) -> Array:
            values = trend.restored(transform.inverse(found), inputs).reshape(
                len(found), -1, np.size(transform.mean)
            )
            offsets, factors = (x[:, None] for x in trend.offsets_and_factors(own_inputs))
            remainders = (values - offsets) / factors - transform.mean
            return (remainders / np.where(transform.scale, transform.scale, 1)).reshape(found.shape)

        self._run.measure_importances(rebased)
        return trend, scaling

    def held_out(self, remainders: Array) -> Array:
        """Returns forecasts of the latest rows, with the levels that were known before them."""
        is_latest = np.asarray(self._run.reported)
        return self._trend(self._encoder, is_latest).restored(remainders, self._inputs[is_latest])
